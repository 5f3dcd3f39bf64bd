"""Each weight is drawn with the fans of the layout that its operator sees."""

import numpy as np
import pytest
from helpers import BFLOAT16, arrays, assert_uniform, build, conv_relu, fresh, rms, trained
from onnx import helper, numpy_helper

import onnxinit

IMAGE, ROWS, TOKENS = "float[1,16,8,10] x", "float[2,128] x", "float[2,7,128] x"
# name: input, output rank, nodes, shape of w, fan_in, fan_out, other tensors
LAYERS = {
    "conv1d": ("float[1,16,9] x", 3, "y = Conv(x, w)", (32, 16, 5), 80, 160),
    "conv3d": ("float[1,4,5,5,5] x", 5, "y = Conv(x, w)", (32, 4, 3, 3, 3), 108, 864),
    "grouped": (IMAGE, 4, "y = Conv<group=4>(x, w)", (64, 4, 3, 3), 36, 576),
    "transposed": (IMAGE, 4, "y = ConvTranspose<group=2>(x, w)", (16, 24, 3, 3), 72, 432),
    "deformable": (f"{IMAGE}, float[1,18,6,8] o", 4, "y = DeformConv(x, w, o)", (32, 16, 3, 3), 144, 288),
    "gemm": (ROWS, 2, "y = Gemm(x, w)", (128, 48), 128, 48),
    "gemm_trans_b": (ROWS, 2, "y = Gemm<transB=1>(x, w)", (48, 128), 128, 48),
    "gemm_left": (ROWS, 2, "y = Gemm<transB=1>(w, x)", (48, 128), 128, 48),
    "gemm_left_trans_a": (ROWS, 2, "y = Gemm<transA=1, transB=1>(w, x)", (128, 48), 128, 48),
    "matmul_left": ("float[2,128,7] x", 3, "y = MatMul(w, x)", (48, 128), 128, 48),
    "matmul_batched": (TOKENS, 3, "y = MatMul(x, w)", (2, 128, 48), 128, 48),
    "matmul_vector": ("float[2,512] x", 1, "y = MatMul(x, w)", (512,), 512, 1),
    "einsum": (TOKENS, 4, 'y = Einsum<equation="btd,dhk->bthk">(x, w)', (128, 4, 12), 128, 48),
    "einsum_left": (TOKENS, 3, 'y = Einsum<equation="od, ...d -> ...o">(w, x)', (48, 128), 128, 48),
    "einsum_batched": (TOKENS, 3, 'y = Einsum<equation="btd,tdo->bto">(x, w)', (7, 128, 48), 128, 48),
    "einsum_implicit": (ROWS, 2, 'y = Einsum<equation="bd,do">(x, w)', (128, 48), 128, 48),
    "rnn": (TOKENS, 4, "y = RNN<hidden_size=32>(x, w, r)", (1, 32, 128), 128, 32, {"r": (1, 32, 32)}),
    "lstm": (TOKENS, 4, "y = LSTM<hidden_size=8>(x, w, r)", (1, 32, 128), 128, 32, {"r": (1, 32, 8)}),
    "embedding": ("int64[2,7] x", 3, "y = Gather(w, x)", (200, 32), 32, 200),
    "embedding_axis_1": ("int64[7] x", 2, "y = Gather<axis=1>(w, x)", (32, 200), 32, 200),
    "expert": (f"{ROWS}, int64 e", 2, "k = Gather(w, e)  y = MatMul(x, k)", (3, 128, 48), 128, 48),
    "top_experts": (f"{ROWS}, int64[2,2] e", 3, 'k = Gather(w, e)  y = Einsum<equation="bkod,bd->bko">(k, x)',
        (3, 48, 128), 128, 48),
    "modulated": (f"{IMAGE}, float[1,16,1,1] s", 4, "k = Mul(w, s)  y = Conv(x, k)", (32, 16, 3, 3), 144, 288),
    "transpose": (IMAGE, 4, "k = Transpose<perm=[3,2,0,1]>(w)  y = Conv(x, k)", (3, 3, 16, 32), 144, 288),
    "reshape": (IMAGE, 4, "k = Reshape(w, s)  y = Conv(x, k)", (4608,), 144, 288, {"s": [32, -1, 3, 3]}),
    "unsqueeze": (IMAGE, 4, "k = Unsqueeze(w, a)  y = Conv(x, k)", (64, 16, 3), 48, 192, {"a": [2]}),
    "split": (ROWS, 2, "p, q = Split<axis=1, num_outputs=2>(w)  m = MatMul(x, p)  n = MatMul(x, q)  y = Add(m, n)",
        (128, 96), 128, 48),
    "concat": (ROWS, 2, "k = Concat<axis=1>(w, v)  y = MatMul(x, k)", (128, 32), 128, 48, {"v": (128, 16)}),
    "scaled": (ROWS, 2, "k = Mul(w, half)  y = MatMul(x, k)", (128, 48), 128, 48, {"half": 0.5}),
    "fused_conv": (IMAGE, 4, 'y = com.microsoft.FusedConv<activation="Relu">(x, w)', (32, 16, 3, 3), 144, 288),
    "fused_matmul": (TOKENS, 3, "y = com.microsoft.FusedMatMul<transB=1>(x, w)", (48, 128), 128, 48),
    "attention": (TOKENS, 3, "y = com.microsoft.Attention<num_heads=4>(x, w, b)", (128, 384), 128, 384, {"b": (384,)}),
    "if": (f"{ROWS}, bool c", 2, """k = If(c) <then_branch = t () => (float[128,48] a) { a = Identity(w) },
        else_branch = e () => (float[128,48] b) { b = Identity(v) }>  y = MatMul(x, k)""",
        (128, 48), 128, 48, {"v": (128, 48)}),
    "scan": (ROWS, 2, """y = Scan<num_scan_inputs=1, body = b (float[2,128] h, float[128,128] k) => (float[2,128] n) {
        n = MatMul(h, k) }>(x, w)""", (3, 128, 128), 128, 128),
    "loop_carried": (ROWS, 2, """y, z = Loop(n, "", x, w) <body = b (int64 i, bool c, float[2,128] h, float[128,128] k)
        => (bool d, float[2,128] g, float[128,128] l) { d = Identity(c)  l = Identity(k)  g = MatMul(h, k) }>""",
        (128, 128), 128, 128, {"n": 2}),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYERS)
