"""The real values of a fresh tensor, in blocks that depend only on its key and their place."""

import math
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from onnxinit.draw.samplers import SAMPLERS, Floats, gaussian, stream

BLOCK_VALUES = 1 << 17  # half a megabyte, which stays in a core's cache. Changing it changes every draw.
BAND_VALUES = 1 << 21  # what a worker holds of a matrix that is also stored transposed
LARGE_MATRIX_VALUES = 1 << 24  # Larger ones are factored one at a time, and smaller ones one on each core.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Draw:
    """Independent values around a mean. With no spread it is a fill."""

    mean: float = 0
    std: float = 0
    rnd_type: str = "gaussian"
    key: str = ""

    def block_values(self, size: int) -> int:
        """The length of every block but the last."""
        return BLOCK_VALUES

    def block(self, index: int, count: int) -> Floats:
        return self._sample(str(index), count)

    def turnable(self, shape: tuple[int, ...]) -> "Draw":
        """Return one for a matrix of this shape whose transpose can be drawn too."""
        return Tiled(self.mean, self.std, self.rnd_type, self.key, (shape[0], shape[1])) if self.std else self

    def turned(self) -> "Draw":
        """Return the transpose of one that is turnable."""
        return self

    def _sample(self, part: str, count: int) -> Floats:
        values = SAMPLERS[self.rnd_type](stream(f"{self.key}/{part}"), count, self.std)
        if self.mean:
            values += np.float32(self.mean)
        return values


@dataclass(frozen=True)
class Tiled(Draw):
    """A matrix drawn in tiles, so that it and its transpose can each be streamed row by row."""

    shape: tuple[int, int] = (0, 0)
    transposed: bool = False

    def turned(self) -> Draw:
        return replace(self, transposed=not self.transposed)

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


@dataclass(frozen=True)
class Orthogonal(Draw):
    """A stack of matrices with orthogonal rows or columns, uniform over all such (Mezzadri 2007, math-ph/0609050)."""

    shape: tuple[int, ...] = ()  # of one matrix of the stack, as stored
    out_axis: int = 0
    transposed: bool = False  # the transpose of the matrix with this key and shape

    def turnable(self, shape: tuple[int, ...]) -> Draw:
        return self

    def turned(self) -> Draw:
        return replace(self, transposed=not self.transposed)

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
            q, r = np.linalg.qr(gaussian(stream(f"{self.key}/{index}"), long * short, 1).reshape(long, short))
        q *= np.copysign(np.float32(self.std * math.sqrt(long)), np.diagonal(r))
        matrix: Floats = np.moveaxis((q if rows >= columns else q.T).reshape(rows, *rest), 0, self.out_axis)
        return matrix.T if self.transposed else matrix


def reproducibly(rnd_type: str) -> AbstractContextManager[object]:
    """Draw inside this. LAPACK's last bits depend on its thread count, so each matrix gets one thread."""
    if rnd_type != "orthogonal":
        return nullcontext()
    from threadpoolctl import threadpool_limits

    limits: AbstractContextManager[object] = threadpool_limits(1)
    return limits
