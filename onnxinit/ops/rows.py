"""How a row of the operator table is written."""

from collections.abc import Mapping
from typing import Any

from onnxinit.ops.facts import Kind, Operator, Role, Trait


def row(
    names: str,
    kind: Kind,
    inputs: str,
    *traits: Trait,
    coded: Mapping[str, tuple[str | None, str]] | None = None,
    codes_output: tuple[str, str] | None = None,
    tables: Mapping[str, str] | None = None,
    past: tuple[str, ...] = (),
    lengths: str | None = None,
    **facts: Any,
) -> list[Operator]:
    """Describe the operators with these names, which the file that lists them gives a domain.

    `inputs` reads "X, W: weight, B: bias": each input's name in the schema, and its role unless that is plain data.
    An input that `coded` or `codes_output` names is a scale or a zero point.
    """
    parts = [part.strip().partition(": ") for part in inputs.split(",")]
    at = {name: position for position, (name, _, _) in enumerate(parts)}
    codings = {name for pair in (*(coded or {}).values(), codes_output or ()) for name in pair}
    roles = tuple(Role.CODING if name in codings else Role(role or Role.DATA) for name, _, role in parts)
    facts |= {
        "coded": {at[name]: (at[scale] if scale else None, at[zero]) for name, (scale, zero) in (coded or {}).items()},
        "codes_output": codes_output and (at[codes_output[0]], at[codes_output[1]]),
        "tables": {at[indices]: at[table] for indices, table in (tables or {}).items()},
        "past": tuple(at[name] for name in past),
        "lengths": at[lengths] if lengths else None,
    }
    return [Operator("", name, kind, tuple(at), roles, frozenset(traits), **facts) for name in names.split()]
