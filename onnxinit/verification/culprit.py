"""Find the layer at which a converted model parts from its source, if one layer accounts for that.

Where every layer adds a little, as under int8, the first one that is off is no cause, and none is named.
"""

from typing import NamedTuple

import numpy as np

from onnxinit.errors import CannotRunError
from onnxinit.graph.nodes import Value
from onnxinit.graph.stored import Array
from onnxinit.runtime.devices import Device
from onnxinit.runtime.outputs import floats_in, rms
from onnxinit.runtime.probe.graph import Tap, TapPoint
from onnxinit.runtime.probe.observe import observe
from onnxinit.structure.context import Context
from onnxinit.verification.trials import Trial

JUMP = 10  # Its error is so many times that of any earlier layer. Rounding errors grow more slowly.
SHARE = 0.5  # of the largest error of any layer. With less, most of the error comes later.


class Side(NamedTuple):
    """One of the two things that are compared."""

    context: Context
    device: Device


def find_culprit(ours: Side, theirs: Side, trial: Trial, change: float) -> str | None:
    """`change` is that of the outputs. Only layers whose outputs have the same name in both models can be compared."""
    namesakes = {value.name: value for node in ours.context.graph.main.nodes for value in node.outputs if value}
    outputs = {node: theirs.context.quantization.layer_output(node) for node in theirs.context.graph.main.nodes}
    layers = {node: output for node, output in outputs.items() if output and output.name in namesakes}
    try:
        found = _values(ours, [namesakes[output.name] for output in layers.values()], trial)
        expected = _values(theirs, list(layers.values()), trial)
    except CannotRunError:
        return None
    errors = list(map(_relative_error, found, expected, strict=True))
    largest = max(errors, default=0)
    if JUMP * largest < min(change, 1):  # The error arises behind the layers.
        return None
    least = SHARE * min(largest, 1)  # Past 1, two tensors are unrelated.
    earlier = 0.0
    for node, error in zip(layers, errors, strict=True):
        if error > least:
            return node.name if error > JUMP * earlier else None
        earlier = max(earlier, error)
    return None


def _values(side: Side, values: list[Value], trial: Trial) -> list[Array | None]:
    taps = [Tap(value, _fetch_output) for value in values]
    observation = observe(side.context, taps, trial.maker, [trial.guess], side.device, exact=True)
    return [observation.array(value) for value in values]


def _fetch_output(point: TapPoint) -> None:
    point.fetch(point.output)


def _relative_error(found: Array | None, expected: Array | None) -> float:
    """It is 0 for two that cannot be compared."""
    new, old = floats_in(found), floats_in(expected)
    if new is None or old is None or new.shape != old.shape or not old.any():
        return 0
    return rms(new - old) / rms(old) if np.isfinite(new - old).all() else 0
