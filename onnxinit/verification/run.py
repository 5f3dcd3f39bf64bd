"""Prove that a model is valid and runs, and tell its faults from its source's and from those of our made-up inputs."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from onnxinit.compare.outputs import Comparer
from onnxinit.errors import NAMES_SHOWN, CannotRunError, some
from onnxinit.results.runs import SKIPPED, Verification
from onnxinit.runtime.child import CrashError, OutOfMemoryError, OutOfTimeError
from onnxinit.runtime.inputs.maker import Arrays, Guess, InputMaker
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.runtime.limits import open_loops
from onnxinit.runtime.outputs import Outputs
from onnxinit.runtime.runner import Attempt, NoWeightsError, Runner
from onnxinit.runtime.session import MESSAGE_LENGTH
from onnxinit.storage.model import Model
from onnxinit.verification.advice import failure
from onnxinit.verification.reports import describe, mismatches

_OVER_BUDGET = (OutOfTimeError, OutOfMemoryError)
CPU_TOLERANCE = 1e-2  # between a device and the CPU: relative, and wide enough for float16


@dataclass
class Run:
    """A verification under way: the models, what is known so far, and the finite run if there was one."""

    subject: Runner  # the model that is verified
    source: Runner | None  # the one that it was made from
    maker: InputMaker
    verification: Verification = SKIPPED
    guess: Guess = field(default_factory=Guess)
    inputs: Arrays = field(default_factory=dict)
    outputs: Outputs = field(default_factory=dict)

    def warn(self, warning: str) -> None:
        self.verification = replace(self.verification, warnings=(*self.verification.warnings, warning))

    def doubt(self, reason: str) -> None:
        """Neither pass nor fail it."""
        self.verification = replace(self.verification, status="unverified", reason=f"{reason}.")

    def compare_with(self, expected: Outputs, reference: Runner) -> float:
        """Have the report on each output say how far it is from the reference's, and return the largest change."""
        differences = Comparer(reference.context.output_terms).compare(self.outputs, expected)
        self.verification = replace(self.verification, outputs=describe(self.outputs, expected, differences))
        return max((each.change for each in differences.values()), default=0)


def verify_output(subject: Runner, source: Runner, user: UserInputs, is_drawn: bool = False) -> Run:
    """Verify a model that we have made, and index and check it while the worker opens it."""
    from concurrent.futures import ThreadPoolExecutor  # It brings in logging.

    with ThreadPoolExecutor(1) as pool:
        maker = pool.submit(InputMaker, subject.context, user, is_drawn)
        complaint = pool.submit(checker_complaint, subject.model)
        subject.load()
    return _verify_checked(subject, source, maker.result(), complaint.result(), is_ours=True)


def verify_run(subject: Runner, source: Runner | None, maker: InputMaker) -> Run:
    """Verify a model from any tool."""
    return _verify_checked(subject, source, maker, checker_complaint(subject.model), is_ours=False)


def _verify_checked(
    subject: Runner, source: Runner | None, maker: InputMaker, complaint: str | None, is_ours: bool
) -> Run:
    """Raise if the subject is at fault. If that cannot be told, say why. Under `auto`, the CPU gets a second try."""
    if complaint and source and checker_complaint(source.model):
        complaint = None
    elif complaint and is_ours:  # Other tools write files that only it minds, such as unsorted ones.
        raise failure(f"onnx's checker rejects the model but not its source: {complaint}")
    sessions = subject.sessions
    sessions.may_never_stop = bool(open_loops(subject.context.graph))
    run = Run(subject, source, maker)
    _verify_on_device(run, complaint)
    if run.verification.status == "unverified" and sessions.device.is_optional:
        warning = f"It ran on the CPU, since on {sessions.device.name} it is not verified. {run.verification.reason}"
        sessions.move_to_cpu()
        run = Run(subject, source, maker)
        _verify_on_device(run, complaint)
        if run.outputs:
            run.warn(warning)
    return run


