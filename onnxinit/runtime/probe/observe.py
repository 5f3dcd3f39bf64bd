"""Measure activations inside the graph, so that one run yields a few numbers a layer and holds no more."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from onnxinit.cores import fixed_threads
from onnxinit.errors import CannotRunError
from onnxinit.graph.nodes import Graph, Node, Scope
from onnxinit.graph.stored import Array
from onnxinit.ops.facts import Trait
from onnxinit.runtime.child import OutOfTimeError
from onnxinit.runtime.devices import Device
from onnxinit.runtime.inputs.maker import LARGE_IMAGES, Arrays, Guess, InputMaker
from onnxinit.runtime.limits import open_loops
from onnxinit.runtime.outputs import not_finite
from onnxinit.runtime.probe.float32 import Lowered
from onnxinit.runtime.session import session_for
from onnxinit.storage.tensors import dtype_of
from onnxinit.structure.quantization import Quantization

NOT_REACHED = -math.inf
AXES_AS_INPUT = 18  # the opset from which ReduceMax and ReduceMean take them so
FITTING_SEED = 100  # for inputs that something is fitted to, so that `signal` and `verify` then judge on others
_ENTERED = (Trait.BRANCHES, Trait.LOOPS, Trait.SCANS)


class Probe(Lowered):
    """Subclasses call `report` from `computed`. A loop reports its largest value, a branch not taken nothing."""

    statistic_type: int = TensorProto.FLOAT

    def __init__(self, graph: Graph, quantization: Quantization) -> None:
        super().__init__(graph, quantization)
        self._reports: dict[Scope, dict[Hashable, str]] = {}
        self._graphs: dict[Scope, GraphProto] = {}
        self._sizes: dict[Hashable, int] = {}
        # Of the run that `measure` made:
        self.provider, self.feeds, self.outputs = "", Arrays(), dict[str, Any]()
        self.guess = Guess(0)
        self.device_nodes: int | None = None

    def measure(self, maker: InputMaker, guesses: Iterable[Guess], device: Device) -> dict[Hashable, float]:
        """For reports of one number each."""
        found = self.measure_vectors(maker, guesses, device)
        return {key: float(values[0]) for key, values in found.items()}

    def measure_vectors(self, maker: InputMaker, guesses: Iterable[Guess], device: Device) -> dict[Hashable, Array]:
        flat, problems = self.build(), list[CannotRunError]()
        reports = self._reports[self.graph.main]
        if not reports:
            return {}
        # One output, since ONNX Runtime's time grows faster than their number.
        joined = flat.graph.output.add(name=self.op(flat.graph, "Concat", *reports.values(), axis=0)).name
        may_never_stop = bool(open_loops(self.graph))
        with session_for(self.graph.model.copy(flat), device, threads=fixed_threads()) as session:
            self.provider, self.device_nodes = session.provider, session.device_nodes
            for guess in guesses:
                self.feeds = maker.feeds(guess)
                try:
                    wide = {name: _widened(value) for name, value in self.feeds.items()}
                    is_retry = bool(problems) and guess.size > LARGE_IMAGES[0].size
                    self.outputs = session.run(wide, is_retry, may_never_stop)
                except CannotRunError as problem:
                    problems.append(problem)
                    if isinstance(problem, OutOfTimeError) and may_never_stop:
                        break
                    continue
                ends = np.cumsum([self._sizes[key] for key in reports])
                found, self.guess = zip(reports, np.split(self.outputs.pop(joined), ends[:-1]), strict=True), guess
                return {key: values for key, values in found if values[0] != NOT_REACHED}
        raise CannotRunError(f"{problems[0]}. {maker.advice()}")

    def report(self, key: Hashable, statistic: str, node: Node, size: int = 1) -> None:
        """The statistic is a vector of that size, and in a loop of size 1."""
        self._reports[node.scope][key], self._sizes[key] = statistic, size

    @property
    def is_finite(self) -> bool:
        return not not_finite(self.outputs)

    def reshaped(self, into: GraphProto, name: str, shape: tuple[int, ...]) -> str:
        return self.op(into, "Reshape", name, self.constant(shape, np.int64))

    def scalar(self, into: GraphProto, name: str) -> str:
        return self.reshaped(into, name, ())

    def reduced(self, into: GraphProto, op: str, name: str, axes: tuple[int, ...], keepdims: int = 0) -> str:
        if self.graph.opsets[""] >= AXES_AS_INPUT:
            return self.op(into, op, name, self.constant(axes, np.int64), keepdims=keepdims)
        return self.op(into, op, name, axes=axes, keepdims=keepdims)

    def mean_square(self, into: GraphProto, name: str) -> str:
        flat = self.flat(into, name)
        return self.op(into, "ReduceMean", self.op(into, "Mul", flat, flat))

    def flat(self, into: GraphProto, name: str) -> str:
        return self.reshaped(into, name, (-1,))

    def scope(self, scope: Scope, into: GraphProto) -> None:
        self._reports[scope], self._graphs[scope] = {}, into
        super().scope(scope, into)

    def copy(self, node: Node, into: GraphProto, inputs: list[str], outputs: list[str]) -> NodeProto:
        proto = super().copy(node, into, inputs, outputs)
        bodies = [body for found in node.bodies.values() for body in found] if node.has(*_ENTERED) else []
        if bodies:
            proto.output.extend([""] * (len(bodies[0].outputs) - node.has(Trait.LOOPS) - len(outputs)))
        for key in [key for body in bodies for key in self._reports[body]]:
            for body in bodies:
                graph, size = self._graphs[body], self._sizes[key]
                missing = self.constant((NOT_REACHED,) * size, dtype_of(self.statistic_type))
                result = self.op(graph, "Identity", self._reports[body].get(key, missing))
                graph.output.append(helper.make_tensor_value_info(result, self.statistic_type, [size]))
            proto.output.append(name := self.fresh())
            for attribute in proto.attribute:
                if attribute.name in ("scan_output_axes", "scan_output_directions"):
                    attribute.ints.append(0)
            name = name if node.has(Trait.BRANCHES) else self.op(into, "ReduceMax", self.flat(into, name))
            self.report(key, name, node, self._sizes[key])
        return proto


def _widened(value: object) -> object:
    is_float = isinstance(value, np.ndarray) and value.dtype.name in ("float16", "bfloat16", "float64")
    return np.asarray(value, np.float32) if is_float else value
