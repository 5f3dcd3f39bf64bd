"""The size of the gradient at chosen values, for `signal --backward`."""

import math
from collections.abc import Collection, Iterable

import torch

from onnxinit.graph.nodes import Value
from onnxinit.runtime.inputs.maker import Guess, InputMaker
from onnxinit.structure.context import Context
from onnxinit.training.check import ON_CPU, compare_with_runtime
from onnxinit.training.program import Converted, has_gradient, tensor_of


def measure_gradients(
    context: Context, values: Collection[Value], maker: InputMaker, guesses: Iterable[Guess]
) -> dict[Value, float]:
    """Return the RMS at each value of the main graph, for a gradient of RMS 1 at the logits."""
    converted = Converted(context)
    tensors = [tensor_of(slot.stored) for slot in converted.graph.slots]
    with torch.no_grad():
        inputs = compare_with_runtime(converted, tensors, maker, guesses)[0].inputs
    with torch.enable_grad():
        trace = converted.trace(inputs, tensors, ON_CPU._replace(wants_logits=True), watched=values)
        watched = [value for value in values if has_gradient(trace.values.get(value))]
        gradients = trace.gradients([trace.values[value] for value in watched])
    return {value: _rms(gradient) for value, gradient in zip(watched, gradients, strict=True)}


def _rms(gradient: torch.Tensor | None) -> float:
    """In float64, where no float32 vanishes when squared."""
    return 0.0 if gradient is None else math.sqrt(gradient.double().square().mean().item())
