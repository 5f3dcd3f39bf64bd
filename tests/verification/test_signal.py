"""`signal` measures what a plain run gives, and `--calibrate` brings each layer to RMS 1."""

import contextlib

import numpy as np
import pytest
from helpers import BFLOAT16, arrays, build, noise, rms, run, stack

import onnxinit


def test_signal_equals_a_plain_run():
    model, x = stack(3), noise(8, 64)
    layers = onnxinit.signal(model, inputs={"h0": x}).layers
    assert [layer.name for layer in layers] == ["fc0", "fc1", "fc2"]
    for layer, output in zip(layers, run(model, {"h0": x}, "g0", "g1", "g2"), strict=True):
        assert (layer.rms, layer.peak) == pytest.approx((rms(output), abs(output).max()), rel=1e-4)
        assert layer.dead == pytest.approx((output <= 0).all(axis=0).mean())


@pytest.mark.parametrize("opset", [9, 13, 18])
def test_dead_channels_of_a_convolution(opset):
    text = "(float[1,4,8,8] x) => (float[1,4,8,8] y) { c = Conv(x, w, b)  y = Relu(c) }"
    assert onnxinit.signal(build(text, opset=opset, w=noise(4, 4, 1, 1), b=[0, 0, 0, -99.0])).layers[0].dead == 0.25


def test_signal_names_where_it_first_goes_wrong():
    def faults(model, **options):
        found = onnxinit.signal(onnxinit.reinit(model, verify=False, **options).model)
        return found.explodes_at, found.vanishes_at, found.overflows_at

    assert faults(stack(8), kaiming=True) == (None, None, None)
    assert faults(stack(8), kaiming=True, magnitude=120) == ("fc2", None, None)
    assert faults(stack(8), kaiming=True, magnitude=0.01) == (None, "fc2", None)
    assert faults(stack(8, kind="float16", dtype=np.float16), kaiming=True, magnitude=2000) == ("fc1", None, "fc2")


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16), ("bfloat16", BFLOAT16)])
def test_calibration_holds_on_a_fresh_input_through_a_deep_residual_net(kind, dtype):
    result = onnxinit.reinit(stack(100, 128, kind, dtype, residual=True), kaiming=True, calibrate=True)
    layers = onnxinit.signal(result.model, inputs={"h0": noise(16, 128, seed=3)}).layers
    assert len(layers) == 100 and all(0.5 < layer.rms < 2 for layer in layers)


GRAPH = """(int64[4,16] i, bool flag) => (float[4,16,64] y) {
    [embed] e = Gather(table, i)
    [f] a = local.F(e, w0)
    n = ReduceL2<axes=[0]>(v)  d = Div(v, n)  k = Mul(d, g)  [normed] b = MatMul(a, k)
    zero = Sub(b, b)  [silent] s = MatMul(zero, w1)
    t = Add(b, s)
    c = If(flag) <then_branch = t () => (float[4,16,64] p) { [taken] p = MatMul(t, w2) },
                  else_branch = e () => (float[4,16,64] q) { [other] q = MatMul(t, w3) }>
    l = Loop(once, "", c) <body = b (int64 j, bool go, float[4,16,64] h) => (bool more, float[4,16,64] next) {
        more = Identity(go)  [looped] next = MatMul(h, w4) }>
    [first] u = MatMul(l, shared)  [second] r = MatMul(u, shared)  [last] y = MatMul(r, w5) }
    <domain: "local", opset_import: ["": 17]> F (x, w) => (out) { [inner] out = MatMul(x, w) }"""


def test_calibration_copes_and_lists_what_it_cannot_set():
    weights = dict.fromkeys(["v", "shared", *(f"w{i}" for i in range(6))], (64, 64))
    model = build(GRAPH, table=(500, 64), g=(1, 64), once=1, **weights)
    result = onnxinit.reinit(model, calibrate=True, magnitude=0.1, inputs={"flag": True})
    assert {layer.name: layer.reason for layer in result.calibration if layer.gain is None} == {
        "silent": "its output is all zero",
        "other": "the run did not reach it",
        "second": "it shares its weight with first",
    }
    rows = np.random.default_rng(7).integers(0, 500, (4, 16))
    for output in run(result.model, {"i": rows, "flag": np.array(True)}, "e", "a", "b", "c", "l", "u", "y"):
        assert rms(output) == pytest.approx(1, abs=0.15)


def test_calibration_uses_the_given_input_and_spares_kept_layers():
    model, x = stack(3), 100 * noise(32, 64)
    result = onnxinit.reinit(model, calibrate=True, keep="fc1", inputs={"h0": x})
    assert [rms(output) for output in run(result.model, {"h0": x}, "g0", "g2")] == pytest.approx([1, 1], rel=1e-3)
    np.testing.assert_array_equal(arrays(result.model)["w1"], arrays(model)["w1"])


def test_calibration_of_a_model_that_cannot_run_is_an_error():
    model = build("(float[1,4] x) => (float[1,4] y) { m = MatMul(x, w)  y = acme.Op(m) }", w=(4, 4))
    with pytest.raises(onnxinit.OnnxInitError, match="`calibrate=True` has to run the model"):
        onnxinit.reinit(model, calibrate=True)


@pytest.mark.parametrize(
    ("nodes", "gain", "layer"),
    [
        ("p = Mul(m, m)  v = ReduceMean<axes=[1]>(p)  r = Sqrt(v)  y = Div(m, r)", 300, "fc"),
        ("e = Exp(m)  s = Add(e, one)  y = Div(one, s)", 4, None),
    ],
    ids=["in_a_spelled_out_norm", "harmless"],
)
def test_signal_and_verify_agree_on_an_overflow(nodes, gain, layer):
    text = f"(float16[4,8] x) => (float16[4,8] y) {{ [fc] m = MatMul(x, w)  {nodes} }}"
    model = build(text, w=(gain * noise(8, 8)).astype(np.float16), one=np.float16(1))
    assert onnxinit.signal(model).overflows_at == layer
    with pytest.raises(onnxinit.OnnxInitError, match="float16's range") if layer else contextlib.nullcontext():
        onnxinit.verify(model)


def test_rows_of_a_stored_mask_are_no_layer():
    text = """(float[2,4] x) => (float[2,4] y) {
        m = Gather(mask, rows)  p = MatMul(x, w)  y = Where(m, p, x) }"""
    model = build(text, mask=np.tri(4, dtype=bool), rows=[1, 3], w=(4, 4))
    assert [layer.op_type for layer in onnxinit.signal(model).layers] == ["MatMul"]
