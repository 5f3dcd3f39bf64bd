"""`refit` and `trainable`: hand a model's tensors to a training loop, and put trained values back."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.stored import Stored
from onnxinit.init.choice import Choice
from onnxinit.init.fill import Filler
from onnxinit.init.plan import make_plan
from onnxinit.init.selection import Selection
from onnxinit.init.trainable import find_trainable
from onnxinit.ops.facts import DRAWN, Role
from onnxinit.options import ChoiceOptions, Options, Patterns
from onnxinit.passes.job import Job
from onnxinit.passes.marks import remove_marks
from onnxinit.passes.order import COMPLETING
from onnxinit.passes.refit import find_targets, is_unchanged, put_back, tied_weights
from onnxinit.passes.state_dict import Export, bare, under_own_names
from onnxinit.passes.unmerge import unmerge
from onnxinit.pipeline.checkpoints import Weights, read_checkpoint
from onnxinit.pipeline.deliver import Destination, Output, verifying_device
from onnxinit.pipeline.family import Member, select_as_it_is
from onnxinit.pipeline.public import public
from onnxinit.results.training import RefitResult, Trainable
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.samples import Inputs
from onnxinit.runtime.inputs.user import InputShapes, UserInputs
from onnxinit.runtime.runner import Runner
from onnxinit.storage import recipe
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.weights import Weight
from onnxinit.storage.write import Progress
from onnxinit.verification.health import describe_overflow
from onnxinit.verification.run import Run, verify_output


@public
def trainable(
    model: ModelLike, *, only: Patterns | None = None, keep: Patterns = (), op_types: Patterns | None = None
) -> dict[str, Trainable]:
    """Return the learned float tensors by name, each with its role and values. `refit` takes such a mapping back.

    Example: `[name for name, tensor in onnxinit.trainable("model.onnx").items() if tensor.role == "slope"]`
    """
    choice = Choice(ChoiceOptions.of(locals()))
    selection = select_as_it_is(load(model), choice)
    choice.require_used()
    chosen = {finding.stored for finding in selection.chosen}
    found = {}
    for stored, training in find_trainable(selection.analysis).items():
        if stored in chosen:
            values = stored.read().reshape(stored.shape).copy()
            found[stored.key] = Trainable(training.role.value, values, training.is_statistic, training.decays)
    return found


@public
def refit(
    model: ModelLike,
    weights: Weights | Sequence[Weights],
    output: Output = None,
    *,
    partial: bool = False,
    external_data: bool = False,
    dry_run: bool = False,
    verify: bool = True,
    device: str = "auto",
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
    progress: Progress | None = None,
) -> RefitResult:
    """Put values into a stripped or reinitialized model by name, from a file, a model, a module or a mapping.

    `weights` may be several of those, or the index of a checkpoint's shards. It is an error if a value would stay
    random, unless `partial` is set. The output goes where `reinit`'s does, by default to `NAME.refit.onnx`.

    Example: `onnxinit.refit("model.stripped.onnx", "weights.safetensors", "whole.onnx")`
    """
    options = Options.of(locals())

    with ExitStack() as open_files:
        job = Member.alone(model, options).load(verifying_device(options))
        destination = Destination(job, output, recipe.REFIT)
        job.run(COMPLETING)
        checkpoint = read_checkpoint(weights, {each.stored.key for each in job.selection.chosen}, open_files)
        destination.add_source_files(checkpoint.files)
        given, redone = _as_exported(job, checkpoint.weights)
        return replace(_put_in(job, given, destination, partial), redone=redone)


def _as_exported(job: Job, weights: Mapping[str, Weight]) -> tuple[dict[str, Weight], tuple[str, ...]]:
    """Return a checkpoint's tensors as the file has them, and what that took."""
    known = _keys(job)
    weights = under_own_names(weights, known)
    if known.keys() >= weights.keys():
        return weights, ()
    job.run([functools.partial(unmerge, names={*weights, *map(bare, weights)})])
    known = _keys(job)  # with the new copies
    export = Export(job.analysis, under_own_names(weights, known), known)
    export.redo()
    return export.weights, tuple(export.redone)


def _keys(job: Job) -> dict[str, None]:
    return dict.fromkeys(stored.key for stored, *_ in job.context.graph.holdings)


