"""Weightless files: ours, Polygraphy's, ConstantOfShape's, and those whose data file is missing."""

import json

import numpy as np
import onnx
import pytest
from helpers import ROOT, arrays, assert_uniform, build, conv_relu, files, fresh, noise, save

import onnxinit


def language_model():
    text = """(int64[1,8] i) => (float[1,8,300] y) { e = Gather(table, i)  p = Add(e, positions)  s = Mul(p, gain)
        q = MatMul(s, w)  k = Transpose<perm=[0,2,1]>(q)  a = MatMul(q, k)  m = Add(a, mask)  o = Softmax(m)
        v = MatMul(o, q)  y = MatMul(v, head) }"""
    mask = np.triu(np.full((8, 8), -1e9, np.float32), 1)
    return build(
        text, table=noise(300, 32), positions=(8, 32), gain=(), w=(32, 32), mask=mask, head=noise(300, 32).T.copy()
    )


@pytest.mark.parametrize("external", [False, True])
def test_stripped_file_is_one_small_file_that_refills_as_its_source(tmp_path, external):
    source = save(language_model(), tmp_path / "m.onnx", external)
    result = onnxinit.strip(source)
    assert result.verification.status == "verified" and result.output.stat().st_size < 1500
    assert not list(tmp_path.glob("m.stripped.onnx.*"))
    stripped = onnx.load(result.output)
    assert stripped.doc_string == "TRT_WEIGHTLESS"
    for tensor, original in zip(stripped.graph.initializer, language_model().graph.initializer, strict=True):
        assert (tensor.name, tensor.dims, tensor.data_type) == (original.name, original.dims, original.data_type)
        unmarked = {"mask": (original.raw_data, ""), "gain": (np.float32(1).tobytes(), "")}
        assert (tensor.raw_data, tensor.doc_string) == unmarked.get(tensor.name, (b"", "TRT_WEIGHTLESS/"))
    direct, refilled = (arrays(onnxinit.reinit(path, seed=5, kaiming=True).output) for path in (source, result.output))
    assert all(np.array_equal(direct[name], refilled[name]) for name in direct)
    assert (tmp_path / "m.stripped.reinit.onnx.data").exists() == external


def test_format_1_still_refills():
    """This file was written by the first release, and must open in every later one."""
    model = onnx.load(ROOT / "tests" / "data" / "format1.stripped.onnx")
    after = fresh(model)
    np.testing.assert_array_equal(after["table"].T, after["head"])
    assert_uniform(after["w"], 32)
    assert after["gain"] == 1


def test_a_newer_format_is_refused():
    stripped = onnxinit.strip(conv_relu()).model
    stripped.metadata_props[0].value = json.dumps({"format": 2})
    with pytest.raises(onnxinit.OnnxInitError, match=r"format 2\. Upgrade"):
        onnxinit.reinit(stripped)


def test_polygraphy_s_marks_are_filled_and_removed():
    model = conv_relu()
    model.doc_string = "notes-TRT_WEIGHTLESS"
    model.graph.initializer[0].raw_data, model.graph.initializer[0].doc_string = b"", "TRT_WEIGHTLESS/SPARSE_2_4"
    result = onnxinit.reinit(model, factor_type="in")
    assert_uniform(arrays(result.model)["w"][arrays(result.model)["w"] != 0], 72)
    assert b"WEIGHTLESS" not in result.model.SerializeToString() and result.model.doc_string == "notes"
    assert "2:4 sparse" in result.tensors[0].reason


def test_a_weightless_model_is_not_passed_on_half_filled():
    stripped = onnxinit.strip(conv_relu()).model
    with pytest.raises(onnxinit.OnnxInitError, match=r"'w'.*no values"):
        onnxinit.reinit(stripped, keep="w")
    with pytest.raises(onnxinit.OnnxInitError, match="'w' has no values"):
        onnxinit.relu_to_prelu(stripped)
    assert onnxinit.verify(stripped).verification.status == "unverified"


def test_constant_of_shape_weights_are_filled():
    text = """(float[1,16,8,10] x) => (float[1,32,6,8] y) { w = ConstantOfShape<value = float[1] {0.02}>(ws)
        g = ConstantOfShape<value = float[1] {0.02}>(gs)  b = ConstantOfShape(gs)
        c = Conv(x, w, b)  y = InstanceNormalization(c, g, b) }"""
    result = onnxinit.reinit(build(text, ws=[32, 16, 3, 3], gs=[32], ir=3, opset=9), factor_type="in").model
    assert_uniform(arrays(result)["w"], 144)
    assert (arrays(result)["g"] == 1).all()
    assert [node.op_type for node in result.graph.node] == ["ConstantOfShape", "Conv", "InstanceNormalization"]


def test_without_data_gives_what_the_whole_model_would(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx", external=True)
    whole = onnxinit.reinit(source)
    expected = files(tmp_path)
    (tmp_path / "m.onnx.data").unlink()
    del expected["m.onnx.data"]
    assert onnxinit.reinit(source, without_data=True).verification == whole.verification
    assert files(tmp_path) == expected


def test_without_data_refuses_what_may_be_a_constant(tmp_path):
    source = save(language_model(), tmp_path / "m.onnx", external=True)
    (tmp_path / "m.onnx.data").unlink()
    with pytest.raises(onnxinit.OnnxInitError, match=r"Cannot replace 'gain', 'mask': .*may be a constant"):
        onnxinit.reinit(source, without_data=True)


@pytest.mark.parametrize("command", [onnxinit.strip, onnxinit.reinit])
def test_traces_and_paths_go_and_the_rest_is_listed(command):
    model = conv_relu(ir=10)
    conv, relu = model.graph.node
    conv.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="in forward\n  return self.secret(x)")
    conv.metadata_props.add(key="namespace", value="net: Net/conv: Conv2d")
    relu.doc_string = "net.py(12): secret"
    model.graph.doc_string = "from C:\\Users\\secret\\net"
    model.metadata_props.add(key="checkpoint", value="/srv/secret/best.pt")
    model.metadata_props.add(key="licence", value="see https://example.org/terms/of/use")
    result = command(model)
    assert b"secret" not in result.model.SerializeToString()
    assert result.scrubbed == onnxinit.Scrubbed(4, ("model metadata licence", "node metadata namespace"))


def test_padding_that_passes_through_a_layer_is_no_missing_weight():
    text = """(float[2,4] x) => (float[3,4] y) { z = ConstantOfShape(s)  p = MatMul(z, w)  m = MatMul(x, w)
        y = Concat<axis=0>(p, m) }"""
    model = build(text, s=[1, 4], w=(4, 4))
    assert onnxinit.reinit(model).model.graph.node == model.graph.node


def test_tensors_that_were_emptied_without_a_mark_are_filled_and_that_is_said():
    model = conv_relu()
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
    result = onnxinit.reinit(model)
    assert "had no values for 'w', 'b'" in result.notes[0]
    assert result.model == onnxinit.reinit(conv_relu()).model


@pytest.mark.parametrize("doc_string", [None, "", "A model"])
def test_strip_and_then_reinit_gives_the_bytes_of_reinit_alone(doc_string):
    model = conv_relu()
    if doc_string is not None:
        model.doc_string = doc_string
    direct, refilled = (onnxinit.reinit(each, verify=False).model for each in (model, onnxinit.strip(model).model))
    assert direct.SerializeToString() == refilled.SerializeToString()
