"""Read a stored tensor as its layer sees it, whether it holds floats or quantized values."""

import math
from typing import NamedTuple

import numpy as np

from onnxinit.graph.stored import Array, Stored
from onnxinit.structure.quantization import Quantization, Quantized

SAMPLED_RUNS, RUN_VALUES = 16, 1 << 14  # of a larger tensor, this much gives its statistics


def unpacked(data: Array, bits: int) -> Array:
    """Take bytes apart into quantized values, the first from the lowest bits."""
    bit_list = np.unpackbits(data, bitorder="little")
    return np.packbits(bit_list[: len(bit_list) // bits * bits].reshape(-1, bits), axis=1, bitorder="little").ravel()


class Unscaled(NamedTuple):
    """A tensor's values before any scale, with one number for each quantized value."""

    stored: Stored
    quantized: Quantized | None = None

    @classmethod
    def of(cls, stored: Stored, quantization: Quantization) -> Unscaled:
        quantized = quantization.of_tensor.get(stored)
        return cls(stored, quantized if quantized and not quantized.quantizer else None)

    @property
    def bits(self) -> int:
        return self.quantized.packing.bits if self.quantized and self.quantized.packing else self.stored.bits

    @property
    def size(self) -> int:
        return self.stored.size * self.stored.bits // self.bits

    def read(self, start: int, stop: int) -> Array:
        """Where zero points differ, their mean stands for all."""
        if not self.quantized:
            return self.stored.read(start, stop)
        if self.bits < self.stored.bits:
            first = start // 8 * 8
            data = self.stored.read(first * self.bits // 8, -(-stop * self.bits // 8))
            values = unpacked(data, self.bits)[start - first : stop - first]
        else:
            values = self.stored.read(start, stop)
        if self.quantized.packing and self.quantized.packing.levels:
            return np.array(self.quantized.packing.levels, np.float32)[values]
        return values.view(self.quantized.dtype).astype(np.float32) - np.float32(self._zero())

    def _zero(self) -> float:
        assert self.quantized
        point = next((point for point in self.quantized.zero_points if not point.absent), None)
        if point is None:
            return self.quantized.grid.middle
        points = point.read(0, RUN_VALUES)
        if (
            self.bits < self.stored.bits and point.dtype == np.uint8
        ):  # Only the first of each byte is surely no padding.
            points = points & 2**self.bits - 1
        return float(points.astype(np.float64).mean())

    def sample(self) -> Array:
        """All its values, or runs from all over it."""
        if self.size <= SAMPLED_RUNS * RUN_VALUES or not self.stored.payload:
            return self.read(0, self.size)
        starts = np.linspace(0, self.size - RUN_VALUES, SAMPLED_RUNS, dtype=np.int64).tolist()
        return np.concatenate([self.read(start, start + RUN_VALUES) for start in starts])

    def unit(self, quantization: Quantization) -> float:
        """The RMS of the scales that its quantized values are multiplied by."""
        if not self.quantized:
            return 1
        if not self.quantized.scales:  # a bias in units of its input's and its weight's scales
            return math.prod(Unscaled(self.stored, each).unit(quantization) for each in self.quantized.factors)
        scale = Unscaled.of(self.quantized.scales[0], quantization)
        values = (
            scale.sample() if scale.quantized else scale.sample().view(self.quantized.scale_type or scale.stored.dtype)
        )
        return math.sqrt(np.mean(values.astype(np.float64) ** 2)) * scale.unit(quantization)
