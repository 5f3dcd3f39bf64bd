"""Turn whatever stands in for a parameter, in a file that has none, into a tensor without values."""

import math

from onnx import TensorProto

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.graph.flat import FIRST_IR_WITHOUT_INPUTS
from onnxinit.graph.nodes import Graph, Node, Value, moved_from, origin
from onnxinit.graph.shapes import shape_of
from onnxinit.graph.static import placeholder_shape
from onnxinit.graph.stored import Stored, is_float
from onnxinit.init.choice import Globs
from onnxinit.ops.facts import DRAWN, Kind, Role, Trait
from onnxinit.passes.editor import Editor
from onnxinit.storage.model import Model
from onnxinit.storage.payloads import Absent
from onnxinit.storage.tensors import nbytes_of
from onnxinit.verdicts.findings import NEUTRAL, Analysis
from onnxinit.verdicts.places import NORM_ROLES, adjoins_layer


def adopt_parameter_inputs(analysis: Analysis, learned: Globs) -> list[str]:
    """Make tensors of the inputs that are parameters, as in an export with `export_params=False`, and name them.

    Exporters list parameters after the real inputs. An input that may be a constant stays one, to be fed.
    """
    graph = analysis.graph
    feeds = [feed for feed in graph.inputs if _fixed_shape(feed) is not None]
    named = [feed for feed in feeds if learned.match([feed.name])]
    has_weights = any(each.verdict.learned and each.verdict.role in DRAWN for each in analysis.findings)
    if not has_weights:
        _require_declared(graph)
    sure = set() if has_weights else _in_parameter_slots(graph) - set(graph.inputs[:1])
    first = next((at for at, feed in enumerate(feeds) if feed in sure), len(feeds))
    likely = [feed for feed in feeds[first:] if feed not in named]
    if likely:
        trial = graph.model.copy()
        _store(trial, [*named, *likely])
        doubted = {each.stored.name for each in Analysis(trial).findings if not each.verdict.learned}
        likely = [feed for feed in likely if feed.name not in doubted]
    _store(graph.model, [*named, *likely])
    return [feed.name for feed in (*named, *likely)]


def _require_declared(graph: Graph) -> None:
    known = set(graph.inputs)
    missing = [each.name for each in _in_parameter_slots(graph) if not (each.producer or each.stored or each in known)]
    if missing and not any(node.bodies for node in graph.nodes):
        raise OnnxInitError(
            f"The model reads {some(sorted(missing))}, and says nothing of their shapes. "
            "Export it with its parameters, or with them as inputs."
        )


def _fixed_shape(feed: Value) -> tuple[int, ...] | None:
    shape = shape_of(feed.declared)
    if shape is None or None in shape or not feed.declared or not is_float(feed.declared.tensor_type.elem_type):
        return None
    return tuple(size or 0 for size in shape)


def _in_parameter_slots(graph: Graph) -> set[Value]:
    """What a layer or a norm takes as a parameter, before any rearranging. A product's first operand is its data."""
    found = set()
    for node in graph.nodes:
        for slot, value in enumerate(node.inputs):
            role = node.facts.role(slot)
            is_table = node.has(Trait.PICKS_ALONG_AXIS) and not slot and (rows := node.input(1)) and not rows.static
            is_parameter = slot and role in DRAWN | NORM_ROLES and node.facts.kind in (Kind.LAYER, Kind.NORM)
            if value and (is_table or is_parameter or role in (Role.EMBEDDING, Role.SLOPE)):
                found.add([*moved_from(value)][-1])
    return found


def _store(model: Model, feeds: list[Value]) -> None:
    names, inputs = {feed.name for feed in feeds}, model.proto.graph.input
    for feed in feeds:
        assert feed.declared
        data_type, shape = feed.declared.tensor_type.elem_type, _fixed_shape(feed)
        tensor = model.proto.graph.initializer.add(name=feed.name, data_type=data_type, dims=shape)
        model.assign(tensor, Absent(tensor.name, nbytes_of(tensor)))
    if model.proto.ir_version >= FIRST_IR_WITHOUT_INPUTS:  # As inputs, they would keep a runtime from folding them.
        for position in reversed([at for at, info in enumerate(inputs) if info.name in names]):
            del inputs[position]


def adopt_fills(analysis: Analysis) -> bool:
    """Turn each ConstantOfShape that stands in for a parameter into a tensor without values."""
    nodes = [node for node in analysis.graph.nodes if node.has(Trait.FILLS) and _is_placeholder(analysis, node)]
    if not nodes:
        return False
    editor, gone = Editor(analysis.graph), {id(node.proto) for node in nodes}
    for node in nodes:
        fill = node.attribute("value")
        data_type = fill.data_type if fill else TensorProto.FLOAT
        tensor = editor.add_initializer(node.proto.output[0], data_type, placeholder_shape(node) or ())
        editor.model.assign(tensor, Absent(tensor.name, nbytes_of(tensor)))
    for protos in (scope.proto.node for scope in {node.scope for node in nodes}):
        for position in reversed([at for at, proto in enumerate(protos) if id(proto) in gone]):
            del protos[position]
    return True


def _is_placeholder(analysis: Analysis, node: Node) -> bool:
    """Exporters also write zero biases and summing kernels this way, and those stay."""
    shape, fill = placeholder_shape(node), node.attribute("value")
    if not shape or not node.output or node.call or (fill and math.prod(fill.dims) != 1):
        return False
    value = Stored(analysis.graph.model, "", fill).constant() if fill else 0
    uses = analysis.uses.get(node.output, [])
    for use in uses:
        moved = all(walks.moves(passed) and not passed.has(Trait.JOINS) for passed in use.between)
        if not moved or not (use.role in DRAWN | NORM_ROLES or adjoins_layer(use, shape)):
            return False
        if use.role is Role.WEIGHT and use.end.node and origin(use.end.node.input(1)) and use.end.slot == 0:
            return False  # It is padding on its way through a layer, whose weight is the other operand.
    if value == 1 and any(each.verdict.learned and each.verdict.role in DRAWN for each in analysis.findings):
        return False
    return any(NEUTRAL.get(use.role) != value for use in uses)
