"""Take away what formulas explain of a table, and count the numbers that are left.

`rebuild` needs every number that is left to be round. Here they may be any, such as an amplitude of 1.1902381. A table
that leaves only a few reveals as much as a tensor of a few values, and is judged like one. Every part must be
explained: one learned row, or a learned gain for each column, leaves too many.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from onnxinit.constants import waves
from onnxinit.constants.curves import COMPUTED, MAX_PEAK, MIN_RUN
from onnxinit.constants.integers import MAX_LOOSE, count_numbers
from onnxinit.constants.rebuild import (
    MAX_LUCK,
    MAX_PARTS,
    MAX_SPLITS,
    as_matrices,
    distinct_part,
    distinct_slices,
    factors_of,
    in_units,
    parts_of,
    rebuild,
    rebuild_factor,
    rebuild_integers,
    without_broadcast,
)
from onnxinit.constants.round_numbers import ALONE, FEW, Array, Precision, chance_with_roots, distinct, is_round

MAX_LEFT = FEW + 1  # a few numbers, and one scale for the whole
MIN_REPEATING_VALUES = 32  # In a smaller table, clustered values fall into a pattern by chance.
VALUES_PER_NUMBER = 16  # A large table may take one number for so many values to say their order.
MAX_FITS = 4  # of sinusoids to one matrix. In a short table, the first may be an alias.
MAX_ORDER = 8  # of the differences that must be smooth. By then they show noise a hundred times enlarged.
MIN_TURNING_LENGTH = 16  # The differences of a shorter curve may not change sign, since noise would pass by chance.
MAX_ROUNDING = 0.02  # of a curve's range. Where rounding is coarser, any values are smooth.


Left = set[float] | None  # the sizes of the numbers that are left, or None if nothing explains the table


@np.errstate(all="ignore")
def count_leftover(values: Array, precision: Precision) -> int | None:
    """Return how many numbers no formula explains, or None if they are more than a few."""
    if precision.is_exact or precision.eps > ALONE:  # Integers have no curves, and in float8 anything is one.
        return None
    table = distinct_part(values).astype(np.float64)
    if FEW < table.size < MIN_REPEATING_VALUES and len(distinct(table)) < table.size:
        left = _of_roots(table, precision)
    else:
        left = _explain(table, precision, MAX_SPLITS)
    return None if left is None else len(left)


def _explain(table: Array, precision: Precision, splits: int) -> Left:
    """`splits` is how many more times the table may be taken apart."""
    table = without_broadcast(table)
    if table.size <= FEW:
        return _of_curve(table.ravel(), precision.error(table.ravel()))
    found = _explanations(table, precision, splits) if np.isfinite(table).all() else ()
    return next((left for left in found if left is not None and len(left) <= MAX_LEFT), None)


def _explanations(table: Array, precision: Precision, splits: int) -> Iterator[Left]:
    """The quick ones come first."""
    if (repeated := distinct_slices(table)) and _is_regular(repeated[1], table):
        yield _explain(repeated[0], precision, splits)
        return
    yield _of_curve(table, precision.error(table))
    yield from _of_products(table, precision)
    yield from _of_exponents(table, precision)
    yield _of_levels(table, precision)
    for matrix in as_matrices(table):
        yield from map(_of_waves, islice(waves.fits(matrix, precision), MAX_FITS))
    grid = rebuild_integers(table, precision)
    if (grid and _is_regular(grid.numbers, table)) or (table.ndim == 1 and rebuild(table, precision)):
        yield set()
    for parts in parts_of(table, 2 * FEW) if splits else ():
        yield _together(_explain(part, precision, splits - 1) for part in parts)


def _is_regular(numbers: int | None, table: Array) -> bool:
    """Whether an order that takes so many numbers to give is a pattern."""
    return numbers is not None and numbers <= max(
        min(MAX_LOOSE, table.size // MAX_PARTS), table.size // VALUES_PER_NUMBER
    )


def _of_roots(table: Array, precision: Precision) -> Left:
    """A few sizes in any order, if their squares are round. The sides of a detector's anchors are such."""
    sizes = distinct(abs(table[table != 0]))
    odds = chance_with_roots(sizes, precision.error(sizes))
    is_round_throughout = len(sizes) <= FEW and odds.max(initial=0) <= ALONE and odds.prod() <= MAX_LUCK
    return set(sizes) if is_round_throughout else _of_curve(table, precision.error(table))


