"""Noise in the place of a case's weights and inputs. It repeats a short block, so that the report zips small."""

import math
from collections.abc import Iterable
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxinit.compare.terms import is_float
from onnxinit.draw.overlays import period_for
from onnxinit.draw.samplers import stream
from onnxinit.draw.values import Draw
from onnxinit.graph.stored import Array, Stored
from onnxinit.init.fill import WIDEST_DRAW, drawable_sizes
from onnxinit.init.masks import mask_depth
from onnxinit.init.modifiers import FLOAT32_BYTES
from onnxinit.init.plan import Plan
from onnxinit.init.selection import Selection
from onnxinit.storage.payloads import InMemory

BYTE_BITS = 8
UNIFORM_PEAK = math.sqrt(3)  # in standard deviations


class Likeness(Enum):
    """What the noise for an input takes from its values."""

    NOTHING = auto()
    SIZE = auto()
    RANGE = auto()
    RANGE_OF_ONE_SIGN = auto()  # Sums then grow as they do in real values that are alike.


class Sizes(NamedTuple):
    """All that noise shows of a tensor. Both sizes are powers of two."""

    rms: float
    peak: float
    sign: int  # that its values share, or 0
    has_zeros: bool

    @classmethod
    def of(cls, slabs: Iterable[Array]) -> Sizes:
        count, squares, low, high, has_zeros = 0, 0.0, 0.0, 0.0, False
        for slab in slabs:
            values = slab[np.isfinite(slab)].astype(np.float64)
            count += values.size
            squares += float(np.vdot(values, values))
            low = min(low, values.min(initial=0))
            high = max(high, values.max(initial=0))
            has_zeros = has_zeros or not values.all()
        rms = math.sqrt(squares / count) if count else 0
        return cls(_power_of_two(rms), _power_of_two(max(-low, high)), int(high > 0) - int(low < 0), has_zeros)


def _power_of_two(size: float) -> float:
    return 2.0 ** round(math.log2(size)) if 0 < size < math.inf else 0


def give_rough_sizes(plan: Plan) -> None:
    """Quantized weights keep the rule's draw, which already uses all their levels."""
    for finding, draw in plan.draws.items():
        stored = finding.stored
        if not stored.is_float or stored in plan.context.quantization.of_tensor or mask_depth(finding):
            continue
        sizes = Sizes.of(stored.slabs())
        smallest, largest = drawable_sizes(stored)
        std = min(sizes.rms, largest / WIDEST_DRAW)
        if std / 2 < smallest:
            std = 0
        if sizes.sign:  # A variance must stay positive.
            plan.draws[finding] = Draw(sizes.sign * std, std / 2, "uniform", plan.key(finding), period=draw.period)
        else:
            plan.draws[finding] = Draw(0, std, "gaussian", plan.key(finding), period=draw.period)


def adopt_lone_codes(selection: Selection) -> list[Stored]:
    """Return the quantized weights that a cut has parted from their scales, and lift their refusal.

    No rule can size such a weight, but any codes will do in a report.
    """
    refused = (finding for finding in selection.chosen_in_order() if finding.verdict.refusal)
    lone = [finding for finding in refused if "int" in finding.stored.dtype.name and finding.stored.bits <= BYTE_BITS]
    for finding in lone:
        finding.verdict = finding.verdict._replace(refusal=None)
    return [finding.stored for finding in lone]


def fill_with_codes(stored: Stored) -> None:
    count = math.ceil(stored.size * stored.bits / BYTE_BITS)
    block = np.random.Generator(stream(stored.key)).bytes(period_for(count, 1) or count)
    stored.assign(InMemory(np.resize(np.frombuffer(block, np.uint8), count).tobytes()))


def noise_for(value: Array, made_up: Array, likeness: Likeness, key: str) -> Array:
    """`made_up` is what `verify` would give this input, which suits an index or a mask."""
    is_number = is_float(value) or value.dtype.kind in "iu"
    if not is_number or not value.size or (likeness is Likeness.NOTHING and not is_float(value)):
        return made_up
    draw = Draw(0, 1, "gaussian", key, period=period_for(value.size, FLOAT32_BYTES))
    if likeness is Likeness.NOTHING:
        return draw.values(0, 0, value.size).reshape(value.shape).astype(value.dtype)
    sizes = Sizes.of([value])
    if likeness is Likeness.SIZE:
        draw = replace(draw, std=sizes.rms)
    else:
        draw = replace(draw, std=sizes.peak / UNIFORM_PEAK, rnd_type="uniform")
    noise = draw.values(0, 0, value.size).astype(np.float64).clip(-sizes.peak, sizes.peak)
    if likeness is Likeness.RANGE_OF_ONE_SIGN:
        noise = (sizes.sign or 1) * abs(noise)
    elif sizes.sign:  # With zeros, it is like the output of a Relu.
        noise = sizes.sign * (np.maximum(noise, 0) if sizes.has_zeros else abs(noise))
    if sizes.has_zeros:
        noise[0] = 0
    limits = ml_dtypes.finfo(value.dtype) if is_float(value) else np.iinfo(value.dtype)
    return noise.clip(float(limits.min), float(limits.max)).reshape(value.shape).astype(value.dtype)
