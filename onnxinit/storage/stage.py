"""Write a model in a private folder, and move it into place only once it is whole."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxinit.errors import OnnxInitError
from onnxinit.storage import paths
from onnxinit.storage.load import load
from onnxinit.storage.scratch import scratch_folder


@contextmanager
def staging(output: Path, protected: list[Path]) -> Iterator[Path]:
    """Yield the path to write to. It becomes `output` if the block ends well, and is removed otherwise."""
    paths.require_replaceable(output, protected)
    try:
        with scratch_folder(output.parent) as folder:
            staged = folder / output.name
            yield staged
            if paths.data_path(staged).exists():
                paths.require_replaceable(paths.data_path(output), protected)
                _publish_with_data(staged, output)
            else:
                orphan = _own_data_file(output)
                _publish(staged, output)
                if orphan and not any(map(orphan.samefile, protected)):
                    orphan.unlink(missing_ok=True)
    except OSError as error:
        raise paths.unwritable(output, error) from error


def _publish(staged: Path, output: Path) -> None:
    output.unlink(missing_ok=True)  # Renaming over a file makes ext4 write the new one to disk first.
    staged.replace(output)


def _publish_with_data(staged: Path, output: Path) -> None:
    """Remove the old model, then move the data, then the model, so that no model ever meets another's data."""
    from filelock import FileLock  # slow to import, and a single file needs no lock

    key = hashlib.sha256(os.fsencode(output.parent.resolve() / output.name)).hexdigest()[:32]
    with FileLock(Path(tempfile.gettempdir(), f"onnxinit-{key}.lock"), mode=0o666):
        output.unlink(missing_ok=True)
        _publish(paths.data_path(staged), paths.data_path(output))
        _publish(staged, output)


def _own_data_file(output: Path) -> Path | None:
    """Return the data file that belongs to the model about to be replaced, lest its values stay behind."""
    data = paths.data_path(output)
    with suppress(OnnxInitError):
        if os.path.isfile(data) and data.resolve() in load(output).data_files:  # noqa: PTH113
            return data
    return None
