"""`signal --backward`, against the variances that He et al. derive."""

import itertools
import json

import numpy as np
import pytest
import torch
from helpers import build, cli, noise, save, stack

import onnxinit

pytestmark = pytest.mark.training


def funnel(widths=(1024, 512, 256, 128, 64)):
    pairs = list(enumerate(itertools.pairwise(widths)))
    body = " ".join(f"g{at} = MatMul(h{at}, w{at})  h{at + 1} = Relu(g{at})" for at, _ in pairs)
    text = f"(float[N,{widths[0]}] h0) => (float[N,{widths[-1]}] h{len(pairs)}) {{ {body} }}"
    return build(text, **{f"w{at}": shape for at, shape in pairs})


@pytest.mark.parametrize(("factor", "forward", "backward"), [("in", 1, 8**-0.5), ("out", 8**0.5, 1)])
def test_fan_in_keeps_the_signal_and_fan_out_the_gradient(factor, forward, backward):
    model = onnxinit.reinit(funnel(), kaiming=True, factor_type=factor).model
    first, *_, last = onnxinit.signal(model, backward=True).layers
    assert last.rms / first.rms == pytest.approx(forward, rel=0.25)
    assert first.gradient / last.gradient == pytest.approx(backward, rel=0.25)


def test_a_calibrated_sigmoid_net_looks_sound_and_its_gradient_vanishes(tmp_path):
    path = save(onnxinit.reinit(stack(30, activation="Sigmoid"), calibrate=True).model, tmp_path / "m.onnx")
    found = onnxinit.signal(path, backward=True)
    assert not found.vanishes_at and found.gradient_vanishes_at and found.layers[0].gradient < 1e-9
    printed = cli("signal", path, "--backward", "--plot", tmp_path / "p.svg").stdout
    assert f"the gradient vanishes at {found.gradient_vanishes_at}" in printed and "either" not in printed
    assert f"vanishes at {found.gradient_vanishes_at}" in (tmp_path / "p.svg").read_text()
    assert json.loads(cli("signal", path, "--backward", "--json").stdout)[0]["layers"][0]["gradient"] > 0


def test_it_explodes_too_and_is_absent_unless_asked_for():
    model = onnxinit.reinit(stack(12), magnitude=40).model
    with torch.no_grad():
        assert onnxinit.signal(model, backward=True).gradient_explodes_at
    assert {layer.gradient for layer in onnxinit.signal(model).layers} == {None}


def test_it_starts_at_the_logits_and_passes_quantized_weights():
    text = """(float[N,64] x) => (float[N,64] y) {
        a = MatMul(x, v)  w = DequantizeLinear(q, scale)  b = MatMul(a, w)  y = Softmax(b) }"""
    model = build(text, v=noise(64, 64), q=(noise(64, 64) * 20).astype(np.int8), scale=0.05)
    first, last = onnxinit.signal(model, backward=True).layers
    assert (first.gradient, last.gradient) == pytest.approx((8, 1), rel=0.15)


@pytest.mark.parametrize(
    "branch",
    [
        "m = MatMul(x, w)  r = Relu(m)  y = Add(x, r)",
        # A GELU that is spelled out has a sum with a bias ahead of it, which is no residual sum.
        """m = MatMul(x, w)  g = Add(m, b)  n = MatMul(x, u)  s = Mul(g, g)  t = Add(g, s)  p = Mul(t, n)
        o = MatMul(p, v)  y = Add(x, o)""",
    ],
    ids=["relu", "gated"],
)
def test_zero_residual_leaves_every_weight_able_to_train(branch):
    tensors = {name: noise(16, 16, seed=at) for at, name in enumerate("wuv") if f", {name})" in branch}
    model = build(f"(float[N,16] x) => (float[N,16] y) {{ {branch} }}", b=(16,), **tensors)
    net = onnxinit.to_torch(onnxinit.reinit(model, zero_residual=True, calibrate=True).model)
    x = torch.tensor(noise(8, 16))
    assert (net(x) - x).norm() < 0.02 * x.norm()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
    assert all(each.grad.any() for each in net.parameters())


def test_a_model_whose_layers_are_all_in_branches_is_an_error_and_no_empty_column():
    text = """(float[2,4] x, bool flag) => (float[2,4] y) { y = If(flag) <
        then_branch = a () => (float[2,4] p) { p = MatMul(x, w) },
        else_branch = b () => (float[2,4] q) { q = MatMul(x, v) }> }"""
    with pytest.raises(onnxinit.OnnxInitError, match="no layer in a branch"):
        onnxinit.signal(build(text, w=(4, 4), v=(4, 4)), backward=True)
