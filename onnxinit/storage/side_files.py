"""Which of a folder's other files its loaders read. Nothing else is ever copied, so a checkpoint cannot be.

The names are those of ONNX Runtime GenAI, Transformers, Transformers.js, Diffusers, Piper and sherpa-onnx.
"""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_SETTINGS = re.compile(
    r"(\w+_)?config\.json|config\.ya?ml|config_sentence_transformers\.json|(model_index|modules)\.json|.*\.onnx\.json"
)
_VOCABULARY = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|vocab|normalizer|chat_template)\.json|chat_template\.jinja"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|spm|(.*[._-])?bpe)\.model|bpe\.vocab|(source|target)\.spm|.*\.tiktoken"
    r"|(.*[._-])?tokens\.(txt|json)|(.*[._-])?lexicon([._-].*)?\.txt|.*\.(fst|far)"
)
_DICTIONARY = re.compile(r"(.*/)?(espeak-ng-data/.*|dict/.*\.utf8)")  # of pronunciations, and of Chinese words
MAX_FRACTIONS = 8  # in a list that is a setting, such as the means of an image's channels


def find(files: Mapping[str, Path]) -> dict[str, Path]:
    visible = {name: path for name, path in files.items() if not path.name.startswith(".") and path.is_file()}
    configurations = {name for name, path in visible.items() if _SETTINGS.fullmatch(path.name)}
    for name in [*configurations]:
        for key, value in entries(read_settings(visible[name])):
            if key == "config_filename" and isinstance(value, str) and value.endswith(".json"):
                configurations.add(posixpath.normpath(posixpath.join(posixpath.dirname(name), value)))
    return {
        name: path
        for name, path in visible.items()
        if is_vocabulary(name) or (name in configurations and _holds_settings(path))
    }


def is_vocabulary(name: str) -> bool:
    return bool(_VOCABULARY.fullmatch(posixpath.basename(name)) or _DICTIONARY.fullmatch(name))


def is_copied_as_it_is(name: str) -> bool:
    """A vocabulary's words may look like paths. Transformers has also noted real ones among its special tokens."""
    return is_vocabulary(name) and posixpath.basename(name) != "special_tokens_map.json"


def read_settings(path: Path) -> Any:
    """Return None unless it is JSON."""
    try:
        return json.loads(path.read_bytes()) if path.suffix == ".json" else None
    except ValueError, RecursionError:
        return None


def entries(settings: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every value at any depth, with the key that it stands under."""
    yield key, settings
    if isinstance(settings, dict):
        for inner, value in settings.items():
            yield from entries(value, inner)
    elif isinstance(settings, list):
        for value in settings:
            yield from entries(value, key)


def is_number_list(value: Any) -> bool:
    """Whether it is a list, or a list of lists, with more fractions than a setting has."""
    if not isinstance(value, list) or any(isinstance(each, dict) for each in value):
        return False
    return sum(isinstance(each, float) and not each.is_integer() for _, each in entries(value)) > MAX_FRACTIONS


def _holds_settings(path: Path) -> bool:
    """onnx saves a whole model as JSON too, and Piper's settings have the name that such a file would."""
    if path.suffix != ".json":
        return True
    settings = read_settings(path)
    if settings is None or any(key in ("initializer", "opsetImport", "opset_import") for key in _graph_keys(settings)):
        return False
    return not (path.name.endswith(".onnx.json") and any(is_number_list(value) for _, value in entries(settings)))


def _graph_keys(settings: Any) -> list[str]:
    if not isinstance(settings, dict):
        return []
    return [*settings, *(settings["graph"] if isinstance(settings.get("graph"), dict) else ())]
