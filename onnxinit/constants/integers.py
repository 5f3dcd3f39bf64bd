"""Rebuild whole numbers that repeat or count up: masks, grids, permutations and tables of indices.

Each round subtracts from the sequence a shifted copy of itself, which cancels a period or a ramp. What is left is
where it is not zero, and with what value: two shorter sequences, which get the same treatment.
"""

from itertools import product

import numpy as np

from onnxinit.constants.round_numbers import Array

MAX_LOOSE = 12  # numbers in one sequence that show no pattern, such as the widths of T5's logarithmic buckets
SHORT_LAGS = (1, 2, 3, 4)
STRIDE = 2  # of the queries of an attention that also downsamples
MAX_SEARCHED = 1 << 16  # A longer sequence is first shortened along its axes, which is cheaper.
MAX_SIDE = 256  # of an image whose pixels a table relates
MAX_SHARE_LEFT = 0.6  # A round that leaves more has found no pattern. Noise of two values leaves half, once.


def count_numbers(table: Array) -> int | None:
    """Return how many numbers give the table back, or None if a part of it has no pattern."""
    table = table.astype(np.int64, copy=False)
    strides = np.cumprod(table.shape[:0:-1]).tolist()
    for stride in strides:
        if (count := _count_by_borders(table.reshape(-1, stride))) is not None:
            return count
    count = _count(table.ravel(), {stride + shift for stride in strides for shift in (0, 1, 2)})
    if count is None and table.ndim == 1:
        return _count_by_levels(table)
    return _count_by_blocks(table) if count is None and table.ndim == 2 else count


def _count_by_levels(sequence: Array) -> int | None:
    """A pyramid's grids lie end to end, each with its own period and over twice as long as all that follow."""
    left, _ = _cancelled(sequence, set())
    middle = len(sequence) // 2
    breaks = np.flatnonzero(left[middle:])
    if not len(breaks) or left[middle // 2 : middle].any() or len(sequence) > MAX_SEARCHED:
        return None
    first, rest = np.split(sequence, [middle + breaks[0]])
    counts = [_count(first, set()), count_numbers(rest) if len(rest) > MAX_LOOSE else None]
    return None if None in counts else sum(filter(None, counts))


def _count_by_blocks(matrix: Array) -> int | None:
    """Between the pixels of an image, a table is often one for their rows plus one for their columns."""
    heights, widths = ([part for part in range(2, min(size, MAX_SIDE)) if not size % part] for size in matrix.shape)
    for height, width in product(heights, widths):
        outer, inner = matrix[::height, ::width], matrix[:height, :width] - matrix[0, 0]
        blocks = matrix.reshape(len(outer), height, -1, width)
        if all((blocks[rows] == outer[rows, None, :, None] + inner[:, None]).all() for rows in (slice(1), slice(None))):
            counts = [count_numbers(outer), count_numbers(inner)]
            if None not in counts:
                return sum(filter(None, counts))
    return None


def _count_by_borders(matrix: Array) -> int | None:
    """In a sum of a row and a column, or a table of distances, all but the border follows from its neighbours."""
    if min(matrix.shape) < len(SHORT_LAGS):
        return None
    diagonal = matrix[1:, 1:] - matrix[:-1, :-1]
    for inner in (diagonal, np.diff(np.diff(matrix, axis=0), axis=1)):
        if not inner[1:, 1:].any():  # A class token has a border of its own.
            counts = [_count(border, set()) for border in (matrix[0], matrix[1:, 0], inner[0], inner[1:, 0])]
            return None if None in counts else sum(filter(None, counts))
    if (matrix[1:, STRIDE:] == matrix[:-1, :-STRIDE]).all():  # distances from every second position
        return _count(np.concatenate([matrix[:0:-1, :STRIDE].ravel(), matrix[0]]), set())
    return None


def _count(sequence: Array, lags: set[int]) -> int | None:
    if len(sequence) == 0 or (sequence == sequence[0]).all():
        return int(sequence.any())
    left, rounds = _cancelled(sequence, lags)
    places = np.flatnonzero(left)
    loose = len(sequence) if len(sequence) <= MAX_LOOSE else None
    if len(places) > MAX_SHARE_LEFT * len(sequence):
        return loose
    gaps = _count(np.diff(places), set())
    values = None if gaps is None else _count(left[places], set())
    if gaps is None or values is None:
        return loose
    return min(rounds + gaps + values, len(sequence))


def _cancelled(sequence: Array, lags: set[int]) -> tuple[Array, int]:
    """Subtract the best shifted copies for as long as that leaves more zeros."""
    rounds = 0
    while True:
        searched = len(sequence) <= MAX_SEARCHED
        tried = sorted(lags | {*SHORT_LAGS} | _periods(sequence) if searched else lags | {1})
        best, count = sequence, np.count_nonzero(sequence)
        for lag in (lag for lag in tried if 0 < lag < len(sequence)):
            once = _difference(sequence, lag)
            for candidate in _further(once, lag) if searched else (once,):
                if (left := np.count_nonzero(candidate)) < count:
                    best, count = candidate, left
        if best is sequence:
            return sequence, rounds
        sequence, rounds = best, rounds + 1


def _further(once: Array, lag: int) -> tuple[Array, ...]:
    """A second round cancels a ramp, and a third cancels squares, though neither first leaves more zeros."""
    twice = _difference(once, lag)
    return once, twice, _difference(once, 1), _difference(twice, 1)


def _difference(sequence: Array, lag: int) -> Array:
    return np.concatenate([sequence[:lag], sequence[lag:] - sequence[:-lag]])


def _periods(sequence: Array) -> set[int]:
    """The shifts at which the sequence's steps best match themselves."""
    steps = np.sign(np.diff(sequence, 2))
    spectrum = np.fft.rfft(steps, 1 << (2 * len(sequence)).bit_length())
    matches = np.rint(np.fft.irfft(abs(spectrum) ** 2)[1 : len(sequence)])
    return set((np.argsort(-matches, kind="stable")[: len(SHORT_LAGS)] + 1).tolist())
