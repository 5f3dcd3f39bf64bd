"""Verification tells our faults from the source's, makes up inputs that work, and audits other tools' files."""

import numpy as np
import pytest
from helpers import BFLOAT16, arrays, build, conv_relu, files, save, stack, trained
from onnx import numpy_helper

import onnxinit
from onnxinit import OnnxInitError


def test_a_non_finite_output_fails_names_the_layer_and_writes_nothing(tmp_path):
    source = save(stack(12), tmp_path / "m.onnx")
    with pytest.raises(OnnxInitError, match=r"'h12' is not finite.* at 'fc[78]'.*calibrate=True"):
        onnxinit.reinit(source, magnitude=1e11)
    assert list(files(tmp_path)) == ["m.onnx"]


def test_a_division_of_zeros_points_to_jitter():
    text = """(float[1,4] x) => (float[1,4] y) { z = Sub(x, x)  g = Gemm(z, w, b)  s = Sigmoid(g)  d = Sub(s, half)
        y = Div(g, d) }"""
    model = build(text, w=(4, 4), b=(4,), half=0.5)
    with pytest.raises(OnnxInitError, match=r"jitter=0\.01"):
        onnxinit.reinit(model)
    assert onnxinit.reinit(model, jitter=0.01).verification.status == "verified"
    assert onnxinit.strip(model).verification.status == "verified"


def test_a_float16_overflow_fails_though_the_cpu_hides_it():
    text = "(float16[8,64] x) => (float16[8,64] y) { [up] a = MatMul(x, w)  [over] b = MatMul(a, v)  y = Tanh(b) }"
    model = build(text, w=trained(64, 64, dtype=np.float16), v=trained(64, 64, dtype=np.float16))
    with pytest.raises(OnnxInitError, match=r"float16's range at 'over'.*calibrate=True"):
        onnxinit.reinit(model, magnitude=3e5, device="cpu")
    assert onnxinit.reinit(model, magnitude=3e5, calibrate=True).verification.status == "verified"


@pytest.mark.parametrize(
    ("activation", "options", "warning"),
    [
        ("Relu", {"magnitude": 50}, "exploded"),
        ("Relu", {"magnitude": 0.3}, "vanished"),
        ("Sigmoid", {}, "hardly depend on the input"),
        ("Relu", {"kaiming": True}, None),
    ],
)
def test_a_useless_output_is_said(activation, options, warning):
    warnings = onnxinit.reinit(stack(12, activation=activation), **options).verification.warnings
    assert [warning in text and "--calibrate" in text for text in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("nodes", "hint"),
    [
        ("y = acme.Mystery(m)", "cannot load it.*acme"),
        ("y = Reshape(m, odd)", "Like its source, it does not run.*--input"),
    ],
)
def test_a_source_that_does_not_run_either_leaves_it_unverified(tmp_path, nodes, hint):
    model = build(f"(float[N,4] x) => (float[?,?] y) {{ m = MatMul(x, w)  {nodes} }}", w=(4, 4), odd=[7, -1])
    result = onnxinit.reinit(model, tmp_path / "m.onnx")
    assert result.verification.status == "unverified" and result.output.exists()
    with pytest.raises(OnnxInitError, match=hint):
        raise OnnxInitError(result.verification.reason)


def test_an_output_must_fit_its_declaration_unless_the_source_s_does_not():
    text = "(float[N,4] x) => (float[5,4] y) { y = MatMul(x, w) }"
    with pytest.raises(OnnxInitError, match=r"\[1, 4\] but is declared as \[5, 4\]"):
        onnxinit.verify(build(text, w=(4, 4)))
    assert "As in the source" in onnxinit.reinit(build(text, w=(4, 4))).verification.warnings[0]
    assert onnxinit.reinit(onnxinit.strip(build(text, w=(4, 4))).model).verification.status == "verified"


def test_an_invalid_model_fails():
    with pytest.raises(OnnxInitError, match="invalid"):
        onnxinit.verify(build("(float[1,4] x) => (float[1,4] y) { y = Relu(nowhere) }"))


GUESSES = {
    "one_size_a_name": ("(float[B,T,4] x, float[B,T,4] z) => (float[B,T,4] y) { y = Add(x, z) }", {},
                        {"z": (1, 32, 4)}),
    "indices": ("(int64[B,T] x) => (float[B,T,4] y) { c = Cast<to=6>(x)  y = Gather(t, c) }", {"t": (2, 4)},
                {"x": (1, 32)}),
    "larger_image": ("(float[B,C,H,W] x) => (float[B,1,?,?] y) { y = Conv(x, w) }", {"w": (1, 3, 40, 40)},
                     {"x": (1, 3, 41, 41)}),
    "lengths": ("(float[T,1,4] x, int32[1] n) => (float[T,1,1,2] y) { y = RNN<hidden_size=2>(x, w, r, \"\", n) }",
                {"w": (1, 2, 4), "r": (1, 2, 2)}, {"n": (1,)}),
    "offset_indices": ("(int64[1,64] x) => (float[1,64,4] y) { c = Add(x, two)  y = Gather(t, c) }",
                       {"t": (4, 4), "two": 2}, {"x": (1, 64)}),
    "positive": ("(float[2,8] x) => (float[2,8] y) { y = Log(x) }", {}, {"x": (2, 8)}),
    "empty_past": ("(float[B,T,4] x, float[B,P,4] k) => (float[B,?,4] y) { n = Relu(x)  y = Concat<axis=1>(k, n) }", {},
                   {"k": (1, 0, 4), "x": (1, 32, 4)}),
    "text": ("(string[2] x) => (string[2] y) { y = Identity(x) }", {}, {"x": (2,)}),
    "bfloat16": ("(bfloat16[2,8] x) => (bfloat16[2,8] y) { f = Cast<to=1>(x)  y = Cast<to=16>(f) }", {}, {"x": (2, 8)}),
}  # fmt: skip


