"""Read a model without its large payloads, and refuse a bad file by its cause."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper

from onnxinit.errors import OnnxInitError, wrong_type
from onnxinit.storage import paths, text, wire
from onnxinit.storage.model import DATA_FILE, ORIGIN, Model, clear, notes
from onnxinit.storage.payloads import READ_AHEAD_BYTES, Absent, FileRange, InMemory, Readable, whole
from onnxinit.storage.tensors import bits_of, bodies, nbytes_of, sparse_indices, tensors
from onnxinit.storage.varints import Varints

if TYPE_CHECKING:
    import onnx_ir

type ModelLike = str | os.PathLike[str] | ModelProto | bytes | onnx_ir.Model

WEIGHTLESS = "TRT_WEIGHTLESS"  # Polygraphy's mark, in the doc_string of a tensor without values
SPARSE = "SPARSE_2_4"  # after that mark, if two of every four values were zero
MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit on a message
LFS_POINTER = b"version https://git-lfs"
MAX_POINTER_BYTES = 1024  # by its specification
_EXPORT = "Export it to ONNX first."
_SIGNATURES = (  # offset, bytes there, what the file is
    (0, LFS_POINTER, "a Git LFS pointer, not the model. Run `git lfs pull`."),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch checkpoint. {_EXPORT}"),
    (0, b"\x80\x02", f"a pickle, such as a PyTorch checkpoint. {_EXPORT}"),
    (0, b"\x80\x04", f"a pickle, such as a PyTorch checkpoint. {_EXPORT}"),
    (0, b"\x89HDF", f"an HDF5 file, such as a Keras model. {_EXPORT}"),
    (0, b"GGUF", f"a GGUF file. {_EXPORT}"),
    (0, b"\x1f\x8b", "compressed with gzip. Unpack it first."),
    (0, b"<!doctype", "a web page, not the model. Download the raw file."),
    (4, b"ORTM", "in ONNX Runtime's .ort format. Pass the .onnx file that it was made from."),
    (4, b"TFL3", f"a TensorFlow Lite model. {_EXPORT}"),
    (8, b'{"', f"a safetensors file, which holds weights and no graph. {_EXPORT}"),
)
_TYPED = {"float_data": "<f4", "double_data": "<f8"}


def load(given: ModelLike, without_data: bool = False, argument: str = "model") -> Model:
    """Return a private copy of the model. With `without_data`, the tensors of a missing data file are Absent.

    `argument` is the name under which the user gave it.
    """
    if isinstance(given, str | os.PathLike):
        model, ranges = _read(Path(given))
    else:
        model, ranges = Model(_own_proto(given, argument)), []
    label = f"'{model.path}'" if model.path else "The model"
    if not model.proto.HasField("graph") or not (model.proto.opset_import or model.proto.ir_version in (1, 2)):
        raise OnnxInitError(f"{label} has no graph or no opset, so it is truncated or not ONNX. Export it again.")
    locate = cache(lambda location: paths.data_file(model.path, location, without_data))
    unclaimed, walked = dict(enumerate(ranges)), list(bodies(model.proto))
    for tensor in tensors(walked):
        _require_known_layout(tensor)
        if tensor.data_location == TensorProto.EXTERNAL:
            location = notes(tensor).get("location", "")
            model.assign(tensor, _external(model, tensor, locate(location)), DATA_FILE)
            tensor.external_data.add(key=ORIGIN, value=location)
        else:
            _adopt_inline(model, tensor, unclaimed)
    for indices in sparse_indices(walked):
        if indices.data_location == TensorProto.EXTERNAL:  # onnx's checker reads them, so they move into the proto.
            values = whole(_external(model, indices, locate(notes(indices).get("location", ""))))
            clear(indices)
            indices.raw_data = values
    if unclaimed:
        raise OnnxInitError(f"{label} stores a tensor's values twice, so it is damaged. Export it again.")
    return model


def is_model(given: object) -> bool:
    ir = sys.modules.get("onnx_ir")  # Whoever holds such a model has imported it.
    is_plain = isinstance(given, str | os.PathLike | ModelProto | bytes | bytearray | memoryview)
    return is_plain or (ir is not None and isinstance(given, ir.Model))


def _own_proto(given: Any, argument: str) -> ModelProto:
    if not is_model(given):
        raise wrong_type(argument, given, "a path, an onnx.ModelProto, its bytes or an onnx_ir.Model")
    if isinstance(given, ModelProto):
        return Model(given).copy().proto
    if isinstance(given, bytes | bytearray | memoryview):
        try:
            return ModelProto.FromString(bytes(given))
        except DecodeError as error:
            raise OnnxInitError(f"The model's bytes are {_diagnosis(bytes(given[:32]).lower(), error)}") from error
    ir = sys.modules["onnx_ir"]
    try:
        proto: ModelProto = ir.to_proto(ir.external_data.load_to_model(given.clone()))
    except (OSError, ValueError) as error:
        raise OnnxInitError(f"Cannot read the onnx-ir model's data: {error}. Pass the model's path.") from error
    return proto


def _read(path: Path) -> tuple[Model, list[range]]:
    try:
        if path.is_dir():
            raise OnnxInitError(f"'{path}' is a folder, and this takes one file. Pass the .onnx file inside it.")
        if path.exists() and not path.is_file():
            raise OnnxInitError(f"'{path}' is not a regular file. Save the model to a file first.")
        with path.open("rb", buffering=READ_AHEAD_BYTES) as file:
            size, head = path.stat().st_size, file.read(32).lower()
            if not size:
                raise OnnxInitError(f"'{path}' is empty. Download or export it again.")
            if text.text_format(path) and not head.startswith((text.BINARY_START, LFS_POINTER)):
                return Model(text.parse(path, path.read_bytes()), path, is_text=True), []
            try:
                data, ranges = wire.skim(file, size)
                return Model(ModelProto.FromString(data), path), ranges
            except DecodeError as error:
                raise OnnxInitError(f"'{path}' is {_diagnosis(head, error)}") from error
    except OSError as error:
        raise OnnxInitError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error


def _diagnosis(head: bytes, error: DecodeError) -> str:
    if isinstance(error, wire.TooDeepError) or "depth" in str(error).lower():
        return "nested deeper than protobuf reads, which is about 30 subgraphs. Flatten the control flow."
    known = (what for offset, mark, what in _SIGNATURES if head.startswith(mark.lower(), offset))
    return next(known, "truncated or not an ONNX model. Download or export it again.")


def _require_known_layout(tensor: TensorProto) -> None:
    try:
        bits_of(tensor.data_type)
    except KeyError:
        message = f"Tensor {tensor.name!r} has the unknown type {tensor.data_type}. Upgrade onnx, or export it again."
        raise OnnxInitError(message) from None
    if (dims := tensor.dims[:]) and min(dims) < 0:
        raise OnnxInitError(f"Tensor {tensor.name!r} has a negative size in {tensor.dims}. Export the model again.")


def _require_length(tensor: TensorProto, found: int, needed: int, unit: str = "bytes") -> None:
    if found != needed:
        raise OnnxInitError(
            f"Tensor {tensor.name!r} holds {found} {unit}, but its shape {tensor.dims} needs {needed}. "
            "The file is damaged: download or export it again."
        )


def _external(model: Model, tensor: TensorProto, path: Path | None) -> Readable:
    needed, where = nbytes_of(tensor), notes(tensor)
    if path is None:
        return Absent(tensor.name, needed)
    offset, length = where.get("offset") or "0", where.get("length") or str(needed)
    if not (offset + length).isdecimal():
        raise OnnxInitError(f"Tensor {tensor.name!r} has a bad offset or length in its data file. Export it again.")
    _require_length(tensor, int(length) or needed, needed)
    size = path.stat().st_size
    if size < MAX_POINTER_BYTES and FileRange(path, 0, size).read(0, size).startswith(LFS_POINTER):
        raise OnnxInitError(f"Data file {where['location']!r} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if int(offset) + needed > size:
        raise OnnxInitError(
            f"Data file {where['location']!r} ends before tensor {tensor.name!r} does. Download it again."
        )
    model.data_files.add(path)
    return FileRange(path, int(offset), needed)


def _adopt_inline(model: Model, tensor: TensorProto, unclaimed: dict[int, range]) -> None:
    """Check the length of a tensor that the model file holds, and give it a payload if it is large or weightless."""
    del tensor.external_data[:]
    needed = nbytes_of(tensor)
    typed = helper.tensor_dtype_to_field(tensor.data_type)
    is_marked = WEIGHTLESS in str(tensor.doc_string)
    if is_marked and getattr(tensor, typed) and not tensor.raw_data:
        tensor.ClearField("raw_data")  # Polygraphy empties that alone, and leaves the trained values in here.
    home = "raw_data" if tensor.HasField("raw_data") else typed
    values = getattr(tensor, home)
    if needed and not values:  # Data sets of architectures empty their tensors without a mark.
        model.assign(tensor, Absent(tensor.name, needed))
    elif home == "raw_data" or home in _TYPED:
        data = values if home == "raw_data" else np.asarray(values, _TYPED[home]).tobytes()
        payload = _claim(model, data, unclaimed) or InMemory(data)
        _require_length(tensor, payload.nbytes, needed)
        if needed >= wire.LARGE_BYTES:
            model.assign(tensor, payload, home)
    else:
        _adopt_list(model, tensor, home, unclaimed)


def _adopt_list(model: Model, tensor: TensorProto, home: str, unclaimed: dict[int, range]) -> None:
    """Each entry is one value, or one byte of 2-bit or 4-bit ones."""
    values, needed, bits = getattr(tensor, home), nbytes_of(tensor), bits_of(tensor.data_type)
    may_be_token = home in wire.VARINT_FIELDS and len(values) == wire.TOKEN_BYTES
    encoded = _claim(model, bytes(value & 0xFF for value in values), unclaimed) if may_be_token else None
    entries = needed if bits in (2, 4) else math.prod(tensor.dims)
    if encoded and needed >= wire.LARGE_BYTES and needed % entries == 0:
        payload = Varints(encoded, needed // entries)
        _require_length(tensor, payload.nbytes // (needed // entries), entries, "values")
        model.assign(tensor, payload, home)
        return
    if encoded:
        tensor.ClearField(home)
        with suppress(DecodeError):  # Its length then shows the damage.
            tensor.MergeFromString(wire.field(home, whole(encoded)))
    _require_length(tensor, len(getattr(tensor, home)), entries, "values")


def _claim(model: Model, data: bytes, unclaimed: dict[int, range]) -> FileRange | None:
    """Return the part of the file that this stands for, if it is a token."""
    number = wire.token_number(data)
    span = unclaimed.pop(number, None) if number is not None else None
    return FileRange(model.path, span.start, len(span)) if span and model.path else None
