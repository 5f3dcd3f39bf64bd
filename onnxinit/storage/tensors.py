"""Find every tensor of a model, and size it."""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, SparseTensorProto, TensorProto, helper

Body = tuple[GraphProto | FunctionProto, list[AttributeProto]]

DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data", "string_data")
_PACKED_BITS = {"int2": 2, "int4": 4, "float4_": 4, "float6_": 6}
_GRAPH_ATTRIBUTES = {AttributeProto.GRAPH, AttributeProto.GRAPHS, AttributeProto.UNDEFINED}
_SPARSE_ATTRIBUTES = {AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS}
_TENSOR_ATTRIBUTES = {AttributeProto.TENSOR, AttributeProto.TENSORS, AttributeProto.UNDEFINED, *_SPARSE_ATTRIBUTES}


@cache
def dtype_of(data_type: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(data_type)


@cache
def name_of(data_type: int) -> str:
    return dtype_of(data_type).name


@cache
def bits_of(data_type: int) -> int:
    dtype = dtype_of(data_type)
    return next((bits for name, bits in _PACKED_BITS.items() if name in dtype.name), 8 * dtype.itemsize)


def nbytes_of(tensor: TensorProto) -> int:
    return (math.prod(tensor.dims[:]) * bits_of(tensor.data_type) + 7) // 8


def graphs_in(attribute: AttributeProto) -> Iterable[GraphProto]:
    return [attribute.g] if attribute.HasField("g") else attribute.graphs


def tensors_in(attribute: AttributeProto) -> list[TensorProto]:
    kind = attribute.type
    if kind not in _TENSOR_ATTRIBUTES:
        return []
    dense = [attribute.t] if attribute.HasField("t") else [*attribute.tensors]
    return dense if kind == AttributeProto.TENSOR else dense + [tensor.values for tensor in _sparse_in(attribute)]


def _sparse_in(attribute: AttributeProto) -> Iterable[SparseTensorProto]:
    return [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors


def bodies(model: ModelProto) -> Iterator[Body]:
    """Yield every graph and function at any depth, each with the attributes that stand directly in it."""
    pending: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    pending += [graph for info in model.training_info for graph in (info.initialization, info.algorithm)]
    for body in pending:
        attributes = [attribute for node in body.node for attribute in node.attribute[:]]
        if isinstance(body, FunctionProto):
            attributes += body.attribute_proto
        pending += [graph for each in attributes if each.type in _GRAPH_ATTRIBUTES for graph in graphs_in(each)]
        yield body, attributes


def tensors(model: ModelProto | Iterable[Body]) -> Iterator[TensorProto]:
    """Yield every tensor that holds values, which leaves out the indices of sparse ones.

    Walking a model is slow, so a caller that has its `bodies` can pass those.
    """
    for body, attributes in bodies(model) if isinstance(model, ModelProto) else model:
        if isinstance(body, GraphProto):
            yield from body.initializer
            yield from (sparse.values for sparse in body.sparse_initializer)
        for attribute in attributes:
            yield from tensors_in(attribute)


def sparse_indices(walked: Iterable[Body]) -> Iterator[TensorProto]:
    for body, attributes in walked:
        sparse = list(body.sparse_initializer) if isinstance(body, GraphProto) else []
        sparse += [tensor for each in attributes if each.type in _SPARSE_ATTRIBUTES for tensor in _sparse_in(each)]
        yield from (tensor.indices for tensor in sparse)
