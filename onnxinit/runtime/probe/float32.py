"""A probe graph that computes in float32: it has no half precision to overflow, and no activation is quantized."""

from collections.abc import Iterable

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto

from onnxinit.graph.nodes import Node, Value
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.ops.table import LOOKUP
from onnxinit.runtime.probe.graph import ProbeGraph, Tap
from onnxinit.runtime.probe.tensor import Tensor
from onnxinit.structure.context import Context
from onnxinit.structure.quantization import Quantized, is_one_sided

OTHER_FLOATS = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype"}
_QUANTIZED_ONLY_ATTRIBUTES = {"opset", "channels_last"}
_INPUT_SCALE, _WEIGHT_SCALE = 1, 4  # among the inputs of QLinearConv and its relatives


class Float32Graph(ProbeGraph):
    def __init__(self, context: Context, taps: Iterable[Tap]) -> None:
        super().__init__(context, taps)
        self.quantization = context.quantization

    def describe(self, value: Value, info: ValueInfoProto) -> None:
        super().describe(value, info)
        if info.type.tensor_type.elem_type in OTHER_FLOATS or (value.producer and self._is_dequantized(value)):
            info.type.tensor_type.elem_type = TensorProto.FLOAT

    def node(self, node: Node, into: GraphProto) -> None:
        super().node(node, into)
        quantized = self._quantized_output(node)
        if node.output and quantized and is_one_sided(quantized) and self._computes_in_float(node):
            # Quantizing it would have cut off its negative values.
            self.renamed[node.output] = self.tensor(self.name_of(node.output)).relu().name

    def read(self, value: Value) -> str:
        name = self.name_of(value)
        if value.stored and value.stored.data_type in OTHER_FLOATS:
            return self.tensor(name).cast(TensorProto.FLOAT).name
        return name

    def write(self, node: Node, inputs: list[str], outputs: list[str]) -> NodeProto:
        if self._computes_in_float(node):
            proto = self._write_float_operator(node, inputs, outputs)
        elif node.has(Trait.CASTS, Trait.CLIPS) and node.output and self._is_dequantized(node.output):
            # It acted on the integers.
            proto = self.builder.graph.node.add(op_type="Identity", input=inputs[:1], output=outputs)
        else:
            proto = super().write(node, inputs, outputs)
        for attribute in proto.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in OTHER_FLOATS:
                attribute.i = TensorProto.FLOAT
        return proto

    def convert_output(self, node: Node) -> None:
        value = node.output
        if not value:
            return
        fill = node.attribute("value") if node.has(Trait.FILLS) else None
        if fill is not None and fill.data_type in OTHER_FLOATS:
            self.renamed[value] = self.tensor(value.name).cast(TensorProto.FLOAT).name
        elif node.facts is LOOKUP and self._is_dequantized(value):
            decoder, slot = self.quantization.made_of(value)[0].decoders[0]
            self.renamed[value] = dequantize(self.tensor(value.name), decoder, slot).name

    def shown(self, value: Value, node: Node, inputs: list[str]) -> str:
        """A tap sees real values, so at a quantizer that has to stay it sees the input."""
        if node.has(Trait.QUANTIZES) and value is node.output and not self._computes_in_float(node):
            return inputs[0]
        return self.read(value)

    def _quantized_output(self, node: Node) -> Quantized | None:
        if node.output and node.facts.quantized_output:
            return self.quantization.of_value.get(node.output)
        return None

    def _computes_in_float(self, node: Node) -> bool:
        """Whether it is a quantized operator that the plain one replaces."""
        if not node.facts.as_float:
            return False
        if quantized := self._quantized_output(node):
            return _can_be_float(quantized)
        return all(map(self._is_dequantized, node.operands()))

    def _is_dequantized(self, value: Value) -> bool:
        """Whether a quantized value has real values here, as a table has once its rows are looked up."""
        made_of = self.quantization.made_of(value)
        return bool(made_of) and all(_can_be_float(each, is_looked_up=not value.static) for each in made_of)

    def _write_float_operator(self, node: Node, inputs: list[str], outputs: list[str]) -> NodeProto:
        real_inputs = []
        for slot, value in enumerate(node.inputs):
            role = node.facts.role(slot)
            is_bit_width = role is Role.SETTING and node.has(Trait.QUANTIZES)
            if not value or role is Role.CODING or is_bit_width:
                continue
            tensor = self.tensor(inputs[slot])
            if slot in node.facts.quantized_inputs and not self._is_dequantized(value):
                tensor = dequantize(tensor, node, slot)
            elif role is Role.BIAS:
                unit = self.tensor(inputs[_INPUT_SCALE]) * self.tensor(inputs[_WEIGHT_SCALE])
                tensor = tensor.cast(TensorProto.FLOAT) * unit
            real_inputs.append(tensor.name)
        proto = self.builder.graph.node.add(op_type=node.facts.as_float, input=real_inputs, output=outputs)
        if node.facts.kind is not Kind.MOVE:
            for name, attribute in node.attributes.items():
                if name not in _QUANTIZED_ONLY_ATTRIBUTES:
                    proto.attribute.append(attribute)
        return proto


def dequantize(tensor: Tensor, decoder: Node, slot: int) -> Tensor:
    """Do what the node does with this input, but in arithmetic, which has per-channel scales at every opset."""
    value = decoder.inputs[slot]
    has_scale_per_row = decoder.facts.layout == "conv" or (slot > 0 and decoder.attribute("transB"))
    trailing_axes = len(value.stored.shape) - 1 if has_scale_per_row and value and value.stored else 0

    def aligned(parameter: Value) -> Tensor:
        floats = Tensor(parameter.name, tensor.builder).cast(TensorProto.FLOAT)
        return floats.reshape(-1, *[1] * trailing_axes) if trailing_axes else floats

    scale, zero_point = map(decoder.input, decoder.facts.quantized_inputs[slot])
    real = tensor.cast(TensorProto.FLOAT)
    if zero_point:
        real = real - aligned(zero_point)
    if scale:
        real = real * aligned(scale)
    return real


def _can_be_float(quantized: Quantized, is_looked_up: bool = False) -> bool:
    """It stays quantized if it is stored or an input, or goes to an operator that takes nothing else."""
    is_computed = quantized.quantizer is not None or (is_looked_up and quantized.tensor is not None)
    return is_computed and all(node.facts.as_float for node, _ in quantized.decoders)
