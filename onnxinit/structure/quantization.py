"""Find each quantized tensor, stored or computed, with the scales and zero points that give it its meaning."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from onnxinit.draw.encode import Grid
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value, moved_from, origin, readers, scalar
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import Kind, QuantizationSlots, Role, Trait
from onnxinit.storage.tensors import dtype_of
from onnxinit.structure.packing import Packing, packing

Edge = tuple[Node, int]


@dataclass(eq=False)
class Quantized:
    """One quantized tensor: small integers or floats that stand for `(q - zero point) * scale`.

    It is a weight if `tensor` is set, and otherwise an activation or an input. Several may share a scale.
    """

    value: Value  # where the quantized values come into being
    quantizer: Node | None  # the node that makes them, unless they are stored or an input
    tensor: Stored | None  # the stored quantized values, or the stored floats that the quantizer reads
    scales: list[Stored] = field(default_factory=list)
    zero_points: list[Stored] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)  # where those are read
    decoders: list[Edge] = field(default_factory=list)
    packing: Packing | None = None  # if their type does not say what they are
    scale_type: np.dtype[Any] | None = None  # likewise, if its scales are stored as bytes
    computed_scale: bool = False
    limits: tuple[float | None, float | None] = (
        None,
        None,
    )  # of a Clip on the quantized values, as PyTorch's 7-bit ones have
    factors: list[Quantized] = field(default_factory=list)  # those whose scales are folded into this one's

    @property
    def per_value(self) -> int:
        """How many quantized values each stored element holds."""
        return self.packing.per_byte if self.packing else 1

    @property
    def is_bias(self) -> bool:
        """Whether it is an int32 bias, whose scale is its layer's input's times its weight's."""
        return len(self.factors) == 2

    @property
    def is_input(self) -> bool:
        """Whether it is a graph input, as passed or as first quantized."""
        *_, first = moved_from(self.value)
        return first.producer is None and not first.static

    @property
    def grid(self) -> Grid:
        return Grid.of(self.dtype, self.span, self.packing.levels if self.packing else ())

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.packing:
            return self.packing.dtype
        if self.value.stored:
            return self.value.stored.dtype
        declared = self.value.declared.tensor_type.elem_type if self.value.declared else 0
        stated = self.quantizer.attribute("output_dtype") if self.quantizer else declared
        return self.zero_points[0].dtype if self.zero_points else dtype_of(stated or TensorProto.UINT8)

    @property
    def span(self) -> tuple[int, int] | None:
        """The lowest and the highest level, unless the quantized values are floats."""
        if self.packing:
            return self.packing.span
        if "int" not in self.dtype.name:
            return None
        info, (low, high) = ml_dtypes.iinfo(self.dtype), self.limits
        return int(info.min if low is None else low), int(info.max if high is None else high)


