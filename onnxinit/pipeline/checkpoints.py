"""Read the values that `refit` is given, from files of any kind that it takes, from models and from arrays."""

import os
import sys
from collections.abc import Container, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnxinit.errors import OnnxInitError, some, wrong_type
from onnxinit.passes.job import Job
from onnxinit.passes.order import COMPLETING, edits
from onnxinit.passes.refit import are_equal, weights_of
from onnxinit.storage.load import ModelLike, is_model, load
from onnxinit.storage.weights import Weight, read_npz, read_safetensors, read_shard_index


@runtime_checkable
class Module(Protocol):
    """Such as a `torch.nn.Module`."""

    def state_dict(self) -> Mapping[str, Any]: ...


type Weights = ModelLike | Mapping[str, ArrayLike] | Module
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")


class Checkpoint(NamedTuple):
    weights: dict[str, Weight]
    files: list[Path]  # that the values stay in


def read_checkpoint(given: Weights | Sequence[Weights], learned: Container[str], open_files: ExitStack) -> Checkpoint:
    """`learned` has the keys of the tensors that the receiving model takes for learned."""
    weights: dict[str, Weight] = {}
    files: list[Path] = []
    parts = given if isinstance(given, list | tuple) else [given]
    for part in parts:
        try:
            more = _read_one(part, learned, open_files)
        except OSError as error:
            raise OnnxInitError(f"Cannot read '{error.filename}': {error.strerror}. Check the path.") from error
        twice = [name for name, each in more.weights.items() if name in weights and not are_equal(weights[name], each)]
        if twice:
            raise OnnxInitError(f"{some(twice)} is given twice, with different values. Pass only one of them.")
        weights |= more.weights
        files += more.files
    if not weights:
        raise OnnxInitError("Nothing to change: there are no weights to put in. Pass a file that has them to --from.")
    return Checkpoint(weights, files)


def _read_one(given: Any, learned: Container[str], open_files: ExitStack) -> Checkpoint:
    if isinstance(given, Module):
        return _of_module(given)
    if isinstance(given, Mapping):
        return Checkpoint(_of_arrays(given), [])
    if not is_model(given):
        raise wrong_type(
            "weights", given, "a path, a torch.nn.Module, a mapping of names to arrays or tensors, or a model"
        )
    if not isinstance(given, str | os.PathLike):
        return _of_model(given, learned)
    path = Path(given)
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise OnnxInitError(f"'{path}' is named as a pickle, which is never opened. Save it as .safetensors or .npz.")
    if path.name.lower().endswith("index.json"):
        return _of_shards(path, learned, open_files)
    if suffix == ".safetensors":
        return Checkpoint(read_safetensors(path), [path])
    if suffix == ".npz":
        return Checkpoint(read_npz(path, open_files), [path])
    return _of_model(given, learned)


def _of_module(module: Module) -> Checkpoint:
    weights = _of_arrays(module.state_dict())
    layers = module.named_modules() if hasattr(module, "named_modules") else ()
    for path, layer in layers:
        name = f"{path}.weight".removeprefix(".")
        if name in weights and not type(layer).__module__.startswith("torch."):
            weights[name] = weights[name]._replace(custom_layer=type(layer).__name__)
    return Checkpoint(weights, [])


def _of_shards(path: Path, learned: Container[str], open_files: ExitStack) -> Checkpoint:
    shards = read_shard_index(path)
    weights, files = read_checkpoint(list(shards), learned, open_files)
    missing = [name for names in shards.values() for name in names if name not in weights]
    if missing:
        raise OnnxInitError(f"'{path}' lists {some(missing)}, which no shard holds. Download the shards again.")
    return Checkpoint(weights, [path, *files])


def _of_arrays(arrays: Mapping[str, ArrayLike]) -> dict[str, Weight]:
    return {name: _of_array(name, values) for name, values in arrays.items()}


def _of_array(name: str, values: ArrayLike) -> Weight:
    if isinstance(values, Mapping):
        raise OnnxInitError(f"{name!r} holds a mapping, and no values. If that is the state dict, pass it alone.")
    try:
        return Weight.of(_as_array(values))
    except (TypeError, ValueError, RuntimeError, NotImplementedError) as error:
        raise OnnxInitError(f"The values for {name!r} are no array of numbers. Pass arrays or tensors.") from error


def _as_array(values: Any) -> NDArray[Any]:
    """NumPy itself takes no tensor that is on a device, has a gradient, or is of a type such as bfloat16."""
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    if not torch or not isinstance(values, torch.Tensor):
        return np.asarray(values)
    tensor = values.detach().cpu().contiguous()
    name = str(tensor.dtype).removeprefix("torch.")
    data: NDArray[Any] = tensor.reshape(-1).view(torch.uint8).numpy()
    return data.view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def _of_model(model: ModelLike, learned: Container[str]) -> Checkpoint:
    """What `strip` would take out of it, and whatever else the receiving model takes for learned."""
    job = Job(load(model))
    job.run([*COMPLETING, *edits(job.options)])
    if job.model.absent_bytes:
        raise OnnxInitError("The model given to --from has no weights. Pass the trained one.")
    selection = job.selection
    findings = (each for each in job.analysis.findings if each in selection.chosen or each.stored.key in learned)
    return Checkpoint(weights_of(selection, findings), job.model.files)
