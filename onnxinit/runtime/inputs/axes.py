"""What the graph demands of its inputs' free axes, and which sizes are worth trying for the rest."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from onnx import ValueInfoProto

from onnxinit.constants.round_numbers import FEW
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, origin
from onnxinit.graph.shapes import Undeclared, infer_types
from onnxinit.ops.facts import DRAWN, Kind, Role, Trait
from onnxinit.structure.context import Context
from onnxinit.structure.layouts import layout

Axis = tuple[Value, int]

PAGE_TOKENS = 256  # a block of a paged cache must be a multiple of this
MAX_WINDOW = 64  # A larger number in the arithmetic on sizes is a width.
MAX_BLOCKS = 4  # that are tried, up to that size and above it
MAX_CLASS_TOKENS = 2  # that a position table has rows for, beside the patches
_SYMBOL = "onnxinit:"


class Reach(NamedTuple):
    """How the windows before a value have shrunk it: `n` of its cells take an input of `span + stride * (n - 1)`."""

    stride: float = 1
    span: float = 1

    def size_for(self, cells: int) -> int:
        return math.ceil(self.span + self.stride * (cells - 1))


class _Symbolic(Undeclared):
    """Gives each free axis of each input a name of its own."""

    def describe(self, value: Value, info: ValueInfoProto) -> None:
        super().describe(value, info)
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.dim_param = f"{_SYMBOL}{axis}:{value.name}"


class Demands:
    """Each answer is worked out when first asked for, since most models run on a first guess."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.graph = context.graph
        self._shapes = context.shapes

    def of_cache(self, node: Node, rank: int) -> dict[int, int]:
        """The sizes that an attention operator demands of its past, by axis from the end."""
        heads = node.attribute("num_heads") or node.attribute("q_num_heads", 1)
        shared = node.attribute("kv_num_heads") or heads
        if node.facts.kind is Kind.LAYER:  # It projects its input to queries, keys and values.
            weight = origin(node.input(1))
            head = weight.shape[-1] // (3 * heads) if weight and weight.shape else None
        elif node.input(1):
            head = self._head_size(node.input(1), shared) or self._head_size(node.input(0), heads)
        else:
            head = self._head_size(node.input(0), heads + 2 * shared)
        sizes = {}
        if head:
            sizes[-1] = math.ceil(head * node.attribute("kv_cache_bit_width", 8) / 8)
        if node.facts.paged:  # (blocks, tokens, heads, size)
            return sizes | {-3: PAGE_TOKENS, -2: shared}
        # (batch, heads, tokens, size)
        if node.attribute("sliding_window_cache") and node.attribute("local_window_size", 0) > 0:
            sizes[-2] = node.attribute("local_window_size")
        if shared > 1 and rank > 3:
            sizes[-3] = shared
        return sizes

    def _head_size(self, value: Value | None, heads: int) -> int | None:
        if value is None:
            return None
        shape = self._shapes.inferred(value)
        if shape and len(shape) > 3:
            return shape[-1]
        channels = self._context.channels.get(value)
        width = shape[-1] if shape else None
        if not width and channels and channels.axis == -1:
            width = channels.size
        return width // heads if width else None

    @cached_property
    def _axes(self) -> dict[str, list[Axis | None]]:
        """For each axis of each value, the input's axis that it is."""
        inputs = {value.name: value for value in self.graph.inputs}

        def input_axis(symbol: str) -> Axis | None:
            axis, _, name = symbol.removeprefix(_SYMBOL).partition(":")
            return (inputs[name], int(axis)) if name in inputs else None

        found = {}
        for name, declared in infer_types(_Symbolic(self.graph).build()).items():
            found[name] = [input_axis(dim.dim_param) for dim in declared.tensor_type.shape.dim]
        return found

    @cached_property
    def sizes(self) -> dict[Axis, int]:
        """The free axes that reach a layer or a norm as its channels, or meet a stored tensor, with the size there."""
        found: dict[Axis, int] = {}
        for node in self.graph.nodes:
            for value in walks.activations(node)[:1]:
                axes = self._axes.get(value.name, [])
                if not any(axes):
                    continue
                for at, size in self._wanted(node):
                    if -len(axes) <= at < len(axes) and (axis := axes[at]):
                        found.setdefault(axis, size)
        return found

    @cached_property
    def sliding(self) -> set[Axis]:
        """The free axes that a window slides along, which are time or space and no batch."""
        read = (value for node in self.graph.nodes if _kernel(node) for value in node.inputs[:1] if value)
        return {axis for value in read for axis in self._axes.get(value.name, [])[2:] if axis}

    def _wanted(self, node: Node) -> Iterator[tuple[int, int]]:
        """Yield the axes of the node's first operand whose sizes its stored inputs fix, with those sizes."""
        stored = [(slot, value) for slot, value in enumerate(node.inputs) if value and value.static and value.bulk]
        for slot, value in stored:
            role = node.facts.role(slot)
            shape = self._shapes.nominal(value)
            if value in self._shapes.guessed:  # It is cut to fit the input.
                continue
            seen = layout(node, slot, shape, self._shapes) if role is Role.WEIGHT and slot == 1 else None
            if seen and (kernel := _kernel(node)):
                yield 1, seen.fans.fan_in // math.prod(kernel) * node.attribute("group", 1)
            elif seen and not node.attribute("transA"):
                yield -1, seen.fans.fan_in
            elif role is Role.SCALE and node.has(Trait.SCALES_CHANNELS):
                yield 1, value.bulk
            elif role in (Role.SCALE, Role.ADDEND, Role.FACTOR, Role.SLOPE) and not node.has(Trait.CHANNELS_FIRST):
                yield from ((at - len(shape), size) for at, size in enumerate(shape) if size > 1)

    def sizes_to_try(self, usual: int) -> list[int]:
        """Sizes that fit a dense head or a table, that the strides and each block divide, and that outlast kernels."""
        reaches, exact = self._reaches()
        stride = round(max(reach.stride for reach in reaches))
        least = max(usual, *(reach.size_for(2) for reach in reaches))
        units = [stride * block for block in (1, *self._blocks())]
        return list(dict.fromkeys([*exact, *(math.ceil(least / unit) * unit for unit in units)]))

    def _reaches(self) -> tuple[list[Reach], list[int]]:
        """Also return the sizes at which feature maps fit the dense layers and the position tables they meet."""
        reach: dict[Value | None, tuple[Reach, int, int]] = {}  # with the last convolution's channels and rank
        exact = []
        for node in self.graph.nodes:
            given = [reach[value] for value in walks.activations(node) if value in reach]
            before, channels, rank = max(given, default=(Reach(), 0, 0))
            weight = origin(node.input(1)) if node.facts.role(1) in DRAWN else None
            seen = layout(node, 1, weight.shape, self._shapes) if weight else None
            if kernel := _kernel(node):
                before = _slid(before, node, kernel)
                channels = seen.outputs if seen else channels
                rank = len(kernel)
            elif seen and channels and node.facts.layout == "matmul":
                cells, rest = divmod(seen.fans.fan_in, channels)
                exact += [] if rest else _sizes_for_cells(before, cells, rank)
                channels = 0
            for positions in self._table_lengths(node):
                exact += _sizes_for_cells(before, positions, rank or 1)
            reach |= dict.fromkeys(node.outputs, (before, channels, rank))
        return [Reach(), *(found for found, _, _ in reach.values())], exact

    def _blocks(self) -> list[int]:
        """The numbers that a size may have to be a multiple of. Small ones come first, since the large are widths."""
        found: set[int] = set()
        for node in self.graph.nodes:
            found.add(node.attribute("blocksize", 0))
            divisor = origin(node.input(1)) if node.has(Trait.DIVIDES) else None
            if divisor and divisor.size == 1 and not divisor.is_float and not divisor.absent:
                found.add(int(divisor.read()[0]))
            found.update(_sizes_after_a_free_one(node))
        blocks = sorted(size for size in found if size > 2)
        windows = [size for size in reversed(blocks) if size <= MAX_WINDOW]
        return windows[:MAX_BLOCKS] + [size for size in blocks if size > MAX_WINDOW][:MAX_BLOCKS]

    @staticmethod
    def _table_lengths(node: Node) -> list[int]:
        """The positions that a table has, if the node adds one to its input or looks one up by a count."""
        for value in node.inputs:
            stored = origin(value)
            sizes = [size for size in stored.shape if size > 1] if stored and stored.is_float else []
            indices = node.input(1) if node.facts.layout == "table" else None
            if len(sizes) == 2 and (node.has(Trait.ADDS) or (indices and indices.static)):
                return [sizes[0] - tokens for tokens in range(MAX_CLASS_TOKENS + 1)]
        return []


