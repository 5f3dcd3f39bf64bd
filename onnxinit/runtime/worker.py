"""The child process that holds ONNX Runtime. It answers each pickled request on its standard input with one reply.

Out here, a crash or a run that never ends takes nothing else down, and the runtime's logger, seed, telemetry switch and
prints stay out of the caller's process. It is run as a script and imports nothing of onnxinit, so that it starts fast.
"""

import ctypes
import importlib
import importlib.util
import os
import pickle
import queue
import re
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The API's switch can come too late.

CPU = "CPUExecutionProvider"
FATAL_ONLY = 4  # ONNX Runtime's log level. Its errors reach us as exceptions.
_NOT_IN_NUMPY = re.compile(r"tensor\((bfloat16|float[468]|u?int[24])")
Providers = list[tuple[str, str, int, dict[str, str]]]  # each one's stem, plugin module, device number and options


class Runtime:
    def __init__(self) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        onnxruntime.set_default_logger_severity(FATAL_ONLY)
        self.ort = onnxruntime
        self.built_in = {_stem(name): name for name in onnxruntime.get_available_providers()}
        self.plugins: dict[str, str] = {}
        self.sessions: dict[int, Any] = {}
        self.has_nvidia_libraries = False

    def installed(self, stem: str, module: str) -> tuple[bool, list[str]]:
        """Whether this provider is installed, and those that are built in."""
        return stem in self.built_in or bool(importlib.util.find_spec(module)), list(self.built_in)

    def open(
        self,
        key: int,
        model: str | bytes,
        folder: str | None,
        providers: Providers,
        is_nvidia: bool,
        effort: tuple[bool, bool, int],
        save_as: str | None,
    ) -> tuple[str, list[tuple[str, str]]]:
        """Return the name of the first provider, and each node with the provider that took it."""
        options = self._options(*effort, bool(providers))
        if folder and isinstance(model, bytes):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", ".")
        if save_as:
            options.optimized_model_filepath = save_as
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "data")
        if is_nvidia and not self.has_nvidia_libraries:
            self.ort.preload_dlls()
            self.has_nvidia_libraries = True
        listed = self._providers(providers, options)
        self.ort.set_seed(0)  # A graph's own random operators then draw alike in every session.
        home = Path.cwd()
        os.chdir(folder or home)  # ONNX Runtime takes no path that is not UTF-8.
        try:
            session = self.sessions[key] = self.ort.InferenceSession(model, options, listed, enable_fallback=0)
        finally:
            os.chdir(home)
        if providers and session.get_providers()[0] != (self.built_in | self.plugins)[providers[0][0]]:
            self.close(key)
            raise RuntimeError(f"the provider for {providers[0][0]} did not load")
        parts = session.get_provider_graph_assignment_info() if providers else ()
        placed = [(part.ep_name, f"{node.op_type} {node.name}".strip()) for part in parts for node in part.get_nodes()]
        return session.get_providers()[0], placed

    def _options(self, light: bool, prepacks: bool, threads: int, accelerated: bool) -> Any:
        """A light session runs the graph that is in the file, and leaves weights in data files mapped."""
        options = self.ort.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = threads
        entries = {"session.load_model_format": "ONNX"}
        entries["session.force_spinning_stop"] = "1"  # Between runs, its threads leave the cores to another model.
        if light:
            entries["session.intra_op.allow_spinning"] = "0"
            options.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            # File order. The default order can put off every statistic of a probe, and hold every activation for it.
            options.execution_order = self.ort.ExecutionOrder.PRIORITY_BASED
            options.enable_mem_pattern = options.enable_mem_reuse = False  # Such plans pay off only over many runs.
        if accelerated:
            entries["session.record_ep_graph_assignment_info"] = "1"
        elif light and not prepacks:  # CUDA's MatMulNBits and QMoE need their prepacking.
            entries["session.disable_prepacking"] = "1"
        for entry in entries.items():
            options.add_session_config_entry(*entry)
        return options

    def _providers(self, providers: Providers, options: Any) -> list[Any] | None:
        """Built-in providers are listed by name. A plugin is added to the options, for one of its devices."""
        if providers and providers[0][0] not in self.built_in:
            stem, module, number, settings = providers[0]
            if stem not in self.plugins:
                plugin = importlib.import_module(module)
                # Some plugins name their devices after the name that they are registered under.
                self.ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
                self.plugins[stem] = plugin.get_ep_name()
            devices = [device for device in self.ort.get_ep_devices() if device.ep_name == self.plugins[stem]]
            if number >= len(devices):
                raise RuntimeError(f"its plugin finds {len(devices)} devices here")
            options.add_provider_for_devices([devices[number]], settings)
            return None
        numbered = [
            (stem, settings | ({"device_id": str(number)} if number else {})) for stem, _, number, settings in providers
        ]
        return [*((self.built_in[stem], settings) for stem, settings in numbered), CPU]

    def run(self, key: int, inputs: dict[str, Any]) -> dict[str, Any]:
        """A tensor of a type that NumPy lacks comes and goes as a tuple of its ONNX type, its shape and its bytes."""
        session = self.sessions[key]
        names = [output.name for output in session.get_outputs()]
        if not any(_NOT_IN_NUMPY.match(end.type) for end in (*session.get_inputs(), *session.get_outputs())):
            return dict(zip(names, session.run(names, inputs), strict=True))
        wrapped = {name: self._wrapped(value) for name, value in inputs.items()}
        return {
            name: (
                value.element_type(),
                value.shape(),
                ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()),
            )
            for name, value in zip(names, session.run_with_ort_values(names, wrapped), strict=True)
        }

    def time(self, key: int, inputs: dict[str, Any]) -> float:
        start = time.perf_counter()
        self.run(key, inputs)
        return time.perf_counter() - start

    def _wrapped(self, value: Any) -> Any:
        import numpy as np

        if not isinstance(value, tuple):
            return self.ort.OrtValue.ortvalue_from_numpy(value)
        data_type, shape, data = value
        # The runtime takes the array's shape and its memory, of which packed values fill only the start.
        array = np.zeros(shape, f"u{max(len(data) // max(int(np.prod(shape)), 1), 1)}")
        array.reshape(-1).view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
        return self.ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, data_type)

    def close(self, key: int) -> None:
        self.sessions.pop(key, None)


def _stem(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider").lower()


def _listen(stream: IO[bytes], requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]]) -> None:
    """The end of the input means that the parent is gone, so this process ends too, even in the middle of a run."""
    try:
        while True:
            requests.put(pickle.load(stream))
    finally:
        os._exit(0)


def _take_standard_input() -> IO[bytes]:
    """Return a private copy of it, and leave the null device in its place.

    On Windows, NumPy before 2.6 probes descriptor 0 while it loads, and waits for any thread that is reading it
    (numpy#24290).
    """
    stream = os.fdopen(os.dup(0), "rb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return stream


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the runtime prints goes to the log.
    sys.stdout = sys.stderr
    requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(_take_standard_input(), requests), daemon=True).start()
    runtime = None
    broken = ""  # why ONNX Runtime does not import
    try:
        runtime = Runtime()
    except (ImportError, AttributeError) as error:
        broken = str(error)
    while True:
        method, arguments = requests.get()
        try:
            reply = ("done", getattr(runtime, method)(*arguments)) if runtime else ("broken", broken)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            reply = ("failed", str(error) or type(error).__name__)
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        del reply, arguments


if __name__ == "__main__":
    serve()
