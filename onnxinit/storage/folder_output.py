"""Write a folder whole or not at all, so that it loads where its source did."""

import filecmp
import posixpath
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import count, product
from pathlib import Path, PurePosixPath
from typing import Any

from onnxinit.errors import OnnxInitError, some
from onnxinit.storage import paths, side_files
from onnxinit.storage.earlier import Earlier
from onnxinit.storage.folders import Folder
from onnxinit.storage.scratch import scratch_folder
from onnxinit.storage.settings import SHARED, Cleaner, encode, number_lists, with_classes
from onnxinit.storage.shared_initializers import mend_shared_initializers
from onnxinit.storage.stage import restrict

# The subfolders that loaders look in by name.
_STANDARD_FOLDER = re.compile(
    r"onnx|unet|transformer|controlnet|scheduler|feature_extractor|safety_checker|\d+_(Pooling|Dense|Normalize)"
    r"|(text_encoder|tokenizer)(_\d)?|vae(_encoder|_decoder)?|image_encoder|encoder|decoder"
)


def output_names(folder: Folder, anonymize: bool) -> dict[str, str]:
    """The name in the output of each model and each side file that is written."""
    if not anonymize:
        return {name: name for name in (*folder.models, *folder.side_files)}
    numbered: dict[tuple[str, ...], str] = {}

    def renamed(name: str, adds: bool) -> str | None:
        *parents, file = PurePosixPath(name).parts
        for depth, parent in enumerate([*parents]):
            if not _STANDARD_FOLDER.fullmatch(parent):
                place = PurePosixPath(name).parts[: depth + 1]
                if place not in numbered and not adds:  # No model lies in it.
                    return None
                parents[depth] = numbered.setdefault(place, f"part{len(numbered) + 1}")
        return posixpath.join(*parents, file)

    settings = [name for name in folder.side_files if name.endswith(".json") and not side_files.is_vocabulary(name)]
    names = {name: renamed(name, adds=name in folder.models) for name in (*folder.models, *settings)}
    return {old: new for old, new in names.items() if new}


