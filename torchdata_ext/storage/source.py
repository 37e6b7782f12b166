"""The interface through which datasets read bytes."""

from collections.abc import Hashable, Iterable
from typing import Protocol


class ByteSource(Protocol):
    """A byte source is one open file, read by position, which any number of threads may share.

    It needs no closing. A range that passes its end is a `DataError`, never a short read.
    """

    @property
    def size(self) -> int:
        """The number of bytes that it has now."""

    @property
    def identity(self) -> Hashable:
        """A key for caches, which is equal for the same version of the same file."""

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        """Fill each flat buffer of bytes from the offset beside it."""

    def read(self, offset: int, size: int) -> bytes:
        """Return one range as new bytes."""

    def expect(self, offset: int, size: int) -> None:
        """Start fetching a range that will be read soon, without waiting for it."""
