"""Learn the shapes of a model's activations by running it, where shape inference gives none."""

from contextlib import suppress

from onnxinit.errors import CannotRunError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Value
from onnxinit.graph.shapes import Shape
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.observe import Observation, observe_runs
from onnxinit.structure.context import Context

RUNS_COMPARED = 2  # on inputs of different sizes, which tells the sizes that are fixed


def observe_shapes(context: Context, user: UserInputs) -> dict[Value, Shape]:
    """Return the shapes of the main graph's tensors, with the sizes that no input changes, if the model runs."""
    values = _activations(context.graph)
    taps = [Tap(value, _fetch_shape) for value in values]
    runs = _runs(context, taps, UserInputs())  # What the user gave would be the same in both.
    if not runs and (user.values or user.shapes):
        runs = _runs(context, taps, user)[:1]
    if not runs:
        return {}
    varying = _sized_by_values(context.graph)
    shapes: dict[Value, Shape] = {}
    for value in values:
        first = runs[0].array(value)
        last = runs[-1].array(value)
        if first is None or last is None or len(first) != len(last):
            continue
        if len(runs) == RUNS_COMPARED and value not in varying:
            shapes[value] = tuple(int(one) if one == other else None for one, other in zip(first, last, strict=True))
        else:
            shapes[value] = (None,) * len(first)
    return shapes


def _fetch_shape(point: TapPoint) -> None:
    point.fetch(point.output.op("Shape"))


def _runs(context: Context, taps: list[Tap], user: UserInputs) -> list[Observation]:
    """On inputs of different sizes, or of different values where the sizes are fixed."""
    maker = InputMaker(context, user)
    guesses = [guess for guess in maker.guesses() if not guess.cautious]
    if len(guesses) == 1:
        guesses *= RUNS_COMPARED
    seeded = [guess._replace(seed=seed) for seed, guess in enumerate(guesses)]
    with suppress(CannotRunError):
        return observe_runs(context, taps, maker, seeded, exact=True, runs=RUNS_COMPARED)
    return []


def _activations(graph: Graph) -> list[Value]:
    """The computed tensors that known operators take as their first operand."""
    read = (value for node in graph.main.nodes if node.facts.known for value in walks.activations(node)[:1])
    computed = (value for value in dict.fromkeys(read) if value.producer and value.producer.output is value)
    return [value for value in computed if _is_tensor(value)]


def _is_tensor(value: Value) -> bool:
    """Only a tensor has a shape. A sequence never reaches arithmetic, a layer, or a change of axes."""
    kinds = (Kind.POINTWISE, Kind.POOL, Kind.LAYER, Kind.NORM)
    return any(node.facts.kind in kinds or node.has(Trait.TRANSPOSES, Trait.JOINS) for node, _ in value.readers)


def _sized_by_values(graph: Graph) -> set[Value]:
    """The values whose sizes may follow an input's values, as those after a Slice up to a given length do."""
    found: set[Value] = set()
    for node in graph.main.nodes:
        roles = {node.facts.role(slot) for slot, value in enumerate(node.inputs) if value and not value.static}
        filters = Role.INDEX in roles and walks.moves(node) and not node.has(Trait.PICKS, Trait.CHOOSES)
        if filters or Role.SETTING in roles or not found.isdisjoint(node.inputs):
            found.update(filter(None, node.outputs))
    return found
