"""A failed tolerance names a layer only if that accounts for the error."""

import numpy as np
import pytest
from helpers import noise, stack
from onnx import numpy_helper

import onnxinit


def failure_with(errors):
    """`errors` has the relative error of each layer's weight."""
    source, changed = (onnxinit.reinit(stack(len(errors)), kaiming=True).model for _ in range(2))
    weights = [tensor for tensor in changed.graph.initializer if len(tensor.dims) == 2]
    for seed, (tensor, error) in enumerate(zip(weights, errors, strict=True)):
        values = numpy_helper.to_array(tensor)
        moved = values + error * values.std() * noise(*values.shape, seed=seed + 100)
        tensor.CopyFrom(numpy_helper.from_array(moved.astype(np.float32), tensor.name))
    with pytest.raises(onnxinit.OnnxInitError, match="past the tolerance") as caught:
        onnxinit.verify(changed, source, tolerance=0.01)
    return str(caught.value)


def test_the_layer_with_the_fault_is_named_and_not_one_that_rounds():
    assert "starts at 'fc3'" in failure_with([0.015, 0, 0, 0.5, 0, 0])


def test_none_is_named_if_every_layer_adds_a_little():
    assert "starts at" not in failure_with([0.02] * 24)
