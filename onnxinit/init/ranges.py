"""Estimate the range that each statically quantized activation needs under the fresh weights, without a run."""

import math

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value
from onnxinit.init.plan import Plan
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.structure.inherited import UNIT_PEAK
from onnxinit.structure.quantization import Quantized, is_one_sided

ESTIMATED_PEAK = 5  # times the estimated RMS. Under one normal value in a million is beyond it.
MIN_RMS = 1e-30  # An estimate stays within float32's range, however deep the net.
MAX_RMS = 1e30
Ranges = dict[Quantized, float]  # the largest magnitude that each must hold


def quantized_activations(plan: Plan) -> list[Quantized]:
    """Those that get new scales."""
    return [quantized for quantized in plan.selection.requantized if not quantized.tensor]


def known_bound(plan: Plan, quantized: Quantized) -> float | None:
    """The range that is known without a run: that of an input, or of what a squashing function returns."""
    if quantized.is_input:
        return plan.selection.input_peak(quantized)
    node = walks.maker(quantized.value)
    return node.facts.bound if node else None


def estimate_ranges(plan: Plan) -> Ranges:
    activations = quantized_activations(plan)
    if not activations:
        return {}
    rms = _estimate_rms(plan, activations)
    return {each: known_bound(plan, each) or ESTIMATED_PEAK * rms.get(each.value, 1) for each in activations}


def _estimate_rms(plan: Plan, activations: list[Quantized]) -> dict[Value | None, float]:
    """Follow the RMS that the rule implies through the graph, from inputs of RMS 1."""
    gains = _layer_gains(plan)
    rectified = {each.value for each in activations if is_one_sided(each)}
    input_peaks = {each.value: plan.selection.input_peak(each) for each in activations if each.is_input}
    found: dict[Value | None, float] = {}
    positive: set[Value | None] = set()
    for node in plan.context.graph.nodes:
        given = walks.activations(node)
        rms = _combined(node, [found.get(value, 1) for value in given] or [1]) * gains.get(node, 1)
        keeps_sign = node.has(Trait.RECTIFIES) or node.facts.kind in (Kind.MOVE, Kind.POOL)
        if keeps_sign and positive.issuperset(given):
            positive.update(node.outputs)
        elif node.has(Trait.RECTIFIES) or node.output in rectified:
            positive.update(node.outputs)
            rms /= math.sqrt(2)
        if node.output and input_peaks.get(node.output, UNIT_PEAK) not in (0, UNIT_PEAK):
            rms = input_peaks[node.output] / 2
        found |= dict.fromkeys(node.outputs, min(max(rms, MIN_RMS), MAX_RMS))
    return found


def _layer_gains(plan: Plan) -> dict[Node, float]:
    gains = {}
    for finding, draw in plan.draws.items():
        if finding.verdict.layout and draw.std:
            for node in finding.readers:
                gains[node] = draw.std * math.sqrt(finding.verdict.layout.fans.connected_in)
    return gains


def _combined(node: Node, sizes: list[float]) -> float:
    """The RMS of a node's output from those of its activations, before any weight."""
    if node.facts.kind is Kind.NORM or node.facts.bound or (node.has(Trait.DIVIDES) and len(sizes) > 1):
        return 1
    if node.facts.role(0) is Role.ADDEND:
        return math.hypot(*sizes)
    return math.prod(sizes) if node.has(Trait.MULTIPLIES) else max(sizes)
