"""`reinit`: give every learned tensor a fresh value."""

from dataclasses import asdict, replace

from onnxinit.draw.rules import DEFAULT_SLOPE, FactorType, FanRule, RndType, Scheme, checked_slope, resolve
from onnxinit.draw.values import reproducibly
from onnxinit.errors import OnnxInitError
from onnxinit.graph.index import index
from onnxinit.init.choice import Choice, Patterns
from onnxinit.init.fit import Tuning, carry_out
from onnxinit.init.plan import checked_jitter, make_plan, report
from onnxinit.init.prepare import prepare
from onnxinit.passes import strip as weightless
from onnxinit.passes.anonymize import anonymize as anonymize_model
from onnxinit.passes.batchnorm import restore_batchnorms
from onnxinit.passes.prelu import chosen_relus, swap_relus, why_none_swapped
from onnxinit.passes.resize_head import set_classes
from onnxinit.passes.scrub import scrub as scrub_metadata
from onnxinit.pipeline.deliver import Destination, Output
from onnxinit.pipeline.family import Member
from onnxinit.results import NormReport, ReinitResult, ReluReport, Verification
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import Inputs, InputShapes, UserInputs
from onnxinit.runtime.runner import Bench
from onnxinit.runtime.session import choose_device
from onnxinit.storage import recipe
from onnxinit.storage.load import MAX_FILE_BYTES, ModelLike, load
from onnxinit.storage.model import Model
from onnxinit.storage.write import Progress
from onnxinit.verification.cost import cost_changes
from onnxinit.verification.health import judge_health
from onnxinit.verification.run import verify as verify_run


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
    seed: int = 0,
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
    if channel_shared and not prelu:
        raise OnnxInitError("--channel-shared is about new slopes. Add --prelu.")
    slope, jitter, seed = checked_slope(slope), checked_jitter(jitter), int(seed)
    asked = {
        "kaiming": kaiming,
        "scheme": scheme,
        "rnd_type": rnd_type,
        "factor_type": factor_type,
        "magnitude": magnitude,
    }
    tuning = Tuning(calibrate, zero_residual, jitter, compressible, like_source, forget_bias)
    tuning.require_consistent(asked | {"fan_rule": fan_rule != "shape", "batchnorm": batchnorm, "classes": classes})
    rule = resolve(**asked, fan_rule=fan_rule, slope=slope)  # type: ignore[arg-type]
    runs_on = choose_device(device) if verify and not dry_run else None
    member = Member.of(model, Choice(only, keep, op_types, learned))
    loaded, choice = load(model, without_data), member.choice
    destination = replace(Destination.of(loaded, output, recipe.REINIT, dry_run, inputs), name_data=member.name_data)
    norms, new, notes = _edit_for_training(loaded, choice, batchnorm, classes)
    relus, slopes = tuple[ReluReport, ...](), list[str]()
    if prelu:
        maker = InputMaker(graph := index(loaded), member.given(graph, inputs, input_shapes))
        relus, slopes = swap_relus(maker, chosen_relus(choice, by_layer=True), slope, channel_shared, runs_on or CPU)
        if not slopes:
            notes.append(f"--prelu swapped nothing: {why_none_swapped(relus)}.")
    prepared = member.prepare(loaded, {*slopes, *new})
    if not dry_run and not destination.output and loaded.absent_bytes > MAX_FILE_BYTES:
        raise OnnxInitError("The filled model would be over 2 GiB, too large for a ModelProto. Pass an output.")
    feeds = member.given(prepared.analysis.graph, inputs, input_shapes)
    if weightless.is_marked(loaded) or prepared.was_stripped:
        weightless.unmark(loaded)
    anonymized = anonymize_model(prepared, member.family.aliases) if anonymize else None
    scrubbed = scrub_metadata(loaded.proto, removes=scrub)
    ledger = prepared.ledger(prepared.random_once_replaced())
    plan = make_plan(prepared, rule, seed, slope, member.family.draws)
    with reproducibly(rule.rnd_type):
        measured = carry_out(plan, feeds, tuning, dry_run)
    member.family.draws |= plan.by_identity() if member.name else {}
    made = (
        asdict(rule) | asdict(tuning) | {"seed": seed, "slope": slope, "prelu": prelu, "channel_shared": channel_shared}
    )
    made |= {"scrub": scrub, "anonymize": anonymize, "external_data": external_data}
    made |= {"measured_on": measured.inputs} if measured.inputs else {}
    made |= {"batchnorm": batchnorm, "classes": classes}
    made |= {"earlier": earlier} if prepared.learned_remaining and (earlier := recipe.history(loaded.proto)) else {}
    recipe.forget(loaded.proto, recipe.REFIT)
    recipe.record(loaded.proto, recipe.REINIT, **made, **({} if anonymize else choice.recipe()))

    def check(staged: Model, bench: Bench) -> Verification:
        return _check(staged, destination.source, bench, feeds, like_source)

    with reproducibly(rule.rnd_type):
        written = destination.deliver(loaded, ledger, check, runs_on, external_data or prepared.external, progress)
    return ReinitResult(
        **written,
        rule=rule,
        seed=seed,
        tensors=report(plan),
        learned_remaining=prepared.learned_remaining,
        relus=relus,
        calibration=measured.gains,
        scrubbed=scrubbed,
        batchnorms=norms,
        notes=(*notes, *prepared.notes, *measured.notes),
        disclosure=measured.disclosure,
        anonymized=anonymized,
    )


def _edit_for_training(
    model: Model, choice: Choice, batchnorm: bool, classes: int | None
) -> tuple[tuple[NormReport, ...], list[str], list[str]]:
    """Also return the names of the new tensors, and notes."""
    norms, new, notes = tuple[NormReport, ...](), list[str](), []
    if classes is not None:
        note, new = set_classes(prepared := prepare(model, choice), int(classes))
        notes += [*prepared.notes, note]
    if batchnorm:
        norms, names = restore_batchnorms(prepared := prepare(model, choice, new))
        new += names
        notes += prepared.notes + ["It has no convolution to put a BatchNormalization after."] * (not norms)
    return norms, new, notes


def _check(staged: Model, original: Model, bench: Bench, feeds: UserInputs, like_source: bool) -> Verification:
    subject, source = bench.runner(staged), bench.runner(original)
    maker = InputMaker(subject.indexed(), feeds)
    run = verify_run(subject, source, maker)
    judge_health(subject, maker, run, original if like_source else None)
    if changes := cost_changes(maker.graph, source, run):
        more = f", and {len(changes) - 1} more like it" * (len(changes) > 1)
        advice = "Measure on a real --input" if like_source else "--like-source makes a stand-in that costs the same"
        run.warn(f"Its work depends on the weights, and has changed: {changes[0]}{more}. {advice}.")
    return run.verification
