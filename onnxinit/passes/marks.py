"""Take off the marks that `strip` and Polygraphy put on a weightless model."""

import re

from onnx import ModelProto, TensorProto

from onnxinit.passes.job import Job
from onnxinit.storage import recipe
from onnxinit.storage.load import WEIGHTLESS
from onnxinit.storage.tensors import tensors

_TENSOR_MARK = re.compile(rf" ?{WEIGHTLESS}(/\w*)?$")
_MODEL_MARK = re.compile(rf"(-?{WEIGHTLESS})+$")


def remove_marks(job: Job) -> bool:
    proto = job.model.proto
    if job.history.stripped or job.model.absent_bytes or WEIGHTLESS in str(proto.doc_string):
        recipe.forget(proto, recipe.STRIP)
        _remove_mark(proto, _MODEL_MARK)
        for tensor in tensors(proto):
            _remove_mark(tensor, _TENSOR_MARK)
    return False


def _remove_mark(part: ModelProto | TensorProto, mark: re.Pattern[str]) -> None:
    if isinstance(part.doc_string, str) and WEIGHTLESS in part.doc_string:
        was_absent = part.doc_string.startswith(WEIGHTLESS)  # An empty one, as skl2onnx writes, stays.
        part.doc_string = mark.sub("", part.doc_string)
        if was_absent and not part.doc_string:
            part.ClearField("doc_string")
