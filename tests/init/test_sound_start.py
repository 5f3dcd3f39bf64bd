"""A fresh model is finite where its source is, and every value starts where training can move it."""

import numpy as np
import pytest
from helpers import arrays, build, fresh, noise, rms, run

import onnxinit


@pytest.mark.parametrize(
    "layer", ["n = Gemm(q, gamma, beta)", "m = MatMul(q, gamma)  n = Add(m, beta)"], ids=["own_bias", "bias_apart"]
)
@pytest.mark.parametrize("after", ["Sqrt", "Log"])
def test_a_layer_under_a_root_or_a_logarithm_stays_positive(layer, after):
    text = f"(float[4,16] x) => (float[4,16] y) {{ c = MatMul(x, w)  q = Mul(c, c)  {layer}  y = {after}(n) }}"
    model = onnxinit.reinit(build(text, w=(16, 16), gamma=(16, 16), beta=(16,)), kaiming=True).model
    assert arrays(model)["w"].min() < 0 < arrays(model)["gamma"].min() and arrays(model)["gamma"].std() > 0
    for x in (noise(4, 16) * 9, np.zeros((4, 16), "f")):
        assert np.isfinite(run(model, {"x": x})[0]).all()


def test_a_factor_that_expands_its_input_differs_along_the_new_axis():
    text = "(float[4,6,1] x) => (float[4,6,16] y) { a = Mul(x, f)  y = Sin(a) }"
    assert len(np.unique(fresh(build(text, f=(6, 16)))["f"])) == 6 * 16


def test_the_scale_of_a_spelled_out_norm_expands_nothing():
    text = """(float[4,16] x) => (float[4,16] y) { p = Mul(x, x)  v = ReduceMean<axes=[1]>(p)  s = Sqrt(v)
        r = Reciprocal(s)  t = Tanh(r)  k = Mul(t, g)  y = Mul(x, k) }"""
    assert (fresh(build(text, g=(16,)))["g"] == 1).all()


@pytest.mark.parametrize("stripped", [False, True])
def test_copies_of_a_table_stay_tied_whatever_their_roles(stripped):
    text = """(float[8,16] x) => (float[8,16] y, float[8,32] z) { s = MatMul(x, search)  z = Gemm<transB=1>(x, again)
        i = ArgMax<axis=1,keepdims=0>(s)  c = Squeeze(book, first)  y = Gather(c, i) }"""
    book = noise(1, 32, 16)
    model = build(text, search=book[0].T.copy(), again=book[0], book=book, first=[0])
    after = fresh(onnxinit.strip(model).model if stripped else model)
    assert np.array_equal(after["search"].T, after["book"][0]) and np.array_equal(after["again"], after["book"][0])
    assert rms(after["search"]) == pytest.approx(16**-0.5, rel=0.1)


def test_weights_that_only_start_alike_are_not_tied():
    other = noise(16, 16, seed=1)
    other[0, 0] = noise(16, 16)[0, 0]
    text = "(float[8,16] x) => (float[8,16] y) { m = MatMul(x, v)  y = MatMul(m, w) }"
    after = fresh(build(text, v=noise(16, 16), w=other))
    assert not np.array_equal(after["v"], after["w"])


def test_calibration_leaves_a_tied_embedding_at_the_rule_s_scale():
    text = """(int64[64] x) => (float[64,300] y) { e = Gather(table, x)  n = LayerNormalization(e, g)
        h = MatMul(n, w)  y = Gemm<transB=1>(h, table) }"""
    result = onnxinit.reinit(build(text, table=noise(300, 64), g=(64,), w=(64, 64)), kaiming=True, calibrate=True)
    hidden, logits = run(result.model, {"x": np.arange(64)}, "h", "y")
    assert rms(hidden) == pytest.approx(1, rel=0.1) and rms(logits) < 2


@pytest.mark.parametrize("seed", range(3))
def test_the_rows_of_a_compressible_weight_share_no_sum(seed):
    model = build("(float[1,4096] x) => (float[1,64] y) { y = Gemm<transB=1>(x, w) }", w=(64, 4096))
    sums = fresh(model, compressible=True, seed=seed)["w"].sum(1)
    assert abs(sums.mean()) < 0.5 * sums.std()
