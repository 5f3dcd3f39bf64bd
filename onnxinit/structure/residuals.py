"""Find the last scale or weight of each residual branch."""

from collections.abc import Container
from typing import NamedTuple

from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value, readers
from onnxinit.ops.facts import Trait


class BranchEnd(NamedTuple):
    node: Node
    is_rectified: bool  # on its way to the sum. A Relu passes no gradient back to a value of exactly zero.


def branch_ends(graph: Graph, scaling: Container[Node]) -> set[BranchEnd]:
    """Return the last node of each residual branch that is in `scaling`: has a weight or a scale of its own.

    A sum is residual if one operand passes through more layers than the other since they parted, and goes nowhere else.
    """
    depth: dict[Value, int] = {}
    ends = set()
    for node in graph.nodes:
        given = walks.activations(node)
        deepest = max((depth.get(value, 0) for value in given), default=0)
        depth.update((value, deepest + walks.has_weight(node)) for value in node.outputs if value)
        if _is_sum(node) and len(given) == 2:
            shortcut, branch = sorted(given, key=lambda value: depth.get(value, 0))
            for skip, deep in ((shortcut, branch), (branch, shortcut)):  # In `x + a(x) + b(x)`, b is no deeper.
                is_deeper = depth.get(deep, 0) > depth.get(skip, 0) or _is_sum(walks.maker(skip))
                end = _last_scaling_node(deep, scaling) if is_deeper and len(readers(deep)) == 1 else None
                if end and _descends(deep, _shortcut_values(skip), depth):
                    ends.add(end)
                    break
    return ends


def _is_sum(node: Node | None) -> bool:
    """Of activations, which a layer's bias is not."""
    return node is not None and node.has(Trait.ADDS) and len(walks.activations(node)) > 1


def _last_scaling_node(value: Value, scaling: Container[Node]) -> BranchEnd | None:
    is_rectified = False
    for earlier in walks.walk([value], _zero_comes_from, max_items=walks.MAX_SEARCHED):
        node = earlier.producer
        if not node or node.has(Trait.RESAMPLES):  # That is a feature pyramid's sum.
            return None
        if node in scaling:
            return BranchEnd(node, is_rectified)
        is_rectified |= node.has(Trait.RECTIFIES)
    return None


def _zero_comes_from(value: Value) -> list[Value]:
    """Step back through what keeps a zero zero: biases, rearrangements, rectifiers and gates."""
    node = value.producer
    if not node or not (walks.moves(node) or node.has(Trait.AFFINE, Trait.KEEPS_ZERO)):
        return []
    given = walks.activations(node)
    if node.has(Trait.MULTIPLIES) and len(given) == 2:
        return [each for each in given if not _is_gate(each)][:1]
    return given if len(given) == 1 else []


def _is_gate(value: Value) -> bool:
    node = walks.maker(value)
    return node is not None and node.has(Trait.GATES)


def _shortcut_values(shortcut: Value) -> set[Value]:
    """The shortcut's own values, back through at most one projection."""

    def step(reached: tuple[Value, int]) -> list[tuple[Value, int]]:
        value, projections = reached
        if not value.producer:
            return []
        projections += walks.has_weight(value.producer)
        return [(each, projections) for each in walks.activations(value.producer)] if projections <= 1 else []

    return {shortcut, *(value for value, _ in walks.walk(step((shortcut, 0)), step, walks.MAX_STEPS))}


def _descends(branch: Value, starts: set[Value], depth: dict[Value, int]) -> bool:
    """Whether the branch comes from one of these values."""
    floor = min(depth.get(value, 0) for value in starts)

    def step(value: Value) -> list[Value]:
        return walks.activations(value.producer) if value.producer and depth.get(value, 0) >= floor else []

    return branch not in starts and not starts.isdisjoint(walks.walk([branch], step, max_items=walks.MAX_SEARCHED))
