"""Find tensors that hold the same values as the source's, in any order and any precision, or the same words."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import ml_dtypes
import numpy as np

from onnxinit.audit.raw import GOLDEN
from onnxinit.graph.stored import Stored

MIN_ROUNDED_VALUES = 8  # Fewer could agree by chance once rounded.
MIN_NAMELESS_BYTES = 4  # Fewer could agree by chance among a model's constants, so the name must agree too.
MIN_SHARED_WORDS = 0.5  # of a vocabulary
_HALVES = (np.float16, ml_dtypes.bfloat16)


def find_copies(wanted: list[Stored], others: list[Stored]) -> Iterator[tuple[Stored, Stored]]:
    """Yield each wanted tensor with another that has its values."""
    yield from _same_words([each for each in wanted if each.is_text], [each for each in others if each.is_text])
    by_outline = defaultdict(list)
    for stored in (each for each in wanted if not each.is_text):
        for outline in _outlines(stored):
            by_outline[outline].append(stored)
    sizes, by_content = {stored.size for stored in wanted}, dict[Hashable, list[Stored]]()
    for other in (each for each in others if each.size in sizes and not each.is_text):
        outlines = [outline for outline in _outlines(other) if outline in by_outline]
        for outline in outlines:
            # Contents are read only where outlines agree, and once.
            for stored in by_outline[outline]:
                by_content.setdefault((outline, _content(stored, outline[0])), []).append(stored)
            by_outline[outline] = []
            yield from ((stored, other) for stored in by_content.pop((outline, _content(other, outline[0])), ()))


def _same_words(wanted: list[Stored], others: list[Stored]) -> Iterator[tuple[Stored, Stored]]:
    by_word = {word: other for other in others for word in other.read().tolist()}
    for stored in wanted:
        words = set(stored.read().tolist())
        shared = sorted(words & by_word.keys())
        if len(shared) > MIN_SHARED_WORDS * len(words):
            yield stored, by_word[shared[0]]


def _outlines(stored: Stored) -> list[tuple[type | None, Hashable]]:
    """What a copy shares and is quick to find: the type to round to, if any, with the size and the extremes."""
    if stored.size < MIN_ROUNDED_VALUES:
        data = stored.read().tobytes()
        name = stored.name if len(data) < MIN_NAMELESS_BYTES or not stored.is_float else None
        return [(None, (stored.dtype, data, name))]
    if not stored.is_float or stored.bits < 16:  # Codes are too few for a mere tally to tell two tensors apart.
        return [(None, (stored.dtype, stored.size, stored.read(0, MIN_ROUNDED_VALUES).tobytes()))]
    slabs = (slab.astype(np.float32, copy=False) for slab in stored.slabs())
    ends = np.array([(slab.min(), slab.max()) for slab in slabs])
    with np.errstate(over="ignore"):
        return [(half, (stored.size, np.array([ends.min(), ends.max()]).astype(half).tobytes())) for half in _HALVES]


def _content(stored: Stored, half: type | None) -> Hashable:
    """A hash of the bytes, or a sum of hashes of the rounded values, which a shuffled copy shares."""
    if half is None:
        return tuple(hash(slab.tobytes()) for slab in stored.slabs())
    total = 0
    for slab in stored.slabs():
        with np.errstate(over="ignore"):
            hashes = (slab.astype(np.float32).astype(half).view(np.uint16) + np.uint64(1)) * GOLDEN
        total += int(((hashes ^ hashes >> np.uint64(29)) * GOLDEN).sum())
    return total % 2**64
