"""Noticing that a forked worker is copying a dataset's big container of Python objects.

Reading an object writes its reference count, and the first write to an inherited page copies that
page. We see how far that has gone by reading a few items ourselves: one whose page is still shared
costs a page fault, and one whose page has been copied costs none. That ties the growth to one
attribute, whatever else the worker's memory is doing.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchdata_ext.core.display import size
from torchdata_ext.diagnostics import system
from torchdata_ext.diagnostics.walk import parts, walk

_WORTH_A_WARNING = 64_000_000  # Bytes copied, in all workers together.
_MIN_ITEMS = 32_768
# Items between two that we read, so that our own reading copies few of the pages that we ask about.
_SPACING = 256
_FIRST_LOOK = 1024  # Samples. Each later look comes after twice as many.
_LOOKS = 16


def _is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


def _is_long(value: Any) -> bool:
    """Tell whether this is a container with so many Python objects that copying it may matter."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype == object and value.ndim == 1 and len(value) >= _MIN_ITEMS
    return (kind in (list, tuple) or issubclass(kind, dict)) and len(value) >= _MIN_ITEMS


def _object_columns(path: str, table: Any) -> Iterator[tuple[str, Any]]:
    columns = [(path, table)]
    if table.ndim == 2:
        columns = [(f"{path}[{name!r}]", one) for name, one in itertools.islice(table.items(), 64)]
    for column_path, column in columns:
        is_python = column.dtype == object or getattr(column.dtype, "storage", None) == "python"
        if is_python and len(column) >= _MIN_ITEMS:
            yield column_path, np.asarray(column.array)


def _containers(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Yield the long containers of Python objects that a dataset holds, with their paths."""

    def is_leaf(value: Any) -> bool:  # Reading their items would copy the pages that we ask about.
        return _is_table(value) or _is_long(value)

    for path, value, _ in walk({"dataset": dataset}, into_globals=False, is_leaf=is_leaf):
        if _is_table(value):
            yield from _object_columns(path, value)
        elif _is_long(value):
            yield path, value


def _own_bytes(value: Any, depth: int = 4) -> float:
    """Estimate what reading an item copies: the first page of each object that it alone has."""
    kind, inside = type(value), list[Any]()
    if kind in (list, tuple, dict):
        inside = list(itertools.islice(value.values() if kind is dict else value, 16))
    elif kind.__module__ != "builtins":
        inside = [part for _, _, part in itertools.islice(parts(value), 16)]
    # An object that many items share, such as a label's name, counts for next to nothing.
    total = 0.0
    if depth:
        total = sum(_own_bytes(part, depth - 1) for part in inside if sys.getrefcount(part) < 8)
    if inside and kind in (list, tuple, dict):
        total *= len(value) / len(inside)
    own = sys.getsizeof(value) if kind.__module__ == "builtins" else kind.__basicsize__ + 64
    return total + min(own, 4096)


class _LongContainer:
    """One long container, of which each look reads items that we haven't read before."""

    def __init__(self, path: str, items: Any) -> None:
        self.path, self._items, self._length = path, items, len(items)
        self._count = min(max(self._length // (_SPACING * _LOOKS), 16), 256)
        self._looks_left = min(self._length // (_SPACING * self._count), _LOOKS)
        self._step = self._length // (self._count * self._looks_left)
        self._values = iter(dict.values(items)) if isinstance(items, dict) else None
        self._faults_at_first, read = self._read()
        some = read[:: len(read) // 16 or 1]
        del read
        sampled_bytes = sum(_own_bytes(one) for one in some if sys.getrefcount(one) < 8)
        self.nbytes = self._length * sampled_bytes / len(some)
        # Without faults it was never shared: the worker wasn't forked, or made the container
        # itself.
        self.is_shared = self._faults_at_first >= (8 if self._values else self._count / 2)

    def _read(self) -> tuple[int, list[Any]]:
        """Return the page faults that it takes to read the next items, and those items."""
        self._looks_left -= 1
        if self._values is not None:  # A dict can be read only in order.
            reading: Iterator[Any] = itertools.islice(self._values, 2048)
        else:
            places = range(self._looks_left * self._step, self._length, self._length // self._count)
            reading = map(self._items.__getitem__, places[: self._count])
        before = system.page_faults()
        read = list(reading)
        return system.page_faults() - before, read

    def share_copied(self) -> float:
        """Return a share of the container that has surely been copied, allowing for chance."""
        if not self._looks_left or len(self._items) != self._length:
            return 0.0
        share = 1 - self._read()[0] / self._faults_at_first
        by_chance = 0.75 if self._values else 2.5 / math.sqrt(self._count)
        return share if share > by_chance else 0.0


def copied_lists(dataset: Any) -> list[tuple[str, float]]:
    """Return the path and the size of each large list that the dataset's workers would copy."""
    found = []
    with contextlib.suppress(Exception):  # A proxy may refuse any question.
        for path, items in itertools.islice(_containers(dataset), 16):
            nbytes = 0.0 if isinstance(items, dict) else _LongContainer(path, items).nbytes
            if nbytes >= _WORTH_A_WARNING / 4:
                found.append((path, nbytes))
    return found


class CopyWatch:
    """This looks ever more rarely, and never again if the dataset holds no long container.

    Attributes:
        due: The number of samples loaded after which `look` should be called next.
    """

    def __init__(self, dataset: Any, workers: int) -> None:
        self._dataset, self._workers = dataset, workers
        self._containers: list[_LongContainer] | None = None
        self.due = 0.0

    def _worth_watching(self) -> list[_LongContainer]:
        """Return the shared containers that are large enough to matter, the largest first."""
        large = []
        for path, items in itertools.islice(_containers(self._dataset), 16):
            container = _LongContainer(path, items)
            if container.is_shared and container.nbytes * self._workers >= _WORTH_A_WARNING:
                large.append(container)
        return sorted(large, key=lambda one: -one.nbytes)

    def look(self, samples: int) -> str | None:
        """Return the warning, if it is time for it."""
        self.due = math.inf
        # A proxy may refuse any question, and a warning must never fail a load.
        with contextlib.suppress(Exception):
            if self._containers is None:
                self._containers = self._worth_watching()
            else:
                for one in self._containers:
                    if one.share_copied() * one.nbytes * self._workers >= _WORTH_A_WARNING:
                        return _warning(one, self._workers)
            if self._containers:
                self.due = max(_FIRST_LOOK, 2 * samples)
        return None


def _warning(container: _LongContainer, workers: int) -> str:
    return (
        f"The workers' memory is growing, because each is copying {container.path}. It holds about "
        f"{size(container.nbytes)} of Python objects, and reading an object copies its page, so "
        f"this can reach {size(container.nbytes * workers)}. Keep its items in a "
        "torchdata_ext.SharedList, or in NumPy arrays of numbers or fixed-width strings."
    )
