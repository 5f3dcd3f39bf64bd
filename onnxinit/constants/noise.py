"""One general test of whether values are noise, as trained and random ones are.

It does not bound what a table reveals, so it keeps nothing. It spares nearly every weight the work of rebuilding, and
says which of the replaced values may have been constants.
"""

import math
import zlib
from functools import lru_cache
from itertools import pairwise

import numpy as np

from onnxinit.constants.rebuild import MAX_LUCK, distinct_part, without_broadcast
from onnxinit.constants.round_numbers import (
    ALONE,
    FEW,
    SINGLE_EPS,
    Array,
    Precision,
    chance,
    chance_with_roots,
    distinct,
)

FIT = 0.01  # how closely four neighbours must lie on a curve. One run of noise in fifty does.
LOOSE_FIT = 0.05  # the most that rounding excuses
MANY_RUNS = 200  # enough to rule out luck at the loose fit
MAX_RUNS = 4096  # enough to tell the share of those that fit to within 1%
MIN_SHARE = 0.3  # of the runs. The rest may be corners, or waves too fast for their axis.
MIN_SAVED_BYTES = 10  # Compressing noise saves a few by chance.
SMALL = 64  # values, too few to show an order
RECURRENCE_TERMS = 8  # A windowed wave is three sinusoids, which take six terms, and an offset takes one.
MIN_RECURRING_VALUES = 3 * RECURRENCE_TERMS  # so that there are twice as many equations as terms
RECURRENCE_FIT = 100 * SINGLE_EPS  # Noise misses by a tenth or so.


def is_noise_at_a_glance(run: list[float], width: int) -> bool:
    """Whether a few dozen neighbours, from rows of this width, rule out patterns and curves. It is plain Python."""
    filled = [value for value in run if value]
    if len(filled) < FEW or 2 * len(set(filled)) <= len(filled) or 1 - LOOSE_FIT < max(map(abs, filled)) <= 1:
        return False  # The last is a wave's amplitude, whose fast columns look like noise.
    lines = [(run[: 2 * FEW], 1), (run[-2 * FEW :], 1), (run[-4 * FEW :: 2], 1)]
    if len(filled) < len(run):
        lines.append((filled[-2 * FEW :], 1))
    if 1 < width <= 2 * FEW:
        lines.append((run[-3 * width - 2 * FEW :], width))
    for line, lag in lines:
        fours = zip(line, line[lag:], line[2 * lag :], line[3 * lag :], strict=False)
        if sum(abs(b * (b + d) - c * (a + c)) < LOOSE_FIT * abs(b * (a - c)) for a, b, c, d in fours) >= FEW:
            return False
        if sum((b > a) != (c > b) for (a, b), (_, c) in pairwise(pairwise(line))) <= 1:
            return False
    return True


