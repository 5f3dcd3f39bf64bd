"""Checksums that tell whether values have changed. They cost little beside writing, and resist no forger."""

import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxinit.storage.model import Model, clear
from onnxinit.storage.payloads import Absent, FileRange, InMemory, Payload, chunk_numbers
from onnxinit.storage.tensors import nbytes_of, tensors
from onnxinit.storage.varints import Varints
from onnxinit.storage.wire import LARGE_BYTES

WORD_BYTES = 8
VALUE_BITS = 24  # of a tensor's checksum. The 8 above them are its type.


class Summed:
    """A payload that adds up its 64-bit words as the writer takes them, so that nothing is drawn or read twice."""

    def __init__(self, payload: Payload) -> None:
        self.payload, self.nbytes, self.chunk_bytes = payload, payload.nbytes, payload.chunk_bytes
        self._sums: dict[int, int] = {}

    def chunk(self, index: int) -> bytes | memoryview:
        data = self.payload.chunk(index)
        self._sums[index] = _sum_of_words(data, index * self.chunk_bytes)
        return data

    def total(self) -> int:
        for index in chunk_numbers(self):
            if index not in self._sums:
                self.chunk(index)
        return sum(self._sums.values()) % 2**64


def _sum_of_words(data: bytes | memoryview, offset_bytes: int) -> int:
    """A word that two chunks share is padded with zeros in both, so the total does not depend on the chunks."""
    view = memoryview(data).cast("B")
    head = min(-offset_bytes % WORD_BYTES, len(view))
    tail = len(view) - (len(view) - head) % WORD_BYTES
    first = int.from_bytes(view[:head], "little") << 8 * (offset_bytes % WORD_BYTES)
    return first + int(np.frombuffer(view[head:tail], "<u8").sum()) + int.from_bytes(view[tail:], "little")


def sum_while_writing(model: Model) -> None:
    """The writer must still know a list of varints, and values that are absent, for what they are."""
    model.payloads[:] = [each if isinstance(each, Varints | Absent) else Summed(each) for each in model.payloads]


def checksum(payload: Payload) -> int:
    """32 bits, from the sum of its words."""
    total = (payload if isinstance(payload, Summed) else Summed(payload)).total()
    return zlib.crc32(total.to_bytes(WORD_BYTES, "little"))


def tensor_checksum(data_type: int, payload: Payload) -> int:
    return data_type << VALUE_BITS | checksum(payload) % (1 << VALUE_BITS)


def type_in(recorded: int) -> int:
    return recorded >> VALUE_BITS


def text_checksum(text: bytes, data_files: Iterable[Path]) -> int:
    """Of a model in a text format, which does not give back every field."""
    sums = sorted(checksum(FileRange(path, 0, path.stat().st_size)) for path in data_files)
    return zlib.crc32(repr(sums).encode(), zlib.crc32(text))


def model_checksum(model: Model) -> int:
    """Of its graph, its metadata and all its values, wherever those are stored."""
    proto, sums = model.copy().proto, list[int]()
    for tensor in tensors(proto):
        payload = model.payload(tensor)
        is_listed = not payload and not tensor.HasField("raw_data") and tensor.data_type != TensorProto.STRING
        if is_listed and nbytes_of(tensor) >= LARGE_BYTES:  # It gets a payload once it is read from a file.
            payload = InMemory(numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data)
        if payload and not isinstance(payload, Absent):
            sums.append(checksum(payload))
        if payload or (not tensor.raw_data and tensor.HasField("raw_data")):
            clear(tensor)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return zlib.crc32(repr(sums).encode(), zlib.crc32(proto.SerializeToString(deterministic=True)))
