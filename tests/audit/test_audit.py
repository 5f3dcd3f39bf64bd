"""The audit finds what a model shares with its source, whatever the verdicts say, and accuses no fresh model."""

import numpy as np
import pytest
import tables
from helpers import arrays, build, cli, conv_relu, noise, save, stack
from onnx import numpy_helper

import onnxinit
from onnxinit import OnnxInitError
from onnxinit.structure.constancy import Proof
from onnxinit.verdicts.policy import Policy

ROWS = np.arange(600)[:, None]


def nibbles(weight):
    """As MatMulNBits holds it: transposed, in blocks of 32, two codes a byte."""
    blocks = weight.T[:, :576].reshape(len(weight.T), -1, 32)
    codes = (np.rint(blocks / abs(blocks).max(-1, keepdims=True) * 7) + 8).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


DERIVED = {
    "rescaled": lambda w: w * 2.7,
    "rows_rescaled": lambda w: w * noise(600, 1),
    "columns_rescaled": lambda w: w * noise(520),
    "transposed_and_rescaled": lambda w: w.T * 0.3,
    "four_bits": lambda w: np.rint(w * 2).clip(-8, 7) / 2,
    "int8": lambda w: np.rint(w * 30).astype(np.int8),
    "uint8": lambda w: np.rint(w * 25 + 128).clip(0, 255).astype(np.uint8),
    "signs": np.sign,
    "pruned": lambda w: np.where(abs(w) < 1.3, 0, w),
    "noisy": lambda w: w + noise(600, 520, seed=9) / 2,
    "first_rows": lambda w: w[:300] * 1.5,
    "last_rows": lambda w: w[300:] * 1.5,
    "some_rows": lambda w: w[noise(600) > 0] * 1.5,
    "last_rows_in_place": lambda w: np.where(ROWS >= 300, 1.5 * w, noise(600, 520, seed=9)),
    "every_other_column": lambda w: w[:, ::2] * 1.5,
    "rows_shuffled": lambda w: w[noise(600).argsort()] * 1.5,
    "reshaped": lambda w: w.reshape(600, 130, 2, 2) * 1.5,
}


def layer(name, weight):
    return build(f"(float[1,?] x) => (float[1,?] y) {{ y = MatMul(x, {name}) }}", **{name: weight})


def survivors(model, source):
    return [each.name for each in onnxinit.verify(model, source).audit.survivors]


@pytest.mark.parametrize("name", DERIVED)
def test_a_derived_copy_is_found_under_another_name(name):
    source, unrelated = layer("w", noise(600, 520)), layer("v", noise(600, 520, seed=1))
    assert survivors(unrelated, source) == []
    copy = DERIVED[name](noise(600, 520))
    unrelated.graph.initializer.append(numpy_helper.from_array(copy if copy.itemsize == 1 else np.float32(copy), "t"))
    assert survivors(unrelated, source) == ["w"]


def test_a_copy_in_packed_four_bit_blocks_is_found():
    text = (
        "(float[1,576] x) => (float[1,520] y) { y = com.microsoft.MatMulNBits<K=576, N=520, block_size=32>(x, q, s) }"
    )
    for seed, expected in ((0, ["w"]), (1, [])):
        packed = build(text, q=nibbles(noise(600, 520, seed=seed)), s=np.ones((520, 18), "f"))
        assert survivors(packed, layer("w", noise(600, 520))) == expected


def test_a_folded_and_transposed_kernel_is_found():
    kernel = arrays(conv_relu())["w"] - 3
    source, leaky = conv_relu(), onnxinit.reinit(conv_relu()).model
    source.graph.initializer[0].raw_data = kernel.tobytes()
    folded = kernel * (1 + noise(32, 1, 1, 1) / 4)
    leaky.graph.initializer.append(numpy_helper.from_array(folded.transpose(2, 3, 1, 0), "hwio"))
    assert survivors(leaky, source) == ["w"]


