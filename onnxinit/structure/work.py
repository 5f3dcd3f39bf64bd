"""Find where the amount of a graph's work depends on values, and so on the weights."""

from collections.abc import Iterator

from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.ops.facts import Kind, Role, Trait


def find_value_dependent(graph: Graph) -> list[Node]:
    """The nodes whose work follows from what a layer computes: selections, sizes, counts and conditions."""
    return [node for node, _ in _value_dependent(graph)]


def predicts_sizes(graph: Graph) -> bool:
    """Whether a layer computes a size, as a speech model does the length of each sound."""
    return any(is_size for _, is_size in _value_dependent(graph))


def _value_dependent(graph: Graph) -> Iterator[tuple[Node, bool]]:
    from_layers: set[Value | None] = set()
    for node in graph.nodes:
        roles = {node.facts.role(slot) for slot, value in enumerate(node.inputs) if value in from_layers} - {Role.SHAPE}
        selects = node.has(Trait.SELECTS) and (roles or node.bodies)
        if Role.SETTING in roles or selects or not from_layers.isdisjoint(_loop_conditions(node)):
            yield node, Role.SETTING in roles and node.facts.kind is Kind.GENERATOR
        if roles or node.bodies or walks.has_weight(node):
            from_layers.update(filter(None, node.outputs))


def _loop_conditions(node: Node) -> list[Value]:
    if not node.has(Trait.LOOPS):
        return []
    return [body.outputs[0] for bodies in node.bodies.values() for body in bodies if body.outputs]
