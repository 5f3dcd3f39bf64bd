"""Open and run ONNX Runtime sessions in the worker process, on the device that was asked for."""

import contextlib
import ctypes
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.machine import usable_cores
from onnxinit.ops.table import OPERATORS
from onnxinit.runtime.child import Worker, worker
from onnxinit.runtime.devices import CPU, Device, parse_device
from onnxinit.runtime.limits import Budgets
from onnxinit.storage.model import Model
from onnxinit.storage.paths import is_utf8
from onnxinit.storage.scratch import scratch_folder
from onnxinit.storage.write import point_at_files

CPU_PROVIDER = "CPUExecutionProvider"
MESSAGE_LENGTH = 300
_CONV = """<ir_version: 8, opset_import: ["": 13]> g (float[1,1,1,1] x) => (float[1,1,1,1] y) { y = Conv(x, x) }"""
_KEYS = count()


def choose_device(text: str) -> Device:
    """Return a device that works, and have the worker start meanwhile."""
    device = parse_device(text)
    worker()
    if device.is_cpu:
        return device
    if problem := _problem(device):
        if device.is_optional:
            return CPU
        raise OnnxInitError(f"The device {text!r} is not usable: {problem}, or pass --device cpu.")
    return device


@cache
def _problem(device: Device) -> str | None:
    """A package lists its providers whether or not they load, so the test is to run a convolution."""
    provider = device.provider
    if provider.is_nvidia:
        try:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            return "there is no NVIDIA driver. Install one"
    from onnx.parser import parse_model

    model = Model(parse_model(_CONV))
    budget = Budgets(model, device).opening
    is_installed, built_in = worker().call(budget, "installed", device.stem, device.plugin_module)
    if not is_installed and provider.is_nvidia and "cuda" not in built_in:
        return "this ONNX Runtime is the CPU-only package. Replace onnxruntime with onnxruntime-gpu"
    if not is_installed:
        return f"this ONNX Runtime has only {', '.join(built_in)}. {provider.advice}"
    try:
        with session_for(model, device) as session:
            session.run({"x": np.ones((1, 1, 1, 1), np.float32)})
    except CannotRunError as error:
        cause = next((line for line in worker().printed().splitlines() if line.startswith("Failed")), str(error))
        return f"{cause}. {provider.advice}"
    return None


class Effort(NamedTuple):
    light: bool  # no graph optimization, which is cheaper
    prepacks: bool  # even if it is light
    threads: int


