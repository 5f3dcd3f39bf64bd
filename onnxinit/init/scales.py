"""Give quantized tensors and activations the scales and zero points that fit their fresh values."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from onnxinit.draw.encode import Encoded
from onnxinit.draw.overlays import Along, ChannelAffine, period_for
from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError
from onnxinit.graph.stored import Stored
from onnxinit.init.plan import ChannelScales, Plan
from onnxinit.init.prepare import Prepared
from onnxinit.storage.payloads import InMemory
from onnxinit.structure.quantization import Quantized, is_one_sided
from onnxinit.structure.unscaled import Unscaled, unpacked
from onnxinit.verdicts.findings import Finding

# How far a channel's scale may be from its tensor's. Compilers merge equal ones, and then time another kernel.
SCALE_VARIATION = 1 / 128
SMALLEST_CHANNEL = 1e-3  # of the largest, so that no scale underflows
TYPE_VARIATION = 0.75  # of a coarse type's spacing, which is enough to reach the neighbouring values


class Scaler:
    """`set_scales` may be called again, after the plan or the ranges have changed."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.prepared, self.analysis = plan, plan.prepared, plan.prepared.analysis
        self.free = {finding.stored for finding in self.prepared.chosen}
        members, everything = set(self.prepared.requantized), self.analysis.quantization.of_value.values()
        self._types = {
            scale: quantized.scale_type
            for quantized in everything
            if quantized.scale_type
            for scale in quantized.scales
        }
        # A kept int32 bias is in units of its input's scale, so it must be converted when that changes.
        self._kept_biases = [
            (
                quantized,
                self._value(quantized.factors[0].scales[0]),
                {part: part.read() for part in (quantized.tensor, *quantized.scales)},
            )
            for quantized in everything
            if quantized not in members and quantized.tensor and quantized.factors and quantized.tensor.bits == 32
            if quantized.factors[0] in members and quantized.factors[0].scales and not quantized.quantizer
        ]

    def set_scales(self, ranges: Mapping[Quantized, float]) -> dict[Quantized, float]:
        """Return the real value of one level of each quantized tensor. Those that share a scale get the coarsest.

        `ranges` has the largest magnitude that each quantized activation must hold.
        """
        steps: dict[Quantized, float] = {}
        patterns: dict[Quantized, tuple[int, Draw]] = {}  # the size of each weight's scale, and how that varies
        for group in _sharing_scales(self.prepared.requantized):
            first, scales = group[0], list(dict.fromkeys(scale for quantized in group for scale in quantized.scales))
            unit = math.prod(steps.get(each) or self._value(each.scales[0]) for each in first.factors if each.scales)
            is_bias = len(first.factors) == 2
            if kept := [scale for scale in scales if scale not in self.free]:
                if kept[0].constant() is None and any(quantized.tensor for quantized in group):
                    raise _shared(first, kept[0])
                value = self._value(kept[0])
            else:
                value = unit * (1 if is_bias else max(self._step(quantized, ranges) for quantized in group))
                value = self._rounded(value, self._outermost(scales[0])) if scales else value
            # A bias's scale is a product, channel by channel, so it repeats its weight's pattern.
            size, pattern = patterns.get(first.factors[1], (0, Draw())) if is_bias else self._pattern(first)
            for scale in set(scales) & self.free:
                self._set_scale(scale, replace(pattern if scale.size == size and not kept else Draw(), mean=value))
            steps |= dict.fromkeys(group, value if is_bias else value / unit)
            patterns |= dict.fromkeys(group, (size, pattern))
        self._convert_kept_biases(steps)
        return steps

    def require_centred(self, quantized: Quantized) -> None:
        """Fresh values lie around the middle level, so a kept zero point must be that. Packed rows end in zeros."""
        for point in set(quantized.zero_points) - self.free:
            bits, values = _zero_point_bits(quantized, point), point.read()
            if bits < point.bits:
                values = unpacked(values, bits)
                values = values[(values != 0) | (np.arange(len(values)) % (8 // bits) == 0)]
            if (values.astype(np.float64) != quantized.grid.middle).any():
                raise _shared(quantized, point)

    def _pattern(self, quantized: Quantized) -> tuple[int, Draw]:
        """A fill must stay exact, so only a drawn tensor's scales vary."""
        finding = self.analysis.finding(quantized.tensor) if quantized.tensor else None
        draw, size = (
            self.plan.draws.get(finding) if finding else None,
            quantized.scales[0].size if quantized.scales else 1,
        )
        if not finding or not draw or not draw.std or size == 1:
            return 0, Draw()
        affines = (ChannelAffine(scales.of_scales),) if (scales := self.plan.channel_scales.get(finding)) else ()
        return size, Draw(key=f"{draw.key}/scales", period=period_for(size, 4) if draw.period else 0, affines=affines)

    def _convert_kept_biases(self, steps: Mapping[Quantized, float]) -> None:
        for quantized, old_scale, old_values in self._kept_biases:
            ratio = old_scale / steps[quantized.factors[0]]
            for part, values in old_values.items():
                converted = values / ratio if part.is_float else np.rint(values * ratio).clip(-(2**31), 2**31 - 1)
                part.assign(InMemory(converted.astype(part.dtype).tobytes()))

    def _type(self, scale: Stored) -> np.dtype[Any]:
        return self._types.get(scale, scale.dtype)

    def _value(self, scale: Stored) -> float:
        return float(scale.read(0, 1).view(self._type(scale))[0])

    def _is_power_of_two(self, scale: Stored) -> bool:
        is_float = "float" in self._type(scale).name
        return self.prepared.form(scale).power_of_two or (is_float and not ml_dtypes.finfo(self._type(scale)).nmant)

    def _rounded(self, value: float, scale: Stored) -> float:
        """Return the scale as its type holds it. A power of two rounds up."""
        info = ml_dtypes.finfo(self._type(scale))
        value = 2.0 ** math.ceil(math.log2(value)) if self._is_power_of_two(scale) else value
        value = min(max(value, float(info.smallest_subnormal)), float(info.max))
        return float(np.array(value).astype(self._type(scale)))

    def _outermost(self, scale: Stored) -> Stored:
        outer = self.analysis.quantization.of_tensor.get(scale)
        return outer.scales[0] if outer and outer.scales else scale

    def _set_scale(self, scale: Stored, draw: Draw) -> None:
        """A scale that is itself quantized, as NVFP4's are, lies around 1 and hands its value to its own scale."""
        outer, fills = self.analysis.quantization.of_tensor.get(scale), dict[Stored, Draw]()
        if outer and outer.scales:
            if not self.free.issuperset((*outer.scales, *outer.zero_points)):
                raise _shared(outer, outer.scales[0])
            fills = dict.fromkeys(outer.zero_points, Draw(0)) | dict.fromkeys(outer.scales, Draw(draw.mean))
            draw = replace(draw, mean=1)
        if draw.key and "float" in self._type(scale).name and not self._is_power_of_two(scale):
            spread = max(SCALE_VARIATION, TYPE_VARIATION * float(ml_dtypes.finfo(self._type(scale)).eps))
            draw = replace(draw, std=draw.mean * spread / math.sqrt(3), rnd_type="uniform")
            draw = draw.narrowed(scale.size, scale.bits)
        for part, fill in (fills | {scale: draw}).items():
            part.assign(Encoded(fill, part.size, self._type(part), part.bits))

    def _step(self, quantized: Quantized, ranges: Mapping[Quantized, float]) -> float:
        grid = quantized.grid
        if grid.needs_no_scale:
            return 1
        if not quantized.tensor:
            return ranges[quantized] / (2 * grid.top + 1 if _starts_at_zero(quantized) else grid.top)
        draw = self.plan.draws[self.analysis.finding(quantized.tensor)]
        step = (grid.reach(draw) or 1) / grid.top
        return step if draw.std else 2.0 ** math.ceil(math.log2(step))  # so that a scale of 1 is exactly 1


def channel_scales(plan: Plan, finding: Finding, affines: ChannelAffine) -> ChannelScales | None:
    """The part of these gains that a quantized weight's scales can carry, if it has some for each channel."""
    analysis, std = plan.prepared.analysis, plan.draws[finding].std
    quantized, channels = analysis.quantization.of_tensor.get(finding.stored), len(affines.gains.values)
    if not quantized or not quantized.scales or not std or channels == 1:
        return None
    scale = quantized.scales[0]
    owner = analysis.finding(scale)
    if scale.bits < 16 or plan.prepared.form(scale).power_of_two or analysis.quantized_by(owner) != [quantized]:
        return None
    is_first_axis = affines.gains.stride * channels == Unscaled.of(finding.stored, analysis.quantization).size
    is_last_axis = affines.gains.stride == 1 and scale.shape[-1:] == (channels,)
    if owner not in plan.prepared.chosen or scale.size % channels or not (is_first_axis or is_last_axis):
        return None
    if is_first_axis and len(scale.shape) > 1 and scale.shape[0] != channels:
        return None
    sizes = affines.sizes(std) / std
    sizes = np.maximum(sizes, SMALLEST_CHANNEL * sizes.max() or 1)
    return ChannelScales(
        Along(sizes, affines.gains.stride), Along(sizes, 1 if is_last_axis else scale.size // channels)
    )


def reset_zero_points(prepared: Prepared) -> None:
    """Each becomes the middle level, so that what was symmetric stays so."""
    free = {finding.stored for finding in prepared.chosen}
    for quantized in prepared.requantized:
        for point in set(quantized.zero_points) & free:
            bits = _zero_point_bits(quantized, point)
            point.assign(Encoded(Draw(quantized.grid.middle), point.size * point.bits // bits, point.dtype, bits))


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
    groups, seen = [], set[Quantized]()
    for start in sorted(everything, key=lambda quantized: len(quantized.factors)):
        if start not in seen:
            seen.add(start)
            groups.append(group := [start])
            for quantized in group:
                linked = {
                    other: None for scale in quantized.scales for other in owners.pop(scale, ()) if other not in seen
                }
                seen.update(linked)
                group += linked
    return groups


def _shared(quantized: Quantized, part: Stored) -> OnnxInitError:
    return OnnxInitError(
        f"{quantized.value.name!r} cannot be redrawn while {part.name!r} is kept. Choose all that use it, or none."
    )
