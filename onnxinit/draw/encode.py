"""Turn real values into a tensor's bytes: cast them, or quantize and pack them."""

import math
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnxinit.draw.quantiles import ROW_BITS, lanes_for, quantiles, ranks
from onnxinit.draw.samplers import TRUNCATED_STD, TRUNCATION
from onnxinit.draw.values import Draw

_BOUNDS = {"uniform": math.sqrt(3), "truncated": TRUNCATION / TRUNCATED_STD}  # in deviations
_WIDEST_TOP = 2**23 - 1  # Wider types hold sums, and float32 could not name their top level.
_FINE_STEP = 0.1  # in deviations. Rounding to a finer one changes the variance by under a thousandth.
TABLES_KEPT = 32  # of 128 KiB each. The layers of a model have few different stds.


class Grid(NamedTuple):
    """The levels of a quantized type, used symmetrically about `middle`."""

    top: float  # the largest distance from the middle
    middle: int = 0
    integer: bool = True
    levels: tuple[float, ...] = ()  # what each level stands for, if they are few and uneven

    @classmethod
    def of(cls, dtype: np.dtype[Any], span: tuple[int, int] | None, levels: tuple[float, ...] = ()) -> Grid:
        """`span` has the lowest and the highest level of an integer type."""
        if span:
            middle = (sum(span) + 1) // 2
            return cls(max(min(span[1] - middle, _WIDEST_TOP), 1), middle)
        if not levels and ml_dtypes.finfo(dtype).bits < 8:
            levels = tuple(np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(float))
        return cls(max(levels) if levels else float(ml_dtypes.finfo(dtype).max), integer=False, levels=levels)

    @property
    def needs_no_scale(self) -> bool:
        """Whether the quantized values are floats of half precision or more."""
        return not self.integer and self.top >= float(np.finfo(np.float16).max)

    def reach(self, draw: Draw) -> float:
        """The largest magnitude to represent. Coarser grids give up more of a normal's tails."""
        draw = draw.envelope
        if len(self.levels) == 2:  # signs
            return abs(draw.mean) + draw.std
        count = 2 * self.top + 2 if self.integer else len(self.levels) or math.inf
        return abs(draw.mean) + draw.std * _BOUNDS.get(draw.rnd_type, min(4.0, 0.9 + 0.45 * math.log2(count)))

    def divisor(self, draw: Draw, scale: float) -> float:
        """What to divide by before rounding, so that quantized values times `scale` have the draw's variance."""
        draw = draw.envelope
        if draw.mean or not draw.std:
            return scale
        if self.integer and scale / draw.std >= _FINE_STEP:
            top = min(int(self.top), 127)
            return draw.std * _step(draw.rnd_type, tuple(range(-top, top + 1)), round(draw.std / scale, 4))
        if len(self.levels) > 2:
            return draw.std * _step(draw.rnd_type, tuple(sorted(self.levels)), round(draw.std / scale, 4))
        return scale


@cache
def _step(rnd_type: str, levels: tuple[float, ...], code_rms: float) -> float:
    """Find by bisection the step, in deviations, at which values rounded to these levels have this RMS."""

    def beyond(x: float) -> float:
        """The chance of a larger magnitude."""
        if rnd_type == "uniform":
            return max(0, 1 - x / _BOUNDS[rnd_type])
        if rnd_type == "truncated":
            cut = math.erfc(TRUNCATION / math.sqrt(2))
            return max(0, (math.erfc(x * TRUNCATED_STD / math.sqrt(2)) - cut) / (1 - cut))
        return math.erfc(x / math.sqrt(2))

    # Each border between two levels, with what passing it outwards adds to the square
    borders = [(abs(lower + upper) / 2, abs(upper**2 - lower**2)) for lower, upper in pairwise(levels)]
    low, high = 0.0, 16.0
    for _ in range(24):
        step = (low + high) / 2
        square = sum(rise * beyond(border * step) / 2 for border, rise in borders)
        low, high = (step, high) if square > code_rms**2 else (low, step)
    return high


class _Format(NamedTuple):
    """How real values become bytes."""

    dtype: np.dtype[Any]
    bits: int
    grid: Grid | None
    divisor: float

    def quantized(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.grid:
            values *= 1 / self.divisor
            np.clip(values, -self.grid.top, self.grid.top, out=values)
            if self.grid.levels and self.dtype.kind == "u":
                order = np.argsort(self.grid.levels).astype(np.uint8)
                levels = np.sort(self.grid.levels)
                return order[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)]
            if self.grid.integer:
                np.rint(values, out=values)
                values += self.grid.middle
                if self.bits < 8:
                    return values.astype(np.int8)
        return (values > 0 if self.dtype.kind == "b" else values).astype(self.dtype, copy=False)

    def packed(self, quantized: NDArray[Any]) -> NDArray[np.uint8]:
        return _pack(quantized.view(np.uint8), self.bits) if self.bits < 8 else quantized.view(np.uint8)


class Encoded:
    """A draw as the bytes of `size` values of `bits` each, quantized on `grid` if one is given."""

    def __init__(
        self, draw: Draw, size: int, dtype: np.dtype[Any], bits: int, grid: Grid | None = None, scale: float = 1
    ) -> None:
        self.draw, self.size = draw, size
        self._format = _Format(dtype, bits, grid, grid.divisor(draw, scale) if grid else 1)
        self.step = draw.block_values(size)
        self.nbytes, self.chunk_bytes = (size * bits + 7) // 8, (self.step * bits + 7) // 8

    def chunk(self, index: int) -> memoryview:
        draw, count = self.draw, min(self.step, self.size - index * self.step)
        if draw.picks_rows and draw.lanes * self._format.bits == ROW_BITS and count % draw.lanes == 0:
            table = _encoded_rows(self._format, draw.rnd_type, draw.mean, draw.std)
            return table.take(draw.rows(index, count), mode="wrap").view(np.uint8).data  # the fastest mode
        if draw.is_fill:
            quantized = self._format.quantized(np.array([draw.mean], np.float64)).repeat(count)
        else:
            quantized = self._format.quantized(draw.values(index, index * self.step, count))
        return self._format.packed(quantized).data


@lru_cache(TABLES_KEPT)
def _encoded_rows(to: _Format, rnd_type: str, mean: float, std: float) -> NDArray[np.uint16]:
    quantized = to.quantized(quantiles(rnd_type) * np.float32(std) + np.float32(mean))
    return to.packed(quantized.take(ranks(lanes_for(to.bits)).ravel())).view(np.uint16)


def _pack(quantized: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack quantized values of under a byte, the first in the lowest bits, as ONNX does."""
    if 8 % bits:
        bit_rows = np.unpackbits(quantized[:, None], axis=1, count=bits, bitorder="little")
        return np.packbits(bit_rows, bitorder="little")
    each = 8 // bits
    quantized = np.concatenate([quantized, np.zeros(-len(quantized) % each, np.uint8)]) & np.uint8(2**bits - 1)
    words = quantized.view(f"<u{each}")
    packed: NDArray[Any] = words.copy()
    for place in range(1, each):
        packed |= words >> place * (8 - bits)
    return packed.astype(np.uint8)
