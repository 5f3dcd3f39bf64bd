"""The module of `to_torch` behaves as one that was written by hand."""

import copy
import pickle

import numpy as np
import onnx
import pytest
import torch
from helpers import ROOT, arrays, build, noise, run, stack
from torch import nn

import onnxinit
from onnxinit import OnnxInitError

pytestmark = pytest.mark.training

NORMED = """(float[1,3,4,4] x) => (float[1,5] y) {
    [conv] c = Conv(x, w, b)  [norm] n = BatchNormalization<momentum=0.8>(c, gain, shift, mean, variance)
    p = PRelu(n, slope)  s = Mul(p, half)  f = Reshape(s, flat)  [head] g = Gemm<transB=1>(f, v, a)  y = Softmax(g) }"""
# Its class token has the batch of 1 in its shape, so this one has to be mapped over the samples.
WITH_TOKEN = NORMED.replace("f = Reshape(s, flat)", "r = Reshape(s, flat)  f = Concat<axis=1>(r, token)")


def normed(text=NORMED):
    vectors = {
        name: noise(6, seed=seed) / 4 + 1 for seed, name in enumerate(["b", "gain", "shift", "mean", "variance"])
    }
    tensors = {"w": noise(6, 3, 1, 1), "slope": noise(6, 1, 1), "v": noise(5, 96) / 10, "a": noise(5)}
    if text == WITH_TOKEN:
        tensors |= {"token": noise(1, 4), "v": noise(5, 100) / 10}
    return build(text, half=0.5, flat=[1, -1], **vectors, **tensors)


def one_by_one(model, x, group=1):
    return np.concatenate([run(model, {"x": x[at : at + group]})[0] for at in range(0, len(x), group)])


def step(net, x):
    optimizer = torch.optim.SGD(net.parameter_groups(), 0.1)
    optimizer.zero_grad()
    output = net.logits(torch.tensor(x))
    (output * torch.tensor(noise(*output.shape))).sum().backward()
    optimizer.step()


def test_learned_tensors_are_parameters_and_statistics_and_constants_are_buffers():
    net = onnxinit.to_torch(normed())
    assert {name for name, _ in net.named_parameters()} == {"w", "b", "gain", "shift", "slope", "v", "a"}
    assert sorted(each.numel() for each in net.buffers()) == [1, 6, 6]
    assert net.state_dict().keys() - dict(net.named_parameters()).keys() == {"mean", "variance"}


def test_weight_decay_reaches_the_weights_alone():
    net = onnxinit.to_torch(normed())
    before = copy.deepcopy(net.state_dict())
    optimizer = torch.optim.SGD(net.parameter_groups(), 1, weight_decay=0.5)
    for each in net.parameters():
        each.grad = torch.zeros_like(each)
    optimizer.step()
    assert {name for name, each in net.state_dict().items() if not torch.equal(each, before[name])} == {"w", "v"}


@pytest.mark.parametrize("text", [NORMED, WITH_TOKEN], ids=["whole", "mapped"])
def test_a_file_that_fixes_the_batch_takes_any_and_its_batchnorm_sees_all_samples(text):
    model, x = normed(text), noise(7, 3, 4, 4)
    net = onnxinit.to_torch(model)
    assert net.wiring.can_stretch == (text == NORMED)
    np.testing.assert_allclose(net.eval()(torch.tensor(x)).detach(), one_by_one(model, x), atol=1e-5)
    values = {name: torch.tensor(each) for name, each in arrays(model).items()}
    assert torch.equal(net.mean, values["mean"])

    mean, variance = values["mean"].clone(), values["variance"].clone()
    weight = values["w"].clone().requires_grad_()
    hidden = nn.functional.conv2d(torch.tensor(x), weight, values["b"])
    hidden = nn.functional.batch_norm(hidden, mean, variance, values["gain"], values["shift"], True, 0.2)
    hidden = nn.functional.prelu(hidden, values["slope"].flatten()).flatten(1) / 2
    hidden = torch.cat([hidden, values["token"].expand(7, 4)], 1) if "token" in values else hidden
    expected = nn.functional.linear(hidden, values["v"], values["a"])
    found = net.train().logits(torch.tensor(x))
    for each in (expected, found):
        each.square().sum().backward()
    torch.testing.assert_close([found, net.mean, net.variance], [expected, mean, variance])
    torch.testing.assert_close(net.w.grad, weight.grad, atol=1e-4, rtol=1e-3)


def test_a_fixed_batch_of_several_takes_one_that_does_not_divide():
    text = "(float[4,8] x) => (float[4,8] y) { m = MatMul(x, w)  e = Expand(b, shape)  y = Add(m, e) }"
    model, x = build(text, w=noise(8, 8), b=noise(8), shape=[4, 8]), noise(8, 8)
    found = onnxinit.to_torch(model)(torch.tensor(x[:7])).detach()
    np.testing.assert_allclose(found, one_by_one(model, x, 4)[:7], atol=1e-5)


