"""For each layer, the fresh tensors through which its output can be scaled."""

from typing import NamedTuple

from onnxinit.graph.nodes import Node, Value
from onnxinit.graph.stored import Stored
from onnxinit.init.plan import Plan
from onnxinit.ops.facts import DRAWN, Kind, Role, Trait
from onnxinit.structure.degrees import degree, parts_of
from onnxinit.verdicts.findings import Finding


class Carrier(NamedTuple):
    layer: Node
    output: Value  # in real values
    findings: list[Finding]
    degree: float = 1  # The output grows with this power of them.
    obstacle: str | None = None  # why there are none

    def scale(self, plan: Plan, gain: float) -> None:
        for finding in self.findings:
            plan.scale(finding, gain ** (1 / self.degree))


def find_carriers(plan: Plan) -> list[Carrier]:
    """One for each layer with a learned weight, in the graph's order."""
    analysis = plan.prepared.analysis
    learned = {
        each.stored: each for each in analysis.findings if each.verdict.learned and each.verdict.role is not Role.CODING
    }
    zero = {each.stored for each, draw in plan.draws.items() if not (draw.std or draw.mean)}
    zero.update(point for quantized in plan.prepared.requantized for point in quantized.zero_points)
    fed, found = set(analysis.graph.inputs), []
    for node in analysis.graph.nodes:
        fed.update(value for bodies in node.bodies.values() for body in bodies for value in body.inputs)
        weights = [each for slot, each in enumerate(node.inputs) if each and node.facts.role(slot) in DRAWN]
        weights = [each for each in weights if each.static or (each not in fed and _is_unfed(each))]
        if node.bodies or any(value in fed and not value.static for value in node.inputs if value):
            fed.update(filter(None, node.outputs))
        if node.facts.kind is Kind.LAYER and weights and node.output and not node.output.static:
            read = [each for each in map(node.input, node.facts.projects) if each in weights] or weights[-1:]
            parts = [learned[part] for each in read if each for part in parts_of(each) if part in learned]
            output = analysis.quantization.layer_output(node) or node.output
            if parts:
                found.append(_carrier(plan, Carrier(node, output, parts), list(filter(None, read)), zero))
    return found


def _is_unfed(weight: Value) -> bool:
    """A standardized weight is no static value, since it passes a norm, and yet no input reaches it."""
    return weight.producer is not None and bool(parts_of(weight))


def _carrier(plan: Plan, all_parts: Carrier, weights: list[Value], zero: set[Stored]) -> Carrier:
    """The weights themselves if they will do, or else any one tensor that the layer grows with."""
    parts, layer = all_parts.findings, all_parts.layer
    drawn = [each for each in parts if each.verdict.role in DRAWN]
    others = sorted(parts, key=lambda each: each.stored.size)
    obstacles = []
    for findings in [drawn, *([each] for each in others)] if is_proportional(layer) or layer.facts.projects else []:
        scaled = {each.stored for each in findings}
        powers = {degree(weight, scaled, zero) for weight in weights}
        if len(powers) == 1 and (power := powers.pop()):
            if not (obstacle := _obstacle(plan, findings)):
                return all_parts._replace(findings=findings, degree=power)
            obstacles.append(obstacle)
    return all_parts._replace(findings=[], obstacle=(*obstacles, "its output is not proportional to its weights")[0])


def is_proportional(layer: Node) -> bool:
    """Whether its output is proportional to its weight, but for a bias."""
    has_addend = any(value and layer.facts.role(slot) is Role.ADDEND for slot, value in enumerate(layer.inputs))
    is_bent = layer.attribute("activation") and layer.fused_traits.isdisjoint((Trait.RECTIFIES, Trait.LEAKS))
    return layer.facts.linear and not is_bent and not has_addend


def _obstacle(plan: Plan, findings: list[Finding]) -> str | None:
    if not all(finding in plan.draws for finding in findings):
        return "its weight is kept"
    if not plan.settled.isdisjoint(findings):
        return "it shares its weight with an earlier file"
    return None if all(plan.draws[each].std or plan.draws[each].mean for each in findings) else "its weight is zero"
