"""Sparsity and padding rows carry over, and a file can be made anonymous or compressible."""

import json
import zlib

import numpy as np
import onnx
import pytest
from helpers import ROOT, arrays, build, fresh, noise, rms, run, save, stack

import onnxinit

GEMM = "(float[1,128] x) => (float[1,64] y) { y = Gemm<transB=1>(x, w) }"
LAYERS = {  # the graph, the weight's shape, its axis of inputs, and its fan-in
    "gemm": (GEMM, (64, 128), 1, 128),
    "matmul": ("(float[1,128] x) => (float[1,64] y) { y = MatMul(x, w) }", (128, 64), 0, 128),
    "conv": ("(float[1,32,4,4] x) => (float[1,16,2,2] y) { y = Conv(x, w) }", (16, 32, 3, 3), 1, 288),
}


def grouped(values, axis, group):
    return np.moveaxis(values, axis, -1).reshape(-1, group)


def pruned(shape, axis, kept, group, seed=0):
    moved = np.moveaxis(noise(*shape, seed=seed), axis, -1).copy()
    groups = moved.reshape(-1, group)
    np.put_along_axis(groups, abs(groups).argsort()[:, : group - kept], 0, 1)
    return np.moveaxis(moved, -1, axis).copy()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("kept", "group"), [(2, 4), (1, 4), (4, 8)])
def test_a_sparse_weight_gets_a_fresh_pattern_at_the_rule_s_variance(name, kept, group):
    text, shape, axis, fan = LAYERS[name]
    model, twin = (build(text, w=pruned(shape, axis, kept, group, seed)) for seed in (0, 1))
    after = fresh(model)["w"]
    present = grouped(after != 0, axis, group)
    assert (present.sum(1) == kept).all() and abs(present.mean(0) - kept / group).max() < 0.08
    assert rms(after) == pytest.approx(fan**-0.5, rel=0.05)
    assert np.array_equal(after, fresh(twin)["w"]) and np.array_equal(after, fresh(onnxinit.strip(model).model)["w"])


def test_a_quantized_sparse_weight_stays_sparse():
    text = GEMM.replace("y = Gemm<transB=1>(x, w)", "d = DequantizeLinear(w, s)  y = Gemm<transB=1>(x, d)")
    after = fresh(build(text, w=(pruned((64, 128), 1, 2, 4) * 30).astype(np.int8), s=()))
    assert grouped(after["w"] != 0, 1, 4).sum(1).max() == 2 and abs(after["w"]).max() > 120
    assert rms(after["w"] * after["s"]) == pytest.approx(128**-0.5, rel=0.05)


@pytest.mark.parametrize("name", LAYERS)
def test_polygraphy_s_mark_is_read_and_written(name):
    text, shape, axis, _ = LAYERS[name]
    model = onnxinit.strip(build(text, w=pruned(shape, axis, 2, 4))).model
    assert model.graph.initializer[0].doc_string == "TRT_WEIGHTLESS/SPARSE_2_4"
    del model.metadata_props[:]
    assert (grouped(fresh(model)["w"] != 0, axis, 4).sum(1) == 2).all()


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_unstructured_pruning_comes_back_dense(share):
    weight = noise(64, 128)
    assert fresh(build(GEMM, w=weight * (abs(weight) > np.quantile(abs(weight), share))))["w"].all()


@pytest.mark.parametrize(("zero", "kept"), [([1], [1]), ([0, *range(480, 500)], [0]), (range(0, 500, 7), [])])
def test_a_padding_row_stays_zero_in_a_table_and_its_tied_head(zero, kept):
    table = noise(500, 16)
    table[list(zero)] = 0
    text = "(int64[4] x) => (float[4,500] y) { e = Gather(t, x)  y = MatMul(e, head) }"
    model = build(text, t=table, head=table.T.copy())
    for after in (fresh(model), fresh(onnxinit.strip(model).model)):
        assert np.flatnonzero(~after["t"].any(1)).tolist() == kept and np.array_equal(after["head"], after["t"].T)


@pytest.mark.parametrize(("dtype", "shape"), [(np.float32, (1024, 1024)), (np.float16, (3000, 700))])
def test_a_compressible_file_zips_small_and_keeps_its_rank_and_rule(dtype, shape):
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    text = f"({kind}[1,{shape[0]}] x) => ({kind}[1,{shape[1]}] y) {{ y = MatMul(x, w) }}"
    model = onnxinit.reinit(build(text, w=noise(*shape).astype(dtype)), kaiming=True, compressible=True).model
    data, weight = model.SerializeToString(), arrays(model)["w"].astype(float)
    assert len(data) > 50 * len(zlib.compress(data))
    assert np.linalg.matrix_rank(weight) == min(shape) and rms(weight) == pytest.approx((2 / shape[0]) ** 0.5, rel=0.05)


