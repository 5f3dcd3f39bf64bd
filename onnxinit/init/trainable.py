"""Which learned tensors a training loop changes, and how."""

from typing import NamedTuple

from onnx import TensorProto

from onnxinit.graph.records import Provenance
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Role
from onnxinit.verdicts.findings import Analysis, Finding

_NO_GRADIENT = {Role.CODING, Role.STEP, Role.UNREAD, Role.OPAQUE, Role.VOCABULARY}
MIN_TRAINABLE_BITS = 16  # Narrower floats are quantized values.


class Training(NamedTuple):
    role: Role
    is_statistic: bool  # so it gets no gradient

    @property
    def decays(self) -> bool:
        """He et al. spare the slopes, which weight decay would pull to a plain Relu."""
        return self.role in DRAWN


def find_trainable(analysis: Analysis) -> dict[Stored, Training]:
    found = {}
    for finding in filter(_is_trainable, analysis.learned):
        is_buffer = analysis.provenance.get(finding.stored) is Provenance.BUFFER
        found[finding.stored] = Training(finding.verdict.role, finding.is_statistic or is_buffer)
    return found


def _is_trainable(finding: Finding) -> bool:
    stored = finding.stored
    is_dense_tensor = isinstance(stored.proto, TensorProto) and stored.sparse_shape is None
    is_real = stored.is_float and stored.bits >= MIN_TRAINABLE_BITS
    return is_dense_tensor and is_real and finding.verdict.role not in _NO_GRADIENT
