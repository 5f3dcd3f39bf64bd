"""Find, for each layer, the fresh tensors through which a plan can scale its output."""

from dataclasses import replace

from onnxinit.graph.stored import Stored
from onnxinit.init.layers import Layer
from onnxinit.init.plan import Plan
from onnxinit.ops.facts import DRAWN
from onnxinit.structure.degrees import degree
from onnxinit.verdicts.findings import Finding


def scalable_layers(plan: Plan) -> list[Layer]:
    """Each layer, with only those of its weights through which the plan can scale it, or with the obstacle."""
    zero = {finding.stored for finding in plan.draws if plan.is_zero(finding)}
    zero.update(point for quantized in plan.selection.requantized for point in quantized.zero_points)
    return [_scalable(plan, layer, zero) for layer in plan.layers]


def _scalable(plan: Plan, layer: Layer, zero: set[Stored]) -> Layer:
    """The drawn weights if they will do, or else any one tensor that the layer grows with, such as a gain."""
    obstacles = []
    if layer.is_proportional or layer.node.facts.projects:
        drawn = tuple(each for each in layer.weights if each.verdict.role in DRAWN)
        single = [(each,) for each in sorted(layer.weights, key=lambda each: each.stored.size)]
        for weights in (drawn, *single):
            power = _common_degree(layer, weights, zero)
            if not power:
                continue
            obstacle = _obstacle(plan, weights)
            if not obstacle:
                return replace(layer, weights=weights, degree=power)
            obstacles.append(obstacle)
    obstacles.append("its output is not proportional to its weights")
    return replace(layer, weights=(), obstacle=obstacles[0])


def _common_degree(layer: Layer, weights: tuple[Finding, ...], zero: set[Stored]) -> float | None:
    scaled = {each.stored for each in weights}
    powers = {degree(value, scaled, zero) for value in layer.weight_inputs}
    return powers.pop() if len(powers) == 1 else None


def _obstacle(plan: Plan, weights: tuple[Finding, ...]) -> str | None:
    if not all(each in plan.draws for each in weights):
        return "its weight is kept"
    if not plan.repeated.isdisjoint(weights):
        return "it shares its weight with an earlier file"
    if any(map(plan.is_zero, weights)):
        return "its weight is zero"
    if not plan.pinned.isdisjoint(weights):
        return "its weight starts near zero"
    return None
