"""The range that each statically quantized activation needs under the fresh weights."""

import math

from onnx import GraphProto

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.rewrite.plan import Plan
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.feeds import Feeder
from onnxinit.runtime.probe import FITTING_SEED, Probe
from onnxinit.structure.codes import Codes, is_one_sided
from onnxinit.structure.forms import UNIT_PEAK

HEADROOM = 1.25  # over the peak of the probe's one input
ESTIMATED_PEAK = 5  # times the estimated RMS


def _activations(plan: Plan) -> list[Codes]:
    return [codes for codes in plan.prepared.requantized if not codes.tensor]


def _bound(plan: Plan, codes: Codes) -> float | None:
    """The range that is known without a run: what callers feed, or what a squashing function returns."""
    if codes.is_input:
        return plan.prepared.input_peak(codes)
    maker = walks.maker(codes.value)
    return maker.facts.bound if maker else None


def estimate_ranges(plan: Plan) -> dict[Codes, float]:
    """Follow the RMS that the rule implies through the graph, from inputs of RMS 1."""
    activations = _activations(plan)
    if not activations:
        return {}
    gains: dict[Node, float] = {}
    for finding, draw in plan.draws.items():
        if finding.verdict.layout and draw.std:
            gains |= dict.fromkeys(finding.readers, draw.std * math.sqrt(finding.verdict.layout.fans.connected_in))
    rectifying = {codes.value for codes in activations if is_one_sided(codes)}
    sizes: dict[Value | None, float] = {}
    fed = {codes.value: _bound(plan, codes) for codes in activations if codes.is_input}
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
    return {codes: _bound(plan, codes) or ESTIMATED_PEAK * sizes.get(codes.value, 1) for codes in activations}


def _combined(node: Node, sizes: list[float]) -> float:
    if node.facts.kind is Kind.NORM or node.facts.bound or (node.has(Trait.DIVIDES) and len(sizes) > 1):
        return 1
    if node.facts.role(0) is Role.ADDEND:
        return math.hypot(*sizes)
    return math.prod(sizes) if node.has(Trait.MULTIPLIES) else max(sizes)


class _RangeProbe(Probe):
    wanted: set[Codes]

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        codes = self.quantization.codes.get(node.output) if node.output else None
        if codes in self.wanted and codes:
            sizes = self.op(into, "Relu" if is_one_sided(codes) else "Abs", self.flat(into, raw))
            self.report(codes, self.op(into, "ReduceMax", sizes), node)
        return raw


def measure_ranges(plan: Plan, feeder: Feeder) -> dict[Codes, float]:
    """Run the filled model in float32. An activation that the run leaves at zero or does not reach is left out."""
    probe = _RangeProbe(feeder.graph, plan.prepared.analysis.quantization)
    probe.wanted = {codes for codes in _activations(plan) if codes.quantizer and not _bound(plan, codes)}
    peaks = probe.measure(feeder, feeder.guesses(seed=FITTING_SEED, large=True), CPU)
    return {codes: HEADROOM * peaks[codes] for codes in probe.wanted if 0 < peaks.get(codes, 0) < math.inf}
