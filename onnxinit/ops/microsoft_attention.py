"""Attention, its positions and caches, and decoding in `com.microsoft`, from the schemas of ONNX Runtime 1.32."""

from onnxinit.ops.facts import Role
from onnxinit.ops.facts import Trait as T
from onnxinit.ops.rows import row
from onnxinit.ops.standard import LAYER, OTHER

_PROJECTED = "input, weights: weight, bias: bias"
_CACHED = f"{_PROJECTED}, mask_index: index, past: state, attention_bias: addend, past_sequence_length: setting"
_PACKED = "token_offset: index, cumulative_sequence_length: index, attention_bias: addend"
_WITH_PAST = "query, key, value, past_key: state, past_value: state"
_PAGED = (
    "query, key, value, key_cache: state, value_cache: state, cumulative_sequence_length: index, past_seqlens: index, "
    "block_table: index"
)
_ROTARY = "cos_cache: formula, sin_cache: formula"
_NORMS = "q_norm_weight: scale, k_norm_weight: scale"
_SELECTED = "selected_indices: index, selected_counts: index"
_INDEXER = f"query, key, query_norm_weight: scale, key_norm_weight: scale, {_ROTARY}"
_SEARCH = "input_ids, max_length: setting, min_length: setting"
_MASKS = "repetition_penalty: setting, vocab_mask: index, prefix_vocab_mask: index, attention_mask: index"
_BEAMS = (
    f"{_SEARCH}, num_beams: setting, num_return_sequences: setting, length_penalty: setting, {_MASKS}, "
    "decoder_input_ids: setting, logits_processor: setting"
)
_SEARCHED = dict.fromkeys(("temperature", "top_p", "filter_value", "presence_penalty"), Role.SETTING)
_PAST, _PAGES = ("past_key", "past_value"), ("key_cache", "value_cache")

