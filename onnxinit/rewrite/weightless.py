"""Remove learned values and mark their tensors as Polygraphy does, or take the marks off again."""

import re

from onnx import ModelProto, TensorProto

from onnxinit.analysis.stored import Stored
from onnxinit.rewrite import recipe
from onnxinit.rewrite.fill import rectifying_zero_points, reset_zero_points
from onnxinit.rewrite.prepare import Prepared
from onnxinit.storage.load import WEIGHTLESS
from onnxinit.storage.model import DATA_FILE, HOME, Model, clear, notes
from onnxinit.storage.sources import InMemory
from onnxinit.storage.tensors import tensors

SPARSE = "SPARSE_2_4"  # Polygraphy's note that two of every four values were zero
_TENSOR_MARK = re.compile(rf" ?{WEIGHTLESS}(/\w*)?$")
_MODEL_MARK = re.compile(rf"(-?{WEIGHTLESS})+$")


def strip(prepared: Prepared) -> None:
    model, attributes = prepared.analysis.graph.model, []
    external = prepared.external or bool(model.data_files)
    reset_zero_points(prepared, rectifying_zero_points(prepared))  # They show where a Relu was folded in.
    zero_points = {point for codes in prepared.requantized for point in codes.zero_points if not codes.tensor}
    for stored in (finding.stored for finding in prepared.analysis.findings if finding in prepared.chosen):
        if stored in zero_points:
            continue
        if isinstance(stored.proto, TensorProto):
            _mark(stored.proto)
        else:
            _blank(stored)
            attributes.append(stored.key)
    for tensor in tensors(model.proto):
        if notes(tensor).get(HOME) == DATA_FILE:
            model.assign(tensor, model.source(tensor) or InMemory(tensor.raw_data), "raw_data")
    model.proto.doc_string = "-".join(filter(None, [model.proto.doc_string, WEIGHTLESS]))
    recipe.record(model.proto, recipe.STRIP, ties=prepared.ties, attributes=attributes, external=external)


def unmark(model: Model) -> int:
    """Take the marks off, and return how many tensors were marked as 2:4 sparse."""
    recipe.forget(model.proto, recipe.STRIP)
    parts: list[tuple[ModelProto | TensorProto, re.Pattern[str]]] = [(model.proto, _MODEL_MARK)]
    parts += ((tensor, _TENSOR_MARK) for tensor in tensors(model.proto))
    sparse = 0
    for part, mark in parts:
        if isinstance(part.doc_string, str) and WEIGHTLESS in part.doc_string:
            sparse += part.doc_string.endswith(SPARSE)
            part.doc_string = mark.sub("", part.doc_string)
            if not part.doc_string:
                part.ClearField("doc_string")
    return sparse


def _mark(tensor: TensorProto) -> None:
    """Polygraphy splits the doc_string at its only slash, so one that has a slash of its own is lost."""
    clear(tensor)
    tensor.raw_data = b""
    own = tensor.doc_string if isinstance(tensor.doc_string, str) and "/" not in tensor.doc_string else ""
    tensor.doc_string = f"{own} {WEIGHTLESS}/".lstrip()


def _blank(stored: Stored) -> None:
    """A list of numbers in an attribute has no shape but its length, so it keeps that and holds zeros."""
    stored.assign(InMemory(bytes(stored.size * stored.dtype.itemsize)))
