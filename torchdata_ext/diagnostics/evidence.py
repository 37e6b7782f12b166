"""What we learn about a worker while it lives, since a dead process tells nothing."""

import os
import threading
import time
from dataclasses import dataclass, field

import torch

from torchdata_ext.diagnostics import stderr, system

_INTERVAL = 0.25


@dataclass
class Evidence:
    """This is what we last saw of a living worker and of its start, from which its death is later explained."""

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
            others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
            evidence.threads_at_fork = [thread.name for thread in others if thread.name != stderr.THREAD_NAME]
            evidence.cuda_at_fork = torch.cuda.is_initialized()
        return evidence

    def observe(self, pid: int) -> None:
        """Look at the worker's memory, descriptors and limits. Call it often: it looks only four times a second."""
        now = time.monotonic()
        if now < self._next_look:
            return
        self._next_look = now + _INTERVAL
        # Renewed now and then, and before the worker is seen alive, so that its own kill can't be in it.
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
        """Return the path of a file that the worker had mapped and that has shrunk since, if there is one."""
        inherited = system.mapped_files(os.getpid(), libraries=False) if self.start_method == "fork" else []
        return system.truncated(self.mapped + inherited)

    def oom_kills_rose(self) -> bool | None:
        """Tell whether the kernel has killed any process for memory lately, or return None if we can't know."""
        now = system.oom_kills()
        return None if now is None or self.oom_kills_before is None else now > self.oom_kills_before
