"""What the formats share: the bytes of a recording, its errors, and the interface of its readers."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.storage.source import ByteSource

ReadBytes = Callable[[int, int], bytes]
"""Up to `size` bytes from `offset` in the recording."""

Cut = Callable[[int, int], tuple[int, int]]
"""A function from a recording's frames and rate to a segment's first frame and its number of frames."""


class Damaged(Exception):
    """This error says what is wrong with some audio, and leaves it to the caller to say where that is."""

    remedy = "Replace it, or leave it out."


class Unsupported(Damaged):
    """This error says why we can't read a file that may well be intact."""


class AudioMismatch(Damaged):
    """This error says that a recording and its line disagree. Either may be at fault, so it has its own remedy."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.remedy = remedy


class ByteRange(NamedTuple):
    """A span is the bytes of one recording in a file.

    The file is opened on demand, since a batch may have more files than we may hold open.
    """

    open: Callable[[], ByteSource]
    start: int
    size: int
    may_be_raw: bool
    lend: Callable[[int, int, Callable[[memoryview], None]], bool] | None = None
    """Runs a compiled loop on the bytes at an offset in the file, without copying them, or else returns False."""

    def reader(self) -> ReadBytes:
        file, start, length = self.open(), self.start, self.size

        def read(offset: int, size: int) -> bytes:
            size = min(size, length - offset)
            return file.read(start + offset, size) if size > 0 else b""

        return read

    def read_all(self) -> bytes:
        return self.open().read(self.start, self.size)


class Reader(Protocol):
    """A reader knows the layout of one recording. It holds no file, so it can be kept for later segments."""

    @property
    def weight(self) -> int:
        """Roughly the bytes of its tables."""

    def size(self, read: ReadBytes) -> tuple[int, int]:
        """Return the recording's frames and sample rate."""

    def decode(self, read: ReadBytes, cut: Cut | None) -> tuple[Array, int]:
        """Return the recording, or the segment that `cut` picks, as float32 `[frames, channels]`, and its rate."""


class Part(Protocol):
    """A part is a stream whose length is known. A file has several if it was made by joining files end to end."""

    @property
    def frames(self) -> int: ...

    @property
    def rate(self) -> int: ...

    @property
    def channels(self) -> int: ...

    @property
    def weight(self) -> int:
        """Roughly the bytes of its tables."""

    def samples(self, read: ReadBytes, first: int, count: int) -> Array:
        """Return exactly these frames, of which there is at least one, as float32 `[count, channels]`."""


class Joined:
    """This reads one or more parts as a single recording. A mono part beside wider ones goes to every channel."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = [part for part in parts if part.frames] or parts[:1]
        self._rate, self._channels = self._parts[0].rate, max(part.channels for part in self._parts)
        self._frames = sum(part.frames for part in self._parts)
        self.weight = sum(part.weight + 500 for part in self._parts)
        for part in self._parts:
            if part.rate != self._rate:
                raise Unsupported(f"it joins audio at {self._rate:,} Hz and at {part.rate:,} Hz")
            if part.channels not in (1, self._channels):
                raise Unsupported(f"it joins audio of {part.channels} and of {self._channels} channels")

    def size(self, read: ReadBytes) -> tuple[int, int]:
        return self._frames, self._rate

    def decode(self, read: ReadBytes, cut: Cut | None) -> tuple[Array, int]:
        first, count = (0, self._frames) if cut is None else cut(self._frames, self._rate)
        pieces = []
        for part in self._parts:
            if (taken := min(count, part.frames - first)) > 0:
                piece = part.samples(read, first, taken)
                pieces.append(piece if part.channels == self._channels else piece.repeat(self._channels, axis=1))
                count -= taken
            first = max(first - part.frames, 0)
        return concatenated(pieces, self._channels), self._rate


def concatenated(pieces: list[Array], channels: int) -> Array:
    """Join pieces of audio, of which there may be none, without copying a single one."""
    return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty((0, channels), np.float32), *pieces])


def too_few(decoded: int, expected: int) -> Damaged:
    return Damaged(f"only {decoded:,} of its {expected:,} frames decode")


def cut_short(stated: int, there: int) -> Damaged:
    return Damaged(f"it is cut short: the header gives {stated:,} bytes of audio, and {max(there, 0):,} are there")


class FileView(NamedTuple):
    """A view is the file that a decoder gets to see: a mended `header`, then the recording from `start` to `stop`."""

    start: int
    stop: int
    header: bytes = b""

    @property
    def size(self) -> int:
        return len(self.header) + self.stop - self.start

    def reader(self, read: ReadBytes) -> ReadBytes:
        header, shift, length = self.header, self.start - len(self.header), self.size

        def read_view(offset: int, size: int) -> bytes:
            first, stop = max(offset, len(header)), min(offset + size, length)
            return header[offset:stop] + (read(first + shift, stop - first) if stop > first else b"")

        return read_view

    def within(self, outer: "FileView") -> "FileView":
        """Return the same view, for a file that lies in the part of a recording that `outer` shows."""
        return self._replace(start=self.start + outer.start, stop=self.stop + outer.start)


class ViewFile(io.RawIOBase):
    """This shows a view as a Python file, so that a library can read a header or a segment without the rest."""

    def __init__(self, view: FileView, read: ReadBytes) -> None:
        self._read, self._size, self._position = view.reader(read), view.size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = min(max(0, offset + (0, self._position, self._size)[whence]), 2**62)
        return self._position

    def tell(self) -> int:
        return self._position
