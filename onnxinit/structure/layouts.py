"""A weight's fans, from the shape that its operator sees, by way of the canonical `(out, in/groups, k...)`."""

import math
from collections.abc import Callable
from typing import NamedTuple

from onnxinit.draw.rules import Fans
from onnxinit.graph.nodes import Node
from onnxinit.ops.facts import DRAWN, Role, Trait

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """How one layer reads its weight."""

    fans: Fans
    outputs: int  # channels that the layer writes
    channel_axis: int | None  # of the layer's output, counted from its end
    out_axis: int  # of the weight
    stacked: int = 0  # leading axes of the weight that count separate matrices


def layout(node: Node, index: int, shape: Shape) -> Layout | None:
    """Return None if the input is not used as a weight after all, as in an Einsum that sums nothing."""
    return _RULES[node.facts.layout](node, index, shape) if shape and 0 not in shape else None


def _dense(inputs: int, outputs: int, channel_axis: int | None, out_axis: int, stacked: int = 0) -> Layout:
    return Layout(Fans(inputs, outputs, outputs, inputs, outputs), outputs, channel_axis, out_axis, stacked)


def _convolution(node: Node, index: int, shape: Shape) -> Layout | None:
    if len(shape) < 3:
        return None
    groups = shape[0] if node.facts.layout == "depthwise" else max(node.attribute("group", 1), 1)
    stride = max(math.prod(node.attribute("strides", ())), 1)
    channels_last = node.facts.layout.endswith("_last") or node.attribute("channels_last")
    if node.facts.layout == "conv_all_last":  # the weight's channels too
        shape = (shape[0], shape[-1], *shape[1:-1])
    transposed, kernel = node.facts.layout == "deconv", math.prod(shape[2:])
    outputs, inputs = (shape[1] * groups, max(shape[0] // groups, 1)) if transposed else shape[:2]
    fan_in, fan_out = inputs * kernel, outputs * kernel
    connected = (fan_in / stride, fan_out / groups) if transposed else (fan_in, fan_out / groups / stride)
    return Layout(
        Fans(fan_in, fan_out, outputs, *connected), outputs, -1 if channels_last else 1 - len(shape), int(transposed)
    )


def _matmul(node: Node, index: int, shape: Shape) -> Layout:
    if len(shape) == 1:
        return _dense(shape[0], 1, None, 0)
    left, rank = index == 0, len(shape)
    if node.attribute("transBatchA" if left else "transBatchB"):
        shape = (*shape[1:-1], shape[0], shape[-1])
    rows_are_outputs = left != bool(node.attribute("transA" if left else "transB"))
    outputs, inputs = shape[-2:] if rows_are_outputs else shape[:-3:-1]
    return _dense(inputs, outputs, -2 if left else -1, rank - 1 - rows_are_outputs, rank - 2)


def _einsum(node: Node, index: int, shape: Shape) -> Layout | None:
    left, arrow, result = node.attribute("equation", b"").decode(errors="replace").replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    own = terms.pop(index) if index < len(terms) else ""
    own = own.replace("...", "." * (len(shape) - len(own) + 3))
    if len(own) != len(shape):
        return None
    others = "".join(terms)
    summed = [axis for axis, letter in enumerate(own) if letter.isalpha() and letter not in result and letter in others]
    written = [
        axis for axis, letter in enumerate(own) if letter.isalpha() and letter in result and letter not in others
    ]
    if not summed:
        return None
    after = result.partition(own[written[0]])[2] if len(written) == 1 else "..."
    inputs, outputs = (math.prod(shape[axis] for axis in axes) for axes in (summed, written))
    stacked = min(summed + written)
    return _dense(inputs, outputs, None if "." in after else -1 - len(after), (written or summed)[0], stacked)


def _stack(node: Node, index: int, shape: Shape) -> Layout | None:
    """One matrix for each direction or expert: `(gates * hidden, in)`, or its transpose when quantized."""
    if len(shape) < 2:
        return None
    rows = node.facts.layout == "rows"
    outputs, inputs = shape[-2:] if rows else shape[:-3:-1]
    found = _dense(inputs, outputs, -1, len(shape) - 1 - rows, len(shape) - 2)
    return found._replace(outputs=node.attribute("hidden_size", 0))


def _table(node: Node, index: int, shape: Shape) -> Layout:
    """An embedding is `(rows, width)`. One row feeds the output, so each value has one connection."""
    axis = node.attribute("axis", node.attribute("gather_axis", 0)) % len(shape)
    width = math.prod(shape) // shape[axis] * codes_per_value(node, index)
    return Layout(Fans(width, shape[axis], shape[axis], 1, width), width, -1 if axis == 0 else None, axis)


def _linear_model(node: Node, index: int, shape: Shape) -> Layout:
    labels = node.attribute("classlabels_ints") or node.attribute("classlabels_strings") or ()
    outputs = len(node.attribute("intercepts", ())) or len(labels) or max(node.attribute("targets", 1), 1)
    return _dense(max(shape[0] // outputs, 1), outputs, -1, 0)


def codes_per_value(node: Node, index: int) -> int:
    """How many codes each element of this input holds: ONNX Runtime's blocked operators pack them into uint8."""
    value = node.input(index)
    if not node.has(Trait.PACKS) or node.facts.role(index) not in {*DRAWN, Role.CODING}:
        return 1
    packed = value is None or value.stored is None or value.stored.dtype.name == "uint8"
    return 8 // min(max(int(node.attribute("bits", 4)), 1), 8) if packed else 1


_RULES: dict[str, Callable[[Node, int, Shape], Layout | None]] = {
    "conv": _convolution,
    "conv_last": _convolution,
    "conv_all_last": _convolution,
    "depthwise": _convolution,
    "deconv": _convolution,
    "matmul": _matmul,
    "einsum": _einsum,
    "rows": _stack,
    "columns": _stack,
    "table": _table,
    "linear_model": _linear_model,
    "nbits": lambda node, *_: _dense(max(node.attribute("K", 1), 1), max(node.attribute("N", 1), 1), -1, 0),
}
