"""Find tensors that were made from the source's: rescaled, folded, transposed, quantized, pruned, cut or blurred.

All of those leave some rows or columns correlated with the source's, and fresh values never are.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from onnxinit.audit.lines import MIN_LINE_VALUES, Lines, Tensor
from onnxinit.graph.stored import Array, Stored

WINDOW = 512  # tensors that are compared with each other at a time, which keeps the work linear
NEIGHBOURS = 2  # on each side, by place in the model, whose rows are searched where no name agrees
Pairs = Iterator[tuple[Stored, Stored]]


def find_derived(wanted: list[Stored], others: list[Stored], packing: Mapping[Stored, int]) -> Pairs:
    """Yield wanted tensors with others that correlate with them. `packing` has the values in each element."""
    ours, theirs = (
        [Tensor(each, packing.get(each, 1)) for each in side if _has_lines(each)] for side in (wanted, others)
    )
    if ours and theirs:
        yield from _aligned(ours, theirs)
        yield from _displaced(*([each for each in side if not each.stored.is_vector] for side in (ours, theirs)))


def correlate_beyond_statistics(stored: Stored, other: Stored, packing: Mapping[Stored, int]) -> bool:
    """Whether two matrices still correlate without their rows' and columns' means, which a stand-in may share."""
    if other.is_vector:
        return False
    sides = []
    for tensor in (Tensor(each, packing.get(each, 1)) for each in (stored, other)):
        corners = [_without_means(tensor.corner(last).astype(np.float32)) for last in (False, True)]
        sides.append(Lines.of([line for corner in corners for line in (*corner, *corner.T)]))
    return bool(sides[0].correlated(sides[1]).any())


@np.errstate(all="ignore")
def _without_means(corner: Array) -> Array:
    """Only signs, since the channels' stds are shared too."""
    corner = np.nan_to_num(corner, posinf=0, neginf=0)
    return np.asarray(np.sign(corner - np.median(corner, axis=0)))


def _has_lines(stored: Stored) -> bool:
    return stored.size >= MIN_LINE_VALUES and stored.dtype.kind not in "Oc"


def _aligned(wanted: list[Tensor], others: list[Tensor]) -> Pairs:
    """Compare the first lines of each tensor with those of all that are near it in the model, or have its name."""
    ours, theirs = ([each.first_lines() for each in side] for side in (wanted, others))
    named = {other.stored.name: at for at, other in enumerate(others)}
    for start in range(0, len(wanted), WINDOW):
        part, middle = range(start, min(start + WINDOW, len(wanted))), start * len(others) // len(wanted)
        window = range(max(middle - WINDOW, 0), min(middle + 2 * WINDOW, len(others)))
        near = sorted({*window, *(named.get(wanted[at].stored.name, middle) for at in part)})
        (left, owners), (right, partners) = _stacked(ours, part), _stacked(theirs, near)
        for row, column in zip(*np.nonzero(left.correlated(right)), strict=True):
            yield wanted[owners[row]].stored, others[partners[column]].stored


def _stacked(lines: list[list[Array]], places: Sequence[int]) -> tuple[Lines, list[int]]:
    return Lines.of([line for at in places for line in lines[at]]), [at for at in places for _ in lines[at]]


def _displaced(wanted: list[Tensor], others: list[Tensor]) -> Pairs:
    """Look for a matrix's rows anywhere among those of its namesake, or else of its neighbours with a side as long."""
    searched = lru_cache(maxsize=8 * NEIGHBOURS)(Tensor.searched_lines)
    named, by_side = {other.stored.name: other for other in others}, defaultdict(list)
    for at, other in enumerate(others):
        for size in set(sorted(other.shape)[-2:]):
            by_side[size].append(at)
    for at, tensor in enumerate(wanted):
        near = set()
        for group in (by_side[size] for size in sorted(tensor.shape)[-2:]):
            middle = bisect_left(group, at * len(others) // len(wanted))
            near.update(group[max(middle - NEIGHBOURS, 0) : middle + NEIGHBOURS])
        namesake = named.get(tensor.stored.name)
        for other in [namesake] if namesake else [others[place] for place in sorted(near)]:
            if searched(tensor).correlated(searched(other)).any():
                yield tensor.stored, other.stored
