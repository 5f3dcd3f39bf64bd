"""Centred float32 samples of a given std, from raw random bits.

NumPy guarantees the bit stream of SFC64 across releases, but not its distributions, and these are faster.
"""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import SFC64
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

Floats = NDArray[np.float32]

TRUNCATION = 2.0  # JAX and Keras cut at two deviations ...
TRUNCATED_STD = 0.87962566103423978  # ... which leaves this std, and they scale it back


class _Digest(ISeedSequence):
    """A hash as the generator's state, which spares each block a SeedSequence."""

    def __init__(self, key: str) -> None:
        self.digest = hashlib.blake2b(key.encode(errors="backslashreplace")).digest()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        return np.frombuffer(self.digest, dtype, n_words)


def stream(key: str) -> SFC64:
    return SFC64(_Digest(key))  # type: ignore[arg-type]


def _words(bits: SFC64, count: int) -> tuple[NDArray[np.int32], Floats]:
    """Return an even number of random integers, and the same memory as floats to overwrite them with."""
    raw = bits.random_raw((count + 1) // 2)
    return raw.view(np.int32), raw.view(np.float32)


def uniform(bits: SFC64, count: int, std: float) -> Floats:
    words, values = _words(bits, count)
    np.copyto(values, words, casting="unsafe")
    values *= np.float32(std * math.sqrt(3) / 2**31)
    return values[:count]


def gaussian(bits: SFC64, count: int, std: float) -> Floats:
    """Box-Muller. The radius has 31 bits, so the tails reach 6.6 deviations."""
    words, values = _words(bits, count)
    half = len(words) // 2
    words[:half] |= 1  # never zero, so that the logarithm is finite
    np.copyto(values, words, casting="unsafe")
    radius, angle = np.abs(values[:half]), values[half:]
    radius *= np.float32(2.0**-31)
    np.log2(radius, out=radius)
    radius *= np.float32(-2 * math.log(2))
    np.sqrt(radius, out=radius)
    radius *= np.float32(std)
    angle *= np.float32(math.pi / 2**31)
    np.cos(angle, out=values[:half])
    np.sin(angle, out=angle)
    halves = values.reshape(2, half)
    halves *= radius
    return values[:count]


def truncated(bits: SFC64, count: int, std: float) -> Floats:
    wide = std / TRUNCATED_STD
    values = gaussian(bits, count, wide)
    outside = np.flatnonzero(np.abs(values) > TRUNCATION * wide)
    if outside.size:
        values[outside] = truncated(bits, outside.size, std)
    return values


SAMPLERS: dict[str, Callable[[SFC64, int, float], Floats]] = {
    "uniform": uniform,
    "gaussian": gaussian,
    "truncated": truncated,
}
