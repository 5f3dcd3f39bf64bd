"""The real values of a fresh tensor, in blocks that depend only on its key and their place."""

import math
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.random import SFC64
from numpy.typing import NDArray

from onnxinit.draw import quantiles
from onnxinit.draw.overlays import Along, ChannelAffine, Sparse
from onnxinit.draw.samplers import SAMPLERS, Floats, gaussian, stream

BLOCK_VALUES = 1 << 17  # half a megabyte, which stays in a core's cache. Changing it changes every draw.
BAND_VALUES = 1 << 21  # what a worker holds of a matrix that is also stored transposed
PANEL_ROWS = 64  # Products of this size run at full speed, and their factors cost little.
LARGE_MATRIX_VALUES = 1 << 24  # Larger ones are factored one at a time, and smaller ones one on each core.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True, eq=False)
class Draw:
    """Independent values around a mean. With a std of 0 it is a fill."""

    mean: float = 0
    std: float = 0
    rnd_type: str = "gaussian"
    key: str = ""
    _: KW_ONLY
    period: int = 0  # It repeats a block of so many values.
    affines: tuple[ChannelAffine, ...] = ()  # laid over the values, in order
    sparse: Sparse | None = None
    lanes: int = 0  # It picks rows of so many quantiles, which suit a narrow type.

    @property
    def is_fill(self) -> bool:
        return not self.std and not self.affines

    @property
    def picks_rows(self) -> bool:
        """Whether its blocks are rows of quantiles and nothing more, which can then be encoded ahead."""
        return type(self) is Draw and bool(self.lanes and self.std) and not (self.period or self.affines or self.sparse)

    def narrowed(self, size: int, bits: int) -> Draw:
        """Return one that suits a tensor of this size and width. A small one would not repay a table."""
        return replace(self, lanes=quantiles.lanes_for(bits)) if size >= BLOCK_VALUES else self

    @property
    def envelope(self) -> Draw:
        """Plain values that are as large as those of its largest channel, for a quantizer to make room for."""
        mean, std = self.mean, self.std * (self.sparse.gain if self.sparse else 1)
        for affines in self.affines:
            mean, std = (0, affines.sizes(math.hypot(mean, std)).max()) if std else (affines.sizes(mean).max(), 0)
        return Draw(float(mean), float(std), self.rnd_type)

    def moments(self) -> tuple[float, float]:
        """The mean and the std of the whole tensor. Padding rows do not count."""
        mean, std = self.mean, self.std
        for affines in (
            each for each in self.affines if each.shifts or (each.gains.values**2 != each.gains.values).any()
        ):
            square = np.mean(affines.sizes(math.hypot(mean, std)) ** 2)
            mean = mean * affines.gains.values.mean() + (
                affines.shifts.values.mean() if affines.shifts and not affines.weights else 0
            )
            std = math.sqrt(max(square - mean**2, 0))
        return float(mean), float(std)

    def values(self, index: int, start: int, count: int) -> Floats:
        """Return the block with this index, which starts at that place in the tensor."""
        if not self.std:
            values = np.full(count, self.mean, np.float32)
        elif self.period:
            values = self._repeated(start, count)
        else:
            values = self.block(index, count)
        if self.sparse:
            values *= np.float32(self.sparse.gain)
        for affines in self.affines:
            affines.apply(values, start)
        if self.sparse:
            values[~self.sparse.mask(self.key, self._places(start, count))] = 0
        return values

    def _places(self, start: int, count: int) -> NDArray[np.int64]:
        """Where each value of a run lies in the tensor that this one repeats."""
        return np.arange(start, start + count)

    def _repeated(self, start: int, count: int) -> Floats:
        return Along(self._period_block()).over(start, count)

    def _period_block(self) -> Floats:
        """It is centred. Every long row holds it many times, so all rows would share any sum that it has."""
        block = self._sample("period", self.period)
        block -= np.float32(block.mean(dtype=np.float64) - self.mean)
        return block

    def block_values(self, size: int) -> int:
        """The length of every block but the last."""
        # Rows of quantiles fill as many bytes as float32 does. A pattern of zeros takes too much memory for that.
        return BLOCK_VALUES * 2 * self.lanes if self.lanes and not self.sparse else BLOCK_VALUES

    def block(self, index: int, count: int) -> Floats:
        return self._sample(str(index), count)

    def transposable(self, shape: tuple[int, ...]) -> Draw:
        """Return one for a matrix of this shape whose transpose can be drawn too."""
        return Tiled(**vars(self), shape=(shape[0], shape[1]))

    def transpose(self) -> Draw:
        """Return the transpose of one that is turnable."""
        return self

    def rows(self, index: int, count: int) -> NDArray[np.uint16]:
        """Return the rows of quantiles that make the block with this index."""
        return quantiles.pick_rows(self._bits(str(index)), count, self.lanes)

    def _bits(self, part: str) -> SFC64:
        return stream(f"{self.key}/{part}")

    def _sample(self, part: str, count: int) -> Floats:
        if self.lanes:
            values = quantiles.sample(self._bits(part), count, self.std, self.rnd_type, self.lanes)
        else:
            values = SAMPLERS[self.rnd_type](self._bits(part), count, self.std)
        if self.mean:
            values += np.float32(self.mean)
        return values


