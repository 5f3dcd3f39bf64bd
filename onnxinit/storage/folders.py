"""Find the files of a model that has several, and write a folder of them whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnxinit.errors import OnnxInitError, some
from onnxinit.storage import paths
from onnxinit.storage.load import load
from onnxinit.storage.scratch import scratch_folder
from onnxinit.storage.stage import is_ours, restrict

Models = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]  # a folder, or several files

# What the loaders of ONNX Runtime GenAI, Transformers, Diffusers and Piper read. Nothing else is ever copied.
_COMPANION = re.compile(
    r"((genai|generation|tokenizer|(audio_|pre|video_pre)?processor|scheduler)_)?config\.json|model_index\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|normalizer|chat_template)\.json|chat_template\.jinja"
    r"|(vocab|merges|tokens)\.txt|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|(source|target)\.spm|.*\.onnx\.json"
)
_PATH_SETTING = re.compile(rb'''("\w*(?:path|file)"\s*:\s*")(?:[/~]|[A-Za-z]:[\\/])(?:[^"\\]|\\.)*"''')


@dataclass
class Folder:
    """Each file goes by its path from the root."""

    root: Path
    models: dict[str, Path]
    others: dict[str, Path]  # all else that a folder holds, or for listed files, the companions beside them

    @classmethod
    def of(cls, given: Models, output: Path | None = None) -> "Folder":
        listed = [Path(given)] if isinstance(given, str | os.PathLike) else [Path(each) for each in given]
        if len(listed) == 1 and listed[0].is_dir():
            root, found = listed[0], list(_walk(listed[0], output))
            models = [path for path in found if path.suffix.lower() == ".onnx"]
        elif folders := [str(path) for path in listed if path.is_dir()]:
            raise OnnxInitError(f"{some(folders)} is a folder among other paths. Pass one folder, or only files.")
        else:
            models = sorted({Path(os.path.abspath(path)) for path in listed})  # noqa: PTH100 - links keep their names
            root = Path(os.path.commonpath([path.parent for path in models] or [Path()]))
            found = sorted(path for beside in {path.parent for path in models} for path in beside.glob("*"))
            found = [path for path in found if _COMPANION.fullmatch(path.name)]
        if not models:
            raise OnnxInitError(f"'{root}' holds no .onnx file. Pass the folder that has the model.")
        named = {path.relative_to(root).as_posix(): path for path in (*models, *filter(Path.is_file, found))}
        chosen = {name: path for name, path in named.items() if path in set(models)}
        return cls(root, chosen, {name: path for name, path in named.items() if name not in chosen})

    @property
    def companions(self) -> dict[str, Path]:
        return {name: path for name, path in self.others.items() if _COMPANION.fullmatch(path.name)}

    def strangers(self) -> dict[str, Path]:
        """What is neither a model, nor its data, nor a companion."""
        data = {path for model in self.models.values() for path in load(model, without_data=True).data_files}
        others = ((name, path) for name, path in self.others.items() if not _COMPANION.fullmatch(path.name))
        return {name: path for name, path in others if path.resolve() not in data}

    def default_output(self, tag: str) -> Path:
        root = Path(os.path.abspath(self.root))  # noqa: PTH100
        return (self.root.parent if self.root.name == root.name else root.parent) / f"{root.name}.{tag}"

    def require_replaceable(self, output: Path) -> None:
        """Only an earlier output of the same files may be replaced, since all else in it would be lost."""
        if output.is_symlink() or output.is_file():
            raise OnnxInitError(f"The output '{output}' is a file or a link, and must be a folder. Change -o.")
        if not output.absolute().parent.is_dir():
            raise OnnxInitError(f"The output's folder '{output.parent}' does not exist. Create it, or change -o.")
        if any(path.resolve().is_relative_to(output.resolve()) for path in (self.root, *self.models.values())):
            raise OnnxInitError(f"Writing '{output}' would replace the source. Pass another folder to -o.")
        held = {path.relative_to(output).as_posix(): path for path in output.rglob("*") if not path.is_dir()}
        ours = [load(path) for name, path in held.items() if name in self.models and is_ours(path)]
        replaceable = {path.resolve() for model in ours for path in model.files}
        replaceable |= {path.resolve() for name, path in held.items() if ours and name in self.companions}
        if foreign := [name for name, path in held.items() if path.resolve() not in replaceable]:
            raise OnnxInitError(
                f"The output '{output}' holds {some(foreign)}, which would be lost. Pass a new or empty folder to -o."
            )

    @contextmanager
    def staging(self, output: Path, scrub: bool) -> Iterator[Path]:
        """What is written in this folder becomes `output`, with the companions, if the block ends well."""
        try:
            with scratch_folder(output.absolute().parent) as scratch:
                for name in (*self.models, *self.companions):
                    (scratch / "new" / name).parent.mkdir(parents=True, exist_ok=True)
                yield scratch / "new"
                for name, path in self.companions.items():
                    _copy(path, scratch / "new" / name, scrub)
                restrict(scratch / "new", [self.root, *filter(Path.exists, [output])])
                self.require_replaceable(output)
                if output.exists():
                    output.rename(scratch / "old")
                (scratch / "new").rename(output)
        except OSError as error:
            raise paths.unwritable(output, error) from error


def _walk(root: Path, output: Path | None) -> Iterator[Path]:
    """Hidden files and folders, such as .git, are no part of a model, and nor is an output inside it."""
    for folder, inner, names in os.walk(root):
        visible = (name for name in sorted(inner) if not name.startswith("."))
        inner[:] = [name for name in visible if not output or Path(folder, name).resolve() != output.resolve()]
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _copy(source: Path, target: Path, scrub: bool) -> None:
    if scrub and source.name.endswith("config.json"):  # Transformers notes where the checkpoint lay.
        target.write_bytes(_PATH_SETTING.sub(rb'\1"', source.read_bytes()))
    else:
        shutil.copyfile(source, target)
    restrict(target, [source])
