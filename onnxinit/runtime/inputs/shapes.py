"""Choose the shape of each input for one guess: as given, as declared, as the graph demands, or else as guessed."""

import re
from typing import NamedTuple

from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, readers
from onnxinit.graph.shapes import Shape, dtype, shape_of
from onnxinit.ops.facts import Kind, Role, Trait
from onnxinit.runtime.inputs.axes import Demands
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.runtime.inputs.values import is_length, is_mask, near
from onnxinit.structure.context import Context

USUAL_SIZE = 32  # of a free axis
WIDTH_AXIS = 3  # of NCHW
MIN_CACHE_RANK = 3  # batch, tokens and features
_BATCH = re.compile(r"batch|^[nb]$", re.IGNORECASE)
_SUM = re.compile(r"(?P<name>.+?)\s*\+\s*(?P<more>\d+)")  # an axis such as "batch_size + 1"


class Guess(NamedTuple):
    """All that decides one set of made-up inputs."""

    size: int = USUAL_SIZE  # of each free axis
    batch: int = 1
    cautious: bool = False  # as in RunSettings
    past: int = 0  # the length of a cache
    padded: bool = False  # masks and lengths leave out the last tokens
    flipped: str = ""  # the name of a switch that gets its other value
    width: int | None = None  # of an image, where it is not `size`
    seed: int = 0
    solved: bool = False  # follow each free axis through the whole graph, which takes shape inference
    is_trial: bool = False  # shorter than usual. Its run counts only if the outputs are long all the same.


class InputShapeChooser:
    def __init__(self, context: Context, user: UserInputs) -> None:
        self.demands = Demands(context)
        self._inputs = context.graph.inputs
        self._user = user
        self._known_cache_sizes: dict[tuple[Value, int], dict[int, int]] = {}
        self._given_sizes: dict[str, int] = {}  # of named axes
        self._batch_names: set[str] = set()
        for value in self._inputs:
            names = axis_names(value)
            for name, size in zip(names, self._given_shape(value) or (), strict=False):
                if name:
                    self._given_sizes[name] = size
            if len(names) > 1 and names[0] and not is_paged(value):
                self._batch_names.add(names[0])

    def shape(self, value: Value, guess: Guess) -> tuple[int, ...]:
        given = self._given_shape(value)
        if given is not None:
            return given
        tensor = sequence_element(value) or value
        declared = shape_of(tensor.declared)
        if declared is None:
            declared = _shape_for_layer(value)
        names = axis_names(tensor) or [""] * len(declared)
        return tuple(
            self._named_size(value, axis, names[axis], len(declared), guess) if size is None else size
            for axis, size in enumerate(declared)
        )

    def _given_shape(self, value: Value) -> tuple[int, ...] | None:
        array = self._user.values.get(value.name)
        if array is not None and array.ndim:
            return array.shape
        return self._user.shapes.get(value.name)

    def _named_size(self, value: Value, axis: int, name: str, rank: int, guess: Guess) -> int:
        """Axes of one name have one size."""
        if name in self._given_sizes:
            return self._given_sizes[name]
        if guess.past and self._covers_past(value, axis, name, rank):
            return guess.past + guess.size
        more = 0
        if match := _SUM.fullmatch(name):
            name = match["name"]
            more = int(match["more"])
        if name in self._given_sizes:
            return self._given_sizes[name] + more
        return self._free_size(value, axis, name, rank, guess) + more

    def _covers_past(self, value: Value, axis: int, name: str, rank: int) -> bool:
        """A decoder's mask has a place for each cached token too. An encoder's shares its axis with its states."""
        if not is_mask(value) or axis != rank - 1 or rank < 2:
            return False
        states = (each for each in self._inputs if not is_mask(each) and "float" in str(dtype(each)))
        return not (name and any(name in axis_names(each) for each in states))

    def _free_size(self, value: Value, axis: int, name: str, rank: int, guess: Guess) -> int:
        demanded = self._cache_sizes(value, rank).get(axis - rank) or _shape_for_layer(value, rank)[axis]
        if not demanded and guess.solved:
            demanded = self._solved_size(value, axis, name)
        if demanded:
            return demanded
        if axis == _past_axis(value, rank):
            return guess.past
        if self._is_batch(value, axis, name, rank) and not (guess.solved and (value, axis) in self.demands.sliding):
            return guess.batch
        if is_paged(value):  # Each sequence has one block.
            return 1
        return guess.width if guess.width and axis == WIDTH_AXIS else guess.size

    def _solved_size(self, value: Value, axis: int, name: str) -> int | None:
        sizes = self.demands.sizes
        namesakes = (size for (other, at), size in sizes.items() if name and axis_names(other)[at] == name)
        return sizes.get((value, axis)) or next(namesakes, None)

    def _cache_sizes(self, value: Value, rank: int) -> dict[int, int]:
        """With functools.cache, a reference cycle would keep every sample until the garbage collector runs."""
        if (value, rank) not in self._known_cache_sizes:
            attention = next((node for node, slot in near(value) if slot in node.facts.past), None)
            self._known_cache_sizes[value, rank] = self.demands.of_cache(attention, rank) if attention else {}
        return self._known_cache_sizes[value, rank]

    def _is_batch(self, value: Value, axis: int, name: str, rank: int) -> bool:
        if _BATCH.search(name) or name in self._batch_names:
            return True
        if axis == 0:
            return rank > 1 or is_length(value)
        return axis == 1 and self._is_state(value)

    def _is_state(self, value: Value) -> bool:
        """A recurrent state is `(layers, batch, hidden)`, where other inputs have their batch first."""
        match shape_of(value.declared):
            case (int(), _, int()):
                return any(map(_has_free_first_axis, self._inputs)) or _is_initial_state(value)
        return False