@dataclass(frozen=True, eq=False)
class _Transposable(Draw):
    shape: tuple[int, ...] = ()
    transposed: bool = False  # the transpose of the matrix with this key and shape

    def transposable(self, shape: tuple[int, ...]) -> Draw:
        return self

    def transpose(self) -> Draw:
        affines = tuple(each.transpose(math.prod(self.shape)) for each in self.affines)
        return replace(self, transposed=not self.transposed, affines=affines)

    def _places(self, start: int, count: int) -> NDArray[np.int64]:
        places = super()._places(start, count)
        return places % self.shape[0] * self.shape[1] + places // self.shape[0] if self.transposed else places

    def _repeated(self, start: int, count: int) -> Floats:
        return self._period_block()[self._places(start, count) % self.period]


@dataclass(frozen=True, eq=False)
class Tiled(_Transposable):
    """A matrix drawn in tiles, so that it and its transpose can each be streamed row by row."""

    def _tile(self) -> tuple[int, int]:
        rows, columns = (max(8, BAND_VALUES // max(other, 1) // 8 * 8) for other in self.shape[::-1])
        return rows, columns

    def block_values(self, size: int) -> int:
        return self._tile()[self.transposed] * self.shape[not self.transposed]

    def block(self, index: int, count: int) -> Floats:
        length, step = self.shape[not self.transposed], self._tile()[not self.transposed]
        band = np.empty((count // length, length), np.float32)
        for other, start in enumerate(range(0, length, step)):
            part = band[:, start : start + step]
            tile, place = (part.T, f"{other},{index}") if self.transposed else (part, f"{index},{other}")
            tile[...] = self._sample(place, tile.size).reshape(tile.shape)
        return band.ravel()


@dataclass(frozen=True, eq=False)
class Orthogonal(_Transposable):
    """A stack of matrices with orthogonal rows or columns, uniform over all such (Mezzadri 2007, math-ph/0609050)."""

    out_axis: int = 0  # in `shape`, which is that of one matrix of the stack, as stored

    def block_values(self, size: int) -> int:
        each = math.prod(self.shape)
        return size if each % 8 else each  # Packed types need blocks of whole bytes.

    def block(self, index: int, count: int) -> Floats:
        matrices = [self._matrix(index + offset) for offset in range(count // math.prod(self.shape))]
        return np.concatenate(matrices, axis=None, dtype=np.float32)

    def _matrix(self, index: int) -> Floats:
        rest = list(self.shape)
        rows, columns = rest.pop(self.out_axis), math.prod(rest)
        long, short = max(rows, columns), min(rows, columns)
        with _ONE_AT_A_TIME if rows * columns > LARGE_MATRIX_VALUES else nullcontext():
            q = gaussian(stream(f"{self.key}/{index}"), long * short, 1).reshape(short, long)
            _orthonormalize_rows(q)
        q *= np.float32(self.std * math.sqrt(long))
        matrix: Floats = np.moveaxis((q.T if rows >= columns else q).reshape(rows, *rest), 0, self.out_axis)
        return matrix.T if self.transposed else matrix


def _orthonormalize_rows(matrix: Floats) -> None:
    """Gram-Schmidt, a panel of rows at a time. It is QR with a positive diagonal, in float32 products.

    NumPy's own QR computes in float64 and takes several times as long. Random rows are far from dependent until they
    fill half of their space. From there on, a second pass removes what rounding has left of the earlier rows.
    """
    for start in range(0, len(matrix), PANEL_ROWS):
        done, panel = matrix[:start], matrix[start : start + PANEL_ROWS]
        is_crowded = 2 * (start + len(panel)) > matrix.shape[1]
        for _ in range(2 if is_crowded else 1):
            panel -= (panel @ done.T) @ done
            wide = panel.astype(np.float64)
            panel[:] = np.linalg.inv(np.linalg.cholesky(wide @ wide.T)).astype(np.float32) @ panel


def reproducibly(rnd_type: str) -> AbstractContextManager[object]:
    """Draw inside this. LAPACK's last bits depend on its thread count, so each matrix gets one thread."""
    if rnd_type != "orthogonal":
        return nullcontext()
    from threadpoolctl import threadpool_limits

    limits: AbstractContextManager[object] = threadpool_limits(1)
    return limits
