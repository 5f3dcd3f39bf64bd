"""Reduce a layer's output channel by channel, inside a probe."""

from onnxinit.init.layers import SECOND_AXIS, Layer
from onnxinit.runtime.probe.tensor import Tensor


def arranged(layer: Layer, output: Tensor) -> Tensor:
    """The output with its channels on an axis that is known from the end. The other functions here take that."""
    if layer.channel_axis == SECOND_AXIS:
        return output.reshape(0, layer.channels, -1)
    return output


def per_channel(op_type: str, layer: Layer, values: Tensor) -> Tensor:
    """Apply ReduceMean or ReduceMax to each channel."""
    if trailing := _trailing_axes(layer):
        values = values.reduce(op_type, tuple(range(-trailing, 0)))
    return values.reshape(-1, layer.channels).reduce(op_type, (0,)).known_as_vector()


def channel_means(layer: Layer, values: Tensor) -> Tensor:
    return per_channel("ReduceMean", layer, values)


def channel_mean_squares(layer: Layer, values: Tensor) -> Tensor:
    return channel_means(layer, values * values)


def broadcastable(layer: Layer, vector: Tensor) -> Tensor:
    """One number for each channel, shaped to meet the output."""
    if layer.channels == 1:
        return vector.reshape()
    return vector.reshape(-1, *[1] * _trailing_axes(layer))


def _trailing_axes(layer: Layer) -> int:
    """How many axes of the arranged output come after the channels."""
    if layer.channels == 1:
        return 0
    return 1 if layer.channel_axis == SECOND_AXIS else -1 - layer.channel_axis
