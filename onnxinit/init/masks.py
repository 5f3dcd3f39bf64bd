"""Keep a mask that an exporter folded into a learned attention bias, while the bias is replaced."""

import numpy as np

from onnxinit.compare.terms import DEEP_FILL
from onnxinit.constants.rebuild import MASK_DEPTH, rebuild
from onnxinit.constants.round_numbers import Precision
from onnxinit.draw.encode import Encoded
from onnxinit.graph import walks
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Role
from onnxinit.verdicts.findings import Finding

PLAIN_FILL = 1e4  # for every deep fill that is small enough for the bias to show in its digits
HUGE_FILL = 1e10  # Beyond it no digit of a bias is left, so the fill stays as it is.
MAX_SHALLOW_VALUES = 1 << 24  # A shallow mask must show a pattern, for which it is read whole.


def mask_depth(finding: Finding) -> float | None:
    """Return the depth below which its values are a mask's, if it has one."""
    added = [use.end.node for use in finding.uses if use.role is Role.ADDEND and use.end.node]
    stored = finding.stored
    if stored.size <= 1 or not stored.is_float or stored.absent or not any(map(walks.feeds_softmax, added)):
        return None
    lowest = min(float(slab.min()) for slab in stored.slabs())
    if lowest <= -MASK_DEPTH and stored.size <= MAX_SHALLOW_VALUES:
        values = stored.read().reshape(stored.shape)
        is_apart = not ((values > -MASK_DEPTH) & (values < -MASK_DEPTH / 2)).any()
        if is_apart and rebuild(values <= -MASK_DEPTH, Precision(0)):
            return MASK_DEPTH
    return DEEP_FILL if lowest <= -DEEP_FILL else None


class Masked:
    """Fresh values, except where those from before are masked. There the fill is rounded to a power of ten."""

    def __init__(self, fresh: Encoded, before: Stored, depth: float) -> None:
        self.fresh = fresh
        self.before = before
        self.depth = depth
        self.nbytes = fresh.nbytes
        self.chunk_bytes = fresh.chunk_bytes

    def chunk(self, index: int) -> bytes:
        old = self.before.read(index * self.fresh.step, (index + 1) * self.fresh.step)
        depths = np.maximum(-old.astype(np.float64), 1)
        plain = -np.minimum(10 ** np.rint(np.log10(depths)), PLAIN_FILL).astype(old.dtype)
        fills = np.where(depths > HUGE_FILL, old, plain)
        return np.where(depths >= self.depth, fills, np.frombuffer(self.fresh.chunk(index), old.dtype)).tobytes()
