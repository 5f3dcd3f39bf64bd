"""`relu_to_prelu`: swap Relu for PRelu, and prove that nothing else changed."""

from collections.abc import Container
from dataclasses import replace
from functools import partial

from onnxinit.compare.outputs import largest_change
from onnxinit.draw.rules import DEFAULT_SLOPE
from onnxinit.errors import CannotRunError, OnnxInitError
from onnxinit.graph.stored import Stored
from onnxinit.init.history import CONVERTED
from onnxinit.init.selection import Selection
from onnxinit.ops.facts import DRAWN
from onnxinit.options import Options, Patterns, SlopeOptions
from onnxinit.passes.job import Job
from onnxinit.passes.prelu import swap_relus, why_none_swapped
from onnxinit.pipeline.deliver import Destination, Output, verifying_device
from onnxinit.pipeline.family import Member, select_as_it_is
from onnxinit.pipeline.public import public
from onnxinit.results.rewrites import PreluResult
from onnxinit.runtime.inputs.samples import Inputs
from onnxinit.runtime.inputs.user import InputShapes, UserInputs
from onnxinit.runtime.runner import Runner
from onnxinit.storage import recipe
from onnxinit.storage.ledger import NewLedger
from onnxinit.storage.load import ModelLike
from onnxinit.storage.model import Model, clear
from onnxinit.storage.tensors import nbytes_of
from onnxinit.storage.write import Progress
from onnxinit.structure.context import Context
from onnxinit.verification.advice import failure
from onnxinit.verification.health import require_no_overflow
from onnxinit.verification.run import Run, verify_output

TOLERANCE = 1e-3  # relative. With graph optimization off, the two graphs differ only in the sign of zeros.


@public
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
    options = Options.of(locals() | {"slope": DEFAULT_SLOPE if slope is None else slope})

    # Load.
    job = Member.alone(model, options).load(verifying_device(options))
    destination = Destination(job, output, recipe.PRELU)
    check = partial(_check, job.user_inputs, job.new_tensors)

    # Find what an earlier command left random, which decides the default slope.
    earlier = select_as_it_is(job.model.copy()) if recipe.entries(job.model.proto) else None
    random = {stored for stored in earlier.said_random if earlier.is_random(stored)} if earlier else set()
    is_fresh = earlier is not None and _has_only_random_weights(earlier, random)
    slope_reason = None
    if slope is None:
        slope, slope_reason = _default_slope(is_fresh)
        job.options = replace(options, slopes=SlopeOptions(slope, channel_shared=channel_shared))
    slope = job.options.slopes.slope

    # Edit the graph.
    job.run([swap_relus])
    job.choice.require_used("`onnxinit relu-to-prelu --dry-run -v` lists the Relus.")
    if not job.new_tensors:
        raise OnnxInitError(f"Nothing to change: {why_none_swapped(job.relus)}.")

    # Stage, verify and publish.
    ledger = _with_slopes(earlier.ledger(random), job, is_fresh) if earlier else None
    recipe.record(job.model.proto, recipe.PRELU, slope=slope, channel_shared=channel_shared, **job.choice.recipe())
    written = destination.deliver(ledger, check, external_data)
    return PreluResult(**written, slope=slope, relus=job.relus, slope_reason=slope_reason)


def _has_only_random_weights(selection: Selection, random: set[Stored]) -> bool:
    """A constant that the user saved with --keep does not make a model trained. In doubt, it is trained."""
    surely_random = {stored for stored in random if selection.said_random[stored] != CONVERTED}
    if not surely_random:
        return False
    weights = (each for each in selection.analysis.learned if each.verdict.role in DRAWN)
    return all(each.stored in surely_random or each.verdict.evidence == "assumed" for each in weights)


def _default_slope(is_fresh: bool) -> tuple[float, str]:
    if is_fresh:
        return DEFAULT_SLOPE, "the weights are fresh, and He et al. start training there"
    return 0.0, "the model may be trained, and this keeps its function"


def _with_slopes(ledger: NewLedger, job: Job, is_fresh: bool) -> NewLedger:
    """In a fresh model they are still to be trained, like all else."""
    if not is_fresh:
        return replace(ledger, trained=(*ledger.trained, *job.new_tensors))
    random = dict(ledger.random)
    for tensor in job.model.proto.graph.initializer:
        if tensor.name in job.new_tensors:
            random[tensor.name] = Stored(job.model, tensor.name, tensor).checksum
    return replace(ledger, random=random)


def _check(user: UserInputs, slopes: Container[str], subject: Runner, source: Runner) -> Run:
    run = verify_output(subject, source, user)
    require_no_overflow(run, unless_source_overflows=True)
    if run.outputs:
        zeroed = subject.sessions.runner(Context(_with_zero_slopes(subject.model, slopes)))
        _require_same_function(run, source, zeroed)
    return run


def _with_zero_slopes(staged: Model, slopes: Container[str]) -> Model:
    model = replace(staged.copy(), path=None)
    for tensor in model.proto.graph.initializer:
        if tensor.name in slopes:
            clear(tensor)
            tensor.raw_data = bytes(nbytes_of(tensor))
    return model


def _require_same_function(run: Run, source: Runner, zeroed: Runner) -> None:
    """The three models take turns, so that only one is in memory."""
    source.sessions.release()
    expected = source.finite_outputs(run.inputs)
    if not expected:
        run.doubt("Its source does not run, so they cannot be compared")
        return
    source.sessions.release()
    try:
        change = largest_change(zeroed.run(run.inputs), expected, source.context.output_terms)
    except CannotRunError as error:
        run.doubt(f"It runs, but its copy with slopes of 0 does not: {error}")
        return
    if not change <= TOLERANCE:  # which is also true of NaN
        problem = f"with slopes of 0 the outputs are {change:.2g} away from the source's"
        raise failure(problem, "Leave a Relu with --keep")
    run.compare_with(expected, source)
    run.verification = replace(run.verification, zero_slope_change=change)
