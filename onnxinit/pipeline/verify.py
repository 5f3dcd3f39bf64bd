"""`verify`: check and run a model made by any tool, and audit it against its source."""

from dataclasses import replace

from onnxinit.audit.interface import interface_changes
from onnxinit.audit.survivors import Search
from onnxinit.compare.outputs import largest_change
from onnxinit.errors import CannotRunError, OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.options import CheckOptions, Options
from onnxinit.pipeline.family import Member
from onnxinit.pipeline.public import public
from onnxinit.results.checks import Audit, Survivor, Timing, VerifyResult
from onnxinit.results.runs import SKIPPED
from onnxinit.runtime.devices import CPU, Device
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.samples import Samples, SampleSet
from onnxinit.runtime.inputs.user import InputShapes
from onnxinit.runtime.runner import Runner, Sessions
from onnxinit.runtime.session import choose_device
from onnxinit.storage import ledger
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.model import Model
from onnxinit.storage.write import Progress
from onnxinit.structure.context import Context
from onnxinit.verdicts.findings import Analysis
from onnxinit.verification.gate import Gate
from onnxinit.verification.health import require_finite_on_zeros, require_no_overflow, warn_of_useless_outputs
from onnxinit.verification.likeness import outputs_match
from onnxinit.verification.run import CPU_TOLERANCE, Run, verify_run
from onnxinit.verification.trials import given_trials, made_up_trials


@public
def verify(
    model: ModelLike,
    against: ModelLike | None = None,
    *,
    require_fresh: bool = False,
    tolerance: float | None = None,
    agreement: float | None = None,
    time: bool = False,
    device: str = "auto",
    inputs: SampleSet | None = None,
    input_shapes: InputShapes | None = None,
    progress: Progress | None = None,
) -> VerifyResult:
    """Run a model as its users will, and raise OnnxInitError if it is invalid, not finite or not as declared.

    With `against`, also compare the two, and look for that model's learned values in this one. With `require_fresh`,
    finding one is an error, as are outputs that match and a source without weights. With `tolerance`, it is an error
    if the outputs are further than that from the source's, or without a source from those on the CPU. With
    `agreement`, it is an error if a smaller share of the classes or detections agree. `inputs` may be a set of samples,
    which `progress` counts. With `time`, both models are timed in turns.

    Example: `onnxinit.verify("fresh.onnx", against="model.onnx", require_fresh=True)`
    """
    return verify_file(Member.alone(model, Options.of(locals())), against)


def verify_file(
    member: Member, against: ModelLike | None, in_files: tuple[Survivor, ...] | None = None
) -> VerifyResult:
    """The steps of `verify`. `in_files` is what a search of the model's whole folder has found."""
    checks = member.options.checks
    device = choose_device(member.options.run.device)
    _require_something_to_compare(checks, against is not None, device)

    # Load.
    context = Context(load(member.model))
    samples = Samples(context.graph, member.options.run, member.family.input_names)
    maker = InputMaker(context, samples.first.user)
    source = Context(load(against, argument="against")) if against is not None else None

    # Audit the stored values.
    audit = audit_of(context, source, in_files) if source else None
    result = VerifyResult(context.model.path, SKIPPED, audit, tolerance=checks.tolerance, agreement=checks.agreement)

    try:
        # Run it, then its source, and then itself on the CPU.
        with Sessions(device, light=False) as sessions:
            run = verify_run(sessions.runner(context), sessions.runner(source) if source else None, maker)
            require_no_overflow(run)
            require_finite_on_zeros(run)
            warn_of_useless_outputs(run)
            device = sessions.device  # Under `auto`, the CPU may have taken over.
            has_trials = bool(run.outputs and (checks.gate() or samples.are_several))
            sessions.holds_several = has_trials
            if run.source and audit and _compare_with_source(run, run.source, has_trials):
                audit = replace(audit, outputs_match=bool(audit.learned_tensors))
            gate = _run_trials(run, samples, member.options) if has_trials else None
            if not device.is_cpu:
                _compare_with_cpu(run)
        report = gate.report() if gate else None
        result = replace(result, verification=run.verification, audit=audit, samples=report)

        # Apply the gates.
        if checks.require_fresh and audit and source:
            _require_freshness(audit)
            _require_trained_source(context.model, source.model)
        if gate and report:
            gate.require(checks, report)
    except OnnxInitError as error:
        if checks.require_fresh and result.verification is SKIPPED and audit and audit.survivors:
            error.args = (f"{error} Also, {_survivors(audit)}.",)
        error.result = result
        raise

    timing = _time(run, source, device) if checks.time and source else None
    return replace(result, verification=run.verification, timing=timing)


