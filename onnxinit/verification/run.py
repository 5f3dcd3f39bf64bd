"""Prove that a model is valid and runs, and tell its faults from its source's and from those of our made-up inputs."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx

from onnxinit.errors import CannotRunError, OnnxInitError, some
from onnxinit.graph.nodes import Graph
from onnxinit.results import Signal, Verification
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.child import CrashError, OutOfMemoryError, OutOfTimeError
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.inputs.maker import Arrays, Guess, InputMaker
from onnxinit.runtime.limits import open_loops
from onnxinit.runtime.outputs import Outputs
from onnxinit.runtime.runner import Bench, NoWeightsError, Runner
from onnxinit.runtime.session import MESSAGE_LENGTH
from onnxinit.storage import recipe
from onnxinit.storage.model import Model
from onnxinit.verification.signal import EXPLODED_RMS, advice_for, measure_signal

_OVER_BUDGET = (OutOfTimeError, OutOfMemoryError)


@dataclass
class Run:
    """A verification, with the run behind it if there was one."""

    verification: Verification
    guess: Guess
    feeds: Arrays
    outputs: Outputs
    change: float | None = None  # from the outputs that it was compared with

    def warn(self, *warnings: str) -> None:
        self.verification = replace(self.verification, warnings=(*self.verification.warnings, *warnings))

    def doubt(self, reason: str) -> None:
        self.verification = replace(self.verification, status="unverified", reason=f"{reason}.")


def failure(problem: str, advice: str | None = None) -> OnnxInitError:
    return OnnxInitError(f"Verification failed: {problem}.{f' {advice}.' if advice else ''}")


def checker_complaint(model: Model) -> str | None:
    try:
        onnx.checker.check_model(model.proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return " ".join(str(error).split())[:MESSAGE_LENGTH].rstrip(". ")
    return None


def verify(subject: Runner, source: Runner | None, maker: InputMaker, is_ours: bool = True) -> Run:
    """Raise if the subject is at fault. If that cannot be told, say why. Under `auto`, the CPU gets a second try."""
    bench, complaint = subject.bench, checker_complaint(subject.model)
    if complaint and source and checker_complaint(source.model):
        complaint = None
    elif complaint and source and is_ours:  # Other tools write files that only it minds, such as unsorted ones.
        raise failure(f"onnx's checker rejects the model but not its source: {complaint}")
    bench.may_never_stop = bool(open_loops(maker.graph))
    run = _on_device(subject, source, maker, complaint)
    if run.verification.status == "unverified" and bench.device.is_optional:
        warning = f"It ran on the CPU, since on {bench.device.name} it is not verified. {run.verification.reason}"
        bench.move_to_cpu()
        run = _on_device(subject, source, maker, complaint)
        run.warn(*[warning] * bool(run.outputs))
    return run


def _on_device(subject: Runner, source: Runner | None, maker: InputMaker, complaint: str | None) -> Run:
    if error := subject.load_error:
        return _not_loaded(error, source, complaint)
    run = _first_good_run(subject, source, maker)
    if run.outputs and (misfits := list(measure.misfits(run.outputs, maker.graph))):
        theirs = source.attempt(run.feeds) if source else None
        if not source or (theirs and not any(measure.misfits(theirs, maker.graph))):
            raise failure(misfits[0])
        run.warn(f"{'As in the source,' if theirs else 'The source cannot be compared, but'} {misfits[0]}.")
    if complaint:
        run.warn(f"onnx's checker objects, though ONNX Runtime does not: {complaint}.")
    if run.verification.device_nodes == 0:
        run.doubt(f"No node ran on {subject.bench.device.name}, which left them all to the CPU. Try another --device")
    return run


def _not_loaded(error: CannotRunError, source: Runner | None, complaint: str | None) -> Run:
    if isinstance(error, NoWeightsError):
        return _unverified("It has no weights, so it cannot run. `onnxinit reinit` fills it")
    if source and not isinstance(error, _OVER_BUDGET) and not source.load_error:
        raise failure(f"ONNX Runtime loads the source but not the model: {error}")
    if complaint and not source and not re.search(r"[Oo]pset|IR version", str(error)):
        raise failure(f"the model is invalid: {complaint}")
    return _unverified(f"ONNX Runtime cannot load it: {error}. Try another --device or runtime, or --no-verify")


def _unverified(reason: str) -> Run:
    return Run(Verification("unverified", f"{reason}."), Guess(0), {}, {})


def _first_good_run(subject: Runner, source: Runner | None, maker: InputMaker) -> Run:
    reasons, not_finite = [], None
    for tries, guess in enumerate(maker.guesses()):
        try:
            feeds = maker.feeds(guess)
        except CannotRunError as error:
            return _unverified(f"It cannot be run: {error}")
        try:
            outputs = subject.run(feeds, tries > 0)
        except CannotRunError as error:
            reasons.append(_not_run(error, source, maker.graph, feeds, tries > 0))
            if isinstance(error, CrashError) or (
                isinstance(error, _OVER_BUDGET) and (not tries or open_loops(maker.graph))
            ):
                return _unverified(f"{reasons[-1]}. {maker.advice()}")
            continue
        if not (names := measure.not_finite(outputs)):
            return Run(_verified(subject, feeds, outputs), guess, feeds, outputs)
        not_finite = not_finite or (names, guess)
        if source and source.attempt(feeds, tries > 0):
            raise _not_finite(names, maker, _signal(maker, guess))
    if not_finite:
        return _never_finite(*not_finite, subject, source, maker)
    return _unverified(f"{reasons[0]}. {maker.advice()}")


def _verified(subject: Runner, feeds: Arrays, outputs: Outputs) -> Verification:
    session, shapes = subject.session, {name: np.shape(value) for name, value in feeds.items()}
    nodes = {"device_nodes": session.device_nodes, "cpu_nodes": session.cpu_nodes}
    return Verification("verified", None, session.provider, shapes, measure.describe(outputs), **nodes)  # type: ignore[arg-type]


def _not_run(error: CannotRunError, source: Runner | None, graph: Graph, feeds: Arrays, is_retry: bool) -> str:
    """Raise if the source runs on these inputs, and otherwise return what went wrong."""
    cause, loops = str(error), open_loops(graph) if isinstance(error, _OVER_BUDGET) else []
    if loops:
        cause = f"its {loops[0].op} {some(loop.name for loop in loops)} does not stop: {error}"
    if source and (loops or not isinstance(error, _OVER_BUDGET)) and source.attempt(feeds, is_retry):
        advice = "To have it stop, --keep the values that decide when, or pass --no-verify" if loops else None
        raise failure(f"the source runs but the model does not: {cause}", advice) from error
    shapes = [f"{name}:{list(np.shape(value))}" for name, value in feeds.items()]
    return f"It does not run on inputs of {' '.join(shapes[:3] + ['...'] * (len(shapes) > 3))}: {cause}"


def _never_finite(names: list[str], guess: Guess, subject: Runner, source: Runner | None, maker: InputMaker) -> Run:
    """With no source to compare, it is the model's fault only if our inputs cannot be the cause."""
    if source and not source.load_error:
        return _unverified(f"Neither it nor its source gives finite outputs on these inputs. {maker.advice()}")
    graph, signal = maker.graph, _signal(maker, guess)
    if broken := _holding_nan(graph):
        raise failure(f"output {some(names)} is not finite, since {broken!r} holds NaN", "Export the model again")
    if not (device := subject.bench.device).is_cpu:
        with Bench(CPU) as bench:
            if bench.runner(subject.model).attempt(maker.feeds(guess)):
                problem = f"output {some(names)} is not finite on {device.name}, and is on the CPU"
                raise failure(problem, "`verify --device cpu` names a float16 overflow if that is the cause")
    if all(feed.name in maker.given.values for feed in graph.inputs) or _has_large_layer(signal):
        raise _not_finite(names, maker, signal)
    return _unverified(
        f"Output {some(names)} is not finite, which the made-up inputs may be the cause of. Pass --input"
    )


