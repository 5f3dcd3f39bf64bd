"""Describe and compare what a run returned."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxinit.graph.nodes import Graph
from onnxinit.graph.shapes import fits, shape_of
from onnxinit.graph.stored import Array
from onnxinit.results import OutputReport
from onnxinit.runtime.inputs.user import dtype

Outputs = Mapping[str, Any]


def numbers(output: Any) -> Array | None:
    """Return the floats in a tensor, a sequence or a ZipMap's list of dictionaries, if it has any."""
    if isinstance(output, dict):
        return numbers(np.array(list(output.values())))
    if isinstance(output, list):
        parts = [part.ravel() for part in map(numbers, output) if part is not None]
        return np.concatenate(parts) if parts else None
    is_float = isinstance(output, np.ndarray) and "float" in output.dtype.name and output.size
    return output.astype(np.float64) if is_float else None


def rms(values: Array) -> float:
    return math.sqrt(np.einsum("i,i", values.ravel(), values.ravel()) / values.size)


def not_finite(outputs: Outputs) -> list[str]:
    found = ((name, numbers(output)) for name, output in outputs.items())
    return [name for name, values in found if values is not None and not np.isfinite(values).all()]


def change(output: Any, reference: Any) -> float | None:
    """Return the distance from the reference, relative to the reference's size. From all zeros, any is infinite."""
    new, old = numbers(output), numbers(reference)
    if new is None or old is None or new.shape != old.shape:
        return None
    with np.errstate(all="ignore"):
        distance, size = rms(new - old), rms(old)
    return distance / size if size else distance and math.inf


def largest_change(outputs: Outputs, references: Outputs) -> float:
    """Float outputs that differ in shape are infinitely far apart.

    Integers follow from floats and may flip, so they count only where there are no floats: by the share that differs.
    """
    if all(numbers(reference) is None for reference in references.values()):
        pairs = ((np.asarray(outputs.get(name), object), np.asarray(each, object)) for name, each in references.items())
        shares = (np.mean(new != old) if new.shape == old.shape else math.inf for new, old in pairs if old.size)
        return float(max(shares, default=0))
    changes = [
        math.inf if (found := change(outputs.get(name), reference)) is None else found
        for name, reference in references.items()
        if numbers(reference) is not None
    ]
    return float(np.max(changes, initial=0))


def misfits(outputs: Outputs, graph: Graph) -> Iterator[str]:
    for value in graph.main.outputs:
        output, declared, wanted = outputs.get(value.name), shape_of(value.declared), dtype(value)
        if not isinstance(output, np.ndarray) or wanted is None:
            continue
        if output.dtype != wanted:
            yield f"output {value.name!r} is {output.dtype.name} but is declared as {wanted.name}"
        if declared is not None and not fits(output.shape, declared):
            yield f"output {value.name!r} has the shape {list(output.shape)} but is declared as {list(declared)}"


def shape_of_output(output: Any) -> tuple[int, ...]:
    return (len(output),) if isinstance(output, list) else np.shape(output)


def describe(outputs: Outputs, references: Outputs | None = None) -> tuple[OutputReport, ...]:
    reports = []
    for name, output in outputs.items():
        values, reference = numbers(output), (references or {}).get(name)
        kind = output.dtype.name if isinstance(output, np.ndarray) else "sequence"
        std, peak = (None, None) if values is None else (float(values.std()), float(abs(values).max()))
        old_shape = None if reference is None else shape_of_output(reference)
        reports.append(
            OutputReport(name, kind, shape_of_output(output), std, peak, old_shape, change(output, reference))
        )
    return tuple(reports)
