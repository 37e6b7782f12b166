"""A bounded cache that is safe across fork and threads."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_ABSENT = object()


class Cache(Generic[T]):
    """A cache keeps the most recently used values, up to a total weight.

    Eviction only drops a reference, so a handle never closes under a thread that is using it.
    Neither a fork nor a pickle carries the contents along.
    """

    def __init__(self, limit: int, weigh: Callable[[T], int] | None = None) -> None:
        self._limit, self._weigh = limit, weigh
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._weight = 0
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._limit, self._weigh)

    def find(self, key: Hashable) -> T | None:
        """Return the value if it is kept, which counts as a use."""
        return self._find(key, None)

    def _find(self, key: Hashable, default: Any) -> Any:
        if self._pid != os.getpid():
            self._reset()
        with self._lock:
            if key not in self._values:
                return default
            self._values.move_to_end(key)
            return self._values[key]

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value, which is made, outside the lock, unless it is kept."""
        if (found := self._find(key, _ABSENT)) is not _ABSENT:
            return found
        value = make()
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._weight += self._weigh(value) if self._weigh else 1
            while self._weight > self._limit:
                _, oldest = self._values.popitem(last=False)
                self._weight -= self._weigh(oldest) if self._weigh else 1
        return value
