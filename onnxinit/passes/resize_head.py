"""Give a model's last layer another number of outputs."""

import math
from collections.abc import Iterator

from onnx import AttributeProto, GraphProto, TensorProto

from onnxinit.draw.encode import Encoded
from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.graph.index import index
from onnxinit.graph.nodes import Node, Value, origin
from onnxinit.graph.shapes import Shapes
from onnxinit.graph.stored import Stored
from onnxinit.init.prepare import Prepared
from onnxinit.ops.facts import Role, Trait
from onnxinit.storage.model import Model
from onnxinit.storage.tensors import bodies


def set_classes(prepared: Prepared, count: int) -> tuple[str, list[str]]:
    """Return a note, and the names of the tensors that have a new shape and so must be drawn."""
    if count < 1:
        raise OnnxInitError(f"A layer cannot have {count} outputs. Pass a positive number to --classes.")
    head, weight, axis = _head(prepared)
    old, after, axes = weight.shape[axis], _after(head), {weight: axis}
    for node in (head, *after):  # Its bias, and any norm after it
        for stored in filter(None, map(origin, node.inputs)):
            is_learned = prepared.analysis.finding(stored).verdict.learned
            if stored is not weight and is_learned and stored.is_float and stored.is_vector and old in stored.shape:
                axes[stored] = len(stored.shape) - 1 - stored.shape[::-1].index(old)
    if count != old and (tied := list(_tied(prepared, head, after, axes, old, count))):
        raise OnnxInitError(
            f"--classes cannot change the {old} outputs of {head.name!r}, since these are tied to them: {some(tied)}. "
            "Export the model without those."
        )
    holdings = (values for stored, values, _ in prepared.analysis.graph.holdings if stored in axes)
    changed = {value.name for node in (head, *after) for value in node.outputs if value}
    for value in (value for values in holdings for value in values):
        on_the_way = (node for use in prepared.analysis.uses[value] for node in use.between)
        changed |= {value.name, *(each.name for node in on_the_way for each in node.outputs if each)}
    for stored, at in axes.items():
        assert isinstance(stored.proto, TensorProto)
        stored.proto.dims[at] = count
        stored.assign(Encoded(Draw(), math.prod(stored.proto.dims), stored.dtype, stored.bits))
    _declare(prepared.analysis.graph.model, changed, old, count)
    return f"{head.name!r} had {old} outputs, and has {count}.", [stored.name for stored in axes]


def _head(prepared: Prepared) -> tuple[Node, Stored, int]:
    """The last layer, its weight, and that one's axis of outputs."""
    analysis, layers = prepared.analysis, prepared.learned_layers()
    heads = [node for node in walks.last_of(analysis.graph.nodes, layers) if node.facts.layout != "table"]
    chosen = [node for node in heads if not prepared.chosen.isdisjoint(layers[node])]
    if heads and not chosen:
        raise OnnxInitError(
            f"--classes redraws the last layer, {heads[-1].name!r}. Choose it with --only, and do not --keep it."
        )
    if len(chosen) != 1:
        found = f"{len(heads)} last layers, {some(node.name for node in heads)}" if heads else "no last layer"
        raise OnnxInitError(f"--classes needs one head, and the model has {found}. Choose one with --only.")
    head, finding = chosen[0], layers[chosen[0]][0]
    use = next(use for use in finding.uses if use.end.node is head)
    stored, (shape, axis) = finding.stored, analysis.matrix(finding, use) or ((), 0)
    is_plain = isinstance(stored.proto, TensorProto) and stored.is_float and stored.sparse_shape is None
    is_whole = head.facts.linear and head.attribute("group", 1) == 1 and len(layers[head]) == 1 and use.is_only_moved
    if not is_plain or not is_whole or shape != stored.shape or stored in analysis.quantization.of_tensor:
        raise OnnxInitError(f"--classes takes a plain float layer, which {head.name!r} is not. Use the float model.")
    return head, stored, axis


def _after(head: Node) -> list[Node]:
    found = {head: None}
    pending = [head]
    for node in pending:
        reading = [reader for value in node.outputs if value for reader, _ in value.readers if reader not in found]
        pending += dict.fromkeys(reading)
        found |= dict.fromkeys(reading)
    return pending[1:]


def _tied(
    prepared: Prepared, head: Node, after: list[Node], axes: dict[Stored, int], old: int, new: int
) -> Iterator[str]:
    """Whatever shares a resized tensor, or holds the old count as a size, as a value or as its number of labels."""
    inside = {head, *after}
    for stored in axes:
        yield from (node.name for node in prepared.analysis.finding(stored).readers if node not in inside)
    for node in after:
        for slot, value in enumerate(node.inputs):
            read = origin(value) if value and value.static else None
            if read and read not in axes and _holds_count(node, read, node.facts.role(slot), old, new):
                yield f"{node.name} ({read.name})"
        lists = [
            each for each in node.attributes.values() if each.type in (AttributeProto.INTS, AttributeProto.STRINGS)
        ]
        is_labelled = any(len(each.strings or each.ints) == old for each in lists if each.name in node.facts.attributes)
        if is_labelled or (node.has(Trait.SPLITS) and any(sum(each.ints) == old for each in lists)):
            yield node.name


def _holds_count(node: Node, stored: Stored, role: Role, old: int, new: int) -> bool:
    if role is not Role.SETTING or stored.is_float:
        return old > 1 and old in stored.shape and role is not Role.SHAPE
    values = stored.read().tolist()
    if node.has(Trait.RANKS):
        return bool(values[0] > new)
    return (
        old > 1 and not node.has(Trait.REDUCES) and (old in values or (node.has(Trait.SPLITS) and sum(values) == old))
    )


def _declare(model: Model, changed: set[str], old: int, new: int) -> None:
    """Each declared size follows inference, and where that has none, the old count becomes the new."""
    graph = index(model)
    shapes, values = Shapes(graph, observed={}), dict[str, Value]()
    values |= {value.name: value for node in graph.nodes for value in (*node.inputs, *node.outputs) if value}
    inferred = {name: shapes.inferred(values[name]) for name in changed if name in values}
    for body in (body for body, _ in bodies(model.proto) if isinstance(body, GraphProto)):
        for info in (info for info in (*body.input, *body.value_info, *body.output) if info.name in changed):
            dims = info.type.tensor_type.shape.dim
            sizes = inferred.get(info.name) or ()
            for dim, size in zip(dims, sizes if len(sizes) == len(dims) else [None] * len(dims), strict=True):
                if dim.HasField("dim_value") and (size or dim.dim_value == old):
                    dim.dim_value = size or new
