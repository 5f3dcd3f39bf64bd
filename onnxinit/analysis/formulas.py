"""Recognize tables that a formula made. Each test returns the formula's name, and `eps` is the values' precision."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from onnxinit.analysis.scalars import FLOAT32_EPS, evident
from onnxinit.analysis.stored import Array

MASK_FILL = 5e3  # and beyond: -1e4 with a bias folded into it, up to infinity
MIN_WAVE, MAX_WAVE, MAX_LINES = 8, 512, 48  # the part of a matrix that is tested for sinusoids
MAX_BREAKS = 0.3  # the share of places where waves may break: a Fourier basis's halves, a 2-D table's rows
MAX_KERNEL_VALUES = 64  # of a filter that someone typed in


def in_weight(table: Array, eps: float, shape: tuple[int, ...]) -> str | None:
    """Where a layer's weight stands, only what layers are really given counts: transforms and filters."""
    typed = _typed_filters(table, eps, shape)
    if table.ndim == 1:
        return typed or _progression(table, eps) or _window(table, eps) or _linear_phase(table, eps)
    tests = (partial(test, varied=True) for test in (_waves, _paired_waves))
    return typed or _in_views(table, eps, *tests, _wave_starts, _bands, _triangle) or _one_kernel(table, shape)


def in_table(table: Array, eps: float) -> str | None:
    if table.ndim == 1:
        found = _progression(table, eps) or _window(table, eps) or _schedule(table) or _waves(table[:, None], eps)
    else:
        found = _in_views(table, eps, _waves, _paired_waves, _wave_starts, _short_ramps, _bands)
    if found := found or _alibi(table, eps):
        return found
    squares = np.sort(table.ravel() ** 2)
    return on_unit_circle(squares, squares[::-1], eps)


def on_unit_circle(squares: Array, other_squares: Array, eps: float) -> str | None:
    """Sines and cosines of the same angles, however those are arranged."""
    paired = (abs(squares + other_squares - 1) <= 4 * eps).all() and len(np.unique(squares)) >= MIN_WAVE
    return "sines and their cosines" if paired else None


def _in_views(table: Array, eps: float, *tests: Callable[[Array, float], str | None]) -> str | None:
    matrices = [table.reshape(-1, table.shape[-1]), table.reshape(len(table), -1)][: table.ndim - 1]
    found = (test(view, eps) for matrix in matrices for view in (matrix, matrix.T) for test in tests)
    return next(filter(None, found), None)


def _alibi(table: Array, eps: float) -> str | None:
    """One table of distances, perhaps masked, times a slope for each head: 2^(-8 i / n) (arXiv 2108.12409)."""
    heads = table.reshape(len(table), -1)
    heads = heads[:, (abs(heads) < MASK_FILL).all(axis=0) & (heads != 0).any(axis=0)]
    if len(heads) < 3 or not heads.size:
        return None
    slopes = heads[:, abs(heads[0]).argmin()]
    distances = heads / slopes[:, None]
    exponents = np.log2(slopes / slopes[0])
    if (abs(distances - np.rint(distances[0])) > 4 * eps * abs(distances)).any() or len(set(slopes)) < len(slopes):
        return None
    steps = (8 / len(slopes), 4 / 2 ** int(math.log2(len(slopes))))
    fits = any((abs(exponents - step * np.rint(exponents / step)) <= max(2 * eps, 1e-5)).all() for step in steps)
    return "ALiBi's slopes" if fits and (heads.shape[1] > 2 or len(slopes) >= 6) else None


def _schedule(flat: Array) -> str | None:
    """A curve that only rises or falls, and smoothly, which sorted parameters do not."""
    steps = np.diff(flat)
    monotone = len(flat) >= 32 and ((steps > 0).all() or (steps < 0).all())
    return "a schedule" if monotone and np.median(abs(np.diff(steps) / steps[1:])) < 0.1 else None


def _linear_phase(flat: Array, eps: float) -> str | None:
    mirrored = len(np.unique(flat)) >= MIN_WAVE and (abs(flat - flat[::-1]) <= 2 * eps * np.ptp(flat)).all()
    return "a symmetric filter" if mirrored else None


