"""Run any number of samples through a graph that was exported for one number, such as 1.

Such a graph has that number in its shapes and its constants, where nothing tells it from other sizes. Many still run on
a whole batch, which a test shows. Any other stays as it is, and `torch.vmap` maps it over groups of that many samples.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnxinit.errors import OnnxInitError, first_line
from onnxinit.graph.shapes import Shape, fits
from onnxinit.training.mode import Mode

SAME_OUTPUT = 1e-3  # relative. Another batch changes only the order of some sums.
SEQUENCE_RANK = 3  # Steps of a sequence, and recurrent states, have their batch on the second axis.

type Function = Callable[..., tuple[Any, ...]]  # of a mode and the inputs


class Batch(NamedTuple):
    size: int
    group: int  # the samples that the file takes
    axes: tuple[int | None, ...]  # of each input. None for one that all samples share.
    recurrent_outputs: Container[int] = ()  # the positions of those that a recurrent layer makes

    @property
    def groups(self) -> int:
        return -(-self.size // self.group)


def find_batch(declared: Mapping[str, Shape | None], given: Sequence[Tensor]) -> Batch | None:
    """Return None if the inputs fit the file as they are."""
    found: dict[str, tuple[int, int, int]] = {}  # the axis, the file's size and the given one
    for (name, shape), tensor in zip(declared.items(), given, strict=True):
        if shape is None or not isinstance(tensor, Tensor) or fits(tuple(tensor.shape), shape):
            continue
        axes = [axis for axis, size in enumerate(shape[: tensor.ndim]) if size not in (None, tensor.shape[axis])]
        is_plain = len(shape) == tensor.ndim and len(axes) == 1 and tensor.numel() > 0
        if not is_plain or not _may_be_batch(shape, axes[0], has_others=len(declared) > 1):
            raise _misfit(name, shape, tensor)
        found[name] = (axes[0], shape[axes[0]] or 1, tensor.shape[axes[0]])
    if not found:
        return None
    _, group, size = next(iter(found.values()))
    batch_axes: list[int | None] = []
    for (name, shape), tensor in zip(declared.items(), given, strict=True):
        if name in found and found[name][1:] != (group, size):
            raise OnnxInitError(f"Input {name!r} has {found[name][2]} samples, and another has {size}. Match them.")
        is_free = bool(shape) and shape is not None and shape[0] is None and len(tensor) == size
        batch_axes.append(found[name][0] if name in found else 0 if is_free else None)
    return Batch(size, group, tuple(batch_axes))


def _may_be_batch(shape: Shape, axis: int, has_others: bool) -> bool:
    is_second = axis == 1 and len(shape) == SEQUENCE_RANK and shape[1] == 1 and (shape[0] != 1 or has_others)
    return axis == 0 or is_second


def _misfit(name: str, shape: Shape, tensor: Tensor) -> OnnxInitError:
    spelled = ", ".join("?" if size is None else str(size) for size in shape)
    return OnnxInitError(
        f"Input {name!r} has the shape [{spelled}], which {list(tensor.shape)} does not fit. Only the batch may differ."
    )


@torch.no_grad()
def can_stretch(function: Function, mode: Mode, first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether the graph gives for two sets of random inputs at once what it gives for each.

    Tokens and masks would not show a mix-up: made-up ones have no padding, so they are alike where it counts.
    """
    if not all(isinstance(each, Tensor) and each.is_floating_point() and each.ndim for each in first):
        return False
    try:
        together = function(mode._replace(stretch=Fraction(2)), *map(torch.cat, zip(first, second, strict=True)))
        for both, one, other in zip(together, function(mode, *first), function(mode, *second), strict=True):
            apart = torch.cat([one, other]).double()
            between = (one.double() - other.double()).norm()
            if both.shape != apart.shape or not (both - apart).norm() < SAME_OUTPUT * between:
                return False
    except RuntimeError, IndexError, TypeError, ValueError:  # Some shape does not fit.
        return False
    return True


def run_in_groups(function: Function, mode: Mode, batch: Batch, given: Sequence[Tensor]) -> list[Tensor]:
    def run_group(groups: Tensor, *group: Tensor) -> tuple[Any, ...]:
        return function(mode._replace(groups=groups), *group)

    axes = zip(given, batch.axes, strict=True)
    grouped = [tensor if axis is None else _split(tensor, axis, batch) for tensor, axis in axes]
    mapped = torch.vmap(run_group, in_dims=(0, *batch.axes), randomness="different")
    try:
        outputs = enumerate(mapped(torch.empty(batch.groups), *grouped))
        return [_join(output, batch, position in batch.recurrent_outputs) for position, output in outputs]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise OnnxInitError(
            f"The file takes a batch of {batch.group}, and fails on {batch.size} samples: {first_line(error)}. "
            f"If a size or a branch depends on the inputs' values, pass batches of {batch.group}."
        ) from error


@torch.no_grad()
def require_separate_samples(function: Function, mode: Mode, batch: Batch, given: Sequence[Tensor]) -> None:
    """A first axis may be time. Only if it is a batch do the outputs follow the samples into another order."""
    moved = [each if axis is None else each.roll(1, axis) for each, axis in zip(given, batch.axes, strict=True)]
    runs = [run_in_groups(function, mode, batch, inputs) for inputs in (given, given, moved)]
    for first, again, other in zip(*runs, strict=True):
        first, other = first.double(), other.double()
        limit = SAME_OUTPUT * first.norm() + 2 * (first - again.double()).norm()  # The graph may draw random values.
        axes = [axis for axis, size in enumerate(first.shape) if size == batch.size]
        if all((first.roll(1, axis) - other).norm() > limit for axis in axes):
            raise OnnxInitError(
                f"The file fixes the first axis at {batch.group}, and mixes the values along it, so that axis is no "
                f"batch. Pass {batch.group} there, not {batch.size}."
            )


def _split(tensor: Tensor, axis: int, batch: Batch) -> Tensor:
    """The first samples are repeated to fill the last group."""
    if batch.size % batch.group:
        samples = torch.arange(batch.groups * batch.group, device=tensor.device) % batch.size
        tensor = tensor.index_select(axis, samples)
    return torch.unflatten(tensor, axis, (batch.groups, batch.group))


def _join(groups: Tensor, batch: Batch, is_recurrent: bool) -> Tensor:
    """An output has its batch where an input has, or else on the first axis of that size, or else on a new one."""
    shape = groups.shape[1:]
    candidates = [*(axis for axis in batch.axes if axis is not None), *range(len(shape))]
    if is_recurrent and len(shape) >= SEQUENCE_RANK:  # Its axis of directions may have the size 1 too.
        candidates.insert(0, len(shape) - 2)
    axis = next((axis for axis in candidates if axis < len(shape) and shape[axis] == batch.group), None)
    if axis is not None:
        return groups.movedim(0, axis).flatten(axis, axis + 1).narrow(axis, 0, batch.size)
    if batch.group > 1:
        raise OnnxInitError(f"An output has no axis of {batch.group} samples. Pass batches of {batch.group}.")
    return groups
