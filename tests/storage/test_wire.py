"""Skimming and splicing agree with protobuf, byte for byte."""

import io
import random

import pytest
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto

from onnxinit.storage import wire
from onnxinit.storage.tensors import tensors

SIZES = (0, 8, 120, 128, 1016, 1024, 16376, 16384, 20000)  # around the threshold, and where a length gains a byte
UNKNOWN_FIELD = b"\xfa\x3e\x03abc"


def random_tensor(rng, tensor):
    tensor.name, tensor.doc_string = "t" * rng.randrange(200), "d" * rng.choice((0, 2000))
    data = bytes(byte & 0x3F for byte in rng.randbytes(64)) * 400  # never a NaN
    tensor.MergeFromString(wire.field(rng.choice(list(wire.PAYLOAD_FIELDS)), data[: rng.choice(SIZES)]))
    tensor.MergeFromString(UNKNOWN_FIELD * rng.randrange(2))


def random_nodes(rng, body, depth):
    for _ in range(rng.randrange(3)):
        attribute = body.node.add(op_type="Op").attribute.add(name="a", f=1.5, i=-1)
        kind = attribute.type = rng.choice([AttributeProto.TENSOR, AttributeProto.TENSORS, AttributeProto.GRAPH])
        if kind == AttributeProto.GRAPH:
            random_graph(rng, attribute.g, depth + 1)
        else:
            random_tensor(rng, attribute.t if kind == AttributeProto.TENSOR else attribute.tensors.add())


def random_graph(rng, graph, depth=0):
    graph.MergeFromString(UNKNOWN_FIELD)
    for _ in range(rng.randrange(3)):
        random_tensor(rng, graph.initializer.add() if rng.random() < 0.8 else graph.sparse_initializer.add().values)
    if depth < 3:
        random_nodes(rng, graph, depth)


def random_model(seed):
    rng, model = random.Random(seed), ModelProto(ir_version=8, doc_string="x" * 3000)
    random_graph(rng, model.graph)
    random_nodes(rng, model.functions.add(), 0)
    random_graph(rng, model.training_info.add().algorithm)
    return model


def round_trip(data):
    """Skim, let protobuf parse and write the rest, and splice."""
    light, ranges = wire.skim(io.BytesIO(data), len(data))
    payloads = [data[span.start : span.stop] for span in ranges]
    return b"".join(wire.splice(ModelProto.FromString(light).SerializeToString(), payloads, len))


@pytest.mark.parametrize("seed", range(100))
def test_round_trip_is_exact_and_leaves_no_large_payload(seed):
    data = random_model(seed).SerializeToString()
    assert round_trip(data) == data
    for tensor in tensors(ModelProto.FromString(wire.skim(io.BytesIO(data), len(data))[0])):
        assert len(tensor.raw_data) + 4 * len(tensor.float_data) + 8 * len(tensor.double_data) < wire.LARGE_BYTES


@pytest.mark.parametrize("seed", range(50))
def test_splicing_other_lengths_equals_protobuf_s_own_output(seed):
    rng, marked, expected = random.Random(seed), random_model(seed), random_model(seed)
    payloads = []
    for tensor, twin in zip(tensors(marked), tensors(expected), strict=True):
        tensor.raw_data, twin.raw_data = wire.token(len(payloads)), rng.randbytes(rng.choice(SIZES))
        payloads.append(twin.raw_data)
    assert b"".join(wire.splice(marked.SerializeToString(), payloads, len)) == expected.SerializeToString()


@pytest.mark.parametrize("seed", range(50))
def test_whatever_protobuf_rejects_is_rejected(seed):
    rng, whole = random.Random(seed), random_model(seed).SerializeToString()
    for _ in range(40):
        data = bytearray(whole[3000 : rng.choice([None, rng.randrange(len(whole))])])
        data[:0] = whole[:3000]
        for _ in range(rng.randrange(3)):
            data[min(rng.choice([0, 3000]) + rng.randrange(300), len(data) - 1)] = rng.randrange(256)
        try:
            expected = ModelProto.FromString(bytes(data))
        except DecodeError:
            with pytest.raises(DecodeError):
                round_trip(bytes(data))
        else:
            assert ModelProto.FromString(round_trip(bytes(data))).SerializeToString() == expected.SerializeToString()
