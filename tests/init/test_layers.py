"""A layer knows its own bias, however the file adds and stores it."""

import numpy as np
import onnx
import pytest
from helpers import arrays, build, noise, save
from onnxruntime import quantization

import onnxinit
from onnxinit.init.layers import find_layers
from onnxinit.storage.load import load
from onnxinit.structure.context import Context
from onnxinit.verdicts.findings import Analysis

HEAD = "(float[4,16] x) => (float[4,8] y)"


def biases(model):
    return [layer.bias and layer.bias.stored.name for layer in find_layers(Analysis(Context(load(model))))]


@pytest.mark.parametrize(
    ("nodes", "bias"),
    [
        ("y = Gemm(x, w, b)", "b"),
        ("m = MatMul(x, w)  y = Add(b, m)", "b"),
        ("m = MatMul(x, w)  f = Flatten(m)  y = Add(f, b)", "b"),
        ("m = MatMul(x, w)  y = BatchNormalization(m, b, b, b, b)", None),
        ("m = MatMul(x, w)  r = Relu(m)  y = Add(r, b)", None),
    ],
)
def test_in_float(nodes, bias):
    assert biases(build(f"{HEAD} {{ {nodes} }}", w=(16, 8), b=(8,))) == [bias]


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter([{"x": noise(4, 16)}])

    def get_next(self):
        return next(self.samples, None)


@pytest.mark.parametrize("form", list(quantization.QuantFormat))
@pytest.mark.parametrize("operands", ["m, b", "b, m"])
def test_added_apart_and_statically_quantized(tmp_path, form, operands):
    model = build(f"{HEAD} {{ m = MatMul(x, w)  y = Add({operands}) }}", w=noise(16, 8), b=noise(8))
    quantization.quantize_static(save(model, tmp_path / "f.onnx"), tmp_path / "q.onnx", Samples(), form)
    assert biases(onnx.load(tmp_path / "q.onnx")) == ["b_quantized"]


def test_a_bias_that_an_exporter_merged_with_other_zeros_is_split_off_only_to_be_set():
    text = """(float[5,1,4] x, float[1,32] u) => (float[5,1,1,4] y, float[1,32] z) {
        y = LSTM<hidden_size=4>(x, w, r, zeros)  z = LayerNormalization<axis=0>(u, g, zeros) }"""
    model = build(text, w=(1, 16, 4), r=(1, 16, 4), g=(1, 32), zeros=np.zeros((1, 32), "f"))
    assert arrays(onnxinit.reinit(model).model).keys() == arrays(model).keys()
    opened = onnxinit.reinit(model, forget_bias=1).model
    lstm, norm = opened.graph.node
    assert (arrays(opened)[lstm.input[3]].sum(), arrays(opened)[norm.input[2]].any()) == (4, False)


def test_no_norm_goes_after_a_bias_whose_channels_have_moved():
    text = """(float[2,4,8,8] x) => (float[2,6,6,16] y) {
        c = Conv(x, w)  t = Transpose<perm=[0,2,3,1]>(c)  a = Add(t, b)  y = Relu(a) }"""
    model = build(text, w=(16, 4, 3, 3), b=(16,))
    assert biases(model) == ["b"]
    assert [each.restored for each in onnxinit.reinit(model, batchnorm=True).batchnorms] == [False]
