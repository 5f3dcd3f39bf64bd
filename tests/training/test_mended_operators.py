"""Each operator that is mended gives ONNX Runtime's values, for one sample and for several."""

import numpy as np
import pytest
import torch
from helpers import build, noise, run

import onnxinit

pytestmark = pytest.mark.training

TENSORS = {
    "last": -1,
    "picks": [[-1, 0], [2, -2]],
    "places": np.arange(-4, 4).reshape(1, 2, 4) % 4 - 2,
    "pairs": [[0, 1], [0, -1]],
    "rows": noise(2, 4),
    "slope": noise(4),
    "low": -0.5,
    "zero": 0.0,
    "six": 6.0,
    "two": 2.0,
    "ends": [-1, -2],
    "all": [4],
}


@pytest.mark.parametrize(
    "tail",
    [
        "y = Gather<axis=1>(m, last)",
        "y = Gather<axis=-1>(m, picks)",
        "y = GatherElements<axis=1>(m, places)",
        "g = GatherND(m, pairs)  y = Flatten<axis=0>(g)",
        "y = ScatterND(m, pairs, rows)",
        'y = ScatterND<reduction="add">(m, pairs, rows)',
        "y = PRelu(m, slope)",
        "y = Clip(m, low)",
        "y = Clip(m, zero, six)",
        "y = Pow(m, two)",
        "y = ReduceMax<keepdims=0>(m, ends)",
        "y = ReduceMin(m, ends)",
        "y = Split<axis=1>(m, all)",
        "f = Flatten(m)  y = Gemm<alpha=0.5, beta=2.0, transB=1>(f, f, two)",
    ],
)
def test_an_operator_matches(tail):
    text = f"(float[1,4,4] x) => (float[] y) {{ m = MatMul(x, w)  {tail} }}"
    model, x = build(text, opset=18, w=noise(4, 4), **TENSORS), noise(3, 4, 4)
    expected = np.concatenate([run(model, {"x": sample[None]})[0] for sample in x])
    np.testing.assert_allclose(onnxinit.to_torch(model)(torch.tensor(x)).detach(), expected, atol=1e-4)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("layer", "gates"), [("LSTM<", 4), ("GRU<linear_before_reset=1, ", 3), ("GRU<", 3)])
def test_a_recurrent_layer_matches_with_its_batch_on_the_second_axis(layer, gates, direction):
    ways = 2 if direction == "bidirectional" else 1
    text = f"""(float[5,1,3] x, float[{ways},1,4] h) => (float[5,{ways},1,4] y, float[{ways},1,4] last) {{
        y, last = {layer}hidden_size=4, direction="{direction}">(x, w, r, b, , h) }}"""
    model = build(text, w=noise(ways, 4 * gates, 3), r=noise(ways, 4 * gates, 4), b=noise(ways, 8 * gates))
    x, h = noise(5, 3, 3), noise(ways, 3, 4)
    net = onnxinit.to_torch(model)
    y, last = net(torch.tensor(x), torch.tensor(h))
    expected = [run(model, {"x": x[:, at : at + 1], "h": h[:, at : at + 1]}) for at in range(3)]
    np.testing.assert_allclose(y.detach(), np.concatenate([each[0] for each in expected], 2), atol=1e-5)
    np.testing.assert_allclose(last.detach(), np.concatenate([each[1] for each in expected], 1), atol=1e-5)
    y.sum().backward()
    assert all(each.grad.any() for each in net.parameters())


@pytest.mark.parametrize("batch", [1, "N"])
def test_each_sequence_ends_at_its_own_length(batch):
    text = f"""(float[5,{batch},3] x, int32[{batch}] n) => (float[5,2,{batch},4] y, float[2,{batch},4] h) {{
        y, h = LSTM<hidden_size=4, direction="bidirectional">(x, w, r, , n) }}"""
    model, x, n = build(text, w=noise(2, 16, 3), r=noise(2, 16, 4)), noise(5, 3, 3), np.int32([2, 5, 3])
    found = onnxinit.to_torch(model)(torch.tensor(x), torch.tensor(n))
    expected = zip(*(run(model, {"x": x[:, at : at + 1], "n": n[at : at + 1]}) for at in range(3)), strict=True)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.detach(), np.concatenate(theirs, -2), atol=1e-5)


def test_dropout_follows_the_mode_and_a_random_operator_passes_the_check():
    text = """(float[N,64] x) => (float[N,64] y, float[N,64] z) {
        m = MatMul(x, w)  y = Dropout(m, ratio)  n = RandomNormalLike(m)  z = Add(m, n) }"""
    net, x = onnxinit.to_torch(build(text, w=(64, 64), ratio=0.5)), torch.ones(8, 64)
    assert 0.3 < (net(x)[0] == 0).float().mean() < 0.7 and net.eval()(x)[0].all()


def test_a_parameter_that_starts_on_its_bound_gets_a_gradient():
    text = "(float[N,4] x) => (float[N,4] y) { c = Clip(g, zero, one)  m = MatMul(x, w)  y = Mul(m, c) }"
    net = onnxinit.to_torch(build(text, w=(4, 4), g=(4,), zero=0.0, one=1.0))
    torch.nn.init.ones_(net.g)
    net(torch.ones(2, 4)).sum().backward()
    assert net.g.grad.all()


@pytest.mark.parametrize(("layer", "gates"), [("LSTM<", 4), ("GRU<linear_before_reset=1, ", 3)])
def test_a_start_state_that_is_stored_for_one_sample_serves_them_all(layer, gates):
    text = f"""(float[1,5,3] x) => (float[1,4] y) {{ t = Transpose<perm=[1,0,2]>(x)
        steps, last = {layer}hidden_size=4>(t, w, r, , , h)  y = Squeeze(last, first) }}"""
    model = build(text, w=noise(1, 4 * gates, 3), r=noise(1, 4 * gates, 4), h=noise(1, 1, 4), first=[0])
    net, x = onnxinit.to_torch(model), noise(32, 5, 3)
    expected = np.concatenate([run(model, {"x": sample[None]})[0] for sample in x])
    assert net.wiring.can_stretch
    np.testing.assert_allclose(net(torch.tensor(x)).detach(), expected, atol=1e-5)
