"""What all formats share: a recording's bytes, its errors, and the `Recording` that reads it."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import pcm
from torchdata_ext.storage.source import ByteSource

ReadBytes = Callable[[int, int], bytes]
"""A function that returns up to `size` bytes from an `offset` in the recording."""

Kernel = Callable[[memoryview], None]
"""A compiled loop over stored bytes. Nothing else may touch those of a mapped file."""


class Damaged(Exception):
    """This error says what is wrong with some audio. The caller adds where that is."""

    remedy = "Replace it, or leave it out."


class Unsupported(Damaged):
    """This error says why we can't read a file that may well be intact."""


class AudioMismatch(Damaged):
    """This error says that a recording and its line disagree.

    Either may be at fault, so it has its own remedy.
    """

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.remedy = remedy


def too_few(decoded: int, expected: int) -> Damaged:
    return Damaged(f"only {decoded:,} of its {expected:,} frames decode")


def cut_short(stated: int, there: int) -> Damaged:
    problem = f"the header gives {stated:,} bytes of audio, and {max(there, 0):,} are there"
    return Damaged(f"it is cut short: {problem}")


class ByteRange(NamedTuple):
    """These are the bytes of one recording in a file.

    The file is opened on demand, since a batch may have more files than we may hold open.
    """

    open: Callable[[], ByteSource]
    start: int
    size: int
    may_be_raw: bool
    """Whether bytes in no known format are 16-bit PCM, as in a seqbin file."""
    lend: Callable[[int, int, Kernel], bool] | None = None
    """This runs a kernel on a range of the file without copying it, or else returns False."""
    is_remote: bool = False

    def reader(self) -> ReadBytes:
        file, start, length = self.open(), self.start, self.size

        def read(offset: int, size: int) -> bytes:
            size = min(size, length - offset)
            return file.read(start + offset, size) if size > 0 else b""

        return read

    def read_all(self) -> bytes:
        return self.open().read(self.start, self.size)


class FileView(NamedTuple):
    """A view is the file that a decoder gets to see.

    It has a mended `header`, and then the recording from `start` to `stop`.
    """

    start: int
    stop: int
    header: bytes = b""

    @property
    def size(self) -> int:
        return len(self.header) + self.stop - self.start

    def reader(self, read: ReadBytes) -> ReadBytes:
        header = self.header
        shift = self.start - len(self.header)
        length = self.size

        def read_view(offset: int, size: int) -> bytes:
            first, stop = max(offset, len(header)), min(offset + size, length)
            if stop <= first:
                return header[offset:stop]
            return header[offset:stop] + read(first + shift, stop - first)

        return read_view

    def within(self, outer: "FileView") -> "FileView":
        """Return the same view, for a file in the part of a recording that `outer` shows."""
        return self._replace(start=self.start + outer.start, stop=self.stop + outer.start)


class ViewFile(io.RawIOBase):
    """This shows a view as a Python file, so that a library can read just a part of it."""

    def __init__(self, view: FileView, read: ReadBytes) -> None:
        self._read = view.reader(read)
        self._size = view.size
        self._position = 0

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
        origin = (0, self._position, self._size)[whence]
        self._position = min(max(0, origin + offset), 2**62)
        return self._position

    def tell(self) -> int:
        return self._position


class Recording:
    """A recording has a known length, and reads any part of itself from its `source`.

    It holds no file, so it can be kept for later segments. A format defines `read`, `read_into` or
    both: by default each calls the other.
    """

    frames: int
    rate: int
    channels: int
    decoder = "libsndfile"
    """The name under which `inspect` counts it."""
    is_raw = False
    """Whether it has no header, so that its rate is only assumed."""
    weight = 0
    """Roughly the bytes of its tables."""

    def is_direct(self, count: int) -> bool:
        """Tell whether so many frames decode straight into a batch.

        The file's size then vouches for them. Otherwise a header may claim any length, so no memory
        is set aside until they are decoded.
        """
        return False

    def expect(self, source: ByteRange, first: int, count: int) -> None:
        """Start fetching remote frames that will be read in small blocks."""

    def read(self, source: ByteRange, first: int, count: int) -> Array:
        """Return exactly these frames, as float32 `[count, channels]`."""
        out = np.empty((count, self.channels), np.float32)
        self.read_into(source, first, count, None, out)
        return out

    def read_into(
        self,
        source: ByteRange,
        first: int,
        count: int,
        channel: int | None,
        out: Array,
        stream: bool = False,
    ) -> None:
        """Write these frames to `out`, which is float32.

        Args:
            channel: One channel or `MEAN` for `[count]`, or None for `[count, channels]`.
            stream: `out` is part of a large batch, which nothing will read soon.
        """
        out[...] = with_channel(self.read(source, first, count), channel)


class DecodedRecording(Recording):
    """This is a recording that was decoded as it was opened, which saves finding its length."""

    def __init__(self, audio: Array, rate: int) -> None:
        self._audio, self.rate = audio, rate
        self.frames, self.channels = audio.shape

    def read(self, source: ByteRange, first: int, count: int) -> Array:
        return self._audio[first : first + count]


class JoinedRecording(Recording):
    """This reads the streams of a file as one recording. It has several if files were joined.

    A mono part beside wider ones goes to every channel. No part is asked for zero frames.
    """

    def __init__(self, parts: Sequence[Recording]) -> None:
        self._parts = [part for part in parts if part.frames] or parts[:1]
        self.frames = sum(part.frames for part in self._parts)
        self.rate = self._parts[0].rate
        self.channels = max(part.channels for part in self._parts)
        self.weight = sum(part.weight + 500 for part in self._parts)
        for part in self._parts:
            if part.rate != self.rate:
                raise Unsupported(f"it joins audio at {self.rate:,} Hz and at {part.rate:,} Hz")
            if part.channels not in (1, self.channels):
                both = f"of {part.channels} and of {self.channels} channels"
                raise Unsupported(f"it joins audio {both}")

    def read(self, source: ByteRange, first: int, count: int) -> Array:
        pieces = []
        for part in self._parts:
            taken = min(count, part.frames - first)
            if taken > 0:
                piece = part.read(source, first, taken)
                if part.channels != self.channels:
                    piece = piece.repeat(self.channels, axis=1)
                pieces.append(piece)
                count -= taken
            first = max(first - part.frames, 0)
        return concatenated(pieces, self.channels)


def concatenated(pieces: list[Array], channels: int) -> Array:
    """Join pieces of audio, of which there may be none, without copying a single one."""
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate([np.empty((0, channels), np.float32), *pieces])


def with_channel(audio: Array, channel: int | None) -> Array:
    """Return one channel of `[frames, channels]`, or their `MEAN`, or with None all of them."""
    if channel is None:
        return audio
    frames, channels = audio.shape
    if channel != pcm.MEAN or channels == 1:
        return np.ascontiguousarray(audio[:, channel])
    # NumPy's mean over so short an axis takes as long as decoding FLAC does.
    stored = np.ascontiguousarray(audio, "<f4").reshape(-1).view(np.uint8)
    mean = np.empty(frames, np.float32)
    pcm.convert(stored.data, "<f4", channels, pcm.MEAN, mean)
    return mean
