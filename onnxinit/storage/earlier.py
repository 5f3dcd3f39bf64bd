"""What lies where an output is to go, and how much of it may be replaced."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from onnxinit.errors import OnnxInitError
from onnxinit.storage import ledger, recipe
from onnxinit.storage.load import load
from onnxinit.storage.model import Model


class Earlier:
    """The file at an output's place. Checking it reads all of its values, so that is done once, and only if asked."""

    def __init__(self, path: Path) -> None:
        self.path, self._identity = path, _identity(path)
        self.model: Model | None = None
        if self._identity and not path.is_symlink():
            with suppress(OnnxInitError):
                self.model = load(path)
        entries = recipe.entries(self.model.proto) if self.model else []
        self.last_command = entries[-1].key if entries else None

    def current(self) -> Earlier:
        """Another run may have written there meanwhile."""
        return self if _identity(self.path) == self._identity else Earlier(self.path)

    @cached_property
    def _is_unchanged(self) -> bool | None:
        return ledger.is_unchanged(self.model) if self.model else None

    @property
    def is_disposable(self) -> bool:
        """Whether it is provably as onnxinit wrote it, with nothing trained in it."""
        if not self.model or not self._is_unchanged:
            return False
        return ledger.lists_nothing_trained(self.model.proto)

    def require_no_loss(self, command: str, is_named: bool) -> None:
        """Refuse to replace work that was done on an earlier output. `is_named` says that the user chose the place."""
        if self.last_command == recipe.REFIT and command != recipe.REFIT:
            cause = "holds values that `refit` put in"
        elif self._is_unchanged is False:
            cause = "has been trained or edited since onnxinit wrote it"
        elif self.model and not self.last_command and not is_named:
            cause = "is a model that onnxinit did not write"
        else:
            return
        raise OnnxInitError(f"The output '{self.path}' {cause}. Delete it, or pass another name to -o.")


def _identity(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.lstat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
