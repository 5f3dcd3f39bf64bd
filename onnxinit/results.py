"""What the public functions return. The command line's tables and JSON are made from these."""

from collections.abc import Sized
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import ModelProto

from onnxinit.compare.terms import Task as Task
from onnxinit.draw.rules import Rule

Action = Literal["drawn", "reset", "kept", "stripped", "refused"]
Evidence = Literal["user", "exporter", "place", "values", "assumed"]
Status = Literal["verified", "unverified", "skipped"]
Noise = Literal["plain", "sized", "like source"]
MeasuredOn = Literal["given inputs", "made-up inputs", "tensors"]

LONGEST_FIELD = 160  # characters in a repr, which is two lines


class _Brief:
    """A result prints in a few lines. Its repr leaves out empty fields, and counts the items of long ones."""

    def __repr__(self) -> str:
        values = ((each.name, getattr(self, each.name)) for each in fields(self) if each.repr)  # type: ignore[arg-type]
        shown = (f"{name}={_brief(value)}" for name, value in values if value not in (None, (), {}))
        return f"{type(self).__name__}({', '.join(shown)})"


def _brief(value: object) -> str:
    text = repr(value)
    if len(text) <= LONGEST_FIELD or not isinstance(value, Sized):
        return text
    return f"{text[:LONGEST_FIELD]}..." if isinstance(value, str) else f"<{len(value)} items>"


@dataclass(frozen=True)
class TensorReport:
    """One stored value, with its verdict and what becomes of it.

    Example: `onnxinit.inspect("model.onnx").tensors[0].fan_in`
    """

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
    unproven: int = 0  # numbers in a kept tensor that nothing explains, and that stay on the evidence's word alone


@dataclass(frozen=True)
class ReluReport:
    """What became of one Relu.

    Example: `onnxinit.relu_to_prelu("model.onnx").relus[0].slope_shape`
    """

    name: str
    swapped: bool
    slope_shape: tuple[int, ...] | None
    reason: str | None  # why it stayed, or why its slope is shared


@dataclass(frozen=True)
class NormReport:
    """Whether one convolution got a BatchNormalization.

    Example: `onnxinit.reinit("model.onnx", batchnorm=True).batchnorms[0].reason`
    """

    name: str  # of a convolution
    restored: bool
    reason: str | None  # why it has no new BatchNormalization


@dataclass(frozen=True, eq=False)
class Trainable:
    """A learned tensor for a training loop. NumPy takes it as its values.

    Example: `onnxinit.trainable("model.onnx")["0.weight"].values.shape`
    """

    role: str  # such as weight, embedding, bias, scale or slope
    values: NDArray[Any]
    is_statistic: bool  # a running mean or variance, which gets no gradient
    decays: bool  # Weight decay suits weights and embeddings. He et al. spare the slopes.

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.values, dtype, copy=copy)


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
class Verification(_Brief):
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


@dataclass(frozen=True)
class LayerGain:
    """What calibration did to one layer.

    Example: `onnxinit.reinit("model.onnx", calibrate=True).calibration[0].gain`
    """

    name: str
    gain: float | None
    reason: str | None  # why it has none
    aim: float = 1  # the RMS that it was scaled to


@dataclass(frozen=True)
class Disclosure:
    """What a stand-in took from its source.

    Example: `onnxinit.reinit("model.onnx", like_source=True).disclosure.bits`
    """

    numbers: int
    bits: int  # at most
    layers: int  # and norms, whose outputs were matched
    measured_on: MeasuredOn  # "tensors" if the source does not run


@dataclass(frozen=True, repr=False)
class Anonymized(_Brief):
    """The names that went, and those that stayed.

    Example: `onnxinit.strip("model.onnx", anonymize=True).anonymized.names`
    """

    names: dict[str, str]  # the old one for each new one. The file does not hold them.
    remaining: tuple[str, ...]  # the names that callers or runtimes need


@dataclass(frozen=True)
class Timing:
    """A model's latency beside its source's.

    Example: `onnxinit.verify("fresh.onnx", "model.onnx", time=True).timing.seconds`
    """

    seconds: float  # the median run
    source_seconds: float
    runs: int  # of each, in turns
    operator_changes: tuple[str, ...] | None  # between the optimized graphs, unless the runtime cannot save those


@dataclass(frozen=True, repr=False)
class Scrubbed(_Brief):
    """How many texts about the author's machine were removed, and what metadata remains.

    Example: `onnxinit.strip("model.onnx").scrubbed.remaining`
    """

    removed: int
    remaining: tuple[str, ...]
    number_lists: tuple[str, ...] = ()  # of those, the ones that hold a list of numbers, which may come from training


@dataclass(frozen=True, kw_only=True, repr=False)
class Written(_Brief):
    """What every rewrite returns."""

    source: Path | None
    output: Path | None  # None for a ModelProto that was given no output
    dry_run: bool
    verification: Verification
    data_file: Path | None = None  # the output's, if it has one
    model: ModelProto | None = field(default=None, repr=False)  # the result, if it went to no file


@dataclass(frozen=True, kw_only=True, repr=False)
class ReinitResult(Written):
    """What `reinit` did.

    Example: `onnxinit.reinit("model.onnx", only="10.*").learned_remaining`
    """

    rule: Rule
    seed: int
    tensors: tuple[TensorReport, ...]
    learned_remaining: int  # values that the choice left as trained
    relus: tuple[ReluReport, ...]
    calibration: tuple[LayerGain, ...] | None
    scrubbed: Scrubbed
    notes: tuple[str, ...]
    batchnorms: tuple[NormReport, ...] = ()
    disclosure: Disclosure | None = None
    anonymized: Anonymized | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class PreluResult(Written):
    """What `relu_to_prelu` did.

    Example: `onnxinit.relu_to_prelu("model.onnx").verification.zero_slope_change`
    """

    slope: float
    relus: tuple[ReluReport, ...]
    slope_reason: str | None = None  # why it has that slope, if none was given


