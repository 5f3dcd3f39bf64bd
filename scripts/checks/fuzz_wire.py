"""Fuzz the wire module against protobuf's own parser.

Usage: pip install atheris; python scripts/checks/fuzz_wire.py -max_total_time=600

Skimming, parsing, writing and splicing must accept what protobuf accepts, give the same model, and reject the rest.
"""

import io
import sys
import tempfile
from pathlib import Path

import atheris
from google.protobuf.message import DecodeError
from onnx import ModelProto

with atheris.instrument_imports(include=["onnxinit"]):
    from onnxinit.storage import wire

wire.LARGE_BYTES = 8  # so that short inputs reach every path
SEED = ModelProto(
    graph={
        "initializer": [{"raw_data": bytes(16)}, {"float_data": [1] * 4}, {"double_data": [1] * 2}],
        "node": [{"attribute": [{"t": {"raw_data": bytes(130)}, "g": {"initializer": [{"raw_data": bytes(9)}]}}]}],
    }
)


def canonical(data):
    try:
        return ModelProto.FromString(data).SerializeToString()
    except DecodeError:
        return None


def check(data):
    try:
        light, ranges = wire.skim(io.BytesIO(data), len(data))
        payloads = [data[span.start : span.stop] for span in ranges]
        pieces = wire.splice(ModelProto.FromString(light).SerializeToString(), payloads, len)
    except DecodeError:
        assert canonical(data) is None
    else:
        assert canonical(b"".join(pieces)) == canonical(data)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "seed").write_bytes(SEED.SerializeToString())
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()
