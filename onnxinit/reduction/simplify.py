"""Edits that remove no node, and make a case simpler: no functions, subgraphs, dynamic sizes or data file."""

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from onnxinit.graph.flat import Flattener
from onnxinit.graph.index import index, names_read
from onnxinit.ops.facts import Trait
from onnxinit.passes.editor import Editor, retain
from onnxinit.reduction import marks
from onnxinit.reduction.case import Case, declared_axes, has, subgraphs
from onnxinit.reduction.edges import Edges, with_all_inputs
from onnxinit.reduction.prune import prune
from onnxinit.storage.model import DATA_FILE, HOME
from onnxinit.storage.tensors import tensors

LOOP_STATES = 2  # where they start among a Loop's inputs, and its body's


def unwrapped(case: Case) -> Iterator[Case]:
    """Yield the case with its functions inlined, and then with each subgraph in the place of its node."""
    if case.model.proto.functions:
        yield Case(case.model.copy(Flattener(index(case.model)).build()), case.inputs, case.private)
    for position, node in enumerate(case.graph.node):
        for number in range(len(subgraphs(node))):
            if hoisted := _hoist(case.copy(), position, number):
                yield hoisted


def with_fixed_sizes(case: Case) -> Case | None:
    """Give each input the shape that it has in this run. Any other dynamic size is left to inference."""
    case = case.copy()
    sizes: dict[str, int] = {}
    for info in (info for info in case.graph.input if isinstance(case.inputs.get(info.name), np.ndarray)):
        for dim, size in zip(info.type.tensor_type.shape.dim, case.inputs[info.name].shape, strict=False):
            if not dim.HasField("dim_value") or dim.dim_value != size:
                sizes[dim.dim_param] = size
                dim.dim_value = size
    for dim in (dim for dim in declared_axes(case.model.proto) if dim.dim_param):
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]
        else:
            dim.ClearField("dim_param")
    return case if sizes else None


def without_data_file(case: Case) -> Case | None:
    case = case.copy()
    homes = [entry for tensor in tensors(case.model.proto) for entry in tensor.external_data if entry.key == HOME]
    outside = [entry for entry in homes if entry.value == DATA_FILE]
    for entry in outside:
        entry.value = "raw_data"
    return case if outside else None


def _hoist(case: Case, position: int, number: int) -> Case | None:
    """A branch computes its node's outputs. A loop's body runs one step, and nothing may read the loop's."""
    graph = case.graph
    node = graph.node.pop(position)
    body = subgraphs(node)[number]
    added = [*_first_step(case, node, body), *body.node]
    if has(node, Trait.BRANCHES):
        pairs = zip(body.output, node.output, strict=False)
        added += [helper.make_node("Identity", [info.name], [name]) for info, name in pairs if info.name != name]
    elif any(not names_read(each).isdisjoint(node.output) for each in graph.node):
        return None
    else:
        retain(graph.output, lambda info: info.name not in node.output)
        graph.output.extend(body.output)
    for offset, each in enumerate(added):
        graph.node.insert(position + offset, each)
    graph.initializer.extend(body.initializer)
    graph.sparse_initializer.extend(body.sparse_initializer)
    graph.value_info.extend(body.value_info)
    case = with_all_inputs(prune(case))
    types = Edges(case).output_types(info.name for info in graph.output)  # A subgraph need not declare them.
    for info in graph.output:
        info.type.CopyFrom(types[info.name])
    return case


def _first_step(case: Case, node: NodeProto, body: GraphProto) -> list[NodeProto]:
    """Return nodes that give the body its inputs. Those of an unknown operator's body become the model's."""
    names = [info.name for info in body.input]
    if not (has(node, Trait.LOOPS) or has(node, Trait.SCANS)) or len(names) != len(node.input):
        retain(case.graph.input, lambda info: info.name not in names)
        case.graph.input.extend(body.input)
        for name in names:
            case.inputs.pop(name, None)
        return []
    nodes = [helper.make_node("Identity", [outer], [name]) for outer, name in zip(node.input, names, strict=True)]
    if has(node, Trait.LOOPS):
        return [_constant(names[0], np.int64(0)), _constant(names[1], np.True_), *nodes[LOOP_STATES:]]
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    scanned = attributes["num_scan_inputs"]
    first = Editor(case.model).unused_name("first_step")
    slices = zip(node.input[-scanned:], names[-scanned:], attributes.get("scan_input_axes", [0] * scanned), strict=True)
    gathers = [helper.make_node("Gather", [outer, first], [name], axis=axis) for outer, name, axis in slices]
    return [_constant(first, np.int64(0)), *nodes[:-scanned], *gathers]


def _constant(name: str, value: np.generic) -> NodeProto:
    tensor = numpy_helper.from_array(np.asarray(value))
    tensor.doc_string = marks.CONSTANT
    return helper.make_node("Constant", [], [name], value=tensor)
