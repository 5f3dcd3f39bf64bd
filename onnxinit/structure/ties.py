"""Find tensors that an exporter stored twice, in one file or in several, the second time perhaps transposed."""

from collections import Counter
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

    def _find(self, marks: list[Hashable]) -> Tie | None:
        return next((Tie(self._known[mark], bool(at)) for at, mark in enumerate(marks) if mark in self._known), None)


def find_ties(learned: Iterable[Stored]) -> dict[str, Tie]:
    """Within one file, return the earlier matrix that each of these repeats, by key."""
    alike: dict[Hashable, list[Stored]] = {}
    for stored in learned:
        if (shape := matrix_shape(stored)) and stored.is_float and stored.bits >= 16 and not stored.absent:
            alike.setdefault(frozenset(shape), []).append(stored)
    ties = Ties()
    found = {}
    for stored in (each for group in alike.values() for each in _sharing_a_first_value(group)):
        if tie := ties.add(stored.key, stored):
            found[stored.key] = tie
    return found


def matrix_shape(stored: Stored) -> tuple[int, ...] | None:
    """Its two axes that are longer than 1, if it has just two."""
    shape = tuple(size for size in stored.shape if size != 1)
    return shape if len(shape) == 2 and stored.size else None


def _sharing_a_first_value(group: list[Stored]) -> list[Stored]:
    """A copy starts as its original does, transposed too. That takes one read, and rules out nearly every weight."""
    if len(group) < 2:
        return []
    with np.errstate(over="ignore"):
        firsts = [stored.read(0, 1).astype(np.float16).tobytes() for stored in group]
    counts = Counter(firsts)
    return [stored for stored, first in zip(group, firsts, strict=True) if counts[first] > 1]


def _marks(stored: Stored) -> list[Hashable]:
    """What a copy shares, and for a matrix then what a transposed copy shares. Values all alike mark nothing."""
    if stored.absent:  # Only the name is left to go by.
        return [(stored.name, stored.shape)]
    if not stored.size or stored.dtype.kind in "Oc":
        return []
    shape = matrix_shape(stored)
    blocks = _blocks(stored, shape or (1, stored.size))
    if stored.size > 1 and not np.ptp(blocks):
        return []
    with np.errstate(over="ignore"):
        blocks = blocks.astype(np.float16) if stored.is_float and stored.size >= MIN_ROUNDED_VALUES else blocks
    if not shape:
        return [(stored.size, blocks.tobytes())]
    return [(shape, blocks.tobytes()), (shape[::-1], blocks.swapaxes(1, 2).tobytes())]


def _blocks(stored: Stored, shape: tuple[int, ...]) -> Array:
    rows, columns = shape
    height, width = min(rows, BLOCK_SIDE), min(columns, BLOCK_SIDE if rows > 1 else MIN_ROUNDED_VALUES)
    corners = [((rows - height) * half // 2, (columns - width) * half // 2) for half in range(3)]
    starts = [[(top + row) * columns + left for row in range(height)] for top, left in corners]
    return np.array([[stored.read(at, at + width).astype(np.float64) for at in block] for block in starts])
