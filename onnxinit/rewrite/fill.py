"""Carry out a plan: give each chosen tensor a source of fresh bytes, and quantized ones the scales that fit."""

import math
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from onnxinit.draw.encode import Encoded, Grid
from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Role
from onnxinit.rewrite.masks import Masked, mask_depth
from onnxinit.rewrite.plan import Plan
from onnxinit.rewrite.prepare import Prepared
from onnxinit.storage.sources import InMemory
from onnxinit.structure.codes import Codes, is_one_sided

_WIDEST_DRAW = 7  # deviations; see samplers.gaussian


class Filler:
    """`fill` may be called again, after the plan or the ranges have changed."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.prepared, self.analysis = plan, plan.prepared, plan.prepared.analysis
        self.free = {finding.stored for finding in self.prepared.chosen}
        self.lowest = rectifying_zero_points(self.prepared)
        self.masks = {each: (each.stored.snapshot(), depth) for each in plan.draws if (depth := mask_depth(each))}
        members = set(self.prepared.requantized)
        # A kept int32 bias is in units of its input's scale, so it must be converted when that changes.
        self.kept_biases = [
            (codes, _value(codes.factors[0].scales[0]), {part: part.read() for part in (codes.tensor, *codes.scales)})
            for codes in self.analysis.quantization.codes.values()
            if codes not in members and codes.tensor and codes.factors and codes.tensor.bits == 32
            if codes.factors[0] in members and codes.factors[0].scales
        ]

    def fill(self, ranges: Mapping[Codes, float]) -> None:
        """`ranges` has the largest magnitude that each quantized activation must hold."""
        steps = self._set_scales(ranges)
        reset_zero_points(self.prepared, self.lowest)
        reset_vocabularies(self.prepared)
        for finding, draw in self.plan.draws.items():
            stored = finding.stored
            codes = self.analysis.quantization.of_tensor.get(stored)
            if codes and not codes.quantizer:
                self._require_centred(codes, stored)
                size, bits = stored.size * codes.per_value, stored.bits // codes.per_value
                stored.assign(Encoded(draw, size, stored.dtype, bits, _grid(codes), steps.get(codes, 1)))
            else:
                _require_representable(stored, draw)
                fresh = Encoded(draw, stored.size, stored.dtype, stored.bits)
                stored.assign(Masked(fresh, *self.masks[finding]) if finding in self.masks else fresh)
        for codes, old_scale, old_values in self.kept_biases:
            ratio = old_scale / steps[codes.factors[0]]
            for part, values in old_values.items():
                converted = values / ratio if part.is_float else np.rint(values * ratio).clip(-(2**31), 2**31 - 1)
                part.assign(InMemory(converted.astype(part.dtype).tobytes()))

    def _set_scales(self, ranges: Mapping[Codes, float]) -> dict[Codes, float]:
        """Return the real value of one code of each quantized tensor. Those that share a scale get the coarsest."""
        steps: dict[Codes, float] = {}
        for group in _sharing_scales(self.prepared.requantized):
            first, scales = group[0], list(dict.fromkeys(scale for codes in group for scale in codes.scales))
            unit = math.prod(steps.get(factor) or _value(factor.scales[0]) for factor in first.factors if factor.scales)
            is_bias = len(first.factors) == 2
            if kept := [scale for scale in scales if scale not in self.free]:
                if kept[0].constant() is None and any(codes.tensor for codes in group):
                    raise _shared(first, kept[0])
                value = _value(kept[0])
            else:
                value = unit * (1 if is_bias else max(self._step(codes, ranges) for codes in group))
                value = _rounded(value, self._outermost(scales[0])) if scales else value
            for scale in set(scales) & self.free:
                self._set_scale(scale, value)
            steps |= dict.fromkeys(group, value if is_bias else value / unit)
        return steps

    def _outermost(self, scale: Stored) -> Stored:
        outer = self.analysis.quantization.of_tensor.get(scale)
        return outer.scales[0] if outer and outer.scales else scale

    def _set_scale(self, scale: Stored, value: float) -> None:
        """A scale that is itself quantized, as NVFP4's are, gets the code 1 and hands its value to its own scale."""
        outer = self.analysis.quantization.of_tensor.get(scale)
        fills = {scale: value}
        if outer and outer.scales:
            if not self.free.issuperset((*outer.scales, *outer.zero_points)):
                raise _shared(outer, outer.scales[0])
            fills = {scale: 1.0} | dict.fromkeys(outer.zero_points, 0.0) | dict.fromkeys(outer.scales, value)
        for part, fill in fills.items():
            part.assign(Encoded(Draw(fill), part.size, part.dtype, part.bits))

    def _step(self, codes: Codes, ranges: Mapping[Codes, float]) -> float:
        grid = _grid(codes)
        if not codes.tensor:
            one_sided = codes.zero_points[0] in self.lowest if codes.zero_points else codes.dtype.kind == "u"
            return ranges[codes] / (2 * grid.top + 1 if one_sided else grid.top)
        draw = self.plan.draws[self.analysis.finding(codes.tensor)]
        step = (grid.reach(draw) or 1) / grid.top
        return step if draw.std else 2.0 ** math.ceil(math.log2(step))  # so that a scale of 1 is exactly 1

    def _require_centred(self, codes: Codes, stored: Stored) -> None:
        for point in set(codes.zero_points) - self.free:
            if point.constant() != _grid(codes).middle * (1 if codes.per_value == 1 or point.is_float else 17):
                raise _shared(codes, point)