def _holding_nan(graph: Graph) -> str | None:
    """A lone NaN may be a marker, as an imputer's is."""
    floats = (stored for stored, *_ in graph.holdings if stored.is_float and stored.size > 1)
    return next((stored.name for stored in floats if any(np.isnan(slab).any() for slab in stored.slabs())), None)


def _signal(maker: InputMaker, guess: Guess) -> Signal | None:
    with suppress(CannotRunError):
        return measure_signal(maker, [guess], CPU, count_dead=False)
    return None


def _has_large_layer(signal: Signal | None) -> bool:
    peaks = (layer.peak for layer in signal.layers) if signal else ()
    return any(peak is not None and EXPLODED_RMS < peak <= math.inf for peak in peaks)


def _not_finite(names: list[str], maker: InputMaker, signal: Signal | None) -> OnnxInitError:
    proto, where = maker.graph.model.proto, signal and (signal.overflows_at or signal.explodes_at)
    at_fault, advice = f". The signal first goes out of range at {where!r}" if where else "", advice_for(proto)
    if signal and not any(layer.peak is not None and EXPLODED_RMS < layer.peak < math.inf for layer in signal.layers):
        at_fault += ". No layer is large before that, so it may divide 0 by 0 or overflow in an Exp"
        advice = "Try `reinit --calibrate`, or --jitter 0.01" if recipe.is_fresh(proto) else advice
    return failure(f"output {some(names)} is not finite{at_fault}", advice)
