"""The models that one command runs on one device, each with a session that is opened when needed."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np

from onnxinit.errors import CannotRunError
from onnxinit.runtime.child import OutOfTimeError
from onnxinit.runtime.devices import CPU, Device
from onnxinit.runtime.inputs.maker import Arrays, Guess, InputMaker
from onnxinit.runtime.inputs.user import cast_to
from onnxinit.runtime.outputs import Outputs, not_finite
from onnxinit.runtime.seeds import random_nodes, with_seeds
from onnxinit.runtime.session import Session, session_for
from onnxinit.storage.model import Model
from onnxinit.storage.payloads import Absent
from onnxinit.storage.tensors import dtype_of, tensors
from onnxinit.structure.context import Context

LONG_OUTPUT = 32_000  # values along one axis: two seconds of sound, which is what a sentence of usual length gives


class NoWeightsError(CannotRunError):
    """The model is stripped, or came without its data file."""


class Attempt(NamedTuple):
    """A run on guessed inputs. It has outputs or an error."""

    guess: Guess
    inputs: Arrays
    is_retry: bool  # so it had a small budget
    outputs: Outputs
    error: CannotRunError | None


class Sessions(ExitStack):
    """Closes its runners' sessions when it ends. Off the CPU it holds one at a time, since two may not fit."""

    def __init__(self, device: Device, light: bool = True, threads: int | None = None) -> None:
        """`light` and `threads` are as for `session_for`."""
        super().__init__()
        self.device = device
        self.light = light
        self.threads = threads
        self.may_never_stop = False  # set from the graph, before the first run
        self.holds_several = False  # off the CPU too, for models that take many turns
        self._runners: list[Runner] = []
        self.callback(self.release)

    def runner(self, context: Context) -> Runner:
        runner = Runner(context, self)
        self._runners.append(runner)
        return runner

    def release(self) -> None:
        """Close every session. The next run opens its own again."""
        for runner in self._runners:
            runner.close()

    def move_to_cpu(self) -> None:
        self.release()
        self.device = CPU
        for runner in self._runners:
            runner.forget_load_error()


class Runner:
    """Runs one model. If that has a file, ONNX Runtime reads it by itself."""

    def __init__(self, context: Context, sessions: Sessions) -> None:
        self.context = context
        self.model = context.model
        self.sessions = sessions
        self._load_error: CannotRunError | None = None
        self._session: Session | None = None
        self._stack = ExitStack()

    def load(self) -> CannotRunError | None:
        """Open its session, or return why that fails."""
        if not self._session and not self._load_error:
            try:
                self._session = self._open()
            except CannotRunError as error:
                self._load_error = error
        return self._load_error

    def forget_load_error(self) -> None:
        self._load_error = None

    def _open(self) -> Session:
        if _lacks_values(self.model):
            raise NoWeightsError("it has no weights. `onnxinit reinit` fills it")
        shared = self.sessions
        if not shared.device.is_cpu and not shared.holds_several:
            shared.release()
        model = with_seeds(self.model)
        session = session_for(model, shared.device, shared.light, from_file=True, threads=shared.threads)
        return self._stack.enter_context(session)

    @property
    def session(self) -> Session:
        if error := self.load():
            raise error
        assert self._session
        return self._session

    def run(self, inputs: Arrays, is_retry: bool = False) -> Outputs:
        return self.session.run(as_inputs_of(self.model, inputs), is_retry, self.sessions.may_never_stop)

    def finite_outputs(self, inputs: Arrays, is_retry: bool = False) -> Outputs | None:
        """Return the outputs, if it runs and they are finite."""
        with suppress(CannotRunError):
            outputs = self.run(inputs, is_retry)
            if not self.not_finite(outputs):
                return outputs
        return None

    def not_finite(self, outputs: Outputs) -> list[str]:
        return not_finite(outputs, self.context)

    def restart_random_operators(self) -> None:
        """Have the next run draw what the first one did."""
        if random_nodes(self.model.proto):
            self.close()

    def try_guesses(self, maker: InputMaker, guesses: Iterable[Guess], safe_size: int = 0) -> Iterator[Attempt]:
        """Run it on one guess after another, for as long as the caller asks and a loop has not run out of time.

        Each guess after the first gets a small budget, unless its size is within `safe_size`.
        """
        is_first = True
        for guess in guesses:
            inputs = maker.make(guess)
            is_retry = not is_first and guess.size > safe_size
            try:
                attempt = Attempt(guess, inputs, is_retry, self.run(inputs, is_retry), None)
            except CannotRunError as error:
                attempt = Attempt(guess, inputs, is_retry, {}, error)
            if guess.is_trial and not _is_long(attempt.outputs):
                continue
            is_first = False
            yield attempt
            if isinstance(attempt.error, OutOfTimeError) and self.sessions.may_never_stop:
                return

    def close(self) -> None:
        self._session = None
        self._stack.close()


def _is_long(outputs: Outputs) -> bool:
    return any(isinstance(each, np.ndarray) and max(each.shape, default=0) >= LONG_OUTPUT for each in outputs.values())


def _lacks_values(model: Model) -> bool:
    """One that came without values may have been filled since."""
    if not model.absent_bytes:
        return False
    return any(isinstance(model.payload(tensor), Absent) for tensor in tensors(model.proto))


def as_inputs_of(model: Model, inputs: Arrays) -> Arrays:
    """Numbers are cast to this model's types, so that a copy in float16 or int32 takes its source's inputs."""
    types = {info.name: info.type.tensor_type.elem_type for info in model.proto.graph.input}
    fitted = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray) and types.get(name) and value.dtype != dtype_of(types[name]):
            cast = cast_to(value, dtype_of(types[name]))
            fitted[name] = value if cast is None else cast
    return fitted
