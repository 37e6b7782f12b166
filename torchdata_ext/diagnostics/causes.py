"""What we learn about a worker while it lives, and the cause of a failure that follows from it.

Each text says what was seen, and marks an inference as one.
"""

import errno
import os
import re
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torchdata_ext.core.display import size
from torchdata_ext.diagnostics import system
from torchdata_ext.diagnostics.stderr import THREAD_NAME

_INTERVAL = 0.25


@dataclass
class Evidence:
    """This is what we last saw of a living worker and of its start, to explain its death."""

    start_method: str
    threads_at_fork: list[str] = field(default_factory=list)
    cuda_at_fork: bool = False
    oom_kills_before: int | None = None
    memory: system.Memory | None = None
    descriptors: int | None = None
    descriptor_limit: int | None = None
    address_limit: int | None = None
    mapped: list[system.MappedRegion] = field(default_factory=list)
    _looks: int = 0
    _next_look: float = 0.0

    @classmethod
    def before_start(cls, start_method: str) -> "Evidence":
        """Note the state of this process just before it starts a worker."""
        evidence = cls(start_method, oom_kills_before=system.oom_kills())
        if start_method == "fork":
            current = threading.current_thread()
            names = [thread.name for thread in threading.enumerate() if thread is not current]
            evidence.threads_at_fork = [name for name in names if name != THREAD_NAME]
            evidence.cuda_at_fork = torch.cuda.is_initialized()
        return evidence

    def observe(self, pid: int) -> None:
        """Look at the worker's memory, descriptors and limits.

        Call it often: it looks only four times a second.
        """
        now = time.monotonic()
        if now < self._next_look:
            return
        self._next_look = now + _INTERVAL
        # Renewed now and then, and before the worker is seen alive, so that its own kill can't be
        # in it.
        kills = system.oom_kills() if self._looks % 40 == 39 else self.oom_kills_before
        memory = system.memory(pid)
        if memory is None:
            return
        self.memory, self.descriptors = memory, system.count(pid, "fd")
        self.descriptor_limit, self.address_limit = system.limits(pid)
        self._looks += 1
        self.oom_kills_before = kills
        # Mappings take milliseconds to read, so we look ever more rarely.
        if self._looks > 1 and self._looks.bit_count() == 1:
            self.mapped = system.mapped_files(pid, libraries=False)

    def truncated_file(self) -> str | None:
        """Return the path of any file that the worker had mapped and that has shrunk since."""
        regions = list(self.mapped)
        if self.start_method == "fork":
            regions += system.mapped_files(os.getpid(), libraries=False)
        return system.truncated(regions)

    def oom_kills_rose(self) -> bool | None:
        """Tell whether the kernel has lately killed for memory, or None if we can't know."""
        now = system.oom_kills()
        if now is None or self.oom_kills_before is None:
            return None
        return now > self.oom_kills_before


class Cause(NamedTuple):
    """A cause explains a failure: its `kind` for programs, and a `text` and `advice` for people."""

    kind: str
    text: str
    advice: str


ENVIRONMENT = frozenset(
    {"cuda_after_fork", "openmp_after_fork", "threads_at_fork", "descriptor_limit"}
)
"""Kinds for which no sample is to blame, so that skipping one would only hide the fault."""

_SPAWN = 'Pass multiprocessing_context="spawn" or "forkserver".'
_DIAGNOSE = (
    "diagnose(loader, error.report) tells whether the sample or the environment is at fault."
)
_KILLED = 'Check the job\'s logs and limits. on_error="retry" survives this.'
_LESS_MEMORY = (
    "Use fewer workers or smaller batches. If memory grows over time, set worker_memory_limit."
)
_NATIVE = {
    "SIGSEGV": "Native code touched memory that isn't its own.",
    "SIGABRT": "Native code called abort(), as it does on a failed assertion or a damaged heap.",
    "SIGFPE": "Native code made an arithmetic fault, such as an integer division by zero.",
    "SIGILL": "Native code ran an illegal instruction. It may have been built for another CPU.",
    "SIGTRAP": "Native code hit a trap.",
}
# Windows has no signals for these faults, and gives the exception's code as the exit status.
_IN_PAGE_ERROR = 0xC0000006
_WINDOWS = {
    0xC0000005: ("an access violation", _NATIVE["SIGSEGV"]),
    _IN_PAGE_ERROR: (
        "an in-page error",
        "A mapped page could not be read. Most often the file's disk was lost.",
    ),
    0xC000001D: ("an illegal instruction", _NATIVE["SIGILL"]),
    0xC0000094: ("a division by zero", _NATIVE["SIGFPE"]),
    0xC00000FD: (
        "a stack overflow",
        "Native code ran out of stack, as it does in endless recursion.",
    ),
    0xC0000374: ("heap corruption", "Native code damaged the heap."),
    0xC0000409: ("a fail-fast exception", _NATIVE["SIGABRT"]),
    0x80000003: ("a breakpoint", _NATIVE["SIGTRAP"]),
}
_CUDA = re.compile(
    r"re-initialize CUDA in forked|CUDA error: initialization error|cudaErrorInitializationError"
)
_NO_MEMORY = re.compile(
    r"MemoryError|bad_alloc|(?i:can(no|')t allocate memory|memory allocation .*failed)"
)
_FILE_SIZE = "Shared memory counts as a file. Raise `ulimit -f` above the size of a batch."
_LIMITS = {
    errno.EMFILE: (
        "A worker needs 7 descriptors. Use fewer workers, close files after use, or raise "
        "`ulimit -n`."
    ),
    errno.ENFILE: (
        "The system has run out of descriptors. Use fewer workers, or close files after use."
    ),
    errno.EAGAIN: (
        "Use fewer workers, or raise the limit on processes and threads: `ulimit -u`, or the "
        "container's."
    ),
    errno.ENOMEM: "Use fewer workers, or raise `ulimit -v`.",
    errno.EFBIG: _FILE_SIZE,
}


