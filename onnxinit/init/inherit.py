"""Find what carries over from each chosen tensor: from its values, or in a weightless file from the record."""

import math
from typing import Any

from onnx import TensorProto

from onnxinit.ops.facts import DRAWN, Role
from onnxinit.storage.load import SPARSE
from onnxinit.structure import inherited
from onnxinit.structure.inherited import NOTHING_INHERITED, Inherited
from onnxinit.structure.quantization import Quantized
from onnxinit.structure.unscaled import Unscaled
from onnxinit.structure.zeros import find_padding_rows, find_sparsity
from onnxinit.verdicts.findings import Analysis, Finding


def find_inherited(
    analysis: Analysis, chosen: set[Finding], requantized: list[Quantized], stripped: dict[str, Any] | None
) -> dict[str, Inherited]:
    if stripped:  # What is left of its values would mislead.
        return {key: Inherited(**parts) for key, parts in stripped.get("forms", {}).items()}
    found = {scale.key: Inherited(power_of_two=True) for scale in inherited.scales_in_powers_of_two(requantized)}
    for quantized in (quantized for quantized in requantized if quantized.is_input):
        key = quantized.scales[0].key
        found[key] = found.get(key, NOTHING_INHERITED)._replace(peak=inherited.coarse_peak(quantized))
    for finding in chosen:
        stored, role = finding.stored, finding.verdict.role
        if role in DRAWN and stored.sparse_shape is None and not finding.verdict.refusal:
            found[stored.key] = _zeros(analysis, finding)
        elif role is Role.DATA and stored.is_float and any(not node.facts.known for node in finding.readers):
            found[stored.key] = Inherited(positive=inherited.is_positive(stored))
    return {key: form for key, form in found.items() if form != NOTHING_INHERITED}


def input_stride(analysis: Analysis, finding: Finding) -> int | None:
    """How far apart a weight's input channels lie. Polygraphy's mark means 2:4 along those."""
    shape, out_axis = analysis.matrix(finding, finding.weight_use) or ((), 0)
    axis = 0 if out_axis else 1
    return math.prod(shape[axis + 1 :]) if len(shape) > 1 and shape[axis] % 4 == 0 else None


def _zeros(analysis: Analysis, finding: Finding) -> Inherited:
    stored, real = finding.stored, Unscaled.of(finding.stored, analysis.quantization)
    if stored.absent:
        is_marked = isinstance(stored.proto, TensorProto) and str(stored.proto.doc_string).endswith(SPARSE)
        stride = input_stride(analysis, finding) if is_marked else None
        return Inherited(sparse=(2, 4, stride)) if stride else NOTHING_INHERITED
    if sparse := find_sparsity(real):
        return Inherited(sparse=(int(sparse.kept), sparse.group, sparse.stride))
    lookups = (analysis.layout(use) for use in finding.uses if use.role is Role.EMBEDDING and use.is_only_moved)
    is_by_row = any(seen and not seen.out_axis and seen.fans.outputs == stored.shape[0] for seen in lookups)
    rows = find_padding_rows(real) if is_by_row else ()
    return Inherited(padding_rows=rows, row_values=real.size // stored.shape[0]) if rows else NOTHING_INHERITED
