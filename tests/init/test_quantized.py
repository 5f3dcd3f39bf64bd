"""Quantized layers see the rule's variance, and their activations fit their new ranges."""

import numpy as np
import onnx
import pytest
from helpers import arrays, assert_uniform, build, fresh, noise, rms, run
from onnx import TensorProto, helper
from onnxruntime import quantization

import onnxinit

K, N = 128, 64
EYE = {"x": np.eye(K, dtype=np.float32)}
HEAD = f"(float[{K},{K}] x) => (float[{K},{N}] y)"
INT4, UINT4, FLOAT8 = map(
    helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT8E4M3FN)
)


def formats(seed):
    """Each model computes x @ W, so the identity matrix reads out the weight that the layer sees."""
    rng = np.random.default_rng(seed)

    def codes(dtype, *shape):
        return rng.integers(1, 7, shape).astype(dtype)

    def scales(*shape):
        return rng.uniform(0.1, 0.2, shape).astype(np.float32)

    qdq = "d = DequantizeLinear{}(w, s, z)  y = MatMul(x, d)"
    dynamic = "q, xs, xz = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, xz, z)"
    nbits = f"y = com.microsoft.MatMulNBits<K={K}, N={N}, block_size=32, bits={{}}>(x, w, s{{}})"
    listed = {
        "per_tensor": (qdq.format(""), codes(np.uint8, K, N), scales(), codes(np.uint8)),
        "per_axis": (qdq.format("<axis=1>"), codes(np.int8, K, N), scales(N), codes(np.int8, N)),
        "int16": (qdq.format(""), codes(np.int16, K, N), scales(), codes(np.int16)),
        "blocked_int4": (qdq.format("<axis=0, block_size=32>"), codes(INT4, K, N), scales(4, N), codes(INT4, 4, N)),
        "blocked_uint4": (qdq.format("<axis=0, block_size=32>"), codes(UINT4, K, N), scales(4, N), codes(UINT4, 4, N)),
        "float8": (qdq.format(""), codes(FLOAT8, K, N), scales(), np.zeros((), FLOAT8)),
        "float_weight": ("q = QuantizeLinear(w, s, z)  d = DequantizeLinear(q, s, z)  y = MatMul(x, d)",
                         scales(K, N), scales(), codes(np.int8)),
        "transposed": ("d = DequantizeLinear<axis=0>(w, s, z)  t = Transpose(d)  y = MatMul(x, t)",
                       codes(np.int8, N, K), scales(N), codes(np.int8, N)),
        "by_hand": ("c = Cast<to=1>(w)  u = Sub(c, z)  d = Mul(u, s)  y = MatMul(x, d)",
                    codes(np.uint8, K, N), scales(N), codes(np.float32, N)),
        "matmul_integer": (f"{dynamic}  c = Cast<to=1>(i)  m = Mul(xs, s)  y = Mul(c, m)",
                           codes(np.uint8, K, N), scales(N), codes(np.uint8, N)),
        "dynamic_fused": ("y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z)",
                          codes(np.uint8, K, N), scales(), codes(np.uint8)),
        "nbits4": (nbits.format(4, ", z"), codes(np.uint8, N, 4, 16), scales(N, 4), codes(np.uint8, N, 2)),
        "nbits4_symmetric": (nbits.format(4, ""), codes(np.uint8, N, 4, 16), scales(N * 4), None),
        "nbits8": (nbits.format(8, ""), codes(np.uint8, N, 4, 32), scales(N, 4), None),
    }  # fmt: skip
    return {
        name: build(f"{HEAD} {{ {nodes} }}", opset=21, ir=10, w=w, s=s, **({} if z is None else {"z": z}))
        for name, (nodes, w, s, z) in listed.items()
    }


@pytest.mark.parametrize("name", formats(0))
def test_layer_sees_the_rule_and_twins_agree(name):
    first, second = (onnxinit.reinit(formats(seed)[name], factor_type="in").model for seed in (0, 1))
    assert first == second
    assert_uniform(run(first, EYE)[0], K)
    assert rms(run(onnxinit.reinit(formats(0)[name], kaiming=True).model, EYE)[0]) == pytest.approx(
        (2 / K) ** 0.5, rel=0.03
    )


