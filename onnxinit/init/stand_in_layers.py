"""The layers whose outputs a stand-in can give its source's statistics.

Besides convolutions and products, those are norms, and vectors that scale or shift an activation. Each keeps only the
weights and the bias that the plan may change, so it can lack either.
"""

import math
from dataclasses import replace

from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Scope, origin
from onnxinit.graph.stored import Stored
from onnxinit.init.layers import SECOND_AXIS, Layer
from onnxinit.init.plan import Plan
from onnxinit.init.scalable import scalable_layers
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.verdicts.findings import Analysis, Finding
from onnxinit.verdicts.uses import Use


def adjustable_layers(plan: Plan) -> list[Layer]:
    analysis = plan.selection.analysis
    free = _free_tensors(plan)
    uses = {(each, use.end.node): use for each in free.values() for use in reversed(each.uses)}
    scalable = {layer.node: layer for layer in scalable_layers(plan) if not layer.obstacle}
    looped = _looped_scopes(analysis.graph)
    layers = []
    for node in analysis.graph.nodes:
        if node.scope in looped or not node.output or node.output.static:
            continue
        own = _own_tensors(analysis, node, free)
        layer = scalable.get(node)
        if layer and layer.is_proportional and not node.attribute("activation"):
            layer = _with_own_bias(layer, own)
            if layer.weights[0] in own.values() and (use := uses.get((layer.weights[0], node))):
                layer = _by_channel(analysis, layer, use)
        elif node.facts.kind is Kind.NORM:
            layer = _of_norm(node, own)
        else:
            layer = _of_arithmetic(analysis, node, own)
        if layer:
            layers.append(layer)
    return layers


def shifted_later(layers: list[Layer]) -> set[Node]:
    """The layers without a bias whose mean the next one sets, as an Add or a BatchNormalization does."""
    shifting = {layer.node: layer for layer in layers if layer.bias and layer.node.facts.kind is not Kind.LAYER}
    found = set()
    for layer in layers:
        after = (node for node, _ in walks.only_readers(layer.output) if not walks.moves(node))
        following = next(after, None)
        if layer.bias or not following or following not in shifting:
            continue
        if not shifting[following].weights or following.has(Trait.CHANNELS_FIRST):
            found.add(layer.node)
    return found


def _free_tensors(plan: Plan) -> dict[Stored, Finding]:
    """Those that can be given a gain or a shift for each channel."""
    return {each.stored: each for each in plan.draws if each not in plan.repeated and each.stored.sparse_shape is None}


def _own_tensors(analysis: Analysis, node: Node, free: dict[Stored, Finding]) -> dict[int, Finding]:
    """The free tensors that a node reads, by input. Of one that is cut at computed bounds, the part is not known."""
    own = {}
    for slot, value in enumerate(node.inputs):
        stored = origin(value)
        if value and stored in free and analysis.shapes.is_exact(value):
            own[slot] = free[stored]
    return own


def _looped_scopes(graph: Graph) -> set[Scope]:
    """One gain cannot suit every step of a loop."""
    looped: set[Scope] = set()
    for node in reversed(graph.nodes):
        if node.scope in looped or not node.has(Trait.BRANCHES):
            looped.update(body for bodies in node.bodies.values() for body in bodies)
    return looped


def _with_own_bias(layer: Layer, own: dict[int, Finding]) -> Layer:
    """An Add after it is a layer by itself here."""
    if layer.bias_node is layer.node and layer.bias in own.values() and layer.node.attribute("beta", 1) == 1:
        return layer
    return replace(layer, bias=None, bias_node=None)


def _by_channel(analysis: Analysis, layer: Layer, use: Use) -> Layer:
    """Give it its channels, if each is one slice of the stored weight and has one number of the bias."""
    layout = analysis.layout(use)
    matrix = analysis.matrix(layer.weights[0], use)
    if not layout or not matrix or layout.channel_axis is None or layer.degree != 1:
        return layer
    shape, out_axis = matrix
    if layer.node.facts.layout == "table":
        out_axis = len(shape) - 1
    if shape[out_axis] != layout.outputs or (layer.bias and layer.bias.stored.size != layout.outputs):
        return layer
    stride = math.prod(shape[out_axis + 1 :])
    return replace(layer, channels=layout.outputs, channel_axis=layout.channel_axis, channel_stride=stride)


def _of_norm(node: Node, own: dict[int, Finding]) -> Layer | None:
    slot = next((slot for slot in own if node.facts.role(slot) is Role.SCALE), None)
    if slot is None or not node.output:
        return None
    scale = own[slot]
    axis = SECOND_AXIS if node.has(Trait.CHANNELS_FIRST) else -1
    layer = Layer(node, node.output, (scale,), channels=scale.stored.size, channel_axis=axis)
    bias = own.get(slot + 1)
    if not bias or bias.stored.size != scale.stored.size:
        return layer
    if node.has(Trait.ADDS) and node.facts.input_names[slot + 1] == "bias":  # It is added ahead of the norm.
        return layer
    return replace(layer, bias=bias, bias_node=node)


def _of_arithmetic(analysis: Analysis, node: Node, own: dict[int, Finding]) -> Layer | None:
    """A vector that multiplies or shifts an activation, as in a norm that is spelled out or a bias that is apart."""
    if not own or not walks.is_affine(node) or not node.output:
        return None
    slot = min(own)
    vector = own[slot]
    size = vector.stored.size
    value = node.inputs[slot]
    if not value or not vector.stored.is_vector or size == 1:
        return None
    shape = analysis.shapes.nominal(value)
    if size not in shape or math.prod(shape) != size:
        return None
    layer = Layer(node, node.output, (), channels=size, channel_axis=shape.index(size) - len(shape))
    if node.has(Trait.ADDS) and vector.verdict.role is Role.BIAS:
        return replace(layer, bias=vector, bias_node=node)
    if node.has(Trait.MULTIPLIES) and vector.verdict.role in (Role.SCALE, Role.FACTOR):
        return replace(layer, weights=(vector,))
    return None
