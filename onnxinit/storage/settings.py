"""Take what is private out of a configuration file, and keep what it says of the models true."""

import json
import posixpath
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxinit.errors import OnnxInitError
from onnxinit.storage.side_files import MAX_FRACTIONS, entries, is_number_list, read_settings
from onnxinit.storage.text import UTF16_MARKS

SHARED = "shared_initializers"  # GenAI's list of tensors, each with its place in a data file
_ROOT = r"""(?:file://|~?/|[A-Za-z]:[\\/]|\\\\)"""
_PATH = re.compile(rf"""{_ROOT}.*[^\\/][\\/].*|[A-Za-z]:[\\/].*|~/.*""", re.DOTALL)  # which may hold spaces
# Within a text, nothing but a quote or the line's end shows where a path with spaces stops.
_PATH_IN_TEXT = re.compile(
    rf"""(?:^|(?<=[\s="'(\[,:]))(?!//){_ROOT}[\\/]?[^\s"',\\/][^"'\\/\r\n]*[\\/][^"'\r\n]*""", re.MULTILINE
)
_FRACTIONS_IN_TEXT = re.compile(rf"(?:\d\.\d+(?:e[-+]?\d+)?[\s,\[\]-]+\d*?){{{MAX_FRACTIONS}}}\d\.\d")
_PATH_KEY = re.compile(r".*(path|file|dir|directory|folder)s?", re.IGNORECASE)
_TEXT_KEY = re.compile(r".*(template|token|pattern|regex)s?|content")  # Their slashes are no paths.
# Loaders pick their code by these, so they are part of the architecture.
_KINDS = re.compile(
    r"(model_|rope_|phoneme_|problem_|image_processor_|feature_extractor_)?type|layer_types|(torch_)?dtype"
    r"|hidden_act(ivation)?|activation(_function)?|processor_class|_class_name|color_space|interpolation"
)
_SWITCH = re.compile(r"-?[\d.]+|true|false")  # GenAI's options for a provider are all texts.
_NAME_TABLE = re.compile(
    r".*(2idx?|_to_idx?|_id_map)|phoneme_map|.*(label|class|speaker|categor|vocab).*", re.IGNORECASE
)
_LABEL_TABLE = re.compile(r"(id2|idx2|id_to_|idx_to_).*")
_CLASS_KEYS = (
    r"(id|idx)(2|_to_)(label|class)|(label|class)(2|_to_)idx?|(num_)?(labels|classes)|(label|class)_(names|list)"
)
_CLASSES = re.compile(_CLASS_KEYS)
_CLASSES_IN_TEXT = re.compile(rf"^\s*({_CLASS_KEYS}|names|nc):", re.MULTILINE)


@dataclass(frozen=True)
class Cleaner:
    scrubs: bool
    anonymizes: bool
    model_names: Container[str]  # of the models' inputs, outputs and tensors, which may look like paths
    file_names: Mapping[str, str]  # the output's name for each file that is written

    def clean(self, name: str, path: Path) -> Any:
        """Return the settings that are to be written: JSON's values, or the text of a YAML file."""
        if path.suffix != ".json":
            text = _read_text(path)
            return _PATH_IN_TEXT.sub("", text) if self.scrubs else text
        settings = read_settings(path)
        if self.anonymizes:
            return self._anonymous(settings, "", posixpath.dirname(name))
        return self._scrubbed(settings, "") if self.scrubs else settings

    def _scrubbed(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            kept = (inner for inner in value if not self._is_path(inner, ""))
            return {inner: self._scrubbed(value[inner], inner) for inner in kept}
        if isinstance(value, list):
            return [self._scrubbed(each, key) for each in value]
        if not isinstance(value, str) or value in self.model_names or _TEXT_KEY.fullmatch(key):
            return value
        return "" if self._is_path(value, key) else _PATH_IN_TEXT.sub("", value)

    def _is_path(self, text: str, key: str) -> bool:
        is_path = _PATH.fullmatch(text) or (_PATH_KEY.fullmatch(key) and re.match(_ROOT, text))
        return bool(is_path) and text not in self.model_names

    def _anonymous(self, value: Any, key: str, folder: str) -> Any:
        """Keys, numbers and switches stay. A text stays only if it is known to be needed, and is None otherwise."""
        if key == SHARED:  # These are mended apart.
            return value
        if isinstance(value, dict):
            return self._anonymous_table(value, key, folder)
        if isinstance(value, list):
            cleaned = [self._anonymous(each, key, folder) for each in value]
            is_lost = any(new is None and old is not None for old, new in zip(value, cleaned, strict=True))
            return None if is_lost or is_number_list(value) else cleaned
        if not isinstance(value, str) or _KINDS.fullmatch(key) or _SWITCH.fullmatch(value):
            return value
        if value.replace("%d", "0") in self.model_names:
            return value
        if key == "name":  # Each step of a processor must have one.
            return key
        if written := self.file_names.get(posixpath.normpath(posixpath.join(folder, value))):
            return posixpath.join(*written.split("/")[folder.count("/") + bool(folder) :])
        return None

    def _anonymous_table(self, table: dict[str, Any], key: str, folder: str) -> dict[str, Any]:
        if _LABEL_TABLE.fullmatch(key):
            return {str(number): f"class{number}" for number in range(len(table))}
        numbers = sorted(value for value in table.values() if type(value) is int)
        if _NAME_TABLE.fullmatch(key) or (key and len(table) > 1 and numbers == [*range(len(table))]):
            ids = [value for value in table.values() if not any(isinstance(each, str) for _, each in entries(value))]
            return {f"class{value if type(value) is int else at}": value for at, value in enumerate(ids)}
        cleaned = {inner: self._anonymous(value, inner, folder) for inner, value in table.items()}
        kept = (inner for inner in table if cleaned[inner] is not None or table[inner] is None)
        return {inner: cleaned[inner] for inner in kept if not self._is_path(inner, "")}


def with_classes(settings: Any, count: int | None, name: str) -> Any:
    """Replace each table of another number of classes with one of plain names."""
    if count is None:
        return settings
    if isinstance(settings, str):
        if _CLASSES_IN_TEXT.search(settings):
            raise OnnxInitError(f"--classes cannot rewrite the classes in {name!r}. Move that file out of the folder.")
        return settings
    names = [f"class{number}" for number in range(count)]
    for _, table in entries(settings):
        for key, value in table.items() if isinstance(table, dict) else ():
            if not _CLASSES.fullmatch(key):
                continue
            if type(value) is int:
                table[key] = count
            elif isinstance(value, list) and len(value) != count:
                table[key] = names
            elif isinstance(value, dict) and len(value) != count:
                by_number = {str(number): each for number, each in enumerate(names)}
                by_name = {each: number for number, each in enumerate(names)}
                table[key] = by_number if _LABEL_TABLE.fullmatch(key) else by_name
    return settings


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith(UTF16_MARKS):
        return data.decode("utf-16", errors="replace")
    return data.decode(errors="surrogateescape")


def number_lists(settings: Any) -> list[str]:
    """The keys under which they hold one."""
    if isinstance(settings, str):
        return ["a setting"] if _FRACTIONS_IN_TEXT.search(settings) else []
    return list(dict.fromkeys(key for key, value in entries(settings) if is_number_list(value)))


def encode(settings: Any, path: Path) -> bytes:
    """A file that needed no change keeps its bytes."""
    if path.suffix != ".json":
        return path.read_bytes() if settings == _read_text(path) else str(settings).encode(errors="surrogateescape")
    return path.read_bytes() if settings == read_settings(path) else json.dumps(settings, indent=2).encode() + b"\n"
