"""Find where a float16 model overflows. The CPU computes much of float16 in float32, which hides that."""

import math

import numpy as np
from onnx import TensorProto

from onnxinit.compare.terms import DEEP_FILL
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value
from onnxinit.graph.shapes import dtype
from onnxinit.ops.facts import Kind, Trait
from onnxinit.runtime.inputs.maker import Guess, InputMaker
from onnxinit.runtime.outputs import floats_in, rms
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.observe import Observation, observe
from onnxinit.runtime.probe.tensor import Tensor
from onnxinit.structure.context import Context

FLOAT16_LIMIT = 65520.0  # From here on, float16 rounds to infinity.
HARMLESS_CHANGE = 0.01  # of the outputs, as when 1 / (1 + exp(x)) overflows to the right answer
_PEAK = "float16 peak"


class OverflowCheck:
    """Observe the model with `taps`, beside any others, and then ask `first_harmful`."""

    def __init__(self, context: Context, maker: InputMaker) -> None:
        self._context = context
        self._maker = maker
        self._watched = _float16_values(context)
        self.taps = [Tap(value, self._report_peak) for value in self._watched]

    def too_large(self, observation: Observation) -> list[Value]:
        """The values that float16 cannot hold and float32 can."""
        peaks = {value: observation.number(value, _PEAK) or 0 for value in self._watched}
        return [value for value, peak in peaks.items() if FLOAT16_LIMIT <= peak < math.inf]

    def first_harmful(self, observation: Observation) -> Node | None:
        """Return the first node that overflows, if that does harm. In a layer, a norm or an output it always does."""
        values = self.too_large(observation)
        if not values:
            return None
        for value in values:
            if value.is_output or self._watched[value].facts.kind in (Kind.LAYER, Kind.NORM):
                return self._watched[values[0]]
        taps = [Tap(value, self._overflow) for value in values]
        spoiled = observe(self._context, taps, self._maker, [observation.guess])
        if all(_is_unharmed(spoiled.outputs[name], output) for name, output in observation.outputs.items()):
            return None
        return self._watched[values[0]]

    def _sizes(self, point: TapPoint) -> Tensor:
        """A mask's fill may well reach minus infinity on its way to a softmax or an output, so the sign counts."""
        if (point.node.has(Trait.AFFINE) and walks.feeds_softmax(point.node)) or self._may_hold_fill(point.node):
            return point.output
        return point.output.abs()

    def _may_hold_fill(self, node: Node) -> bool:
        """Whether its values are only cast or shifted on their way to an output that has a mask's fill."""

        def is_plain(each: Node) -> bool:
            is_shift = each.has(Trait.ADDS, Trait.SUBTRACTS)
            return walks.moves(each) or (walks.is_affine(each) and (is_shift or each is node))

        if not is_plain(node):
            return False
        terms = self._context.output_terms
        reached = [each.output for each in (node, *walks.downstream(node.output, is_plain)) if is_plain(each)]
        fills = (fill for value in reached if value and value.name in terms for fill in terms[value.name].fills)
        return min(fills, default=0) <= -DEEP_FILL

    def _report_peak(self, point: TapPoint) -> None:
        point.report(self._sizes(point).max(), _PEAK)

    def _overflow(self, point: TapPoint) -> None:
        """Make the values that are too large infinite, as float16 would."""
        sizes = self._sizes(point)
        point.report(sizes.max(), _PEAK)
        limit = sizes.beside(FLOAT16_LIMIT).reshape()
        point.output = point.output / sizes.is_below(limit)


def first_overflow(context: Context, maker: InputMaker, guess: Guess) -> Node | None:
    """Make the check by itself. A model without float16 is not run."""
    check = OverflowCheck(context, maker)
    if not check.taps:
        return None
    return check.first_harmful(observe(context, check.taps, maker, [guess]))


def _float16_values(context: Context) -> dict[Value, Node]:
    """Those that could overflow, each with the node that computes it."""
    graph = context.graph
    stores_float16 = any(holding.stored.data_type == TensorProto.FLOAT16 for holding in graph.holdings)
    if not stores_float16 and not any(dtype(value) == np.float16 for value in graph.inputs):
        return {}
    growing = {node.output: node for node in graph.nodes if node.output and _may_grow(node)}
    return {value: node for value, node in growing.items() if context.data_types[value] == TensorProto.FLOAT16}


def _may_grow(node: Node) -> bool:
    """Whether its output can be larger than its inputs, or has a narrower type."""
    is_bounded = node.facts.bound or node.facts.kind is Kind.POOL or node.has(Trait.RECTIFIES, Trait.CLIPS, Trait.HOLDS)
    is_copy = walks.moves(node) and not node.has(Trait.CASTS, Trait.DEQUANTIZES)
    is_weight = node.output is not None and node.output.static and node.output.bulk > 1
    return not (is_bounded or is_copy or is_weight or node.link or node.bodies)


def _is_unharmed(output: object, exact: object) -> bool:
    """The change is held against the standard deviation, so that an offset hides nothing."""
    new = floats_in(output)
    old = floats_in(exact)
    if old is None:
        return True
    if new is None or new.shape != old.shape:
        return False
    is_unmasked = old > -DEEP_FILL if old.max() > -DEEP_FILL else np.isfinite(old)
    new, old = new[is_unmasked], old[is_unmasked]
    return bool(rms(new - old) <= HARMLESS_CHANGE * (old.std() or rms(old)))
