"""The scale of each layer's output, and where it first goes wrong."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value
from onnxinit.ops.facts import Trait
from onnxinit.results.signals import LayerSignal, Signal
from onnxinit.runtime.devices import Device
from onnxinit.runtime.inputs.maker import Guess, InputMaker
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.observe import Observation, observe
from onnxinit.structure.context import Context
from onnxinit.structure.quantization import is_one_sided
from onnxinit.verification.overflow import OverflowCheck

# Layers are built for an RMS near 1. The squares of these limits are near the ends of float16's range.
EXPLODED_RMS = 1e2
VANISHED_RMS = 1e-3
# Pooling spreads a gradient over many values, so a sound one is often far under 1. Under this, Adam's epsilon of 1e-8
# takes over, once a loss has averaged over its batch.
VANISHED_GRADIENT = 1e-6
EXPLODED_GRADIENT = 1e3


def layer_outputs(context: Context) -> dict[Node, Value]:
    return {node: value for node in context.graph.nodes if (value := context.quantization.layer_output(node))}


def with_gradients(signal: Signal, sizes: list[float | None]) -> Signal:
    """A gradient of exactly zero lies behind a layer that starts at zero, and comes with that layer's first step."""
    layers = [replace(layer, gradient=size) for layer, size in zip(signal.layers, sizes, strict=True)]
    backwards = [(layer.name, layer.gradient) for layer in reversed(layers) if layer.gradient is not None]
    return replace(
        signal,
        layers=tuple(layers),
        gradient_explodes_at=next((name for name, size in backwards if not size <= EXPLODED_GRADIENT), None),
        gradient_vanishes_at=next((name for name, size in backwards if 0 < size < VANISHED_GRADIENT), None),
    )


def measure_signal(
    context: Context, maker: InputMaker, guesses: Iterable[Guess], device: Device, count_dead: bool = True
) -> Signal:
    outputs = layer_outputs(context)
    units = _countable_units(context, outputs) if count_dead else {}
    overflow = OverflowCheck(context, maker)
    taps = [Tap(value, _report_size) for value in outputs.values()]
    taps += [Tap(value, partial(_report_alive, context)) for value in dict.fromkeys(units.values())]
    observation = observe(context, [*taps, *overflow.taps], maker, guesses, device)
    too_large = {*overflow.too_large(observation), *_not_finite(observation, outputs.values())}
    layers = []
    for node, value in outputs.items():
        alive = observation.number(units[node], "alive") if node in units else None
        layers.append(
            LayerSignal(
                name=node.name,
                op_type=node.op,
                rms=_root(observation, value, "mean"),
                peak=_root(observation, value, "peak"),
                dead=None if alive is None else 1 - alive,
                overflows=value in too_large,
            )
        )
    suspects = [overflow.first_harmful(observation), *(node for node, value in outputs.items() if value in too_large)]
    overflowing = min(filter(None, suspects), key=lambda node: node.order, default=None)
    sizes = [(layer.name, layer.rms) for layer in layers if layer.rms is not None]
    return Signal(
        source=context.model.path,
        provider=observation.provider,
        input_shapes={name: np.shape(value) for name, value in observation.inputs.items()},
        layers=tuple(layers),
        explodes_at=next((name for name, size in sizes if size > EXPLODED_RMS or math.isnan(size)), None),
        vanishes_at=next((name for name, size in sizes if 0 < size < VANISHED_RMS), None),
        overflows_at=_last_layer_up_to(overflowing, list(outputs)).name if overflowing else None,
        device_nodes=observation.device_nodes,
    )


def _report_size(point: TapPoint) -> None:
    """In float64, where no float32 overflows when squared."""
    values = point.output.flatten().cast(TensorProto.DOUBLE)
    squares = values * values
    point.report(squares.mean(), "mean")
    point.report(squares.max(), "peak")


def _root(observation: Observation, value: Value, name: str) -> float | None:
    square = observation.number(value, name)
    return None if square is None else math.sqrt(square)


def _not_finite(observation: Observation, values: Iterable[Value]) -> list[Value]:
    """Those that overflow even in float32."""
    return [value for value in values if not math.isfinite(observation.number(value, "mean") or 0)]


def _last_layer_up_to(node: Node, layers: list[Node]) -> Node:
    """If a sum overflows, the last layer before it tipped it over."""
    return next((layer for layer in reversed(layers) if layer.order <= node.order), node)


def _countable_units(context: Context, outputs: dict[Node, Value]) -> dict[Node, Value]:
    """For each layer, the value in which its dead channels show: its Relu's output, or else its own."""
    units = {}
    for layer, value in outputs.items():
        after = walks.activation_after(layer)
        if after and after.has(Trait.RECTIFIES) and after.output and after.output in context.channels:
            value = after.output
        if _is_countable(context, layer, value):
            units[layer] = value
    return units


def _is_countable(context: Context, layer: Node, value: Value) -> bool:
    """Whether its channels are known, and are on the last axis or the second."""
    channels = context.channels.get(value)
    if not channels or not channels.size:
        return False
    if channels.axis == -1:
        return True
    shape = context.shapes.inferred(value)
    return len(shape) + channels.axis == 1 if shape else layer.facts.layout in ("conv", "deconv")


def _report_alive(context: Context, point: TapPoint) -> None:
    """The share of channels that are not zero throughout."""
    axis, count = context.channels[point.value]
    assert count
    quantized = context.quantization.of_value.get(point.value)
    sizes = point.output.relu() if quantized and is_one_sided(quantized) else point.output.abs()
    if axis == -1:
        peaks = sizes.reshape(-1, count).reduce("ReduceMax", (0,))
    else:
        peaks = sizes.reshape(0, count, -1).reduce("ReduceMax", (0, 2))
    point.report(peaks.known_as_vector().cast(TensorProto.BOOL).cast(TensorProto.DOUBLE).mean(), "alive")
