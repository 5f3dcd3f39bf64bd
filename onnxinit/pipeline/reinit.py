"""`reinit`: give every learned tensor a fresh value."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from onnxinit.draw.rules import DEFAULT_SLOPE, FactorType, FanRule, RndType, Scheme
from onnxinit.draw.values import Draw, reproducibly
from onnxinit.errors import OnnxInitError, some
from onnxinit.init.fill import Filler
from onnxinit.init.modifiers import add_jitter, apply_modifiers
from onnxinit.init.plan import Plan, make_plan
from onnxinit.init.ranges import quantized_activations
from onnxinit.init.report import report
from onnxinit.options import DrawOptions, Options, Patterns
from onnxinit.passes.job import Job
from onnxinit.passes.order import COMPLETING, cleaning, edits
from onnxinit.passes.split import split_shared_tensors
from onnxinit.pipeline.deliver import Destination, Output, verifying_device
from onnxinit.pipeline.family import Member
from onnxinit.pipeline.public import public
from onnxinit.results.rewrites import LayerGain, ReinitResult
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.samples import Inputs
from onnxinit.runtime.inputs.user import InputShapes
from onnxinit.storage import recipe
from onnxinit.storage.load import MAX_FILE_BYTES, ModelLike
from onnxinit.storage.write import Progress

if TYPE_CHECKING:  # What an option needs is imported when it is given.
    from onnxinit.init.source_statistics import SourceStatistics
    from onnxinit.runtime.runner import Runner
    from onnxinit.verification.run import Run


@public
def reinit(
    model: ModelLike,
    output: Output = None,
    *,
    kaiming: bool = False,
    scheme: Scheme | None = None,
    rnd_type: RndType | None = None,
    factor_type: FactorType | None = None,
    magnitude: float | None = None,
    fan_rule: FanRule = "shape",
    seed: int | None = 0,
    calibrate: bool = False,
    zero_residual: bool = False,
    jitter: float = 0,
    like_source: bool = False,
    compressible: bool = False,
    prelu: bool = False,
    slope: float = DEFAULT_SLOPE,
    channel_shared: bool = False,
    batchnorm: bool = False,
    classes: int | None = None,
    forget_bias: float | None = None,
    only: Patterns | None = None,
    keep: Patterns = (),
    op_types: Patterns | None = None,
    learned: Patterns = (),
    without_data: bool = False,
    scrub: bool = True,
    anonymize: bool = False,
    external_data: bool = False,
    dry_run: bool = False,
    verify: bool = True,
    device: str = "auto",
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
    progress: Progress | None = None,
) -> ReinitResult:
    """Redraw the weights by the fan rule, reset biases and norms, and keep the constants.

    A path is written to `output`, by default `NAME.reinit.onnx` beside it. A ModelProto with no `output` comes back
    as the result's `model`. The argument is never changed. On OnnxInitError, nothing has been written.

    Example: `onnxinit.reinit("model.onnx", "fresh.onnx", kaiming=True, seed=1)`
    """
    return reinit_file(Member.alone(model, Options.of(locals())), output)


def reinit_file(member: Member, output: Output) -> ReinitResult:
    """The steps of `reinit`, for a lone file or for one of several."""
    options = member.options
    _require_consistent(options)

    # Load.
    job = member.load(verifying_device(options))
    destination = Destination(job, output, recipe.REINIT, member.name_data_file)
    job.run(COMPLETING)

    # Measure the source.
    statistics = measure_source_of(job, member.family.draws) if options.draw.like_source else None

    # Edit the graph.
    job.run(edits(options))

    # Classify and select, and only then remove the names and the metadata that verdicts rest on.
    selection = job.selection
    member.require_possible(selection)
    _require_room(job, destination)
    _note_absent_values(job)
    maker = InputMaker(job.context, job.user_inputs, is_drawn=not options.draw.like_source)
    job.run(cleaning(options))
    ledger = selection.ledger(selection.random_once_replaced())

    # Plan.
    plan = make_plan(selection, options, member.family.draws)
    apply_modifiers(plan, options.draw)

    with reproducibly(plan.rule.rnd_type):
        # Fit the plan to a run, fill and quantize.
        gains = fit_and_fill(plan, maker, options.draw, statistics)
        member.remember(plan)

        # Stage, verify and publish.
        _record_recipe(job, plan)
        in_data_file = options.file.external_data or job.history.had_data_file
        written = destination.deliver(ledger, partial(_check, job), in_data_file)

    return ReinitResult(
        **written,
        rule=plan.rule,
        seed=plan.seed,
        tensors=report(plan),
        learned_remaining=selection.learned_remaining,
        relus=job.relus,
        calibration=gains,
        scrubbed=job.scrubbed,
        batchnorms=job.batchnorms,
        notes=(*job.notes, *plan.notes),
        disclosure=statistics.disclosure() if statistics else None,
        anonymized=job.anonymized,
    )


def fit_and_fill(
    plan: Plan, maker: InputMaker, options: DrawOptions, statistics: SourceStatistics | None
) -> tuple[LayerGain, ...] | None:
    """Return what calibration did, if it was asked for."""
    filler = Filler(plan)
    gains = None
    if options.calibrate:
        from onnxinit.init.calibrate import calibrate

        gains = calibrate(filler, maker, options.jitter)
    if statistics:
        from onnxinit.init.match_statistics import match_statistics

        match_statistics(filler, maker, statistics)
    add_jitter(plan, options.jitter)
    filler.fill_and_quantize(maker)
    return gains


def _require_consistent(options: Options) -> None:
    if options.slopes.channel_shared and not options.slopes.prelu:
        raise OnnxInitError("--channel-shared is about new slopes. Add --prelu.")


def _require_room(job: Job, destination: Destination) -> None:
    if not destination.output and not job.options.write.dry_run and job.model.absent_bytes > MAX_FILE_BYTES:
        raise OnnxInitError("The filled model would be over 2 GiB, too large for a ModelProto. Pass an output.")


def _note_absent_values(job: Job) -> None:
    """Unless `strip` removed them, the user may not know."""
    absent = [finding.stored.name for finding in job.selection.chosen_in_order() if finding.stored.absent]
    if absent and not job.history.stripped:
        job.notes.append(f"The file had no values for {some(absent)}. They are filled like any other.")


def measure_source_of(job: Job, earlier: Mapping[str, Draw] = {}) -> SourceStatistics:
    from onnxinit.init.source_statistics import measure_source

    job.run([split_shared_tensors])  # It changes no value, and gives each tensor one role.
    job.selection.require_possible()
    plan = make_plan(job.selection, job.options, earlier)
    return measure_source(plan, InputMaker(job.context, job.user_inputs))


def _record_recipe(job: Job, plan: Plan) -> None:
    options = job.options
    measured_on: dict[str, object] = {}
    if options.draw.calibrate or options.draw.like_source or quantized_activations(plan):
        measured_on |= {name: list(shape) for name, shape in job.user_inputs.shapes.items()}
        measured_on |= dict.fromkeys(job.user_inputs.values, "given")
    made = options.recipe(measured_on)
    if plan.selection.learned_remaining and (earlier := recipe.history(job.model.proto)):
        made["earlier"] = earlier
    if not options.file.anonymize:
        made |= job.choice.recipe()
    recipe.forget(job.model.proto, recipe.REFIT)
    recipe.record(job.model.proto, recipe.REINIT, **made)


def _check(job: Job, subject: Runner, source: Runner) -> Run:
    """A constant that was replaced is the likeliest cause of a failure, so that names what was assumed."""
    try:
        return _run_checks(job, subject, source)
    except OnnxInitError as error:
        assumed = [each.stored.name for each in job.selection.chosen_in_order() if each.verdict.evidence == "assumed"]
        if assumed:
            error.args = (f"{error} Replaced on no evidence: {some(assumed)}. If one is a constant, --keep it.",)
        raise


def _run_checks(job: Job, subject: Runner, source: Runner) -> Run:
    from onnxinit.verification.cost import warn_of_changed_cost
    from onnxinit.verification.health import require_finite_on_zeros, require_no_overflow, warn_of_useless_outputs
    from onnxinit.verification.run import verify_output

    is_stand_in = job.options.draw.like_source
    run = verify_output(subject, source, job.user_inputs, is_drawn=not is_stand_in)
    require_finite_on_zeros(run)
    if not is_stand_in:  # A stand-in's sizes are its source's.
        warn_of_useless_outputs(run)
    subject.close()  # The next checks open other sessions, and one copy of the weights in memory is enough.
    require_no_overflow(run, unless_source_overflows=is_stand_in)
    warn_of_changed_cost(run, is_stand_in)
    return run
