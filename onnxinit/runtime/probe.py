"""Measure activations inside the graph, so that one run yields a few numbers a layer and holds no more."""

from collections.abc import Hashable, Iterable

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from onnxinit.analysis.codes import Quantization
from onnxinit.analysis.graph import Graph, Node, Scope
from onnxinit.errors import CannotRunError
from onnxinit.runtime.feeds import Feeder, Feeds, Guess
from onnxinit.runtime.lowered import Lowered
from onnxinit.runtime.session import session_for

NOT_REACHED = -1.0  # no statistic is negative
AXES_AS_INPUT = 18  # the opset from which ReduceMax takes them so
_ENTERED = {"If", "Loop", "Scan"}


class Probe(Lowered):
    """Subclasses call `report` from `computed`. A loop reports its largest value, a branch not taken nothing."""

    def __init__(self, graph: Graph, quantization: Quantization) -> None:
        super().__init__(graph, quantization)
        self._reports: dict[Scope, dict[Hashable, str]] = {}
        self._graphs: dict[Scope, GraphProto] = {}
        self.provider, self.feeds = "", Feeds()

    def measure(self, feeder: Feeder, guesses: Iterable[Guess], gpu: int | None) -> dict[Hashable, float]:
        flat, problems = self.build(), []
        reports = self._reports[self.graph.main]
        flat.graph.output.extend(_scalar(name) for name in reports.values())
        with session_for(self.graph.model.copy(flat), gpu) as session:
            for guess in guesses:
                self.provider, self.feeds = session.provider, feeder.feeds(guess)
                try:
                    found = session.run({name: _widened(value) for name, value in self.feeds.items()})
                except CannotRunError as problem:
                    problems.append(problem)
                    continue
                return {key: value for key, name in reports.items() if not (value := float(found[name])) < 0}
        raise CannotRunError(f"{problems[0]}. Pass --input-shape or --input")

    def report(self, key: Hashable, scalar: str, node: Node) -> None:
        self._reports[node.scope][key] = scalar

    def rms(self, into: GraphProto, name: str) -> str:
        flat = self.op(into, "Reshape", name, self.constant(into, [-1], np.int64))
        size = self.op(into, "Cast", self.op(into, "Size", name), to=TensorProto.FLOAT)
        mean = self.op(
            into, "Div", self.op(into, "MatMul", flat, flat), self.op(into, "Max", size, self.constant(into, 1))
        )
        return self.op(into, "Sqrt", mean)

    def peak(self, into: GraphProto, name: str) -> str:
        return self.op(into, "ReduceMax", self.op(into, "Abs", name), keepdims=0)

    def dead(self, into: GraphProto, name: str, channels: int, axis: int) -> str:
        """The share of channels that are zero throughout. The axis is the last, or else the second."""
        shape, axes = ([-1, channels], [0]) if axis == -1 else ([0, channels, -1], [0, 2])
        sizes = self.op(into, "Reshape", self.op(into, "Abs", name), self.constant(into, shape, np.int64))
        if self.graph.opsets[""] >= AXES_AS_INPUT:
            peaks = self.op(into, "ReduceMax", sizes, self.constant(into, axes, np.int64))
        else:
            peaks = self.op(into, "ReduceMax", sizes, axes=axes)
        silent = self.op(into, "Not", self.op(into, "Greater", peaks, self.constant(into, 0)))
        return self.op(into, "ReduceMean", self.op(into, "Cast", silent, to=TensorProto.FLOAT), keepdims=0)

    def scope(self, scope: Scope, into: GraphProto) -> None:
        self._reports[scope], self._graphs[scope] = {}, into
        super().scope(scope, into)

    def copy(self, node: Node, into: GraphProto, inputs: list[str], outputs: list[str]) -> NodeProto:
        proto = super().copy(node, into, inputs, outputs)
        bodies = [body for found in node.bodies.values() for body in found] if node.op in _ENTERED else []
        if bodies:
            proto.output.extend([""] * (len(bodies[0].outputs) - (node.op == "Loop") - len(outputs)))
        for key in [key for body in bodies for key in self._reports[body]]:
            for body in bodies:
                graph, name = self._graphs[body], self._reports[body].get(key)
                graph.output.append(_scalar(self.op(graph, "Identity", name or self.constant(graph, NOT_REACHED))))
            proto.output.append(name := self.fresh())
            for attribute in proto.attribute:
                if attribute.name in ("scan_output_axes", "scan_output_directions"):
                    attribute.ints.append(0)
            self.report(key, name if node.op == "If" else self.op(into, "ReduceMax", name, keepdims=0), node)
        return proto


def _scalar(name: str) -> helper.ValueInfoProto:  # type: ignore[name-defined]
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [])


def _widened(value: object) -> object:
    is_float = isinstance(value, np.ndarray) and value.dtype.name in ("float16", "bfloat16", "float64")
    return np.asarray(value, np.float32) if is_float else value
