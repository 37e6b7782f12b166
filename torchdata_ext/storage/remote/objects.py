"""Remote objects as byte sources, each pinned to one version."""

import io
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.remote.access import Access
from torchdata_ext.storage.remote.mirror import BLOCK, LocalCopy
from torchdata_ext.storage.remote.urls import folded
from torchdata_ext.system.memory import round_up

_FIRST_AHEAD, _MOST_AHEAD = 32 << 10, 8 << 20
_KEPT = 32 << 20  # The bytes that a stream keeps of what it has read.


class RemoteStamp(Stamp):
    """This stamp also has the way to a remote object, and a `key` for this version of it."""

    key: bytes
    access: Access

    @classmethod
    def pinned(cls, access: Access, name: str, size: int, version: str) -> "RemoteStamp":
        name = folded(name)
        key = access.digest(name, size, version)
        stamp = cls(name, size, 0, 0, int.from_bytes(key[:7]), version)
        stamp.key, stamp.access = key, access
        return stamp

    def open(self) -> Any:
        return RemoteFile(self)

    def check(self, file: Any = None) -> int:
        """Do nothing, since every read checks the version."""
        return 0


class RemoteFile:
    """This `ByteSource` requests each range of a remote object that the data cache lacks."""

    def __init__(self, stamp: RemoteStamp, *, is_mapped: bool = False) -> None:
        self.stamp, self.path, self.size = stamp, stamp.path, stamp.size
        self._cache, self._is_mapped = stamp.access.cache, is_mapped

    @property
    def identity(self) -> Hashable:
        return self.stamp.key

    def cached(self, offset: int, size: int) -> LocalCopy | None:
        """Return the data cache's copy of the object, if it has these bytes."""
        if self._cache is None or not 0 <= offset < offset + size <= self.size:
            return None
        return self._cache.find(self.stamp.key, self.size, offset, size, is_mapped=self._is_mapped)

    def fetch(self, offset: int, buffer: memoryview) -> None:
        """Fill a buffer by a request, and give the data cache the blocks around it."""
        stamp, cache, stop = self.stamp, self._cache, offset + len(buffer)
        if not 0 <= offset <= stop <= self.size:
            raise DataError(
                f"{self.path} is truncated: it has no byte {max(offset, self.size):,}. Copy it "
                "again."
            )
        if cache is None or not cache.admits:
            return stamp.access.read_into(self.path, self.size, stamp.version, offset, buffer)
        first = offset // BLOCK * BLOCK
        blocks = np.empty(min(round_up(stop, BLOCK), self.size) - first, np.uint8).data
        stamp.access.read_into(self.path, self.size, stamp.version, first, blocks)
        buffer[:] = blocks[offset - first : stop - first]
        cache.store(stamp.key, self.size, first, blocks)

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        for offset, buffer in ranges:
            if len(buffer):
                copy = self.cached(offset, len(buffer))
                (copy.read_into if copy else self.fetch)(offset, buffer)

    def read(self, offset: int, size: int) -> bytes:
        data = bytearray(size)
        self.read_ranges([(offset, memoryview(data))])
        return bytes(data)

    def read_some(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes."""
        return self.read(offset, max(0, min(size, self.size - offset)))

    def expect(self, offset: int, size: int) -> None:
        """Do nothing. Only a batch's reads are fetched ahead."""


class RemoteStream(io.RawIOBase):
    """This is a remote object as a file, for parsers that make many small reads.

    It fetches twice as much each time that reading goes on where the last fetch ended, or at most
    `gap` bytes later.
    """

    def __init__(self, file: RemoteFile, gap: int) -> None:
        self._file, self._gap, self._position = file, gap, 0
        self._pieces: dict[int, bytes] = {}
        self._ahead, self._end = _FIRST_AHEAD, -1

    def __repr__(self) -> str:
        return self._file.path  # h5py names the file by this.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer, unless the object ends first.

        h5py would take a shorter read's remainder for data.
        """
        rest = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        count = len(rest)
        while rest:
            number, within = divmod(self._position, _FIRST_AHEAD)
            if number not in self._pieces:
                self._fetch(number * _FIRST_AHEAD, within + len(rest))
            data = memoryview(self._pieces[number])[within : within + len(rest)]
            rest[: len(data)] = data
            rest, self._position = rest[len(data) :], self._position + len(data)
        return count

    def read_some(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes."""
        self.seek(offset)
        return self.read(size)

    def _fetch(self, start: int, needed: int) -> None:
        goes_on = self._end <= start <= self._end + self._gap and self._end >= 0
        self._ahead = min(2 * self._ahead, _MOST_AHEAD) if goes_on else _FIRST_AHEAD
        data = self._file.read_some(
            start, min(round_up(max(needed, self._ahead), _FIRST_AHEAD), _MOST_AHEAD)
        )
        self._end = start + len(data)
        for number in list(self._pieces)[
            : max(0, len(self._pieces) - (_KEPT - len(data)) // _FIRST_AHEAD)
        ]:
            del self._pieces[number]
        for first in range(0, len(data), _FIRST_AHEAD):
            self._pieces[(start + first) // _FIRST_AHEAD] = data[first : first + _FIRST_AHEAD]
