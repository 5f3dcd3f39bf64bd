"""LSTM and GRU as PyTorch's own kernels. onnx2fx takes one step at a time, and ignores the sequences' lengths."""

import torch
from torch import Tensor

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
    first = [zeros if state is None else state for state in (*states, None, None)[: 2 if gates == LSTM_GATES else 1]]
    if lengths is not None and (lengths != len(x)).any():
        raise OnnxInitError("A recurrent layer gets sequences of different lengths, which is not converted. Pad them.")

    def kernel(steps: Tensor, *hidden: Tensor) -> tuple[Tensor, ...]:
        settings = (parameters, b is not None, 1, 0.0, torch.is_grad_enabled(), directions == 2, False)
        if gates == LSTM_GATES:
            return torch.lstm(steps, hidden, *settings)
        return torch.gru(steps, hidden[0], *settings)

    is_reversed = direction == "reverse"
    y, *last = mode.on_whole_batch(kernel, [x.flip(0) if is_reversed else x, *first], BATCH_AXIS)
    y = y.unflatten(-1, (directions, size)).transpose(1, 2)
    return y.flip(0) if is_reversed else y, *last
