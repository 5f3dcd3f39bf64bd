"""Judge a run that was finite: fail on an overflow that it hides, and warn of outputs that are useless."""

import numpy as np

from onnxinit.errors import CannotRunError
from onnxinit.graph import walks
from onnxinit.graph.index import index
from onnxinit.graph.nodes import Graph, Value, origin
from onnxinit.ops.facts import Trait
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.runner import Runner
from onnxinit.storage.model import Model
from onnxinit.verification.overflow import first_overflow
from onnxinit.verification.run import Run, failure
from onnxinit.verification.signal import EXPLODED_RMS, VANISHED_RMS, advice_for

INDEPENDENT = 1e-3  # outputs that move less than this between two unrelated inputs ignore them
UNIT_CONSTANT = 4  # A larger stored number on the way to an output gives it units, such as pixels.
SAMPLED_VALUES = 4096


def half_overflow(maker: InputMaker, run: Run) -> str | None:
    try:
        where = first_overflow(maker, run.guess) if run.outputs else None
    except CannotRunError as error:
        run.warn(f"The activations could not be checked for float16 overflow: {error}.")
        return None
    return where and f"the activations leave float16's range at {where!r}, which spoils the outputs on a GPU"


def judge_overflow(maker: InputMaker, run: Run, excusing: Model | None = None) -> None:
    """An overflow fails, unless the `excusing` source has one too."""
    if problem := half_overflow(maker, run):
        if not excusing or not (theirs := half_overflow(InputMaker(index(excusing), maker.given), run)):
            raise failure(problem, advice_for(maker.graph.model.proto) or "Keep that part of the model in float32")
        run.warn(f"As in the source, {problem}." if theirs == problem else f"Here {problem}. In the source {theirs}.")


def judge_health(subject: Runner, maker: InputMaker, run: Run, excusing: Model | None = None) -> None:
    graph, advice = maker.graph, advice_for(maker.graph.model.proto)
    judge_overflow(maker, run, excusing)
    if excusing:  # A stand-in's sizes are its source's.
        return
    floats = ((value, measure.numbers(run.outputs.get(value.name))) for value in graph.main.outputs)
    sizes = {value: measure.rms(values) for value, values in floats if values is not None and _is_from_layers(value)}
    if not sizes:
        return
    largest, advice = max(sizes, key=sizes.__getitem__), f" {advice}." if advice else ""
    if sizes[largest] > EXPLODED_RMS and not _has_units(largest):
        run.warn(f"Output {largest.name!r} has exploded, to an RMS of {sizes[largest]:.2g}.{advice}")
    elif sizes[largest] < VANISHED_RMS and not _is_softmax(largest):
        run.warn(f"Output {largest.name!r} has vanished, to an RMS of {sizes[largest]:.2g}.{advice}")
    elif _has_layers(graph):
        feeds = maker.feeds(run.guess._replace(seed=run.guess.seed + 1))
        differ = any(not np.array_equal(value, run.feeds[key]) for key, value in feeds.items())
        if differ and (other := subject.attempt(feeds)) and measure.largest_change(other, run.outputs) < INDEPENDENT:
            run.warn(f"The outputs hardly depend on the input.{advice}")


def _has_layers(graph: Graph) -> bool:
    return any(map(walks.has_weight, graph.nodes))


def _is_from_layers(output: Value) -> bool:
    """Whether a layer or a subgraph comes before it, which a constant output or a passed-on input lacks."""
    reached, seen = [output], {output}
    for value in reached:
        if (node := value.producer) and not value.static:
            if walks.has_weight(node) or node.bodies or node.link:
                return True
            reached += [given for given in node.inputs if given and given not in seen]
            seen.update(filter(None, node.inputs))
    return False


def _has_units(output: Value) -> bool:
    """Whether strides, a grid or an image's size are applied between the last layers and this output."""
    reached = [output]
    for value in reached:
        node = value.producer
        if not node or walks.has_weight(node) or len(reached) > walks.MAX_NEIGHBOURS:
            continue
        for operand in node.operands() if walks.is_affine(node) else ():
            stored = origin(operand)
            if operand.static and (not stored or abs(stored.read(0, SAMPLED_VALUES)).max(initial=0) > UNIT_CONSTANT):
                return True
        reached += walks.activations(node)
    return False


def _is_softmax(output: Value) -> bool:
    node = walks.maker(output)
    return bool(node and node.has(Trait.SOFTMAX) and node.facts.bound)
