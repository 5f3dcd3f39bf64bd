"""`strip`: remove every learned value, leaving one small file that `reinit` fills again."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from onnxinit.draw.rules import DEFAULT_SLOPE, resolve
from onnxinit.errors import OnnxInitError
from onnxinit.graph.index import index
from onnxinit.init.choice import Choice, Patterns
from onnxinit.init.fit import Tuning, carry_out
from onnxinit.init.plan import Plan, make_plan, report
from onnxinit.init.prepare import prepare
from onnxinit.passes import strip as weightless
from onnxinit.passes.anonymize import anonymize as anonymize_model
from onnxinit.passes.data_files import list_data_files
from onnxinit.passes.refit import weights_of
from onnxinit.passes.scrub import scrub
from onnxinit.pipeline.deliver import Destination, Output
from onnxinit.pipeline.family import Member
from onnxinit.results import StripResult, Verification
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import Inputs, InputShapes
from onnxinit.runtime.runner import Bench
from onnxinit.runtime.session import choose_device
from onnxinit.storage import recipe
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.model import Model
from onnxinit.storage.stage import staging
from onnxinit.storage.weights import save_safetensors
from onnxinit.storage.write import Progress, to_proto
from onnxinit.verification.run import verify as verify_run

REFILL_JITTER = 0.01  # Some graphs divide by a value that zero biases make zero, which is no fault of stripping.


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
    runs_on = choose_device(device) if verify and not dry_run else None
    loaded = load(model, without_data)
    member = Member.of(model, Choice(only, keep, op_types, learned))
    destination = replace(Destination.of(loaded, output, recipe.STRIP, dry_run, inputs), name_data=member.name_data)
    weights_file = _weights_file(weights, destination, loaded)
    prepared = member.prepare(loaded)
    feeds = member.given(prepared.analysis.graph, inputs, input_shapes)
    tensors = report(Plan(prepared, resolve(), 0, DEFAULT_SLOPE), "stripped")
    weightless.unmark(loaded)
    anonymized = anonymize_model(prepared, member.family.aliases) if anonymize else None
    scrubbed = scrub(loaded.proto)
    removed = weights_of(prepared, prepared.chosen_in_order()) if weights_file else {}
    data_files = list_data_files(prepared.analysis.graph, member.name_data) if member.name_data else {}
    ledger = weightless.strip(prepared, data_files)

    def check(staged: Model, bench: Bench) -> Verification:
        refill = load(staged.path or to_proto(staged))
        carry_out(
            make_plan(prepare(refill, Choice()), resolve(), 0, DEFAULT_SLOPE), feeds, Tuning(jitter=REFILL_JITTER)
        )
        weightless.unmark(refill)
        subject, source = bench.runner(replace(refill, path=None)), bench.runner(destination.source)
        return verify_run(subject, source, InputMaker(index(refill), feeds)).verification

    with staging(weights_file, destination.source_files) if weights_file and not dry_run else nullcontext() as stage:
        if stage:
            save_safetensors(removed, stage.path, progress)
        written = destination.deliver(loaded, ledger, check, runs_on, False, progress)
    return StripResult(
        **written,
        tensors=tensors,
        learned_remaining=prepared.learned_remaining,
        scrubbed=scrubbed,
        anonymized=anonymized,
        weights_file=weights_file,
    )


def _weights_file(weights: Output, destination: Destination, source: Model) -> Path | None:
    """An existing file may be the only copy of some training, so it is never replaced."""
    if weights is None:
        return None
    path = Path(weights)
    if source.absent_bytes:
        raise OnnxInitError("The model has no weights for --weights to save. Pass the trained one.")
    if path.suffix.lower() != ".safetensors" or (destination.output and path.resolve() == destination.output.resolve()):
        raise OnnxInitError(
            f"Cannot save the weights as '{path}'. Give --weights a name of its own, ending in .safetensors."
        )
    if path.exists() or path.is_symlink():
        raise OnnxInitError(f"'{path}' exists, and may hold other weights. Delete it, or pass another to --weights.")
    return path
