"""Point the `shared_initializers` of a genai_config.json at the places where the tensors now lie.

GenAI reads those bytes itself, and hands them to the model under the entry's name (its src/models/model.cpp).
"""

import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from onnxinit.storage import wire
from onnxinit.storage.model import notes
from onnxinit.storage.settings import SHARED
from onnxinit.storage.side_files import entries


def mend_shared_initializers(
    settings: Any, staged: Path, name: str, old_names: Mapping[str, Mapping[str, str]]
) -> None:
    """`old_names` has each model of the output, with the old name of each tensor that was renamed."""
    sections = [each for _, each in entries(settings) if isinstance(each, dict) and isinstance(each.get(SHARED), list)]
    folder = posixpath.dirname(name)
    places = {model: _places(staged / model, old_names[model]) for model in old_names} if sections else {}
    for section in sections:
        own = posixpath.join(folder, str(section.get("filename")))
        models = sorted(places, key=lambda model: model != own)
        mended = (_mended(entry, folder, {model: places[model] for model in models}) for entry in section[SHARED])
        section[SHARED] = list(filter(None, mended))


def _mended(entry: Any, folder: str, places: Mapping[str, Mapping[str, dict[str, str]]]) -> dict[str, Any] | None:
    """The section's own model comes first. An entry for a tensor that no model has is dropped."""
    name = str(entry.get("name")) if isinstance(entry, dict) else ""
    found = [(model, tensors[name]) for model, tensors in places.items() if name in tensors]
    if not found:
        return None
    mended: dict[str, Any] = entry | {"name": found[0][1]["name"]}
    files = [(posixpath.join(posixpath.dirname(model), at["location"]), at) for model, at in found if "location" in at]
    if not files:  # In a stripped model it lies nowhere, until a refill mends it again.
        return mended | {"data_file": ""}
    # Two models that read one place share the tensor's memory.
    wanted = posixpath.join(folder, str(entry.get("data_file")))
    file, place = next((each for each in files if each[0] == wanted), files[0])
    mended["data_file"] = posixpath.relpath(file, folder or ".")
    for key in ("offset", "length"):
        mended[key] = int(place[key]) if isinstance(entry.get(key), int) else place[key]
    return mended


def _places(path: Path, old_names: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Each initializer's name and place, by the name that it had in the source."""
    with path.open("rb") as file:
        graph = onnx.ModelProto.FromString(wire.skim(file, path.stat().st_size)[0]).graph
    return {old_names.get(each.name, each.name): notes(each) | {"name": each.name} for each in graph.initializer}
