"""Scale each layer's fresh weights so that its output has RMS 1, the aim of LSUV (arXiv 1511.06422), in one run.

A tap applies each layer's gain as soon as it has measured it, so every layer sees the input that it will have once
those before it are scaled. A layer that is proportional to its weight gets its gain from its output. Any other, such
as an LSTM, gets the one that gives its first product RMS 1, from its input.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnxinit.errors import CannotRunError, OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.graph.nodes import Scope
from onnxinit.init.fill import Filler
from onnxinit.init.layers import Layer
from onnxinit.init.modifiers import RESCUING_JITTER, add_jitter
from onnxinit.init.plan import Plan
from onnxinit.init.scalable import scalable_layers
from onnxinit.results.rewrites import LayerGain
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.outputs import not_finite
from onnxinit.runtime.probe.float32 import dequantize
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.observe import observe
from onnxinit.runtime.probe.tensor import Tensor
from onnxinit.verdicts.findings import Finding

SILENT_RMS = 1e-15  # below it, float32 squares vanish
MIN_WEIGHT_SHARE = 0.25  # of the mean square, which the weights keep however large a bias is
EXPONENT_RMS = 0.25  # for a layer ahead of an Exp, whose result then stays within a factor of about 3


class _Measured(NamedTuple):
    rms: dict[Layer, float]  # over its aim, of the first reader of each weight that the run reached
    is_finite: bool


def calibrate(filler: Filler, maker: InputMaker, jitter: float) -> tuple[LayerGain, ...]:
    """Scale the plan's draws. If the run is not finite with zero biases, the jitter comes first."""
    plan = filler.plan
    layers = _layers_to_scale(plan)
    measured = _measure(filler, layers, maker)
    if not measured.is_finite:
        add_jitter(plan, jitter or RESCUING_JITTER)
        layers = _layers_to_scale(plan)
        measured = _measure(filler, layers, maker)
        if not jitter:
            plan.notes.append(f"With zero biases the run is not finite, so they have a jitter of {RESCUING_JITTER}.")
    gains = _apply(plan, layers, measured.rms)
    lowered = [each.name for each in gains if each.gain and each.aim == EXPONENT_RMS]
    if lowered:
        plan.notes.append(f"Layers ahead of an exponential have the RMS {EXPONENT_RMS}: {some(lowered)}.")
    return gains


def _layers_to_scale(plan: Plan) -> list[Layer]:
    """A table that is also an output layer keeps the rule's scale. At RMS 1, its logits would be far too sure."""
    layers = scalable_layers(plan)
    tables: set[str] = set()
    products: set[str] = set()
    for layer in layers:
        identities = tables if layer.node.facts.layout == "table" else products
        identities.update(map(plan.identity, layer.weights))
    tied = tables & products
    for position, layer in enumerate(layers):
        if not tied.isdisjoint(map(plan.identity, layer.weights)):
            layers[position] = replace(layer, obstacle="its weight is both an embedding and an output layer")
    return layers


def _measure(filler: Filler, layers: list[Layer], maker: InputMaker) -> _Measured:
    filler.fill()
    normalizer = _Normalizer(filler.plan)
    taps = {layer: normalizer.tap(layer) for layer in layers if not layer.obstacle}
    try:
        observation = observe(filler.plan.context, taps.values(), maker, maker.guesses_for_fitting())
    except CannotRunError as error:
        raise OnnxInitError(f"--calibrate has to run the model, which fails: {error}.") from error
    rms = {layer: found for layer, tap in taps.items() if (found := observation.number(tap.value)) is not None}
    return _Measured(
        rms, not not_finite(observation.outputs, filler.plan.context) and all(map(math.isfinite, rms.values()))
    )


