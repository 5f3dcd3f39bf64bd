"""`refit` from the module that a file was exported from, through both of PyTorch's exporters."""

import warnings

import numpy as np
import onnx
import onnx_ir
import pytest
import safetensors.torch
import torch
from helpers import arrays, cli, run, stack
from torch import nn

import onnxinit
from onnxinit import OnnxInitError

pytestmark = pytest.mark.training


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 8)
        self.blocks = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8, bias=False), nn.LayerNorm(8))
        self.head = nn.Linear(8, 16, bias=False)
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.blocks(self.table(x)))


def convolutions():
    first = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, eps=0.1), nn.ReLU()]
    return nn.Sequential(*first, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))


def shaken(net):
    with torch.no_grad():
        for each in (*net.parameters(), *net.buffers()):
            if each.is_floating_point():
                each += torch.rand_like(each) / 2
    return net.eval()


def export(net, x, path, dynamo):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net.eval(), (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    return path


def assert_same(path, net, x):
    np.testing.assert_allclose(run(onnx.load(path), {"x": x.numpy()})[0], net(x).detach(), atol=1e-4)


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("dynamo", [True, False])
def test_linear_layers_are_transposed_again(dynamo, is_trained, tmp_path):
    net, x = Tokens(), torch.arange(5)[None]
    path = export(shaken(net) if is_trained else net, x, tmp_path / "m.onnx", dynamo)
    fresh = onnxinit.reinit(path).output
    wrapped = nn.ModuleDict({"module": shaken(net)})  # as DistributedDataParallel names it
    result = onnxinit.refit(fresh, wrapped)
    assert any("blocks.0.weight is transposed" in line for line in result.redone) and not result.not_given
    assert_same(result.output, net, x)


def test_a_batchnorm_is_folded_again_where_the_file_records_it(tmp_path):
    net, x = shaken(convolutions()), torch.randn(1, 3, 5, 5)
    path = export(net, x, tmp_path / "m.onnx", dynamo=True)
    safetensors.torch.save_file(shaken(net).state_dict(), tmp_path / "w.safetensors")
    done = cli("refit", path, "--from", tmp_path / "w.safetensors", "-o", tmp_path / "back.onnx")
    assert "1 is folded into 0.weight" in done.stdout
    assert_same(tmp_path / "back.onnx", net, x)


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_fold_with_no_record_of_its_epsilon_is_named(dynamo, tmp_path):
    net = shaken(convolutions())
    fresh = onnxinit.reinit(export(net, torch.randn(1, 3, 5, 5), tmp_path / "m.onnx", dynamo)).output
    with pytest.raises(OnnxInitError, match="has folded the BatchNorm '1', '4'"):
        onnxinit.refit(fresh, net, partial=True)


def test_batchnorm_comes_back_to_an_untrained_export_whose_zero_bias_is_gone(tmp_path):
    path = export(convolutions(), torch.randn(1, 3, 5, 5), tmp_path / "m.onnx", dynamo=True)
    assert [each.restored for each in onnxinit.reinit(path, batchnorm=True).batchnorms] == [True, True]


def test_tensors_of_any_type_and_with_gradients_are_taken():
    model = stack(1, 4)
    state = {"w0": torch.randn(4, 4).T.bfloat16(), "b0": nn.Parameter(torch.randn(4))}
    after = arrays(onnxinit.refit(model, state).model)
    assert all(np.array_equal(after[name], each.detach().float()) for name, each in state.items())
    with pytest.raises(OnnxInitError, match="If that is the state dict, pass it alone"):
        onnxinit.refit(model, {"state_dict": state})


def test_an_onnx_ir_model_is_taken_with_its_data_file_and_left_as_it_is(tmp_path):
    onnx.save(stack(2), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    given = onnx_ir.load(tmp_path / "m.onnx")
    np.testing.assert_equal(arrays(onnxinit.reinit(given, keep="w0").model)["w0"], arrays(stack(2))["w0"])
    assert isinstance(given.graph.initializers["w0"].const_value, onnx_ir.ExternalTensor)


class Scaled(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, 0.37 * self.weight, self.bias)


def test_a_custom_layer_is_not_taken_for_a_linear(tmp_path):
    net = shaken(nn.Sequential(Scaled(8, 12)))
    path = export(net, torch.randn(1, 5, 8), tmp_path / "m.onnx", dynamo=False)
    with pytest.raises(OnnxInitError, match=r"'0\.weight' belongs to the custom layer Scaled"):
        onnxinit.refit(onnxinit.reinit(path).output, net)
