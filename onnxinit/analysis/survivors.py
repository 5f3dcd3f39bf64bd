"""Look for a source's learned values in another model: in its tensors, and anywhere in its files."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import ml_dtypes
import numpy as np

from onnxinit.analysis.findings import NEUTRAL, Analysis
from onnxinit.analysis.graph import Graph
from onnxinit.analysis.operators import Role
from onnxinit.analysis.scalars import evident
from onnxinit.analysis.stored import Stored
from onnxinit.draw.rules import DEFAULT_SLOPE
from onnxinit.records import Survivor
from onnxinit.storage.sources import FileRange, Readable

WORD = 8  # files are scanned in aligned words, so a needle is listed at each of this many shifts
NEEDLE_BYTES, MIN_NEEDLE_BYTES, NEEDLE_SAMPLE_VALUES = 32, 2 * WORD, 1024
TABLE_BITS = 22
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / phi, for Fibonacci hashing
MIN_FINGERPRINT_VALUES = 8  # fewer could agree by chance once rounded


def telling_tensors(source: Analysis) -> list[Stored]:
    """The learned tensors whose presence would reveal something, which neutral fills and zero points do not."""
    found: dict[Stored, None] = {}
    for finding in source.findings:
        stored, role = finding.stored, finding.verdict.role
        if not finding.verdict.learned or stored.absent:
            continue
        constant = stored.constant() if stored.dtype.kind != "O" else None
        is_codes = not stored.is_float and role is not Role.OPAQUE  # One code says nothing without its scale.
        if constant is not None and (is_codes or (role is Role.CODING and evident(stored.read(0, 1))[0])):
            continue
        if constant not in (0, 1, DEFAULT_SLOPE if role is Role.SLOPE else NEUTRAL.get(role, 0)):
            found[stored] = None
    return list(found)


def find_survivors(learned: list[Stored], subject: Graph) -> list[Survivor]:
    where: dict[Stored, str] = {}
    for path in subject.model.files:
        wanted = [stored for stored in learned if stored not in where]
        where |= dict.fromkeys(_in_bytes(wanted, FileRange(path, 0, path.stat().st_size)), f"the file {path.name}")
    by_size = defaultdict(list)
    for other, *_ in subject.holdings:
        if not other.absent:
            by_size[other.size].append(other)
    moments, fingerprints = cache(_moments), cache(_fingerprints)
    for stored in (stored for stored in learned if stored not in where):
        for other in by_size[stored.size]:
            if stored.size < MIN_FINGERPRINT_VALUES or "O" in (stored.dtype.kind, other.dtype.kind):
                same = stored.dtype == other.dtype and np.array_equal(stored.read(), other.read())
            else:
                same = _alike(moments(stored), moments(other)) and bool(fingerprints(stored) & fingerprints(other))
            if same:
                where[stored] = f"the tensor {other.name}"
                break
    return [Survivor(stored.name, where[stored]) for stored in learned if stored in where]


def _needles(stored: Stored) -> Iterator[bytes]:
    """Yield a varied run of bytes from the start, the middle and the end."""
    if stored.bits < 8 or stored.dtype.kind == "O":
        return
    for start in {0, stored.size // 2, max(stored.size - NEEDLE_SAMPLE_VALUES, 0)}:
        data = stored.read(start, start + NEEDLE_SAMPLE_VALUES).tobytes()
        for offset in range(0, len(data) - MIN_NEEDLE_BYTES + 1, 4):
            needle = data[offset : offset + NEEDLE_BYTES]
            if len(set(needle)) > WORD and all(len(set(needle[at : at + WORD])) > 3 for at in range(WORD)):
                yield needle
                break


def _in_bytes(learned: list[Stored], file: Readable) -> Iterator[Stored]:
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


def _moments(stored: Stored) -> tuple[float, float]:
    slabs = (slab.real.astype(np.float64) for slab in stored.slabs())
    total, squares = np.sum([(slab.sum(), np.einsum("i,i", slab, slab)) for slab in slabs], axis=0)
    return total, math.sqrt(squares)


def _alike(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Whether the sums and norms differ by no more than rounding to bfloat16 explains."""
    tolerance = 2.0**-6 * first[1]
    return abs(first[0] - second[0]) <= tolerance + 2.0**-8 * abs(first[0]) and abs(first[1] - second[1]) <= tolerance


def _fingerprints(stored: Stored) -> set[tuple[int, int]]:
    """Sums of hashes, which a transposed copy shares, of the values rounded to each half-precision type."""
    found = set()
    for number, dtype in enumerate((np.float16, ml_dtypes.bfloat16)):
        total, levels = 0, set[int]()
        for slab in stored.slabs():
            with np.errstate(over="ignore"):
                bits = slab.real.astype(np.float32).astype(dtype).view(np.uint16)
            hashes = (bits + np.uint64(1)) * GOLDEN
            total += int(((hashes ^ hashes >> np.uint64(29)) * GOLDEN).sum())
            levels |= {int(bits.min()), int(bits.max())}
        if len(levels) > 1 or stored.constant() is not None:
            found.add((number, total % 2**64))
    return found
