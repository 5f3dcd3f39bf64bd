"""Find the last scale or weight of each residual branch."""

from collections.abc import Container

from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.ops.facts import Trait

MAX_BRANCH_NODES = 1000  # searched for the place where a branch leaves its shortcut


def branch_ends(graph: Graph, carriers: Container[Node]) -> set[Node]:
    """Return the last of the carriers, the nodes with a weight or a scale of their own, in each residual branch.

    A sum is residual if one operand passes through more layers than the other since they parted.
    """
    depth: dict[Value, int] = {}
    ends = set()
    for node in graph.nodes:
        given = walks.activations(node)
        deepest = max((depth.get(value, 0) for value in given), default=0)
        depth.update((value, deepest + walks.has_weight(node)) for value in node.outputs if value)
        if len(given) == 2 and _is_sum(node):
            shortcut, branch = sorted(given, key=lambda value: depth.get(value, 0))
            for skip, deep in ((shortcut, branch), (branch, shortcut)):  # In `x + a(x) + b(x)`, b is no deeper.
                deeper = depth.get(deep, 0) > depth.get(skip, 0) or _is_sum(walks.maker(skip))
                if deeper and (end := _last_carrier(deep, carriers)) and _descends(deep, _shortcut_values(skip), depth):
                    ends.add(end)
                    break
    return ends


def _is_sum(node: Node | None) -> bool:
    return node is not None and node.has(Trait.ADDS)


def _last_carrier(value: Value, carriers: Container[Node]) -> Node | None:
    """Walk back through what keeps a zero zero: biases, rearrangements, rectifiers and gates."""
    for _ in range(2 * walks.MAX_STEPS):
        node = value.producer
        if not node or node.has(Trait.RESAMPLES):  # That is a feature pyramid's sum.
            return None
        if node in carriers:
            return node
        given = walks.activations(node)
        if node.has(Trait.MULTIPLIES) and len(given) == 2:
            given = [each for each in given if not (made := walks.maker(each)) or not made.has(Trait.GATES)][:1]
        if len(given) != 1 or not (walks.moves(node) or node.has(Trait.AFFINE, Trait.KEEPS_ZERO)):
            return None
        value = given[0]
    return None


def _shortcut_values(shortcut: Value) -> set[Value]:
    """The shortcut's own values, back through at most one projection."""
    found, pending = {shortcut}, [(shortcut, 0, 0)]
    for value, layers, steps in pending:
        if (node := value.producer) and steps < walks.MAX_STEPS and layers + walks.has_weight(node) <= 1:
            earlier = walks.activations(node)
            pending += [(each, layers + walks.has_weight(node), steps + 1) for each in earlier if each not in found]
            found.update(earlier)
    return found


def _descends(branch: Value, starts: set[Value], depth: dict[Value, int]) -> bool:
    floor = min(depth.get(value, 0) for value in starts)
    seen, pending = {branch}, [branch]
    for value in pending:
        if value in starts:
            return value is not branch
        if value.producer and depth.get(value, 0) >= floor and len(pending) < MAX_BRANCH_NODES:
            earlier = [each for each in walks.activations(value.producer) if each not in seen]
            seen.update(earlier)
            pending += earlier
    return False
