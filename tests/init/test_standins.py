"""`--like-source` gives each layer its source's statistics and no more, and a changed cost is said."""

import json

import numpy as np
import onnx
import pytest
from helpers import arrays, build, cli, noise, rms, run, save, stack
from init.test_quantized import FORMS, quantized_cnn

import onnxinit
from onnxinit import OnnxInitError

ROWS = 2048
X, OTHER = {"x": noise(ROWS, 32) + 1}, {"x": noise(ROWS, 32, seed=1) + 1}
UNEVEN = np.geomspace(0.1, 10, 16, dtype="f")
W, B = noise(32, 16) * UNEVEN / 6, noise(16) * UNEVEN


def dense(nodes, **tensors):
    return build(f"(float[N,32] x) => (float[N,16] y) {{ {nodes} }}", **tensors)


MODELS = {
    "own_bias": dense("y = Gemm<transB=1>(x, w, b)", w=W.T.copy(), b=B),
    "bias_apart": dense("m = MatMul(x, w)  y = Add(b, m)", w=W, b=B),
    "no_bias": dense("y = MatMul(x, w)", w=W),
    "transposed": dense("t = Transpose(w)  y = MatMul(x, t)", w=W.T.copy()),
    "norm": dense("m = MatMul(x, w)  y = LayerNormalization(m, g, b)", w=noise(32, 16), g=UNEVEN * 1.01, b=B),
    "batch_norm": dense("m = MatMul(x, w)  y = BatchNormalization(m, g, b, u, v)", w=W, g=(16,), b=B, u=(16,), v=(16,)),
    "spelled_out": dense("t = Tanh(x)  m = MatMul(t, w)  r = Tanh(m)  s = Mul(r, g)  y = Add(s, b)", w=W, b=B,
                         g=UNEVEN * (1 + noise(16) / 9)),
    "convolution": dense("""r = Reshape(x, image)  c = Conv(r, w, b)  t = Transpose<perm=[0,2,1]>(c)
        y = Reshape(t, rows)""", w=W.T[:, :, None].copy(), b=B, image=[-1, 32, 1], rows=[-1, 16]),
    "int8": dense("d = DequantizeLinear<axis=1>(w, s)  m = MatMul(x, d)  y = Add(m, b)", b=B,
                  w=(noise(32, 16) * 30).astype(np.int8), s=UNEVEN / 179),
    "four_bits": dense("y = com.microsoft.MatMulNBits<K=32, N=16, bits=4, block_size=32>(x, w, s)", s=UNEVEN / 19,
                       w=np.random.default_rng(0).integers(0, 256, (16, 1, 16), np.uint8)),
    "in_a_branch": dense("""y = If(yes) <then_branch = a () => (float[N,16] p) { p = Gemm(x, w, b) },
        else_branch = c () => (float[N,16] q) { q = Gemm(x, v, b) }>""", w=W, v=W[::-1].copy(), b=B, yes=np.True_),
}  # fmt: skip


def assert_alike(found, wanted):
    assert (
        np.median(abs(found.std(0) / wanted.std(0) - 1)) < 0.1 and abs(np.log(found.std(0) / wanted.std(0))).max() < 0.5
    )
    assert (abs(found.mean(0) - wanted.mean(0)) < 0.3 * np.hypot(wanted.std(0), wanted.mean(0) / 4)).all()


@pytest.mark.parametrize("name", MODELS)
def test_each_channel_has_the_source_s_statistics_and_other_values(name):
    result = onnxinit.reinit(MODELS[name], like_source=True, inputs=X)
    found, wanted = (run(model, OTHER)[0] for model in (result.model, MODELS[name]))
    assert_alike(found, wanted)
    assert abs(np.mean((found - found.mean(0)) * (wanted - wanted.mean(0)) / found.std(0) / wanted.std(0))) < 0.2
    assert not onnxinit.verify(result.model, MODELS[name], require_fresh=True).audit.survivors