def rectifying_zero_points(prepared: Prepared) -> set[Stored]:
    """Quantizers fold a Relu into a zero point at the lowest code. That is architecture, and stays."""
    weights = {point for codes in prepared.requantized if codes.tensor for point in codes.zero_points}
    return {point for codes in prepared.requantized if is_one_sided(codes) for point in codes.zero_points} - weights


def reset_zero_points(prepared: Prepared, lowest: set[Stored]) -> None:
    """Every other zero point becomes the middle code, so that what was symmetric stays so."""
    free = {finding.stored for finding in prepared.chosen}
    for codes in prepared.requantized:
        for point in set(codes.zero_points) & free:
            packed = 1 if point.is_float else codes.per_value
            value = codes.span[0] if codes.span and point in lowest else _grid(codes).middle
            point.assign(Encoded(Draw(value), point.size * packed, point.dtype, point.bits // packed))


def reset_vocabularies(prepared: Prepared) -> None:
    """Words and categories become as many distinct ones that say nothing: "w0", "w1"... or 0, 1..."""
    for stored in (finding.stored for finding in prepared.chosen if finding.verdict.role is Role.VOCABULARY):
        if stored.is_text:
            stored.assign_text([b"w%d" % number for number in range(stored.size)])
        else:
            stored.assign(InMemory(np.arange(stored.size).astype(stored.dtype).tobytes()))


def _grid(codes: Codes) -> Grid:
    return Grid.of(codes.dtype, codes.span)


def _value(scale: Stored) -> float:
    return float(scale.read(0, 1)[0])


def _rounded(value: float, scale: Stored) -> float:
    """Return the scale as its type holds it. A type of powers of two rounds up."""
    info = ml_dtypes.finfo(scale.dtype)
    value = 2.0 ** math.ceil(math.log2(value)) if not info.nmant else value
    return float(np.array(min(max(value, float(info.smallest_subnormal)), float(info.max))).astype(scale.dtype))


def _sharing_scales(everything: list[Codes]) -> list[list[Codes]]:
    """Group those that are linked by shared scales. A group whose scale is a product comes after its factors."""
    owners: dict[Stored, list[Codes]] = {}
    for codes in everything:
        for scale in codes.scales:
            owners.setdefault(scale, []).append(codes)
    groups, seen = [], set[Codes]()
    for start in sorted(everything, key=lambda codes: len(codes.factors)):
        if start not in seen:
            seen.add(start)
            groups.append(group := [start])
            for codes in group:
                linked = {other: None for scale in codes.scales for other in owners.pop(scale, ()) if other not in seen}
                seen.update(linked)
                group += linked
    return groups


def _shared(codes: Codes, part: Stored) -> OnnxInitError:
    return OnnxInitError(
        f"{codes.value.name!r} cannot be redrawn while {part.name!r} is kept. Choose all that use it, or none."
    )


def _require_representable(stored: Stored, draw: Draw) -> None:
    if stored.is_float and (draw.std or draw.mean not in (0, 1)):
        info = ml_dtypes.finfo(np.float32 if stored.bits > 32 else stored.dtype)
        too_small = 0 < draw.std < float(info.smallest_subnormal)
        if too_small or abs(draw.mean) + _WIDEST_DRAW * draw.std > float(info.max):
            raise OnnxInitError(
                f"{stored.name!r} is {stored.dtype.name}, which cannot hold values near "
                f"{abs(draw.mean) + draw.std:.2g}. Change --magnitude, --slope or --jitter."
            )
