"""What the public functions return. The command line's tables and JSON are made from these."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import ModelProto

from onnxinit.draw.rules import Rule

Action = Literal["drawn", "reset", "kept", "stripped", "refused"]
Evidence = Literal["user", "exporter", "place", "values", "assumed"]
Status = Literal["verified", "unverified", "skipped"]
Result = TypeVar("Result")


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: tuple[int, ...]
    dtype: str
    size: int
    role: str
    layer: str | None  # the node that a learned tensor belongs to
    learned: bool
    action: Action
    reason: str
    fan_in: float | None = None
    fan_out: float | None = None
    mean: float | None = None  # of the fresh values, before any quantization
    std: float | None = None
    spread: float | None = None  # the std of the present values; only `inspect` measures it
    evidence: Evidence = field(kw_only=True)  # what the verdict rests on
    labels: tuple[str, ...] | None = None  # of class labels; only `inspect` reads them


@dataclass(frozen=True)
class ReluReport:
    name: str
    swapped: bool
    slope_shape: tuple[int, ...] | None
    reason: str | None  # why it stayed, or why its slope is shared


@dataclass(frozen=True)
class NormReport:
    name: str  # of a convolution
    restored: bool
    reason: str | None  # why it has no new BatchNormalization


@dataclass(frozen=True, eq=False)
class Trainable:
    role: str  # such as weight, embedding, bias, scale or slope
    values: NDArray[Any]
    is_statistic: bool  # a running mean or variance, which gets no gradient
    decays: bool  # Weight decay suits weights and embeddings. He et al. spare the slopes.

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.values, dtype, copy=copy)


@dataclass(frozen=True)
class OutputReport:
    name: str
    dtype: str
    shape: tuple[int, ...]
    std: float | None  # None unless it is a float tensor with values
    peak: float | None
    source_shape: tuple[int, ...] | None = None
    change: float | None = None  # |output - source's output| / |source's output|


@dataclass(frozen=True)
class Verification:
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


@dataclass(frozen=True)
class LayerGain:
    name: str
    gain: float | None
    reason: str | None  # why it has none
    aim: float = 1  # the RMS that it was scaled to


@dataclass(frozen=True)
class Disclosure:
    """What a stand-in took from its source."""

    numbers: int
    bits: int  # at most
    layers: int  # and norms, whose outputs were matched
    measured_on: str  # "given inputs", "made-up inputs", or "tensors" if the source does not run


@dataclass(frozen=True)
class Anonymized:
    names: dict[str, str]  # the old one for each new one. The file does not hold them.
    remaining: tuple[str, ...]  # the names that callers or runtimes need


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median run
    source_seconds: float
    runs: int  # of each, in turns
    operator_changes: tuple[str, ...] | None  # between the optimized graphs, unless the runtime cannot save those


@dataclass(frozen=True)
class Scrubbed:
    removed: int
    remaining: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Written:
    source: Path | None
    output: Path | None  # None for a ModelProto that was given no output
    dry_run: bool
    verification: Verification
    data_file: Path | None = None  # the output's, if it has one
    model: ModelProto | None = field(default=None, repr=False)  # the result, if it went to no file


@dataclass(frozen=True, kw_only=True)
class ReinitResult(Written):
    rule: Rule
    seed: int
    tensors: tuple[TensorReport, ...]
    learned_remaining: int  # values that the choice left as trained
    relus: tuple[ReluReport, ...]
    calibration: tuple[LayerGain, ...] | None
    scrubbed: Scrubbed | None
    notes: tuple[str, ...]
    batchnorms: tuple[NormReport, ...] = ()
    disclosure: Disclosure | None = None
    anonymized: Anonymized | None = None


@dataclass(frozen=True, kw_only=True)
class PreluResult(Written):
    slope: float
    relus: tuple[ReluReport, ...]


@dataclass(frozen=True, kw_only=True)
class StripResult(Written):
    tensors: tuple[TensorReport, ...]
    learned_remaining: int
    scrubbed: Scrubbed
    anonymized: Anonymized | None = None
    weights_file: Path | None = None


@dataclass(frozen=True, kw_only=True)
class RefitResult(Written):
    given: tuple[str, ...]
    cast: tuple[str, ...]  # of those, the floats that had another width
    not_given: tuple[str, ...]  # of the learned tensors


@dataclass(frozen=True)
class Inspection:
    source: Path | None
    rule: Rule
    tensors: tuple[TensorReport, ...]
    learned_remaining: int


@dataclass(frozen=True)
class Survivor:
    name: str
    found_in: str


@dataclass(frozen=True)
class Audit:
    interface_changes: tuple[str, ...]
    learned_tensors: int
    survivors: tuple[Survivor, ...]
    outputs_match: bool = False  # the model computes what its source does
    weightless: bool = False  # the source lacks learned values, so they cannot be looked for
    disclosed: tuple[str, ...] = ()  # in a stand-in: the source's vectors that its statistics resemble


@dataclass(frozen=True)
class VerifyResult:
    source: Path | None
    verification: Verification
    audit: Audit | None
    timing: Timing | None = None


@dataclass(frozen=True)
class FolderResult(Generic[Result]):
    source: Path  # the folder, or the one that holds all the files
    models: tuple[Result, ...]  # one for each file, in the order of their names
    output: Path | None = None
    copied: tuple[str, ...] = ()  # the configuration and tokenizer files
    left_out: tuple[str, ...] = ()  # all else that the source has


@dataclass(frozen=True)
class LayerSignal:
    name: str
    op_type: str
    rms: float | None  # None if the run did not reach it
    peak: float | None
    dead: float | None  # the share of its channels that were zero throughout, after its Relu if it has one
    overflows: bool  # the peak is beyond its type's range


@dataclass(frozen=True)
class Signal:
    source: Path | None
    provider: str
    input_shapes: dict[str, tuple[int, ...]]
    layers: tuple[LayerSignal, ...]
    explodes_at: str | None
    vanishes_at: str | None
    overflows_at: str | None
    device_nodes: int | None = None  # off the CPU: how many of the probe's nodes ran on the device
    advice: str | None = None  # what would mend a signal that goes wrong, if anything of ours does
