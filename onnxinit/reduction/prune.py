"""Remove what no output needs."""

from onnx import FunctionProto, GraphProto, ModelProto

from onnxinit.graph.index import in_order, names_read
from onnxinit.passes.editor import remove_at, retain
from onnxinit.reduction.case import Body, Case, bodies_of


def prune(case: Case) -> Case:
    """The case's own model is edited."""
    proto = case.model.proto
    del proto.training_info[:]
    for body in reversed(bodies_of(proto)):  # A subgraph goes ahead of the graph that it reads from.
        needed = _prune_nodes(body)
        if isinstance(body, GraphProto):
            _prune_tensors(body, needed)
    retain(proto.graph.input, lambda info: info.name in needed)
    _prune_functions(proto)
    left = {info.name for info in proto.graph.input}
    return Case(case.model, {name: value for name, value in case.inputs.items() if name in left}, case.private & left)


def output_names(body: Body) -> list[str]:
    return list(body.output) if isinstance(body, FunctionProto) else [info.name for info in body.output]


def _prune_nodes(body: Body) -> set[str]:
    """Return the names that are still read."""
    needed = set(output_names(body))
    unneeded = []
    for position in reversed(in_order(body.node)):
        node = body.node[position]
        if needed.isdisjoint(node.output):
            unneeded.append(position)
        else:
            needed |= names_read(node)
    remove_at(body.node, unneeded)
    made = {name for node in body.node for name in node.output}
    retain(body.value_info, lambda info: info.name in made)
    return needed


def _prune_tensors(graph: GraphProto, needed: set[str]) -> None:
    retain(graph.initializer, lambda tensor: tensor.name in needed)
    retain(graph.sparse_initializer, lambda sparse: sparse.values.name in needed)
    del graph.quantization_annotation[:]


def _prune_functions(proto: ModelProto) -> None:
    """One that is removed may have been the last caller of another."""
    while proto.functions:
        called = {(node.domain, node.op_type, node.overload) for body in bodies_of(proto) for node in body.node}
        keys = [(each.domain, each.name, each.overload) for each in proto.functions]
        if called.issuperset(keys):
            return
        remove_at(proto.functions, [position for position, key in enumerate(keys) if key not in called])
