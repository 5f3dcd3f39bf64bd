"""Write a model in a private folder, and move it into place only once it is whole."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path

from onnxinit.errors import OnnxInitError
from onnxinit.storage import paths
from onnxinit.storage.earlier import Earlier
from onnxinit.storage.scratch import scratch_folder


class Stage:
    """The place to write an output, and the name for its data file if it needs one."""

    def __init__(self, path: Path, output: Path, protected: list[Path], earlier: Earlier | None) -> None:
        self.path, self._output, self._protected = path, output, protected
        self._earlier = earlier
        self.data_name: str | None = None

    def name_data_file(self, origin: str) -> str:
        """All data goes to one file. It takes the usual name, or a numbered one if that is not ours to replace."""
        if self.data_name:
            return self.data_name
        with _locked(self._output):
            ours = self._our_data_files()
            choices = (paths.data_path(self._output, number) for number in count())
            self.data_name = next(path.name for path in choices if path in ours or not os.path.lexists(path))
        return self.data_name

    def publish(self, sources: list[Path]) -> None:
        """Remove the old model, then move the data, then the model, so that no model ever meets another's data."""
        replaced = [*filter(Path.exists, [self._output]), *self._our_data_files()]
        for path in self.path.parent.iterdir():
            restrict(path, [*sources, *replaced])
        if self.data_name is None:
            self._replace(self._our_data_files(), None)
            return
        with _locked(self._output):
            ours, data = self._our_data_files(), self._output.with_name(self.data_name)
            if os.path.lexists(data) and data not in ours:
                raise OnnxInitError(f"Another program has written '{data}' meanwhile. Run the command again.")
            self._replace(ours, data)

    def _replace(self, old_data: list[Path], data: Path | None) -> None:
        for path in (self._output, *old_data):  # Renaming over a file makes ext4 write the new one to disk first.
            path.unlink(missing_ok=True)
        if data:
            self.path.with_name(data.name).replace(data)
        self.path.replace(self._output)

    def _our_data_files(self) -> list[Path]:
        """Those that the model about to be replaced points at, if we wrote it under this name and it is still random.

        Any other may hold training that another model needs: a backup, or a model that was renamed.
        """
        output = self._output
        beside = [path for path in output.parent.glob("*.data") if paths.is_data_of(path, output)]
        if not beside:
            return []
        earlier = self._earlier = self._earlier.current() if self._earlier else Earlier(output)
        pointed_at = earlier.model.data_files if earlier.model and earlier.is_disposable else set()
        used = (path for path in beside if not path.is_symlink() and path.resolve() in pointed_at)
        return [path for path in used if not any(map(path.samefile, self._protected))]


@contextmanager
def staging(
    output: Path, sources: list[Path], inputs: list[Path] | None = None, earlier: Earlier | None = None
) -> Iterator[Stage]:
    """What is written at the stage becomes `output` if the block ends well, and is removed otherwise."""
    protected = [*sources, *(inputs or ())]
    paths.require_replaceable(output, protected)
    try:
        with scratch_folder(output.parent) as folder:
            stage = Stage(folder / output.name, output, protected, earlier)
            yield stage
            stage.publish(sources)
    except OSError as error:
        raise paths.unwritable(output, error) from error


def _locked(output: Path) -> AbstractContextManager[object]:
    """Keep two runs on one output apart. This kind of lock removes its file, and outlives no crash."""
    from filelock import SoftFileLock  # slow to import, and a single file needs no lock

    key = hashlib.sha256(os.fsencode(output.parent.resolve() / output.name)).hexdigest()[:32]
    return SoftFileLock(Path(tempfile.gettempdir(), f"onnxinit-{key}.lock"))


def restrict(path: Path, models: list[Path]) -> None:
    """Give others no access to it that they lack to any of these. Another group's members count as others."""
    own = path.stat()
    mode = stat.S_IMODE(own.st_mode)
    for other in map(Path.stat, models):
        others = other.st_mode & stat.S_IRWXO
        mode &= stat.S_IRWXU | others | (other.st_mode & stat.S_IRWXG if other.st_gid == own.st_gid else others << 3)
    if mode != stat.S_IMODE(own.st_mode):
        path.chmod(mode)
