"""Find a layer's own bias: one of its inputs, or a vector that is added to its output."""

from typing import NamedTuple

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, origin
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Role, Trait
from onnxinit.structure.quantization import Quantization


class Bias(NamedTuple):
    node: Node  # that adds it
    stored: Stored | None  # unless the graph computes it


def find_bias(layer: Node, quantization: Quantization) -> Bias | None:
    for slot, value in enumerate(layer.inputs):
        if value and layer.facts.role(slot) is Role.BIAS:
            return Bias(layer, origin(value))
    output = quantization.layer_output(layer) or layer.output
    after = (reader for reader, _ in walks.only_readers(output) if not _passes_values_on(reader))
    add = next(after, None)
    if add and add.has(Trait.ADDS) and add.scope is layer.scope:
        for stored in map(origin, add.operands()):
            if stored and stored.is_vector:
                return Bias(add, stored)
    return None


def _passes_values_on(node: Node) -> bool:
    """Whether it only rearranges or requantizes one value."""
    return node.has(Trait.QUANTIZES, Trait.DEQUANTIZES) or (walks.moves(node) and len(node.operands()) == 1)
