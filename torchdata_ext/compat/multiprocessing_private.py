"""Every private name of `multiprocessing` that the loader uses. A test checks each."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import context
from multiprocessing.process import BaseProcess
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
    """Let `terminate()` kill this child.

    At exit, multiprocessing calls it and then waits for ever.
    """
    kill = weakref.WeakMethod(process._popen.kill)  # A cycle would keep the process's pipes open.

    def terminate() -> None:
        method = kill()
        if method:
            method()

    process._popen.terminate = terminate


class ChildHandle(Protocol):
    """What a `multiprocessing.Process` asks of the object that stands for the running child."""

    pid: int
    sentinel: int

    def poll(self) -> int | None:
        """Return the exit code, or None while the child lives."""

    def wait(self, timeout: float | None = None) -> int | None:
        """Return the same, after waiting up to `timeout` seconds for the child to end."""

    def kill(self) -> None: ...

    def terminate(self) -> None: ...

    def close(self) -> None: ...


class _AdoptedProcess(BaseProcess):
    """A process that somebody else has started."""

    handle: ChildHandle

    @staticmethod
    def _Popen(process: "_AdoptedProcess") -> ChildHandle:
        return process.handle


def as_process(handle: ChildHandle) -> BaseProcess:
    """Return a daemon that looks like torch's workers, and is among the `active_children()`."""
    process = _AdoptedProcess(daemon=True)
    process.handle = handle
    process.start()
    return process


def descriptor_of(memory: SharedMemory) -> int:
    """Return the descriptor behind POSIX shared memory, which stays the object's own."""
    return memory._fd  # type: ignore[attr-defined]


def is_process_lock(value: Any) -> bool:
    """Tell whether this is a lock or a semaphore of `multiprocessing`."""
    # Importing this module fails on a system without semaphores.
    synchronize = sys.modules.get("multiprocessing.synchronize")
    return synchronize is not None and issubclass(type(value), synchronize.SemLock)


class _ObservedSemaphore:
    """This stands for the semaphore inside a lock, and tells when it is taken and given up."""

    def __init__(
        self, inner: Any, acquired: Callable[[], None], releasing: Callable[[], None]
    ) -> None:
        self._inner, self._acquired, self._releasing = inner, acquired, releasing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def acquire(self, *arguments: Any, **options: Any) -> bool:
        is_taken = self._inner.acquire(*arguments, **options)
        if is_taken:
            self._acquired()
        return is_taken

    def release(self) -> None:
        self._releasing()
        self._inner.release()

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()


def observe_lock(lock: Any, acquired: Callable[[], None], releasing: Callable[[], None]) -> None:
    """Call these just after this process takes the lock, and just before it gives it up."""
    lock._semlock = _ObservedSemaphore(lock._semlock, acquired, releasing)
    lock._make_methods()
