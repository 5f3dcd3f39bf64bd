"""The end of every rewrite: stage the model, verify it, then publish it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxinit.errors import OnnxInitError
from onnxinit.results import Verification
from onnxinit.runtime.devices import Device
from onnxinit.runtime.inputs.user import Inputs, input_files
from onnxinit.runtime.runner import Bench
from onnxinit.storage import paths, recipe
from onnxinit.storage.checksums import sum_while_writing
from onnxinit.storage.earlier import Earlier
from onnxinit.storage.ledger import NewLedger, Seal
from onnxinit.storage.load import load
from onnxinit.storage.model import Model
from onnxinit.storage.stage import restrict, staging
from onnxinit.storage.write import Progress, to_proto, write

Output = str | os.PathLike[str] | None
Check = Callable[[Model, Bench], Verification]
SKIPPED = Verification("skipped")
_TAGS = {recipe.REINIT: "reinit", recipe.STRIP: "stripped", recipe.PRELU: "prelu", recipe.REFIT: "refit"}


@dataclass
class Destination:
    """Made before the work starts, so that a bad output is refused at once."""

    source: Model
    output: Path | None
    dry_run: bool
    input_files: list[Path]
    source_files: list[Path]
    earlier: Earlier | None
    # Within a folder, which is staged as a whole and keeps the names of its data files.
    name_data: Callable[[str], str] | None = None

    @classmethod
    def of(
        cls,
        source: Model,
        output: Output,
        command: str,
        dry_run: bool,
        inputs: Inputs | None,
        weights: Sequence[Path] = (),
    ) -> "Destination":
        """`weights` are files whose values go into the output, which is therefore no more readable than they."""
        if isinstance(output, str) and (output == "-" or output.endswith(("/", os.sep))):
            raise OnnxInitError(f"The output {output!r} is not a file's name. Pass one to -o.")
        beside = source.path and paths.default_output(source.path, _TAGS[command], source.is_text)
        path, given, earlier = beside if output is None else Path(output), input_files(inputs), None
        if path:
            paths.require_replaceable(path, [*source.files, *weights, *given])
        if path and not dry_run:
            earlier = Earlier(path)
            earlier.require_no_loss(command, is_named=output is not None)
        return cls(source.copy(), path, dry_run, given, [*source.files, *weights], earlier)

    def deliver(
        self,
        model: Model,
        ledger: NewLedger | None,
        check: Check,
        device: Device | None,
        external: bool,
        progress: Progress | None,
    ) -> dict[str, Any]:
        """Return the fields that every result has. `check` runs on the device, and raises if it finds a fault."""
        fields = {"source": self.source.path, "output": self.output, "dry_run": self.dry_run, "verification": SKIPPED}
        if self.dry_run:
            return fields
        seal = Seal(model, ledger)

        def checked(staged: Callable[[], Model]) -> Verification:
            if device is None:
                return SKIPPED
            with Bench(device) as bench:
                return check(staged(), bench)

        if not self.output:
            verification = checked(lambda: model)
            sum_while_writing(model)
            seal.complete_proto(proto := to_proto(model))
            return fields | {"verification": verification, "model": proto}
        sum_while_writing(model)
        with self._staging(self.output) as (path, name_data):
            data_names = write(model, path, name_data, external, progress)
            data_files = [path.parent / name for name in data_names]
            seal.complete_file(path, data_files)
            for written in (path, *data_files):
                restrict(written, self.source_files)
            verification = checked(lambda: load(path))
        data_file = self.output.parent / data_names[0] if data_names else None
        return fields | {"verification": verification, "data_file": data_file}

    @contextmanager
    def _staging(self, output: Path) -> Iterator[tuple[Path, Callable[[str], str]]]:
        if self.name_data:
            yield output, self.name_data
        else:
            with staging(output, self.source_files, self.input_files, self.earlier) as stage:
                yield stage.path, stage.name_data_file
