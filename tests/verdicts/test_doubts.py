"""A value is doubted only if something speaks for its being a constant, and a doubt is told briefly."""

import numpy as np
import pytest
import scipy.linalg
from helpers import build, cli, noise, save
from onnx import helper, numpy_helper

import onnxinit

HEAD = "(float[2,32] x) => (float y)"


def rows(model):
    return {each.name: each for each in onnxinit.inspect(model).tensors}


def from_legacy_exporter(model):
    half = numpy_helper.from_array(np.float32(0.5))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["half"], "/Constant", value=half))
    model.producer_name = "pytorch"
    return model


@pytest.mark.parametrize(("units", "evidence"), [(1, "place"), (8, "assumed")])
def test_a_lone_number_is_the_bias_of_one_unit_and_not_of_several(units, evidence):
    model = build(f"{HEAD} {{ m = MatMul(x, w)  y = Add(m, b) }}", w=(32, units), b=(1,))
    assert rows(model)["b"].evidence == evidence


@pytest.mark.parametrize(("name", "evidence"), [("policy.log_std", "exporter"), ("onnx::Mul_12", "assumed")])
@pytest.mark.parametrize("size", [1, 3])
def test_a_few_long_numbers_under_a_parameter_s_name_are_learned(name, evidence, size):
    model = build(f'{HEAD} {{ m = MatMul(x, w)  h = Tanh(m)  y = Mul(h, "{name}") }}', w=(32, 3), **{name: (size,)})
    assert rows(from_legacy_exporter(model))[name].evidence == evidence


@pytest.mark.parametrize("width", [3, 32])
@pytest.mark.parametrize("nodes", ["a = Sub(x, u)  b = Div(a, v)", "a = Mul(x, u)  b = Add(a, v)"])
def test_statistics_of_the_input_are_named_at_any_width(width, nodes):
    text = f"(float[2,{width}] x) => (float y) {{ {nodes}  y = MatMul(b, w) }}"
    found = rows(from_legacy_exporter(build(text, u=(width,), v=(width,), w=(width, 4))))
    assert all(found[name].evidence == "assumed" and "training data" in found[name].reason for name in "uv")


