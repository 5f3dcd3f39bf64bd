"""What a run of a model showed."""

from dataclasses import dataclass, field
from typing import Literal

from onnxinit.compare.terms import Task
from onnxinit.results.brief import Brief

Status = Literal["verified", "unverified", "skipped"]


@dataclass(frozen=True)
class OutputReport:
    """One output of a run.

    Example: `onnxinit.verify("model.onnx").verification.outputs[0].peak`
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    std: float | None  # None unless it is a float tensor with values
    peak: float | None
    source_shape: tuple[int, ...] | None = None
    change: float | None = None  # what a tolerance is held against; docs/gate.md has its rule
    task: Task | None = None  # what it seems to hold, if it was compared
    agreement: float | None = None  # the share of those classes or detections that agree with the source's
    cosine: float | None = None  # between its vectors and the source's, on average


@dataclass(frozen=True, repr=False)
class Verification(Brief):
    """What running a model showed.

    Example: `onnxinit.verify("model.onnx").verification.status == "verified"`
    """

    status: Status
    reason: str | None = None  # why it is unverified, and what helps
    provider: str | None = None
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: tuple[OutputReport, ...] = ()
    warnings: tuple[str, ...] = ()
    cpu_nodes: tuple[str, ...] | None = None  # off the CPU: the nodes that ran on the CPU all the same
    cpu_difference: float | None = None  # off the CPU: the largest relative distance from a CPU run
    zero_slope_change: float | None = None  # the largest relative distance from the source with slopes of 0
    device_nodes: int | None = None  # off the CPU: how many nodes ran on the device


SKIPPED = Verification("skipped")
