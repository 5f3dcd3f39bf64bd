"""The places where a stand-in can be given its source's statistics: each has a gain, a shift or both."""

import math
from typing import NamedTuple

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Scope, Value, origin, readers
from onnxinit.init.layers import Carrier, find_carriers, is_proportional
from onnxinit.init.plan import Plan
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.verdicts.findings import Finding
from onnxinit.verdicts.uses import Use

SECOND = 0  # in place of an axis from the end, where the channels are on axis 1 and the rank is not known


class Site(NamedTuple):
    """A node's output, which is `gain * something + shift` channel by channel."""

    node: Node
    output: Value
    channels: int  # or 1, if all must be scaled alike
    axis: int  # counted from the end
    gain: Carrier | None
    stride: int = 1  # between the channels, in the tensor that carries the gain
    shift: Finding | None = None
    is_shifted_later: bool = False

    @property
    def findings(self) -> list[Finding]:
        return [*(self.gain.findings if self.gain else ()), *filter(None, [self.shift])]

    @property
    def is_lookup(self) -> bool:
        """Its table is its output, so that can take the shift too."""
        return self.node.facts.layout == "table" and self.channels > 1


def find_sites(plan: Plan) -> list[Site]:
    graph = plan.prepared.analysis.graph
    free = {each.stored: each for each in plan.draws if each not in plan.settled and each.stored.sparse_shape is None}
    carriers, looped = {each.layer: each for each in find_carriers(plan) if not each.obstacle}, set[Scope]()
    for node in reversed(graph.nodes):  # One gain cannot suit every step of a loop.
        if node.scope in looped or not node.has(Trait.BRANCHES):
            looped.update(body for bodies in node.bodies.values() for body in bodies)
    sites, uses = {}, {(each, use.end.node): use for each in free.values() for use in reversed(each.uses)}
    for node in (node for node in graph.nodes if node.scope not in looped and node.output and not node.output.static):
        own = {slot: free[stored] for slot, value in enumerate(node.inputs) if (stored := origin(value)) in free}
        if node in carriers and is_proportional(node) and not node.attribute("activation"):
            sites[node] = _of_layer(plan, carriers[node], own, uses.get((carriers[node].findings[0], node)))
        elif own and (site := _of_norm(node, own) if node.facts.kind is Kind.NORM else _of_arithmetic(plan, node, own)):
            sites[node] = site
    return [site._replace(is_shifted_later=_is_shifted_later(site, sites)) for site in sites.values()]


def _of_layer(plan: Plan, carrier: Carrier, own: dict[int, Finding], use: Use | None) -> Site:
    """`use` is the layer's use of its weight."""
    node, weight = carrier.layer, carrier.findings[0]
    bias = next((each for slot, each in own.items() if node.facts.role(slot) is Role.BIAS), None)
    bias = bias if node.attribute("beta", 1) == 1 else None
    analysis, alike = plan.prepared.analysis, Site(node, carrier.output, 1, -1, carrier, shift=bias)
    seen, matrix = (
        (analysis.layout(use), analysis.matrix(weight, use)) if use and weight in own.values() else (None, None)
    )
    if not seen or not matrix or seen.channel_axis is None or carrier.degree != 1:
        return alike
    shape, out_axis = matrix
    out_axis = len(shape) - 1 if node.facts.layout == "table" else out_axis
    if shape[out_axis] != seen.outputs or (bias and bias.stored.size != seen.outputs):
        return alike
    return alike._replace(channels=seen.outputs, axis=seen.channel_axis, stride=math.prod(shape[out_axis + 1 :]))


def _of_norm(node: Node, own: dict[int, Finding]) -> Site | None:
    slot = next((slot for slot in own if node.facts.role(slot) is Role.SCALE), None)
    if slot is None or not node.output:
        return None
    scale, shift = own[slot], own.get(slot + 1)
    is_inner = shift and node.has(Trait.ADDS) and node.facts.input_names[slot + 1] == "bias"  # added ahead of the norm
    shift = shift if shift and not is_inner and shift.stored.size == scale.stored.size else None
    axis = SECOND if node.has(Trait.CHANNELS_FIRST) else -1
    return Site(node, node.output, scale.stored.size, axis, Carrier(node, node.output, [scale]), shift=shift)


def _of_arithmetic(plan: Plan, node: Node, own: dict[int, Finding]) -> Site | None:
    """A vector that multiplies or shifts an activation, as in a norm that is spelled out or a bias that is apart."""
    (slot, finding), *_ = own.items()
    value, output = node.inputs[slot], node.output
    if not walks.is_affine(node) or not value or not output or not finding.stored.is_vector or finding.stored.size == 1:
        return None
    shape = plan.prepared.analysis.shapes.nominal(value)
    if finding.stored.size not in shape or math.prod(shape) != finding.stored.size:
        return None
    site = Site(node, output, finding.stored.size, shape.index(finding.stored.size) - len(shape), None)
    if node.has(Trait.ADDS) and finding.verdict.role is Role.BIAS:
        return site._replace(shift=finding)
    is_scale = node.has(Trait.MULTIPLIES) and finding.verdict.role in (Role.SCALE, Role.FACTOR)
    return site._replace(gain=Carrier(node, output, [finding])) if is_scale else None


def _is_shifted_later(site: Site, sites: dict[Node, Site]) -> bool:
    value = site.output
    for _ in range(walks.MAX_STEPS):
        after = readers(value)
        if site.shift or len(after) != 1 or not (node := after[0][0]).output:
            break
        if node in sites and sites[node].shift and node.facts.kind is not Kind.LAYER:
            return not sites[node].gain or node.has(Trait.CHANNELS_FIRST)
        if not walks.moves(node):
            break
        value = node.output
    return False
