"""State that belongs to one process, such as locks, threads, open files and connections."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_process = os.getpid()  # Asking each time is a system call, which shows in the time of a slice.


def _after_fork() -> None:
    global _process
    _process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class PerProcess(Generic[T]):
    """This holds a value that each process makes for itself on first use.

    A forked child would otherwise get locks that are held for ever, and pools without threads. A
    pickle carries only `make`.

    Args:
        make: Two threads may call it at the same moment, and both then get the same result.
        keep_inherited: Never let go of a parent's value, since finalizing it would close what the
            parent is still using.
    """

    def __init__(self, make: Callable[[], T], keep_inherited: bool = False) -> None:
        self._make = make
        self._keep_inherited = keep_inherited
        self._by_process: dict[int, T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make, self._keep_inherited)

    def get(self) -> T:
        """Return this process's value."""
        if _process in self._by_process:
            return self._by_process[_process]
        if not self._keep_inherited:
            for other in set(self._by_process) - {_process}:
                self._by_process.pop(other, None)
        return self._by_process.setdefault(_process, self._make())
