"""What each kind of evidence vouches for, and that doubt is said."""

import re
import shlex

import ml_dtypes
import numpy as np
import onnx
import pytest
import tables
from helpers import arrays, build, cli, conv_relu, fresh, noise, run, save, trained
from leaks import odds
from onnx import helper, numpy_helper

import onnxinit

LAYER = "(float[2,32] x) => (float y) {{ m = MatMul(x, w)  h = Tanh(m)  {} }}"
SCALAR, CURVE, TABLE = np.float32(0.9805807), tables.SMOOTH["gain_times_sinusoids"].astype("f"), noise(16, 32)
SIGNATURE = """# inputs
p_w: PARAMETER target='w'
p_gain: PARAMETER target='net.gain'
b_saved: BUFFER target='net.saved' persistent=True
b_freq: BUFFER target='net.freq' persistent=False
c_cache: CONSTANT_TENSOR target='net.cache'
c_lifted_tensor_0: CONSTANT_TENSOR target='net.lifted_tensor_0'
x: USER_INPUT"""


def row(model, name="t"):
    found = next(each for each in onnxinit.inspect(model).tensors if each.name == name)
    return found.action == "kept", found.evidence


def dynamo(values, *folded_from, name="t", signature=SIGNATURE):
    model = build(LAYER.format(f'y = Mul(h, "{name}")'), w=(32, 32), **{name: values})
    helper.set_metadata_props(model.graph, {"pkg.torch.export.ExportedProgram.graph_signature": signature})
    if folded_from:
        info = model.graph.value_info.add(name=name)
        helper.set_metadata_props(info, {"pkg.onnxscript.optimizer.folded_from": repr([*folded_from, "val_3"])})
    return model


def legacy(values, frozen=False):
    model = build(LAYER.format("y = Mul(h, t)"), w=(32, 32), t=values)
    model.producer_name = "pytorch"
    for tensor in model.graph.initializer[0 if frozen else 1 :]:
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], "/net/Constant_2", value=tensor))
    del model.graph.initializer[0 if frozen else 1 :]
    return model


@pytest.mark.parametrize(
    ("source", "scalar", "curve", "table"),
    [
        ("net.freq", (True, "exporter"), (True, "exporter"), (False, "assumed")),
        ("val_9", (True, "exporter"), (True, "exporter"), (False, "assumed")),
        ("net.lifted_tensor_0", (False, "assumed"), (False, "assumed"), (False, "exporter")),
        ("arange", (False, "assumed"), (True, "exporter"), (False, "assumed")),
        ("net.saved", (False, "assumed"), (True, "exporter"), (False, "assumed")),
        ("net.cache", (False, "assumed"), (True, "exporter"), (False, "assumed")),
        ("net.gain", (False, "exporter"), (False, "assumed"), (False, "exporter")),
        ("conv.weight_bias", (False, "assumed"), (False, "assumed"), (False, "exporter")),
    ],
)
def test_dynamo_s_record_decides_but_never_vouches_for_noise(source, scalar, curve, table):
    assert [row(dynamo(values, source)) for values in (SCALAR, CURVE, TABLE)] == [scalar, curve, table]


def test_one_parameter_among_a_value_s_sources_makes_it_learned():
    assert row(dynamo(SCALAR, "net.freq", "net.gain")) == (False, "exporter")


def test_a_frozen_parameter_stays_if_it_can_be_rebuilt():
    assert row(dynamo(tables.sinusoids(16, 32).astype("f"), "net.gain")) == (True, "values")


def test_an_unmarked_value_is_code_only_while_the_marks_are_there():
    model = dynamo(SCALAR, name="val_7")
    assert row(model, "val_7") == (False, "assumed")
    helper.set_metadata_props(model.graph.value_info.add(name="h"), {"pkg.onnxscript.optimizer.folded_from": "[]"})
    assert row(model, "val_7") == (True, "exporter")


def test_the_legacy_exporter_writes_code_as_constant_nodes():
    expected = [(True, "exporter"), (True, "exporter"), (False, "assumed")]
    assert [row(legacy(values)) for values in (SCALAR, CURVE, TABLE)] == expected
    assert row(legacy(SCALAR, frozen=True)) == (False, "assumed")
    unknown = legacy(SCALAR)
    unknown.producer_name = "paddle2onnx"
    assert row(unknown) == (False, "assumed")


