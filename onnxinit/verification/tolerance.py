"""The gate of `verify --tolerance`: how far a model's outputs are from its source's, or from its own on the CPU."""

import math
from typing import NamedTuple

from onnxinit.errors import CannotRunError, some
from onnxinit.graph.nodes import Value
from onnxinit.graph.stored import Array
from onnxinit.runtime.devices import Device
from onnxinit.runtime.outputs import Outputs
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.observe import observe
from onnxinit.runtime.runner import Runner
from onnxinit.structure.context import Context
from onnxinit.verification.advice import failure
from onnxinit.verification.compare import change, largest_change
from onnxinit.verification.run import Run

MORE_INPUTS = 3  # made-up ones. On one alone, two unrelated classifiers can agree.
UNMOVED = 0.1  # A source that moves less between made-up inputs has seen nothing in them.
TOLD_APART = 4  # A pass then means something if the model is so many times nearer to its source than that.


class Side(NamedTuple):
    """One of the two things that are compared."""

    context: Context
    device: Device


def run_on_more_inputs(run: Run) -> dict[int, Outputs]:
    """Return the subject's outputs on further made-up inputs, by their seeds. Call it while the subject is open."""
    if not run.outputs or not run.maker.makes_up_values:
        return {}
    found = {}
    for step in range(1, MORE_INPUTS + 1):
        guess = run.guess._replace(seed=run.guess.seed + step)
        if outputs := run.subject.finite_outputs(run.maker.make(guess)):
            found[guess.seed] = outputs
    return found


def take_worst_input(run: Run, source: Runner, more: dict[int, Outputs], first: Outputs, tolerance: float) -> None:
    """Make the run that of the input which is furthest off. `first` is the source's answer to the present one."""
    source_moves = []
    worst = run.change or 0
    for seed, outputs in more.items():
        guess = run.guess._replace(seed=seed)
        inputs = run.maker.make(guess)
        expected = source.finite_outputs(inputs)
        if not expected:
            continue
        source_moves.append(largest_change(expected, first))
        distance = largest_change(outputs, expected)
        if distance > worst:
            worst = distance
            run.guess = guess
            run.inputs = inputs
            run.outputs = outputs
            run.change = distance
            run.compare_with(expected)
    if source_moves and max(source_moves) < min(UNMOVED, tolerance, TOLD_APART * worst) and worst <= tolerance:
        run.warn(
            f"It is within the tolerance, but that shows little: the source moves by only {max(source_moves):.2g} "
            "between made-up inputs. Pass a real --input."
        )


def require_close(run: Run, tolerance: float, ours: Side, theirs: Side) -> None:
    if not run.outputs:
        return
    is_itself = ours.context is theirs.context
    missing = [each.name for each in theirs.context.graph.main.outputs if each.name not in run.outputs]
    if missing:
        raise failure(f"it lacks the source's output {some(missing)}", "Outputs are compared by name")
    if run.change is None:
        other = "it does not run on the CPU" if is_itself else "the source does not run on these inputs"
        run.doubt(f"It runs, but {other}, so the tolerance was not checked")
        return
    if run.change <= tolerance:
        return
    layer = _first_layer_off(run, ours, theirs, tolerance)
    where = f"The first layer that is so far off is {layer!r}" if layer else "No layer that both have is so far off"
    other = "those on the CPU" if is_itself else "the source's"
    if run.change == math.inf:
        raise failure(f"an output has another shape than {other}, or is not zero where that is all zero", where)
    raise failure(f"the outputs are {run.change:.3g} away from {other}, past the tolerance of {tolerance:g}", where)


def _first_layer_off(run: Run, ours: Side, theirs: Side, limit: float) -> str | None:
    """Return the first of their layers whose output, under the same name in our model, is too far off."""
    namesakes = {value.name: value for node in ours.context.graph.main.nodes for value in node.outputs if value}
    layers = {}
    for node in theirs.context.graph.main.nodes:
        output = theirs.context.quantization.layer_output(node)
        if output and output.name in namesakes:
            layers[output] = node
    try:
        found = _inner_values(run, ours, [namesakes[output.name] for output in layers])
        expected = _inner_values(run, theirs, list(layers))
    except CannotRunError:
        return None
    for node, new, old in zip(layers.values(), found, expected, strict=True):
        distance = change(new, old) or 0
        if distance > limit or math.isnan(distance):
            return node.name
    return None


def _inner_values(run: Run, side: Side, values: list[Value]) -> list[Array | None]:
    taps = [Tap(value, _fetch_output) for value in values]
    observation = observe(side.context, taps, run.maker, [run.guess], side.device, exact=True)
    return [observation.array(value) for value in values]


def _fetch_output(point: TapPoint) -> None:
    point.fetch(point.output)
