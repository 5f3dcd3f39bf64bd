"""How a row of the operator table is written."""

from collections.abc import Mapping
from typing import Any

from onnxinit.ops.facts import InputMeaning, Kind, Operator, QuantizationSlots, Role, Trait

QuantizationNames = tuple[str | None, str | None]

# The schemas give one name to one meaning, in every operator.
_MEANINGS = {
    InputMeaning.TOKENS: "sequence_lens total_sequence_length key_total_sequence_lengths query_seqlens "
    "nonpad_kv_seqlen sequence_token_count",
    InputMeaning.LAST: "seqlens_k",
    InputMeaning.BEYOND: "max_length",
    InputMeaning.NONE: "past_sequence_length past_sequence_lengths past_seqlens attention_metadata capture_count",
    InputMeaning.ONE: "min_length num_beams num_return_sequences beam_width",
    InputMeaning.OFFSETS: "cumulative_sequence_length cumulative_sequence_lengths cu_seqlens",
    InputMeaning.COUNTING: "block_table slot_mapping token_offset",
}
_MEANING_BY_NAME = {name: meaning for meaning, names in _MEANINGS.items() for name in names.split()}


def row(
    names: str,
    kind: Kind,
    inputs: str,
    *traits: Trait,
    quantized: Mapping[str, QuantizationNames] | None = None,
    quantized_output: QuantizationNames | None = None,
    outer_scales: Mapping[str, str] | None = None,
    tables: Mapping[str, str] | None = None,
    past: tuple[str, ...] = (),
    projects: str = "",
    **facts: Any,
) -> list[Operator]:
    """Describe the operators with these names, which the file that lists them gives a domain.

    `inputs` reads "X, W: weight, B: bias": each input's name in the schema, and its role unless that is plain data.
    An input that `quantized`, `quantized_output` or `outer_scales` names is a scale or a zero point.
    """
    parts = [part.strip().partition(": ") for part in inputs.split(",")]
    at = {name: position for position, (name, _, _) in enumerate(parts)}
    quantized, outer_scales = quantized or {}, outer_scales or {}
    codings = {name for pair in (*quantized.values(), quantized_output or (), outer_scales.values()) for name in pair}
    roles = tuple(Role.CODING if name in codings else Role(role or Role.DATA) for name, _, role in parts)

    def placed(coding: QuantizationNames) -> QuantizationSlots:
        scale, zero_point = coding
        return at[scale] if scale else None, at[zero_point] if zero_point else None

    facts |= {
        "quantized_inputs": {at[name]: placed(coding) for name, coding in quantized.items()},
        "quantized_output": quantized_output and placed(quantized_output),
        "outer_scales": {at[scale]: at[outer] for scale, outer in outer_scales.items()},
        "tables": {at[indices]: at[table] for indices, table in (tables or {}).items()},
        "projects": tuple(at[name] for name in projects.split()),
        "statistics": tuple(position for name, position in at.items() if name in ("input_mean", "input_var")),
        "past": tuple(at[name] for name in past),
        "meanings": {position: _MEANING_BY_NAME[name] for name, position in at.items() if name in _MEANING_BY_NAME},
    }
    return [Operator("", name, kind, tuple(at), roles, frozenset(traits), **facts) for name in names.split()]