def spec(kind, name, target, persistent):
    return (
        f"InputSpec(kind=<InputKind.{kind}: 2>, arg=TensorArgument(name='{name}'), target={target!r}, "
        f"persistent={persistent})"
    )


def test_the_signature_of_pytorch_2_7_is_read():
    specs = [spec("PARAMETER", "p_gain", "gain", None), spec("BUFFER", "b_freq", "freq", False)]
    specs.append(spec("USER_INPUT", "x", None, None))
    signature = f"ExportGraphSignature(input_specs=[{', '.join(specs)}], output_specs=[])"
    assert row(dynamo(SCALAR, "gain", signature=signature)) == (False, "exporter")
    assert row(dynamo(SCALAR, "freq", signature=signature)) == (True, "exporter")


@pytest.mark.parametrize(
    "signature",
    ["a form that is yet to come", "# inputs\n", SIGNATURE + "\np_new: PARAMETER(target=new)", SIGNATURE[:-20]],
    ids=["unknown", "empty", "one_bad_line", "cut"],
)
def test_a_signature_that_does_not_parse_is_no_record(signature):
    for values in (SCALAR, CURVE):
        assert row(dynamo(values, "net.freq", signature=signature)) == (False, "assumed")


def test_a_lifted_tensor_is_taken_for_a_parameter_only_if_the_graph_lacks_one():
    complete = SIGNATURE.replace("p_gain: PARAMETER target='net.gain'", "")
    assert row(dynamo(TABLE, "net.lifted_tensor_0", signature=complete)) == (False, "assumed")


def test_a_fold_of_nothing_but_unknown_names_is_no_record():
    model = dynamo(CURVE, "gain")
    model.graph.value_info[0].metadata_props[0].value = "['gain', 'mul']"
    assert row(model) == (False, "assumed")


@pytest.mark.parametrize(
    ("node", "value", "metadata", "kept"),
    [
        ("Constant_7", "onnx::Mul_12", "note", True),
        ("Constant_7", "onnx::Mul_12", "onnxsim.constant_folding", False),
        ("Constant_0", "/net/Sub_output_0", "note", False),
        ("/net/Constant", "/net/Sub_output_0", "note", False),
        ("Constant_0", "gate", "note", False),
        ("", "gate", "note", False),
    ],
)
def test_a_constant_node_that_a_later_tool_made_is_no_record(node, value, metadata, kept):
    model = legacy(SCALAR)
    model.graph.node[0].name = node
    model.graph.node[0].output[0] = model.graph.node[-1].input[1] = value
    model.metadata_props.add(key=metadata)
    assert row(model, value)[0] == kept


@pytest.mark.parametrize("values", [SCALAR, CURVE], ids=["scalar", "table"])
def test_what_stays_on_the_record_s_word_is_counted_by_the_summary_and_the_audit(values, tmp_path):
    source = save(legacy(values), tmp_path / "m.onnx")
    printed = cli("reinit", source, "--no-verify").stdout
    assert "1 number on the exporter's word alone" in printed and "none learned" not in printed
    audit = onnxinit.verify(tmp_path / "m.reinit.onnx", source).audit
    assert (audit.unexplained, audit.survivors) == (1, ())
    assert "none learned" in cli("inspect", save(legacy(np.float32(0.5)), source)).stdout


def selector(*picks):
    nodes = " ".join(f"p{at} = ai.onnx.ml.ArrayFeatureExtractor(x, t{at})" for at in range(len(picks)))
    joined = ", ".join(f"p{at}" for at in range(len(picks)))
    text = f"(float[2,12] x) => (float[2,4] y) {{ {nodes}  c = Concat<axis=1>({joined})  y = MatMul(c, w) }}"
    return build(text, w=(sum(map(len, picks)), 4), **{f"t{at}": pick for at, pick in enumerate(picks)})


