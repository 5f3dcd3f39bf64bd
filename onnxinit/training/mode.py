"""What the operators know of the call that they run in."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Mode(NamedTuple):
    device: torch.device
    is_training: bool = False
    wants_logits: bool = False
    stretch: Fraction = Fraction(1)  # the batch's size over the file's, if the graph runs on all of it at once
    groups: Tensor | None = None  # Under `torch.vmap`, any tensor that is mapped over. See batches.py.

    def on_whole_batch(self, function: Callable[..., Any], given: list[Tensor], axis: int) -> Any:
        """Call a function of tensors that have their batch on this axis, as its results must.

        Under `torch.vmap` the graph sees one group of samples at a time, and the function still sees them all.
        """
        if self.groups is None:
            return function(*given)
        return _WholeBatch.apply(function, axis, self.groups, *given)


class _WholeBatch(torch.autograd.Function):
    """Only its rule for `torch.vmap` ever runs. That calls plain operators, which autograd follows by itself."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """`torch.vmap` requires it."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Any, axis: int, groups: Tensor, *given: Tensor) -> Any:
        count = info.batch_size
        whole = []
        for tensor, mapped_axis in zip(given, in_dims[-len(given) :], strict=True):
            grouped = tensor.expand(count, *tensor.shape) if mapped_axis is None else tensor.movedim(mapped_axis, 0)
            whole.append(grouped.movedim(0, axis).flatten(axis, axis + 1))
        return tuple(result.unflatten(axis, (count, -1)) for result in function(*whole)), axis
