"""The user's patterns for tensors and nodes, which remember whether they have matched anything."""

import fnmatch
import re
from collections.abc import Iterable

from onnxinit.errors import OnnxInitError, some
from onnxinit.ops.table import OPERATORS
from onnxinit.options import ChoiceOptions, Patterns, flag_of


class Globs:
    """The patterns of one option. A name such as `w[0]` also matches itself."""

    def __init__(self, name: str, patterns: Patterns | None, flags: re.RegexFlag = re.NOFLAG) -> None:
        self.flag = flag_of(name)
        self.patterns = _listed(patterns)
        self._compiled = {pattern: re.compile(fnmatch.translate(pattern), flags) for pattern in self.patterns}
        self._unused = dict.fromkeys(self.patterns)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def match(self, names: Iterable[str]) -> bool:
        if not self.patterns:
            return False
        has_matched = False
        for name in map(str, names):
            for pattern, compiled in self._compiled.items():
                if name == pattern or compiled.match(name):
                    self._unused.pop(pattern, None)
                    has_matched = True
        return has_matched

    @property
    def is_used(self) -> bool:
        return len(self._unused) < len(self._compiled)

    def require_used(self, hint: str) -> None:
        if not self._unused:
            return
        if any("," in pattern for pattern in self._unused):
            hint = f"Repeat {self.flag} for each pattern."
        raise OnnxInitError(f"{self.flag} {some(self._unused)} matches nothing. {hint}")


class Choice:
    """One serves all files of a model, since a pattern need match in only one of them."""

    def __init__(self, options: ChoiceOptions | None = None) -> None:
        """For `only` and `op_types`, None means all. An empty list is most likely a filter that matched nothing."""
        options = options or ChoiceOptions()
        words = [word for entry in _listed(options.op_types) for word in entry.replace(",", " ").split()]
        self.only = Globs("only", options.only)
        self.keep = Globs("keep", options.keep)
        self.op_types = Globs("op_types", words, re.IGNORECASE)
        self.learned = Globs("learned", options.learned)
        for given, globs in ((options.only, self.only), (options.op_types, self.op_types)):
            if given is not None and not globs:
                raise OnnxInitError(f"{globs.flag} is empty, so nothing is chosen. Leave it out for all.")

    @property
    def is_everything(self) -> bool:
        return not (self.only or self.keep or self.op_types)

    def require_used(self, hint: str = "`onnxinit inspect` lists the tensors, each with its layer.") -> None:
        """A real operator that this model happens to lack is no mistake, so `Conv,Gemm` suits any model."""
        if self.op_types.is_used:
            self.op_types.match(name for _, name in OPERATORS)
        for globs in self._all():
            globs.require_used(hint)

    def recipe(self) -> dict[str, list[str]]:
        return {globs.flag.removeprefix("--").replace("-", "_"): globs.patterns for globs in self._all() if globs}

    def _all(self) -> tuple[Globs, ...]:
        return self.only, self.keep, self.op_types, self.learned


def _listed(patterns: Patterns | None) -> list[str]:
    if patterns is None:
        return []
    return [patterns] if isinstance(patterns, str) else list(patterns)
