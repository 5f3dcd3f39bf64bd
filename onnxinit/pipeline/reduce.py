"""`reduce`: from a private model that breaks some tool to a small report that can be shared."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxinit.errors import CannotRunError, OnnxInitError, some
from onnxinit.init.choice import Globs
from onnxinit.options import DEFAULT_TIMEOUT, Options, Patterns
from onnxinit.passes.job import Job
from onnxinit.pipeline.deliver import Output, require_path
from onnxinit.pipeline.disguise import disguised, private_names
from onnxinit.pipeline.public import public
from onnxinit.pipeline.verify import audit_of
from onnxinit.reduction import marks, report
from onnxinit.reduction.case import MODEL_FILE, Case, bodies_of, spell_out_names, working_nodes
from onnxinit.reduction.command import Command, Function, call_function, require_usable, run_command
from onnxinit.reduction.edges import complete_inputs, run
from onnxinit.reduction.fault import Check, Fault, describe
from onnxinit.reduction.runtime_check import run_in_runtime
from onnxinit.reduction.search import Search
from onnxinit.results.reports import ReduceResult
from onnxinit.runtime.inputs.files import input_files
from onnxinit.runtime.inputs.samples import Inputs, read_user_inputs
from onnxinit.runtime.inputs.user import InputShapes
from onnxinit.runtime.outputs import not_finite
from onnxinit.runtime.session import choose_device
from onnxinit.storage import paths
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.model import Model
from onnxinit.storage.stage import staging
from onnxinit.storage.write import Progress
from onnxinit.structure.context import Context
from onnxinit.verification.health import zeros_for


@public
def reduce(
    model: ModelLike,
    check: Command | Function | None = None,
    output: Output = None,
    *,
    match: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    keep: Patterns = (),
    device: str = "auto",
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
    progress: Progress | None = None,
) -> ReduceResult:
    """Cut a model to the fewest nodes on which a check fails, remove what is private, and write that as a zip file.

    `check` is a command with `{model}` and perhaps `{inputs}` in its words, which fails with any exit status but 0. Or
    it is a function of those two paths, which fails by raising an exception or by returning False. Without one, the
    fault is what `verify` finds. The report goes to `output`, by default `NAME.reduced.zip` beside the model. After a
    KeyboardInterrupt during the cutting, it holds the smallest failing model so far.

    Example: `onnxinit.reduce("model.onnx", lambda model, inputs: b"Conv" not in model.read_bytes())`
    """
    options = Options.of(locals())
    checker = _checker(check, options)

    # Load.
    source = Context(load(model))
    protected = input_files(options.run.inputs)
    path = _report_path(source.model, output, protected)
    named = _kept_names(source, options)
    case = _first_case(source, options)

    # Find the fault, and cut.
    fault = Fault(checker, options.fault.pattern(), source.graph)
    case = fault.find([case] if check else _also_on_zeros(case))
    if check and not callable(check):
        fault.require_caused_by_model()
    smallest, is_interrupted = _cut(case, fault, progress)

    # Remove what is private, audit what is left, and publish it.
    kept = named.intersection(private_names(smallest))
    with disguised(smallest, fault, kept) as found:
        reduced = Context(load(found.folder / MODEL_FILE))
        _require_no_survivor(reduced, source, named)
        known = [*source.model.files, *protected, *_files_in(check)]
        failure = report.cleaned(found.failure, found.folder, known)
        text = report.report_text(reduced.model, failure, found.disguise.noise, bool(kept))
        with staging(path, source.model.files, protected) as stage:
            members = report.write_zip(stage.path, found.folder, text)

    return ReduceResult(
        source=source.model.path,
        output=path,
        fault=describe(failure),
        source_nodes=case.nodes,
        operators=tuple(body.node[at].op_type for body in bodies_of(reduced.model.proto) for at in working_nodes(body)),
        checks=fault.checks,
        is_interrupted=is_interrupted,
        noise=found.disguise.noise,
        kept=tuple(sorted(kept)),
        members=members,
        size_bytes=path.stat().st_size,
        text=text,
        names=found.old_names,
    )


def _checker(check: Command | Function | None, options: Options) -> Check:
    if check is None:
        return partial(run_in_runtime, choose_device(options.run.device))
    if "device" in options.run.given():
        raise OnnxInitError("A command chooses its own device. Leave out --device, or the command.")
    if callable(check):
        return partial(call_function, check)
    require_usable(check)
    return partial(run_command, check, options.fault.timeout)


def _files_in(check: Command | Function | None) -> list[Path]:
    """Those among a command's arguments, such as a script of the user's."""
    arguments = () if check is None or callable(check) else check[1:]
    return [Path(word) for word in arguments if os.path.lexists(word)]


def _report_path(source: Model, output: Output, inputs: list[Path]) -> Path:
    require_path("output", output)
    if output is not None:
        path = Path(output)
    elif source.path:
        path = paths.default_output(source.path, "reduced", source.is_text).with_suffix(".zip")
    else:
        raise OnnxInitError("A ModelProto has no folder to put the report in. Pass an output, such as 'report.zip'.")
    paths.require_replaceable(path, [*source.files, *inputs])
    report.require_replaceable(path)
    return path


def _kept_names(source: Context, options: Options) -> set[str]:
    """Any edge may become an input, so each can be named."""
    graph = source.graph
    names = [holding.stored.name for holding in graph.holdings]
    names += [value.name for node in graph.nodes for value in (*node.inputs, *node.outputs) if value]
    globs = Globs("keep", options.choice.keep)
    kept = {name for name in names if globs.match([name])}
    globs.require_used("Pass the names that `reduce` asks for.")
    return kept


def _first_case(source: Context, options: Options) -> Case:
    if source.model.absent_bytes:
        raise OnnxInitError("The model has no weights, so no tool can be tried on it. `onnxinit reinit` fills it.")
    user = read_user_inputs(source.graph, options.run)
    inputs = complete_inputs(source, user)
    job = Job(replace(source.model.copy(), path=None, is_text=False))
    spell_out_names(job.model.proto)
    marks.mark_verdicts(job.analysis)
    return Case(job.model, inputs, frozenset(user.values))


def _also_on_zeros(case: Case) -> Iterator[Case]:
    """`verify` also looks for NaN on zeros, and for nothing else there."""
    yield case
    zeros = zeros_for(case.inputs)
    blank = replace(case, inputs=case.inputs | zeros)
    with suppress(CannotRunError):
        if zeros and not case.private and not_finite(run(blank), Context(case.model)):
            yield blank


def _cut(case: Case, fault: Fault, progress: Progress | None) -> tuple[Case, bool]:
    """Return the smallest case that fails, and whether Ctrl-C has ended the search. `progress` counts nodes removed."""
    total = case.nodes

    def fails(candidate: Case) -> bool:
        if progress:
            progress(max(total - search.smallest.nodes, 0), total)
        return fault.is_in(candidate)

    search = Search(case, fails)
    is_interrupted = False
    try:
        search.run()
    except KeyboardInterrupt:
        is_interrupted = True
    if progress:
        progress(total, total)
    return search.smallest, is_interrupted


def _require_no_survivor(reduced: Context, source: Context, kept: Collection[str]) -> None:
    survivors = [each.name for each in audit_of(reduced, source).survivors if each.name not in kept]
    if survivors:
        raise OnnxInitError(
            f"The audit finds {some(survivors)} in the reduced model, so nothing is written. To share it, pass --keep."
        )
