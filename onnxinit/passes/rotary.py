"""Rebuild the rotary caches of a model whose data file is missing (Su et al., arXiv 2104.09864)."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onnxinit.errors import some
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Role
from onnxinit.storage.payloads import Readable
from onnxinit.verdicts.findings import Analysis

DEFAULT_BASE = 10000.0  # the paper's
CONFIGURATIONS = ("config.json", "genai_config.json")
LOCAL_KEYS = ("rope_local_base_freq", "sliding_attention")  # where a base is that of the layers with a window


class Rotary(Readable):
    """Row p holds the cosines or the sines of p * base ** (-i / width)."""

    def __init__(self, like: Stored, base: float, is_sine: bool) -> None:
        self.dtype, self.width, self.nbytes = like.dtype, like.shape[-1], like.size * like.dtype.itemsize
        self.frequencies, self.wave = base ** -(np.arange(self.width) / self.width), np.sin if is_sine else np.cos

    def read(self, start: int, stop: int) -> bytes:
        row_bytes = self.width * self.dtype.itemsize
        angles = np.outer(np.arange(start // row_bytes, -(-stop // row_bytes)), self.frequencies)
        return bytes(self.wave(angles).astype(self.dtype).tobytes()[start % row_bytes :][: stop - start])


def rebuild_rotary_caches(analysis: Analysis) -> list[str]:
    """Return a note on each base that was used."""
    rebuilt: dict[tuple[float, str], list[str]] = {}
    for finding in analysis.findings:
        stored, use = finding.stored, finding.uses[0]
        if stored.absent and stored.is_float and len(stored.shape) == 2 and use.role is Role.FORMULA and use.end.node:
            wave = use.end.node.facts.input_names[use.end.slot]
            base, origin = _base(analysis.graph.model.path, "local" in stored.name)
            stored.assign(Rotary(stored, base, wave.startswith("sin")))
            rebuilt.setdefault((base, origin), []).append(stored.name)
    return [
        f"The rotary caches {some(names)} were rebuilt with the base {base:g}, {origin}, and no scaling."
        for (base, origin), names in rebuilt.items()
    ]


def _base(model: Path | None, is_local: bool) -> tuple[float, str]:
    for path in (model.with_name(name) for name in CONFIGURATIONS) if model else ():
        with suppress(OSError, ValueError):
            bases = dict(_bases(json.loads(path.read_bytes()), False))
            if base := bases.get(is_local) or bases.get(not is_local):
                return base, f"from {path.name}"
    return DEFAULT_BASE, "the default, since no config.json beside the model has a rope_theta"


def _bases(settings: Any, is_local: bool) -> Iterator[tuple[bool, float]]:
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if key in ("rope_theta", LOCAL_KEYS[0]) and isinstance(value, int | float) and value > 1:
            yield is_local or key in LOCAL_KEYS, float(value)
        elif "vision" not in key:
            yield from _bases(value, is_local or key in LOCAL_KEYS)
