"""The data cache: a sparse local copy of each remote object, shared by a machine's processes.

A copy has the object's bytes at their own offsets, and after them a byte for each block that says
whether the block is there. That byte is set only once the block is on the disk, so a kill or a
power cut can lose a block, never spoil it.
"""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchdata_ext.core.once import Once
from torchdata_ext.core.warning import warn
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.local import LocalFile
from torchdata_ext.storage.remote.urls import is_folded_url, is_url, scrubbed
from torchdata_ext.system.cache import Cache
from torchdata_ext.system.memory import Mapping, MappingView, round_up

if sys.platform != "win32":
    import fcntl

BLOCK = 4096
IN_USE_SECONDS = 600.0  # A copy that was read this recently is never evicted.
_TOUCH_SECONDS = 60.0
_OPEN_COPIES, _MAPPED_COPIES = 128, 10_000
_NAME = re.compile(r"[0-9a-f]{32}\.copy1")
_LEDGER = "used-bytes"


class LocalCopy:
    """This is the local copy of one object, read through a mapping or a descriptor."""

    def __init__(self, path: str, size: int, is_mapped: bool) -> None:
        self._marks = round_up(size, BLOCK)
        self._memory = None
        self._touch_at = 0.0
        self._file: LocalFile | None = LocalFile(path)
        status = os.fstat(self._file.fd)
        if status.st_size != _length(size):
            raise FileNotFoundError(path)  # Its maker was killed before it could give it a length.
        self.path, self.inode = path, status.st_ino
        if is_mapped:
            mapping = Mapping(status.st_size)
            mapping.place_file(0, status.st_size, self._file.fd)
            self._memory, self._file = np.asarray(MappingView(mapping, readonly=True)).data, None

    def has(self, offset: int, size: int) -> bool:
        first = self._marks + offset // BLOCK
        stop = self._marks + (offset + size - 1) // BLOCK + 1
        now = time.monotonic()
        if now > self._touch_at:
            self._touch_at = now + _TOUCH_SECONDS
            with contextlib.suppress(OSError):
                os.utime(self.path)
        if self._memory is not None:
            return 0 not in self._memory[first:stop].tobytes()
        assert self._file is not None
        return self._file.read_some(first, stop - first).count(1) == stop - first

    def view(self, offset: int, size: int) -> memoryview | None:
        """Return a range that the copy has, or None if the copy isn't mapped."""
        if self._memory is None:
            return None
        return self._memory[offset : offset + size]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._memory is not None:
            buffer[:] = self._memory[offset : offset + len(buffer)]
        else:
            assert self._file is not None
            self._file.read_ranges([(offset, buffer)])

    def is_current(self) -> bool:
        """Return whether this is still the file at its path.

        An evicted one stays readable, but gains nothing.
        """
        try:
            return os.stat(self.path).st_ino == self.inode
        except OSError:
            return False


def _length(size: int) -> int:
    return round_up(size, BLOCK) + round_up(size, BLOCK) // BLOCK


class DataCache:
    """A data cache is a folder of copies that together take at most `limit` bytes of disk.

    Once it is full of copies that are in use, it keeps those and admits no more. Under shuffling,
    that gives more hits than replacing them would.
    """

    def __init__(self, folder: PathLike, limit: int) -> None:
        if sys.platform == "win32":
            raise ValueError(
                "data_cache needs sparse files and file locks, and doesn't work on Windows."
            )
        given = os.fspath(folder)
        if is_url(given) or is_folded_url(given):
            raise ValueError(f"data_cache must be a local folder, not {scrubbed(given)}.")
        self.folder = os.path.join(os.getcwd(), os.path.expanduser(folder))
        self._limit = limit
        os.makedirs(self.folder, exist_ok=True)
        self._copies: dict[bool, Cache[list[LocalCopy]]] = {
            False: Cache(_OPEN_COPIES),
            True: Cache(_MAPPED_COPIES),
        }
        self._warned, self._full_until = Once(), 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_full_until": 0.0}

    def _path(self, digest: bytes) -> str:
        return os.path.join(self.folder, f"{digest.hex()}.copy1")

    def find(
        self, digest: bytes, size: int, offset: int, count: int, *, is_mapped: bool
    ) -> LocalCopy | None:
        """Return the copy of an object of that size if it has these bytes."""
        kept = self._copies[is_mapped].get((digest, size), list)
        if kept and (copy := kept[0]).has(offset, count):
            return copy
        if kept and kept[0].is_current():
            return None
        try:
            copy = LocalCopy(self._path(digest), size, is_mapped)
            kept[:] = [copy]
        except OSError:
            return None
        return copy if copy.has(offset, count) else None

    @property
    def admits(self) -> bool:
        return time.monotonic() >= self._full_until

    def store(self, digest: bytes, size: int, offset: int, data: memoryview) -> None:
        """Keep whole blocks of an object, of which the last may end with it.

        A failure costs only speed.
        """
        blocks = round_up(len(data), BLOCK) // BLOCK
        try:
            with contextlib.ExitStack() as stack:
                # The blocks, their marks, and a page each for the ends of those and for the file
                # system's own records.
                with self._room(blocks * (BLOCK + 1) + 3 * BLOCK) as has_room:
                    if not has_room:
                        return
                    fd = os.open(self._path(digest), os.O_RDWR | os.O_CREAT, 0o600)
                    stack.callback(os.close, fd)
                    if os.fstat(fd).st_size != _length(size):
                        os.ftruncate(fd, 0)
                        os.ftruncate(fd, _length(size))
                    done = 0
                    while done < len(data):
                        done += os.pwrite(fd, data[done:], offset + done)
                os.fsync(fd)
                os.pwrite(fd, b"\1" * blocks, round_up(size, BLOCK) + offset // BLOCK)
        except OSError as error:
            self._full_until = time.monotonic() + _TOUCH_SECONDS
            if self._warned.take():
                text = (
                    f"The data cache in {self.folder} can't be written ({error.strerror}), so data "
                    "is fetched again."
                )
                warn(text, RuntimeWarning)

    @contextlib.contextmanager
    def _room(self, nbytes: int) -> Iterator[bool]:
        """Lock the cache, and book these bytes if they fit.

        The ledger errs upwards, until a count corrects it.
        """
        os.makedirs(self.folder, exist_ok=True)
        ledger = os.open(os.path.join(self.folder, _LEDGER), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            text = os.pread(ledger, 20, 0)
            used = int(text) if len(text) == 20 and text.isdigit() else None
            if used is None or (used + nbytes > self._limit and self.admits):
                used = self._evict(self._limit - max(nbytes, self._limit // 16))
            has_room = used + nbytes <= self._limit
            if not has_room:
                self._full_until = time.monotonic() + _TOUCH_SECONDS
            os.pwrite(ledger, b"%020d" % (used + nbytes * has_room), 0)
            yield has_room
        finally:
            # Closing would not unlock it if another thread has forked meanwhile.
            fcntl.flock(ledger, fcntl.LOCK_UN)
            os.close(ledger)

    def _evict(self, wanted: int) -> int:
        """Delete idle copies, oldest first, down to `wanted` bytes. Return the bytes left."""
        with os.scandir(self.folder) as entries:
            copies = [
                (entry.stat(), entry.path) for entry in entries if _NAME.fullmatch(entry.name)
            ]
        used = sum(status.st_blocks * 512 for status, _ in copies)
        for status, path in sorted(copies, key=lambda copy: copy[0].st_mtime):
            if used <= wanted or status.st_mtime > time.time() - IN_USE_SECONDS:
                break
            os.remove(path)
            used -= status.st_blocks * 512
        return used