@pytest.mark.parametrize(("first", "second"), [([1, 4, 9], [0, 1, 2]), ([*range(1, 12)], [*range(5), *range(6, 12)])])
def test_the_columns_that_a_selector_picked_become_the_first_ones(first, second):
    result = onnxinit.reinit(source := selector(first))
    assert (
        result.model == onnxinit.reinit(selector(second)).model == onnxinit.reinit(onnxinit.strip(source).model).model
    )
    assert arrays(result.model)["t0"].tolist() == [*range(len(first))] and row(source, "t0") == (False, "assumed")
    assert not onnxinit.verify(result.model, source).audit.survivors


def test_columns_that_are_all_dealt_out_were_not_selected():
    assert row(selector([0, 2, 4, 6, 8, 10], [1, 3, 5, 7, 9, 11]), "t1")[0]
    assert not row(selector([0, 2, 4], [1, 3, 5]), "t1")[0]


@pytest.mark.parametrize(
    ("name", "indices", "kept"),
    [
        ("tree.features", [0, 1, 0, 0, 8], False),
        ("features", [5], False),
        ("net.position_ids", [0, 1, 2, 3], True),
        ("net.to_bgr", [2, 1, 0], True),
        ("onnx::Gather_7", [0, 1, 0, 0, 8], True),
    ],
)
def test_a_few_indices_go_if_the_model_saved_them(name, indices, kept):
    model = legacy(SCALAR)
    model.graph.initializer.append(numpy_helper.from_array(np.array(indices), name))
    model.graph.node.append(helper.make_node("Gather", ["y", name], ["z"], axis=1))
    assert row(model, name)[0] == kept
    assert (name in [each.name for each in onnxinit.verify(model, model).audit.survivors]) != kept


def test_an_optimizer_keeps_the_names_of_constants():
    name = "/net/Constant_16_output_0"
    assert row(build(LAYER.format(f'y = Mul(h, "{name}")'), w=(32, 32), **{name: SCALAR}), name) == (True, "exporter")


def test_a_stripped_file_refills_without_the_record():
    stripped = onnxinit.strip(dynamo(CURVE, "net.freq"), verify=False).model
    stripped.graph.ClearField("metadata_props")
    stripped.graph.ClearField("value_info")
    np.testing.assert_array_equal(fresh(stripped, verify=False)["t"], CURVE)


def test_the_user_s_word_is_evidence():
    model = build(LAYER.format("y = Mul(h, t)"), w=(32, 32), t=0.5)
    assert [each.evidence for each in onnxinit.inspect(model).tensors] == ["place", "values"]
    assert [each.evidence for each in onnxinit.inspect(model, keep="w", learned="t").tensors] == ["user", "user"]


@pytest.mark.parametrize("command", ["reinit", "strip"])
def test_the_summary_names_each_assumed_value_with_the_option_that_saves_it(tmp_path, command):
    names = [f"my table {number}" for number in range(6)]
    nodes = " ".join(f'h{at + 1} = Add(h{at}, "{name}")' for at, name in enumerate(names))
    text = f"(float[4,32] x) => (float[4,32] h6) {{ m = MatMul(x, w)  h0 = Tanh(m)  {nodes} }}"
    source = save(build(text, w=(32, 32), **dict.fromkeys(names, (4, 32))), tmp_path / "m.onnx")
    lines = [line for line in cli(command, source).stdout.splitlines() if line.strip().startswith("--keep")]
    options = [word for line in lines for word in shlex.split(line, comments=True)]
    assert options[1::2] == ["my table *"]
    assert "Assumed" not in cli(command, source, *options).stdout
    assert "Assumed" not in cli(command, save(conv_relu(), tmp_path / "plain.onnx")).stdout


STEERING = {
    "arg_max": ("i = ArgMax<axis=1, keepdims=0>(t)  y = Gather<axis=1>(h, i)", noise(32, 32)),
    "top_k": ("v, i = TopK(t, one)  y = GatherElements<axis=1>(h, i)", noise(2, 32)),
    "clip_bound": ("a = Abs(t)  b = ReduceMean<keepdims=0>(a)  n = Neg(b)  y = Clip(h, n, b)", noise(32, 32)),
    "few_ranked": ("i = ArgMax<axis=0, keepdims=1>(t)  y = Gather<axis=1>(h, i)", noise(4)),
    "cast_to_indices": ("i = Cast<to=7>(t)  y = Gather<axis=1>(h, i)", abs(noise(40)) * 5),
    "learned_bound": ("y = Clip(h, t)", np.float32(-0.5440807)),
    "thresholds": ("c = Less(h, t)  y = Cast<to=1>(c)", noise(2, 1)),
    "signs": ("v = Where(t, plus, minus)  y = MatMul(h, v)", noise(32, 32) > 0),
    "permutation": ("y = Gather<axis=1>(h, t)", noise(32).argsort()),
    "training_labels": ("v, i = TopK(h, one)  g = Gather(t, i)  y = Cast<to=1>(g)", noise(32).argsort() % 3),
}


