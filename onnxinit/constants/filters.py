"""Rebuild a bank of triangular filters, such as the mel filters of a spectrogram."""

import numpy as np

from onnxinit.constants.curves import COMPUTED
from onnxinit.constants.round_numbers import FEW, Array, Precision

SMOOTH = 0.2  # the most that the spacing of mel filters changes from one to the next, as a share of the largest
MIN_WIDE_BINS = 4  # The samples of a narrower filter do not tell its centre and its height.
MAX_BEND = 0.01  # by which the growth from one filter to the next may change. Kaldi's sides are slightly curved.
KINK_FILTERS = 3  # that feel the change from Slaney's linear part to his logarithmic one


def is_filter_bank(matrix: Array, precision: Precision) -> bool:
    """Whether its rows are overlapping triangles whose distances grow evenly, all of one height or of one area."""
    rows = matrix[matrix.any(axis=1)].astype(np.float64)
    if len(rows) < FEW or (rows < 0).any() or np.count_nonzero(rows, axis=0).max() != 2 or not _are_hills(rows):
        return False
    bins = np.arange(rows[0].argmax() + 1, rows[-1].argmax())
    inside, slack = rows[:, bins].T, 4 * precision.error(1.0) + 2 * COMPUTED * rows.shape[1]
    # Where two triangles overlap, one rises as the other falls. At a height of 1 they add up to 1, and their centres,
    # weighted by them, add up to the bin's number.
    gains, weighted = np.linalg.lstsq(inside, np.stack([np.ones(len(bins)), bins], axis=1))[0].T
    if (abs(inside @ gains - 1) > slack).any():
        return False
    widths = np.count_nonzero(rows, axis=1)
    wide = slice(np.flatnonzero(widths[:-1] < MIN_WIDE_BINS).max(initial=0) + 1, -1)
    centres = (weighted / gains)[wide]
    is_on_bins = (abs(centres - np.rint(centres)) <= slack * rows.shape[1]).all()  # Some libraries round them.
    if not is_on_bins and not _grows_evenly(np.diff(centres), precision):
        return False
    if (abs(inside.sum(axis=1) - 1) <= slack).all():
        return True
    # Sampling a triangle that is w bins wide changes its area by at most (2 / w)^2.
    areas = rows.sum(axis=1)
    has_one_area = (abs(areas / areas[-1] - 1) <= 2 * (2 / widths) ** 2 + precision.eps).all()
    return bool(has_one_area) and _grows_evenly(gains[wide], precision)


def _are_hills(rows: Array) -> bool:
    """Whether each rises and then falls, and they follow each other without a jump."""
    steps = np.diff(rows, axis=1)
    is_rising = np.arange(steps.shape[1]) < rows.argmax(axis=1)[:, None]
    spacing = np.diff(rows @ np.arange(rows.shape[1]) / rows.sum(axis=1))
    is_in_order = spacing.min() >= -SMOOTH and abs(np.diff(spacing)).max() <= max(SMOOTH * spacing.max(), 1)
    return bool(is_in_order and np.where(is_rising, steps >= 0, steps <= 0).all())


def _grows_evenly(sizes: Array, precision: Precision) -> bool:
    is_even = abs(np.diff(np.log(sizes), 2)) <= MAX_BEND + 4 * precision.eps
    return bool(np.count_nonzero(~is_even) <= min(KINK_FILTERS, len(sizes) // 2))
