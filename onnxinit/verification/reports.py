"""Describe a run's outputs, and hold them against what the model declares."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxinit.compare.terms import Difference
from onnxinit.graph.nodes import Graph
from onnxinit.graph.shapes import dtype, fits, shape_of
from onnxinit.results.runs import OutputReport
from onnxinit.runtime.outputs import Outputs, floats_in, shape_of_output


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


def describe(
    outputs: Outputs, references: Outputs | None = None, differences: Mapping[str, Difference] | None = None
) -> tuple[OutputReport, ...]:
    reports = []
    for name, output in outputs.items():
        report = _describe(name, output)
        if references and differences and name in differences:
            found = differences[name]
            report = replace(
                report,
                source_shape=shape_of_output(references[name]),
                change=found.change,
                task=found.task,
                agreement=found.agreeing.ratio,
                cosine=found.cosine.ratio,
            )
        reports.append(report)
    return tuple(reports)


def _describe(name: str, output: Any) -> OutputReport:
    values = floats_in(output)
    if values is not None:
        values = values[np.isfinite(values)]  # The others are a mask's fill.
    return OutputReport(
        name=name,
        dtype=output.dtype.name if isinstance(output, np.ndarray) else "sequence",
        shape=shape_of_output(output),
        std=None if values is None else float(values.std()),
        peak=None if values is None else float(abs(values).max()),
    )
