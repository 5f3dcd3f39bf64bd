"""A flat copy of a graph with taps in it, and with their reports led out of every subgraph."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from onnxinit.graph.flat import Flattener, names
from onnxinit.graph.nodes import Node, Scope, Value
from onnxinit.ops.facts import Trait
from onnxinit.runtime.probe.tensor import Builder, Tensor
from onnxinit.storage.tensors import dtype_of
from onnxinit.structure.context import Context

NOT_REACHED = -math.inf  # what a branch reports for the taps of the other one
_SCAN_OUTPUT_LISTS = ("scan_output_axes", "scan_output_directions")
Key = tuple[Value, str]  # a tapped value, and the name of one thing that is reported of it


class Tap(NamedTuple):
    """A function to call where the graph computes a value, like a forward hook."""

    value: Value
    function: Callable[[TapPoint], None]
    before: bool = False  # ahead of the node that computes it, so that it can replace that node's inputs


class Report(NamedTuple):
    tensor: Tensor
    size: int


@dataclass
class TapPoint:
    """What a tap gets. It may assign to `output`, or if it comes before the node, to items of `inputs`."""

    probe: ProbeGraph
    value: Value
    node: Node
    inputs: list[Tensor]  # One that the node leaves out has the name "".
    output: Tensor

    def report(self, statistic: Tensor, name: str = "", size: int = 1) -> None:
        """Hand out a vector of this size. In a loop it must have size 1, and the largest of all steps counts."""
        self.probe.reports[self.node.scope][self.value, name] = Report(statistic, size)

    def fetch(self, tensor: Tensor, name: str = "") -> None:
        """Hand out a tensor of any shape, which only the main graph can. A report costs less."""
        self.probe.fetched[self.value, name] = tensor.name

    def recompute(self, inputs: list[Tensor]) -> Tensor:
        """Return what the node makes of other inputs."""
        result = self.probe.tensor(self.probe.builder.new_name())
        self.probe.write(self.node, [each.name for each in inputs], [result.name])
        return result


class ProbeGraph(Flattener):
    """Computes as the model does. `build` returns it without outputs, for the caller to choose those."""

    def __init__(self, context: Context, taps: Iterable[Tap]) -> None:
        super().__init__(context.graph)
        self.builder = Builder(context.graph.opsets[""])
        self.reports: dict[Scope, dict[Key, Report]] = {}
        self.fetched: dict[Key, str] = {}
        self.renamed: dict[Value, str] = {}  # what the readers of a value get in its place
        self._graphs: dict[Scope, GraphProto] = {}
        self._taps: dict[Value | None, list[Tap]] = defaultdict(list)
        for tap in taps:
            self._taps[tap.value].append(tap)

    def build(self) -> ModelProto:
        flat = super().build()
        del flat.graph.output[:]
        flat.graph.initializer.extend(self.builder.constants)
        return flat

    def tensor(self, name: str) -> Tensor:
        return Tensor(name, self.builder)

    def name_of(self, value: Value) -> str:
        return self.renamed.get(value, value.name)

    def scope(self, scope: Scope, into: GraphProto) -> None:
        self.reports[scope] = {}
        self._graphs[scope] = into
        self.builder.graph = into
        super().scope(scope, into)
        if scope.parent:
            self.builder.graph = self._graphs[scope.parent]

    def describe(self, value: Value, info: ValueInfoProto) -> None:
        super().describe(value, info)
        info.name = self.name_of(value)

    def node(self, node: Node, into: GraphProto) -> None:
        inputs = [self.read_input(node, slot, value) if value else "" for slot, value in enumerate(node.inputs)]
        taps = [tap for value in node.outputs for tap in self._taps.get(value, ())]
        for tap in taps:
            if tap.before:
                point = self._call(tap, node, inputs, "")
                inputs = [each.name for each in point.inputs]
        self.write(node, inputs, names(node.outputs))
        self.convert_output(node)
        for tap in taps:
            if not tap.before:
                shown = self.shown(tap.value, node, inputs)
                point = self._call(tap, node, inputs, shown)
                if point.output.name != shown:
                    self.renamed[tap.value] = point.output.name

    def read_input(self, node: Node, slot: int, value: Value) -> str:
        return self.read(value)

    def read(self, value: Value) -> str:
        """Return the name that a reader of this value gets."""
        return self.name_of(value)

    def write(self, node: Node, inputs: list[str], outputs: list[str]) -> NodeProto:
        """Add what computes the node."""
        return self.copy(node, self.builder.graph, inputs, outputs)

    def convert_output(self, node: Node) -> None:
        """Add what must come between a node and its taps."""

    def shown(self, value: Value, node: Node, inputs: list[str]) -> str:
        """Return the name that a tap on this output of the node gets."""
        return self.read(value)

    def _call(self, tap: Tap, node: Node, inputs: list[str], output: str) -> TapPoint:
        tensors = [self.tensor(name) for name in inputs]
        point = TapPoint(self, tap.value, node, tensors, self.tensor(output))
        tap.function(point)
        return point

    def copy(self, node: Node, into: GraphProto, inputs: list[str], outputs: list[str]) -> NodeProto:
        proto = super().copy(node, into, inputs, outputs)
        if node.bodies and node.has(Trait.BRANCHES, Trait.LOOPS, Trait.SCANS):
            self._lead_out_reports(node, proto)
        return proto

    def _lead_out_reports(self, node: Node, proto: NodeProto) -> None:
        """Each report of a body becomes one more output of all the node's bodies, and of the node."""
        bodies = [body for found in node.bodies.values() for body in found]
        conditions = 1 if node.has(Trait.LOOPS) else 0  # A Loop's body has one output that the Loop lacks.
        left_out = len(bodies[0].outputs) - conditions - len(proto.output)
        proto.output.extend([""] * left_out)
        reports = {key: report for body in bodies for key, report in self.reports[body].items()}
        for key, report in reports.items():
            for body in bodies:
                self._add_output(body, key, report)
            result = Tensor(self.builder.new_name(), self.builder, report.tensor.data_type)
            proto.output.append(result.name)
            for attribute in proto.attribute:
                if attribute.name in _SCAN_OUTPUT_LISTS:
                    attribute.ints.append(0)
            if not node.has(Trait.BRANCHES):
                result = result.max()
            self.reports[node.scope][key] = Report(result, report.size)

    def _add_output(self, body: Scope, key: Key, report: Report) -> None:
        graph = self._graphs[body]
        data_type = report.tensor.data_type
        if key in self.reports[body]:
            name = self.reports[body][key].tensor.name
        else:
            name = self.builder.shared_constant((NOT_REACHED,) * report.size, dtype_of(data_type))
        result = self.builder.new_name()
        graph.node.add(op_type="Identity", input=[name], output=[result])
        graph.output.append(helper.make_tensor_value_info(result, data_type, [report.size]))
