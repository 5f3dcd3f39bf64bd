"""Reduce a tensor to a few rows and columns from its corners, and tell which of those correlate."""

import math
from typing import NamedTuple

import numpy as np

from onnxinit.constants.rebuild import MASK_DEPTH
from onnxinit.graph.stored import Array, Stored
from onnxinit.structure.unscaled import unpacked

LINE_VALUES = 256
MIN_LINE_VALUES = 8
SEARCHED_LINES = 48  # rows, and as many columns, from each of two corners
MIN_DEVIATIONS = 8  # of Fisher's z. By chance, one pair of lines in 10^15 reaches it.
CLIPPED_DEVIATIONS = 3  # so that two outliers in one place prove nothing
RUN_VALUES = 1 << 20  # A corner that spans more is read row by row.


class Tensor(NamedTuple):
    """A stored tensor, with how many quantized values each of its elements packs."""

    stored: Stored
    per_value: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Packed quantized values are a matrix whose rows have been cut into blocks."""
        shape = self.stored.shape
        return shape if self.per_value == 1 else (shape[0], self.stored.size // shape[0] * self.per_value)

    def read(self, start: int, stop: int) -> Array:
        """Quantized values get a half added, since a zero counts as missing."""
        values = self.stored.read(start // self.per_value, -(-stop // self.per_value))
        if self.per_value > 1:
            values = unpacked(values, 8 // self.per_value)[start % self.per_value :][: stop - start]
        return values if self.stored.is_float else values.astype(np.float32) + np.float32(0.5)

    def corner(self, last: bool) -> Array:
        """The first or last rows and columns along its two longest axes, which a transposed copy has too."""
        shape = self.shape
        longest = sorted(sorted(range(len(shape)), key=shape.__getitem__)[-2:])
        ends = slice(-LINE_VALUES, None) if last else slice(LINE_VALUES)
        rows, columns = (np.array(range(shape[axis])[ends]) * math.prod(shape[axis + 1 :]) for axis in longest)
        first, stop = int(rows[0] + columns[0]), int(rows[-1] + columns[-1]) + 1
        if stop - first <= RUN_VALUES:
            return np.asarray(self.read(first, stop)[np.add.outer(rows, columns) - first])
        starts = (rows + columns[0]).tolist()
        return np.array([self.read(at, at + int(np.ptp(columns)) + 1)[columns - columns[0]] for at in starts])

    def first_lines(self) -> list[Array]:
        """Its first values, those of its transpose, and the first row and column of its corner."""
        if self.stored.is_vector:
            return [self.read(0, LINE_VALUES)]
        corner = self.corner(last=False)
        return [self.read(0, LINE_VALUES), corner.T.flat[:LINE_VALUES], corner[0].copy(), corner[:, 0].copy()]

    def searched_lines(self) -> Lines:
        first = self.corner(last=False)
        if max(first.shape) <= 2 * SEARCHED_LINES:
            return Lines.of([*first, *first.T])
        last = first if max(self.shape) <= LINE_VALUES else self.corner(last=True)
        some = SEARCHED_LINES
        return Lines.of([*first[:some], *first.T[:some], *last[-some:], *last.T[-some:]])


class Lines(NamedTuple):
    """Each row of `values` has mean 0 and length 1, and is padded with zeros."""

    values: Array
    least: Array  # the correlation with each that chance does not explain

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, lines: list[Array]) -> Lines:
        """Zeros and a mask's fills count as missing: they stay where they were under fresh values too."""
        values = np.zeros((len(lines), max(map(len, lines))), np.float32)
        for row, line in zip(values, lines, strict=True):
            row[: len(line)] = line
        is_apart = ~((values > -MASK_DEPTH) & (values < -MASK_DEPTH / 2)).any(axis=1, keepdims=True)
        present = np.isfinite(values) & (values != 0) & ~((values <= -MASK_DEPTH) & is_apart)
        values[~present] = 0
        counts = present.sum(axis=1, keepdims=True, dtype=np.float32)
        for limit in (CLIPPED_DEVIATIONS / np.sqrt(counts), 1):
            values = (values - values.sum(axis=1, keepdims=True) / counts) * present
            values = (values / np.linalg.norm(values, axis=1, keepdims=True)).clip(-limit, limit)
        # A line of one value has only rounding left. Fisher's z of n independent pairs has the variance 1 / (n - 3).
        telling = (counts >= MIN_LINE_VALUES) & (abs(values.sum(axis=1, keepdims=True)) < 1)
        return cls(
            np.nan_to_num(values), np.where(telling, np.tanh(MIN_DEVIATIONS / np.sqrt(counts - 3)), np.inf)[:, 0]
        )

    def correlated(self, other: Lines) -> Array:
        width = min(self.values.shape[1], other.values.shape[1])
        products = abs(self.values[:, :width] @ other.values[:, :width].T)
        return np.asarray((products > self.least[:, None]) & (products > other.least))
