"""A container's limits count, in both versions of Linux's control groups."""

import os

import pytest
from helpers import stack

import onnxinit
from onnxinit import machine
from onnxinit.runtime.devices import CPU
from onnxinit.runtime.limits import Budgets
from onnxinit.storage.model import Model
from onnxinit.storage.payloads import Absent

GIB = 2**30
SECOND = {
    "membership": "0::/pod/box\n",
    "pod/memory.max": GIB,
    "pod/memory.stat": f"anon {GIB // 4}\nfile {GIB // 2}\nshmem 0\n",
    "pod/box/memory.max": "max",
    "pod/box/cpu.max": "50000 100000\n",
    "pod/cpu.max": "max 100000\n",
}
# Docker shows the host's path for the group, and mounts the group itself at the top.
FIRST = {
    "membership": "4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n1:name=systemd:/\n",
    "memory/memory.limit_in_bytes": GIB,
    "memory/memory.stat": f"total_cache {GIB // 2}\ntotal_rss {GIB // 4}\n",
    "cpu,cpuacct/cpu.cfs_quota_us": 100000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(machine, "CONTROL_GROUPS", tmp_path)
        machine._quota_in_cores.cache_clear()

    yield enter
    machine._quota_in_cores.cache_clear()


@pytest.mark.parametrize("files", [FIRST, SECOND], ids=["version 1", "version 2"])
def test_its_limits_are_read_and_cached_files_count_as_free(files, container):
    container(files)
    assert (machine.usable_cores(), machine.memory()) == (1, (GIB, 3 * GIB // 4))
    assert not Budgets(Model(stack(1), payloads=[Absent("w", GIB // 2)]), CPU).fits_twice


def test_without_limits_the_machine_s_count(container):
    container({"membership": "1:cpu:/\n", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert machine.usable_cores() == os.process_cpu_count() and machine.memory().total_bytes > GIB


def test_a_head_that_no_memory_holds_is_refused_before_it_is_drawn():
    with pytest.raises(onnxinit.OnnxInitError, match=r"`classes=100000000000` needs .* GB .* Pass a smaller number"):
        onnxinit.reinit(stack(1), classes=100_000_000_000)
