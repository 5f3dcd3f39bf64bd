"""Rebuild the rotary caches of a model whose data file is missing (Su et al., arXiv 2104.09864)."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Role
from onnxinit.passes.job import Job
from onnxinit.storage.payloads import Readable
from onnxinit.verdicts.findings import Finding

DEFAULT_BASE = 10000.0  # the paper's
CONFIGURATIONS = ("config.json", "genai_config.json")
BASE_KEYS = ("rope_theta", "rope_local_base_freq")
LOCAL_KEYS = ("rope_local_base_freq", "sliding_attention")  # where a base is that of the layers with a window


class Rotary(Readable):
    """Row p holds the cosines or the sines of p * base ** (-i / width)."""

    def __init__(self, like: Stored, base: float, is_sine: bool) -> None:
        self.dtype = like.dtype
        self.width = like.shape[-1]
        self.nbytes = like.size * like.dtype.itemsize
        self.frequencies = base ** -(np.arange(self.width) / self.width)
        self.wave = np.sin if is_sine else np.cos

    def read(self, start: int, stop: int) -> bytes:
        row_bytes = self.width * self.dtype.itemsize
        first_row, skipped_bytes = divmod(start, row_bytes)
        angles = np.outer(np.arange(first_row, math.ceil(stop / row_bytes)), self.frequencies)
        rows: bytes = self.wave(angles).astype(self.dtype).tobytes()
        return rows[skipped_bytes : skipped_bytes + stop - start]


class _Configuration(NamedTuple):
    """What the files beside a model say of its rotary embedding."""

    bases: dict[bool, float]  # by whether it is for the layers with a window
    origin: str  # of the bases, for a note
    scaling: str | None  # with the file that names it


def rebuild_rotary_caches(job: Job) -> bool:
    if not job.model.absent_bytes or job.history.stripped:
        return False
    caches = [finding for finding in job.analysis.findings if _is_missing_cache(finding)]
    if not caches:
        return False
    bases, origin, scaling = _read_configuration(job.model.path)
    if scaling:
        raise OnnxInitError(
            f"Cannot rebuild the rotary caches {some(each.stored.name for each in caches)}: {scaling}. "
            "Get the model's data file."
        )
    rebuilt: dict[float, list[str]] = {}
    for finding in caches:
        stored = finding.stored
        is_local = "local" in stored.name
        base = bases.get(is_local) or bases.get(not is_local) or DEFAULT_BASE
        end = finding.uses[0].end
        assert end.node
        stored.assign(Rotary(stored, base, is_sine=end.node.facts.input_names[end.slot].startswith("sin")))
        rebuilt.setdefault(base, []).append(stored.name)
    for base, names in rebuilt.items():
        job.notes.append(
            f"The rotary caches {some(names)} were rebuilt with the base {base:g}, {origin}, and no scaling."
        )
    return True


def _is_missing_cache(finding: Finding) -> bool:
    stored = finding.stored
    use = finding.uses[0]
    is_matrix = stored.is_float and len(stored.shape) == 2
    return stored.absent and is_matrix and use.role is Role.FORMULA and use.end.node is not None


def _read_configuration(model: Path | None) -> _Configuration:
    """The first file that has a base gives the bases, and any may name a scaling."""
    found = _Configuration({}, "the default, since no config.json beside the model has a rope_theta", None)
    if model is None:
        return found
    for name in CONFIGURATIONS:
        try:
            settings = list(_settings(json.loads(model.with_name(name).read_bytes()), is_local=False))
        except OSError, ValueError:
            continue
        bases = {is_local: float(value) for key, value, is_local in settings if _is_base(key, value)}
        if bases and not found.bases:
            found = found._replace(bases=bases, origin=f"from {name}")
        for key, value, _ in settings:
            if scaling := _scaling(key, value):
                return found._replace(scaling=f"{name} scales them by {scaling!r}, which onnxinit does not compute")
    return found


def _settings(section: Any, is_local: bool) -> Iterator[tuple[str, Any, bool]]:
    """Yield each key of the language model at any depth, its value, and whether it is for the layers with a window."""
    if not isinstance(section, dict):
        return
    for key, value in section.items():
        if "vision" not in key:
            yield key, value, is_local or key in LOCAL_KEYS
            yield from _settings(value, is_local or key in LOCAL_KEYS)


def _is_base(key: str, value: Any) -> bool:
    return key in BASE_KEYS and isinstance(value, int | float) and value > 1


def _scaling(key: str, value: Any) -> str | None:
    """transformers names the kind in `rope_type`, and older releases in the `type` of a `rope_scaling`."""
    kind = None
    if key == "rope_type":
        kind = value
    elif key == "rope_scaling" and isinstance(value, dict) and value:
        kind = value.get("rope_type") or value.get("type") or key
    return str(kind) if kind and kind != "default" else None