def test_a_wrong_verdict_does_not_excuse_a_table(monkeypatch):
    source = conv_relu()
    monkeypatch.setattr(Policy, "_decide", lambda *_: Proof("place", "a mistake"))
    assert not any(row.learned for row in onnxinit.inspect(source).tensors)
    assert survivors(source, source) == ["w", "b"]


def test_outputs_that_match_are_a_failure_however_the_weights_are_hidden(tmp_path):
    text = "(float[4,32] x) => (float[4,32] y) { w = Add(a, b)  y = MatMul(x, w) }"
    cover = 1000 * noise(32, 32, seed=1)
    hidden = build(text, a=noise(32, 32) - cover, b=cover)
    source = build("(float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", w=noise(32, 32))
    audit = onnxinit.verify(hidden, source).audit
    assert (audit.survivors, audit.outputs_match) == ((), True)
    with pytest.raises(OnnxInitError, match="outputs match"):
        onnxinit.verify(hidden, source, require_fresh=True)
    paths = [save(model, tmp_path / f"{at}.onnx") for at, model in enumerate((hidden, source))]
    assert "outputs match" in cli("verify", paths[0], "--against", paths[1], "--require-fresh", status=1).stderr


def test_a_weightless_source_proves_nothing():
    light = build("(float[1,4] x) => (float[1,4] y) { w = ConstantOfShape(s)  y = MatMul(x, w) }", s=[4, 4])
    for source in (onnxinit.strip(conv_relu()).model, light):
        assert onnxinit.verify(conv_relu(), source).audit.weightless
        with pytest.raises(OnnxInitError, match="no weights to look for"):
            onnxinit.verify(conv_relu(), source, require_fresh=True)


@pytest.mark.parametrize(
    "options", [{}, {"jitter": 0.1}, {"scheme": "orthogonal"}, {"zero_residual": True}, {"calibrate": True}]
)
def test_fresh_weights_are_never_accused(options):
    source = stack(150, width=24, residual=True, activation="Tanh")
    assert (
        onnxinit.verify(onnxinit.reinit(source, **options).model, source, require_fresh=True).audit.learned_tensors
        == 300
    )


def test_what_a_trained_table_shares_with_a_constant_accuses_nobody():
    text = """(float[3,16,16] x) => (float[3,16,16] y) { a = Add(x, bias)  s = Softmax(a)  p = Add(s, tuned)
        y = Mul(p, wave) }"""
    wave, mask = tables.sinusoids(16, 16).astype("f"), np.where(tables.DISTANCE < 0, -100, 0).astype("f")
    source = build(text, bias=tables.toeplitz(noise(3, 31)) + mask, tuned=wave + noise(16, 16) / 99, wave=wave)
    assert survivors(onnxinit.reinit(source).model, source) == []
    assert survivors(source, source) == ["bias", "tuned"]


def test_fresh_ones_are_no_rounded_copy_of_a_scale_near_one():
    text = "(float[2,16] x) => (float[2,16] y) { y = LayerNormalization(x, t) }"
    source = build(text, t=1 + noise(16) / 1e4)
    assert survivors(onnxinit.reinit(source).model, source) == []
    assert survivors(source, source) == ["t"]


def test_a_small_matrix_is_found_transposed_and_rescaled():
    assert survivors(layer("v", noise(4, 6).T * 3), layer("w", noise(4, 6))) == ["w"]


def test_an_output_that_repeats_the_input_is_no_match():
    source = build("(float[4,8] x) => (float[4,8] y) { n = IsNaN(x)  y = Where(n, t, x) }", t=(8,))
    assert not onnxinit.verify(onnxinit.reinit(source).model, source, require_fresh=True).audit.outputs_match


def test_a_trained_model_does_not_pass_when_it_is_swapped_with_its_fresh_copy(tmp_path):
    trained = save(conv_relu(), tmp_path / "trained.onnx")
    shared = onnxinit.reinit(trained, anonymize=True).output
    onnxinit.verify(shared, trained, require_fresh=True)
    with pytest.raises(onnxinit.OnnxInitError, match="Are the two models swapped"):
        onnxinit.verify(trained, shared, require_fresh=True)