def _apply(plan: Plan, layers: list[Layer], rms: dict[Layer, float]) -> tuple[LayerGain, ...]:
    """The first layer that reads a weight decides its gain, and that of its tied copies."""
    deciding: dict[str, Layer] = {}
    scaled: set[tuple[str, Finding]] = set()
    gains = []
    for layer in layers:
        if layer.obstacle:
            gains.append(LayerGain(layer.node.name, None, layer.obstacle, _aim(layer)))
            continue
        identity = plan.identity(layer.weights[0])
        if identity in deciding:
            reason: str | None = f"it shares its weight with {deciding[identity].node.name}"
        else:
            reason = _why_unusable(rms.get(layer))
        if not reason:
            deciding[identity] = layer
        weights = {(identity, each) for each in layer.weights}
        if identity in deciding and scaled.isdisjoint(weights):
            scaled |= weights
            for weight in layer.weights:
                plan.scale(weight, (1 / rms[deciding[identity]]) ** (1 / layer.degree))
        gains.append(LayerGain(layer.node.name, None if reason else 1 / rms[layer], reason, _aim(layer)))
    return tuple(gains)


def _why_unusable(rms: float | None) -> str | None:
    if rms is None:
        return "the run did not reach it"
    if rms < SILENT_RMS:
        return "its output is all zero"
    if not math.isfinite(rms):
        return "its output is not finite"
    return None


def _aim(layer: Layer) -> float:
    return EXPONENT_RMS if walks.feeds_exponential(layer.output) else 1


class _Normalizer:
    """Makes taps that divide each layer by its RMS. The first reader of each weight reports that RMS."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._divisors: dict[str, tuple[Scope, Tensor]] = {}  # by the weight's identity

    def tap(self, layer: Layer) -> Tap:
        if not layer.is_proportional and self._product_rms(layer):
            assert layer.node.output
            return Tap(layer.node.output, partial(self._divide_input, layer), before=True)
        if self._adds_a_bias(layer) and not layer.node.fused_traits:
            return Tap(layer.output, partial(self._divide_all_but_bias, layer))
        return Tap(layer.output, partial(self._divide_output, layer))

    def _product_rms(self, layer: Layer) -> float:
        """The RMS of its first product, for an input of RMS 1."""
        weight = layer.weights[0]
        if not weight.verdict.layout:
            return 0
        return self._plan.draws[weight].std * math.sqrt(weight.verdict.layout.fans.connected_in)

    def _adds_a_bias(self, layer: Layer) -> bool:
        """Whether the tapped output has a bias in it that may not be zero."""
        if layer.bias_node is not layer.node or layer.output is not layer.node.output:
            return False
        return not layer.bias or not (self._plan.is_zero(layer.bias) or layer.bias.stored.constant() == 0)

    def _divide_output(self, layer: Layer, point: TapPoint) -> None:
        point.output = point.output / self._divisor(layer, point, point.output)

    def _divide_all_but_bias(self, layer: Layer, point: TapPoint) -> None:
        inputs = list(point.inputs)
        slot = next(slot for slot, value in enumerate(layer.node.inputs) if value and not value.static)
        inputs[slot] = inputs[slot] - inputs[slot]
        bias = point.recompute(inputs)
        product = point.output - bias
        point.output = product / self._divisor(layer, point, product, bias) + bias

    def _divide_input(self, layer: Layer, point: TapPoint) -> None:
        """Of a quantized input, it is the scale that gets divided."""
        scale_slot, _ = layer.node.facts.quantized_inputs.get(0, (None, None))
        real = point.inputs[0] if scale_slot is None else dequantize(point.inputs[0], layer.node, 0)
        slot = scale_slot or 0
        point.inputs[slot] = point.inputs[slot] / self._divisor(layer, point, real * self._product_rms(layer))

    def _divisor(self, layer: Layer, point: TapPoint, product: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return it as a scalar. It is 1 for a silent layer."""
        identity = self._plan.identity(layer.weights[0])
        if identity in self._divisors and point.node.scope.within(self._divisors[identity][0]):
            return self._divisors[identity][1]
        wanted_square = product.beside(_aim(layer) ** 2)
        if bias:
            wanted_square = (wanted_square - bias.mean_square()).maximum(wanted_square * MIN_WEIGHT_SHARE)
        rms = (product.mean_square() / wanted_square).sqrt()
        point.report(rms)
        divisor = (rms + rms.is_below(SILENT_RMS)).reshape()
        self._divisors[identity] = point.node.scope, divisor
        return divisor
