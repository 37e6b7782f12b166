"""One file of samples, which any process of a machine may read and add to at any time.

It has a head, a table with the offset and size of each sample's record, and the records.
docs/formats.md gives the layout. A writer takes its space by growing the file under a lock, writes
its record, and only then the table's entry. Nothing is flushed, so after a power cut an entry may
point at anything. A record therefore counts only if it has the right index and checksum.

Reads and writes are system calls. Through a mapping, a full disk or a cut file would be a SIGBUS.
That, and its one writer at a time, is also why this isn't LMDB, which is no faster at either, and
can't keep its locks beside a file that has no name.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import struct
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import context, reduction
from typing import IO, Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.storage.entries import quickest_crc32
from torchdata_ext.system import machine, memfd
from torchdata_ext.system.memory import ALIGNMENT, aligned_bytes, round_up
from torchdata_ext.system.per_process import PerProcess

if sys.platform != "win32":
    import fcntl

VERSION = 1
_MAGIC = b"torchdata_ext.cache\n"
_HEAD = struct.Struct("<20sIQI")  # The magic, the version, the samples, and the checksums' seed.
_TABLE = 4096
_ENTRY = struct.Struct("<QQ")  # A record's offset and size.
_STAMP = struct.Struct("<IIQ")  # A record's checksum, its writer and its sample's index.

STAMP_BYTES = _STAMP.size
"""A record begins with so many bytes that belong to the file, and not to the sample."""

_MOST_AT_ONCE = 1 << 30
_LOOK_EVERY = 32 << 20  # Bytes that a process adds between its looks at the free memory.

# A process's threads share its lock on a file.
_thread_lock = PerProcess(threading.Lock)


class CacheLimits(NamedTuple):
    """These say when a file is full."""

    nbytes: int
    """The most that its records may take."""
    free_memory: int = 0
    """How much must stay available to others."""


def nameless_file(name: str) -> IO[bytes]:
    """Return a file that is gone with the last process that has it, however that ends."""
    if memfd.why_unavailable() is None:
        return open(memfd.create(name), "r+b")
    return tempfile.TemporaryFile()


def _memory_limits(max_bytes: int | None) -> CacheLimits:
    room = machine.memory_room()
    if room is None:
        return CacheLimits(machine.memory_limit() // 4 if max_bytes is None else max_bytes)
    # The floor holds for all the caches and ranks of a machine together, and for a model that
    # grows after they are made.
    if max_bytes is None:
        return CacheLimits(room.free // 2, free_memory=room.free // 2)
    return CacheLimits(max_bytes, free_memory=room.free // 10)


def _open_private(path: str) -> int:
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if os.fstat(fd).st_uid != os.geteuid():
        os.close(fd)
        problem = "This cache is another user's. Give a folder of your own as path="
        raise PermissionError(errno.EACCES, problem, path)
    with contextlib.suppress(OSError):  # Some file systems have one mode for all files.
        os.fchmod(fd, 0o600)
    return fd


def file_for(folder: str, key: str) -> str:
    """Return the path of the cache that has this key."""
    name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]
    return os.path.join(folder, f"{name}.cache")


class CacheHit(NamedTuple):
    """This is a record that was found, with the run that wrote it."""

    record: Array
    writer: int
    position: int
    """The file's `nbytes` just before it was written."""


