"""Find where a float16 model overflows. The CPU computes much of float16 in float32, which hides that."""

import numpy as np
from onnx import GraphProto, TensorProto

from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.graph.shapes import Shapes
from onnxinit.ops.facts import Kind, Trait
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.inputs.maker import Guess, InputMaker
from onnxinit.runtime.inputs.user import dtype
from onnxinit.runtime.probe.observe import Probe
from onnxinit.structure.quantization import Quantization

HALF_LIMIT = 65520.0  # From here on, float16 rounds to infinity.
HARMLESS_CHANGE = 0.01  # of the outputs, as when 1 / (1 + exp(x)) overflows to the right answer


class _HalfProbe(Probe):
    """Reports the peak of each watched value, and makes the overflowing ones infinite where they are too large."""

    def __init__(self, graph: Graph, watched: dict[Value, Node], overflowing: frozenset[Value] = frozenset()) -> None:
        super().__init__(graph, Quantization(graph))
        self.watched, self.overflowing = watched, overflowing

    def rewrites(self, node: Node) -> bool:
        return node.output in self.overflowing

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        if node.output not in self.watched:
            return raw
        # A mask's fill may well reach minus infinity on its way to a softmax.
        sizes = raw if node.has(Trait.AFFINE) and walks.feeds_softmax(node) else self.op(into, "Abs", raw)
        self.report(node.output, self.op(into, "ReduceMax", self.flat(into, sizes)), node)
        if node.output not in self.overflowing:
            return raw
        limit = self.scalar(into, self.constant((HALF_LIMIT,)))
        fits = self.op(into, "Cast", self.op(into, "Less", sizes, limit), to=TensorProto.FLOAT)
        return self.op(into, "Div", raw, fits)


def first_overflow(maker: InputMaker, guess: Guess) -> str | None:
    """Return the name of the first node whose overflow does harm. That of a layer or a norm always does."""
    graph = maker.graph
    has_half = any(holding.stored.data_type == TensorProto.FLOAT16 for holding in graph.holdings)
    if not has_half and not any(dtype(feed) == np.float16 for feed in graph.inputs):
        return None
    types = Shapes(graph).data_types()
    watched = {node.output: node for node in graph.nodes if node.output and _may_grow(node)}
    watched = {value: node for value, node in watched.items() if types[value] == TensorProto.FLOAT16}
    exact = _HalfProbe(graph, watched)
    peaks = exact.measure(maker, [guess], CPU)
    too_large = [value for value in watched if HALF_LIMIT <= peaks.get(value, 0) < np.inf]
    if not too_large:
        return None
    if not any(watched[value].facts.kind in (Kind.LAYER, Kind.NORM) or value.is_output for value in too_large):
        rounded = _HalfProbe(graph, watched, frozenset(too_large))
        rounded.measure(maker, [guess], CPU)
        if all(_is_unharmed(rounded.outputs[name], output) for name, output in exact.outputs.items()):
            return None
    return watched[too_large[0]].name


def _is_unharmed(output: object, exact: object) -> bool:
    """The change is held against the spread, so that an offset hides nothing."""
    new, old = measure.numbers(output), measure.numbers(exact)
    if new is None or old is None or new.shape != old.shape:
        return old is None
    return bool(measure.rms(new - old) <= HARMLESS_CHANGE * (old.std() or measure.rms(old)))


def _may_grow(node: Node) -> bool:
    """Whether its output can be larger than its inputs, or has a narrower type."""
    is_bounded = node.facts.bound or node.facts.kind is Kind.POOL or node.has(Trait.RECTIFIES, Trait.CLIPS, Trait.HOLDS)
    is_copy = walks.moves(node) and not node.has(Trait.CASTS, Trait.DEQUANTIZES)
    is_weight = node.output is not None and node.output.static and node.output.bulk > 1
    return not (is_bounded or is_copy or is_weight or node.link or node.bodies)
