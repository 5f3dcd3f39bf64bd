"""One set of tests for every accelerator that is present, and what happens where none is."""

import ctypes.util
import os
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from helpers import BFLOAT16, build, cli, conv_relu, noise, save, stack

import onnxinit
from onnxinit import OnnxInitError
from onnxinit.errors import CannotRunError
from onnxinit.runtime import devices, session

HAS_NVIDIA_DRIVER = bool(ctypes.util.find_library("nvcuda" if os.name == "nt" else "cuda"))
# On these the tests fail if the device does not work. On others they skip.
REQUIRED = {*os.environ.get("ONNXINIT_TEST_DEVICES", "").split(), *["cuda"] * HAS_NVIDIA_DRIVER}
no_driver = pytest.mark.skipif(HAS_NVIDIA_DRIVER, reason="needs a machine without an NVIDIA driver")


@pytest.fixture(params=sorted({*devices.PROVIDERS, *REQUIRED}))
def device(request):
    try:
        session.choose_device(request.param)
    except OnnxInitError as error:
        if request.param in REQUIRED:
            raise
        pytest.skip(str(error))
    return request.param


def test_every_command_runs_there_and_counts_its_nodes(device):
    commands = (onnxinit.reinit, onnxinit.relu_to_prelu, onnxinit.strip, onnxinit.verify)
    results = [command(conv_relu(), device=device).verification for command in commands]
    assert [each.status for each in results] == ["verified"] * 4
    for each in (*results, onnxinit.signal(conv_relu(), device=f"{device}:0")):
        assert each.provider != "CPUExecutionProvider" and each.device_nodes > 0


def test_it_matches_the_cpu_and_names_the_nodes_left_there(device, tmp_path):
    text = "(float[8,512] x) => (float[8,512] y) { m = MatMul(x, w)  [odd] y = ai.onnx.ml.Normalizer(m) }"
    model = build(text, w=noise(512, 512))
    found = onnxinit.verify(model, device=device, tolerance=1e-4).verification
    assert (found.device_nodes, found.cpu_nodes) == (1, ("Normalizer odd",)) and found.cpu_difference < 1e-4
    done = cli("verify", save(model, tmp_path / "m.onnx"), "--device", device)
    assert "1 on the device, 1 on the CPU" in done.stdout and not done.stderr


def test_the_tolerance_gates_a_device_against_the_cpu(device):
    with pytest.raises(OnnxInitError, match=r"output 'h3' is .* away from that on the CPU.*'fc0'"):
        onnxinit.verify(stack(3, 256, "float16", np.float16), device=device, tolerance=1e-7)


def test_with_no_node_there_it_is_not_verified(device):
    model = build("(float[2,4] x) => (float[2,4] y) { y = ai.onnx.ml.Normalizer(x) }")
    found = onnxinit.verify(model, device=device).verification
    assert (found.status, found.device_nodes) == ("unverified", 0)


def test_four_bit_weights_run_after_a_rewrite(device):
    text = """(float[2,64] x) => (float[2,32] y) {
        y = com.microsoft.MatMulNBits<K=64, N=32, bits=4, block_size=32>(x, q, s) }"""
    model = build(text, q=(noise(32, 2, 16) * 40 + 128).astype(np.uint8), s=(64,))
    assert onnxinit.reinit(model, device=device).verification.device_nodes == 1


def test_a_number_that_is_not_there_is_an_error(device):
    with pytest.raises(OnnxInitError, match=r"is not usable.*device='cpu'"):
        onnxinit.verify(conv_relu(), device=f"{device}:99")


def test_auto_falls_back_when_the_model_does_not_load_there(device, monkeypatch):
    monkeypatch.setattr(devices, "PREFERRED", device)
    assert onnxinit.reinit(conv_relu()).verification.device_nodes > 0
    real = session.Session._open

    def full(self):
        if not self.device.is_cpu:
            raise CannotRunError("out of device memory")
        return real(self)

    monkeypatch.setattr(session.Session, "_open", full)
    found = onnxinit.reinit(conv_relu()).verification
    assert (found.status, found.provider) == ("verified", "CPUExecutionProvider")
    assert "out of device memory" in found.warnings[0]
    assert onnxinit.reinit(conv_relu(), device=device).verification.status == "unverified"