class FolderOutput:
    def __init__(self, source: Folder, path: Path, scrub: bool, anonymize: bool, classes: int | None) -> None:
        self.source, self.path, self._scrub, self._anonymize = source, path, scrub, anonymize
        self._classes = classes
        self.names = output_names(source, anonymize)
        self.side_files = [name for name in self.names if name not in source.models]
        self.number_lists: list[str] = []  # the settings that hold one, once they are written
        self._data_files: dict[str, dict[str, str]] = {}  # of each model: its name for each of its source's
        self._taken = set(self.names.values())
        self._earlier: dict[Path, Earlier] = {}

    def name_data_file(self, model: str, origin: str) -> str:
        """A data file keeps its name, unless that is another model's. Then its tensors join this model's first."""
        own, folder = self._data_files.setdefault(model, {}), posixpath.dirname(model)
        if origin not in own:
            name = posixpath.normpath(origin.replace("\\", "/"))
            if not origin or not self._may_keep(model, name):
                numbered = (paths.data_path(Path(model), number).name for number in count())
                free = (each for each in numbered if posixpath.join(folder, each) not in self._taken)
                name = next(iter(own.values()), None) or next(free)
            own[origin] = name
            self._taken.add(posixpath.join(folder, name))
        return own[origin]

    def _may_keep(self, model: str, name: str) -> bool:
        path = posixpath.join(posixpath.dirname(model), name)
        if name.startswith(("..", "/")) or path in self._taken:
            return False
        if self._anonymize:
            return bool(re.fullmatch(rf"{re.escape(PurePosixPath(model).stem)}(\.onnx)?[._](data|bin)(_\d+)?", name))
        return path.startswith(model) or not path.startswith(tuple(self.names[each] for each in self.source.models))

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """What is written in this folder becomes the output, if the block ends well."""
        try:
            with scratch_folder(self.path.absolute().parent) as scratch:
                staged = scratch / "new"
                for name in self.names.values():
                    (staged / name).parent.mkdir(parents=True, exist_ok=True)
                yield staged
                restrict(staged, [self.source.root, *filter(Path.exists, [self.path])])
                self.require_replaceable()
                if self.path.exists():
                    self.path.rename(scratch / "old")
                staged.rename(self.path)
        except OSError as error:
            raise paths.unwritable(self.path, error) from error

    def write_side_files(self, staged: Path, old_names: Mapping[str, Mapping[str, str]]) -> None:
        """`old_names` has, for each model that was anonymized, the old name of each new one."""
        cleaner = self._cleaner(self._scrub, self._anonymize)
        for name in self.side_files:
            source, target = self.source.side_files[name], staged / self.names[name]
            if side_files.is_copied_as_it_is(name):
                shutil.copyfile(source, target)
            else:
                settings = with_classes(cleaner.clean(name, source), self._classes, name)
                mend_shared_initializers(settings, staged, self.names[name], old_names)
                target.write_bytes(encode(settings, source))
                self.number_lists += [f"{key} in {self.names[name]}" for key in number_lists(settings)]
            restrict(target, [source])

    def _cleaner(self, scrub: bool, anonymize: bool) -> Cleaner:
        names = self._interface_names if anonymize else self._interface_names | self._inner_names
        return Cleaner(scrub, anonymize, names, output_names(self.source, anonymize))

    @cached_property
    def _interface_names(self) -> set[str]:
        graphs = [model.proto.graph for model in self.source.loaded.values()]
        stored = {tensor.name for graph in graphs for tensor in graph.initializer}
        return {info.name for graph in graphs for info in (*graph.input, *graph.output)} - stored

    @cached_property
    def _inner_names(self) -> set[str]:
        graphs = [model.proto.graph for model in self.source.loaded.values()]
        nodes = (name for graph in graphs for node in graph.node for name in (node.name, *node.output))
        return {*nodes, *(tensor.name for graph in graphs for tensor in graph.initializer)}

    def require_replaceable(self) -> None:
        """Only random models that are as we wrote them may go, and side files that the source would give again."""
        output = self.path
        if output.is_symlink() or output.is_file():
            raise OnnxInitError(f"The output '{output}' is a file or a link, and must be a folder. Change -o.")
        if not output.absolute().parent.is_dir():
            raise OnnxInitError(f"The output's folder '{output.parent}' does not exist. Create it, or change -o.")
        sources = (self.source.root, *self.source.models.values(), *self.source.side_files.values())
        if any(path.resolve().is_relative_to(output.resolve()) for path in sources):
            raise OnnxInitError(f"Writing '{output}' would replace the source. Pass another folder to -o.")
        held = [path for path in sorted(output.rglob("*")) if path.is_symlink() or not path.is_dir()]
        names = (output_names(self.source, anonymize) for anonymize in (False, True))
        ours = {output / each[model] for each in names for model in self.source.models}
        models = [self._earlier_at(path) for path in held if path in ours]
        disposable = {
            path.resolve() for each in models if each.model and each.is_disposable for path in each.model.files
        }
        lost = [
            path.relative_to(output).as_posix()
            for path in held
            if path.is_symlink() or not (path.resolve() in disposable or (disposable and self._is_our_copy(path)))
        ]
        if lost:
            raise OnnxInitError(
                f"The output '{output}' holds {some(lost)}, which would be lost: only an unchanged, random output is "
                "replaced. Delete it, or pass a new folder to -o."
            )

    def _earlier_at(self, path: Path) -> Earlier:
        self._earlier[path] = self._earlier[path].current() if path in self._earlier else Earlier(path)
        return self._earlier[path]

    def _is_our_copy(self, copy: Path) -> bool:
        """Whether it is one of the source's side files, as any of the options would write it."""
        for name, source in self.source.side_files.items():
            if source.name != copy.name:
                continue
            if filecmp.cmp(source, copy, shallow=False):
                return True
            if not side_files.is_copied_as_it_is(name):
                found = _without_places(self._cleaner(False, False).clean(name, copy))
                cleaners = (self._cleaner(*options) for options in ((True, False), (True, True), (False, False)))
                for cleaner, classes in product(cleaners, {None, self._classes}):
                    if found == _without_places(with_classes(cleaner.clean(name, source), classes, name)):
                        return True
        return False


def _without_places(settings: Any) -> Any:
    """Where the tensors lie depends on the run."""
    for _, value in side_files.entries(settings):
        if isinstance(value, dict):
            value.pop(SHARED, None)
    return settings
