"""Decoding through libsndfile: slower than our own paths, and the authority for its formats."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

from torchdata_ext.audio.recording import (
    ByteRange,
    Damaged,
    DecodedRecording,
    FileView,
    ReadBytes,
    Recording,
    Unsupported,
    ViewFile,
    concatenated,
    too_few,
)
from torchdata_ext.core.arrays import Array
from torchdata_ext.system import memfd

UNKNOWN = "it is in no audio format that we know"
_UNKNOWN_FORMAT, _UNKNOWN_ENCODINGS = 1, (4, 18)  # libsndfile's error codes.
_LARGEST_HEADER = 1 << 16


class UnknownEncoding(Unsupported):
    """This error says that libsndfile knows a file's format, but not the codec in it."""


class _QuietViewFile(ViewFile):
    """This file gives a short read in place of an error, which can't pass through C.

    libsndfile reports that.
    """

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except (OSError, ValueError):
            return 0


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[Any]:
    import soundfile

    try:
        with soundfile.SoundFile(source) as file:
            yield file
    except soundfile.LibsndfileError as error:
        if error.code == _UNKNOWN_FORMAT:
            raise Unsupported(UNKNOWN) from None
        kind = UnknownEncoding if error.code in _UNKNOWN_ENCODINGS else Damaged
        raise kind(f"libsndfile can't read it: {error.error_string.rstrip('.')}") from None


def _in_memory(data: bytes, size: int = 0) -> Any:
    """Return something for `_opened` that holds these bytes, padded with zeros to `size`."""
    if memfd.why_unavailable() is not None:
        return io.BytesIO(data.ljust(size, b"\0"))
    # From a Python file, libsndfile would take the GIL again for every read.
    with open(memfd.create("torchdata_ext.audio"), "w+b") as copy:
        copy.write(data)
        if size > len(data):
            copy.truncate(size)
        copy.seek(0)
        return os.dup(copy.fileno())  # libsndfile closes it, even when it fails.


def _read(file: Any, count: int, size: int) -> Array:
    """Decode `count` frames from a file of `size` bytes.

    It allocates in pieces, as a header may claim any length.
    """
    step = max(1 << 16, 64 * size // file.channels)
    pieces, left = [], count
    # Or soundfile seeks after each read, which disturbs lossy decoders.
    file.seekable = lambda: False
    while left:
        wanted = min(left, step)
        pieces.append(file.read(wanted, "float32", always_2d=True))
        left -= len(pieces[-1])
        if len(pieces[-1]) < wanted:
            raise too_few(count - left, count)
    return concatenated(pieces, file.channels)


def decode(data: bytes, count: int, channels: int, *, padded_to: int = 0) -> Array:
    """Decode the first `count` frames of a stream that we put together."""
    with _opened(_in_memory(data, padded_to)) as file:
        if file.channels != channels:
            raise Damaged(
                f"its header gives {channels} channels, and its audio has {file.channels}"
            )
        return _read(file, count, len(data))


def _frames(file: Any, view: FileView) -> int:
    is_wav = file.format in ("WAV", "WAVEX", "RF64")
    if not file.frames and view.size > _LARGEST_HEADER and not is_wav:
        raise Damaged(f"its header gives no audio, though it has {view.size:,} bytes")
    return file.frames


def decode_whole(read: ReadBytes, view: FileView) -> DecodedRecording:
    """Decode all of a file that `SndfileRecording` could read."""
    with _opened(_in_memory(view.reader(read)(0, view.size))) as file:
        return DecodedRecording(_read(file, _frames(file, view), view.size), file.samplerate)


class SndfileRecording(Recording):
    """This reads a format in which libsndfile finds the true length and seeks exactly, as AIFF."""

    def __init__(self, read: ReadBytes, view: FileView) -> None:
        self._view, self.weight = view, len(view.header)
        with _opened(_QuietViewFile(view, read)) as file:
            self.frames = _frames(file, view)
            self.rate, self.channels = file.samplerate, file.channels

    def read(self, source: ByteRange, first: int, count: int) -> Array:
        with _opened(_QuietViewFile(self._view, source.reader())) as file:
            # The frames to decode and drop, in a codec that can't seek.
            lead = 0 if file.seekable() else first
            if first > lead:
                file.seek(first)
            return _read(file, lead + count, self._view.size)[lead:]
