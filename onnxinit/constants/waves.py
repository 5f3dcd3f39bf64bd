"""Rebuild a matrix whose columns are sinusoids (position tables, rotary tables, Fourier bases)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxinit.constants.curves import COMPUTED, MAX_PEAK, MIN_RUN, is_progression, is_window
from onnxinit.constants.integers import count_numbers
from onnxinit.constants.round_numbers import ALONE, FEW, SUPPORTED, Array, Precision, distinct, is_round

FITTED_ROWS, CHECKED_VALUES, SCOUTED_COLUMNS = 32, 1 << 18, 6  # at a time
LAST_ROUNDS = 6  # of Newton's method over the whole table, after one for each doubling of its reach
MAX_TURN = 0.7  # radians that one round may move the farthest row's angle by
START_TURN = 0.02  # radians over the whole table, for the slowest first guess
SLOW_SPAN = 0.4  # of the amplitude, over the first rows
EDGE_GAINS = (1, 0.5, math.sqrt(0.5))  # Inverse Fourier bases and orthonormal DCTs weigh their ends less.
MAX_DOUBT = 0.02  # of a frequency. A wave too slow to tell it better reveals no more than that it is slow.
MAX_INTEGER_NUMBERS = 6  # that say which rows are padding, or which columns are negated


class _Waves(NamedTuple):
    """Column j is `amplitude[j] * cos(frequency[j] * time - phase[j])`, with a phase of 0 or a quarter turn."""

    amplitude: Array
    frequency: Array
    phase: Array

    def at(self, times: Array) -> Array:
        return np.asarray(self.amplitude * np.cos(np.outer(times, self.frequency) - self.phase))


class Fit(NamedTuple):
    """What is left of a matrix once its sinusoids are taken away. Each vector comes with its errors."""

    amplitudes: Array  # of each column
    amplitude_errors: Array
    frequencies: Array  # the distinct ones that can be told, from the highest down
    frequency_errors: Array

    @property
    def levels(self) -> Array | None:
        """The amplitudes, if the columns that could be fitted have only one or two."""
        noise = self.amplitude_errors.min()
        sizes = np.sort(self.amplitudes[self.amplitude_errors == noise])
        levels = sizes[np.diff(sizes, prepend=-np.inf) > 2 * noise]
        return levels if len(levels) <= 2 and np.ptp(sizes) <= np.ptp(levels) + 2 * noise else None

    @property
    def has_round_amplitudes(self) -> bool:
        """Whether they are one or two round numbers, or a window."""
        if (levels := self.levels) is not None:
            return bool(is_round(levels, self.amplitude_errors.min(), SUPPORTED).all())
        return is_window(self.amplitudes, self.amplitude_errors)

    @property
    def has_round_frequencies(self) -> bool:
        """Whether they are a progression."""
        ladder, errors = self.frequencies, self.frequency_errors
        if len(ladder) < MIN_RUN:
            return len(ladder) > 0 and bool(is_round(ladder, errors, ALONE).all())
        count = len(self.amplitudes) // 2  # of the frequencies, or half of it, with those too slow to tell
        return any(is_progression(ladder / unit, errors / unit, count) for unit in (1, math.pi))


def is_wave_table(matrix: Array, precision: Precision) -> bool:
    """Whether waves give it back, and their amplitudes and frequencies pass in turn."""
    if len(matrix) < 4 and not _starts_at_zero(matrix, precision):
        return False
    fit = next(fits(matrix, precision), None)
    return fit is not None and fit.has_round_amplitudes and fit.has_round_frequencies


def fits(matrix: Array, precision: Precision) -> Iterator[Fit]:
    """Yield each way in which a sinusoid for each column gives the matrix back. Rows of zeros are padding."""
    peak = max(matrix.max(), -matrix.min())
    noise, is_filled = _noise(peak, precision), np.asarray(matrix.any(axis=1))
    rows = np.flatnonzero(is_filled)
    if len(rows) < 2 or peak > MAX_PEAK or noise > MAX_DOUBT * peak:
        return
    if not all(_recurs(run, noise + COMPUTED * peak * len(matrix)) for run in _runs(matrix, rows)):
        return
    if len(rows) > 2 and abs(np.diff(matrix[rows[:FITTED_ROWS]], 2, axis=0)).max() <= 4 * noise:  # straight lines
        return
    if len(distinct(abs(matrix[rows[: len(rows) // 2 + 2][-FEW:]]))) <= MIN_RUN:  # Any signs are waves of period 2.
        return
    heights = np.maximum(matrix.max(axis=0), -matrix.min(axis=0)).astype(np.float64)
    columns = np.flatnonzero(heights > FEW * noise)
    if not _is_regular(is_filled) or not _is_regular(heights > FEW * noise):
        return
    scouts = columns[:: len(columns) // SCOUTED_COLUMNS + 1 | 1]
    amplitudes: list[float | None] = [*dict.fromkeys((math.ceil(peak), peak)), None]
    # A sine need not reach its amplitude, and a slow one cannot tell it. So the tallest column's is tried for all.
    if (tallest := _amplitude_of(matrix[rows[:FITTED_ROWS], heights.argmax()])) > peak + 2 * noise:
        amplitudes.append(tallest)
    for origin in (0, (len(matrix) - 1) / 2, 1, -1, -2, -0.5, len(matrix) // 2, len(matrix) - 1):
        for amplitude in amplitudes:
            scouted = _fit(matrix, rows, scouts, origin, amplitude, noise)
            waves = scouted and _fit(matrix, rows, columns, origin, amplitude, noise)
            if waves and _is_regular(_are_negated(waves)):
                # A column that is too faint to fit has its height, which may be far below its amplitude.
                sizes, errors = heights.copy(), np.full(len(heights), 2 * abs(waves.amplitude).max())
                sizes[columns], errors[columns] = abs(waves.amplitude), noise
                yield Fit(sizes, errors, *_frequencies(waves, rows - origin, noise))


def continues_waves(rows: Array, end: int, precision: Precision) -> bool:
    """Whether each of these rows follows from the three before it. `end` is the place of the last in its table."""
    peak = abs(rows).max()
    return bool(peak <= MAX_PEAK) and _recurs(rows, _noise(peak, precision) + COMPUTED * peak * end)


def _runs(matrix: Array, rows: Array) -> Iterator[Array]:
    """Neighbouring rows to try before any fit: four from the middle, then all but the ends, which may have a gain."""
    yield matrix[max(len(matrix) // 2 - 2, 0) :][:4]
    inner = rows[1:-1][: CHECKED_VALUES // matrix.shape[1]]
    for run in np.split(inner, np.flatnonzero(np.diff(inner) > 1) + 1):
        yield matrix[run]


def _noise(peak: float, precision: Precision) -> float:
    return float(precision.error(peak * (1 - precision.eps)) + COMPUTED * peak)


def _amplitude_of(wave: Array) -> float:
    """Any three neighbours a, b, c on a sinusoid have a + c = 2 b cos(w), and b^2 - a c = (amplitude sin(w))^2."""
    a, b, c = wave[:-2], wave[1:-1], wave[2:]
    cosine = (b * (a + c)).sum() / (2 * b**2).sum()
    return float(np.sqrt((b**2 - a * c).sum() / len(b) / (1 - cosine**2)))


def _is_regular(flags: Array) -> bool:
    """A learned mask, or learned signs, may have been multiplied in."""
    if np.count_nonzero(np.diff(flags)) <= MAX_INTEGER_NUMBERS:
        return True
    count = count_numbers(flags != flags[0])
    return count is not None and count <= MAX_INTEGER_NUMBERS


def _are_negated(waves: _Waves) -> Array:
    """Whether each cosine starts below zero, or each sine by falling."""
    start, following = waves.at(np.arange(2))
    return np.asarray(np.where(waves.phase == 0, start, following) < 0)


def _starts_at_zero(rows: Array, precision: Precision) -> bool:
    """Whether its first row is where sines and cosines start. Under four rows, nothing else tells a wave."""
    peak = abs(rows).max()
    slack = 4 * _noise(peak, precision)
    is_sine = abs(rows[0]) <= slack
    if len(rows) == 3 and (abs(rows[2]) > 2 * abs(rows[1]) + 4 * slack)[is_sine].any():
        return False  # sin(2w) is at most twice sin(w). That spares the fit to a filter with a dead row.
    return bool((is_sine | (peak - abs(rows[0]) <= slack)).all())


def _recurs(rows: Array, noise: float) -> bool:
    """Any four neighbours a, b, c, d on a sinusoid have b (b + d) = c (a + c)."""
    a, b, c, d = rows[:-3], rows[1:-2], rows[2:-1], rows[3:]
    return len(rows) < 4 or bool((abs(b * (b + d) - c * (a + c)) <= 4 * noise * sum(map(abs, (a, b, c, d)))).all())


def _fit(
    matrix: Array, rows: Array, columns: Array, origin: float, amplitude: float | None, noise: float
) -> _Waves | None:
    """Fit each column with a wave that is even or odd about the origin. With no amplitude, each has its own."""
    inner = rows[1:-1] if len(rows) > FEW else rows
    inner = inner[np.argsort(abs(inner - origin), kind="stable")]
    start = _first_frequencies(matrix[np.ix_(np.sort(inner[: 2 * FITTED_ROWS]), columns)], inner - origin, amplitude)
    starts = np.tile(start, 2)
    if len(rows) < MIN_RUN and amplitude and inner[0] != origin:  # Two rows have no recurrence, but each has an angle.
        shares = (matrix[inner[0], columns] / amplitude).clip(-1, 1)
        starts = np.concatenate([np.arccos(shares), np.arcsin(shares)]) / (inner[0] - origin)
    waves = _Waves(np.ones(2 * len(columns)), starts, np.repeat([0, math.pi / 2], len(columns)))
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


def _frequencies(waves: _Waves, times: Array, noise: float) -> tuple[Array, Array]:
    sizes, times = abs(waves.amplitude), _spread_out(times[np.argsort(abs(times))])
    slopes = np.sin(np.outer(times, waves.frequency) - waves.phase) * times[:, None] * sizes
    frequencies = abs((waves.frequency + math.pi) % (2 * math.pi) - math.pi)
    doubts = 3 * noise / np.sqrt((slopes**2).sum(axis=0)) + COMPUTED * frequencies
    return _distinct(frequencies, doubts)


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