def test_four_bit_weights_and_their_scales_are_compressible_too():
    text = """(float[1,2048] x) => (float[1,2048] y) {
        y = com.microsoft.MatMulNBits<K=2048, N=2048, bits=4, block_size=32>(x, w, s) }"""
    model = build(text, w=np.random.default_rng(0).integers(0, 256, (2048, 64, 16), np.uint8), s=(2048, 64))
    data = onnxinit.reinit(model, compressible=True).model.SerializeToString()
    assert len(data) > 50 * len(zlib.compress(data))


SECRET = """(float[secret_batch,8] x, bool flag) => (float["secret_batch + 0",8] y, string[?] label) {
    [secret_node] secret_a = secret.org.Block<secret_gain=2.0>(x, secret_w)
    y = If(flag) <then_branch = secret_then () => (float[?,8] secret_t) { secret_t = Add(secret_a, secret_b) },
        else_branch = secret_else () => (float[?,8] secret_e) { secret_e = Neg(secret_a) }>
    label, secret_s = ai.onnx.ml.LinearClassifier<coefficients=[0.12345,-0.7654321,0.31234567,0.1456789,
        0.95123,0.1123457,0.4123456,0.7612345],
        classlabels_strings=["secret_cat", "secret_dog"], intercepts=[0.1234567]>(y) }
    <domain: "secret.org", opset_import: ["": 17]> Block <secret_gain> (secret_in, secret_m) => (secret_out) {
        secret_out = Gemm<alpha: float = @secret_gain>(secret_in, secret_m) }"""


def secret_model():
    model = build(SECRET, secret_w=(8, 8), secret_b=(8,))
    model.doc_string = model.producer_name = model.domain = model.graph.name = model.graph.node[0].doc_string = "secret"
    for part in (model, model.graph, model.graph.node[0], model.graph.input[0], model.graph.initializer[0]):
        part.metadata_props.add(key="secret", value="secret")
    model.graph.input[0].type.denotation = model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "secret"
    return model


@pytest.mark.parametrize("command", [onnxinit.reinit, onnxinit.strip])
def test_an_anonymous_file_has_no_word_of_the_author_s_and_still_runs(command):
    result = command(secret_model(), anonymize=True, only="secret*", learned="secret_w")
    assert b"secret" not in result.model.SerializeToString() and result.verification.status == "verified"
    assert result.anonymized.remaining == ("x", "flag", "y", "label")
    assert [result.anonymized.names[each.name] for each in result.model.graph.initializer] == ["secret_w", "secret_b"]
    assert {"secret_cat", "secret_node", "secret_batch", "secret.org.Block"} <= {*result.anonymized.names.values()}


def test_anonymous_draws_do_not_depend_on_the_old_names_and_a_stripped_file_refills_to_them():
    model = onnx.load(ROOT / "models" / "tiny_lm.onnx")
    direct = onnxinit.reinit(model, anonymize=True).model
    np.testing.assert_equal(arrays(onnxinit.reinit(onnxinit.strip(model, anonymize=True).model).model), arrays(direct))
    one, other = (build(GEMM.replace("w)", f"{name})"), **{name: (64, 128)}) for name in ("falcon", "eagle"))
    assert onnxinit.reinit(one, anonymize=True).model == onnxinit.reinit(other, anonymize=True).model


def test_an_anonymous_folder_keeps_its_ties_and_no_old_name(tmp_path):
    weight = noise(64, 128)
    save(build(GEMM.replace("w)", "secret_a)"), secret_a=weight), tmp_path / "m" / "a.onnx")
    save(build(LAYERS["matmul"][0].replace("w)", "secret_b)"), secret_b=weight.T.copy()), tmp_path / "m" / "b.onnx")
    stripped = onnxinit.strip_all(tmp_path / "m", anonymize=True).output
    for output in (onnxinit.reinit_all(stripped).output, onnxinit.reinit_all(tmp_path / "m", anonymize=True).output):
        first, second = (run(onnx.load(output / name), {"x": noise(1, 128)})[0] for name in ("a.onnx", "b.onnx"))
        np.testing.assert_allclose(first, second, atol=1e-5)
    assert not any(b"secret" in path.read_bytes() for path in stripped.iterdir())


def test_the_recipe_records_every_option_that_changes_the_bytes():
    options = {"compressible": True, "calibrate": True, "prelu": True, "channel_shared": True, "scrub": False}
    model = onnxinit.reinit(stack(2), **options, input_shapes={"h0": [3, 64]}).model
    recorded = json.loads(model.metadata_props[-1].value)
    assert options.items() <= recorded.items() and recorded["measured_on"] == {"h0": [3, 64]}
    assert (recorded["like_source"], recorded["anonymize"]) == (False, False)


def test_the_words_that_an_unknown_operator_keeps_are_listed():
    text = '(float[1,8] x) => (float[1,8] y) { a = MatMul(x, w)  y = acme.Look<table="/home/ann/t", depth=2>(a) }'
    result = onnxinit.reinit(build(text, w=(8, 8)), anonymize=True, verify=False)
    assert result.anonymized.remaining == ("x", "y", "acme.Look", "table=/home/ann/t", "depth")
