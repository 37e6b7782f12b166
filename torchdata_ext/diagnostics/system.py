"""What the operating system can tell about a process. Without /proc, every answer is "unknown"."""

import contextlib
import mmap
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


class Memory(NamedTuple):
    """A process's address space, its memory in RAM, and the unshared part of that, in bytes."""

    virtual: int
    resident: int
    private: int


def memory(pid: int) -> Memory | None:
    pages = [int(word) * mmap.PAGESIZE for word in _read(f"/proc/{pid}/statm").split()[:3]]
    if pages and pages[0]:
        return Memory(pages[0], pages[1], pages[1] - pages[2])
    return None


def proportional_memory(pid: int) -> int:
    """Return a process's anonymous memory, with shared pages divided among their sharers.

    It is slow.
    """
    match = re.search(r"^Pss_Anon:\s+(\d+)", _read(f"/proc/{pid}/smaps_rollup"), re.MULTILINE)
    return int(match[1]) * 1024 if match else 0


def page_faults() -> int:
    """Return how many pages this thread has had mapped or copied, or 0 if nobody counts."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_minflt


def count(pid: int, what: str) -> int | None:
    """Count a process's open descriptors if `what` is "fd", or its threads if it is "task"."""
    try:
        return len(os.listdir(f"/proc/{pid}/{what}"))
    except OSError:
        return None


def limits(pid: int) -> tuple[int | None, int | None]:
    """Return a process's limits on descriptors and on address space, each None if there is none."""
    text = _read(f"/proc/{pid}/limits")
    files = re.search(r"Max open files\s+(\d+)", text)
    space = re.search(r"Max address space\s+(\d+)", text)
    return int(files[1]) if files else None, int(space[1]) if space else None


def handles_signal(pid: int, number: int) -> bool:
    """Tell whether the process catches or ignores this signal."""
    masks = re.findall(r"^Sig(?:Cgt|Ign):\s+(\w+)", _read(f"/proc/{pid}/status"), re.MULTILINE)
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def oom_kills() -> int | None:
    """Return the kernel's count of kills for memory in our cgroup, or else on the machine."""
    group = re.search(r"^0::(.*)", _read("/proc/self/cgroup"), re.MULTILINE)
    for path in (f"/sys/fs/cgroup{group[1] if group else ''}/memory.events", "/proc/vmstat"):
        match = re.search(r"^oom_kill (\d+)", _read(path), re.MULTILINE)
        if match:
            return int(match[1])
    return None


class MappedRegion(NamedTuple):
    """A region is a range of a process's addresses that shows a file from byte `offset` on."""

    start: int
    stop: int
    offset: int
    path: str


_REGION = re.compile(r"(\w+)-(\w+) \S+ (\w+) \S+ \d+ +(/.*)")
_LIBRARY = re.compile(r"\.so[.\d]*$")


def mapped_files(pid: int, *, libraries: bool) -> list[MappedRegion]:
    """Return the files that a process has mapped.

    Libraries are nearly all of them, and take milliseconds to parse.
    """
    regions = []
    for line in _read(f"/proc/{pid}/maps").split("\n"):
        if "/" not in line or (not libraries and _LIBRARY.search(line)):
            continue
        match = _REGION.match(line)
        if match:
            start, stop, offset = (int(number, 16) for number in match.group(1, 2, 3))
            regions.append(MappedRegion(start, stop, offset, path=match[4]))
    return regions


def truncated(regions: list[MappedRegion]) -> str | None:
    """Return the path of any mapped data file that is now shorter than its mapping."""
    for region in regions:
        if os.path.isfile(region.path):
            with contextlib.suppress(OSError):
                last_page = region.offset + region.stop - region.start - mmap.PAGESIZE
                if os.path.getsize(region.path) <= last_page:
                    return region.path
    return None


def waiting_on_lock(pid: int, thread: int) -> bool:
    return "futex" in _read(f"/proc/{pid}/task/{thread}/wchan")


def wakeups(pid: int, thread: int) -> int | None:
    """Return how often a thread has gone to sleep of its own accord."""
    status = _read(f"/proc/{pid}/task/{thread}/status")
    match = re.search(r"^voluntary_ctxt_switches:\s+(\d+)", status, re.MULTILINE)
    return int(match[1]) if match else None


def blocked_in(pid: int, thread: int) -> str | None:
    """Return the library from which a thread made the system call that it is blocked in."""
    words = _read(f"/proc/{pid}/task/{thread}/syscall").split()
    if len(words) < 3:
        return None
    counter = int(words[-1], 16)
    for region in mapped_files(pid, libraries=True):
        if region.start <= counter < region.stop:
            return Path(region.path).name
    return None


def shared_memory_free() -> int | None:
    if os.path.isdir("/dev/shm"):
        return shutil.disk_usage("/dev/shm").free
    return None


def native_stack(pid: int, thread: int) -> str:
    """Return py-spy's native frames above a thread's last Python frame, oldest first."""
    program = shutil.which("py-spy")
    if program is None:
        return ""
    try:
        command = [program, "dump", "--native", "--pid", str(pid)]
        dump = subprocess.run(command, capture_output=True, timeout=5, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    frames = []
    for line in dump.decode(errors="replace").partition(f"\nThread {thread} ")[2].splitlines()[1:]:
        if not line.startswith(" ") or re.search(r"(\.py|>):\d+\)$", line):
            break
        frames.append(f"native: {line.strip()}")
    return "\n".join(frames[:6][::-1])
