"""Remove nodes from the middle of any graph or function, by giving their readers something else to read."""

from collections.abc import Collection

from onnx import FunctionProto, NodeProto, helper

from onnxinit.graph.index import names_read
from onnxinit.ops.facts import OPERANDS, Trait
from onnxinit.ops.table import facts_of
from onnxinit.passes.editor import Editor
from onnxinit.reduction.case import Body, Case, bodies_of, has, subgraphs
from onnxinit.reduction.edges import Edges, with_all_inputs
from onnxinit.reduction.prune import output_names, prune


def bypass(body_number: int, edges: Edges, positions: Collection[int]) -> Case | None:
    """Have the readers of each node read its own operand."""
    case = edges.case.copy()
    body = bodies_of(case.model.proto)[body_number]
    stored = _stored_names(body)
    for node in [body.node[position] for position in positions]:
        facts = facts_of(node.domain, node.op_type, len(node.input))
        operands = (name for slot, name in enumerate(node.input) if name and facts.role(slot) in OPERANDS)
        operand = next((name for name in operands if name not in stored), None)
        if operand and node.output:
            _replace(body, node, node.output[0], operand)
    return _if_it_still_runs(edges, prune(case))


def feed(body_number: int, edges: Edges, positions: Collection[int]) -> Case | None:
    """Have the readers of each node in a subgraph read a new input of the model, whose values are made up."""
    case = edges.case.copy()
    body = bodies_of(case.model.proto)[body_number]
    if isinstance(body, FunctionProto):  # It cannot see the model's inputs.
        return None
    editor = Editor(case.model)
    for node in [body.node[position] for position in positions]:
        for name in list(node.output):
            if declared := edges.input_type(name):
                fed = case.graph.input.add(name=editor.unused_name(name), type=declared)
                _replace(body, node, name, fed.name)
    return _if_it_still_runs(edges, with_all_inputs(prune(case)))


def _stored_names(body: Body) -> set[str]:
    constants = {name for node in body.node if has(node, Trait.HOLDS) for name in node.output}
    return constants if isinstance(body, FunctionProto) else constants | {tensor.name for tensor in body.initializer}


def _replace(body: Body, node: NodeProto, old: str, new: str) -> None:
    """An output of the body keeps its name. It moves to the node that makes `new`, or else to a copy."""
    _rename_reads(body, old, new)
    if old not in output_names(body):
        return
    node.output[:] = ["" if name == old else name for name in node.output]
    producer = next((each for each in body.node if new in each.output), None)
    if producer and new not in output_names(body):
        producer.output[:] = [old if name == new else name for name in producer.output]
        _rename_reads(body, new, old)
    else:
        body.node.append(helper.make_node("Identity", [new], [old]))


def _rename_reads(body: Body, old: str, new: str) -> None:
    for node in (node for node in body.node if old in names_read(node)):
        node.input[:] = [new if name == old else name for name in node.input]
        for graph in subgraphs(node):
            _rename_reads(graph, old, new)


def _if_it_still_runs(before: Edges, case: Case) -> Case | None:
    """The checker cannot see all shapes that no longer fit."""
    if case.nodes >= before.case.nodes or not case.nodes:
        return None
    return case if not before.runs or Edges(case).runs else None
