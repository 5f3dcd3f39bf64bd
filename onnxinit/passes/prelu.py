"""Swap each Relu for a PRelu with a slope on the channel axis."""

from collections.abc import Sequence

import ml_dtypes
from onnx import NodeProto

from onnxinit.errors import OnnxInitError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, origin
from onnxinit.graph.shapes import Shape, Shapes
from onnxinit.init.choice import Choice
from onnxinit.ops.facts import Kind, Trait
from onnxinit.passes.editor import Editor
from onnxinit.passes.job import Job
from onnxinit.passes.prelu_obstacles import find_obstacle
from onnxinit.results.rewrites import ReluReport
from onnxinit.runtime.probe.shapes import observe_shapes
from onnxinit.storage.tensors import dtype_of
from onnxinit.structure.channels import Channels, find_channels

SlopeShape = tuple[tuple[int, ...], str | None]  # with the reason, if all channels have to share one slope


def swap_relus(job: Job) -> bool:
    graph = job.context.graph
    relus = {node: node.output for node in graph.nodes if node.has(Trait.RECTIFIES) and node.input(0) and node.output}
    reasons = _reasons_to_stay(job, relus)
    swapped = {node: output for node, output in relus.items() if node not in reasons}
    shapes = _slope_shapes(job, swapped) if swapped else {}
    swapper = _Swapper(job)
    reports = []
    for node, output in relus.items():
        if node in reasons:
            reports.append(ReluReport(node.name, False, None, reasons[node]))
        else:
            shape, why_shared = shapes[node]
            swapper.swap(node, job.context.data_types[output], shape)
            reports.append(ReluReport(node.name, True, shape, why_shared))
    for node in graph.nodes:
        if Trait.RECTIFIES in node.fused_traits:
            reports.append(ReluReport(node.name, False, None, f"it is fused into a {node.op}"))
    job.relus = tuple(reports)
    if not swapped:
        job.notes.append(f"--prelu swapped nothing: {why_none_swapped(reports)}.")
    return bool(swapped)


def why_none_swapped(relus: Sequence[ReluReport]) -> str:
    if not relus:
        return "it has no Relu"
    return f"no Relu can be swapped. {relus[0].name!r} stays because {relus[0].reason}"


def _reasons_to_stay(job: Job, relus: dict[Node, Value]) -> dict[Node, str]:
    """A function's Relu is one proto for all its calls, so they stay or go together."""
    # Under `reinit --prelu` the patterns are about tensors, so there a Relu goes with the layer before it.
    by_layer = job.options.slopes.prelu
    chosen = {id(node.proto) for node in relus if _is_chosen(node, job.choice, by_layer)}
    obstacles: dict[int, str] = {}
    for node, output in relus.items():
        if id(node.proto) not in obstacles and (obstacle := find_obstacle(job, node, output)):
            obstacles[id(node.proto)] = obstacle
    reasons = {}
    for node in relus:
        if id(node.proto) in obstacles:
            reasons[node] = obstacles[id(node.proto)]
        elif id(node.proto) not in chosen:
            reasons[node] = "not chosen"
    return reasons


def _is_chosen(relu: Node, choice: Choice, by_layer: bool) -> bool:
    """Patterns match a Relu and its output, or with `by_layer` also the layer before it and that one's tensors."""
    if choice.is_everything:
        return True
    names = [relu.name, *filter(None, [relu.proto.name]), *relu.proto.output]
    op_types = [relu.op]
    if layer := _layer_before(relu):
        op_types += [layer.op, *layer.facts.plain_names]
        if by_layer:
            names += [layer.name, *(stored.name for stored in map(origin, layer.inputs) if stored)]
    # All three are asked, so that each pattern that matches counts as used.
    has_type = not choice.op_types or choice.op_types.match(op_types)
    is_wanted = not choice.only or choice.only.match(names)
    is_kept = choice.keep.match(names)
    return has_type and is_wanted and not is_kept


def _layer_before(relu: Node) -> Node | None:
    def step(node: Node) -> list[Node]:
        makers = map(walks.maker, walks.activations(node)[:1])
        return [each for each in makers if each]

    before = walks.walk(step(relu), step, walks.MAX_STEPS)
    return next((node for node in before if node.facts.kind is Kind.LAYER), None)


def _slope_shapes(job: Job, relus: dict[Node, Value]) -> dict[Node, SlopeShape]:
    if job.options.slopes.channel_shared:
        return {node: (_shared_shape(job.context.shapes.inferred(output)), None) for node, output in relus.items()}
    shapes, channels = _find_channels(job, relus)
    return {node: _slope_shape(channels.get(output), shapes.inferred(output)) for node, output in relus.items()}


def _find_channels(job: Job, relus: dict[Node, Value]) -> tuple[Shapes, dict[Value, Channels]]:
    """By inference from the inputs if that settles every Relu, else by a run, and only then by what is declared."""
    graph = job.context.graph
    shapes = Shapes(graph, observed={})
    channels = find_channels(graph, shapes)
    outputs = relus.values()
    if all(shapes.inferred(value) is not None and value in channels and channels[value].size for value in outputs):
        return shapes, channels
    observed = observe_shapes(job.context, job.user_inputs)
    if not observed:
        return job.context.shapes, job.context.channels
    for node, output in relus.items():
        if (given := node.input(0)) and given in observed:
            observed[output] = observed[given]
    shapes = Shapes(graph, observed)
    return shapes, find_channels(graph, shapes)


def _slope_shape(channels: Channels | None, shape: Shape | None) -> SlopeShape:
    if not channels:
        return _shared_shape(shape), "its channel axis is unknown"
    if not channels.size:
        return _shared_shape(shape), "its channel count is unknown"
    axes_after = -1 - channels.axis
    return (channels.size,) + (1,) * axes_after, None


def _shared_shape(shape: Shape | None) -> tuple[int, ...]:
    """Only a scalar broadcasts to a value whose rank may be 0."""
    return (1,) if shape else ()


class _Swapper:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._editor = Editor(job.model)
        # The name and the position of a function's new input, by the protos on the way from the Relu
        self._new_inputs: dict[tuple[int, ...], tuple[str, int]] = {}

    def swap(self, relu: Node, data_type: int, shape: tuple[int, ...]) -> None:
        slope = self._job.options.slopes.slope
        dtype = dtype_of(data_type)
        if abs(slope) > float(ml_dtypes.finfo(dtype).max):
            raise OnnxInitError(f"The slope {slope} does not fit {dtype.name}. Pass a smaller --slope.")
        name = self._editor.add_filled(f"{relu.name}.slope", data_type, shape, slope)
        self._job.add_new_tensors([name])
        relu.proto.op_type = "PRelu"
        self._connect(relu, name)

    def _connect(self, relu: Node, slope: str) -> None:
        """Inside a function, the slope is one more input of each function on the way, so each call has its own."""
        reader = relu.proto
        position = 1
        call = relu.call
        path: tuple[int, ...] = ()
        while call:
            path = (*path, id(reader))
            if path not in self._new_inputs:
                name = self._editor.unused_name("slope")
                self._new_inputs[path] = name, len(call.function.input)
                call.function.input.append(name)
            name, outer_position = self._new_inputs[path]
            _set_input(reader, position, name)
            reader = call.proto
            position = outer_position
            call = call.caller
        _set_input(reader, position, slope)


def _set_input(proto: NodeProto, position: int, name: str) -> None:
    while len(proto.input) <= position:
        proto.input.append("")
    proto.input[position] = name
