"""Swap each Relu for a PRelu with a slope on the channel axis."""

from collections import defaultdict

import ml_dtypes
from onnx import TensorProto

from onnxinit.draw.encode import Encoded
from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value, origin
from onnxinit.graph.shapes import Shapes
from onnxinit.graph.stored import is_float
from onnxinit.ops.facts import Kind, Trait
from onnxinit.records import ReluReport
from onnxinit.rewrite.choice import Choice
from onnxinit.rewrite.edit import Editor
from onnxinit.storage.tensors import bits_of, dtype_of
from onnxinit.structure.channels import Channels, find_channels

_OPSETS: dict[int, range] = {  # at which ONNX Runtime has a PRelu wherever it has a Relu
    TensorProto.FLOAT: range(7, 999),
    TensorProto.FLOAT16: range(7, 999),
    TensorProto.BFLOAT16: range(16, 999),
    TensorProto.DOUBLE: range(16, 19),
}


def swap_relus(graph: Graph, choice: Choice, slope: float, shared: bool) -> tuple[tuple[ReluReport, ...], list[str]]:
    """Return a report on each Relu, and the names of the new slopes."""
    relus = [node for node in graph.nodes if node.has(Trait.RECTIFIES) and node.input(0) and node.output]
    shapes, editor = Shapes(graph), Editor(graph)
    channels = find_channels(graph, shapes) if relus and not shared else {}
    types = _data_types(graph, shapes) if relus else {}
    obstacles: dict[int, str | None] = defaultdict(lambda: None)  # A function's Relu is one node for all its calls.
    chosen = {id(node.proto) for node in relus if _is_chosen(node, choice)}
    for node in relus:
        obstacles[id(node.proto)] = obstacles[id(node.proto)] or _obstacle(node, graph, types, choice, slope)
    choice.require_used("`onnxinit relu-to-prelu --dry-run -v` lists the Relus.")
    reports, names, formals = [], [], dict[tuple[int, ...], tuple[str, int]]()
    for node in relus:
        assert node.output
        if reason := obstacles[id(node.proto)] or (None if id(node.proto) in chosen else "not chosen"):
            reports.append(ReluReport(node.name, False, None, reason))
            continue
        shape, why_shared = _slope_shape(channels.get(node.output), not shapes.inferred(node.output))
        data_type = types[node.output]
        if abs(slope) > float(ml_dtypes.finfo(dtype_of(data_type)).max):
            raise OnnxInitError(f"The slope {slope} does not fit {dtype_of(data_type).name}. Pass a smaller --slope.")
        tensor = editor.add_initializer(editor.fresh(f"{node.name}.slope"), data_type, shape)
        graph.model.assign(tensor, Encoded(Draw(slope), max(shape, default=1), dtype_of(data_type), bits_of(data_type)))
        _connect(node, tensor.name, editor, formals)
        names.append(tensor.name)
        reports.append(ReluReport(node.name, True, shape, None if shared else why_shared))
    fused = (node for node in graph.nodes if Trait.RECTIFIES in node.fused_traits)
    return (*reports, *(ReluReport(node.name, False, None, f"it is fused into a {node.op}") for node in fused)), names


def _names(node: Node) -> list[str]:
    return [node.name, *filter(None, [node.proto.name]), *node.proto.output]


def _is_chosen(node: Node, choice: Choice) -> bool:
    """`--op-type` is about the layer that feeds it."""
    layer: Node | None = node
    for _ in range(walks.MAX_STEPS if choice.op_types else 0):
        given = walks.activations(layer) if layer else []
        if (layer := walks.maker(given[0]) if given else None) is None or layer.facts.kind is Kind.LAYER:
            break
    typed = not choice.op_types or choice.op_types.match([node.op, layer.op if layer else ""])
    return (not choice.only or choice.only.match(_names(node))) and typed


def _data_types(graph: Graph, shapes: Shapes) -> dict[Value | None, int]:
    """After an operator that onnx cannot infer, a value most likely has the type of that one's float input."""
    types: dict[Value | None, int] = {}
    for node in graph.nodes:
        given = (types.get(value) or shapes.data_type(value) for value in node.inputs if value)
        fallback = next(filter(is_float, given), 0)
        types |= {value: shapes.data_type(value) or fallback for value in node.outputs if value}
    return types


def _obstacle(node: Node, graph: Graph, types: dict[Value | None, int], choice: Choice, slope: float) -> str | None:
    data_type, imports = types[node.output], node.call.function.opset_import if node.call else ()
    opset = next((entry.version for entry in imports if not entry.domain), graph.opsets[""])
    if choice.keep.match(_names(node)):
        return "not chosen"
    if node.output and node.output.static:
        return "it acts on a stored tensor, not on an activation"
    if not data_type:
        return "its type is unknown"
    if data_type not in _OPSETS:
        return f"it is {dtype_of(data_type).name}, which holds no fractional slope"
    if opset not in _OPSETS[data_type]:
        return f"ONNX Runtime has no {dtype_of(data_type).name} PRelu at opset {opset}"

    def passes(reader: Node) -> bool:
        shifts = reader.has(Trait.ADDS) and not reader.facts.as_float and len(walks.activations(reader)) == 1
        return shifts or (reader.facts.kind in (Kind.MOVE, Kind.POOL) and not reader.facts.as_float)

    for reader in walks.downstream(node.output, passes) if slope > 0 else ():
        if reader.has(Trait.NEEDS_POSITIVE):
            return f"it guards a {reader.op} against negative values"
        if reader.has(Trait.QUANTIZES) and _clips(reader, slope):
            return "the quantizer after it has no room for negative values"
    return None


def _clips(quantizer: Node, slope: float) -> bool:
    point = origin(quantizer.input(2))
    if point is None:
        return dtype_of(quantizer.attribute("output_dtype") or TensorProto.UINT8).name.startswith("u")
    if point.is_float or point.absent:
        return not point.is_float
    codes, zero = ml_dtypes.iinfo(point.dtype), int(point.read().astype(int).min())
    return bool(zero - codes.min < min(slope, 1) * (codes.max - zero))


def _slope_shape(channels: Channels | None, may_be_scalar: bool) -> tuple[tuple[int, ...], str | None]:
    if channels and channels.size:
        return (channels.size, *[1] * (-1 - channels.axis)), None
    return () if may_be_scalar else (1,), f"its channel {'count' if channels else 'axis'} is unknown"


def _connect(node: Node, slope: str, editor: Editor, formals: dict[tuple[int, ...], tuple[str, int]]) -> None:
    """Inside a function, the slope is one more input of each function on the way, so each call has its own."""
    reader, position, call, path = node.proto, 1, node.call, tuple[int, ...]()
    node.proto.op_type = "PRelu"
    while True:
        reader.input.extend([""] * (position + 1 - len(reader.input)))
        if not call:
            reader.input[position] = slope
            return
        path = (*path, id(reader))
        if path not in formals:
            formals[path] = editor.fresh("slope"), len(call.function.input)
            call.function.input.append(formals[path][0])
        reader.input[position] = formals[path][0]
        reader, position, call = call.proto, formals[path][1], call.caller
