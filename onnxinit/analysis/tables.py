"""Structure in a table of values that training does not produce: formulas, masks and grids.

Few distinct values, many zeros or low precision prove nothing, since pruning, clustering and rounding give those.
Each test here is about how the values are arranged.
"""

import math
import zlib
from collections.abc import Callable

import ml_dtypes
import numpy as np

from onnxinit.analysis.scalars import FLOAT32_EPS, evident, precision
from onnxinit.analysis.stored import SLAB_VALUES, Array, Stored

Decode = Callable[[Array], Array]  # from a quantized tensor's codes to its real values

FEW_VALUES = 32  # so few, all short decimals, need no pattern: anchors, strides, input statistics
MASK_FILL = 1e4  # and beyond
MIN_WAVE, MAX_WAVE, MAX_LINES = 8, 512, 48  # the part of a matrix that is tested for sinusoids
MAX_BREAKS = 0.3  # the share of places where waves may break: a Fourier basis's halves, a 2-D table's rows
SCREEN = 14  # rows and columns read to rule out a formula


def fixed_weight(stored: Stored, decode: Decode | None = None) -> str | None:
    """Return the formula behind a tensor that stands where a layer's weight does. Most are ruled out by a glance."""
    if stored.size < 4 or stored.sparse_shape or not (stored.bits == 8 if decode else stored.is_float):
        return None
    if stored.is_vector:
        return _all_slabs(stored, lambda table, eps: _progression(table, eps) or _window(table, eps), decode)
    if not _glance(stored, decode):
        return None
    return _all_slabs(stored, lambda table, eps: _formula(table, eps, stored.shape), decode)


