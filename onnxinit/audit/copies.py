"""Find tensors that hold the source's values in any order and any precision, a part of them, or the same words."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

import ml_dtypes
import numpy as np

from onnxinit.audit.raw import GOLDEN
from onnxinit.constants.rebuild import MASK_DEPTH
from onnxinit.constants.round_numbers import FEW
from onnxinit.graph.stored import SLAB_VALUES, Stored

MIN_ROUNDED_VALUES = 8  # Fewer could agree by chance once rounded.
MIN_NAMELESS_BYTES = 4  # Fewer could agree by chance among a model's constants, so the name must agree too.
MIN_SHARED_WORDS = 0.5  # of a vocabulary
CHANCE_DEVIATIONS = 8  # by which the equal values of two tensors must outnumber those that chance gives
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


def find_parts(wanted: list[Stored], sources: list[Stored], others: list[Stored]) -> Iterator[tuple[Stored, Stored]]:
    """Yield each wanted tensor whose counterpart has more than a few of its values in the same places.

    The counterpart has its name, or in a renamed model its place among the `sources` of its shape.
    """
    places, by_name = _places(sources), {other.name: other for other in others}
    by_place = {place: other for other, place in _places(others).items()}
    for stored in (each for each in wanted if each.is_float and each.bits >= 16 and each.size > FEW):
        other = by_name.get(stored.name) or by_place.get(places[stored])
        if other and (other.shape, other.dtype) == (stored.shape, stored.dtype) and _share_a_part(stored, other):
            yield stored, other


def _places(tensors: list[Stored]) -> dict[Stored, Hashable]:
    seen, places = Counter[tuple[int, ...]](), dict[Stored, Hashable]()
    for stored in tensors:
        seen[stored.shape] += 1
        places[stored] = stored.shape, seen[stored.shape]
    return places


def _share_a_part(stored: Stored, other: Stored) -> bool:
    """Zeros and a mask's fills stay under fresh values too. Shifted copies show what chance gives."""
    counts = np.zeros(3, int)
    for start in range(0, stored.size, SLAB_VALUES):
        old, new = (each.read(start, start + SLAB_VALUES).view(f"u{stored.dtype.itemsize}") for each in (stored, other))
        for at, shift in enumerate((0, 1, len(old) // 3 + 1)):
            equal = old[shift:][old[shift:] == new[: len(new) - shift]].view(stored.dtype).astype(np.float32)
            counts[at] += np.count_nonzero((equal != 0) & (equal > -MASK_DEPTH))
    by_chance = counts[1:].min()  # One of the shifts may land on a value's own repeats.
    return bool(counts[0] > FEW + 2 * by_chance + CHANCE_DEVIATIONS * math.sqrt(by_chance))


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
    if not stored.is_float or stored.bits < 16:  # With so few levels, a tally tells nothing.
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
