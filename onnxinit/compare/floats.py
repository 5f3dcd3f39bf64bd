"""The distance between two tensors of floats, channel by channel, so that large units hide nothing.

Any axis may hold the channels, so each is tried and the worst counts. docs/gate.md has the rule in words.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxinit.compare.terms import DEEP_FILL, Array, Terms

MIN_VALUES = 16  # in a channel that is judged alone. With fewer, the worst of many channels is mostly luck.
MIN_GAP = 2  # between the sizes of channels that have different units
CHANCE = 1e-6  # that channels of one unit are taken for two
# A channel under both of these is dead. Converters flush what float16 cannot hold, which is all that it has.
DEAD_SIZE = 1e-4
DEAD_SHARE = 1e-3  # of the strongest channel
FILL_BLUR = 0.01  # A mask that is added to a logit ends this near its stored fill.


class _Channels(NamedTuple):
    """The source's channels along one axis."""

    sizes: Array  # the RMS of each
    evidence: Array  # how many values in each are not zero
    are_scores: Array  # between 0 and 1, from a softmax or a sigmoid


class Yardstick:
    """What one output's errors are held against: its size in the sample at hand, or its usual size if that is larger.

    A lone logit is near zero in some samples, and its error is no larger there.
    """

    def __init__(self, terms: Terms, examples: Sequence[Array] = ()) -> None:
        """`examples` are the source's output on a few samples."""
        self._terms = terms
        found: dict[tuple[int, int], list[_Channels]] = {}
        for example in examples:
            values, _ = _without_fills(example, example, terms.fills)
            for axis in _axes(values):
                found.setdefault((axis, values.shape[axis]), []).append(self._channels(values, axis))
        self._usual = {key: _usual(channels) for key, channels in found.items()}

    def distance(self, new: Array, old: Array) -> float:
        """From all zeros, any distance is infinite."""
        if not old.size:
            return 0
        new, old = _without_fills(new, old, self._terms.fills)
        with np.errstate(all="ignore"):
            error = new - old
            if not error.any():
                return 0
            worst = np.max([self._along(axis, error, old) for axis in _axes(old)])
        return math.inf if np.isnan(worst) else float(worst)

    def _along(self, axis: int, error: Array, old: Array) -> float:
        channels = self._channels(old, axis)
        if usual := self._usual.get((axis, old.shape[axis])):
            channels = _Channels(
                np.maximum(channels.sizes, usual.sizes),
                np.maximum(channels.evidence, usual.evidence),
                channels.are_scores & usual.are_scores,
            )
        errors = _rms(error, axis)
        length = old.size // old.shape[axis]
        scores = channels.are_scores
        worst = [0.0]
        if scores.any():
            worst.append(_worst_score(errors[scores], channels.sizes[scores], length))
        if not scores.all():
            worst.append(_worst_unit(errors[~scores], channels.sizes[~scores], channels.evidence[~scores], length))
        return float(np.max(worst))

    def _channels(self, values: Array, axis: int) -> _Channels:
        others = tuple(other for other in range(values.ndim) if other != axis)
        are_scores = np.zeros(values.shape[axis], bool)
        if self._terms.has_scores:
            are_scores = (values.min(others) >= 0) & (values.max(others) <= 1)
        if values.all():
            evidence = np.full(values.shape[axis], values.size // values.shape[axis])
        else:
            evidence = np.count_nonzero(values, others)
        return _Channels(_rms(values, axis), evidence, are_scores)


def _usual(examples: list[_Channels]) -> _Channels:
    """One odd sample must not set the size, unless it is of scores, which cannot pass 1."""
    sizes = np.array([each.sizes for each in examples])
    are_scores = np.all([each.are_scores for each in examples], 0)
    lower_median = np.sort(sizes, 0)[(len(sizes) - 1) // 2]
    evidence = np.sum([each.evidence for each in examples], 0)
    return _Channels(np.where(are_scores, sizes.max(0), lower_median), evidence, are_scores)


def _worst_score(errors: Array, sizes: Array, length: int) -> float:
    """A class that hardly occurs is held against the average class, or one certain score if some class has as much."""
    one_score = min(1 / math.sqrt(length), sizes.max())
    average = math.sqrt(np.mean(sizes**2))
    return float(_relative(errors, np.maximum(sizes, max(one_score, average))).max())


def _worst_unit(errors: Array, sizes: Array, evidence: Array, length: int) -> float:
    """Each channel is held against its own size, or against the median of those in its unit if that is larger."""
    sizes = np.maximum(sizes, min(DEAD_SIZE, DEAD_SHARE * sizes.max()))
    order = np.argsort(sizes)
    worst = []
    for unit in np.split(order, _unit_starts(sizes[order], evidence[order])):
        nonzero = sizes[unit][sizes[unit] > 0]
        median = nonzero[len(nonzero) // 2] if nonzero.size else 0
        ratios = _relative(errors[unit], np.maximum(sizes[unit], median))
        worst.append(ratios.max() if length >= MIN_VALUES else np.sqrt(np.mean(ratios**2)))
    return float(np.max(worst))


def _unit_starts(sizes: Array, evidence: Array) -> Array:
    """Find the gaps in ascending sizes that are no accident. `n` values fall `r` times short with a chance of r^n."""
    shortfall = sizes[:-1] / sizes[1:]
    chance = shortfall ** np.cumsum(evidence[:-1])
    return np.flatnonzero((shortfall * MIN_GAP <= 1) & (chance < CHANCE)) + 1


def _relative(errors: Array, sizes: Array) -> Array:
    return np.where(errors == 0, 0, errors / sizes)


def _axes(values: Array) -> list[int]:
    """Counted from the start. A tensor of one value has one axis all the same."""
    return [axis for axis, size in enumerate(values.shape) if size > 1] or [0] * values.size


def _rms(values: Array, axis: int) -> Array:
    axes = list(range(values.ndim))
    squares = np.einsum(values, axes, values, axes, [axis])
    if values.dtype != np.float64 and not np.isfinite(squares).all():  # Squares can leave float32's range.
        return _rms(values.astype(np.float64), axis)
    return np.asarray(np.sqrt(squares.astype(np.float64) * values.shape[axis] / values.size))


def _without_fills(new: Array, old: Array, fills: Sequence[float]) -> tuple[Array, Array]:
    """Return both in a type to compute in, with zeros where both hold a fill. Conversions change a mask's depth."""
    wide = np.float32 if all(each.dtype.itemsize <= np.float32().itemsize for each in (new, old)) else np.float64
    new = np.atleast_1d(new).astype(wide, copy=False)
    old = np.atleast_1d(old).astype(wide, copy=False)
    is_fill = np.zeros((), bool)
    with np.errstate(all="ignore"):
        for fill in fills:
            if fill <= -DEEP_FILL:
                is_fill = is_fill | (_is_near(old, fill) & (new <= -DEEP_FILL))
            else:
                is_fill = is_fill | ((old == fill) & (new == old))
    if not is_fill.any() or (is_fill.all() and np.isfinite(old).all()):  # What every value shares is an offset.
        return new, old
    return np.where(is_fill, 0, new), np.where(is_fill, 0, old)


def _is_near(values: Array, fill: float) -> Array:
    """A fill that the output's type cannot hold has become infinite."""
    return np.asarray((abs(values / fill - 1) <= FILL_BLUR) | (values == -math.inf))
