"""What `reinit`, `relu_to_prelu`, `strip` and `inspect` return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from onnx import ModelProto

from onnxinit.draw.rules import Rule
from onnxinit.results.brief import Brief
from onnxinit.results.runs import Verification

Action = Literal["drawn", "reset", "kept", "stripped", "refused"]

Evidence = Literal["user", "exporter", "place", "values", "assumed"]

MeasuredOn = Literal["given inputs", "made-up inputs", "tensors"]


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
class Anonymized(Brief):
    """The names that went, and those that stayed.

    Example: `onnxinit.strip("model.onnx", anonymize=True).anonymized.names`
    """

    names: dict[str, str]  # the old one for each new one. The file does not hold them.
    remaining: tuple[str, ...]  # the names that callers or runtimes need


@dataclass(frozen=True, repr=False)
class Scrubbed(Brief):
    """How many texts about the author's machine were removed, and what metadata remains.

    Example: `onnxinit.strip("model.onnx").scrubbed.remaining`
    """

    removed: int
    remaining: tuple[str, ...]
    number_lists: tuple[str, ...] = ()  # of those, the ones that hold a list of numbers, which may come from training


@dataclass(frozen=True, kw_only=True, repr=False)
class Written(Brief):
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


@dataclass(frozen=True, repr=False)
class Inspection(Brief):
    """The plan that `reinit` would carry out.

    Example: `onnxinit.inspect("model.onnx", keep="0.*").learned_remaining`
    """

    source: Path | None
    rule: Rule
    tensors: tuple[TensorReport, ...]
    learned_remaining: int
