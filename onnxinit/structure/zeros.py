"""The zeros in a learned tensor that are structure: N:M sparsity, which decides speed, and padding rows."""

import math

import numpy as np

from onnxinit.constants.round_numbers import FEW
from onnxinit.draw.overlays import Sparse
from onnxinit.graph.stored import SLAB_VALUES, Array
from onnxinit.structure.unscaled import Unscaled

GROUPS = (2, 4, 8, 16)
MIN_GROUPS = 32  # Fewer can fit a pattern by chance.
GLANCE_VALUES = 256
MIN_ZEROS_AT_A_GLANCE = 0.3  # A pattern leaves half or more.
TESTED_VALUES = 1 << 16


def find_sparsity(real: Unscaled) -> Sparse | None:
    """A pattern holds if no group has more than N values, and most have just so many. Any axis may have it."""
    if real.size < GROUPS[0] * MIN_GROUPS or np.mean(real.read(0, GLANCE_VALUES) == 0) < MIN_ZEROS_AT_A_GLANCE:
        return None
    head = real.read(0, TESTED_VALUES) != 0
    shape = real.stored.shape if real.size == real.stored.size else ()
    strides = sorted({1, *(math.prod(shape[axis:]) for axis in range(1, len(shape)))})
    for group in GROUPS:
        for stride in (stride for stride in strides if real.size % (group * stride) == 0):
            if _starts_with_a_dense_group(head, group, stride):
                continue
            span = min(max(TESTED_VALUES // (group * stride), 1) * group * stride, real.size)
            ends = np.concatenate([real.read(start, start + span) != 0 for start in {0, real.size - span}])
            counts = ends.reshape(-1, group, stride).sum(axis=1)
            kept = int(counts.max())
            if 0 < kept <= group // 2 and counts.size >= MIN_GROUPS and np.mean(counts == kept) > 0.5:
                return Sparse(kept, group, stride)
    return None


def _starts_with_a_dense_group(is_filled: Array, group: int, stride: int) -> bool:
    """Whether one of the first groups is over half full, which rules the pattern out before more is read."""
    block = group * stride
    count = min(max(GLANCE_VALUES // block, 1), len(is_filled) // block)
    whole = is_filled[: count * block]
    return bool((whole.reshape(-1, group, stride).sum(axis=1) > group // 2).any())


def find_padding_rows(real: Unscaled) -> tuple[int, ...]:
    """The few rows of an embedding that are all zero. More than a few tell of pruning, unless they fill up its end."""
    rows = real.stored.shape[0]
    width, found = real.size // rows, []
    step = max(SLAB_VALUES // width, 1) if real.stored.payload else rows
    for first in range(0, rows, step):
        slab = real.read(first * width, min(first + step, rows) * width).reshape(-1, width)
        likely = np.flatnonzero(slab[:, 0] == 0)
        found += (first + likely[(slab[likely] == 0).all(axis=1)]).tolist()
    if len(found) > FEW:
        found = [row for at, row in enumerate(found) if rows - row != len(found) - at]
    return tuple(found) if len(found) <= min(FEW, rows - 1) and width > 1 else ()