def axis_names(value: Value) -> list[str]:
    """The declared name of each axis, or "" where it has none."""
    dims = value.declared.tensor_type.shape.dim if value.declared else ()
    return [str(dim.dim_param) if dim.dim_param != "?" else "" for dim in dims]


def is_paged(value: Value) -> bool:
    """Whether it is a paged cache or its table, whose axes count blocks."""
    for node, slot in value.readers:
        if node.facts.paged and (slot in node.facts.past or slot in node.facts.meanings):
            return True
    return False


def sequence_element(value: Value) -> Value | None:
    """If the input is a sequence, one tensor of it."""
    if value.declared is None or not value.declared.HasField("sequence_type"):
        return None
    element = Value(value.name)
    element.declared = value.declared.sequence_type.elem_type
    return element


def _has_free_first_axis(value: Value) -> bool:
    shape = shape_of(value.declared)
    return shape is not None and shape[:1] == (None,)


def _is_initial_state(value: Value) -> bool:
    return any(node.facts.role(slot) is Role.STATE and node.facts.kind is Kind.LAYER for node, slot in near(value))


def _past_axis(value: Value, rank: int) -> int | None:
    """A key-value cache is joined to computed values and handed back, or goes to an attention operator's past."""
    if rank < MIN_CACHE_RANK:
        return None
    for node, slot in near(value):
        if slot in node.facts.past:
            return None if node.facts.paged else rank - 2
        if node.has(Trait.JOINS) and slot == 0 and len(node.inputs) == 2 and _is_handed_back(node):
            return int(node.attribute("axis", 0)) % rank
    return None


def _is_handed_back(concat: Node) -> bool:
    new = concat.inputs[1]
    if not new or not new.producer or new.static:
        return False
    after = filter(walks.moves, [concat, *walks.downstream(concat.output, walks.moves)])
    return any(node.output and node.output.is_output for node in after)


def _shape_for_layer(value: Value, rank: int | None = None) -> Shape:
    """The sizes that a layer which reads the input directly asks of it. An unknown rank is that of a matrix."""
    for node, slot in readers(value):
        second = node.input(1)
        weight = second.stored if second and slot == 0 else None
        if not weight:
            continue
        weight_rank = len(weight.shape)
        if node.facts.layout == "conv" and weight_rank > 2 and rank in (None, weight_rank):
            channels = weight.shape[1] * node.attribute("group", 1)
            return (None, channels) + (None,) * (weight_rank - 2)
        if node.facts.layout == "matmul" and weight_rank == 2 and not node.attribute("transA"):
            features = weight.shape[1] if node.attribute("transB") else weight.shape[0]
            return (None,) * ((rank or 2) - 1) + (features,)
    return (None,) * (2 if rank is None else rank)