def _triangle(matrix: Array, eps: float) -> str | None:
    return "a running sum" if len(matrix) > 3 and np.array_equal(matrix, np.tri(*matrix.shape)) else None


def _typed_filters(table: Array, eps: float, shape: tuple[int, ...]) -> str | None:
    """Sobel, Haar, colour conversions: a few short numbers, and each filter is symmetric or sums to 0 or 1."""
    if table.size != math.prod(shape) or table.size > MAX_KERNEL_VALUES * shape[0]:
        return None
    rows = table.reshape(shape[0], -1)
    rows = np.unique(rows, axis=0) if len(shape) > 2 else rows  # Each channel may get the same few.
    if rows.size > MAX_KERNEL_VALUES or set(rows.ravel()) <= {0, 1} or np.ptp(rows) == 0:
        return None
    if not evident(rows.astype(np.float32 if eps <= FLOAT32_EPS else np.float16)).all():
        return None
    for filters in (rows, rows.T)[: 1 + (len(shape) == 2)]:
        sums, mirror = filters.sum(axis=1), filters[:, ::-1]
        balanced = (abs(sums) < 2e-3) | (abs(sums - 1) < 2e-3)
        symmetric = (filters == mirror).all(axis=1) | (filters == -mirror).all(axis=1)
        is_emphasis = filters.shape == (1, 2) and 1 in filters
        if filters.shape[1] > 1 and filters.any(axis=1).all() and ((balanced | symmetric).all() or is_emphasis):
            return "a filter of a few short numbers"
    return None


def _progression(flat: Array, eps: float) -> str | None:
    """Positions, rotary frequencies and ALiBi slopes, also when repeated or rescaled in part."""
    if len(flat) < 4:
        return None
    run = _first_occurrences(flat)
    steps = np.diff(run)
    if len(run) < (4 if eps <= FLOAT32_EPS else 8) or not ((steps > 0).all() or (steps < 0).all()):
        return None
    even = abs(run - np.linspace(run[0], run[-1], len(run))) <= min(4 * eps * abs(run).max(), abs(steps).mean())
    geometric = abs(run[2:] * run[:-2] / run[1:-1] ** 2 - 1) <= max(4 * eps, 1e-5)
    rescaled = len(run) >= 12 and geometric.mean() >= 0.4 and abs(run).max() > 100 * abs(run).min() > 0
    return "a progression" if even.all() or geometric.all() or (rescaled and run[0] * run[-1] > 0) else None


