"""Prove that a model is valid and runs, and tell its faults from those that its source has too."""

import math
import re
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx

from onnxinit.errors import CannotRunError, OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph
from onnxinit.ops.facts import Trait
from onnxinit.records import Verification
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.feeds import Feeder, Feeds, Guess
from onnxinit.runtime.given import dtype
from onnxinit.runtime.outputs import Outputs
from onnxinit.runtime.session import MESSAGE_LENGTH, Session, session_for, unseeded_nodes
from onnxinit.runtime.signal import EXPLODED_RMS, VANISHED_RMS, measure_signal
from onnxinit.storage.model import Model
from onnxinit.storage.sources import Absent
from onnxinit.storage.tensors import tensors

CALIBRATE = "`reinit --calibrate` scales each layer to fit"
INDEPENDENT = 1e-3  # outputs that move less than this between two unrelated inputs ignore them
NO_WEIGHTS = "it has no weights"
_BY_HAND = "Pass --input-shape or --input"


class Runner:
    """A model and its session, which is opened when first needed. ONNX Runtime reads a file by itself."""

    def __init__(self, model: Model, gpu: int | None, stack: ExitStack) -> None:
        self.model, self.gpu, self.stack = model, gpu, stack

    @cached_property
    def _opened(self) -> Session | str:
        if any(isinstance(self.model.source(tensor), Absent) for tensor in tensors(self.model.proto)):
            return NO_WEIGHTS
        try:
            if self.model.path and not unseeded_nodes(self.model.proto):
                return self.stack.enter_context(closing(Session(self.model.path, self.gpu)))
            return self.stack.enter_context(session_for(self.model.copy(), self.gpu))
        except CannotRunError as error:
            return str(error)

    @property
    def load_error(self) -> str | None:
        return self._opened if isinstance(self._opened, str) else None

    @property
    def session(self) -> Session:
        if isinstance(self._opened, str):
            raise CannotRunError(self._opened)
        return self._opened

    def attempt(self, feeds: Feeds) -> Outputs | None:
        """Return the outputs, if it runs and they are finite."""
        with suppress(CannotRunError):
            if not measure.not_finite(outputs := self.session.run(feeds)):
                return outputs
        return None


@dataclass
class Run:
    """A verification, with the run behind it if there was one."""

    verification: Verification
    guess: Guess
    feeds: Feeds
    outputs: Outputs

    def warn(self, *warnings: str) -> None:
        self.verification = replace(self.verification, warnings=(*self.verification.warnings, *warnings))


def failure(problem: str) -> OnnxInitError:
    return OnnxInitError(f"Verification failed: {problem}.")


