"""Tensors by name, outside a model: .safetensors and .npz files. Their values stay in the file until they are written.

The safetensors package takes and returns whole arrays, and has no bfloat16 in NumPy, so its header is handled here.
The format: https://github.com/huggingface/safetensors#format
"""

import json
import math
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from onnxinit.errors import OnnxInitError
from onnxinit.storage.payloads import FileRange, InMemory, Payload, whole
from onnxinit.storage.tensors import bits_of
from onnxinit.storage.write import Placement, Progress, stream

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
METADATA = "__metadata__"
AS_BYTES = "onnxinit.as_bytes"  # in the metadata: the ONNX type and the shape of each tensor that is saved as U8
RANDOM = "onnxinit.random"  # and the names of those that were random
_TYPES = {
    "BOOL": TensorProto.BOOL, "U8": TensorProto.UINT8, "I8": TensorProto.INT8, "U16": TensorProto.UINT16,
    "I16": TensorProto.INT16, "U32": TensorProto.UINT32, "I32": TensorProto.INT32, "U64": TensorProto.UINT64,
    "I64": TensorProto.INT64, "F16": TensorProto.FLOAT16, "BF16": TensorProto.BFLOAT16, "F32": TensorProto.FLOAT,
    "F64": TensorProto.DOUBLE, "F8_E4M3": TensorProto.FLOAT8E4M3FN, "F8_E5M2": TensorProto.FLOAT8E5M2,
}  # fmt: skip
_NAMES: dict[int, str] = {number: name for name, number in _TYPES.items()}
# These are read too. We save them as bytes, which older readers of the format can open.
_NEWER_TYPES = {
    "F8_E4M3FNUZ": TensorProto.FLOAT8E4M3FNUZ, "F8_E5M2FNUZ": TensorProto.FLOAT8E5M2FNUZ,
    "F8_E8M0": TensorProto.FLOAT8E8M0, "F6_E2M3": TensorProto.FLOAT6E2M3, "F6_E3M2": TensorProto.FLOAT6E3M2,
    "F4": TensorProto.FLOAT4E2M1, "C64": TensorProto.COMPLEX64,
}  # fmt: skip


class Weight(NamedTuple):
    """Its bytes are as in `raw_data`. Those of strings are a whole serialized TensorProto."""

    data_type: int
    shape: tuple[int, ...]
    payload: Payload
    is_random: bool = False  # by the word of the model that it came from
    custom_layer: str | None = None  # the class of the PyTorch module that holds it, unless that is PyTorch's own

    @classmethod
    def of(cls, values: NDArray[Any]) -> Weight:
        tensor = numpy_helper.from_array(_native(values))
        is_text = tensor.data_type == TensorProto.STRING
        return cls(tensor.data_type, values.shape, InMemory(tensor.SerializeToString() if is_text else tensor.raw_data))

    def read(self) -> NDArray[Any]:
        return numpy_helper.to_array(
            TensorProto(data_type=self.data_type, dims=self.shape, raw_data=whole(self.payload))
        )


def save_safetensors(weights: Mapping[str, Weight], path: Path, progress: Progress | None = None) -> None:
    header: dict[str, Any] = {}
    as_bytes, offset, placement = {}, 0, Placement()
    # The widest first, so that each lies aligned.
    for name, weight in sorted(
        weights.items(), key=lambda entry: -bits_of(entry[1].data_type) * (entry[1].data_type in _NAMES)
    ):
        kind, shape, end = _NAMES.get(weight.data_type), weight.shape, offset + weight.payload.nbytes
        if kind is None:
            as_bytes[name], kind, shape = (weight.data_type, shape), "U8", (weight.payload.nbytes,)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": (offset, end)}
        placement.append((offset, weight.payload))
        offset = end
    said = {AS_BYTES: as_bytes, RANDOM: [name for name, weight in weights.items() if weight.is_random]}
    if metadata := {key: json.dumps(value) for key, value in said.items() if value}:
        header[METADATA] = metadata
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    head = InMemory(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    stream({path: [(0, head), *((head.nbytes + start, payload) for start, payload in placement)]}, progress)


def read_safetensors(path: Path) -> dict[str, Weight]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        text = file.read(length) if length <= min(size, MAX_HEADER_BYTES) else b""
    weights = {}
    types = _TYPES | _NEWER_TYPES
    try:
        header = json.loads(text)
        metadata = header.pop(METADATA, None) or {}
        as_bytes, random = json.loads(metadata.get(AS_BYTES, "{}")), set(json.loads(metadata.get(RANDOM, "[]")))
        for name, entry in header.items():
            data_type, shape = as_bytes.get(name) or (types[entry["dtype"]], entry["shape"])
            start, end = (LENGTH_BYTES + length + offset for offset in entry["data_offsets"])
            is_sized = (
                data_type == TensorProto.STRING or end - start == (math.prod(shape) * bits_of(data_type) + 7) // 8
            )
            if not is_sized or not LENGTH_BYTES + length <= start <= end <= size:
                raise ValueError(name)
            weights[name] = Weight(data_type, tuple(shape), FileRange(path, start, end - start), name in random)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OnnxInitError(f"'{path}' is truncated, or no safetensors file of known types. Save it again.") from error
    return weights


def read_shard_index(path: Path) -> dict[Path, list[str]]:
    """Return each shard that a `model.safetensors.index.json` names, with the tensors that it must hold."""
    shards: dict[Path, list[str]] = {}
    try:
        for name, shard in json.loads(path.read_bytes())["weight_map"].items():
            shards.setdefault(path.parent / shard, []).append(name)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OnnxInitError(f"'{path}' has no weight_map that names shards. Pass each shard to --from.") from error
    return shards


class _Member:
    """An array in an .npz file, which may be compressed and so is read in one piece."""

    def __init__(self, archive: zipfile.ZipFile, member: str, nbytes: int) -> None:
        """The members share one open archive, since opening it reads the list of them all."""
        self.archive = archive
        self.member = member
        self.nbytes = nbytes
        self.chunk_bytes = max(nbytes, 1)

    def chunk(self, index: int) -> memoryview:
        try:
            with self.archive.open(self.member) as file:
                return _native(np.lib.format.read_array(file)).reshape(-1).view(np.uint8).data
        except Exception as error:  # A damaged file fails in NumPy, zipfile or zlib, each in its own way.
            raise _no_arrays(self.archive.filename) from error


def read_npz(path: Path, open_files: ExitStack) -> dict[str, Weight]:
    weights = {}
    try:
        archive = open_files.enter_context(zipfile.ZipFile(path))
        for member in archive.namelist():
            with archive.open(member) as file:
                is_first = np.lib.format.read_magic(file) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
                shape, _, dtype = read(file)
            if dtype.kind not in "biuf":  # Objects would have to be unpickled.
                raise ValueError(member)
            data_type = helper.np_dtype_to_tensor_dtype(dtype.newbyteorder("="))
            payload = _Member(archive, member, math.prod(shape) * dtype.itemsize)
            weights[member.removesuffix(".npy")] = Weight(data_type, shape, payload)
    except (ValueError, zipfile.BadZipFile) as error:
        raise _no_arrays(path) from error
    return weights


def _no_arrays(path: object) -> OnnxInitError:
    return OnnxInitError(f"'{path}' is damaged, or holds more than arrays of numbers. Save it with numpy.savez.")


def _native(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(values, values.dtype if values.dtype.isnative else values.dtype.newbyteorder("="), order="C")