def _window(flat: Array, eps: float) -> str | None:
    """Hann and its kin, symmetric or periodic: they rise, then fall in mirror image."""
    body = np.trim_zeros(np.where(abs(flat) > 1e-7 * abs(flat).max(), flat, 0))
    tolerance = 16 * eps * abs(flat).max()
    for run in (body, body[1:]):
        rises = np.diff(run[: len(run) // 2 + 1])
        mirrored = len(run) >= 7 and (abs(run - run[::-1]) <= tolerance).all()
        if mirrored and (rises >= -tolerance).all() and rises.sum() > 0.25 * run.max() > 0:
            return "a window"
    return None


def _waves(matrix: Array, eps: float, varied: bool = False) -> str | None:
    """Whether every column is a sinusoid or a ramp: x[n-1] + x[n+1] = 2 cos(w) x[n].

    That covers position and rotary tables, and a windowed Fourier basis along its frequencies. With `varied`,
    ramps and a single frequency do not count.
    """
    x = matrix[:MAX_WAVE, :: matrix.shape[1] // MAX_LINES + 1]
    x = x[:, abs(x).max(axis=0) > 1e-3 * abs(x).max()]
    if len(x) < MIN_WAVE or not x.size or not np.isfinite(x).all() or (x == x[0]).all():
        return None
    middle, around = x[1:-1], x[2:] + x[:-2]
    level = np.sqrt(np.mean(x[2:] ** 2 + middle**2 + x[:-2] ** 2, axis=1))
    large = abs(middle) >= 0.3 * np.quantile(abs(middle), 0.7, axis=0)
    twice_cos = np.ma.median(np.ma.masked_where(~large | (middle == 0), around / middle), axis=0).filled(0)
    tolerance = 2 * eps + 2e-3 * (eps <= FLOAT32_EPS)  # float32 angles are off by up to this, late in a long table
    fits = np.sqrt(np.mean((around - twice_cos * middle) ** 2, axis=1)) <= tolerance * level
    fits = fits[level > 0]
    oscillates = (abs(twice_cos) < 1.9).any()
    if len(fits) < MIN_WAVE - 2 or fits.mean() < (1 - MAX_BREAKS if oscillates and x.shape[1] > 2 else 1):
        return None
    if oscillates:
        return "a table of sinusoids" if not varied or np.ptp(twice_cos) > 0.05 else None
    # Smooth is not enough: slow waves must be exact, or start where a sine or a cosine does.
    exact = not varied and eps <= FLOAT32_EPS and abs(around - twice_cos * middle).max() <= 8 * eps * abs(x).max()
    starts = np.isin(x[0], (0, 1)).all() and np.ptp(x, axis=0).max() > 16 * eps * abs(x).max()
    return "a table of ramps" if exact or starts else None


def _paired_waves(matrix: Array, eps: float, varied: bool = False) -> str | None:
    """A Fourier basis with each cosine beside its sine."""
    return _waves(matrix[::2], eps, varied) and _waves(matrix[1::2], eps, varied)


def _short_ramps(matrix: Array, eps: float) -> str | None:
    """Distances times a slope for each head, over a few positions."""
    if not 3 <= len(matrix) < MIN_WAVE or matrix.shape[1] < 4 or eps > FLOAT32_EPS or (matrix == matrix[0]).all():
        return None
    return "a table of ramps" if (abs(np.diff(matrix, 2, axis=0)) <= 8 * eps * abs(matrix).max(axis=0)).all() else None


def _wave_starts(matrix: Array, eps: float) -> str | None:
    """Too few positions to show a wave: cos(n w) and sin(n w) from n = 0, for frequencies w that fall."""
    if not 2 <= len(matrix) < MIN_WAVE or matrix.shape[1] < 4 or not np.isin(matrix[0], (0, 1)).all():
        return None
    is_cos, tolerance = matrix[0] == 1, len(matrix) ** 2 * max(eps, 1e-6)
    turns = np.outer(np.arange(len(matrix)), np.where(is_cos, np.arccos(matrix[1]), np.arcsin(matrix[1])))
    if not (abs(matrix - np.where(is_cos, np.cos(turns), np.sin(turns))) <= tolerance).all():
        return None
    runs = [np.diff(_first_occurrences(turns[1, part])) for part in (is_cos, ~is_cos) if part.any()]
    return (
        "a table of sinusoids" if all(len(run) > (len(matrix) == 2) * 3 and (run < 0).all() for run in runs) else None
    )


def _first_occurrences(flat: Array) -> Array:
    return flat[np.sort(np.unique(flat, return_index=True)[1])]


def _bands(matrix: Array, eps: float) -> str | None:
    """A mel filter bank: each row is one hill of non-negative values, and the hills go from left to right."""
    rows = matrix[matrix.any(axis=1)]
    if len(rows) < MIN_WAVE or (rows < 0).any():
        return None
    peaks, steps = rows.argmax(axis=1), np.diff(rows, axis=1)
    hills = np.where(np.arange(steps.shape[1]) < peaks[:, None], steps >= 0, steps <= 0).all()
    wide = np.count_nonzero(rows[-1]) > 2 and peaks[-1] > peaks[0]
    return "a filter bank" if hills and wide and (np.diff(peaks) >= 0).all() else None


def _one_kernel(table: Array, shape: tuple[int, ...]) -> str | None:
    """Blur and bilinear filters: every channel has the same kernel, symmetric and not flat."""
    if len(shape) < 3 or shape[0] < 2 or table.size != np.prod(shape):
        return None
    kernels = table.reshape(shape[0], -1)
    same = (kernels == kernels[0]).all() and (abs(kernels[0]) == abs(kernels[0, ::-1])).all()
    return "one symmetric kernel for every channel" if same and np.ptp(kernels[0]) > 0 else None