def test_a_first_axis_that_is_time_is_not_taken_for_a_batch():
    text = "(float[4,8] x) => (float[4,8] y) { m = MatMul(x, w)  y = CumSum(m, zero) }"
    with pytest.raises(OnnxInitError, match="that axis is no batch"):
        onnxinit.to_torch(build(text, w=noise(8, 8), zero=0))(torch.tensor(noise(8, 8)))


@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (1, 6, 4, 4), (2, 3, 4), (0, 3, 4, 4)])
def test_no_other_size_may_differ(shape):
    with pytest.raises(OnnxInitError, match="Only the batch may differ"):
        onnxinit.to_torch(normed())(torch.zeros(shape))


def test_a_branch_that_starts_at_zero_does_not_hide_that_it_mixes_samples():
    text = "(float[1,8] x) => (float[1,8] y) { a = ReduceMean<axes=[0]>(x)  m = MatMul(a, w)  y = Add(x, m) }"
    net = onnxinit.to_torch(onnxinit.reinit(build(text, w=(8, 8)), zero_residual=True).model)
    assert not net.w.any()
    nn.init.eye_(net.w)
    x = torch.tensor(noise(3, 8))
    torch.testing.assert_close(net(x), 2 * x)


def test_a_batch_that_tracing_has_fixed_inside_a_dynamic_file():
    text = "(float[N,8] x) => (float[N,2,4] y) { m = MatMul(x, w)  y = Reshape(m, shape) }"
    assert onnxinit.to_torch(build(text, w=(8, 8), shape=[1, 2, 4]))(torch.ones(5, 8)).shape == (5, 2, 4)


@pytest.mark.parametrize("last", ["Softmax", "Sigmoid"])
def test_logits_come_from_ahead_of_the_last_activation_only(last):
    text = f"(float[N,8] x) => (float[N,8] y) {{ g = Sigmoid(x)  m = MatMul(g, w)  s = {last}(m)  y = Identity(s) }}"
    net, x = onnxinit.to_torch(build(text, w=noise(8, 8))), torch.tensor(noise(3, 8))
    logits = x.sigmoid() @ net.w
    torch.testing.assert_close(net.logits(x=x), logits)
    torch.testing.assert_close(net(x), logits.softmax(1) if last == "Softmax" else logits.sigmoid())


@pytest.mark.parametrize("choice", [{"only": "head"}, {"keep": ["conv", "norm", "slope"]}])
def test_what_is_frozen_stays_bit_for_bit_with_its_statistics(choice):
    model = normed()
    net = onnxinit.to_torch(model, **choice)
    step(net, noise(4, 3, 4, 4))
    before, after = arrays(model), arrays(onnxinit.refit(model, net).model)
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"v", "a"}


def test_a_weight_that_is_stored_twice_is_one_parameter_and_refit_fills_both():
    text = "(int64[N,4] x) => (float[N,4,32] y) { e = Gather(table, x)  y = MatMul(e, out) }"
    model = onnxinit.reinit(build(text, table=noise(32, 8), out=noise(32, 8).T.copy())).model
    net = onnxinit.to_torch(model)
    assert [name for name, _ in net.named_parameters()] == ["table"]
    step(net, np.array([[1, 2, 3, -1]]))
    after = arrays(onnxinit.refit(model, net).model)
    np.testing.assert_equal(after["out"].T, net.table.detach().numpy())


MERGED = """(float[N,8] x) => (float[N,8] y) {{ {aliases}
    [first] a = Gemm(x, v, zeros)  [norm] n = BatchNormalization(a, ones, {0}, {1}, {2})
    [second] y = Gemm(n, w, {3}) }}"""


@pytest.mark.parametrize("has_aliases", [False, True])
def test_tensors_that_an_exporter_merged_train_apart_and_go_back_apart(has_aliases):
    aliases = "p = Identity(zeros)  q = Identity(zeros)  r = Identity(ones)  s = Identity(zeros)" * has_aliases
    text = MERGED.format(*("pqrs" if has_aliases else ["zeros", "zeros", "ones", "zeros"]), aliases=aliases)
    source = build(text, v=(8, 8), w=noise(8, 8), zeros=np.zeros(8, "f"), ones=np.ones(8, "f"))
    model = onnxinit.reinit(source).model
    net, x = onnxinit.to_torch(model), noise(6, 8)
    assert (len(list(net.parameters())), len(list(net.buffers()))) == (6, 2)
    step(net, x)
    result = onnxinit.refit(model, net)
    assert not result.not_given
    np.testing.assert_allclose(run(result.model, {"x": x})[0], net.eval()(torch.tensor(x)).detach(), atol=1e-4)


def test_a_layer_that_runs_twice_keeps_its_one_bias():
    text = "(float[N,8] x) => (float[N,8] y) { a = Gemm(x, w, b)  r = Tanh(a)  y = Gemm(r, w, b) }"
    assert len(list(onnxinit.to_torch(onnxinit.reinit(build(text, w=(8, 8), b=(8,))).model).parameters())) == 2


