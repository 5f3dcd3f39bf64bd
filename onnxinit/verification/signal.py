"""The scale of each layer's output, and where it first goes wrong."""

import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from onnxinit.errors import OnnxInitError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.graph.shapes import Shapes
from onnxinit.ops.facts import Kind, Trait
from onnxinit.results import LayerSignal, Signal
from onnxinit.runtime.devices import Device
from onnxinit.runtime.inputs.maker import Guess, InputMaker
from onnxinit.runtime.probe.observe import Probe
from onnxinit.storage import recipe
from onnxinit.structure.channels import find_channels
from onnxinit.structure.quantization import Quantization, is_one_sided

EXPLODED_RMS, VANISHED_RMS = 1e2, 1e-3
HALF_MAX, SINGLE_MAX = (float(np.finfo(dtype).max) for dtype in (np.float16, np.float32))


class _SignalProbe(Probe):
    statistic_type = TensorProto.DOUBLE  # in which no float32 overflows when squared

    def __init__(self, graph: Graph, count_dead: bool) -> None:
        super().__init__(graph, Quantization(graph))
        self.shapes = Shapes(graph)
        self.layers = {node: value for node in graph.nodes if (value := self.quantization.layer_output(node))}
        # A sum of layers, or a product of activations, can overflow where no layer's own output does.
        nodes = [node for node in graph.nodes if node.facts.kind in (Kind.LAYER, Kind.NORM)]
        ends = [value for node in nodes for value in (*walks.activations(node)[:1], node.output) if value]
        types, watched = self.shapes.data_types(), (*ends, *graph.main.outputs, *self.layers.values())
        self.halves = {value for value in watched if types.get(value) == TensorProto.FLOAT16}
        self.measured = self.halves | {*self.layers.values()}
        self.channels = find_channels(graph, self.shapes) if count_dead else {}
        self.units = {layer: self._units(layer, value) for layer, value in self.layers.items() if count_dead}
        self.counted = {value for layer, value in self.units.items() if self._is_countable(layer, value)}

    def _units(self, layer: Node, output: Value) -> Value:
        after = walks.activation_after(layer)
        rectified = after.output if after and after.has(Trait.RECTIFIES) else None
        return rectified if rectified and rectified in self.channels else output

    def _is_countable(self, layer: Node, value: Value) -> bool:
        """Whether its channels are known, and are on the last axis or the second."""
        channels, shape = self.channels.get(value), self.shapes.inferred(value)
        if not channels or not channels.size:
            return False
        second = len(shape) + channels.axis == 1 if shape else layer.facts.layout in ("conv", "deconv")
        return channels.axis == -1 or second

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        value = node.output
        if value in self.measured:
            wide = self.op(into, "Cast", self.flat(into, raw), to=self.statistic_type)
            squares = self.op(into, "Mul", wide, wide)
            self.report(("mean", value), self.op(into, "ReduceMean", squares), node)
            self.report(("peak", value), self.op(into, "ReduceMax", squares), node)
        if value and value in self.counted:
            self.report(("alive", value), self._alive(into, raw, value), node)
        return raw

    def _alive(self, into: GraphProto, name: str, value: Value) -> str:
        """The share of channels that are not zero throughout."""
        (axis, size), quantized = self.channels[value], self.quantization.of_value.get(value)
        assert size
        shape, axes = ((-1, size), (0,)) if axis == -1 else ((0, size, -1), (0, 2))
        sizes = self.op(into, "Relu" if quantized and is_one_sided(quantized) else "Abs", name)
        peaks = self.reduced(into, "ReduceMax", self.reshaped(into, sizes, shape), axes)
        alive = self.op(into, "Cast", self.op(into, "Cast", peaks, to=TensorProto.BOOL), to=self.statistic_type)
        return self.op(into, "ReduceMean", alive)


def advice_for(proto: ModelProto) -> str | None:
    """Calibration helps only fresh weights that have not had it. A trained model would lose its training."""
    with suppress(OnnxInitError):  # A recipe that cannot be read only costs the advice.
        if made := recipe.recall(proto, recipe.REINIT):
            return (
                None
                if made.get("calibrate") or made.get("like_source")
                else "`reinit --calibrate` scales each layer to fit"
            )
        if (swap := recipe.recall(proto, recipe.PRELU)) and swap.get("slope"):
            return "`relu-to-prelu --slope 0` keeps a trained model's function"
    return None


def measure_signal(maker: InputMaker, guesses: Iterable[Guess], device: Device, count_dead: bool = True) -> Signal:
    graph = maker.graph
    probe = _SignalProbe(graph, count_dead)
    found = probe.measure(maker, guesses, device)

    def root(statistic: str, value: Value | None) -> float | None:
        return math.sqrt(found[statistic, value]) if (statistic, value) in found else None

    def overflows(value: Value | None) -> bool:
        limit = HALF_MAX if value in probe.halves else SINGLE_MAX
        return not all((root(statistic, value) or 0) <= limit for statistic in ("mean", "peak"))

    layers = []
    for layer, value in probe.layers.items():
        alive = found.get(("alive", probe.units.get(layer)))
        dead = None if alive is None else 1 - alive
        layers.append(
            LayerSignal(layer.name, layer.op, root("mean", value), root("peak", value), dead, overflows(value))
        )
    sizes = [(layer.name, layer.rms) for layer in layers if layer.rms is not None]
    at_fault = next((node for node in graph.nodes if overflows(node.output)), None)
    if at_fault:  # If it is a sum, the last layer before it tipped it over.
        at_fault = next((layer for layer in reversed(probe.layers) if layer.order <= at_fault.order), at_fault)
    return Signal(
        graph.model.path,
        probe.provider,
        {name: np.shape(value) for name, value in probe.feeds.items()},
        tuple(layers),
        next((name for name, rms in sizes if not rms <= EXPLODED_RMS), None),
        next((name for name, rms in sizes if 0 < rms < VANISHED_RMS), None),
        at_fault.name if at_fault else None,
        probe.device_nodes,
        advice_for(graph.model.proto),
    )
