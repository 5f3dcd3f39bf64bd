"""The models that one command runs, on one device."""

from contextlib import ExitStack, suppress

import numpy as np

from onnxinit.errors import CannotRunError
from onnxinit.graph.index import index
from onnxinit.graph.nodes import Graph
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.devices import CPU, Device
from onnxinit.runtime.inputs.maker import Arrays
from onnxinit.runtime.outputs import Outputs
from onnxinit.runtime.session import Session, session_for
from onnxinit.storage.model import Model
from onnxinit.storage.payloads import Absent
from onnxinit.storage.tensors import dtype_of, tensors


class NoWeightsError(CannotRunError):
    pass


class Bench(ExitStack):
    """Closes its sessions when it ends. Off the CPU it holds one at a time, since two may not fit."""

    def __init__(self, device: Device, light: bool = True) -> None:
        super().__init__()
        self.device, self.light = device, light
        self.may_never_stop = False  # set from the graph, before the first run
        self._runners: list[Runner] = []
        self.callback(self.release)

    def runner(self, model: Model) -> "Runner":
        self._runners.append(Runner(model, self))
        return self._runners[-1]

    def release(self) -> None:
        for runner in self._runners:
            runner.close()

    def move_to_cpu(self) -> None:
        self.release()
        self.device = CPU
        for runner in self._runners:
            runner.error = None


class Runner:
    """A model and its session, which is opened when needed. ONNX Runtime reads a file by itself."""

    def __init__(self, model: Model, bench: Bench) -> None:
        self.model, self.bench = model, bench
        self.error: CannotRunError | None = None
        self._session: Session | None = None
        self._stack = ExitStack()

    @property
    def load_error(self) -> CannotRunError | None:
        if not self._session and not self.error:
            try:
                self._session = self._open()
            except CannotRunError as error:
                self.error = error
        return self.error

    def indexed(self) -> Graph:
        """Index the model while the worker opens it."""
        from concurrent.futures import ThreadPoolExecutor  # It brings in logging.

        with ThreadPoolExecutor(1) as pool:
            graph = pool.submit(index, self.model)
            _ = self.load_error
            return graph.result()

    def _open(self) -> Session:
        model, bench = self.model, self.bench
        if model.absent_bytes and any(isinstance(model.payload(tensor), Absent) for tensor in tensors(model.proto)):
            raise NoWeightsError("it has no weights")
        if not bench.device.is_cpu:
            bench.release()
        return self._stack.enter_context(session_for(model, bench.device, bench.light, from_file=True))

    @property
    def session(self) -> Session:
        if error := self.load_error:
            raise error
        assert self._session
        return self._session

    def run(self, feeds: Arrays, is_retry: bool = False) -> Outputs:
        return self.session.run(as_inputs_of(self.model, feeds), is_retry, self.bench.may_never_stop)

    def attempt(self, feeds: Arrays, is_retry: bool = False) -> Outputs | None:
        """Return the outputs, if it runs and they are finite."""
        with suppress(CannotRunError):
            if not measure.not_finite(outputs := self.run(feeds, is_retry)):
                return outputs
        return None

    def close(self) -> None:
        self._session = None
        self._stack.close()


def as_inputs_of(model: Model, feeds: Arrays) -> Arrays:
    """Floats are cast to this model's types, so that a float16 copy takes its source's inputs."""
    types = {info.name: info.type.tensor_type.elem_type for info in model.proto.graph.input}
    cast = dict(feeds)
    for name, value in feeds.items():
        if isinstance(value, np.ndarray) and "float" in value.dtype.name and types.get(name):
            cast[name] = value.astype(dtype_of(types[name]), copy=False)
    return cast
