"""`verify`: check and run a model made by any tool, and audit it against its source."""

from dataclasses import replace

from onnxinit.audit.interface import interface_changes
from onnxinit.audit.outputs import outputs_match
from onnxinit.audit.survivors import Search
from onnxinit.errors import CannotRunError, OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.options import CheckOptions, Options
from onnxinit.pipeline.family import Member
from onnxinit.results import Audit, Survivor, Timing, VerifyResult
from onnxinit.runtime.devices import CPU, Device
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import Inputs, InputShapes, read_user_inputs
from onnxinit.runtime.outputs import Outputs, floats_in
from onnxinit.runtime.runner import Runner, Sessions
from onnxinit.runtime.session import choose_device
from onnxinit.storage.load import ModelLike, load
from onnxinit.structure.context import Context
from onnxinit.verdicts.findings import Analysis
from onnxinit.verification.compare import largest_change
from onnxinit.verification.health import require_finite_on_zeros, require_no_overflow, warn_of_useless_outputs
from onnxinit.verification.run import SKIPPED, Run, verify_run
from onnxinit.verification.tolerance import Side, require_close, run_on_more_inputs, take_worst_input

CPU_TOLERANCE = 1e-2  # relative; wide enough for float16


def verify(
    model: ModelLike,
    against: ModelLike | None = None,
    *,
    require_fresh: bool = False,
    tolerance: float | None = None,
    time: bool = False,
    device: str = "auto",
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
) -> VerifyResult:
    """Run a model as its users will, and raise OnnxInitError if it is invalid, not finite or not as declared.

    With `against`, also compare the two, and look for that model's learned values in this one. With `require_fresh`,
    finding one is an error, as are outputs that match and a source without weights. With `tolerance`, it is an error
    if the outputs are further than that from the source's, or without a source from those on the CPU. With `time`,
    both models are timed in turns.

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
    maker = InputMaker(context, read_user_inputs(context.graph, member.options.run, member.family.input_names))
    source = Context(load(against)) if against is not None else None

    # Audit the stored values.
    audit = audit_of(context, source, in_files) if source else None
    result = VerifyResult(context.model.path, SKIPPED, audit, tolerance=checks.tolerance)

    try:
        # Run it, then its source, and then itself on the CPU.
        with Sessions(device, light=False) as sessions:
            run = verify_run(
                sessions.runner(context), sessions.runner(source) if source else None, maker, is_ours=False
            )
            require_no_overflow(run)
            require_finite_on_zeros(run)
            warn_of_useless_outputs(run)
            device = sessions.device  # Under `auto`, the CPU may have taken over.
            if run.source and audit and _compare_with_source(run, run.source, checks.tolerance):
                audit = replace(audit, outputs_match=bool(audit.learned_tensors))
            if not device.is_cpu:
                _compare_with_cpu(run)
        result = replace(result, verification=run.verification, audit=audit)

        # Apply the gates.
        if checks.require_fresh and audit:
            _require_freshness(audit)
        if checks.tolerance is not None:
            theirs = Side(source, device) if source else Side(context, CPU)
            require_close(run, checks.tolerance, Side(context, device), theirs)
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
    if checks.tolerance is not None and device.is_cpu:
        raise OnnxInitError("--tolerance needs something to compare with. Pass --against SOURCE, or another --device.")


def _compare_with_source(run: Run, source: Runner, tolerance: float | None) -> bool:
    """Return whether the model computes what its source does."""
    more = run_on_more_inputs(run) if tolerance is not None else {}
    run.subject.close()
    expected = source.finite_outputs(run.inputs) if run.outputs else None
    if not expected:
        return False
    run.compare_with(expected)
    run.change = largest_change(run.outputs, expected)
    is_match = _is_match(run, expected)
    if tolerance is not None:
        take_worst_input(run, source, more, expected, tolerance)
    return is_match


def _is_match(run: Run, expected: Outputs) -> bool:
    pairs = [(floats_in(run.outputs.get(name)), floats_in(output)) for name, output in expected.items()]
    return outputs_match(pairs, [floats_in(value) for value in run.inputs.values()])


def _compare_with_cpu(run: Run) -> None:
    if not run.outputs:
        return
    device = run.subject.sessions.device
    run.subject.sessions.move_to_cpu()
    expected = run.subject.finite_outputs(run.inputs)
    if not expected:
        return
    difference = largest_change(run.outputs, expected)
    run.verification = replace(run.verification, cpu_difference=difference)
    if not run.source:
        run.change = difference
    if not difference <= CPU_TOLERANCE:  # which is also true of NaN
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
