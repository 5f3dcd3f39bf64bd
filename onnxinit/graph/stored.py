"""One stored value, wherever the file holds it: an initializer, a Constant, a sparse tensor or an attribute."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, TensorProto, numpy_helper

from onnxinit.storage.checksums import tensor_checksum
from onnxinit.storage.model import Model
from onnxinit.storage.payloads import Absent, InMemory, Payload, Readable, whole
from onnxinit.storage.tensors import bits_of, dtype_of

Array = NDArray[Any]

SLAB_VALUES = 1 << 19  # read at a time
_LISTS = {
    AttributeProto.FLOAT: ("f", TensorProto.FLOAT),
    AttributeProto.FLOATS: ("floats", TensorProto.FLOAT),
    AttributeProto.INT: ("i", TensorProto.INT64),
    AttributeProto.INTS: ("ints", TensorProto.INT64),
    AttributeProto.STRING: ("s", TensorProto.STRING),
    AttributeProto.STRINGS: ("strings", TensorProto.STRING),
}
PLAIN_ATTRIBUTES = frozenset(_LISTS)


class Stored:
    """Values that the file holds, with their type and shape. They are read only when asked for, in runs."""

    def __init__(self, model: Model, name: str, proto: TensorProto | AttributeProto) -> None:
        self.model, self.name, self.proto = model, name, proto
        self.key = name  # unique in the model, and the seed of its draws
        self.sparse_shape: tuple[int, ...] | None = None  # of the dense tensor, if these are a sparse one's values
        if isinstance(proto, TensorProto):
            self.data_type, self.shape = proto.data_type, tuple(proto.dims[:])
        else:
            self.field, self.data_type = _LISTS[proto.type]
            self.shape = () if len(self.field) == 1 else (len(getattr(proto, self.field)),)
        self.size, self.dtype, self.bits = math.prod(self.shape), dtype_of(self.data_type), bits_of(self.data_type)
        self.is_float = is_float(self.data_type)
        self.payload = model.payload(proto) if isinstance(proto, TensorProto) else None

    @property
    def is_vector(self) -> bool:
        return self.size in self.shape or not self.shape

    @property
    def is_text(self) -> bool:
        return self.data_type == TensorProto.STRING

    @property
    def absent(self) -> bool:
        return type(self.payload) is Absent

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        """Return a run of the flattened values."""
        stop, payload = self.size if stop is None else min(stop, self.size), self.payload
        if isinstance(self.proto, AttributeProto):
            values = getattr(self.proto, self.field)
            return np.array(values[start:stop] if self.shape else [values][start:stop], self.dtype)
        if self.is_text:
            return np.array(self.proto.string_data[start:stop], object)
        if payload is None and self.bits >= 8 and (data := self.proto.raw_data):
            return np.frombuffer(data, self.dtype)[start:stop]
        if payload is None:
            return numpy_helper.to_array(self.proto).ravel()[start:stop]
        first = start if self.bits >= 8 else start // 8 * 8
        begin, end = first * self.bits // 8, (stop * self.bits + 7) // 8
        data = payload.read(begin, end) if isinstance(payload, Readable) else whole(payload)[begin:end]
        if self.bits >= 8:
            return np.frombuffer(data, self.dtype)
        run = TensorProto(data_type=self.data_type, dims=[stop - first], raw_data=data)
        return numpy_helper.to_array(run)[start - first :]

    def slabs(self, row_values: int = 1) -> Iterator[Array]:
        """Yield all the values, in runs of whole rows that stay small."""
        count = -(-self.size // SLAB_VALUES) if self.payload else 1
        step = max(1, -(-self.size // row_values // count)) * row_values
        return (self.read(start, start + step) for start in range(0, self.size, step))

    def constant(self) -> float | None:
        """Return the one value that fills it, if there is one."""
        if self.absent or not self.size or self.is_text:
            return None
        head = self.read(0, 8)
        if (head == head[0]).all() and (self.size <= 8 or all((slab == head[0]).all() for slab in self.slabs())):
            return float(head[0].real)
        return None

    def checksum(self) -> int:
        if isinstance(self.proto, TensorProto) and (payload := self.model.payload(self.proto)):
            return tensor_checksum(self.data_type, payload)
        values = self.read()
        if self.is_text:
            data = repr(values.tolist()).encode()
        else:
            data = values.tobytes() if self.bits >= 8 else numpy_helper.from_array(values).raw_data
        return tensor_checksum(self.data_type, InMemory(data))

    def snapshot(self) -> Stored:
        """Return one that goes on reading the present values after this one is assigned."""
        return Stored(self.model, self.name, copy.deepcopy(self.proto))

    def resize(self, axis: int, size: int) -> None:
        """Give one axis of a tensor another size. It needs new values then."""
        assert isinstance(self.proto, TensorProto)
        self.proto.dims[axis] = size
        self.shape = tuple(self.proto.dims)
        self.size = math.prod(self.shape)

    def assign_text(self, texts: list[bytes]) -> None:
        if isinstance(self.proto, TensorProto):
            self.proto.string_data[:] = texts
        else:
            self._set(texts)

    def _set(self, values: list[Any]) -> None:
        if self.shape:
            getattr(self.proto, self.field)[:] = values
        else:
            setattr(self.proto, self.field, values[0])

    def assign(self, payload: Payload) -> None:
        if isinstance(self.proto, TensorProto):
            self.model.assign(self.proto, payload)
            self.payload = self.model.payload(self.proto)
        else:
            self._set(np.frombuffer(whole(payload), self.dtype).tolist())


_FLOAT_TYPES = {number for name, number in TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"}


def is_float(data_type: int) -> bool:
    return data_type in _FLOAT_TYPES
