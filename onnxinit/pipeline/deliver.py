"""The end of every rewrite: stage the model, verify it, then publish it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxinit.errors import OnnxInitError
from onnxinit.records import Verification
from onnxinit.storage import paths
from onnxinit.storage.load import load
from onnxinit.storage.model import Model
from onnxinit.storage.stage import staging
from onnxinit.storage.write import Progress, to_proto, write

Output = str | os.PathLike[str] | None
Check = Callable[[Model, ExitStack], Verification]
SKIPPED = Verification("skipped")


@dataclass
class Destination:
    """Made before the work starts, so that a bad output is refused at once."""

    source: Model
    output: Path | None
    dry_run: bool

    @classmethod
    def of(cls, source: Model, output: Output, tag: str, dry_run: bool) -> "Destination":
        if isinstance(output, str) and (output == "-" or output.endswith(("/", os.sep))):
            raise OnnxInitError(f"The output {output!r} is not a file's name. Pass one to -o.")
        path = Path(output) if output is not None else source.path and paths.default_output(source.path, tag)
        if path:
            paths.require_replaceable(path, source.files)
        return cls(source.copy(), path, dry_run)

    def deliver(self, model: Model, check: Check | None, external: bool, progress: Progress | None) -> dict[str, Any]:
        """Return the fields that every result has. `check` raises if the model must not be published."""
        verification, proto = SKIPPED, None
        if not self.dry_run and self.output:
            with staging(self.output, self.source.files) as staged, ExitStack() as stack:
                write(model, staged, external, progress)
                verification = check(load(staged), stack) if check else SKIPPED
        elif not self.dry_run:
            with ExitStack() as stack:
                verification = check(model, stack) if check else SKIPPED
            proto = to_proto(model)
        where = {"source": self.source.path, "output": self.output, "dry_run": self.dry_run}
        return where | {"verification": verification, "model": proto}