def test_an_embedding_and_its_tied_head():
    table = (noise(300, 16) + 1) * UNEVEN * (np.arange(300) != 0)[:, None]
    text = "(int64[N] x) => (float[N,16] y, float[N,300] z) { y = Gather(t, x)  z = MatMul(y, head) }"
    model, ids = build(text, t=table, head=table.T.copy()), {"x": np.arange(300)}
    after = arrays(onnxinit.reinit(model, like_source=True, inputs=ids).model)
    assert_alike(after["t"], table)
    assert np.array_equal(after["head"], after["t"].T) and not after["t"][0].any()


@pytest.mark.parametrize(("form", "options"), FORMS)
def test_a_statically_quantized_network(tmp_path, form, options):
    model, image = quantized_cnn(tmp_path, form, **options), {"x": noise(1, 3, 16, 16, seed=3)}
    found, wanted = (run(each, image)[0] for each in (onnxinit.reinit(model, like_source=True).model, model))
    assert rms(found) == pytest.approx(rms(wanted), rel=0.25)
    assert abs(np.corrcoef(found.ravel(), wanted.ravel())[0, 1]) < 0.5


def test_only_rounded_statistics_are_taken_and_they_are_counted():
    """A source whose weights are others, with the same statistics, has the same stand-in."""
    turn = np.linalg.qr(noise(32, 32))[0]
    white = {"x": np.concatenate([np.eye(32), -np.eye(32)]).astype("f") * 32**0.5}
    first, second = (dense("y = Gemm(x, w, b)", w=w, b=B) for w in (W, turn @ W))
    one, other = (onnxinit.reinit(model, like_source=True, inputs=white) for model in (first, second))
    assert one.model == other.model
    assert (one.disclosure.numbers, one.disclosure.measured_on) == (32, "given inputs")
    assert one.disclosure.bits == 16 * (14 + 10)


def test_too_few_samples_do_not_give_the_source_s_answer_away():
    row = {"x": X["x"][:1]}
    result = onnxinit.reinit(MODELS["own_bias"], like_source=True, inputs=row)
    assert result.disclosure.numbers == 2 and len(set(arrays(result.model)["b"])) == 1


def test_the_audit_still_finds_a_weight_in_a_stand_in():
    weight = noise(256, 256)
    source = build("(float[64,256] x) => (float[64,256] y) { y = Gemm(x, w, b) }", w=weight, b=noise(256) * 40)
    model = onnxinit.reinit(source, like_source=True).model
    assert onnxinit.verify(model, source).audit.disclosed == ("b",)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight * noise(256) ** 2, "w"))
    assert [each.name for each in onnxinit.verify(model, source).audit.survivors] == ["w"]


def test_a_source_that_does_not_run_gives_each_tensor_s_statistics(tmp_path):
    model = dense("m = Gemm(x, w, b)  y = acme.Mystery(m)", w=noise(32, 16) * 7, b=noise(16) / 9 + 5)
    printed = cli("reinit", save(model, tmp_path / "m.onnx"), "--like-source", status=3).stdout
    after = arrays(tmp_path / "m.reinit.onnx")
    assert "does not run" in printed and "statistics of each tensor" in printed
    assert after["w"].std() == pytest.approx(7, rel=0.15) and after["b"].mean() == pytest.approx(5, rel=0.05)


def test_pruning_keeps_its_share_and_not_its_places():
    pruned = noise(32, 16) * (noise(32, 16, seed=1) > 0.5)
    after = arrays(onnxinit.reinit(dense("y = Gemm(x, w, b)", w=pruned, b=B), like_source=True).model)["w"]
    assert np.mean(after == 0) == pytest.approx(np.mean(pruned == 0), abs=0.06)
    assert np.mean((after == 0) == (pruned == 0)) < 0.7


