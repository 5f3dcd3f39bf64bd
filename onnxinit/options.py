"""Every option of the commands, in frozen groups.

The command line's flags and help, the checks for conflicts, and the recipe in an output are all made from these fields.
This module imports neither onnx nor NumPy, so that the help is fast. For the same reason the groups have no `==` and no
`repr`, each of which costs time at every start.
"""

import math
import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import Field, asdict, dataclass, field, fields
from numbers import Integral, Real
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, get_args, get_origin

from onnxinit.draw.rules import DEFAULT_SLOPE, SCHEMES, FactorType, FanRule, RndType, Rule, Scheme, resolve
from onnxinit.errors import OnnxInitError, wrong_type

if TYPE_CHECKING:
    from onnxinit.runtime.inputs.samples import SampleSet
    from onnxinit.runtime.inputs.user import InputShapes
    from onnxinit.storage.write import Progress

Patterns = str | Iterable[str]

SEED_BYTES = 4  # of a seed that is drawn. Any reader of JSON holds that exactly.
DEFAULT_TIMEOUT = 600.0  # seconds. A slow converter must not pass for one that hangs.


class Description(NamedTuple):
    help: str
    metavar: str | None
    section: str | None  # of the help, if that is not its group's
    check: Callable[[Any], Any] | None  # raises for a bad value and returns a good one. None is not checked.
    sets_biases: bool  # of layers, which then must not share a tensor with a norm or a constant


def option(
    default: object,
    help: str,
    metavar: str | None = None,
    section: str | None = None,
    check: Callable[[Any], Any] | None = None,
    sets_biases: bool = False,
) -> Any:
    """Declare a field. Its flag follows from its name, and the values that the flag takes from its type."""
    return field(default=default, metadata={"description": Description(help, metavar, section, check, sets_biases)})


def flag_of(name: str) -> str:
    """A flag that is repeated for each value has the singular."""
    singular = {"op_types": "op_type", "inputs": "input", "input_shapes": "input_shape"}
    return "--" + singular.get(name, name).replace("_", "-")


def _check_slope(slope: float) -> float:
    if not math.isfinite(slope):
        raise OnnxInitError(f"The slope must be finite, not {slope}. Pass a number such as --slope 0.25.")
    return slope


def _check_jitter(std: float) -> float:
    if not 0 <= std < math.inf:
        raise OnnxInitError(f"The jitter must be finite and not negative, not {std}. Try --jitter 0.01.")
    return std


def _check_forget_bias(value: float) -> float:
    if not math.isfinite(value):
        raise OnnxInitError(f"The forget bias must be finite, not {value}. MXNet's default is 1.")
    return value


def _check_classes(count: int) -> int:
    if count < 1:
        raise OnnxInitError(f"A layer cannot have {count} outputs. Pass a positive number to --classes.")
    return count


def _check_tolerance(tolerance: float) -> float:
    if not 0 <= tolerance < math.inf:
        raise OnnxInitError(f"The tolerance must be finite and not negative, not {tolerance}. Try --tolerance 0.01.")
    if 1 <= tolerance < 100:  # It would pass an output of zeros, so it was most likely meant as a percentage.
        raise OnnxInitError(f"The tolerance is a share. For {tolerance:g}%, pass --tolerance {tolerance / 100:g}.")
    return tolerance


def _check_agreement(share: float) -> float:
    if not 0 <= share <= 1:
        raise OnnxInitError(f"The agreement is a share from 0 to 1, not {share}. For 99%, pass --agreement 0.99.")
    return share


def _check_pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.PatternError as error:
        raise OnnxInitError(
            f"{text!r} is no regular expression: {error}. Put \\ before each ( or [ in --match."
        ) from None
    return text


