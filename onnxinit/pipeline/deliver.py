"""The end of every rewrite: stage the model, verify it, then publish it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxinit.errors import OnnxInitError
from onnxinit.records import Verification
from onnxinit.runtime.bench import Bench
from onnxinit.runtime.devices import Device
from onnxinit.runtime.given import Inputs, input_files
from onnxinit.storage import paths
from onnxinit.storage.load import load
from onnxinit.storage.model import Model
from onnxinit.storage.stage import staging
from onnxinit.storage.write import Progress, to_proto, write

Output = str | os.PathLike[str] | None
Check = Callable[[Model, Bench], Verification]
SKIPPED = Verification("skipped")


@dataclass
class Destination:
    """Made before the work starts, so that a bad output is refused at once."""

    source: Model
    output: Path | None
    dry_run: bool
    input_files: list[Path]
    source_files: list[Path]

    @classmethod
    def of(
        cls, source: Model, output: Output, tag: str, dry_run: bool, inputs: Inputs | None, weights: Sequence[Path] = ()
    ) -> "Destination":
        """`weights` are files whose values go into the output, which is therefore no more readable than they."""
        if isinstance(output, str) and (output == "-" or output.endswith(("/", os.sep))):
            raise OnnxInitError(f"The output {output!r} is not a file's name. Pass one to -o.")
        beside = source.path and paths.default_output(source.path, tag, source.is_text)
        path, given = beside if output is None else Path(output), input_files(inputs)
        if path:
            paths.require_replaceable(path, [*source.files, *weights, *given])
        return cls(source.copy(), path, dry_run, given, [*source.files, *weights])

    def deliver(
        self, model: Model, check: Check, device: Device | None, external: bool, progress: Progress | None
    ) -> dict[str, Any]:
        """Return the fields that every result has. `check` runs on the device, and raises if it finds a fault."""

        def checked(staged: Callable[[], Model]) -> Verification:
            if device is None:
                return SKIPPED
            with Bench(device) as bench:
                return check(staged(), bench)

        verification, proto, data_file = SKIPPED, None, None
        if not self.dry_run and self.output:
            with staging(self.output, self.source_files, self.input_files) as stage:
                write(model, stage.path, stage.name_data_file, external, progress)
                verification = checked(lambda: load(stage.path))
            data_file = self.output.with_name(stage.data_name) if stage.data_name else None
        elif not self.dry_run:
            verification, proto = checked(lambda: model), to_proto(model)
        where = {"source": self.source.path, "output": self.output, "data_file": data_file, "dry_run": self.dry_run}
        return where | {"verification": verification, "model": proto}