class Session:
    """A model that is open in the worker. If the worker had to be stopped, the next run opens it again.

    A model that loads only with graph optimization gets it, however light the effort.
    """

    def __init__(self, model: str | bytes, folder: str, budgets: Budgets, effort: Effort) -> None:
        """`model` is the name of a file in the folder, or a serialized proto whose data files are there."""
        self.device = budgets.device
        self.budgets = budgets
        self._key = next(_KEYS)
        self._model = model
        self._folder = folder
        self._effort = effort
        self._worker: Worker | None = None
        self.provider = ""
        self.device_nodes: int | None = None  # off the CPU: how many nodes the device took, and which it left
        self.cpu_nodes: tuple[str, ...] | None = None
        try:
            self._open()
        except CannotRunError as error:
            if not effort.light or type(error) is not CannotRunError:
                raise
            self._effort = effort._replace(light=False)
            self._open()

    def _open(self) -> Worker:
        if self._worker and self._worker.is_alive:
            return self._worker
        self.provider, placed = self._call_open()
        self._worker = worker()
        if not self.device.is_cpu:
            self.cpu_nodes = tuple(node for provider, node in placed if provider == CPU_PROVIDER)
            self.device_nodes = sum(provider == self.provider for provider, _ in placed)
        return self._worker

    def _providers(self) -> list[tuple[str, str, int, dict[str, str]]]:
        device = self.device
        if device.is_cpu:
            return []
        chain = [device, *(Device(name, device.number) for name in device.provider.backed_by)]
        return [(each.stem, each.plugin_module, each.number, dict(each.provider.options)) for each in chain]

    def _call_open(self, save_as: str | None = None) -> Any:
        model = (self._key, self._model, self._folder, self._providers(), self.device.provider.is_nvidia)
        with _translated():
            return worker().call(self.budgets.opening, "open", *model, tuple(self._effort), save_as)

    def save_optimized(self, path: Path) -> None:
        """Write the graph that the runtime makes of the model. That closes the session."""
        self.close()
        self._worker = worker()
        self._call_open(str(path))
        self.close()

    def time(self, inputs: Mapping[str, Any]) -> float:
        """The seconds that one run takes in the worker, without the transfer of its inputs and outputs."""
        packed = {name: _packed(value) for name, value in inputs.items()}
        with _translated():
            return float(self._open().call(self.budgets.running(), "time", self._key, packed))

    def run(self, inputs: Mapping[str, Any], is_retry: bool = False, may_never_stop: bool = False) -> dict[str, Any]:
        """`is_retry` says that the inputs are a further guess, which must stay cheap."""
        packed = {name: _packed(value) for name, value in inputs.items()}
        with _translated():
            outputs = self._open().call(self.budgets.running(is_retry, may_never_stop), "run", self._key, packed)
        return {name: _unpacked(value) for name, value in outputs.items()}

    def close(self) -> None:
        """Let go of the device's memory and of the files, which Windows cannot move while they are mapped."""
        if self._worker and self._worker.is_alive:
            with contextlib.suppress(CannotRunError):
                self._worker.call(self.budgets.opening, "close", self._key)
        self._worker = None


@contextlib.contextmanager
def session_for(
    model: Model, device: Device, light: bool = True, from_file: bool = False, threads: int | None = None
) -> Iterator[Session]:
    """Open a model's own file, or else a copy of its proto, whose values go to a temporary file if they are in none."""
    budgets = Budgets(model, device)
    fits_twice = budgets.fits_twice
    effort = Effort(
        light=light or not fits_twice,
        prepacks=fits_twice and _unpacks_weights(model),
        threads=threads or usable_cores(),
    )
    with contextlib.ExitStack() as stack:
        if from_file and model.path and not model.is_text and is_utf8(model.path.name):
            session = Session(model.path.name, str(model.path.absolute().parent), budgets, effort)
        else:
            copy = model.copy()
            try:
                folder = point_at_files(copy, stack.enter_context(scratch_folder()))
            except OSError as error:
                message = f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to another place."
                raise OnnxInitError(message) from error
            session = Session(copy.proto.SerializeToString(), str(folder), budgets, effort)
        yield stack.enter_context(contextlib.closing(session))


def _unpacks_weights(model: Model) -> bool:
    """Without prepacking, a product of 4-bit weights expands them at every run, which takes ten times as long."""
    rows = (OPERATORS.get((node.domain, node.op_type)) for node in model.proto.graph.node if node.domain)
    return any(row and row.packing for row in rows)


def _packed(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.isbuiltin == 1 or value.dtype.kind in "OSU":
        return np.asarray(value, order="C")
    tensor = numpy_helper.from_array(value)
    return tensor.data_type, value.shape, tensor.raw_data


def _unpacked(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    data_type, shape, data = value
    return numpy_helper.to_array(TensorProto(data_type=data_type, dims=shape, raw_data=data))


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """The text of ONNX Runtime's errors leads with its own source locations."""
    try:
        yield
    except CannotRunError as error:
        text = " ".join(str(error).split())
        text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", text)
        text = re.sub(
            r"\S+\.(?:cc|h|cpp):\d+ (?:[^(]{0,200}::[^(]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])?)?",
            "",
            text,
        )
        raise type(error)(" ".join(text.split())[:MESSAGE_LENGTH].rstrip(". ")) from error
