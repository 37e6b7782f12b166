"""State that belongs to one process, such as locks, threads, open files and connections."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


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
        process = os.getpid()
        if process not in self._by_process:
            if not self._keep_inherited:
                for other in set(self._by_process) - {process}:
                    self._by_process.pop(other, None)
            self._by_process.setdefault(process, self._make())
        return self._by_process[process]
