"""The samples that the user gave: one, or a set that is read one at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onnxinit.errors import OnnxInitError, some, wrong_type
from onnxinit.graph.nodes import Graph
from onnxinit.graph.shapes import dtype, fits, shape_of
from onnxinit.graph.stored import Array
from onnxinit.options import RunOptions
from onnxinit.runtime.inputs.files import NUMPY_SUFFIXES, read_arrays, samples_in
from onnxinit.runtime.inputs.user import UserInputs, check_inputs, find_input

File = str | os.PathLike[str]
Inputs = Mapping[str, ArrayLike | File] | File  # arrays, files or folders by name, or one .npz file or folder
SampleSet = Inputs | Iterable[Inputs | ArrayLike]
Reader = Callable[[], dict[str, Array]]


class Sample(NamedTuple):
    name: str
    user: UserInputs


class Samples:
    """Iterate over it once. With nothing given, it has one sample whose every input is to be made up."""

    def __init__(self, graph: Graph, options: RunOptions, of_family: Iterable[str] = ()) -> None:
        """`of_family` names the inputs of all files of the model. Those that only other files have are passed over."""
        if options.input_shapes is not None and not isinstance(options.input_shapes, Mapping):
            raise OnnxInitError(
                "`input_shapes` needs a name for each shape. Pass a mapping, such as {'x': (1, 3, 8, 8)}."
            )
        self._graph = graph
        self._foreign = set(of_family) - {value.name for value in graph.inputs}
        self._shapes = self._own(options.input_shapes or {})
        self.expected = 0  # how many there seem to be, or 0 if that is not known
        samples = self._read(options.inputs)
        first = next(samples, None)
        if first is None:
            raise OnnxInitError("The set of samples is empty, so nothing can be checked. Pass at least one.")
        self.first = first
        second = next(samples, None)
        self.are_several = second is not None
        self._all = chain([first], [second] if second else [], samples)

    def __iter__(self) -> Iterator[Sample]:
        return self._all

    def _own(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_name.items() if name not in self._foreign}

    def _read(self, inputs: Any) -> Iterator[Sample]:
        if inputs is None or isinstance(inputs, Mapping | str | os.PathLike):
            yield from self._from_item("", inputs or {})
            return
        if not isinstance(inputs, Iterable) or hasattr(inputs, "__array__"):
            raise _needs_names()
        for number, item in enumerate(inputs):
            for sample in self._from_item(f"sample {number}", item):
                self.expected = len(inputs) if isinstance(inputs, Sized) else 0
                yield sample

    def _from_item(self, name: str, item: Any) -> Iterator[Sample]:
        """Folders that are given for different inputs go side by side. All else is the same in each sample."""
        if not isinstance(item, Mapping | str | os.PathLike) and not hasattr(item, "__array__"):
            raise _needs_names()
        given = self._own(item) if isinstance(item, Mapping) else {"": item}
        folders = {key: Path(value) for key, value in given.items() if self._is_path(key, value) and _is_folder(value)}
        shared = [self._reader(key, value) for key, value in given.items() if key not in folders]
        listed = {key: samples_in(folder, self._graph) for key, folder in folders.items()}
        if len({len(paths) for paths in listed.values()}) > 1:
            counts = ", ".join(f"{len(listed[key])} in '{folders[key]}'" for key in listed)
            raise OnnxInitError(f"The folders hold different numbers of samples: {counts}. Give each input as many.")
        if not listed:
            yield from self._unstack(name, shared)
        for paths in zip(*listed.values(), strict=True):
            self.expected = len(next(iter(listed.values())))
            readers = [self._reader(key, path) for key, path in zip(listed, paths, strict=True)]
            inner = paths[0].relative_to(next(iter(folders.values())))
            yield from self._unstack(inner.as_posix() if inner.name else name, [*shared, *readers])

    def _is_path(self, name: str, value: object) -> bool:
        if not isinstance(value, str):
            return isinstance(value, os.PathLike)
        is_text = bool(name) and dtype(find_input(self._graph, name)) == np.dtype(object)
        return not is_text or value.lower().endswith(NUMPY_SUFFIXES)

    def _reader(self, name: str, value: Any) -> Reader:
        if self._is_path(name, value) and Path(value).suffix.lower() == ".npy":
            return partial(read_arrays, Path(value), name, self._graph)  # Mapped anew, a stack stays out of memory.
        if self._is_path(name, value):
            return read_arrays(Path(value), name, self._graph).copy
        try:
            return {name: np.asarray(value)}.copy
        except TypeError, ValueError, RuntimeError:  # PyTorch refuses a tensor that is on a device or has a gradient.
            raise wrong_type("inputs", value, "NumPy arrays, as from `tensor.detach().cpu().numpy()`") from None

    def _unstack(self, name: str, readers: list[Reader]) -> Iterator[Sample]:
        def read() -> dict[str, Array]:
            return self._own({key: array for reader in readers for key, array in reader().items()})

        try:
            arrays = read()
            stacks = {key: found for key, array in arrays.items() if (found := self._as_stack(key, array))}
            counts = {stack.length for stack in stacks.values()}
            if len(counts) > 1:
                raise OnnxInitError(f"The stacks for {some(stacks)} differ in length. Give each input as many samples.")
            if arrays and all(array.shape[:1] == (0,) for array in arrays.values()):
                raise OnnxInitError("The input is empty, so nothing can be checked. Pass at least one sample.")
            if not stacks:
                yield Sample(name or "the given input", self._check(arrays))
            for number in range(max(counts, default=0)):
                self.expected = max(self.expected, *counts)
                arrays = read()
                arrays |= {key: stack.take(arrays[key], number) for key, stack in stacks.items()}
                yield Sample(f"{name or 'sample'} {number}", self._check(arrays))
        except OnnxInitError as error:
            if name and name not in str(error):
                error.args = (f"{name}: {error}",)
            raise

    def _check(self, arrays: dict[str, Array]) -> UserInputs:
        """A copy lets go of the file."""
        copies = {key: np.array(array) if isinstance(array, np.memmap) else array for key, array in arrays.items()}
        return check_inputs(self._graph, copies, self._shapes)

    def _as_stack(self, name: str, array: Array) -> _Stack | None:
        """Several samples have one more axis than the input, or a multiple of its fixed batch."""
        declared = shape_of(find_input(self._graph, name).declared)
        if declared is None or array.size <= 1 or fits(array.shape, declared) or self._is_flat(name, array):
            return None
        if fits(array.shape[1:], declared):
            return _Stack(len(array), None)
        batch = declared[0] if declared else None
        if batch and fits(array.shape[1:], declared[1:]) and len(array) % batch == 0:
            return _Stack(len(array) // batch, batch)
        return None

    def _is_flat(self, name: str, array: Array) -> bool:
        """Whether it is the values of one sample, whose shape is given apart."""
        shape = self._shapes.get(name)
        return shape is not None and array.size == np.prod(shape)


class _Stack(NamedTuple):
    length: int
    batch: int | None  # None if each sample has its batch axis already

    def take(self, array: Array, number: int) -> Array:
        if self.batch is None:
            return array[number, ...]
        return array[number * self.batch : (number + 1) * self.batch]


def _is_folder(path: File) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - Path.is_dir raises on a name that is too long


def _needs_names() -> OnnxInitError:
    return OnnxInitError(
        "`inputs` needs a name for each array. Pass a mapping, such as {'x': array}, or one for each sample."
    )


def read_user_inputs(graph: Graph, options: RunOptions, of_family: Iterable[str] = ()) -> UserInputs:
    """For the commands that make one run."""
    samples = Samples(graph, options, of_family)
    if samples.are_several:
        raise OnnxInitError(
            "The input holds several samples, which only `verify` takes. Save one by itself, and pass that."
        )
    return samples.first.user
