"""The little that carries over from a learned tensor, because hardware or callers depend on it.

Each part is a property of the architecture or of the tool that made the file, so two trainings agree on it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from onnxinit.constants.round_numbers import FEW
from onnxinit.graph.stored import Stored
from onnxinit.structure.quantization import Quantized

UNIT_PEAK = 8.0  # holds any input that was standardized or scaled to 0..1
SMALLEST_UNIT_PEAK = 0.25
PEAK_BASE = 4  # Other ranges round up to its powers, which tell an input's units and nothing of the data.
ROUNDING_ROOM = 1.02  # so that a range that is already such a power stays one
CHANCE_VALUES = 2 * FEW  # So few trained values may all be positive by chance.


class Inherited(NamedTuple):
    positive: bool = False
    power_of_two: bool = False  # of a scale
    peak: float | None = None  # of a quantized input's scale: the largest magnitude that callers pass
    sparse: tuple[int, int, int] | None = None  # N, M, and how far apart the values of a group lie
    padding_rows: tuple[int, ...] = ()
    row_values: int = 0  # if it has those

    def recorded(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}


NOTHING_INHERITED = Inherited()


def is_positive(stored: Stored) -> bool:
    """Whether fresh values should be. A few always are, so that their signs tell nothing."""
    if stored.size <= CHANCE_VALUES:
        return True
    return not stored.absent and all((slab.astype(np.float32) > 0).all() for slab in stored.slabs())


def scales_in_powers_of_two(everything: list[Quantized]) -> list[Stored]:
    """The weights' scales if all of them are powers of two, and likewise the activations'. One may be so by chance."""
    found = []
    for of_weights in (True, False):
        alike = (
            quantized for quantized in everything if bool(quantized.tensor) == of_weights and not quantized.factors
        )
        scales = [
            scale for quantized in alike if not quantized.scale_type for scale in quantized.scales if scale.is_float
        ]
        known = [scale for scale in scales if not scale.absent]
        if known and all((np.frexp(scale.read().astype(np.float32))[0] == 0.5).all() for scale in known):
            found += scales
    return found


def input_range(quantized: Quantized) -> tuple[float, float] | None:
    """The lowest and the highest real value that a quantized input can hold."""
    parts = [*quantized.scales[:1], *quantized.zero_points[:1]]
    if not quantized.scales or any(part.absent or not part.size for part in parts):
        return None
    scale, zero, *_ = (*(float(np.max(part.read().astype(np.float64))) for part in parts), 0)
    low, high = quantized.span or (-quantized.grid.top, quantized.grid.top)
    return ((low - zero) * scale, (high - zero) * scale) if 0 < scale < math.inf else None


def coarse_peak(quantized: Quantized) -> float:
    """The range of a quantized input, rounded up so far that it no longer is a statistic."""
    low, high = input_range(quantized) or (0, UNIT_PEAK)
    asymmetry = (quantized.grid.top + 1) / quantized.grid.top  # A signed type has one more level below zero than above.
    peak = max(high, -low / asymmetry) / ROUNDING_ROOM
    if SMALLEST_UNIT_PEAK < peak <= UNIT_PEAK or peak <= 0 or quantized.grid.needs_no_scale:
        return UNIT_PEAK
    return float(PEAK_BASE ** math.ceil(math.log(peak, PEAK_BASE)))
