"""Swap each Relu for a PRelu with a slope on the channel axis."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import ml_dtypes
from onnx import TensorProto

from onnxinit.draw.encode import Encoded
from onnxinit.draw.rules import DEFAULT_SLOPE
from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value, origin, scalar
from onnxinit.graph.shapes import Shape, Shapes
from onnxinit.init.choice import Choice
from onnxinit.ops.facts import Kind, Trait
from onnxinit.passes.editor import Editor
from onnxinit.results import ReluReport
from onnxinit.runtime.devices import CPU, Device
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.probe.shapes import observe_shapes
from onnxinit.storage.tensors import bits_of, dtype_of
from onnxinit.structure.channels import Channels, find_channels

_OPSETS: dict[int, range] = {  # at which ONNX Runtime has a PRelu wherever it has a Relu
    TensorProto.FLOAT: range(7, 999),
    TensorProto.FLOAT16: range(7, 999),
    TensorProto.BFLOAT16: range(16, 999),
    TensorProto.DOUBLE: range(16, 19),
}


def swap_relus(
    maker: InputMaker, chosen_by: Callable[[Node], bool], slope: float, shared: bool, device: Device = CPU
) -> tuple[tuple[ReluReport, ...], list[str]]:
    """Return a report on each Relu, and the names of the new slopes."""
    graph = maker.graph
    relus = [node for node in graph.nodes if node.has(Trait.RECTIFIES) and node.input(0) and node.output]
    declared, editor = Shapes(graph), Editor(graph)
    types = declared.data_types() if relus else {}
    obstacles: dict[int, str | None] = defaultdict(lambda: None)  # A function's Relu is one node for all its calls.
    chosen = {id(node.proto) for node in relus if chosen_by(node)}
    for node in relus:
        assert node.output
        obstacles[id(node.proto)] = obstacles[id(node.proto)] or _obstacle(
            node, graph, types[node.output], slope, device
        )
    swapped = [node for node in relus if id(node.proto) in chosen and not obstacles[id(node.proto)]]
    shapes, channels = (declared, {}) if shared or not swapped else _channels(maker, swapped, declared)
    reports, names, formals = [], [], dict[tuple[int, ...], tuple[str, int]]()
    for node in relus:
        assert node.output
        if reason := obstacles[id(node.proto)] or (None if id(node.proto) in chosen else "not chosen"):
            reports.append(ReluReport(node.name, False, None, reason))
            continue
        shape, why_shared = _slope_shape(channels.get(node.output), shapes.inferred(node.output))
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


def why_none_swapped(relus: Sequence[ReluReport]) -> str:
    if not relus:
        return "it has no Relu"
    return f"no Relu can be swapped. {relus[0].name!r} stays because {relus[0].reason}"


def _channels(maker: InputMaker, relus: list[Node], declared: Shapes) -> tuple[Shapes, dict[Value, Channels]]:
    """By inference from the inputs if that settles every Relu, else by a run, and only then by what is declared."""
    graph, shapes = maker.graph, Shapes(maker.graph, observed={})
    channels = find_channels(graph, shapes)
    outputs = [node.output for node in relus if node.output]
    if all(shapes.inferred(value) is not None and value in channels and channels[value].size for value in outputs):
        return shapes, channels
    observed = observe_shapes(maker)
    for node in (node for node in relus if node.inputs[0] in observed and node.output):
        observed[node.output] = observed[node.inputs[0]]  # type: ignore[index]
    shapes = Shapes(graph, observed) if observed else declared
    return shapes, find_channels(graph, shapes)


def chosen_relus(choice: Choice, by_layer: bool = False) -> Callable[[Node], bool]:
    """Globs match a Relu and its output, or with `by_layer` also the layer that feeds it and that one's tensors."""

    def is_chosen(node: Node) -> bool:
        layer = _layer_before(node) if choice.op_types or by_layer else None
        names = [node.name, *filter(None, [node.proto.name]), *node.proto.output]
        if by_layer and layer:
            names += [layer.name, *(stored.name for stored in map(origin, layer.inputs) if stored)]
        typed = not choice.op_types or choice.op_types.match(
            [node.op, *((layer.op, *layer.facts.plain_names) if layer else ())]
        )
        return all([typed, not choice.only or choice.only.match(names), not choice.keep.match(names)])

    return is_chosen


def _layer_before(node: Node) -> Node | None:
    for _ in range(walks.MAX_STEPS):
        given = walks.activations(node)
        if not given or not (maker := walks.maker(given[0])):
            return None
        if (node := maker).facts.kind is Kind.LAYER:
            return node
    return None


def _obstacle(node: Node, graph: Graph, data_type: int, slope: float, device: Device) -> str | None:
    imports = node.call.function.opset_import if node.call else ()
    opset = next((entry.version for entry in imports if not entry.domain), graph.opsets[""])
    if node.output and node.output.static:
        return "it acts on a stored tensor, not on an activation"
    if not data_type:
        return "its type is unknown"
    if data_type not in _OPSETS:
        return f"it is {dtype_of(data_type).name}, which holds no fractional slope"
    if opset not in _OPSETS[data_type]:
        return f"ONNX Runtime has no {dtype_of(data_type).name} PRelu at opset {opset}"
    if data_type == TensorProto.BFLOAT16 and device.provider.is_nvidia:
        return "CUDA has a bfloat16 Relu and no such PRelu"
    if walks.is_half_of_prelu(node):
        return "it is part of a PReLU that is spelled out"
    return _harm(node, slope or DEFAULT_SLOPE) if slope >= 0 else None  # Training moves a slope off 0.


def _harm(node: Node, slope: float) -> str | None:
    """What its new negative outputs would break, or what would cut them off again."""

    def passes(reader: Node) -> bool:
        shifts = reader.has(Trait.ADDS) and len(walks.activations(reader)) == 1
        return not reader.facts.as_float and (shifts or reader.facts.kind in (Kind.MOVE, Kind.POOL))

    for reader in walks.downstream(node.output, passes):
        if reader.has(Trait.NEEDS_POSITIVE):
            return f"it guards a {reader.op} against negative values"
        if reader.has(Trait.QUANTIZES) and _clips(reader, slope):
            return "the quantizer after it has no room for negative values"
    ends = [reader for reader in walks.downstream(node.output, walks.moves) if not walks.moves(reader)]
    if ends and node.output and not node.output.is_output and all(map(_has_floor_at_zero, ends)):
        return f"the {ends[0].op} after it would cut off its slope"
    return None


def _has_floor_at_zero(node: Node) -> bool:
    floor = node.attribute("min", scalar(node.input(1))) if node.has(Trait.CLIPS) else None
    return floor is not None and floor >= 0


def _clips(quantizer: Node, slope: float) -> bool:
    point = origin(quantizer.input(2))
    if point is None:
        return dtype_of(quantizer.attribute("output_dtype") or TensorProto.UINT8).name.startswith("u")
    if point.is_float or point.absent:
        return not point.is_float
    quantized, zero = ml_dtypes.iinfo(point.dtype), int(point.read().astype(int).min())
    return bool(zero - quantized.min < min(slope, 1) * (quantized.max - zero))


def _slope_shape(channels: Channels | None, shape: Shape | None) -> tuple[tuple[int, ...], str | None]:
    if channels and channels.size:
        return (channels.size, *[1] * (-1 - channels.axis)), None
    return (1,) if shape else (), f"its channel {'count' if channels else 'axis'} is unknown"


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