@dataclass(frozen=True, kw_only=True, repr=False)
class StripResult(Written):
    """What `strip` did.

    Example: `onnxinit.strip("model.onnx").output.stat().st_size`
    """

    tensors: tuple[TensorReport, ...]
    learned_remaining: int
    scrubbed: Scrubbed
    anonymized: Anonymized | None = None
    weights_file: Path | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class RefitResult(Written):
    """What `refit` did.

    Example: `onnxinit.refit("fresh.onnx", "model.onnx").not_given`
    """

    given: tuple[str, ...]
    cast: tuple[str, ...]  # of those, the floats that had another width
    not_given: tuple[str, ...]  # of the learned tensors
    tied: tuple[str, ...] = ()  # not given themselves, and filled from the tensor that they are tied to
    random: tuple[str, ...] = ()  # that are still random, which only `partial` allows
    redone: tuple[str, ...] = ()  # what the exporter had done to a checkpoint's tensors, and was done again


@dataclass(frozen=True, repr=False)
class Inspection(_Brief):
    """The plan that `reinit` would carry out.

    Example: `onnxinit.inspect("model.onnx", keep="0.*").learned_remaining`
    """

    source: Path | None
    rule: Rule
    tensors: tuple[TensorReport, ...]
    learned_remaining: int


@dataclass(frozen=True)
class Survivor:
    """A learned tensor of the source that the audit found.

    Example: `onnxinit.verify("model.onnx", "model.onnx").audit.survivors[0].found_in`
    """

    name: str
    found_in: str


@dataclass(frozen=True, repr=False)
class Audit(_Brief):
    """What a model shares with its source.

    Example: `onnxinit.verify("fresh.onnx", "model.onnx").audit.survivors`
    """

    interface_changes: tuple[str, ...]
    learned_tensors: int
    survivors: tuple[Survivor, ...]
    outputs_match: bool = False  # the model computes what its source does
    weightless: bool = False  # the source lacks learned values, so they cannot be looked for
    disclosed: tuple[str, ...] = ()  # in a stand-in: the source's vectors that its statistics resemble
    unexplained: int = 0  # numbers that both models hold and no formula gives, a few in each tensor


@dataclass(frozen=True)
class SampleReport:
    """The samples that a model was run on, given or made up.

    Example: `onnxinit.verify("model.onnx", "model.onnx", tolerance=0.01).samples.worst`
    """

    count: int
    are_made_up: bool
    median_change: float | None = None  # None if there was nothing to compare with
    worst: str | None = None  # the name of the sample that moved most
    worst_change: float | None = None
    untried: tuple[str, ...] = ()  # what made-up inputs could not reach


@dataclass(frozen=True, repr=False)
class VerifyResult(_Brief):
    """What `verify` found.

    Example: `onnxinit.verify("model.onnx", device="cpu").verification.warnings`
    """

    source: Path | None
    verification: Verification
    audit: Audit | None
    timing: Timing | None = None
    tolerance: float | None = None  # that was asked for
    agreement: float | None = None  # that was asked for
    samples: SampleReport | None = None  # under a gate, or if several were given


@dataclass(frozen=True, repr=False)
class ReduceResult(_Brief):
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


@dataclass(frozen=True, repr=False)
class FolderResult[Result](_Brief):
    """The results for a model of several files.

    Example: `onnxinit.reinit_all("trained", dry_run=True).left_out`
    """

    source: Path  # the folder, or the one that holds all the files
    models: tuple[Result, ...]  # one for each file, in the order of their names
    output: Path | None = None
    copied: tuple[str, ...] = ()  # the configuration and tokenizer files
    left_out: tuple[str, ...] = ()  # all else that the source has
    number_lists: tuple[str, ...] = ()  # the copied settings that hold a list of numbers, which may come from training
    anonymized: bool = False  # so the copied files have lost their texts
    survivors: tuple[Survivor, ...] = ()  # from `verify_all`: of the sources that have no namesake in the folder
    unsearched: tuple[str, ...] = ()  # and the files that it could not look into


@dataclass(frozen=True)
class LayerSignal:
    """The size of one layer's output.

    Example: `max(layer.rms for layer in onnxinit.signal("model.onnx").layers)`
    """

    name: str
    op_type: str
    rms: float | None  # None if the run did not reach it
    peak: float | None
    dead: float | None  # the share of its channels that were zero throughout, after its Relu if it has one
    overflows: bool  # the peak is beyond its type's range
    gradient: float | None = None  # its RMS, for an RMS of 1 at the logits. None unless it was asked for and reached.


@dataclass(frozen=True, repr=False)
class Signal(_Brief):
    """The size of every layer's output, and where it first goes wrong.

    Example: `onnxinit.signal("model.onnx").vanishes_at`
    """

    source: Path | None
    provider: str
    input_shapes: dict[str, tuple[int, ...]]
    layers: tuple[LayerSignal, ...]
    explodes_at: str | None
    vanishes_at: str | None
    overflows_at: str | None
    device_nodes: int | None = None  # off the CPU: how many of the probe's nodes ran on the device
    advice: str | None = None  # what would mend the problem, if anything of ours does
    problem: str | None = None  # what `verify` fails or warns of in the outputs
    gradient_explodes_at: str | None = None  # the first such layer from the outputs
    gradient_vanishes_at: str | None = None