@pytest.mark.parametrize("name", STEERING)
def test_a_setting_s_slot_vouches_for_nothing_trained(name):
    nodes, values = STEERING[name]
    text = LAYER.format(nodes).replace("float y", "float[?,?] y")
    result = onnxinit.reinit(model := build(text, w=(32, 32), t=values, one=[1], plus=1.0, minus=-1.0))
    assert result.verification.status == "verified"
    assert values.tobytes() not in result.model.SerializeToString()
    assert values.tobytes() not in onnxinit.strip(model).model.SerializeToString()
    assert [each.name for each in onnxinit.verify(model, model).audit.survivors] == ["w", "t"]


def test_learned_boxes_become_boxes_that_run():
    text = "(float[1,4,16,16] x) => (float[50,4,1,1] y) { r = Mul(t, size)  y = RoiAlign(x, r, batch) }"
    result = onnxinit.reinit(build(text, t=np.sort(abs(noise(50, 4))), size=4.0, batch=np.zeros(50, int)))
    assert result.verification.status == "verified" and not arrays(result.model)["t"].any()


def test_weights_that_are_packed_in_words_are_refused_by_name():
    text = """(float[2,16] x) => (float[2,64] y) { s = BitShift<direction="RIGHT">(t, four)  c = Cast<to=1>(s)
        m = MatMul(x, c)  y = Add(m, b) }"""
    words = np.random.default_rng(0).integers(0, 2**32, (16, 64), np.uint32)
    with pytest.raises(onnxinit.OnnxInitError, match=r"Cannot replace 't'.*keep='t'"):
        onnxinit.reinit(build(text, t=words, b=(64,), four=np.uint32(4)))


def test_many_sizes_are_architecture_and_index_arithmetic_builds_no_codebook():
    sizes = [3, 1, 4, 1, 5, 2, 6, 1, 2, 1, 3, 1, 1, 1]
    outputs = ", ".join(f"p{at}" for at in range(len(sizes)))
    nodes = f"{outputs} = Split<axis=1>(h, t)  b = Gather(ones, band)  y = MatMul(h, b)"
    model = build(LAYER.format(nodes), w=(32, 32), t=sizes, ones=np.ones(64, "f"), band=tables.distances(32) + 31)
    assert row(model) == (True, "place") and row(model, "band") == (True, "values")
    assert not onnxinit.verify(onnxinit.reinit(model, verify=False).model, model).audit.survivors


def test_a_rotary_cache_s_slot_vouches_for_a_few_numbers_and_no_more():
    text = LAYER.format("y = RotaryEmbedding(h, t, t)")
    assert row(build(text, opset=23, w=(32, 32), t=CURVE)) == (True, "place")
    for table in (TABLE, tables.SMOOTH["learned_frequencies"].astype("f")):
        assert row(build(text, opset=23, w=(32, 32), t=table)) == (False, "assumed")


def attributes(model):
    return {entry.name: helper.get_attribute_value(entry) for node in model.graph.node for entry in node.attribute}