@pytest.mark.parametrize("option", ["kaiming", "calibrate", "jitter", "magnitude", "compressible"])
def test_it_excludes_the_rule_s_options(option):
    with pytest.raises(OnnxInitError, match=f"excludes `{option}"):
        onnxinit.reinit(stack(1), like_source=True, **{option: 1})


def test_it_needs_trained_weights():
    with pytest.raises(OnnxInitError, match="needs the trained weights"):
        onnxinit.reinit(onnxinit.strip(stack(1)).model, like_source=True)


def test_the_source_s_overflow_is_reproduced_and_reported():
    text = """(float16[64,32] x) => (float16[64,16] y) { m = MatMul(x, w)  [square] p = Mul(m, m)
        s = ReduceMean<axes=[1]>(p)  r = Sqrt(s)  y = Div(m, r) }"""
    model = build(text, w=(noise(32, 16) * 40).astype(np.float16))
    found = onnxinit.reinit(model, like_source=True).verification
    assert found.status == "verified" and "As in the source" in found.warnings[0] and "'square'" in found.warnings[0]


SELECTING = (
    """(float[4096,32] x) => (OUTPUT) { l = Gemm(x, w, b)  g = Greater(l, zero)  [pick] n = NonZero(g)  TAIL }"""
)


@pytest.mark.parametrize(
    ("output", "tail", "said"),
    [("int64[2,N] n", "", "output 'n' has the shape"), ("int64 y", "y = ReduceMax<keepdims=0>(n)", "'pick' selects")],
)
def test_a_changed_cost_is_said_and_a_stand_in_keeps_it(output, tail, said):
    text = SELECTING.replace("OUTPUT", output).replace("TAIL", tail)
    model = build(text, w=noise(32, 64) / 5.7, b=noise(64) / 20 - 1.5, zero=0.0)
    (warning,) = onnxinit.reinit(model).verification.warnings
    assert said in warning and "--like-source" in warning
    assert not onnxinit.reinit(model, like_source=True).verification.warnings


def test_timing_gives_both_latencies_and_compares_the_optimized_graphs(tmp_path):
    source = save(stack(2), tmp_path / "m.onnx")
    same = json.loads(
        cli("verify", onnxinit.reinit(source, jitter=0.1).output, "--against", source, "--time", "--json").stdout
    )
    assert same["timing"]["operator_changes"] == [] and same["timing"]["runs"] >= 5
    assert same["timing"]["seconds"] > 0 < same["timing"]["source_seconds"]
    printed = cli("verify", onnxinit.relu_to_prelu(source).output, "--against", source, "--time").stdout
    assert "PRelu: 2, and 0 in the source" in printed
    assert "needs --against" in cli("verify", source, "--time", status=2).stderr


def test_a_learned_gain_near_one_does_not_round_to_a_product_that_runtimes_drop():
    text = "(float[8,16] x) => (float[8,16] y) { m = MatMul(x, w)  r = Relu(m)  y = Mul(r, g) }"
    gain = arrays(onnxinit.reinit(build(text, w=noise(16, 16), g=[1.0234567]), like_source=True).model)["g"]
    assert gain[0] != 1 and gain[0] == pytest.approx(1, abs=0.02)


def test_an_option_of_zero_is_given_too():
    with pytest.raises(OnnxInitError, match="excludes `forget_bias`"):
        onnxinit.reinit(stack(1), like_source=True, forget_bias=0)


def test_the_source_is_measured_before_its_relus_are_swapped():
    model = dense("m = Gemm(x, w, b)  r = Relu(m)  y = Gemm(r, v, c)", w=W, b=B - 3, v=noise(16, 16), c=B)
    stand_in = onnxinit.reinit(model, like_source=True, prelu=True, slope=0.9, inputs=X).model
    assert_alike(run(stand_in, OTHER)[0], run(model, OTHER)[0])
    assert (arrays(stand_in)["r.slope"] == np.float32(0.9)).all()