@np.errstate(all="ignore")
def is_noise(values: Array, precision: Precision) -> bool:
    """Values are not noise if they lie on curves or on a circle, or are plain numbers in a regular order."""
    table = distinct_part(values).astype(np.float64)
    sizes, first = _first_occurrences(abs(table).ravel())
    if (
        _size_once(table, len(sizes)) <= FEW
        or _lie_on_curves(table, first, precision)
        or _lie_on_a_circle(sizes, precision)
    ):
        return False
    sample = sizes[sizes != 0][:: len(sizes) // SMALL + 1]
    odds = chance_with_roots(sample, precision.error(sample))
    if not precision.is_exact and table.size <= SMALL and odds.max(initial=0) <= ALONE and odds.prod() <= MAX_LUCK:
        return False
    plain = len(sizes) <= FEW or not precision.eps or np.mean(odds <= ALONE) > 0.5
    return not (plain and _compresses(table))


def _first_occurrences(values: Array) -> tuple[Array, Array]:
    """As `np.unique` with `return_index`, whose stable sort takes five times as long."""
    order = np.argsort(values)
    ordered = values[order]
    is_start = np.append(True, (ordered[1:] != ordered[:-1]) & ~np.isnan(ordered[:-1]))
    starts = np.flatnonzero(is_start)
    return ordered[starts], np.minimum.reduceat(order, starts)


def hints_at_formula(values: Array, precision: Precision) -> bool:
    """Whether it is mirrored, tiled or a recurrence, or many values are round or recur too often for chance."""
    sizes = abs(without_broadcast(values)).astype(np.float64).ravel()
    sizes = sizes[sizes != 0]
    levels = distinct(sizes)
    sample = levels[:: len(levels) // SMALL + 1]
    round_count = np.count_nonzero(chance(sample, precision.error(sample)) <= ALONE)
    are_round = round_count > MIN_SHARE * len(sample) and round_count >= min(2, len(sample))  # One may be luck.
    recur = 0 < precision.eps <= SINGLE_EPS and FEW < len(levels) <= (1 - MIN_SHARE) * len(sizes)
    table = without_broadcast(values)
    is_square = table.ndim == 2 and len(table) == table.shape[1]
    mirrors = np.array_equal(table, np.flip(table)) or (is_square and np.array_equal(table, table.T))
    is_repeated = len(levels) > 2 and (mirrors or table.size < values.size)
    return bool(recur or are_round or is_repeated or _follows_a_recurrence(values))


def _follows_a_recurrence(values: Array) -> bool:
    """Whether each value of a row is one fixed sum of the few before it, between any zeros that pad the row.

    That holds for every sum of a few sinusoids, exponentials and powers: for any part of a window, and for a wave under
    one. The shifted copies of such a row are linearly dependent.
    """
    rows = values.reshape(-1, next((size for size in reversed(values.shape) if size > 1), 1))
    row = np.trim_zeros(rows[len(rows) // 2]).astype(np.float64)
    if len(row) < MIN_RECURRING_VALUES or len(distinct(row)) <= FEW or not np.isfinite(row).all():
        return False
    shifted = np.lib.stride_tricks.sliding_window_view(row - row.mean(), RECURRENCE_TERMS)
    singular = np.linalg.svd(shifted / np.linalg.norm(shifted, axis=0), compute_uv=False)
    return bool(singular[-1] < RECURRENCE_FIT * singular[0])


def _size_once(table: Array, levels: int) -> int:
    """Its size, without a second half that repeats the first. With few levels, that may be chance."""
    halves = (np.array_split(table, 2, axis) for axis in range(table.ndim) if levels > FEW // 2)
    return table.size >> sum(np.array_equal(first, second) for first, second in halves)


def _lie_on_curves(table: Array, first: Array, precision: Precision) -> bool:
    """Ramps, powers and waves have b (b + d) = c (a + c) for any four neighbours, or steps that grow by a ratio.

    Only a value's first occurrence counts, since a gathered or tiled table of noise repeats its runs.
    """
    flat = table.ravel()
    is_new = np.zeros(flat.size, bool)
    is_new[first] = True
    first = first[:: len(first) // MAX_RUNS + 1]  # They are in the order of their values, so these lie all over.
    for axis, length in enumerate(table.shape):
        stride = math.prod(table.shape[axis + 1 :])
        places = first // stride % length
        for lag in (lag for lag in (1, 2) if length > 3 * lag):
            step = lag * stride
            at = first[(lag <= places) & (places < length - 2 * lag)]  # where each run has its second value
            at = at[is_new[at + step] & (flat[at - step] != 0) & (flat[at + 2 * step] != 0)]
            a, b, c, d = (flat[at + offset * step] for offset in (-1, 0, 1, 2))
            # Rounding excuses a miss. In a coarse type it would excuse noise too, so there it has a limit.
            span = (abs(a - b) + abs(c - d)) / 2
            most = np.inf if precision.eps == SINGLE_EPS else LOOSE_FIT if len(a) > MANY_RUNS else FIT
            fit = (8 * precision.error(b) / span).clip(FIT, most)
            wave = abs(b * (b + d) - c * (a + c)) < fit * span * (abs(b) + abs(c)) / 2
            ratio = abs((c - b) ** 2 - (b - a) * (d - c)) < fit * (c - b) ** 2
            hits = np.count_nonzero(wave | ratio)
            if hits >= max(MIN_SHARE * len(a), min(len(a), FEW + 2), FEW - 2):
                return True
    return False


def _lie_on_a_circle(sizes: Array, precision: Precision) -> bool:
    """Sines and cosines of the same angles, however those are arranged, pair up to one sum of squares."""
    squares, noise = sizes**2, 8 * sizes[-1] * precision.error(sizes[-1])
    partners = np.searchsorted(squares, squares[-1] - squares - noise).clip(0, len(sizes) - 1)
    paired = abs(squares + squares[partners] - squares[-1]) <= noise
    return bool(len(sizes) > FEW and paired.all() and noise * len(sizes) < LOOSE_FIT * squares[-1])


def _compresses(table: Array) -> bool:
    """Whether the order takes under half the bytes of a shuffled one, read along either end's axis."""
    levels, ranks = np.unique(table, return_inverse=True)
    ranks = ranks.reshape(table.shape).astype(np.uint8 if len(levels) <= 256 else np.uint32)

    overhead = len(zlib.compress(bytes(ranks.nbytes)))

    def cost(quantized: Array) -> int:
        return len(zlib.compress(quantized.tobytes())) - overhead

    shuffled = cost(ranks.ravel()[_shuffled_places(ranks.size)])
    orders = (order for run in (ranks.ravel(), ranks.T.ravel()) for order in (run, np.diff(run, prepend=run[:1])))
    return any(cost(order) <= min(shuffled / 2, shuffled - MIN_SAVED_BYTES) for order in orders)


@lru_cache(maxsize=FEW)  # The blocks of a model's tensors have few sizes.
def _shuffled_places(count: int) -> Array:
    return np.random.default_rng(0).permutation(count)