def fixed_table(stored: Stored, decode: Decode | None = None, few: int = FEW_VALUES) -> str | None:
    """Return the structure of a tensor that stands where fixed and learned ones both do."""

    def judge(table: Array, eps: float) -> str | None:
        table = _without_repeats(table)
        flat, integer = table.ravel(), not stored.is_float and not decode
        levels = np.unique(flat)
        sample = levels[:: len(levels) // 256 + 1].astype(stored.dtype if eps > FLOAT32_EPS and not decode else "f4")
        plain = integer or evident(sample, flat.size > 2, 4 * FLOAT32_EPS if decode else 0).all()
        if plain and len(levels) == 1:
            return "one plain value throughout"
        if plain and len(levels) <= 4 and (abs(levels) >= MASK_FILL).any() and not integer:
            return "a mask"
        if plain and flat.size <= (FEW_VALUES if set(abs(levels)) <= {0, 1} and len(levels) == 2 else few):
            return "a few short numbers"
        repetitive = len(levels) <= flat.size // 2 and eps <= FLOAT32_EPS
        if (plain or (repetitive and _ratios(sample))) and (_regular(table, levels) or _sorted(flat)):
            return "a mask" if len(levels) == 2 else "a regular grid"
        if table.ndim == 1:
            return _progression(flat, eps) or _window(flat, eps) or _waves(table[:, None], eps)
        return _formula(table, eps, stored.shape)

    return _all_slabs(stored, judge, decode)


def _all_slabs(stored: Stored, judge: Callable[[Array, float], str | None], decode: Decode | None = None) -> str | None:
    """A large tensor is judged in parts, and every part must pass."""
    shape, reason = [size for size in stored.shape if size > 1] or [1], None
    row = shape[1:] if math.prod(shape[1:]) <= SLAB_VALUES // MAX_LINES else shape[-1:]
    for slab in stored.slabs(math.prod(row)):
        eps = float(ml_dtypes.finfo(precision(slab).dtype).eps) if stored.is_float else FLOAT32_EPS
        if decode:
            slab, eps = decode(slab), 2.0 ** (1 - min(stored.bits, 16))
        parts = shape if slab.size == stored.size else [-1, *row]
        with np.errstate(all="ignore"):
            if not (reason := judge(slab.astype(np.float64).reshape(parts), max(eps, FLOAT32_EPS))):
                return None
    return reason


def _glance(stored: Stored, decode: Decode | None) -> bool:
    """Whether a small patch leaves open that the tensor has waves, bands or one kernel repeated."""
    columns = next(size for size in reversed(stored.shape) if size > 1)
    rows = stored.size // columns
    if len(stored.shape) > 2 and stored.shape[0] > 1:
        each = stored.size // stored.shape[0]
        if stored.read(0, min(each, SCREEN)).tobytes() == stored.read(each, each + min(each, SCREEN)).tobytes():
            return True
    if rows < MIN_WAVE and set(stored.read(0, min(columns, SCREEN)).tolist()) <= {0, 1}:
        return True
    if max(rows, columns) < MIN_WAVE or (len(stored.shape) > 3 and columns < MIN_WAVE):
        return False
    height, width = min(rows, SCREEN), min(columns, SCREEN)
    first = (rows - height) // 5 * columns + (columns - width) // 5
    if columns <= 1024:
        run = stored.read(first, first + (height - 1) * columns + width)
        rows_read = [run[row * columns :][:width] for row in range(height)]
    else:
        rows_read = [stored.read(first + row * columns, first + row * columns + width) for row in range(height)]
    patch = (decode or np.asarray)(np.array(rows_read, np.float64))
    # Two of each, since every other value of a wave at a quarter of the sample rate is zero.
    lines = patch[-2:].tolist() + patch.T[-2:].tolist()
    return any(_nearly_wave(line[:10]) or _nearly_wave(line[::2]) for line in lines) or patch.min() == 0


def _nearly_wave(x: list[float]) -> bool:
    """Whether a few of these values obey the recurrence of `_waves`, to within the coarsest precision."""
    runs = [(a, b, c, d) for a, b, c, d in zip(x, x[1:], x[2:], x[3:], strict=False) if b * c]
    return sum(abs(b * (b + d) - c * (a + c)) <= 0.01 * (a * a + b * b + c * c + d * d) for a, b, c, d in runs) > 2


def _formula(table: Array, eps: float, shape: tuple[int, ...]) -> str | None:
    matrices = [table.reshape(-1, table.shape[-1]), table.reshape(len(table), -1)][: table.ndim - 1]
    tests = (test(view, eps) for matrix in matrices for view in (matrix, matrix.T) for test in _MATRIX_TESTS)
    return next(filter(None, tests), None) or _one_kernel(table, shape)


def _without_repeats(table: Array) -> Array:
    """Undo broadcasting: a learned vector repeated over a batch is as learned as before."""
    for axis in range(table.ndim):
        if (table == table.take([0], axis)).all():
            table = table.take([0], axis)
    return np.atleast_1d(table.squeeze())


def _regular(table: Array, levels: Array) -> bool:
    """Whether the values are in bands, or compress far better than when shuffled. Pruned or clustered ones do not."""
    if table.ndim == 2 and min(table.shape) > 2 and (table[1:, 1:] == table[:-1, :-1]).all():
        return True
    ranks = np.searchsorted(levels, table).astype(np.uint8 if len(levels) <= 256 else np.uint16)

    def cost(codes: Array) -> int:
        return len(zlib.compress(codes.tobytes())) - len(zlib.compress(bytes(codes.nbytes)))

    shuffled = cost(np.random.default_rng(0).permutation(ranks.ravel()))
    orders = (order for run in (ranks.ravel(), ranks.T.ravel()) for order in (run, np.diff(run, prepend=run[:1])))
    return any(cost(order) <= 0.5 * shuffled for order in orders)


def _sorted(flat: Array) -> bool:
    steps = np.diff(flat)
    return flat.size > FEW_VALUES and bool((steps >= 0).all() or (steps <= 0).all())


def _ratios(levels: Array) -> bool:
    """Whether most levels are ratios of small integers, as coordinates divided by an image's size are."""
    if len(levels) < 16:
        return False
    scaled = np.outer(levels, np.arange(1, 1281))
    return bool(np.mean((abs(scaled - np.rint(scaled)) <= 2 * FLOAT32_EPS * abs(scaled)).any(axis=1)) >= 0.75)


def _progression(flat: Array, eps: float) -> str | None:
    """Positions, rotary frequencies and ALiBi slopes, also when repeated or rescaled in part."""
    if len(flat) < 4:
        return None
    run = _first_occurrences(flat)
    steps = np.diff(run)
    if len(run) < (4 if eps <= FLOAT32_EPS else 8) or not ((steps > 0).all() or (steps < 0).all()):
        return None
    even = abs(np.diff(steps)) <= 4 * eps * abs(run).max()
    geometric = abs(run[2:] * run[:-2] / run[1:-1] ** 2 - 1) <= max(4 * eps, 1e-5)
    share = 1 if len(run) < 12 else 0.4
    return "a progression" if max(even.mean(), geometric.mean()) >= share else None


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


def _waves(matrix: Array, eps: float) -> str | None:
    """Whether every column is a sinusoid or a ramp: x[n-1] + x[n+1] = 2 cos(w) x[n].

    That covers position and rotary tables, and a windowed Fourier basis along its frequencies.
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
        return "a table of sinusoids"
    # Smooth is not enough: slow waves must be exact, or start where a sine or a cosine does.
    exact = eps <= FLOAT32_EPS and abs(around - twice_cos * middle).max() <= 8 * eps * abs(x).max()
    starts = np.isin(x[0], (0, 1)).all() and np.ptp(x, axis=0).max() > 16 * eps * abs(x).max()
    return "a table of ramps" if exact or starts else None


def _paired_waves(matrix: Array, eps: float) -> str | None:
    """A Fourier basis with each cosine beside its sine."""
    return _waves(matrix[::2], eps) and _waves(matrix[1::2], eps)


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


_MATRIX_TESTS = (_waves, _paired_waves, _wave_starts, _short_ramps, _bands)
