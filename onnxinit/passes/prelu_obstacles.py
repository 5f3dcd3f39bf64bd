"""Why a Relu cannot become a PRelu."""

import sys

import ml_dtypes
from onnx import TensorProto

from onnxinit.draw.rules import DEFAULT_SLOPE
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, origin, scalar
from onnxinit.ops.facts import Kind, Trait
from onnxinit.passes.job import Job
from onnxinit.storage.tensors import dtype_of

_OPSETS: dict[int, range] = {  # at which ONNX Runtime has a PRelu wherever it has a Relu
    TensorProto.FLOAT: range(7, sys.maxsize),
    TensorProto.FLOAT16: range(7, sys.maxsize),
    TensorProto.BFLOAT16: range(16, sys.maxsize),
    TensorProto.DOUBLE: range(16, 19),
}


def find_obstacle(job: Job, relu: Node, output: Value) -> str | None:
    data_type = job.context.data_types[output]
    imports = relu.call.function.opset_import if relu.call else ()
    opset = next((entry.version for entry in imports if not entry.domain), job.context.graph.opsets[""])
    if output.static:
        return "it acts on a stored tensor, not on an activation"
    if not data_type:
        return "its type is unknown"
    if data_type not in _OPSETS:
        return f"it is {dtype_of(data_type).name}, which holds no fractional slope"
    if opset not in _OPSETS[data_type]:
        return f"ONNX Runtime has no {dtype_of(data_type).name} PRelu at opset {opset}"
    if data_type == TensorProto.BFLOAT16 and job.device and job.device.provider.is_nvidia:
        return "CUDA has a bfloat16 Relu and no such PRelu"
    if walks.is_half_of_prelu(relu):
        return "it is part of a PReLU that is spelled out"
    slope = job.options.slopes.slope
    if slope < 0:  # Its outputs stay positive.
        return None
    return _harm(output, slope or DEFAULT_SLOPE)  # Training moves a slope off 0.


def _harm(output: Value, slope: float) -> str | None:
    """What its new negative outputs would break, or what would cut them off again."""
    for reader in walks.downstream(output, _passes_negatives_on):
        if reader.has(Trait.NEEDS_POSITIVE):
            return f"it guards a {reader.op} against negative values"
        if reader.has(Trait.QUANTIZES) and _clips(reader, slope):
            return "the quantizer after it has no room for negative values"
    ends = [reader for reader in walks.downstream(output, walks.moves) if not walks.moves(reader)]
    if ends and not output.is_output and all(map(_has_floor_at_zero, ends)):
        return f"the {ends[0].op} after it would cut off its slope"
    return None


def _passes_negatives_on(node: Node) -> bool:
    shifts = node.has(Trait.ADDS) and len(walks.activations(node)) == 1
    return not node.facts.as_float and (shifts or node.facts.kind in (Kind.MOVE, Kind.POOL))


def _has_floor_at_zero(node: Node) -> bool:
    floor = node.attribute("min", scalar(node.input(1))) if node.has(Trait.CLIPS) else None
    return floor is not None and floor >= 0


def _clips(quantizer: Node, slope: float) -> bool:
    """Whether its levels below zero are too few for the slope's share of those above."""
    zero_point = origin(quantizer.input(2))
    if zero_point is None:
        return dtype_of(quantizer.attribute("output_dtype") or TensorProto.UINT8).name.startswith("u")
    if zero_point.is_float:
        return False
    if zero_point.absent:
        return True
    levels = ml_dtypes.iinfo(zero_point.dtype)
    zero = int(zero_point.read().astype(int).min())
    return bool(zero - levels.min < min(slope, 1) * (levels.max - zero))
