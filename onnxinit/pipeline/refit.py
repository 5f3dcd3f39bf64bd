"""`refit` and `trainable`: hand a model's tensors to a training loop, and put trained values back."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto

from onnxinit.draw.rules import DEFAULT_SLOPE, resolve
from onnxinit.errors import OnnxInitError
from onnxinit.ops.facts import DRAWN, Role
from onnxinit.pipeline.deliver import Destination, Output
from onnxinit.records import RefitResult, Trainable, Verification
from onnxinit.rewrite import weightless
from onnxinit.rewrite.choice import Choice, Patterns
from onnxinit.rewrite.plan import make_plan
from onnxinit.rewrite.prepare import Prepared, choose, prepare
from onnxinit.rewrite.refit import find_targets, put_back, weights_of
from onnxinit.rewrite.reinit import Tuning, carry_out
from onnxinit.runtime.bench import Bench
from onnxinit.runtime.feeds import Feeder
from onnxinit.runtime.given import Inputs, InputShapes, given
from onnxinit.runtime.health import half_overflow
from onnxinit.runtime.session import choose_device
from onnxinit.runtime.verify import verify as verify_run
from onnxinit.storage import recipe
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.model import Model
from onnxinit.storage.weights import Weight, read_npz, read_safetensors
from onnxinit.storage.write import Progress

Weights = ModelLike | Mapping[str, ArrayLike]
_READERS = {".safetensors": read_safetensors, ".npz": read_npz}
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
_NO_GRADIENT = {Role.CODING, Role.STEP, Role.UNREAD, Role.OPAQUE, Role.VOCABULARY}


def trainable(
    model: ModelLike, *, only: Patterns = (), keep: Patterns = (), op_types: Patterns = ()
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
    weights: Weights,
    output: Output = None,
    *,
    external_data: bool = False,
    dry_run: bool = False,
    verify: bool = True,
    device: str = "auto",
    inputs: Inputs | None = None,
    input_shapes: InputShapes | None = None,
    progress: Progress | None = None,
) -> RefitResult:
    """Put values into a stripped or reinitialized model by name, from .safetensors, .npz, a model or a mapping.

    A learned tensor that is not given stays as it is, or in a stripped model gets a fresh value. The output goes where
    `reinit`'s does, by default to `NAME.refit.onnx`.

    Example: `onnxinit.refit("model.stripped.onnx", "weights.safetensors", "whole.onnx")`
    """
    runs_on, loaded = choose_device(device) if verify and not dry_run else None, load(model)
    original, prepared = loaded.copy(), prepare(loaded, Choice(), split=False)
    found, files = _read(weights, prepared)
    destination = Destination.of(original, output, "refit", dry_run, inputs, files)
    targets = find_targets(prepared.analysis.graph, found)
    feeds = given(prepared.analysis.graph, inputs, input_shapes)
    learned = [finding.stored for finding in prepared.chosen_in_order()]
    not_given = tuple(dict.fromkeys(stored.key for stored in learned if stored.key not in found))
    is_fresh = not _fresh_keys(prepared).isdisjoint(not_given)
    if any(stored.absent and stored.key not in found for stored in learned):
        carry_out(make_plan(prepared, resolve(), 0, DEFAULT_SLOPE), feeds, Tuning(), dry_run)
        recipe.record(loaded.proto, recipe.REINIT, **vars(resolve()), seed=0)
    for name, stored in targets.items():
        put_back(stored, found[name])
    weightless.unmark(loaded)
    if not is_fresh:
        recipe.forget(loaded.proto, recipe.REINIT)
    recipe.record(loaded.proto, recipe.REFIT, given=len(found), not_given=len(not_given))

    def check(staged: Model, bench: Bench) -> Verification:
        subject = bench.runner(staged)
        feeder = Feeder(subject.indexed(), feeds)
        run = verify_run(subject, bench.runner(destination.source), feeder)
        if problem := half_overflow(feeder, run):  # Trained values are their owner's, so this is only said.
            run.warn(f"With these values {problem}.")
        return run.verification

    written = destination.deliver(loaded, check, runs_on, external_data or prepared.external, progress)
    cast = tuple(name for name, stored in targets.items() if stored.data_type != found[name].data_type)
    return RefitResult(**written, given=tuple(found), cast=cast, not_given=not_given)


def _read(weights: Weights, prepared: Prepared) -> tuple[dict[str, Weight], list[Path]]:
    """Also return the files that the values stay in."""
    path = Path(weights) if isinstance(weights, str | os.PathLike) else None
    suffix = path.suffix.lower() if path else ""
    if suffix in _PICKLES:
        raise OnnxInitError(f"'{path}' is named as a pickle, which is never opened. Save it as .safetensors or .npz.")
    if isinstance(weights, Mapping):
        found, files = {name: _of_array(name, values) for name, values in weights.items()}, []
    elif path and suffix in _READERS:
        try:
            found, files = _READERS[suffix](path), [path]
        except OSError as error:
            raise OnnxInitError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
    else:
        found, files = _of_model(weights, {finding.stored.key for finding in prepared.chosen})
    if not found:
        raise OnnxInitError("Nothing to change: there are no weights to put in. Pass a file that has them to --from.")
    return found, files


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
    return weights_of(finding.stored for finding in findings), loaded.files


def _fresh_keys(prepared: Prepared) -> set[str]:
    """The tensors that `strip` or any run of `reinit` has replaced."""
    if prepared.was_stripped or prepared.analysis.graph.model.absent_bytes:
        return {finding.stored.key for finding in prepared.chosen}
    keys = set()
    with suppress(OnnxInitError):
        for made in recipe.history(prepared.analysis.graph.model.proto):
            choice = Choice(made.get("only", ()), made.get("keep", ()), made.get("op_type", ()))
            keys |= {finding.stored.key for finding in choose(prepared.analysis, choice)}
    return keys