def limit_advice(error: BaseException) -> str | None:
    """Say what to do, if this error comes from one of the system's limits.

    torch gives only the text of an errno.
    """
    if "can't start new thread" in str(error):
        return _LIMITS[errno.EAGAIN]
    for code, advice in _LIMITS.items():
        if os.strerror(code) in str(error):
            return advice
    return None


def signal_name(exit_code: int) -> str:
    try:
        return signal.Signals(-exit_code).name
    except ValueError:
        return f"signal {-exit_code}"


def _windows_fault(exit_code: int) -> tuple[str, str] | None:
    """Return the name and meaning of the Windows exception that has this code.

    No other system has such a status.
    """
    unknown = ("an exception", "Windows ended the process with an error of its own.")
    return _WINDOWS.get(exit_code, unknown if exit_code >> 28 == 0xC else None)


def describe_exit(exit_code: int) -> str:
    fault = _windows_fault(exit_code)
    if fault:
        return f"was killed by {fault[0]} (0x{exit_code:08X})"
    if exit_code < 0:
        return f"was killed by {signal_name(exit_code)}"
    return f"exited with status {exit_code}"


def _from_text(text: str, start_method: str | None) -> Cause | None:
    """Return the cause that a message of CUDA, Python or the system gives away, if any."""
    if start_method == "fork" and _CUDA.search(text):
        advice = f"Keep the dataset on the CPU, and move batches with device=. Otherwise: {_SPAWN}"
        return Cause(
            "cuda_after_fork",
            "CUDA reported an error that it gives when used after a fork.",
            advice,
        )
    if "Too many open files" in text:
        advice = "Close files after use, or raise `ulimit -n`."
        return Cause(
            "descriptor_limit", "The process reported that it had run out of descriptors.", advice
        )
    if "File too large" in text:
        return Cause(
            "memory_limit",
            "The process reported that it had reached its limit on file size.",
            _FILE_SIZE,
        )
    if "can't start new thread" in text:
        return Cause("exception", "The process could not start a thread.", _LIMITS[errno.EAGAIN])
    if _NO_MEMORY.search(text):
        advice = f"Check the sample's size and `ulimit -v`. {_LESS_MEMORY}"
        return Cause(
            "memory_limit", "The process reported that it could not allocate memory.", advice
        )
    return None


def explain_exception(error: str, detail: str | None, start_method: str | None) -> Cause:
    """Give an exception's cause, from its text and any `detail` on samples that differ."""
    known = _from_text(error, start_method)
    if known:
        return known._replace(text=f"{error} {known.text}")
    if detail:
        return Cause(
            "exception",
            f"{error} {detail}",
            "Give samples one shape, or use collate_fn=PadCollate().",
        )
    return Cause("exception", error, "")


