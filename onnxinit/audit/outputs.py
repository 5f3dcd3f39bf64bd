"""Whether a model still computes what its source does, however its weights are stored."""

import numpy as np

from onnxinit.graph.stored import Array

MAX_CHANGE = 0.01  # of the outputs' std. Half precision stays within it.
MIN_DISTINCT = 4  # Fewer values can match by chance, or by saturating.


def outputs_match(pairs: list[tuple[Array | None, Array | None]], inputs: list[Array | None]) -> bool:
    """Each pair has the floats of one output, the model's and the source's. One that repeats an input says nothing."""
    given = [each for each in inputs if each is not None]
    floats = [(new, old) for new, old in pairs if old is not None and not any(np.array_equal(old, x) for x in given)]
    if not floats or sum(len(np.unique(old)) for _, old in floats) < MIN_DISTINCT:
        return False
    return all(
        new is not None and new.shape == old.shape and np.sqrt(np.mean((new - old) ** 2)) <= MAX_CHANGE * old.std()
        for new, old in floats
    )
