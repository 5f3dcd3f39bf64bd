"""onnx's text formats, which go by a file's extension as in `onnx.load` and `onnx.save`."""

import codecs
import warnings
from pathlib import Path

from onnx import ModelProto, serialization, shape_inference

from onnxinit.errors import OnnxInitError

UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
BINARY_START = b"\x08"  # the tag of `ir_version`, with which every writer starts, and no text does


def text_format(path: Path) -> str | None:
    name = serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def parse(path: Path, data: bytes) -> ModelProto:
    name = text_format(path) or ""
    try:
        with warnings.catch_warnings(action="ignore"):  # that one of them is experimental
            text = data.decode("utf-16" if data.startswith(UTF16_MARKS) else "utf-8-sig")
            model: ModelProto = serialization.registry.get(name).deserialize_proto(text.encode(), ModelProto())
    except Exception as error:  # Each format's parser has its own.
        cause = " ".join(str(error).split())[:200]
        raise OnnxInitError(f"'{path}' is not a model in onnx's {name} format: {cause}. Export it again.") from error
    return model


def serialize(path: Path, model: ModelProto) -> bytes:
    name = text_format(path) or ""
    try:
        data: bytes = serialization.registry.get(name).serialize_proto(model)
    except shape_inference.InferenceError as error:  # Its printer needs every tensor's values.
        raise OnnxInitError(f"onnx's {name} format cannot hold this model: {error}. Name the output .onnx.") from error
    return data
