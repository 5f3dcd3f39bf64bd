"""Slopes are on the channel axis, and a Relu that must stay says why."""

import numpy as np
import onnx
import pytest
from helpers import arrays, build, cli, conv_relu, noise, run, save, stack, trained

import onnxinit

# Every axis has the same size, so a slope on the wrong one would broadcast all the same.
IMAGE, W = "float[4,4,4,4] x", (4, 4, 1, 1)
AXES = {
    "nchw": (IMAGE, "h = Conv(x, w)", W, (4, 1, 1)),
    "nhwc": (IMAGE, "c = Conv(x, w)  h = Transpose<perm=[0,2,3,1]>(c)", W, (4,)),
    "conv1d": ("float[4,4,4] x", "h = Conv(x, w)", (4, 4, 1), (4, 1)),
    "conv3d": ("float[4,4,4,4,4] x", "h = Conv(x, w)", (4, 4, 1, 1, 1), (4, 1, 1, 1)),
    "matmul": (IMAGE, "h = MatMul(x, w)", (4, 4), (4,)),
    "matmul_left": (IMAGE, "h = MatMul(w, x)", (4, 4), (4, 1)),
    "matmul_then_channels_first": (IMAGE, "m = MatMul(x, w)  h = Transpose<perm=[0,3,1,2]>(m)", (4, 4), (4, 1, 1)),
    "einsum": (IMAGE, 'h = Einsum<equation="nchw,oc->nohw">(x, w)', (4, 4), (4, 1, 1)),
    "residual": (IMAGE, "c = Conv(x, w)  a = Add(x, c)  h = MaxPool<kernel_shape=[1,1]>(a)", W, (4, 1, 1)),
    "concat": (IMAGE, "c = Conv(x, w)  h = Concat<axis=1>(c, c)", W, (8, 1, 1)),
    "norm": (IMAGE, "h = InstanceNormalization(x, w, w)", (4,), (4, 1, 1)),
    "flatten": (IMAGE, "c = Conv(x, w)  p = GlobalAveragePool(c)  h = Flatten(p)", W, (4,)),
    "fused": (IMAGE, 'h = com.microsoft.FusedConv<activation="Tanh">(x, w)', W, (4, 1, 1)),
    "dynamic": ("float[N,4,H,W] x", "h = Conv(x, w)", W, (4, 1, 1)),
    "no_layer": (IMAGE, "h = Identity(x)", W, (1,)),
}


@pytest.mark.parametrize("name", AXES)
def test_slope_is_on_the_axis_that_the_layer_writes(name):
    inputs, nodes, weight, slope = AXES[name]
    model = build(
        f"({inputs}) => (float y) {{ {nodes}  r = Relu(h)  y = ReduceMean<keepdims=0>(r) }}", w=noise(*weight)
    )
    result = onnxinit.relu_to_prelu(model, slope=0.25)
    values = arrays(result.model)[result.model.graph.node[-2].input[1]]
    assert values.shape == slope
    assert (values == 0.25).all()
    assert result.verification.zero_slope_change == 0
    np.testing.assert_array_equal(arrays(result.model)["w"], noise(*weight))


def test_a_weight_that_is_sliced_at_run_time_gives_no_channel_count():
    text = """(float[2,T] x) => (float[2,?] y) {
        n = Shape<start=1>(x)  k = Slice(w, zero, n)  g = Gemm<transB=1>(x, k)  y = Relu(g) }"""
    result = onnxinit.relu_to_prelu(build(text, w=noise(96, 32), zero=[0]))
    assert result.relus[0].slope_shape == (1,)
    assert onnxinit.signal(result.model).layers[0].rms > 0


def test_it_computes_prelu_and_reports_how_far_that_moves_the_outputs():
    model, x = conv_relu(), noise(1, 16, 8, 10)
    result = onnxinit.relu_to_prelu(model, slope=0.1, channel_shared=True, inputs={"x": x})
    (before, inner), (after,) = run(model, {"x": x}, "y", "c"), run(result.model, {"x": x})
    np.testing.assert_allclose(after, np.where(inner < 0, 0.1 * inner, inner), rtol=1e-4, atol=1e-4)
    assert result.relus[0].slope_shape == (1,)
    moved = np.linalg.norm(after - before) / np.linalg.norm(before)
    assert result.verification.outputs[0].change >= moved > 0.1  # The worst channel counts.


