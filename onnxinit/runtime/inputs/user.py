"""The inputs and input shapes that the user gave, checked against the model."""

import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import numpy_helper

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.nodes import Graph, Value
from onnxinit.graph.shapes import fits, shape_of
from onnxinit.graph.stored import Array
from onnxinit.storage.tensors import dtype_of

File = str | os.PathLike[str]
Inputs = Mapping[str, ArrayLike | File] | File  # arrays or .npy files by name, or one .npz file or folder
InputShapes = Mapping[str, Sequence[int]]
TEST_INPUTS = "input_*.pb"


@dataclass(frozen=True)
class UserInputs:
    values: dict[str, Array]
    shapes: dict[str, tuple[int, ...]]


def given(
    graph: Graph, inputs: Inputs | None, input_shapes: InputShapes | None, others: Container[str] = ()
) -> UserInputs:
    """The name "" stands for the only input, or for an .npz file with all of them. `others` are for other files."""
    if inputs is not None and not isinstance(inputs, Mapping | str | os.PathLike):
        raise OnnxInitError("`inputs` needs a name for each array. Pass a mapping, such as {'x': array}.")
    if input_shapes is not None and not isinstance(input_shapes, Mapping):
        raise OnnxInitError("`input_shapes` needs a name for each shape. Pass a mapping, such as {'x': (1, 3, 8, 8)}.")
    named = dict(inputs) if isinstance(inputs, Mapping) else {"": inputs} if inputs else {}
    values: dict[str, Array] = {}
    for name in (name for name in named if name not in others):
        for key, array in _arrays(name, named[name], graph).items():
            if key not in others:
                feed = _feed(graph, key)
                values[feed.name] = _conform(array, feed)
    shapes = {
        _feed(graph, name).name: tuple(shape) for name, shape in (input_shapes or {}).items() if name not in others
    }
    for name, shape in shapes.items():
        _require_shape(_feed(graph, name), shape)
        if name in values and values[name].size == np.prod(shape):
            values[name] = values[name].reshape(shape)
    return UserInputs(values, shapes)


def _feed(graph: Graph, name: str) -> Value:
    found = [value for value in graph.inputs if name in (value.name, "")]
    if len(found) != 1:
        problem = f"The model has no input {name!r}" if name else "The input needs a name"
        raise OnnxInitError(f"{problem}. Its inputs are {some(value.name for value in graph.inputs) or 'none'}.")
    return found[0]


def input_files(inputs: Inputs | None) -> list[Path]:
    """The files that these inputs are read from, which no output may replace."""
    named = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    paths = [Path(value) for value in named if isinstance(value, str | os.PathLike) and os.path.exists(value)]  # noqa: PTH110
    return [file for path in paths for file in (path.glob(TEST_INPUTS) if path.is_dir() else [path])]


def _arrays(name: str, value: Any, graph: Graph) -> dict[str, Array]:
    is_file = isinstance(value, os.PathLike) or (isinstance(value, str) and not (name and _is_text(graph, name, value)))
    if not is_file:
        return {name: np.asarray(value)}
    try:
        found = _test_data(Path(value), graph) if Path(value).is_dir() else _numpy_file(value, name)
    except OSError as error:
        cause = error.strerror or error
        raise OnnxInitError(f"Cannot read the input '{value}': {cause}. Pass numbers or a .npy file.") from error
    except Exception as error:  # A damaged file fails in NumPy, zipfile, zlib or protobuf, each in its own way.
        raise OnnxInitError(f"The input '{value}' holds no plain NumPy array. Save it with numpy.save.") from error
    if not found or (name and name not in found):
        held = f"holds {some(found)} but no {name!r}" if found else f"holds no array and no {TEST_INPUTS}"
        raise OnnxInitError(f"'{value}' {held}. Save each array under its input's name.")
    return {name: found[name]} if name else found


def _numpy_file(path: File, name: str) -> dict[str, Array]:
    loaded = np.load(path)
    if isinstance(loaded, np.ndarray):
        return {name: loaded}
    with loaded:
        arrays = dict(loaded)
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):  # another zip file, such as PyTorch's
        raise ValueError
    return arrays


def _test_data(folder: Path, graph: Graph) -> dict[str, Array]:
    """One of onnx's `test_data_set` folders. A tensor goes by its name if the model has it, or else by its number."""
    names, found = [feed.name for feed in graph.inputs], {}
    for path in folder.glob(TEST_INPUTS):
        tensor, number = onnx.load_tensor(path), int(path.stem.removeprefix("input_"))
        is_named = tensor.name in names or number >= len(names)
        found[tensor.name or path.stem if is_named else names[number]] = numpy_helper.to_array(tensor)
    return found


def _is_text(graph: Graph, name: str, value: str) -> bool:
    return dtype(_feed(graph, name)) == np.dtype(object) and not value.lower().endswith((".npy", ".npz"))


def dtype(feed: Value) -> np.dtype[Any] | None:
    data_type = feed.declared.tensor_type.elem_type if feed.declared else 0
    try:
        return dtype_of(data_type)
    except KeyError:
        return None


def _conform(array: Array, feed: Value) -> Array:
    """Give the values the input's type. One value fills any shape, and a list gets leading axes of one."""
    wanted, declared = dtype(feed), shape_of(feed.declared)
    if wanted is None:
        raise OnnxInitError(f"Input {feed.name!r} is not a tensor, and only tensors can be given.")
    is_text = array.dtype.kind in "OSU"
    with np.errstate(all="ignore"):
        cast = array.astype(str).astype(object) if wanted.kind == "O" else array if is_text else array.astype(wanted)
    if wanted.kind != "O" and (is_text or (wanted.kind in "iub" and (cast != array).any())):
        raise OnnxInitError(f"Input {feed.name!r} is {wanted.name}, and the values given for it are not.")
    if array.size == 1 and array.ndim <= 1:
        return cast.reshape(())
    if declared is not None:
        cast = cast.reshape((1,) * (len(declared) - cast.ndim) + cast.shape)
    _require_shape(feed, cast.shape)
    return np.ascontiguousarray(cast)


def _require_shape(feed: Value, shape: tuple[int, ...]) -> None:
    declared = shape_of(feed.declared)
    if (declared is not None and not fits(shape, declared)) or min(shape, default=0) < 0:
        spelled = ", ".join("?" if size is None else str(size) for size in declared or ())
        raise OnnxInitError(f"Input {feed.name!r} has the shape [{spelled}], which {list(shape)} does not fit.")