def constant_q():
    kernels = np.zeros((12, 1, 256), "f")
    for row, frequency in enumerate(0.21 * 2 ** (np.arange(12) / 12)):
        length = int(47 / frequency)
        wave = np.hanning(length) * np.sin(2 * np.pi * frequency * np.arange(length))
        kernels[row, 0, (256 - length) // 2 :][:length] = wave / abs(wave).sum()
    return kernels


def padded_noise():
    return np.where(constant_q() == 0, 0, noise(12, 1, 256)).astype("f")


@pytest.mark.parametrize(("kernels", "is_doubted"), [(constant_q, True), (padded_noise, False)])
def test_windowed_waves_in_silence_are_named(kernels, is_doubted):
    model = build("(float[1,1,512] x) => (float y) { y = Conv(x, k) }", k=kernels())
    assert (rows(model)["k"].evidence == "assumed") == is_doubted


def test_half_a_window_is_named():
    model = build(f'{HEAD} {{ m = MatMul(x, w)  h = Tanh(m)  y = Mul(h, "net.window") }}', w=(32, 25),
                  **{"net.window": np.hamming(51)[:25].astype("f")})  # fmt: skip
    assert rows(from_legacy_exporter(model))["net.window"].evidence == "assumed"


@pytest.mark.parametrize("value", [2 * np.pi / 32, 2 * np.pi / 400, 16 * np.pi / 3])
def test_an_angle_is_a_round_number(value):
    model = build(f"{HEAD} {{ m = MatMul(x, w)  h = Tanh(m)  y = Mul(h, t) }}", w=(32, 8), t=value)
    assert rows(model)["t"].action == "kept"


@pytest.mark.parametrize("learned", ["w", "block9.gain"])
def test_doubts_share_a_glob_unless_that_would_keep_a_learned_tensor(tmp_path, learned):
    gains = {f"block{i}.gain": (1,) for i in range(6)}
    nodes = " ".join(f'a{i} = Tanh(h{i})  h{i + 1} = Mul(a{i}, "{name}")' for i, name in enumerate(gains))
    text = f'(float[2,32] x) => (float[2,8] h6) {{ h0 = MatMul(x, "{learned}")  {nodes} }}'
    printed = cli("reinit", save(build(text, **gains, **{learned: (32, 8)}), tmp_path / "m.onnx")).stdout
    assert (printed.count("--keep"), "'block*.gain'" in printed) == ((1, True) if learned == "w" else (6, False))


def gaussian(size, deviation):
    curve = np.exp(-((np.arange(size) - size // 2) ** 2) / 2 / deviation**2)
    return curve / curve.sum()


def prior_centres():
    levels = [(30, 40, 3), (15, 20, 2), (8, 10, 2), (4, 5, 3)]
    cells = [(x, y, h, w) for h, w, boxes in levels for y in range(h) for x in range(w) for _ in range(boxes)]
    return np.array([((x + 0.5) / w, (y + 0.5) / h) for x, y, h, w in cells])


FORMULAS = {
    "between_round_ends": np.geomspace(0.03, 1.7, 16),
    "between_roots": np.linspace(0.00085**0.5, 0.012**0.5, 100),
    "a_day": np.array(2 * np.pi / 1440),
    "short_bell": gaussian(5, 1.1),
    "bell": gaussian(9, 2),
    "scaled_blur": 4 * np.outer(gaussian(5, 1), gaussian(5, 1)),
    "hadamard": scipy.linalg.hadamard(32) / 32**0.5,
    "small_triangle": np.tril(np.ones((3, 3))),
    "prior_boxes": prior_centres(),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_is_kept_until_training_moves_it(name):
    values = FORMULAS[name].astype("f")
    moved = (values * (1 + 1e-3 * noise(*values.shape))).astype("f")
    rows = [onnxinit.inspect(build(HEAD + " { y = Mul(x, c) }", c=each)).tensors[0] for each in (values, moved)]
    assert [row.learned for row in rows] == [False, True]


def test_a_bias_after_a_sum_of_products_is_not_doubted():
    text = HEAD + " { a = MatMul(x, v)  c = MatMul(x, w)  s = Add(a, c)  t = Add(s, b)  y = Tanh(t) }"
    rows = onnxinit.inspect(build(text, v=(32, 16), w=(32, 16), b=(16,))).tensors
    assert [row.evidence for row in rows] == ["place"] * 3


def test_a_mean_image_is_a_statistic_of_the_input():
    text = "(float[1,3,8,8] x) => (float y) { c = Sub(x, mean)  y = Conv(c, w) }"
    row = onnxinit.inspect(build(text, mean=(1, 3, 8, 8), w=(4, 3, 3, 3))).tensors[0]
    assert (row.role, row.mean) == ("bias", 0) and "training data" in row.reason


def test_the_bias_of_a_layer_whose_weight_is_kept_is_named():
    text = "(float[1,3,4,4] x) => (float y) { c = Conv(x, eye, mean)  y = Conv(c, w, b) }"
    found = rows(build(text, eye=np.eye(3, dtype="f").reshape(3, 3, 1, 1), mean=(3,), w=(8, 3, 1, 1), b=(8,)))
    assert (found["eye"].action, found["mean"].evidence, found["b"].evidence) == ("kept", "assumed", "place")


def test_a_frozen_parameter_that_shifts_a_kept_layer_is_named():
    text = '(float[1,3,4,4] x) => (float y) { c = Conv(x, "shift.weight", "shift.bias")  y = Conv(c, w) }'
    shift = {"shift.weight": np.eye(3, dtype="f").reshape(3, 3, 1, 1), "shift.bias": (3,)}
    found = rows(from_legacy_exporter(build(text, w=(8, 3, 1, 1), **shift)))
    assert (found["shift.weight"].action, found["shift.bias"].evidence) == ("kept", "assumed")


def test_noise_that_is_added_to_a_product_is_learned_even_if_it_repeats():
    text = """(float[16,32] x) => (float y) { m = MatMul(x, w)  q = Add(m, table)  t = Transpose(q)  s = MatMul(q, t)
        a = Add(s, by_distance)  y = Softmax(a) }"""
    by_distance = noise(31)[np.arange(16)[:, None] - np.arange(16)]
    found = rows(build(text, w=(32, 8), table=noise(16, 8), by_distance=by_distance))
    assert found["table"].evidence == found["by_distance"].evidence == "place"


def test_a_saved_lower_bound_is_named():
    text = f'{HEAD} {{ m = Max(w, "gdn.bound")  y = MatMul(x, m) }}'
    model = from_legacy_exporter(build(text, w=(32, 8), **{"gdn.bound": [0.00100001]}))
    assert rows(model)["gdn.bound"].evidence == "assumed"


def test_the_rounding_errors_of_learned_values_are_no_progression():
    codes = noise(64, 8) / np.linalg.norm(noise(64, 8), axis=1, keepdims=True)
    model = build(f"{HEAD} {{ m = MatMul(x, w)  y = Sub(m, norms) }}", w=(32, 64), norms=(codes**2).sum(1))
    assert rows(model)["norms"].action != "kept"


def test_the_scale_and_shift_of_keras_s_layer_norm_are_learned():
    text = f"""{HEAD} {{ h = Tanh(x)  m = ReduceMean<axes=[1]>(h)  d = Sub(h, m)  q = Mul(d, d)
        v = ReduceMean<axes=[1]>(q)  e = Add(v, eps)  r = Sqrt(e)  i = Reciprocal(r)  g = Mul(i, gamma)  a = Mul(h, g)
        c = Mul(m, g)  s = Sub(beta, c)  y = Add(a, s) }}"""
    found = rows(build(text, eps=0.001, gamma=(32,), beta=(32,)))
    assert found["gamma"].evidence == found["beta"].evidence == "place"
