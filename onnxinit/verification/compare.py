"""Describe a run's outputs, and compare them with another run's and with what the model declares."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxinit.graph.nodes import Graph
from onnxinit.graph.shapes import dtype, fits, shape_of
from onnxinit.results import OutputReport
from onnxinit.runtime.outputs import Outputs, floats_in, rms, shape_of_output


def change(output: Any, reference: Any) -> float | None:
    """Return the distance from the reference, relative to the reference's size. From all zeros, any is infinite."""
    new = floats_in(output)
    old = floats_in(reference)
    if new is None or old is None or new.shape != old.shape:
        return None
    with np.errstate(all="ignore"):
        distance = rms(new - old)
        size = rms(old)
    if not size:
        return math.inf if distance else 0.0
    return distance / size


def largest_change(outputs: Outputs, references: Outputs) -> float:
    """Float outputs that differ in shape are infinitely far apart.

    Integers follow from floats and may flip, so they count only where there are no floats: by the share that differs.
    """
    changes = []
    for name, reference in references.items():
        if floats_in(reference) is not None:
            found = change(outputs.get(name), reference)
            changes.append(math.inf if found is None else found)
    if not changes:
        changes = [_share_that_differs(outputs.get(name), reference) for name, reference in references.items()]
    return float(np.max(changes, initial=0))  # Unlike Python's max, it passes NaN on.


def _share_that_differs(output: Any, reference: Any) -> float:
    new = np.asarray(output, object)
    old = np.asarray(reference, object)
    if not old.size:
        return 0
    return float(np.mean(new != old)) if new.shape == old.shape else math.inf


def mismatches(outputs: Outputs, graph: Graph) -> Iterator[str]:
    """Say where an output has another type or shape than the model declares."""
    for value in graph.main.outputs:
        output = outputs.get(value.name)
        wanted = dtype(value)
        if not isinstance(output, np.ndarray) or wanted is None:
            continue
        if output.dtype != wanted:
            yield f"output {value.name!r} is {output.dtype.name} but is declared as {wanted.name}"
        declared = shape_of(value.declared)
        if declared is not None and not fits(output.shape, declared):
            yield f"output {value.name!r} has the shape {list(output.shape)} but is declared as {list(declared)}"


def describe(outputs: Outputs, references: Outputs | None = None) -> tuple[OutputReport, ...]:
    return tuple(_describe(name, output, (references or {}).get(name)) for name, output in outputs.items())


def _describe(name: str, output: Any, reference: Any) -> OutputReport:
    values = floats_in(output)
    return OutputReport(
        name=name,
        dtype=output.dtype.name if isinstance(output, np.ndarray) else "sequence",
        shape=shape_of_output(output),
        std=None if values is None else float(values.std()),
        peak=None if values is None else float(abs(values).max()),
        source_shape=None if reference is None else shape_of_output(reference),
        change=change(output, reference),
    )
