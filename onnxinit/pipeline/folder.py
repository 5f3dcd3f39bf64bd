"""A folder, or several files, as one model. Each function takes the options of its namesake for one file."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

from onnxinit.audit.files import FileSearch
from onnxinit.errors import OnnxInitError, some
from onnxinit.options import Options
from onnxinit.pipeline.deliver import Output, require_path
from onnxinit.pipeline.family import Family, Member
from onnxinit.pipeline.inspect import inspect, inspect_file
from onnxinit.pipeline.public import public
from onnxinit.pipeline.reinit import reinit, reinit_file
from onnxinit.pipeline.strip import strip, strip_file
from onnxinit.pipeline.verify import search_for, verify, verify_file
from onnxinit.results.checks import FolderResult, Survivor, VerifyResult
from onnxinit.results.rewrites import Inspection, ReinitResult, StripResult
from onnxinit.storage.folder_output import FolderOutput, output_names
from onnxinit.storage.folders import Folder, Models
from onnxinit.storage.load import load
from onnxinit.structure.context import Context


@public
def reinit_all(models: Models, output: Output = None, **options: Any) -> FolderResult[ReinitResult]:
    """Redraw every file. A weight that they share stays shared, under any name and transposed too.

    The output folder, by default `NAME.reinit`, also gets the configuration and tokenizer files, and no checkpoint.

    Example: `onnxinit.reinit_all("trained", "fresh", kaiming=True)`
    """
    return _rewrite(reinit_file, "reinit", models, output, _options_of(reinit, options))


@public
def strip_all(models: Models, output: Output = None, **options: Any) -> FolderResult[StripResult]:
    """Strip every file, and record what they share for `reinit_all`. The output is by default `NAME.stripped`.

    Example: `onnxinit.strip_all(["trained/encoder.onnx", "trained/decoder.onnx"], "bare")`
    """
    if options.get("weights"):
        raise OnnxInitError("--weights takes one model, since several may share a name. Strip each file by itself.")
    return _rewrite(strip_file, "stripped", models, output, _options_of(strip, options))


@public
def inspect_all(models: Models, **options: Any) -> FolderResult[Inspection]:
    """Inspect every file.

    Example: `[each.learned_remaining for each in onnxinit.inspect_all("trained").models]`
    """
    folder = Folder.of(models)
    family = Family(_options_of(inspect, options), folder.models)
    results = []
    for member in family.members():
        with _naming(member):
            results.append(inspect_file(member))
    family.choice.require_used()
    return FolderResult(folder.root, tuple(results))


@public
def verify_all(models: Models, against: Models | None = None, **options: Any) -> FolderResult[VerifyResult]:
    """Verify every file, against its namesake among the sources if those are given.

    With sources, every file of the folder is searched for their values, hidden ones too.

    Example: `onnxinit.verify_all("fresh", against="trained", require_fresh=True)`
    """
    folder = Folder.of(models)
    if isinstance(options.get("inputs"), Iterator):  # Each file needs every sample.
        options["inputs"] = list(options["inputs"])
    family = Family(_options_of(verify, options), folder.models)
    trained = Folder.of(against, output=folder.root) if against is not None else None
    sources = _namesakes(folder, trained) if trained else {}
    if trained and folder.is_whole and family.options.checks.gate():
        _require_every_model(trained, sources)
    found, unsearched = _search(folder, trained) if trained else ({}, ())
    elsewhere = tuple(each for path in found if path not in sources.values() for each in found[path])
    result = FolderResult[VerifyResult](folder.root, (), survivors=elsewhere, unsearched=unsearched)
    for member in family.members():
        source = sources.get(member.name)
        try:
            with _naming(member):
                verified = verify_file(member, source, found[source] if source else None)
            result = replace(result, models=(*result.models, verified))
        except OnnxInitError as error:
            if isinstance(error.result, VerifyResult):
                result = replace(result, models=(*result.models, error.result))
            error.result = result if result.models else None
            raise
    if family.options.checks.require_fresh:
        _require_clean_folder(result)
    return result


def _namesakes(folder: Folder, trained: Folder) -> dict[str, Path]:
    """--anonymize renames subfolders, always in the same way."""
    sources = trained.models
    if not sources.keys() >= folder.models.keys():
        sources = {new: sources[old] for old, new in output_names(trained, anonymize=True).items() if old in sources}
    if missing := [name for name in folder.models if name not in sources]:
        raise OnnxInitError(f"The source has no {some(missing)}. Pass the folder that these files were made from.")
    return {name: sources[name] for name in folder.models}


def _require_every_model(trained: Folder, sources: dict[str, Path]) -> None:
    if missing := [name for name, path in trained.models.items() if path not in sources.values()]:
        raise OnnxInitError(
            f"Verification failed: the folder lacks the source's {some(missing)}. "
            "Convert that too, or pass the files that you mean to check."
        )


def _search(folder: Folder, trained: Folder) -> tuple[dict[Path, tuple[Survivor, ...]], tuple[str, ...]]:
    """Look for the values of every source, with a namesake or without, in every file. Each file is read once."""
    search = FileSearch[Path]()
    for path in trained.models.values():
        search.add(path, search_for(Context(load(path))).wanted)
    own = {path.resolve() for model in folder.loaded.values() for path in model.files}
    for name, path in folder.all_files().items():
        search.scan(name, path, is_model=path.resolve() in own)
    return {path: search.survivors(path) for path in trained.models.values()}, tuple(search.unsearched)


def _require_clean_folder(result: FolderResult[VerifyResult]) -> None:
    if result.survivors:
        places = some(each.found_in for each in result.survivors)
        error = OnnxInitError(f"Not fresh: values of the source's other models are in {places}. Remove those files.")
    elif result.unsearched:
        error = OnnxInitError(f"Cannot search {some(result.unsearched)} for trained values. Unpack or remove them.")
    else:
        return
    error.result = result
    raise error


def _options_of(command: Callable[..., object], keywords: dict[str, Any]) -> Options:
    """An option that the command for one file does not take is a TypeError here too."""
    signature(command).bind(None, **keywords)
    return Options.of(keywords)


@contextmanager
def _naming(member: Member) -> Iterator[None]:
    try:
        yield
    except OnnxInitError as error:
        error.args = (f"{member.name}: {error}",)
        raise


def _rewrite[Rewritten: (ReinitResult, StripResult)](
    command: Callable[[Member, Output], Rewritten], tag: str, models: Models, output: Output, options: Options
) -> FolderResult[Rewritten]:
    require_path("output", output)
    folder = Folder.of(models, Path(output) if output else None)
    target = Path(output) if output else folder.default_output(tag)
    written = FolderOutput(folder, target, options.file.scrub, options.file.anonymize, options.retraining.classes)
    written.require_replaceable()
    family = Family(options, {written.names[name]: path for name, path in folder.models.items()}, written)
    results = []
    old_names = {}
    with ExitStack() as stack:
        staged = None if options.write.dry_run else stack.enter_context(written.staging())
        for member in family.members():
            with _naming(member):
                result = command(member, staged / member.name if staged else None)
            data_file = target / result.data_file.relative_to(staged) if result.data_file and staged else None
            results.append(replace(result, output=target / member.name, data_file=data_file))
            old_names[member.name] = result.anonymized.names if result.anonymized else {}
        family.choice.require_used()
        family.require_change()
        if staged:
            written.write_side_files(staged, old_names)
    return FolderResult(
        folder.root,
        tuple(results),
        target,
        copied=tuple(written.names[name] for name in written.side_files),
        left_out=tuple(name for name in folder.beside_the_models() if name not in written.names),
        number_lists=tuple(written.number_lists),
        anonymized=options.file.anonymize,
    )
