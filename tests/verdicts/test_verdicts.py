"""Nothing learned survives, and nothing fixed breaks."""

import math

import numpy as np
import onnx
import pytest
import tables
from helpers import BFLOAT16, arrays, assert_uniform, build, conv_relu, fresh, noise, rms, run, trained
from onnx import helper, numpy_helper
from tables import DISTANCE, toeplitz

import onnxinit


def verdict(nodes, values, dtype=np.float32, shape=None):
    """Judge `t`, beside `h`, a layer's output that went through an activation."""
    values = np.asarray(values).astype(dtype)
    text = f"(float[2,8] x, int64[2] i) => (float y) {{ m = MatMul(x, w)  h = Tanh(m)  {nodes} }}"
    return next(row for row in onnxinit.inspect(build(text, w=(8, 8), t=values)).tensors if row.name == "t")


ADD, MUL, CONV, DENSE, LOOKUP = (
    f"y = {node}" for node in ("Add(h, t)", "Mul(h, t)", "Conv(h, t)", "MatMul(h, t)", "Gather(t, i)")
)
IN_PLACE = {
    "image_mean": ("y = Sub(h, t)", [0.485, 0.456, 0.406]),
    "grey": (CONV, np.reshape([0.5, 0.3, 0.2], (1, 3, 1, 1))),
    "start_state": ('y = LSTM(h, h, h, "", "", t)', np.full((1, 1, 8), 0.5)),
    "padding_mask": ("y = Mul(m, t)", [1, 1, 1, 1, 1, 0, 0, 0]),
    "accumulator": ("y = Add(m, t)", np.zeros((2, 8))),
    "large_accumulator": (ADD, np.zeros((600, 512))),
    "one_hot": (LOOKUP, np.eye(17)),
    "sum_by_ones": (DENSE, np.ones((64, 1))),
    "box_filter": (CONV, np.full((16, 1, 2, 2), 0.25)),
}
UNTRAINED = {
    "all_zero": (CONV, np.zeros((32, 16, 3, 3))),
    "large_all_zero": (DENSE, np.zeros((1100, 1000))),
    "constant": (CONV, np.full((32, 16, 3, 3), 0.5)),
    "few_numbers": (DENSE, [[0.5, -0.25, 0.1], [0.3, 0.2, -0.7]]),
    "layer_scale": ("y = Mul(m, t)", np.full(8, 1e-5)),
    "rounded_bias": ("y = Add(m, t)", np.round(noise(8), 1)),
    "ramp_in_a_norm": ("y = LayerNormalization(h, t)", np.arange(8)),
    "learned_state": ('y = LSTM(h, h, h, "", "", t)', noise(1, 1, 8)),
    "ratios_of_counts": (LOOKUP, [4 / 11, 4 / 11, 1 / 2, 2 / 3]),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", tables.ANY_PRECISION)
def test_a_table_that_can_be_rebuilt_is_kept_even_as_a_weight(name, dtype):
    if (name, dtype) == ("small_sinusoid_plane", np.float16):
        pytest.skip("three positions in half precision tell too little")
    values = tables.ANY_PRECISION[name]
    row = verdict(DENSE if values.ndim > 1 else MUL, values, dtype)
    assert (row.action, row.evidence) == ("kept", "values")


@pytest.mark.parametrize("name", tables.SINGLE_PRECISION)
def test_a_finer_table_is_kept_in_single_precision(name):
    assert verdict(ADD, tables.SINGLE_PRECISION[name]).action == "kept"


@pytest.mark.parametrize("name", tables.INDICES)
def test_indices_with_a_pattern_are_kept(name):
    assert verdict("y = Gather(h, t)", tables.INDICES[name], tables.INDICES[name].dtype).action == "kept"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", IN_PLACE)
def test_short_numbers_are_kept(name, dtype):
    assert verdict(*IN_PLACE[name], dtype).action == "kept"


@pytest.mark.parametrize("nodes", [DENSE, ADD, "y = acme.Mystery(h, t)"])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("name", tables.NOISE | tables.MIXED)
def test_structure_that_training_gives_saves_nothing(name, dtype, nodes):
    assert verdict(nodes, (tables.NOISE | tables.MIXED)[name], dtype).learned


@pytest.mark.parametrize("name", tables.SMOOTH)
def test_a_formula_of_numbers_that_are_not_short_is_replaced_and_named(name):
    row = verdict(DENSE, tables.SMOOTH[name])
    assert (row.action, row.evidence) == ("drawn", "assumed")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize("name", UNTRAINED)
def test_short_numbers_in_a_parameter_s_place_are_replaced(name, dtype):
    assert verdict(*UNTRAINED[name], dtype).action in ("drawn", "reset")


@pytest.mark.parametrize("fill", [-100, -1e4, -np.inf])
def test_a_mask_that_is_folded_into_a_learned_bias_stays(fill):
    text = "(float[3,16,16] x) => (float[3,16,16] y) { a = Add(x, t)  y = Softmax(a) }"
    mask = np.where(DISTANCE < 0, fill, 0).astype(np.float32)
    first, second = (build(text, t=toeplitz(noise(3, 31, seed=seed)) + mask) for seed in (0, 1))
    result = onnxinit.reinit(first).model
    assert result == onnxinit.reinit(second).model == onnxinit.reinit(onnxinit.strip(first).model).model
    assert onnxinit.strip(first).model == onnxinit.strip(second).model
    table = arrays(result)["t"]
    assert (table[:, DISTANCE < 0] == fill).all()
    assert rms(table[:, DISTANCE >= 0]) == pytest.approx(0.02, rel=0.2)


def test_a_large_table_is_judged_to_its_end():
    table = np.vstack([np.zeros((2000, 512)), noise(4, 512)])
    assert verdict(ADD, table).learned


@pytest.mark.parametrize(
    "value",
    [1e-5, 1e-12, 0.5, 3, 6, 1 / 6, 2**0.5, 2**-0.5, 0.044715, (2 / math.pi) ** 0.5, 1.702, 80**-0.5, 64**-0.25,
     768**0.5, 1 / 512, 1 / 255, -1e4, -math.inf, np.finfo("f").min, 2 * math.pi, 0.1307, -math.log(1e4) / 159],
)  # fmt: skip
def test_closed_forms_are_kept(value):
    assert verdict(MUL, value).action == "kept"


def test_half_precision_attention_scale_is_kept_by_its_place_and_not_without_it():
    assert not verdict("s = Mul(h, t)  y = Softmax(s)", 48**-0.5, np.float16).learned
    assert verdict(MUL, 48**-0.5, np.float16).learned


@pytest.mark.parametrize(
    ("mean", "std", "kept"),
    [
        ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711], True),
        ([103.939, 116.779, 123.68], [58.395, 57.12, 57.375], True),
        ([-0.05509268, -0.00183935, -0.20983866], [0.8935548, 0.9287922, 1.1696378], False),
    ],
)
def test_published_image_statistics_stay_and_a_trained_norm_on_the_input_goes(mean, std, kept):
    text = "(float[1,3,8,8] x) => (float[1,8,8,8] y) { a = Sub(x, mean)  b = Div(a, std)  y = Conv(b, w) }"
    given = {"mean": np.float32(mean).reshape(3, 1, 1), "std": np.float32(std).reshape(3, 1, 1)}
    rows = onnxinit.reinit(build(text, w=(8, 3, 1, 1), **given)).tensors[1:]
    assert {(row.action, row.evidence) for row in rows} == {("kept", "values") if kept else ("reset", "assumed")}


