"""Build the index of a model, expanding each function call and linking each subgraph to its node."""

from collections import ChainMap, Counter
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from onnxinit.errors import OnnxInitError
from onnxinit.graph.attributes import held_in
from onnxinit.graph.nodes import Call, Graph, Holding, Node, Scope, Value, moved_from
from onnxinit.graph.static import mark_static
from onnxinit.graph.stored import PLAIN_ATTRIBUTES, Stored
from onnxinit.ops.facts import Operator, Trait
from onnxinit.ops.table import EITHER, PASSED, SLICED, UNREACHED, facts_of
from onnxinit.storage.model import Model
from onnxinit.storage.tensors import bodies, graphs_in

MAX_NODES = 1_000_000  # with every function call expanded
MAX_NESTING = 100  # subgraphs and function calls inside one another
Names = MutableMapping[str, Value]
_GRAPHS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
_NOTHING: Mapping[str, object] = {}


def index(model: Model, listed: Container[str] = ()) -> Graph:
    """`listed` names attributes that are stored values, though they now look typed: a learned one that was reset."""
    builder = _Builder(model, listed)
    builder.require_size()
    main = builder.close(*builder.open(model.proto.graph, None, {}), None, 0)
    for value in main.outputs:
        value.is_output = True
    builder.hold_unreached()
    opsets = {
        entry.domain if entry.domain != "ai.onnx" else "": entry.version
        for holder in (*model.proto.functions, model.proto)
        for entry in holder.opset_import  # type: ignore[attr-defined]
    }
    mark_static(builder.nodes)
    return Graph(model, main, builder.nodes, list(builder.holdings.values()), {"": 1} | opsets, builder.undefined)