def _sizes_after_a_free_one(node: Node) -> list[int]:
    """In a stored shape such as [1, -1, 160], the one that follows the -1, which cuts an axis into blocks."""
    for stored in map(origin, node.inputs):
        if stored and stored.dtype.kind == "i" and len(stored.shape) == 1 and stored.size <= FEW and not stored.absent:
            sizes = stored.read().tolist()
            if -1 in sizes:
                return list(sizes[sizes.index(-1) + 1 :][:1])
    return []


def _sizes_for_cells(reach: Reach, cells: int, rank: int) -> list[int]:
    """The input's size at which a square feature map has so many cells, if there is one."""
    side = round(max(cells, 0) ** (1 / rank))
    return [reach.size_for(side)] if cells > 1 and side**rank == cells else []


def _kernel(node: Node) -> list[int]:
    """The window of a convolution or a pooling that shrinks its input."""
    if node.facts.layout == "conv" and (weight := origin(node.input(1))):
        return list(weight.shape[2:])
    if node.facts.kind is Kind.POOL or node.facts.layout == "conv":
        return list(node.attribute("kernel_shape", ()))
    return []


def _slid(before: Reach, node: Node, kernel: list[int]) -> Reach:
    """Along the last axis."""
    stride = (node.attribute("strides") or [1])[-1]
    dilation = (node.attribute("dilations") or [1])[-1]
    pads = node.attribute("pads") or [0, 0]  # the start of every axis, and then the end of every axis
    padding = pads[len(pads) // 2 - 1] + pads[-1]
    lost = max((kernel[-1] - 1) * dilation - padding, 0)
    if node.attribute("auto_pad", b"").startswith(b"SAME"):
        lost = 0
    return Reach(before.stride * stride, before.span + before.stride * lost)
