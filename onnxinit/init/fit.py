"""Fill a model by its plan, once more for each thing that has to be measured on it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from onnxinit.errors import CannotRunError, OnnxInitError, some
from onnxinit.init.calibrate import calibrate as calibrate_plan
from onnxinit.init.fill import Filler
from onnxinit.init.match_statistics import StandIn
from onnxinit.init.plan import Plan, add_jitter, make_compressible, open_forget_gates, zero_residuals
from onnxinit.init.ranges import estimate_ranges, measure_ranges
from onnxinit.results import Disclosure, LayerGain
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import UserInputs

RESCUING_JITTER = 0.01


@dataclass(frozen=True)
class Tuning:
    """What is done to the draws that the rule gives."""

    calibrate: bool = False
    zero_residual: bool = False
    jitter: float = 0
    compressible: bool = False
    like_source: bool = False
    forget_bias: float | None = None

    def require_consistent(self, rule_options: Mapping[str, object]) -> None:
        given = [name for name, value in {**rule_options, **asdict(self)}.items() if value and name != "like_source"]
        if self.like_source and given:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
            raise OnnxInitError(
                f"--like-source takes every spread from the source, so it excludes {flags}. Drop one side."
            )


@dataclass
class Measured:
    gains: tuple[LayerGain, ...] | None = None
    disclosure: Disclosure | None = None
    inputs: dict[str, object] = field(default_factory=dict)  # what the user gave for the runs, for the recipe
    notes: list[str] = field(default_factory=list)


def carry_out(plan: Plan, feeds: UserInputs, tuning: Tuning, dry_run: bool = False) -> Measured:
    """A dry run finishes the plan as far as that takes no run, and fills nothing."""
    graph, measured, jitter = plan.prepared.analysis.graph, Measured(), tuning.jitter
    if tuning.like_source and graph.model.absent_bytes:
        raise OnnxInitError("--like-source needs the trained weights, and this model has none. Pass the trained one.")
    if tuning.zero_residual:
        measured.notes.append(f"{zero_residuals(plan)} residual branches start at zero.")
    if tuning.forget_bias is not None:
        measured.notes.append(
            f"{open_forget_gates(plan, tuning.forget_bias)} LSTMs have a forget bias of {tuning.forget_bias:g}."
        )
    if tuning.compressible:
        make_compressible(plan)
    if dry_run:
        add_jitter(plan, jitter)
        return measured
    filler, maker = Filler(plan), InputMaker(graph, feeds)
    try:
        if tuning.calibrate:
            jitter = _calibrate(filler, maker, jitter, measured)
        if tuning.like_source:
            _make_stand_in(filler, maker, measured)
    except CannotRunError as error:
        option = "--calibrate" if tuning.calibrate else "--like-source"
        raise OnnxInitError(f"{option} has to run the model, which fails: {error}.") from error
    add_jitter(plan, jitter)
    filler.fill(ranges := estimate_ranges(plan))
    if ranges or tuning.calibrate or tuning.like_source:
        measured.inputs = {name: list(shape) for name, shape in feeds.shapes.items()} | dict.fromkeys(
            feeds.values, "given"
        )
    if ranges:
        try:
            filler.fill(ranges | measure_ranges(plan, maker))
            measured.notes.append("The ranges of the quantized activations come from a run with the fresh weights.")
        except CannotRunError as error:
            measured.notes.append(
                f"The ranges of the quantized activations come from the rule, as a run fails: {error}."
            )
    return measured


def _calibrate(filler: Filler, maker: InputMaker, jitter: float, measured: Measured) -> float:
    """Return the jitter that is still to be added."""
    plan, start = filler.plan, dict(filler.plan.draws)
    filler.fill(estimate_ranges(plan))
    measured.gains, is_finite = calibrate_plan(plan, maker)
    if not is_finite:
        plan.draws.update(start)
        add_jitter(plan, jitter or RESCUING_JITTER)
        filler.fill(estimate_ranges(plan))
        measured.gains, _ = calibrate_plan(plan, maker)
        if not jitter:
            measured.notes.append(
                f"With zero biases the run is not finite, so they have a jitter of {RESCUING_JITTER}."
            )
    if lowered := [gain for gain in measured.gains if gain.gain and gain.aim != 1]:
        names = some(gain.name for gain in lowered)
        measured.notes.append(f"Layers ahead of an exponential have the RMS {lowered[0].aim}: {names}.")
    return jitter if is_finite else 0


def _make_stand_in(filler: Filler, maker: InputMaker, measured: Measured) -> None:
    stand_in = StandIn(filler.plan, maker)
    stand_in.measure()
    if stand_in.problem:
        measured.notes.append(
            f"The source does not run, so only each tensor's statistics were taken: {stand_in.problem}."
        )
    else:
        filler.fill(estimate_ranges(filler.plan))
        stand_in.fit()
    measured.disclosure = stand_in.disclosure(any(feed.name not in maker.given.values for feed in maker.graph.inputs))
