"""After any chain of commands, a file says truly which of its values are random, and its constants are whole."""

import json

import numpy as np
import onnx
import pytest
import tables
from helpers import ROOT, build, noise
from onnx import helper, numpy_helper

import onnxinit
from onnxinit import OnnxInitError

STEPS = 8
LEARNED = ("table", "w", "b", "gain", "shift", "temperature", "head", "g.alpha")
TIED = {"table", "head"}
FROM_CODE = {"scale": np.float32(0.9805807), "positions": tables.SMOOTH["gain_times_sinusoids"].astype("f")}


def training(seed):
    """Once reset, its spelled-out norm, its scalar and its attribute all look like constants."""
    table = noise(50, 32, seed=seed)
    values = {"table": table, "w": noise(32, 32, seed=seed), "head": table.T.copy()}
    values |= {name: 1 + noise(32, seed=100 * seed + at) / 9 for at, name in enumerate(("b", "gain", "shift"))}
    return values | {"temperature": 2 + noise(seed=seed) / 9, "g.alpha": 3 + noise(seed=seed) / 9}


def source():
    values = training(0)
    model = build(
        """(int64[16] i) => (float[16,50] y) { e = Gather(table, i)  p = Add(e, positions)
        [g] g = Gemm<alpha=1.0>(p, w, b)  r = Relu(g)  t = Tanh(r)  a = Mul(t, gain)  n = Add(a, shift)  u = Tanh(n)
        s = Mul(u, scale)  h = MatMul(s, head)  y = Div(h, temperature) }""",
        **{name: values[name] for name in LEARNED[:-1]},
    )
    model.graph.node[2].attribute[0].f = values["g.alpha"]
    for name, array in FROM_CODE.items():
        constant = numpy_helper.from_array(np.asarray(array))
        model.graph.node.insert(0, helper.make_node("Constant", [], [name], "/net/Constant", value=constant))
    model.producer_name = "pytorch"
    return model


def keys_of(model):
    """What each learned tensor is called now. Renaming keeps the order."""
    gemm = next(node for node in model.graph.node if node.op_type == "Gemm")
    names = [tensor.name for tensor in model.graph.initializer[: len(LEARNED) - 1]]
    return dict(zip(LEARNED, [*names, f"{gemm.name}.alpha"], strict=True))


def values_of(model):
    """None for a tensor that was stripped."""
    found = [numpy_helper.to_array(each) if each.raw_data else None for each in model.graph.initializer]
    alpha = next(node for node in model.graph.node if node.op_type == "Gemm").attribute[0].f
    return dict(zip(LEARNED, [*found[: len(LEARNED) - 1], np.float32(alpha)], strict=True))


def truly_random(model):
    """Whatever no training gave."""
    trainings = [training(seed) for seed in range(STEPS + 1)]
    values = values_of(model).items()
    return {name for name, now in values if not any(np.array_equal(now, each[name]) for each in trainings)}


def said_random(model):
    listed = json.loads(model.metadata_props[-1].value)["random"]
    return {name for name, key in keys_of(model).items() if key in listed or values_of(model)[name] is None}


def step(model, number, random, folder):
    """Return the model after one command, which goes through a file half of the time."""
    keys, is_stripped = keys_of(model), "WEIGHTLESS" in model.doc_string
    some = [name for name in LEARNED if random.random() < 0.5] or ["w"]
    options = {"verify": False, "output": folder / f"{number}.onnx" if random.random() < 0.5 else None}
    command = random.choice(["reinit", "strip", "refit", "refit_from_fresh"])
    if command in ("reinit", "strip"):
        choice = {} if is_stripped or random.random() < 0.4 else {"only": [keys[name] for name in some]}
        result = getattr(onnxinit, command)(model, anonymize=random.random() < 0.3, **choice, **options)
    elif command == "refit_from_fresh":
        other = onnxinit.reinit(model, seed=number, verify=False).model
        with pytest.raises(OnnxInitError, match="are random"):
            onnxinit.refit(model, other, **options)
        result = onnxinit.refit(model, other, partial=True, **options)
    else:
        some = LEARNED if random.random() < 0.3 else some
        weights = {keys[name]: training(number)[name] for name in some}
        stays = truly_random(model) - {*some} - (TIED if TIED & {*some} else set())
        if stays:
            with pytest.raises(OnnxInitError, match="would stay random"):
                onnxinit.refit(model, weights, **options)
        result = onnxinit.refit(model, weights, partial=bool(stays), **options)
        assert truly_random(result.model or onnx.load(result.output)) == stays
    return result.model or onnx.load(result.output)


