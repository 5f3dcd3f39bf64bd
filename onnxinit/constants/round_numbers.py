"""Round numbers: those that a person types or a formula gives, and that training reaches only by chance."""

import math
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

FEW = 8  # numbers that may be kept without a pattern among them: two for each axis of an image
SINGLE_EPS = 2.0**-23
MAX_DIGITS = 4
INFINITE = 1e30  # Masks stand in for infinity with any share of the largest float.
MAX_WHOLE = 1e5  # Sizes and sample rates are below it. Larger whole numbers may be rounded statistics.
ALONE = 0.01  # the odds that we accept of keeping a trained number with nothing else to speak for it
SUPPORTED = 0.1  # and with a pattern around it
LIKELY = 0.5  # and where chance alone would hardly have put it
SLACK = 1.5 * SINGLE_EPS  # Exporters compute closed forms in float32, which can end a step away.
_COMMON = (0.01, 100)  # the magnitudes over which the spacing of closed forms is averaged
_NAMED = (
    math.sqrt(2), math.sqrt(2 / math.pi), 0.044715, 0.044715 * math.sqrt(2 / math.pi), 1.702,  # GELU
    1 / 3, 1 / 6, math.sqrt(0.5), 1.5, 127.5, 255, 1 / 127.5, 1 / 255,
    math.pi, 2 * math.pi, math.pi / 2, math.log(2), math.log(10),
)  # fmt: skip
_PUBLISHED = (
    1.6732632423543772, 1.0507009873554805, 1.6732632423543772 * 1.0507009873554805,  # SELU
    0.485, 0.456, 0.406, 0.229, 0.224, 0.225, 123.675, 116.28, 103.53, 58.395, 57.12, 57.375,  # ImageNet's statistics
    123.68, 116.779, 103.939,  # Caffe's
    0.48145466, 0.4578275, 0.40821073, 0.26862954, 0.26130258, 0.27577711,  # CLIP's
    0.18215, 0.13025,  # Stable Diffusion's latent scales
    math.e, math.sqrt(math.pi), math.sqrt(2 * math.pi), math.log(2 * math.pi), math.log(2 * math.pi) / 2,
    math.pi / 4, math.pi / 180, math.log(10) / 10, math.log(10) / 20, math.log(1e4), math.log(100),
    math.log(1000 / 16),  # the bound on a box's log size in Detectron and torchvision
)  # fmt: skip


class Precision(NamedTuple):
    """The spacing of the numbers that values were rounded to."""

    eps: float  # relative, as in `finfo`
    step: float = 0  # absolute: a quantizer's step, or that of the subnormal numbers

    @classmethod
    @cache
    def of(cls, dtype: np.dtype[Any]) -> Precision:
        """Doubles count as float32, in which they were often made. Integers are exact."""
        if "float" not in dtype.name:
            return cls(0)
        info = ml_dtypes.finfo(np.float32 if dtype.itemsize > 4 else dtype)
        return cls(float(info.eps), float(info.smallest_subnormal))

    @property
    def is_exact(self) -> bool:
        return not self.eps and not self.step

    def error(self, values: ArrayLike) -> Array:
        """How far rounding can have moved each value."""
        array = np.asarray(values)
        binade = np.where(array == 0, 0, np.ldexp(0.5, np.frexp(array)[1]))
        return np.asarray(np.maximum(self.eps * binade, self.step) / 2)


@np.errstate(all="ignore")
def chance(values: ArrayLike, error: Array | float) -> Array:
    """For each value, the odds that a trained number is as near to as round a one. They are 1 if none is near."""
    size = np.abs(np.asarray(values, np.float64))
    loose = error + SLACK * size
    decade = 10.0 ** np.floor(np.log10(size))
    odds = [_on_grid(size, decade / 10**extra, loose) for extra in range(MAX_DIGITS - 1)]
    odds.append(_on_grid(size, decade / 10 ** (MAX_DIGITS - 1), error + 1e-12 * size))
    odds.append(np.where(size < MAX_WHOLE, _on_grid(size, 0.5, error), 1))
    for forms, relative_spacing in _closed_forms():
        odds.append(np.where(_distance(size, forms) <= loose, 2 * loose / (size * relative_spacing), 1))
    return np.where((size == 0) | ~(size < INFINITE), 0, np.fmin.reduce(odds, initial=1))


