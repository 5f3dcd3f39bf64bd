"""Keep a mask that an exporter folded into a learned attention bias, while the bias is replaced."""

import numpy as np

from onnxinit.analysis import places
from onnxinit.analysis.findings import Finding
from onnxinit.analysis.formulas import MASK_FILL
from onnxinit.analysis.operators import Role
from onnxinit.analysis.stored import Stored
from onnxinit.draw.encode import Encoded

PLAIN_FILL = -1e4  # for every fill that is small enough for the bias to show in its digits
HUGE_FILL = -1e10


def is_masked(finding: Finding) -> bool:
    added = [use.end.node for use in finding.uses if use.role is Role.ADDEND and use.end.node]
    stored = finding.stored
    if stored.size <= 1 or not stored.is_float or stored.absent or not any(map(places.feeds_softmax, added)):
        return False
    return any((slab <= -MASK_FILL).any() for slab in stored.slabs())


class Masked:
    """Fresh values, except where those from before are masked."""

    def __init__(self, fresh: Encoded, before: Stored) -> None:
        self.fresh, self.nbytes, self.chunk_bytes = fresh, fresh.nbytes, fresh.chunk_bytes
        self.before = before

    def chunk(self, index: int) -> bytes:
        old = self.before.read(index * self.fresh.step, (index + 1) * self.fresh.step)
        fills = np.where(old.astype(np.float64) < HUGE_FILL, old, np.array(PLAIN_FILL, old.dtype))
        return np.where(old <= -MASK_FILL, fills, np.frombuffer(self.fresh.chunk(index), old.dtype)).tobytes()
