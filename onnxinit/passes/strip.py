"""Remove learned values and mark their tensors as Polygraphy does, or take the marks off again."""

import re
from dataclasses import replace

from onnx import ModelProto, TensorProto

from onnxinit.draw.encode import Encoded
from onnxinit.draw.rules import DEFAULT_SLOPE
from onnxinit.draw.values import Draw
from onnxinit.graph.stored import Stored
from onnxinit.init.fill import reset_counts
from onnxinit.init.inherit import input_stride
from onnxinit.init.masks import Masked, mask_depth
from onnxinit.init.prepare import Prepared
from onnxinit.init.scales import reset_zero_points
from onnxinit.ops.facts import COUNTED, Role
from onnxinit.storage import recipe
from onnxinit.storage.ledger import NewLedger
from onnxinit.storage.load import SPARSE, WEIGHTLESS
from onnxinit.storage.model import DATA_FILE, HOME, Model, clear, notes
from onnxinit.storage.payloads import InMemory
from onnxinit.storage.tensors import tensors
from onnxinit.structure.quantization import Quantized
from onnxinit.verdicts.findings import NEUTRAL

_TENSOR_MARK = re.compile(rf" ?{WEIGHTLESS}(/\w*)?$")
_MODEL_MARK = re.compile(rf"(-?{WEIGHTLESS})+$")


def strip(prepared: Prepared, data_files: dict[str, list[str]]) -> NewLedger:
    random, emptied = prepared.random_once_replaced(), set[str]()
    model, blanked = prepared.analysis.graph.model, []
    external = prepared.external or bool(model.data_files)
    reset_zero_points(prepared)
    reset_counts(prepared)
    zero_points = {
        point for quantized in prepared.requantized for point in quantized.zero_points if _stays(quantized, point)
    }
    for finding in prepared.analysis.findings:
        stored, role = finding.stored, finding.verdict.role
        if finding not in prepared.chosen or stored in zero_points:
            continue
        depth = mask_depth(finding)
        if role in COUNTED:
            blanked.append(stored.key)
        elif isinstance(stored.proto, TensorProto) and stored.shape and not depth:
            sparse = prepared.form(stored).sparse
            _mark(stored.proto, bool(sparse) and sparse == (2, 4, input_stride(prepared.analysis, finding)))
            emptied.add(stored.key)
        else:  # An attribute has no place for the mark, and Polygraphy fails on a marked scalar.
            value = 1 if role is Role.CODING else NEUTRAL.get(role, DEFAULT_SLOPE if role is Role.SLOPE else 0)
            neutral = Encoded(Draw(value), stored.size, stored.dtype, stored.bits)
            stored.assign(Masked(neutral, stored.snapshot(), depth) if depth else neutral)
            blanked.append(stored.key)
    for tensor in tensors(model.proto):
        if notes(tensor).get(HOME) == DATA_FILE:
            model.assign(tensor, model.payload(tensor) or InMemory(tensor.raw_data), "raw_data")
    model.proto.doc_string = "-".join(filter(None, [model.proto.doc_string, WEIGHTLESS]))
    forms = {key: form.recorded() for key, form in sorted(prepared.forms.items())}
    learned = {finding.stored.key for finding in prepared.analysis.findings if finding.verdict.learned}
    shared = {"ties": {key: tie for key, tie in prepared.ties.items() if key in learned}, "prefix": prepared.prefix}
    storage: dict[str, object] = {"external": external} | ({"data_files": data_files} if data_files else {})
    recipe.record(model.proto, recipe.STRIP, **shared, blanked=blanked, **storage, forms=forms)
    ledger = prepared.ledger(random)
    return replace(ledger, random={key: checksum for key, checksum in ledger.random.items() if key not in emptied})


def is_marked(model: Model) -> bool:
    return bool(model.absent_bytes) or WEIGHTLESS in str(model.proto.doc_string)


def unmark(model: Model) -> None:
    recipe.forget(model.proto, recipe.STRIP)
    parts: list[tuple[ModelProto | TensorProto, re.Pattern[str]]] = [(model.proto, _MODEL_MARK)]
    parts += ((tensor, _TENSOR_MARK) for tensor in tensors(model.proto))
    for part, mark in parts:
        if isinstance(part.doc_string, str) and WEIGHTLESS in part.doc_string:
            part.doc_string = mark.sub("", part.doc_string)
            if not part.doc_string:
                part.ClearField("doc_string")


def _stays(quantized: Quantized, point: Stored) -> bool:
    """A zero point that was just reset holds nothing learned, and is left unless there are many of them."""
    return not quantized.tensor or point.size == 1


def _mark(tensor: TensorProto, is_sparse: bool) -> None:
    """Polygraphy splits the doc_string at its only slash, so one that has a slash of its own is lost."""
    clear(tensor)
    tensor.raw_data = b""
    own = tensor.doc_string if isinstance(tensor.doc_string, str) and "/" not in tensor.doc_string else ""
    tensor.doc_string = f"{own} {WEIGHTLESS}/{SPARSE * is_sparse}".lstrip()
