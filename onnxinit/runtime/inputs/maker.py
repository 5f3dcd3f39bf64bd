"""Make up inputs that a model will run on: first by a plain guess, then by what its graph demands."""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from onnxinit.errors import NAMES_SHOWN, CannotRunError
from onnxinit.graph import walks
from onnxinit.graph.nodes import Graph, Node, Value, readers
from onnxinit.graph.shapes import Shape, shape_of
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.runtime.inputs.axes import Demands
from onnxinit.runtime.inputs.user import UserInputs, dtype
from onnxinit.runtime.inputs.values import Setting, is_length, near, sample
from onnxinit.structure.inherited import UNIT_PEAK, input_range
from onnxinit.structure.quantization import Quantization

Arrays = dict[str, Any]

MAX_INPUT_BYTES = 2**30
USUAL_SIZE = 32  # of a free axis
# Tried last, for what a trace has fixed without a word: ImageNet's side, one step, a short text, BERT's length
TRACED_SIZES = (64, 224, 1, 8, 512)
SECOND_OF_AUDIO = 16000  # for a front end that is not made of convolutions
NORMAL_PEAKS = (2, 1.5 * UNIT_PEAK)  # A quantized input with a range between these takes a standard normal.
_BATCH = re.compile(r"batch|^[nb]$", re.IGNORECASE)
_SUM = re.compile(r"(.+?)\s*\+\s*(\d+)")  # an axis such as "batch_size + 1"


class Guess(NamedTuple):
    size: int
    batch: int = 1
    cautious: bool = False  # as in Setting
    past: bool = False  # give a cache a length too
    width: int | None = None  # of an image, where it is not `size`
    seed: int = 0
    solved: bool = False  # follow each free axis through the whole graph, which takes shape inference


# A scale measured on a tiny image is mostly that of its padding. Text recognizers take only a low strip.
LARGE_IMAGES = (Guess(224), Guess(32, width=1024))