def test_weight_gets_the_fans_that_its_operator_sees(name):
    inputs, rank, nodes, shape, fan_in, fan_out, *others = LAYERS[name]
    text = f"({inputs}) => (float[{','.join('?' * rank)}] y) {{ {nodes} }}"
    model = build(text, opset=19, ir=9, w=shape, **(others[0] if others else {}))
    assert_uniform(fresh(model)["w"], fan_in)
    assert_uniform(fresh(model, factor_type="out", verify=False)["w"], fan_out)


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("bfloat16", BFLOAT16), ("double", np.float64)])
def test_weights_keep_their_type(kind, dtype):
    text = f"({kind}[2,128] x) => ({kind}[2,48] y) {{ y = Gemm(x, w, b) }}"
    after = fresh(build(text, w=trained(128, 48, dtype=dtype), b=trained(48, dtype=dtype)))
    assert after["w"].dtype == dtype
    assert_uniform(after["w"], 128)
    assert not after["b"].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_typed_fields_in_constant_nodes_are_replaced(dtype):
    model = build("(float[2,128] x) => (float[2,48] y) { k = Cast<to=1>(w)  y = MatMul(x, k) }")
    values = trained(128, 48, dtype=dtype)
    tensor = helper.make_tensor("", helper.np_dtype_to_tensor_dtype(values.dtype), values.shape, values.ravel())
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    result = onnxinit.reinit(model, factor_type="in").model
    after = result.graph.node[0].attribute[0].t
    assert not (after.float_data or after.int32_data or after.double_data)
    assert_uniform(numpy_helper.to_array(after), 128)


