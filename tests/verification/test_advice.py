"""Failures and warnings say only what is true, and advise only what can help."""

import numpy as np
import pytest
from helpers import build, noise

import onnxinit
from onnxinit import OnnxInitError


def test_a_failure_names_what_was_assumed():
    text = "(float[2,8] x) => (float[2,8] y) { m = MatMul(x, w)  t = Tanh(m)  s = Add(t, shift)  y = Log(s) }"
    model = build(text, w=noise(8, 8), shift=1.2345678)
    with pytest.raises(OnnxInitError, match=r"not finite.*no evidence: 'shift'"):
        onnxinit.reinit(model)
    assert onnxinit.reinit(model, keep="shift").verification.status == "verified"


def test_only_a_fresh_output_has_exploded_and_that_says_what_it_rests_on():
    model = build("(float[8,16] x) => (float[8,1] y) { y = Gemm(x, w, b) }", w=noise(16, 1) * 20, b=noise(1) + 400)
    assert onnxinit.verify(model).verification.warnings == ()
    (made_up,) = onnxinit.reinit(model, magnitude=1e7).verification.warnings
    (given,) = onnxinit.reinit(model, magnitude=1e7, inputs={"x": noise(8, 16)}).verification.warnings
    assert "exploded" in made_up and "made-up" in made_up and "exploded" in given and "made-up" not in given


def test_a_source_that_fails_too_is_said_and_fixed_sizes_get_no_advice():
    text = """(float[1,16] x) => (float[1,8] y) { a = MatMul(x, w)  t = Transpose(a)
        n = BatchNormalization(t, g, b, m, v)  y = Transpose(n) }"""
    reason = onnxinit.reinit(build(text, opset=7, w=(16, 8), g=(8,), b=(8,), m=(8,), v=(8,))).verification.reason
    assert "Like its source" in reason and "--input-shape" not in reason


def test_a_made_up_setting_is_named():
    text = """(float[1,T,16] x, float high) => (float[1,T,8] y) { a = MatMul(x, w)  k = LessOrEqual(bins, high)
        m = Where(k, a, never)  y = Softmax(m) }"""
    model = build(text, w=(16, 8), bins=np.arange(1, 9, dtype="f") * 100, never=-np.inf)
    assert "Values were guessed for 'high'" in onnxinit.verify(model, model).verification.reason


def test_a_refusal_offers_no_keep_that_leaves_nothing_to_change():
    text = """(float[1,2] x) => (float[1,1] y) { y = ai.onnx.ml.SVMRegressor<coefficients=[0.731529, -0.418273],
        n_supports=2, rho=[0.218734], support_vectors=[0.112837, 0.938471, -0.562819, 0.274653]>(x) }"""
    with pytest.raises(OnnxInitError, match="Nothing else is learned") as caught:
        onnxinit.reinit(build(text))
    assert "--keep" not in str(caught.value)
