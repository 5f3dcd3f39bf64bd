"""`reinit`: give every learned tensor a fresh value."""

from dataclasses import asdict

from onnxinit.draw.rules import DEFAULT_SLOPE, checked_slope, resolve
from onnxinit.draw.values import reproducibly
from onnxinit.errors import OnnxInitError
from onnxinit.graph.index import index
from onnxinit.pipeline.deliver import Destination, Output
from onnxinit.pipeline.family import Member
from onnxinit.records import ReinitResult, ReluReport, Verification
from onnxinit.rewrite import weightless
from onnxinit.rewrite.choice import Choice, Patterns
from onnxinit.rewrite.plan import add_jitter, checked_jitter, make_plan, report, zero_residuals
from onnxinit.rewrite.prelu import chosen_relus, swap_relus
from onnxinit.rewrite.reinit import carry_out
from onnxinit.rewrite.scrub import scrub as scrub_metadata
from onnxinit.runtime.bench import Bench
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.feeds import Feeder
from onnxinit.runtime.given import Inputs, InputShapes
from onnxinit.runtime.health import judge_health
from onnxinit.runtime.session import choose_device
from onnxinit.runtime.verify import verify as verify_run
from onnxinit.storage import recipe
from onnxinit.storage.load import MAX_FILE_BYTES, ModelLike, load
from onnxinit.storage.model import Model
from onnxinit.storage.write import Progress


def reinit(
    model: ModelLike,
    output: Output = None,
    *,
    kaiming: bool = False,
    scheme: str | None = None,
    rnd_type: str | None = None,
    factor_type: str | None = None,
    magnitude: float | None = None,
    fan_rule: str = "shape",
    seed: int = 0,
    calibrate: bool = False,
    zero_residual: bool = False,
    jitter: float = 0,
    prelu: bool = False,
    slope: float = DEFAULT_SLOPE,
    channel_shared: bool = False,
    only: Patterns = (),
    keep: Patterns = (),
    op_types: Patterns = (),
    learned: Patterns = (),
    without_data: bool = False,
    scrub: bool = True,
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
    """
    if channel_shared and not prelu:
        raise OnnxInitError("--channel-shared is about new slopes. Add --prelu.")
    slope, jitter, seed = checked_slope(slope), checked_jitter(jitter), int(seed)
    rule = resolve(
        scheme=scheme, kaiming=kaiming, rnd_type=rnd_type, factor_type=factor_type, magnitude=magnitude,
        fan_rule=fan_rule, slope=slope,
    )  # fmt: skip
    runs_on = choose_device(device) if verify and not dry_run else None
    member = Member.of(model, Choice(only, keep, op_types, learned))
    loaded, choice = load(model, without_data), member.choice
    destination = Destination.of(loaded, output, "reinit", dry_run, inputs)
    relus, slopes = tuple[ReluReport, ...](), list[str]()
    if prelu:
        feeder = Feeder(graph := index(loaded), member.given(graph, inputs, input_shapes))
        relus, slopes = swap_relus(feeder, chosen_relus(choice, by_layer=True), slope, channel_shared, runs_on or CPU)
    prepared = member.prepare(loaded, set(slopes))
    if not dry_run and not destination.output and loaded.absent_bytes > MAX_FILE_BYTES:
        raise OnnxInitError("The filled model would be over 2 GiB, too large for a ModelProto. Pass an output.")
    feeds = member.given(prepared.analysis.graph, inputs, input_shapes)
    plan, notes = make_plan(prepared, rule, seed, slope, member.family.draws), prepared.notes
    if zero_residual:
        notes.append(f"{zero_residuals(plan)} residual branches start at zero.")
    gains = None
    if dry_run:
        add_jitter(plan, jitter)
    else:
        with reproducibly(rule.rnd_type):
            gains, more = carry_out(plan, feeds, calibrate, jitter)
        notes += more
    member.family.draws |= plan.by_identity() if member.name else {}
    if (weightless.is_marked(loaded) or prepared.was_stripped) and (sparse := weightless.unmark(loaded)):
        notes.append(f"{sparse} tensors were marked as 2:4 sparse, and are now dense.")
    scrubbed = scrub_metadata(loaded.proto) if scrub else None
    extras = {"calibrate": calibrate, "zero_residual": zero_residual, "jitter": jitter, "prelu": prelu}
    recipe.record(loaded.proto, recipe.REINIT, **asdict(rule), seed=seed, slope=slope, **extras, **choice.recipe())

    def check(staged: Model, bench: Bench) -> Verification:
        subject = bench.runner(staged)
        feeder = Feeder(subject.indexed(), feeds)
        run = verify_run(subject, bench.runner(destination.source), feeder)
        judge_health(subject, feeder, run)
        return run.verification

    with reproducibly(rule.rnd_type):
        written = destination.deliver(loaded, check, runs_on, external_data or prepared.external, progress)
    return ReinitResult(
        **written,
        rule=rule,
        seed=seed,
        tensors=report(plan),
        learned_remaining=prepared.learned_remaining,
        relus=relus,
        calibration=gains,
        scrubbed=scrubbed,
        notes=tuple(notes),
    )
