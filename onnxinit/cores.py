"""How many threads to work with."""

import os

MAX_THREADS = 16  # More writers would outrun any disk, and each holds a few chunks.


def usable_cores() -> int:
    """Those that this process may run on."""
    return os.process_cpu_count() or 1


def fixed_threads() -> int:
    """For a run that decides an output's bytes. The order of its sums must be the same throughout one machine."""
    return min(os.cpu_count() or 1, MAX_THREADS)
