"""The inputs and input shapes that the user gave, checked against the model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import numpy_helper

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.nodes import Graph, Value
from onnxinit.graph.shapes import dtype, fits, shape_of
from onnxinit.graph.stored import Array
from onnxinit.options import RunOptions

File = str | os.PathLike[str]
Inputs = Mapping[str, ArrayLike | File] | File  # arrays or .npy files by name, or one .npz file or folder
InputShapes = Mapping[str, Sequence[int]]
TEST_INPUTS = "input_*.pb"


@dataclass(frozen=True)
class UserInputs:
    """By the input's name. A value of rank 0 fills any shape."""

    values: dict[str, Array] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


def read_user_inputs(graph: Graph, options: RunOptions, of_family: Iterable[str] = ()) -> UserInputs:
    """The name "" stands for the only input, or for an .npz file with all of them.

    `of_family` names the inputs of all files of the model. Those that only other files have are passed over.
    """
    inputs = options.inputs
    input_shapes = options.input_shapes
    if inputs is not None and not isinstance(inputs, Mapping | str | os.PathLike):
        raise OnnxInitError("`inputs` needs a name for each array. Pass a mapping, such as {'x': array}.")
    if input_shapes is not None and not isinstance(input_shapes, Mapping):
        raise OnnxInitError("`input_shapes` needs a name for each shape. Pass a mapping, such as {'x': (1, 3, 8, 8)}.")
    foreign = set(of_family) - {value.name for value in graph.inputs}
    values: dict[str, Array] = {}
    for name, given in _by_name(inputs).items():
        arrays = {} if name in foreign else _arrays(name, given, graph)
        for key, array in arrays.items():
            if key not in foreign:
                graph_input = _find_input(graph, key)
                values[graph_input.name] = _conform(array, graph_input)
    shapes = {}
    for name, sizes in (input_shapes or {}).items():
        if name not in foreign:
            shapes[_find_input(graph, name).name] = tuple(sizes)
    for name, shape in shapes.items():
        _require_shape(_find_input(graph, name), shape)
        if name in values and values[name].size == np.prod(shape):
            values[name] = values[name].reshape(shape)
    return UserInputs(values, shapes)


def _by_name(inputs: Inputs | None) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    return {"": inputs} if inputs else {}


def _find_input(graph: Graph, name: str) -> Value:
    found = [value for value in graph.inputs if name in (value.name, "")]
    if len(found) != 1:
        problem = f"The model has no input {name!r}" if name else "The input needs a name"
        raise OnnxInitError(f"{problem}. Its inputs are {some(value.name for value in graph.inputs) or 'none'}.")
    return found[0]


def input_files(inputs: Inputs | None) -> list[Path]:
    """The files that these inputs are read from, which no output may replace."""
    named = _by_name(inputs).values()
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
    names = [graph_input.name for graph_input in graph.inputs]
    found = {}
    for path in folder.glob(TEST_INPUTS):
        tensor = onnx.load_tensor(path)
        number = int(path.stem.removeprefix("input_"))
        is_named = tensor.name in names or number >= len(names)
        name = (tensor.name or path.stem) if is_named else names[number]
        found[name] = numpy_helper.to_array(tensor)
    return found


def _is_text(graph: Graph, name: str, value: str) -> bool:
    return dtype(_find_input(graph, name)) == np.dtype(object) and not value.lower().endswith((".npy", ".npz"))


def _conform(array: Array, graph_input: Value) -> Array:
    """Give the values the input's type. One value fills any shape, and a list gets leading axes of one."""
    wanted = dtype(graph_input)
    declared = shape_of(graph_input.declared)
    if wanted is None:
        raise OnnxInitError(f"Input {graph_input.name!r} is not a tensor, and only tensors can be given.")
    cast = _cast(array, wanted)
    if cast is None:
        raise OnnxInitError(f"Input {graph_input.name!r} is {wanted.name}, and the values given for it are not.")
    if array.size == 1 and array.ndim <= 1:
        return cast.reshape(())
    if declared is not None:
        cast = cast.reshape((1,) * (len(declared) - cast.ndim) + cast.shape)
    _require_shape(graph_input, cast.shape)
    return np.ascontiguousarray(cast)


def _cast(array: Array, wanted: np.dtype[Any]) -> Array | None:
    """Return None for text in place of numbers, and for numbers that an integer type cannot hold."""
    if wanted.kind == "O":
        return array.astype(str).astype(object)
    if array.dtype.kind in "OSU":
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(wanted)
    return None if wanted.kind in "iub" and (cast != array).any() else cast


def _require_shape(graph_input: Value, shape: tuple[int, ...]) -> None:
    declared = shape_of(graph_input.declared)
    if (declared is not None and not fits(shape, declared)) or min(shape, default=0) < 0:
        spelled = ", ".join("?" if size is None else str(size) for size in declared or ())
        name = graph_input.name
        raise OnnxInitError(f"Input {name!r} has the shape [{spelled}], which {list(shape)} does not fit.")
