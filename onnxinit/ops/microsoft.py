"""The operators of `com.microsoft` and its blocked form, from the schemas of ONNX Runtime 1.32."""

from dataclasses import replace

from onnxinit.ops.facts import Operator, Role
from onnxinit.ops.facts import Trait as T
from onnxinit.ops.rows import row
from onnxinit.ops.standard import (
    LAYER,
    MOVE,
    NORM,
    OTHER,
    POINTWISE,
    POOL,
    QLINEAR_CONV,
    QUANTIZERS,
    RECURRENT,
    RESIZED,
    SOURCE,
    SQUASHED,
)  # fmt: skip

_PROJECTED = "input, weights: weight, bias: bias"
_CACHED = f"{_PROJECTED}, mask_index: index, past: state, attention_bias: addend, past_sequence_length: setting"
_SEARCH = "input_ids, max_length: setting, min_length: setting"
_MASKS = "repetition_penalty: setting, vocab_mask: index, prefix_vocab_mask: index, attention_mask: index"
_SEARCHED = dict.fromkeys(("temperature", "top_p", "filter_value", "presence_penalty"), Role.SETTING)


def _unary(name: str, inputs: str, kind: object, *traits: T, **facts: object) -> list[Operator]:
    """An operator between a dequantizer and a quantizer: its input, then two scales, each with its zero point."""
    data, scale, zero, *output = inputs.split(", ")
    coding = {"coded": {data: (scale, zero)}, "codes_output": tuple(output), "as_float": name}
    return row(f"QLinear{name}", kind, inputs, *traits, **coding, **facts)  # type: ignore[arg-type]


def _binary(name: str, role: Role, *traits: T) -> list[Operator]:
    inputs = f"A: {role}, A_scale, A_zero_point, B: {role}, B_scale, B_zero_point, C_scale, C_zero_point"
    coded = {side: (f"{side}_scale", f"{side}_zero_point") for side in "AB"}
    output = ("C_scale", "C_zero_point")
    return row(f"QLinear{name}", POINTWISE, inputs, T.AFFINE, *traits, coded=coded, codes_output=output, as_float=name)


