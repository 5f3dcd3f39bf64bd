"""The range that each statically quantized activation needs under the fresh weights."""

import math

from onnx import GraphProto

from onnxinit.analysis import places
from onnxinit.analysis.codes import Codes, is_one_sided
from onnxinit.analysis.graph import Node, Value, scalar
from onnxinit.analysis.operators import Kind, Role
from onnxinit.rewrite.plan import Plan
from onnxinit.runtime.feeds import Feeder
from onnxinit.runtime.probe import Probe

HEADROOM = 1.25  # over the peak of the probe's one input
ESTIMATED_PEAK = 5  # times the estimated RMS
_WITHIN_ONE = {"Softmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf"}


def _activations(plan: Plan) -> list[Codes]:
    return [codes for codes in plan.prepared.requantized if not codes.tensor]


def _is_bounded(codes: Codes) -> bool:
    maker = places.maker(codes.value)
    return maker is not None and (maker.facts.as_float or maker.op) in _WITHIN_ONE


def estimate_ranges(plan: Plan) -> dict[Codes, float]:
    """Follow the RMS that the rule implies through the graph, from inputs of RMS 1."""
    activations = _activations(plan)
    gains: dict[Node | None, float] = {}
    for finding, draw in plan.draws.items() if activations else ():
        if finding.verdict.layout and draw.std:
            gains |= dict.fromkeys(finding.readers, draw.std * math.sqrt(finding.verdict.layout.fans.connected_in))
    sizes: dict[Value | None, float] = {}
    for node in plan.prepared.analysis.graph.nodes if activations else ():
        given, op = (
            [sizes.get(value, 1.0) for value in places.activations(node)] or [1.0],
            node.facts.as_float or node.op,
        )
        if node.facts.kind is Kind.NORM or op in _WITHIN_ONE or (op == "Div" and len(given) > 1):
            size = 1.0
        elif node.facts.role(0) is Role.ADDEND:
            size = math.hypot(*given)
        elif op == "Mul":
            size = math.prod(given) * math.prod(abs(scalar(value) or 1) for value in node.operands())
        else:
            size = max(given) * gains.get(node, 1)
        codes = plan.prepared.analysis.quantization.codes.get(node.output) if node.output else None
        folded = (
            codes is not None and is_one_sided(codes) and (maker := places.maker(codes.value)) and maker.op != "Relu"
        )
        rectified = op == "Relu" or (
            folded and any(node is made for made in (maker, *(r for r, _ in maker.output.readers)))
        )  # type: ignore[union-attr]
        sizes |= dict.fromkeys(node.outputs, min(max(size / math.sqrt(2) if rectified else size, 1e-30), 1e30))
    return {codes: 1 if _is_bounded(codes) else ESTIMATED_PEAK * sizes.get(codes.value, 1) for codes in activations}


class _RangeProbe(Probe):
    wanted: set[Codes]

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        codes = self.quantization.codes.get(node.output) if node.output else None
        if codes in self.wanted and codes:
            self.report(codes, self.peak(into, self.op(into, "Relu", raw) if is_one_sided(codes) else raw), node)
        return raw


def measure_ranges(plan: Plan, feeder: Feeder) -> dict[Codes, float]:
    """Run the filled model in float32. An activation that the run leaves at zero or does not reach is left out."""
    probe = _RangeProbe(feeder.graph, plan.prepared.analysis.quantization)
    probe.wanted = {codes for codes in _activations(plan) if codes.quantizer and not _is_bounded(codes)}
    peaks = probe.measure(feeder, feeder.guesses(realistic=True), None) if probe.wanted else {}
    return {codes: HEADROOM * peaks[codes] for codes in probe.wanted if 0 < peaks.get(codes, 0) < math.inf}