class _Builder:
    def __init__(self, model: Model, listed: Container[str]) -> None:
        self.model, self.listed = model, listed
        self.functions = {(f.domain, f.name, f.overload): f for f in model.proto.functions}
        self.nodes: list[Node] = []
        self.undefined: list[Value] = []
        self.holdings: dict[int, Holding] = {}  # by the id of a proto, which the Stored keeps alive
        self.judged: dict[int, AttributeProto] = {}  # the attributes of the nodes that were reached
        self.value_names, self.stored_names = Counter[str](), Counter[str]()

    def callee(self, proto: NodeProto) -> FunctionProto | None:
        return self.functions.get((proto.domain, proto.op_type, proto.overload)) if self.functions else None

    def require_size(self) -> None:
        """Count the expanded nodes without expanding them."""
        sizes: dict[int, int] = {}

        def size(body: GraphProto | FunctionProto, depth: int) -> int:
            _require_depth(depth)
            total = len(body.node)
            for proto in body.node if self.functions else ():
                total += sum(size(graph, depth + 1) for entry in proto.attribute for graph in graphs_in(entry))
                if function := self.callee(proto):
                    if id(function) not in sizes:
                        sizes[id(function)] = size(function, depth + 1)
                    total += sizes[id(function)]
            return total

        _require_count(size(self.model.proto.graph, 0))

    def value(self, name: str) -> Value:
        name = str(name)  # Protobuf returns bytes for a name that is not UTF-8.
        count = self.value_names[name] = self.value_names.get(name, 0) + 1
        return Value(name) if count == 1 else self.value(f"{name}~{count}")

    def hold(self, name: str, proto: TensorProto | AttributeProto) -> Holding:
        if id(proto) not in self.holdings:
            stored = Stored(self.model, name := str(name), proto)
            self.stored_names[name] += 1
            if self.stored_names[name] > 1:
                stored.key = f"{name}~{self.stored_names[name]}"
            self.holdings[id(proto)] = Holding(stored, [], [])
        return self.holdings[id(proto)]

    def store(self, value: Value, name: str, proto: TensorProto | SparseTensorProto | AttributeProto) -> None:
        holding = self.hold(name, proto.values if isinstance(proto, SparseTensorProto) else proto)
        if isinstance(proto, SparseTensorProto):
            holding.stored.sparse_shape = tuple(proto.dims)
        holding.values.append(value)
        value.stored, value.static, value.bulk = holding.stored, True, holding.stored.size

    def hold_unreached(self) -> None:
        """Hold the values in `training_info`, in functions never called and in attributes never used."""
        if not self.functions and not self.model.proto.training_info:
            return
        for body, attributes in bodies(self.model.proto):
            if isinstance(body, GraphProto):
                for tensor in (*body.initializer, *(sparse.values for sparse in body.sparse_initializer)):
                    self.hold(tensor.name, tensor)
            for attribute in attributes:
                for proto in () if attribute.ref_attr_name else held_in(UNREACHED, attribute.name, attribute):
                    if id(proto) not in self.judged:
                        self.hold(f"{body.name}.{attribute.name}", proto)

    def open(self, proto: GraphProto, parent: Scope | None, outer: Names) -> tuple[Scope, Names]:
        scope, local = Scope(proto, parent), dict[str, Value]()
        for info in proto.input:
            scope.inputs.append(local.setdefault(info.name, self.value(info.name)))
        for tensor in (*proto.initializer, *proto.sparse_initializer):
            name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name  # type: ignore[attr-defined]
            if name not in local or local[name].stored:
                local[name] = self.value(name)
            self.store(local[name], name, tensor)  # type: ignore[arg-type]
            scope.initializers.append(local[name])
        return scope, ChainMap(local, outer) if outer else local

    def close(self, scope: Scope, names: Names, call: Call | None, depth: int) -> Scope:
        proto = scope.proto
        self.body(proto.node, scope, names, call, depth)
        scope.outputs = [self.find(names, info.name) for info in proto.output]
        for info in (*proto.value_info, *proto.output, *proto.input):
            if (value := names.get(info.name)) and info.HasField("type"):
                value.declared = info.type
        return scope

    def find(self, names: Names, name: str) -> Value:
        """A name that nothing defines gets a value all the same: judging that is the checker's job."""
        value = names.get(name)
        if value is None:
            value = names[name] = self.value(name)
            self.undefined.append(value)
        return value

    def body(self, protos: Sequence[NodeProto], scope: Scope, names: Names, call: Call | None, depth: int) -> None:
        _require_depth(depth)
        rows = [(proto, proto.input[:], proto.output[:], _attributes(proto, call)) for proto in protos]
        made = {name: self.value(name) for row in rows for name in row[2] if name}
        names.update(made)
        for position in _order(rows):
            proto, input_names, output_names, attributes = rows[position]
            inputs = [self.find(names, name) if name else None for name in input_names]
            if call:
                inputs = [value if value is not _OMITTED else None for value in inputs]
            facts = facts_of(proto.domain, proto.op_type, len(inputs))
            node = Node(facts, proto, inputs, list(map(made.get, output_names)), attributes, scope, call, _NOTHING)  # type: ignore[arg-type]
            if function := self.callee(proto):
                self.expand(node, function, depth + 1)
                continue
            if attributes:
                self.hold_attributes(node)
                if any(attribute.type in _GRAPHS for attribute in attributes.values()):
                    self.enter(node, names, depth + 1)
            self.add(node)

    def add(self, node: Node, runs: bool = True) -> None:
        node.order = len(self.nodes)
        _require_count(node.order)
        self.nodes.append(node)
        if runs:
            node.scope.nodes.append(node)
        for position, value in enumerate(node.inputs):
            if value:
                value.readers.append((node, position))
        for value in node.outputs:
            if value and not value.producer:
                value.producer = node

    def link(
        self, at: Node, inputs: Iterable[Value | None], output: Value, slot: int | None, facts: Operator = PASSED
    ) -> None:
        """A function's links run as Identity nodes. A subgraph's are for the analysis alone."""
        node = Node(facts, at.proto, list(inputs), [output], {}, at.scope, at.call, {}, True, slot)
        self.add(node, runs=not at.bodies)

    def expand(self, node: Node, function: FunctionProto, depth: int) -> None:
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        call, names = Call(node.proto, function, {**defaults, **node.attributes}, node.call), dict[str, Value]()
        for slot, name in enumerate(function.input):
            names[name] = self.value(name) if node.input(slot) else _OMITTED
            if node.input(slot):
                self.link(node, [node.input(slot)], names[name], slot)
        self.body(function.node, node.scope, names, call, depth)
        for name, output in zip(function.output, node.outputs, strict=False):
            if output:
                self.link(node, [self.find(names, name)], output, None)

    def enter(self, node: Node, names: Names, depth: int) -> None:
        node.bodies = scopes = {name: list[Scope]() for name, entry in node.attributes.items() if entry.type in _GRAPHS}
        for name, found in scopes.items():
            for proto in graphs_in(node.attributes[name]):
                scope, inner = self.open(proto, node.scope, names)
                for slot, facts in _passed_in(node, proto):
                    self.link(node, [node.inputs[slot]], scope.inputs[slot], slot, facts)
                found.append(self.close(scope, inner, node.call, depth))
        branches = [scope.outputs for found in scopes.values() for scope in found]
        if node.has(Trait.BRANCHES):
            for output, *choices in zip(node.outputs, *branches, strict=False):
                if output:
                    self.link(node, choices, output, None, EITHER)
        for value in (value for outputs in branches for value in outputs if not node.has(Trait.BRANCHES)):
            value.is_output = not any(earlier.producer and earlier.producer.link for earlier in moved_from(value))

    def hold_attributes(self, node: Node) -> None:
        for name, attribute in node.attributes.items():
            if Trait.HOLDS in node.facts.traits and node.output:
                if attribute.type in PLAIN_ATTRIBUTES:
                    self.store(node.output, node.proto.output[0], attribute)
                elif attribute.HasField("t"):
                    self.store(node.output, node.proto.output[0], attribute.t)
                elif attribute.HasField("sparse_tensor"):
                    self.store(node.output, node.proto.output[0], attribute.sparse_tensor)
            else:
                self.judged[id(attribute)] = attribute
                is_listed = self.listed and attribute.type in PLAIN_ATTRIBUTES and f"{node.name}.{name}" in self.listed
                for proto in [attribute] if is_listed else held_in(node.facts, name, attribute):
                    self.hold(f"{node.name}.{name}", proto).attribute_of.append((node, name))


