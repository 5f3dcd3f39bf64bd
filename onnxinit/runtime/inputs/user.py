"""The inputs and input shapes that the user gave for one run, checked against the model."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxinit.errors import OnnxInitError, some, wrong_type
from onnxinit.graph.nodes import Graph, Value
from onnxinit.graph.shapes import dtype, fits, shape_of
from onnxinit.graph.stored import Array

InputShapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True, eq=False)
class UserInputs:
    """By the input's name. A value of rank 0 fills any shape."""

    values: dict[str, Array] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


def check_inputs(graph: Graph, arrays: Mapping[str, Array], input_shapes: InputShapes) -> UserInputs:
    """The name "" stands for the only input."""
    values = {}
    for name, array in arrays.items():
        graph_input = find_input(graph, name)
        values[graph_input.name] = _conform(array, graph_input)
    shapes = {find_input(graph, name).name: _sizes(sizes) for name, sizes in input_shapes.items()}
    for name, shape in shapes.items():
        _require_shape(find_input(graph, name), shape)
        if name in values and values[name].size == np.prod(shape):
            values[name] = values[name].reshape(shape)
    return UserInputs(values, shapes)


def _sizes(given: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, given))
    except TypeError:
        raise wrong_type("input_shapes", given, "integers for each name, such as {'x': (1, 3, 8, 8)}") from None


def find_input(graph: Graph, name: str) -> Value:
    found = [value for value in graph.inputs if name in (value.name, "")]
    if len(found) != 1:
        problem = f"The model has no input {name!r}" if name else "The input needs a name"
        names = some(value.name for value in graph.inputs) or "none"
        raise OnnxInitError(f"{problem}. Its inputs are {names}. Give only those, by name.")
    return found[0]


def _conform(array: Array, graph_input: Value) -> Array:
    """Give the values the input's type. One value fills any shape, and a list gets leading axes of one."""
    wanted = dtype(graph_input)
    declared = shape_of(graph_input.declared)
    if wanted is None:
        raise OnnxInitError(f"Input {graph_input.name!r} is not a tensor, and only tensors can be given.")
    cast = cast_to(array, wanted)
    if cast is None:
        raise OnnxInitError(f"Input {graph_input.name!r} is {wanted.name}, and the values given for it are not.")
    if array.size == 1 and array.ndim <= 1:
        return cast.reshape(())
    if declared is not None:
        cast = cast.reshape((1,) * (len(declared) - cast.ndim) + cast.shape)
    _require_shape(graph_input, cast.shape)
    return np.ascontiguousarray(cast)


def cast_to(array: Array, wanted: np.dtype[Any]) -> Array | None:
    """Return None for text in place of numbers, and for numbers that an integer type cannot hold."""
    if wanted.kind == "O":
        return array.astype(str).astype(object)
    if array.dtype.kind in "OSU":
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(wanted, copy=False)
    return None if wanted.kind in "iub" and (cast != array).any() else cast


def _require_shape(graph_input: Value, shape: tuple[int, ...]) -> None:
    declared = shape_of(graph_input.declared)
    if (declared is not None and not fits(shape, declared)) or min(shape, default=0) < 0:
        spelled = ", ".join("?" if size is None else str(size) for size in declared or ())
        name = graph_input.name
        raise OnnxInitError(f"Input {name!r} has the shape [{spelled}], which {list(shape)} does not fit.")
