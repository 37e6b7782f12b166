"""The bytes of one recording, and the error for wrong ones."""

from collections.abc import Callable
from typing import NamedTuple

from torchdata_ext.storage.source import ByteSource

Read = Callable[[int, int], bytes]
"""Up to `size` bytes from `offset` in the recording."""


class Damaged(Exception):
    """This error says what is wrong with some audio, and leaves it to the caller to say where that is."""

    remedy = "Replace it, or leave it out."


class Unsupported(Damaged):
    """This error says why we can't read a file that may well be intact."""


class Mismatch(Damaged):
    """This error says that a recording and its line disagree. Either may be at fault, so it has its own remedy."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.remedy = remedy


class Span(NamedTuple):
    """A span is the bytes of one recording in a file.

    The file is opened on demand, since a batch may have more files than we may hold open.
    """

    open: Callable[[], ByteSource]
    start: int
    size: int
    may_be_raw: bool
    lend: Callable[[int, int, Callable[[memoryview], None]], bool] | None = None
    """Runs a compiled loop on the bytes at an offset in the file, without copying them, or else returns False."""

    def reader(self) -> Read:
        file, start, length = self.open(), self.start, self.size

        def read(offset: int, size: int) -> bytes:
            size = min(size, length - offset)
            return file.read(start + offset, size) if size > 0 else b""

        return read

    def read_all(self) -> bytes:
        return self.open().read(self.start, self.size)