class SampleFile:
    """This holds the record of each sample that has been added.

    A starting process gets the same file. Any other pickle or deep copy opens `path` again, or is
    a new and empty cache in memory.

    Args:
        length: The number of samples.
        path: Where the file is or will be. With None it is in memory.
    """

    def __init__(self, length: int, max_bytes: int | None, path: str | None) -> None:
        self.length, self.path, self._max_bytes = length, path, max_bytes
        self._start = round_up(_TABLE + _ENTRY.size * length, ALIGNMENT)
        self._writer = int.from_bytes(os.urandom(4))
        if path is None:
            with nameless_file("torchdata_ext.cache") as file:
                self._own(os.dup(file.fileno()))
        else:
            self._own(_open_private(path))
        self._seed = self._read_or_write_head()
        if path is None:
            self.limits = _memory_limits(max_bytes)
        elif max_bytes is None:  # The rest of the disk is for the user's checkpoints.
            self.limits = CacheLimits((shutil.disk_usage(path).free + self.nbytes) // 2)
        else:
            self.limits = CacheLimits(max_bytes)

    def _own(self, fd: int) -> None:
        self._fd, self._known_size = fd, 0
        self._unlooked = _LOOK_EVERY
        self._has_memory = self._is_writable = True
        weakref.finalize(self, os.close, fd).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:
            return SampleFile, (self.length, self._max_bytes, self.path)
        return _inherited, (vars(self), reduction.DupFd(self._fd))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        # Not flock, whose lock a forked worker would share with its parent.
        with _thread_lock.get():
            fcntl.lockf(self._fd, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _read_or_write_head(self) -> int:
        """Check the head, which is written if the file is new, and return the checksums' seed."""
        with self._locked():
            head = os.pread(self._fd, _HEAD.size, 0)
            is_new = not head.strip(b"\0")
            if is_new:
                head = _HEAD.pack(_MAGIC, VERSION, self.length, int.from_bytes(os.urandom(4)))
                os.pwrite(self._fd, head, 0)
            magic, version, length, seed = _HEAD.unpack(head.ljust(_HEAD.size))
            if magic != _MAGIC:
                raise DataError(f"{self.path} is damaged, or is no cache of ours. Delete it.")
            if version != VERSION:
                raise DataError(
                    f"{self.path} has version {version} of the cache's format, and this release "
                    f"reads version {VERSION}. Upgrade torchdata_ext, or give another key."
                )
            if length != self.length:
                raise DataError(
                    f"{self.path} is the cache of a dataset of {length:,} samples, and this one "
                    f"has {self.length:,}. Give each dataset, and each version of it, its own key."
                )
            if os.fstat(self._fd).st_size < self._start:
                os.ftruncate(self._fd, self._start)
        return seed

    def _checksum(self, record: Array) -> int:
        if self.path is None:  # Memory loses no page. Only an entry being written can mislead.
            return (self._seed + len(record)) & 0xFFFFFFFF
        crc32, value = quickest_crc32(), self._seed
        for start in range(4, len(record), _MOST_AT_ONCE):
            value = crc32(record[start : start + _MOST_AT_ONCE], value)
        return value

    def get(self, index: int) -> CacheHit | None:
        """Return a sample's record in new memory, or None if there is none."""
        entry = os.pread(self._fd, _ENTRY.size, _TABLE + _ENTRY.size * index)
        offset, size = _ENTRY.unpack(entry.ljust(_ENTRY.size, b"\0"))
        if size < STAMP_BYTES:
            return None
        if offset + size > self._known_size:
            self._known_size = os.fstat(self._fd).st_size
            if offset + size > self._known_size:
                return None
        record, done = aligned_bytes(size), 0
        while done < size:
            count = os.preadv(self._fd, [record.data[done : done + _MOST_AT_ONCE]], offset + done)
            if not count:
                return None
            done += count
        checksum, writer, own_index = _STAMP.unpack_from(record.data)
        if own_index != index or checksum != self._checksum(record):
            return None
        return CacheHit(record, writer, offset - self._start)

    def add(self, index: int, record: Array) -> None:
        """Keep a sample's record, unless the file is full."""
        if not (self._is_writable and self._may_take_memory(len(record))):
            return
        try:
            offset = self._take_space(len(record))
            if offset is not None:
                _STAMP.pack_into(record.data, 0, 0, self._writer, index)
                _STAMP.pack_into(record.data, 0, self._checksum(record), self._writer, index)
                self._write(record.data, offset)
                entry = _ENTRY.pack(offset, len(record))
                self._write(memoryview(entry), _TABLE + _ENTRY.size * index)
        except OSError:  # The disk is full, say. What is there can still be read.
            self._is_writable = False

    def _may_take_memory(self, size: int) -> bool:
        self._unlooked += size
        if self.limits.free_memory and self._unlooked >= _LOOK_EVERY:
            room, self._unlooked = machine.memory_room(), 0
            self._has_memory = room is None or room.free - size > self.limits.free_memory
        return self._has_memory

    def _take_space(self, size: int) -> int | None:
        with self._locked():
            end = max(os.fstat(self._fd).st_size, self._start)
            if end + size - self._start > self.limits.nbytes:
                return None
            os.ftruncate(self._fd, end + size)
        return end

    def _write(self, data: memoryview, offset: int) -> None:
        while data:
            count = os.pwrite(self._fd, data[:_MOST_AT_ONCE], offset)
            data, offset = data[count:], offset + count

    @property
    def nbytes(self) -> int:
        """The size of all records."""
        return max(os.fstat(self._fd).st_size - self._start, 0)

    def count(self) -> int:
        """Return how many samples have a record."""
        count, step, end = 0, 1 << 20, _TABLE + _ENTRY.size * self.length
        for offset in range(_TABLE, end, step):
            entries = os.pread(self._fd, min(step, end - offset), offset)
            sizes = np.frombuffer(entries, "<u8", len(entries) // 8)[1::2]
            count += int(np.count_nonzero(sizes))
        return count


def _inherited(state: dict[str, Any], handle: Any) -> SampleFile:
    file = SampleFile.__new__(SampleFile)
    vars(file).update(state)
    file._own(handle.detach())
    return file