def _check_timeout(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise OnnxInitError(f"The timeout must be finite and positive, not {seconds}. Try --timeout 60.")
    return seconds


def _of_right_type(field: Field[Any], value: Any) -> Any:
    """NumPy's numbers become Python's, and patterns a tuple. Inputs are checked where they are read."""
    kinds = set(get_args(field.type)) or {field.type}
    if value is None and (NoneType in kinds or field.default is None):
        return None
    conformed: object
    if bool in kinds:
        wanted, conformed = "True or False", bool(value) if isinstance(value, Hashable) and value in (0, 1) else None
    elif int in kinds:
        wanted, conformed = "an integer", int(value) if isinstance(value, Integral) else None
    elif float in kinds:
        wanted, conformed = "a number", float(value) if isinstance(value, Real) else None
    elif Iterable[str] in kinds:
        wanted, conformed = "a string or several", _as_patterns(value)
    elif str in kinds or any(isinstance(kind, str) or get_origin(kind) is Literal for kind in kinds):
        wanted, conformed = "a string", value if isinstance(value, str) else None
    else:
        return value
    if conformed is None:
        raise wrong_type(field.name, value, wanted)
    return conformed


def _as_patterns(value: object) -> tuple[str, ...] | None:
    if value is None:
        return ()
    patterns = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    return patterns if all(isinstance(each, str) for each in patterns) else None


@dataclass(frozen=True, eq=False, repr=False)
class Group:
    """Options that belong together."""

    section: ClassVar[str]  # of the help

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Take and check the arguments that are this group's. One that a command lacks keeps its default."""
        values = {}
        for each in fields(cls):
            if each.name in arguments:
                value = arguments[each.name]
                description = each.metadata.get("description")
                if description:
                    value = _of_right_type(each, value)
                if description and description.check and value is not None:
                    value = description.check(value)
                values[each.name] = value
        return cls(**values)

    def given(self) -> list[str]:
        """The names of the options that are not at their defaults."""
        return [each.name for each in fields(self) if getattr(self, each.name) != each.default]


@dataclass(frozen=True, eq=False, repr=False)
class RuleOptions(Group):
    """The variance rule. The recipe has the `Rule` that they come to."""

    section = "Rule"
    kaiming: bool = option(False, "He et al.: gaussian, in, 2.")
    scheme: Scheme | None = option(None, f"A preset: {', '.join(SCHEMES)}.", "NAME")
    rnd_type: RndType | None = option(None, "The distribution.  [default: uniform]")
    factor_type: FactorType | None = option(None, "The fan to divide by.  [default: avg]")
    magnitude: float | None = option(None, "scale = sqrt(X / fan).  [default: 3]", "X")
    fan_rule: FanRule = option("shape", "MXNet's fans (the default), or the true ones.")


@dataclass(frozen=True, eq=False, repr=False)
class DrawOptions(Group):
    """What is done to the values that the rule gives."""

    section = "Rule"
    calibrate: bool = option(False, "Scale each layer so that its output has RMS 1.")
    zero_residual: bool = option(False, "Start each residual branch at zero.")
    jitter: float = option(0.0, "Draw biases and norms around their neutral values.", "STD", check=_check_jitter)
    compressible: bool = option(
        False, "Repeat a short random block through each tensor, so that the file zips small.", section="Stand-ins"
    )
    like_source: bool = option(
        False, "Give each layer its source's statistics, channel by channel. It discloses those.", section="Stand-ins"
    )
    forget_bias: float | None = option(
        None,
        "Set the bias of each LSTM's forget gates.",
        "X",
        section="Retraining",
        check=_check_forget_bias,
        sets_biases=True,
    )
    seed: int = option(0, "The same seed gives the same file.  [default: 0]", "N")

    @property
    def sets_biases(self) -> bool:
        given = self.given()
        return any(each.metadata["description"].sets_biases for each in fields(self) if each.name in given)


@dataclass(frozen=True, eq=False, repr=False)
class SlopeOptions(Group):
    """PRelu's slopes, whether the model has them or gets them."""

    section = "Slopes"
    slope: float = option(DEFAULT_SLOPE, f"PRelu's slope.  [default: {DEFAULT_SLOPE}]", "A", check=_check_slope)
    prelu: bool = option(False, "Also swap Relu for PRelu.")
    channel_shared: bool = option(False, "One slope a Relu, not one a channel.")


@dataclass(frozen=True, eq=False, repr=False)
class FileOptions(Group):
    """What the output holds besides its graph and its values, and where."""

    section = "Output"
    scrub: bool = option(True, "Remove the author's paths and source lines.  [default: scrub]")
    anonymize: bool = option(
        False, "Replace every name but those of inputs and outputs, and drop all metadata.", section="Stand-ins"
    )
    external_data: bool = option(False, "Put the weights in FILE.data.")


@dataclass(frozen=True, eq=False, repr=False)
class RetrainingOptions(Group):
    """Edits of the graph for a model that is to be trained."""

    section = "Retraining"
    batchnorm: bool = option(False, "Put back each BatchNormalization that was folded into a convolution.")
    classes: int | None = option(None, "Give the last layer N outputs.", "N", check=_check_classes)


@dataclass(frozen=True, eq=False, repr=False)
class ChoiceOptions(Group):
    """Which tensors change."""

    section = "Choice"
    only: Patterns | None = option(None, "Change only tensors or nodes with such names.", "GLOB")
    keep: Patterns = option((), "Leave tensors or nodes with such names as they are.", "GLOB")
    op_types: Patterns | None = option(None, "Change only layers of these types.", "Conv,Gemm")
    learned: Patterns = option((), "Treat these as learned, though they look fixed.", "GLOB")
    without_data: bool = option(False, "Do without a data file that is missing.")


@dataclass(frozen=True, eq=False, repr=False)
class CheckOptions(Group):
    """What `verify` requires of a model beyond running."""

    section = "Checks"
    require_fresh: bool = option(False, "Exit 1 if anything learned by SOURCE survives.")
    tolerance: float | None = option(
        None, "Exit 1 past this relative change from SOURCE or the CPU.", "X", check=_check_tolerance
    )
    agreement: float | None = option(
        None, "Exit 1 if under this share of the classes or detections agree.", "P", check=_check_agreement
    )
    time: bool = option(False, "Time it and SOURCE in turns, and compare their optimized graphs.")

    def gate(self) -> str | None:
        """The flag of a check that was asked for and compares outputs."""
        if self.tolerance is not None:
            return flag_of("tolerance")
        return flag_of("agreement") if self.agreement is not None else None

    def needing_a_source(self) -> str | None:
        """The flag of a check that was asked for and cannot do without --against."""
        if self.time:
            return flag_of("time")
        return flag_of("require_fresh") if self.require_fresh else None


@dataclass(frozen=True, eq=False, repr=False)
class FaultOptions(Group):
    """What `reduce` takes for the fault."""

    section = "Checks"
    match: str | None = option(None, "The output of the fault matches this.", "REGEX", check=_check_pattern)
    timeout: float = option(
        DEFAULT_TIMEOUT,
        f"A command that takes longer has failed.  [default: {DEFAULT_TIMEOUT:g}]",
        "SECONDS",
        check=_check_timeout,
    )

    def pattern(self) -> re.Pattern[str] | None:
        return None if self.match is None else re.compile(self.match, re.MULTILINE)


@dataclass(frozen=True, eq=False, repr=False)
class RunOptions(Group):
    """Where a model runs, and on what."""

    section = "Running"
    device: str = option("auto", "auto, cpu, or any installed provider: cuda, tensorrt, webgpu...", "NAME[:N]")
    input_shapes: InputShapes | None = option(None, "The shape of a made-up input.", "x:1,3,224,224")
    inputs: SampleSet | None = option(
        None, "A real input. verify also takes a set of samples.", "x=data.npy|sr=16000|all.npz|DIR"
    )


@dataclass(frozen=True, eq=False, repr=False)
class WriteOptions(Group):
    """How an output is written."""

    section = "Output"
    verify: bool = option(True, "Run the result before it is published.  [default: verify]", section="Running")
    dry_run: bool = option(False, "Show the plan, and write nothing.")
    progress: Progress | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Options:
    """All the groups. Those that a command lacks have their defaults."""

    rule: RuleOptions = field(default_factory=RuleOptions)
    draw: DrawOptions = field(default_factory=DrawOptions)
    slopes: SlopeOptions = field(default_factory=SlopeOptions)
    file: FileOptions = field(default_factory=FileOptions)
    retraining: RetrainingOptions = field(default_factory=RetrainingOptions)
    choice: ChoiceOptions = field(default_factory=ChoiceOptions)
    checks: CheckOptions = field(default_factory=CheckOptions)
    fault: FaultOptions = field(default_factory=FaultOptions)
    run: RunOptions = field(default_factory=RunOptions)
    write: WriteOptions = field(default_factory=WriteOptions)

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Options:
        """Sort a public function's arguments into the groups, and check them."""
        if arguments.get("seed", 0) is None:
            arguments = {**arguments, "seed": int.from_bytes(os.urandom(SEED_BYTES))}
        groups: dict[str, Any] = {each.name: each.type for each in fields(cls)}
        if (progress := arguments.get("progress")) is not None and not callable(progress):
            raise wrong_type("progress", progress, "a function of two numbers, or None")
        options = cls(**{name: group.of(arguments) for name, group in groups.items()})
        options._require_no_conflict()
        return options

    def _require_no_conflict(self) -> None:
        if not self.draw.like_source:
            return
        given = [*self.rule.given(), *self.retraining.given(), *self.draw.given()]
        excluded = [flag_of(name) for name in given if name not in ("like_source", "seed")]
        if excluded:
            raise OnnxInitError(
                f"--like-source takes every scale from the source, so it excludes {', '.join(excluded)}. Drop one side."
            )

    def resolve_rule(self) -> Rule:
        return resolve(**asdict(self.rule), slope=self.slopes.slope)

    def recipe(self, measured_on: Mapping[str, object]) -> dict[str, object]:
        """What an output records of the options of `reinit`. The choice adds its own. See docs/formats.md."""
        recorded = asdict(self.resolve_rule()) | asdict(self.draw) | asdict(self.slopes) | asdict(self.file)
        if measured_on:
            recorded["measured_on"] = measured_on
        return recorded | asdict(self.retraining)