def with_inputs(facts: Operator, count: int) -> Operator:
    """QLinearConcat has three inputs for each tensor that it joins, so its row depends on the node."""
    if facts.name != "QLinearConcat":
        return facts
    roles = (*facts.roles[:2], *(Role.DATA, Role.CODING, Role.CODING) * (count // 3))
    return replace(facts, roles=roles, coded={index: (index + 1, index + 2) for index in range(2, count, 3)})


ROWS = [
    # What the standard has too
    *QUANTIZERS,
    *QLINEAR_CONV,
    *row("ExpandDims", MOVE, "X, axis: setting"),
    *row("GatherND", MOVE, "data, indices: index", T.PICKS),
    *row("Pad", MOVE, "data, pads: setting, value: floor", T.KEEPS_AXES),
    *row("Trilu", MOVE, "X, k: setting"),
    *row("Range", SOURCE, "start: setting, limit: setting, delta: setting"),
    *row("GridSample", OTHER, "X, Grid", *RESIZED),
    *row("Unique", OTHER, "x"),
    # Fused activations, layers and norms
    *row("Gelu QuickGelu", POINTWISE, "X", T.KEEPS_ZERO, T.DIPS),
    *row("FastGelu", POINTWISE, "X, bias: bias", T.KEEPS_ZERO, T.DIPS),
    *row("BiasGelu", POINTWISE, "A, B: bias", T.KEEPS_ZERO, T.DIPS),
    *row("BiasSplitGelu", POINTWISE, "X, bias: bias", T.KEEPS_ZERO),
    *row("BiasAdd", POINTWISE, "X, bias: bias, skip: addend", T.ADDS),
    *row("BiasDropout", POINTWISE, "data, bias: bias, residual: addend, ratio: setting, training_mode: setting"),
    *row("BiasSoftmax", POINTWISE, "data, bias: addend", T.SOFTMAX),
    *row("FusedConv", LAYER, "X, W: weight, B: bias, Z: addend", layout="conv"),
    *row("NhwcFusedConv", LAYER, "X, W: weight, B: bias, Z: addend", layout="conv_last"),
    *row("NhwcConv", LAYER, "X, W: weight, B: bias", layout="conv_all_last"),
    *row("CausalConvWithState", LAYER, "input, weight: weight, bias: bias, past_state: state", layout="depthwise"),
    *row("ConvTransposeWithDynamicPads", LAYER, "X, W: weight, Pads: setting, B: bias", layout="deconv"),
    *row("FusedGemm", LAYER, "A: weight, B: weight, C: bias", layout="matmul",
         attributes={"activation_alpha": Role.SLOPE}),
    *row("FusedMatMul TransposeMatMul", LAYER, "A: weight, B: weight", T.CONTRACTS, layout="matmul"),
    *row("GemmFastGelu", LAYER, "X, W: weight, bias: bias", layout="matmul", linear=False),
    *row("MoE", LAYER,
         "input, router_probs, fc1_experts_weights: weight, fc1_experts_bias: bias, fc2_experts_weights: weight, "
         "fc2_experts_bias: bias, fc3_experts_weights: weight, fc3_experts_bias: bias", layout="rows", linear=False),
    *row("TorchEmbedding", LAYER, "weight: embedding, indices: index, padding_idx: setting", layout="table",
         tables={"indices": "weight"}),
    *row("RelativePositionBias", LAYER, "bias_table: embedding, query_length: setting", layout="table"),
    *row("EmbedLayerNormalization", LAYER,
         "input_ids: index, segment_ids: index, word_embedding: embedding, position_embedding: embedding, "
         "segment_embedding: embedding, gamma: scale, beta: bias, mask: index, position_ids: index",
         layout="table", linear=False, tables={"input_ids": "word_embedding", "segment_ids": "segment_embedding"}),
    *row("GroupNorm", NORM, "X, gamma: scale, beta: bias"),
    *row("SkipGroupNorm", NORM, "X, gamma: scale, beta: bias, skip: addend, bias: bias", T.ADDS),
    *row("SkipLayerNormalization", NORM, "input, skip: addend, gamma: scale, beta: bias, bias: bias", T.ADDS),
    *row("SkipSimplifiedLayerNormalization", NORM, "input, skip: addend, gamma: scale, bias: bias", T.ADDS),
    # Attention and decoding
    *row("Attention DecoderMaskedSelfAttention", LAYER, _CACHED, T.SOFTMAX, layout="matmul", linear=False,
         past=("past",)),
    *row("PackedAttention", LAYER,
         f"{_PROJECTED}, token_offset: index, cumulative_sequence_length: index, attention_bias: addend", T.SOFTMAX,
         layout="matmul", linear=False),
    *row("LongformerAttention", LAYER,
         "input, weight: weight, bias: bias, mask: index, global_weight: weight, global_bias: bias, global: index",
         layout="matmul", linear=False),
    *row("MultiHeadAttention", OTHER,
         "query, key, value, bias: bias, key_padding_mask: index, attention_bias: addend, past_key: state, "
         "past_value: state, past_sequence_length: setting", T.SOFTMAX, past=("past_key", "past_value")),
    *row("DecoderMaskedMultiHeadAttention", OTHER,
         "query, key, value, mask_index: index, attention_bias: addend, past_key: state, past_value: state, "
         "past_sequence_length: setting, beam_width: setting, cache_indirection: index, bias: bias", T.SOFTMAX),
    *row("GroupQueryAttention", OTHER,
         "query, key, value, past_key: state, past_value: state, seqlens_k: index, total_sequence_length: setting, "
         "cos_cache: formula, sin_cache: formula, position_ids: index, attention_bias: addend, head_sink: bias, "
         "k_scale: factor, v_scale: factor, q_norm_weight: scale, k_norm_weight: scale, query_seqlens: index",
         T.SOFTMAX, past=("past_key", "past_value")),
    *row("PagedAttention", OTHER,
         "query, key, value, key_cache: state, value_cache: state, cumulative_sequence_length: index, "
         "past_seqlens: index, block_table: index, cos_cache: formula, sin_cache: formula, slot_mapping: index, "
         "head_sink: bias, q_norm_weight: scale, k_norm_weight: scale, k_scale: factor, v_scale: factor, "
         "attention_metadata: index", T.SOFTMAX),
    *row("RotaryEmbedding MRotaryEmbedding", OTHER,
         "input, position_ids: index, cos_cache: formula, sin_cache: formula"),
    *row("BeamSearch WhisperBeamSearch", OTHER,
         f"{_SEARCH}, num_beams: setting, num_return_sequences: setting, length_penalty: setting, {_MASKS}"),
    *row("GreedySearch", OTHER, f"{_SEARCH}, {_MASKS}"),
    *row("Sampling", OTHER, f"{_SEARCH}, {_MASKS}", attributes=_SEARCHED),
    # Quantized
    *row("QGemm", LAYER,
         "A: weight, a_scale, a_zero_point, B: weight, b_scale, b_zero_point, C: bias, y_scale, y_zero_point",
         layout="matmul", as_float="Gemm", codes_output=("y_scale", "y_zero_point"),
         coded={"A": ("a_scale", "a_zero_point"), "B": ("b_scale", "b_zero_point")}),
    *row("DynamicQuantizeMatMul", LAYER, "A, B: weight, b_scale, b_zero_point, bias: bias", layout="matmul",
         coded={"B": ("b_scale", "b_zero_point")}),
    *row("MatMulIntegerToFloat", LAYER, "A, B: weight, a_scale, b_scale, a_zero_point, b_zero_point, bias: bias",
         layout="matmul", coded={"A": ("a_scale", "a_zero_point"), "B": ("b_scale", "b_zero_point")}),
    *row("MatMulNBits", LAYER, "A, B: weight, scales, zero_points, g_idx: opaque, bias: bias", T.PACKS, layout="nbits",
         coded={"B": ("scales", "zero_points")}),
    *row("GatherBlockQuantized", LAYER, "data: embedding, indices: index, scales, zero_points", T.PACKS,
         layout="table", coded={"data": ("scales", "zero_points")}, tables={"indices": "data"}),
    *row("QAttention", LAYER,
         "input, weight: weight, bias: bias, input_scale, weight_scale, mask_index: index, input_zero_point, "
         "weight_zero_point, past: state", layout="matmul", linear=False, past=("past",),
         coded={side: (f"{side}_scale", f"{side}_zero_point") for side in ("input", "weight")}),
    *row("DynamicQuantizeLSTM", LAYER,
         f"{RECURRENT}, initial_c: state, P: bias, W_scale, W_zero_point, R_scale, R_zero_point", layout="columns",
         linear=False, lengths="sequence_lens", coded={side: (f"{side}_scale", f"{side}_zero_point") for side in "WR"}),
    *row("QEmbedLayerNormalization", LAYER,
         "input_ids: index, segment_ids: index, word_embedding_quant: embedding, position_embedding_quant: embedding, "
         "segment_embedding: embedding, gamma_quant: scale, beta_quant: bias, mask: index, word_embedding_scale, "
         "position_embedding_scale, segment_embedding_scale, gamma_scale, beta_scale, word_embedding_zero_point, "
         "position_embedding_zero_point, segment_embedding_zero_point, gamma_zero_point, beta_zero_point",
         layout="table", linear=False, tables={"input_ids": "word_embedding_quant", "segment_ids": "segment_embedding"},
         coded={"word_embedding_quant": ("word_embedding_scale", "word_embedding_zero_point"),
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
         as_float="Where", codes_output=("z_scale", "z_zero_point"),
         coded={"X": ("x_scale", "x_zero_point"), "Y": ("y_scale", "y_zero_point")}),
    *row("QLinearConcat", OTHER, "Y_scale, Y_zero_point, inputs", T.KEEPS_AXES, T.JOINS, as_float="Concat",
         codes_output=("Y_scale", "Y_zero_point")),
    # Formats that have no fresh value
    *row("MatMulBnb4 MatMulFpQ4 MatMulInteger16 GemmFloat8", OTHER, "A, B: opaque"),
    *row("QMoE", OTHER, "input, router_probs, fc1_experts_weights: opaque"),
    *row("QOrderedMatMul", OTHER, "A, scale_A: opaque"),
    *row("QOrderedAttention", OTHER, "input, scale_input: opaque"),
    *row("EPContext", OTHER, "inputs", attributes={"ep_cache_context": Role.OPAQUE}),
]  # fmt: skip

# What ONNX Runtime's optimizer saves for x86: the channels lie in blocks, which no shape shows.
NCHWC_ROWS = [
    *row("Conv", LAYER, "X, W: weight, B: bias, Sum: addend", layout="conv"),
    *row("MaxPool AveragePool GlobalMaxPool GlobalAveragePool", POOL, "X"),
    *row("ReorderInput ReorderOutput", OTHER, "X"),
    *row("Upsample", OTHER, "X", T.RESAMPLES),
]