def test_a_channel_s_statistics_have_the_documented_number_of_bits():
    """On the input that it was fitted to, a stand-in shows exactly what was taken."""
    found = run(onnxinit.reinit(MODELS["own_bias"], like_source=True, inputs=X).model, X)[0].astype(np.float64)
    fractions, exponents = np.frexp(found.std(0) * 1.001)
    eighths = fractions * 2**3
    np.testing.assert_allclose(eighths, np.rint(eighths), atol=0.02)
    steps = found.mean(0) / (2.0 ** (exponents - 1) / 8)
    np.testing.assert_allclose(steps, np.rint(steps), atol=0.02)


def test_a_layer_that_has_collapsed_to_its_mean_is_damped():
    """The source ignores the offset of its input. Fresh weights do not, and no run shows that the offset can move."""
    model = dense("y = Gemm(x, w, b)", w=noise(32, 16) - noise(32, 16).mean(0), b=B)
    measured, moved = ({"x": noise(ROWS, 32) + offset} for offset in (1000, 1100))
    stand_in = onnxinit.reinit(model, like_source=True, inputs=measured).model
    assert rms(run(stand_in, moved)[0]) < 2 * rms(run(model, moved)[0])


def test_a_tail_ahead_of_an_exponential_stays_within_float16():
    """The source's outputs are 3.2 or -3.2. Normal ones of that size would reach 12, and exp(11.1) overflows."""
    signs = {"x": np.sign(noise(ROWS, 32))}
    model = dense("m = Gemm(x, w, b)  y = Exp(m)", w=np.eye(32, 16, dtype="f") * 3.2 + W / 1e4, b=B / 1e4)
    found = run(onnxinit.reinit(model, like_source=True, inputs=signs).model, signs, "m")[0]
    assert found.max() < 10.1 and found.std() > 2.5


@pytest.mark.parametrize(
    "norm", ["n = BatchNormalization(x, g, b, mean, variance)", "c = Sub(x, mean)  n = Div(c, deviation)"]
)
def test_the_statistics_of_the_training_data_do_not_show_through(norm):
    deviation = np.exp(noise(32) * 1.5)
    tensors = {"g": 1 + noise(32) / 50, "b": noise(32) / 50, "mean": 3 * deviation, "variance": deviation**2}
    tensors = {name: value for name, value in (tensors | {"deviation": deviation}).items() if f" {name}" in norm}
    model = dense(f"{norm}  y = MatMul(n, w)", w=W, **tensors)
    stand_in = onnxinit.reinit(model, like_source=True, inputs=X).model
    (found,) = run(stand_in, X, "n")
    assert abs(np.corrcoef(np.log(found.std(0)), np.log(deviation))[0, 1]) < 0.5


@pytest.mark.parametrize("nodes", ["y = Gemm(x, w, b)", "m = MatMul(x, w)  y = Add(m, b)"])
@pytest.mark.parametrize("slope", [10.23, 10.234567])
def test_the_stand_in_of_a_line_takes_nothing_of_it(nodes, slope):
    model = build(f"(float[256,1] x) => (float[256,1] y) {{ {nodes} }}", w=[[slope]], b=[-117.81234])
    result = onnxinit.reinit(model, like_source=True)
    assert result.disclosure.numbers == 0 and arrays(result.model)["b"] == 0


def test_a_bias_that_is_cut_at_computed_bounds_leaves_the_other_layers_matched():
    text = """(float[N,20,16] x) => (float[N,20,16] y) { width = Shape<start=2>(x)  part = Slice(b, zero, width, zero)
        m = MatMul(x, v)  a = Add(m, part)  y = MatMul(a, w) }"""
    result = onnxinit.reinit(build(text, b=(48,), v=(16, 16), w=(16, 16), zero=[0]), like_source=True)
    assert (result.disclosure.measured_on, result.disclosure.layers) == ("made-up inputs", 2)