def checker_complaint(model: Model) -> str | None:
    try:
        onnx.checker.check_model(model.proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return " ".join(str(error).split())[:MESSAGE_LENGTH].rstrip(". ")
    return None


def verify(subject: Runner, source: Runner | None, feeder: Feeder) -> Run:
    """Raise if the subject is at fault. If it cannot be told, because the source does no better, say so."""
    complaint = checker_complaint(subject.model)
    if complaint and source and not checker_complaint(source.model):
        raise failure(f"onnx's checker rejects the model but not its source: {complaint}")
    if subject.load_error == NO_WEIGHTS:
        return _unverified("It has no weights, so it cannot run. `onnxinit reinit` fills it")
    if problem := subject.load_error:
        if source and not source.load_error:
            raise failure(f"ONNX Runtime loads the source but not the model: {problem}")
        if complaint and not source and not re.search(r"[Oo]pset|IR version", problem):
            raise failure(f"the model is invalid: {complaint}")
        return _unverified(f"ONNX Runtime cannot load it: {problem}. Try another --device or runtime, or --no-verify")
    run = _first_good_run(subject, source, feeder)
    if run.outputs and (misfits := list(measure.misfits(run.outputs, feeder.graph))):
        theirs = source.attempt(run.feeds) if source else None
        if not source or (theirs and not any(measure.misfits(theirs, feeder.graph))):
            raise failure(misfits[0])
        run.warn(f"{'As in the source,' if theirs else 'The source cannot be compared, but'} {misfits[0]}.")
    if complaint and not source:
        run.warn(f"onnx's checker objects, though ONNX Runtime does not: {complaint}.")
    return run


def _unverified(reason: str) -> Run:
    return Run(Verification("unverified", f"{reason}."), Guess(0), {}, {})


def _first_good_run(subject: Runner, source: Runner | None, feeder: Feeder) -> Run:
    reasons, not_finite = [], None
    for guess in feeder.guesses():
        try:
            feeds = feeder.feeds(guess)
        except CannotRunError as error:
            return _unverified(f"It cannot be run: {error}")
        try:
            outputs = subject.session.run(feeds)
        except CannotRunError as error:
            if source and source.attempt(feeds):
                raise failure(f"the source runs but the model does not: {error}") from error
            reasons.append(f"It does not run on inputs of {_spelled(feeds)}: {error}")
            continue
        if not (names := measure.not_finite(outputs)):
            shapes = {name: np.shape(value) for name, value in feeds.items()}
            found = Verification("verified", None, subject.session.provider, shapes, measure.describe(outputs))
            return Run(found, guess, feeds, outputs)
        not_finite = not_finite or (names, guess)
        if source and source.attempt(feeds):
            raise _not_finite(names, feeder, guess)
    if not_finite and (not source or source.load_error):
        raise _not_finite(not_finite[0], feeder, not_finite[1])
    if not_finite:
        return _unverified(f"Neither it nor its source gives finite outputs on these inputs. {_BY_HAND}")
    return _unverified(f"{reasons[0]}. {_BY_HAND}")


def _spelled(feeds: Feeds) -> str:
    shapes = [f"{name}:{list(np.shape(value))}" for name, value in feeds.items()]
    return " ".join(shapes[:3] + ["..."] * (len(shapes) > 3))


def _not_finite(names: list[str], feeder: Feeder, guess: Guess) -> OnnxInitError:
    where, advice = None, CALIBRATE
    with suppress(CannotRunError):
        signal = measure_signal(feeder, [guess], None, count_dead=False)
        where = signal.overflows_at or signal.explodes_at
        if not any(layer.peak is not None and EXPLODED_RMS < layer.peak < math.inf for layer in signal.layers):
            advice = "No layer is large before that, so it may divide 0 by 0 or overflow in an Exp. "
            advice += "Try `reinit --jitter 0.01`, or a smaller --magnitude"
    at_fault = f" The signal first goes out of range at {where!r}." if where else ""
    return failure(f"output {some(names)} is not finite.{at_fault} {advice}")


def half_overflow(feeder: Feeder, run: Run) -> str | None:
    """The CPU computes much of float16 in float32, which hides an overflow that a GPU would hit."""
    graph = feeder.graph
    has_half = any(holding.stored.data_type == onnx.TensorProto.FLOAT16 for holding in graph.holdings)
    if not run.outputs or not (has_half or any(dtype(feed) == np.float16 for feed in graph.feeds)):
        return None
    try:
        where = measure_signal(feeder, [run.guess], None, count_dead=False).overflows_at
    except CannotRunError as error:
        run.warn(f"The activations could not be checked for float16 overflow: {error}.")
        return None
    return where and f"the activations leave float16's range at {where!r}, which gives NaN on a GPU. {CALIBRATE}"


def judge_health(subject: Runner, feeder: Feeder, run: Run) -> None:
    """Fail on a hidden overflow, and warn of outputs that are finite and useless."""
    if problem := half_overflow(feeder, run):
        raise failure(problem)
    sizes = {
        name: measure.rms(values)
        for name, output in run.outputs.items()
        if (values := measure.numbers(output)) is not None
    }
    if not sizes or not any(map(walks.has_weight, feeder.graph.nodes)):
        return
    name = max(sizes, key=sizes.__getitem__)
    if sizes[name] > EXPLODED_RMS:
        run.warn(f"Output {name!r} has exploded, to an RMS of {sizes[name]:.2g}. {CALIBRATE}.")
    elif sizes[name] < VANISHED_RMS and not _is_softmax(feeder.graph, name):
        run.warn(f"Output {name!r} has vanished, to an RMS of {sizes[name]:.2g}. {CALIBRATE}.")
    else:
        feeds = feeder.feeds(run.guess._replace(seed=run.guess.seed + 1))
        differ = any(not np.array_equal(value, run.feeds[key]) for key, value in feeds.items())
        if differ and (other := subject.attempt(feeds)) and measure.largest_change(other, run.outputs) < INDEPENDENT:
            run.warn(f"The outputs hardly depend on the input. {CALIBRATE}.")


def _is_softmax(graph: Graph, name: str) -> bool:
    makers = (walks.maker(value) for value in graph.main.outputs if value.name == name)
    return any(node and node.has(Trait.SOFTMAX) and node.facts.bound for node in makers)