class Quantization:
    """All quantized tensors of a graph, by their value, their stored tensor, and the inputs that read their scales."""

    def __init__(self, graph: Graph) -> None:
        self.of_value: dict[Value, Quantized] = {}
        self.real_output: dict[Node, Value] = {}  # of an integer product, after its scale
        self._made_at: dict[Value, list[Value]] = {}
        for node in graph.nodes:
            if node.facts.quantized_inputs or node.facts.quantized_output:
                self._read(node)
            elif node.has(Trait.CLIPS) and node.output:
                for quantized in self.made_of(node.output):
                    quantized.limits = scalar(node.input(1)), scalar(node.input(2))
            elif node.has(Trait.CASTS) and (value := node.input(0)):
                made = self._origins(value)[:1]
                if made and made[0].stored and _is_narrow(made[0].stored):
                    self._follow(node, self._at(made[0]), None)
        self.of_tensor = {
            quantized.tensor: quantized
            for quantized in self.of_value.values()
            if quantized.tensor and quantized.decoders
        }
        self.of_edge: dict[Edge, list[Quantized]] = {}
        for quantized in self.of_value.values():
            for edge in quantized.edges:
                self.of_edge.setdefault(edge, []).append(quantized)
        for node in graph.nodes if self.of_value else ():
            self._tie_bias(node)

    def behind(self, value: Value | None) -> list[Quantized]:
        """Return the quantized values that a value is, or was dequantized from."""
        for earlier in moved_from(value) if value else ():
            if earlier.producer and earlier.producer.has(Trait.DEQUANTIZES):
                value = earlier if earlier.producer.has(Trait.QUANTIZES) else earlier.producer.input(0)
                break
        return self.made_of(value) if value else []

    def made_of(self, value: Value) -> list[Quantized]:
        return [self.of_value[made] for made in self._origins(value) if made in self.of_value] if self.of_value else []

    def layer_output(self, node: Node) -> Value | None:
        """Return what a layer with a stored weight writes, in real values."""
        if not walks.has_weight(node):
            return None
        cast = next((reader for reader, _ in readers(node.output, 1) if reader.has(Trait.CASTS)), node)
        return self.real_output.get(node) or self.real_output.get(cast) or node.output

    def _origins(self, value: Value) -> list[Value]:
        if value not in self._made_at:
            earlier = walks.walk([value], _passed_on_from)
            self._made_at[value] = [each for each in earlier if not _is_passed_on(each)]
        return self._made_at[value]

    def _at(self, value: Value) -> Quantized:
        if value not in self.of_value:
            node = value.producer if value.producer and value.producer.facts.quantized_output else None
            floats = origin(node.input(0)) if node and node.has(Trait.QUANTIZES) else None
            self.of_value[value] = Quantized(
                value, node, value.stored or (floats if floats and floats.is_float else None)
            )
        return self.of_value[value]

    def _read(self, node: Node) -> None:
        if node.facts.quantized_output and node.output:
            quantized = self._at(node.outputs[-1] or node.output)
            quantized.packing = packing(node, None)
            _attach(quantized, node, *node.facts.quantized_output)
        for index, (scale, zero_point) in _quantized_inputs(node):
            value = node.input(index)
            for made in self._origins(value) if value else ():
                if made.producer and made.producer.has(Trait.MEASURES_SCALE):
                    if made.static and scale is None:
                        self._follow(node, Quantized(made, None, None), None)  # only to find the layer's real output
                    continue
                if made.producer in self.real_output or (
                    scale is None and not made.static and made not in self.of_value
                ):
                    continue
                quantized = self._at(made)
                quantized.packing = packing(node, index) or quantized.packing
                if scale is not None and (scale_packing := packing(node, scale)):
                    quantized.scale_type = scale_packing.dtype
                _attach(quantized, node, scale, zero_point)
                quantized.decoders.append((node, index))
                if scale is None and made.static:
                    given = self.behind(node.input(1 - index))
                    self._follow(node, quantized, given[0] if given and given[0].quantizer else None)

    def _follow(self, start: Node, quantized: Quantized, activation: Quantized | None) -> None:
        """Find the scale that a later Mul applies after a Cast or an integer product, and any Sub before it."""
        applied: list[Edge] = []
        shifts: list[Edge] = []
        scaled = False
        for node, index in walks.only_readers(start.output):
            if (_is_product(node) or node.has(Trait.DEQUANTIZES)) and len(node.inputs) > 1:
                applied += _stored_factors(node, 1 - min(index, 1))
                scaled = True
                if node.output:
                    self.real_output[start] = node.output
            elif node.has(Trait.SUBTRACTS) and start.has(Trait.CASTS) and index == 0 and not applied:
                shifts += _stored_factors(node, 1)
            elif scaled or not (node.facts.kind is Kind.MOVE or (node.has(Trait.ADDS) and walks.is_affine(node))):
                break
        known = activation.scales if activation else []
        own = [edge for edge in applied if origin(edge[0].inputs[edge[1]]) not in known]
        if not own:
            return
        _attach(quantized, own[0][0], own[0][1], None)
        for node, index in shifts[:1]:
            _attach(quantized, node, None, index)
        if start.has(Trait.CASTS):
            quantized.decoders.append((start, 0))
        if activation:
            activation.edges += [edge for edge in applied if edge not in own]
            if len(own) == len(applied):
                quantized.factors = [activation]

    def _tie_bias(self, node: Node) -> None:
        """An int32 bias is in units of the input's scale times the weight's."""
        roles = [node.facts.role(index) for index in range(len(node.inputs))]
        if node.facts.kind is not Kind.LAYER or Role.BIAS not in roles:
            return
        value = node.inputs[roles.index(Role.BIAS)]
        factors = [quantized for operand in node.operands()[:2] for quantized in self.behind(operand)[:1]]
        if value and value.stored and value.stored.dtype.name == "int32" and node.facts.quantized_inputs:
            self.of_tensor[value.stored] = self._at(value)
        for bias in self.behind(value):
            if len(factors) == 2 and bias.tensor and bias.tensor.bits == 32:
                bias.factors = factors


