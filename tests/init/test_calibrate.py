"""`--calibrate` on layers that are not plainly proportional to a stored weight."""

import numpy as np
import pytest
from helpers import arrays, build, noise, rms, run

import onnxinit

X = {"x": noise(256, 64) * 30}
HEAD = "(float[256,64] x) => (float[256,64] y)"


@pytest.mark.parametrize(
    ("nodes", "tensors"),
    [
        ("""r = Reshape(w, rows)  n = InstanceNormalization(r, g, zeros)  k = Reshape(n, square)
            y = Gemm<transB=1>(x, k)""",
         {"g": (64,), "zeros": np.zeros(64, "f"), "rows": [1, 64, 64], "square": [64, 64]}),
        ("""m = ReduceMean<axes=[1]>(w)  c = Sub(w, m)  p = Mul(c, c)  v = ReduceMean<axes=[1]>(p)  e = Add(v, tiny)
            s = Sqrt(e)  n = Div(c, s)  k = Mul(n, g)  y = Gemm<transB=1>(x, k)""", {"g": (64, 1), "tiny": 1e-6}),
        ("n = ReduceL2<axes=[1]>(w)  f = Div(g, n)  k = Mul(w, f)  y = Gemm<transB=1>(x, k)", {"g": (64, 1)}),
        ("a = MatMul(w, v)  s = MatMul(u, a)  k = Div(w, s)  y = MatMul(x, k)", {"u": (64,), "v": (64,)}),
    ],
    ids=["standardized", "standardized_by_hand", "weight_norm", "spectral_norm"],
)  # fmt: skip
def test_a_normalized_weight_is_set_through_what_it_grows_with(nodes, tensors):
    result = onnxinit.reinit(build(f"{HEAD} {{ {nodes} }}", w=(64, 64), **tensors), calibrate=True, inputs=X)
    assert rms(run(result.model, X)[0]) == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(
    ("nodes", "tensors", "axis"),
    [
        ("s, h = LSTM<hidden_size=64>(u, w, r)  y = Squeeze(h, first)", {"w": (1, 256, 64), "r": (1, 256, 64)}, 2),
        ("a = com.microsoft.Attention<num_heads=4>(u, w, b)  y = Squeeze(a, first)", {"w": (64, 192), "b": (192,)}, 0),
    ],
)
def test_a_recurrent_or_fused_layer_s_first_product_is_set_and_later_layers_allow_for_it(nodes, tensors, axis):
    text = f"(float[256,64] x) => (float[256,8] z) {{ u = Unsqueeze(x, first)  {nodes}  z = MatMul(y, last) }}"
    result = onnxinit.reinit(build(text, first=[0], last=(64, 8), **tensors), calibrate=True, inputs=X)
    assert rms(np.tensordot(X["x"], arrays(result.model)["w"], (1, axis))) == pytest.approx(1, rel=0.05)
    assert rms(run(result.model, X)[0]) == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize(("bias", "wanted"), [(0.6, 1), (5, 5.025)])
def test_a_kept_bias_is_allowed_for(bias, wanted):
    text = f"{HEAD} {{ g = Gemm(x, w, b)  r = Relu(g)  y = MatMul(r, v) }}"
    model = build(text, w=(64, 64), v=(64, 64), b=noise(64) / rms(noise(64)) * np.float32(bias))
    first, last = run(onnxinit.reinit(model, calibrate=True, keep="b", inputs=X).model, X, "g", "y")
    assert rms(first) == pytest.approx(wanted, rel=0.02) and rms(last) == pytest.approx(1, rel=0.01)


def test_it_departs_from_zero_biases_where_they_divide_zero_by_zero():
    text = f"{HEAD} {{ z = Sub(x, x)  g = Gemm(z, w, b)  s = Sigmoid(g)  d = Sub(s, half)  q = Div(g, d) "
    text += "m = Mul(q, x)  y = MatMul(m, v) }"
    result = onnxinit.reinit(build(text, w=(64, 64), b=(64,), v=(64, 64), half=0.5), calibrate=True, inputs=X)
    assert "jitter" in result.notes[0] and rms(run(result.model, X)[0]) == pytest.approx(1, rel=0.01)


def test_it_departs_ahead_of_an_exponential():
    result = onnxinit.reinit(build(f"{HEAD} {{ [layer] m = MatMul(x, w)  y = Exp(m) }}", w=(64, 64)), calibrate=True)
    assert "'layer'" in result.notes[0] and result.calibration[0].aim == 0.25
    assert rms(run(result.model, {"x": noise(256, 64)}, "m")[0]) == pytest.approx(0.25, rel=0.05)


@pytest.mark.parametrize("option", ["calibrate", "like_source"])
def test_a_dry_run_prints_the_plan_that_is_carried_out(option):
    model = build(f"{HEAD} {{ y = Gemm(x, w, b) }}", w=(64, 64), b=(64,))
    dry, real = (onnxinit.reinit(model, inputs=X, dry_run=each, **{option: True}) for each in (True, False))
    assert dry.model is None
    assert (dry.tensors, dry.calibration, dry.disclosure) == (real.tensors, real.calibration, real.disclosure)
    assert dry.tensors[0].std == pytest.approx(arrays(real.model)["w"].std(), rel=0.05)


def test_a_dry_run_refuses_what_the_run_would():
    model = build("(float16[2,8] x) => (float16[2,8] y) { y = MatMul(x, w) }", w=noise(8, 8).astype(np.float16))
    with pytest.raises(onnxinit.OnnxInitError, match="cannot hold values"):
        onnxinit.reinit(model, magnitude=1e12, dry_run=True)


def test_later_layers_allow_for_a_weight_that_is_read_twice():
    """Its first reader sets it, so the second reader's output is not of size 1."""
    text = f"{HEAD} {{ first = MatMul(x, w)  second = MatMul(first, w)  y = MatMul(second, v) }}"
    model = onnxinit.reinit(build(text, w=(64, 64), v=(64, 64)), calibrate=True, inputs=X).model
    first, second, last = map(rms, run(model, X, "first", "second", "y"))
    assert (first, last) == pytest.approx((1, 1), rel=0.01) and second < 0.1


@pytest.mark.parametrize(("samples", "tokens"), [(20_000, 3), (100, 32)])
def test_a_model_that_predicts_its_length_runs_on_a_few_tokens_if_that_is_long_already(samples, tokens):
    text = """(int64[1,T] x) => (float[?] y) {
        e = Gather(table, x)  d = MatMul(e, w)  s = Sigmoid(d)  p = Add(s, one)  l = Mul(p, samples)
        total = ReduceSum<keepdims=0>(l)  y = Range(zero, total, one) }"""
    model = build(text, table=noise(16, 8), w=noise(8, 1), samples=float(samples), zero=0.0, one=1.0)
    assert onnxinit.reinit(model, calibrate=True).verification.input_shapes == {"x": (1, tokens)}
    assert onnxinit.verify(model).verification.input_shapes == {"x": (1, 32)}
