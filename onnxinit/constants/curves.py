"""Rebuild a vector that one formula gives: positions, rotary frequencies, ALiBi's slopes, a window."""

import math

import numpy as np

from onnxinit.constants.round_numbers import ALONE, FEW, SINGLE_EPS, SUPPORTED, Array, chance_with_roots, is_round

MIN_RUN = 3  # Any two numbers are a progression.
MAX_RUNS = 3  # Long-context rotary frequencies have one run as it was, a blend, and one run divided by a factor.
COMPUTED = 8 * SINGLE_EPS  # what a power or a cosine can be off by when computed in float32
MAX_COSINES = 5  # a flat-top window's
MIN_TAPER = 0.5  # of its peak, by which a window falls. A few cosines fit any trained scale near 1.
SHAPE_DIGITS = 2  # Half precision tells no more of a base or of a window's weights, so these always pass.
MAX_UNTOLD, MAX_BASE = 8, 1e9  # times the frequencies that can be told, and the largest base of rotary ones
MAX_FREQUENCIES = 4096  # of one table of positions
# Of a wave or a window. What one may be off by grows with its peak, and beside a mask's fill that hides any values.
MAX_PEAK = 64
ENDS_ODDS = ALONE / 4  # One end is often just 1, and a learned run has a second chance by its step.
MAX_ERROR = 0.25  # of a run's step. Where rounding is coarser, any slow drift would fit.


def is_progression(values: Array, error: Array, full_length: int = 0) -> bool:
    """Whether it is a few runs, each arithmetic or geometric with a round start and a round step.

    `full_length` is that of the whole progression, if its last values are missing.
    """
    error = error + COMPUTED * abs(values)
    head = _run_length(values, error, full_length - 1)
    if not head or head == len(values):
        return bool(head)
    tail = _run_length(values[head:][::-1], error[head:][::-1], len(values) - 1, backward=True)
    return bool(tail) and _is_blend(values[head - 1 : len(values) - tail + 1], error[head - 1 : len(values) - tail + 1])


def _run_length(values: Array, error: Array, last: int, backward: bool = False) -> int:
    """Return the length of the leading run, or 0. `last` is the place of the whole vector's last value, if known."""
    for geometric in (True, False):
        line, slack = (np.log(values / values[0]), error / abs(values)) if geometric else (values - values[0], error)
        # Each value allows a range of steps. The run lasts for as long as those ranges overlap.
        steps, slack = np.arange(1, len(values)), (slack + slack[0])[1:]
        low = np.maximum.accumulate((line[1:] - slack) / steps)
        high = np.minimum.accumulate((line[1:] + slack) / steps)
        length = 1 + int(np.count_nonzero(low <= high))
        if length < MIN_RUN:
            continue
        step, doubt = (high[length - 2] + low[length - 2]) / 2, (high[length - 2] - low[length - 2]) / 2
        places = np.array([0, length - 1, last if backward else -1, 1])
        ends = values[0] * np.exp(step * places) if geometric else values[0] + step * places
        ends_error = (error[0] / abs(values[0]) + doubt * abs(places)) * abs(ends) if geometric else error.max()
        is_clear = doubt < MAX_ERROR * abs(step)
        if is_clear and length == len(values) > FEW and _has_round_ends(values, error):
            return length
        is_plain = is_clear and is_round(ends, ends_error, SUPPORTED).any()
        if is_plain and _is_round_step(step, doubt, geometric, length, last + 1, len(values)):
            return length
    return 0


def _has_round_ends(values: Array, error: Array) -> bool:
    """Whether both are round, or the roots of round numbers. Between two such ends, any step will do."""
    ends = [0, -1]
    odds = chance_with_roots(abs(values[ends]), error[ends])
    return bool(odds.max() <= ENDS_ODDS)


