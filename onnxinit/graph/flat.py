"""Write an index back out as one function-free model with unique names, for shape inference and for probes."""

from collections.abc import Iterable

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnxinit.graph.nodes import Graph, Node, Scope, Value

FIRST_IR_WITHOUT_INPUTS = 4  # before it, every initializer is also a graph input


class Flattener:
    """Subclasses add or replace nodes by overriding `node`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def build(self) -> ModelProto:
        flat = ModelProto(ir_version=max(self.graph.model.proto.ir_version, FIRST_IR_WITHOUT_INPUTS))
        flat.opset_import.extend(helper.make_opsetid(*entry) for entry in self.graph.opsets.items())
        self.scope(self.graph.main, flat.graph)
        return flat

    def scope(self, scope: Scope, into: GraphProto) -> None:
        into.name = "flat"
        for value in scope.inputs:
            if scope.parent or not value.stored:
                self.describe(value, into.input.add())
        for value in scope.initializers:
            self.initializer(value, scope, into)
        for node in scope.nodes:
            self.node(node, into)
        for value in scope.outputs:
            self.describe(value, into.output.add())

    def describe(self, value: Value, info: ValueInfoProto) -> None:
        info.name = value.name
        if value.declared:
            info.type.CopyFrom(value.declared)

    def initializer(self, value: Value, scope: Scope, into: GraphProto) -> None:
        assert value.stored and isinstance(value.stored.proto, TensorProto)
        if value.stored.sparse_shape is None:
            tensor = into.initializer.add()
            tensor.CopyFrom(value.stored.proto)
            tensor.name = value.name
        else:
            sparse = next(entry for entry in scope.proto.sparse_initializer if entry.values is value.stored.proto)
            into.node.append(helper.make_node("Constant", [], [value.name], sparse_value=sparse))

    def node(self, node: Node, into: GraphProto) -> None:
        self.copy(node, into, names(node.inputs), names(node.outputs))

    def copy(self, node: Node, into: GraphProto, inputs: list[str], outputs: list[str]) -> NodeProto:
        if node.link:
            return into.node.add(op_type="Identity", input=inputs, output=outputs)
        domain = node.proto.domain if node.proto.domain != "ai.onnx" else ""
        proto = into.node.add(op_type=node.proto.op_type, domain=domain, input=inputs, output=outputs)
        for name, attribute in node.attributes.items():
            if name in node.bodies:
                copy = proto.attribute.add(name=name, type=attribute.type)
                for body in node.bodies[name]:
                    self.scope(body, copy.g if attribute.type == AttributeProto.GRAPH else copy.graphs.add())
            else:
                proto.attribute.append(attribute)
                if node.call:  # The caller's attribute may have another name.
                    proto.attribute[-1].name = name
        return proto


def names(values: Iterable[Value | None]) -> list[str]:
    return [value.name if value else "" for value in values]