def test_weights_in_a_function_and_in_its_caller_s_attribute():
    model = build("""(float[2,128] x) => (float[2,48] y) { y = local.Block(x) }
        <domain: "local", opset_import: ["": 17]>
        Block <given> (v) => (out) { k = Constant<value: tensor = @given>()
            m = MatMul(v, k)  out = MatMul(m, own) }""")
    model.graph.node[0].attribute.append(helper.make_attribute("given", numpy_helper.from_array(trained(128, 64))))
    own = helper.make_node("Constant", [], ["own"], value=numpy_helper.from_array(trained(64, 48)))
    model.functions[0].node.insert(0, own)
    result = onnxinit.reinit(model, factor_type="in").model
    assert_uniform(arrays(result)["own"], 64)
    assert_uniform(numpy_helper.to_array(result.graph.node[0].attribute[0].t), 128)


def test_branches_that_reuse_a_name_get_their_own_draws():
    model = build("""(bool c, float[2,128] x) => (float[2,48] y) { y = If(c) <
        then_branch = t () => (float[2,48] a) { a = MatMul(x, w) },
        else_branch = e () => (float[2,48] b) { b = Gemm<transB=1>(x, w) }> }""")
    for attribute, shape in zip(model.graph.node[0].attribute, [(128, 48), (48, 128)], strict=True):
        attribute.g.initializer.append(numpy_helper.from_array(trained(*shape), "w"))
    branches = onnxinit.reinit(model, factor_type="in").model.graph.node[0].attribute
    first, second = (numpy_helper.to_array(branch.g.initializer[0]) for branch in branches)
    assert_uniform(first, 128)
    assert_uniform(second, 128)
    assert not np.array_equal(first.ravel(), second.ravel())


def test_unsorted_nodes_are_understood_and_left_unsorted():
    model = build("(float[2,128] x) => (float[2,48] y) { y = MatMul(x, k)  k = Transpose(w) }", w=(48, 128))
    result = onnxinit.reinit(model, factor_type="in").model
    assert result.graph.node == model.graph.node
    assert_uniform(arrays(result)["w"], 128)


def test_ir3_initializers_that_are_inputs_are_weights():
    assert_uniform(fresh(conv_relu(ir=3, opset=7))["w"], 144)


@pytest.mark.parametrize(
    ("node", "shape", "fans"),
    [
        ("Conv<group=4, strides=[2,2]>", (64, 4, 3, 3), (36, 36)),
        ("ConvTranspose<group=2, strides=[2,2]>", (16, 24, 4, 4), (32, 384)),
    ],
)
def test_connectivity_counts_groups_and_strides(node, shape, fans):
    model = build(f"({IMAGE}) => (float[?,?,?,?] y) {{ y = {node}(x, w) }}", w=shape)
    for factor, fan in zip(("in", "out"), fans, strict=True):
        assert_uniform(fresh(model, factor_type=factor, fan_rule="connectivity")["w"], fan)


def test_vgg_b_gets_the_paper_s_deviations():
    widths = [3, 64, 64, 128, 128, 256, 256, 512, 512, 512, 512]
    nodes = " ".join(f"c{i} = Conv<pads=[1,1,1,1]>(h{i}, w{i})  h{i + 1} = Relu(c{i})" for i in range(10))
    shapes = {f"w{i}": (widths[i + 1], widths[i], 3, 3) for i in range(10)}
    model = build(f"(float[1,3,4,4] h0) => (float[1,512,4,4] h10) {{ {nodes} }}", **shapes)
    after = fresh(model, kaiming=True, factor_type="out")
    assert [round(rms(after[name]), 3) for name in ("w1", "w3", "w5", "w7")] == [0.059, 0.042, 0.029, 0.021]