def test_names_that_a_module_cannot_have_still_go_back():
    names = ["training", "a.b", "a", "x..y", "wiring.forward", "constants.0", "onnx::MatMul_1"]
    model = stack(len(names), width=4)
    for number, name in enumerate(names):
        model.graph.initializer[2 * number].name = model.graph.node[3 * number].input[1] = name
    net = onnxinit.to_torch(model)
    with torch.no_grad():
        for each in net.parameters():
            each += 1
    after = arrays(onnxinit.refit(model, net).model)
    assert all(np.array_equal(after[name], values + 1) for name, values in arrays(model).items())


def test_it_can_be_copied_pickled_loaded_and_converted():
    net, x = onnxinit.to_torch(normed()).eval(), torch.tensor(noise(2, 3, 4, 4))
    expected = net(x)
    copies = [copy.deepcopy(net), pickle.loads(pickle.dumps(net)), onnxinit.to_torch(onnxinit.reinit(normed()).model)]
    copies[-1].load_state_dict(net.state_dict())
    nn.init.zeros_(net.v)
    for each in copies:
        torch.testing.assert_close(each.eval()(x), expected)
    torch.testing.assert_close(copies[0].double()(x), expected.double(), atol=1e-5, rtol=1e-5)
    assert len(repr(net)) < 200


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_it_moves_to_a_device_with_its_shapes_left_on_the_cpu(device):
    """A tensor on `meta` has no values to read, and mixes with no other device."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    for name, x in {"tiny_lm": torch.zeros(3, 16).long(), "digits_cnn": torch.ones(3, 1, 8, 8)}.items():
        net = onnxinit.to_torch(ROOT / "models" / f"{name}.onnx").eval()
        expected = net(x)
        found = net.to(device)(x.to(device))
        found.sum().backward()
        assert found.shape == expected.shape and all(each.grad.device.type == device for each in net.parameters())
        if device == "cuda":
            torch.testing.assert_close(found.cpu(), expected, atol=0.02, rtol=0.02)


def test_a_float16_file_trains_in_float32_and_goes_back_in_float16():
    model = stack(2, 8, "float16", np.float16)
    net = onnxinit.to_torch(model)
    assert net(torch.ones(2, 8).half()).dtype == net.w0.dtype == torch.float32
    step(net, noise(4, 8))
    np.testing.assert_equal(arrays(onnxinit.refit(model, net).model)["w1"], net.w1.detach().half().numpy())


def test_weights_in_constant_nodes_and_in_branches_are_parameters():
    text = """(float[2,4] x, bool flag) => (float[2,4] y) {
        y = If(flag) <then_branch = a () => (float[2,4] p) { p = MatMul(x, w) },
            else_branch = b () => (float[2,4] q) { v = Constant<value=float[1]{0}>()  q = MatMul(x, v) }> }"""
    model = build(text, w=(4, 4))
    model.graph.node[0].attribute[1].g.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(noise(4, 4)))
    net = onnxinit.to_torch(model)
    net(torch.ones(2, 4), torch.tensor(False)).sum().backward()
    assert net.v.grad.any() and net.w.grad is None


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        ("[odd] y = com.microsoft.QuickGelu(m)", "no operator 'com.microsoft.QuickGelu', as in the node 'odd'"),
        ("[odd] y = Round(m)", "No gradient passes the Round 'odd', so 'w' would not train.*`keep='w'`"),
        ("[odd] a = ArgMax<axis=1>(m)  y = Cast<to=1>(a)", "No gradient passes the ArgMax 'odd'"),
        ("[odd] q = QuantizeLinear(m, one)  y = DequantizeLinear(q, one)", "QuantizeLinear 'odd', which is quantized"),
        ('[odd] y = Pad<mode="wrap">(m, pads)', "away from ONNX Runtime's, first in the Pad 'odd'"),
    ],
)
def test_what_it_cannot_train_is_an_error_by_name(tail, message):
    text = f"(float[2,8] x) => (float[2,?] y) {{ m = MatMul(x, w)  {tail} }}"
    with pytest.raises(OnnxInitError, match=message):
        onnxinit.to_torch(build(text, opset=19, ir=9, w=noise(8, 8), one=1.0, pads=[0, 2, 0, 2]))


def test_a_stripped_file_and_a_wrong_call_are_named():
    with pytest.raises(OnnxInitError, match="has no values"):
        onnxinit.to_torch(onnxinit.strip(normed()).model)
    with pytest.raises(OnnxInitError, match="`only='absent'` matches nothing"):
        onnxinit.to_torch(normed(), only="absent")
    with pytest.raises(OnnxInitError, match="The model takes 'x'"):
        onnxinit.to_torch(normed())(image=torch.ones(1))


def test_a_larger_image_is_tried_where_pytorch_cannot_pool_a_small_one():
    text = """(float[N,3,H,W] x) => (float[N,4,h,w] y) {
        a = Conv<strides=[32,32]>(x, w)  y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) }"""
    net = onnxinit.to_torch(build(text, w=(4, 3, 1, 1)))
    assert net(torch.randn(1, 3, 64, 64)).shape == (1, 4, 1, 1)