def test_a_tiny_number_ahead_of_a_root_is_an_epsilon():
    assert not verdict("a = Add(h, t)  y = Sqrt(a)", 2.4414062e-10).learned
    assert verdict("a = Add(h, t)  y = Sqrt(a)", 0.24414071).learned
    assert verdict(ADD, 2.4414062e-10).learned


def test_in_half_precision_a_scale_is_as_learned_as_its_shift():
    text = "(float16[2,8] x) => (float16[2,8] y) { a = Mul(x, t)  y = Add(a, b) }"
    for shift, learned in ((0.5, False), (0.3721, True)):
        row, _ = onnxinit.inspect(build(text, t=np.float16(127.5), b=np.float16(shift))).tensors
        assert not row.learned
        row, _ = onnxinit.inspect(build(text, t=np.float16(1.3), b=np.float16(shift))).tensors
        assert row.learned == learned


def test_a_number_that_only_computes_a_size_is_a_setting():
    text = """(float[1,4,H,W] x) => (float[?,?,?,?] y) { s = Shape(x)  f = Cast<to=1>(s)  m = Mul(f, t)
        n = Cast<to=7>(m)  r = Resize(x, "", "", n)  y = Conv(r, w) }"""
    model = build(text, w=(8, 4, 1, 1), t=[1.0, 1.0, 1.3591409, 1.2345678])
    assert np.array_equal(fresh(model)["t"], arrays(model)["t"])


