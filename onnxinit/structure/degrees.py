"""How a weight that the graph computes grows with the tensors that it is made of.

Multiplying them by c multiplies it by c ** degree. That is 1 for a plain weight, 0 for the v of g * v / |v|, and -1 for
the u of a spectral norm's w / (u w v).
"""

from collections.abc import Container

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, scalar
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Kind, Role, Trait

MAX_NODES = 64  # between a stored tensor and its layer
MAX_EPSILON = 1e-3  # An addend under this only keeps a divisor off zero.


class NotHomogeneousError(Exception):
    pass


def parts_of(weight: Value) -> list[Stored]:
    """The stored tensors that its values come from, nearest first."""

    def step(value: Value) -> list[Value]:
        return _read(value.producer) if value.producer and not value.stored else []

    return [value.stored for value in walks.walk([weight], step, max_items=MAX_NODES) if value.stored]


def degree(weight: Value, scaled: Container[Stored], zero: Container[Stored]) -> float | None:
    """`zero` has the tensors that start at zero. None means that the weight grows by no single power."""
    found: dict[Value, float | None] = {}  # None for a value that is as good as zero, and so fits any sum

    def of(value: Value, depth: int) -> float | None:
        if value not in found:
            node = value.producer
            if value.stored or not node or node.facts.kind is Kind.GENERATOR:
                found[value] = 1 if value.stored in scaled else None if value.stored in zero else 0
            elif depth > MAX_NODES:
                raise NotHomogeneousError
            else:
                found[value] = _combined(node, {each: of(each, depth + 1) for each in _read(node)})
        return found[value]

    try:
        return of(weight, 0)
    except NotHomogeneousError:
        return None


def _read(node: Node) -> list[Value]:
    if node.facts.kind is Kind.NORM:  # Its output does not grow with its input.
        return [each for slot, each in enumerate(node.inputs) if each and node.facts.role(slot) is Role.SCALE]
    return node.operands() or list(filter(None, node.inputs[:1]))


def _combined(node: Node, degrees: dict[Value, float | None]) -> float | None:
    given = [degrees[each] for each in _read(node)]
    known = [each for each in given if each is not None]
    if not known or (None in given and node.has(Trait.MULTIPLIES, Trait.CONTRACTS, Trait.DIVIDES)):
        return None
    if node.has(Trait.MULTIPLIES, Trait.CONTRACTS):
        return sum(known)
    if node.has(Trait.DIVIDES):
        return known[0] - known[1]
    if not any(known):
        return 0
    if power := scalar(node.input(1)) if node.has(Trait.RAISES) else node.facts.power:
        return known[0] * power
    sized = {
        each for value, each in degrees.items() if each is not None and not 0 <= (scalar(value) or 1) < MAX_EPSILON
    }
    is_linear = node.facts.kind in (Kind.MOVE, Kind.NORM) or node.facts.role(0) in (Role.ADDEND, Role.THRESHOLD)
    if len(sized) == 1 and (is_linear or node.has(Trait.REDUCES, Trait.NEGATES, Trait.KEEPS_INDICES)):
        return sized.pop()
    raise NotHomogeneousError
