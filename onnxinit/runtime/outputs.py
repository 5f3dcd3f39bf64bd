"""Read what a run returned, be it tensors, sequences or maps."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxinit.graph.stored import Array

Outputs = Mapping[str, Any]


def floats_in(output: Any) -> Array | None:
    """Return the floats in a tensor, a sequence or a ZipMap's list of dictionaries, if it has any."""
    if isinstance(output, dict):
        return floats_in(np.array(list(output.values())))
    if isinstance(output, list):
        parts = [part.ravel() for part in map(floats_in, output) if part is not None]
        return np.concatenate(parts) if parts else None
    if isinstance(output, np.ndarray) and "float" in output.dtype.name and output.size:
        return output.astype(np.float64)
    return None


def rms(values: Array) -> float:
    return math.sqrt(np.einsum("i,i", values.ravel(), values.ravel()) / values.size)


def not_finite(outputs: Outputs) -> list[str]:
    """The names of those that hold NaN or an infinity."""
    names = []
    for name, output in outputs.items():
        values = floats_in(output)
        if values is not None and not np.isfinite(values).all():
            names.append(name)
    return names


def shape_of_output(output: Any) -> tuple[int, ...]:
    return (len(output),) if isinstance(output, list) else np.shape(output)
