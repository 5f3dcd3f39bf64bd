"""Find what each chosen tensor inherits from its source: from its values, or in a stripped file from the recipe."""

import math
from typing import Any

from onnx import TensorProto

from onnxinit.ops.facts import DRAWN, Role
from onnxinit.storage.load import SPARSE
from onnxinit.structure.inherited import NOTHING_INHERITED, Inherited, coarse_peak, is_positive, scales_in_powers_of_two
from onnxinit.structure.quantization import Quantized
from onnxinit.structure.unscaled import Unscaled
from onnxinit.structure.zeros import find_padding_rows, find_sparsity
from onnxinit.verdicts.findings import Analysis, Finding

MARKED_KEPT, MARKED_GROUP = 2, 4  # Polygraphy's mark stands for 2:4 sparsity along a weight's input channels.


def find_inherited(
    analysis: Analysis, chosen: set[Finding], requantized: list[Quantized], stripped: dict[str, Any]
) -> dict[str, Inherited]:
    """By key. Most tensors inherit nothing, and are left out."""
    if stripped:  # What is left of its values would mislead.
        return {key: Inherited(**parts) for key, parts in stripped.get("forms", {}).items()}
    found = {scale.key: Inherited(power_of_two=True) for scale in scales_in_powers_of_two(requantized)}
    for quantized in requantized:
        if quantized.is_input:
            key = quantized.scales[0].key
            found[key] = found.get(key, NOTHING_INHERITED)._replace(peak=coarse_peak(quantized))
    for finding in chosen:
        stored = finding.stored
        role = finding.verdict.role
        if role in DRAWN and stored.sparse_shape is None and not finding.verdict.refusal:
            found[stored.key] = _zeros(analysis, finding)
        elif role is Role.DATA and stored.is_float and any(not node.facts.known for node in finding.readers):
            found[stored.key] = Inherited(positive=is_positive(stored))
    return {key: inherited for key, inherited in found.items() if inherited != NOTHING_INHERITED}


def marked_sparsity(analysis: Analysis, finding: Finding) -> tuple[int, int, int] | None:
    """The sparsity that Polygraphy's mark would mean on this weight, if it can have it."""
    shape, out_axis = analysis.matrix(finding, finding.weight_use) or ((), 0)
    in_axis = 0 if out_axis else 1
    if len(shape) < 2 or shape[in_axis] % MARKED_GROUP:
        return None
    return MARKED_KEPT, MARKED_GROUP, math.prod(shape[in_axis + 1 :])


def _zeros(analysis: Analysis, finding: Finding) -> Inherited:
    """A weight's N:M sparsity, or an embedding's padding rows."""
    stored = finding.stored
    if stored.absent:
        is_marked = isinstance(stored.proto, TensorProto) and str(stored.proto.doc_string).endswith(SPARSE)
        return Inherited(sparse=marked_sparsity(analysis, finding)) if is_marked else NOTHING_INHERITED
    tensor = Unscaled.of(stored, analysis.quantization)
    if sparse := find_sparsity(tensor):
        return Inherited(sparse=(int(sparse.kept), sparse.group, sparse.stride))
    if _is_looked_up_by_row(analysis, finding) and (rows := find_padding_rows(tensor)):
        return Inherited(padding_rows=rows, row_values=tensor.size // stored.shape[0])
    return NOTHING_INHERITED


def _is_looked_up_by_row(analysis: Analysis, finding: Finding) -> bool:
    for use in finding.uses:
        layout = analysis.layout(use) if use.role is Role.EMBEDDING and use.is_only_moved else None
        if layout and layout.out_axis == 0 and layout.fans.outputs == finding.stored.shape[0]:
            return True
    return False
