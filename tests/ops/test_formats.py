"""Runtimes' and vendors' quantized formats. Each is decoded by ONNX Runtime or by hand, apart from the encoder."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import arrays, assert_uniform, build, fresh, noise, rms, run

import onnxinit

K, N, EXPERTS = 128, 64, 4
EYE = {"x": np.eye(K, dtype=np.float32)}
HEAD = f"(float[{K},{K}] x) => (float[{K},{N}] y)"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu


def octets(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)


def steps(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, 1, *shape]).uniform(0.01, 0.02, shape), np.float32)


def unpacked(data, bits=4):
    spread = np.unpackbits(data, axis=-1, bitorder="little").reshape(*data.shape[:-1], -1, bits)
    return spread @ 2 ** np.arange(bits)


def blockwise(values, scales):
    return values.reshape(*scales.shape, -1) * scales.astype(np.float64)[..., None]


def moe(attributes, extra=""):
    return f"""(float[8,{K}] x, float[8,{EXPERTS}] r) => (float[8,{K}] y) {{
        y = com.microsoft.QMoE<k=2, activation_type="swiglu", swiglu_fusion=1, {attributes}>(
            x, r, w, s, "", v, t, ""{extra}) }}"""


def formats(seed):
    """For each: the graph, its tensors, and how to get the real weight of fan-in K from those."""
    w, s = (lambda *shape: octets(*shape, seed=seed)), (lambda *shape: steps(*shape, seed=seed))
    f8 = (noise(N, K, seed=seed) * 90).astype(E4M3)
    block_scales = (s(N, K // 16) * 9000).astype(E4M3)
    globals_ = ', "", "", "", "", "", "", "", g, h'

    def integer_experts(bits):
        tensors = {"w": w(EXPERTS, 2 * N, K * bits // 8), "s": s(EXPERTS, 2 * N, K // 32),
                   "v": w(EXPERTS, K, N * bits // 8), "t": s(EXPERTS, K, N // 32)}  # fmt: skip
        return (
            moe(f"expert_weight_bits={bits}, block_size=32"),
            tensors,
            lambda a: blockwise(unpacked(a["w"], bits) - 2 ** (bits - 1), a["s"]),
        )

    def float4_experts(kind, block, dtype):
        tensors = {"w": w(EXPERTS, K, N), "s": (s(EXPERTS, 2 * N, K // block) * 9).astype(dtype), "g": s(EXPERTS),
                   "v": w(EXPERTS, N, K // 2), "t": (s(EXPERTS, K, N // block) * 9).astype(dtype),
                   "h": s(EXPERTS) / 2}  # fmt: skip
        return (
            moe(f'quant_type="{kind}"', globals_),
            tensors,
            lambda a: blockwise(E2M1[unpacked(a["w"])], a["s"]) * a["g"][:, None, None, None],
        )

    def bnb(kind):
        node = f"y = com.microsoft.MatMulBnb4<K={K}, N={N}, block_size=32, quant_type={kind}>(x, w, s)"
        return f"{HEAD} {{ {node} }}", {"w": w(N * K // 2), "s": s(N * K // 32)}, None

    def dequantized(operator, codes, scale, decode, inputs="w, s"):
        return f"{HEAD} {{ d = {operator}({inputs})  y = Gemm<transB=1>(x, d) }}", {"w": codes, "s": scale}, decode

    def rounded(operator, settings, low, high):
        inputs = ", ".join(["w", "s", *settings])
        text, tensors, _ = dequantized(f"qonnx.custom_op.general.{operator}", noise(N, K, seed=seed), s(), None, inputs)
        if low is None:
            return text, tensors | settings, lambda a: np.sign(a["w"]) * a["s"]
        return text, tensors | settings, lambda a: np.rint(a["w"] / a["s"]).clip(low, high) * a["s"]

    nbits = f"com.microsoft.MatMulNBits<K={K}, N={N}, block_size=32, bits=4>"
    return {
        **{f"qmoe_int{bits}": integer_experts(bits) for bits in (2, 3, 4, 8)},
        "qmoe_mxfp4": float4_experts("fp4", 32, E8M0),
        "qmoe_nvfp4": float4_experts("nvfp4", 16, E4M3),
        "qmoe_fp8": (
            moe('quant_type="fp8"', globals_).replace("w, s,", 'w, "",').replace("v, t,", 'v, "",'),
            {"w": np.stack([np.tile(f8, (2, 1))] * 2 + [np.tile(-f8, (2, 1))] * 2), "v": np.stack([f8.T] * EXPERTS),
             "g": s(EXPERTS), "h": s(EXPERTS) / 2},
            lambda a: a["w"].astype(float) * a["g"][:, None, None]),
        "bnb_fp4": bnb(0),
        "bnb_nf4": bnb(1),
        "g_idx": (f'{HEAD} {{ y = {nbits}(x, w, s, "", g) }}',
                  {"w": w(N, 4, 16), "s": s(N, 4), "g": np.random.default_rng(seed).permutation(K).astype("i") // 32},
                  None),
        "block_fp8": (f"{HEAD} {{ y = com.microsoft.MatMulBlockQuantizedFp8Weight<block_size=32>(x, w, s) }}",
                      {"w": f8, "s": s(N, 4)}, lambda a: blockwise(a["w"].astype(float), a["s"])),
        "block_fp4": (f"{HEAD} {{ y = com.microsoft.MatMulBlockQuantizedFp4Weight(x, w, s, g) }}",
                      {"w": w(N, K // 2), "s": block_scales.view(np.uint8), "g": s()},
                      lambda a: blockwise(E2M1[unpacked(a["w"])], a["s"].view(E4M3)) * a["g"]),
        "gemm_fp8": (f'{HEAD} {{ y = com.microsoft.GemmFloat8<transB=1>(x, w, "", "", s) }}', {"w": f8, "s": s(1)},
                     lambda a: a["w"].astype(float) * a["s"]),
        "trt_fp8": dequantized("trt.TRT_FP8DequantizeLinear", f8.view(np.uint8), s(),
                               lambda a: a["w"].view(E4M3).astype(float) * a["s"]),
        "trt_mxfp8": dequantized("trt.TRT_MXFP8DequantizeLinear", f8, w(N, 4) % 4 + np.uint8(115),
                                 lambda a: blockwise(a["w"].astype(float), 2.0 ** (a["s"].astype(int) - 127))),
        "quark_int16": dequantized("com.amd.quark.ExtendedDequantizeLinear", (f8.astype("f") * 50).astype(np.int16),
                                   s(), lambda a: a["w"] * a["s"].astype(float)),
        "qonnx_2bit": rounded("Quant<signed=1, narrow=1>", {"z": 0.0, "b": 2.0}, -1, 1),
        "qonnx_4bit": rounded("Quant<signed=1, narrow=0>", {"z": 0.0, "b": 4.0}, -8, 7),
        "qonnx_bipolar": rounded("BipolarQuant", {}, None, None),
    }  # fmt: skip


def make(name, seed=0):
    text, tensors, _ = formats(seed)[name]
    return build(text, opset=24, ir=12, **tensors)


@pytest.mark.parametrize("name", formats(0))
@pytest.mark.parametrize("options", [{"kaiming": True}, {"factor_type": "in", "magnitude": 6}], ids=["normal", "even"])
def test_the_layer_sees_the_rule_and_nothing_of_the_training(name, options):
    result, twin = (onnxinit.reinit(make(name, seed), verify=False, **options) for seed in (0, 1))
    assert result.model == twin.model and "assumed" not in {row.evidence for row in result.tensors}
    decode = formats(0)[name][2]
    weight = decode(arrays(result.model)) if decode else run(result.model, EYE)[0]
    assert rms(weight) == pytest.approx((2 / K) ** 0.5, rel=0.03) and abs(weight.mean()) < 0.05 * rms(weight)
    stripped = onnxinit.strip(make(name), verify=False).model
    assert onnxinit.reinit(stripped, verify=False, **options).model == result.model


def test_quantized_experts_run_and_their_second_layer_has_its_own_fan():
    result = onnxinit.reinit(make("qmoe_int4"), kaiming=True)
    after = arrays(result.model)
    assert result.verification.status == "verified"
    assert rms(blockwise(unpacked(after["v"]) - 8, after["t"])) == pytest.approx((2 / N) ** 0.5, rel=0.03)


@pytest.mark.parametrize("shapes", [((4, 256, 32), (4, 32, 256)), ((4, 32, 256), (4, 256, 32))], ids=["new", "old"])
def test_experts_have_the_same_fans_in_either_layout(shapes):
    text = '(float[8,32] x, float[8,4] r) => (float[8,32] y) { y = com.microsoft.MoE<k=1>(x, r, up, "", down) }'
    after = fresh(build(text, up=shapes[0], down=shapes[1]), verify=False)
    assert_uniform(after["up"], 32)
    assert_uniform(after["down"], 256)


def test_a_head_that_is_tied_to_a_quantized_embedding_stays_tied():
    text = f"""(int64[{N}] i, float[{K},{K}] x) => (float[{N},{K}] e, float[{K},{N}] y) {{ t = Reshape(w, rows)
        e = com.microsoft.GatherBlockQuantized<bits=4, block_size=32, quantize_axis=1>(t, i, s)
        y = com.microsoft.MatMulNBits<K={K}, N={N}, block_size=32, bits=4>(x, w, s) }}"""
    model = build(text, w=octets(N, 4, 16), s=steps(N, 4), rows=[N, K // 2])
    table, head = run(onnxinit.reinit(model, factor_type="in").model, EYE | {"i": np.arange(N)})
    np.testing.assert_allclose(table, head.T, atol=1e-6)
    assert_uniform(head, K)


def test_a_kept_two_bit_zero_point_works_if_it_is_the_middle():
    text = f"{HEAD} {{ y = com.microsoft.MatMulNBits<K={K}, N={N}, block_size=32, bits=2>(x, w, s, z) }}"
    tensors = {"w": octets(N, 4, 8), "s": steps(N, 4)}
    result = onnxinit.reinit(build(text, **tensors, z=np.full((N, 1), 0b10101010, np.uint8)), keep="z", kaiming=True)
    assert rms(run(result.model, EYE)[0]) == pytest.approx((2 / K) ** 0.5, rel=0.03)
    with pytest.raises(onnxinit.OnnxInitError, match="while 'z' is kept"):
        onnxinit.reinit(build(text, **tensors, z=octets(N, 1)), keep="z")


QDQ = f"""{HEAD} {{ q = QuantizeLinear(x, a, z)  r = DequantizeLinear(q, b, z)  d = DequantizeLinear<axis=1>(w, s)
    m = MatMul(r, d)  o = QuantizeLinear(m, c, p)  y = DequantizeLinear(o, c, p) }}"""


def qdq(a=0.0234567, z=0, c=0.0432109, s=None):
    s = steps(N) if s is None else s
    return build(QDQ, a=a, b=a, z=np.int8(z), w=octets(K, N).view(np.int8), s=s, c=c, p=np.int8(0))


def test_scales_differ_between_channels_and_agree_within_a_pair():
    after = fresh(qdq())
    assert len(set(after["s"])) > N // 2 and np.ptp(after["s"]) < 0.02 * after["s"].mean()
    assert after["a"] == after["b"] != np.float32(0.0234567)


@pytest.mark.parametrize("strip", [False, True])
def test_scales_that_were_all_powers_of_two_stay_so(strip):
    model = qdq(2.0**-5, c=2.0**-3, s=np.float32(2) ** -(octets(N) % 3 + 7).astype("f"))
    result = onnxinit.reinit(onnxinit.strip(model).model if strip else model, kaiming=True).model
    assert all((np.frexp(arrays(result)[name])[0] == 0.5).all() for name in "abcs")
    assert rms(run(result, EYE, "d")[0]) == pytest.approx((2 / K) ** 0.5, rel=0.03)


@pytest.mark.parametrize("strip", [False, True])
@pytest.mark.parametrize(("scale", "zero", "top"), [(1.0, -128, 255), (0.998765, -128, 254), (9.12345e-5, 3, 0.011)])
def test_a_quantized_input_keeps_its_range_and_made_up_inputs_fill_it(scale, zero, top, strip):
    model = qdq(scale, zero)
    result = onnxinit.reinit(onnxinit.strip(model).model if strip else model, kaiming=True)
    fed = np.random.default_rng(0).uniform(0, top, (K, K)).astype("f")
    seen, product, output = run(result.model, {"x": fed}, "r", "m", "y")
    assert rms(seen - fed) < 0.01 * top and rms(output - product) < 0.05 * rms(product) < 0.15
    assert scale == 1 or arrays(result.model)["a"] == fresh(qdq(scale * 0.97, zero), kaiming=True)["a"]


def test_a_zero_point_that_is_merged_keeps_its_relu_and_frees_the_weight():
    text = f"""{HEAD} {{ d = DequantizeLinear(w, s, z)  m = MatMul(x, d)  q = QuantizeLinear(m, c, z)
        y = DequantizeLinear(q, c, z) }}"""
    model = build(text, w=octets(K, N).view(np.int8), s=steps(), c=steps() * 2, z=np.int8(-128))
    weight, output = run(onnxinit.reinit(model, factor_type="in").model, {"x": noise(K, K)}, "d", "y")
    assert_uniform(weight, K)
    assert output.min() == 0 and 0.4 < (output > 0).mean() < 0.6


@pytest.mark.parametrize("name", ["bnb_nf4", "g_idx", "block_fp8"])
def test_an_op_type_means_its_quantized_forms_too(name):
    assert onnxinit.inspect(make(name), op_types="MatMul").learned_remaining == 0


def test_calibrate_reaches_int8_weights_inside_a_scan():
    text = f"""(float[16,{N}] x) => (float[16,{N}] y) {{ y = Scan(x, w) <num_scan_inputs=1, body = g (
        float[16,{N}] h, int8[{N},{N}] c) => (float[16,{N}] o) {{ d = DequantizeLinear(c, s)  o = MatMul(h, d) }}> }}"""
    model = build(text, w=octets(1, N, N).view(np.int8), s=steps())
    result = onnxinit.reinit(model, calibrate=True, magnitude=0.01)
    assert rms(run(result.model, {"x": noise(16, N)})[0]) == pytest.approx(1, rel=0.15)


def test_calibrate_reaches_int8_activations_that_a_scan_slices():
    text = f"""(float[4,16,{K}] x) => (float[4,16,{N}] y) {{ q = QuantizeLinear(x, a, z)
        y = Scan(q) <num_scan_inputs=1, body = g (int8[16,{K}] c) => (float[16,{N}] o) {{
            r = DequantizeLinear(c, a, z)  d = DequantizeLinear(w, s)  o = MatMul(r, d) }}> }}"""
    model = build(text, w=octets(K, N).view(np.int8), s=steps(), a=steps() * 2, z=np.int8(0))
    result = onnxinit.reinit(model, calibrate=True, magnitude=0.01)
    assert rms(run(result.model, {"x": noise(4, 16, K)})[0]) == pytest.approx(1, rel=0.15)


def test_cache_scales_are_positive_and_decays_negative():
    text = """(float[1,4,32] x, float[1,4,2] a) => (float[1,4,32] y, float[1,4,2] d) {
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
            x, x, x, "", "", n, n, "", "", "", "", "", ks, vs)
        d = com.microsoft.LinearAttentionGate(a, dt, rate) }"""
    model = build(text, n=np.int32([4]), ks=steps(32), vs=steps(1), dt=(2,), rate=-steps(2) * 100)
    after = fresh(model, verify=False)
    assert {*after["ks"], *after["vs"]} == {1 / 16} and (after["rate"] == -1).all() and not after["dt"].any()


@pytest.mark.parametrize("strip", [False, True])
def test_an_unknown_operator_s_input_is_assumed_and_stays_positive(strip):
    text = "(float[2,64] x) => (float[2,64] y) { y = acme.Mystery(x, scale, one, weight) }"
    model = build(text, scale=steps(64), one=steps(), weight=noise(64, 64))
    assert {row.evidence for row in onnxinit.inspect(model).tensors} == {"assumed"}
    after = fresh(onnxinit.strip(model, verify=False).model if strip else model, verify=False)
    assert (after["scale"] > 0).all() and after["one"] > 0 and (after["weight"] < 0).mean() > 0.4


def test_a_convolution_with_channels_last_follows_the_rule():
    text = "(float[1,8,8,16] x) => (float[1,6,6,32] y) { y = com.ms.internal.nhwc.Conv(x, w, b) }"
    after = fresh(build(text, w=(32, 16, 3, 3), b=(32,)), verify=False)
    assert_uniform(after["w"], 144)
    assert not after["b"].any()


def test_a_blob_of_codes_and_scales_is_refused_by_name():
    text = f"{HEAD} {{ m = com.microsoft.MatMulPacked<K={K}, N={N}>(x, blob)  y = Add(m, b) }}"
    with pytest.raises(onnxinit.OnnxInitError, match="keep='blob'"):
        onnxinit.reinit(build(text, blob=octets(N, 72), b=(N,)))


def test_parameters_that_are_inputs_are_filled_and_real_inputs_stay():
    text = """(float[1,3,8,8] x, float[1,32,6,6] extra, float[32,3,3,3] w, float[32] g, float[32] b, float[32] m,
        float[32] v, float[8,6] head, float[8] shift) => (float[1,32,6,8] y) { c = Conv(x, w)  e = Add(c, extra)
        n = BatchNormalization(e, g, b, m, v)  t = Transpose(head)  p = MatMul(n, t)  y = Add(p, shift) }"""
    result = onnxinit.reinit(build(text), factor_type="in")
    after = arrays(result.model)
    assert [each.name for each in result.model.graph.input] == ["x", "extra"] and "7 inputs" in result.notes[0]
    assert_uniform(after["w"], 27)
    assert (after["v"] == 1).all() and not after["shift"].any() and result.verification.status == "verified"


def test_a_second_input_of_a_model_with_weights_is_no_parameter():
    text = "(float[4,8] x, float[8,8] other) => (float[4,8] y) { m = MatMul(x, w)  y = MatMul(m, other) }"
    assert set(fresh(build(text, w=(8, 8)))) == {"w"}
    assert set(fresh(build(text, w=(8, 8)), learned="other")) == {"w", "other"}


def test_parameters_that_are_declared_nowhere_are_named():
    with pytest.raises(onnxinit.OnnxInitError, match=r"reads 'w'.*as inputs"):
        onnxinit.reinit(build("(float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }"))


def without_its_rotary_caches(tmp_path, config):
    text = """(float[1,8,32] x, int64[1,8] position_ids) => (float[1,8,32] y) { m = MatMul(x, w)
        y = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=16>(m, position_ids, c, s) }"""
    model = build(text, w=(32, 32), c=(40000, 8), s=(40000, 8))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="gone")
    (tmp_path / "gone").unlink()
    (tmp_path / "config.json").write_text(config)
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(
    ("config", "base", "origin"),
    [
        ('{"text_config": {"rope_parameters": {"rope_theta": 500.0}}}', 500, "config.json"),
        ('{"rope_theta": 500, "rope_scaling": null, "vision_config": {"rope_scaling": {"type": "x"}}}', 500, "config"),
        ('{"rope_parameters": {"rope_theta": 500, "rope_type": "default"}}', 500, "config"),
        ("[", 1e4, "the default"),
    ],
)
def test_rotary_caches_are_rebuilt_without_the_data_file(tmp_path, config, base, origin):
    result = onnxinit.reinit(without_its_rotary_caches(tmp_path, config), without_data=True)
    angles, after = np.outer(np.arange(40000), float(base) ** -(np.arange(0, 16, 2) / 16)), arrays(result.output)
    np.testing.assert_allclose([after["c"], after["s"]], [np.cos(angles), np.sin(angles)], atol=1e-6)
    assert origin in result.notes[0] and result.verification.status == "verified"


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ('{"rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", "factor": 8.0}}', "llama3"),
        ('{"rope_scaling": {"type": "longrope"}}', "longrope"),
        ('{"text_config": {"rope_parameters": {"full_attention": {"rope_type": "linear"}}}}', "linear"),
        ('{"rope_theta": 500.0, "rope_scaling": {"factor": 2.0}}', "rope_scaling"),
    ],
)
def test_a_scaled_rotary_cache_is_not_guessed(tmp_path, config, named):
    with pytest.raises(onnxinit.OnnxInitError, match=rf"'c'.*config\.json.*{named}.*data file"):
        onnxinit.reinit(without_its_rotary_caches(tmp_path, config), without_data=True)
    assert not (tmp_path / "m.reinit.onnx").exists()


def test_qonnx_s_channels_last_convolution_has_its_fans():
    text = "(float[1,8,8,16] x) => (float y) { y = qonnx.custom_op.channels_last.Conv(x, w, b) }"
    weight, bias = onnxinit.inspect(build(text, w=(32, 3, 3, 16), b=(32,))).tensors
    assert (weight.fan_in, weight.fan_out, bias.role, bias.evidence) == (144, 288, "bias", "place")


def test_qonnx_s_ranges_come_from_a_run():
    quant = "qonnx.custom_op.general.Quant<signed=1,narrow=0>"
    text = f"""(float[1,16] x) => (float[1,4] y) {{ k = {quant}(v, s, z, bits)  a = MatMul(x, k)
        q = {quant}(a, t, o, bits)  y = MatMul(q, w) }}"""
    model = build(text, v=(16, 32), w=(32, 4), s=0.0123457, t=0.0765432, z=0.0, o=0.0, bits=8.0)
    assert "from a run with" in onnxinit.reinit(model, verify=False).notes[0]
