"""Whether a number was written by a person or a formula, rather than reached by training."""

import math
from functools import cache

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnxinit.analysis.stored import Array

FLOAT32_EPS = 2.0**-23
ULPS = 1.5  # exporters compute closed forms in float32, which can end a step away
_NAMED = (
    math.sqrt(2), math.sqrt(0.5), 1 / 3, 1 / 6, 1 / 255, 1 / 127.5, 127.5, 1.5,
    math.sqrt(2 / math.pi), 0.044715, 0.044715 * math.sqrt(2 / math.pi), 1.702,  # GELU's approximations
    0.18215, 0.13025,  # Stable Diffusion's latent scales
    math.pi, 2 * math.pi, math.pi / 2, math.log(2), math.log(10),
)  # fmt: skip
_LESS_COMMON = (
    1.6732632423543772, 1.0507009873554805, 1.6732632423543772 * 1.0507009873554805,  # SELU
    0.485, 0.456, 0.406, 0.229, 0.224, 0.225, 123.675, 116.28, 103.53, 58.395, 57.12, 57.375,  # ImageNet's statistics
    0.48145466, 0.4578275, 0.40821073, 0.26862954, 0.26130258, 0.27577711,  # CLIP's
    math.e, math.sqrt(math.pi), math.sqrt(2 * math.pi), math.log(2 * math.pi), math.log(2 * math.pi) / 2,
    math.pi / 4, math.pi / 180, math.log(10) / 10, math.log(10) / 20, math.log(1e4), math.log(100),
)  # fmt: skip


def evident(values: Array, witnessed: bool = True, slack: float = 0) -> NDArray[np.bool_]:
    """Say of each value whether it is a short decimal or a closed form.

    Half precision has so few numbers that a trained one often is, by chance. There the longer forms count only
    when `witnessed`: when the value's place or its repetition speaks for it too. `slack` is a further relative error.
    """
    coarse = values.dtype.itemsize <= 2
    dtype = values.dtype if coarse else np.dtype(np.float32)
    with np.errstate(all="ignore"):
        size = np.abs(values.astype(np.float64))
        digits = 1 + witnessed if coarse else 4
        unit = 10.0 ** (np.floor(np.log10(size)) + 1 - digits)
        forms = _closed_forms(coarse, witnessed or not coarse)
        above = np.searchsorted(forms, size).clip(1, len(forms) - 1)
        whole = np.rint(size * 2) / 2 if witnessed or not coarse else np.minimum(np.rint(size), 16)
        found: NDArray[np.bool_] = ~np.isfinite(size) | (size == 0) | (size >= (6e4 if coarse else 1e9))
        for guess in (np.rint(size / unit) * unit, whole):
            found |= (guess.astype(dtype) == size.astype(dtype)) | (abs(guess - size) <= slack * size)
        for guess in (forms[above - 1], forms[above]):
            close = abs(guess - size) <= (slack + ULPS * FLOAT32_EPS) * size
            found |= close | (guess.astype(dtype) == size.astype(dtype))
    return found


def precision(values: Array) -> Array:
    """Return the values in the coarsest type that holds them all, which is the one they were made in."""
    if values.dtype.itemsize <= 2:
        return values
    with np.errstate(all="ignore"):
        narrow = (values.astype(dtype) for dtype in (ml_dtypes.bfloat16, np.float16))
        return next((cast for cast in narrow if (cast.astype(values.dtype) == values).all()), values)


@cache
def _closed_forms(coarse: bool, long: bool) -> NDArray[np.float64]:
    forms = [np.array(_NAMED), 2.0 ** np.arange(-150, 128)]
    if long:
        if coarse:  # the widths of heads and of models
            sizes = np.outer([1, 3, 5], 2.0 ** np.arange(12)).ravel()
        else:
            sizes = np.concatenate([np.arange(1.0, 257), np.arange(264, 16385, 8), 2.0 ** np.arange(9, 33) - 1])
        heads, named = sizes[sizes <= 512], np.array([*_NAMED, *_LESS_COMMON])
        forms += [1 / sizes, sizes**0.5, sizes**-0.5, heads**-0.25, heads**0.25, named, 1 / named]
    if not coarse:
        small = np.arange(1.0, 17)
        forms += [np.outer(small, 1 / small).ravel(), np.log(small), 1 - 10.0**-small, 1 + 10.0**-small]
        forms.append(math.log(1e4) / np.concatenate([heads, heads[256:] - 1]))  # the step of sinusoid frequencies
    return np.sort(np.concatenate(forms))
