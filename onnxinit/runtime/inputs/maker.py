"""Make up inputs that a model will run on: first by a plain guess, then by what its graph demands."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxinit.errors import NAMES_SHOWN, CannotRunError, some
from onnxinit.graph.nodes import Value
from onnxinit.graph.shapes import dtype, shape_of
from onnxinit.ops.facts import Trait
from onnxinit.runtime.inputs.shapes import USUAL_SIZE, InputShapeChooser, axis_names, is_paged, sequence_element
from onnxinit.runtime.inputs.shapes import Guess as Guess
from onnxinit.runtime.inputs.user import UserInputs
from onnxinit.runtime.inputs.values import RunSettings, is_mask, is_settings, is_switch, make_values, near
from onnxinit.structure.context import Context
from onnxinit.structure.inherited import UNIT_PEAK, input_range
from onnxinit.structure.work import predicts_sizes

Arrays = dict[str, Any]  # the inputs of one run, by name
InputShapes = dict[Value, tuple[int, ...]]

MAX_INPUT_BYTES = 2**30
MIN_VALUE_BYTES = 4  # Narrower floats are drawn as float32 first.
FITTING_SEED = 100  # far from the first few, which checks use
FITTING_BATCH = 4  # where the batch size is free
IMAGENET_SIDE = 224
# A scale measured on a tiny image is mostly that of its padding. Text recognizers take only a low strip.
LARGE_IMAGES = (Guess(IMAGENET_SIDE), Guess(USUAL_SIZE, width=1024))
# Tried last, in case tracing fixed a size that the file calls dynamic: images, one step, a short text, BERT's length
TRACED_SIZES = (64, IMAGENET_SIDE, 1, 8, 512)
# For a model that predicts sizes. Fresh weights can make those 20 times too large, and then a run takes as much longer.
FEW_TOKENS = 3
SECOND_OF_AUDIO = 16000  # for a front end that is not made of convolutions
CAUTIOUS_GUESSES = 3  # The first sizes are tried again with cautious values.
NORMAL_PEAKS = (2, 1.5 * UNIT_PEAK)  # A quantized input with a range between these takes a standard normal.


class InputMaker:
    """Proposes guesses, and makes the inputs for each. What the user gave is used as it is."""

    def __init__(self, context: Context, user: UserInputs, is_drawn: bool = False) -> None:
        """`is_drawn` says that the weights are fresh, and owe nothing to trained ones."""
        self.user = user
        self._is_drawn = is_drawn
        self._context = context
        self._inputs = context.graph.inputs
        self._chooser = InputShapeChooser(context, user)

    @property
    def makes_up_values(self) -> bool:
        """Whether the user has left the values of some input open."""
        return any(value.name not in self.user.values for value in self._inputs)

    def with_sample(self, user: UserInputs) -> InputMaker:
        return InputMaker(self._context, user, self._is_drawn)

    def makes_up_cache(self, guess: Guess) -> bool:
        """Whether some input's shape depends on the length of the past."""
        longer = guess._replace(past=guess.past + 1)
        caches = (value for value in self._inputs if not is_mask(value))
        return any(self._chooser.shape(value, guess) != self._chooser.shape(value, longer) for value in caches)

    def switches(self, guess: Guess) -> list[str]:
        """The names of the made-up inputs that pick one of two ways."""
        made_up = (value for value in self._inputs if value.name not in self.user.values)
        return [value.name for value in made_up if is_switch(value, self._chooser.shape(value, guess))]

    def guesses(self, batch: int = 1, seed: int = 0, large: bool = False) -> Iterator[Guess]:
        """Yield the guesses to try, leaving out those that give the same shapes. `large` starts with large images."""
        seen: set[object] = set()
        for guess in self._candidates(batch, large):
            shapes = {value: self._chooser.shape(value, guess) for value in self._inputs}
            key = (tuple(shapes.values()), guess.cautious)
            if key in seen or _has_two_audio_axes(guess, shapes):
                continue
            if seen and not self._fit_in_memory(shapes):  # The first one is left to fail with a message.
                continue
            seen.add(key)
            yield guess._replace(seed=seed)

    def guesses_for_fitting(self, batch: int = FITTING_BATCH) -> Iterator[Guess]:
        """For a run that decides values. It has its own seed, so that `signal` and `verify` judge on other inputs."""
        return self.guesses(batch, FITTING_SEED, large=True)

    def _candidates(self, batch: int, large: bool) -> Iterator[Guess]:
        declared = [shape_of(value.declared) for value in self._inputs]
        sized = [Guess()]
        if large and any(map(_is_image, declared)):
            sized = [*LARGE_IMAGES, *sized]
        elif self._is_drawn and self._reads_only_tokens() and predicts_sizes(self._context.graph):
            yield Guess(FEW_TOKENS, batch, is_trial=True)
        yield sized[0]._replace(batch=batch)
        if any(shape is None or None in shape for shape in declared):
            sized += [Guess(size) for size in self._chooser.demands.sizes_to_try(USUAL_SIZE)]
            sized += [Guess(size) for size in TRACED_SIZES]
            sized += [Guess(1, past=1), Guess(SECOND_OF_AUDIO)]
            sized = [guess._replace(solved=True) for guess in sized]
            yield from (guess._replace(batch=batch) for guess in sized)
            yield from sized
        yield from (guess._replace(cautious=True) for guess in sized[:CAUTIOUS_GUESSES])

    def _reads_only_tokens(self) -> bool:
        """Whether every free size is that of a text."""
        free = [value for value, _ in self._free_axes(Guess())]
        return bool(free) and all((dtype(value) or np.dtype(float)).kind in "iu" for value in free)

    def make(self, guess: Guess) -> Arrays:
        """The same guess always gives the same inputs."""
        shapes = {value: self._chooser.shape(value, guess) for value in self._inputs if not _is_optional(value)}
        if not self._fit_in_memory(shapes):
            raise CannotRunError(f"its inputs would take over {MAX_INPUT_BYTES:,} bytes. Pass your own with --input")
        rng = np.random.default_rng(guess.seed)
        tokens = _tokens(shapes, guess)
        settings = RunSettings(rng, tokens, guess.past > 0, guess.padded, guess.flipped, guess.cautious)
        made = Arrays()
        for value, shape in shapes.items():
            given = self.user.values.get(value.name)
            if given is not None:
                made[value.name] = given if given.ndim else np.full(shape, given, given.dtype)
            elif element := sequence_element(value):
                made[value.name] = [make_values(element, shape, settings)]
            else:
                made[value.name] = make_values(value, shape, settings, self._quantized_range(value))
        return made

    def advice(self) -> str:
        """Name what a user can give that was only guessed."""
        guess = Guess(solved=True)
        free = self._free_axes(guess)
        settings = [value.name for value in self._inputs if self._is_made_up_setting(value, guess)]
        guessed = f"Values were guessed for {some(settings)}. " if settings else ""
        if not free:
            return f"{guessed}Pass real inputs with --input" if self.makes_up_values else "Check the given inputs"
        named = ", ".join(_describe_axis(value, axis) for value, axis in free[:NAMES_SHOWN])
        first, _ = free[0]
        sizes = enumerate(self._chooser.shape(first, guess))
        example = ",".join("N" if (first, axis) in free else str(size) for axis, size in sizes)
        return f"{guessed}Sizes were guessed for {named}. Pass --input-shape {first.name}:{example}, or --input"

    def _is_made_up_setting(self, value: Value, guess: Guess) -> bool:
        """A few numbers, such as a threshold or a rate, are the likeliest to need one right value."""
        return value.name not in self.user.values and is_settings(self._chooser.shape(value, guess))

    def _free_axes(self, guess: Guess) -> list[tuple[Value, int]]:
        """Those whose size is the guess's own."""
        larger = guess._replace(size=guess.size + 1)
        free = []
        for value in self._inputs:
            sizes = zip(self._chooser.shape(value, guess), self._chooser.shape(value, larger), strict=True)
            free += [(value, axis) for axis, (one, other) in enumerate(sizes) if one != other]
        return free

    def _quantized_range(self, value: Value) -> tuple[float, float] | None:
        """The range that the input's own quantizer expects, unless a standard normal suits it."""
        quantizer = next((node for node, slot in near(value) if node.has(Trait.QUANTIZES) and slot == 0), None)
        if not quantizer or not quantizer.output:
            return None
        quantized = self._context.quantization.of_value.get(quantizer.output)
        if not quantized or not quantized.is_input or quantized.grid.needs_no_scale:
            return None
        expected = input_range(quantized)
        lowest, highest = NORMAL_PEAKS
        if not expected or lowest <= max(map(abs, expected)) <= highest:
            return None
        return expected

    def _fit_in_memory(self, shapes: InputShapes) -> bool:
        total = 0
        for value, shape in shapes.items():
            is_given_whole = np.ndim(self.user.values.get(value.name, 0)) > 0
            if not is_given_whole:
                total += math.prod(shape) * max((dtype(value) or np.dtype(float)).itemsize, MIN_VALUE_BYTES)
        return total <= MAX_INPUT_BYTES


def _is_image(shape: tuple[int | None, ...] | None) -> bool:
    """Whether it is NCHW or NHWC, in grey or in colour."""
    match shape:
        case (_, 1 | 3, _, _) | (_, _, _, 1 | 3):
            return True
    return False


def _has_two_audio_axes(guess: Guess, shapes: InputShapes) -> bool:
    return guess.size == SECOND_OF_AUDIO and any(shape.count(SECOND_OF_AUDIO) > 1 for shape in shapes.values())


def _tokens(shapes: InputShapes, guess: Guess) -> int:
    """The length of each sequence: the second axis of the first input that has one."""
    if any(map(is_paged, shapes)):
        return guess.size
    return next((shape[1] for shape in shapes.values() if len(shape) > 1), guess.size)


def _is_optional(value: Value) -> bool:
    return value.declared is not None and value.declared.HasField("optional_type")


def _describe_axis(value: Value, axis: int) -> str:
    names = axis_names(value)
    if axis < len(names) and names[axis]:
        return f"axis {axis} ({names[axis]}) of {value.name!r}"
    return f"axis {axis} of {value.name!r}"