def checker_complaint(model: Model) -> str | None:
    try:
        onnx.checker.check_model(model.proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return " ".join(str(error).split())[:MESSAGE_LENGTH].rstrip(". ")
    return None


def _verify_on_device(run: Run, complaint: str | None) -> None:
    if error := run.subject.load():
        run.doubt(_why_not_loaded(error, run.source, complaint))
        return
    try:
        _find_finite_run(run)
    except CannotRunError as error:  # No inputs can be made up.
        run.doubt(f"It cannot be run: {error}")
    if run.outputs:
        _require_declared_outputs(run)
    if complaint:
        run.warn(f"onnx's checker objects, though ONNX Runtime does not: {complaint}.")
    if run.verification.device_nodes == 0:
        device = run.subject.sessions.device
        run.doubt(f"No node ran on {device.name}, which left them all to the CPU. Try another --device")


def _why_not_loaded(error: CannotRunError, source: Runner | None, complaint: str | None) -> str:
    """Raise if that is the model's fault."""
    if isinstance(error, NoWeightsError):
        return "It has no weights, so it cannot run. `onnxinit reinit` fills it"
    if source and not isinstance(error, _OVER_BUDGET) and not source.load():
        raise failure(f"ONNX Runtime loads the source but not the model: {error}")
    if complaint and not source and not re.search(r"[Oo]pset|IR version", str(error)):
        raise failure(f"the model is invalid: {complaint}")
    what = "it or its source" if source and not isinstance(error, _OVER_BUDGET) and not _is_weightless(source) else "it"
    return f"ONNX Runtime cannot load {what}: {error}. Try another --device or runtime"


def _is_weightless(runner: Runner) -> bool:
    return isinstance(runner.load(), NoWeightsError)


def _find_finite_run(run: Run) -> None:
    """Try one guess after another. A guess that fails the model and not its source is the model's fault."""
    reasons = []
    first_not_finite: Attempt | None = None
    for attempt in run.subject.try_guesses(run.maker, run.maker.guesses()):
        if attempt.error:
            reasons.append(_why_not_run(run, attempt))
            if _is_hopeless(run, attempt):
                run.doubt(f"{reasons[-1]}. {run.maker.advice()}")
                return
        elif not run.subject.not_finite(attempt.outputs):
            _accept(run, attempt)
            return
        elif run.source and run.source.finite_outputs(attempt.inputs, attempt.is_retry):
            from onnxinit.verification.not_finite import not_finite_error  # It brings in the probes.

            raise not_finite_error(run.subject, run.maker, attempt)
        elif not first_not_finite:
            first_not_finite = attempt
    if not first_not_finite:
        run.doubt(f"{reasons[0]}. {run.maker.advice()}")
    elif run.source and not run.source.load():
        run.doubt(f"Neither it nor its source gives finite outputs on these inputs. {run.maker.advice()}")
    else:
        from onnxinit.verification.not_finite import require_inputs_may_be_the_cause

        require_inputs_may_be_the_cause(run.subject, run.maker, first_not_finite)
        names = some(run.subject.not_finite(first_not_finite.outputs))
        run.doubt(f"Output {names} is not finite, which the made-up inputs may be the cause of. Pass --input")


def _accept(run: Run, attempt: Attempt) -> None:
    session = run.subject.session
    run.guess = attempt.guess._replace(is_trial=False)
    run.inputs = attempt.inputs
    run.outputs = attempt.outputs
    run.verification = Verification(
        status="verified",
        provider=session.provider,
        input_shapes={name: np.shape(value) for name, value in attempt.inputs.items()},
        outputs=describe(attempt.outputs),
        device_nodes=session.device_nodes,
        cpu_nodes=session.cpu_nodes,
    )


def _why_not_run(run: Run, attempt: Attempt) -> str:
    """Raise if the source runs on these inputs. A run that was only stopped says nothing, unless it was in a loop."""
    is_over_budget = isinstance(attempt.error, _OVER_BUDGET)
    loops = open_loops(run.subject.context.graph) if is_over_budget else []
    cause = str(attempt.error)
    advice = None
    if loops:
        cause = f"its {loops[0].op} {some(loop.name for loop in loops)} does not stop: {cause}"
        advice = "To have it stop, run `reinit` with --keep for the values that decide when"
    subject = "It does not run"
    if run.source and (loops or not is_over_budget):
        try:
            outputs = run.source.run(attempt.inputs, attempt.is_retry)
        except NoWeightsError:
            pass
        except CannotRunError:
            subject = "Like its source, it does not run"
        else:
            if not run.source.not_finite(outputs):
                raise failure(f"the source runs but the model does not: {cause}", advice) from attempt.error
    shapes = [f"{name}:{list(np.shape(value))}" for name, value in attempt.inputs.items()]
    if len(shapes) > NAMES_SHOWN:
        shapes = [*shapes[:NAMES_SHOWN], "..."]
    return f"{subject} on inputs of {' '.join(shapes)}: {cause}"


def _is_hopeless(run: Run, attempt: Attempt) -> bool:
    """Whether further guesses would only cost as much again."""
    if isinstance(attempt.error, _OVER_BUDGET):
        return not attempt.is_retry or run.subject.sessions.may_never_stop
    return isinstance(attempt.error, CrashError)


def _require_declared_outputs(run: Run) -> None:
    graph = run.subject.context.graph
    mismatch = next(mismatches(run.outputs, graph), None)
    if not mismatch:
        return
    if not run.source:
        raise failure(mismatch)
    theirs = run.source.finite_outputs(run.inputs)
    if not theirs:
        run.warn(f"The source cannot be compared, but {mismatch}.")
    elif any(mismatches(theirs, graph)):
        run.warn(f"As in the source, {mismatch}.")
    else:
        raise failure(mismatch)