@pytest.mark.parametrize("name", formats(0))
def test_calibrate_signal_and_strip_work_on_it(name):
    model = formats(0)[name]
    calibrated = onnxinit.reinit(model, calibrate=True, magnitude=0.01).model
    assert rms(run(calibrated, {"x": noise(K, K)})[0]) == pytest.approx(1, rel=0.1)
    assert onnxinit.signal(calibrated).layers[0].rms == pytest.approx(1, rel=0.1)
    assert onnxinit.reinit(onnxinit.strip(model).model).model == onnxinit.reinit(model).model


@pytest.mark.parametrize(
    ("nodes", "dtype", "width", "scale"),
    [
        ("g = Gather(w, i)  y = DequantizeLinear(g, s)", np.int8, 64, ()),
        ("g = Gather(w, i)  c = Cast<to=1>(g)  y = Mul(c, s)", np.int8, 64, ()),
        ("y = com.microsoft.GatherBlockQuantized<block_size=32, quantize_axis=1>(w, i, s)", INT4, 64, (200, 2)),
        (
            "y = com.microsoft.GatherBlockQuantized<block_size=32, quantize_axis=1, bits=4>(w, i, s)",
            np.uint8,
            32,
            (200, 2),
        ),
    ],
)
def test_quantized_embedding(nodes, dtype, width, scale):
    codes = np.random.default_rng(0).integers(0, 7, (200, width)).astype(dtype)
    model = build(f"(int64[200] i) => (float[200,64] y) {{ {nodes} }}", opset=21, ir=10, w=codes, s=scale)
    rows = {"i": np.arange(200)}
    assert_uniform(run(onnxinit.reinit(model, factor_type="in").model, rows)[0], 64)
    assert rms(run(onnxinit.reinit(model, calibrate=True).model, rows)[0]) == pytest.approx(1, rel=0.05)


def test_a_shared_scale_stays_shared_and_fits_both():
    text = """(float[128,128] x) => (float[128,16] y) { a = DequantizeLinear(w, s, z)  m = MatMul(x, a)
        b = DequantizeLinear(v, s, z)  y = MatMul(m, b) }"""
    codes = np.random.default_rng(0).integers(-9, 9, (128, 512), np.int8)
    after = fresh(build(text, w=codes, v=codes.T[:, :16].copy(), s=(), z=np.int8(0)))
    assert after.keys() == {"w", "v", "s", "z"} and after["z"] == 0
    assert_uniform(after["w"] * after["s"], 128)
    assert_uniform(after["v"] * after["s"], 512)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, shape):
        self.left = [{"x": noise(*shape)}]

    def get_next(self):
        return self.left.pop() if self.left else None


def quantized_cnn(tmp_path, form, seed=0, **options):
    shapes = {"w0": (16, 3, 3, 3), "b0": (16,), "w1": (16, 16, 3, 3), "b1": (16,), "w2": (64, 16), "b2": (64,)}
    model = build(
        """(float[1,3,16,16] x) => (float[1,64] y) { [c0] a = Conv<pads=[1,1,1,1]>(x, w0, b0)  r = Relu(a)
        [c1] c = Conv<pads=[1,1,1,1]>(r, w1, b1)  s = Add(c, r)  t = Relu(s)  m = MaxPool<kernel_shape=[16,16]>(t)
        f = Flatten(m)  [fc] y = Gemm<transB=1>(f, w2, b2) }""",
        **{name: 0.01 * noise(*shape, seed=seed) for name, shape in shapes.items()},
    )
    path = tmp_path / f"{seed}.onnx"
    quantization.quantize_static(model, path, Samples((1, 3, 16, 16)), form, per_channel=True, **options)
    result = onnx.load(path)
    result.graph.initializer.sort(key=lambda tensor: tensor.name)
    return result