_OMITTED = Value("")  # an optional input that a function's caller left out
_Row = tuple[NodeProto, list[str], list[str], Mapping[str, AttributeProto]]


def _require_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise OnnxInitError(f"Functions call themselves, or nest over {MAX_NESTING} deep. Export without functions.")


def _require_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise OnnxInitError(f"The model has over {MAX_NODES:,} nodes with its functions expanded. Split it up.")


def _attributes(proto: NodeProto, call: Call | None) -> Mapping[str, AttributeProto]:
    if not (listed := proto.attribute[:]):
        return {}
    given = call.attributes if call else {}
    return {
        attribute.name: given[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
        for attribute in listed
        if not attribute.ref_attr_name or attribute.ref_attr_name in given
    }


def names_read(node: NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs take from outside."""
    return _captured(node.attribute).union(node.input) - {""}


def in_order(protos: Sequence[NodeProto]) -> list[int]:
    """The positions of a body's nodes, each after those that it reads."""
    return list(_order([(proto, proto.input[:], proto.output[:], _attributes(proto, None)) for proto in protos]))


def _captured(attributes: Iterable[AttributeProto]) -> set[str]:
    """The names that these attributes' graphs take from outside."""
    free: set[str] = set()
    for graph in (graph for attribute in attributes if attribute.type in _GRAPHS for graph in graphs_in(attribute)):
        read = {info.name for info in graph.output}
        for proto in graph.node:
            read.update(proto.input, _captured(proto.attribute))
        own = [*(entry.name for entry in graph.input), *(entry.name for entry in graph.initializer)]
        free |= read.difference(own, *(proto.output for proto in graph.node))
    return free


def _order(rows: list[_Row]) -> Iterable[int]:
    """The specification wants nodes sorted, but ONNX Runtime runs those that are not, so some tools write them."""
    maker = {name: position for position, row in enumerate(rows) for name in row[2] if name}
    reads = [[*row[1], *sorted(_captured(row[3].values()))] if row[3] else row[1] for row in rows]
    if all(maker.get(name, -1) < position for position, names in enumerate(reads) for name in names):
        return range(len(rows))
    needs = {position: [maker[name] for name in names if name in maker] for position, names in enumerate(reads)}
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        output = rows[error.args[1][0]][2][0]
        raise OnnxInitError(f"The graph has a cycle through {output!r}. Export the model again.") from None


def _passed_in(node: Node, body: GraphProto) -> Iterator[tuple[int, Operator]]:
    """Yield the inputs that a Scan slices, and the states that a Scan or a Loop carries unchanged."""
    if not node.has(Trait.LOOPS, Trait.SCANS) or len(node.inputs) != len(body.input):
        return
    first, shift = (2, 1) if node.has(Trait.LOOPS) else (0, 0)
    states = len(node.inputs) - node.attribute("num_scan_inputs", 0)
    copying = (proto for proto in body.node if Trait.COPIES in facts_of(proto.domain, proto.op_type).traits)
    copies = {proto.output[0]: proto.input[0] for proto in copying if proto.input}
    for slot in range(first, len(node.inputs)):
        if slot >= states:
            yield slot, SLICED
        elif slot - shift < len(body.output):
            result = body.output[slot - shift].name
            if copies.get(result, result) == body.input[slot].name:
                yield slot, PASSED
