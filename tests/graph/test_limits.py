"""Past each stated limit, a small file is refused within a cap on memory and processor time."""

import os

import onnx
import pytest
from helpers import build, cli, files
from onnx import helper

import onnxinit

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits")


def capped(tmp_path, model, *options, status=1):
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    (tmp_path / "m.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    message = cli("reinit", tmp_path / "m.onnx", "--device", "cpu", *options, status=status, preexec_fn=cap).stderr
    assert status != 1 or list(files(tmp_path)) == ["m.onnx"]
    return message


def calls(bodies):
    functions = "".join(
        f'<domain: "local", opset_import: ["": 17, "local": 1]> F{i} (v) => (out) {{ {body} }}'
        for i, body in enumerate(bodies)
    )
    return build(f"(float[1,4] x) => (float[1,4] y) {{ m = MatMul(x, w)  y = local.F0(m) }} {functions}", w=(4, 4))


def test_functions_that_double_at_every_level(tmp_path):
    bodies = [f"a = local.F{i + 1}(v)  out = local.F{i + 1}(a)" for i in range(40)]
    assert "over 1,000,000 nodes" in capped(tmp_path, calls([*bodies, "out = Relu(v)"]))


def test_functions_that_call_each_other(tmp_path):
    assert "call themselves" in capped(tmp_path, calls(["out = local.F1(v)", "out = local.F0(v)"]))


def test_a_cycle(tmp_path):
    assert "cycle" in capped(tmp_path, build("(float[1] x) => (float[1] y) { a = Add(x, y)  y = Relu(a) }"))


@pytest.mark.parametrize("depth", [40, 5000])
def test_subgraphs_nested_too_deep(tmp_path, depth):
    def wrapped(tag, data):
        length = onnx.TensorProto(raw_data=data).SerializeToString()[1:]
        return bytes([tag << 3 | 2]) + length

    graph = b""
    for _ in range(depth):
        graph = wrapped(1, wrapped(5, wrapped(6, graph)))  # node, attribute, g
    assert "nested deeper" in capped(tmp_path, wrapped(7, graph))


@pytest.mark.parametrize(
    ("options", "cause"), [((), "free"), (("--calibrate",), "free"), (("--scheme", "orthogonal"), "too many")]
)
def test_more_declared_bytes_than_the_machine_holds(tmp_path, options, cause):
    model = build("(float[1,?] x) => (float[1,?] y) { w = ConstantOfShape(s)  y = MatMul(x, w) }", s=[2**24, 2**24])
    assert cause in capped(tmp_path, model, *options)
    with pytest.raises(onnxinit.OnnxInitError, match="too large for a ModelProto"):
        onnxinit.reinit(model, verify=False)
    assert onnxinit.strip(model, verify=False).model.ByteSize() < 1000


def test_made_up_inputs_that_are_too_large(tmp_path):
    model = build("(float[1,4] x) => (float[1,4] y) { y = MatMul(x, w) }", w=(4, 4))
    model.graph.input.append(helper.make_tensor_value_info("huge", 1, [2**20, 2**20]))
    assert "1,073,741,824 bytes" in capped(tmp_path, model, status=3)
