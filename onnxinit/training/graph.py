"""The copy of a graph that onnx2fx converts. It holds no values, so that the module can own them.

Its inputs are the `Mode` of a call, the model's own inputs, and the stored tensors.
"""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, helper

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Scope, Value, origin, readers
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.runtime.probe.float32 import Float32Graph
from onnxinit.structure.context import Context
from onnxinit.training.operators import DOMAIN, Mended, find_mended

MODE = "onnxinit:mode"


class Slot(NamedTuple):
    """An input of the copy that takes a stored tensor."""

    stored: Stored
    is_setting: bool  # such as a shape. It stays on the CPU, where PyTorch reads it without waiting for a device.


class TorchGraph(Float32Graph):
    def __init__(self, context: Context, learned: Container[Stored], frozen: Container[Stored]) -> None:
        super().__init__(context, ())
        self.slots: dict[Slot, str] = {}  # each with its name
        self._learned = learned
        self._frozen = frozen
        self._settings = self._find_settings()
        self._trailing = set(_trailing_activations(context.graph.main))
        self._outputs: list[str] = []  # of the scope that was written last

    def build(self) -> ModelProto:
        flat = super().build()
        flat.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        del flat.graph.input[:]
        for name in (MODE, *(self.renamed[value] for value in self.graph.inputs), *self.slots.values()):
            flat.graph.input.add(name=name)
        for name in self._outputs:
            flat.graph.output.add(name=name)
        return flat

    def scope(self, scope: Scope, into: GraphProto) -> None:
        if not scope.parent:  # They become the names of a Python function's arguments.
            self.renamed |= {value: self.builder.new_name() for value in self.graph.inputs}
        super().scope(scope, into)
        self.builder.graph = into
        self._outputs = [self._new("Identity", self.read(value)) for value in scope.outputs]
        for info, name in zip(into.output, self._outputs, strict=True):
            info.name = name
        if scope.parent:
            self.builder.graph = self._graphs[scope.parent]

    def initializer(self, value: Value, scope: Scope, into: GraphProto) -> None:
        """It is an input here. A dequantized weight reads its scale by the file's name."""
        if value.stored and any(node.facts.role(slot) is Role.CODING for node, slot in value.readers):
            into.node.add(op_type="Identity", input=[self.read(value)], output=[value.name])

    def node(self, node: Node, into: GraphProto) -> None:
        if node.output and node.output.stored:
            self.initializer(node.output, node.scope, into)
        else:
            super().node(node, into)

    def read(self, value: Value) -> str:
        """On the module's device."""
        if value.stored:
            return self._slot(value.stored, is_setting=False)
        is_on_cpu = value in self._settings or _is_made_on_cpu(value)
        return self._new("OnDevice", MODE, self.name_of(value), domain=DOMAIN) if is_on_cpu else self.name_of(value)

    def read_input(self, node: Node, slot: int, value: Value) -> str:
        mended = self._mended(node)
        if mended and slot in mended.numbers and (number := self._fixed_number(value)) is not None:
            return self._new("Number", domain=DOMAIN, value=number)
        if node.facts.role(slot) in (Role.SETTING, Role.SHAPE) or self._makes_setting(node):
            return self._slot(value.stored, is_setting=True) if value.stored else self.name_of(value)
        return self.read(value)

    def write(self, node: Node, inputs: list[str], outputs: list[str]) -> NodeProto:
        if not self._mended(node):
            return super().write(node, inputs, outputs)
        proto = super().write(node, [MODE, *inputs], outputs)
        proto.domain = DOMAIN
        if any(origin(node.input(slot)) in self._frozen for slot in node.facts.statistics):
            proto.attribute.append(helper.make_attribute("is_frozen", 1))
        return proto

    def copy(self, node: Node, into: GraphProto, inputs: list[str], outputs: list[str]) -> NodeProto:
        proto = super().copy(node, into, inputs, outputs)
        proto.name = node.name  # for errors
        return proto

    def convert_output(self, node: Node) -> None:
        super().convert_output(node)
        if node in self._trailing and node.output and (given := node.input(0)):
            choices = (self.read(given), self.read(node.output))
            self.renamed[node.output] = self._new("LogitsOrScores", MODE, *choices, domain=DOMAIN)

    def _mended(self, node: Node) -> Mended | None:
        return None if node.output and self._is_dequantized(node.output) else find_mended(node)

    def _new(self, op_type: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        name = self.builder.new_name()
        self.builder.graph.node.append(helper.make_node(op_type, inputs, [name], None, None, domain, **attributes))
        return name

    def _slot(self, stored: Stored, is_setting: bool) -> str:
        slot = Slot(stored, is_setting and stored not in self._learned)
        if slot not in self.slots:
            self.slots[slot] = self.builder.new_name()
        return self.slots[slot]

    def _fixed_number(self, value: Value) -> float | None:
        stored = value.stored
        if not stored or stored.shape or stored in self._learned:
            return None
        number: float = stored.read().astype(float if stored.is_float else int).item()
        return number

    def _makes_setting(self, node: Node) -> bool:
        return not self._settings.isdisjoint(node.outputs)

    def _find_settings(self) -> set[Value]:
        """The values that sizes and axes are computed from, as far as no input's values and no learned ones are."""
        fixed: set[Value] = set()
        wanted = []
        for node in self.graph.nodes:
            given = _read_by(node)
            fixed.update(value for value in given if value.stored and value.stored not in self._learned)
            if fixed.issuperset(given) and not node.bodies:
                fixed.update(value for value in node.outputs if value and not value.stored)
            wanted += [value for slot, value in enumerate(node.inputs) if node.facts.role(slot) is Role.SETTING]
        wanted_fixed = (value for value in wanted if value and value in fixed)
        return set(walks.walk(wanted_fixed, lambda value: _read_by(value.producer) if value.producer else ()))


def _read_by(node: Node) -> list[Value]:
    return [value for slot, value in enumerate(node.inputs) if value and node.facts.role(slot) is not Role.SHAPE]


def _is_made_on_cpu(value: Value) -> bool:
    """onnx2fx makes shapes, ranges, random values and a loop's counter there."""
    node = value.producer
    return node is not None and (node.facts.kind is Kind.GENERATOR or node.link or not node.inputs)


def _trailing_activations(main: Scope) -> Iterator[Node]:
    """Each Softmax or Sigmoid whose values go to the outputs, and to no further arithmetic."""

    def following(node: Node) -> list[Node]:
        return [reader for value in node.outputs for reader, _ in readers(value)]

    for node in main.nodes:
        if node.has(Trait.SCORES):
            after = walks.walk(following(node), following)
            if all(walks.moves(each) or each.has(Trait.PREDICTS) for each in after):
                yield node