def _together(parts: Iterable[Left]) -> Left:
    """A number that several parts leave counts once."""
    numbers: set[float] = set()
    for left in parts:
        if left is None:
            return None
        numbers |= left
    return numbers


def _of_products(table: Array, precision: Precision) -> Iterator[Left]:
    """One scale, and two factors up to a scale."""
    for factors in factors_of(table, precision):
        unexplained = (factor for factor in factors if not rebuild_factor(factor, precision))
        scaled = (in_units(factor, precision, abs(factor).max()) for factor in unexplained)
        yield _together([{abs(table).max()}, *(_explain(*each, splits=0) for each in scaled)])


def _of_exponents(table: Array, precision: Precision) -> Iterator[Left]:
    """A table of decays is a product in its exponents. Its zeros are a mask."""
    is_masked = table == 0
    if table.min() >= 0 and (not is_masked.any() or rebuild(is_masked, Precision(0))):
        exponents = np.log(np.where(is_masked, 1, table))
        if exponents.any():
            yield from _of_products(exponents, Precision(precision.eps, precision.eps))


def _of_levels(table: Array, precision: Precision) -> Left:
    """A function of a grid has its sizes in a regular order, and those sizes are what is left."""
    levels = distinct(abs(table[table != 0]))
    if (left := _of_curve(levels, precision.error(levels))) is None:
        return None
    order = count_numbers((np.searchsorted(levels, abs(table)) + 1) * np.sign(table))
    return left if _is_regular(order, table) else None


def _of_waves(fit: waves.Fit) -> Left:
    parts: list[Left] = []
    if not fit.has_round_amplitudes:
        parts.append(None if fit.levels is None else set(fit.levels))
    if not fit.has_round_frequencies:
        parts.append(_of_curve(fit.frequencies, fit.frequency_errors) if len(fit.frequencies) else None)
    return _together(parts)


def _of_curve(values: Array, errors: Array) -> Left:
    """A smooth curve is charged three of its values, for a height, a width and a shape. One ratio takes two."""
    sizes = abs(values).ravel()
    if values.size > FEW:
        return {sizes[0], sizes[len(sizes) // 2], sizes[-1]} if _is_smooth(values, errors) else None
    left = set(sizes[~is_round(values, errors, ALONE)])
    return set(sizes[:2]) if len(left) > 2 and _has_one_ratio(values, errors) else left


def _has_one_ratio(values: Array, errors: Array) -> bool:
    slack = errors / abs(values) + COMPUTED
    bends = abs(np.diff(np.log(values / values[0]), 2))
    return len(values) > MIN_RUN and bool((bends <= slack[:-2] + 2 * slack[1:-1] + slack[2:]).all())


def _is_smooth(table: Array, errors: Array) -> bool:
    """Whether its differences of every order change sign only slowly, along every axis.

    Each order shrinks a curve and doubles noise, until the noise shows as signs that alternate. So does the seam
    between two parts.
    """
    errors = errors + COMPUTED * np.maximum(abs(table), min(abs(table).max(), MAX_PEAK))
    if min(table.shape) <= FEW or errors.max() > MAX_ROUNDING * np.ptp(table):
        return False
    for axis, length in enumerate(table.shape):
        differences, slack = np.moveaxis(table, axis, 0), np.moveaxis(errors, axis, 0)
        for _ in range(min(MAX_ORDER, length - 2)):
            differences, slack = np.diff(differences, axis=0), slack[1:] + slack[:-1]
            signs = np.sign(differences) * (abs(differences) > slack)
            turns = signs[1:] * signs[:-1] < 0
            if (turns if length < MIN_TURNING_LENGTH else turns[1:] & turns[:-1]).any():
                return False
    return True
