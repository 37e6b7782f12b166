"""Keeping a dataset's files open, and noticing through their descriptors when one has changed.

On a network file system, looking up a path is a round trip to a server, while asking an open
descriptor is not.
"""

import contextlib
import os
import struct
import sys
import time
import weakref
from collections import OrderedDict
from typing import Any

from torchdata_ext.kernels import extension
from torchdata_ext.storage.local import LocalFile, Stamp
from torchdata_ext.system.machine import descriptor_limit
from torchdata_ext.system.per_process import PerProcess

if sys.platform != "win32":
    import fcntl

_PATH_SECONDS = 5.0  # Another machine can replace a file without our descriptor showing it.
_ALWAYS = 8  # Each dataset may keep so many files open, whatever the others do.
_MOST = 8192  # All together keep no more than this.
# select() fails on descriptors from this number on, so the lower ones are left to others.
_SELECT_LIMIT = 1024
_RECORD = struct.Struct("7qd")  # What the kernel compares, as kernels/c/call_files.c lays it out.

_kept_in_process: "weakref.WeakSet[_Kept]" = weakref.WeakSet()


def _signs(fd: int) -> tuple[int, int, int, int]:
    """Return what changes when a file is written, truncated, moved, replaced or deleted."""
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink


def _move_up(file: LocalFile) -> None:
    """Give a file a descriptor beyond those that select() takes, if there are plenty."""
    has_plenty = descriptor_limit() >= 4 * _SELECT_LIMIT
    if sys.platform != "win32" and has_plenty and file.fd < _SELECT_LIMIT:
        with contextlib.suppress(OSError):
            low = file.fd
            file.fd = fcntl.fcntl(file.fd, fcntl.F_DUPFD_CLOEXEC, _SELECT_LIMIT)
            os.close(low)


class _Kept:
    """This is an open file, with what its descriptor showed when its path was last in order."""

    def __init__(self, file: LocalFile) -> None:
        _move_up(file)
        self.file, self.signs = file, _signs(file.fd)
        self.renew(time.monotonic())
        _kept_in_process.add(self)

    def renew(self, now: float) -> None:
        """Note that the file's path is in order at this time."""
        size, modified, changed, links = self.signs
        times = *divmod(modified, 10**9), *divmod(changed, 10**9)
        self.due = now + _PATH_SECONDS
        self.record = _RECORD.pack(self.file.fd, size, *times, links, self.due)


class OpenFiles:
    """These are the files that a dataset keeps open.

    Neither a fork nor a pickle carries them along.

    All datasets of a process share a quarter of its limit on descriptors, and each may keep a few
    in any case. Giving up a file only drops a reference, so it never closes under a thread that is
    reading it.
    """

    def __init__(self) -> None:
        self._kept = PerProcess[OrderedDict[Stamp, _Kept]](OrderedDict)
        self._renumbered: dict[Stamp, Stamp] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, ()

    def _has_room(self) -> bool:
        budget = min(descriptor_limit() // 4, _MOST)
        return len(self._kept.get()) < _ALWAYS or len(_kept_in_process) < budget

    def get(self, stamp: Stamp) -> LocalFile:
        """Return the file, which is checked against its stamp if it has to be opened."""
        own = self._kept.get()
        kept = own.get(stamp)
        if kept is None:
            if not self._has_room():
                with contextlib.suppress(KeyError):  # Another thread was quicker.
                    own.popitem(last=False)
            kept = self._open(stamp)
        return kept.file

    def _open(self, stamp: Stamp) -> _Kept:
        kept = _Kept(stamp.unchecked())
        self._accept(stamp, kept.file)
        self._kept.get()[stamp] = kept
        return kept

    def _accept(self, stamp: Stamp, file: LocalFile | None) -> None:
        """Check a file, and remember a new inode, so that its contents are compared only once."""
        known = self._renumbered.get(stamp, stamp)
        inode = known.check(file)
        if inode != known.inode:
            self._renumbered[stamp] = stamp._replace(inode=inode)

    def check(self, stamps: list[Stamp]) -> None:
        """Raise `DataError` if any of these files is no longer as it was."""
        own, now = self._kept.get(), time.monotonic()
        if extension.level is not None and extension.compiled.unchanged(own, stamps, now):
            return
        closed = [stamp for stamp in stamps if stamp not in own]
        if closed:
            stamps = [stamp for stamp in stamps if stamp in own]
            self._check_closed(closed)
            if extension.level is not None and extension.compiled.unchanged(own, stamps, now):
                return
        for stamp in stamps:
            kept = own.get(stamp)
            if kept is None:  # Another thread has just given it up.
                self._accept(stamp, None)
                continue
            try:
                unchanged = _signs(kept.file.fd) == kept.signs
            except OSError:  # Such as a stale NFS handle.
                unchanged = False
            if not unchanged:
                own.pop(stamp, None)
                self._open(stamp)
            elif now > kept.due:
                self._accept(stamp, None)
                kept.renew(now)

    def _check_closed(self, stamps: list[Stamp]) -> None:
        """Check files that aren't open: by opening them while there is room, and then by path."""
        has_room = True
        for stamp in stamps:
            has_room = has_room and self._has_room()
            if has_room:
                self._open(stamp)
            else:
                self._accept(stamp, None)
