"""Cut large tensor payloads out of a serialized model, and splice payloads back in.

Protobuf parses and writes everything else. A payload is swapped for a short token and the enclosing lengths are
corrected, so both directions are one walk. The encoding: https://protobuf.dev/programming-guides/encoding/
"""

import io
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

LARGE_BYTES = 1024  # onnx's own threshold for external data; shapes and axes stay below it
VARINT_FIELDS = {"int32_data": 5, "int64_data": 7, "uint64_data": 11}
PAYLOAD_FIELDS = {"raw_data": 9, "float_data": 4, "double_data": 10, **VARINT_FIELDS}  # three of plain values first
MAX_DEPTH = 100  # protobuf's own limit on nested messages
TOKEN_BYTES = 24  # a whole number of floats and of doubles
_MARK = os.urandom(8).hex().encode()  # ASCII, so it is valid in a typed field; random, so no file holds it
_VARINT, _LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_HEADER_BYTES = 20  # a tag and a length, each at most ten bytes


class TooDeepError(DecodeError):
    """Messages are nested deeper than protobuf parses."""


def token(number: int) -> bytes:
    return b"%s%08x" % (_MARK, number)


def token_number(payload: bytes) -> int | None:
    return int(payload[-8:], 16) if len(payload) == TOKEN_BYTES and payload.startswith(_MARK) else None


def field(name: str, payload: bytes) -> bytes:
    """Serialize one of a tensor's payload fields."""
    return _varint(PAYLOAD_FIELDS[name] << 3 | _LENGTH) + _varint(len(payload)) + payload


def skim(file: BinaryIO, size: int) -> tuple[bytes, list[range]]:
    """Return the model with `token(i)` in place of each large payload, and the byte range of each."""
    ranges: list[range] = []

    def cut(start: int, end: int) -> tuple[bytes, int]:
        ranges.append(range(start, end))
        return token(len(ranges) - 1), TOKEN_BYTES

    return b"".join(_walk(file, size, lambda start, end: end - start >= LARGE_BYTES, cut)), ranges


def splice[T](data: bytes, payloads: Sequence[T], size_of: Callable[[T], int]) -> list[bytes | T]:
    """Return the pieces of the model that has `payloads[i]` in place of each `token(i)`."""
    starts = [*(match.start() for match in re.finditer(_MARK, data)), len(data)]

    def paste(start: int, end: int) -> tuple[T, int]:
        payload = payloads[int(data[end - 8 : end], 16)]
        return payload, size_of(payload)

    return _walk(io.BytesIO(data), len(data), lambda start, end: starts[bisect_left(starts, start)] < end, paste)


def _walk[T](
    file: BinaryIO, size: int, wanted: Callable[[int, int], bool], swap: Callable[[int, int], tuple[T, int]]
) -> list[bytes | T]:
    """Copy a model, entering each `wanted` field and replacing the payloads found there."""
    pieces: list[bytes | T] = []

    def copy(start: int, end: int) -> None:
        file.seek(start)
        pieces.append(data := file.read(end - start))
        if len(data) != end - start:
            raise DecodeError

    def message(kind: str, start: int, end: int, depth: int) -> int:
        """Append the pieces of one message, and return by how many bytes it grew."""
        if depth > MAX_DEPTH:
            raise TooDeepError
        routes, copied, position, growth = _ROUTES[kind], start, start, 0
        while position < end:
            file.seek(position)
            header = file.read(_HEADER_BYTES)
            tag, length_at = _read_varint(header, 0)
            if tag & 7 == _LENGTH:
                length, body_at = _read_varint(header, length_at)
            elif tag & 7 == _VARINT:
                length, body_at = 0, _read_varint(header, length_at)[1]
            elif tag & 7 in _FIXED_BYTES:
                length, body_at = _FIXED_BYTES[tag & 7], length_at
            else:
                break  # A group, which no ONNX writer makes, or damage: protobuf judges the rest.
            head, body = position + length_at, position + body_at
            position = body + length
            if position > end or tag >> 3 == 0:
                raise DecodeError
            if tag in routes and wanted(body, position):
                copy(copied, head)
                slot = len(pieces)
                pieces.append(b"")
                if inner := routes[tag]:
                    length += message(inner, body, position, depth + 1)
                else:
                    piece, length = swap(body, position)
                    pieces.append(piece)
                pieces[slot] = prefix = _varint(length)
                copied, growth = position, growth + len(prefix) + length - (position - head)
        copy(copied, end)
        return growth

    message(ModelProto.DESCRIPTOR.name, 0, size, 0)
    return pieces


def _routes() -> dict[str, dict[int, str]]:
    """For each message that can hold a tensor: the tags to enter, and the message behind each ("" for a payload)."""
    holders = {"ModelProto", "GraphProto", "NodeProto", "AttributeProto", "FunctionProto", "TrainingInfoProto"}
    holders |= {"SparseTensorProto", "TensorProto"}
    messages = ModelProto.DESCRIPTOR.file.message_types_by_name
    routes = {
        name: {
            entry.number << 3 | _LENGTH: entry.message_type.name
            for entry in messages[name].fields
            # onnx's checker reads the indices of a sparse tensor, so they stay in the proto.
            if entry.message_type and entry.message_type.name in holders and entry.name != "indices"
        }
        for name in holders
    }
    return routes | {TensorProto.DESCRIPTOR.name: {number << 3 | _LENGTH: "" for number in PAYLOAD_FIELDS.values()}}


_ROUTES = _routes()


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    if start < len(data) and data[start] < 0x80:  # as nearly all are
        return data[start], start + 1
    value = shift = 0
    for byte in data[start : start + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, start + shift // 7
    raise DecodeError


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*encoded, value))
