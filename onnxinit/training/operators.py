"""The operators that onnx2fx gets wrong, cannot train or runs slowly, and three that steer a call.

They are registered in a domain of ours, so other users of onnx2fx in the process see no change. Each takes the `Mode`,
then the node's inputs, and its attributes by name.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import onnx2fx
import torch
from onnx import NodeProto, helper
from torch import Tensor
from torch.nn import functional

from onnxinit.graph.nodes import Node
from onnxinit.training import recurrent
from onnxinit.training.mode import Mode

DOMAIN = "onnxinit"


def _on_device(mode: Mode, value: Any) -> Any:
    return value.to(mode.device) if isinstance(value, Tensor) else value


def _logits_or_scores(mode: Mode, logits: Tensor, scores: Tensor) -> Tensor:
    return logits if mode.wants_logits else scores


def _batch_norm(
    mode: Mode,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    is_frozen: int = 0,
    **_: object,
) -> Any:
    """With `training_mode` the file itself always takes the batch's statistics, as to standardize a weight."""
    is_updated = mode.is_training and not is_frozen
    if not is_updated and training_mode:
        return functional.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    if not is_updated:
        return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)

    def normalize(batch: Tensor) -> tuple[Tensor]:
        return (functional.batch_norm(batch, mean, variance, scale, bias, True, 1 - momentum, epsilon),)

    return mode.on_whole_batch(normalize, [x], axis=0)[0]


def _dropout(mode: Mode, x: Tensor, ratio: float | Tensor | None = 0.5, *_: object, **__: object) -> Tensor:
    return functional.dropout(x, 0.5 if ratio is None else float(ratio), mode.is_training)


def _gemm(
    mode: Mode, a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, **flags: int
) -> Tensor:
    a = a.mT if flags.get("transA") else a
    weight = b if flags.get("transB") else b.mT
    if alpha == beta == 1 and (c is None or c.ndim == 1):
        return functional.linear(a, weight, c)
    product = alpha * functional.linear(a, weight)
    return product if c is None else product + beta * c


def _prelu(mode: Mode, x: Tensor, slope: Tensor) -> Tensor:
    """onnx2fx takes a vector of slopes for the second axis, where ONNX aligns it with the last."""
    aligned = (1,) * (x.ndim - slope.ndim) + slope.shape
    if slope.numel() == 1 or (x.ndim > 1 and aligned[1] == slope.numel()):
        return functional.prelu(x, slope.flatten())
    return torch.where(x > 0, x, x * slope)


def _clip(mode: Mode, x: Tensor, low: Any = None, high: Any = None, **bounds: float) -> Tensor:
    low, high = bounds.get("min", low), bounds.get("max", high)
    if isinstance(low, float) and isinstance(high, float) and (low, high) == (0, 6):
        return functional.relu6(x)  # It is faster. Elsewhere a parameter that starts on a bound needs its gradient.
    x = x if low is None else torch.where(x < low, low, x)
    return x if high is None else torch.where(x > high, high, x)


def _pow(mode: Mode, x: Tensor, exponent: Tensor | float) -> Tensor:
    return torch.pow(x, exponent).to(x.dtype)


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def _gather(mode: Mode, data: Tensor, indices: Tensor | int, axis: int = 0) -> Tensor:
    if isinstance(indices, int):
        return data.select(axis, indices)
    axis %= data.ndim
    indices = _from_start(indices, data.shape[axis])
    if axis == 0 and data.ndim == 2:
        return functional.embedding(indices, data)
    picked = data.index_select(axis, indices.flatten())
    return picked.reshape(*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])


