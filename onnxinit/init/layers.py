"""The layers of a model, each with its learned weights and its bias."""

from dataclasses import dataclass, replace

from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.ops.facts import DRAWN, Kind, Role, Trait
from onnxinit.structure.biases import find_bias
from onnxinit.structure.degrees import parts_of
from onnxinit.verdicts.findings import Analysis, Finding

SECOND_AXIS = 0  # in place of an axis from the end, where the channels are on axis 1 and the rank is not known


@dataclass(frozen=True, eq=False)
class Layer:
    """A node whose output is made by a weight and shifted by a bias."""

    node: Node
    output: Value  # in real values, so for an integer product it comes after the scale
    weights: tuple[Finding, ...]  # the learned tensors that its weight is made of. Most layers have one.
    bias: Finding | None = None  # never a norm's running mean, though that has the same role
    bias_node: Node | None = None  # that adds the bias: the node itself, or an Add after it
    weight_inputs: tuple[Value, ...] = ()  # the inputs that those tensors become
    # What `scalable_layers` adds:
    degree: float = 1  # The output grows with this power of the weights.
    obstacle: str | None = None  # why it cannot be scaled
    # Where its channels are scaled one by one:
    channels: int = 1
    channel_axis: int = -1  # of the output, counted from the end
    channel_stride: int = 1  # how far apart the channels lie in the weight

    @property
    def is_proportional(self) -> bool:
        """Whether its output is proportional to its weight, but for a bias."""
        node = self.node
        has_addend = any(value and node.facts.role(slot) is Role.ADDEND for slot, value in enumerate(node.inputs))
        is_bent = node.attribute("activation") and node.fused_traits.isdisjoint((Trait.RECTIFIES, Trait.LEAKS))
        return node.facts.linear and not is_bent and not has_addend


def find_layers(analysis: Analysis) -> list[Layer]:
    """Each convolution, matrix product, lookup and recurrent or fused layer with a learned weight, in graph order."""
    learned = {each.stored: each for each in analysis.learned if each.verdict.role is not Role.CODING}
    from_inputs = _reached_by_inputs(analysis.graph)
    layers = []
    for node in analysis.graph.nodes:
        if node.facts.kind is not Kind.LAYER or not node.output or node.output.static:
            continue
        inputs = _weight_inputs(node, from_inputs)
        weights = tuple(learned[part] for value in inputs for part in parts_of(value) if part in learned)
        if weights:
            layers.append(_layer(analysis, node, node.output, weights, inputs))
    return layers


def _reached_by_inputs(graph: Graph) -> set[Value]:
    reached = set(graph.inputs)
    for node in graph.nodes:
        reached.update(value for bodies in node.bodies.values() for body in bodies for value in body.inputs)
        if node.bodies or any(value in reached and not value.static for value in node.inputs if value):
            reached.update(filter(None, node.outputs))
    return reached


def _layer(
    analysis: Analysis, node: Node, output: Value, weights: tuple[Finding, ...], inputs: tuple[Value, ...]
) -> Layer:
    layer = Layer(node, analysis.quantization.layer_output(node) or output, weights, weight_inputs=inputs)
    bias = find_bias(node, analysis.quantization)
    if not bias:
        return layer
    return replace(layer, bias_node=bias.node, bias=analysis.finding(bias.stored) if bias.stored else None)


def _weight_inputs(node: Node, from_inputs: set[Value]) -> tuple[Value, ...]:
    """The weights that multiply the node's input first. A standardized weight passes a norm, and so is not static."""
    weights = []
    for slot, value in enumerate(node.inputs):
        if value and node.facts.role(slot) in DRAWN:
            is_computed = value not in from_inputs and value.producer is not None
            if value.static or (is_computed and parts_of(value)):
                weights.append(value)
    projecting = [value for value in map(node.input, node.facts.projects) if value and value in weights]
    return tuple(projecting or weights[-1:])
