"""Temporary folders that another thread can remove, when the one that made them is about to be stopped."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LIVE: set[str] = set()


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    _LIVE.add(folder := tempfile.mkdtemp(prefix=".onnxinit-", dir=parent))
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _LIVE.discard(folder)


def remove_all() -> None:
    for folder in _LIVE.copy():
        shutil.rmtree(folder, ignore_errors=True)
