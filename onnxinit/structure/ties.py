"""Find tensors that an exporter stored twice, in one file or in several, the second time perhaps transposed."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from onnxinit.graph.stored import Array, Stored

BLOCK_SIDE = 4  # Trained tensors that agree in three such blocks, at both ends and in the middle, are one.
MIN_ROUNDED_VALUES = BLOCK_SIDE**2  # So many still tell tensors apart in half precision, which a copy may be in.


class Tie(NamedTuple):
    table: str  # the identity of the tensor whose draw it repeats: its key, after its file's name if there are several
    transposed: bool


class Identities(NamedTuple):
    """Tensors with one identity are one weight: they get one draw, and are kept or replaced together."""

    ties: Mapping[str, Tie] = {}  # by the key of each second copy
    prefix: str = ""  # of the file's own identities, in a model of several files

    def of(self, stored: Stored) -> Tie:
        return self.ties.get(stored.key) or Tie(self.prefix + stored.key, False)


class Ties:
    """Remembers the tensors that it has been shown, by samples of their values."""

    def __init__(self) -> None:
        self._known: dict[Hashable, str] = {}

    def add(self, identity: str, stored: Stored) -> Tie | None:
        """Return the earlier tensor that this one repeats, or else remember it."""
        marks = _marks(stored)
        tie = self._find(marks)
        if marks and not tie:
            self._known[marks[0]] = identity
        return tie

    def find(self, stored: Stored) -> Tie | None:
        return self._find(_marks(stored))

    def _find(self, marks: list[Hashable]) -> Tie | None:
        return next((Tie(self._known[mark], bool(at)) for at, mark in enumerate(marks) if mark in self._known), None)


def find_ties(tables: Iterable[Stored], weights: Iterable[Stored]) -> dict[str, Tie]:
    """Within one file, return the embedding that each of these learned tensors repeats, by key."""
    ties, matrices = Ties(), list(filter(_is_matrix, tables))
    shapes = {shape for table in matrices for shape in (table.shape, table.shape[::-1])}
    found = {table.key: ties.add(table.key, table) for table in matrices}
    found |= {stored.key: ties.find(stored) for stored in weights if stored.shape in shapes and _is_matrix(stored)}
    return {key: tie for key, tie in found.items() if tie}


def _is_matrix(stored: Stored) -> bool:
    return len(stored.shape) == 2 and stored.is_float and stored.bits >= 16 and not stored.absent


def _marks(stored: Stored) -> list[Hashable]:
    """What a copy shares, and for a matrix then what a transposed copy shares. Values all alike mark nothing."""
    if stored.absent:  # Only the name is left to go by.
        return [(stored.name, stored.shape)]
    if not stored.size or stored.dtype.kind in "Oc":
        return []
    is_matrix = len(stored.shape) == 2 and not stored.is_vector
    blocks = _blocks(stored, stored.shape if is_matrix else (1, stored.size))
    if stored.size > 1 and not np.ptp(blocks):
        return []
    with np.errstate(over="ignore"):
        blocks = blocks.astype(np.float16) if stored.is_float and stored.size >= MIN_ROUNDED_VALUES else blocks
    if not is_matrix:
        return [(stored.size, blocks.tobytes())]
    return [(stored.shape, blocks.tobytes()), (stored.shape[::-1], blocks.swapaxes(1, 2).tobytes())]


def _blocks(stored: Stored, shape: tuple[int, ...]) -> Array:
    rows, columns = shape
    height, width = min(rows, BLOCK_SIDE), min(columns, BLOCK_SIDE if rows > 1 else MIN_ROUNDED_VALUES)
    corners = [((rows - height) * half // 2, (columns - width) * half // 2) for half in range(3)]
    starts = [[(top + row) * columns + left for row in range(height)] for top, left in corners]
    return np.array([[stored.read(at, at + width).astype(np.float64) for at in block] for block in starts])
