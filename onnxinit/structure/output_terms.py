"""What the graph says of each output, for a comparison: its fills, its scores, and whether its rows have an order."""

from collections.abc import Callable

from onnxinit.compare.terms import DEEP_FILL, Terms
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value, scalar
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Kind, Trait

SAMPLED_VALUES = 1 << 16  # of a stored mask. Its fill is in its first rows.


def find_output_terms(graph: Graph) -> dict[str, Terms]:
    ranking = _rankings_before(graph)
    filled = {node: each.stored for each in graph.holdings for node, _ in each.attribute_of if node.has(Trait.FILLS)}
    return {output.name: _terms_of(output, ranking.get(output, frozenset()), filled) for output in graph.main.outputs}


def _terms_of(output: Value, rankings: frozenset[Node], filled: dict[Node, Stored]) -> Terms:
    tail = _before(output, lambda node: not _is_layer(node))
    head = _before(output, _keeps_winner)
    counts = (scalar(node.input(1)) or node.attribute("k") for node in rankings if node.has(Trait.RANKS))
    return Terms(
        fills=tuple({fill for node in tail if not _is_layer(node) for fill in _fills(node, filled)}),
        has_scores=any(map(_gives_scores, tail)),
        is_head=any(node.facts.kind is Kind.LAYER or _gives_scores(node) for node in head),
        is_label=any(node.has(Trait.PREDICTS) for node in _before(output, _keeps_label)),
        is_ranked=bool(rankings),
        is_selection=not rankings.isdisjoint(tail),
        ranks=tuple(int(count) for count in counts if count),
    )


def _before(output: Value, through: Callable[[Node], bool]) -> list[Node]:
    """The nodes that lead to it, as far back as the first that `through` does not accept."""

    def step(node: Node) -> list[Node]:
        return [value.producer for value in node.inputs if value and value.producer] if through(node) else []

    return list(walks.walk([output.producer] if output.producer else [], step, max_items=walks.MAX_SEARCHED))


def _is_layer(node: Node) -> bool:
    return node.facts.kind in (Kind.LAYER, Kind.NORM) or node.has(Trait.PREDICTS)


def _gives_scores(node: Node) -> bool:
    is_bounded = node.facts.bound is not None and not node.has(Trait.KEEPS_ZERO)
    return (is_bounded and node.has(Trait.SOFTMAX, Trait.GATES)) or node.has(Trait.PREDICTS)


def _keeps_winner(node: Node) -> bool:
    """Whether it may stand between a layer that scores the classes and the output."""
    if node.facts.kind is Kind.POINTWISE and not node.has(Trait.AFFINE, Trait.SOFTMAX, Trait.LOGARITHM):
        return False
    return len(walks.activations(node)) == 1 and not _is_layer(node) and not node.has(Trait.RANKS, Trait.SELECTS)


def _keeps_label(node: Node) -> bool:
    return walks.moves(node) or node.has(Trait.PICKS)


def _fills(node: Node, filled: dict[Node, Stored]) -> list[float]:
    """The extremes of the stored floats that it reads. A number that is only added to or multiplied is no fill."""
    stored = [value.stored for value in node.inputs if value and value.stored]
    if node in filled:
        stored.append(filled[node])
    extremes = [extreme for each in stored for extreme in _extremes(each)]
    if walks.is_affine(node):
        return [extreme for extreme in extremes if extreme <= -DEEP_FILL]
    return [extreme for extreme in extremes if extreme]


def _extremes(stored: Stored) -> list[float]:
    if not stored.is_float or stored.absent or not stored.size:
        return []
    values = stored.read(0, SAMPLED_VALUES)
    return [float(values.min()), float(values.max())]


def _rankings_before(graph: Graph) -> dict[Value | None, frozenset[Node]]:
    """For each activation, the nodes before it that pick rows by their values."""
    found: dict[Value | None, frozenset[Node]] = {}
    for node in graph.nodes:
        before = [found[value] for value in node.inputs if value in found]
        if node.has(Trait.RANKS, Trait.SELECTS) and node.output and not node.output.static:
            before.append(frozenset([node]))
        if before:
            rankings = before[0] if len(set(before)) == 1 else frozenset.union(*before)
            found |= {value: rankings for value in node.outputs if value}
    return found
