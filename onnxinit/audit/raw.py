"""Look for a tensor's bytes anywhere in a file, parts that the model does not point at included."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from onnxinit.graph.stored import Stored
from onnxinit.storage.sources import Readable

WORD = 8  # files are scanned in aligned words, so a needle is listed at each of this many shifts
NEEDLE_BYTES, MIN_NEEDLE_BYTES, NEEDLE_SAMPLE_VALUES = 32, 2 * WORD, 1024
TABLE_BITS = 22
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / phi, for Fibonacci hashing


def _needles(stored: Stored) -> Iterator[bytes]:
    """Yield a varied run of bytes from the start, the middle and the end."""
    if stored.bits < 8 or stored.is_text:
        return
    for start in {0, stored.size // 2, max(stored.size - NEEDLE_SAMPLE_VALUES, 0)}:
        data = stored.read(start, start + NEEDLE_SAMPLE_VALUES).tobytes()
        for offset in range(0, len(data) - MIN_NEEDLE_BYTES + 1, 4):
            needle = data[offset : offset + NEEDLE_BYTES]
            if len(set(needle)) > WORD and all(len(set(needle[at : at + WORD])) > 3 for at in range(WORD)):
                yield needle
                break


def in_bytes(learned: list[Stored], file: Readable) -> Iterator[Stored]:
    keys: dict[int, list[tuple[int, bytes, Stored]]] = defaultdict(list)
    for stored in learned:
        for needle in _needles(stored):
            for shift in range(WORD):
                keys[int.from_bytes(needle[shift : shift + WORD], "little")].append((shift, needle, stored))
    listed = np.fromiter(keys, np.uint64)
    table = np.zeros(1 << TABLE_BITS, bool)
    table[listed * GOLDEN >> np.uint64(64 - TABLE_BITS)] = True
    for start in range(0, file.nbytes, file.chunk_bytes) if keys else ():
        data = file.chunk(start // file.chunk_bytes)
        words = np.frombuffer(data, "<u8", len(data) // WORD)
        hits = np.flatnonzero(table[words * GOLDEN >> np.uint64(64 - TABLE_BITS)])
        for hit, word in zip(hits.tolist(), words[hits].tolist(), strict=True):
            for shift, needle, stored in keys.get(word, ()):
                at = start + hit * WORD - shift
                if 0 <= at <= file.nbytes - len(needle) and file.read(at, at + len(needle)) == needle:
                    yield stored
