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


@pytest.mark.parametrize(
    ("read", "use", "low", "high"),
    [
        ("Abs(p)", "Add", 0, 1),
        ("Relu(p)", "Add", 0, 1),
        ("Clip(p, zero, one)", "Add", 0, 1),
        ("Clip(p, zero, one)", "Mul", 0, 1),
        ("Max(p, one)", "Mul", 1, 2),
        ("Min(one, p)", "Mul", 0, 1),
    ],
)
def test_no_value_starts_on_a_kink_or_a_bound(read, use, low, high):
    text = f"(float[4,16] x) => (float[4,16] y) {{ m = MatMul(x, w)  k = {read}  y = {use}(m, k) }}"
    after = fresh(build(text, w=(16, 16), p=(16,), zero=0.0, one=1.0))["p"]
    assert low < after.min() and after.max() < high


def test_the_base_of_a_root_starts_off_zero_where_its_gradient_is_infinite():
    text = """(float[4,16] x) => (float[4,16] y) {
        m = MatMul(x, w)  a = Add(m, p)  k = Pow(p, half)  y = Sub(a, k) }"""
    assert fresh(build(text, w=(16, 16), p=(16,), half=0.5))["p"].min() > 0


def test_a_start_tells_nothing_of_a_learned_bound():
    text = "(float[4,16] x) => (float[4,16] y) { m = MatMul(x, w)  k = Max(p, bound)  y = Mul(m, k) }"
    first, second = (fresh(build(text, w=(16, 16), p=(16,), bound=bound))["p"] for bound in (1.2345678, 2.7182512))
    assert np.array_equal(first, second)


@pytest.mark.parametrize("stripped", [False, True])
@pytest.mark.parametrize("count", [24, 60])
def test_indices_pick_every_channel(count, stripped):
    text = f"(float[4,16] x) => (float[4,{count}] y) {{ m = MatMul(x, w)  y = Gather<axis=1>(m, order) }}"
    source = build(text, w=(16, 24), order=np.random.default_rng(0).permutation(count) % 24)
    model = onnxinit.reinit(onnxinit.strip(source).model if stripped else source).model
    assert np.array_equal(arrays(model)["order"], np.arange(count) % 24)
    assert not onnxinit.verify(model, source, require_fresh=True).audit.survivors


UNIT_LENGTH = "(float[1,16] x) => (float[1,8] y) {{ m = Gemm(x, w, b)  l = ReduceL2<axes=[1]>(m)  {}  y = Div(m, n) }}"


def test_a_division_by_a_length_is_finite_on_zeros_and_an_epsilon_spares_the_bias():
    model = onnxinit.reinit(build(UNIT_LENGTH.format("n = Identity(l)"), w=(16, 8), b=(8,))).model
    assert np.isfinite(run(model, {"x": np.zeros((1, 16), "f")})[0]).all()
    assert not fresh(build(UNIT_LENGTH.format("n = Add(l, eps)"), w=(16, 8), b=(8,), eps=1e-6))["b"].any()


def test_verification_tries_zeros_where_the_source_is_finite_on_them():
    text = UNIT_LENGTH.format("n = Identity(l)")
    unbiased = build(text, w=(16, 8), b=np.zeros(8, "f"))
    with pytest.raises(onnxinit.OnnxInitError, match="not finite on an input of zeros"):
        onnxinit.verify(unbiased, build(text, w=(16, 8), b=(8,)))
    assert onnxinit.verify(unbiased, unbiased).verification.status == "verified"
