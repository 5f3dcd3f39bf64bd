"""Changes to a graph's structure: new initializers, and a copy of a tensor for readers that disagree."""

from itertools import pairwise

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper

from onnxinit.graph.flat import FIRST_IR_WITHOUT_INPUTS
from onnxinit.graph.nodes import Graph, Node
from onnxinit.storage.tensors import bodies
from onnxinit.verdicts.findings import Finding


class Editor:
    """After any edit, the index is out of date."""

    def __init__(self, graph: Graph) -> None:
        self.model = graph.model
        self._taken: set[str] = set()
        self._tries: dict[str, int] = {}
        for body, _ in bodies(self.model.proto):
            self._taken.update(name for node in body.node for name in (*node.input, *node.output))
            self._taken.update(info.name for info in body.value_info)
            if isinstance(body, GraphProto):
                self._taken.update(entry.name for entry in (*body.input, *body.initializer))  # type: ignore[attr-defined]
                self._taken.update(sparse.values.name for sparse in body.sparse_initializer)
            else:
                self._taken.update(body.input)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tries[wanted] = self._tries.get(wanted, 0) + 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name

    def add_initializer(self, name: str, data_type: int, shape: tuple[int, ...]) -> TensorProto:
        """Add it to the main graph, where every subgraph sees it."""
        graph = self.model.proto.graph
        if self.model.proto.ir_version < FIRST_IR_WITHOUT_INPUTS:
            graph.input.append(helper.make_tensor_value_info(name, data_type, shape))
        return graph.initializer.add(name=name, data_type=data_type, dims=shape)

    def split(self, finding: Finding) -> str:
        """Give these readers a copy of the tensor, and of any nodes on the way that they share with others."""
        stored = finding.stored
        name = self.fresh(f"{stored.name}_{finding.verdict.role}")
        tensor = self.add_initializer(name, stored.data_type, stored.shape)
        tensor.CopyFrom(
            numpy_helper.from_array(stored.read().reshape(stored.shape))
            if isinstance(stored.proto, AttributeProto)
            else stored.proto
        )
        tensor.name = name
        copies: dict[tuple[int, int, str], NodeProto] = {}  # by the node, its input, and what that now is
        for path in finding.copy_at:
            reader, feed = path[-1].node, name
            assert reader
            for hop, following in pairwise(path):
                assert hop.node and following.node
                if (key := (id(hop.node), hop.slot, feed)) not in copies:
                    copies[key] = self._repeat(hop.node, hop.slot, feed)
                feed = copies[key].output[hop.node.outputs.index(following.node.inputs[following.slot])]
            reader.proto.input[path[-1].slot if reader.slot is None else reader.slot] = feed
        return name

    def _repeat(self, node: Node, slot: int, feed: str) -> NodeProto:
        """Put a copy of the node right after it, with one input changed."""
        copy = NodeProto()
        copy.CopyFrom(node.proto)
        copy.input[slot] = feed
        copy.output[:] = [self.fresh(name) if name else "" for name in copy.output]
        if copy.name:
            copy.name = next(filter(None, copy.output))
        self.insert_after(node, copy)
        return copy

    def insert_after(self, node: Node, new: NodeProto) -> None:
        nodes = node.scope.proto.node
        nodes.insert(next(at for at, proto in enumerate(nodes) if proto is node.proto) + 1, new)