ARITHMETIC = {
    "scalars": ("a = Mul(g, m)  y = Add(a, b)", {"g": ((1,), 1), "b": ((), 0)}),
    "divisor": ("a = Sub(m, b)  y = Div(a, g)", {"g": ((8,), 1), "b": ((8,), 0)}),
    "exponent": ("a = Abs(m)  y = Pow(a, g)", {"g": ((), 1)}),
    "log_scale": ("e = Exp(g)  y = Mul(m, e)", {"g": ((8,), 0)}),
    "one_plus_scale": ("e = Add(one, g)  y = Mul(m, e)", {"g": ((8,), 0), "one": (1.0, 1)}),
    "decay": (
        "s = Softplus(m)  g = Greater(m, t)  d = Where(g, m, s)  p = Mul(d, a)  y = Exp(p)",
        {"a": ((8,), -1), "t": (20.0, 20)},
    ),
    "slope": ("y = PRelu(m, a)", {"a": ((8,), 0.25)}),
    "matrix_norm": ("a = Mul(m, g)  y = Add(a, b)", {"g": ((2, 8), 1), "b": ((2, 8), 0)}),
    "batch_norm": (
        "e = Add(v, eps)  r = Sqrt(e)  i = Div(g, r)  a = Mul(m, i)  s = Mul(mu, i)  d = Sub(b, s)  y = Add(a, d)",
        {"v": ((8,), 1), "g": ((8,), 1), "mu": ((8,), 0), "b": ((8,), 0), "eps": (1e-3, np.float32(1e-3))},
    ),
    "skip_norm": (
        "u = Unsqueeze(m, z)  n = com.microsoft.SkipLayerNormalization(u, u, g, b, c)  y = Squeeze(n, z)",
        {"g": ((8,), 1), "b": ((8,), 0), "c": ((8,), 0), "z": ([0], 0)},
    ),
    "simplified_norm": ("y = SimplifiedLayerNormalization(m, g)", {"g": ((8,), 1)}),
    "bias_gelu": ("y = com.microsoft.BiasGelu(m, b)", {"b": ((8,), 0)}),
    "sliced_bias": ("s = Slice(b, lo, hi)  y = Add(m, s)", {"b": ((24,), 0), "lo": ([8], 8), "hi": ([16], 16)}),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_parameters_in_arithmetic_become_neutral(name):
    nodes, tensors = ARITHMETIC[name]
    text = f"(float[2,8] x) => (float[2,8] y) {{ m = MatMul(x, w)  {nodes} }}"
    after = fresh(build(text, w=(8, 8), **{key: given for key, (given, _) in tensors.items()}))
    assert {key: np.unique(after[key]).tolist() for key in tensors} == {key: [v] for key, (_, v) in tensors.items()}


def test_weight_norm_pair():
    text = """(float[2,128] x) => (float[2,48] y) {
        n = ReduceL2<axes=[0]>(v)  d = Div(g, n)  w = Mul(d, v)  y = MatMul(x, w) }"""
    after = fresh(build(text, v=(128, 48), g=(1, 48)))
    assert_uniform(after["v"], 128)
    assert (after["g"] == 1).all()


def test_lora_starts_at_the_base_weight():
    text = "(float[2,128] x) => (float[2,48] y) { d = MatMul(a, b)  k = Add(w, d)  y = MatMul(x, k) }"
    after = fresh(build(text, w=(128, 48), a=(128, 4), b=(4, 48)))
    assert_uniform(after["w"] + after["a"] @ after["b"], 128)
    assert abs(after["b"]).max() < 1


def test_class_token_and_position_table_are_small_and_centred():
    text = "(float[1,9,256] x) => (float[1,10,256] y) { e = Expand(cls, s)  c = Concat<axis=1>(e, x)  y = Add(c, pos) }"
    after = fresh(build(text, cls=(1, 1, 256), pos=(1, 10, 256), s=[1, 1, 256]))
    assert [rms(after["cls"]), rms(after["pos"])] == pytest.approx([0.02, 0.02], rel=0.15)


def test_readers_that_disagree_get_a_copy_each():
    text = """(float[1,8,2,2] x) => (float[1,8,2,2] y, float[1,8,2,2] z) { i = Identity(t)
        y = BatchNormalization(x, i, i, t, t)  u = Unsqueeze(i, axes)  z = Max(x, u) }"""
    model = build(text, t=np.full(8, 0.5, np.float32), axes=[1, 2])
    result, x = onnxinit.reinit(model).model, noise(1, 8, 2, 2)
    y, z = run(result, {"x": x})
    np.testing.assert_allclose(y, x, rtol=1e-4)
    np.testing.assert_array_equal(z, np.maximum(x, 0.5))
    assert (arrays(result)["t"] == 0.5).all()


@pytest.mark.parametrize(("values", "draws"), [(np.zeros((64, 64), np.float32), 3), (trained(64, 64), 1)])
def test_a_shared_weight_stays_shared_unless_an_exporter_merged_it(values, draws):
    text = """(float[2,64] x) => (float[2,64] y) {
        a = MatMul(x, w)  i = Identity(w)  b = MatMul(a, i)  y = local.F(b, w) }
        <domain: "local", opset_import: ["": 17]> F (v, k) => (out) { out = MatMul(v, k) }"""
    after = fresh(build(text, w=values))
    assert len({weight.tobytes() for weight in after.values()}) == len(after) == draws
    for weight in after.values():
        assert_uniform(weight, 64)


@pytest.mark.parametrize("options", [{}, {"scheme": "orthogonal"}, {"calibrate": True}])
@pytest.mark.parametrize("shape", [(200, 32), (9001, 301)])
def test_an_embedding_stored_twice_stays_tied(shape, options):
    text = f"(int64[2,7] i) => (float[2,7,{shape[0]}] y) {{ e = Gather(table, i)  y = MatMul(e, head) }}"
    after = fresh(build(text, table=noise(*shape), head=noise(*shape).T.copy()), **options)
    np.testing.assert_array_equal(after["table"].T, after["head"])
    assert len(np.unique(after["table"][:, 0])) > 0.99 * shape[0]
    untied = fresh(build(text, table=noise(*shape), head=noise(*shape[::-1])), verify=False)
    assert not np.array_equal(untied["table"].T, untied["head"])


def test_values_hidden_elsewhere_in_the_file_do_not_survive():
    secrets = [trained(48, seed=seed) for seed in range(7)]
    model = build(
        """(float[2,48] x) => (float[2,48] y) { a = Add(x, listed)  s = acme.Op(a)  y = Mul(s, sparse) }
        <domain: "local", opset_import: ["": 17]> Never (v) => (out) { out = Add(v, k) }""",
        unread=secrets[0],
    )
    model.graph.node.insert(0, helper.make_node("Constant", [], ["listed"], value_floats=secrets[1].tolist()))
    model.graph.node[2].attribute.append(helper.make_attribute("table", numpy_helper.from_array(secrets[2])))
    model.graph.node[2].attribute.append(helper.make_attribute("gains", secrets[3].tolist()))
    indices = numpy_helper.from_array(np.arange(48))
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(numpy_helper.from_array(secrets[4], "sparse"), indices, [48])
    )
    model.functions[0].node.insert(
        0, helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(secrets[5]))
    )
    model.training_info.add().algorithm.initializer.append(numpy_helper.from_array(secrets[6], "momentum"))
    for command in (onnxinit.reinit, onnxinit.strip):
        written = command(model, verify=False).model.SerializeToString()
        assert not [value for value in np.concatenate(secrets) if value.tobytes() in written]


