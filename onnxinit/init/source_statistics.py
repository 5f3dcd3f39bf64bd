"""All that `--like-source` takes from the source: rounded means and standard deviations, and shares of zeros."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, origin
from onnxinit.graph.stored import Array
from onnxinit.init.channel_statistics import arranged, broadcastable, channel_mean_squares, channel_means
from onnxinit.init.layers import Layer
from onnxinit.init.masks import mask_depth
from onnxinit.init.plan import Plan
from onnxinit.init.stand_in_layers import adjustable_layers, shifted_later
from onnxinit.ops.facts import DRAWN, Kind, Role
from onnxinit.results.rewrites import Disclosure, MeasuredOn
from onnxinit.runtime.inputs.maker import Guess, InputMaker
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.observe import observe
from onnxinit.structure.unscaled import Unscaled
from onnxinit.verdicts.findings import Finding

# These three bound what a stand-in discloses. docs/standins.md promises them.
STD_BITS = 3  # significant ones
MEAN_STEPS = 8  # A mean is rounded to this part of its standard deviation,
MEAN_BITS = 6  # and has so many significant bits at most.
MIN_SAMPLES = 16  # of a channel. With fewer, its mean would be the source's answer, so the channels are pooled.
MIN_WEIGHTS = 4  # behind each pair of statistics. A mean and a deviation are all but the line y = w x + b.
EXPONENT_BITS = 8  # of a float32. A rounded number is told by those, its sign, and its significant bits but the first.
MIN_ZERO_SHARE = 0.05  # Fewer zeros are rounding, and no pruning.
MIN_PRUNED_BITS = 8  # A narrower type has many zeros from rounding alone.
_SIGNED = {Role.VARIANCE, Role.DECAY, Role.STEP, Role.FLOOR, Role.CEILING}  # Noise could change their meaning.


class Moments(NamedTuple):
    """One number for each channel, or one for all."""

    mean: Array
    std: Array


class TensorStatistics(NamedTuple):
    moments: Moments | None = None  # None where a layer's output decides them
    nonzero_share: float | None = None  # of a pruned weight


@dataclass
class SourceStatistics:
    """Its keys outlast edits of the graph and --anonymize."""

    of_outputs: dict[str, Moments] = field(default_factory=dict)  # by the name of a layer's output in the index
    of_tensors: dict[int, TensorStatistics] = field(default_factory=dict)  # by the id of a tensor's proto
    guess: Guess = field(default_factory=Guess)  # of the inputs that it ran on
    problem: str | None = None  # why it did not run
    measured_on: MeasuredOn = "tensors"
    _protos: list[object] = field(default_factory=list)  # An id holds only while its object lives.
    _numbers: int = 0
    _bits: int = 0

    def take(self, exact: Moments, with_mean: bool = True, with_std: bool = True) -> Moments:
        """Round and count them. What is not taken is zero."""
        std = _rounded(exact.std, STD_BITS)
        _, exponent = np.frexp(std)
        step = np.where(std > 0, 2.0 ** (exponent - 1) / MEAN_STEPS, 1)
        stepped = _rounded(np.rint(exact.mean / step) * step, MEAN_BITS)
        mean = np.where(std > 0, stepped, _rounded(exact.mean, STD_BITS)) + 0.0  # so that -0.0 tells no sign
        if with_mean:
            self._count(mean.size, MEAN_BITS + EXPONENT_BITS)
        if with_std:
            self._count(std.size, STD_BITS - 1 + EXPONENT_BITS)
        return Moments(mean if with_mean else np.zeros_like(mean), std if with_std else np.zeros_like(std))

    def take_share(self, exact: float) -> float:
        share = _rounded(np.array([exact]), MEAN_BITS)
        self._count(1, MEAN_BITS - 1 + EXPONENT_BITS)
        return float(share[0])

    def _count(self, numbers: int, bits_each: int) -> None:
        self._numbers += numbers
        self._bits += numbers * bits_each

    def remember(self, finding: Finding, statistics: TensorStatistics) -> None:
        self._protos.append(finding.stored.proto)
        self.of_tensors[id(finding.stored.proto)] = statistics

    def disclosure(self) -> Disclosure:
        return Disclosure(self._numbers, self._bits, len(self.of_outputs), self.measured_on)


def measure_source(plan: Plan, maker: InputMaker) -> SourceStatistics:
    """The model must still hold its trained values. The plan only says which tensors will change."""
    if plan.context.model.absent_bytes:
        raise OnnxInitError("--like-source needs the trained weights, and this model has none. Pass the trained one.")
    statistics = SourceStatistics()
    layers = adjustable_layers(plan)
    try:
        _measure_outputs(plan, [layer for layer in layers if not _is_tiny(layer)], maker, statistics)
    except CannotRunError as error:
        statistics.problem = str(error)
    decided = [layer for layer in layers if layer.output.name in statistics.of_outputs or _is_tiny(layer)]
    _measure_tensors(plan, decided, statistics)
    return statistics


def _is_tiny(layer: Layer) -> bool:
    """Whether even its pooled statistics would be the layer, or the training data's. Nothing is taken of it."""
    if layer.node.facts.kind is Kind.LAYER:
        return _has_tiny_weight(layer.node)
    return layer.channels < MIN_WEIGHTS and walks.normalizes_input(layer.node)


