"""LSTM and GRU as PyTorch's own kernels. onnx2fx takes one step at a time, and ignores the sequences' lengths."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from onnxinit.errors import OnnxInitError
from onnxinit.graph.nodes import Node
from onnxinit.training.mode import Mode

BATCH_AXIS = 1
# For each of PyTorch's gates, its place among ONNX's: iofc becomes ifco, and zrh becomes rzh.
LSTM_GATES = (0, 2, 3, 1)
GRU_GATES = (1, 0, 2)
_PEEPHOLES = 7
_PLAIN_ACTIVATIONS = {4: [b"sigmoid", b"tanh", b"tanh"], 3: [b"sigmoid", b"tanh"]}  # by the number of gates


def is_plain(node: Node, gates: tuple[int, ...]) -> bool:
    """Whether PyTorch has this variant."""
    activations = [name.lower() for name in node.attribute("activations", ())]
    plain = _PLAIN_ACTIVATIONS[len(gates)]
    is_odd = node.input(_PEEPHOLES) or any(node.attribute(name) for name in ("clip", "input_forget", "layout"))
    resets_last = gates == LSTM_GATES or node.attribute("linear_before_reset")
    return bool(activations in ([], plain, plain * 2) and resets_last and not is_odd)


def run(
    gates: tuple[int, ...],
    mode: Mode,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    *states: Tensor | None,
    direction: str = "forward",
    **_: object,
) -> tuple[Tensor, ...]:
    directions, _rows, size = r.shape
    parameters = []
    for way in range(directions):
        biases = () if b is None else b[way].chunk(2)
        for tensor in (w[way], r[way], *biases):
            blocks = tensor.chunk(len(gates))
            parameters.append(torch.cat([blocks[gate] for gate in gates]))
    zeros = x.new_zeros(directions, x.shape[BATCH_AXIS], size)
    # PyTorch's kernels check no shape, and write outside their memory if one is wrong. These raise instead.
    x = x.expand(-1, -1, w.shape[-1])
    given = (*states, None, None)[: 2 if gates == LSTM_GATES else 1]
    first = [zeros if state is None else state.expand_as(zeros).contiguous() for state in given]
    settings: tuple[Any, ...] = (parameters, b is not None, 1, 0.0, torch.is_grad_enabled(), directions == 2)
    is_reversed = direction == "reverse"

    def kernel(*given: Any, hidden: Sequence[Tensor], **layout: Any) -> tuple[Tensor, ...]:
        function: Callable[..., tuple[Tensor, ...]] = torch.lstm if gates == LSTM_GATES else torch.gru
        return function(*given, hidden if gates == LSTM_GATES else hidden[0], *settings, **layout)

    def on_batch(steps: Tensor, counts: Tensor, *hidden: Tensor) -> tuple[Tensor, ...]:
        if lengths is None or (counts == len(steps)).all():
            return kernel(steps, hidden=hidden, batch_first=False)
        if is_reversed:
            raise OnnxInitError("A reversed recurrent layer cannot take sequences of different lengths. Pad them.")
        packed = pack_padded_sequence(steps, counts[0].cpu(), enforce_sorted=False)
        y, *last = kernel(packed.data, packed.batch_sizes, hidden=[each[:, packed.sorted_indices] for each in hidden])
        padded, _ = pad_packed_sequence(packed._replace(data=y), total_length=len(steps))
        return padded, *(each[:, packed.unsorted_indices] for each in last)

    counts = zeros[:1, :, 0] if lengths is None else lengths[None]  # with its batch on the second axis too
    y, *last = mode.on_whole_batch(on_batch, [x.flip(0) if is_reversed else x, counts, *first], BATCH_AXIS)
    y = y.unflatten(-1, (directions, size)).transpose(1, 2)
    return y.flip(0) if is_reversed else y, *last