@pytest.mark.parametrize(
    ("node", "opset", "expected"),
    [
        ("com.microsoft.FusedMatMul<alpha=14.815713>(x, w)", 17, {"alpha": 1}),
        ("com.microsoft.FusedMatMul<alpha=0.17677669>(x, w)", 17, {"alpha": np.float32(32**-0.5)}),
        ("Gemm<alpha=0.7312457, beta=0.5>(x, w)", 17, {"alpha": 1, "beta": 0.5}),
        ("Clip<min=0.0, max=3.7312457>(x)", 10, {"min": 0, "max": 6}),
        ("LeakyRelu<alpha=0.1312457>(x)", 17, {"alpha": 0.25}),
        ("LayerNormalization<epsilon=1.0013580e-5>(x, w)", 17, {"epsilon": np.float32(1.0013580e-5)}),
        ("ai.onnx.ml.Binarizer<threshold=0.7312457>(x)", 17, {"threshold": 0}),
        ("acme.Mystery<gain=0.7312457, mode=3>(x)", 17, {"gain": 1, "mode": 3}),
    ],
)
def test_a_number_in_an_attribute_is_judged_like_any_other(node, opset, expected):
    model = build(f"(float[32,32] x) => (float[32,32] y) {{ y = {node} }}", opset=opset, w=(32, 32))
    stripped = onnxinit.strip(model, verify=False).model
    assert attributes(onnxinit.reinit(model, verify=False).model) == expected
    assert attributes(onnxinit.reinit(stripped, verify=False).model) == expected


def text_classifier(*words):
    listed = ", ".join(f'"{word}"' for word in words)
    return build(
        f"""(string[1] x) => (string[1] y) {{
        e = ai.onnx.ml.LabelEncoder<keys_strings=[{listed}], values_int64s=[7, 2, 9], default_int64=9>(x)
        o = ai.onnx.ml.OneHotEncoder<cats_int64s=[2, 7, 9]>(e)  s = MatMul(o, w)
        i = ArgMax<axis=1, keepdims=0>(s)  y = Gather(classes, i) }}""",
        w=(3, 2),
        classes=np.array(["ham", "spam"], object),
    )


def test_vocabularies_and_categories_go_and_class_labels_stay():
    first, second = text_classifier("alice", "bob", "carol"), text_classifier("dan", "eve", "fay")
    for model in (first, second):
        next(entry for entry in model.opset_import if entry.domain == "ai.onnx.ml").version = 2
    result = onnxinit.reinit(first)
    assert result.model == onnxinit.reinit(second).model == onnxinit.reinit(onnxinit.strip(first).model).model
    assert b"alice" not in onnxinit.strip(first).model.SerializeToString()
    after = attributes(result.model)
    assert (after["keys_strings"], after["cats_int64s"], after["default_int64"]) == (
        [b"w0", b"w1", b"w2"],
        [0, 1, 2],
        0,
    )
    assert run(result.model, {"x": np.array(["w1"], object)})[0][0] in ("ham", "spam")
    assert [each.labels for each in onnxinit.inspect(first).tensors if each.role == "label"] == [("ham", "spam")]
    assert not onnxinit.verify(result.model, first).audit.survivors
    assert "e.keys_strings" in [each.name for each in onnxinit.verify(first, first).audit.survivors]


def test_inspect_prints_the_labels(tmp_path):
    assert "Labels     ham, spam" in cli("inspect", save(text_classifier(*"abc"), tmp_path / "m.onnx")).stdout


def test_an_unknown_operator_s_vocabulary_is_refused():
    model = build(LAYER.format("[tokens] y = acme.Tokenizer(h)"), w=(32, 32))
    model.graph.node[-1].attribute.append(helper.make_attribute("vocab", " ".join(map(str, range(999)))))
    with pytest.raises(onnxinit.OnnxInitError, match=r"keep='tokens\.vocab'"):
        onnxinit.reinit(model)


def test_a_scale_that_is_itself_quantized_does_not_survive():
    text = """(float[2,64] x) => (float[2,32] y) { s = DequantizeLinear(blocks, whole)
        w = DequantizeLinear<axis=0, block_size=16>(q, s)  y = MatMul(x, w) }"""
    q, blocks = noise(64, 32).astype(ml_dtypes.float4_e2m1fn), (99 * trained(4, 32)).astype(ml_dtypes.float8_e4m3fn)
    models = [build(text, opset=23, ir=11, q=q, blocks=blocks, whole=trained(seed=seed)) for seed in (0, 1)]
    first, second = (fresh(model, kaiming=True, verify=False) for model in models)
    assert first["whole"] == second["whole"]
    real = first["q"].astype(float) * np.repeat(first["blocks"].astype(float), 16, 0) * first["whole"]
    assert real.std() == pytest.approx((2 / 64) ** 0.5, rel=0.1)


