"""Which tensors and nodes the user chose."""

import fnmatch
import re
from collections.abc import Iterable

from onnxinit.errors import OnnxInitError, some
from onnxinit.ops.table import OPERATORS

Patterns = str | Iterable[str]


class Globs:
    """Patterns that remember whether they matched. A name such as `w[0]` also matches itself."""

    def __init__(self, option: str, patterns: Patterns, flags: re.RegexFlag = re.NOFLAG) -> None:
        self.option, self.patterns = option, [patterns] if isinstance(patterns, str) else list(patterns)
        self._compiled = {pattern: re.compile(fnmatch.translate(pattern), flags) for pattern in self.patterns}
        self._unused = dict.fromkeys(self.patterns)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def match(self, names: Iterable[str]) -> bool:
        matched = [
            pattern
            for name in (map(str, names) if self.patterns else ())
            for pattern, compiled in self._compiled.items()
            if name == pattern or compiled.match(name)
        ]
        for pattern in matched:
            self._unused.pop(pattern, None)
        return bool(matched)

    @property
    def is_used(self) -> bool:
        return len(self._unused) < len(self._compiled)

    def require_used(self, hint: str) -> None:
        if self._unused:
            if any("," in pattern for pattern in self._unused):
                hint = f"Repeat {self.option} for each pattern."
            raise OnnxInitError(f"{self.option} {some(self._unused)} matches nothing. {hint}")


class Choice:
    def __init__(
        self,
        only: Patterns | None = None,
        keep: Patterns = (),
        op_types: Patterns | None = None,
        learned: Patterns = (),
    ) -> None:
        """None means all. An empty list would mean nothing, and is most likely a filter that matched none."""
        listed = [op_types] if isinstance(op_types, str) else op_types or ()
        words = [word for entry in listed for word in entry.replace(",", " ").split()]
        self.only, self.keep, self.learned = (
            Globs("--only", () if only is None else only),
            Globs("--keep", keep),
            Globs("--learned", learned),
        )
        self.op_types = Globs("--op-type", words, re.IGNORECASE)
        for name, given, globs in (("only", only, self.only), ("op_types", op_types, self.op_types)):
            if given is not None and not globs:
                raise OnnxInitError(f"`{name}` ({globs.option}) is empty, so nothing is chosen. Leave it out for all.")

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
        return {globs.option.removeprefix("--").replace("-", "_"): globs.patterns for globs in self._all() if globs}

    def _all(self) -> tuple[Globs, ...]:
        return self.only, self.keep, self.op_types, self.learned
