"""`relu_to_prelu`: swap Relu for PRelu, and prove that nothing else changed."""

from dataclasses import replace

from onnxinit.draw.rules import DEFAULT_SLOPE, checked_slope
from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.graph.index import index
from onnxinit.graph.stored import Stored
from onnxinit.init.choice import Choice, Patterns
from onnxinit.init.prepare import CONVERTED, Prepared, prepare
from onnxinit.ops.facts import DRAWN
from onnxinit.passes.prelu import chosen_relus, swap_relus, why_none_swapped
from onnxinit.pipeline.deliver import Destination, Output
from onnxinit.results import PreluResult, Verification
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import Inputs, InputShapes, given
from onnxinit.runtime.runner import Bench, Runner
from onnxinit.runtime.session import choose_device
from onnxinit.storage import recipe
from onnxinit.storage.ledger import NewLedger
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.model import Model, clear
from onnxinit.storage.tensors import nbytes_of
from onnxinit.storage.write import Progress
from onnxinit.verification.health import judge_overflow
from onnxinit.verification.run import Run, failure
from onnxinit.verification.run import verify as verify_run

TOLERANCE = 1e-3  # relative. With graph optimization off, the two graphs differ only in the sign of zeros.


def relu_to_prelu(
    model: ModelLike,
    output: Output = None,
    *,
    slope: float | None = None,
    channel_shared: bool = False,
    only: Patterns | None = None,
    keep: Patterns = (),
    op_types: Patterns | None = None,
    external_data: bool = False,
    dry_run: bool = False,
    verify: bool = True,
    device: str = "auto",
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
    progress: Progress | None = None,
) -> PreluResult:
    """Give each Relu a slope for each channel. The weights stay.

    By default the slopes are 0 in a trained model, which keeps its function, and 0.25 in one that `reinit` made.
    The output goes where `reinit`'s does, by default to `NAME.prelu.onnx`.

    Example: `onnxinit.relu_to_prelu("model.onnx").slope == 0`
    """
    slope = None if slope is None else checked_slope(slope)
    runs_on = choose_device(device) if verify and not dry_run else None
    loaded, choice = load(model), Choice(only, keep, op_types)
    destination, graph = Destination.of(loaded, output, recipe.PRELU, dry_run, inputs), index(loaded)
    earlier = prepare(loaded.copy(), Choice(), split=False) if recipe.entries(loaded.proto) else None
    random = {stored for stored in earlier.said_random if earlier.is_random(stored)} if earlier else set()
    is_fresh = earlier is not None and _has_only_random_weights(earlier, random)
    slope, slope_reason = _default_slope(is_fresh) if slope is None else (slope, None)
    feeds = given(graph, inputs, input_shapes)
    relus, slopes = swap_relus(InputMaker(graph, feeds), chosen_relus(choice), slope, channel_shared, runs_on or CPU)
    choice.require_used("`onnxinit relu-to-prelu --dry-run -v` lists the Relus.")
    if not slopes:
        raise OnnxInitError(f"Nothing to change: {why_none_swapped(relus)}.")
    ledger = _with_slopes(earlier.ledger(random), loaded, slopes, is_fresh) if earlier else None
    recipe.record(loaded.proto, recipe.PRELU, slope=slope, channel_shared=channel_shared, **choice.recipe())

    def check(staged: Model, bench: Bench) -> Verification:
        subject, source = bench.runner(staged), bench.runner(destination.source)
        maker = InputMaker(subject.indexed(), feeds)
        run = verify_run(subject, source, maker)
        judge_overflow(maker, run, source.model)
        return _prove(run, source, bench.runner(_with_zero_slopes(staged, slopes)))

    written = destination.deliver(loaded, ledger, check, runs_on, external_data, progress)
    return PreluResult(**written, slope=slope, relus=relus, slope_reason=slope_reason)


def _has_only_random_weights(prepared: Prepared, random: set[Stored]) -> bool:
    """A constant that the user saved with --keep does not make a model trained. In doubt, it is trained."""
    random = {stored for stored in random if prepared.said_random[stored] != CONVERTED}
    learned = (each for each in prepared.analysis.findings if each.verdict.learned and each.verdict.role in DRAWN)
    return bool(random) and all(each.stored in random or each.verdict.evidence == "assumed" for each in learned)


def _default_slope(is_fresh: bool) -> tuple[float, str]:
    if is_fresh:
        return DEFAULT_SLOPE, "the weights are fresh, and He et al. start training there"
    return 0.0, "the model may be trained, and this keeps its function"


def _with_slopes(ledger: NewLedger, model: Model, slopes: list[str], is_fresh: bool) -> NewLedger:
    """In a fresh model they are still to be trained, like all else."""
    if not is_fresh:
        return replace(ledger, trained=(*ledger.trained, *slopes))
    names = set(slopes)
    added = [Stored(model, tensor.name, tensor) for tensor in model.proto.graph.initializer if tensor.name in names]
    return replace(ledger, random={**ledger.random, **{stored.key: stored.checksum for stored in added}})


def _with_zero_slopes(staged: Model, slopes: list[str]) -> Model:
    model, names = replace(staged.copy(), path=None), set(slopes)
    for tensor in model.proto.graph.initializer:
        if tensor.name in names:
            clear(tensor)
            tensor.raw_data = bytes(nbytes_of(tensor))
    return model


def _prove(run: Run, source: Runner, zeroed: Runner) -> Verification:
    """The three models take turns, so that only one is in memory."""
    if not run.outputs:
        return run.verification
    source.bench.release()
    if not (expected := source.attempt(run.feeds)):
        run.doubt("Its source does not run, so they cannot be compared")
        return run.verification
    source.bench.release()
    try:
        change = measure.largest_change(zeroed.run(run.feeds), expected)
    except CannotRunError as error:
        run.doubt(f"It runs, but its copy with slopes of 0 does not: {error}")
        return run.verification
    if not change <= TOLERANCE:
        raise failure(
            f"with slopes of 0 the outputs are {change:.2g} away from the source's", "Leave a Relu with --keep"
        )
    return replace(run.verification, outputs=measure.describe(run.outputs, expected), zero_slope_change=change)
