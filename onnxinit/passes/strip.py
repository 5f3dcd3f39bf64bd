"""Remove learned values and mark their tensors as Polygraphy does."""

from dataclasses import replace

from onnx import TensorProto

from onnxinit.draw.encode import Encoded
from onnxinit.draw.rules import DEFAULT_SLOPE
from onnxinit.draw.values import Draw
from onnxinit.graph.stored import Stored
from onnxinit.init.fill import reset_counts
from onnxinit.init.inherit import marked_sparsity
from onnxinit.init.masks import Masked, mask_depth
from onnxinit.init.scales import reset_zero_points
from onnxinit.init.selection import Selection
from onnxinit.ops.facts import COUNTED, Role
from onnxinit.passes.job import Job
from onnxinit.storage import recipe
from onnxinit.storage.ledger import NewLedger
from onnxinit.storage.load import SPARSE, WEIGHTLESS
from onnxinit.storage.model import DATA_FILE, HOME, Model, clear, notes
from onnxinit.storage.payloads import InMemory
from onnxinit.storage.tensors import tensors
from onnxinit.verdicts.findings import NEUTRAL, Finding

_BLANK_VALUES = NEUTRAL | {Role.CODING: 1, Role.SLOPE: DEFAULT_SLOPE}  # Any other role gets 0.


def remove_values(job: Job, data_files: dict[str, list[str]]) -> NewLedger:
    """The last step of `strip`, after which the model cannot be analysed. `data_files` goes into the recipe."""
    selection = job.selection
    random = selection.random_once_replaced()
    reset_zero_points(selection)
    reset_counts(selection)
    staying = _staying_zero_points(selection)
    emptied = set()
    blanked = []
    for finding in selection.chosen_in_order():
        if finding.stored in staying:
            continue
        if _empty_or_blank(selection, finding):
            emptied.add(finding.stored.key)
        else:
            blanked.append(finding.stored.key)
    _move_into_model_file(job.model)
    proto = job.model.proto
    proto.doc_string = f"{proto.doc_string}-{WEIGHTLESS}" if proto.HasField("doc_string") else WEIGHTLESS
    _record(job, blanked, data_files)
    ledger = selection.ledger(random)
    return replace(ledger, random={key: checksum for key, checksum in ledger.random.items() if key not in emptied})


def _staying_zero_points(selection: Selection) -> set[Stored]:
    """A zero point that was just reset holds nothing learned, and is left unless it is a weight's long vector."""
    staying: set[Stored] = set()
    for quantized in selection.requantized:
        staying.update(point for point in quantized.zero_points if not quantized.tensor or point.size == 1)
    return staying


def _empty_or_blank(selection: Selection, finding: Finding) -> bool:
    """Return whether it was emptied. What cannot be is given a value that says nothing.

    An attribute has no place for the mark, Polygraphy fails on a marked scalar, and a mask has to stay.
    """
    stored = finding.stored
    role = finding.verdict.role
    if role in COUNTED:
        return False
    depth = mask_depth(finding)
    if isinstance(stored.proto, TensorProto) and stored.shape and not depth:
        sparse = selection.inherited_by(stored).sparse
        _mark(stored.proto, is_sparse=sparse is not None and sparse == marked_sparsity(selection.analysis, finding))
        return True
    blank = Encoded(Draw(_BLANK_VALUES.get(role, 0)), stored.size, stored.dtype, stored.bits)
    stored.assign(Masked(blank, stored.snapshot(), depth) if depth else blank)
    return False


def _mark(tensor: TensorProto, is_sparse: bool) -> None:
    """Polygraphy splits the doc_string at its only slash, so one that has a slash of its own is lost."""
    clear(tensor)
    tensor.raw_data = b""
    own = tensor.doc_string if isinstance(tensor.doc_string, str) and "/" not in tensor.doc_string else ""
    mark = f"{WEIGHTLESS}/{SPARSE}" if is_sparse else f"{WEIGHTLESS}/"
    tensor.doc_string = f"{own} {mark}".lstrip()


def _move_into_model_file(model: Model) -> None:
    for tensor in tensors(model.proto):
        if notes(tensor).get(HOME) == DATA_FILE:
            model.assign(tensor, model.payload(tensor) or InMemory(tensor.raw_data), "raw_data")


def _record(job: Job, blanked: list[str], data_files: dict[str, list[str]]) -> None:
    """docs/formats.md has the keys."""
    selection = job.selection
    learned = {finding.stored.key for finding in job.analysis.learned}
    made: dict[str, object] = {
        "ties": {key: tie for key, tie in selection.identities.ties.items() if key in learned},
        "prefix": selection.identities.prefix,
        "blanked": blanked,
        "external": job.history.had_data_file or bool(job.model.data_files),
    }
    if data_files:
        made["data_files"] = data_files
    made["forms"] = {key: inherited.recorded() for key, inherited in sorted(selection.inherited.items())}
    recipe.record(job.model.proto, recipe.STRIP, **made)
