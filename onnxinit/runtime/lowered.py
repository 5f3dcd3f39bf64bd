"""A flat copy of a graph that computes in float32: no half precision to overflow, no activation quantized."""

from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxinit.analysis.codes import Codes, Quantization, is_one_sided
from onnxinit.analysis.flat import Flattener, names
from onnxinit.analysis.graph import Graph, Node, Value
from onnxinit.analysis.operators import Kind, Role

WIDENED = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype"}
_QUANTIZED_ONLY = {"opset", "channels_last"}


class Lowered(Flattener):
    def __init__(self, graph: Graph, quantization: Quantization) -> None:
        super().__init__(graph)
        self.quantization, self._numbers = quantization, count()

    def fresh(self) -> str:
        return f"onnxinit:{next(self._numbers)}"

    def op(self, into: GraphProto, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        into.node.append(helper.make_node(op, inputs, [output := output or self.fresh()], **attributes))
        return output

    def constant(self, into: GraphProto, values: Any, dtype: type = np.float32) -> str:
        return self.op(into, "Constant", value=numpy_helper.from_array(np.asarray(values, dtype)))

    def computed(self, node: Node, raw: str, into: GraphProto) -> str:
        """Called with each node's real-valued first output. Return the name that its readers get instead."""
        return raw

    def rewrites(self, node: Node) -> bool:
        """Whether `computed` may return another name for this node."""
        return False

    def describe(self, value: Value, info: ValueInfoProto) -> None:
        super().describe(value, info)
        if info.type.tensor_type.elem_type in WIDENED or (value.producer and self._is_real(value)):
            info.type.tensor_type.elem_type = TensorProto.FLOAT

    def node(self, node: Node, into: GraphProto) -> None:
        inputs, outputs = [self._widened(value, into) for value in node.inputs], names(node.outputs)
        codes = self.quantization.codes.get(node.output) if node.output and node.facts.codes_output else None
        lowered = bool(node.facts.as_float) and (
            _is_lowered(codes) if codes else all(map(self._is_real, node.operands()))
        )
        fill = node.attribute("value") if node.op == "ConstantOfShape" else None
        cast = fill is not None and fill.data_type in WIDENED
        rectified = lowered and codes is not None and is_one_sided(codes)
        renamed = bool(node.output) and (cast or rectified or self.rewrites(node))
        if renamed:
            outputs[0] = self.fresh()
        proto = self._as_float(node, into, inputs, outputs) if lowered else self.copy(node, into, inputs, outputs)
        for attribute in proto.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in WIDENED:
                attribute.i = TensorProto.FLOAT
        if node.output:
            raw = self.op(into, "Cast", outputs[0], to=TensorProto.FLOAT) if cast else outputs[0]
            real = self.computed(node, inputs[0] if node.op == "QuantizeLinear" and not lowered else raw, into)
            if renamed:
                self.op(into, "Relu" if rectified else "Identity", real, output=node.output.name)

    def _widened(self, value: Value | None, into: GraphProto) -> str:
        if value and value.stored and value.stored.data_type in WIDENED:
            return self.op(into, "Cast", value.name, to=TensorProto.FLOAT)
        return value.name if value else ""

    def _is_real(self, value: Value) -> bool:
        """Whether these codes have become real values here."""
        made = self.quantization.made_of(value)
        return bool(made) and all(map(_is_lowered, made))

    def _as_float(self, node: Node, into: GraphProto, inputs: list[str], outputs: list[str]) -> NodeProto:
        real = []
        for slot, value in enumerate(node.inputs):
            role = node.facts.role(slot)
            if not value or role is Role.CODING:
                continue
            if slot in node.facts.coded and not self._is_real(value):
                scale, point = node.facts.coded[slot]
                rank = len(value.stored.shape) if value.stored else 0
                along_rows = role is Role.WEIGHT and (node.facts.layout == "conv" or node.attribute("transB"))
                shape = self.constant(into, [-1] + [1] * (rank - 1) * bool(along_rows), np.int64)
                codes = self.op(into, "Cast", inputs[slot], to=TensorProto.FLOAT)
                if node.input(point):
                    zero = self.op(into, "Cast", inputs[point], to=TensorProto.FLOAT)
                    codes = self.op(into, "Sub", codes, self.op(into, "Reshape", zero, shape))
                real.append(self.op(into, "Mul", codes, self.op(into, "Reshape", inputs[scale or 0], shape)))
            elif role is Role.BIAS and node.facts.kind is Kind.LAYER:
                unit = self.op(into, "Mul", inputs[1], inputs[4])
                real.append(self.op(into, "Mul", self.op(into, "Cast", inputs[slot], to=TensorProto.FLOAT), unit))
            else:
                real.append(inputs[slot])
        proto = into.node.add(op_type=node.facts.as_float, input=real, output=outputs)
        if node.facts.kind is not Kind.MOVE:
            proto.attribute.extend(entry for name, entry in node.attributes.items() if name not in _QUANTIZED_ONLY)
        return proto


def _is_lowered(codes: Codes) -> bool:
    """Codes stay codes if they are stored or fed, or go to an operator that takes nothing else."""
    return codes.quantizer is not None and all(node.facts.as_float for node, _ in codes.decoders)
