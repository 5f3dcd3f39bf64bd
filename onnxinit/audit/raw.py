"""Look for a tensor's bytes anywhere in a file, parts that the model does not point at included."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

import ml_dtypes
import numpy as np

from onnxinit.graph.stored import Array, Stored
from onnxinit.storage.payloads import FileRange, chunk_numbers

WORD = 8  # files are scanned in aligned words, so a needle is listed at each of this many shifts
NEEDLE_BYTES, MIN_NEEDLE_BYTES, NEEDLE_SAMPLE_VALUES = 32, 2 * WORD, 1024
TABLE_BITS = 22
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / phi, for Fibonacci hashing
FLOAT_TYPES = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)  # of checkpoints


class Needles[Owner: Hashable]:
    """Short runs of bytes from tensors. Add all of them before the first search."""

    def __init__(self) -> None:
        self._by_word: dict[int, list[tuple[int, bytes, Owner]]] = defaultdict(list)

    def add(self, owner: Owner, stored: Stored, as_in_a_checkpoint: bool = False) -> None:
        """From its start, its middle and its end. A checkpoint may hold it transposed, or in another float type."""
        if stored.bits < 8 or stored.is_text:
            return
        starts = {0, stored.size // 2, max(stored.size - NEEDLE_SAMPLE_VALUES, 0)}
        runs = [stored.read(start, start + NEEDLE_SAMPLE_VALUES) for start in starts]
        if as_in_a_checkpoint:  # In any order of the axes, the values along one of them are neighbours.
            runs += [_first_line(stored, axis) for axis in range(len(stored.shape) - 1)]
        if as_in_a_checkpoint and stored.is_float and stored.bits >= 16:
            with np.errstate(over="ignore"):
                runs = [run.astype(np.float64).astype(dtype) for run in runs for dtype in FLOAT_TYPES]
        for needle in filter(None, map(_varied_bytes, runs)):
            for shift in range(WORD):
                self._by_word[int.from_bytes(needle[shift : shift + WORD], "little")].append((shift, needle, owner))

    @cached_property
    def _tables(self) -> tuple[Array, Array]:
        """The listed words, and a quick filter for them."""
        listed, table = np.sort(np.fromiter(self._by_word, np.uint64)), np.zeros(1 << TABLE_BITS, bool)
        table[_hashed(listed)] = True
        return listed, table

    def found_in(self, chunks: Iterable[bytes]) -> set[Owner]:
        found, data = set[Owner](), b""
        for chunk in chunks if self._by_word else ():
            listed, table = self._tables
            data = data[-NEEDLE_BYTES:] + chunk
            words = np.frombuffer(data, "<u8", len(data) // WORD)
            hits = np.flatnonzero(table[_hashed(words)])
            hits = hits[listed.take(listed.searchsorted(words[hits]), mode="clip") == words[hits]]
            for hit, word in zip(hits.tolist(), words[hits].tolist(), strict=True):
                for shift, needle, owner in self._by_word[word]:
                    if hit * WORD >= shift and data.startswith(needle, hit * WORD - shift):
                        found.add(owner)
        return found


def _first_line(stored: Stored, axis: int) -> Array:
    stride = math.prod(stored.shape[axis + 1 :])
    starts = range(0, min(stored.shape[axis], NEEDLE_BYTES) * stride, stride)
    return np.concatenate([stored.read(start, start + 1) for start in starts])


def _hashed(words: Array) -> Array:
    return words * GOLDEN >> np.uint64(64 - TABLE_BITS)


def _varied_bytes(run: Array) -> bytes | None:
    data = run.tobytes()
    if len(set(data)) <= WORD:
        return None
    for offset in range(0, len(data) - MIN_NEEDLE_BYTES + 1, 4):
        needle = data[offset : offset + NEEDLE_BYTES]
        if len(set(needle)) > WORD and all(len(set(needle[at : at + WORD])) > 3 for at in range(WORD)):
            return needle
    return None


def chunks_of(path: Path) -> Iterator[bytes]:
    file = FileRange(path, 0, path.stat().st_size)
    return map(file.chunk, chunk_numbers(file))
