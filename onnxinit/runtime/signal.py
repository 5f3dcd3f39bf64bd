"""The scale of each layer's output, and where it first goes wrong."""

import math
from collections.abc import Iterable

import ml_dtypes
import numpy as np
from onnx import GraphProto, TensorProto

from onnxinit.analysis import places
from onnxinit.analysis.channels import find_channels
from onnxinit.analysis.codes import Quantization, is_one_sided
from onnxinit.analysis.graph import Graph, Node, Value, origin
from onnxinit.analysis.operators import Kind
from onnxinit.analysis.shapes import Shapes
from onnxinit.records import LayerSignal, Signal
from onnxinit.runtime.feeds import Feeder, Guess
from onnxinit.runtime.probe import Probe
from onnxinit.storage.tensors import dtype_of

EXPLODED_RMS, VANISHED_RMS = 1e2, 1e-3
TINY = float(np.finfo(np.float32).tiny)


class _SignalProbe(Probe):
    def __init__(self, graph: Graph, detailed: bool) -> None:
        super().__init__(graph, Quantization(graph))
        self.shapes = Shapes(graph)
        self.layers = {node: value for node in graph.nodes if (value := self.quantization.layer_output(node))}
        self.measured = {value: layer for layer, value in self.layers.items()}
        # A sum of layers, or a product of activations, can overflow where no layer's own output does.
        watched = [node for node in graph.nodes if node.facts.kind in (Kind.LAYER, Kind.NORM) and not node.facts.coded]
        self.watched = {value for node in watched for value in (*places.activations(node)[:1], node.output) if value}
        self.watched = {value for value in self.watched | {*graph.main.outputs} if self.limit(value) < 1e5}
        self.channels = find_channels(graph, self.shapes) if detailed else {}
        self.units = {self._units_of(layer, value): layer for layer, value in self.layers.items()} if detailed else {}

    def _units_of(self, layer: Node, output: Value) -> Value:
        after = places.activation_after(layer)
        alone = after and after.op == "Relu" and after.output in self.channels and after.scope is layer.scope
        return after.output if after and after.output and alone and after.output not in self.measured else output

    def limit(self, value: Value) -> float:
        """The largest number of the type that the model itself has for this value."""
        data_type, node = self.shapes.data_type(value), value.producer
        if not data_type and node and node.facts.kind in (Kind.LAYER, Kind.NORM):
            data_type = next((found.data_type for found in map(origin, node.inputs) if found and found.is_float), 0)
        is_half = data_type == TensorProto.FLOAT16
        return float(ml_dtypes.finfo(dtype_of(data_type) if is_half else np.float32).max)

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        value = node.output
        if value in self.measured or value in self.watched:
            real = self.op(into, "Cast", raw, to=TensorProto.FLOAT) if node.facts.coded else raw
            self.report(("peak", value), peak := self.peak(into, real), node)
            if value in self.measured:  # Scaled by the peak, its squares cannot overflow.
                unit = self.op(into, "Max", peak, self.constant(into, TINY))
                rms = self.op(into, "Mul", self.rms(into, self.op(into, "Div", real, unit)), unit)
                self.report(("rms", value), rms, node)
        if value and value in self.units and (channels := self.channels.get(value)) and channels.size:
            codes, shape = self.quantization.codes.get(value), self.shapes.inferred(value)
            if channels.axis == -1 or self.units[value].facts.layout in ("conv", "deconv"):
                real = self.op(into, "Cast", raw, to=TensorProto.FLOAT) if node.facts.coded else raw
                real = self.op(into, "Relu", real) if codes and is_one_sided(codes) else real
                if channels.axis == -1 or shape is None or len(shape) + channels.axis == 1:
                    self.report(("dead", value), self.dead(into, real, channels.size, channels.axis), node)
        return raw


def measure_signal(feeder: Feeder, guesses: Iterable[Guess], gpu: int | None, detailed: bool = True) -> Signal:
    graph = feeder.graph
    probe = _SignalProbe(graph, detailed)
    found = probe.measure(feeder, guesses, gpu)

    def overflows(value: Value | None) -> bool:
        rms, peak = found.get(("rms", value), 0), found.get(("peak", value), 0)
        return value is not None and (not peak <= probe.limit(value) or math.isnan(rms))

    layers = [
        LayerSignal(
            layer.name,
            layer.op,
            found.get(("rms", value)),
            found.get(("peak", value)),
            found.get(("dead", probe._units_of(layer, value))) if detailed else None,
            overflows(value),
        )
        for layer, value in probe.layers.items()
    ]
    sizes = [(layer.name, layer.rms) for layer in layers if layer.rms is not None]
    measured = (node for node in graph.nodes if ("peak", node.output) in found)
    return Signal(
        graph.model.path,
        probe.provider,
        {name: np.shape(value) for name, value in probe.feeds.items()},
        tuple(layers),
        next((name for name, rms in sizes if not rms <= EXPLODED_RMS), None),
        next((name for name, rms in sizes if 0 < rms < VANISHED_RMS), None),
        next((node.name for node in measured if overflows(node.output)), None),
    )
