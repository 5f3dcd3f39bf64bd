"""`refit` and `trainable`: hand a model's tensors to a training loop, and put trained values back."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto

from onnxinit.draw.rules import DEFAULT_SLOPE, resolve
from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.stored import Stored
from onnxinit.init.choice import Choice, Patterns
from onnxinit.init.fit import Tuning, carry_out
from onnxinit.init.plan import make_plan
from onnxinit.init.prepare import Prepared, prepare
from onnxinit.ops.facts import DRAWN, Role
from onnxinit.passes import strip as weightless
from onnxinit.passes.refit import find_targets, is_unchanged, put_back, tied_weights, weights_of
from onnxinit.pipeline.deliver import Destination, Output
from onnxinit.results import RefitResult, Trainable, Verification
from onnxinit.runtime.inputs.maker import InputMaker
from onnxinit.runtime.inputs.user import Inputs, InputShapes, UserInputs, given
from onnxinit.runtime.runner import Bench
from onnxinit.runtime.session import choose_device
from onnxinit.storage import recipe
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.model import Model
from onnxinit.storage.payloads import whole
from onnxinit.storage.weights import Weight, read_npz, read_safetensors, read_shard_index
from onnxinit.storage.write import Progress
from onnxinit.verification.health import half_overflow
from onnxinit.verification.run import verify as verify_run

Weights = ModelLike | Mapping[str, ArrayLike]
_READERS = {".safetensors": read_safetensors, ".npz": read_npz}
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
_NO_GRADIENT = {Role.CODING, Role.STEP, Role.UNREAD, Role.OPAQUE, Role.VOCABULARY}


def trainable(
    model: ModelLike, *, only: Patterns | None = None, keep: Patterns = (), op_types: Patterns | None = None
) -> dict[str, Trainable]:
    """Return the learned float tensors by name, each with its role and values. `refit` takes such a mapping back.

    Example: `[name for name, tensor in onnxinit.trainable("model.onnx").items() if tensor.role == "slope"]`
    """
    choice, found = Choice(only, keep, op_types), {}
    prepared = prepare(load(model), choice, split=False)
    choice.require_used()
    for finding in prepared.chosen_in_order():
        stored, role, end = finding.stored, finding.verdict.role, finding.uses[0].end
        is_plain = isinstance(stored.proto, TensorProto) and stored.sparse_shape is None
        if is_plain and stored.is_float and stored.bits >= 16 and role not in _NO_GRADIENT:
            is_statistic = end.node is not None and end.slot in end.node.facts.statistics
            values = stored.read().reshape(stored.shape).copy()
            found[stored.key] = Trainable(role.value, values, is_statistic, role in DRAWN)
    return found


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
    """Put values into a stripped or reinitialized model by name, from .safetensors, .npz, a model or a mapping.

    `weights` may be several of those, or the index of a checkpoint's shards. It is an error if a value would stay
    random, unless `partial` is set. The output goes where `reinit`'s does, by default to `NAME.refit.onnx`.

    Example: `onnxinit.refit("model.stripped.onnx", "weights.safetensors", "whole.onnx")`
    """
    runs_on, loaded = choose_device(device) if verify and not dry_run else None, load(model)
    original, prepared = loaded.copy(), prepare(loaded, Choice(), split=False)
    found, files = _read(weights, prepared)
    destination = Destination.of(original, output, recipe.REFIT, dry_run, inputs, files)
    graph = prepared.analysis.graph
    find_targets(graph, found)  # What does not fit is refused before it is copied to a tie.
    tied = tied_weights(prepared, found)
    values = found | tied
    targets, feeds = find_targets(graph, values), given(graph, inputs, input_shapes)
    learned = list(dict.fromkeys(finding.stored for finding in prepared.chosen_in_order()))
    not_given = tuple(stored.key for stored in learned if stored.key not in values)
    random = _still_random(prepared, values, targets)
    if random and not partial:
        raise _random_values_error(random, values)
    constants = set(targets.values()).difference(learned)
    overwritten = {stored for stored in constants if not is_unchanged(stored, values[stored.key])}
    if any(stored.absent and stored.key not in values for stored in learned):
        _fill_in(prepared, feeds, dry_run)
    for name, stored in targets.items():
        put_back(stored, values[name])
    ledger = prepared.ledger(set(random), overwritten)
    weightless.unmark(loaded)
    if not random:
        recipe.forget(loaded.proto, recipe.REINIT)
    elif not recipe.is_fresh(loaded.proto):
        recipe.record(loaded.proto, recipe.REINIT)
    recipe.record(loaded.proto, recipe.REFIT, given=len(found), not_given=len(not_given))

    def check(staged: Model, bench: Bench) -> Verification:
        subject = bench.runner(staged)
        maker = InputMaker(subject.indexed(), feeds)
        run = verify_run(subject, bench.runner(destination.source), maker)
        if problem := half_overflow(maker, run):  # Trained values are their owner's, so this is only said.
            run.warn(f"With these values {problem}.")
        return run.verification

    written = destination.deliver(loaded, ledger, check, runs_on, external_data or prepared.external, progress)
    cast = tuple(name for name in found if targets[name].data_type != found[name].data_type)
    names = tuple(stored.key for stored in random)
    return RefitResult(**written, given=tuple(found), cast=cast, not_given=not_given, tied=tuple(tied), random=names)


def _still_random(prepared: Prepared, values: Mapping[str, Weight], targets: Mapping[str, Stored]) -> list[Stored]:
    """Those that are not given, or are given random values. One that nothing reads does not matter."""
    random = [targets[name] for name, weight in values.items() if weight.is_random]
    for finding in prepared.chosen_in_order():
        stored, weight = finding.stored, values.get(finding.stored.key)
        if weight is None:
            stays = finding.verdict.role is not Role.UNREAD and prepared.is_random(stored)
        else:  # Training may leave a bias at zero, but it moves a weight.
            is_drawn = finding.verdict.role in DRAWN and stored in prepared.said_random
            stays = is_drawn and is_unchanged(stored, weight) and prepared.is_random(stored)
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


def _fill_in(prepared: Prepared, feeds: UserInputs, dry_run: bool) -> None:
    """Give fresh values to what `strip` removed. What it kept as trained stays."""
    removed = {finding for finding in prepared.chosen if prepared.is_random(finding.stored)}
    stripped = {finding.stored for finding in removed}
    requantized = [quantized for quantized in prepared.requantized if stripped.issuperset(quantized.scales)]
    rest = replace(prepared, chosen=removed, requantized=requantized)
    carry_out(make_plan(rest, resolve(), 0, DEFAULT_SLOPE), feeds, Tuning(), dry_run)
    recipe.record(prepared.analysis.graph.model.proto, recipe.REINIT, **vars(resolve()), seed=0)


def _read(weights: Weights | Sequence[Weights], prepared: Prepared) -> tuple[dict[str, Weight], list[Path]]:
    """Also return the files that the values stay in."""
    found: dict[str, Weight] = {}
    files: list[Path] = []
    for each in weights if isinstance(weights, list | tuple) else [weights]:
        try:
            more, paths = _read_one(each, prepared)
        except OSError as error:
            raise OnnxInitError(f"Cannot read '{error.filename}': {error.strerror}. Check the path.") from error
        if twice := [name for name in more if name in found and not _are_equal(found[name], more[name])]:
            raise OnnxInitError(f"{some(twice)} is given twice, with different values. Pass only one of them.")
        found |= more
        files += paths
    if not found:
        raise OnnxInitError("Nothing to change: there are no weights to put in. Pass a file that has them to --from.")
    return found, files


def _are_equal(first: Weight, second: Weight) -> bool:
    return first.shape == second.shape and whole(first.payload) == whole(second.payload)


def _read_one(weights: Any, prepared: Prepared) -> tuple[dict[str, Weight], list[Path]]:
    if isinstance(weights, Mapping):
        return {name: _of_array(name, values) for name, values in weights.items()}, []
    path = Path(weights) if isinstance(weights, str | os.PathLike) else None
    suffix = path.suffix.lower() if path else ""
    if suffix in _PICKLES:
        raise OnnxInitError(f"'{path}' is named as a pickle, which is never opened. Save it as .safetensors or .npz.")
    if path and path.name.lower().endswith("index.json"):
        shards = read_shard_index(path)
        found, files = _read(list(shards), prepared)
        if missing := [name for names in shards.values() for name in names if name not in found]:
            raise OnnxInitError(f"'{path}' lists {some(missing)}, which no shard holds. Download the shards again.")
        return found, [path, *files]
    if path and suffix in _READERS:
        return _READERS[suffix](path), [path]
    return _of_model(weights, {finding.stored.key for finding in prepared.chosen})


def _of_array(name: str, values: ArrayLike) -> Weight:
    try:
        return Weight.of(np.asarray(values))
    except (TypeError, ValueError, RuntimeError, NotImplementedError) as error:
        raise OnnxInitError(f"The values for {name!r} are no array of numbers. Pass NumPy arrays.") from error


def _of_model(model: str | os.PathLike[str] | ModelProto, wanted: set[str]) -> tuple[dict[str, Weight], list[Path]]:
    """What `strip` would take out of it, and whatever else the other model takes for learned."""
    source = prepare(loaded := load(model), Choice())
    if loaded.absent_bytes:
        raise OnnxInitError("The model given to --from has no weights. Pass the trained one.")
    findings = (each for each in source.analysis.findings if each in source.chosen or each.stored.key in wanted)
    return weights_of(source, findings), loaded.files
