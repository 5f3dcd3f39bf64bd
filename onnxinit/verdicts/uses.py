"""What the graph does with each static value, worked backwards from where it meets an activation.

An operator's table row gives the role of a value that it reads. A node that only combines static values hands
each role on to its operands: the weight stays a weight behind a Transpose, and the `g` of `g * v / |v|` is a factor.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value, scalar
from onnxinit.graph.shapes import Shapes
from onnxinit.ops.facts import DRAWN, OPERANDS, Kind, Role, Trait
from onnxinit.structure.quantization import Quantization

ZEROS = {Role.BIAS, Role.ADDEND, Role.STATE, Role.THRESHOLD, Role.UNREAD}
ONES = {Role.SCALE, Role.VARIANCE, Role.FACTOR}
_STEERING = (Role.SETTING, Role.INDEX)


@dataclass(eq=False, slots=True)
class Use:
    """One way in which a static value reaches the rest of the graph, as a chain of inputs.

    For a weight behind a Transpose, `node` is the Transpose and `onward` is the layer's use of its result. The role is
    the weight's own. A value with several readers has a use for each.
    """

    role: Role
    node: Node | None  # the reader, or None for a graph output
    slot: int  # the reader's input, or -1 for an attribute
    onward: Use | None = None  # the use of the reader's output that this one serves
    last: Use | None = None  # the end of that chain
    weak: bool = False  # counts only if the value has no other use
    builds_weight: bool = False  # indices that pick a weight's values from a list of centroids

    @property
    def end(self) -> Use:
        return self.last or self

    @property
    def where(self) -> str:
        node = self.end.node
        if node is None:
            return "nothing reads it" if self.role is Role.UNREAD else "a graph output"
        return f"input {self.end.slot} of {node.op}" if self.end.slot >= 0 else f"an attribute of {node.op}"

    @property
    def between(self) -> list[Node]:
        """The nodes that the value passes through before its last reader."""
        return [hop.node for hop in self.hops() if hop.onward and hop.node]

    @property
    def is_only_moved(self) -> bool:
        return all(map(walks.moves, self.between))

    def hops(self) -> Iterator[Use]:
        use: Use | None = self
        while use:
            yield use
            use = use.onward


def find_uses(graph: Graph, shapes: Shapes, quantization: Quantization) -> dict[Value, list[Use]]:
    uses: dict[Value, list[Use]] = {}

    def settle(value: Value) -> list[Use]:
        found = uses.get(value, [])[::-1]
        if value.is_output:
            found.append(Use(Role.DATA, None, 0))
        uses[value] = [use for use in found if not use.weak] or found
        return uses[value]

    for node in reversed(graph.nodes):
        inner = node.output is not None and node.output.static and not node.bodies and not node.output.stored
        onward = _distinct([use for value in node.outputs if value for use in settle(value)]) if inner else None
        for slot, value in enumerate(node.inputs):
            if value and value.bulk:
                is_coding = (node, slot) in quantization.of_edge
                own = [Use(Role.CODING, node, slot)] if is_coding else _at_input(node, slot, value, onward, shapes)
                uses.setdefault(value, []).extend(own)
    for holding in graph.holdings:
        for value in holding.values:
            settle(value)
    return uses


def _distinct(uses: list[Use]) -> list[Use]:
    """One use for each last reader. One size or index serves many, so one use stands for all of those."""
    return list(
        {use.role if use.role in _STEERING else (use.role, use.end.node, use.end.slot): use for use in uses}.values()
    )


def _at_input(node: Node, slot: int, value: Value, onward: list[Use] | None, shapes: Shapes) -> list[Use]:
    """`onward` has the uses of the node's results, if those are static too."""
    role = node.facts.role(slot)
    if role is Role.SHAPE or (node.bodies and _is_linked(node, slot, value)):
        return []
    if onward is None:
        is_query = role is Role.WEIGHT and slot == 0 and all(operand.static for operand in node.operands())
        return [Use(Role.DATA if is_query else role, node, slot)]  # Learned queries have the weight on the other side.
    if role in OPERANDS:
        return [_handed(node, slot, value, use) for use in reversed(onward)]
    return [Use(role, node, slot, builds_weight=_is_codebook(node, onward, shapes))]


def _is_linked(node: Node, slot: int, value: Value) -> bool:
    return any(reader.link and reader.proto is node.proto and reader.slot == slot for reader, _ in value.readers)


def _is_codebook(node: Node, onward: list[Use], shapes: Shapes) -> bool:
    """Whether a Gather builds a weight from a list of centroids, so that its indices are the learned part."""
    if not node.has(Trait.PICKS_ALONG_AXIS) or not any(use.role is Role.WEIGHT for use in onward):
        return False
    table, indices = node.input(0), node.input(1)
    return table is not None and indices is not None and len(shapes.nominal(table)) == 1 < len(shapes.nominal(indices))


def _handed(node: Node, slot: int, value: Value, use: Use) -> Use:
    """Return the use that an operand gets from one use of the node's result."""
    role, weak, kind = use.role, use.weak, node.facts.kind
    if role in _STEERING:  # A size or an index is computed from it, so it is none itself past a ranking or a sum.
        stays = kind in (Kind.MOVE, Kind.POINTWISE)
        return Use(role if stays else Role.DATA, node, slot, weak=weak or not stays, builds_weight=use.builds_weight)
    if kind is Kind.MOVE or role in (Role.CODING, Role.OPAQUE):
        pass
    elif kind is Kind.LAYER:  # a product of stored matrices: its own shapes give the fans
        return Use(Role.BIAS if role in ZEROS and slot == 0 else Role.WEIGHT, node, slot, weak=role in ONES)
    elif kind is Kind.POINTWISE:
        weak |= node.has(Trait.MULTIPLIES, Trait.DIVIDES) and role in ZEROS
        role = _pointwise(node, slot, value, role)
    else:
        role, weak = Role.DATA, True
    return Use(role, node, slot, use, use.end, weak)


def _pointwise(node: Node, slot: int, value: Value, role: Role) -> Role:
    """The role of one operand, given that of the result. The largest operand is the main one."""
    operands = node.operands()
    if node.has(Trait.RAISES) and slot == 1:
        return Role.FACTOR
    if node.facts.role(slot) in (Role.ADDEND, Role.FACTOR) and len(operands) > 1:
        main = operands[0] if node.has(Trait.DIVIDES) else max(operands, key=lambda operand: operand.bulk)
        if node.facts.role(slot) is Role.FACTOR:
            return role if value is main or (role in ZEROS and not node.has(Trait.DIVIDES)) else Role.FACTOR
        if value is not main:
            return Role.STATE if role in DRAWN else Role.ADDEND
        is_distance_from_one = role in ONES and any(scalar(other) == 1 for other in operands if other is not main)
        return Role.BIAS if is_distance_from_one else role
    if node.has(Trait.EXPONENTIAL) and role is Role.BIAS:  # the p of log(1 - exp(p)), where 0 would give infinity
        return Role.DECAY
    if node.has(Trait.SQUASHES) and role in ONES | ZEROS:
        return Role.STATE
    if node.has(Trait.LOGARITHM) or (node.has(Trait.NEEDS_POSITIVE) and role in ONES):
        return Role.VARIANCE if role in (Role.SCALE, Role.VARIANCE) else Role.FACTOR
    return role
