"""What `verify` returns, and the result for a folder."""

from dataclasses import dataclass
from pathlib import Path

from onnxinit.results.brief import Brief
from onnxinit.results.runs import Verification


@dataclass(frozen=True)
class Timing:
    """A model's latency beside its source's.

    Example: `onnxinit.verify("fresh.onnx", "model.onnx", time=True).timing.seconds`
    """

    seconds: float  # the median run
    source_seconds: float
    runs: int  # of each, in turns
    operator_changes: tuple[str, ...] | None  # between the optimized graphs, unless the runtime cannot save those


@dataclass(frozen=True)
class Survivor:
    """A learned tensor of the source that the audit found.

    Example: `onnxinit.verify("model.onnx", "model.onnx").audit.survivors[0].found_in`
    """

    name: str
    found_in: str


@dataclass(frozen=True, repr=False)
class Audit(Brief):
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
class VerifyResult(Brief):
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
class FolderResult[Result](Brief):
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