def _require_something_to_compare(checks: CheckOptions, has_source: bool, device: Device) -> None:
    if has_source:
        return
    if flag := checks.needing_a_source():
        raise OnnxInitError(f"{flag} needs the trained model. Pass --against SOURCE.")
    if (flag := checks.gate()) and device.is_cpu:
        raise OnnxInitError(f"{flag} needs something to compare with. Pass --against SOURCE, or another --device.")


def _compare_with_source(run: Run, source: Runner, keeps_subject_open: bool) -> bool:
    """Return whether the model computes what its source does."""
    if not keeps_subject_open:
        run.subject.close()
    source.restart_random_operators()
    expected = source.finite_outputs(run.inputs) if run.outputs else None
    if not expected:
        return False
    run.compare_with(expected, source)
    return outputs_match(run, source, expected)


def _run_trials(run: Run, samples: Samples, options: Options) -> Gate:
    """Without a source, a gate compares the device with the CPU."""
    with Sessions(CPU, light=False) as on_cpu:
        reference = run.source or (on_cpu.runner(run.subject.context) if options.checks.gate() else None)
        gate = Gate(run, reference)
        if samples.are_several or not run.maker.makes_up_values:
            gate.run_all(given_trials(run, samples), options.write.progress, samples.expected)
        else:
            trials = made_up_trials(run)
            gate.run_all(trials, options.write.progress, len(trials))
    for trial in gate.telling_trials():
        is_checked = trial.maker.user is run.maker.user and trial.guess == run.guess
        if not is_checked:
            require_no_overflow(replace(run, maker=trial.maker, guess=trial.guess), where=f"on {trial.name}, ")
    return gate


def _compare_with_cpu(run: Run) -> None:
    if not run.outputs:
        return
    device = run.subject.sessions.device
    run.subject.sessions.move_to_cpu()
    expected = run.subject.finite_outputs(run.inputs)
    if not expected:
        return
    difference = largest_change(run.outputs, expected, run.subject.context.output_terms)
    run.verification = replace(run.verification, cpu_difference=difference)
    if difference > CPU_TOLERANCE:
        run.warn(f"The outputs on {device.name} are {difference:.2g} away from those on the CPU.")


def _time(run: Run, source: Context, device: Device) -> Timing | None:
    from onnxinit.verification.latency import time_against

    if not run.outputs:
        return None
    try:
        return time_against(run.subject.model, source.model, run.inputs, device)
    except CannotRunError as error:
        run.doubt(f"It runs, but it cannot be timed beside its source: {error}")
        return None


def _require_freshness(audit: Audit) -> None:
    if audit.survivors:
        raise OnnxInitError(
            f"Not fresh: {_survivors(audit)}. Run `onnxinit reinit` on the model, or remove the file that has them."
        )
    if audit.weightless:
        raise OnnxInitError("The source has no weights to look for. Pass the trained model to --against.")
    if audit.outputs_match:
        raise OnnxInitError("Not fresh: its outputs match the source's. Run `onnxinit reinit` on it.")


def _require_trained_source(model: Model, source: Model) -> None:
    """A trained model shares nothing with a random one, so it would pass if the two were swapped."""
    if _is_all_random(source) and not _is_all_random(model):
        raise OnnxInitError(
            "The source has only random values, so there is nothing to look for. Are the two models swapped? "
            "Pass the trained one to --against."
        )


def _is_all_random(model: Model) -> bool:
    return ledger.lists_nothing_trained(model.proto) and bool(ledger.is_unchanged(model))


def _survivors(audit: Audit) -> str:
    names = some(survivor.name for survivor in audit.survivors)
    return f"{len(audit.survivors)} of the source's {audit.learned_tensors} learned tensors survive: {names}"


def search_for(source: Context) -> Search:
    """The verdicts may add to what the audit looks for. They excuse nothing."""
    return Search(source, {finding.stored for finding in Analysis(source).learned})


def audit_of(context: Context, source: Context, in_files: tuple[Survivor, ...] | None = None) -> Audit:
    """Look for the source's values in a model, without running either."""
    search = search_for(source)
    has_no_weights = not search.wanted and any(map(walks.has_weight, source.graph.nodes))
    survivors = search.survivors(context, in_files)
    return Audit(
        interface_changes=tuple(interface_changes(context.graph, source.graph)),
        learned_tensors=len(search.wanted),
        survivors=tuple(survivors),
        weightless=bool(source.model.absent_bytes) or has_no_weights,
        disclosed=tuple(stored.name for stored in search.disclosed),
        unexplained=search.count_unexplained(context.graph),
    )
