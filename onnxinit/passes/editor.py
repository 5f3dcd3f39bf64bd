"""Add names, initializers and nodes to a graph, and remove entries from its lists."""

from collections.abc import Callable, Iterable, MutableSequence

from onnx import GraphProto, NodeProto, TensorProto, helper

from onnxinit.draw.encode import Encoded
from onnxinit.draw.values import Draw
from onnxinit.graph.flat import FIRST_IR_WITHOUT_INPUTS
from onnxinit.graph.nodes import Node
from onnxinit.graph.stored import Stored
from onnxinit.storage.model import Model
from onnxinit.storage.tensors import bodies


class Editor:
    """After any of its edits, the index is out of date."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._taken: set[str] = set()
        self._tries: dict[str, int] = {}
        for body, _ in bodies(model.proto):
            self._taken.update(name for node in body.node for name in (*node.input, *node.output))
            self._taken.update(info.name for info in body.value_info)
            if isinstance(body, GraphProto):
                self._taken.update(info.name for info in body.input)
                self._taken.update(tensor.name for tensor in body.initializer)
                self._taken.update(sparse.values.name for sparse in body.sparse_initializer)
            else:
                self._taken.update(body.input)

    def unused_name(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tries[wanted] = self._tries.get(wanted, 0) + 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name

    def add_initializer(self, name: str, data_type: int, shape: tuple[int, ...]) -> TensorProto:
        """Add one without values to the main graph, where every subgraph sees it."""
        graph = self.model.proto.graph
        if self.model.proto.ir_version < FIRST_IR_WITHOUT_INPUTS:
            graph.input.append(helper.make_tensor_value_info(name, data_type, shape))
        return graph.initializer.add(name=name, data_type=data_type, dims=shape)

    def add_filled(self, wanted_name: str, data_type: int, shape: tuple[int, ...], value: float) -> str:
        """Add an initializer that holds one value throughout, and return its name."""
        tensor = self.add_initializer(self.unused_name(wanted_name), data_type, shape)
        fill_with(Stored(self.model, tensor.name, tensor), value)
        return tensor.name

    def insert_after(self, node: Node, new: NodeProto) -> None:
        protos = node.scope.proto.node
        position = next(position for position, proto in enumerate(protos) if proto is node.proto)
        protos.insert(position + 1, new)


def retain[Item](items: MutableSequence[Item], is_wanted: Callable[[Item], bool]) -> None:
    remove_at(items, [position for position, item in enumerate(items) if not is_wanted(item)])


def remove_at[Item](items: MutableSequence[Item], positions: Iterable[int]) -> None:
    """In place, so that the others stay the objects that they are."""
    for position in sorted(positions, reverse=True):
        del items[position]


def fill_with(stored: Stored, value: float) -> None:
    stored.assign(Encoded(Draw(value), stored.size, stored.dtype, stored.bits))
