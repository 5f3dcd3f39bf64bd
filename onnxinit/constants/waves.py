"""Rebuild a matrix whose columns are sinusoids (position tables, rotary tables, Fourier bases) or mel filters."""

import math
from typing import NamedTuple

import numpy as np

from onnxinit.constants.curves import COMPUTED, MIN_RUN, is_progression, is_window
from onnxinit.constants.short import ALONE, FEW, SUPPORTED, Array, Precision, distinct, is_short

FITTED_ROWS, CHECKED_VALUES, SCOUTED_COLUMNS = 32, 1 << 18, 6  # at a time
LAST_ROUNDS = 6  # of Newton's method over the whole table, after one for each doubling of its reach
MAX_TURN = 0.7  # radians that one round may move the farthest row's angle by
START_TURN = 0.02  # radians over the whole table, for the slowest first guess
SLOW_SPAN = 0.4  # of the amplitude, over the first rows
EDGE_GAINS = (1, 0.5, math.sqrt(0.5))  # Inverse Fourier bases and orthonormal DCTs weigh their ends less.
MAX_DOUBT = 0.02  # of a frequency. A wave too slow to tell it better reveals no more than that it is slow.
SMOOTH = 0.2  # the most that the spacing of mel filters changes from one to the next, as a share of the largest


class _Waves(NamedTuple):
    """Column j is `amplitude[j] * cos(frequency[j] * time - phase[j])`, with a phase of 0 or a quarter turn."""

    amplitude: Array
    frequency: Array
    phase: Array

    def at(self, times: Array) -> Array:
        return np.asarray(self.amplitude * np.cos(np.outer(times, self.frequency) - self.phase))


