"""What the graph does with each static value, worked backwards from where it meets an activation.

An operator's table row gives the role of a value that it reads. A node that only combines static values hands
each role on to its operands: the weight stays a weight behind a Transpose, and the `g` of `g * v / |v|` is a factor.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from onnxinit.analysis.codes import Quantization
from onnxinit.analysis.graph import OPERANDS, Graph, Node, Value, scalar
from onnxinit.analysis.operators import DRAWN, Kind, Role
from onnxinit.analysis.shapes import Shapes

ZEROS = {Role.BIAS, Role.ADDEND, Role.STATE, Role.UNREAD}
ONES = {Role.SCALE, Role.VARIANCE, Role.FACTOR}
MAX_USES = 4096  # handed on through one node, which keeps the work linear
_SQUASHING = {"Exp", "Sigmoid", "Tanh", "Softplus", "Softmax", "Erf", "Sin", "Cos"}


@dataclass(eq=False, slots=True)
class Use:
    role: Role
    node: Node | None  # the reader, or None for a graph output
    slot: int
    onward: "Use | None" = None  # the use of the reader's output that this one serves
    last: "Use | None" = None  # the end of that chain
    weak: bool = False  # counts only if the value has no other use

    @property
    def end(self) -> "Use":
        return self.last or self

    @property
    def between(self) -> list[Node]:
        """The nodes that the value passes through before its last reader."""
        return [hop.node for hop in self.hops() if hop.onward and hop.node]

    def hops(self) -> Iterator["Use"]:
        use: Use | None = self
        while use:
            yield use
            use = use.onward


def find_uses(graph: Graph, shapes: Shapes, quantization: Quantization) -> dict[Value, list[Use]]:
    uses: dict[Value, list[Use]] = {}

    def settle(value: Value) -> list[Use]:
        found = uses.get(value, [])[::-1] + [Use(Role.DATA, None, 0)] * value.is_output
        uses[value] = [use for use in found if not use.weak] or found
        return uses[value]

    for node in reversed(graph.nodes):
        inner = node.output is not None and node.output.static and not node.bodies and not node.output.stored
        onward: list[Use] = []
        if inner:
            found = (use for value in node.outputs if value for use in settle(value))
            onward = list({(use.role, use.end.node, use.end.slot): use for use in found}.values())[:MAX_USES]
        for slot, value in enumerate(node.inputs):
            if not value or not value.bulk:
                continue
            role, own = node.facts.role(slot), uses.setdefault(value, [])
            if role is Role.SHAPE or (node.bodies and _is_linked(node, slot, value)):
                continue
            if (node, slot) in quantization.of_edge:
                own.append(Use(Role.CODING, node, slot))
            elif not inner:
                own.append(Use(_direct(node, slot), node, slot))
            elif role in OPERANDS:
                own += (_handed(node, slot, value, use) for use in reversed(onward) if use.role is not Role.SETTING)
                own += [Use(Role.SETTING, node, slot)] * any(use.role is Role.SETTING for use in onward)
            else:
                own.append(Use(Role.OPAQUE if _is_codebook(node, onward, shapes) else role, node, slot))
    for holding in graph.holdings:
        for value in holding.values:
            settle(value)
    return uses


def _is_linked(node: Node, slot: int, value: Value) -> bool:
    return any(reader.link and reader.proto is node.proto and reader.slot == slot for reader, _ in value.readers)


def _direct(node: Node, slot: int) -> Role:
    role = node.facts.role(slot)
    if role is Role.WEIGHT and slot == 0 and all(value.static for value in node.operands()):
        return Role.DATA  # learned queries, with the layer's weight on the other side
    return role


def _is_codebook(node: Node, onward: list[Use], shapes: Shapes) -> bool:
    """Whether a Gather builds a weight from a list of centroids, so that its indices are the learned part."""
    if node.op != "Gather" or not any(use.role is Role.WEIGHT for use in onward):
        return False
    table, indices = node.input(0), node.input(1)
    return table is not None and indices is not None and len(shapes.nominal(table)) == 1 < len(shapes.nominal(indices))


def _handed(node: Node, slot: int, value: Value, use: Use) -> Use:
    """Return the use that an operand gets from one use of the node's result."""
    role, weak = use.role, use.weak
    if node.facts.kind is Kind.MOVE or role in (Role.CODING, Role.OPAQUE):
        pass
    elif node.facts.kind is Kind.LAYER:  # a product of stored matrices: its own shapes give the fans
        return Use(Role.BIAS if role in ZEROS and slot == 0 else Role.WEIGHT, node, slot, weak=role in ONES)
    elif node.facts.role(slot) in (Role.ADDEND, Role.FACTOR) and len(operands := node.operands()) > 1:
        main = operands[0] if node.op == "Div" else max(operands, key=lambda operand: operand.bulk)
        if node.facts.role(slot) is Role.FACTOR:
            role, weak = _factor_role(node, value is main, role), weak or role in ZEROS
        elif value is not main:
            role = Role.ADDEND if role not in DRAWN else Role.STATE
        elif role in ONES and any(scalar(operand) == 1 for operand in operands if operand is not main):
            role = Role.BIAS  # a scale stored as its distance from 1
    elif node.op == "Pow" and slot == 1:
        role = Role.FACTOR
    elif node.op in _SQUASHING and role in ONES | ZEROS:
        role = Role.STATE
    elif node.op == "Log" or (node.op == "Sqrt" and role in ONES):
        role = Role.VARIANCE if role in (Role.SCALE, Role.VARIANCE) else Role.FACTOR
    elif node.facts.kind is not Kind.POINTWISE:
        role, weak = Role.DATA, True
    return Use(role, node, slot, use, use.end, weak)


def _factor_role(node: Node, is_main: bool, role: Role) -> Role:
    return role if is_main or (role in ZEROS and node.op != "Div") else Role.FACTOR
