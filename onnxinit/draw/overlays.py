"""What is laid over independent values: a gain and a shift for each channel, and zeros in a pattern."""

import math
from functools import cache
from itertools import combinations, count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxinit.draw.samplers import Floats, stream

ZIP_WINDOW_BYTES = 32000  # Deflate finds a repeat only so near.
PERIODS_IN_A_TENSOR = 256  # so that its one random block is a small part of what zip leaves
MIN_REPEATED_VALUES = 1024
_MIX = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / phi


class Along(NamedTuple):
    """One number for each place on an axis, whose places lie `stride` values apart."""

    values: NDArray[Any]
    stride: int = 1

    def over(self, start: int, size: int) -> Floats:
        """Return the number for each value in a run of the flattened tensor."""
        values = self.values.astype(np.float32, copy=False)
        if self.stride == 1:
            first = start % len(values)
            return np.tile(values, -(-(first + size) // len(values)))[first : first + size]
        places = np.arange(start // self.stride, (start + size - 1) // self.stride + 1)
        counts = np.minimum((places + 1) * self.stride, start + size) - np.maximum(places * self.stride, start)
        return np.repeat(values[places % len(values)], counts)

    def transpose(self, size: int) -> Along:
        """The same axis in the transpose of a matrix with so many values."""
        return Along(self.values, size // len(self.values) if self.stride == 1 else 1)


class ChannelAffine(NamedTuple):
    """Each value is multiplied by its channel's gain. Then its channel's shift is added, times its input's weight."""

    gains: Along
    shifts: Along | None = None
    weights: Along | None = None

    def apply(self, values: Floats, start: int) -> None:
        values *= self.gains.over(start, len(values))
        if self.shifts:
            shifts = self.shifts.over(start, len(values))
            values += shifts * self.weights.over(start, len(values)) if self.weights else shifts

    def sizes(self, rms: float) -> NDArray[np.float64]:
        """The RMS of each channel, if that of the values was `rms`."""
        shifts = self.shifts.values.astype(np.float64) ** 2 if self.shifts else 0
        weights = np.mean(self.weights.values.astype(np.float64) ** 2) if self.weights else 1
        return np.asarray(np.sqrt((rms * self.gains.values.astype(np.float64)) ** 2 + shifts * weights))

    def transpose(self, size: int) -> ChannelAffine:
        return ChannelAffine(self.gains.transpose(size), *(part and part.transpose(size) for part in self[1:]))


class Sparse(NamedTuple):
    """`kept` of every `group` values, which lie `stride` apart, are not zero. A group of 1 keeps that share."""

    kept: float
    group: int = 1
    stride: int = 1

    @property
    def gain(self) -> float:
        """What the kept values need for the tensor to have the variance of a dense one."""
        return math.sqrt(self.group / self.kept)

    def mask(self, key: str, places: NDArray[np.int64]) -> NDArray[np.bool_]:
        """A hash of its group decides each place, so that any run can be drawn by itself."""
        rows, columns = np.divmod(places, self.stride)
        groups, within = np.divmod(rows, self.group)
        hashes = (groups * self.stride + columns).astype(np.uint64) + stream(f"{key}/zeros").random_raw(1)
        for _ in range(2):
            hashes *= _MIX
            hashes ^= hashes >> np.uint64(32)
        chances = (hashes >> np.uint64(32)).astype(np.int64)
        if self.group == 1:
            return np.asarray(chances < self.kept * 2**32)
        choices = _choices(int(self.kept), self.group)
        return np.asarray(choices[chances * len(choices) >> 32, within])


@cache
def _choices(kept: int, group: int) -> NDArray[np.bool_]:
    return np.array([[place in chosen for place in range(group)] for chosen in combinations(range(group), kept)])


def period_for(size: int, value_bytes: int) -> int:
    """The length of a block to repeat, or 0 for none.

    It is a prime that divides no side, so that each row is another rotation of the block. A matrix then has full rank
    as long as the block is as long as its shorter side, which is at most the root of its size.
    """
    if size < MIN_REPEATED_VALUES:
        return 0
    wanted = min(max(math.isqrt(size), size // PERIODS_IN_A_TENSOR), ZIP_WINDOW_BYTES // value_bytes)
    return next(
        each for each in count(wanted) if size % each and all(each % at for at in range(2, math.isqrt(each) + 1))
    )
