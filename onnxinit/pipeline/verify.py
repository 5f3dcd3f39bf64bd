"""`verify`: check and run a model made by any tool, and audit it against its source."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from onnxinit.audit.outputs import outputs_match
from onnxinit.audit.survivors import Search
from onnxinit.errors import OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.graph.index import index
from onnxinit.graph.nodes import Graph, Value
from onnxinit.records import Audit, VerifyResult
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.feeds import Feeder
from onnxinit.runtime.given import Inputs, InputShapes, dtype, given
from onnxinit.runtime.session import choose_gpu
from onnxinit.runtime.verify import Run, Runner, judge_health
from onnxinit.runtime.verify import verify as verify_run
from onnxinit.storage.load import ModelLike, load
from onnxinit.verdicts.findings import Analysis

CPU_TOLERANCE = 1e-2  # relative; wide enough for float16


def verify(
    model: ModelLike,
    against: ModelLike | None = None,
    *,
    require_fresh: bool = False,
    device: str = "auto",
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
) -> VerifyResult:
    """Raise OnnxInitError if the model is invalid or its outputs are not finite or not as declared.

    With `against`, also compare the two, and look for that model's learned tensors in this one. With
    `require_fresh`, finding one is an error, as are outputs that match and a source without weights.
    """
    if require_fresh and against is None:
        raise OnnxInitError("--require-fresh needs the trained model to look for. Pass --against SOURCE.")
    gpu, graph = choose_gpu(device), index(load(model))
    feeder = Feeder(graph, given(graph, inputs, input_shapes))
    original = Analysis(load(against)) if against is not None else None
    audit = audit_of(graph, original) if original else None
    if require_fresh and audit:
        require_freshness(audit)
    with ExitStack() as stack:
        subject = Runner(graph.model, gpu, stack)
        source = Runner(original.graph.model, gpu, stack) if original else None
        try:
            run = verify_run(subject, source, feeder)
            judge_health(subject, feeder, run)
        except OnnxInitError as error:
            if audit and audit.survivors:
                raise OnnxInitError(f"{error} Also, {_survivors(audit)}.") from error
            raise
        if run.outputs and source:
            expected = source.attempt(run.feeds)
            run.verification = replace(run.verification, outputs=measure.describe(run.outputs, expected))
            if audit and audit.learned_tensors and expected:
                pairs = [
                    (measure.numbers(run.outputs.get(name)), measure.numbers(each)) for name, each in expected.items()
                ]
                audit = replace(audit, outputs_match=outputs_match(pairs))
        if run.outputs and gpu is not None:
            _compare_with_cpu(run, subject, Runner(graph.model, None, stack))
    if require_fresh and audit:
        require_freshness(audit)
    return VerifyResult(graph.model.path, run.verification, audit)


def require_freshness(audit: Audit) -> None:
    if audit.survivors:
        raise OnnxInitError(f"Not fresh: {_survivors(audit)}. Run `onnxinit reinit` on it.")
    if audit.weightless:
        raise OnnxInitError("The source has no weights to look for. Pass the trained model to --against.")
    if audit.outputs_match:
        raise OnnxInitError("Not fresh: its outputs match the source's. Run `onnxinit reinit` on it.")


def _survivors(audit: Audit) -> str:
    names = some(survivor.name for survivor in audit.survivors)
    return f"{len(audit.survivors)} of the source's {audit.learned_tensors} learned tensors survive: {names}"


def audit_of(graph: Graph, original: Analysis) -> Audit:
    """The verdicts may add to what the audit looks for, and excuse a few numbers. They cannot excuse a table."""
    source, findings = original.graph, original.findings
    learned = {each.stored for each in findings if each.verdict.learned}
    excused = {each.stored for each in findings} - learned
    search = Search(source, learned, excused)
    has_no_weights = not search.wanted and any(map(walks.has_weight, source.nodes))
    weightless = bool(source.model.absent_bytes) or has_no_weights
    changes = tuple(_interface_changes(graph, source))
    return Audit(changes, len(search.wanted), tuple(search.survivors(graph)), weightless=weightless)


def _interface_changes(new: Graph, old: Graph) -> Iterator[str]:
    for kind, *sides in (("input", new.feeds, old.feeds), ("output", new.main.outputs, old.main.outputs)):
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


def _compare_with_cpu(run: Run, subject: Runner, on_cpu: Runner) -> None:
    expected = on_cpu.attempt(run.feeds)
    difference = measure.largest_change(run.outputs, expected) if expected else None
    run.verification = replace(run.verification, cpu_nodes=subject.session.cpu_nodes(), cpu_difference=difference)
    if difference is not None and not difference <= CPU_TOLERANCE:
        run.warn(f"The outputs on CUDA are {difference:.2g} away from those on the CPU.")
