"""Which of a node's attributes are stored values, and so may have come from training."""

from collections.abc import Sequence

from onnx import AttributeProto, TensorProto

from onnxinit.ops.facts import Operator, Role
from onnxinit.ops.table import SETTING_ATTRIBUTES
from onnxinit.storage.tensors import tensors_in
from onnxinit.storage.wire import LARGE_BYTES

MAX_LISTED_SETTINGS = 16  # An unknown operator's longer list of numbers or words is a table.
FLOAT32_ROUNDING = 2.0**-24


def held_in(facts: Operator, name: str, attribute: AttributeProto) -> Sequence[TensorProto | AttributeProto]:
    """Return what needs a verdict. A number that someone plainly typed needs none, which keeps `inspect` short."""
    role, kind = facts.attributes.get(name), attribute.type
    if role is None and (name in SETTING_ATTRIBUTES or Role.OPAQUE in facts.attributes.values()):
        return ()
    if kind == AttributeProto.FLOAT:
        held = not _is_typed(attribute.f)
    elif kind == AttributeProto.FLOATS:
        held = (
            role is not None or len(attribute.floats) > MAX_LISTED_SETTINGS or not all(map(_is_typed, attribute.floats))
        )
    elif kind == AttributeProto.INT:
        held = role is not None and attribute.i not in (-1, 0)
    elif kind == AttributeProto.STRING:
        held = role is not None or (not facts.known and len(attribute.s) >= LARGE_BYTES)
    elif kind in (AttributeProto.INTS, AttributeProto.STRINGS):
        held = role is not None or (not facts.known and len(attribute.ints or attribute.strings) > MAX_LISTED_SETTINGS)
    else:
        return tensors_in(attribute)
    return [attribute] if held else ()


def role_of(facts: Operator, name: str, size: int, is_float: bool) -> Role:
    """An attribute that the table does not list is a factor if it is a lone float, such as a product's `alpha`."""
    if name in facts.attributes:
        return facts.attributes[name]
    if is_float:
        return Role.FACTOR if size == 1 or facts.known else Role.DATA
    return Role.DATA


def _is_typed(value: float) -> bool:
    return not abs(float(f"{value:.4g}") - value) > FLOAT32_ROUNDING * abs(value)