def test_each_call_of_a_nested_function_gets_its_own_slopes():
    model = build(
        """(float[1,4,3,3] x) => (float[1,6,3,3] y) { a = local.Outer(x, w0)  y = local.Outer(a, w1) }
        <domain: "local", opset_import: ["": 17, "local": 1]> Outer (v, k) => (out) { out = local.Inner(v, k) }
        <domain: "local", opset_import: ["": 17]> Inner (v, k, b) => (out) { c = Conv(v, k, b)  out = Relu(c) }""",
        w0=noise(5, 4, 1, 1),
        w1=noise(6, 5, 1, 1),
    )
    result = onnxinit.relu_to_prelu(model).model
    onnx.checker.check_model(result, full_check=True)
    assert [arrays(result)[call.input[-1]].shape for call in result.graph.node] == [(5, 1, 1), (6, 1, 1)]


def test_subgraphs_and_ir3():
    text = """(bool c, float[2,8] x) => (float[2,4] y) { y = If(c) <
        then_branch = t () => (float[2,4] a) { m = MatMul(x, w)  a = Relu(m) },
        else_branch = e () => (float[2,4] b) { n = MatMul(x, w)  b = Relu(n) }> }"""
    result = onnxinit.relu_to_prelu(build(text, w=(8, 4), ir=3, opset=8))
    onnx.checker.check_model(result.model, full_check=True)
    assert [relu.slope_shape for relu in result.relus] == [(4,), (4,)]


@pytest.mark.parametrize(
    ("kind", "opset", "after", "reason"),
    [
        ("int32", 17, "Identity(r)", "int32"),
        ("float", 6, "Identity(r)", "opset 6"),
        ("double", 19, "Identity(r)", "opset 19"),
        ("bfloat16", 14, "Identity(r)", "opset 14"),
        ("float", 17, "Sqrt(r)", "guards a Sqrt"),
    ],
)
def test_relu_stays(kind, opset, after, reason):
    model = build(f"({kind}[2,4] x) => ({kind}[2,4] y) {{ r = Relu(x)  y = {after} }}", opset=opset)
    with pytest.raises(onnxinit.OnnxInitError, match=f"Nothing to change.*{reason}"):
        onnxinit.relu_to_prelu(model)


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_slope_has_the_tensor_s_type(kind, dtype):
    model = build(
        f"({kind}[2,8] x) => ({kind}[2,4] y) {{ m = MatMul(x, w)  y = Relu(m) }}", w=trained(8, 4, dtype=dtype)
    )
    assert arrays(onnxinit.relu_to_prelu(model).model)["y.slope"].dtype == dtype


def test_no_quantizer_clips_the_new_negative_half():
    text = """(float[2,4] x) => (uint8[2,4] y, int8[2,4] z) {
        a = Relu(x)  t = Identity(a)  y = QuantizeLinear(t, s, low)  b = Relu(x)  z = QuantizeLinear(b, s, mid) }"""
    relus = onnxinit.relu_to_prelu(build(text, s=0.1, low=np.uint8(0), mid=np.int8(0))).relus
    assert [(relu.swapped, "quantizer" in relu.reason) for relu in relus] == [(False, True), (True, False)]


@pytest.mark.parametrize("options", [{"only": "second"}, {"keep": "first"}, {"op_types": "Gemm"}])
def test_choice(options):
    text = """(float[2,4] x) => (float[2,4] y) {
        m = MatMul(x, w)  [first] r = Relu(m)  g = Gemm(r, w)  [second] y = Relu(g) }"""
    result = onnxinit.relu_to_prelu(build(text, w=(4, 4)), **options)
    assert [node.op_type for node in result.model.graph.node] == ["MatMul", "Relu", "Gemm", "PRelu"]


def test_the_proof_fails_when_zero_slopes_change_the_function():
    """Zero times minus infinity is NaN, where Relu gives 0."""
    text = """(float[2,4] x) => (float[2,4] y) {
        m = Add(x, mask)  r = Relu(m)  n = IsNaN(r)  y = Cast<to=1>(n) }"""
    with pytest.raises(onnxinit.OnnxInitError, match="with slopes of 0"):
        onnxinit.relu_to_prelu(build(text, mask=[0, 0, 0, -np.inf]))


@pytest.mark.parametrize(
    ("nodes", "slope"),
    [
        ("m = MatMul(w, e)  h = Add(m, e)", (4, 1)),
        ("c = Conv(x, k)  h = Add(c, e)", (4, 1, 1)),
        ("n = InstanceNormalization(e, g, g)  h = Identity(n)", (4, 1, 1)),
    ],
)
def test_a_run_gives_the_rank_that_inference_cannot(nodes, slope):
    text = f"""(float[N,4,4,4] x) => (float y) {{ s = Shape(x)  b = Greater(s, zero)  p = Compress(s, b)
        e = Reshape(x, p)  {nodes}  r = Relu(h)  y = ReduceMean<keepdims=0>(r) }}"""
    model = build(text, w=noise(4, 4), k=noise(*W), g=(4,), zero=0)
    assert onnxinit.relu_to_prelu(model).relus[0].slope_shape == slope


