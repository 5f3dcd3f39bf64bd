"""What a model's metadata records of the commands that made it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onnx import ModelProto, StringStringEntryProto

from onnxinit import __version__
from onnxinit.errors import OnnxInitError

FORMAT = 1
REINIT, PRELU, STRIP, REFIT = "onnxinit.reinit", "onnxinit.prelu", "onnxinit.strip", "onnxinit.refit"
LEDGER_KEYS = ("random", "trained", "fixed", "checksums")  # in the last entry alone


def entries(proto: ModelProto) -> list[StringStringEntryProto]:
    """Ours, in the order in which the commands ran."""
    return [entry for entry in proto.metadata_props if entry.key in (REINIT, PRELU, STRIP, REFIT)]


@contextmanager
def reading(key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OnnxInitError(f"The metadata entry {key!r} is damaged. Make the file again from its source.") from error


def record(proto: ModelProto, key: str, **recipe: Any) -> None:
    forget(proto, key)
    proto.metadata_props.add(key=key, value=json.dumps({"format": FORMAT, "version": __version__, **recipe}))


def forget(proto: ModelProto, key: str) -> None:
    for entry in [entry for entry in proto.metadata_props if entry.key == key]:
        proto.metadata_props.remove(entry)


def recall(proto: ModelProto, key: str) -> dict[str, Any] | None:
    text = next((entry.value for entry in proto.metadata_props if entry.key == key), None)
    if text is None:
        return None
    with reading(key):
        recipe: dict[str, Any] = json.loads(text)
        newer = recipe["format"] > FORMAT
    if newer:
        raise OnnxInitError(f"The metadata entry {key!r} has format {recipe['format']}. Upgrade onnxinit to read it.")
    return recipe


def history(proto: ModelProto) -> list[dict[str, Any]]:
    """The runs of `reinit` whose values it still holds, oldest first."""
    last = recall(proto, REINIT)
    if not last:
        return []
    return [*last.get("earlier", ()), {key: last[key] for key in last if key not in ("earlier", *LEDGER_KEYS)}]


def is_fresh(proto: ModelProto) -> bool:
    """Whether `reinit` made it, so that there is no training to lose."""
    return any(entry.key == REINIT for entry in proto.metadata_props)
