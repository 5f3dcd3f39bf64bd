"""Rebuild the rotary caches of a model whose data file is missing (Su et al., arXiv 2104.09864)."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onnxinit.errors import some
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Role
from onnxinit.passes.job import Job
from onnxinit.storage.payloads import Readable

DEFAULT_BASE = 10000.0  # the paper's
CONFIGURATIONS = ("config.json", "genai_config.json")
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


def rebuild_rotary_caches(job: Job) -> bool:
    if not job.model.absent_bytes or job.history.stripped:
        return False
    rebuilt: dict[tuple[float, str], list[str]] = {}
    for finding in job.analysis.findings:
        stored = finding.stored
        use = finding.uses[0]
        if stored.absent and stored.is_float and len(stored.shape) == 2 and use.role is Role.FORMULA and use.end.node:
            wave = use.end.node.facts.input_names[use.end.slot]
            base, origin = _base(job.model.path, "local" in stored.name)
            stored.assign(Rotary(stored, base, wave.startswith("sin")))
            rebuilt.setdefault((base, origin), []).append(stored.name)
    for (base, origin), names in rebuilt.items():
        job.notes.append(
            f"The rotary caches {some(names)} were rebuilt with the base {base:g}, {origin}, and no scaling."
        )
    return bool(rebuilt)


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
