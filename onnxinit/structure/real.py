"""Read a stored tensor as its layer sees it, whether it holds floats or codes."""

import math
from typing import NamedTuple

import numpy as np

from onnxinit.graph.stored import Array, Stored
from onnxinit.structure.codes import Codes, Quantization

SAMPLED_RUNS, RUN_VALUES = 16, 1 << 14  # of a larger tensor, this much gives its statistics


def unpacked(data: Array, bits: int) -> Array:
    """Take bytes apart into codes, the first from the lowest bits."""
    spread = np.unpackbits(data, bitorder="little")
    return np.packbits(spread[: len(spread) // bits * bits].reshape(-1, bits), axis=1, bitorder="little").ravel()


class Real(NamedTuple):
    """A tensor's values before any scale, with one number for each code."""

    stored: Stored
    codes: Codes | None = None

    @classmethod
    def of(cls, stored: Stored, quantization: Quantization) -> "Real":
        codes = quantization.of_tensor.get(stored)
        return cls(stored, codes if codes and not codes.quantizer else None)

    @property
    def bits(self) -> int:
        return self.codes.packing.bits if self.codes and self.codes.packing else self.stored.bits

    @property
    def size(self) -> int:
        return self.stored.size * self.stored.bits // self.bits

    def read(self, start: int, stop: int) -> Array:
        """Where zero points differ, their mean stands for all."""
        if not self.codes:
            return self.stored.read(start, stop)
        if self.bits < self.stored.bits:
            first = start // 8 * 8
            data = self.stored.read(first * self.bits // 8, -(-stop * self.bits // 8))
            values = unpacked(data, self.bits)[start - first : stop - first]
        else:
            values = self.stored.read(start, stop)
        if self.codes.packing and self.codes.packing.levels:
            return np.array(self.codes.packing.levels, np.float32)[values]
        return values.view(self.codes.dtype).astype(np.float32) - np.float32(self._zero())

    def _zero(self) -> float:
        assert self.codes
        point = next((point for point in self.codes.zero_points if not point.absent), None)
        if point is None:
            return self.codes.grid.middle
        points = point.read(0, RUN_VALUES)
        if (
            self.bits < self.stored.bits and point.dtype == np.uint8
        ):  # Only the first of each byte is surely no padding.
            points = points & 2**self.bits - 1
        return float(points.astype(np.float64).mean())

    def sample(self) -> Array:
        """All its values, or runs from all over it."""
        if self.size <= SAMPLED_RUNS * RUN_VALUES or not self.stored.source:
            return self.read(0, self.size)
        starts = np.linspace(0, self.size - RUN_VALUES, SAMPLED_RUNS, dtype=np.int64).tolist()
        return np.concatenate([self.read(start, start + RUN_VALUES) for start in starts])

    def unit(self, quantization: Quantization) -> float:
        """The RMS of the scales that its codes are multiplied by."""
        if not self.codes:
            return 1
        if not self.codes.scales:  # a bias in units of its input's and its weight's scales
            return math.prod(Real(self.stored, each).unit(quantization) for each in self.codes.factors)
        scale = Real.of(self.codes.scales[0], quantization)
        values = scale.sample() if scale.codes else scale.sample().view(self.codes.scale_type or scale.stored.dtype)
        return math.sqrt(np.mean(values.astype(np.float64) ** 2)) * scale.unit(quantization)
