import math
import os
import time

import pytest
import torch

from torchdata_ext.system import machine

pytestmark = pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity"), reason="these limits are Linux's"
)


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    for name in (*machine._LOCAL_RANKS, "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


def write(root, files):
    for name, text in files.items():
        (path := root / name.replace("@", "sys/fs/cgroup")).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(f"{text}\n")
    return root


def pin(monkeypatch, own, parents):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(parents if pid else own))


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        (
            "0::/job/step",
            {"@/job/cpu.max": "250000 100000", "@/job/step/cpu.max": "max 100000"},
            2.5,
        ),
        ("0::/", {"@/cpu.max": "max 100000"}, math.inf),
        # A container sees its own group as the root, under the host's name for it.
        (
            "4:cpu,cpuacct:/docker/1f",
            {"@/cpu/cpu.cfs_quota_us": 50000, "@/cpu/cpu.cfs_period_us": 100000},
            0.5,
        ),
        ("4:cpu:/", {"@/cpu/cpu.cfs_quota_us": -1, "@/cpu/cpu.cfs_period_us": 100000}, math.inf),
    ],
)
def test_cpu_quota(tmp_path, monkeypatch, line, files, cores):
    root = write(tmp_path, {"proc/self/cgroup": line, **files})
    pin(monkeypatch, range(64), range(64))
    assert machine.cpu_quota(root) == cores
    assert machine.core_share(root) == min(cores, 64)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "@/job", machine._MEMORY_FILES[0]),
        ("4:memory:/job", "@/memory/job", machine._MEMORY_FILES[1]),
    ],
)
def test_memory_room_is_the_tightest_and_counts_idle_cache_as_free(tmp_path, line, folder, names):
    assert machine.memory_room(tmp_path) is None
    write(
        tmp_path,
        {
            "proc/self/cgroup": line,
            "proc/meminfo": "MemTotal:  64 kB\nMemFree: 1 kB\nMemAvailable:  32 kB",
        },
    )
    assert machine.memory_room(tmp_path) == (32 << 10, 64 << 10)
    limit, use, cache = names
    write(
        tmp_path,
        {
            f"{folder}/{limit}": 9000,
            f"{folder}/{use}": 8000,
            f"{folder}/memory.stat": f"a 1\n{cache} 500",
        },
    )
    assert machine.memory_room(tmp_path) == (1500, 9000)


@pytest.mark.parametrize(
    ("name", "value", "gpus", "share"),
    [
        ("LOCAL_WORLD_SIZE", "4", 0, 16),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "2", 0, 32),
        ("SLURM_STEP_TASKS_PER_NODE", "8(x2)", 0, 8),
        ("WORLD_SIZE", "2", 0, 32),
        ("WORLD_SIZE", "32", 8, 8),
    ],
)
def test_ranks_share_the_cores(tmp_path, monkeypatch, name, value, gpus, share):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    pin(monkeypatch, range(64), range(64))
    assert machine.core_share(tmp_path) == share


def test_a_rank_that_was_pinned_to_its_share_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    pin(monkeypatch, range(16, 32), range(64))
    assert machine.core_share(tmp_path) == 16


def test_cpu_demand_counts_this_processs_work():
    before, until = machine.cpu_demand(os.getpid()), time.thread_time() + 0.05
    while time.thread_time() < until:
        pass
    assert machine.cpu_demand(os.getpid()) - before > 0.03
    assert machine.cpu_demand(-1) is None
