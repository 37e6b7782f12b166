"""The two kinds of shared memory that slabs are made of. A worker creates a segment, and the training process opens it.

Each is numbered from 1, and announced with the worker's next reply.
"""

import contextlib
import ctypes
import itertools
import os
import secrets
import sys
from collections import deque
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from typing import Protocol

from torchdata_ext.compat.multiprocessing_private import descriptor_of
from torchdata_ext.system import memfd
from torchdata_ext.system.memory import Mapping

_WINDOWS = sys.platform == "win32"


class Segments(Protocol):
    """One worker's segments. Each of the two processes has its own copy of this object."""

    fds: deque[int]
    """Descriptors on their way: those that the worker must send, or those that the training process has received."""

    def create(self, number: int, size: int) -> Mapping: ...

    def open(self, number: int, size: int) -> Mapping | None:
        """Return the segment, or None if it went with the worker that made it."""

    def remove_from(self, number: int) -> None:
        """Remove what a dead worker created, from `number` on, and never announced."""


class MemfdSegments:
    """Linux's nameless files, whose descriptors travel with the reply. They leave nothing behind."""

    def __init__(self) -> None:
        self.fds: deque[int] = deque()

    def create(self, number: int, size: int) -> Mapping:
        fd = memfd.create("torchdata_ext.batch")
        try:
            os.ftruncate(fd, size)
            mapping = Mapping(size, fd)
        except OSError:
            os.close(fd)
            raise
        self.fds.append(fd)
        return mapping

    def open(self, number: int, size: int) -> Mapping:
        fd = self.fds.popleft()
        try:
            return Mapping(size, fd)
        finally:
            os.close(fd)

    def remove_from(self, number: int) -> None:
        pass


class NamedSegments:
    """The standard library's shared memory, for the portable engine. A name lasts only until it has been opened."""

    def __init__(self) -> None:
        self.fds: deque[int] = deque()
        self._prefix = f"tdx_{os.getpid():x}_{secrets.token_hex(4)}_"  # macOS allows 30 characters.
        if sys.platform != "win32":
            # Workers must share our tracker, which removes the names if both of us are killed.
            resource_tracker.ensure_running()

    def create(self, number: int, size: int) -> Mapping:
        return _mapped(SharedMemory(f"{self._prefix}{number}", create=True, size=size), size)

    def open(self, number: int, size: int) -> Mapping | None:
        try:
            memory = SharedMemory(f"{self._prefix}{number}")
        except FileNotFoundError:
            return None
        memory.unlink()
        return _mapped(memory, size)

    def remove_from(self, number: int) -> None:
        with contextlib.suppress(OSError, ValueError):  # The last may have been left empty, which can't be mapped.
            for one in itertools.count(number):
                if self.open(one, 1) is None:
                    return


class _HeldMapping(Mapping):
    """A mapping that `SharedMemory` made, and closes when it is collected."""

    def __init__(self, memory: SharedMemory, size: int) -> None:
        assert memory.buf is not None
        self._memory, self.size = memory, size
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory.buf))

    def __del__(self) -> None:
        pass


def _mapped(memory: SharedMemory, size: int) -> Mapping:
    if _WINDOWS:
        return _HeldMapping(memory, size)
    # Its own mapping keeps two descriptors open, and macOS allows a process only 256.
    with contextlib.closing(memory):
        return Mapping(size, descriptor_of(memory))
