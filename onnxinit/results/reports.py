"""What `reduce` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from onnxinit.results.brief import Brief

Noise = Literal["plain", "sized", "like source"]


@dataclass(frozen=True, repr=False)
class ReduceResult(Brief):
    """The report that `reduce` wrote.

    Example: `onnxinit.reduce("model.onnx", lambda model, inputs: False, "report.zip").text`
    """

    source: Path | None
    output: Path
    fault: str  # how the report fails
    source_nodes: int
    operators: tuple[str, ...]  # of the nodes that are left
    checks: int
    is_interrupted: bool  # so it may not be the smallest
    noise: Noise  # what the values show of the real ones
    kept: tuple[str, ...]  # the tensors and inputs that have their real values
    members: tuple[str, ...]  # of the zip file
    size_bytes: int
    text: str  # of report.md
    names: dict[str, str]  # the old one for each new one. The report does not hold them.
