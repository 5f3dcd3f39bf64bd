"""Judge a run that was finite: fail on an overflow that it hides, and warn of outputs that are useless."""

import numpy as np

from onnxinit.compare.outputs import largest_change
from onnxinit.compare.terms import DEEP_FILL
from onnxinit.errors import CannotRunError, some
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, origin
from onnxinit.graph.stored import Array
from onnxinit.ops.facts import Trait
from onnxinit.runtime.inputs.maker import Arrays
from onnxinit.runtime.outputs import floats_in, rms
from onnxinit.storage import recipe
from onnxinit.structure.context import Context
from onnxinit.verification.advice import advice_for, failure
from onnxinit.verification.overflow import first_overflow
from onnxinit.verification.run import Run
from onnxinit.verification.signal import EXPLODED_RMS, VANISHED_RMS

INDEPENDENT = 1e-3  # outputs that move less than this between two unrelated inputs ignore them
UNIT_CONSTANT = 4  # A larger stored number on the way to an output gives it units, such as pixels.
SAMPLED_VALUES = 4096  # of such a tensor. A grid of anchors passes that number long before.


def describe_overflow(run: Run, context: Context) -> str | None:
    """Say where this model, the run's subject or its source, overflows on the run's inputs."""
    if not run.outputs:
        return None
    try:
        node = first_overflow(context, run.maker, run.guess)
    except CannotRunError as error:
        run.warn(f"The activations could not be checked for float16 overflow: {error}.")
        return None
    if not node:
        return None
    return f"the activations leave float16's range at {node.name!r}, which spoils the outputs on a GPU"


def require_no_overflow(run: Run, unless_source_overflows: bool = False, where: str = "") -> None:
    problem = describe_overflow(run, run.subject.context)
    if not problem:
        return
    theirs = describe_overflow(run, run.source.context) if unless_source_overflows and run.source else None
    if not theirs:
        raise failure(where + problem, advice_for(run.subject.model.proto) or "Keep that part of the model in float32")
    if theirs == problem:
        run.warn(f"As in the source, {problem}.")
    else:
        run.warn(f"Here {problem}. In the source {theirs}.")


def require_finite_on_zeros(run: Run) -> None:
    """Silence, a black image and padding are all zeros, and noise does not show what they do to a division."""
    blank = zeros_for(run.inputs)
    if not blank or not run.source:
        return
    inputs = run.inputs | blank
    try:
        names = run.subject.not_finite(run.subject.run(inputs))
    except CannotRunError:
        return
    if names and run.source.finite_outputs(inputs):
        advice = "Try `reinit --jitter 0.01`" if recipe.is_fresh(run.subject.model.proto) else None
        raise failure(f"output {some(names)} is not finite on an input of zeros, where the source's is", advice)


def zeros_for(inputs: Arrays) -> Arrays:
    """For those that hold data."""
    return {name: np.zeros_like(value) for name, value in inputs.items() if _is_varied(value)}


def _is_varied(value: object) -> bool:
    """Floats that are all the same are a setting or a mask."""
    values = floats_in(value) if isinstance(value, np.ndarray) else None
    return values is not None and bool(np.ptp(values))


def warn_of_useless_outputs(run: Run) -> None:
    problem = useless_outputs(run)
    if problem:
        if run.maker.makes_up_values:
            problem += " (on made-up inputs)"
        advice = advice_for(run.subject.model.proto)
        run.warn(f"{problem}. {advice}." if advice else f"{problem}.")


def useless_outputs(run: Run) -> str | None:
    graph = run.subject.context.graph
    sizes = {}
    for output in graph.main.outputs:
        values = floats_in(run.outputs.get(output.name))
        if values is not None and is_from_layers(output):
            sizes[output] = rms(values[values > -DEEP_FILL] if _has_mask(run, output, values) else values)
    if not sizes:
        return None
    largest = max(sizes, key=lambda output: sizes[output])
    is_fresh = recipe.is_fresh(run.subject.model.proto)  # A trained output may have any size, such as a price.
    if is_fresh and sizes[largest] > EXPLODED_RMS and not _has_units(largest):
        return f"Output {largest.name!r} has exploded, to an RMS of {sizes[largest]:.2g}"
    if sizes[largest] < VANISHED_RMS and not _is_softmax(largest):
        return f"Output {largest.name!r} has vanished, to an RMS of {sizes[largest]:.2g}"
    if any(map(walks.has_weight, graph.nodes)) and _ignores_its_inputs(run):
        return "The outputs hardly depend on the input"
    return None


def _has_mask(run: Run, output: Value, values: Array) -> bool:
    if not values.min() <= -DEEP_FILL < values.max():
        return False
    return min(run.subject.context.output_terms[output.name].fills, default=0) <= -DEEP_FILL


def _ignores_its_inputs(run: Run) -> bool:
    inputs = run.maker.make(run.guess._replace(seed=run.guess.seed + 1))
    if all(np.array_equal(value, run.inputs[name]) for name, value in inputs.items()):
        return False
    outputs = run.subject.finite_outputs(inputs)
    return outputs is not None and largest_change(outputs, run.outputs, run.subject.context.output_terms) < INDEPENDENT


def is_from_layers(output: Value) -> bool:
    """Whether a layer or a subgraph comes before it, which a constant output or a passed-on input lacks."""
    before = walks.walk(walks.computing([output]), lambda node: walks.computing(node.inputs))
    return any(walks.has_weight(node) or node.bodies or node.link for node in before)


def _has_units(output: Value) -> bool:
    """Whether strides, a grid or an image's size are applied between the last layers and this output."""

    def step(node: Node) -> list[Node]:
        return [] if walks.has_weight(node) else walks.computing(node.operands())

    before = walks.walk(walks.computing([output]), step, max_items=walks.MAX_NEIGHBOURS)
    return any(_is_large_constant(operand) for node in filter(walks.is_affine, before) for operand in node.operands())


def _is_large_constant(operand: Value) -> bool:
    """One that the graph computes, as from a shape, counts as large."""
    if not operand.static:
        return False
    stored = origin(operand)
    return not stored or abs(stored.read(0, SAMPLED_VALUES)).max(initial=0) > UNIT_CONSTANT


def _is_softmax(output: Value) -> bool:
    node = walks.maker(output)
    return bool(node and node.has(Trait.SOFTMAX) and node.facts.bound)
