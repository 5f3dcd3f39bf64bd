"""Structure in a table of values that training does not produce: formulas, masks and grids.

Few distinct values, many zeros or low precision prove nothing, since pruning, clustering and rounding give those.
Each test here is about how the values are arranged.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

import ml_dtypes
import numpy as np

from onnxinit.analysis import formulas
from onnxinit.analysis.formulas import MASK_FILL, MAX_LINES, MIN_WAVE
from onnxinit.analysis.scalars import FLOAT32_EPS, evident, precision
from onnxinit.analysis.stored import SLAB_VALUES, Array, Stored

Decode = Callable[[Array], Array]  # from a quantized tensor's codes to its real values

FEW_VALUES = 32  # so few, all short decimals, need no pattern: anchors, strides, input statistics
MAX_PARTNERS = 4
SCREEN = 14  # rows and columns read to rule out a formula


def fixed_weight(stored: Stored, decode: Decode | None, looked_up: bool) -> str | None:
    """Return the formula behind a tensor that stands where a layer's weight does. Most are ruled out by a glance."""
    if stored.size < 2 or stored.sparse_shape or not (stored.bits == 8 if decode else stored.is_float):
        return None
    if not (stored.is_vector or stored.size <= formulas.MAX_KERNEL_VALUES or _glance(stored, decode)):
        return None

    def judge(table: Array, eps: float) -> str | None:
        is_one_hot = looked_up and table.ndim == 2 and np.array_equal(table, np.eye(*table.shape))
        return "a one-hot table" if is_one_hot else formulas.in_weight(table, eps, stored.shape)

    return _all_slabs(stored, judge, decode)


def fixed_table(stored: Stored, decode: Decode | None, few: int) -> str | None:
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
        explained = plain or (len(levels) <= flat.size // 2 and _are_coordinates(levels, sample, eps, bool(decode)))
        if explained and (_regular(table, levels) or _sorted(flat)):
            return "a mask" if len(levels) == 2 else "a regular grid"
        return formulas.in_table(table, eps)

    return _all_slabs(stored, judge, decode)


class Partners:
    """Finds the table of cosines that goes with one of sines, where neither shows a wave along any axis."""

    def __init__(self, everything: Iterable[Stored]) -> None:
        self._by_shape: dict[tuple[int, ...], list[Stored]] = defaultdict(list)
        for stored in everything:
            if stored.is_float and stored.size >= MIN_WAVE and not stored.absent:
                self._by_shape[stored.shape].append(stored)
        self._tails = cache(lambda shape: np.array([_tail(stored) for stored in self._by_shape[shape]]))

    def reason(self, stored: Stored) -> str | None:
        if not stored.is_float or stored.size < MIN_WAVE or (tail := _tail(stored)).max() > 1:
            return None
        eps = _eps(stored.read(0, 4096))
        near = (abs(self._tails(stored.shape) + tail - 1) <= 4 * eps).all(axis=1)
        for other in (self._by_shape[stored.shape][at] for at in np.flatnonzero(near)[:MAX_PARTNERS]):
            squares = ((slab.astype(np.float64) ** 2 for slab in each.slabs()) for each in (stored, other))
            found = [formulas.on_unit_circle(ours, theirs, eps) for ours, theirs in zip(*squares, strict=False)]
            if all(found):
                return found[0]
        return None


def _tail(stored: Stored) -> Array:
    return stored.read(stored.size - MIN_WAVE).astype(np.float64) ** 2


def _eps(values: Array) -> float:
    """The precision that floats were made in, and no finer than float32's."""
    return max(float(ml_dtypes.finfo(precision(values).dtype).eps), FLOAT32_EPS)


def _all_slabs(stored: Stored, judge: Callable[[Array, float], str | None], decode: Decode | None = None) -> str | None:
    """A large tensor is judged in parts, and every part must pass."""
    shape, reason = [size for size in stored.shape if size > 1] or [1], None
    row = shape[1:] if math.prod(shape[1:]) <= SLAB_VALUES // MAX_LINES else shape[-1:]
    for slab in stored.slabs(math.prod(row)):
        eps = _eps(slab) if stored.is_float else FLOAT32_EPS
        if decode:
            slab, eps = decode(slab), 2.0 ** (1 - min(stored.bits, 16))
        parts = shape if slab.size == stored.size else [-1, *row]
        with np.errstate(all="ignore"):
            if not (reason := judge(slab.astype(np.float64).reshape(parts), eps)):
                return None
    return reason


def _glance(stored: Stored, decode: Decode | None) -> bool:
    """Whether a small patch leaves open that the tensor has waves, bands or a few kernels repeated."""
    columns = next(size for size in reversed(stored.shape) if size > 1)
    rows = stored.size // columns
    if len(stored.shape) > 2 and stored.shape[0] > 1:
        each = stored.size // stored.shape[0]
        if stored.read(0, min(each, SCREEN)).tobytes() == stored.read(each, each + min(each, SCREEN)).tobytes():
            return True
    if len(stored.shape) > 2 and stored.shape[1] == 1 and len(set(abs(stored.read(0, 4)).tolist())) <= 2:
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
    return any(_nearly_wave(line[:10]) or _nearly_wave(line[::2]) for line in lines) or patch.min() in (0, 1)


def _nearly_wave(x: list[float]) -> bool:
    """Whether a few of these values obey the recurrence of `_waves`, to within the coarsest precision."""
    runs = [(a, b, c, d) for a, b, c, d in zip(x, x[1:], x[2:], x[3:], strict=False) if b * c]
    return sum(abs(b * (b + d) - c * (a + c)) <= 0.01 * (a * a + b * b + c * c + d * d) for a, b, c, d in runs) > 2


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


def _are_coordinates(levels: Array, sample: Array, eps: float, quantized: bool) -> bool:
    """Whether values that are no short numbers are those of a grid all the same."""
    if quantized:  # Rounding hides short numbers, but not that they are few or evenly spread.
        steps = np.diff(levels)
        return len(levels) <= 4 or bool(np.ptp(steps) <= 0.5 * steps.min())
    if len(levels) >= 5 and (levels == -levels[::-1]).all():
        return True
    # Ratios of small integers, such as positions over an image's size. Any large float32 is near some such ratio.
    if len(levels) < 16 or eps > FLOAT32_EPS or abs(levels).max() > 1.25:
        return False
    scaled = np.outer(sample, np.arange(1, 1281))
    return bool(np.mean((abs(scaled - np.rint(scaled)) <= 2 * FLOAT32_EPS * abs(scaled)).any(axis=1)) >= 0.75)
