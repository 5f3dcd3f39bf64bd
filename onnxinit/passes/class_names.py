"""Remove the old class names from the metadata of a model whose head has another size now."""

import ast
import json
import re
from contextlib import suppress

from onnx import ModelProto

from onnxinit.passes.editor import retain
from onnxinit.passes.scrub import parts
from onnxinit.storage.side_files import entries

_ABOUT_CLASSES = re.compile(r"nc|names|.*(label|class|categor|character).*", re.IGNORECASE)
_NOT_THE_AUTHOR_S = ("onnxinit", "pkg.", "namespace")  # our recipes, and PyTorch's records


def forget_classes(model: ModelProto, old: int, new: int) -> list[str]:
    """Return the keys that were removed. An entry that gives the count gets the new one."""
    removed = []
    for kind, part in parts(model):
        if kind not in ("model", "graph", "value"):
            continue
        if _lists_names("", str(part.doc_string), old):
            part.ClearField("doc_string")
            removed.append(f"{kind} doc_string")
        stale = []
        for entry in part.metadata_props:
            key, text = str(entry.key), str(entry.value)
            if _ABOUT_CLASSES.fullmatch(key) and text.strip() == str(old):
                entry.value = str(new)
            elif not key.startswith(_NOT_THE_AUTHOR_S) and _lists_names(key, text, old):
                stale.append(entry.key)
        retain(part.metadata_props, lambda entry, gone=stale: entry.key not in gone)  # type: ignore[misc]
        removed += map(str, stale)
    return removed


def _lists_names(key: str, text: str, count: int) -> bool:
    """Under a key that says so, any list does: one of characters leaves out the blank. Elsewhere the count must fit."""
    parsed = _parse(text)
    if parsed is None:
        items = re.split(r"[\n,;|]", text.strip())
        return len(items) > 1 and (bool(_ABOUT_CLASSES.fullmatch(key)) or len(items) == count > 2)
    for inner_key, value in entries(parsed, key):
        if isinstance(value, list | tuple | dict) and value:
            items = [*value, *value.values()] if isinstance(value, dict) else list(value)
            is_table = not isinstance(value, dict) or len({type(each) for each in value.values()}) == 1
            has_names = is_table and any(isinstance(each, str) for each in items)
            if has_names and (len(value) == count or _ABOUT_CLASSES.fullmatch(str(inner_key))):
                return True
    return False


def _parse(text: str) -> object:
    """Ultralytics writes a Python dict, and most others JSON."""
    for parse in (json.loads, ast.literal_eval) if text.lstrip().startswith(("[", "{", "(")) else ():
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parse(text)
    return None
