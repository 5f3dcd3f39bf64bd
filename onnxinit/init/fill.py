"""Carry out a plan: give each chosen tensor a source of fresh bytes, and quantized ones the scales that fit."""

from collections.abc import Mapping
from dataclasses import replace

import ml_dtypes
import numpy as np

from onnxinit.draw.encode import Encoded
from onnxinit.draw.overlays import Along, ChannelAffine
from onnxinit.draw.values import Draw
from onnxinit.errors import OnnxInitError
from onnxinit.graph.stored import Stored
from onnxinit.init.masks import Masked, mask_depth
from onnxinit.init.plan import Plan
from onnxinit.init.prepare import Prepared
from onnxinit.init.scales import Scaler, reset_zero_points
from onnxinit.ops.facts import COUNTED, Role
from onnxinit.storage.payloads import InMemory
from onnxinit.structure.quantization import Quantized
from onnxinit.structure.unscaled import Unscaled

_WIDEST_DRAW = 7  # deviations; see samplers.gaussian


class Filler:
    """`fill` may be called again, after the plan or the ranges have changed."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.prepared, self.scaler = plan, plan.prepared, Scaler(plan)
        self.masks = {each: (each.stored.snapshot(), depth) for each in plan.draws if (depth := mask_depth(each))}
        self.quantized = {quantized.tensor: quantized for quantized in self.prepared.requantized if quantized.tensor}

    def fill(self, ranges: Mapping[Quantized, float]) -> None:
        """`ranges` has the largest magnitude that each quantized activation must hold."""
        steps = self.scaler.set_scales(ranges)
        reset_zero_points(self.prepared)
        reset_counts(self.prepared)
        for finding, draw in self.plan.draws.items():
            stored, quantized = finding.stored, self.quantized.get(finding.stored)
            if quantized and not quantized.quantizer and stored in self.prepared.analysis.quantization.of_tensor:
                self.scaler.require_centred(quantized)
                draw = self._in_its_weight_s_units(draw, quantized)
                real = Unscaled(stored, quantized)
                stored.assign(
                    Encoded(draw, real.size, quantized.dtype, real.bits, quantized.grid, steps.get(quantized, 1))
                )
                continue
            if (
                quantized and quantized.quantizer
            ):  # The graph rounds these floats, and the layer must see the rule after that.
                correction = steps[quantized] / quantized.grid.divisor(draw, steps[quantized])
                draw = replace(self.plan.real(finding), std=draw.std * correction)
            _require_representable(stored, draw)
            fresh = Encoded(draw, stored.size, stored.dtype, stored.bits)
            stored.assign(Masked(fresh, *self.masks[finding]) if finding in self.masks else fresh)

    def _in_its_weight_s_units(self, draw: Draw, quantized: Quantized) -> Draw:
        """An int32 bias's scales vary as its weight's do."""
        weight = quantized.factors[1].tensor if len(quantized.factors) == 2 else None
        scales = self.plan.channel_scales.get(self.prepared.analysis.finding(weight)) if weight else None
        return (
            replace(draw, affines=(*draw.affines, ChannelAffine(Along(1 / scales.of_weight.values))))
            if scales
            else draw
        )


def reset_counts(prepared: Prepared) -> None:
    """Words and categories become as many distinct ones that say nothing, and groups and features go in order."""
    for finding in prepared.chosen:
        stored, role = finding.stored, finding.verdict.role
        if role is Role.VOCABULARY and stored.is_text:
            stored.assign_text([b"w%d" % number for number in range(stored.size)])
        elif role in COUNTED:
            each = finding.readers[0].attribute("block_size", 1) if role is Role.GROUPS else 1
            stored.assign(InMemory((np.arange(stored.size) // max(each, 1)).astype(stored.dtype).tobytes()))


def _require_representable(stored: Stored, draw: Draw) -> None:
    if stored.is_float and (draw.std or draw.mean not in (0, 1)):
        info = ml_dtypes.finfo(np.float32 if stored.bits > 32 else stored.dtype)
        too_small = 0 < draw.std < float(info.smallest_subnormal)
        if too_small or abs(draw.mean) + _WIDEST_DRAW * draw.std > float(info.max):
            raise OnnxInitError(
                f"{stored.name!r} is {stored.dtype.name}, which cannot hold values near "
                f"{abs(draw.mean) + draw.std:.2g}. Change --magnitude, --slope or --jitter."
            )
