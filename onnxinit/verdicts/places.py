"""What the place of one use says, before any value is read: the value's role, and how firmly that is a parameter's."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, origin
from onnxinit.graph.shapes import Shapes
from onnxinit.graph.stored import Stored
from onnxinit.ops.facts import DRAWN, Role, Trait
from onnxinit.structure.layouts import Layout, layout
from onnxinit.verdicts.uses import Use

NORM_ROLES = {Role.BIAS, Role.SCALE, Role.VARIANCE, Role.SLOPE}
MIN_TABLE = 32  # values, below which a class token or a position table may as well be anchors


class Slot(Enum):
    WEIGHT = auto()  # of a layer. Transforms and filters stand there too.
    NORM = auto()  # a layer's bias, a norm's input or a slope, which hardly anything but a parameter is
    BESIDE_LAYER = auto()  # a scale or a shift for each channel, written as arithmetic
    LOOKED_UP = auto()  # a list from which the input picks, or the edges of its bins
    SETTING = auto()
    OPEN = auto()  # says nothing


class Place(NamedTuple):
    role: Role
    slot: Slot
    layout: Layout | None = None


def place_of(stored: Stored, use: Use, shapes: Shapes, is_selected_from: Callable[[Value], bool]) -> Place:
    """`is_selected_from` is `has_columns_selected`, cached, since an input may have an extractor for each column."""
    role, node = use.role, use.end.node
    if role is Role.DATA and stored.size > 1 and _is_looked_up(use):
        return Place(role, Slot.LOOKED_UP)
    if node is None:
        return Place(role, Slot.OPEN)
    picks_features = node.has(Trait.PICKS_FEATURES) and use.end.slot == 1 and stored.shape
    if picks_features and (data := node.input(0)) and not data.static and is_selected_from(data):
        return Place(Role.FEATURES, Slot.OPEN)
    if role in DRAWN:
        value = node.input(use.end.slot) if use.end.slot >= 0 else None
        found = layout(node, use.end.slot, shapes.nominal(value) if value else stored.shape, shapes)
        if found:
            return Place(role, Slot.WEIGHT if stored.size > 1 or use.is_only_moved else Slot.OPEN, found)
        role = Role.FACTOR
    if role is Role.DECAY and node.facts.role(use.end.slot) is role:
        return Place(role, Slot.NORM)
    if role in NORM_ROLES:
        return Place(role, _of_norm_role(stored, use, node))
    if role in (Role.ADDEND, Role.FACTOR) and use.end.slot >= 0:
        return _in_arithmetic(stored, use, role, node, shapes)
    if role is Role.THRESHOLD and stored.size > 1:  # A matrix may be a weight whose signs are taken.
        return Place(role, Slot.LOOKED_UP) if stored.is_vector else Place(Role.DATA, Slot.OPEN)
    return Place(role, Slot.SETTING if role is Role.SETTING else Slot.OPEN)


def has_columns_selected(data: Value, shapes: Shapes) -> bool:
    """Whether the extractors that read an activation pick some of its columns, rather than deal all of them out."""
    lists = [origin(reader.input(1)) for reader, slot in data.readers if not slot and reader.has(Trait.PICKS_FEATURES)]
    picks = [stored.read().tolist() for stored in lists if stored and not stored.absent]
    if len(picks) < 2:
        return True
    columns = sorted(column for pick in picks for column in pick)
    width = (shapes.inferred(data) or (None,))[-1] or max(columns, default=0) + 1
    singles = sorted({pick[0] for pick in picks if len(pick) == 1})  # as ahead of a polynomial's products
    return len(columns) < width or list(range(width)) not in (columns, singles)


def _of_norm_role(stored: Stored, use: Use, node: Node) -> Slot:
    """Such a role is also handed back through arithmetic, as to the w of `1 + w`, which is no slot of an operator."""
    if use.end.slot < 0:
        return Slot.OPEN if stored.is_float and not stored.shape else Slot.NORM
    if node.facts.role(use.end.slot) not in NORM_ROLES:
        return Slot.BESIDE_LAYER if adjoins_layer(use.end, stored.shape) else Slot.OPEN
    return Slot.NORM if stored.size > 1 or use.is_only_moved else Slot.OPEN


def _is_looked_up(use: Use) -> bool:
    picks = (hop.node for hop in use.hops() if hop.node and hop.slot == 0 and hop.node.has(Trait.PICKS))
    return any((indices := node.input(1)) and not indices.static for node in picks)


def _in_arithmetic(stored: Stored, use: Use, role: Role, node: Node, shapes: Shapes) -> Place:
    slot = Slot.BESIDE_LAYER if adjoins_layer(use, stored.shape) else Slot.OPEN
    if role is Role.ADDEND:
        is_shift = stored.is_vector or ((partner := walks.affine_partner(node)) and partner.shape == stored.shape)
        is_mean = node.has(Trait.SUBTRACTS) and walks.on_input(node)
        return Place(Role.BIAS, slot) if is_shift or is_mean else Place(Role.DATA, Slot.OPEN)
    if walks.slope_sign(node):
        return Place(Role.SLOPE, Slot.NORM if stored.size > 1 else Slot.OPEN)
    if stored.size == 1:
        return Place(role, slot)
    if not stored.is_vector and (conv := walks.convolution_of_product(node)):
        kernel = stored.shape[-len(conv.attribute("kernel_shape", (1, 1))) - 2 :]
        if found := layout(conv, 1, kernel, shapes):
            return Place(Role.WEIGHT, Slot.WEIGHT, found)
    if use.is_only_moved and walks.is_decay_rate(node):
        return Place(Role.DECAY, Slot.NORM)
    if walks.follows_norm(node):
        return Place(Role.SCALE, slot)
    if slot is Slot.OPEN and use.is_only_moved and _expands(node, use, shapes):
        return Place(Role.DATA, slot)  # As ones, it would make equal copies, which training never tells apart.
    return Place(role, slot)


def _expands(product: Node, use: Use, shapes: Shapes) -> bool:
    """Whether a factor has several values along an axis on which the activation has one."""
    factor = product.input(use.end.slot)
    given = walks.activations(product)
    if not factor or len(given) != 1 or not product.has(Trait.MULTIPLIES):
        return False
    after = walks.downstream(product.output, walks.moves)
    if any(node.has(Trait.MULTIPLIES, Trait.DIVIDES) and len(walks.activations(node)) == 2 for node in after):
        return False  # It makes a gain for each channel of another activation, as in Keras's spelled-out norms.
    sizes = zip(reversed(shapes.nominal(factor)), reversed(shapes.inferred(given[0]) or ()), strict=False)
    return any(own > 1 and other == 1 for own, other in sizes)


def adjoins_layer(use: Use, shape: tuple[int, ...]) -> bool:
    """Whether it is a per-channel scale or shift, written as arithmetic, right after a layer or a norm."""
    node, sizes = use.end.node, [size for size in shape if size > 1]
    if not node or use.role not in (Role.ADDEND, Role.FACTOR) or not walks.is_affine(node) or not sizes:
        return False
    return walks.follows_norm(node) or (len(sizes) == 1 and walks.follows_layers(node))


def usually_holds_a_constant(node: Node) -> bool:
    """Whether it raises to a power, or scales an attention's scores, an embedding or an input."""
    layer = walks.layer_before(node)
    after_lookup = layer is not None and layer.facts.layout == "table"
    return node.has(Trait.RAISES) or after_lookup or walks.feeds_softmax(node) or walks.on_input(node)


def may_be_constant(stored: Stored, use: Use, place: Place, is_real: bool) -> bool:
    """Judge a tensor that has no values by its place alone."""
    node = use.end.node
    if place.role in (Role.UNREAD, Role.STEP, Role.GROUPS) or not node:
        return False
    if place.slot is Slot.SETTING or not is_real:
        return True
    if place.role is Role.EMBEDDING:  # A rotary table is multiplied in, and an embedding added or projected.
        after = walks.downstream(node.output, walks.moves)
        return any(len(walks.activations(reader)) == 2 and reader.has(Trait.MULTIPLIES) for reader in after)
    if place.role is Role.WEIGHT:  # Rotary frequencies are a vector that multiplies positions.
        return stored.is_vector and use.end.slot == 0
    if place.slot not in (Slot.OPEN, Slot.LOOKED_UP):
        return False
    is_table = (
        place.role is Role.DATA and stored.size > MIN_TABLE and (node.has(Trait.JOINS) or use.role is Role.ADDEND)
    )
    return not is_table or walks.feeds_softmax(node)
