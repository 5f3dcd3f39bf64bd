"""Whether a model still computes what its source does, however its weights are stored."""

from collections.abc import Mapping

import numpy as np

from onnxinit.compare.outputs import Comparer
from onnxinit.compare.terms import Terms
from onnxinit.runtime.inputs.maker import Arrays
from onnxinit.runtime.outputs import Outputs, floats_in
from onnxinit.runtime.runner import Runner
from onnxinit.verification.health import is_from_layers
from onnxinit.verification.run import Run

MAX_CHANGE = 0.01  # Half precision stays within it.
MIN_DISTINCT = 4  # Fewer floats can match by chance, or by saturating. Integers alone always can.
TOLD_APART = 4  # A match is so many times nearer to its source than the source is to itself on another input.


def outputs_match(run: Run, source: Runner, expected: Outputs) -> bool:
    """Outputs that no layer leads to say nothing, and nor does an offset or a grid that both models have."""
    terms = source.context.output_terms
    telling = {each.name: expected[each.name] for each in source.context.graph.main.outputs if is_from_layers(each)}
    floats = [values for values in map(floats_in, telling.values()) if values is not None]
    if sum(len(np.unique(values)) for values in floats) < MIN_DISTINCT:
        return False
    changes = _changes(run.outputs, telling, terms)
    if max(changes.values()) > MAX_CHANGE:
        return False
    if not any(changes.values()):
        return True
    other = source.finite_outputs(_other_inputs(run))
    if not other:
        return True
    moves = _changes(other, telling, terms)
    return all(change * TOLD_APART <= moves[name] for name, change in changes.items() if moves[name])


def _changes(outputs: Outputs, expected: Outputs, terms: Mapping[str, Terms]) -> dict[str, float]:
    return {name: each.change for name, each in Comparer(terms).compare(outputs, expected).items()}


def _other_inputs(run: Run) -> Arrays:
    """What the user gave is turned around, so that it is as valid as before."""
    inputs = run.maker.make(run.guess._replace(seed=run.guess.seed + 1))
    return inputs | {name: np.flip(inputs[name]) for name in run.maker.user.values if name in inputs}
