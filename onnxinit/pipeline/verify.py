"""`verify`: check and run a model made by any tool, and audit it against its source."""

from collections.abc import Iterator
from dataclasses import replace

from onnxinit.audit.outputs import outputs_match
from onnxinit.audit.survivors import Search
from onnxinit.errors import CannotRunError, OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.graph.index import index
from onnxinit.graph.nodes import Graph, Value
from onnxinit.pipeline.family import Member
from onnxinit.results import Audit, Survivor, Timing, Verification, VerifyResult
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.devices import CPU, Device
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import Inputs, InputShapes, dtype
from onnxinit.runtime.runner import Bench
from onnxinit.runtime.session import choose_device
from onnxinit.storage.load import ModelLike, load
from onnxinit.verdicts.findings import Analysis
from onnxinit.verification.health import judge_health
from onnxinit.verification.latency import time_against
from onnxinit.verification.run import Run
from onnxinit.verification.run import verify as verify_run
from onnxinit.verification.tolerance import MoreInputs, require_close, require_usable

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
    if against is None and (require_fresh or time):
        raise OnnxInitError(
            f"{'--time' if time else '--require-fresh'} needs the trained model. Pass --against SOURCE."
        )
    runs_on = choose_device(device)
    require_usable(tolerance, against is not None or not runs_on.is_cpu)
    graph = index(load(model))
    member = Member.of(model)
    maker = InputMaker(graph, member.given(graph, inputs, input_shapes))
    original = Analysis(load(against)) if against is not None else None
    audit = audit_of(graph, original, member.survivors) if original else None
    result = VerifyResult(graph.model.path, Verification("skipped"), audit, tolerance=tolerance)
    try:
        result, run, ran_on = _run(result, maker, original.graph if original else None, runs_on)
        if require_fresh and result.audit:
            _require_freshness(result.audit)
        if tolerance is not None:
            require_close(run, tolerance, (graph, ran_on), (original.graph, ran_on) if original else (graph, CPU))
    except OnnxInitError as error:
        if require_fresh and result.verification.status == "skipped" and result.audit and result.audit.survivors:
            error.args = (f"{error} Also, {_survivors(result.audit)}.",)
        error.result = result
        raise
    timing = _timed(run, graph, original.graph, ran_on) if time and original else None
    return replace(result, verification=run.verification, timing=timing)


def _timed(run: Run, graph: Graph, original: Graph, device: Device) -> Timing | None:
    try:
        return time_against(graph.model, original.model, run.feeds, device) if run.outputs else None
    except CannotRunError as error:
        run.doubt(f"It runs, but it cannot be timed beside its source: {error}")
        return None


def _run(
    result: VerifyResult, maker: InputMaker, original: Graph | None, device: Device
) -> tuple[VerifyResult, Run, Device]:
    with Bench(device, light=False) as bench:
        subject, source = bench.runner(maker.graph.model), bench.runner(original.model) if original else None
        run = verify_run(subject, source, maker, is_ours=False)
        judge_health(subject, maker, run)
        more = MoreInputs(subject, maker, run) if source and result.tolerance is not None else None
        subject.close()
        ran_on, audit = bench.device, result.audit
        if run.outputs and source and (expected := source.attempt(run.feeds)):
            run.verification = replace(run.verification, outputs=measure.describe(run.outputs, expected))
            run.change = measure.largest_change(run.outputs, expected)
            pairs = [(measure.numbers(run.outputs.get(name)), measure.numbers(each)) for name, each in expected.items()]
            match = outputs_match(pairs, [measure.numbers(feed) for feed in run.feeds.values()])
            audit = audit and replace(audit, outputs_match=bool(audit.learned_tensors) and match)
            if more:
                more.compare(source, run, expected, result.tolerance or 0)
        if run.outputs and not ran_on.is_cpu:
            bench.move_to_cpu()
            expected = subject.attempt(run.feeds)
            difference = measure.largest_change(run.outputs, expected) if expected else None
            run.verification = replace(run.verification, cpu_difference=difference)
            run.change = run.change if source else difference
            if difference is not None and not difference <= CPU_TOLERANCE:
                run.warn(f"The outputs on {ran_on.name} are {difference:.2g} away from those on the CPU.")
    return replace(result, verification=run.verification, audit=audit), run, ran_on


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


def search_for(original: Analysis) -> Search:
    """The verdicts may add to what the audit looks for. They excuse nothing."""
    return Search(original.graph, {each.stored for each in original.findings if each.verdict.learned})


def audit_of(graph: Graph, original: Analysis, in_files: tuple[Survivor, ...] | None = None) -> Audit:
    """`in_files` is what a search of the model's whole folder has found."""
    source, search = original.graph, search_for(original)
    has_no_weights = not search.wanted and any(map(walks.has_weight, source.nodes))
    weightless = bool(source.model.absent_bytes) or has_no_weights
    changes = tuple(_interface_changes(graph, source))
    survivors = tuple(search.survivors(graph, in_files))
    disclosed = tuple(stored.name for stored in search.disclosed)
    return Audit(
        changes,
        len(search.wanted),
        survivors,
        weightless=weightless,
        disclosed=disclosed,
        unexplained=search.count_unexplained(graph),
    )


def _interface_changes(new: Graph, old: Graph) -> Iterator[str]:
    for kind, *sides in (("input", new.inputs, old.inputs), ("output", new.main.outputs, old.main.outputs)):
        now, before = ({value.name: _spelled(value) for value in side} for side in sides)
        yield from (f"{kind} {name!r} is gone" for name in before if name not in now)
        for name, declared in now.items():
            if name not in before:
                yield f"{kind} {name!r} is new"
            elif declared != before[name]:
                yield f"{kind} {name!r} was {before[name]} and is {declared}"
        if now.keys() == before.keys() and list(now) != list(before):
            yield f"the {kind}s are in another order"


def _spelled(value: Value) -> str:
    if value.declared is None or (element := dtype(value)) is None:
        return " ".join(str(value.declared).split())
    dims = value.declared.tensor_type.shape.dim
    sizes = [str(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?") for dim in dims]
    return f"{element.name}[{','.join(sizes)}]"
