"""Samples for types of 16 bits or fewer: every 16 random bits pick a row of quantiles that fills 16 bits of the tensor.

The rows can be encoded once, ahead of the draw, so a narrow type costs no more for each byte than float32 does.
"""

import math
from functools import cache

import numpy as np
from numpy.random import SFC64
from numpy.typing import NDArray

from onnxinit.draw.samplers import TRUNCATION, Floats

ROW_BITS = 16
ROWS = 1 << ROW_BITS
_GRID_POINTS = 1 << 14  # at which a density is summed
_REACH = {"gaussian": 6.0, "truncated": TRUNCATION, "uniform": 1.0}  # A normal's last quantile is at 4.3.
# A lattice pairs the quantiles more evenly than a shuffle: no two lanes, nor their squares, correlate beyond 0.001.
_LATTICE_STEP = 40503  # ROWS / phi
_LATTICE_SHIFT = 12345  # so that no row holds the lowest quantile in every lane


def lanes_for(bits: int) -> int:
    """How many values of this width fill a row, or 0 if none do."""
    return 0 if ROW_BITS % bits else ROW_BITS // bits


@cache
def quantiles(rnd_type: str) -> Floats:
    """The middles of equally likely slices, with a std of exactly 1."""
    edges = np.linspace(0, _REACH[rnd_type], _GRID_POINTS + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    density = np.ones(_GRID_POINTS) if rnd_type == "uniform" else np.exp(-(middles**2) / 2)
    below = np.concatenate([[0], np.cumsum(density)]) / density.sum()
    upper = np.interp(np.arange(1, ROWS, 2) / ROWS, below, edges)
    upper /= math.sqrt(np.mean(upper**2))
    return np.concatenate([-upper[::-1], upper], dtype=np.float32)


@cache
def ranks(lanes: int) -> NDArray[np.uint16]:
    """For each row, the quantile in each lane. Every lane holds every quantile once."""
    steps = np.array([pow(_LATTICE_STEP, lane, ROWS) for lane in range(lanes)], np.uint16)
    shifts = (np.arange(lanes) * _LATTICE_SHIFT).astype(np.uint16)
    return np.arange(ROWS, dtype=np.uint16)[:, None] * steps + shifts  # wraps around at ROWS


def pick_rows(bits: SFC64, count: int, lanes: int) -> NDArray[np.uint16]:
    """Enough rows for so many values."""
    rows = -(-count // lanes)
    return bits.random_raw(-(-rows // 4)).view(np.uint16)[:rows]


def sample(bits: SFC64, count: int, std: float, rnd_type: str, lanes: int) -> Floats:
    chosen = ranks(lanes).take(pick_rows(bits, count, lanes), axis=0).ravel()[:count]
    return quantiles(rnd_type).take(chosen) * np.float32(std)
