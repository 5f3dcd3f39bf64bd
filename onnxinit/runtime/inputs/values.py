"""The values of one made-up input, from what the graph does with it."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onnxinit.errors import CannotRunError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, origin, scalar
from onnxinit.graph.shapes import dtype
from onnxinit.graph.stored import Array
from onnxinit.ops.facts import InputMeaning, Kind, Trait

_MASK = re.compile("mask", re.IGNORECASE)
_LENGTH = re.compile(r"len(gth)?s?(\b|_)", re.IGNORECASE)
GENERATED_TOKENS = 4  # by an operator that searches or samples, which is enough to go round its loop
PADDING = 0.5  # of a padded sequence. A mask that is ignored then shows at any tolerance.
MAX_SETTINGS = 4  # So short a vector of floats holds settings, such as a speed, for which 1 is safest.


class RunSettings(NamedTuple):
    """What all the inputs of one run agree on."""

    rng: np.random.Generator
    tokens: int  # in each sequence
    past: bool  # caches have a length
    padded: bool  # masks and lengths leave out the last tokens
    flipped: str  # the name of a switch that gets its other value
    cautious: bool  # floats in (0, 1], which have logarithms, and indices with room for an offset


def near(value: Value) -> Iterator[tuple[Node, int]]:
    """Yield the inputs of other nodes that a graph input reaches by rearrangement and by shifts."""

    def through(node: Node) -> bool:
        return node.facts.kind is Kind.MOVE or node.has(Trait.KEEPS_INDICES)

    reached = {value}
    for node in walks.downstream(value, through):
        yield from ((node, slot) for slot, each in enumerate(node.inputs) if each in reached)
        if through(node) and node.output and not reached.isdisjoint(node.operands()):
            reached.add(node.output)


def _meaning(value: Value) -> InputMeaning | None:
    return next((node.facts.meanings[slot] for node, slot in near(value) if slot in node.facts.meanings), None)


def is_length(value: Value) -> bool:
    return bool(_meaning(value) or _LENGTH.search(value.name))


def is_mask(value: Value) -> bool:
    return bool(_MASK.search(value.name))


def is_switch(value: Value, shape: tuple[int, ...]) -> bool:
    """A lone flag, or a lone integer that the graph tests for equality."""
    wanted = dtype(value)
    if wanted is None or math.prod(shape) != 1 or is_mask(value):
        return False
    return wanted.kind == "b" or (wanted.kind in "iu" and len(shape) <= 1 and _compared_with(value) is not None)


def _compared_with(value: Value) -> float | None:
    compared = (scalar(node.input(1 - slot)) for node, slot in near(value) if node.has(Trait.MATCHES))
    return next((number for number in compared if number is not None), None)


def is_settings(shape: tuple[int, ...]) -> bool:
    return len(shape) <= 1 and math.prod(shape) <= MAX_SETTINGS


def _index_limit(value: Value) -> int | None:
    """The number of rows of the smallest table that the input indexes."""
    limits = []
    for node, slot in near(value):
        table = origin(node.input(node.facts.tables.get(slot)))
        if table and table.shape:
            limits.append(table.shape[node.attribute("axis", 0) % len(table.shape)])
    return min(limits, default=None)


def make_values(
    value: Value, shape: tuple[int, ...], settings: RunSettings, span: tuple[float, float] | None = None
) -> Array:
    """`span` is the range that floats must fill, if it is not that of a standard normal."""
    values = _plain_values(value, shape, settings, span)
    if value.name == settings.flipped:
        return np.asarray(~values if values.dtype.kind == "b" else _other_number(value, values))
    return _padded(value, values, settings.tokens) if settings.padded else values


def _other_number(value: Value, numbers: Array) -> Array:
    wanted = _compared_with(value)
    return (numbers == 0).astype(numbers.dtype) if numbers.item() == wanted else np.full_like(numbers, wanted)


def _padded(value: Value, values: Array, tokens: int) -> Array:
    """Whatever its name, a matrix that got all ones is a mask."""
    if values.ndim >= 2 and values.dtype.kind != "O" and not _meaning(value) and (values == 1).all():
        padded = values.copy()
        padded[..., _unpadded(values.shape[-1]) :] = 0
        return padded
    if values.ndim <= 1 and values.dtype.kind in "iu" and is_length(value) and (values == tokens).all():
        return np.full_like(values, _unpadded(tokens))
    return values


def _unpadded(length: int) -> int:
    return math.ceil(length * (1 - PADDING))


def _plain_values(
    value: Value, shape: tuple[int, ...], settings: RunSettings, span: tuple[float, float] | None
) -> Array:
    wanted = dtype(value)
    rng = settings.rng
    if wanted is None:
        raise CannotRunError(f"input {value.name!r} is not a tensor, so no value can be made up")
    if wanted.kind == "O":
        return np.full(shape, "a", object)
    if wanted.kind == "b":  # A lone flag picks a decoder's branch: the first step goes with an empty past.
        return np.full(shape, math.prod(shape) > 1 or is_mask(value) or settings.past)
    if "int" in wanted.name:
        values = np.asarray(_integers(value, shape, wanted, settings))
        if settings.cautious and _index_limit(value):
            values = values % 2
        return values.astype(wanted)
    if is_mask(value) or is_settings(shape):
        return np.ones(shape, wanted)
    if span:
        return np.asarray(rng.uniform(*span, shape)).astype(wanted)
    values = 1 - rng.random(shape, np.float32) if settings.cautious else rng.standard_normal(shape, np.float32)
    return np.asarray(values).astype(wanted, copy=False)


def _integers(value: Value, shape: tuple[int, ...], wanted: np.dtype[Any], settings: RunSettings) -> Any:
    if meaning := _meaning(value):
        return _as_meant(meaning, shape, settings.tokens)
    if len(shape) >= 2 and "position" in value.name:
        return np.broadcast_to(np.arange(shape[-1]) % (_index_limit(value) or max(shape[-1], 1)), shape)
    if limit := _index_limit(value):
        return settings.rng.integers(0, limit, shape)
    if len(shape) <= 1 and is_length(value):
        return np.full(shape, 0 if "past" in value.name else settings.tokens)
    if not shape:  # a switch, such as a sample rate: take the value that the graph compares it with
        compared = _compared_with(value)
        return 1 if compared is None else compared
    if wanted.name in ("int8", "uint8") and not is_mask(value):  # pixels or quantized values
        return settings.rng.integers(0, 256, shape, np.uint8)
    return np.ones(shape)


def _as_meant(meaning: InputMeaning, shape: tuple[int, ...], tokens: int) -> Array:
    counting = np.arange(math.prod(shape)).reshape(shape)
    if meaning is InputMeaning.OFFSETS:
        return counting * tokens // max(counting.size - 1, 1)
    fills = {
        InputMeaning.TOKENS: tokens,
        InputMeaning.LAST: tokens - 1,
        InputMeaning.BEYOND: tokens + GENERATED_TOKENS,
        InputMeaning.NONE: 0,
        InputMeaning.ONE: 1,
    }
    return np.full(shape, fills[meaning]) if meaning in fills else counting
