"""The plain and fused operators of `com.microsoft`, from the schemas of ONNX Runtime 1.32."""

from onnxinit.ops.facts import Role
from onnxinit.ops.facts import Trait as T
from onnxinit.ops.rows import row
from onnxinit.ops.standard import GENERATOR, LAYER, MOVE, NORM, OTHER, POINTWISE, POOL, RECURRENT, RESIZED, SAME

_HASHED = "input_ids, multipliers: setting, vocab_sizes: setting"
_PAST_IDS = "past_ids: index, head_offsets: setting, eos_token_id: setting, segment_ids: index"

ROWS = [
    # Moving and plain computing
    *row("ExpandDims", MOVE, "X, axis: setting"),
    *row("GatherND", MOVE, "data, indices: index", T.PICKS),
    *row("Pad", MOVE, "data, pads: setting, value: floor", T.KEEPS_AXES),
    *row("Trilu", MOVE, "X, k: setting"),
    *row("SampleOp", MOVE, "X", *SAME),
    *row("BitmaskDropout", MOVE, "data, ratio: setting, training_mode: setting", *SAME),
    *row("UnfoldTensor", MOVE, "input"),
    *row("RemovePadding", MOVE, "input, sequence_token_count: index"),
    *row("RestorePadding", MOVE, "input, token_offset: index"),
    *row("Range", GENERATOR, "start: setting, limit: setting, delta: setting"),
    *row("GridSample", OTHER, "X, Grid", *RESIZED),
    *row("CropAndResize", OTHER, "X, rois: state, batch_indices: index, crop_size: setting", *RESIZED),
    *row("MaxpoolWithMask", POOL, "X, M: index"),
    *row("NhwcMaxPool", POOL, "x", T.KEEPS_QUANTIZED),
    *row("Unique", OTHER, "x", T.SELECTS),
    *row("Inverse Irfft Rfft MurmurHash3", OTHER, "X"),
    *row("Tokenizer", OTHER, "X", T.SELECTS),
    *row("DynamicTimeWarping IsAllFinite", OTHER, "input"),
    *row("CDist ComplexMul ComplexMulConj", OTHER, "A, B"),
    *row("NGramHashMapping", OTHER, f"{_HASHED}, {_PAST_IDS}"),
    *row("VarlenNGramHashMapping", OTHER,
         f"{_HASHED}, cumulative_sequence_length: index, {_PAST_IDS}, past_segment_ids: index, capture_count: index"),
    # Activations and gates
    *row("Gelu QuickGelu", POINTWISE, "X", T.KEEPS_ZERO, T.DIPS),
    *row("ScaledSiLU", POINTWISE, "X, scale: factor", T.KEEPS_ZERO, T.DIPS),
    *row("SwiGLU", OTHER, "gate, up", T.KEEPS_AXES),
    *row("FastGelu", POINTWISE, "X, bias: bias", T.KEEPS_ZERO, T.DIPS),
    *row("BiasGelu", POINTWISE, "A, B: bias", T.KEEPS_ZERO, T.DIPS),
    *row("BiasSplitGelu", POINTWISE, "X, bias: bias", T.KEEPS_ZERO),
    *row("BiasAdd", POINTWISE, "X, bias: bias, skip: addend", T.ADDS),
    *row("BiasDropout BitmaskBiasDropout", POINTWISE,
         "data, bias: bias, residual: addend, ratio: setting, training_mode: setting"),
    *row("BiasSoftmax", POINTWISE, "data, bias: addend", T.SOFTMAX),
    *row("GatedAdd", LAYER, "X, Y, gate, gate_weight: weight", layout="inner", linear=False),
    *row("EngramGate", OTHER,
         "key, query, value, key_norm_scale: scale, query_norm_scale: scale, conv_norm_scale: scale"),
    *row("HyperConnectionPreMix", OTHER, "streams, pre_mix: factor"),
    *row("HyperConnectionPostMix", OTHER, "streams, block_output, post_mix: factor, stream_mix"),
    *row("HyperConnectionLowRankMix", LAYER,
         "streams, norm_scale: scale, down_weight: weight, up_weight: weight, inject_weight: weight, "
         "prev_block_output, prev_post_gate", layout="inner", linear=False),
    # Layers
    *row("FusedConv", LAYER, "X, W: weight, B: bias, Z: addend", layout="conv", projects="W", variant_of="Conv"),
    *row("NhwcFusedConv", LAYER, "X, W: weight, B: bias, Z: addend", layout="conv_last", projects="W",
         variant_of="Conv"),
    *row("NhwcConv", LAYER, "X, W: weight, B: bias", layout="conv_all_last", variant_of="Conv"),
    *row("CausalConvWithState", LAYER, "input, weight: weight, bias: bias, past_state: state", layout="depthwise",
         projects="weight", variant_of="Conv"),
    *row("VarlenCausalConvWithState", LAYER,
         "input, weight: weight, cumulative_sequence_length: index, bias: bias, initial_state: state, "
         "capture_count: index", layout="depthwise_last", projects="weight", variant_of="Conv"),
    *row("ConvTransposeWithDynamicPads", LAYER, "X, W: weight, Pads: setting, B: bias", layout="deconv",
         variant_of="ConvTranspose"),
    *row("FusedGemm", LAYER, "A: weight, B: weight, C: bias", layout="matmul", projects="B", variant_of="Gemm",
         attributes={"activation_alpha": Role.SLOPE}),
    *row("FusedMatMul TransposeMatMul SparseToDenseMatMul", LAYER, "A: weight, B: weight", T.CONTRACTS,
         layout="matmul", variant_of="MatMul"),
    *row("FusedMatMulActivation", LAYER, "A: weight, B: weight", layout="matmul", variant_of="MatMul"),
    *row("GemmFastGelu", LAYER, "X, W: weight, bias: bias", layout="matmul", linear=False, projects="W",
         variant_of="MatMul"),
    *row("RouterGateUpProj", LAYER, "X, W: weight", layout="inner", linear=False, projects="W", variant_of="MatMul"),
    *row("MoEGroupRouter", OTHER, "logits, expert_bias: bias"),
    *row("MoE", LAYER,
         "input, router_probs, fc1_experts_weights: weight, fc1_experts_bias: bias, fc2_experts_weights: weight, "
         "fc2_experts_bias: bias, fc3_experts_weights: weight, fc3_experts_bias: bias", layout="experts",
         linear=False, projects="fc1_experts_weights fc3_experts_weights"),
    *row("AttnLSTM", LAYER,
         f"{RECURRENT}, initial_c: state, P: bias, QW: weight, MW: weight, V: weight, M, memory_seq_lens: index, "
         "AW: weight", T.FORGETS, layout="attending_rows", linear=False, projects="W", variant_of="LSTM"),
    *row("TorchEmbedding", LAYER,
         "weight: embedding, indices: index, padding_idx: setting, scale_grad_by_freq: setting", layout="table",
         tables={"indices": "weight"}, variant_of="Gather"),
    *row("WordConvEmbedding", LAYER, "Sequence: index, W: weight, B: bias, C: embedding", layout="words",
         linear=False, tables={"Sequence": "C"}),
    *row("EmbedLayerNormalization", LAYER,
         "input_ids: index, segment_ids: index, word_embedding: embedding, position_embedding: embedding, "
         "segment_embedding: embedding, gamma: scale, beta: bias, mask: index, position_ids: index", layout="table",
         linear=False, tables={"input_ids": "word_embedding", "segment_ids": "segment_embedding"}, variant_of="Gather"),
    # Norms
    *row("GroupNorm", NORM, "X, gamma: scale, beta: bias", variant_of="GroupNormalization"),
    *row("SkipGroupNorm", NORM, "X, gamma: scale, beta: bias, skip: addend, bias: bias", T.ADDS,
         variant_of="GroupNormalization"),
    *row("SkipLayerNormalization", NORM, "input, skip: addend, gamma: scale, beta: bias, bias: bias", T.ADDS,
         variant_of="LayerNormalization"),
    *row("SkipSimplifiedLayerNormalization", NORM, "input, skip: addend, gamma: scale, bias: bias", T.ADDS,
         variant_of="SimplifiedLayerNormalization"),
    *row("BranchwiseRMSNorm", NORM, "X, scale: scale", variant_of="RMSNormalization"),
    *row("GatedRMSNorm", NORM, "X, scale: scale, gate", variant_of="RMSNormalization"),
    *row("RMSNormRotary", NORM,
         "X, scale: scale, position_ids: index, cosine: formula, sine: formula, prefill_numerics: setting",
         variant_of="RMSNormalization"),
    # Compiled models
    *row("EPContext", OTHER, "inputs", attributes={"ep_cache_context": Role.OPAQUE}),
    *row("Snpe", OTHER, "inputs", attributes={"DLC": Role.OPAQUE}),
]  # fmt: skip
