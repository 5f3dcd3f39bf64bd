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
from onnxinit.ops.facts import DRAWN, Kind, Role, Trait
from onnxinit.passes.editor import Editor, retain
from onnxinit.passes.job import Job
from onnxinit.storage.model import Model
from onnxinit.storage.payloads import Absent
from onnxinit.storage.tensors import nbytes_of
from onnxinit.structure.context import Context
from onnxinit.verdicts.findings import NEUTRAL, Analysis
from onnxinit.verdicts.places import NORM_ROLES, adjoins_layer
from onnxinit.verdicts.uses import Use


def adopt_parameter_inputs(job: Job) -> bool:
    """Make tensors of the inputs that are parameters, as in an export with `export_params=False`."""
    graph = job.context.graph
    candidates = [value for value in graph.inputs if _fixed_shape(value) is not None]
    adopted = [value for value in candidates if job.choice.learned.match([value.name])]
    may_lack_parameters = graph.undefined or any(value is not graph.inputs[0] for value in candidates)
    if may_lack_parameters and not _has_learned_weights(job.analysis):
        adopted += _likely_parameters(graph, candidates, adopted)
    if not adopted:
        return False
    _store(job.model, adopted)
    job.notes.append(
        f"{len(adopted)} inputs were parameters, and are now stored: {some(each.name for each in adopted)}."
    )
    return True


def _has_learned_weights(analysis: Analysis) -> bool:
    return any(finding.verdict.role in DRAWN for finding in analysis.learned)


def _likely_parameters(graph: Graph, candidates: list[Value], named: list[Value]) -> list[Value]:
    """Exporters list parameters after the real inputs. An input that may be a constant stays an input."""
    in_slots = _in_parameter_slots(graph)
    undeclared = in_slots.intersection(graph.undefined)
    if undeclared and not any(node.bodies for node in graph.nodes):
        raise OnnxInitError(
            f"The model reads {some(sorted(each.name for each in undeclared))}, and says nothing of their shapes. "
            "Export it with its parameters, or with them as inputs."
        )
    sure = in_slots.difference(graph.inputs[:1])
    first = next((position for position, value in enumerate(candidates) if value in sure), len(candidates))
    likely = [value for value in candidates[first:] if value not in named]
    if not likely:
        return []
    trial = graph.model.copy()
    _store(trial, [*named, *likely])
    doubted = {each.stored.name for each in Analysis(Context(trial)).findings if not each.verdict.learned}
    return [value for value in likely if value.name not in doubted]


def _fixed_shape(value: Value) -> tuple[int, ...] | None:
    """That of a float tensor with no dynamic axis."""
    shape = shape_of(value.declared)
    if shape is None or None in shape or not value.declared or not is_float(value.declared.tensor_type.elem_type):
        return None
    return tuple(size or 0 for size in shape)


def _in_parameter_slots(graph: Graph) -> set[Value]:
    """What a layer or a norm takes as a parameter, before any rearranging."""
    found = set()
    for node in graph.nodes:
        for slot, value in enumerate(node.inputs):
            if value and _is_parameter_slot(node, slot):
                *_, first = moved_from(value)
                found.add(first)
    return found


def _is_parameter_slot(node: Node, slot: int) -> bool:
    role = node.facts.role(slot)
    if role in (Role.EMBEDDING, Role.SLOPE):
        return True
    if slot == 0:  # A product's first operand is its data, and a Gather's is a table if an input picks from it.
        indices = node.input(1)
        return node.has(Trait.PICKS_ALONG_AXIS) and indices is not None and not indices.static
    return role in DRAWN | NORM_ROLES and node.facts.kind in (Kind.LAYER, Kind.NORM)


def _store(model: Model, inputs: list[Value]) -> None:
    graph = model.proto.graph
    for value in inputs:
        assert value.declared
        data_type = value.declared.tensor_type.elem_type
        tensor = graph.initializer.add(name=value.name, data_type=data_type, dims=_fixed_shape(value))
        model.assign(tensor, Absent(tensor.name, nbytes_of(tensor)))
    if model.proto.ir_version >= FIRST_IR_WITHOUT_INPUTS:  # As inputs, they would keep a runtime from folding them.
        names = {value.name for value in inputs}
        retain(graph.input, lambda info: info.name not in names)


def adopt_fills(job: Job) -> bool:
    """Make a tensor of each ConstantOfShape that stands in for a parameter."""
    nodes = [node for node in job.context.graph.nodes if node.has(Trait.FILLS) and _is_placeholder(job, node)]
    if not nodes:
        return False
    editor = Editor(job.model)
    for node in nodes:
        fill = node.attribute("value")
        data_type = fill.data_type if fill else TensorProto.FLOAT
        tensor = editor.add_initializer(node.proto.output[0], data_type, placeholder_shape(node) or ())
        job.model.assign(tensor, Absent(tensor.name, nbytes_of(tensor)))
    replaced = {id(node.proto) for node in nodes}
    for scope in {node.scope for node in nodes}:
        retain(scope.proto.node, lambda proto: id(proto) not in replaced)
    return True


def _is_placeholder(job: Job, node: Node) -> bool:
    """Exporters also write zero biases and summing kernels this way, and those stay."""
    shape = placeholder_shape(node)
    fill = node.attribute("value")
    if not shape or not node.output or node.call or (fill and math.prod(fill.dims) != 1):
        return False
    value = Stored(job.model, "", fill).constant() if fill else 0
    uses = job.analysis.uses.get(node.output, [])
    if not all(_is_as_a_parameter(use, shape) for use in uses):
        return False
    if value == 1 and _has_learned_weights(job.analysis):
        return False
    return any(NEUTRAL.get(use.role) != value for use in uses)


def _is_as_a_parameter(use: Use, shape: tuple[int, ...]) -> bool:
    if not all(walks.moves(node) and not node.has(Trait.JOINS) for node in use.between):
        return False
    if use.role is Role.WEIGHT and use.end.slot == 0 and use.end.node and origin(use.end.node.input(1)):
        return False  # It is padding on its way through a layer, whose weight is the other operand.
    return use.role in DRAWN | NORM_ROLES or adjoins_layer(use, shape)
