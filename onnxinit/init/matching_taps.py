"""The taps that give each layer of a stand-in its source's statistics, and report what that took.

A tap turns the output y into `gain * (y - mean(y) * t) + wanted mean * t`, where t is the nearest thing to a constant 1
that the layer can add. With a bias that is 1. A dense layer without one can add a multiple of its input's projection on
that input's mean. Any other can add nothing, and only its RMS is matched.
"""

from collections.abc import Container
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxinit.graph.nodes import Node, Scope
from onnxinit.graph.walks import feeds_exponential
from onnxinit.init.channel_statistics import arranged, broadcastable, channel_mean_squares, channel_means, per_channel
from onnxinit.init.layers import SECOND_AXIS, Layer
from onnxinit.init.plan import Plan
from onnxinit.init.source_statistics import Moments
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.tensor import Tensor

GAIN = "gain"
SHIFT = "shift"
INPUT_WEIGHTS = "input weights"

MIN_VARIANCE_SHARE = 1e-6  # of a channel's squared mean, so that a constant channel's weights are not zero
COLLAPSED = 1e-2  # the ratio of a layer's variance to its squared mean, under which it has collapsed
COLLAPSE_SHARPNESS = 6  # so that ten times above that ratio the damping hardly counts
COLLAPSED_DAMPING = 1e4  # of the squared mean, counted as variance: far below that ratio the gain is 1%
MAX_EXPONENT = 10  # Ahead of an Exp a tail ends here, within float16's range,
MIN_TAIL = 3  # or else at so many standard deviations.
TINY = 1e-30  # keeps 0 / 0 away


class _Fit(NamedTuple):
    scope: Scope
    gain: Tensor | None = None
    shift: Tensor | None = None
    input_weights: Tensor | None = None  # whose sum over the layer's input is t


class Matcher:
    """The first reader of some tensors reports their fit. A later reader of the same tensors repeats it."""

    def __init__(self, plan: Plan, shifted_later: Container[Node]) -> None:
        self._plan = plan
        self._shifted_later = shifted_later
        self._fits: dict[object, _Fit] = {}

    def tap(self, layer: Layer, wanted: Moments) -> Tap:
        return Tap(layer.output, partial(self._match, layer, wanted))

    def _match(self, layer: Layer, wanted: Moments, point: TapPoint) -> None:
        values = arranged(layer, point.output)
        key = (layer.weights, layer.bias, layer.channels, layer.channel_stride)
        fit = self._fits.get(key)
        if fit is None or not point.node.scope.within(fit.scope):
            fit = self._fits[key] = self._fit(layer, wanted, point, values)
            _report(layer, fit, point)
        if fit.gain:
            values = values * broadcastable(layer, fit.gain)
        if fit.shift:
            shift = _times_t(layer, point, fit.shift, fit.input_weights)
            if _is_lookup(layer) and self._plan.draws[layer.weights[0]].affines:  # Its padding rows stay zero.
                shift = shift * point.output.abs().reduce("ReduceMax", (-1,), keepdims=1).is_above(0)
            values = values + shift
        if layer.channel_axis == SECOND_AXIS:
            values = values.op("Reshape", point.output.op("Shape"))
        point.output = values

    def _fit(self, layer: Layer, wanted: Moments, point: TapPoint, values: Tensor) -> _Fit:
        scope = point.node.scope
        mean = channel_means(layer, values)
        wanted_mean = mean.beside(wanted.mean)
        if not layer.weights:
            return _Fit(scope, shift=wanted_mean - mean)
        is_shifted_later = layer.node in self._shifted_later
        input_weights = None
        if layer.bias or is_shifted_later or _is_lookup(layer):
            missed = mean.beside(0)
        elif width := _input_width(layer):
            input_weights, missed = _nearest_to_one(point.inputs[0], width)
        else:
            return _Fit(scope, _gain(layer, wanted, values, mean, missed=mean.beside(1)))
        centred = values - _times_t(layer, point, mean, input_weights)
        gain = _gain(layer, wanted, centred, mean, missed)
        if is_shifted_later:
            return _Fit(scope, gain)
        return _Fit(scope, gain, wanted_mean - gain * mean, input_weights)


def _report(layer: Layer, fit: _Fit, point: TapPoint) -> None:
    if fit.gain:
        point.report(fit.gain, GAIN, layer.channels)
    if fit.shift:
        point.report(fit.shift, SHIFT, layer.channels)
    if fit.input_weights:
        point.report(fit.input_weights, INPUT_WEIGHTS, _input_width(layer))


def _gain(layer: Layer, wanted: Moments, centred: Tensor, mean: Tensor, missed: Tensor) -> Tensor:
    """`missed` is the share of the mean that t cannot give. It goes into the variance, so that the RMS is right."""
    variance = _damped(channel_mean_squares(layer, centred), mean)
    wanted_variance = mean.beside(wanted.mean**2) * (missed + MIN_VARIANCE_SHARE) + wanted.std**2
    gain = (wanted_variance / variance).sqrt()
    if feeds_exponential(layer.output):
        room = mean.beside(np.maximum(MAX_EXPONENT - wanted.mean, wanted.std * MIN_TAIL))
        peak = per_channel("ReduceMax", layer, centred) + TINY
        gain = gain.minimum(room / peak.abs())
    is_silent = variance.is_below(2 * TINY)
    return is_silent + (1 - is_silent) * gain  # 1 for a silent channel, without a Where, which old opsets lack


def _damped(variance: Tensor, mean: Tensor) -> Tensor:
    """An output that has collapsed to its mean is damped, since that mean moves with the input as no run shows."""
    square = mean.mean_square()
    collapse = (square / (square + variance.mean() / COLLAPSED + TINY)) ** COLLAPSE_SHARPNESS
    return variance + square * (collapse * COLLAPSED_DAMPING) + TINY


def _nearest_to_one(inputs: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the weights of t, by least squares along the input's mean, and what t's mean lacks of 1."""
    rows = inputs.reshape(-1, width)
    mean = rows.reduce("ReduceMean", (0,))
    along = (rows @ mean).known_as_vector()
    overlap = along.mean()
    factor = overlap / (along.mean_square() + TINY)
    return mean * factor, (1 - factor * overlap).abs()


def _times_t(layer: Layer, point: TapPoint, vector: Tensor, input_weights: Tensor | None) -> Tensor:
    if input_weights is None:
        return broadcastable(layer, vector)
    return (point.inputs[0] @ input_weights.reshape(-1, 1)) * vector


def _is_lookup(layer: Layer) -> bool:
    """Its table is its output, so that can take the shift too."""
    return layer.node.facts.layout == "table" and layer.channels > 1


def _input_width(layer: Layer) -> int:
    """That of a plain dense layer whose input is not quantized, or else 0."""
    node = layer.node
    layout = layer.weights[0].verdict.layout
    if not layout or node.facts.layout not in ("matmul", "blocks") or 0 in node.facts.quantized_inputs:
        return 0
    if layer.channel_axis != -1 or layer.channels == 1 or node.attribute("transA") or node.attribute("alpha", 1) != 1:
        return 0
    if layout.stacked or layout.outputs != layer.channels:
        return 0
    is_padded = layout.matrix is not None and layout.matrix[1] != layout.fans.fan_in
    return 0 if is_padded else layout.fans.fan_in
