"""`verify`: check and run a model made by any tool, and audit it against its source."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from onnxinit.analysis.findings import Analysis
from onnxinit.analysis.graph import Graph, Value
from onnxinit.analysis.index import index
from onnxinit.analysis.survivors import find_survivors, telling_tensors
from onnxinit.errors import OnnxInitError, some
from onnxinit.pipeline.collector import collector_paused
from onnxinit.records import Audit, VerifyResult
from onnxinit.runtime import outputs as measure
from onnxinit.runtime.feeds import Feeder
from onnxinit.runtime.given import Inputs, InputShapes, dtype, given
from onnxinit.runtime.session import choose_gpu
from onnxinit.runtime.verify import Run, Runner, judge_health
from onnxinit.runtime.verify import verify as verify_run
from onnxinit.storage.load import ModelLike, load

CPU_TOLERANCE = 1e-2  # relative; wide enough for float16


@collector_paused()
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
    `require_fresh`, finding one is an error.
    """
    if require_fresh and against is None:
        raise OnnxInitError("--require-fresh needs the trained model to look for. Pass --against SOURCE.")
    gpu, graph = choose_gpu(device), index(load(model))
    feeder = Feeder(graph, given(graph, inputs, input_shapes))
    original = Analysis(load(against)) if against is not None else None
    audit = _audit(graph, original) if original else None
    if require_fresh and audit:
        require_no_survivors(audit)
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
            outputs = measure.describe(run.outputs, source.attempt(run.feeds))
            run.verification = replace(run.verification, outputs=outputs)
        if run.outputs and gpu is not None:
            _compare_with_cpu(run, subject, Runner(graph.model, None, stack))
    return VerifyResult(graph.model.path, run.verification, audit)


def require_no_survivors(audit: Audit) -> None:
    if audit.survivors:
        raise OnnxInitError(f"Not fresh: {_survivors(audit)}. Run `onnxinit reinit` on it.")


def _survivors(audit: Audit) -> str:
    names = some(survivor.name for survivor in audit.survivors)
    return f"{len(audit.survivors)} of the source's {audit.learned_tensors} learned tensors survive: {names}"


def _audit(graph: Graph, original: Analysis) -> Audit:
    learned = telling_tensors(original)
    changes = tuple(_interface_changes(graph, original.graph))
    return Audit(changes, len(learned), tuple(find_survivors(learned, graph)))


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
