"""What `trainable` and `refit` return."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxinit.results.rewrites import Written


@dataclass(frozen=True, eq=False)
class Trainable:
    """A learned tensor for a training loop. NumPy takes it as its values.

    Example: `onnxinit.trainable("model.onnx")["0.weight"].values.shape`
    """

    role: str  # such as weight, embedding, bias, scale or slope
    values: NDArray[Any]
    is_statistic: bool  # a running mean or variance, which gets no gradient
    decays: bool  # Weight decay suits weights and embeddings. He et al. spare the slopes.

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.values, dtype, copy=copy)


@dataclass(frozen=True, kw_only=True, repr=False)
class RefitResult(Written):
    """What `refit` did.

    Example: `onnxinit.refit("fresh.onnx", "model.onnx").not_given`
    """

    given: tuple[str, ...]
    cast: tuple[str, ...]  # of those, the floats that had another width
    not_given: tuple[str, ...]  # of the learned tensors
    tied: tuple[str, ...] = ()  # not given themselves, and filled from the tensor that they are tied to
    random: tuple[str, ...] = ()  # that are still random, which only `partial` allows
    redone: tuple[str, ...] = ()  # what the exporter had done to a checkpoint's tensors, and was done again
