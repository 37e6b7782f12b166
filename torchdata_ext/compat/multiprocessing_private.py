"""Every private name of `multiprocessing` that the loader uses. A test checks each."""

import contextlib
import weakref
from collections.abc import Iterator
from multiprocessing import context
from multiprocessing.shared_memory import SharedMemory
from typing import Any, Protocol


class DescriptorSender(Protocol):
    """What `multiprocessing` asks of a process that is starting, to give it a descriptor."""

    def duplicate_for_child(self, fd: int) -> int:
        """Arrange for the child to get this descriptor, and return a number that stands for it."""

    def DupFd(self, position: int) -> Any:
        """Return a picklable object whose `detach()` gives the child that descriptor."""


@contextlib.contextmanager
def pickling_for(sender: DescriptorSender) -> Iterator[None]:
    """Let locks, sockets and descriptors be pickled, as they are only while a process starts."""
    context.set_spawning_popen(sender)  # type: ignore[arg-type]
    try:
        yield
    finally:
        context.set_spawning_popen(None)


def make_terminate_final(process: Any) -> None:
    """Let `terminate()` kill this child. At exit, multiprocessing calls it and then waits for ever."""
    kill = weakref.WeakMethod(process._popen.kill)  # A cycle would keep the process's pipes open.

    def terminate() -> None:
        if method := kill():
            method()

    process._popen.terminate = terminate


def descriptor_of(memory: SharedMemory) -> int:
    """Return the descriptor behind POSIX shared memory, which stays the object's own."""
    return memory._fd  # type: ignore[attr-defined]