def _has_tiny_weight(node: Node) -> bool:
    sizes = [value.bulk for slot, value in enumerate(node.inputs) if value and node.facts.role(slot) in DRAWN]
    return 0 < sum(sizes) < MIN_WEIGHTS


def _would_show_through(layer: Layer) -> bool:
    """Whether each channel's statistics would be its weights, or those of one feature of the training data."""
    if layer.node.facts.kind is Kind.LAYER:
        return layer.weights[0].stored.size < MIN_WEIGHTS * layer.channels
    return walks.normalizes_input(layer.node)


def _measure_outputs(plan: Plan, layers: list[Layer], maker: InputMaker, statistics: SourceStatistics) -> None:
    taps = [Tap(layer.output, partial(_report_moments, layer)) for layer in layers]
    observation = observe(plan.context, taps, maker, maker.guesses_for_fitting())
    statistics.guess = observation.guess
    statistics.measured_on = "made-up inputs" if maker.makes_up_values else "given inputs"
    needs_no_mean = shifted_later(layers)
    for layer in layers:
        mean = observation.array(layer.output, "mean")
        variance = observation.array(layer.output, "variance")
        if mean is None or variance is None or not np.isfinite(np.stack([mean, variance])).all():
            continue
        moments = Moments(mean.astype(np.float64), np.sqrt(variance.astype(np.float64)))
        has_few_samples = (observation.number(layer.output, "count") or 0) < MIN_SAMPLES * layer.channels
        if has_few_samples or _would_show_through(layer):
            moments = _pooled(moments)
        taken = statistics.take(moments, with_mean=layer.node not in needs_no_mean, with_std=bool(layer.weights))
        statistics.of_outputs[layer.output.name] = taken


def _report_moments(layer: Layer, point: TapPoint) -> None:
    values = arranged(layer, point.output)
    mean = channel_means(layer, values)
    point.report(mean, "mean", layer.channels)
    point.report(channel_mean_squares(layer, values - broadcastable(layer, mean)), "variance", layer.channels)
    point.report(point.output.size(), "count")


def _pooled(moments: Moments) -> Moments:
    """Those of all its channels together."""
    variance = np.mean(moments.std**2, keepdims=True) + moments.mean.var()
    return Moments(moments.mean.mean(keepdims=True), np.sqrt(variance))


def _measure_tensors(plan: Plan, layers: list[Layer], statistics: SourceStatistics) -> None:
    """Tied copies share the first one's. A lone number may recur by chance, and has its own."""
    fitted = {plan.identity(each) for layer in layers for each in (*layer.weights, layer.bias) if each}
    in_norms = {origin(value) for layer in layers if layer.node.facts.kind is Kind.NORM for value in layer.node.inputs}
    by_identity: dict[str, TensorStatistics] = {}
    for finding in plan.draws:
        stored = finding.stored
        tensor = Unscaled.of(stored, plan.context.quantization)
        if finding in plan.repeated or not (stored.is_float or tensor.quantized) or mask_depth(finding):
            continue
        if stored.size < MIN_WEIGHTS and any(
            walks.normalizes_input(node) or _has_tiny_weight(node) for node in finding.layers
        ):
            continue
        identity = plan.identity(finding)
        if identity not in by_identity or stored.size == 1:
            is_fitted = identity in fitted or stored in in_norms
            by_identity[identity] = _measure_tensor(plan, finding, tensor, is_fitted, statistics)
        statistics.remember(finding, by_identity[identity])


def _measure_tensor(
    plan: Plan, finding: Finding, tensor: Unscaled, is_fitted: bool, statistics: SourceStatistics
) -> TensorStatistics:
    role = finding.verdict.role
    if is_fitted and role not in DRAWN:
        return TensorStatistics()
    values = tensor.sample().astype(np.float64)
    values = values[np.isfinite(values)] * tensor.unit(plan.context.quantization)
    if not values.size:
        return TensorStatistics()
    draw = plan.draws[finding]
    zero_share = float(np.mean(values == 0))
    may_be_pruned = role in DRAWN and tensor.bits >= MIN_PRUNED_BITS and not (draw.sparse or draw.affines)
    nonzero_share = None
    if may_be_pruned and MIN_ZERO_SHARE < zero_share < 1:
        nonzero_share = statistics.take_share(1 - zero_share)
    if is_fitted:
        return TensorStatistics(None, nonzero_share)
    is_fill = role in _SIGNED or plan.selection.inherited_by(finding.stored).positive or values.size == 1
    exact = Moments(values.mean(keepdims=True), np.zeros(1) if is_fill else values.std(keepdims=True))
    mean, std = statistics.take(exact, with_std=not is_fill)
    if mean[0] == 1 and not std[0] and exact.mean[0] != 1:  # A runtime would drop a product with 1.
        mean = mean + 2.0**-MEAN_BITS
    return TensorStatistics(Moments(mean, std), nonzero_share)


def _rounded(values: Array, bits: int) -> Array:
    """To so many significant bits."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 2**bits), exponents - bits))
