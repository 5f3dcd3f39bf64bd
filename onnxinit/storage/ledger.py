"""The part of a recipe that says which tensors are random, and the checksums that show whether that still holds.

It stands in the entry of the last command. docs/formats.md has its keys.
"""

import json
import mmap
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx import ModelProto, StringStringEntryProto

from onnxinit.storage import recipe
from onnxinit.storage.checksums import model_checksum, text_checksum
from onnxinit.storage.model import Model
from onnxinit.storage.text import text_format

DIGITS = 8  # hexadecimal, of each checksum
PREFIX, UNSET = "sum:", "?"
_CHECKSUMS = re.compile(rf'(?<="checksums": "{PREFIX})[0-9a-f]*')
Checksum = Callable[[], int]  # It is asked once the values have been written.


@dataclass(frozen=True)
class Ledger:
    """Tensors go by key. A checksum is None in a file of a release that had none."""

    random: dict[str, int | None] = field(default_factory=dict)  # learned, and given fresh values
    trained: tuple[str, ...] = ()  # learned, and not random
    fixed: dict[str, int | None] = field(default_factory=dict)  # kept on the word of a record that may be gone
    is_stripped: bool = False  # so each tensor without values is learned
    is_complete: bool = True  # A stripped file of 0.2.0 does not say what a `reinit` before it had drawn.


@dataclass(frozen=True)
class NewLedger:
    random: Mapping[str, Checksum]
    trained: tuple[str, ...]
    fixed: Mapping[str, Checksum]


def read(proto: ModelProto) -> Ledger | None:
    """Return None if no recipe lists tensors."""
    for entry in reversed(recipe.entries(proto)):
        made = recipe.recall(proto, entry.key) or {}
        if "random" in made or entry.key == recipe.STRIP:
            with recipe.reading(entry.key):
                return _parse(made, entry.key)
    return None


def lists_nothing_trained(proto: ModelProto) -> bool:
    """That is still true only if the model `is_unchanged`."""
    listed = read(proto)
    return listed is not None and not listed.trained and recipe.entries(proto)[-1].key != recipe.REFIT


def _parse(made: dict[str, Any], command: str) -> Ledger:
    digits = made.get("checksums", "").removeprefix(PREFIX)
    sums = (int(digits[at : at + DIGITS], 16) for at in range(0, len(digits), DIGITS) if UNSET not in digits)
    random = {key: next(sums, None) for key in made.get("random", made.get("blanked", ()))}
    fixed = {key: next(sums, None) for key in made.get("fixed", ())}
    return Ledger(random, tuple(made.get("trained", ())), fixed, command == recipe.STRIP, "random" in made)


class Seal:
    """Puts a ledger into a model's last recipe, with room for the checksums: the tensors', and then the model's."""

    def __init__(self, model: Model, ledger: NewLedger | None) -> None:
        self._model = model
        self._checksums = [*ledger.random.values(), *ledger.fixed.values()] if ledger else []
        self._blank = PREFIX + UNSET * DIGITS * (len(self._checksums) + 1)
        *earlier, last = recipe.entries(model.proto)
        for entry in earlier:
            _update(entry, dict.fromkeys(recipe.LEDGER_KEYS))
        if ledger:
            _update(last, {"random": [*ledger.random], "trained": ledger.trained, "fixed": [*ledger.fixed]})
        _update(last, {"checksums": self._blank})

    def _text(self, whole: int) -> str:
        sums = [*(checksum() for checksum in self._checksums), whole]
        return PREFIX + "".join(f"{each:0{DIGITS}x}" for each in sums)

    def complete_file(self, path: Path, data_files: list[Path]) -> None:
        whole = text_checksum(path.read_bytes(), data_files) if text_format(path) else model_checksum(self._model)
        text = self._text(whole).encode()
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            start = mapped.rfind(self._blank.encode())
            mapped[start : start + len(text)] = text

    def complete_proto(self, proto: ModelProto) -> None:
        last = recipe.entries(proto)[-1]
        last.value = last.value.replace(self._blank, self._text(model_checksum(self._model)))


def _update(entry: StringStringEntryProto, values: dict[str, Any]) -> None:
    """None removes a key."""
    with recipe.reading(entry.key):
        made = {key: value for key, value in json.loads(entry.value).items() if key not in values}
    entry.value = json.dumps(made | {key: value for key, value in values.items() if value is not None})


def is_unchanged(model: Model) -> bool | None:
    """Whether it is as onnxinit wrote it. None means that it has no checksum to tell by."""
    model = model.copy()
    entries = recipe.entries(model.proto)
    found = _CHECKSUMS.search(str(entries[-1].value)) if entries else None
    if not found:
        return None
    written, blank = PREFIX + found[0], PREFIX + UNSET * len(found[0])
    if model.is_text and model.path:
        now = text_checksum(model.path.read_bytes().replace(written.encode(), blank.encode()), model.data_files)
    else:
        entries[-1].value = entries[-1].value.replace(written, blank)
        now = model_checksum(model)
    return f"{now:0{DIGITS}x}" == found[0][-DIGITS:]
