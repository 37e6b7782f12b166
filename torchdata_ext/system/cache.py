"""A bounded cache that is safe across fork and threads."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torchdata_ext.system.per_process import PerProcess

T = TypeVar("T")

_ABSENT = object()


class _CachedValues:
    """These are one process's values, of which the least recently used comes first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.values: OrderedDict[Hashable, Any] = OrderedDict()
        self.weight = 0


class Cache(Generic[T]):
    """A cache keeps the most recently used values, up to a total weight.

    Eviction only drops a reference, so a handle never closes under a thread that is using it.
    Neither a fork nor a pickle carries the contents along.
    """

    def __init__(self, limit: int, weigh: Callable[[T], int] | None = None) -> None:
        self._limit = limit
        self._weigh = weigh
        self._kept = PerProcess(_CachedValues)

    def find(self, key: Hashable) -> T | None:
        """Return the value if it is kept, which counts as a use."""
        return self._find(key, None)

    def _find(self, key: Hashable, default: Any) -> Any:
        kept = self._kept.get()
        with kept.lock:
            if key not in kept.values:
                return default
            kept.values.move_to_end(key)
            return kept.values[key]

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value, which is made, outside the lock, unless it is kept."""
        value = self._find(key, _ABSENT)
        if value is not _ABSENT:
            return value
        value, kept = make(), self._kept.get()
        with kept.lock:
            if key not in kept.values:
                kept.values[key] = value
                kept.weight += self._weight_of(value)
            while kept.weight > self._limit:
                _, oldest = kept.values.popitem(last=False)
                kept.weight -= self._weight_of(oldest)
        return value

    def _weight_of(self, value: T) -> int:
        return 1 if self._weigh is None else self._weigh(value)
