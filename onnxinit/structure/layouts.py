"""A weight's fans, from the shape that its operator sees, by way of the canonical `(out, in/groups, k...)`."""

import math
from collections.abc import Callable
from typing import NamedTuple

from onnxinit.draw.rules import Fans
from onnxinit.graph.nodes import Node, origin
from onnxinit.graph.shapes import Shapes
from onnxinit.structure.packing import packing

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """How one layer reads its weight."""

    fans: Fans
    outputs: int  # channels that the layer writes
    channel_axis: int | None  # of the layer's output, counted from its end
    out_axis: int  # of the weight
    stacked: int = 0  # leading axes of the weight that count separate matrices
    matrix: tuple[int, int] | None = None  # its outputs and inputs as they lie in memory, if its shape hides them


def layout(node: Node, index: int, shape: Shape, shapes: Shapes) -> Layout | None:
    """Return None if the input is not used as a weight after all, as in an Einsum that sums nothing."""
    if not shape or 0 in shape:
        return None
    if node.facts.layout == "experts":
        return _experts(node, index, shape, shapes)
    return _RULES[node.facts.layout](node, index, shape)


def _dense(inputs: int, outputs: int, channel_axis: int | None, out_axis: int, stacked: int = 0) -> Layout:
    return Layout(Fans(inputs, outputs, outputs, inputs, outputs), outputs, channel_axis, out_axis, stacked)


def _convolution(node: Node, index: int, shape: Shape) -> Layout | None:
    if len(shape) < 3:
        return None
    groups = shape[0] if node.facts.layout.startswith("depthwise") else max(node.attribute("group", 1), 1)
    stride = max(math.prod(node.attribute("strides", ())), 1)
    channels_last = node.facts.layout.endswith("_last") or node.attribute("channels_last")
    if node.facts.layout == "conv_all_last":  # the weight's channels too
        shape = (shape[0], shape[-1], *shape[1:-1])
    transposed, kernel = node.facts.layout.startswith("deconv"), math.prod(shape[2:])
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
    """One matrix for each direction: `(gates * hidden, in)`, or its transpose when quantized."""
    if len(shape) < 2:
        return None
    rows = node.facts.layout != "columns"
    outputs, inputs = shape[-2:] if rows else shape[:-3:-1]
    found = _dense(inputs, outputs, -1, len(shape) - 1 - rows, len(shape) - 2)
    return found._replace(outputs=node.attribute("hidden_size", 0))


def _attending_stack(node: Node, index: int, shape: Shape) -> Layout | None:
    """After an LSTM's own weights come its attention's: `(in, out)` for each direction, or one vector."""
    if index <= 2:
        return _stack(node, index, shape)
    return _inner(node, index, shape if len(shape) > 2 else (*shape, 1))


def _inner(node: Node, index: int, shape: Shape) -> Layout:
    """An `(in, out)` matrix somewhere inside an operator, whose output it says nothing about."""
    inputs, outputs = (*shape, 1) if len(shape) == 1 else shape[-2:]
    return _dense(inputs, outputs, None, len(shape) - 1, max(len(shape) - 2, 0))


def _values_in(node: Node, index: int, shape: Shape) -> int:
    packed = packing(node, index)
    return math.prod(shape) * 8 // packed.bits if packed else math.prod(shape)


def _blocks(node: Node, index: int, shape: Shape) -> Layout:
    """One row of blocks for each output. The last block may be padded."""
    outputs = shape[0] if len(shape) > 1 else max(node.attribute("N", 1), 1)
    padded = max(_values_in(node, index, shape) // outputs, 1)
    down = origin(node.input(index - 2)) if node.facts.input_names[index] == "lora_B" else None
    inputs = down.shape[0] if down else node.attribute("K", padded)
    return _dense(max(inputs, 1), outputs, -1, 0)._replace(matrix=(outputs, padded))


def _flat(node: Node, index: int, shape: Shape) -> Layout:
    """An `(N, K)` matrix, stored as a vector."""
    rows, columns = (max(node.attribute(name, 1), 1) for name in "NK")
    inputs, outputs = (columns, rows) if node.attribute("transB", 1) else (rows, columns)
    return _dense(inputs, outputs, -1, 0)._replace(matrix=(rows, columns))


def _experts(node: Node, index: int, shape: Shape, shapes: Shapes) -> Layout | None:
    """Each expert's matrix lies as `(out, in)`. Older files declare it as `(in, out)`, so the width must tell."""
    if len(shape) != 3:
        return None
    names, each = node.facts.input_names, _values_in(node, index, shape) // shape[0]
    # The second layer's bias and scales have a row for each output. Failing all else, the layout is the newer one.
    per_output = (origin(node.input(names.index(name))) for name in ("fc2_experts_bias", "fc2_scales") if name in names)
    width = next((stored.shape[1] for stored in per_output if stored and len(stored.shape) > 1), None)
    ends = (shapes.inferred(value) for value in (node.input(0), node.output) if value)
    width = width or next((end[-1] for end in ends if end and end[-1]), None)
    is_second = names[index].startswith("fc2")
    width = width or (shape[1] if is_second else each // shape[1])
    inputs, outputs = (max(each // width, 1), width) if is_second else (width, max(each // width, 1))
    return _dense(inputs, outputs, -1, 1, 1)._replace(outputs=width, matrix=(outputs, inputs))


def _words(node: Node, index: int, shape: Shape) -> Layout | None:
    return _table(node, index, shape) if len(shape) == 2 else _convolution(node, index, shape)


def _table(node: Node, index: int, shape: Shape) -> Layout:
    """An embedding is `(rows, width)`. One row feeds the output, so each value has one connection."""
    axis = node.attribute("axis", node.attribute("gather_axis", 0)) % len(shape)
    width = _values_in(node, index, shape) // shape[axis]
    return Layout(Fans(width, shape[axis], shape[axis], 1, width), width, -1 if axis == 0 else None, axis)


def _linear_model(node: Node, index: int, shape: Shape) -> Layout:
    labels = node.attribute("classlabels_ints") or node.attribute("classlabels_strings") or ()
    outputs = len(node.attribute("intercepts", ())) or len(labels) or max(node.attribute("targets", 1), 1)
    return _dense(max(shape[0] // outputs, 1), outputs, -1, 0)


_RULES: dict[str, Callable[[Node, int, Shape], Layout | None]] = {
    "conv": _convolution,
    "conv_last": _convolution,
    "conv_all_last": _convolution,
    "depthwise": _convolution,
    "depthwise_last": _convolution,
    "deconv": _convolution,
    "deconv_last": _convolution,
    "words": _words,
    "inner": _inner,
    "attending_rows": _attending_stack,
    "blocks": _blocks,
    "flat": _flat,
    "matmul": _matmul,
    "einsum": _einsum,
    "rows": _stack,
    "columns": _stack,
    "table": _table,
    "linear_model": _linear_model,
}
