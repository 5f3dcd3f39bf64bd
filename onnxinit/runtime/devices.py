"""The devices that a model can run on. Any installed provider works by its name; a row only adds what it needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxinit.errors import OnnxInitError

PREFERRED = "cuda"  # what `auto` takes if it works


@dataclass(frozen=True)
class Provider:
    """One of ONNX Runtime's execution providers."""

    stem: str = ""  # its name without "ExecutionProvider", if that is not the device's
    module: str = ""  # of its plugin, if that is not `onnxruntime_ep_STEM`
    options: Mapping[str, str] = field(default_factory=dict)
    backed_by: tuple[str, ...] = ()  # devices that take the nodes it leaves, ahead of the CPU
    is_nvidia: bool = False
    advice: str = "Install a build of ONNX Runtime that has it, or its plugin package"


_CUDA_ADVICE = "Check `nvidia-smi`, and install onnxinit's `cuda` extra for NVIDIA's libraries"
PROVIDERS = {
    # Without TF32, a float32 model can be compared with the CPU.
    "cuda": Provider(
        options={"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}, is_nvidia=True, advice=_CUDA_ADVICE
    ),
    "tensorrt": Provider(backed_by=("cuda",), is_nvidia=True, advice="Install TensorRT, and onnxinit's `cuda` extra"),
    "webgpu": Provider(advice="Install onnxinit's `webgpu` extra, and on Linux a Vulkan driver and libvulkan"),
    "nv_tensorrt_rtx": Provider(
        stem="nvtensorrtrtx",
        module="onnxruntime_ep_nv_tensorrt_rtx",
        is_nvidia=True,
        advice="Install onnxruntime-ep-nv-tensorrt-rtx",
    ),
    "qnn": Provider(module="onnxruntime_qnn", advice="Install onnxruntime-qnn, on a machine with a Snapdragon"),
    "directml": Provider(stem="dml", advice="Replace ONNX Runtime with onnxruntime-directml"),
}


@dataclass(frozen=True)
class Device:
    name: str
    number: int = 0
    is_optional: bool = False  # `auto` chose it, so the CPU may take over

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def provider(self) -> Provider:
        return PROVIDERS.get(self.name, Provider())

    @property
    def stem(self) -> str:
        return self.provider.stem or self.name

    @property
    def plugin_module(self) -> str:
        return self.provider.module or f"onnxruntime_ep_{self.stem}"


CPU = Device("cpu")


def parse_device(text: str) -> Device:
    """Read `NAME` or `NAME:N`. A provider's full name works too."""
    match = re.fullmatch(
        r"([a-z][a-z0-9_]*?)(?:executionprovider)?(?::(\d{1,4}))?", text.strip().lower().replace("-", "_")
    )
    if not match:
        raise OnnxInitError(f"{text!r} is no device. Pass auto, cpu, or a name such as cuda, cuda:1 or webgpu.")
    if match[1] == "gpu":
        raise OnnxInitError(f"{text!r} does not say which kind. Pass cuda for an NVIDIA card, or webgpu for any other.")
    if match[1] == "auto":
        return Device(PREFERRED, is_optional=True)
    name = next((name for name, provider in PROVIDERS.items() if provider.stem == match[1]), match[1])
    return Device(name, int(match[2] or 0))