@pytest.mark.parametrize("name", GUESSES)
def test_inputs_are_made_up_from_the_graph(name):
    text, tensors, shapes = GUESSES[name]
    found = onnxinit.verify(build(text, **tensors)).verification
    assert found.status == "verified"
    assert shapes.items() <= found.input_shapes.items()


def test_masks_are_ones_and_a_switch_gets_the_value_it_is_compared_with():
    text = """(int64[1,T] ids, float[1,T] mask, int64 rate) => (float[1,T] y) {
        e = Equal(rate, wanted)  f = Cast<to=1>(e)  c = Cast<to=1>(ids)  m = Mul(c, mask)  y = Mul(m, f) }"""
    (output,) = onnxinit.verify(build(text, wanted=16000)).verification.outputs
    assert (output.std, output.peak) == (0, 1)


def test_given_inputs_and_shapes(tmp_path):
    model = build("(float[B,T] x, float[B,T] z, int64[B] n) => (float[B,T] y) { y = Identity(x) }")
    np.save(tmp_path / "x.npy", np.full((2, 3), 7.0))
    np.savez(tmp_path / "all.npz", x=np.full((2, 3), 7.0), n=[1, 2])
    for options in ({"inputs": {"x": tmp_path / "x.npy"}}, {"inputs": tmp_path / "all.npz"},
                    {"inputs": {"x": 7}, "input_shapes": {"z": (2, 3)}}):  # fmt: skip
        found = onnxinit.verify(model, **options).verification
        assert (found.input_shapes, found.outputs[0].peak) == ({"x": (2, 3), "z": (2, 3), "n": (2,)}, 7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_shapes": {"image": (1,)}}, "no input 'image'. Its inputs are 'x'"),
        ({"input_shapes": {"x": (1, 3, 8, 10)}}, r"has the shape \[1, 16, 8, 10\]"),
        ({"inputs": {"x": "absent.npy"}}, "Cannot read the input"),
        ({"inputs": {"x": __file__}}, "no plain NumPy array"),
        ({"device": "tpu"}, "'tpu' is not usable: this ONNX Runtime has only .*cpu"),
        ({"device": "cuda:first"}, "is no device"),
    ],
)
def test_bad_running_options(options, cause):
    with pytest.raises(OnnxInitError, match=cause):
        onnxinit.reinit(conv_relu(), **options)


def test_audit_of_our_own_output_finds_nothing(tmp_path):
    source = save(conv_relu(), tmp_path / "m.onnx")
    result = onnxinit.verify(onnxinit.reinit(source).output, source, require_fresh=True)
    assert result.audit == onnxinit.Audit((), 2, ())
    assert result.verification.outputs[0].change > 0.5


@pytest.mark.parametrize(
    "disguise",
    [np.copy, np.transpose, np.ravel, lambda w: w.astype(np.float16), lambda w: w.T.astype(BFLOAT16)],
)
def test_audit_finds_a_survivor_under_another_name_layout_or_type(disguise):
    leaky = onnxinit.reinit(conv_relu()).model
    leaky.graph.initializer.append(numpy_helper.from_array(disguise(arrays(conv_relu())["w"]), "innocent"))
    assert [each.name for each in onnxinit.verify(leaky, conv_relu()).audit.survivors] == ["w"]
    with pytest.raises(OnnxInitError, match="1 of the source's 2 learned tensors survive: 'w'"):
        onnxinit.verify(leaky, conv_relu(), require_fresh=True)


@pytest.mark.parametrize("gap", range(9))
def test_audit_finds_stale_bytes_in_a_data_file(tmp_path, gap):
    output = onnxinit.reinit(conv_relu(), tmp_path / "m.onnx", external_data=True).output
    with (tmp_path / "m.onnx.data").open("ab") as file:
        file.write(bytes(gap) + arrays(conv_relu())["b"].tobytes())
    assert onnxinit.verify(output, conv_relu()).audit.survivors == (onnxinit.Survivor("b", "the file m.onnx.data"),)


def test_audit_takes_no_lone_code_for_a_survivor():
    text = "(float[4] x) => (float[4] y) { a = DequantizeLinear(c, s)  b = DequantizeLinear(d, one)  y = Sum(x, a, b) }"
    model = build(text, c=np.int8(127), s=(), d=np.int8(127), one=np.float32(1 / 127))
    assert onnxinit.verify(onnxinit.reinit(model).model, model).audit == onnxinit.Audit((), 1, ())


def test_audit_finds_a_scalar_and_a_changed_interface():
    text = "(float[{}] x) => (float[{}] y) {{ y = Mul(x, s) }}"
    result = onnxinit.verify(build(text.format("N", "N"), s=()), build(text.format(4, 4), s=()))
    assert [each.name for each in result.audit.survivors] == ["s"]
    assert result.audit.interface_changes[0] == "input 'x' was float32[4] and is float32[N]"