ROWS = [
    # With weights of their own
    *row("Attention", LAYER, _CACHED, T.SOFTMAX, layout="matmul", linear=False, projects="weights", past=("past",)),
    *row("DecoderMaskedSelfAttention", LAYER, f"{_CACHED}, beam_width: setting, cache_indirection: index", T.SOFTMAX,
         layout="matmul", linear=False, projects="weights", past=("past",), variant_of="Attention"),
    *row("PackedAttention", LAYER, f"{_PROJECTED}, {_PACKED}", T.SOFTMAX, layout="matmul", linear=False,
         projects="weights", variant_of="Attention"),
    *row("LongformerAttention", LAYER,
         "input, weight: weight, bias: bias, mask: index, global_weight: weight, global_bias: bias, global: index",
         layout="matmul", linear=False, projects="weight global_weight", variant_of="Attention"),
    *row("DecoderAttention", LAYER,
         "query, key, q_weight: weight, kv_weight: weight, bias: bias, key_padding_mask: index, key_cache: state, "
         "value_cache: state, static_kv: setting, use_past: setting, has_layer_state: setting, "
         "has_key_padding_mask: setting", T.SOFTMAX, layout="inner", linear=False, variant_of="Attention"),
    # On projected queries, keys and values
    *row("MultiHeadAttention", OTHER,
         "query, key, value, bias: bias, key_padding_mask: index, attention_bias: addend, past_key: state, "
         "past_value: state, past_sequence_length: setting, cache_indirection: index", T.SOFTMAX, past=_PAST),
    *row("PackedMultiHeadAttention", OTHER, f"query, key, value, bias: bias, {_PACKED}", T.SOFTMAX),
    *row("DecoderMaskedMultiHeadAttention", OTHER,
         "query, key, value, mask_index: index, attention_bias: addend, past_key: state, past_value: state, "
         "past_sequence_length: setting, beam_width: setting, cache_indirection: index, bias: bias", T.SOFTMAX),
    *row("GroupQueryAttention", OTHER,
         f"{_WITH_PAST}, seqlens_k: index, total_sequence_length: setting, {_ROTARY}, position_ids: index, "
         f"attention_bias: addend, head_sink: bias, k_scale: step, v_scale: step, {_NORMS}, query_seqlens: index",
         T.SOFTMAX, past=_PAST),
    *row("SparseAttention", OTHER,
         f"{_WITH_PAST}, block_row_indices: setting, block_col_indices: setting, total_sequence_length: setting, "
         f"key_total_sequence_lengths: index, {_ROTARY}", T.SOFTMAX, past=_PAST),
    *row("DynamicSparseAttention", OTHER,
         f"{_WITH_PAST}, auxiliary_key, auxiliary_value, {_SELECTED}, seqlens_k: index, "
         f"total_sequence_length: setting, {_ROTARY}, position_ids: index, {_NORMS}, head_sink: bias, "
         "committed_length: index, key_scale: step, value_scale: step", T.SOFTMAX, past=_PAST),
    *row("PagedAttention", OTHER,
         f"{_PAGED}, {_ROTARY}, slot_mapping: index, head_sink: bias, {_NORMS}, k_scale: step, v_scale: step, "
         "attention_metadata: index", T.SOFTMAX, past=_PAGES, paged=True),
    *row("SparsePagedAttention", OTHER,
         f"{_PAGED}, slot_mapping: index, {_SELECTED}, auxiliary_key, auxiliary_value, auxiliary_lengths: index, "
         f"{_ROTARY}, head_sink: bias, {_NORMS}, k_scale: step, v_scale: step, attention_metadata: index", T.SOFTMAX,
         past=_PAGES, paged=True),
    *row("SparseAttentionIndexer", OTHER,
         f"{_INDEXER}, mask: index, past_key: state, gate, position_bias: bias, head_weights, position_ids: index, "
         "past_sequence_length: setting, past_proj_buffer: state"),
    *row("PackedSparseAttentionIndexer", OTHER,
         f"{_INDEXER}, cumulative_sequence_lengths: index, past_sequence_lengths: index, gate, position_bias: bias, "
         "head_weights, position_ids: index, past_key_state: state, past_kv_buffer: state, past_gate_buffer: state, "
         "past_state_lengths: index"),
    *row("PackedSparseAttentionIndexerMerge", OTHER, "base_indices: index"),
    # Linear attention. A state is multiplied by exp(decay) at each step, so a decay above zero makes it grow.
    *row("LinearAttention", OTHER, "query, key, value, past_state: state, decay: decay, beta"),
    *row("LinearAttentionGate", OTHER, "a, dt_bias: bias, decay_scale: decay, b"),
    *row("GatedDeltaNet", OTHER,
         "query, key, value, cu_seqlens: index, decay: decay, beta, initial_state: state, a_log: bias, dt_bias: bias, "
         "capture_count: index, state_update_active: setting"),
    *row("ConvStateReplay", OTHER, "source_backing, capture_backing, destination_backing, metadata: setting"),
    *row("GatedDeltaNetStateReplay", OTHER, "source_backing, capsule_backing, destination_backing, metadata: setting"),
    # Positions
    *row("RotaryEmbedding MRotaryEmbedding", OTHER, f"input, position_ids: index, {_ROTARY}", T.KEEPS_AXES,
         T.KEEPS_CHANNELS),
    *row("GemmaRotaryEmbedding", OTHER, "emb: formula, q, q_rot, k, k_rot"),
    *row("RelativePositionBias", LAYER, "bias_table: embedding, query_length: setting, key_length: setting",
         layout="table"),
    *row("GatedRelativePositionBias", LAYER,
         "query_layer, query_bias: bias, rel_pos, weight: weight, bias: bias, eco_a: scale, token_offset: index",
         layout="inner", linear=False),
    # Decoding
    *row("BeamSearch", OTHER, _BEAMS, T.SELECTS),
    *row("WhisperBeamSearch", OTHER,
         f"{_BEAMS}, cross_qk_layer_head: setting, extra_decoding_ids: setting, temperature: setting", T.SELECTS),
    *row("GreedySearch", OTHER, f"{_SEARCH}, {_MASKS}", T.SELECTS),
    *row("Sampling", OTHER, f"{_SEARCH}, {_MASKS}, presence_mask: index, seed: setting", T.SELECTS,
         attributes=_SEARCHED),
    *row("NGramRepeatBlock", OTHER, "input_ids: index, scores"),
    *row("BifurcationDetector", OTHER, "src_tokens: index"),
    *row("SpeculativePrefixCommit", OTHER, "next_tokens: index"),
]  # fmt: skip
