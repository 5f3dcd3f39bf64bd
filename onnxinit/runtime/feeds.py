"""Make up inputs that a model will run on, from how its graph uses them."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onnxinit.errors import CannotRunError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value, origin, readers, scalar
from onnxinit.graph.shapes import shape_of
from onnxinit.graph.stored import Array
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.runtime.given import Given, dtype

Feeds = dict[str, Any]

MAX_INPUT_BYTES = 2**30
SIZES = (32, 64, 224, 1, 8, 512)  # for dynamic axes, in the order tried
AUDIO_SIZE = 16000  # tried last, where there is one such axis
_MASK, _LENGTH = re.compile("mask", re.IGNORECASE), re.compile(r"len(gth)?s?(\b|_)", re.IGNORECASE)
_BATCH = re.compile(r"batch|^[nb]$", re.IGNORECASE)


class Guess(NamedTuple):
    size: int
    batch: int = 1
    cautious: bool = False  # floats in (0, 1], which have logarithms, and indices with room for an offset
    past: bool = False  # give a cache a length too
    width: int | None = None  # of an image, where it is not `size`
    seed: int = 0


# A scale measured on a tiny image is mostly that of its padding. Text recognizers take only a low strip.
LARGE_IMAGES = (Guess(224), Guess(32, width=1024))


class Feeder:
    def __init__(self, graph: Graph, given: Given) -> None:
        self.graph, self.given = graph, given
        self.known: dict[str, int] = {}  # the sizes of named axes
        for feed in graph.feeds:
            value = given.values.get(feed.name)
            shape = value.shape if value is not None and value.ndim else given.shapes.get(feed.name, ())
            self.known |= {name: size for name, size in zip(_axis_names(feed), shape, strict=False) if name}
        axes = [names for feed in graph.feeds if len(names := _axis_names(feed)) > 1]
        self.batch_names = {names[0] for names in axes}

    def guesses(self, batch: int = 1, seed: int = 0, large: bool = False) -> Iterator[Guess]:
        """Yield the guesses to try, leaving out those that give the same shapes."""
        images = (shape_of(feed.declared) or () for feed in self.graph.feeds)
        first = LARGE_IMAGES if large and any(len(shape) == 4 and {1, 3} & {*shape[1::2]} for shape in images) else ()
        sized = [*first, *map(Guess, SIZES), Guess(1, past=True), Guess(AUDIO_SIZE)]
        plain = [guess._replace(batch=size, seed=seed) for size in (batch, 1) for guess in sized]
        seen: set[object] = set()
        for guess in (*plain, *(guess._replace(cautious=True) for guess in plain[-len(sized) :][:2])):
            shapes = tuple(self._shape(feed, guess) for feed in self.graph.feeds)
            too_long = any(shape.count(AUDIO_SIZE) > 1 for shape in shapes) and guess.size == AUDIO_SIZE
            if (shapes, guess.cautious) not in seen and not too_long and (not seen or self._fits(shapes)):
                seen.add((shapes, guess.cautious))
                yield guess

    def feeds(self, guess: Guess) -> Feeds:
        rng = np.random.default_rng(guess.seed)
        shapes = {feed: self._shape(feed, guess) for feed in self.graph.feeds if not _is_optional(feed)}
        if not self._fits(tuple(shapes.values())):
            raise CannotRunError(f"its inputs would take over {MAX_INPUT_BYTES:,} bytes. Pass your own with --input")
        length = next((shape[1] for shape in shapes.values() if len(shape) > 1), guess.size)
        made: Feeds = {}
        for feed, shape in shapes.items():
            if (value := self.given.values.get(feed.name)) is not None:
                made[feed.name] = value if value.ndim else np.full(shape, value, value.dtype)
            elif element := _sequence_element(feed):
                made[feed.name] = [_values(element, shape, guess, length, rng)]
            else:
                made[feed.name] = _values(feed, shape, guess, length, rng)
        return made

    def _fits(self, shapes: tuple[tuple[int, ...], ...]) -> bool:
        made_up = [
            math.prod(shape) * max((dtype(feed) or np.dtype(float)).itemsize, 4)
            for feed, shape in zip(self.graph.feeds, shapes, strict=False)
            if not np.ndim(self.given.values.get(feed.name, 0))
        ]
        return sum(made_up) <= MAX_INPUT_BYTES

    def _shape(self, feed: Value, guess: Guess) -> tuple[int, ...]:
        if (value := self.given.values.get(feed.name)) is not None and value.ndim:
            return value.shape
        if feed.name in self.given.shapes:
            return self.given.shapes[feed.name]
        tensor = _sequence_element(feed) or feed
        declared = shape_of(tensor.declared)
        if declared is None:
            declared = _shape_for_layer(feed)
        if None not in declared:
            return tuple(size or 0 for size in declared)
        names, past, widths = (
            _axis_names(tensor),
            _past_axis(feed, len(declared)),
            _shape_for_layer(feed, len(declared)),
        )
        sizes = []
        for axis, (size, name) in enumerate(zip(declared, names or [""] * len(declared), strict=True)):
            if size is None:
                free = guess.batch if self._is_batch(feed, axis, name, len(declared)) else guess.size
                free = guess.width if guess.width and axis == 3 else free
                size = self.known.get(name, 0 if axis == past and not guess.past else widths[axis] or free)
            sizes.append(size)
        return tuple(sizes)

    def _is_batch(self, feed: Value, axis: int, name: str, rank: int) -> bool:
        if _BATCH.search(name) or (name and name in self.batch_names):
            return True
        return (rank > 1 or _is_length(feed)) if axis == 0 else axis == 1 and self._is_state(feed)

    def _is_state(self, feed: Value) -> bool:
        """A recurrent state is `(layers, batch, hidden)`, where other inputs have their batch first."""
        first, *rest = shape_of(feed.declared) or (None,)
        if first is None or len(rest) != 2 or rest[1] is None:
            return False
        if any((shape_of(other.declared) or (1,))[0] is None for other in self.graph.feeds):
            return True
        return any(node.facts.role(slot) is Role.STATE and node.facts.kind is Kind.LAYER for node, slot in _near(feed))


def _axis_names(feed: Value) -> list[str]:
    dims = feed.declared.tensor_type.shape.dim if feed.declared else ()
    return [str(dim.dim_param) if dim.dim_param != "?" else "" for dim in dims]


def _is_optional(feed: Value) -> bool:
    return feed.declared is not None and feed.declared.HasField("optional_type")


def _sequence_element(feed: Value) -> Value | None:
    if feed.declared is None or not feed.declared.HasField("sequence_type"):
        return None
    element = Value(feed.name)
    element.declared = feed.declared.sequence_type.elem_type
    return element


def _near(feed: Value) -> Iterator[tuple[Node, int]]:
    """Yield the inputs that a feed reaches by rearrangement and by shifts."""

    def through(node: Node) -> bool:
        return node.facts.kind is Kind.MOVE or node.has(Trait.KEEPS_INDICES)

    reached = {feed}
    for node in walks.downstream(feed, through):
        yield from ((node, slot) for slot, value in enumerate(node.inputs) if value in reached)
        if through(node) and node.output and not reached.isdisjoint(node.operands()):
            reached.add(node.output)


def _is_length(feed: Value) -> bool:
    recurrent = any(slot == node.facts.lengths for node, slot in readers(feed))
    return recurrent or bool(_LENGTH.search(feed.name))


def _past_axis(feed: Value, rank: int) -> int | None:
    """A key-value cache is joined to computed values and handed back, or goes to an attention operator's past."""
    for node, slot in _near(feed) if rank >= 3 else ():
        if slot in node.facts.past:
            return rank - 2
        if node.has(Trait.JOINS) and slot == 0 and len(node.inputs) == 2 and _is_handed_back(node):
            return int(node.attribute("axis", 0)) % rank
    return None