def test_a_shared_constant_is_safe_behind_any_number_of_other_readers():
    count = 4500
    nodes = " ".join(f"h{at + 1} = LayerNormalization(h{at}, i)" for at in range(count))
    text = f"(float[2,4] h0) => (float[2,4] y) {{ i = Identity(t)  {nodes}  y = Max(h{count}, i) }}"
    result = onnxinit.reinit(build(text, t=np.full(4, 0.5, "f")), verify=False).model
    assert run(result, {"h0": noise(2, 4)})[0].min() == 0.5
    assert len(result.graph.node) == count + 3


def test_paths_and_source_lines_go_by_default(tmp_path):
    model = conv_relu(ir=10)
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value='File "/srv/falcon.py", line 1')
    source = save(model, tmp_path / "m.onnx")
    assert "Scrubbed   1 text" in cli("reinit", source).stdout
    assert b"falcon" not in (tmp_path / "m.reinit.onnx").read_bytes()
    cli("reinit", source, "--no-scrub")
    assert onnx.load(tmp_path / "m.reinit.onnx").graph.node == model.graph.node


@pytest.mark.parametrize("dtype", odds.TYPES)
def test_no_random_table_is_kept_in_any_place(dtype):
    assert odds.kept_tables(dtype, 400, seed=1) == []


def test_a_quantized_sinusoid_table_stays_and_a_quantized_learned_one_goes():
    text = "(int64[3] i) => (float[3,64] y) { g = Gather(t, i)  y = DequantizeLinear(g, s) }"
    for table, kept in ((tables.sinusoids(128, 64), True), (tables.sinusoids(128, 64) + noise(128, 64) / 20, False)):
        scale = np.float32(abs(table).max() / 127)
        model = build(text, t=np.rint(table / scale).astype(np.int8), s=scale)
        assert [row(model, name)[0] for name in "ts"] == [kept, kept]


def test_a_fill_s_value_is_a_stored_number():
    model = build(LAYER.format("s = Shape(h)  c = ConstantOfShape(s)  y = Add(h, c)"), w=(32, 32))
    model.graph.node[3].attribute.append(helper.make_attribute("value", numpy_helper.from_array(SCALAR[None])))
    assert row(model, "c.value") == (False, "assumed")


@pytest.mark.parametrize(
    ("values", "kept"), [(0.5, True), (8**-0.25, True), (0.5143, False), ([0.5] * 32, True), ([[0.25], [0.5]], False)]
)
def test_a_recorded_parameter_stays_only_if_training_cannot_have_moved_it(values, kept):
    assert row(dynamo(np.array(values, "f"), "net.gain")) == (kept, "values" if kept else "assumed")


@pytest.mark.parametrize(("edges", "kept"), [([4.3, 5.1, 5.8, 6.4], False), ([1, 2, 3, 4], True)])
def test_the_edges_of_bins_come_from_data_however_short(edges, kept):
    text = "(float[2,1] x) => (bool[2,4] y) { y = Less(x, t) }"
    assert row(build(text, t=np.array(edges, "f")))[0] == kept


@pytest.mark.parametrize("size", [16, 24, 32])
def test_a_learned_gate_of_zeros_and_ones_goes(size):
    text = f"(float[2,{size}] x) => (float[2,{size}] y) {{ y = Mul(x, t) }}"
    kept = [row(build(text, t=(noise(size, seed=seed) > 0).astype("f")))[0] for seed in range(50)]
    assert sum(kept) <= 2


def test_a_gaussian_blur_stays():
    bell = np.exp(-((np.arange(11) - 5) ** 2) / (2 * 1.5**2))
    kernel = np.outer(bell, bell) / bell.sum() ** 2
    text = "(float[1,1,16,16] x) => (float[1,1,6,6] y) { y = Conv(x, t) }"
    assert row(build(text, t=kernel.astype("f")[None, None])) == (True, "values")


def test_a_logarithm_of_a_probability_becomes_one_again():
    text = """(float[2,4] x) => (float[2,4] y) { p = Exp(t)  q = Sub(one, p)  l = Log(q)  m = MatMul(x, w)
        y = Add(m, l) }"""
    assert onnxinit.reinit(build(text, t=-abs(noise(4)), one=1.0, w=(4, 4))).verification.status == "verified"


