"""Find out why a run gave NaN or an infinity."""

import math
from contextlib import suppress

import numpy as np

from onnxinit.errors import CannotRunError, OnnxInitError, some
from onnxinit.graph.nodes import Graph
from onnxinit.results.signals import Signal
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.runner import Attempt, Runner, Sessions
from onnxinit.storage import recipe
from onnxinit.verification.advice import advice_for, failure
from onnxinit.verification.signal import EXPLODED_RMS, measure_signal


def not_finite_error(subject: Runner, maker: InputMaker, attempt: Attempt) -> OnnxInitError:
    """For a model that is known to be at fault."""
    return _error(subject, attempt, _signal(subject, maker, attempt))


def require_inputs_may_be_the_cause(subject: Runner, maker: InputMaker, attempt: Attempt) -> None:
    """With no source to compare, raise if our made-up inputs cannot be the cause."""
    names = some(subject.not_finite(attempt.outputs))
    if broken := _tensor_with_nan(subject.context.graph):
        raise failure(f"output {names} is not finite, since {broken!r} holds NaN", "Export the model again")
    device = subject.sessions.device
    if not device.is_cpu:
        with Sessions(CPU) as sessions:
            if sessions.runner(subject.context).finite_outputs(attempt.inputs):
                problem = f"output {names} is not finite on {device.name}, and is on the CPU"
                raise failure(problem, "`verify --device cpu` names a float16 overflow if that is the cause")
    signal = _signal(subject, maker, attempt)
    if not maker.makes_up_values or _large_peaks(signal):
        raise _error(subject, attempt, signal)


def _tensor_with_nan(graph: Graph) -> str | None:
    """A lone NaN may be a marker, as an imputer's is."""
    for stored, *_ in graph.holdings:
        if stored.is_float and stored.size > 1 and any(np.isnan(slab).any() for slab in stored.slabs()):
            return stored.name
    return None


def _signal(subject: Runner, maker: InputMaker, attempt: Attempt) -> Signal | None:
    with suppress(CannotRunError):
        return measure_signal(subject.context, maker, [attempt.guess._replace(is_trial=False)], CPU, count_dead=False)
    return None


def _large_peaks(signal: Signal | None) -> list[float]:
    layers = signal.layers if signal else ()
    return [layer.peak for layer in layers if layer.peak is not None and layer.peak > EXPLODED_RMS]


def _error(subject: Runner, attempt: Attempt, signal: Signal | None) -> OnnxInitError:
    proto = subject.model.proto
    problem = f"output {some(subject.not_finite(attempt.outputs))} is not finite"
    advice = advice_for(proto)
    if signal and (layer := signal.overflows_at or signal.explodes_at):
        problem += f". The signal first goes out of range at {layer!r}"
    if signal and not any(map(math.isfinite, _large_peaks(signal))):
        problem += ". No layer is large before that, so it may divide 0 by 0 or overflow in an Exp"
        if recipe.is_fresh(proto):
            advice = "Try `reinit --calibrate`, or --jitter 0.01"
    return failure(problem, advice)
