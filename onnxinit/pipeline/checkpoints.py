"""Read the values that `refit` is given, from files of any kind that it takes, from models and from arrays."""

import os
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onnxinit.errors import OnnxInitError, some
from onnxinit.passes.job import Job
from onnxinit.passes.order import COMPLETING, edits
from onnxinit.passes.refit import weights_of
from onnxinit.storage.load import ModelLike, load
from onnxinit.storage.payloads import whole
from onnxinit.storage.weights import Weight, read_npz, read_safetensors, read_shard_index

Weights = ModelLike | Mapping[str, ArrayLike]
_READERS = {".safetensors": read_safetensors, ".npz": read_npz}
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")


class Checkpoint(NamedTuple):
    weights: dict[str, Weight]
    files: list[Path]  # that the values stay in


def read_checkpoint(given: Weights | Sequence[Weights], learned: Container[str]) -> Checkpoint:
    """`learned` has the keys of the tensors that the receiving model takes for learned."""
    weights: dict[str, Weight] = {}
    files: list[Path] = []
    parts = given if isinstance(given, list | tuple) else [given]
    for part in parts:
        try:
            more = _read_one(part, learned)
        except OSError as error:
            raise OnnxInitError(f"Cannot read '{error.filename}': {error.strerror}. Check the path.") from error
        twice = [name for name, each in more.weights.items() if name in weights and not _are_equal(weights[name], each)]
        if twice:
            raise OnnxInitError(f"{some(twice)} is given twice, with different values. Pass only one of them.")
        weights |= more.weights
        files += more.files
    if not weights:
        raise OnnxInitError("Nothing to change: there are no weights to put in. Pass a file that has them to --from.")
    return Checkpoint(weights, files)


def _are_equal(first: Weight, second: Weight) -> bool:
    return first.shape == second.shape and whole(first.payload) == whole(second.payload)


def _read_one(given: Any, learned: Container[str]) -> Checkpoint:
    if isinstance(given, Mapping):
        return Checkpoint({name: _of_array(name, values) for name, values in given.items()}, [])
    if not isinstance(given, str | os.PathLike):
        return _of_model(given, learned)
    path = Path(given)
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise OnnxInitError(f"'{path}' is named as a pickle, which is never opened. Save it as .safetensors or .npz.")
    if path.name.lower().endswith("index.json"):
        return _of_shards(path, learned)
    if suffix in _READERS:
        return Checkpoint(_READERS[suffix](path), [path])
    return _of_model(given, learned)


def _of_shards(path: Path, learned: Container[str]) -> Checkpoint:
    shards = read_shard_index(path)
    weights, files = read_checkpoint(list(shards), learned)
    missing = [name for names in shards.values() for name in names if name not in weights]
    if missing:
        raise OnnxInitError(f"'{path}' lists {some(missing)}, which no shard holds. Download the shards again.")
    return Checkpoint(weights, [path, *files])


def _of_array(name: str, values: ArrayLike) -> Weight:
    try:
        return Weight.of(np.asarray(values))
    except (TypeError, ValueError, RuntimeError, NotImplementedError) as error:
        raise OnnxInitError(f"The values for {name!r} are no array of numbers. Pass NumPy arrays.") from error


def _of_model(model: ModelLike, learned: Container[str]) -> Checkpoint:
    """What `strip` would take out of it, and whatever else the receiving model takes for learned."""
    job = Job(load(model))
    job.run([*COMPLETING, *edits(job.options)])
    if job.model.absent_bytes:
        raise OnnxInitError("The model given to --from has no weights. Pass the trained one.")
    selection = job.selection
    findings = (each for each in job.analysis.findings if each in selection.chosen or each.stored.key in learned)
    return Checkpoint(weights_of(selection, findings), job.model.files)
