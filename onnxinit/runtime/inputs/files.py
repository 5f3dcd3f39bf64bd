"""Read inputs from .npy and .npz files and from onnx's `test_data_set` folders, and find the samples in a folder."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from onnxinit.errors import OnnxInitError, some
from onnxinit.graph.nodes import Graph
from onnxinit.graph.stored import Array

TEST_INPUTS = "input_*.pb"
NUMPY_SUFFIXES = (".npy", ".npz")


def input_files(inputs: object) -> list[Path]:
    """The files that these inputs are read from, which no output may replace."""
    given = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    paths = [Path(each) for each in given if isinstance(each, str | os.PathLike) and os.path.exists(each)]  # noqa: PTH110
    return [file for path in paths for file in (_files_under(path) if path.is_dir() else [path])]


def _files_under(folder: Path) -> list[Path]:
    """In the order that people count in, and without hidden ones, such as macOS adds to an archive."""
    found = []
    for path in folder.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if not is_hidden and (path.suffix.lower() in NUMPY_SUFFIXES or path.match(TEST_INPUTS)):
            found.append(path)
    return sorted(found, key=lambda path: [part.zfill(20) for part in re.split(r"(\d+)", path.as_posix())])


def samples_in(folder: Path, graph: Graph) -> list[Path]:
    """Each is a file, or a folder that has a file for each input."""
    files = _files_under(folder)
    if not files:
        raise OnnxInitError(
            f"'{folder}' holds no .npz or .npy file and no {TEST_INPUTS}. Save each sample with numpy.savez."
        )
    names = {value.name for value in graph.inputs}
    is_part = {path: path.match(TEST_INPUTS) or (len(names) > 1 and path.stem in names) for path in files}
    return list(dict.fromkeys(path.parent if is_part[path] else path for path in files))


def read_arrays(path: Path, name: str, graph: Graph) -> dict[str, Array]:
    """Read one sample, or one stack. A .npy file is mapped, and goes by the given name."""
    with _explaining(path):
        found = _folder(path, graph) if path.is_dir() else _numpy_file(path, name)
    if not found or (name and name not in found):
        held = f"holds {some(found)} but no {name!r}" if found else "holds no array"
        raise OnnxInitError(f"'{path}' {held}. Save each array under its input's name.")
    return {name: found[name]} if name else found


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise OnnxInitError(f"Cannot read the input '{path}': {cause}. Pass numbers or a .npy file.") from error
    except Exception as error:  # A damaged file fails in NumPy, zipfile, zlib or protobuf, each in its own way.
        raise OnnxInitError(f"The input '{path}' holds no plain NumPy array. Save it with numpy.save.") from error


def _numpy_file(path: Path, name: str) -> dict[str, Array]:
    loaded = np.load(path, mmap_mode="r")
    if isinstance(loaded, np.ndarray):
        return {name: loaded}
    with loaded:
        arrays = dict(loaded)
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):  # another zip file, such as PyTorch's
        raise ValueError
    return {name: arrays["arr_0"]} if list(arrays) == ["arr_0"] else arrays  # `savez` names a lone array so.


def _folder(folder: Path, graph: Graph) -> dict[str, Array]:
    """In a `test_data_set`, a tensor goes by its name if the model has it, or else by its number."""
    names = [graph_input.name for graph_input in graph.inputs]
    found = {path.stem: np.load(path) for path in folder.glob("*.npy") if path.stem in names}
    for path in folder.glob(TEST_INPUTS):
        tensor = onnx.load_tensor(path)
        number = int(path.stem.removeprefix("input_"))
        is_named = tensor.name in names or number >= len(names)
        name = (tensor.name or path.stem) if is_named else names[number]
        found[name] = numpy_helper.to_array(tensor)
    return found