def _is_round_step(step: float, doubt: float, geometric: bool, *lengths: int) -> bool:
    """People write the step itself, or the span or base that some number of steps make."""
    counts = np.array([1, *{size * times - less for size in lengths if size for times in (1, 2) for less in (0, 1)}])
    odds = ALONE / len(counts)  # Each count is another chance for a learned step to pass.
    if is_round(step * counts, doubt * counts, odds).any():
        return True
    bases = np.exp(np.concatenate([-abs(step) * counts, abs(step) * counts]))
    # The slowest of a table's frequencies cannot be told, so a round base may lie any number of steps further.
    further = np.arange(1, MAX_UNTOLD * min(max(lengths), MAX_FREQUENCIES))
    further = further[abs(step) * further < math.log(MAX_BASE)]
    if geometric and is_round(round_bases := np.exp(abs(step) * further), round_bases * doubt * further, 0).any():
        return True
    return geometric and bool(is_round(bases, bases * doubt * np.tile(counts, 2), odds, SHAPE_DIGITS).any())


def _is_blend(values: Array, error: Array) -> bool:
    """Whether the values between two runs, given with one neighbour on each side, follow from the two before each."""
    if len(values) <= 2:
        return True
    before = np.stack([values[:-2], values[1:-1]], axis=1) / error[2:, None]
    weights = np.linalg.lstsq(before[1:-1], (values / error)[3:-1])[0]
    misses = abs(before @ weights - (values / error)[2:])[1:-1]
    return bool((np.diff(values) * (values[-1] - values[0]) > 0).all() and (misses <= 2 * MAX_RUNS).all())


def is_window(values: Array, error: Array) -> bool:
    """Whether it is a sum of a few cosines with round weights, as Hann's and Hamming's are, or the root of one."""
    peak = abs(values).max()
    inside = np.flatnonzero(abs(values) > SINGLE_EPS * peak)
    if len(inside) < 2 * MAX_COSINES or np.ptp(values) < MIN_TAPER * peak or peak > MAX_PEAK:
        return False
    body = slice(inside[0], inside[-1] + 1)
    values, errors, size = values[body] / peak, error[body] / peak + COMPUTED, int(body.stop - body.start)
    noise = 2 * errors[abs(values).argmax()]
    # Symmetric or periodic, with its zeros or without: twice the centre, and the period.
    for twice_centre, period in ((size - 1, size - 1), (size - 1, size + 1), (size, size), (size - 1, size)):
        for power in (1, 2):
            allowed = power * (errors + noise)
            if not _is_symmetric(values**power, allowed, twice_centre):
                continue
            waves = np.cos(np.outer(2 * np.arange(size) - twice_centre, np.arange(MAX_COSINES) * math.pi / period))
            weights = np.linalg.lstsq(waves / allowed[:, None], values**power / allowed)[0]
            if (abs(waves @ weights - values**power) <= allowed).all():
                height = peak * abs(weights.sum()) ** (1 / power)
                heights = np.array([height, 1 / height, peak * values.sum()])
                shares = np.where(abs(weights) > noise, weights / weights.sum(), 0)
                is_plain = is_round(shares, power * noise, SUPPORTED, SHAPE_DIGITS).all()
                if is_plain and shares[1] and is_round(heights, noise * heights, SUPPORTED).any():
                    return True
    return False


def _is_symmetric(values: Array, allowed: Array, twice_centre: int) -> bool:
    """Every sum of cosines about this centre is. Testing that is much faster than fitting them."""
    paired = slice(twice_centre - len(values) + 1, None)
    values, allowed = values[paired], allowed[paired]
    return bool((abs(values - values[::-1]) <= allowed + allowed[::-1]).all())


def is_bell(values: Array, error: Array) -> bool:
    """Whether it is a Gaussian about its middle, with a round deviation and a height or a sum of 1."""
    squares = (np.arange(len(values)) - (len(values) - 1) / 2) ** 2
    slack = error / values + COMPUTED
    if len(values) < MIN_RUN or values.min() <= 0 or min(abs(values.max() - 1), abs(values.sum() - 1)) > slack.max():
        return False
    drop, span = math.log(values.max() / values[0]), squares[0] - squares.min()
    doubt = 2 * slack.max() * (1 + drop)
    fits = abs(np.log(values.max() / values) - drop * (squares - squares.min()) / span) <= 2 * doubt
    deviation = np.sqrt(np.float64(span) / (2 * drop))
    return bool(doubt < MAX_ERROR * drop and fits.all() and is_round(deviation, deviation * doubt / drop, SUPPORTED))
