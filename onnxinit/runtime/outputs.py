"""Read what a run returned, be it tensors, sequences or maps."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxinit.compare.terms import DEEP_FILL, is_float
from onnxinit.graph.stored import Array
from onnxinit.structure.context import Context

Outputs = Mapping[str, Any]


def floats_in(output: Any) -> Array | None:
    """Return the floats in a tensor, a sequence or a ZipMap's list of dictionaries, if it has any."""
    if isinstance(output, dict):
        return floats_in(np.array(list(output.values())))
    if isinstance(output, list):
        parts = [part.ravel() for part in map(floats_in, output) if part is not None]
        return np.concatenate(parts) if parts else None
    if isinstance(output, np.ndarray) and is_float(output) and output.size:
        return output.astype(np.float64)
    return None


def rms(values: Array) -> float:
    return math.sqrt(np.einsum("i,i", values.ravel(), values.ravel()) / values.size)


def not_finite(outputs: Outputs, context: Context) -> list[str]:
    """The names of this model's outputs that hold NaN, or an infinity that is no mask's fill."""
    return [name for name, output in outputs.items() if not _is_finite(output, name, context)]


def _is_finite(output: Any, name: str, context: Context) -> bool:
    values = output if isinstance(output, np.ndarray) and is_float(output) else floats_in(output)
    if values is None:
        return True
    is_finite = np.isfinite(values)
    if is_finite.all():
        return True
    stored = context.output_terms[name].fills
    fills = [-math.inf if fill <= -DEEP_FILL else fill for fill in stored]  # Float16 cannot hold a deep one.
    return bool(is_finite.any() and np.isin(values[~is_finite].astype(np.float64), fills).all())


def shape_of_output(output: Any) -> tuple[int, ...]:
    return (len(output),) if isinstance(output, list) else np.shape(output)
