"""Which axis of each activation holds the channels, followed from the layer that writes them."""

import math
from typing import NamedTuple

from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value
from onnxinit.graph.shapes import Shape, Shapes, permutation
from onnxinit.ops.facts import DRAWN, Kind, Trait
from onnxinit.structure.layouts import layout


class Channels(NamedTuple):
    axis: int  # counted from the end, as broadcasting does, so -1 is the last
    size: int | None


def find_channels(graph: Graph, shapes: Shapes) -> dict[Value, Channels]:
    found: dict[Value, Channels] = {}
    for node in graph.nodes:
        for value in node.outputs if node.has(Trait.SPLITS) else node.outputs[:1]:
            if value and not value.static and (channels := _written(node, value, found, shapes)):
                shape = shapes.inferred(value)
                if shape is None:
                    found[value] = channels
                elif -channels.axis <= len(shape):
                    found[value] = Channels(channels.axis, shape[channels.axis] or channels.size)
    return found


def _written(node: Node, value: Value, found: dict[Value, Channels], shapes: Shapes) -> Channels | None:
    kind, given = node.facts.kind, walks.activations(node)
    if kind is Kind.LAYER:
        return _of_layer(node, shapes)
    if not given:
        return None
    before = next((found[operand] for operand in given if operand in found), None)
    shape = shapes.inferred(given[0])
    if node.has(Trait.CHANNELS_FIRST) and shape and len(shape) > 1:
        scale = node.input(1)
        per_channel = scale and scale.bulk and node.has(Trait.SCALES_CHANNELS)
        return Channels(1 - len(shape), scale.bulk if scale and per_channel else before and before.size)
    if kind in (Kind.NORM, Kind.POINTWISE):  # A vector of a channels-first norm is not aligned at the end.
        return before or (None if node.has(Trait.CHANNELS_FIRST) else _of_vector(node, shapes))
    if before is None or kind is Kind.POOL:
        return before
    if node.has(Trait.JOINS):
        return _joined(node, before, [found.get(operand) for operand in node.operands()], shape)
    return _moved(node, before, shape, shapes.inferred(value))


def _moved(node: Node, before: Channels, shape: Shape | None, result: Shape | None) -> Channels | None:
    if node.has(Trait.TRANSPOSES):
        rank = len(node.attribute("perm") or shape or ())
        axes = permutation(node, rank)
        return Channels(axes.index(rank + before.axis) - rank, before.size) if -before.axis <= rank else None
    if node.has(Trait.KEEPS_AXES) or (node.has(Trait.REDUCES) and node.attribute("keepdims", 1)):
        return Channels(before.axis, before.size if node.has(Trait.KEEPS_CHANNELS) else None)
    return (
        _reshaped(before, shape, result)
        if shape and result and (walks.moves(node) or node.has(Trait.REDUCES))
        else None
    )


def _of_layer(node: Node, shapes: Shapes) -> Channels | None:
    """A weight that is passed in at run time tells as much as a stored one."""
    slots = [slot for slot, value in enumerate(node.inputs) if value and node.facts.role(slot) in DRAWN]
    stored = [slot for slot in slots if (value := node.inputs[slot]) and value.static]
    slot = (stored or slots or [0])[-1]
    weight = node.input(slot)
    shape = weight and (shapes.nominal(weight) if weight.static else shapes.inferred(weight))
    seen = layout(node, slot, tuple(size or 1 for size in shape), shapes) if shape and slots else None
    if not seen or seen.channel_axis is None:
        return None
    return Channels(seen.channel_axis, seen.outputs or None if stored and weight not in shapes.guessed else None)


def _of_vector(node: Node, shapes: Shapes) -> Channels | None:
    """A per-channel scale or shift shows the axis."""
    for value in node.inputs:
        shape = shapes.nominal(value) if value and value.bulk > 1 else ()
        axes = [axis - len(shape) for axis, size in enumerate(shape) if size > 1]
        if len(axes) == 1:
            return Channels(axes[0], None if value in shapes.guessed else shape[axes[0]])
    return None


def _joined(node: Node, first: Channels, parts: list[Channels | None], shape: Shape | None) -> Channels:
    axis = node.attribute("axis", 0)
    if axis >= 0 and shape is None:
        return Channels(first.axis, None)
    if (axis - len(shape or ()) if axis >= 0 else axis) != first.axis:
        return first
    sizes = [part.size or 0 if part and part.axis == first.axis else 0 for part in parts]
    return Channels(first.axis, sum(sizes) if all(sizes) else None)


def _reshaped(before: Channels, shape: Shape, result: Shape) -> Channels | None:
    """The channels survive as the axis of their size that has as many values after it, or the same axes before it."""
    at = len(shape) + before.axis
    if at < 0 or not before.size:
        return None

    def volume(sizes: Shape) -> int | None:
        return None if None in sizes else math.prod(filter(None, sizes))

    matches = [axis for axis, size in enumerate(result) if size == before.size]
    after = [axis for axis in matches if volume(result[axis + 1 :]) == (volume(shape[at + 1 :]) or -1)]
    ahead = [axis for axis in matches if result[:axis] == shape[:at]]
    return next((Channels(axis - len(result), before.size) for axis in after + ahead), None)
