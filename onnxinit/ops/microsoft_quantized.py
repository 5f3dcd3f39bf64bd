"""The quantized operators of `com.microsoft`, from the schemas of ONNX Runtime 1.32."""

from onnxinit.ops.facts import Operator, Role
from onnxinit.ops.facts import Trait as T
from onnxinit.ops.rows import row
from onnxinit.ops.standard import LAYER, NORM, OTHER, POINTWISE, POOL, QLINEAR_CONV, QUANTIZERS, RECURRENT, SQUASHED

_EXPERTS = ("fc1", "fc2", "fc3")


def _projections(*names: str) -> str:
    return ", ".join(f"{name}_B: weight, {name}_scales, {name}_bias: bias" for name in names)


def _unary(name: str, inputs: str, kind: object, *traits: T, **facts: object) -> list[Operator]:
    """An operator between a dequantizer and a quantizer: its input, then two scales, each with its zero point."""
    data, scale, zero, *output = inputs.split(", ")
    coding = {"quantized": {data: (scale, zero)}, "quantized_output": tuple(output), "as_float": name}
    return row(f"QLinear{name}", kind, inputs, *traits, **coding, **facts)  # type: ignore[arg-type]


def _binary(name: str, role: Role, *traits: T) -> list[Operator]:
    inputs = f"A: {role}, A_scale, A_zero_point, B: {role}, B_scale, B_zero_point, C_scale, C_zero_point"
    quantized = {side: (f"{side}_scale", f"{side}_zero_point") for side in "AB"}
    output = ("C_scale", "C_zero_point")
    return row(
        f"QLinear{name}",
        POINTWISE,
        inputs,
        T.AFFINE,
        *traits,
        quantized=quantized,
        quantized_output=output,
        as_float=name,
    )


