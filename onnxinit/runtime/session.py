"""Open and run ONNX Runtime sessions, quietly and on the device that was asked for."""

import contextlib
import ctypes
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.ops.facts import Trait
from onnxinit.ops.table import facts_of
from onnxinit.runtime import process
from onnxinit.storage.model import Model
from onnxinit.storage.scratch import scratch_folder
from onnxinit.storage.tensors import bodies
from onnxinit.storage.write import point_at_files

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
FATAL_ONLY = 4  # ONNX Runtime's log level. Its errors reach us as exceptions.
MESSAGE_LENGTH = 300
_CONV = """<ir_version: 8, opset_import: ["": 13]> g (float[1,1,1,1] x) => (float[1,1,1,1] y) { y = Conv(x, x) }"""
_NOT_IN_NUMPY = re.compile(r"tensor\((bfloat16|float[468]|u?int[24])")


@cache
def _runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The API's switch can come too late.
    try:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
    except (ImportError, AttributeError) as error:
        raise OnnxInitError(
            f"ONNX Runtime does not import ({error}). Uninstall onnxruntime and onnxruntime-gpu, then reinstall one."
        ) from error
    if process.is_ours():
        onnxruntime.set_default_logger_severity(FATAL_ONLY)
    return onnxruntime


def choose_gpu(device: str) -> int | None:
    """Return the number of the GPU to run on, or None for the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", device.strip().lower())
    if not match:
        raise OnnxInitError(f"There is no device {device!r}. Pass auto, cpu, cuda or cuda:N.")
    gpu = int(match[1] or 0)
    if match[0] == "cpu" or (match[0] == "auto" and _cuda_problem(gpu)):
        return None
    if problem := _cuda_problem(gpu):
        raise OnnxInitError(f"CUDA is not usable: {problem}, or pass --device cpu.")
    return gpu


@cache
def _cuda_problem(gpu: int) -> str | None:
    """The GPU package lists CUDA whether or not it loads, so the test is to run a convolution on it."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver. Install one"
    if CUDA not in _runtime().get_available_providers():
        return "this ONNX Runtime is the CPU-only package. Replace onnxruntime with onnxruntime-gpu"
    from onnx.parser import parse_model

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _runtime().preload_dlls()
    try:
        Session(parse_model(_CONV).SerializeToString(), gpu).run({"x": np.ones((1, 1, 1, 1), np.float32)})
    except CannotRunError as error:
        cause = next((line for line in printed.getvalue().splitlines() if "Failed" in line), str(error))
        return f"{cause}. Check `nvidia-smi`, and install onnxinit's `cuda` extra for NVIDIA's libraries"
    return None


class Session:
    """Graph optimization is off: what runs is the graph in the file, and weights in data files stay mapped."""

    def __init__(self, model: Path | bytes, gpu: int | None, folder: Path | None = None) -> None:
        runtime = _runtime()
        options = runtime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # File order. The default order can put off every statistic of a probe, and hold every activation for it.
        options.execution_order = runtime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = options.enable_mem_reuse = False  # Such plans pay off only over many runs.
        options.intra_op_num_threads = os.cpu_count() or 1  # fixed for a machine, and with it the order of sums
        entries = {"session.disable_prepacking": "1", "session.intra_op.allow_spinning": "0"}
        entries["session.load_model_format"] = "ONNX"
        if folder:
            entries["session.model_external_initializers_file_folder_path"] = str(folder)
        providers: list[object] = [CPU]
        if gpu is not None:
            entries["session.record_ep_graph_assignment_info"] = "1"
            providers.insert(0, (CUDA, {"device_id": gpu, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}))
        for entry in entries.items():
            options.add_session_config_entry(*entry)
        with _translated():
            self._session = runtime.InferenceSession(model, options, providers, enable_fallback=0)
        self.provider: str = self._session.get_providers()[0]
        if gpu is not None and self.provider != CUDA:
            raise CannotRunError("the CUDA provider did not load")
        self._outputs = self._session.get_outputs()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        names = [output.name for output in self._outputs]
        with _translated():
            if not any(_NOT_IN_NUMPY.match(end.type) for end in (*self._session.get_inputs(), *self._outputs)):
                return dict(zip(names, self._session.run(names, feeds), strict=True))
            wrap = _runtime().OrtValue.ortvalue_from_numpy_with_onnx_type
            given = {name: wrap(value, helper.np_dtype_to_tensor_dtype(value.dtype)) for name, value in feeds.items()}
            return dict(zip(names, map(_unwrap, self._session.run_with_ort_values(names, given)), strict=True))

    def close(self) -> None:
        """Let go of the files, which Windows cannot move or delete while they are mapped."""
        del self._session, self._outputs

    def cpu_nodes(self) -> tuple[str, ...]:
        parts = (part for part in self._session.get_provider_graph_assignment_info() if part.ep_name == CPU)
        return tuple(f"{node.op_type} {node.name}".strip() for part in parts for node in part.get_nodes())


def unseeded_nodes(proto: ModelProto) -> list[NodeProto]:
    """The random operators that would draw other values in each session, so that no two runs could be compared."""
    nodes = (node for body, _ in bodies(proto) for node in body.node)
    random = (node for node in nodes if Trait.RANDOM in facts_of(node.domain, node.op_type).traits)
    return [node for node in random if all(attribute.name != "seed" for attribute in node.attribute)]


@contextlib.contextmanager
def session_for(model: Model, gpu: int | None) -> Iterator[Session]:
    """Open a model that is in memory, and use it up. Values that are in no file go to a temporary one."""
    for seed, node in enumerate(unseeded_nodes(model.proto)):
        node.attribute.append(helper.make_attribute("seed", float(seed)))
    try:
        with scratch_folder() as scratch:
            folder = point_at_files(model, scratch)
            with contextlib.closing(Session(model.proto.SerializeToString(), gpu, folder)) as session:
                yield session
    except OSError as error:
        raise OnnxInitError(f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to another place.") from error


def _unwrap(value: Any) -> Any:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data))


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """ONNX Runtime's exceptions share no base class, and their text leads with its own source locations."""
    try:
        yield
    except Exception as error:
        text = " ".join(str(error).split())
        text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", text)
        text = re.sub(
            r"\S+\.(?:cc|h|cpp):\d+ (?:[^(]{0,200}::[^(]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])?)?",
            "",
            text,
        )
        raise CannotRunError(" ".join(text.split())[:MESSAGE_LENGTH].rstrip(". ")) from error
