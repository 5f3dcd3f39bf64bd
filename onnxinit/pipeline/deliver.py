"""The end of every rewrite: stage the model, verify it, then publish it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxinit.errors import OnnxInitError, wrong_type
from onnxinit.options import Options
from onnxinit.passes.job import Job
from onnxinit.results.runs import SKIPPED, Verification
from onnxinit.runtime.devices import Device
from onnxinit.runtime.inputs.files import input_files
from onnxinit.storage import paths, recipe
from onnxinit.storage.checksums import sum_while_writing
from onnxinit.storage.earlier import Earlier
from onnxinit.storage.ledger import NewLedger, Seal
from onnxinit.storage.load import load
from onnxinit.storage.model import Model
from onnxinit.storage.stage import restrict, staging
from onnxinit.storage.write import to_proto, write
from onnxinit.structure.context import Context

if TYPE_CHECKING:  # What verification needs is imported when it starts.
    from onnxinit.runtime.runner import Runner
    from onnxinit.verification.run import Run

Output = str | os.PathLike[str] | None
type Check = Callable[[Runner, Runner], Run]  # takes the staged model and its source, and raises if it finds a fault
NameDataFile = Callable[[str], str]
_TAGS = {recipe.REINIT: "reinit", recipe.STRIP: "stripped", recipe.PRELU: "prelu", recipe.REFIT: "refit"}


def verifying_device(options: Options) -> Device | None:
    """Call it first: a bad device is refused at once, and ONNX Runtime starts while the model loads."""
    if options.write.verify and not options.write.dry_run:
        from onnxinit.runtime.session import choose_device

        return choose_device(options.run.device)
    return None


class Destination:
    """Made before the model is edited, so that a bad output is refused at once."""

    def __init__(self, job: Job, output: Output, command: str, name_data_file: NameDataFile | None = None) -> None:
        """`name_data_file` is for a file in a folder, which is staged as a whole."""
        self.source = job.model.copy()
        self.output = _output_path(job.model, output, command)
        self.source_files = job.model.files
        self._job = job
        self._name_data_file = name_data_file
        self._input_files = input_files(job.options.run.inputs)
        self._earlier: Earlier | None = None
        if self.output:
            paths.require_replaceable(self.output, [*self.source_files, *self._input_files])
        if self.output and not job.options.write.dry_run:
            self._earlier = Earlier(self.output)
            self._earlier.require_no_loss(command, is_named=output is not None)

    def add_source_files(self, files: Sequence[Path]) -> None:
        """Their values go into the output, which must not replace them, and is no more readable than they are."""
        self.source_files += files
        if self.output:
            paths.require_replaceable(self.output, files)

    def deliver(self, ledger: NewLedger | None, check: Check | None, in_data_file: bool = False) -> dict[str, Any]:
        """Return the fields that every result has."""
        model = self._job.model
        options = self._job.options.write
        fields = {"source": self.source.path, "output": self.output, "dry_run": options.dry_run}
        if options.dry_run:
            return fields | {"verification": SKIPPED}
        seal = Seal(model, ledger)
        if not self.output:
            verification = self._verify(check, lambda: model)
            sum_while_writing(model)
            proto = to_proto(model)
            seal.complete_proto(proto)
            return fields | {"verification": verification, "model": proto}
        sum_while_writing(model)
        with self._staging(self.output) as (path, name_data_file):
            data_names = write(model, path, name_data_file, in_data_file, options.progress)
            data_files = [path.parent / name for name in data_names]
            seal.complete_file(path, data_files)
            for written in (path, *data_files):
                restrict(written, self.source_files)
            verification = self._verify(check, lambda: load(path))
        data_file = self.output.parent / data_names[0] if data_names else None
        return fields | {"verification": verification, "data_file": data_file}

    def _verify(self, check: Check | None, load_staged: Callable[[], Model]) -> Verification:
        if self._job.device is None or check is None:
            return SKIPPED
        from onnxinit.runtime.runner import Sessions

        with Sessions(self._job.device) as sessions:
            subject = sessions.runner(Context(load_staged()))
            source = sessions.runner(Context(self.source))
            return check(subject, source).verification

    @contextmanager
    def _staging(self, output: Path) -> Iterator[tuple[Path, NameDataFile]]:
        if self._name_data_file:
            yield output, self._name_data_file
        else:
            with staging(output, self.source_files, self._input_files, self._earlier) as stage:
                yield stage.path, stage.name_data_file


def require_path(argument: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike | None):
        raise wrong_type(argument, value, "a path, or None")


def _output_path(source: Model, output: Output, command: str) -> Path | None:
    """None for a ModelProto that was given no output."""
    require_path("output", output)
    if isinstance(output, str) and (output == "-" or output.endswith(("/", os.sep))):
        raise OnnxInitError(f"The output {output!r} is not a file's name. Pass one to -o.")
    if output is not None:
        return Path(output)
    if source.path:
        return paths.default_output(source.path, _TAGS[command], source.is_text)
    return None
