"""Whether a learned value can be given a fresh one that is valid, and by which role."""

from onnxinit.graph.shapes import Shapes
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Role, Trait
from onnxinit.structure.quantization import Quantized
from onnxinit.verdicts.uses import Use

NO_EQUIVALENT = "holds learned values in a form that has no fresh equivalent"


def role_to_fill(stored: Stored, use: Use, role: Role, quantized: Quantized | None) -> tuple[Role, str | None]:
    """Return the role that says what it becomes, and the reason to refuse it if there is one."""
    node = use.end.node
    if role is Role.OPAQUE:
        return role, f"{use.where} {NO_EQUIVALENT}"
    if stored.is_text:
        return Role.VOCABULARY, f"{use.where} {NO_EQUIVALENT}" if node and not node.facts.known else None
    if stored.dtype.kind == "c":
        return role, "complex parameters are not supported"
    if role in (Role.GROUPS, Role.FEATURES):
        return role, None
    if quantized:
        return _as_data(role), _coding_problem(stored, quantized) if role is not Role.BIAS else None
    if stored.is_float or stored.dtype.kind == "b":
        return _as_data(role), None
    return _integers(stored, use, role)


def indexed_length(use: Use, shapes: Shapes) -> int | None:
    """If the value holds a Gather's indices, return the length of the axis that they pick from, where that is known."""
    node = use.end.node
    data = node.input(0) if node and node.has(Trait.PICKS_ALONG_AXIS) and use.end.slot == 1 else None
    shape = shapes.inferred(data) if data and use.is_only_moved else None
    return shape[node.attribute("axis", 0)] if node and shape else None


def _as_data(role: Role) -> Role:
    return Role.DATA if role in (Role.SETTING, Role.FORMULA, Role.LABEL) else role


def _integers(stored: Stored, use: Use, role: Role) -> tuple[Role, str | None]:
    """Zero is a valid index, count or class. It is no valid size, and no valid weight in an unknown packing."""
    node = use.end.node
    if role is Role.SETTING:
        return role, f"it is a table with no pattern, and sizes come from it ({use.where})"
    if use.builds_weight:
        return role, f"it picks a weight's values from a codebook ({use.where}), which has no fresh equivalent"
    is_packed = role in DRAWN or (role is Role.DATA and (use.end.role in DRAWN or stored.bits <= 8))
    if is_packed or role is Role.SLOPE or (node and not node.facts.known):
        return role, f"it is {stored.dtype.name} and {use.where}, in a quantized format that is not known"
    return Role.INDEX if role is Role.DATA else role, None


def _coding_problem(stored: Stored, quantized: Quantized) -> str | None:
    if quantized.computed_scale or not quantized.scales:
        return "it is quantized, and its scale is not stored in the model"
    if quantized.packing and 8 % quantized.packing.bits and quantized.zero_points and not quantized.quantizer:
        return f"it has zero points of {quantized.packing.bits} bits, whose packing is not known"
    if stored.dtype.name.startswith("u") and not quantized.zero_points and not quantized.packing:
        return "it is quantized to an unsigned type with no zero point, which cannot hold negative values"
    return None