class InputMaker:
    def __init__(self, graph: Graph, given: UserInputs) -> None:
        self.graph, self.given, self.demands = graph, given, Demands(graph)
        self.known: dict[str, int] = {}  # the sizes of named axes
        for feed in graph.inputs:
            value = given.values.get(feed.name)
            shape = value.shape if value is not None and value.ndim else given.shapes.get(feed.name, ())
            self.known |= {name: size for name, size in zip(_axis_names(feed), shape, strict=False) if name}
        self._of_cache = cache(self._cache_sizes)
        firsts = [names for feed in graph.inputs if len(names := _axis_names(feed)) > 1 and not self._is_paged(feed)]
        self.batch_names = {names[0] for names in firsts}

    def guesses(self, batch: int = 1, seed: int = 0, large: bool = False) -> Iterator[Guess]:
        """Yield the guesses to try, leaving out those that give the same shapes."""
        seen: set[object] = set()
        for guess in self._candidates(batch, large):
            shapes = tuple(self._shape(feed, guess) for feed in self.graph.inputs)
            too_long = any(shape.count(SECOND_OF_AUDIO) > 1 for shape in shapes) and guess.size == SECOND_OF_AUDIO
            if (shapes, guess.cautious) not in seen and not too_long and (not seen or self._fits(shapes)):
                seen.add((shapes, guess.cautious))
                yield guess._replace(seed=seed)

    def _candidates(self, batch: int, large: bool) -> Iterator[Guess]:
        declared = [shape_of(feed.declared) for feed in self.graph.inputs]
        has_image = any(shape and len(shape) == 4 and {1, 3} & {*shape[1::2]} for shape in declared)
        sized = [*(LARGE_IMAGES if large and has_image else ()), Guess(USUAL_SIZE)]
        yield sized[0]._replace(batch=batch)
        if any(shape is None or None in shape for shape in declared):
            sized += map(Guess, (*self.demands.sizes_to_try(USUAL_SIZE), *TRACED_SIZES))
            sized = [guess._replace(solved=True) for guess in (*sized, Guess(1, past=True), Guess(SECOND_OF_AUDIO))]
            yield from (guess._replace(batch=size) for size in (batch, 1) for guess in sized)
        yield from (guess._replace(cautious=True) for guess in sized[:3])

    def feeds(self, guess: Guess) -> Arrays:
        shapes = {feed: self._shape(feed, guess) for feed in self.graph.inputs if not _is_optional(feed)}
        if not self._fits(tuple(shapes.values())):
            raise CannotRunError(f"its inputs would take over {MAX_INPUT_BYTES:,} bytes. Pass your own with --input")
        sequences = (shape[1] for feed, shape in shapes.items() if len(shape) > 1 and not self._is_paged(feed))
        tokens = guess.size if any(map(self._is_paged, shapes)) else next(sequences, guess.size)
        setting, made = Setting(np.random.default_rng(guess.seed), tokens, guess.past, guess.cautious), Arrays()
        for feed, shape in shapes.items():
            if (value := self.given.values.get(feed.name)) is not None:
                made[feed.name] = value if value.ndim else np.full(shape, value, value.dtype)
            elif element := _sequence_element(feed):
                made[feed.name] = [sample(element, shape, setting)]
            else:
                made[feed.name] = sample(feed, shape, setting, self._span(feed))
        return made

    def advice(self) -> str:
        """Name what a user can give that was only guessed."""
        free = self._free_axes(Guess(USUAL_SIZE, solved=True))
        if not free:
            return "Pass real inputs with --input, or other sizes with --input-shape"
        named = [
            f"axis {axis}{f' ({name})' * bool(name)} of {feed.name!r}"
            for feed, axis in free[:NAMES_SHOWN]
            for name in _axis_names(feed)[axis : axis + 1] or [""]
        ]
        feed = free[0][0]
        sizes = enumerate(self._shape(feed, Guess(USUAL_SIZE, solved=True)))
        example = ",".join("N" if (feed, axis) in free else str(size) for axis, size in sizes)
        return f"Sizes were guessed for {', '.join(named)}. Pass --input-shape {feed.name}:{example}, or --input"

    def _free_axes(self, guess: Guess) -> list[tuple[Value, int]]:
        """Those whose size is the guess's own."""
        other = guess._replace(size=guess.size + 1, width=None)
        pairs = ((feed, self._shape(feed, guess), self._shape(feed, other)) for feed in self.graph.inputs)
        return [(feed, axis) for feed, one, two in pairs for axis in range(len(one)) if one[axis] != two[axis]]

    def _span(self, feed: Value) -> tuple[float, float] | None:
        """The range that the input's own quantizer expects, unless a standard normal suits it."""
        quantizer = next((node for node, slot in near(feed) if node.has(Trait.QUANTIZES) and not slot), None)
        quantized = Quantization(self.graph).of_value.get(quantizer.output) if quantizer and quantizer.output else None
        span = (
            input_range(quantized) if quantized and quantized.is_input and not quantized.grid.needs_no_scale else None
        )
        return span if span and not NORMAL_PEAKS[0] <= max(map(abs, span)) <= NORMAL_PEAKS[1] else None

    def _fits(self, shapes: tuple[tuple[int, ...], ...]) -> bool:
        made_up = [
            math.prod(shape) * max((dtype(feed) or np.dtype(float)).itemsize, 4)
            for feed, shape in zip(self.graph.inputs, shapes, strict=False)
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
        declared = _shape_for_layer(feed) if declared is None else declared
        names = _axis_names(tensor) or [""] * len(declared)
        sizes = list(declared)
        for axis in (axis for axis, size in enumerate(declared) if size is None):
            name, more = match.groups() if (match := _SUM.fullmatch(names[axis])) else (names[axis], 0)
            size = self.known[name] if name in self.known else self._size(feed, axis, name, declared, guess)
            sizes[axis] = self.known.get(names[axis], size + int(more))
        return tuple(size or 0 for size in sizes)

    def _size(self, feed: Value, axis: int, name: str, declared: Shape, guess: Guess) -> int:
        rank = len(declared)
        demanded = self._of_cache(feed, rank).get(axis - rank) or _shape_for_layer(feed, rank)[axis]
        if demanded := demanded or (guess.solved and self._solved_size(feed, axis, name)):
            return demanded
        if axis == _past_axis(feed, rank) and not guess.past:
            return 0
        if self._is_batch(feed, axis, name, rank) and not (guess.solved and (feed, axis) in self.demands.sliding):
            return guess.batch
        if self._is_paged(feed):  # Each sequence has one block.
            return 1
        return guess.width if guess.width and axis == 3 else guess.size

    def _solved_size(self, feed: Value, axis: int, name: str) -> int | None:
        sizes = self.demands.sizes
        namesakes = (size for (other, at), size in sizes.items() if name and _axis_names(other)[at] == name)
        return sizes.get((feed, axis)) or next(namesakes, None)

    def _cache_sizes(self, feed: Value, rank: int) -> dict[int, int]:
        attention = next((node for node, slot in near(feed) if slot in node.facts.past), None)
        return self.demands.of_cache(attention, rank) if attention else {}

    def _is_paged(self, feed: Value) -> bool:
        """Whether it is a paged cache or its table, whose axes count blocks."""
        return any(
            node.facts.paged and (slot in node.facts.past or slot in node.facts.meanings) for node, slot in feed.readers
        )

    def _is_batch(self, feed: Value, axis: int, name: str, rank: int) -> bool:
        if _BATCH.search(name) or (name and name in self.batch_names):
            return True
        return (rank > 1 or is_length(feed)) if axis == 0 else axis == 1 and self._is_state(feed)

    def _is_state(self, feed: Value) -> bool:
        """A recurrent state is `(layers, batch, hidden)`, where other inputs have their batch first."""
        first, *rest = shape_of(feed.declared) or (None,)
        if first is None or len(rest) != 2 or rest[1] is None:
            return False
        if any((shape_of(other.declared) or (1,))[0] is None for other in self.graph.inputs):
            return True
        return any(node.facts.role(slot) is Role.STATE and node.facts.kind is Kind.LAYER for node, slot in near(feed))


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


def _past_axis(feed: Value, rank: int) -> int | None:
    """A key-value cache is joined to computed values and handed back, or goes to an attention operator's past."""
    for node, slot in near(feed) if rank >= 3 else ():
        if slot in node.facts.past:
            return None if node.facts.paged else rank - 2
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
