"""The range that each statically quantized activation needs under the fresh weights."""

import math

from onnx import GraphProto

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value
from onnxinit.init.plan import Plan
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.probe.observe import FITTING_SEED, Probe
from onnxinit.structure.inherited import UNIT_PEAK
from onnxinit.structure.quantization import Quantized, is_one_sided

HEADROOM = 1.25  # over the peak of the probe's one input
ESTIMATED_PEAK = 5  # times the estimated RMS


def _activations(plan: Plan) -> list[Quantized]:
    return [quantized for quantized in plan.prepared.requantized if not quantized.tensor]


def _bound(plan: Plan, quantized: Quantized) -> float | None:
    """The range that is known without a run: what callers feed, or what a squashing function returns."""
    if quantized.is_input:
        return plan.prepared.input_peak(quantized)
    maker = walks.maker(quantized.value)
    return maker.facts.bound if maker else None


def estimate_ranges(plan: Plan) -> dict[Quantized, float]:
    """Follow the RMS that the rule implies through the graph, from inputs of RMS 1."""
    activations = _activations(plan)
    if not activations:
        return {}
    gains: dict[Node, float] = {}
    for finding, draw in plan.draws.items():
        if finding.verdict.layout and draw.std:
            gains |= dict.fromkeys(finding.readers, draw.std * math.sqrt(finding.verdict.layout.fans.connected_in))
    rectifying = {quantized.value for quantized in activations if is_one_sided(quantized)}
    sizes: dict[Value | None, float] = {}
    fed = {quantized.value: _bound(plan, quantized) for quantized in activations if quantized.is_input}
    positive: set[Value | None] = set()
    for node in plan.prepared.analysis.graph.nodes:
        given = walks.activations(node)
        size = _combined(node, [sizes.get(value, 1) for value in given] or [1]) * gains.get(node, 1)
        is_positive = positive.issuperset(given) and (
            node.has(Trait.RECTIFIES) or node.facts.kind in (Kind.MOVE, Kind.POOL)
        )
        if not is_positive and (node.has(Trait.RECTIFIES) or node.output in rectifying):
            size, is_positive = size / math.sqrt(2), True
        if (peak := fed.get(node.output) if node.output else None) and peak != UNIT_PEAK:
            size = peak / 2
        sizes |= dict.fromkeys(node.outputs, min(max(size, 1e-30), 1e30))
        positive.update(node.outputs if is_positive else ())
    return {
        quantized: _bound(plan, quantized) or ESTIMATED_PEAK * sizes.get(quantized.value, 1)
        for quantized in activations
    }


def _combined(node: Node, sizes: list[float]) -> float:
    if node.facts.kind is Kind.NORM or node.facts.bound or (node.has(Trait.DIVIDES) and len(sizes) > 1):
        return 1
    if node.facts.role(0) is Role.ADDEND:
        return math.hypot(*sizes)
    return math.prod(sizes) if node.has(Trait.MULTIPLIES) else max(sizes)


class _RangeProbe(Probe):
    wanted: set[Quantized]

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        quantized = self.quantization.of_value.get(node.output) if node.output else None
        if quantized in self.wanted and quantized:
            sizes = self.op(into, "Relu" if is_one_sided(quantized) else "Abs", self.flat(into, raw))
            self.report(quantized, self.op(into, "ReduceMax", sizes), node)
        return raw


def measure_ranges(plan: Plan, maker: InputMaker) -> dict[Quantized, float]:
    """Run the filled model in float32. An activation that the run leaves at zero or does not reach is left out."""
    probe = _RangeProbe(maker.graph, plan.prepared.analysis.quantization)
    probe.wanted = {
        quantized for quantized in _activations(plan) if quantized.quantizer and not _bound(plan, quantized)
    }
    peaks = probe.measure(maker, maker.guesses(seed=FITTING_SEED, large=True), CPU)
    return {
        quantized: HEADROOM * peaks[quantized] for quantized in probe.wanted if 0 < peaks.get(quantized, 0) < math.inf
    }
