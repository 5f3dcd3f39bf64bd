"""The cores and the memory that this process may use, which in a container are fewer than the machine has.

Neither Python nor psutil reads a container's limits. They are those of Linux's control groups, in either version:
https://docs.kernel.org/admin-guide/cgroup-v2.html
"""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

MAX_THREADS = 16  # More writers would outrun any disk, and each holds a few chunks.
MEMBERSHIP = Path("/proc/self/cgroup")
CONTROL_GROUPS = Path("/sys/fs/cgroup")
# For each version: the file with the limit, and the counters in memory.stat of what the kernel cannot drop.
_MEMORY_FILES = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}


class Memory(NamedTuple):
    total_bytes: int
    available_bytes: int


def usable_cores() -> int:
    """More threads than a quota allows would use it up early, and then all wait."""
    cores = os.process_cpu_count() or 1
    return min(cores, _quota_in_cores() or cores)


def fixed_threads() -> int:
    """For a run that decides an output's bytes. The order of its sums must be the same throughout one machine."""
    return min(os.cpu_count() or 1, MAX_THREADS)


def memory() -> Memory:
    import psutil

    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for folder in _groups("memory"):
        for limit_file, counters in _MEMORY_FILES.items():
            with suppress(OSError, ValueError):  # It is of the other version, or its limit is "max".
                limit = int((folder / limit_file).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                total = min(total, limit)
                available = min(available, limit - sum(int(counts.get(name, 0)) for name in counters))
    return Memory(total, available)


@cache
def _quota_in_cores() -> int | None:
    quotas = []
    for folder in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _groups(controller: str) -> list[Path]:
    """This process's group and those above it, any of which may have a limit. Other systems have none."""
    folders = []
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # Version 2 names none.
                group = Path(path.lstrip("/"))
                folders += [CONTROL_GROUPS / controllers / each for each in (group, *group.parents)]
    return folders
