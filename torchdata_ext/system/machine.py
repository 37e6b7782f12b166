"""How much memory and how many cores this process may use, and how many ranks share them."""

import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch

from torchdata_ext.system.ranks import rank_and_world_size
from torchdata_ext.system.threads import usable_cores

_ROOT = Path("/")

# The files of a group's limit and use, and the name of its idle page cache, for cgroups 2 and 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
# Those of torchrun and Accelerate, Open MPI, MPICH and Slurm's srun.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of our control group and of each group above it."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = PurePosixPath(name.lstrip("/"))
            if not controllers or controller in controllers.split(","):  # Version 2 names none.
                mount = root / "sys/fs/cgroup" / (controllers and controller)
                yield from (mount / folder for folder in (group, *group.parents))


def _field(path: Path, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", path.read_text(), re.MULTILINE)
    if match is None:
        raise ValueError(f"{path} has no {name}.")
    return int(match[1])


@functools.cache
def memory_limit() -> int:
    """Return this Linux machine's bytes of RAM, or the fewer that a control group allows."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroup_limits(_ROOT)])


def cgroup_limits(root: Path) -> list[int]:
    """Return the limits on memory of our control group and of each group above it."""
    limits = []
    for folder in _groups(root, "memory"):
        for name, _, _ in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # "max" means no limit.
                limits.append(int((folder / name).read_text()))
    return limits


class Room(NamedTuple):
    """The bytes that can still be allocated under a limit on memory, and that limit."""

    free: int
    limit: int


def memory_room(root: Path = _ROOT) -> Room | None:
    """Return the room under the tightest limit, be it the machine's or a control group's.

    Only Linux tells.
    """
    rooms = []
    with contextlib.suppress(OSError, ValueError):
        rooms.append(
            Room(
                *(
                    _field(root / "proc/meminfo", name) << 10
                    for name in ("MemAvailable", "MemTotal")
                )
            )
        )
    for folder in _groups(root, "memory"):
        for limit_file, use_file, idle_cache in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                # Version 1 writes "none" as 2 ** 63.
                limit = int((folder / limit_file).read_text())
                if limit < 1 << 62:
                    used = int((folder / use_file).read_text()) - _field(
                        folder / "memory.stat", idle_cache
                    )
                    rooms.append(Room(limit - used, limit))
    return min(rooms, default=None)


def cpu_quota(root: Path = _ROOT) -> float:
    """Return the cores' worth of time that our control groups allow, which may be infinite."""
    cores = math.inf
    for folder in _groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(
                    int, " ".join((folder / name).read_text() for name in names).split()
                )
                cores = min(cores, quota / period) if quota > 0 else cores
    return cores


def local_ranks() -> int:
    """Return how many ranks of this job run on this machine."""
    for name in _LOCAL_RANKS:
        match = re.match(r"[1-9]\d*", os.environ.get(name, ""))
        if match:  # Slurm writes "4(x2)".
            return int(match[0])
    # Lightning and `mp.spawn` tell only the whole job's size. A machine seldom has more ranks than
    # it has GPUs.
    ranks = max(int(os.environ.get("WORLD_SIZE") or 1), rank_and_world_size()[1])
    if ranks > 1:
        return min(ranks, torch.cuda.device_count() or ranks)
    return 1


def core_share(root: Path = _ROOT) -> float:
    """Return the cores that this rank may use, by its affinity, control groups and neighbours."""
    own = shared = usable_cores()
    if hasattr(os, "sched_getaffinity"):
        # A launcher that pins each rank to its own cores has shared them out.
        with contextlib.suppress(OSError):
            shared = len(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
    return min(own, min(shared, cpu_quota(root)) / local_ranks())


def cpu_demand(pid: int) -> float | None:
    """Return the seconds for which a process has run or waited for a core, if the system says."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    except (OSError, IndexError):
        return None
    # This is finer, but counts only the main thread.
    with contextlib.suppress(OSError, ValueError):
        ran, queued, _ = map(int, Path(f"/proc/{pid}/schedstat").read_bytes().split())
        return max(seconds, ran / 1e9) + queued / 1e9
    return seconds


def descriptor_limit() -> int:
    """Return how many files and sockets this process may have open."""
    if sys.platform == "win32":
        return 512  # select() takes no more.
    limit = os.sysconf("SC_OPEN_MAX")
    return limit if limit > 0 else sys.maxsize


@functools.cache
def mapping_limit() -> int:
    """Return how many ranges of memory a process on this Linux machine may map."""
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    return 65_530  # Its default.
