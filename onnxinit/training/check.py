"""Prove that the converted graph computes what the file does, and that a gradient reaches every parameter."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxinit.compare.outputs import largest_change
from onnxinit.errors import CannotRunError, OnnxInitError, some
from onnxinit.graph import walks
from onnxinit.graph.nodes import Node, Value, readers
from onnxinit.graph.stored import Array, Stored
from onnxinit.ops.facts import Trait
from onnxinit.runtime.inputs.maker import Guess, InputMaker
from onnxinit.runtime.outputs import not_finite
from onnxinit.runtime.probe.graph import Tap
from onnxinit.runtime.probe.observe import Observation, observe
from onnxinit.runtime.seeds import is_random
from onnxinit.structure.context import Context
from onnxinit.training.mode import Mode
from onnxinit.training.program import NEXT_STEP, Converted, Trace, described, has_gradient

BATCH = 2  # where the batch size is free, to see that it really is
MAX_CHANGE = 0.01  # as between a device and the CPU. Rounding gives far less, and a wrong operator far more.
ON_CPU = Mode(torch.device("cpu"))


class _NotTracedError(OnnxInitError):
    """PyTorch fails on inputs that ONNX Runtime takes."""


def check_against_runtime(
    converted: Converted, tensors: Sequence[Tensor], parameters: Mapping[Stored, Tensor], maker: InputMaker
) -> Observation:
    """Return ONNX Runtime's run."""
    context = converted.context
    with torch.enable_grad():
        try:
            expected, trace = compare_with_runtime(converted, tensors, maker, maker.guesses(BATCH))
        except _NotTracedError:  # ONNX Runtime lets an image be smaller than its pooling, and PyTorch does not.
            expected, trace = compare_with_runtime(converted, tensors, maker, maker.guesses(BATCH, large=True))
        gradients = trace.gradients(list(parameters.values()))
    cut_off = [stored for stored, gradient in zip(parameters, gradients, strict=True) if gradient is None]
    _require_no_cut(context, trace, cut_off)
    return expected


def compare_with_runtime(
    converted: Converted, tensors: Sequence[Tensor], maker: InputMaker, guesses: Iterable[Guess]
) -> tuple[Observation, Trace]:
    """Run both on the same inputs. Random values, and the order of ranked ones, are taken from ONNX Runtime."""
    context = converted.context
    nodes = context.graph.main.nodes
    taken = [value for node in nodes if is_random(node.proto) for value in node.outputs if value]
    taken += [value for node in nodes if node.has(Trait.RANKS) for value in node.outputs[1:] if value]
    try:
        expected = _fetch(context, taken, maker, guesses)
        if not_finite(expected.outputs, context):
            expected = _fetch(context, taken, maker, [expected.guess._replace(cautious=True)])
    except CannotRunError as error:
        raise CannotRunError(f"ONNX Runtime has to run the model as a check, which fails: {error}.") from error
    if names := not_finite(expected.outputs, context):
        raise OnnxInitError(f"Output {some(names)} is not finite, so it has no gradient. See `onnxinit signal`.")
    try:
        trace = converted.trace(expected.inputs, tensors, ON_CPU, _arrays(expected, taken))
    except OnnxInitError as error:
        raise _NotTracedError(f"{error} {maker.advice()}, or export the model without that node.") from error
    outputs = dict(zip(expected.outputs, map(_to_numpy, trace.outputs), strict=True))
    change = largest_change(outputs, expected.outputs, context.output_terms)
    if not change <= MAX_CHANGE:
        raise _difference_error(context, trace, maker, expected.guess, change)
    return expected, trace


def _fetch(context: Context, values: Iterable[Value], maker: InputMaker, guesses: Iterable[Guess]) -> Observation:
    taps = [Tap(value, lambda point: point.fetch(point.output)) for value in values]
    return observe(context, taps, maker, guesses, needs_outputs=True)


def _arrays(observation: Observation, values: Iterable[Value]) -> dict[Value, Array]:
    return {value: array for value in values if (array := observation.array(value)) is not None}


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_to_numpy(each) for each in value]
    return value.detach().numpy() if isinstance(value, Tensor) else value


def _difference_error(context: Context, trace: Trace, maker: InputMaker, guess: Guess, change: float) -> OnnxInitError:
    """A second run, which keeps every value, finds the first node that is wrong."""
    computed = [value for value, tensor in trace.values.items() if isinstance(tensor, Tensor)]
    where = ""
    for value, array in _arrays(_fetch(context, computed, maker, [guess]), computed).items():
        ours, theirs = ({"": np.asarray(np.nan_to_num(each))} for each in (_to_numpy(trace.values[value]), array))
        if value.producer and not largest_change(ours, theirs, {}) <= MAX_CHANGE:
            where = f", first in {described(value.producer)}"
            break
    return OnnxInitError(f"onnx2fx's outputs are {change:.2g} away from ONNX Runtime's{where}. {NEXT_STEP}.")


def _require_no_cut(context: Context, trace: Trace, cut_off: list[Stored]) -> None:
    """A parameter in a branch that the run did not take gets no gradient either, and nothing is wrong with it."""

    def following(values: Iterable[Value | None]) -> list[Node]:
        return [node for value in values for node, _ in readers(value) if not node.scope.parent]

    def passes(node: Node) -> bool:
        used = (value for value in node.outputs if value and (value.readers or value.is_output))
        return bool(node.bodies) or all(has_gradient(trace.values.get(value)) for value in used)

    values = {holding.stored: holding.values for holding in context.graph.holdings}
    for stored in cut_off:
        reached = walks.walk(following(values[stored]), lambda node: following(node.outputs))
        if cut := next((node for node in reached if not passes(node)), None):
            raise OnnxInitError(
                f"No gradient passes {described(cut)}, so {some(each.key for each in cut_off)} would not train. "
                f"To leave such a tensor as it is, pass --keep {stored.key!r}."
            )
