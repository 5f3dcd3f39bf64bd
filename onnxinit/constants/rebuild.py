"""Keep what you can rebuild: undo a table's structure until a few round numbers are left.

Each step checks that it gives the values back to within rounding, so a table that passes reveals those numbers and
how they combine. Few distinct values, many zeros and low precision prove nothing: pruning, clustering and rounding
give those too.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxinit.constants.curves import COMPUTED, MAX_COSINES, is_bell, is_progression, is_window
from onnxinit.constants.filters import is_filter_bank
from onnxinit.constants.integers import MAX_LOOSE, MAX_SHARE_LEFT, count_numbers
from onnxinit.constants.round_numbers import (
    ALONE,
    FEW,
    LIKELY,
    MAX_WHOLE,
    SINGLE_EPS,
    SUPPORTED,
    Array,
    Precision,
    chance,
    distinct,
    is_plain,
    is_round,
)
from onnxinit.constants.waves import is_wave_table

MAX_LUCK = 1e-5  # the odds that we accept of a trained table passing
NUMBER_BITS = 8  # what it takes to state one of the numbers that are left
FORMULA_NUMBERS = 2  # a start and a step, or an amplitude and a base
MASK_DEPTH = 50  # Below minus this, an addend of a softmax is a mask's fill. Swin's is -100.
MAX_PARTS = 4  # stacked along one axis, such as a box's coordinates
MAX_SPLITS = 2  # sines beside cosines, for each axis of an image
FORMULA_SLACK = 100  # times the rounding, by which a fitted formula may at worst miss a value
MAX_WEIGHED = 1 << 20  # values. A larger table does not pass by luck.


class Recipe(NamedTuple):
    name: str
    numbers: int  # that are left
    predicted: int = 0  # further distinct values that a formula gives to within rounding, as no trained ones would


@np.errstate(all="ignore")
def rebuild(values: Array, precision: Precision) -> str | None:
    """Return what the values are, if they can be rebuilt."""
    table = distinct_part(values)
    table = table if table.dtype == np.float32 and table.size > MAX_WEIGHED else table.astype(np.float64)
    if table.size <= FEW:
        if precision.is_exact or are_round(table, precision, ALONE):
            return "a round number" if table.size == 1 else "a few round numbers"
        flat = table.ravel()
        if precision.eps < COMPUTED and is_progression(flat, precision.error(flat)):
            return "a progression"
        return "a window" if precision.eps < COMPUTED and is_bell(flat, precision.error(flat)) else None
    recipe = _recipe(table, precision, MAX_SPLITS)
    return recipe.name if recipe and not _may_be_luck(table, precision, recipe) else None


def are_round(values: Array, precision: Precision, odds: float) -> bool:
    """Whether a few numbers are all round, at these odds for all of them together."""
    sizes = distinct(abs(values.astype(np.float64)))
    errors = precision.error(sizes)
    longer = ~is_plain(sizes, errors)
    each = chance(sizes[longer], errors[longer]) if longer.any() else sizes[longer]
    each = each[each > 0]
    return not len(each) or bool(each.max() < LIKELY and each.prod() <= odds)


def distinct_part(values: Array) -> Array:
    """The table without broadcasting, unless it repeats so little that clustered values might by chance."""
    table = without_broadcast(values)
    return (
        table if table.size == 1 or 2.0 ** (table.size - values.size) <= MAX_LUCK else np.atleast_1d(values.squeeze())
    )


def without_broadcast(table: Array) -> Array:
    """A learned vector that is repeated over a batch is as learned as before."""
    for axis in range(table.ndim):
        first = table.take([0], axis)
        if (table.take([-1], axis) == first).all() and (table == first).all():
            table = first
    return np.atleast_1d(table.squeeze())


def _may_be_luck(table: Array, precision: Precision, recipe: Recipe) -> bool:
    """Weigh the recipe against the same values in a random order, and the values against random ones."""
    if table.size > MAX_WEIGHED:
        return False
    levels, counts = np.unique(table, return_counts=True)
    order_bits = float(-(counts * np.log2(counts / table.size)).sum())
    if recipe.numbers > max(_loose_numbers(table, len(levels)), order_bits / NUMBER_BITS):
        return True
    is_mask = precision.eps < ALONE and ((levels == 0) | (levels == 1) | (levels <= -MASK_DEPTH)).all()
    is_mask &= precision.eps <= SINGLE_EPS or np.count_nonzero(table) > 1  # One value rounds to 1 by chance.
    sizes = distinct(abs(levels[levels != 0]))[:FEW]
    luck = chance(sizes, precision.error(sizes)).prod() * 2.0 ** min(0, NUMBER_BITS * recipe.numbers - order_bits)
    luck *= min(1, FORMULA_SLACK * precision.error(abs(levels).max()) / np.ptp(levels)) ** recipe.predicted
    return not (precision.is_exact or is_mask) and luck > MAX_LUCK


def _loose_numbers(table: Array, levels: int) -> float:
    """How many may show no pattern. A list or a mask has fewer ways to show one than a small filter has."""
    if table.ndim > 1 and levels > 2:
        return MAX_LOOSE
    if table.ndim == 1 and levels == 2:
        return MAX_PARTS
    return min(max(table.size / MAX_PARTS, MAX_PARTS), MAX_LOOSE)


def _recipe(table: Array, precision: Precision, splits: int) -> Recipe | None:
    table = without_broadcast(table)
    if table.size <= FEW and (precision.is_exact or is_round(table, precision.error(table), SUPPORTED).all()):
        return Recipe("a few round numbers", len(distinct(table)))
    best = None
    for recipe in filter(None, _recipes(table, precision, splits)):
        best = recipe if best is None or recipe.numbers < best.numbers else best
        if best.numbers <= max(MAX_LOOSE, table.size // FEW**2):
            break
    return best


def _recipes(table: Array, precision: Precision, splits: int) -> Iterator[Recipe | None]:
    is_coarse = precision.eps > ALONE  # In float8 and float4, any values are nearly a product or a curve.
    steps = (_formula, _paired_formulas, rebuild_integers, _masked, _product)
    for step in (rebuild_integers,) if precision.is_exact or is_coarse else steps:
        yield step(table, precision)
    yield _repeats(table, precision, splits)
    for parts in parts_of(table) if splits else ():
        yield _all("a stack of tables", parts, precision, splits - 1)


def _all(name: str, parts: list[Array], precision: Precision, splits: int) -> Recipe | None:
    """Every part must pass. If they are all of one kind, the whole is named for it."""
    found = []
    for part in parts:
        if not (recipe := _recipe(part, precision, splits)):
            return None
        found.append(recipe)
    names = {recipe.name for recipe in found}
    return Recipe(names.pop() if len(names) == 1 else name, sum(recipe.numbers for recipe in found))


def _formula(table: Array, precision: Precision) -> Recipe | None:
    if not np.isfinite(table).all():
        return None
    if table.ndim == 1:
        body = np.trim_zeros(table, "b")
        if len(body) and is_progression(body, precision.error(body)):
            return Recipe("a progression", FORMULA_NUMBERS)
        if is_bell(table, precision.error(table)):
            return Recipe("a window", FORMULA_NUMBERS, max(len(distinct(table)) - FORMULA_NUMBERS, 0))
        if is_window(table, precision.error(table)):
            return Recipe("a window", FORMULA_NUMBERS, max(len(distinct(table)) - MAX_COSINES, 0))
        return Recipe("a sinusoid", FORMULA_NUMBERS) if is_wave_table(table[:, None], precision) else None
    for matrix in as_matrices(table):
        if is_wave_table(matrix, precision):
            return Recipe("a table of sinusoids", FORMULA_NUMBERS)
        if is_filter_bank(matrix, precision):
            return Recipe("a filter bank", FORMULA_NUMBERS)
    return None


def as_matrices(table: Array) -> Iterator[Array]:
    """Yield it with each axis first that may count positions, and the others as one."""
    for axis in sorted({0, max(table.ndim - 2, 0), table.ndim - 1}):
        yield np.moveaxis(table, axis, 0).reshape(table.shape[axis], -1)


def _paired_formulas(table: Array, precision: Precision) -> Recipe | None:
    """A Fourier basis has its sines below its cosines. `parts_of` would find that too, but only after much else."""
    if table.ndim < 2 or len(table) % 2 or table.size <= FEW * FEW:
        return None
    first, second = np.split(table, 2)
    return _formula(first, precision) and _formula(second, precision)


def rebuild_integers(table: Array, precision: Precision) -> Recipe | None:
    """Whole multiples of a round unit, or a few levels, in an order that repeats or counts up."""
    levels = distinct(table)
    gaps = np.diff(distinct(np.append(abs(levels), np.zeros(1))))
    unit = abs(levels).max() / np.rint(abs(levels).max() / gaps.min())
    wholes, errors = np.rint(levels / unit), precision.error(levels) + COMPUTED * abs(levels)
    on_grid = (abs(levels - wholes * unit) <= 2 * errors).all() and (errors < unit / MAX_PARTS).all()
    if precision.is_exact:
        quantized, extra = table, 0
    elif on_grid and abs(wholes).max() < MAX_WHOLE and is_round(unit, errors.max() / abs(wholes).max(), SUPPORTED):
        quantized, extra = np.rint(table / unit), 0
    elif len(levels) <= FEW and is_round(levels, precision.error(levels), SUPPORTED).all():
        quantized, extra = np.searchsorted(levels, table), len(levels) - 2
    elif np.isfinite(levels).all() and len(levels) > 2 and is_progression(levels, precision.error(levels)):
        quantized, extra = np.searchsorted(levels, table), 1
    else:
        return None
    is_tiny_filter = table.ndim > 2 and table.size * math.log2(len(levels)) <= FORMULA_NUMBERS * NUMBER_BITS
    count = FORMULA_NUMBERS if is_tiny_filter else count_numbers(quantized)
    if count is None or count > MAX_SHARE_LEFT * table.size:
        return None
    return Recipe("a mask" if len(levels) == 2 else "a regular grid", count + extra)


def _masked(table: Array, precision: Precision) -> Recipe | None:
    """A table with a mask's fill in place of some values."""
    fill = table.min()
    if not fill <= -MASK_DEPTH or np.count_nonzero(mask := table == fill) < FEW:
        return None
    rest = np.where(mask, 0, table)
    if rest.min() < fill / 2 or not rest.any():
        return None
    return _all("a masked table", [np.where(mask, fill, 0), rest], precision, 0)