def explain_death(exit_code: int, evidence: Evidence, stderr: str, *, starting: bool) -> Cause:
    """Give a death's cause, from the exit code, what we saw, and the worker's last output."""
    name = signal_name(exit_code) if exit_code < 0 else None
    if name == "SIGKILL":
        return _explain_kill(evidence)
    if name == "SIGBUS":
        return _explain_bus_error(evidence)
    if name and name not in _NATIVE:
        text = f"{name} is not a fault, so it probably came from another process or a scheduler."
        return Cause("killed", text, _KILLED)
    # Only the last lines, since an old warning is no evidence for this death.
    last_lines = "\n".join(stderr.splitlines()[-3:])
    known = _from_text(last_lines, evidence.start_method) or _near_limit(evidence)
    if known is not None:
        return known
    fault = _windows_fault(exit_code)
    if fault is not None:
        kind = "truncated_mapping" if exit_code == _IN_PAGE_ERROR else "native_crash"
        return Cause(kind, fault[1], _DIAGNOSE)
    if name is None:
        if starting and evidence.start_method != "fork":
            advice = (
                "Its error is above. A script must start its loop under "
                '`if __name__ == "__main__":`.'
            )
            return Cause("exit", "The worker ended while it imported the main script.", advice)
        text = "Code in the worker ended the process, as sys.exit(), os._exit() or C's exit() do."
        if exit_code == 3 and sys.platform == "win32":
            text += " On Windows, native code that calls abort() gives this status too."
        return Cause("exit", text, f"Raise an exception instead. {_DIAGNOSE}")
    text = _NATIVE[name]
    if evidence.cuda_at_fork:
        text += (
            " CUDA was in use when the worker was forked, which matters only if the worker touches "
            "it."
        )
    return Cause("native_crash", text, _DIAGNOSE)


def _near_limit(evidence: Evidence) -> Cause | None:
    used, limit = evidence.descriptors, evidence.descriptor_limit
    if used and limit and used >= 0.95 * limit:
        text = f"Probably out of descriptors: {used} of {limit} were open when last seen."
        return Cause("descriptor_limit", text, "Close files after use, or raise `ulimit -n`.")
    used, limit = evidence.memory and evidence.memory.virtual, evidence.address_limit
    if used and limit and used >= 0.95 * limit:
        text = (
            f"Probably out of address space: {size(used)} of {size(limit)} were in use when last "
            "seen."
        )
        return Cause("memory_limit", text, f"Raise `ulimit -v`. {_LESS_MEMORY}")
    return None


def _explain_kill(evidence: Evidence) -> Cause:
    rose = evidence.oom_kills_rose()
    if rose:
        text = (
            "Probably out of memory: the kernel's count of OOM kills rose, though it doesn't say "
            "for whom."
        )
        return Cause("out_of_memory", text, _LESS_MEMORY)
    seen = "OOM kills can't be counted here" if rose is None else "The kernel counted no OOM kill"
    text = f"Probably killed from outside, by a user, a scheduler or a memory watchdog. {seen}."
    return Cause("killed", text, _KILLED)


def _explain_bus_error(evidence: Evidence) -> Cause:
    advice = "Don't rewrite files while they are being read."
    path = evidence.truncated_file()
    if path:
        text = (
            f"Probably a read past the end of {path}: it is mapped, and now shorter than its "
            "mapping."
        )
        return Cause("truncated_mapping", text, advice)
    free = system.shared_memory_free()
    if free is not None and free < 1 << 20:
        text = "Probably a write to shared memory with no room behind it: /dev/shm is full."
        return Cause("memory_limit", text, "Enlarge /dev/shm (Docker: --shm-size).")
    text = (
        "A mapped page could not be read. Most often a memory-mapped file was truncated or its "
        "disk lost."
    )
    return Cause("truncated_mapping", text, f"{advice} {_DIAGNOSE}")


def explain_hang(
    pid: int, evidence: Evidence, native: str, thread: int, sample_threads: int
) -> Cause:
    """Give the cause of a living worker's silence.

    `thread` is the one that is stuck, and `native` is its native stack, or empty. `sample_threads`
    threads load its samples.
    """
    if evidence.start_method == "fork":
        library = system.blocked_in(pid, thread) or ""
        alone = system.count(pid, "task") == 1 + sample_threads
        if alone and re.search(r"lib[gi]?omp|GOMP_|gomp_|__kmp", library + native):
            text = (
                "The worker is waiting in an OpenMP runtime and has no other thread. Probably the "
                "runtime was used before the fork, and waits for threads that a fork doesn't copy."
            )
            return Cause(
                "openmp_after_fork",
                text,
                f"{_SPAWN} Or set OMP_NUM_THREADS=1 before starting Python.",
            )
        # Among sample threads, it is likelier that another sample holds the lock.
        has_lost_threads = alone and evidence.threads_at_fork and not sample_threads
        if has_lost_threads and system.waiting_on_lock(pid, thread):
            text = (
                "The worker is waiting for a lock and has no other thread. Probably one of the "
                f"threads alive at the fork held it: {', '.join(evidence.threads_at_fork[:5])}."
            )
            return Cause("threads_at_fork", text, _SPAWN)
    text = "The worker is alive but has not answered. It may be slow, waiting on I/O, or stuck."
    return Cause("hang", text, f"The stack shows where it is. {_DIAGNOSE}")