def with_inputs(facts: Operator, count: int) -> Operator:
    """QLinearConcat has three inputs for each tensor that it joins, so its row depends on the node."""
    if facts.name != "QLinearConcat":
        return facts
    roles = (*facts.roles[:2], *(Role.DATA, Role.CODING, Role.CODING) * (count // 3))
    slots = {index: (index + 1, index + 2) for index in range(2, count, 3)}
    return facts._replace(roles=roles, quantized_inputs=slots)


ROWS = [
    *QUANTIZERS,
    *QLINEAR_CONV,
    # Eight bits and more
    *row("QGemm", LAYER,
         "A: weight, a_scale, a_zero_point, B: weight, b_scale, b_zero_point, C: bias, y_scale, y_zero_point",
         layout="matmul", as_float="Gemm", quantized_output=("y_scale", "y_zero_point"),
         quantized={"A": ("a_scale", "a_zero_point"), "B": ("b_scale", "b_zero_point")}),
    *row("DynamicQuantizeMatMul", LAYER, "A, B: weight, b_scale, b_zero_point, bias: bias", layout="matmul",
         variant_of="MatMul", quantized={"B": ("b_scale", "b_zero_point")}),
    *row("MatMulIntegerToFloat", LAYER, "A, B: weight, a_scale, b_scale, a_zero_point, b_zero_point, bias: bias",
         layout="matmul", variant_of="MatMul",
         quantized={"A": ("a_scale", "a_zero_point"), "B": ("b_scale", "b_zero_point")}),
    *row("MatMulInteger16", LAYER, "A: weight, B: weight", layout="matmul", variant_of="MatMul",
         quantized={"A": (None, None), "B": (None, None)}),
    *row("MulInteger", OTHER, "A: factor, A_zero_point: setting, B: factor, B_zero_point: setting"),
    *row("ReduceSumInteger", OTHER, "data", T.REDUCES),
    *row("QAttention", LAYER,
         "input, weight: weight, bias: bias, input_scale, weight_scale, mask_index: index, input_zero_point, "
         "weight_zero_point, past: state", layout="matmul", linear=False, past=("past",), variant_of="Attention",
         projects="weight", quantized={side: (f"{side}_scale", f"{side}_zero_point") for side in ("input", "weight")}),
    *row("DynamicQuantizeLSTM", LAYER,
         f"{RECURRENT}, initial_c: state, P: bias, W_scale, W_zero_point, R_scale, R_zero_point", T.FORGETS,
         layout="columns", linear=False, projects="W", variant_of="LSTM",
         quantized={side: (f"{side}_scale", f"{side}_zero_point") for side in "WR"}),
    *row("QEmbedLayerNormalization", LAYER,
         "input_ids: index, segment_ids: index, word_embedding_quant: embedding, position_embedding_quant: embedding, "
         "segment_embedding: embedding, gamma_quant: scale, beta_quant: bias, mask: index, word_embedding_scale, "
         "position_embedding_scale, segment_embedding_scale, gamma_scale, beta_scale, word_embedding_zero_point, "
         "position_embedding_zero_point, segment_embedding_zero_point, gamma_zero_point, beta_zero_point",
         layout="table", linear=False, tables={"input_ids": "word_embedding_quant", "segment_ids": "segment_embedding"},
         variant_of="Gather",
         quantized={"word_embedding_quant": ("word_embedding_scale", "word_embedding_zero_point"),
                "position_embedding_quant": ("position_embedding_scale", "position_embedding_zero_point"),
                "segment_embedding": ("segment_embedding_scale", "segment_embedding_zero_point"),
                "gamma_quant": ("gamma_scale", "gamma_zero_point"), "beta_quant": ("beta_scale", "beta_zero_point")}),
    *_binary("Add", Role.ADDEND, T.ADDS),
    *_binary("Mul", Role.FACTOR, T.MULTIPLIES, T.DIPS),
    *_unary("Sigmoid", "X, X_scale, X_zero_point, Y_scale, Y_zero_point", POINTWISE, T.GATES, bound=SQUASHED),
    *_unary("LeakyRelu", "X, X_scale, X_zero_point, Y_scale, Y_zero_point", POINTWISE, T.LEAKS, T.KEEPS_ZERO,
            attributes={"alpha": Role.SLOPE}),
    *_unary("Softmax", "X, X_scale, x_zero_point, y_scale, y_zero_point", POINTWISE, T.SOFTMAX, bound=1),
    *_unary("AveragePool", "X, x_scale, x_zero_point, y_scale, y_zero_point", POOL),
    *_unary("GlobalAveragePool", "X, x_scale, x_zero_point, y_scale, y_zero_point", POOL),
    *_unary("ReduceMean", "data, data_scale, data_zero_point, reduced_scale, reduced_zero_point", OTHER, T.REDUCES),
    *row("QLinearWhere", OTHER,
         "condition: index, X, x_scale, x_zero_point, Y, y_scale, y_zero_point, z_scale, z_zero_point", T.KEEPS_AXES,
         as_float="Where", quantized_output=("z_scale", "z_zero_point"),
         quantized={"X": ("x_scale", "x_zero_point"), "Y": ("y_scale", "y_zero_point")}),
    *row("QLinearConcat", OTHER, "Y_scale, Y_zero_point, inputs", T.KEEPS_AXES, T.JOINS, as_float="Concat",
         quantized_output=("Y_scale", "Y_zero_point")),
    # Weights in blocks
    *row("MatMulNBits", LAYER, "A, B: weight, scales, zero_points, g_idx: groups, bias: bias", layout="blocks",
         packing="integers", variant_of="MatMul", quantized={"B": ("scales", "zero_points")}),
    *row("MatMulNBitsMlp", LAYER, f"A, skip: addend, norm_scale: scale, {_projections('gate', 'up')}",
         layout="blocks", linear=False, packing="integers", variant_of="MatMul",
         quantized={f"{name}_B": (f"{name}_scales", None) for name in ("gate", "up")}),
    *row("MatMulNBitsQkv", LAYER, f"A, skip: addend, norm_scale: scale, {_projections(*'qkv')}", layout="blocks",
         linear=False, packing="integers", variant_of="MatMul",
         quantized={f"{name}_B": (f"{name}_scales", None) for name in "qkv"}),
    *row("MatMulNBitsQLoRA", LAYER,
         "X, W: weight, scales, lora_A: weight, lora_A_scales, lora_B: weight, lora_B_scales",
         layout="blocks", linear=False, packing="integers", variant_of="MatMul",
         quantized={"W": ("scales", None), "lora_A": ("lora_A_scales", None), "lora_B": ("lora_B_scales", None)}),
    *row("GatherBlockQuantized", LAYER, "data: embedding, indices: index, scales, zero_points", layout="table",
         packing="integers", variant_of="Gather", quantized={"data": ("scales", "zero_points")},
         tables={"indices": "data"}),
    *row("MatMulBnb4", LAYER, "A, B: weight, absmax", layout="flat", packing="bitsandbytes", variant_of="MatMul",
         quantized={"B": ("absmax", None)}),
    *row("QMoE", LAYER,
         "input, router_probs, "
         + "".join(f"{fc}_experts_weights: weight, {fc}_scales, {fc}_experts_bias: bias, " for fc in _EXPERTS)
         + "fc1_zero_points, fc2_zero_points, fc3_zero_points, router_weights, fc1_global_scale, fc2_global_scale, "
         "fc1_act_scale: step, fc2_act_scale: step, fc1_act_block_scale: scale, fc2_act_block_scale: scale",
         layout="experts", linear=False, packing="experts", variant_of="MoE",
         projects="fc1_experts_weights fc3_experts_weights",
         quantized={f"{fc}_experts_weights": (f"{fc}_scales", f"{fc}_zero_points") for fc in _EXPERTS},
         outer_scales={f"{fc}_scales": f"{fc}_global_scale" for fc in _EXPERTS[:2]}),
    # Float8 and float4
    *row("GemmFloat8", LAYER, "A: weight, B: weight, C: bias, scaleA, scaleB, scaleY: factor", layout="matmul",
         variant_of="Gemm", quantized={"A": ("scaleA", None), "B": ("scaleB", None)}),
    *row("MatMulBlockQuantizedFp8Weight", LAYER, "A, B: weight, b_scale, a_scale: step, bias: bias", layout="blocks",
         variant_of="MatMul", quantized={"B": ("b_scale", None)}),
    *row("MatMulBlockQuantizedFp4Weight", LAYER,
         "A, B: weight, weight_scale, weight_scale_2, input_scale: step, bias: bias", layout="blocks", packing="nvfp4",
         variant_of="MatMul", quantized={"B": ("weight_scale", None)}, outer_scales={"weight_scale": "weight_scale_2"}),
    # int8 in cuBLASLt's tiled orders, which independent values do not mind
    *row("QuantizeWithOrder DequantizeWithOrder", OTHER, "input, scale_input: step"),
    *row("QOrderedGelu", POINTWISE, "X, scale_X: step, scale_Y: step"),
    *row("QOrderedLayerNormalization", NORM, "X, scale_X: step, scale: scale, B: bias, scale_Y: step",
         variant_of="LayerNormalization"),
    *row("QOrderedMatMul", LAYER, "A, scale_A: step, B: weight, scale_B, scale_Y: step, bias: bias, C, scale_C: step",
         layout="inner", linear=False, variant_of="MatMul", quantized={"B": ("scale_B", None)}),
    *row("QOrderedAttention", LAYER,
         "input, scale_input: step, scale_Q_gemm: step, scale_K_gemm: step, scale_V_gemm: step, Q_weight: weight, "
         "K_weight: weight, V_weight: weight, scale_Q_weight, scale_K_weight, scale_V_weight, Q_bias: bias, "
         "K_bias: bias, V_bias: bias, scale_QKT_gemm: step, scale_QKT_softmax: step, scale_values_gemm: step, "
         "mask_index: index, past: state, attention_bias: addend", layout="inner", linear=False, variant_of="Attention",
         quantized={f"{side}_weight": (f"scale_{side}_weight", None) for side in "QKV"}),
    *row("QOrderedLongformerAttention", LAYER,
         "input, scale_input: step, weight: weight, scale_weight, bias: bias, scale_bias: step, scale_qkv_gemm: step, "
         "mask: index, global_weight: weight, scale_global_weight, global_bias: bias, scale_global_gemm: step, "
         "global: index, scale_output: step", layout="inner", linear=False, variant_of="Attention",
         quantized={name: (f"scale_{name}", None) for name in ("weight", "global_weight")}),
    # Blobs that mix quantized values with their scales have no fresh value.
    *row("QuantizeBFP", OTHER, "x"),
    *row("DequantizeBFP", OTHER, "x: opaque, shape: setting, strides: setting"),
    *row("MatMulFpQ4", OTHER, "A, B: opaque, B_shape: setting"),
    *row("MatMulPacked", OTHER, "A, B: opaque, global_scale: opaque"),
    *row("GatherPacked", OTHER, "data: opaque, indices: index"),
    *row("MoEPacked", OTHER, "input, router_probs, gate_experts_weights: opaque"),
]  # fmt: skip
