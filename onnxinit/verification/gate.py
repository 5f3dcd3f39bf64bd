"""The gate of `--tolerance` and `--agreement`: run two models on every trial, and hold each output to the limits."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxinit.compare.outputs import Comparer
from onnxinit.compare.terms import Difference, is_float
from onnxinit.errors import CannotRunError, some
from onnxinit.options import CheckOptions
from onnxinit.results.checks import SampleReport
from onnxinit.runtime.inputs.maker import Arrays
from onnxinit.runtime.outputs import Outputs, shape_of_output
from onnxinit.runtime.runner import Runner
from onnxinit.storage.write import Progress
from onnxinit.verification.advice import failure
from onnxinit.verification.culprit import Side, find_culprit
from onnxinit.verification.reports import describe
from onnxinit.verification.run import Run
from onnxinit.verification.trials import Trial, untaken_branches

EXAMPLES = 16  # The first samples give each output its usual size,
EXAMPLE_BYTES = 32 << 20  # unless they are so large that fewer do.
UNMOVED = 0.1  # A source that moves less between made-up inputs has seen nothing in them.
TOLD_APART = 4  # A pass then means something if the model is so many times nearer to its source than that.


class _Answers(NamedTuple):
    trial: Trial
    outputs: Outputs
    expected: Outputs


class Gate:
    """It holds a few samples at most, and one number for each of the others."""

    def __init__(self, run: Run, reference: Runner | None) -> None:
        """The reference is the source, or the same model on the CPU. Without one, each sample need only run."""
        self._run = run
        self._reference = reference
        self._ours = Side(run.subject.context, run.subject.sessions.device)
        self._theirs = Side(reference.context, reference.sessions.device) if reference else None
        self._other = "the source" if reference is run.source else "its run on the CPU"
        self._others = "the source's" if reference is run.source else "that on the CPU"  # said of an output
        self._comparer: Comparer | None = None
        self._waiting: list[_Answers] = []  # for the comparer, which needs examples
        self._totals: dict[str, Difference] = {}  # by output
        self._worst_of_output: dict[str, tuple[float, str]] = {}  # the change, and the words for where it was
        self._changes: list[float] = []  # of each sample
        self._worst: tuple[float, _Answers] | None = None
        self._loudest: tuple[float, Trial] | None = None
        self._ran: list[Trial] = []  # if they are made up
        self._count = 0
        self._unchecked: dict[str, str] = {}  # why the reference has no answer, by the trial's name
        self._source_moves = math.inf  # between plain made-up inputs
        self._source_has_one_answer = False  # to all of them
        self._has_values = False

    def run_all(self, trials: Iterable[Trial], progress: Progress | None, total: int) -> None:
        for runner in filter(None, (self._run.subject, self._reference)):
            runner.restart_random_operators()
        for done, trial in enumerate(trials, 1):
            self._try(trial)
            if progress:
                progress(done, max(done, total))
        self._compare_waiting()
        if self._worst:
            _, (_, outputs, expected) = self._worst
            reports = describe(outputs, expected, self._totals)
            self._run.verification = replace(self._run.verification, outputs=reports)

    def _try(self, trial: Trial) -> None:
        """Both models run on every trial, so that their random operators stay in step."""
        inputs = trial.maker.make(trial.guess)
        outputs, problem = _answer(self._run.subject, inputs)
        expected, their_problem = _answer(self._reference, inputs) if self._reference else ({}, None)
        if their_problem:
            self._unchecked.setdefault(trial.name, their_problem)
            return
        if problem:
            theirs = f", where {self._other} is sound" if self._reference else ""
            raise failure(f"on {trial.name}, it {problem}{theirs}")
        self._count += 1
        if not trial.is_given:
            self._ran.append(trial)
        peak = _peak(inputs)
        if not self._loudest or peak > self._loudest[0]:
            self._loudest = (peak, trial)
        if self._reference:
            self._waiting.append(_Answers(trial, outputs, expected))
            if self._comparer or len(self._waiting) == EXAMPLES or _bytes(self._waiting) > EXAMPLE_BYTES:
                self._compare_waiting()

    def _compare_waiting(self) -> None:
        if not self._reference or not self._waiting:
            return
        terms = self._reference.context.output_terms
        if not self._comparer:
            plain = [each.expected for each in self._waiting if each.trial.is_plain]
            self._comparer = Comparer(terms, plain)
            if self._ran and len(plain) > 1:
                moves = [each for other in plain[1:] for each in Comparer(terms).compare(other, plain[0]).values()]
                self._source_moves = max((each.change for each in moves), default=0)
                self._source_has_one_answer = all(each.agreeing.ratio in (None, 1) for each in moves)
        for answers in self._waiting:
            self._add(answers, self._comparer.compare(answers.outputs, answers.expected))
        self._waiting.clear()

    def _add(self, answers: _Answers, differences: dict[str, Difference]) -> None:
        for name, difference in differences.items():
            self._totals[name] = self._totals.get(name, Difference()).plus(difference)
            rank = difference.distance + difference.change  # Of equal changes, the one in floats fails a gate first.
            if name not in self._worst_of_output or rank > self._worst_of_output[name][0]:
                self._worst_of_output[name] = (rank, _where(name, answers))
        change = max((each.change for each in differences.values()), default=0)
        self._changes.append(change)
        self._has_values = self._has_values or any(0 not in shape_of_output(each) for each in answers.expected.values())
        if not self._worst or change > self._worst[0]:
            self._worst = (change, answers)

    def telling_trials(self) -> list[Trial]:
        """Those on which float16 is likeliest to overflow: the one with the largest input, and the one furthest off."""
        trials = [self._loudest[1]] if self._loudest else []
        if self._worst and self._worst[1].trial not in trials:
            trials.append(self._worst[1].trial)
        return trials

    def report(self) -> SampleReport:
        untried = []
        if self._ran and self._reference:
            names = {trial.name for trial in self._ran}
            untried = [name for name in self._unchecked if name not in names]
            untried += untaken_branches(self._reference.context, self._run.maker, [each.guess for each in self._ran])
        found = SampleReport(self._count, are_made_up=bool(self._ran), untried=tuple(untried))
        if not self._worst:
            return found
        change, answers = self._worst
        median = statistics.median_low(self._changes)
        return replace(found, median_change=median, worst=answers.trial.name, worst_change=change)

    def require(self, checks: CheckOptions, report: SampleReport) -> None:
        """Raise if a limit is missed. What could not be checked makes the run unverified."""
        if checks.tolerance is not None:
            self._require_tolerance(checks.tolerance)
        if checks.agreement is not None:
            self._require_agreement(checks.agreement)
        if self._unchecked and not report.are_made_up:
            name, problem = next(iter(self._unchecked.items()))
            unchecked = f"{len(self._unchecked)} of {len(self._unchecked) + self._count} samples were not checked"
            self._run.doubt(f"It runs, but on {name} {self._other} {problem}, so {unchecked}")
        elif checks.gate():
            self._warn_of_little_shown(checks.tolerance, report)

    def _require_tolerance(self, tolerance: float) -> None:
        name = max(self._totals, key=lambda name: self._totals[name].change, default=None)
        if name is None or self._totals[name].change <= tolerance:
            return
        total = self._totals[name]
        where = self._worst_of_output[name][1]
        if total.change == math.inf:
            raise failure(f"output {name!r} cannot be compared with {self._others} {where}")
        if total.distance > tolerance:
            found = f"output {name!r} is {total.distance:.3g} away from {self._others} {where}"
        else:
            found = f"a share of {total.change:.3g} of output {name!r} differs from {self._others}, most {where}"
        raise failure(f"{found}, past the tolerance of {tolerance:g}", self._blame())

    def _blame(self) -> str | None:
        if not self._worst or not self._theirs:
            return None
        change, answers = self._worst
        layer = find_culprit(self._ours, self._theirs, answers.trial, change)
        return f"The error starts at {layer!r}, or between it and the layer before" if layer else None

    def _require_agreement(self, least: float) -> None:
        for name, total in self._totals.items():
            if total.change == math.inf:
                raise failure(
                    f"output {name!r} cannot be compared with {self._others} {self._worst_of_output[name][1]}"
                )
        shares = {name: share for name, total in self._totals.items() if (share := total.agreeing.ratio) is not None}
        if not shares:
            self._run.doubt("It runs, but no output holds classes or detections to agree on. Pass --tolerance instead")
            return
        name = min(shares, key=lambda name: shares[name])
        if shares[name] < least:
            agreeing = f"{shares[name]:.4g} of its {self._totals[name].task}"
            raise failure(f"output {name!r} agrees with {self._other} on {agreeing}, under the agreement of {least:g}")
        if self._source_has_one_answer and max(self._changes) > UNMOVED:  # A model that ignores its input agrees too.
            self._run.doubt(
                f"It agrees, but {self._other} gives the same answer to every made-up input. Pass real ones to --input"
            )

    def _warn_of_little_shown(self, tolerance: float | None, report: SampleReport) -> None:
        if report.untried:
            self._run.warn(f"Made-up inputs left untried: {'; '.join(report.untried)}. Pass a real --input for that.")
        worst = report.worst_change or 0
        if not self._has_values:
            self._run.warn("It passes, but that shows little: every output is empty. Pass another --input.")
        elif tolerance is not None and self._source_moves < min(UNMOVED, tolerance, TOLD_APART * worst):
            self._run.warn(
                f"It is within the tolerance, but that shows little: the source moves by only {self._source_moves:.2g} "
                "between made-up inputs. Pass a real --input."
            )


def _answer(runner: Runner, inputs: Arrays) -> tuple[Outputs, str | None]:
    """Return its outputs, and what is wrong if there are none or they are not finite."""
    try:
        outputs = runner.run(inputs)
    except CannotRunError as error:
        return {}, f"does not run ({error})"
    names = runner.not_finite(outputs)
    return outputs, f"gives an output {some(names)} that is not finite" if names else None


def _where(name: str, answers: _Answers) -> str:
    where = f"on {answers.trial.name}"
    if name not in answers.outputs:
        return f"{where}, since it lacks an output of that name"
    ours, theirs = (list(shape_of_output(outputs[name])) for outputs in (answers.outputs, answers.expected))
    if ours != theirs:
        return f"{where}, where its shape is {ours} and not {theirs}"
    expected = answers.expected[name]
    is_blank = isinstance(expected, np.ndarray) and is_float(expected) and not expected.any()
    return f"{where}, where that is all zero" if is_blank else where


def _peak(inputs: Arrays) -> float:
    floats = (value for value in inputs.values() if isinstance(value, np.ndarray) and value.dtype.kind == "f")
    return max((float(max(value.max(), -value.min())) for value in floats if value.size), default=0)


def _bytes(waiting: list[_Answers]) -> int:
    return sum(getattr(output, "nbytes", 0) for each in waiting for output in each.expected.values())
