"""Mark the values that no input's values reach, and tell lookups from other Gathers."""

import math

from onnxinit.graph.nodes import Node, Value, origin, readers
from onnxinit.graph.stored import is_float
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.ops.table import LOOKUP


def mark_static(nodes: list[Node]) -> None:
    for node in nodes:
        kind, results = node.facts.kind, node.outputs
        if Trait.MEASURES_SCALE in node.facts.traits:  # Its scale and zero point are units, whatever it measures.
            results = node.outputs[:1]
            for unit in filter(None, node.outputs[1:]):
                unit.static = True
        if (
            kind is Kind.CONTROL
            or node.bodies
            or not (kind is Kind.GENERATOR or any(v.static for v in node.inputs if v))
        ):
            continue
        if node.has(Trait.PICKS_ALONG_AXIS) and _is_lookup(node):
            node.facts = LOOKUP
            continue
        operands = node.operands()
        combines = operands and all(value.static for value in operands)
        if kind is Kind.GENERATOR or (combines and (kind not in (Kind.LAYER, Kind.NORM) or _composes(node))):
            bulk = _bulk(node, operands)
            for value in results:
                if value and not value.stored:
                    value.static, value.bulk = True, bulk


def _bulk(node: Node, operands: list[Value]) -> int:
    if node.has(Trait.FILLS) and (shape := placeholder_shape(node)):
        return math.prod(shape)
    largest = max((value.bulk for value in operands), default=0)
    return min(largest, 1) if node.has(Trait.REDUCES) else largest


def placeholder_shape(node: Node) -> tuple[int, ...] | None:
    """The shape of a ConstantOfShape that could stand in for a parameter: a float one, of a stored shape."""
    given, fill = node.input(0), node.attribute("value")
    stored = given.stored if given else None
    if not stored or stored.payload or stored.dtype.kind != "i" or (fill and not is_float(fill.data_type)):
        return None
    shape = tuple(stored.read().tolist())
    return shape if min(shape, default=0) > 0 else None


def _is_lookup(node: Node) -> bool:
    """Whether a Gather takes rows of a stored matrix by index, rather than one part of a stack."""
    table, indices = origin(node.input(0)), origin(node.input(1))
    if not table or len(table.sparse_shape or table.shape) != 2:
        return False
    may_be_quantized = table.bits <= 8 and table.dtype.kind != "b"  # Booleans are a mask.
    if not (table.is_float or may_be_quantized):
        return False
    return not indices or bool(indices.shape)


def _composes(node: Node) -> bool:
    """Whether a product of stored tensors builds a parameter, as LoRA's does, rather than being a biased layer."""
    if not node.has(Trait.CONTRACTS) or (node.facts.role(2) is Role.BIAS and node.input(2)):
        return False
    addends = [value for reader, at in readers(node.output) if reader.facts.role(at) is Role.ADDEND
               for value in reader.inputs]  # fmt: skip
    return not any(stored and stored.is_vector for stored in map(origin, addends))
