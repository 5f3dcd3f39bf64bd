"""`relu_to_prelu`: swap Relu for PRelu, and prove that nothing else changed."""

from dataclasses import replace

from onnxinit.draw.rules import DEFAULT_SLOPE, checked_slope
from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.graph.index import index
from onnxinit.pipeline.deliver import Destination, Output
from onnxinit.records import PreluResult, Verification
from onnxinit.rewrite.choice import Choice, Patterns
from onnxinit.rewrite.prelu import chosen_relus, swap_relus
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.bench import Bench, Runner
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.feeds import Feeder
from onnxinit.runtime.given import Inputs, InputShapes, given
from onnxinit.runtime.health import judge_overflow
from onnxinit.runtime.session import choose_device
from onnxinit.runtime.verify import Run, failure
from onnxinit.runtime.verify import verify as verify_run
from onnxinit.storage import recipe
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.model import Model, clear
from onnxinit.storage.tensors import nbytes_of
from onnxinit.storage.write import Progress

TOLERANCE = 1e-3  # relative. With graph optimization off, the two graphs differ only in the sign of zeros.


def relu_to_prelu(
    model: ModelLike,
    output: Output = None,
    *,
    slope: float = DEFAULT_SLOPE,
    channel_shared: bool = False,
    only: Patterns = (),
    keep: Patterns = (),
    op_types: Patterns = (),
    external_data: bool = False,
    dry_run: bool = False,
    verify: bool = True,
    device: str = "auto",
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
    progress: Progress | None = None,
) -> PreluResult:
    """Give each Relu a slope for each channel. The weights stay; `slope=0` also keeps the model's function.

    The output goes where `reinit`'s does, by default to `NAME.prelu.onnx`.

    Example: `onnxinit.relu_to_prelu("model.onnx", slope=0)`
    """
    slope, runs_on = checked_slope(slope), choose_device(device) if verify and not dry_run else None
    loaded, choice = load(model), Choice(only, keep, op_types)
    destination, graph = Destination.of(loaded, output, "prelu", dry_run, inputs), index(loaded)
    feeds = given(graph, inputs, input_shapes)
    relus, slopes = swap_relus(Feeder(graph, feeds), chosen_relus(choice), slope, channel_shared, runs_on or CPU)
    choice.require_used("`onnxinit relu-to-prelu --dry-run -v` lists the Relus.")
    if not slopes:
        why = (
            f"no Relu can be swapped. {relus[0].name!r} stays because {relus[0].reason}" if relus else "it has no Relu"
        )
        raise OnnxInitError(f"Nothing to change: {why}.")
    recipe.record(loaded.proto, recipe.PRELU, slope=slope, channel_shared=channel_shared, **choice.recipe())

    def check(staged: Model, bench: Bench) -> Verification:
        subject, source = bench.runner(staged), bench.runner(destination.source)
        feeder = Feeder(subject.indexed(), feeds)
        run = verify_run(subject, source, feeder)
        judge_overflow(feeder, run, source.model)
        return _prove(run, source, bench.runner(_with_zero_slopes(staged, slopes)))

    written = destination.deliver(loaded, check, runs_on, external_data, progress)
    return PreluResult(**written, slope=slope, relus=relus)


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