def is_one_sided(quantized: Quantized) -> bool:
    """Whether an activation's zero point is its lowest level, so that quantizing it also rectifies it."""
    maker = walks.maker(quantized.value)
    # A product such as GELU's has a small negative side, which training may or may not round away.
    if quantized.tensor or not quantized.quantizer or not quantized.scales or (maker and maker.has(Trait.DIPS)):
        return False
    if not quantized.zero_points:
        return quantized.span is not None and quantized.span[0] == 0
    return quantized.span is not None and quantized.zero_points[0].constant() == quantized.span[0]


def _quantized_inputs(node: Node) -> Iterator[tuple[int, QuantizationSlots]]:
    """A scale that has an outer scale is quantized in its turn. Where it is left out, the outer one takes its place."""
    for index, (scale, zero_point) in node.facts.quantized_inputs.items():
        outer = node.facts.outer_scales.get(scale) if scale is not None else None
        if scale is None or node.input(scale):
            yield index, (scale, zero_point)
            if scale is not None and node.input(outer):
                yield scale, (outer, None)
        elif node.input(outer):
            yield index, (outer, zero_point)


def _attach(quantized: Quantized, node: Node, scale: int | None, zero_point: int | None) -> None:
    for index, found in ((scale, quantized.scales), (zero_point, quantized.zero_points)):
        if index is not None and (value := node.input(index)):
            if stored := origin(value):
                quantized.edges.append((node, index))
                if stored not in found:
                    found.append(stored)
            else:
                quantized.edges += _stored_factors(node, index)
                quantized.computed_scale |= found is quantized.scales


def _stored_factors(node: Node, index: int) -> Iterator[Edge]:
    """Yield where stored tensors enter this input, directly or as the factors of one product."""
    value = node.inputs[index]
    if origin(value):
        yield node, index
    elif value and (product := [*moved_from(value)][-1].producer) and _is_product(product):
        yield from ((product, at) for at, factor in enumerate(product.inputs) if origin(factor))


def _is_product(node: Node) -> bool:
    return node.has(Trait.MULTIPLIES) and not node.facts.as_float


def _is_passed_on(value: Value) -> bool:
    """Whether the node that makes it works on quantized values as they are."""
    node = value.producer
    if not node or value.stored or node.facts.as_float:
        return False
    return node.has(Trait.KEEPS_QUANTIZED) or node.facts.kind is Kind.MOVE


def _passed_on_from(value: Value) -> list[Value]:
    node = value.producer
    if not node or not _is_passed_on(value):
        return []
    return [given for given in node.operands() or node.inputs[:1] if given]


def _is_narrow(stored: Stored) -> bool:
    return stored.bits <= 8 and stored.size > 1 and stored.dtype.kind != "b"
