"""Carry the source's verdicts through the cuts.

A cut removes the nodes and the records that a verdict rested on, and inlining renames tensors. So each verdict is
written into its tensor's doc_string, which every copy keeps and the disguise removes.
"""

from collections.abc import Collection, Iterable

from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.graph.stored import Stored
from onnxinit.init.choice import Choice
from onnxinit.init.history import History
from onnxinit.ops.facts import Role
from onnxinit.verdicts.findings import Analysis, Statements
from onnxinit.verdicts.policy import Stated

LEARNED = "onnxinit: learned"
CONSTANT = "onnxinit: constant"


def mark_verdicts(analysis: Analysis) -> None:
    """A fill that is learned for some readers only gets no mark, and is judged again by those that are left."""
    learned = {finding.stored for finding in analysis.learned}
    constant = {finding.stored for finding in analysis.findings if not finding.verdict.learned}
    for stored in learned ^ constant:
        stored.proto.doc_string = LEARNED if stored in learned else CONSTANT


def may_be_learned(stored: Stored) -> bool:
    return stored.proto.doc_string != CONSTANT


class MarkedHistory(History):
    """States what the marks say."""

    def statements(self, choice: Choice, new_tensors: Collection[str]) -> Statements:
        def statement(stored: Stored, readers: Iterable[Node]) -> Stated | None:
            mark = stored.proto.doc_string
            return Stated(mark == LEARNED, "exporter") if mark in (LEARNED, CONSTANT) else None

        return statement


def reached_by_weights(graph: Graph) -> set[str]:
    """The names of the values that may tell of the training."""
    learned = [holding for holding in graph.holdings if may_be_learned(holding.stored)]
    values = [value for holding in learned for value in holding.values]
    outputs = [value for holding in learned for node, _ in holding.attribute_of for value in node.outputs if value]
    return reached_by(graph, [*values, *outputs])


def reached_by(graph: Graph, first: list[Value], through_shapes: bool = False) -> set[str]:
    """A shape tells nothing of the values. What comes out of a subgraph is taken to tell of everything."""
    reached = set(first)
    for node in graph.nodes:
        slots = (slot for slot, value in enumerate(node.inputs) if value in reached)
        if (node.bodies and first) or any(through_shapes or node.facts.role(slot) is not Role.SHAPE for slot in slots):
            reached.update(filter(None, node.outputs))
    return {value.name for value in reached}
