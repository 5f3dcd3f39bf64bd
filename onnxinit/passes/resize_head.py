"""Give a model's last layer another number of outputs."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, TensorProto, ValueInfoProto

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, origin
from onnxinit.graph.shapes import Shape, Shapes
from onnxinit.graph.stored import Stored
from onnxinit.machine import memory
from onnxinit.ops.facts import DRAWN, Role, Trait
from onnxinit.passes.class_names import forget_classes
from onnxinit.passes.editor import fill_with
from onnxinit.passes.job import Job
from onnxinit.storage.tensors import bodies
from onnxinit.verdicts.findings import Analysis, Finding


class _Head(NamedTuple):
    """The last layer, or several whose outputs are summed."""

    nodes: list[Node]
    size: int  # the present number of outputs
    after: list[Node]  # all that the outputs reach
    axes: dict[Stored, int]  # the tensors to resize, each with its axis of outputs

    @property
    def names(self) -> str:
        return some(node.name for node in self.nodes)


def resize_head(job: Job) -> bool:
    count = job.options.retraining.classes
    assert count
    graph = job.context.graph
    head = _find_head(job)
    _require_free(head, list(_tied_to_size(job.analysis, head, count)) if count != head.size else [])
    _require_room(head, count)
    before = Shapes(graph, observed={})
    inferable = [node for node in head.after if node.output and before.inferred(node.output) is not None]
    for stored, axis in head.axes.items():
        stored.resize(axis, count)
        fill_with(stored, 0)
    shapes = Shapes(graph, observed={})
    # Inference stops at a node that joins the new outputs with something of the old size.
    broken = [node for node in inferable if node.output and shapes.inferred(node.output) is None]
    _require_free(head, [min(broken, key=lambda node: node.order).name] if broken else [])
    if count == 1:
        _require_several_classes(head, shapes)
    _declare_shapes(shapes, _resized_values(job.analysis, head), head.size, count)
    job.add_new_tensors(stored.name for stored in head.axes)
    job.notes.append(f"{head.names} had {head.size} outputs, and now {count}.")
    if count != head.size and (removed := forget_classes(job.model.proto, head.size, count)):
        job.notes.append(f"The old class labels are removed from the metadata: {some(removed)}.")
    return True


def _require_room(head: _Head, count: int) -> None:
    """A layer that does not fit in memory can be neither verified nor trained."""
    nbytes = sum(stored.size // head.size * count * stored.dtype.itemsize for stored in head.axes)
    if nbytes > (total := memory().total_bytes):
        raise OnnxInitError(
            f"--classes {count} needs {nbytes / 1e9:,.0f} GB for {head.names}, and there are {total / 1e9:,.1f} GB of "
            "memory. Pass a smaller number."
        )


def _require_several_classes(head: _Head, shapes: Shapes) -> None:
    for node in head.after:
        shape = shapes.inferred(node.output) if node.has(Trait.SOFTMAX) and node.output else None
        if shape and shape[node.attribute("axis", -1)] == 1:
            raise OnnxInitError(
                f"The {node.op} {node.name!r} would have one class, and always give the same. Pass --classes 2."
            )


def _require_free(head: _Head, tied: list[str]) -> None:
    if tied:
        raise OnnxInitError(
            f"--classes cannot change the {head.size} outputs of {head.names}, since these are tied to them: "
            f"{some(tied)}. Export the model without those."
        )


def _find_head(job: Job) -> _Head:
    analysis = job.analysis
    weights = _weights_by_layer(analysis)
    summed = _chosen_last_layers(job, weights)
    axis_of = {node: _output_axis(analysis, node, weights[node]) for node in summed}
    size_of = {node: weights[node][0].stored.shape[axis_of[node]] for node in summed}
    size = max(size_of.values())
    nodes = [node for node in summed if size_of[node] == size]  # One with a single output is added to every class.
    if kept := [node.name for node in nodes if job.selection.chosen.isdisjoint(weights[node])]:
        raise OnnxInitError(
            f"--classes redraws all heads that are summed, and {some(kept)} is not chosen. Choose it with --only too."
        )
    after = _reached_by(nodes)
    axes = {weights[node][0].stored: axis_of[node] for node in nodes}
    for each in (*nodes, *after):  # Their biases, and any norm after them
        for stored in filter(None, map(origin, each.inputs)):
            is_learned = analysis.finding(stored).verdict.learned
            if stored not in axes and is_learned and stored.is_float and stored.is_vector and size in stored.shape:
                axes[stored] = max(position for position, length in enumerate(stored.shape) if length == size)
    return _Head(nodes, size, after, axes)


def _reached_by(nodes: list[Node]) -> list[Node]:
    def reading(node: Node) -> list[Node]:
        return [reader for value in node.outputs if value for reader, _ in value.readers]

    return list(walks.walk((reader for node in nodes for reader in reading(node)), reading))


def _weights_by_layer(analysis: Analysis) -> dict[Node, list[Finding]]:
    """A node that holds them in attributes counts too."""
    weights: dict[Node, list[Finding]] = {}
    for finding in analysis.learned:
        if finding.verdict.role in DRAWN:
            for node in finding.readers:
                weights.setdefault(node, []).append(finding)
    return weights


def _chosen_last_layers(job: Job, weights: dict[Node, list[Finding]]) -> list[Node]:
    """The one that is chosen, and those that it is summed with."""
    heads = [node for node in walks.last_of(job.context.graph.nodes, weights) if node.facts.layout != "table"]
    chosen = [node for node in heads if not job.selection.chosen.isdisjoint(weights[node])]
    if heads and not chosen:
        if not job.shared.prefix:  # In a folder, a pattern may be meant for another file.
            job.choice.require_used()
        raise OnnxInitError(
            f"--classes redraws the last layer, {heads[-1].name!r}. Choose it with --only, and do not --keep it."
        )
    sums = {node: {each for each in _reached_by([node]) if each.facts.role(0) is Role.ADDEND} for node in heads}
    summed = set(walks.walk(chosen[:1], lambda node: [other for other in heads if sums[node] & sums[other]]))
    if not heads or not summed.issuperset(chosen):
        found = f"{len(heads)} last layers, {some(node.name for node in heads)}" if heads else "no last layer"
        raise OnnxInitError(f"--classes needs one head, and the model has {found}. Choose one with --only.")
    return [node for node in heads if node in summed]


def _output_axis(analysis: Analysis, head: Node, weights: list[Finding]) -> int:
    stored = weights[0].stored
    use = next(use for use in weights[0].uses if use.end.node is head)
    shape, axis = analysis.matrix(weights[0], use) or ((), 0)
    is_plain = isinstance(stored.proto, TensorProto) and stored.is_float and stored.sparse_shape is None
    is_whole = head.facts.linear and head.attribute("group", 1) == 1 and len(weights) == 1 and use.is_only_moved
    if not is_plain or not is_whole or shape != stored.shape or stored in analysis.quantization.of_tensor:
        raise OnnxInitError(f"--classes takes a plain float layer, which {head.name!r} is not. Use the float model.")
    return axis


def _tied_to_size(analysis: Analysis, head: _Head, new: int) -> Iterator[str]:
    """Whatever shares a resized tensor, or holds the old count as a size, as a value or as its number of labels."""
    inside = {*head.nodes, *head.after}
    for stored in head.axes:
        yield from (node.name for node in analysis.finding(stored).readers if node not in inside)
    for node in head.after:
        for slot, value in enumerate(node.inputs):
            read = origin(value) if value and value.static else None
            if read and read not in head.axes and _holds_count(node, read, node.facts.role(slot), head.size, new):
                yield f"{node.name} ({read.name})"
        if any(_lists_count(node, attribute, head.size) for attribute in node.attributes.values()):
            yield node.name


def _holds_count(node: Node, stored: Stored, role: Role, old: int, new: int) -> bool:
    if role is not Role.SETTING or stored.is_float:
        return old > 1 and old in stored.shape and role is not Role.SHAPE
    values = stored.read().tolist()
    if node.has(Trait.RANKS):
        return bool(values[0] > new)
    if old == 1 or node.has(Trait.REDUCES):
        return False
    return old in values or (node.has(Trait.SPLITS) and sum(values) == old)


def _lists_count(node: Node, attribute: AttributeProto, old: int) -> bool:
    """Whether it has a label for each output, or splits them."""
    if attribute.type not in (AttributeProto.INTS, AttributeProto.STRINGS):
        return False
    if attribute.name in node.facts.attributes and len(attribute.strings or attribute.ints) == old:
        return True
    return node.has(Trait.SPLITS) and sum(attribute.ints) == old


def _resized_values(analysis: Analysis, head: _Head) -> set[str]:
    """The names of the values whose shapes may change."""
    nodes = [*head.nodes, *head.after]
    names: set[str] = set()
    for stored, values, _ in analysis.graph.holdings:
        if stored in head.axes:
            names.update(value.name for value in values)
            nodes += [node for value in values for use in analysis.uses[value] for node in use.between]
    return names | {value.name for node in nodes for value in node.outputs if value}


def _declare_shapes(shapes: Shapes, resized: set[str], old: int, new: int) -> None:
    """Each declared size follows inference, and where that has none, the old count becomes the new."""
    graph = shapes.graph
    values = {value.name: value for node in graph.nodes for value in (*node.inputs, *node.outputs) if value}
    inferred = {name: shapes.inferred(values[name]) for name in resized if name in values}
    for body, _ in bodies(graph.model.proto):
        if isinstance(body, GraphProto):
            for info in (*body.input, *body.value_info, *body.output):
                if info.name in resized:
                    _declare_shape(info, inferred.get(info.name), old, new)


def _declare_shape(info: ValueInfoProto, inferred: Shape | None, old: int, new: int) -> None:
    dims = info.type.tensor_type.shape.dim
    if inferred is None or len(inferred) != len(dims):
        inferred = (None,) * len(dims)
    for dim, size in zip(dims, inferred, strict=True):
        if dim.HasField("dim_value") and (size or dim.dim_value == old):
            dim.dim_value = size or new
