"""Look at the values inside a model as it really runs: their shapes, or where they depart from another model's."""

from collections.abc import Iterable
from contextlib import suppress

from onnx import GraphProto

from onnxinit.errors import CannotRunError
from onnxinit.graph import walks
from onnxinit.graph.flat import Flattener
from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.graph.shapes import Shape
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.devices import CPU, Device
from onnxinit.runtime.inputs.maker import Arrays, InputMaker
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.runtime.limits import open_loops
from onnxinit.runtime.outputs import Outputs
from onnxinit.runtime.runner import Bench, Runner
from onnxinit.structure.quantization import Quantization

RUNS_COMPARED = 2  # on inputs of different sizes, which tells the sizes that are fixed


def _runner(bench: Bench, graph: Graph, flattener: Flattener, names: Iterable[str]) -> Runner:
    """The model with only these outputs, whose declared types may be stale."""
    flat = flattener.build()
    del flat.graph.output[:]
    for name in names:
        flat.graph.output.add(name=name)
    bench.may_never_stop = bool(open_loops(graph))
    model = graph.model.copy(flat)
    model.path = None
    return bench.runner(model)


def inner_values(graph: Graph, names: Iterable[str], feeds: Arrays, device: Device = CPU) -> Outputs:
    with Bench(device) as bench:
        return _runner(bench, graph, Flattener(graph), dict.fromkeys(names)).run(feeds)


class _Measured(Flattener):
    """Adds a node that takes the shape of each value in the main graph."""

    def __init__(self, graph: Graph, values: list[Value]) -> None:
        super().__init__(graph)
        self.names = {value: f"onnxinit:shape:{value.name}" for value in values}

    def node(self, node: Node, into: GraphProto) -> None:
        super().node(node, into)
        if node.output in self.names and node.output:
            into.node.add(op_type="Shape", input=[node.output.name], output=[self.names[node.output]])


def observe_shapes(maker: InputMaker) -> dict[Value, Shape]:
    """Return the shapes of the main graph's tensors, with the sizes that no input changes, if the model runs."""
    graph = maker.graph
    read = (value for node in graph.main.nodes if node.facts.known for value in walks.activations(node)[:1])
    tensors = [value for value in dict.fromkeys(read) if value.producer and value.producer.output is value]
    measured = _Measured(graph, [value for value in tensors if _is_tensor(value)])
    with Bench(CPU) as bench:
        runner = _runner(bench, graph, measured, measured.names.values())
        runs = _runs(runner, InputMaker(graph, UserInputs({}, {})))  # What the user gave would be the same in both.
        runs = runs or (_runs(runner, maker)[:1] if maker.given.values or maker.given.shapes else [])
    steered, shapes = _steered(graph), dict[Value, Shape]()
    for value, name in measured.names.items() if runs else ():
        first, last = runs[0][name].tolist(), runs[-1][name].tolist()
        is_settled = len(runs) == RUNS_COMPARED and value not in steered
        if len(first) == len(last):
            shapes[value] = tuple(a if a == b and is_settled else None for a, b in zip(first, last, strict=True))
    return shapes


def _runs(runner: Runner, maker: InputMaker) -> list[Outputs]:
    """On inputs of different sizes, or of different values where the sizes are fixed."""
    guesses, runs = [guess for guess in maker.guesses() if not guess.cautious], list[Outputs]()
    with suppress(CannotRunError):
        for tries, guess in enumerate(guesses if len(guesses) > 1 else guesses * RUNS_COMPARED):
            if len(runs) == RUNS_COMPARED:
                break
            if found := runner.attempt(maker.feeds(guess._replace(seed=tries)), tries > 0):
                runs.append(found)
    return runs


def _steered(graph: Graph) -> set[Value]:
    """The values whose sizes may follow an input's values, as those after a Slice up to a given length do."""
    steered = set[Value]()
    for node in graph.main.nodes:
        roles = {node.facts.role(slot) for slot, value in enumerate(node.inputs) if value and not value.static}
        filters = Role.INDEX in roles and node.facts.kind is Kind.MOVE and not node.has(Trait.PICKS, Trait.CHOOSES)
        if filters or Role.SETTING in roles or not steered.isdisjoint(node.inputs):
            steered.update(filter(None, node.outputs))
    return steered


def _is_tensor(value: Value) -> bool:
    """Only a tensor has a shape. A sequence never reaches arithmetic, a layer, or a change of axes."""
    kinds = (Kind.POINTWISE, Kind.POOL, Kind.LAYER, Kind.NORM)
    return any(node.facts.kind in kinds or node.has(Trait.TRANSPOSES, Trait.JOINS) for node, _ in value.readers)


def first_departure(
    ours: tuple[Graph, Device], theirs: tuple[Graph, Device], feeds: Arrays, limit: float
) -> str | None:
    """Return the first layer of the second model whose output, under the same name in the first, is too far off."""
    shared = {value.name for node in ours[0].main.nodes for value in node.outputs if value}
    quantization = Quantization(theirs[0])
    outputs = ((node, quantization.layer_output(node)) for node in theirs[0].main.nodes)
    layers = {value.name: node for node, value in outputs if value and value.name in shared}
    found = []
    for graph, device in (ours, theirs) if layers else ():
        with suppress(CannotRunError):
            found.append(inner_values(graph, layers, feeds, device))
    for name, node in layers.items() if len(found) == 2 else ():
        if not (measure.change(found[0][name], found[1][name]) or 0) <= limit:
            return node.name
    return None
