"""A flat copy of a graph that computes in float32: no half precision to overflow, no activation quantized."""

from functools import cache
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxinit.graph.flat import Flattener, names
from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.graph.stored import Array
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.ops.table import LOOKUP
from onnxinit.structure.quantization import Quantization, Quantized, is_one_sided

WIDENED = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype"}
_QUANTIZED_ONLY = {"opset", "channels_last"}
_attribute = cache(helper.make_attribute)


class Lowered(Flattener):
    def __init__(self, graph: Graph, quantization: Quantization) -> None:
        super().__init__(graph)
        self.quantization, self._numbers = quantization, count()
        self._constants: dict[object, TensorProto] = {}

    def fresh(self) -> str:
        return f"onnxinit:{next(self._numbers)}"

    def op(self, into: GraphProto, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        proto = into.node.add(op_type=op, input=inputs, output=[output := output or self.fresh()])
        if attributes:
            proto.attribute.extend(_attribute(*entry) for entry in attributes.items())
        return output

    def constant(self, values: tuple[float | None, ...], dtype: DTypeLike = np.float32) -> str:
        if (values, dtype) not in self._constants:
            self._constants[values, dtype] = numpy_helper.from_array(np.array(values, dtype), self.fresh())
        return self._constants[values, dtype].name

    @np.errstate(over="ignore")  # The source may have exploded.
    def vector(self, values: Array) -> str:
        name = self.fresh()
        self._constants[name] = numpy_helper.from_array(values.astype(np.float32), name)
        return name

    def build(self) -> ModelProto:
        flat = super().build()
        flat.graph.initializer.extend(self._constants.values())
        return flat

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        """Called with each node's real-valued first output. Return the name that its readers get instead."""
        return raw

    def reading(self, node: Node, inputs: list[str], into: GraphProto) -> list[str]:
        """Called with each node's inputs. Return those that it gets instead."""
        return inputs

    def input_of(self, node: Node, slot: int, into: GraphProto) -> str:
        return self._widened(node.input(slot), into)

    def at_zero(self, layer: Node, into: GraphProto) -> str:
        """What a layer makes of an input of zeros."""
        inputs, output = [self._widened(value, into) for value in layer.inputs], self.fresh()
        slot = next(slot for slot, value in enumerate(layer.inputs) if value and not value.static)
        inputs[slot] = self.op(into, "Sub", inputs[slot], inputs[slot])
        self._compute(layer, into, inputs, [output], self._computes_in_float(layer))
        return output

    def _computes_in_float(self, node: Node) -> bool:
        if not node.facts.as_float:
            return False
        quantized = self.quantization.of_value.get(node.output) if node.output and node.facts.quantized_output else None
        return _is_lowered(quantized) if quantized else all(map(self._is_real, node.operands()))

    def rewrites(self, node: Node) -> bool:
        """Whether `computed` may return another name for this node."""
        return False

    def describe(self, value: Value, info: ValueInfoProto) -> None:
        super().describe(value, info)
        if info.type.tensor_type.elem_type in WIDENED or (value.producer and self._is_real(value)):
            info.type.tensor_type.elem_type = TensorProto.FLOAT

    def node(self, node: Node, into: GraphProto) -> None:
        inputs = self.reading(node, [self._widened(value, into) for value in node.inputs], into)
        outputs = names(node.outputs)
        quantized = self.quantization.of_value.get(node.output) if node.output and node.facts.quantized_output else None
        lowered = self._computes_in_float(node)
        fill = node.attribute("value") if node.has(Trait.FILLS) else None
        cast = fill is not None and fill.data_type in WIDENED
        rectified = lowered and quantized is not None and is_one_sided(quantized)
        looked_up = node.facts is LOOKUP and node.output is not None and self._is_real(node.output)
        renamed = node.output and (cast or rectified or looked_up or self.rewrites(node))
        if renamed:
            outputs[0] = self.fresh()
        self._compute(node, into, inputs, outputs, lowered)
        if not node.output:
            return
        real = inputs[0] if node.has(Trait.QUANTIZES) and not lowered else outputs[0]
        if cast:
            real = self.op(into, "Cast", real, to=TensorProto.FLOAT)
        elif looked_up:
            real = self.decoded(into, real, *self.quantization.made_of(node.output)[0].decoders[0])
        real = self.computed(node, real, into)
        if renamed:
            self.op(into, "Relu" if rectified else "Identity", real, output=node.output.name)

    def _compute(self, node: Node, into: GraphProto, inputs: list[str], outputs: list[str], lowered: bool) -> None:
        if lowered:
            proto = self._as_float(node, into, inputs, outputs)
        elif node.has(Trait.CASTS, Trait.CLIPS) and node.output and self._is_real(node.output):  # They acted on codes.
            proto = into.node.add(op_type="Identity", input=inputs[:1], output=outputs)
        else:
            proto = self.copy(node, into, inputs, outputs)
        for attribute in proto.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in WIDENED:
                attribute.i = TensorProto.FLOAT

    def _widened(self, value: Value | None, into: GraphProto) -> str:
        if value and value.stored and value.stored.data_type in WIDENED:
            return self.op(into, "Cast", value.name, to=TensorProto.FLOAT)
        return value.name if value else ""

    def _is_real(self, value: Value) -> bool:
        """Whether these codes have become real values here, as a table's do once their rows are looked up."""
        made = self.quantization.made_of(value)
        return bool(made) and all(_is_lowered(quantized, looked_up=not value.static) for quantized in made)

    def decoded(self, into: GraphProto, name: str, decoder: Node, slot: int) -> str:
        """Dequantize in arithmetic, which has per-channel scales at every opset."""
        value, layout = decoder.inputs[slot], decoder.facts.layout
        by_row = layout == "conv" or (slot and decoder.attribute("transB"))
        trailing = len(value.stored.shape) - 1 if by_row and value and value.stored else 0
        real = self.op(into, "Cast", name, to=TensorProto.FLOAT)
        scale, zero_point = map(decoder.input, decoder.facts.quantized_inputs[slot])

        def aligned(given: Value) -> str:
            part = self.op(into, "Cast", given.name, to=TensorProto.FLOAT)
            return self.op(into, "Reshape", part, self.constant((-1, *[1] * trailing), np.int64)) if trailing else part

        real = self.op(into, "Sub", real, aligned(zero_point)) if zero_point else real
        return self.op(into, "Mul", real, aligned(scale)) if scale else real

    def _as_float(self, node: Node, into: GraphProto, inputs: list[str], outputs: list[str]) -> NodeProto:
        real = []
        for slot, value in enumerate(node.inputs):
            role = node.facts.role(slot)
            if not value or role is Role.CODING:
                continue
            if slot in node.facts.quantized_inputs and not self._is_real(value):
                real.append(self.decoded(into, inputs[slot], node, slot))
            elif role is Role.BIAS:
                unit = self.op(into, "Mul", inputs[1], inputs[4])
                real.append(self.op(into, "Mul", self.op(into, "Cast", inputs[slot], to=TensorProto.FLOAT), unit))
            else:
                real.append(inputs[slot])
        proto = into.node.add(op_type=node.facts.as_float, input=real, output=outputs)
        if node.facts.kind is not Kind.MOVE:
            proto.attribute.extend(entry for name, entry in node.attributes.items() if name not in _QUANTIZED_ONLY)
        return proto


def _is_lowered(quantized: Quantized, looked_up: bool = False) -> bool:
    """Codes stay codes if they are stored or fed, or go to an operator that takes nothing else."""
    computed = quantized.quantizer is not None or (looked_up and quantized.tensor is not None)
    return computed and all(node.facts.as_float for node, _ in quantized.decoders)
