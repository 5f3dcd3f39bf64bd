"""The shortcuts of the tests of values give the answers of the full ones."""

import numpy as np
import pytest

from onnxinit.constants import curves, noise
from onnxinit.constants.round_numbers import Precision

SINGLE = Precision.of(np.dtype(np.float32))


@pytest.mark.parametrize("special", [0.0, np.inf, np.nan])
def test_first_occurrences_are_those_of_numpy(special):
    values = np.random.default_rng(0).integers(0, 500, 5000).astype(float)
    values[7::90] = special
    for ours, theirs in zip(noise._first_occurrences(values), np.unique(values, return_index=True), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("rows_on_curves", "is_noise"), [(0, True), (40, True), (100, False), (200, False)])
def test_a_sample_of_a_large_table_tells_its_share_of_curves(axis, rows_on_curves, is_noise):
    rng = np.random.default_rng(1)
    table = rng.uniform(-1, 1, (200, 200))
    table[:rows_on_curves] = np.sin(np.outer(rng.uniform(0.1, 2, rows_on_curves), np.arange(200)))
    assert len(np.unique(table)) > 4 * noise.MAX_RUNS
    assert noise.is_noise(np.moveaxis(table, 1, axis).astype(np.float32), SINGLE) is is_noise


@pytest.mark.parametrize("window", [np.hanning(64), np.hamming(65)[:-1], np.sqrt(np.hanning(65)[:-1]), np.blackman(33)])
def test_a_window_passes_whether_it_is_symmetric_or_periodic(window):
    values = window.astype(np.float32).astype(float)
    assert curves.is_window(values, SINGLE.error(values))
    values[5] *= 1.01
    assert not curves.is_window(values, SINGLE.error(values))