def test_a_stale_declared_shape_does_not_place_the_slope():
    model = conv_relu()
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("c", onnx.TensorProto.FLOAT, [1, 1, 6, 8]))
    assert onnxinit.relu_to_prelu(model, verify=False).relus[0].slope_shape == (32, 1, 1)


@pytest.mark.parametrize(("floor", "swapped"), [(0.0, False), (-1.0, True)])
def test_a_relu_stays_if_a_clip_would_cut_off_its_slope(floor, swapped):
    text = "(float[2,4] x) => (float[2,4] y) { a = Relu(x)  m = MatMul(a, w)  r = Relu(m)  y = Clip(r, floor, six) }"
    assert onnxinit.relu_to_prelu(build(text, w=(4, 4), floor=floor, six=6.0)).relus[1].swapped == swapped


def test_keras_s_spelled_out_prelu_stays_one_and_gets_the_slope():
    text = """(float[2,4] x) => (float[2,4] y) { m = MatMul(x, w)  p = Relu(m)  n = Neg(m)  r = Relu(n)
        t = Mul(r, minus_alpha)  y = Add(p, t) }"""
    result = onnxinit.reinit(build(text, w=(4, 4), minus_alpha=-abs(noise(4))), prelu=True, slope=0.1)
    assert not any(relu.swapped for relu in result.relus)
    y, m = run(result.model, {"x": noise(2, 4)}, "y", "m")
    np.testing.assert_allclose(y, np.where(m < 0, 0.1 * m, m), rtol=1e-5)


@pytest.mark.parametrize("options", [{"only": "v"}, {"keep": "w"}, {"keep": "first"}])
def test_reinit_swaps_only_the_relus_of_the_chosen_layers(options):
    text = """(float[2,4] x) => (float[2,4] y) { [first] m = MatMul(x, w)  r = Relu(m)  g = Gemm(r, v)  y = Relu(g) }"""
    result = onnxinit.reinit(build(text, w=(4, 4), v=(4, 4)), prelu=True, **options)
    assert [relu.swapped for relu in result.relus] == [False, True]


@pytest.mark.parametrize("options", [{}, {"input_shapes": {"x": (1, 5, 4)}}, {"inputs": {"k": 3}}])
@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose<perm=[0,2,1]>(x)  h = MatMul(x, t)",
        "m = MatMul(x, w)  e = Add(k, two)  h = Slice(m, zero, e, two)",
    ],
)
def test_a_count_that_an_input_can_change_gives_a_shared_slope(nodes, options):
    text = f"(float[N,T,4] x, int64[1] k) => (float[N,T,?] y) {{ {nodes}  y = Relu(h) }}"
    model = build(text, w=(4, 8), zero=[0], two=[2])
    assert onnxinit.relu_to_prelu(model, **options).relus[0].slope_shape == (1,)


def test_by_default_a_trained_model_keeps_its_function_and_a_fresh_one_starts_at_a_quarter(tmp_path):
    source, feeds = save(conv_relu(), tmp_path / "m.onnx"), {"x": noise(1, 16, 8, 10)}
    assert "Slope      0, since the model may be trained" in cli("relu-to-prelu", source).stdout
    np.testing.assert_array_equal(run(onnx.load(tmp_path / "m.prelu.onnx"), feeds), run(conv_relu(), feeds))
    start = onnxinit.reinit(source).output
    assert "Slope      0.25, since the weights are fresh" in cli("relu-to-prelu", start).stdout
    assert (arrays(tmp_path / "m.reinit.prelu.onnx")["act.slope"] == 0.25).all()


def test_a_model_is_trained_if_any_weight_is():
    start = onnxinit.reinit(stack(2)).model
    assert onnxinit.relu_to_prelu(onnxinit.reinit(stack(2), only="fc1").model).slope == 0
    assert onnxinit.relu_to_prelu(onnxinit.refit(start, stack(2)).model).slope == 0
    start.graph.initializer[0].raw_data = noise(64, 64).tobytes()  # as a trainer of its own would
    assert onnxinit.relu_to_prelu(start).slope == 0


def test_reinit_says_when_it_swaps_nothing(tmp_path):
    source = save(stack(1, activation="Tanh"), tmp_path / "m.onnx")
    assert "--prelu swapped nothing: it has no Relu" in cli("reinit", source, "--prelu").stdout