FORMS = [
    (quantization.QuantFormat.QDQ, {}),
    (quantization.QuantFormat.QDQ, {"extra_options": {"ActivationSymmetric": True}}),
    (quantization.QuantFormat.QOperator, {"activation_type": quantization.QuantType.QUInt8}),
]


@pytest.mark.parametrize(("form", "options"), FORMS)
def test_static_activations_get_ranges_that_fit(tmp_path, form, options):
    first, second = (onnxinit.reinit(quantized_cnn(tmp_path, form, seed, **options), kaiming=True) for seed in (0, 1))
    assert first.model == second.model
    assert "from a run" in first.notes[0] and not first.verification.warnings
    names = [
        node.output[0] for node in first.model.graph.node if node.op_type.startswith(("Quantize", "QLinear", "QGemm"))
    ]
    for codes in run(first.model, {"x": noise(1, 3, 16, 16, seed=5)}, *names):
        assert (codes == np.iinfo(codes.dtype).max).mean() < 0.01
        assert np.ptp(codes.astype(int)) > 60


def test_a_folded_relu_stays_and_biases_keep_their_units(tmp_path):
    after = fresh(quantized_cnn(tmp_path, quantization.QuantFormat.QDQ), jitter=0.1)
    assert after["r_zero_point"] == -128 and after["c_zero_point"] == 0
    np.testing.assert_allclose(after["b1_quantized_scale"], after["r_scale"] * after["w1_scale"], rtol=1e-6)
    assert rms(after["b2_quantized"] * after["b2_quantized_scale"]) == pytest.approx(0.1, rel=0.3)


def test_a_kept_bias_keeps_its_value_when_its_input_gets_a_new_scale(tmp_path):
    model = quantized_cnn(tmp_path, quantization.QuantFormat.QDQ)
    before, after = arrays(model), fresh(model, only="c0")
    assert after["x_scale"] == before["x_scale"] and after["r_scale"] > 5 * before["r_scale"]
    np.testing.assert_array_equal(after["w1_quantized"], before["w1_quantized"])
    np.testing.assert_allclose(after["b1_quantized_scale"], after["r_scale"] * after["w1_scale"], rtol=1e-5)
    old, new = (found["b1_quantized"] * found["b1_quantized_scale"] for found in (before, after))
    np.testing.assert_allclose(new, old, atol=after["b1_quantized_scale"].max())


def test_a_kept_activation_scale_stays(tmp_path):
    model = quantized_cnn(tmp_path, quantization.QuantFormat.QDQ)
    before, after = arrays(model), fresh(model, keep="x_scale")
    assert after["x_scale"] == before["x_scale"] and after["r_scale"] != before["r_scale"]
    np.testing.assert_allclose(after["b0_quantized_scale"], after["x_scale"] * after["w0_scale"], rtol=1e-6)


def test_ranges_come_from_the_rule_when_the_model_cannot_run(tmp_path):
    model = quantized_cnn(tmp_path, quantization.QuantFormat.QDQ)
    measured = fresh(model, kaiming=True)
    model.graph.node.append(helper.make_node("Mystery", ["y"], ["z"], domain="acme"))
    model.graph.output[0].name = "z"
    model.opset_import.add(domain="acme", version=1)
    result = onnxinit.reinit(model, kaiming=True)
    assert "from the rule" in result.notes[0]
    for name in ("r_scale", "c_scale", "t_scale"):
        assert 0.5 < arrays(result.model)[name] / measured[name] < 2


@pytest.mark.parametrize(
    ("nodes", "tensors", "fan"),
    [
        ("y = LSTM<hidden_size=32>(x, w, r)", {"w": noise(1, 128, 64), "r": noise(1, 128, 32)}, 64),
        (
            "a = com.microsoft.Attention<num_heads=4>(x, w, b)  y = Unsqueeze(a, z)",
            {"w": noise(64, 192), "b": noise(192), "z": [0]},
            64,
        ),
        ("c = Conv(x, w)  y = Unsqueeze(c, z)", {"w": noise(64, 8, 5), "z": [0]}, 40),
    ],
)
def test_dynamic_lstm_attention_and_convolution(tmp_path, nodes, tensors, fan):
    model = build(f"(float[2,8,64] x) => (float[?,?,?,?] y) {{ [layer] {nodes} }}", **tensors)
    quantization.quantize_dynamic(model, tmp_path / "q.onnx", weight_type=quantization.QuantType.QUInt8)
    after = fresh(onnx.load(tmp_path / "q.onnx"))
    assert_uniform((after["w_quantized"] - after["w_zero_point"].astype(float)) * after["w_scale"], fan)


