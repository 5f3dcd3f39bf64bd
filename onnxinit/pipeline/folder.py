"""A folder, or several files, as one model. Each function takes the options of its namesake for one file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from onnxinit.errors import OnnxInitError, some
from onnxinit.pipeline.deliver import Output
from onnxinit.pipeline.family import Family, Member
from onnxinit.pipeline.inspect import inspect
from onnxinit.pipeline.reinit import reinit
from onnxinit.pipeline.strip import strip
from onnxinit.pipeline.verify import verify
from onnxinit.records import FolderResult, Inspection, ReinitResult, StripResult, VerifyResult, Written
from onnxinit.storage.folders import Folder, Models

Rewritten = TypeVar("Rewritten", bound=Written)


def reinit_all(models: Models, output: Output = None, **options: Any) -> FolderResult[ReinitResult]:
    """Redraw every file. A weight that they share stays shared, under any name and transposed too.

    The output folder, by default `NAME.reinit`, also gets the configuration and tokenizer files, and no checkpoint.

    Example: `onnxinit.reinit_all("trained", "fresh", kaiming=True)`
    """
    return _rewrite(reinit, "reinit", models, output, options)


def strip_all(models: Models, output: Output = None, **options: Any) -> FolderResult[StripResult]:
    """Strip every file, and record what they share for `reinit_all`. The output is by default `NAME.stripped`.

    Example: `onnxinit.strip_all(["trained/encoder.onnx", "trained/decoder.onnx"], "bare")`
    """
    if options.get("weights"):
        raise OnnxInitError("--weights takes one model, since several may share a name. Strip each file by itself.")
    return _rewrite(strip, "stripped", models, output, options)


def inspect_all(models: Models, **options: Any) -> FolderResult[Inspection]:
    """Inspect every file.

    Example: `[each.learned_remaining for each in onnxinit.inspect_all("trained").models]`
    """
    folder, family, results = Folder.of(models), Family(), []
    for member in _members(folder, family, options):
        with _naming(member):
            results.append(inspect(member, **options))
    family.require_patterns()
    return FolderResult(folder.root, tuple(results))


def verify_all(models: Models, against: Models | None = None, **options: Any) -> FolderResult[VerifyResult]:
    """Verify every file, against its namesake among the sources if those are given.

    Example: `onnxinit.verify_all("fresh", against="trained", require_fresh=True)`
    """
    folder, sources = Folder.of(models), Folder.of(against).models if against is not None else None
    if sources is not None and (missing := [name for name in folder.models if name not in sources]):
        raise OnnxInitError(f"The source has no {some(missing)}. Pass the folder that these files were made from.")
    results: list[VerifyResult] = []
    family = Family(other_files=list(folder.strangers().values()) if sources else [])
    for member in _members(folder, family, options):
        try:
            with _naming(member):
                results.append(verify(member, sources[member.name] if sources else None, **options))
        except OnnxInitError as error:
            results += [error.result] if isinstance(error.result, VerifyResult) else []
            error.result = FolderResult(folder.root, tuple(results)) if results else None
            raise
    return FolderResult(folder.root, tuple(results))


def _members(folder: Folder, family: Family, options: dict[str, Any]) -> list[Member]:
    if len(folder.models) > 1:
        family.meet(folder.models, options.get("without_data", False))
    return [Member(path, name, family) for name, path in folder.models.items()]


@contextmanager
def _naming(member: Member) -> Iterator[None]:
    try:
        yield
    except OnnxInitError as error:
        error.args = (f"{member.name}: {error}",)
        raise


def _rewrite(
    command: Callable[..., Rewritten], tag: str, models: Models, output: Output, options: dict[str, Any]
) -> FolderResult[Rewritten]:
    folder, family, results = Folder.of(models, Path(output) if output else None), Family(), []
    target, dry_run = Path(output) if output else folder.default_output(tag), options.get("dry_run", False)
    folder.require_replaceable(target)
    members = _members(folder, family, options)
    with nullcontext(None) if dry_run else folder.staging(target, options.get("scrub", True)) as staged:
        for member in members:
            with _naming(member):
                result = command(member, staged / member.name if staged else None, **options)
            data_file = result.data_file and (target / member.name).with_name(result.data_file.name)
            results.append(replace(result, output=target / member.name, data_file=data_file))
        family.require_patterns()
        family.require_change()
    return FolderResult(folder.root, tuple(results), target, tuple(folder.companions), tuple(folder.strangers()))
