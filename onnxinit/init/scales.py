"""Give quantized tensors and activations the scales and zero points that fit their fresh values."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxinit.draw.encode import Encoded
from onnxinit.draw.overlays import Along, ChannelAffine, period_for
from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError
from onnxinit.graph import walks
from onnxinit.graph.stored import Array, Stored
from onnxinit.init.plan import ChannelScales, Plan
from onnxinit.init.ranges import Ranges
from onnxinit.init.selection import Selection
from onnxinit.storage.payloads import InMemory
from onnxinit.structure.quantization import Quantized, is_one_sided
from onnxinit.structure.unscaled import Unscaled, unpacked
from onnxinit.verdicts.findings import Finding

# How far a channel's scale may be from its tensor's. Compilers merge equal ones, and then time another kernel.
SCALE_VARIATION = 1 / 128
MIN_FINE_BITS = 16  # A narrower scale is too coarse to carry the gains of channels.
SMALLEST_CHANNEL = 1e-3  # of the largest, so that no scale underflows
TYPE_VARIATION = 0.75  # of a coarse type's spacing, which is enough to reach the neighbouring values


class _Variation(NamedTuple):
    """How the scales of one tensor differ from each other."""

    size: int = 0  # of the scales that it is for
    draw: Draw = Draw()


class _KeptBias(NamedTuple):
    """A kept int32 bias is in units of its input's scale, so it must be converted when that changes."""

    input: Quantized
    old_scale: float
    old_values: dict[Stored, Array]  # of the bias and of its own scales


