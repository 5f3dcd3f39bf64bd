"""Write ONNX nodes as one writes NumPy: each operation on a `Tensor` adds a node to the probe's graph."""

from functools import cache
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, TensorProto, helper, numpy_helper

from onnxinit.graph.stored import Array

PREFIX = "onnxinit:"  # of every new name, before a number. Longer names make the runtime open a probe more slowly.
AXES_AS_INPUT = 18  # the opset from which ReduceMax and ReduceMean take them so
_attribute = cache(helper.make_attribute)


class Builder:
    """Makes the new names and constants of one model, and knows where new nodes go."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.graph = GraphProto()  # the main graph or the subgraph that is being written
        self.constants: list[TensorProto] = []  # for the main graph, where every subgraph sees them
        self._numbers = count()
        self._shared: dict[object, str] = {}

    def new_name(self) -> str:
        return f"{PREFIX}{next(self._numbers)}"

    def constant(self, values: Array) -> str:
        name = self.new_name()
        self.constants.append(numpy_helper.from_array(values, name))
        return name

    def shared_constant(self, values: tuple[float, ...], dtype: DTypeLike) -> str:
        """For a few numbers that many nodes need."""
        if (values, dtype) not in self._shared:
            self._shared[values, dtype] = self.constant(np.array(values, dtype))
        return self._shared[values, dtype]


class Tensor:
    """A value in the probe's graph. In arithmetic the other side may be a number or a NumPy array, as float32."""

    __slots__ = ("builder", "data_type", "is_vector", "name")

    def __init__(
        self, name: str, builder: Builder, data_type: int = TensorProto.FLOAT, is_vector: bool = False
    ) -> None:
        self.name = name
        self.builder = builder
        self.data_type = data_type
        self.is_vector = is_vector  # if that is known, which saves a Reshape

    def op(self, op_type: str, *others: Operand, **attributes: Any) -> Tensor:
        """Apply any standard operator, with this tensor as its first input."""
        inputs = [self, *map(self.beside, others)]
        output = self.builder.new_name()
        node = self.builder.graph.node.add(op_type=op_type, input=[each.name for each in inputs], output=[output])
        if attributes:
            node.attribute.extend(_attribute(*entry) for entry in attributes.items())
        return Tensor(output, self.builder, self.data_type)

    def beside(self, other: Operand) -> Tensor:
        """Return a number or an array as a tensor of this probe. A number becomes a vector of size 1."""
        if isinstance(other, Tensor):
            return other
        if isinstance(other, np.ndarray):
            with np.errstate(over="ignore"):  # It may be a statistic of a model that has exploded.
                name = self.builder.constant(other.astype(np.float32))
            return Tensor(name, self.builder, is_vector=other.ndim == 1)
        return Tensor(self.builder.shared_constant((other,), np.float32), self.builder, is_vector=True)

    def pointwise(self, op_type: str, *others: Operand, **attributes: Any) -> Tensor:
        """Apply an operator that works value by value."""
        tensors = [self.beside(other) for other in others]
        result = self.op(op_type, *tensors, **attributes)
        is_vector = self.is_vector and all(each.is_vector for each in tensors)
        return result.known_as_vector() if is_vector else result

    def __add__(self, other: Operand) -> Tensor:
        return self.pointwise("Add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.pointwise("Sub", other)

    def __rsub__(self, other: float) -> Tensor:
        return self.beside(other) - self

    def __mul__(self, other: Operand) -> Tensor:
        return self.pointwise("Mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.pointwise("Div", other)

    def __pow__(self, other: Operand) -> Tensor:
        return self.pointwise("Pow", other)

    def __matmul__(self, other: Operand) -> Tensor:
        return self.op("MatMul", other)

    def abs(self) -> Tensor:
        return self.pointwise("Abs")

    def relu(self) -> Tensor:
        return self.pointwise("Relu")

    def sqrt(self) -> Tensor:
        return self.pointwise("Sqrt")

    def maximum(self, other: Operand) -> Tensor:
        return self.pointwise("Max", other)

    def minimum(self, other: Operand) -> Tensor:
        return self.pointwise("Min", other)

    def is_below(self, other: Operand) -> Tensor:
        """1.0 where it is, and 0.0 elsewhere."""
        return self.pointwise("Less", other).cast(TensorProto.FLOAT)

    def is_above(self, other: Operand) -> Tensor:
        """1.0 where it is, and 0.0 elsewhere."""
        return self.pointwise("Greater", other).cast(TensorProto.FLOAT)

    def cast(self, data_type: int) -> Tensor:
        result = self.pointwise("Cast", to=data_type)
        return Tensor(result.name, self.builder, data_type, result.is_vector)

    def reshape(self, *shape: int) -> Tensor:
        """As in ONNX, 0 keeps an axis's size. With no sizes, the result is a scalar."""
        result = self.op("Reshape", self._integers(shape))
        return result.known_as_vector() if len(shape) == 1 else result

    def known_as_vector(self) -> Tensor:
        return Tensor(self.name, self.builder, self.data_type, is_vector=True)

    def flatten(self) -> Tensor:
        return self if self.is_vector else self.reshape(-1)

    def size(self) -> Tensor:
        """How many values it has, as a vector of size 1."""
        return self.op("Size").flatten().cast(TensorProto.DOUBLE)

    def mean(self) -> Tensor:
        """Of all its values, as a vector of size 1."""
        return self.flatten().op("ReduceMean").known_as_vector()

    def max(self) -> Tensor:
        """Of all its values, as a vector of size 1."""
        return self.flatten().op("ReduceMax").known_as_vector()

    def mean_square(self) -> Tensor:
        flat = self.flatten()
        return (flat * flat).mean()

    def reduce(self, op_type: str, axes: tuple[int, ...], keepdims: int = 0) -> Tensor:
        """Apply ReduceMean or ReduceMax along some axes."""
        if self.builder.opset >= AXES_AS_INPUT:
            return self.op(op_type, self._integers(axes), keepdims=keepdims)
        return self.op(op_type, axes=axes, keepdims=keepdims)

    def _integers(self, values: tuple[int, ...]) -> Tensor:
        name = self.builder.shared_constant(values, np.int64)
        return Tensor(name, self.builder, TensorProto.INT64, is_vector=True)


Operand = Tensor | Array | float