@pytest.mark.parametrize("seed", range(60))
def test_a_file_says_truly_what_is_random(seed, tmp_path):
    model, random = source(), np.random.default_rng(seed)
    for number in range(1, STEPS + 1):
        model = step(model, number, random, tmp_path)
        truth, values = truly_random(model), values_of(model)
        assert said_random(model) == truth
        assert bool({"onnxinit.reinit", "onnxinit.strip"} & {entry.key for entry in model.metadata_props}) == bool(
            truth
        )
        constants = [numpy_helper.to_array(node.attribute[0].t) for node in model.graph.node[:2]]
        np.testing.assert_equal(constants, [*FROM_CODE.values()][::-1])
        if "WEIGHTLESS" not in model.doc_string:
            assert np.array_equal(values["table"].T, values["head"])
            assert set(onnxinit.trainable(model)) == {keys_of(model)[name] for name in LEARNED[:-1]}


def test_the_slopes_of_a_fresh_model_are_still_to_be_trained():
    swapped = onnxinit.relu_to_prelu(onnxinit.reinit(source()).model).model
    assert said_random(swapped) == set(LEARNED)
    with pytest.raises(OnnxInitError, match=r"'r\.slope' would stay random"):
        onnxinit.refit(swapped, training(1))


def test_a_constant_that_has_been_replaced_is_judged_again():
    start = onnxinit.reinit(source(), anonymize=True).model
    name = start.graph.node[0].output[0]
    refitted = onnxinit.refit(start, {name: noise(16, 32)}, partial=True).model
    start.graph.node[0].attribute[0].t.raw_data = noise(16, 32).tobytes()
    for model in (start, refitted):
        assert noise(16, 32).tobytes() not in onnxinit.reinit(model).model.SerializeToString()


@pytest.mark.parametrize("name", ["stripped", "reinit"])
def test_files_of_0_2_0_open_whole(name):
    """They are `source()` after `strip --anonymize --weights`, and after `reinit --only g`."""
    data = ROOT / "tests" / "data"
    model = onnx.load(data / f"0.2.0.{name}.onnx")
    weights = data / "0.2.0.safetensors" if name == "stripped" else source()
    np.testing.assert_equal(values_of(onnxinit.refit(model, weights).model), training(0))
    with pytest.raises(OnnxInitError, match="would stay random"):
        onnxinit.refit(model, {keys_of(model)["b"]: noise(32)})
    twice = onnxinit.reinit(onnxinit.reinit(model).model).model
    assert truly_random(twice) == set(LEARNED)
    assert FROM_CODE["positions"].tobytes() in twice.SerializeToString()


@pytest.mark.parametrize("name", ["w", "w_converted"])
def test_a_random_weight_that_another_tool_converted_is_still_random(name):
    text = "(float[1,8] x) => (float[1,8] y) { c = Cast<to=1>(w)  g = Gemm(x, c, b)  y = Relu(g) }"
    model = onnxinit.reinit(build(text, w=(8, 8), b=(8,))).model
    half = numpy_helper.to_array(model.graph.initializer[0]).astype(np.float16)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(half, name))
    model.graph.node[0].input[0] = name
    with pytest.raises(OnnxInitError, match=f"'{name}' would stay random"):
        onnxinit.refit(model, {"b": noise(8)})
    assert onnxinit.relu_to_prelu(model).slope == 0  # It may as well have been trained first.