def test_a_bias_that_is_quantized_as_the_model_runs_becomes_zero():
    text = f"""{HEAD} {{ q, xs, xz = DynamicQuantizeLinear(x)  m = Mul(xs, s)  d = Div(b, m)  r = Floor(d)
        n = Cast<to=6>(r)  i = MatMulInteger(q, w, xz)  a = Add(i, n)  c = Cast<to=1>(a)  y = Mul(c, m) }}"""
    result = onnxinit.reinit(build(text, w=np.ones((K, N), np.int8), s=(), b=(N,)), factor_type="in").model
    assert not arrays(result)["b"].any()
    assert_uniform(run(result, EYE)[0], K)


def test_learned_queries_that_are_quantized_as_the_model_runs():
    text = f"""{HEAD} {{ q, xs, xz = DynamicQuantizeLinear(queries)  m = Mul(xs, s)  i = MatMulInteger(q, w, xz)
        c = Cast<to=1>(i)  p = Mul(c, m)  y = MatMul(x, p) }}"""
    after = fresh(build(text, w=np.ones((K, N), np.int8), s=(), queries=(K, K)))
    assert rms(after["queries"]) == pytest.approx(0.02, rel=0.05)
    assert_uniform(after["w"] * after["s"], K)


@pytest.mark.parametrize("between", ['Clip(q, "", top)', "Cast<to=2>(q)"])
def test_pytorch_s_codes_are_clipped_or_cast_on_the_way(between):
    text = f"{HEAD} {{ q = QuantizeLinear(x, s, z)  k = {between}  d = DequantizeLinear(k, s, z)  y = MatMul(d, w) }}"
    result = onnxinit.reinit(
        build(text, w=(K, N), s=np.float32(0.0312743), z=np.uint8(61), top=np.uint8(127)), calibrate=True
    )
    assert "from a run" in result.notes[0]
    np.testing.assert_allclose(run(result.model, {"x": noise(K, K)}, "d")[0], noise(K, K), atol=0.1)


def test_quantized_strides_stay():
    text = "(float[2,84] x) => (float[2,84] y) { d = DequantizeLinear(c, s)  y = Mul(x, d) }"
    model = build(text, c=np.repeat(np.int8([32, 64, 127]), [64, 16, 4]), s=np.float32(32 / 127))
    assert not any(row.learned for row in onnxinit.inspect(model).tensors)


def test_a_quantized_constant_stays():
    text = "(float[2,4] x) => (float[2,4] y) { m = MatMul(x, w)  d = DequantizeLinear(c, s, z)  y = Div(m, d) }"
    model = build(text, w=(4, 4), c=np.uint8(255), s=np.float32(2**0.5 / 255), z=np.uint8(0))
    assert all(fresh(model)[name] == arrays(model)[name] for name in "csz")


def test_codes_that_cannot_be_negative_are_refused():
    text = f"{HEAD} {{ d = DequantizeLinear(w, s)  y = MatMul(x, d) }}"
    with pytest.raises(onnxinit.OnnxInitError, match=r"'w'.*no zero point"):
        onnxinit.reinit(build(text, w=np.ones((K, N), np.uint8), s=()))


def test_an_embedding_s_few_codes_recur_and_that_is_no_sign_of_a_formula():
    text = "(int64[4] i) => (float[4,384] y) { g = Gather(e, i)  y = DequantizeLinear(g, s, z) }"
    model = build(text, e=np.rint(noise(200, 384) * 4 + 127).astype(np.uint8), s=0.00823059, z=np.uint8(127))
    assert "assumed" not in {row.evidence for row in onnxinit.inspect(model).tensors}
