"""Find the files of a model that has several."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from onnxinit.errors import OnnxInitError, some, wrong_type
from onnxinit.storage import side_files
from onnxinit.storage.load import load
from onnxinit.storage.model import Model

Models = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]  # a folder, or several files


@dataclass
class Folder:
    """Each file goes by its path from the root."""

    root: Path
    models: dict[str, Path]
    others: dict[str, Path]  # all else that a folder holds, or for listed files, the side files beside them
    is_whole: bool  # a folder was given, and not a list of files

    @classmethod
    def of(cls, given: Models, output: Path | None = None) -> Folder:
        try:
            listed = [Path(given)] if isinstance(given, str | os.PathLike) else [Path(each) for each in given]
        except TypeError:
            raise wrong_type("models", given, "the path of a folder, or those of several files") from None
        is_whole = len(listed) == 1 and listed[0].is_dir()
        if is_whole:
            root, found = listed[0], list(walk(listed[0], enters_hidden=False, skipped=output))
            models = [path for path in found if path.suffix.lower() == ".onnx" and _is_visible_file(path)]
        elif folders := [str(path) for path in listed if path.is_dir()]:
            raise OnnxInitError(f"{some(folders)} is a folder among other paths. Pass one folder, or only files.")
        elif arrays := [str(path) for path in listed if path.suffix.lower() in (".npy", ".npz")]:
            raise OnnxInitError(
                f"{some(arrays)} holds arrays, not a model. For several samples, give --input their folder."
            )
        else:
            models = sorted({Path(os.path.abspath(path)) for path in listed})  # noqa: PTH100 - links keep their names
            root = Path(os.path.commonpath([path.parent for path in models] or [Path()]))
            found = sorted(path for beside in {path.parent for path in models} for path in beside.glob("*"))
        if not models:
            raise OnnxInitError(f"'{root}' holds no .onnx file. Pass the folder that has the model.")
        chosen = {path.relative_to(root).as_posix(): path for path in models}
        named = ((path.relative_to(root).as_posix(), path) for path in found)
        others = {name: path for name, path in named if name not in chosen}
        return cls(root, chosen, others if is_whole else side_files.find(others), is_whole)

    @cached_property
    def loaded(self) -> dict[str, Model]:
        """Without their large values."""
        return {name: load(path, without_data=True) for name, path in self.models.items()}

    @cached_property
    def side_files(self) -> dict[str, Path]:
        """What loaders read beside the models."""
        return side_files.find(self.beside_the_models())

    def beside_the_models(self) -> dict[str, Path]:
        """What is neither a model nor its data."""
        data = {path for model in self.loaded.values() for path in model.data_files}
        return {name: path for name, path in self.others.items() if Path(os.path.realpath(path)) not in data}

    def all_files(self) -> dict[str, Path]:
        """Everything that someone gets who is handed it, hidden folders included."""
        if self.is_whole:
            files = walk(self.root, enters_hidden=True)
            return {path.relative_to(self.root).as_posix(): path for path in files if path.is_file()}
        data = {path.name: path for model in self.loaded.values() for path in model.data_files}
        return self.models | data | self.others

    def default_output(self, tag: str) -> Path:
        root = Path(os.path.abspath(self.root))  # noqa: PTH100
        return (self.root.parent if self.root.name == root.name else root.parent) / f"{root.name}.{tag}"


def _is_visible_file(path: Path) -> bool:
    """A broken link counts, so that it is reported as a model that cannot be read."""
    return not path.name.startswith(".") and not path.is_dir()


def walk(root: Path, enters_hidden: bool, skipped: Path | None = None) -> Iterator[Path]:
    """Yield each file, and each folder that is not entered: a hidden one, or a link that leads back up.

    Other links are followed, since a model's part may be one. `skipped` is an output that lies inside.
    """
    for name, inner, files in os.walk(root, onerror=_refuse, followlinks=True):
        folder, entered = Path(name), []
        above = [each.resolve() for each in (folder, *folder.parents[: len(folder.relative_to(root).parts)])]
        yield from (folder / file for file in sorted(files))
        for path in (folder / each for each in sorted(inner)):
            is_loop = any(each.is_relative_to(path.resolve()) for each in above)
            if is_loop or (path.name.startswith(".") and not enters_hidden):
                yield path
            elif not skipped or path.resolve() != skipped.resolve():
                entered.append(path.name)
        inner[:] = entered


def _refuse(error: OSError) -> NoReturn:
    raise OnnxInitError(f"Cannot read '{error.filename}': {error.strerror}. Check its permissions.") from error
