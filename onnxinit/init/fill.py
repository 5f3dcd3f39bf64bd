"""Carry out a plan: give each chosen tensor a payload of fresh bytes, and quantized ones the scales that fit."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from onnxinit.draw.encode import Encoded
from onnxinit.draw.overlays import Along, ChannelAffine
from onnxinit.draw.values import Draw
from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.graph.stored import Stored
from onnxinit.init.masks import Masked, mask_depth
from onnxinit.init.plan import Plan
from onnxinit.init.ranges import Ranges, estimate_ranges, quantized_activations
from onnxinit.init.scales import Scaler, reset_zero_points
from onnxinit.init.selection import Selection
from onnxinit.ops.facts import COUNTED, Role
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.storage.payloads import InMemory
from onnxinit.structure.quantization import Quantized
from onnxinit.structure.unscaled import Unscaled
from onnxinit.verdicts.findings import Finding
from onnxinit.verdicts.fresh import indexed_length

WIDEST_DRAW = 7  # standard deviations; see samplers.gaussian


class Filler:
    """Make it while the model holds its old values. It can fill again, after the plan has changed.

    Filling draws only the small tensors. A large one is drawn while it is written.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._scaler = Scaler(plan)
        self._masks = {each: (each.stored.snapshot(), depth) for each in plan.draws if (depth := mask_depth(each))}
        self._quantized = {each.tensor: each for each in plan.selection.requantized if each.tensor}

    def fill(self, measured: Ranges | None = None) -> None:
        """A quantized activation whose range was not measured gets the one that the rule implies."""
        steps = self._scaler.set_scales(estimate_ranges(self.plan) | (measured or {}))
        reset_zero_points(self.plan.selection)
        reset_counts(self.plan.selection)
        for finding, draw in self.plan.draws.items():
            quantized = self._quantized.get(finding.stored)
            if quantized and quantized.quantizer:
                # The graph rounds these floats, and the layer must see the rule after that.
                correction = steps[quantized] / quantized.grid.divisor(draw, steps[quantized])
                self._fill_plain(finding, replace(self.plan.dequantized(finding), std=draw.std * correction))
            elif quantized and finding.stored in self.plan.context.quantization.of_tensor:
                self._fill_quantized(finding.stored, draw, quantized, steps.get(quantized, 1))
            else:
                self._fill_plain(finding, draw)

    def fill_and_quantize(self, maker: InputMaker) -> None:
        """The last fill. In a statically quantized model, a run then finds the ranges of the activations."""
        self.fill()
        if not quantized_activations(self.plan):
            return
        from onnxinit.init.measured_ranges import measure_ranges

        try:
            self.fill(measure_ranges(self.plan, maker))
            origin = "a run with the fresh weights"
        except CannotRunError as error:
            origin = f"the rule, as a run fails: {error}"
        self.plan.notes.append(f"The ranges of the quantized activations come from {origin}.")

    def _fill_plain(self, finding: Finding, draw: Draw) -> None:
        stored = finding.stored
        _require_representable(stored, draw)
        fresh = Encoded(draw, stored.size, stored.dtype, stored.bits)
        stored.assign(Masked(fresh, *self._masks[finding]) if finding in self._masks else fresh)

    def _fill_quantized(self, stored: Stored, draw: Draw, quantized: Quantized, step: float) -> None:
        self._scaler.require_centred(quantized)
        if quantized.is_bias and (weight := quantized.factors[1].tensor):  # Its scales vary as its weight's do.
            scales = self.plan.channel_scales.get(self.plan.selection.analysis.finding(weight))
            if scales:
                draw = replace(draw, affines=(*draw.affines, ChannelAffine(Along(1 / scales.of_weight.values))))
        tensor = Unscaled(stored, quantized)
        stored.assign(Encoded(draw, tensor.size, quantized.dtype, tensor.bits, quantized.grid, step))


def reset_counts(selection: Selection) -> None:
    """Words and categories become as many distinct ones that say nothing, and groups and indices go in order."""
    for finding in selection.chosen:
        stored = finding.stored
        role = finding.verdict.role
        if role is Role.VOCABULARY and stored.is_text:
            stored.assign_text([b"w%d" % number for number in range(stored.size)])
        elif role is Role.ORDER:  # As zeros, they would all pick one channel.
            length = min(indexed_length(use, selection.analysis.shapes) or 1 for use in finding.uses)
            stored.assign(InMemory((np.arange(stored.size) % length).astype(stored.dtype).tobytes()))
        elif role in COUNTED:
            numbers = np.arange(stored.size)
            if role is Role.GROUPS:
                numbers //= max(finding.readers[0].attribute("block_size", 1), 1)
            stored.assign(InMemory(numbers.astype(stored.dtype).tobytes()))


def drawable_sizes(stored: Stored) -> tuple[float, float]:
    """The smallest and the largest that a float tensor can be given."""
    limits = ml_dtypes.finfo(np.float32 if stored.dtype == np.float64 else stored.dtype)  # Draws are float32.
    return float(limits.smallest_subnormal), float(limits.max)


def _require_representable(stored: Stored, draw: Draw) -> None:
    if not stored.is_float or (not draw.std and draw.mean in (0, 1)):
        return
    smallest, largest = drawable_sizes(stored)
    is_too_small = 0 < draw.std < smallest
    is_too_large = abs(draw.mean) + WIDEST_DRAW * draw.std > largest
    if is_too_small or is_too_large:
        raise OnnxInitError(
            f"{stored.name!r} is {stored.dtype.name}, which cannot hold values near "
            f"{abs(draw.mean) + draw.std:.2g}. Change --magnitude, --slope or --jitter."
        )
