"""Run a check on a case, and tell the fault that is wanted from any other failure."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from onnxinit.errors import OnnxInitError
from onnxinit.graph.nodes import Graph
from onnxinit.reduction.case import Case, declared_axes, trivial_case
from onnxinit.storage.scratch import scratch_folder

_TOKEN = re.compile(r"[\w./\\:-]*\w")


class Failure(NamedTuple):
    """What a check said when it failed."""

    status: str  # such as "exit status 1"
    output: str
    headline: str  # the line of the output that names the cause, if one does


Check = Callable[[Path], Failure | None]  # takes the folder with the model and its inputs


class Fault:
    """The first failure defines it. A later one must match the pattern, or without one be of the same kind."""

    def __init__(self, check: Check, pattern: re.Pattern[str] | None, source: Graph) -> None:
        self.checks = 0
        self.first: Failure | None = None
        self._check = check
        self._pattern = pattern
        self._operators = {node.op for node in source.nodes} | {each.name for each in source.model.proto.functions}
        self._names = {node.proto.name for node in source.nodes}
        self._names |= {dim.dim_param for dim in declared_axes(source.model.proto)}
        self._names |= {value.name for node in source.nodes for value in (*node.inputs, *node.outputs) if value}

    def find(self, cases: Iterable[Case]) -> Case:
        """Return the first that fails, or raise."""
        for case in cases:
            if failure := self._run_on(case):
                break
        else:
            raise OnnxInitError("The model does not fail, so there is nothing to reduce. Try it with another --input.")
        if self._pattern and not self._matches(failure):
            raise OnnxInitError(
                f"It fails with {describe(failure)}, but --match does not match that output. Correct the pattern."
            )
        self.first = failure
        return case

    def require_caused_by_model(self) -> None:
        """A command with a typo in it says just the same when there is no model to read.

        A silent command may well fail then, so it gets a model that only copies its input.
        """
        assert self.first
        if self._pattern:
            return
        is_silent = not self.first.output.strip()
        with scratch_folder() as folder:
            if is_silent:
                trivial_case().save(folder)
            self.checks += 1
            is_unchanged = self._check(folder) == self.first
        if is_unchanged:
            given = "a model of one Identity" if is_silent else "no model"
            raise OnnxInitError(
                f"The command fails in the same way with {given}, with {describe(self.first)}. Correct the command, "
                "or pass --match if that is the fault."
            )

    def is_in(self, case: Case) -> bool:
        return self._is_same(self._run_on(case))

    def found_in(self, folder: Path) -> Failure | None:
        """The failure on files that are written already, if it is this fault."""
        self.checks += 1
        failure = self._check(folder)
        return failure if self._is_same(failure) else None

    def _run_on(self, case: Case) -> Failure | None:
        """Only this user can open the folder. It goes, with all that the check has put there."""
        with scratch_folder() as folder:
            case.save(folder)
            self.checks += 1
            return self._check(folder)

    def _is_same(self, failure: Failure | None) -> bool:
        if not failure or not self.first:
            return False
        if self._pattern:
            return self._matches(failure)
        words, operators = self._split(failure.headline)
        first_words, first_operators = self._split(self.first.headline)
        # A tool may list every operator that it lacks, and one of those is enough.
        names_the_same = operators <= first_operators and bool(operators) == bool(first_operators)
        return failure.status == self.first.status and words == first_words and names_the_same

    def _matches(self, failure: Failure) -> bool:
        return bool(self._pattern and self._pattern.search(f"{failure.output}\n{failure.status}"))

    def _split(self, line: str) -> tuple[set[str], set[str]]:
        """Its plain words and the operators that it names. Names, numbers and paths change with every cut."""
        tokens = set(_TOKEN.findall(line))
        parts = {part for token in tokens if token not in self._names for part in re.split(r"[.:-]", token)}
        operators = (parts | tokens) & self._operators
        return {token for token in tokens if token.isalpha()} - self._names - operators, operators


def describe(failure: Failure) -> str:
    return f"{failure.status}: {failure.headline}" if failure.headline else failure.status
