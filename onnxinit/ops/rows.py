"""How a row of the operator table is written."""

from collections.abc import Mapping
from typing import Any

from onnxinit.ops.facts import Coding, Fed, Kind, Operator, Role, Trait

NamedCoding = tuple[str | None, str | None]

# The schemas give one name to one meaning, in every operator.
_FED = {
    Fed.TOKENS: "sequence_lens total_sequence_length key_total_sequence_lengths query_seqlens nonpad_kv_seqlen "
    "sequence_token_count",
    Fed.LAST: "seqlens_k",
    Fed.BEYOND: "max_length",
    Fed.NONE: "past_sequence_length past_sequence_lengths past_seqlens attention_metadata capture_count",
    Fed.ONE: "min_length num_beams num_return_sequences beam_width",
    Fed.OFFSETS: "cumulative_sequence_length cumulative_sequence_lengths cu_seqlens",
    Fed.COUNTING: "block_table slot_mapping token_offset",
}
_FED_BY_NAME = {name: fed for fed, names in _FED.items() for name in names.split()}


def row(
    names: str,
    kind: Kind,
    inputs: str,
    *traits: Trait,
    coded: Mapping[str, NamedCoding] | None = None,
    codes_output: NamedCoding | None = None,
    outer_scales: Mapping[str, str] | None = None,
    tables: Mapping[str, str] | None = None,
    past: tuple[str, ...] = (),
    projects: str = "",
    **facts: Any,
) -> list[Operator]:
    """Describe the operators with these names, which the file that lists them gives a domain.

    `inputs` reads "X, W: weight, B: bias": each input's name in the schema, and its role unless that is plain data.
    An input that `coded`, `codes_output` or `outer_scales` names is a scale or a zero point.
    """
    parts = [part.strip().partition(": ") for part in inputs.split(",")]
    at = {name: position for position, (name, _, _) in enumerate(parts)}
    coded, outer_scales = coded or {}, outer_scales or {}
    codings = {name for pair in (*coded.values(), codes_output or (), outer_scales.values()) for name in pair}
    roles = tuple(Role.CODING if name in codings else Role(role or Role.DATA) for name, _, role in parts)

    def placed(coding: NamedCoding) -> Coding:
        scale, zero_point = coding
        return at[scale] if scale else None, at[zero_point] if zero_point else None

    facts |= {
        "coded": {at[name]: placed(coding) for name, coding in coded.items()},
        "codes_output": codes_output and placed(codes_output),
        "outer_scales": {at[scale]: at[outer] for scale, outer in outer_scales.items()},
        "tables": {at[indices]: at[table] for indices, table in (tables or {}).items()},
        "projects": tuple(at[name] for name in projects.split()),
        "statistics": tuple(position for name, position in at.items() if name in ("input_mean", "input_var")),
        "past": tuple(at[name] for name in past),
        "fed": {position: _FED_BY_NAME[name] for name, position in at.items() if name in _FED_BY_NAME},
    }
    return [Operator("", name, kind, tuple(at), roles, frozenset(traits), **facts) for name in names.split()]
