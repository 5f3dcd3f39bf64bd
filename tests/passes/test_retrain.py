"""The edits that training needs."""

import numpy as np
import onnx
import pytest
from helpers import arrays, assert_uniform, build, fresh, noise, run

import onnxinit
from onnxinit import OnnxInitError

FOLDED = """(float[N,1,8,8] x) => (float[N,10] y) {
    [stem] a = Conv<pads=[1,1,1,1]>(x, w0, b0)  r = Relu(a)
    [apart] c = Conv<pads=[1,1,1,1]>(r, w1)  d = Add(c, b1)  e = Relu(d)
    [last] f = Conv<pads=[1,1,1,1]>(e, w2, b2)
    p = GlobalAveragePool(f)  [squeeze] q = Conv(p, w3, b3)  h = Relu(q)  [excite] i = Conv(h, w4, b4)  g = Sigmoid(i)
    m = Mul(f, g)  s = Add(m, r)  t = Relu(s)
    [head] l = Conv(t, w5, b5)  o = GlobalAveragePool(l)  y = Flatten(o) }"""


def folded(**renamed):
    shapes = [(16, 1, 3, 3), (16, 16, 3, 3), (16, 16, 3, 3), (4, 16, 1, 1), (16, 4, 1, 1), (10, 16, 1, 1)]
    tensors = {f"w{at}": noise(*shape, seed=at) / 9 for at, shape in enumerate(shapes)}
    tensors |= {f"b{at}": noise(shape[0], seed=at) for at, shape in enumerate(shapes)}
    model = build(FOLDED, **tensors | {"b1": noise(16, 1, 1)})
    for tensor in model.graph.initializer:
        tensor.name = renamed.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    return model


def test_batchnorms_come_back_but_for_heads_and_squeeze_and_excitation():
    result = onnxinit.reinit(folded(), kaiming=True, batchnorm=True, zero_residual=True)
    assert [each.name for each in result.batchnorms if each.restored] == ["stem", "apart", "last"]
    kinds = [node.op_type for node in result.model.graph.node]
    assert kinds[:8] == ["Conv", "BatchNormalization", "Relu", "Conv", "Add", "BatchNormalization", "Relu", "Conv"]
    after = arrays(result.model)
    assert (after["stem.norm.scale"] == 1).all() and not after["last.norm.scale"].any() and after["w2"].any()
    assert not any(each.restored for each in onnxinit.reinit(result.model, batchnorm=True).batchnorms)


def test_the_exporter_s_names_and_the_user_s_choice_narrow_it():
    for model, options in ((folded(b2="onnx::Conv_12"), {}), (folded(), {"only": "last"})):
        assert [
            each.name for each in onnxinit.reinit(model, batchnorm=True, **options).batchnorms if each.restored
        ] == ["last"]


HEADS = {
    "gemm": ("l = Gemm<transB=1>(h, w, b)  y = Softmax(l)", (10, 64)),
    "apart": ("m = MatMul(h, w)  y = Add(m, b)", (64, 10)),
    "transposed": ("t = Transpose(w)  m = MatMul(h, t)  a = Add(m, b)  y = Reshape(a, free)", (10, 64)),
}


def classifier(nodes, shape, outputs="float[10,10] y", **more):
    text = f"(float[10,8] x) => ({outputs}) {{ [body] g = MatMul(x, v)  h = Relu(g)  [head] {nodes} }}"
    return onnx.shape_inference.infer_shapes(build(text, v=(8, 64), w=shape, b=(10,), free=[0, -1], **more))


@pytest.mark.parametrize("name", HEADS)
def test_a_new_class_count_reaches_every_declared_shape_and_spares_the_backbone(name):
    model = classifier(*HEADS[name])
    result = onnxinit.reinit(model, classes=37, only="w", factor_type="in").model
    onnx.checker.check_model(result, full_check=True)
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [10, 37]
    assert run(result, {"x": noise(10, 8)})[0].shape == (10, 37)
    assert arrays(result)["v"].tobytes() == arrays(model)["v"].tobytes() and not arrays(result)["b"].any()
    assert_uniform(arrays(result)["w"], 64)