def _put_in(job: Job, given: dict[str, Weight], destination: Destination, partial: bool) -> RefitResult:
    selection = job.selection
    learned = list(dict.fromkeys(finding.stored for finding in selection.chosen_in_order()))
    check = functools.partial(_check, job.user_inputs)

    # Match the values to tensors. What does not fit is refused before it is copied to a tie.
    targets = find_targets(job.context.graph, given)
    tied = tied_weights(selection, given)
    targets |= find_targets(job.context.graph, tied)
    values = given | tied
    not_given = [stored for stored in learned if stored.key not in values]
    random = _still_random(selection, values, targets)
    if random and not partial:
        raise _random_values_error(random, values)
    constants = set(targets.values()).difference(learned)
    overwritten = {stored for stored in constants if not is_unchanged(stored, values[stored.key])}

    # Put them in.
    if any(stored.absent for stored in not_given):
        _fill_in(job)
    for name, stored in targets.items():
        put_back(stored, values[name])
    job.run([remove_marks])

    # Stage, verify and publish.
    _record_recipe(job, has_random_values=bool(random), given=len(given), not_given=len(not_given))
    ledger = selection.ledger(set(random), overwritten)
    written = destination.deliver(ledger, check, job.options.file.external_data or job.history.had_data_file)
    return RefitResult(
        **written,
        given=tuple(given),
        cast=tuple(name for name in given if targets[name].data_type != given[name].data_type),
        not_given=tuple(stored.key for stored in not_given),
        tied=tuple(tied),
        random=tuple(stored.key for stored in random),
    )


def _still_random(selection: Selection, values: Mapping[str, Weight], targets: Mapping[str, Stored]) -> list[Stored]:
    """Those that are not given, or are given random values. One that nothing reads does not matter."""
    random = [targets[name] for name, weight in values.items() if weight.is_random]
    for finding in selection.chosen_in_order():
        stored = finding.stored
        weight = values.get(stored.key)
        if weight is None:
            stays = finding.verdict.role is not Role.UNREAD and selection.is_random(stored)
        else:  # Training may leave a bias at zero, but it moves a weight.
            is_drawn = finding.verdict.role in DRAWN and stored in selection.said_random
            stays = is_drawn and is_unchanged(stored, weight) and selection.is_random(stored)
        if stays:
            random.append(stored)
    return list(dict.fromkeys(random))


def _random_values_error(random: list[Stored], values: Mapping[str, Weight]) -> OnnxInitError:
    given_random = [stored.key for stored in random if stored.key in values]
    if given_random:
        cause = f"The values given for {some(given_random)} are random, as `reinit` drew them. Pass the trained ones"
    else:
        cause = f"{some(stored.key for stored in random)} would stay random. Pass their values too"
    return OnnxInitError(f"{cause} to --from, or add --partial.")


def _fill_in(job: Job) -> None:
    """Give fresh values to what `strip` removed. What it kept as trained stays."""
    selection = job.selection
    removed = {finding for finding in selection.chosen if selection.is_random(finding.stored)}
    stripped = {finding.stored for finding in removed}
    requantized = [quantized for quantized in selection.requantized if stripped.issuperset(quantized.scales)]
    plan = make_plan(replace(selection, chosen=removed, requantized=requantized), job.options)
    Filler(plan).fill_and_quantize(InputMaker(job.context, job.user_inputs))
    recipe.record(job.model.proto, recipe.REINIT, **asdict(plan.rule), seed=plan.seed)


def _record_recipe(job: Job, has_random_values: bool, given: int, not_given: int) -> None:
    """The file has an entry of `reinit` for as long as it has random values."""
    proto = job.model.proto
    if not has_random_values:
        recipe.forget(proto, recipe.REINIT)
    elif not recipe.is_fresh(proto):
        recipe.record(proto, recipe.REINIT)
    recipe.record(proto, recipe.REFIT, given=given, not_given=not_given)


def _check(user: UserInputs, subject: Runner, source: Runner) -> Run:
    run = verify_output(subject, source, user)
    if problem := describe_overflow(run, subject.context):  # Trained values are their owner's, so this is only said.
        run.warn(f"With these values {problem}.")
    return run