def chance_with_roots(sizes: Array, error: Array) -> Array:
    """The same, where the root of a round number counts too."""
    return np.asarray(np.minimum(chance(sizes, error), 2 * chance(sizes**2, 4 * sizes * error)))


def is_round(values: ArrayLike, error: Array | float, odds: float, digits: int = 1) -> Array:
    """Whether each value is plain, or round at these odds."""
    found = is_plain(values, error, digits)
    return found if found.all() else found | (chance(values, error) <= odds)


@np.errstate(all="ignore")
def is_plain(values: ArrayLike, error: Array | float, digits: int = 1) -> Array:
    """Whether each value has so many digits, or is a power of two or the like of pi. Those are round at any odds."""
    size = np.abs(np.asarray(values, np.float64))
    unit = 10.0 ** (np.floor(np.log10(size)) + 1 - digits)
    plainest = [_distance(size, forms) for forms, _ in _closed_forms()[:2]]
    return np.asarray(np.fmin.reduce([abs(size - np.rint(size / unit) * unit), *plainest]) <= error + SLACK * size)


def distinct(values: ArrayLike) -> Array:
    """Sorted. Asked for nothing more, `np.unique` imports numpy.ma, which takes as long as judging a small model."""
    return np.unique(values, return_counts=True)[0]


def _on_grid(size: Array, unit: Array | float, error: Array | float) -> Array:
    return np.where(abs(size - np.rint(size / unit) * unit) <= error, 2 * error / unit, 1)


def _distance(size: Array, forms: Array) -> Array:
    above = forms[1:-1].searchsorted(size) + 1
    return np.asarray(np.minimum(abs(size - forms[above - 1]), abs(size - forms[above])))


@cache
def _closed_forms() -> list[tuple[Array, float]]:
    """Lists from the plainest to the longest, each sorted and with its mean relative spacing."""

    def roots(sizes: Array) -> list[Array]:
        return [sizes**power for power in (-1, -0.5, 0.5)] + [sizes[sizes <= 512] ** power for power in (-0.25, 0.25)]

    largest = [float(ml_dtypes.finfo(dtype).max) for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
    widths = np.outer([1, 3, 5], 2.0 ** np.arange(12)).ravel()  # of heads and of models
    sizes = np.concatenate([np.arange(1.0, 257), np.arange(264, 16385, 8), 2.0 ** np.arange(9, 33) - 1])
    small, published = np.arange(1.0, 17), np.array([*_NAMED, *_PUBLISHED])
    lists = [
        [2.0 ** np.arange(-150, 129), largest, np.divide(largest, 2)],
        [_NAMED],
        [published, 1 / published, *roots(widths)],
        [*roots(sizes), sizes, np.outer(small, 1 / small).ravel(), np.log(small),
         math.pi * np.outer(small, 1 / small).ravel(), 1 - 10.0**-small, 1 + 10.0**-small,
         math.log(1e4) / np.arange(1, 513),  # the steps of sinusoids' frequencies
         2 * math.pi / np.concatenate([np.arange(1.0, 2049), widths])],  # and of angles: of a Fourier basis, or a day
    ]  # fmt: skip
    tiers = [np.sort(np.concatenate(parts)) for parts in lists]  # type: ignore[call-overload]
    counts = [np.count_nonzero(np.diff(forms[(_COMMON[0] <= forms) & (forms < _COMMON[1])])) for forms in tiers]
    return [(forms, math.log(_COMMON[1] / _COMMON[0]) / count) for forms, count in zip(tiers, counts, strict=True)]