def test_a_device_holds_one_session_at_a_time(device, monkeypatch):
    held, counts, real_open, real_close = set(), [], session.Session._open, session.Session.close

    def opening(self):
        held.add(self)
        counts.append(sum(not each.device.is_cpu for each in held))
        return real_open(self)

    monkeypatch.setattr(session.Session, "_open", opening)
    monkeypatch.setattr(session.Session, "close", lambda self: (held.discard(self), real_close(self)))
    assert onnxinit.relu_to_prelu(conv_relu(), device=device).verification.zero_slope_change < 1e-3
    onnxinit.verify(conv_relu(), conv_relu(), device=device)
    assert max(counts) == 1


def test_a_bfloat16_relu_stays_on_nvidia_s_devices(monkeypatch):
    model = stack(1, kind="bfloat16", dtype=BFLOAT16)
    assert onnxinit.relu_to_prelu(model, verify=False).relus[0].swapped
    monkeypatch.setitem(devices.PROVIDERS, "cpu", replace(devices.Provider(), is_nvidia=True))
    with pytest.raises(OnnxInitError, match="bfloat16 Relu and no such PRelu"):
        onnxinit.relu_to_prelu(model, device="cpu")


@no_driver
def test_without_a_driver_auto_is_the_cpu_and_cuda_is_an_error(capfd):
    found = onnxinit.verify(conv_relu()).verification
    assert (found.provider, found.device_nodes) == ("CPUExecutionProvider", None)
    with pytest.raises(OnnxInitError, match=r"'cuda' is not usable: there is no NVIDIA driver.*device='cpu'"):
        onnxinit.verify(conv_relu(), device="cuda")
    assert capfd.readouterr() == ("", "")


@no_driver
def test_a_driver_alone_is_not_taken_for_a_working_gpu(monkeypatch, capfd):
    real = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None if name in ("libcuda.so.1", "nvcuda.dll") else real(name))
    with pytest.raises(OnnxInitError, match=r"is not usable: .*(`cuda` extra|CPU-only package)"):
        onnxinit.verify(conv_relu(), device="cuda:7")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("text", ["CUDA:1", " cuda:1", "CUDAExecutionProvider:1"])
def test_spellings_of_a_device(text):
    assert devices.parse_device(text) == devices.Device("cuda", 1)


@pytest.mark.parametrize("text", ["nv_tensorrt_rtx", "nv-tensorrt-rtx", "NvTensorRTRTXExecutionProvider"])
def test_spellings_of_nvidia_s_plugin(text):
    assert devices.parse_device(text).plugin_module == "onnxruntime_ep_nv_tensorrt_rtx"


def test_qualcomm_s_plugin_is_found_under_its_own_module_s_name(tmp_path):
    (tmp_path / "onnxruntime_qnn.py").write_text("raise RuntimeError('the plugin was imported')")
    model = save(conv_relu(), tmp_path / "m.onnx")
    done = cli("verify", model, "--device", "qnn", status=1, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert "the plugin was imported" in done.stderr


@pytest.mark.parametrize(("kind", "dtype"), [("int4", ml_dtypes.int4), ("int8", np.int8)])
def test_packed_and_fortran_ordered_inputs_arrive_as_given(kind, dtype):
    text = f"({kind}[2,3] x) => (float[2,3] y) {{ f = DequantizeLinear(x, one)  y = Sub(f, expected) }}"
    values = np.array([[1, -2, 3], [-4, 5, 7]], "f")
    model, given = build(text, opset=21, ir=10, one=1.0, expected=values), np.asfortranarray(values.astype(dtype))
    assert onnxinit.verify(model, inputs={"x": given}).verification.outputs[0].peak == 0


def test_an_overflow_fails_there_too(device):
    text = "(float16[2,8] x) => (float16[2,8] y) { m = Mul(x, large)  p = Mul(m, m)  y = Div(p, p) }"
    with pytest.raises(OnnxInitError, match=f"not finite on {device}, and is on the CPU|float16's range"):
        onnxinit.verify(build(text, large=np.float16(1000)), device=device)