NORMED = "a = Mul(h, t)  y = Add(a, shift)"
FEW_VALUES = {
    "step_count": ("y = Identity(h)", np.int64(4711), (False, "place")),
    "unread_axis": ("y = Identity(h)", np.int64(64), (True, "place")),
    "unread_end_of_a_slice": ("y = Identity(h)", np.int64(2**31 - 1), (True, "place")),
    "computed_epsilon": ("a = Add(h, t)  y = Sqrt(a)", np.float32(1.2345678e-6), (True, "place")),
    "no_epsilon": ("a = Add(h, t)  y = Sqrt(a)", np.float32(1.2345678e-3), (False, "assumed")),
    "progression": ("y = Add(h, t)", np.float32([[10 ** (-at / 1.5)] for at in range(3)]), (True, "values")),
    "folded_norm": (NORMED, SCALAR, (False, "place")),
    "folded_norm_of_a_table": (NORMED, noise(2, 32), (False, "place")),
    "statistics_of_the_input": (NORMED.replace("(h", "(x"), SCALAR, (False, "assumed")),
    "bias": ("y = Gemm(h, w, t)", noise(32), (False, "place")),
    "untrained_scale": ("y = Mul(m, t)", np.ones(32, "f"), (False, "place")),
    "untrained_shift": ("y = Add(m, t)", np.zeros(32, "f"), (False, "place")),
    "scale_of_one_other_value": ("y = Mul(m, t)", np.full(32, 0.5, "f"), (False, "assumed")),
}


@pytest.mark.parametrize("name", FEW_VALUES)
def test_each_verdict_has_its_evidence(name):
    nodes, values, expected = FEW_VALUES[name]
    assert row(build(LAYER.format(nodes), w=(32, 32), t=values, shift=values.shape)) == expected


def test_a_norm_s_input_is_kept_only_as_code():
    for source, expected in (("net.freq", (True, "exporter")), ("net.gain", (False, "exporter"))):
        model = dynamo(np.linspace(1, 2, 32, dtype="f"), source)
        model.graph.node[-1].op_type = "LayerNormalization"
        assert row(model) == expected


def test_a_few_integers_after_an_integer_product_are_its_bias():
    text = "(uint8[2,8] x) => (int32[2,4] y) { m = MatMulInteger(x, w)  y = Add(m, t) }"
    assert not row(build(text, w=(9 * noise(8, 4)).astype(np.int8), t=np.int32([3, -70, 12, 5])))[0]


@pytest.mark.parametrize(("category", "kept"), [(-1, True), (0, True), (1, True), (2, False), (90210, False)])
def test_a_lone_category_is_kept_only_as_a_marker(category, kept):
    text = f"(int64[2] x) => (float[2,1] y) {{ y = ai.onnx.ml.OneHotEncoder<cats_int64s=[{category}]>(x) }}"
    assert row(build(text), "y.cats_int64s")[0] == kept


@pytest.mark.parametrize("options", [["reinit"], ["reinit", "--no-scrub"], ["strip"]])
def test_metadata_that_holds_a_list_of_numbers_is_named(tmp_path, options):
    model = conv_relu()
    texts = {"means": "-8.31, -8.6, -9.615", "counts": " ".join(map(str, range(20))), "rate": "16000"}
    helper.set_model_props(model, texts | {"version": "1.2.3", "shape": "[1, 3, 224, 224]", "pair": "0.5 0.25"})
    printed = cli(*options, save(model, tmp_path / "m.onnx")).stdout
    assert re.findall(r"metadata (\w+) holds a list of numbers", printed) == ["counts", "means"]


@pytest.mark.parametrize(
    ("node", "is_kept"),
    [("Mul(h, t)", True), ("acme.Quantize(h, t)", False), ("com.microsoft.QuantizeWithOrder(h, t)", False)],
)
def test_code_does_not_vouch_for_what_may_be_a_quantizer_s_scale(node, is_kept):
    """A quantizer measures its scales on data, and writes them as the exporter writes literals."""
    model = build(LAYER.format(f"y = {node}"), w=(32, 32), t=SCALAR)
    model.producer_name = "pytorch"
    scale = model.graph.initializer.pop()
    model.graph.node.insert(0, helper.make_node("Constant", [], ["t"], "/net/Constant_2", value=scale))
    assert row(model)[0] == is_kept