@pytest.mark.parametrize(
    ("nodes", "outputs", "more", "named"),
    [
        ("l = Gemm(h, w, b)  [view] y = Reshape(l, fixed)", "float[?,?] y", {"fixed": [-1, 10]}, r"view \(fixed\)"),
        ("l = Gemm(h, w, b)  [top] y, i = TopK(l, five)", "float[10,5] y", {"five": [5]}, r"top \(five\)"),
        ("l = Gemm(h, w, b)  a = ArgMax<axis=1>(l)  [name] y = Gather(names, a)", "int64[10,1] y",
         {"names": list(range(3, 33, 3))}, r"name \(names\)"),
        ("y = Gemm(h, w, b)  [other] z = MatMul(h, u)", "float[10,10] y, float[10,4] z", {"u": (64, 4)},
         "2 last layers, 'head', 'other'"),
    ],
)  # fmt: skip
def test_what_is_ambiguous_or_tied_to_the_old_count_is_named(nodes, outputs, more, named):
    with pytest.raises(OnnxInitError, match=named):
        onnxinit.reinit(classifier(nodes, (64, 10), outputs, **more), classes=3)


def test_only_picks_one_of_two_heads():
    model = classifier("y = Gemm(h, w, b)  z = MatMul(h, u)", (64, 10), "float[10,10] y, float[10,4] z", u=(64, 4))
    assert [each.shape for each in run(onnxinit.reinit(model, classes=3, only="u").model, {"x": noise(10, 8)})] == [
        (10, 10),
        (10, 3),
    ]


def test_the_forget_bias_is_the_gate_that_keeps_the_cell():
    text = """(float[1,1,4] x, float[2,1,3] cell) => (float[2,1,3] kept) {
        y, h, kept = LSTM<hidden_size=3, direction="bidirectional">(x, w, r, b, "", "", cell) }"""
    model = onnxinit.reinit(build(text, w=(2, 12, 4), r=(2, 12, 3), b=(2, 24)), forget_bias=2).model
    kept = run(model, {"x": np.zeros((1, 1, 4), "f"), "cell": np.ones((2, 1, 3), "f")})[0]
    np.testing.assert_allclose(kept, 1 / (1 + np.exp(-2)), rtol=1e-5)
    assert np.count_nonzero(arrays(model)["b"]) == 6
    with pytest.raises(OnnxInitError, match="needs an LSTM"):
        fresh(folded(), forget_bias=1)


def test_a_new_head_is_no_doubtful_constant_and_cannot_be_kept():
    assert "assumed" not in {row.evidence for row in onnxinit.reinit(folded(), classes=3).tensors}
    with pytest.raises(OnnxInitError, match="redraws the last layer, 'head'"):
        onnxinit.reinit(folded(), classes=3, keep="w5")


def test_a_patch_embedding_gets_no_batchnorm():
    text = "(float[1,3,8,8] x) => (float[1,4] y) { c = Conv(x, w, b)  f = Flatten(c)  m = MatMul(f, v)  y = Relu(m) }"
    result = onnxinit.reinit(build(text, w=(16, 3, 8, 8), b=(16,), v=(16, 4)), batchnorm=True)
    assert [norm.restored for norm in result.batchnorms] == [False]


@pytest.mark.parametrize(("axis", "is_refused"), [(-1, True), (1, False)])
def test_a_softmax_cannot_have_one_class(axis, is_refused):
    text = f"(float[2,5,8] x) => (float[2,5,4] y) {{ a = MatMul(x, w)  y = Softmax<axis={axis}>(a) }}"
    model = build(text, w=(8, 4))
    if is_refused:
        with pytest.raises(OnnxInitError, match="would have one class"):
            onnxinit.reinit(model, classes=1)
    else:
        assert arrays(onnxinit.reinit(model, classes=1).model)["w"].shape == (8, 1)