def _is_handed_back(concat: Node) -> bool:
    new = concat.inputs[1]
    after = [concat, *walks.downstream(concat.output, lambda reader: reader.facts.kind is Kind.MOVE)]
    outputs = (node.output for node in after if node.facts.kind is Kind.MOVE)
    return bool(new and new.producer and not new.static) and any(value and value.is_output for value in outputs)


def _shape_for_layer(feed: Value, rank: int | None = None) -> tuple[int | None, ...]:
    """The sizes that a layer which reads the input directly asks of it."""
    for node, slot in readers(feed):
        weight = node.inputs[1].stored if slot == 0 and len(node.inputs) > 1 and node.inputs[1] else None
        if weight and node.facts.layout == "conv" and len(weight.shape) == (rank or len(weight.shape)) > 2:
            return None, weight.shape[1] * node.attribute("group", 1), *[None] * (len(weight.shape) - 2)
        if weight and node.facts.layout == "matmul" and len(weight.shape) == 2 and not node.attribute("transA"):
            return *[None] * ((rank or 2) - 1), weight.shape[bool(node.attribute("transB"))]
    return (None,) * (2 if rank is None else rank)


def _index_limit(feed: Value) -> int | None:
    """The number of rows of the smallest table that the input indexes."""
    limits = []
    for node, slot in _near(feed):
        table = origin(node.input(node.facts.tables.get(slot)))
        if table and table.shape:
            limits.append(table.shape[node.attribute("axis", 0) % len(table.shape)])
    return min(limits, default=None)


def _values(feed: Value, shape: tuple[int, ...], guess: Guess, length: int, rng: np.random.Generator) -> Array:
    wanted = dtype(feed)
    if wanted is None:
        raise CannotRunError(f"input {feed.name!r} is not a tensor, so no value can be made up. Pass --no-verify")
    if wanted.kind == "O":
        return np.full(shape, "a", object)
    if wanted.kind == "b":  # A lone flag picks a decoder's branch: the first step goes with an empty past.
        return np.full(shape, math.prod(shape) > 1 or bool(_MASK.search(feed.name)) or guess.past)
    if "int" in wanted.name:
        values = np.asarray(_integers(feed, shape, wanted, length, rng))
        return (values % 2 if guess.cautious and _index_limit(feed) else values).astype(wanted)
    if _MASK.search(feed.name) or (len(shape) <= 1 and math.prod(shape) <= 4):  # a mask, or a few settings
        return np.ones(shape, wanted)
    values = 1 - rng.random(shape, np.float32) if guess.cautious else rng.standard_normal(shape, np.float32)
    return np.asarray(values).astype(wanted, copy=False)


def _integers(feed: Value, shape: tuple[int, ...], wanted: np.dtype[Any], length: int, rng: np.random.Generator) -> Any:
    if limit := _index_limit(feed):
        return rng.integers(0, limit, shape)
    if len(shape) <= 1 and _is_length(feed):
        return np.full(shape, 0 if "past" in feed.name else length)
    if len(shape) == 2 and "position" in feed.name:
        return np.broadcast_to(np.arange(shape[1]), shape)
    if not shape:  # a switch, such as a sample rate: take the value that the graph compares it with
        compared = (scalar(node.input(1 - slot)) for node, slot in _near(feed) if node.has(Trait.MATCHES))
        return next((value for value in compared if value is not None), 1)
    if wanted.name in ("int8", "uint8") and not _MASK.search(feed.name):  # pixels or quantized values
        return rng.integers(0, 256, shape, np.uint8)
    return np.ones(shape)