def is_wave_table(matrix: Array, precision: Precision) -> bool:
    """Whether waves give it back, and their amplitudes and frequencies pass in turn. Rows of zeros are padding."""
    peak = max(matrix.max(), -matrix.min())
    noise = float(precision.error(peak * (1 - precision.eps))) + COMPUTED * peak
    rows = np.flatnonzero(matrix.any(axis=1))
    if (
        len(rows) < 2
        or noise > MAX_DOUBT * peak
        or not _recurs(matrix[max(len(matrix) // 2 - 2, 0) :][:4], noise + COMPUTED * peak * len(matrix))
    ):
        return False
    if len(distinct(abs(matrix[rows[: len(rows) // 2 + 2][-FEW:]]))) <= MIN_RUN:  # Any signs are waves of period 2.
        return False
    heights = np.maximum(matrix.max(axis=0), -matrix.min(axis=0)).astype(np.float64)
    columns = np.flatnonzero(heights > FEW * noise)
    scouts = columns[:: len(columns) // SCOUTED_COLUMNS + 1 | 1]
    for origin in (0, (len(matrix) - 1) / 2, 1, -1, -2, -0.5, len(matrix) // 2, len(matrix) - 1):
        for amplitude in dict.fromkeys((math.ceil(peak), peak, None)):  # A sine need not reach its amplitude.
            scouted = _fit(matrix, rows, scouts, origin, amplitude, noise)
            if scouted and (waves := _fit(matrix, rows, columns, origin, amplitude, noise)):
                return _is_level(waves, columns, heights, noise) and _is_ladder(waves, rows - origin, noise)
    return False


def _recurs(rows: Array, noise: float) -> bool:
    """Any four neighbours a, b, c, d on a sinusoid have b (b + d) = c (a + c)."""
    if len(rows) < 4:  # Too few to tell, so they must start where sines and cosines do.
        return bool((np.minimum(abs(rows[0]), abs(rows).max() - abs(rows[0])) <= 2 * noise).all())
    a, b, c, d = rows
    return bool((abs(b * (b + d) - c * (a + c)) <= 4 * noise * abs(rows).sum(axis=0)).all())


def _fit(
    matrix: Array, rows: Array, columns: Array, origin: float, amplitude: float | None, noise: float
) -> _Waves | None:
    """Fit each column with a wave that is even or odd about the origin. With no amplitude, each has its own."""
    inner = rows[1:-1] if len(rows) > FEW else rows
    inner = inner[np.argsort(abs(inner - origin), kind="stable")]
    start = _first_frequencies(matrix[np.ix_(np.sort(inner[: 2 * FITTED_ROWS]), columns)], inner - origin, amplitude)
    waves = _Waves(np.ones(2 * len(columns)), np.tile(start, 2), np.repeat([0, math.pi / 2], len(columns)))
    for reach in FITTED_ROWS * 2 ** np.arange((len(inner) // FITTED_ROWS).bit_length() + LAST_ROUNDS):
        near = _spread_out(inner[:reach])
        seen = np.tile(matrix[np.ix_(near, columns)], 2)
        waves = _refined(waves, seen, near - origin, amplitude)
    misses = abs(waves.at(near - origin) - seen).max(axis=0).reshape(2, -1)
    best = np.nan_to_num(misses, nan=np.inf).argmin(axis=0) * len(columns) + np.arange(len(columns))
    waves = _Waves(*(part[best] for part in waves))
    for block in np.array_split(rows[1:-1], -(-len(rows) * len(columns) // CHECKED_VALUES)):
        if not _gives(waves, matrix[np.ix_(block, columns)], block - origin, noise):
            return None
    ends = [(matrix[np.ix_([row], columns)], np.array([row - origin])) for row in rows[[0, -1]]]
    fit = all(any(_gives(waves, row / gain, time, noise / gain) for gain in EDGE_GAINS) for row, time in ends)
    return waves if fit else None


def _spread_out(rows: Array) -> Array:
    """A few of the rows, at uneven distances, since even ones would miss a wave of that period."""
    return (
        rows
        if len(rows) <= FITTED_ROWS
        else rows[(np.linspace(0, 1, FITTED_ROWS) ** 1.5 * (len(rows) - 1)).astype(int)]
    )


def _first_frequencies(values: Array, times: Array, amplitude: float | None) -> Array:
    """From x[n-1] + x[n+1] = 2 cos(w) x[n]. Newton's method cannot leave 0 or pi, so it starts a little inside."""
    whole = np.flatnonzero(np.diff(np.sort(times[: len(values)]), 2) == 0) + 1
    middle, around = values[whole], values[whole - 1] + values[whole + 1]
    cosine = np.nan_to_num((middle * around).sum(axis=0) / (2 * middle**2).sum(axis=0), nan=math.cos(1))
    if amplitude and len(values) > FEW:  # A wave that has hardly moved is slow, though its rounding steps look fast.
        cosine[np.ptp(values, axis=0) < SLOW_SPAN * amplitude] = 1
    margin = START_TURN / max(abs(times).max(), 1)
    return np.asarray(np.arccos(cosine.clip(-1, 1)).clip(margin, math.pi - margin))


def _refined(waves: _Waves, seen: Array, times: Array, common: float | None) -> _Waves:
    """One step of Newton's method for the frequencies, after the best amplitudes for the present ones."""
    angles = np.outer(times, waves.frequency) - waves.phase
    shape, slope = np.cos(angles), -np.sin(angles) * times[:, None]
    amplitude = (seen * shape).sum(axis=0) / (shape**2).sum(axis=0)
    if common:
        amplitude = np.copysign(common, amplitude)
    else:
        slope -= shape * (slope * shape).sum(axis=0) / (shape**2).sum(axis=0)
    step = ((seen / amplitude - shape) * slope).sum(axis=0) / (slope**2).sum(axis=0)
    limit = MAX_TURN / abs(times).max()
    return _Waves(amplitude, waves.frequency + np.nan_to_num(step).clip(-limit, limit), waves.phase)


def _gives(waves: _Waves, values: Array, times: Array, noise: float) -> bool:
    """Angles that were computed in float32 are off in proportion to their size."""
    drift = COMPUTED * abs(waves.amplitude * np.outer(times, np.maximum(waves.frequency, 1)))
    return bool((abs(waves.at(times) - values) <= 3 * noise + drift).all())


def _is_level(waves: _Waves, columns: Array, heights: Array, noise: float) -> bool:
    """Whether the amplitudes are one or two short numbers, or a window. A column that is too faint has its height."""
    sizes = np.sort(abs(waves.amplitude))
    levels = sizes[np.diff(sizes, prepend=-np.inf) > 2 * noise]
    if len(levels) <= 2 and np.ptp(sizes) <= np.ptp(levels) + 2 * noise:
        return bool(is_short(levels, noise, SUPPORTED).all())
    window, errors = heights.copy(), np.full(len(heights), 2 * sizes[-1])
    window[columns], errors[columns] = abs(waves.amplitude), noise
    return is_window(window, errors)


def _is_ladder(waves: _Waves, times: Array, noise: float) -> bool:
    """Whether the frequencies are a progression."""
    sizes, times = abs(waves.amplitude), _spread_out(times[np.argsort(abs(times))])
    slopes = np.sin(np.outer(times, waves.frequency) - waves.phase) * times[:, None] * sizes
    frequencies = abs((waves.frequency + math.pi) % (2 * math.pi) - math.pi)
    doubts = 3 * noise / np.sqrt((slopes**2).sum(axis=0)) + COMPUTED * frequencies
    ladder, errors = _distinct(frequencies, doubts)
    if len(ladder) < MIN_RUN:
        return len(ladder) > 0 and bool(is_short(ladder, errors, ALONE).all())
    return any(is_progression(ladder / unit, errors / unit) for unit in (1, math.pi))


def _distinct(frequencies: Array, doubts: Array) -> tuple[Array, Array]:
    """The frequencies that can be told, from the highest down, each by its best measurement."""
    found: list[tuple[float, float]] = []
    told = doubts < MAX_DOUBT * np.minimum(frequencies, math.pi - frequencies)
    for frequency, doubt in sorted(zip(frequencies[told], doubts[told], strict=True), reverse=True):
        if not found or found[-1][0] - frequency > found[-1][1] + doubt:
            found.append((frequency, doubt))
        elif doubt < found[-1][1]:
            found[-1] = frequency, doubt
    ladder, errors = np.reshape(found, (-1, 2)).T
    return ladder, errors


def is_filter_bank(matrix: Array, precision: Precision) -> bool:
    """Whether its rows are overlapping hills at smoothly growing distances, all of one height or all of one area."""
    rows = matrix[matrix.any(axis=1)]
    if len(rows) < FEW or (rows < 0).any() or np.count_nonzero(rows, axis=0).max() != 2:
        return False
    peaks, steps, areas = rows.argmax(axis=1), np.diff(rows, axis=1), rows.sum(axis=1)
    hills = np.where(np.arange(steps.shape[1]) < peaks[:, None], steps >= 0, steps <= 0).all()
    spacing = np.diff(rows @ np.arange(rows.shape[1]) / areas)
    if not hills or spacing.min() < -SMOOTH or abs(np.diff(spacing)).max() > max(SMOOTH * spacing.max(), 1):
        return False
    covered = rows[:, peaks[0] + 1 : peaks[-1]].sum(axis=0)
    if (abs(covered - 1) <= 2 * precision.error(1.0) + COMPUTED * rows.shape[1]).all():
        return True
    # Sampling a triangle that is w bins wide changes its area by at most (2 / w)^2.
    return bool((abs(areas / areas[-1] - 1) <= 2 * (2 / np.count_nonzero(rows, axis=1)) ** 2 + precision.eps).all())
