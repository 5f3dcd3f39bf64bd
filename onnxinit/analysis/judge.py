"""The verdict on one use of one stored value. Keeping needs a reason; what has none is learned."""

from collections import Counter
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from onnxinit.analysis import places
from onnxinit.analysis.codes import Codes, Quantization
from onnxinit.analysis.graph import Graph, Node
from onnxinit.analysis.layouts import Layout, layout
from onnxinit.analysis.operators import DRAWN, Kind, Role
from onnxinit.analysis.scalars import FLOAT32_EPS, evident
from onnxinit.analysis.shapes import Shapes
from onnxinit.analysis.stored import Array, Stored
from onnxinit.analysis.tables import FEW_VALUES, Decode, Partners, fixed_table, fixed_weight
from onnxinit.analysis.uses import Use

IMAGE_CHANNELS = 3
MAX_HEAD = 256
FEW_AFTER_LAYER = 4  # box deviations and image statistics; any more short numbers there are a rounded parameter
_PARAMETER_SLOTS = {Role.BIAS, Role.SCALE, Role.VARIANCE, Role.SLOPE}
_BOUNDS = {"Max", "Min", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Mod"}
_REPEATS = {"float16": 2, "bfloat16": 4}  # readers of one number that chance does not explain
_MANY_PEERS = 8
_MAX_UNREAD_INTEGER = 64  # a larger lone one may count training steps


class Verdict(NamedTuple):
    role: Role
    learned: bool
    reason: str
    layout: Layout | None = None
    refusal: str | None = None  # why it cannot be given fresh values


def where(use: Use) -> str:
    node = use.end.node
    if node is None:
        return "nothing reads it" if use.role is Role.UNREAD else "a graph output"
    return f"input {use.end.slot} of {node.op}" if use.end.slot >= 0 else f"an attribute of {node.op}"


def adjoins_layer(use: Use, shape: tuple[int, ...]) -> bool:
    """Whether it is a per-channel scale or shift, written as arithmetic, right after a layer or a norm."""
    node, sizes = use.end.node, [size for size in shape if size > 1]
    if not node or use.role not in (Role.ADDEND, Role.FACTOR) or not places.is_affine(node) or not sizes:
        return False
    return places.follows_norm(node) or (len(sizes) == 1 and places.layer_before(node) is not None)


def in_parameter_slot(use: Use) -> bool:
    return use.role in DRAWN or use.role in _PARAMETER_SLOTS


class Judge:
    def __init__(self, graph: Graph, shapes: Shapes, quantization: Quantization) -> None:
        self.graph, self.shapes, self.quantization = graph, shapes, quantization
        self._table, self._weight = cache(self._fixed_table), cache(self._fixed_weight)
        self._number = cache(self._evident_number)

    def verdict(self, stored: Stored, use: Use, forced: bool) -> Verdict:
        """With `forced`, the user or a stripped file says that it is learned."""
        role, found = self._role(stored, use)
        if not stored.size or (stored.dtype.kind == "O" and role is not Role.OPAQUE):
            return Verdict(Role.SETTING, False, "text" if stored.size else "empty")
        if role is Role.OPAQUE:
            what = f"{where(use)} holds learned values in a form that has no fresh equivalent"
            return Verdict(role, True, where(use), refusal=what)
        if stored.absent and not forced:
            if self._may_be_fixed(stored, use, role):
                return Verdict(role, False, "may be a constant", refusal="it has no values, and may be a constant")
        elif not forced and (reason := self._reason_to_keep(stored, use, role)):
            is_real = stored.is_float or stored in self.quantization.of_tensor
            return Verdict(role if is_real or role is Role.UNREAD else Role.SETTING, False, reason)
        role = Role.DATA if role is Role.SETTING else role
        return Verdict(role, True, where(use), found, self._refusal(stored, use, role))

    def _role(self, stored: Stored, use: Use) -> tuple[Role, Layout | None]:
        end, role = use.end, use.role
        if role in DRAWN and end.node:
            value = end.node.input(end.slot) if end.slot >= 0 else None
            found = layout(end.node, end.slot, self.shapes.nominal(value) if value else stored.shape)
            if found:
                return role, found
            role = Role.FACTOR
        if role is Role.ADDEND:
            is_shift = stored.is_vector or (end.node and places.follows_factor(end.node, stored.shape))
            return (Role.BIAS if is_shift else Role.DATA), None
        if role is not Role.FACTOR or not end.node or stored.size == 1:
            return role, None
        if not stored.is_vector and (conv := places.convolution_of_product(end.node)):
            kernel = stored.shape[-len(conv.attribute("kernel_shape", (1, 1))) - 2 :]
            if found := layout(conv, 1, kernel):
                return Role.WEIGHT, found
        if _only_moved(use) and places.is_decay_rate(end.node):
            return Role.DECAY, None
        return (Role.SCALE if places.follows_norm(end.node) else role), None

    def _reason_to_keep(self, stored: Stored, use: Use, role: Role) -> str | None:
        node = use.end.node
        if role in (Role.SETTING, Role.SHAPE, Role.CODING) or (stored.size == 1 and node and node.op in _BOUNDS):
            return f"a setting: {where(use)}"
        if not stored.is_float and stored not in self.quantization.of_tensor:
            return self._reason_to_keep_integers(stored, use)
        if in_parameter_slot(use) and role is not Role.FACTOR and (stored.size > 1 or _only_moved(use)):
            return self._weight(stored, role) if role in DRAWN else None
        if stored.size == 1:
            return "a short number or a closed form" if self._is_evident(stored, use) else None
        if role is Role.DECAY:  # S4's rates start as 1, 2, 3..., which training then moves.
            return None
        if adjoins_layer(use, stored.shape) and stored.is_vector:
            return None if stored.constant() is not None else self._table(stored, FEW_AFTER_LAYER)
        if node and self._is_image_statistic(stored, use):
            return "statistics of the input image"
        return self._table(stored, FEW_VALUES) or self._partners.reason(stored)

    def _reason_to_keep_integers(self, stored: Stored, use: Use) -> str | None:
        node, narrow = use.end.node, stored.bits <= 8 and stored.dtype.kind != "b"
        computed = any(hop.node and hop.node.op in ("Cast", "CastLike") for hop in use.hops()) and use.role in DRAWN
        masks_weight = any(
            hop.onward and hop.onward.role is Role.WEIGHT and hop.role is Role.FACTOR for hop in use.hops()
        )
        if use.role is Role.UNREAD and not stored.shape and _MAX_UNREAD_INTEGER < stored.read()[0] < 2**31 - 1:
            return None
        if use.role is Role.BIAS or (stored.bits == 32 and node and adjoins_layer(use, stored.shape)):
            return None
        suspect = narrow or computed or masks_weight or use.role in (Role.WEIGHT, Role.UNREAD)
        if suspect or (node and not node.facts.known):
            if use.role is Role.WEIGHT and (narrow or stored.constant() is not None) and stored.size > FEW_AFTER_LAYER:
                return None
            return self._table(stored, FEW_VALUES) if stored.size > 1 else "an integer"
        return "indices or sizes"

    def _is_evident(self, stored: Stored, use: Use) -> bool:
        """In half precision a trained number is often short by chance, so its place and its peers are asked too."""
        node = use.end.node
        if stored.bits != 16 or not stored.is_float or node is None:
            is_exponent = node is not None and node.op == "Pow"  # PyTorch's cdist writes 1/2 as 1/2.000001.
            return self._number(stored, True) or (is_exponent and bool(evident(stored.read().real, slack=1e-6)[0]))
        if not self._number(stored, True):
            return use.role is Role.FACTOR and places.feeds_softmax(node) and self._scales_head(stored)
        readers, learned_peers = self._half_scalars
        if readers[stored.read().tobytes()] >= _REPEATS[stored.dtype.name]:
            return True
        if learned_peers[_situation(stored, node, use.end.slot)] >= _MANY_PEERS:
            return False
        layer = places.layer_before(node)
        after_lookup = layer is not None and layer.facts.layout == "table"
        witnessed = node.op == "Pow" or after_lookup or places.feeds_softmax(node) or places.on_input(node)
        return witnessed or self._number(stored, False)

    @cached_property
    def _head_widths(self) -> Array:
        widths = {size for holding in self.graph.holdings for size in holding.stored.shape}
        return np.array([head for head in range(2, MAX_HEAD + 1) if any(width % head == 0 for width in widths)])

    def _scales_head(self, stored: Stored) -> bool:
        """Whether it is the root of a head's width, or that root's inverse, for a width that divides a layer's."""
        heads = self._head_widths
        return bool((np.concatenate([heads**0.5, heads**-0.5]).astype(stored.dtype) == stored.read()[0]).any())

    def _evident_number(self, stored: Stored, witnessed: bool) -> bool:
        if stored.dtype.kind == "c":
            return False
        if decode := self._decode(stored):
            return bool(evident(decode(stored.read()).astype(np.float32), slack=4 * FLOAT32_EPS)[0])
        return _evident_bytes(stored.read().tobytes(), stored.dtype, witnessed)

    @cached_property
    def _half_scalars(self) -> tuple[Counter[bytes], Counter[object]]:
        """How many readers each number has, and how many numbers that are plainly learned each situation has."""
        readers, learned = Counter[bytes](), Counter[object]()
        for stored, values, _ in self.graph.holdings:
            if stored.size == 1 and stored.bits == 16 and stored.is_float:
                edges = [edge for value in values for edge in value.readers]
                if stored.absent or not self._number(stored, True):
                    learned.update(_situation(stored, *edge) for edge in edges)
                else:
                    readers[stored.read().tobytes()] += len(edges)
        return readers, learned

    def _is_image_statistic(self, stored: Stored, use: Use) -> bool:
        node = use.end.node
        if not node or stored.size != IMAGE_CHANNELS or not stored.is_vector or not places.on_input(node):
            return False
        return len(self.shapes.inferred(places.activations(node)[0]) or ()) >= 3

    def _may_be_fixed(self, stored: Stored, use: Use, role: Role) -> bool:
        """Judge a tensor that has no values by its place alone."""
        node, coded = use.end.node, stored in self.quantization.of_tensor
        if role is Role.UNREAD or not node:
            return False
        if role is Role.SETTING or not (stored.is_float or coded):
            return True
        if role is Role.EMBEDDING:  # A rotary table is multiplied in, and an embedding added or projected.
            after = places.downstream(node.output, lambda reader: reader.facts.kind is Kind.MOVE)
            return any(len(places.activations(reader)) == 2 and reader.op == "Mul" for reader in after)
        if role is Role.WEIGHT:  # Rotary frequencies are a vector that multiplies positions.
            return stored.is_vector and use.end.slot == 0
        if stored.size > 1 and adjoins_layer(use, stored.shape):
            return False
        if in_parameter_slot(use):
            return False
        is_table = role is Role.DATA and stored.size > FEW_VALUES and (node.op == "Concat" or use.role is Role.ADDEND)
        return not is_table or places.feeds_softmax(node)

    def _refusal(self, stored: Stored, use: Use, role: Role) -> str | None:
        codes, node = self.quantization.of_tensor.get(stored), use.end.node
        if stored.dtype.kind == "c":
            return "complex parameters are not supported"
        if node and node.attribute("weight_prepacked"):
            return f"{node.op} holds it prepacked for one kernel"
        if codes and role is not Role.BIAS:
            return _coding_problem(stored, codes)
        if not stored.is_float and not codes and role in (Role.WEIGHT, Role.EMBEDDING, Role.DATA, Role.SLOPE):
            return f"it is {stored.dtype.name} and {where(use)}, in a quantized format that is not known"
        return None

    def _decode(self, stored: Stored) -> Decode | None:
        """How to read the codes of a tensor that has one scale for all of them."""
        codes = self.quantization.of_tensor.get(stored)
        if not codes or codes.quantizer or not codes.scales or codes.per_value > 1:
            return None
        if codes.scales[0].size > 1 or codes.scales[0].absent or any(point.absent for point in codes.zero_points):
            return None
        scale, point = codes.scales[0], codes.zero_points[0] if codes.zero_points else None
        return lambda values: (
            (values.astype(np.float64) - (float(point.read()[0]) if point else 0)) * float(scale.read()[0])
        )

    def _fixed_table(self, stored: Stored, few: int) -> str | None:
        return None if stored.dtype.kind == "c" else fixed_table(stored, self._decode(stored), few)

    def _fixed_weight(self, stored: Stored, role: Role) -> str | None:
        looked_up = role is Role.EMBEDDING
        reason = fixed_weight(stored, self._decode(stored), looked_up)
        return reason or (self._partners.reason(stored) if looked_up else None)

    @cached_property
    def _partners(self) -> Partners:
        return Partners(holding.stored for holding in self.graph.holdings)


@cache
def _evident_bytes(data: bytes, dtype: np.dtype[np.generic], witnessed: bool) -> bool:
    return bool(evident(np.frombuffer(data, dtype), witnessed)[0])


def _situation(stored: Stored, node: Node, slot: int) -> object:
    makers = map(places.maker, places.activations(node))
    return stored.shape, node.op, slot, *(maker and maker.op for maker in makers)


def _only_moved(use: Use) -> bool:
    return all(node.facts.kind is Kind.MOVE for node in use.between)


def _coding_problem(stored: Stored, codes: Codes) -> str | None:
    if codes.computed_scale or not codes.scales:
        return "it is quantized, and its scale is not stored in the model"
    if stored.dtype.name.startswith("u") and not codes.zero_points and not codes.centred:
        return "it is quantized to unsigned codes with no zero point, which cannot hold negative values"
    return None
