"""Telling whether the files that a dataset names were rewritten, as self-training does between epochs."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterable

_ENTRIES = 8  # Of each folder. A program that rewrites a folder's files usually rewrites them all.
_MOST = 64  # Each costs a call, which is slow on a network file system.
_TICK = 50_000_000  # Nanoseconds within which two writes may get the same time.

Stamps = dict[str, tuple[int, int, int]]
"""Each path's inode, size and time of last change."""


def stamps_of(names: Iterable[str]) -> Stamps:
    """Return the stamps of those names that are paths, and of a few entries in each that is a folder."""
    names = list(itertools.islice(names, _MOST))
    found = _look_up(names)
    for path in list(found):
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            count = min(_ENTRIES, max(_MOST - len(found), 0))
            found |= _look_up(entry.path for entry in itertools.islice(entries, count))
    return found


def _look_up(names: Iterable[str]) -> Stamps:
    found = {}
    for name in names:
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(name)
            found[name] = status.st_ino, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)
    return found


def are_settled(stamps: Stamps) -> bool:
    """Whether another write to any of these files would show in its stamp."""
    now = time.time_ns()
    return all(abs(now - changed) > _TICK for _, _, changed in stamps.values())
