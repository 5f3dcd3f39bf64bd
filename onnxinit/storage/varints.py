"""Read a tensor from `int32_data` or its kin, where each value takes as many bytes as it needs, without holding it."""

from bisect import bisect_left
from itertools import accumulate

import numpy as np

from onnxinit.storage.payloads import FileRange, Readable, chunk_numbers

STEP_BYTES = 1 << 16  # The values are counted in such steps, so that a read can start near any of them.
MORE = 0x80  # set in every byte of a value but its last
MAX_BYTES = 10  # of one value


class Varints(Readable):
    """The values of a packed field, as `raw_data` would hold them. `encoded` is the field as it stands in the file."""

    chunk_bytes = 1 << 18  # Decoding takes some twenty times that.

    def __init__(self, encoded: FileRange, value_bytes: int) -> None:
        self.encoded, self._dtype = encoded, np.dtype(f"<u{value_bytes}")
        counts = []
        for index in chunk_numbers(encoded):
            is_last = np.frombuffer(encoded.chunk(index), np.uint8) < MORE
            counts += [np.count_nonzero(is_last[at : at + STEP_BYTES]) for at in range(0, len(is_last), STEP_BYTES)]
        self._ended = [0, *accumulate(map(int, counts))]  # the values that end before each step
        self.nbytes = self._ended[-1] * value_bytes

    def read(self, start: int, stop: int) -> bytes:
        size = self._dtype.itemsize
        first, last = start // size, -(-stop // size)
        step = max(bisect_left(self._ended, first) - 1, 0)  # in which the value before the first ends
        end = min(bisect_left(self._ended, last) * STEP_BYTES, self.encoded.nbytes)
        data = np.frombuffer(self.encoded.read(step * STEP_BYTES, end) + bytes(MAX_BYTES), np.uint8)
        bounds = np.concatenate([[0], np.flatnonzero(data < MORE) + 1])
        skipped = first - self._ended[step]
        starts = bounds[skipped : skipped + last - first]
        values, goes_on = np.zeros(len(starts), self._dtype), np.ones(len(starts), bool)
        for place, shift in enumerate(range(0, 8 * size, 7)):
            part = data.take(starts + place)
            values |= (part % MORE * goes_on).astype(self._dtype) << shift
            goes_on &= part >= MORE
        return values.tobytes()[start - first * size : stop - first * size]
