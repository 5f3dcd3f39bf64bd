"""The index of a model: every value with its producer and readers, across subgraphs and function calls."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, helper

from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import OPERANDS, Kind, Operator, Role, Trait
from onnxinit.ops.table import facts_of
from onnxinit.storage.model import Model


class Value:
    """One edge of the graph: a tensor that is an input, or is stored or computed.

    A value is *static* if no input's values reach it: it is made of stored values and shapes alone, though an input
    may pick among them. A weight behind a Transpose is static. Every other value is an *activation*.
    """

    __slots__ = ("bulk", "declared", "is_output", "name", "producer", "readers", "static", "stored")

    def __init__(self, name: str) -> None:
        self.name = name  # unique in the whole model
        self.producer: Node | None = None
        self.readers: list[tuple[Node, int]] = []  # each with the position of its input
        self.stored: Stored | None = None
        self.declared: TypeProto | None = None
        self.is_output = False
        self.static = False
        self.bulk = 0  # if static, the size of the largest stored tensor that it is made of


class Call(NamedTuple):
    """One call of a local function. The index holds the function's nodes once for each call."""

    proto: NodeProto
    function: FunctionProto
    attributes: Mapping[str, AttributeProto]
    caller: Call | None


@dataclass(eq=False, slots=True)
class Node:
    """One use of an operator. A node in a function is here once for each call, all with the same `proto`."""

    facts: Operator
    proto: NodeProto
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: Mapping[str, AttributeProto]
    scope: Scope
    call: Call | None
    bodies: Mapping[str, list[Scope]]
    link: bool = False  # not in the file: it carries a value across the edge of a function or a subgraph
    slot: int | None = None  # for a link into a function or a subgraph, the input of `proto` that it carries
    order: int = 0

    @property
    def name(self) -> str:
        own = self.proto.name or next(iter(self.proto.output), self.op)
        call, path = self.call, [own]
        while call:
            path.insert(0, call.proto.name or next(iter(call.proto.output), ""))
            call = call.caller
        return "/".join(map(str, path))

    @property
    def op(self) -> str:
        """The operator's name, to show to the user. To decide anything, ask `has`."""
        return self.facts.name

    @property
    def fused_traits(self) -> frozenset[Trait]:
        """Those of the activation that a fused layer applies to its output."""
        name = self.attribute("activation")
        return facts_of("", name.decode(errors="replace")).traits if isinstance(name, bytes) else frozenset()

    def has(self, *traits: Trait) -> bool:
        """Whether its operator has any of these."""
        return not self.facts.traits.isdisjoint(traits)

    @property
    def output(self) -> Value | None:
        return self.outputs[0] if self.outputs else None

    def input(self, index: int | None) -> Value | None:
        return self.inputs[index] if index is not None and index < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.attributes.get(name)
        return helper.get_attribute_value(found) if found and found.type else default

    def operands(self) -> list[Value]:
        """The inputs whose values it computes with, as opposed to its settings and parameters."""
        role = self.facts.role
        return [value for index, value in enumerate(self.inputs) if value and role(index) in OPERANDS]


@dataclass(eq=False)
class Scope:
    """The main graph, or the body of a branch or a loop."""

    proto: GraphProto
    parent: Scope | None
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    initializers: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)

    def within(self, other: Scope) -> bool:
        return self is other or (self.parent is not None and self.parent.within(other))


class Holding(NamedTuple):
    """A stored value, with the graph values that it is, or the node that it is an attribute of."""

    stored: Stored
    values: list[Value]
    attribute_of: list[tuple[Node, str]]


@dataclass
class Graph:
    """The index of a whole model. It is out of date once the model's structure is edited."""

    model: Model
    main: Scope
    nodes: list[Node]  # of every scope, each after the producers of its inputs
    holdings: list[Holding]
    opsets: dict[str, int]
    undefined: list[Value]  # read, and neither stored, computed nor an input

    @property
    def inputs(self) -> list[Value]:
        """The inputs that a run must be given."""
        return [value for value in self.main.inputs if not value.stored]


def moved_from(value: Value) -> Iterator[Value]:
    """Yield the value, then each one that it is a mere rearrangement of."""
    yield value
    while (node := value.producer) and node.facts.kind is Kind.MOVE and len(operands := node.operands()) == 1:
        yield (value := operands[0])


def origin(value: Value | None) -> Stored | None:
    """Return the stored tensor that this value is a rearrangement of."""
    return next((earlier.stored for earlier in moved_from(value) if earlier.stored), None) if value else None


def scalar(value: Value | None) -> float | None:
    stored = origin(value)
    return stored.constant() if stored and stored.size == 1 and stored.dtype.kind != "O" else None


def readers(value: Value | None, limit: int | None = None) -> list[tuple[Node, int]]:
    """The nodes that read its values, not just its shape."""
    found = value.readers[:limit] if value else []
    return [(node, index) for node, index in found if node.facts.role(index) is not Role.SHAPE]