def _product(table: Array, precision: Precision) -> Recipe | None:
    """An outer or a Kronecker product. It has one scale, which must be round, and two factors, each up to a scale."""
    for left, right in factors_of(table, precision):
        first, second = rebuild_factor(left, precision), rebuild_factor(right, precision)
        if first and second and _has_round_scale(table, precision):
            predicted = max(first.predicted, second.predicted)  # The two are often the same.
            return Recipe("a product of round factors", first.numbers + second.numbers, predicted)
    return None


def _has_round_scale(table: Array, precision: Precision) -> bool:
    """Whether its smallest or largest value is round, or it sums to a power of two, as a blur's kernel does."""
    ends = _ends(table)
    total = table.sum()
    nearest = 2.0 ** np.rint(np.log2(total)) if precision.eps <= SINGLE_EPS and total >= 1 else 1
    is_normalized = abs(total - nearest) <= (COMPUTED + precision.eps) * abs(table).sum()
    return bool(is_normalized or is_round(ends, precision.error(ends), SUPPORTED).any())


def factors_of(table: Array, precision: Precision) -> Iterator[tuple[Array, Array]]:
    """Yield each pair whose outer or Kronecker product gives the table back, up to a scale."""
    for blocks in _blockings(table.shape):
        inner = [size // count for size, count in zip(table.shape, blocks, strict=True)]
        paired = table.reshape([size for pair in zip(blocks, inner, strict=True) for size in pair])
        order = [*range(0, paired.ndim, 2), *range(1, paired.ndim, 2)]
        matrix = paired.transpose(order).reshape(math.prod(blocks), -1)
        row, column = np.unravel_index(abs(matrix).argmax(), matrix.shape)
        left, right = matrix[:, column], matrix[row]
        parts = (slice(None, None, len(matrix) // FEW + 1), slice(None))  # A few rows first, which is quick.
        if all(_near(np.outer(left[rows] / left[row], right), matrix[rows], precision) for rows in parts):
            yield left.reshape(blocks), right.reshape(inner)


def _near(rebuilt: Array, values: Array, precision: Precision) -> bool:
    """Three rounded values make each rebuilt one."""
    return bool((abs(rebuilt - values) <= 6 * precision.error(values) + COMPUTED * abs(values)).all())


def _blockings(shape: tuple[int, ...]) -> Iterator[list[int]]:
    """Yield how many blocks to cut each axis into: one axis from the rest, the first two, or quarters."""
    for axis in range(len(shape) if len(shape) > 2 else len(shape) - 1):
        yield [size if other == axis else 1 for other, size in enumerate(shape)]
    if len(shape) > 3:
        yield [*shape[:2], *[1] * (len(shape) - 2)]
    if len(shape) == 2 and not shape[0] % 2 and not shape[1] % 2 and math.prod(shape) > 4:
        yield [2, 2]


def _ends(values: Array) -> Array:
    sizes = abs(values[values != 0]).astype(np.float64)
    return np.array([sizes.min(), sizes.max()])


def rebuild_factor(values: Array, precision: Precision) -> Recipe | None:
    """Rebuild it up to a scale."""
    recipes = (_recipe(*in_units(values, precision, unit), 1) for unit in distinct(_ends(values)))
    return next(filter(None, recipes), None)


def in_units(values: Array, precision: Precision, unit: float) -> tuple[Array, Precision]:
    """Divide by one of its values, which was rounded too."""
    return values / unit, Precision(min(4 * precision.eps, max(precision.eps, ALONE)), precision.step / unit)


def parts_of(table: Array, least: int = FEW * FEW) -> Iterator[list[Array]]:
    """Yield ways to take a stack apart. Only one of over `least` values is halved: tiny parts pass too easily."""
    for axis in sorted(range(table.ndim), key=lambda axis: (table.shape[axis] > MAX_PARTS, -axis)):
        moved, size = np.moveaxis(table, axis, 0), table.shape[axis]
        if size <= MAX_PARTS and table.size > FEW * size:
            yield list(moved)
        elif not size % 2 and table.size > least:
            yield [np.moveaxis(half, 0, axis) for half in np.split(moved, 2)]
            yield [np.moveaxis(moved[start::2], 0, axis) for start in (0, 1)]


def _repeats(table: Array, precision: Precision, splits: int) -> Recipe | None:
    if not (found := distinct_slices(table)):
        return None
    recipe = _recipe(found[0], precision, splits)
    return recipe and recipe._replace(numbers=recipe.numbers + found[1])


def distinct_slices(table: Array) -> tuple[Array, int] | None:
    """If a few slices along one axis repeat in a pattern, return those, and how many numbers give their order."""
    for axis in range(table.ndim):
        seen: dict[bytes, int] = {}
        slices = np.moveaxis(table, axis, 0)
        order = np.array([seen.setdefault(each.tobytes(), len(seen)) for each in slices[:MAX_WEIGHED]])
        if 2 * len(seen) <= len(order) + 1 and len(order) == len(slices) and (count := count_numbers(order)):
            return table.take(np.unique(order, return_index=True)[1], axis), count
    return None
