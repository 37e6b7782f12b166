"""Read-only file handles that are bounded in number and safe across fork and threads."""

import contextlib
import os
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from torchdata_ext.core.errors import DataError
from torchdata_ext.core.memory import Array

T = TypeVar("T")

_HAS_PREADV = hasattr(os, "preadv")


class Stamp(NamedTuple):
    """A file as it was when we indexed it. Offsets into it hold only while it stays that way."""

    path: str
    size: int
    modified_ns: int
    inode: int
    digest: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        file = OpenFile(path)
        status = os.fstat(file.fd)
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ino, _digest(file, status.st_size))

    def check(self, file: "OpenFile | None" = None) -> None:
        try:
            status = os.stat(self.path if file is None else file.fd)
        except FileNotFoundError:
            raise DataError(f"{self.path} was deleted or moved after it was opened. Restore it.") from None
        if (status.st_size, status.st_mtime_ns, status.st_ino) == self[1:4]:
            return
        if status.st_size < self.size:
            change = f"was truncated from {self.size:,} to {status.st_size:,} bytes"
        elif (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            change = "was changed or replaced"
        # Network mounts may renumber a file, so a new inode alone proves nothing.
        elif status.st_ino != self.inode and _digest(file or OpenFile(self.path), self.size) != self.digest:
            change = "was replaced"
        else:
            return
        raise DataError(f"{self.path} {change} after it was opened. Open it again once it is complete.")


def _digest(file: "OpenFile", size: int) -> int:
    return zlib.crc32(file.read_some(0, 4096) + file.read_some(max(0, size - 1024), 1024))


class Cache(Generic[T]):
    """The most recently used values, up to a total weight.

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

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if self._pid != os.getpid():
            self._reset()
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = make()
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._weight += self._weigh(value) if self._weigh else 1
            while self._weight > self._limit:
                _, oldest = self._values.popitem(last=False)
                self._weight -= self._weigh(oldest) if self._weigh else 1
        return value


class OpenFile:
    """A descriptor that is read by position only, and closes with its last reference."""

    fd = -1

    def __init__(self, path: str) -> None:
        self.path = path
        self._close = os.close  # Module globals may be gone when __del__ runs.
        self._seek_lock = threading.Lock()
        self.fd = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    def read_some(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes."""
        if hasattr(os, "pread"):
            return os.pread(self.fd, size, offset)
        with self._seek_lock:
            os.lseek(self.fd, offset, os.SEEK_SET)
            return os.read(self.fd, size)

    def read(self, offset: int, size: int) -> bytes:
        data = self.read_some(offset, size)
        if len(data) == size:
            return data
        buffer = bytearray(size)
        self.read_into(buffer, offset)
        return bytes(buffer)

    def read_into(self, out: Array | bytearray | memoryview, offset: int) -> None:
        """Fill `out`, a flat buffer of bytes."""
        rest = memoryview(out)  # type: ignore[arg-type]
        while rest:
            if _HAS_PREADV:
                count = os.preadv(self.fd, [rest], offset)
                if count == len(rest):
                    return
            else:
                data = self.read_some(offset, len(rest))
                count = len(data)
                rest[:count] = data
            if not count:
                raise DataError(f"{self.path} is truncated: it has no byte {offset:,}. Copy it again.")
            rest, offset = rest[count:], offset + count

    def __del__(self) -> None:
        if self.fd >= 0:
            with contextlib.suppress(OSError):
                self._close(self.fd)


class OpenFiles:
    """The descriptors of one dataset."""

    def __init__(self, limit: int = 32) -> None:
        self._cache: Cache[OpenFile] = Cache(limit)

    def get(self, stamp: Stamp) -> OpenFile:
        def open_checked() -> OpenFile:
            file = OpenFile(stamp.path)
            stamp.check(file)
            return file

        return self._cache.get(stamp, open_checked)