class Scaler:
    """`set_scales` may be called again, after the plan or the ranges have changed."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.selection = plan.selection
        self.analysis = plan.selection.analysis
        self.free = {finding.stored for finding in self.selection.chosen}
        everything = self.analysis.quantization.of_value.values()
        self._types = {scale: each.scale_type for each in everything if each.scale_type for scale in each.scales}
        self._kept_biases = list(self._find_kept_biases())

    def _find_kept_biases(self) -> Iterator[_KeptBias]:
        requantized = set(self.selection.requantized)
        for bias in self.analysis.quantization.of_value.values():
            if bias in requantized or bias.quantizer or not bias.factors or not bias.tensor or bias.tensor.bits != 32:
                continue
            layer_input = bias.factors[0]
            if layer_input in requantized and layer_input.scales:
                old_values = {part: part.read() for part in (bias.tensor, *bias.scales)}
                yield _KeptBias(layer_input, self._value(layer_input.scales[0]), old_values)

    def set_scales(self, ranges: Ranges) -> dict[Quantized, float]:
        """Return each quantized tensor's step, the real value between two of its levels."""
        steps: dict[Quantized, float] = {}
        variations: dict[Quantized, _Variation] = {}
        for group in _sharing_scales(self.selection.requantized):
            first = group[0]
            scales = list(dict.fromkeys(scale for quantized in group for scale in quantized.scales))
            unit = math.prod(steps.get(each) or self._value(each.scales[0]) for each in first.factors if each.scales)
            value = self._shared_scale(group, scales, unit, ranges)
            # A bias's scale is a product, channel by channel, so it varies as its weight's does.
            variation = variations.get(first.factors[1], _Variation()) if first.is_bias else self._variation(first)
            is_all_free = self.free.issuperset(scales)
            for scale in self.free.intersection(scales):
                draw = variation.draw if is_all_free and scale.size == variation.size else Draw()
                self._set_scale(scale, replace(draw, mean=value))
            for quantized in group:
                steps[quantized] = value if first.is_bias else value / unit
                variations[quantized] = variation
        self._convert_kept_biases(steps)
        return steps

    def _shared_scale(self, group: list[Quantized], scales: list[Stored], unit: float, ranges: Ranges) -> float:
        """A kept scale if the group has one, and otherwise the coarsest that any member needs."""
        kept = [scale for scale in scales if scale not in self.free]
        if kept:
            if kept[0].constant() is None and any(quantized.tensor for quantized in group):
                raise _shared(group[0], kept[0])
            return self._value(kept[0])
        value = unit
        if not group[0].is_bias:
            value *= max(self._step(quantized, ranges) for quantized in group)
        return self._rounded(value, self._outermost(scales[0])) if scales else value

    def require_centred(self, quantized: Quantized) -> None:
        """Fresh values lie around the middle level, so a kept zero point must be that. Packed rows end in zeros."""
        for point in set(quantized.zero_points) - self.free:
            bits = _zero_point_bits(quantized, point)
            values = point.read()
            if bits < point.bits:
                values = unpacked(values, bits)
                is_first_in_byte = np.arange(len(values)) % (8 // bits) == 0
                values = values[(values != 0) | is_first_in_byte]
            if (values.astype(np.float64) != quantized.grid.middle).any():
                raise _shared(quantized, point)

    def _variation(self, quantized: Quantized) -> _Variation:
        """A fill must stay exact, so only a drawn tensor's scales vary."""
        if not quantized.tensor or not quantized.scales:
            return _Variation()
        finding = self.analysis.finding(quantized.tensor)
        draw = self.plan.draws.get(finding)
        size = quantized.scales[0].size
        if not draw or not draw.std or size == 1:
            return _Variation()
        varied = Draw(key=f"{draw.key}/scales")
        if draw.period:
            varied = replace(varied, period=period_for(size, np.dtype(np.float32).itemsize))
        if scales := self.plan.channel_scales.get(finding):
            varied = replace(varied, affines=(ChannelAffine(scales.of_scales),))
        return _Variation(size, varied)

    def _convert_kept_biases(self, steps: Mapping[Quantized, float]) -> None:
        limits = np.iinfo(np.int32)
        for bias in self._kept_biases:
            ratio = bias.old_scale / steps[bias.input]
            for part, values in bias.old_values.items():
                converted = values / ratio if part.is_float else np.rint(values * ratio).clip(limits.min, limits.max)
                part.assign(InMemory(converted.astype(part.dtype).tobytes()))

    def _type(self, scale: Stored) -> np.dtype[Any]:
        return self._types.get(scale, scale.dtype)

    def _value(self, scale: Stored) -> float:
        return float(scale.read(0, 1).view(self._type(scale))[0])

    def _is_power_of_two(self, scale: Stored) -> bool:
        is_float = "float" in self._type(scale).name
        return self.selection.inherited_by(scale).power_of_two or (
            is_float and not ml_dtypes.finfo(self._type(scale)).nmant
        )

    def _rounded(self, value: float, scale: Stored) -> float:
        """Return the scale as its type holds it. A power of two rounds up."""
        info = ml_dtypes.finfo(self._type(scale))
        if self._is_power_of_two(scale):
            value = _next_power_of_two(value)
        value = min(max(value, float(info.smallest_subnormal)), float(info.max))
        return float(np.array(value).astype(self._type(scale)))

    def _outermost(self, scale: Stored) -> Stored:
        outer = self.analysis.quantization.of_tensor.get(scale)
        return outer.scales[0] if outer and outer.scales else scale

    def _set_scale(self, scale: Stored, draw: Draw) -> None:
        """A scale that is itself quantized, as NVFP4's are, lies around 1 and hands its value to its own scale."""
        outer = self.analysis.quantization.of_tensor.get(scale)
        fills: dict[Stored, Draw] = {}
        if outer and outer.scales:
            if not self.free.issuperset((*outer.scales, *outer.zero_points)):
                raise _shared(outer, outer.scales[0])
            fills = dict.fromkeys(outer.zero_points, Draw(0)) | dict.fromkeys(outer.scales, Draw(draw.mean))
            draw = replace(draw, mean=1)
        if draw.key and "float" in self._type(scale).name and not self._is_power_of_two(scale):
            bound = max(SCALE_VARIATION, TYPE_VARIATION * float(ml_dtypes.finfo(self._type(scale)).eps))
            draw = replace(draw, std=draw.mean * bound / math.sqrt(3), rnd_type="uniform")  # within the bound
            draw = draw.narrowed(scale.size, scale.bits)
        for part, fill in (fills | {scale: draw}).items():
            part.assign(Encoded(fill, part.size, self._type(part), part.bits))

    def _step(self, quantized: Quantized, ranges: Ranges) -> float:
        grid = quantized.grid
        if grid.needs_no_scale:
            return 1
        if not quantized.tensor:
            return ranges[quantized] / (2 * grid.top + 1 if _starts_at_zero(quantized) else grid.top)
        draw = self.plan.draws[self.analysis.finding(quantized.tensor)]
        step = (grid.reach(draw) or 1) / grid.top
        return step if draw.std else _next_power_of_two(step)  # so that a scale of 1 is exactly 1


def channel_scales(plan: Plan, finding: Finding, affine: ChannelAffine) -> ChannelScales | None:
    """The part of these gains that a quantized weight's scales can carry, if it has some for each channel."""
    std = plan.draws[finding].std
    channels = len(affine.gains.values)
    scale = _own_free_scale(plan, finding)
    if not scale or not std or channels == 1 or scale.size % channels:
        return None
    is_first_axis = affine.gains.stride * channels == Unscaled.of(finding.stored, plan.context.quantization).size
    is_last_axis = affine.gains.stride == 1 and scale.shape[-1:] == (channels,)
    if not is_first_axis and not is_last_axis:
        return None
    if is_first_axis and len(scale.shape) > 1 and scale.shape[0] != channels:
        return None
    sizes = affine.sizes(std) / std
    sizes = np.maximum(sizes, SMALLEST_CHANNEL * sizes.max() or 1)
    scale_stride = 1 if is_last_axis else scale.size // channels
    return ChannelScales(Along(sizes, affine.gains.stride), Along(sizes, scale_stride))


def _own_free_scale(plan: Plan, finding: Finding) -> Stored | None:
    """A weight's scale, if it serves nothing else and can be given any value."""
    analysis = plan.selection.analysis
    quantized = analysis.quantization.of_tensor.get(finding.stored)
    if not quantized or not quantized.scales:
        return None
    scale = quantized.scales[0]
    if scale.bits < MIN_FINE_BITS or plan.selection.inherited_by(scale).power_of_two:
        return None
    owner = analysis.finding(scale)
    return scale if owner in plan.selection.chosen and analysis.quantized_by(owner) == [quantized] else None


def reset_zero_points(selection: Selection) -> None:
    """Each becomes the middle level, so that what was symmetric stays so."""
    free = {finding.stored for finding in selection.chosen}
    for quantized in selection.requantized:
        for point in set(quantized.zero_points) & free:
            bits = _zero_point_bits(quantized, point)
            point.assign(Encoded(Draw(quantized.grid.middle), point.size * point.bits // bits, point.dtype, bits))


def _next_power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value))


def _starts_at_zero(quantized: Quantized) -> bool:
    return is_one_sided(quantized) or (
        not quantized.zero_points and quantized.span is not None and quantized.span[0] == 0
    )


def _zero_point_bits(quantized: Quantized, point: Stored) -> int:
    """Zero points in bytes are packed as their quantized values are."""
    return min(quantized.packing.bits, 8) if quantized.packing and point.dtype == np.uint8 else point.bits


def _sharing_scales(everything: list[Quantized]) -> list[list[Quantized]]:
    """Group those that are linked by shared scales. A group whose scale is a product comes after its factors."""
    owners: dict[Stored, list[Quantized]] = {}
    for quantized in everything:
        for scale in quantized.scales:
            owners.setdefault(scale, []).append(quantized)

    def linked(quantized: Quantized) -> list[Quantized]:
        return [other for scale in quantized.scales for other in owners.pop(scale, ())]

    groups = []
    seen: set[Quantized] = set()
    for start in sorted(everything, key=lambda quantized: len(quantized.factors)):
        if start not in seen:
            group = list(walks.walk([start], linked))
            seen.update(group)
            groups.append(group)
    return groups


def _shared(quantized: Quantized, part: Stored) -> OnnxInitError:
    return OnnxInitError(
        f"{quantized.value.name!r} cannot be redrawn while {part.name!r} is kept. Choose all that use it, or none."
    )