def _gather_elements(mode: Mode, data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return data.gather(axis, _from_start(indices, data.shape[axis]))


def _gather_nd(mode: Mode, data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    return data[indices.long().unbind(-1)]


def _scatter_nd(mode: Mode, data: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return data.index_put(indices.long().unbind(-1), updates, accumulate=reduction == "add")


def _reshape(mode: Mode, x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    """Where the exporter has fixed the batch, it is most often in the first size. batches.py tests that."""
    sizes = shape.tolist()
    if sizes[0] > 0 and mode.stretch != 1:
        sizes[0] = int(sizes[0] * mode.stretch)
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)])


def _has_stored_shape(node: Node) -> bool:
    x, shape = node.input(0), node.input(1)
    return bool(x and not x.static and shape and shape.stored and shape.stored.size)


def _extreme(
    function: Callable[..., Tensor], mode: Mode, x: Tensor, given_axes: Tensor | None = None, **attributes: Any
) -> Tensor:
    """onnx2fx takes one axis at a time, and miscounts those that are negative."""
    axes = attributes.get("axes", []) if given_axes is None else given_axes.tolist()
    if not axes and attributes.get("noop_with_empty_axes"):
        return x
    return function(x, axes, bool(attributes.get("keepdims", 1)))


def _stepped(function: Callable[[Tensor], Tensor], mode: Mode, x: Tensor) -> Tensor:
    """PyTorch would pass back a gradient of zeros. With none at all, what is cut off can be found."""
    return function(x.detach())


class Mended(NamedTuple):
    function: Callable[..., Any]
    numbers: tuple[int, ...] = ()  # the inputs that it takes as Python numbers, where they are fixed
    suits: Callable[[Node], bool] = lambda node: True  # Other nodes are left to onnx2fx.


def _recurrent(gates: tuple[int, ...]) -> Mended:
    return Mended(partial(recurrent.run, gates), suits=partial(recurrent.is_plain, gates=gates))


_MENDED = {
    "BatchNormalization": Mended(_batch_norm),
    "Ceil": Mended(partial(_stepped, torch.ceil)),
    "Clip": Mended(_clip, numbers=(1, 2)),
    "Dropout": Mended(
        _dropout, numbers=(1,), suits=lambda node: not any(each and each.readers for each in node.outputs[1:])
    ),
    "Floor": Mended(partial(_stepped, torch.floor)),
    "Gather": Mended(_gather, numbers=(1,)),
    "GatherElements": Mended(_gather_elements),
    "GatherND": Mended(_gather_nd, suits=lambda node: not node.attribute("batch_dims")),
    "Gemm": Mended(_gemm),
    "GRU": _recurrent(recurrent.GRU_GATES),
    "LSTM": _recurrent(recurrent.LSTM_GATES),
    "Pow": Mended(_pow, numbers=(1,)),
    "PRelu": Mended(_prelu),
    "ReduceMax": Mended(partial(_extreme, torch.amax)),
    "ReduceMin": Mended(partial(_extreme, torch.amin)),
    "Reshape": Mended(_reshape, suits=_has_stored_shape),
    "Round": Mended(partial(_stepped, torch.round)),
    "ScatterND": Mended(_scatter_nd, suits=lambda node: node.attribute("reduction", b"none") in (b"none", b"add")),
    "Sign": Mended(partial(_stepped, torch.sign)),
    "Split": Mended(lambda mode, x, *_, **__: x, suits=lambda node: len(node.outputs) == 1),
}


def find_mended(node: Node) -> Mended | None:
    mended = None if node.link or node.facts.domain else _MENDED.get(node.proto.op_type)
    return mended if mended and mended.suits(node) else None


def _register(op_type: str, function: Callable[..., Any]) -> None:
    def handle(builder: Any, node: NodeProto) -> Any:
        has_one_output = len(node.output) == 1

        def call(*inputs: Any, **attributes: Any) -> Any:
            result = function(*inputs, **attributes)
            return result[0] if has_one_output and isinstance(result, tuple) else result

        inputs = [builder.get_value(name) if name else None for name in node.input]
        return builder.call_function(call, inputs, _attributes(node))

    onnx2fx.register_op(op_type, handle, DOMAIN)


def _attributes(node: NodeProto) -> dict[str, Any]:
    values = {each.name: helper.get_attribute_value(each) for each in node.attribute if not each.strings}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


for _name, _mended in _MENDED.items():
    _register(_name, _mended.function)
_register("OnDevice", _on_device)
_register("LogitsOrScores", _logits_or_scores)
onnx2fx.register_op("Number", lambda builder, node: _attributes(node)["value"], DOMAIN)
