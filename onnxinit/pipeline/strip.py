"""`strip`: remove every learned value, leaving one small file that `reinit` fills again."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxinit.errors import OnnxInitError
from onnxinit.init.fill import Filler
from onnxinit.init.modifiers import RESCUING_JITTER, add_jitter
from onnxinit.init.plan import Plan, make_plan
from onnxinit.init.report import report
from onnxinit.options import Options, Patterns
from onnxinit.passes.data_files import list_data_files
from onnxinit.passes.job import Job
from onnxinit.passes.marks import remove_marks
from onnxinit.passes.order import COMPLETING, cleaning, edits
from onnxinit.passes.refit import weights_of
from onnxinit.passes.strip import remove_values
from onnxinit.pipeline.deliver import Destination, Output, require_path, verifying_device
from onnxinit.pipeline.family import Member
from onnxinit.pipeline.public import public
from onnxinit.results.rewrites import StripResult
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.samples import Inputs
from onnxinit.runtime.inputs.user import InputShapes, UserInputs
from onnxinit.runtime.runner import Runner
from onnxinit.storage import recipe
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.stage import staging
from onnxinit.storage.weights import save_safetensors
from onnxinit.storage.write import Progress, to_proto
from onnxinit.structure.context import Context
from onnxinit.verification.run import Run, verify_output


@public
def strip(
    model: ModelLike,
    output: Output = None,
    *,
    only: Patterns | None = None,
    keep: Patterns = (),
    op_types: Patterns | None = None,
    learned: Patterns = (),
    without_data: bool = False,
    anonymize: bool = False,
    weights: Output = None,
    dry_run: bool = False,
    verify: bool = True,
    device: str = "auto",
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
    progress: Progress | None = None,
) -> StripResult:
    """Keep each learned tensor's name, type and shape and no more, and remove the exporter's paths and traces.

    The result cannot run, so it is verified by refilling it in a temporary place. The output goes where `reinit`'s
    does, by default to `NAME.stripped.onnx`. `weights` is a .safetensors file for what is removed, which `refit` takes.

    Example: `onnxinit.strip("model.onnx", "bare.onnx", weights="private.safetensors")`
    """
    return strip_file(Member.alone(model, Options.of(locals())), output, weights)


def strip_file(member: Member, output: Output, weights: Output = None) -> StripResult:
    """The steps of `strip`, for a lone file or for one of several."""
    options = member.options

    # Load.
    job = member.load(verifying_device(options))
    destination = Destination(job, output, recipe.STRIP, member.name_data_file)
    weights_file = _weights_file(weights, destination)
    job.run([*COMPLETING, *edits(options)])

    # Classify and select. The rows keep the names that --anonymize is about to remove.
    selection = job.selection
    member.require_possible(selection)
    check = partial(_check_refilled, job.user_inputs)
    tensors = report(Plan(selection, options.resolve_rule(), options.draw.seed, options.slopes.slope), is_stripped=True)
    job.run(cleaning(options))

    # Remove the values.
    removed = weights_of(selection, selection.chosen_in_order()) if weights_file else {}
    data_files = list_data_files(job.context.graph, member.name_data_file) if member.name_data_file else {}
    ledger = remove_values(job, data_files)

    # Stage, verify and publish. The weights' file appears only if the model does.
    with ExitStack() as stack:
        if weights_file and not options.write.dry_run:
            stage = stack.enter_context(staging(weights_file, destination.source_files))
            save_safetensors(removed, stage.path, options.write.progress)
        written = destination.deliver(ledger, check)

    return StripResult(
        **written,
        tensors=tensors,
        learned_remaining=selection.learned_remaining,
        scrubbed=job.scrubbed,
        anonymized=job.anonymized,
        weights_file=weights_file,
    )


def _check_refilled(user: UserInputs, stripped: Runner, source: Runner) -> Run:
    """Fill it as its receiver would. The jitter is for graphs that divide by zero biases, no fault of stripping."""
    refill = Job(load(stripped.model.path or to_proto(stripped.model)))
    refill.run([*COMPLETING, *edits(refill.options)])
    plan = make_plan(refill.selection, refill.options)
    add_jitter(plan, RESCUING_JITTER)
    Filler(plan).fill_and_quantize(InputMaker(refill.context, user))
    refill.run([remove_marks])
    subject = source.sessions.runner(Context(replace(refill.model, path=None)))
    return verify_output(subject, source, user, is_drawn=True)


def _weights_file(weights: Output, destination: Destination) -> Path | None:
    """An existing file may be the only copy of some training, so it is never replaced."""
    require_path("weights", weights)
    if weights is None:
        return None
    path = Path(weights)
    if destination.source.absent_bytes:
        raise OnnxInitError("The model has no weights for --weights to save. Pass the trained one.")
    if path.suffix.lower() != ".safetensors" or (destination.output and path.resolve() == destination.output.resolve()):
        raise OnnxInitError(
            f"Cannot save the weights as '{path}'. Give --weights a name of its own, ending in .safetensors."
        )
    if path.exists() or path.is_symlink():
        raise OnnxInitError(f"'{path}' exists, and may hold other weights. Delete it, or pass another to --weights.")
    return path