def test_scaler_and_linear_classifier():
    model = build(
        """(float[2,64] x) => (int64[2] y, float[2,32] p) {
        s = ai.onnx.ml.Scaler(x)  y, p = ai.onnx.ml.LinearClassifier(s) }"""
    )
    labels = list(range(100, 132))
    given = [{"offset": trained(64), "scale": trained(64)}, {"coefficients": trained(2048), "intercepts": trained(32)}]
    for node, attributes in zip(model.graph.node, given, strict=True):
        node.attribute.extend(helper.make_attribute(name, values.tolist()) for name, values in attributes.items())
    model.graph.node[1].attribute.append(helper.make_attribute("classlabels_ints", labels))
    nodes = onnxinit.reinit(model, factor_type="in").model.graph.node
    after = {entry.name: helper.get_attribute_value(entry) for node in nodes for entry in node.attribute}
    assert (set(after["offset"]), set(after["scale"]), set(after["intercepts"])) == ({0}, {1}, {0})
    assert after["classlabels_ints"] == labels
    assert_uniform(after["coefficients"], 64)


CODES = np.random.default_rng(0).integers(0, 16, (8, 8))
REFUSED = {
    "trees": ("""y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_nodeids=[0], nodes_treeids=[0],
        nodes_featureids=[0], nodes_modes=["LEAF"], nodes_values=[0.0], nodes_truenodeids=[0], nodes_falsenodeids=[0],
        target_ids=[0], target_nodeids=[0], target_treeids=[0], target_weights=[1.2345678]>(m)""", {}),
    "vectors": ("y = ai.onnx.ml.SVMRegressor<coefficients=[1.0], support_vectors=[1.0], rho=[0.0]>(m)", {}),
    "packed": ("y = acme.Gptq(m, t)", {"t": CODES.astype(np.int32) * 99991}),
    "bnb": ("y = com.microsoft.MatMulBnb4(m, t)", {"t": CODES.astype(np.uint8)}),
    "codebook": ("y = Gather(c, t)", {"c": (16,), "t": CODES}),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_fresh_value_is_refused_by_name_unless_kept(name):
    node, tensors = REFUSED[name]
    after = "z = MatMul(m, y)" if name == "codebook" else "z = Identity(y)"
    model = build(
        f"(float[2,8] x) => (float[2,?] z) {{ m = MatMul(x, w)  [culprit] {node} {after} }}", w=(8, 8), **tensors
    )
    with pytest.raises(onnxinit.OnnxInitError, match=r"Cannot replace '(culprit\.\w+|t)'.* `keep="):
        onnxinit.reinit(model, verify=False)
    assert onnxinit.reinit(model, keep="culprit", verify=False).learned_remaining > 0


def test_inspect_shows_the_plan_that_reinit_carries_out():
    model = conv_relu()
    planned, done = onnxinit.inspect(model, kaiming=True).tensors, onnxinit.reinit(model, kaiming=True)
    assert [(row.name, row.action, row.std) for row in planned] == [
        (row.name, row.action, row.std) for row in done.tensors
    ]
    assert (planned[0].fan_in, planned[0].fan_out, planned[0].layer) == (144, 288, "conv")
    assert planned[0].spread == pytest.approx(0.25, rel=0.05)
    assert rms(arrays(done.model)["w"]) == pytest.approx(planned[0].std, rel=0.05)
    onnx.checker.check_model(done.model, full_check=True)
