"""The types and shapes of values: inferred by onnx when first needed, and estimated for stored ones when it cannot."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TypeProto, ValueInfoProto, shape_inference
from onnx.checker import ValidationError

from onnxinit.graph.flat import Flattener
from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.graph.stored import is_float
from onnxinit.ops.facts import Kind, Trait
from onnxinit.storage.tensors import bodies, dtype_of

Shape = tuple[int | None, ...]


class _Described(Flattener):
    """Keeps the exporter's value_info, which covers operators that onnx does not know."""

    def node(self, node: Node, into: GraphProto) -> None:
        super().node(node, into)
        for value in node.outputs:
            if value and value.declared and not value.is_output:
                self.describe(value, into.value_info.add())


class Undeclared(Flattener):
    """Keeps only the shapes of the main graph's inputs, since any other may be stale."""

    def describe(self, value: Value, info: ValueInfoProto) -> None:
        super().describe(value, info)
        if value.producer and info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")


class Shapes:
    """Answers for one index. Inference runs once, and only if a question needs it."""

    def __init__(self, graph: Graph, observed: Mapping[Value, Shape] | None = None) -> None:
        """With `observed`, the shapes that a run has shown stand in for those that the exporter declared."""
        self.graph, self._observed = graph, observed
        self._nominal: dict[Value, tuple[int, ...]] = {}
        self.guessed: set[Value] = set()  # those whose nominal shape may not be their real one

    @cached_property
    def _types(self) -> dict[str, TypeProto]:
        return infer_types((_Described if self._observed is None else Undeclared)(self.graph).build())

    def data_type(self, value: Value) -> int:
        """Return the element type, or 0 if it is unknown."""
        if value.stored:
            return value.stored.data_type
        return self._types[value.name].tensor_type.elem_type if value.name in self._types else 0

    def data_types(self) -> dict[Value, int]:
        """Those of all computed values. After an unknown operator, one most likely has the type of its float input."""
        types: dict[Value, int] = {}
        for node in self.graph.nodes:
            given = (types.get(value) or self.data_type(value) for value in node.inputs if value)
            fallback = next(filter(is_float, given), 0)
            types |= {value: self.data_type(value) or fallback for value in node.outputs if value}
        return types

    def inferred(self, value: Value) -> Shape | None:
        if value.stored:
            return value.stored.sparse_shape or value.stored.shape
        if self._observed and value in self._observed:
            return self._observed[value]
        return shape_of(self._types.get(value.name))

    def nominal(self, value: Value) -> tuple[int, ...]:
        """Return a static value's shape. A size that depends on the inputs is taken from the stored tensor."""
        pending = [value]
        while pending:
            top = pending[-1]
            operands = top.producer.operands() if top.producer and not top.stored else []
            if waiting := [operand for operand in operands if operand.static and operand not in self._nominal]:
                pending += waiting
            elif pending.pop() not in self._nominal:
                self._nominal[top] = self._estimate(top, [self._nominal.get(operand, ()) for operand in operands])
        return self._nominal[value]

    def is_exact(self, value: Value) -> bool:
        """Whether a static value's nominal shape is its real one."""
        self.nominal(value)
        return value not in self.guessed

    def _estimate(self, value: Value, given: list[tuple[int, ...]]) -> tuple[int, ...]:
        if value.stored:
            return value.stored.sparse_shape or value.stored.shape
        node = value.producer
        if not node or not given:
            return ()
        if not self.guessed.isdisjoint(node.operands()):
            self.guessed.add(value)
        before = max(given, key=lambda shape: (math.prod(shape), len(shape)))
        if node.has(Trait.KEEPS_SHAPE) or (node.facts.kind is Kind.POINTWISE and len(given) == 1):
            return before
        if node.has(Trait.TRANSPOSES):
            return tuple(before[axis] for axis in permutation(node, len(before)))
        inferred = self.inferred(value)
        (self.guessed.add if inferred is None or None in inferred else self.guessed.discard)(value)
        indices = node.input(1) if node.has(Trait.PICKS) and not node.attribute("axis") else None
        if inferred and indices and not indices.static:  # Each of the picked parts is a weight of its own.
            return ((1,) * len(inferred) + before[1:])[-len(inferred) :]
        if inferred is None:
            return before[1:] if node.has(Trait.UNSTACKS, Trait.PICKS_ALONG_AXIS) and len(before) > 2 else before
        aligned = ((1,) * len(inferred) + before)[len(before) :]
        return tuple(guess if size is None else size for size, guess in zip(inferred, aligned, strict=True))


def infer_types(flat: ModelProto) -> dict[str, TypeProto]:
    with suppress(shape_inference.InferenceError, ValidationError, ValueError):  # The declared types remain.
        flat = shape_inference.infer_shapes(flat, data_prop=True)
    graphs = [body for body, _ in bodies(flat) if isinstance(body, GraphProto)]
    return {info.name: info.type for graph in graphs for info in (*graph.input, *graph.output, *graph.value_info)}


def permutation(node: Node, rank: int) -> list[int]:
    """A Transpose's axes, for a tensor of this rank. Leading axes that only one of the two has are left out."""
    given: list[int] = node.attribute("perm") or list(range(rank))[::-1]
    shift = rank - len(given)
    axes = [*range(shift), *(axis + shift for axis in given if axis + shift >= 0)]
    return axes if sorted(axes) == list(range(rank)) else list(range(rank))


def shape_of(declared: TypeProto | None) -> Shape | None:
    """Exporters spell a dynamic size as a name, as nothing, or as -1."""
    if declared is None or not declared.tensor_type.HasField("shape"):
        return None
    dims = declared.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims)


def dtype(value: Value) -> np.dtype[Any] | None:
    """The declared element type, if it is a tensor of one that onnx knows."""
    data_type = value.declared.tensor_type.elem_type if value.declared else 0
    try:
        return dtype_of(data_type)
    except KeyError:
        return None


def fits(shape: tuple[int, ...], declared: Shape) -> bool:
    return len(shape) == len(declared) and all(want in (None, size) for size, want in zip(shape, declared, strict=True))
