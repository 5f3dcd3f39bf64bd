"""Drop nodes from the main graph. An edge that is cut becomes an input or a stored tensor, with the values it had."""

from collections.abc import Collection

import numpy as np
from onnx import GraphProto, helper, numpy_helper

from onnxinit.compare.terms import is_float
from onnxinit.graph.index import names_read
from onnxinit.graph.stored import Array
from onnxinit.passes.editor import Editor, remove_at, retain
from onnxinit.reduction import marks
from onnxinit.reduction.case import Case, working_nodes
from onnxinit.reduction.edges import Edges, with_all_inputs
from onnxinit.reduction.prune import prune
from onnxinit.storage.payloads import InMemory


def drop(edges: Edges, positions: Collection[int]) -> Case | None:
    """Return the case without these nodes, but for any whose output cannot be an input, such as a sequence."""
    source = edges.case.graph
    dropped = set(positions)
    while True:
        cut = _cut_edges(source, dropped)
        values = edges.values(cut)
        needed = {position for name, position in cut.items() if not edges.input_type(name)}
        if not needed:
            break
        dropped -= needed
    if not dropped or dropped.issuperset(working_nodes(source)):
        return None

    case = edges.case.copy()
    remove_at(case.graph.node, dropped)
    _declare_outputs(case.graph, edges)
    editor = Editor(case.model)
    for name in cut:
        if name in values and name not in edges.varying:
            _store(editor, name, values[name], marks.LEARNED if name in edges.learned else marks.CONSTANT)
            continue
        case.graph.input.add(name=name, type=edges.input_type(name))
        if name in values:
            case.inputs[name] = _finite(values[name])
    private = case.private | (edges.private & cut.keys() & case.inputs.keys())
    return with_all_inputs(prune(Case(case.model, case.inputs, frozenset(private))))


def _cut_edges(graph: GraphProto, dropped: set[int]) -> dict[str, int]:
    """Those that lead from a dropped node to one that stays, each with its producer's position."""
    read = set[str]().union(*(names_read(node) for at, node in enumerate(graph.node) if at not in dropped))
    return {name: position for position in sorted(dropped) for name in graph.node[position].output if name in read}


def _declare_outputs(graph: GraphProto, edges: Edges) -> None:
    """Keep those that are still computed, and add one for each node that has lost its readers."""
    nodes = [graph.node[position] for position in working_nodes(graph)]
    made = {name for node in nodes for name in node.output}
    retain(graph.output, lambda info: info.name in made)
    in_use = {info.name for info in graph.output}.union(*map(names_read, nodes))
    was_read = set[str]().union(*map(names_read, edges.case.graph.node))
    loose: list[str] = []
    for node in (node for node in nodes if in_use.isdisjoint(node.output)):
        loose += [name for name in node.output if name in was_read] or filter(None, node.output)
    graph.output.extend(helper.make_value_info(name, declared) for name, declared in edges.output_types(loose).items())
    retain(graph.value_info, lambda info: info.name not in loose)


def _store(editor: Editor, name: str, value: Array, mark: str) -> None:
    whole = numpy_helper.from_array(value, name)
    tensor = editor.add_initializer(name, whole.data_type, value.shape)
    if whole.string_data:
        tensor.CopyFrom(whole)
    else:
        editor.model.assign(tensor, InMemory(whole.raw_data))
    tensor.doc_string = mark


def _finite(value: Array) -> Array:
    """Otherwise any node behind a NaN would pass for its cause."""
    return np.where(np.isfinite(value), value, np.zeros_like(value)) if is_float(value) else value
