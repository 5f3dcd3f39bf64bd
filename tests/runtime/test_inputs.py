"""Made-up inputs follow from what the graph demands."""

import numpy as np
import pytest
from helpers import build

import onnxinit
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.storage.load import load
from onnxinit.structure.context import Context


def attention(attributes, inputs, width):
    text = f"""(float[B,S,32] x, float[B,H,P,D] k, float[B,H,P,D] v, int32[B] last, int32 total) => (float[B,S,?] y) {{
        q = MatMul(x, w)  y, nk, nv = com.microsoft.GroupQueryAttention<{attributes}>({inputs}, k, v, last, total) }}"""
    return text, {"w": (32, width)}


CASES = {
    "head_size": (*attention("num_heads=2, kv_num_heads=2", "q, q, q", 96), {"k": (1, 2, 0, 48)}),
    "packed_heads": (*attention("num_heads=4, kv_num_heads=2", 'q, "", ""', 640), {"v": (1, 2, 0, 80)}),
    "sliding_window": (
        *attention("num_heads=2, kv_num_heads=2, sliding_window_cache=1, local_window_size=12", "q, q, q", 32),
        {"k": (1, 2, 12, 16)}),
    "time_first": ("""(float[T,F] x) => (float[1,4,?] y) { u = Unsqueeze(x, first)  t = Transpose<perm=[0,2,1]>(u)
        y = Conv(t, w) }""", {"first": [0], "w": (4, 10, 3)}, {"x": (32, 10)}),
    "channels_of_a_norm": ("""(float[B,C,T] x) => (float[B,8,?] y) { n = InstanceNormalization(x, g, b)
        y = Conv<strides=[10]>(n, w) }""", {"g": (1,), "b": (1,), "w": (8, 1, 251)}, {"x": (1, 1, 270)}),
    "width_of_a_norm": ("(float[B,T,D] x) => (float[B,T,D] y) { y = LayerNormalization(x, g) }", {"g": (75,)},
                        {"x": (1, 32, 75)}),
    "position_table": ("(float[B,T,8] x) => (float[B,T,8] y) { m = MatMul(x, w)  y = Add(m, p) }",
                       {"w": (8, 8), "p": (1, 77, 8)}, {"x": (1, 77, 8)}),
    "dense_head": ("""(float[B,1,H,W] x) => (float[B,10] y) { c = Conv(x, w)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)  f = Flatten(p)  y = MatMul(f, v) }""",
                   {"w": (4, 1, 5, 5), "v": (4 * 12 * 12, 10)}, {"x": (1, 1, 28, 28)}),
    "window": ("""(float[1,1,T] x) => (float[1,4,?,?] y) { c = Conv<strides=[3]>(x, w)  s = Shape<start=2>(c)
        n = Div(s, eleven)  t = Concat<axis=0>(lead, n, eleven)  y = Reshape(c, t) }""",
               {"w": (4, 1, 3), "eleven": [11], "lead": [1, 4]}, {"x": (1, 1, 33)}),
    "skip_over_strides": ("""(float[1,1,T] x) => (float[1,1,T] y) { c = Conv<strides=[45]>(x, w)
        u = ConvTranspose<strides=[45]>(c, w)  y = Add(x, u) }""", {"w": (1, 1, 45)}, {"x": (1, 1, 90)}),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_it_runs_with_no_flag(name):
    text, tensors, shapes = CASES[name]
    found = onnxinit.reinit(build(text, **tensors)).verification
    assert found.status == "verified", found.reason
    assert shapes.items() <= found.input_shapes.items()


def first_feeds(model):
    maker = InputMaker(Context(load(model)), UserInputs())
    return maker.make(next(maker.guesses()))


def test_a_search_may_go_past_its_prompt():
    text = """(int32[B,S] ids, int32[1] most, int32[1] least) => (int32[B,?] y) {
        y = com.microsoft.GreedySearch(ids, most, least) }"""
    feeds = first_feeds(build(text))
    assert feeds["most"][0] > feeds["ids"].shape[1] > feeds["least"][0]


def test_a_paged_cache_gets_whole_blocks_and_offsets_that_agree():
    text = """(float[T,96] x, float[N,L,2,16] k, float[N,L,2,16] v, int32["batch + 1"] starts, int32[batch] past,
        int32[batch,M] table) => (float[T,32] y) {
        y = com.microsoft.PagedAttention<num_heads=2, kv_num_heads=2>(x, "", "", k, v, starts, past, table) }"""
    feeds = first_feeds(build(text.replace("float[T,96] x", "int64[T] i").replace("y =", "x = Gather(e, i)  y ="),
                              e=(9, 96)))  # fmt: skip
    assert feeds["k"].shape == (1, 256, 2, 16) and feeds["starts"].tolist() == [0, len(feeds["i"])]
    assert feeds["table"].tolist() == [[0]] and not feeds["past"].any()


def test_when_nothing_runs_the_message_names_the_axis_to_give():
    text = "(float[B,frames] x) => (float[B,1009] y) { r = Reshape(x, shape)  y = Mul(r, r) }"
    model = build(text, shape=[1, 1009])
    reason = onnxinit.verify(model).verification.reason
    assert "axis 1 (frames) of 'x'" in reason and "--input-shape x:1,N" in reason
    assert onnxinit.verify(model, input_shapes={"x": [1, 1009]}).verification.status == "verified"


def test_a_bare_array_as_inputs_is_a_clear_error():
    with pytest.raises(onnxinit.OnnxInitError, match="a name for each array"):
        onnxinit.verify(build("(float[2] x) => (float[2] y) { y = Relu(x) }"), inputs=np.ones(2))


@pytest.mark.parametrize("block", [48, 77, 300])
def test_a_length_fits_any_block(block):
    text = "(float[1,T] x) => (float[1,U,4] y) { r = Reshape(x, blocks)  y = MatMul(r, w) }"
    found = onnxinit.verify(build(text, blocks=[1, -1, block], w=(block, 4))).verification
    assert found.input_shapes["x"][1] % block == 0


def test_an_image_fits_the_blocks_of_an_operator():
    text = "(float[1,1,H,W] x) => (float[1,4,A,B] y) { r = SpaceToDepth<blocksize=5>(x)  y = Conv(r, w) }"
    assert onnxinit.verify(build(text, w=(4, 25, 1, 1))).verification.input_shapes == {"x": (1, 1, 35, 35)}


def test_an_image_fits_a_position_table_with_a_class_token():
    text = """(float[1,3,H,W] x) => (float[1,T,8] y) { c = Conv<strides=[4,4]>(x, w)  r = Reshape(c, flat)
        t = Transpose<perm=[0,2,1]>(r)  j = Concat<axis=1>(token, t)  y = Add(j, table) }"""
    model = build(text, w=(8, 3, 4, 4), flat=[1, 8, -1], token=(1, 1, 8), table=(1, 37, 8))
    assert onnxinit.verify(model).verification.input_shapes == {"x": (1, 3, 24, 24)}


def test_a_text_fills_a_short_position_table():
    text = """(int64[1,T] x) => (float[1,T,8] y) { e = Gather(words, x)  s = Shape(x)  n = Gather(s, one)
        r = Range(zero, n, one)  p = Gather(table, r)  y = Add(e, p) }"""
    model = build(text, words=(50, 8), table=(20, 8), one=1, zero=0)
    assert onnxinit.verify(model).verification.input_shapes == {"x": (1, 20)}
