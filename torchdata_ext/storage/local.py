"""Local files as byte sources, and the stamps that notice when one has changed."""

import os
import threading
import zlib
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torchdata_ext.core.errors import DataError

_HAS_PREAD, _HAS_PREADV = hasattr(os, "pread"), hasattr(os, "preadv")
_MOST_AT_ONCE = 1 << 30  # macOS refuses a read of 2 GiB.


class Stamp(NamedTuple):
    """A stamp records a file as it was when we indexed it.

    Offsets into it hold only while it stays so.
    """

    path: str
    size: int
    modified_ns: int
    inode: int
    digest: int
    version: str = ""
    """A remote object's ETag or time, as its server gives it."""

    @classmethod
    def of(cls, path: str) -> "Stamp":
        """Return the stamp of the file that is at this path now."""
        file = LocalFile(path)
        status = os.fstat(file.fd)
        digest = _digest(file, status.st_size)
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ino, digest)

    def open(self) -> "LocalFile":
        """Open the file, which must be as it was."""
        file = self.unchecked()
        self.check(file)
        return file

    def unchecked(self) -> "LocalFile":
        """Open whichever file is at our path now."""
        try:
            return LocalFile(self.path)
        except FileNotFoundError:
            raise self._gone() from None

    def _gone(self) -> DataError:
        return DataError(f"{self.path} was deleted or moved after it was opened. Restore it.")

    def check(self, file: "LocalFile | None" = None) -> int:
        """Raise `DataError` if the file at our path, or this open one, is no longer as it was.

        Return its inode.
        """
        try:
            status = os.stat(self.path if file is None else file.fd)
        except FileNotFoundError:
            raise self._gone() from None
        is_alike = status.st_size == self.size and status.st_mtime_ns == self.modified_ns
        if is_alike and status.st_ino == self.inode:
            return self.inode
        if status.st_size < self.size:
            change = f"was truncated from {self.size:,} to {status.st_size:,} bytes"
        elif not is_alike:
            change = "was changed or replaced"
        # Network mounts may renumber a file, so a new inode alone proves nothing.
        elif _digest(file or LocalFile(self.path), self.size) != self.digest:
            change = "was replaced"
        else:
            return status.st_ino
        raise DataError(
            f"{self.path} {change} after it was opened. Open it again once it is complete."
        )


def _digest(file: "LocalFile", size: int) -> int:
    return zlib.crc32(file.read_some(0, 4096) + file.read_some(max(0, size - 1024), 1024))


class LocalFile:
    """A local file as a `ByteSource`.

    Its descriptor is read by position only, and closes with its last reference.
    """

    fd = -1

    def __init__(self, path: str) -> None:
        self.path = path
        self._close = os.close  # Module globals may be gone when __del__ runs.
        self._seek_lock = threading.Lock()
        self.fd = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    @property
    def identity(self) -> Hashable:
        status = os.fstat(self.fd)
        return self.path, status.st_size, status.st_mtime_ns

    def read_some(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes."""
        if _HAS_PREAD:
            return os.pread(self.fd, size, offset)
        with self._seek_lock:
            os.lseek(self.fd, offset, os.SEEK_SET)
            return os.read(self.fd, size)

    def read(self, offset: int, size: int) -> bytes:
        if size <= _MOST_AT_ONCE:
            data = self.read_some(offset, size)
            if len(data) == size:
                return data
        buffer = bytearray(size)
        self._fill(memoryview(buffer), offset)
        return bytes(buffer)

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        for offset, buffer in ranges:
            count = 0
            if _HAS_PREADV and len(buffer) <= _MOST_AT_ONCE:
                count = os.preadv(self.fd, [buffer], offset)
            if count < len(buffer):
                self._fill(buffer[count:], offset + count)

    def _fill(self, rest: memoryview, offset: int) -> None:
        while rest:
            piece = rest[:_MOST_AT_ONCE]
            if _HAS_PREADV:
                count = os.preadv(self.fd, [piece], offset)
            else:
                data = self.read_some(offset, len(piece))
                count = len(data)
                piece[:count] = data
            if not count:
                raise DataError(
                    f"{self.path} is truncated: it has no byte {offset:,}. Copy it again."
                )
            rest, offset = rest[count:], offset + count

    def expect(self, offset: int, size: int) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fd, offset, size, os.POSIX_FADV_WILLNEED)

    def __del__(self) -> None:
        if self.fd >= 0:
            try:  # noqa: SIM105, since at exit `contextlib` may be gone.
                self._close(self.fd)
            except OSError:
                pass
