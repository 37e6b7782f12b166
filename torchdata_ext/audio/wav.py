"""Finding the samples in a wav file, and reading uncompressed ones straight into a batch."""

import struct
import threading
from typing import Literal, NamedTuple

import numpy as np

from torchdata_ext.audio import tags
from torchdata_ext.audio.recording import (
    ByteRange,
    Damaged,
    FileView,
    Kernel,
    ReadBytes,
    Recording,
    cut_short,
)
from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import pcm
from torchdata_ext.system.memory import aligned_bytes

BLOCK = 1 << 17  # Bytes read and converted at a time, so that they never leave the cache.
_KEPT = 8 << 20  # The most scratch memory that a thread keeps between utterances.

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
MPEG_CODECS = (0x50, 0x55)
LIBSNDFILE_CODECS = (_PCM, 0x02, _FLOAT, 0x06, 0x07, 0x11, 0x31, 0x38, 0x40, _EXTENSIBLE)
_GUID_TAIL = bytes.fromhex("000000001000800000aa00389b71")
_DTYPES = {(_PCM, 16): "i2", (_PCM, 24): "i3", (_PCM, 32): "i4", (_FLOAT, 32): "f4"}
# Writers that can't seek leave this size or more, or else 0. sox rounds 0x7FFFF000 down to whole
# frames.
_STREAMED = 0x7FFF0000
_MAX_CHUNKS = 1000
PLAIN_HEADER = 44
_PLAIN_FIELDS = struct.Struct("<4s4x16sII8sI")
_PLAIN_MARKS = b"RIFF", b"WAVEfmt " + struct.pack("<IHH", 16, _PCM, 1), b"\2\0\x10\0data"
_STRAY = 64  # Bytes after the audio that are no chunk, beyond which its size is in doubt.


class _Scratch(threading.local):
    """This holds a thread's memory for samples on their way into a batch."""

    memory: Array = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Array:
        """Return bytes that stay the caller's until the next call."""
        if nbytes > _KEPT:
            return aligned_bytes(nbytes)
        if nbytes > len(self.memory):
            self.memory = aligned_bytes(min(2 * nbytes, _KEPT))
        return self.memory[:nbytes]


_stored = _Scratch()  # For samples as they are in the file.
_floats = _Scratch()


def brief_floats(count: int) -> Array:
    """Return a float32 vector, which this thread's next call takes back."""
    return _floats.take(4 * count).view(np.float32)


class PcmRecording(Recording):
    """This is a recording of uncompressed samples, which we read and convert ourselves.

    They start at `offset` in the recording, and `dtype` is spelled as in `kernels.pcm`.
    """

    decoder = "direct PCM"

    def __init__(self, offset: int, size: int, dtype: str, channels: int, rate: int) -> None:
        self._offset = offset
        self._frame_bytes = channels * int(dtype[2])
        self.dtype, self.channels, self.rate = dtype, channels, rate
        self.frames = size // self._frame_bytes
        self.is_raw = offset == 0

    def is_direct(self, count: int) -> bool:
        return True

    def _start(self, source: ByteRange, first: int) -> int:
        """Return a frame's offset in the file."""
        return source.start + self._offset + first * self._frame_bytes

    def expect(self, source: ByteRange, first: int, count: int) -> None:
        source.open().expect(self._start(source, first), count * self._frame_bytes)

    def read_into(
        self,
        source: ByteRange,
        first: int,
        count: int,
        channel: int | None,
        out: Array,
        stream: bool = False,
    ) -> None:
        if not count:  # The strides of an empty array mean nothing.
            return
        start, channels, dtype = self._start(source, first), self.channels, self.dtype
        if channel is None and out.flags.c_contiguous:  # As if it were one long channel.
            self._convert(source, start, 1, {0: out.reshape(-1)}, stream)
        elif out.strides[0] != 4:
            dense = np.empty(out.shape, np.float32)
            self.read_into(source, first, count, channel, dense)
            out[...] = dense
        elif channel is None:
            self._convert(source, start, channels, dict(enumerate(out.T)), stream)
        else:

            def kernel(samples: memoryview) -> None:
                pcm.convert(samples, dtype, channels, channel, out, stream)

            lend = source.lend if pcm.is_compiled(dtype, channels, channel) else None
            if lend is None or not lend(start, count * self._frame_bytes, kernel):
                self._convert(source, start, channels, {channel: out}, stream)

    def _convert(
        self,
        source: ByteRange,
        start: int,
        channels: int,
        outs: dict[int, Array],
        stream: bool,
    ) -> None:
        """Read block by block from an offset in the file, and fill the vector of each channel."""
        file, width = source.open(), channels * int(self.dtype[2])
        step, frames = BLOCK // width, len(next(iter(outs.values())))
        memory = _stored.take(BLOCK).data
        for first in range(0, frames, step):
            samples = memory[: min(step, frames - first) * width]
            file.read_ranges([(start + first * width, samples)])
            for channel, out in outs.items():
                block = out[first : first + step]
                pcm.convert(samples, self.dtype, channels, channel, block, stream)

    def run(self, source: ByteRange, first: int, count: int, kernel: Kernel) -> None:
        """Run a compiled loop on these frames, as they are stored."""
        start, size = self._start(source, first), count * self._frame_bytes
        if source.lend is None or not source.lend(start, size, kernel):
            samples = _stored.take(size).data
            source.open().read_ranges([(start, samples)])
            kernel(samples)


class WavSamples(NamedTuple):
    """This says where a wav file's samples lie, in bytes, and how they are stored."""

    offset: int
    size: int
    rate: int
    channels: int
    dtype: str | None  # None if libsndfile has to decode them.
    codec: int
    misstated: bool = False  # Whether the header gives another size.
    next_file: int | None = None  # Where another wav file starts, if several were joined.

    def view(self, read: ReadBytes, size: int) -> FileView:
        """Return the file as a decoder should see it. libsndfile takes a size of 0 at its word."""
        if not self.misstated:
            return FileView(0, self.next_file or size)
        header = bytearray(read(0, self.offset))
        if header[:4] == b"RF64" and header[12:16] == b"ds64":
            header[20:36] = struct.pack("<QQ", self.offset + self.size - 8, self.size)
        else:
            order: Literal["big", "little"] = "big" if header[:4] == b"RIFX" else "little"
            header[-4:] = min(self.size, 0xFFFFFFFF).to_bytes(4, order)
        return FileView(self.offset, self.offset + self.size, bytes(header))


def rate_if_plain(head: bytes, size: int) -> int | None:
    """Return the sample rate if this is the commonest kind of wav file, and otherwise None.

    That kind is mono 16-bit PCM, whose 44 bytes of header are followed by its samples alone.
    """
    if size < PLAIN_HEADER:
        return None
    riff, form, rate, bytes_per_second, data, length = _PLAIN_FIELDS.unpack_from(head)
    is_consistent = rate and bytes_per_second == 2 * rate and length == size - PLAIN_HEADER
    return rate if is_consistent and (riff, form, data) == _PLAIN_MARKS else None


def find_samples(head: bytes, read: ReadBytes, size: int) -> WavSamples:
    """Walk a wav file's chunks to its samples. Raise `Damaged` if header and size disagree."""

    def fetch(offset: int, count: int) -> bytes:
        if offset + count <= len(head):
            return head[offset : offset + count]
        return read(offset, count)

    if head[:4] not in (b"RIFF", b"RIFX", b"RF64") or head[8:12] != b"WAVE":
        raise Damaged("its wav header is damaged")
    order = ">" if head[:4] == b"RIFX" else "<"
    position, long_size, form = 12, None, None
    for _ in range(_MAX_CHUNKS):
        header = fetch(position, 8)
        if len(header) < 8:
            break
        name, length = struct.unpack(f"{order}4sI", header)
        position += 8
        if name == b"fmt ":
            form = _parse_format(fetch(position, min(length, 40)), order)
        elif name == b"ds64":  # RF64 has its 64-bit sizes here.
            body = fetch(position, 16)
            if len(body) == 16:
                long_size = int.from_bytes(body[8:], "little")
        elif name == b"data":
            if form is None:
                break
            if long_size is not None and length == 0xFFFFFFFF:
                length = long_size
            stated = form._replace(offset=position, size=length)
            if length == size - position:
                return stated
            return _measured(stated, head, fetch, size, order)
        position += length
        # Some writers leave out the pad byte after a chunk of odd length.
        if length % 2 and fetch(position, 4) not in (b"data", b"fmt ", b"LIST"):
            position += 1
    raise Damaged("its wav header has no format or no data")


def _measured(
    stated: WavSamples, head: bytes, read: ReadBytes, size: int, order: str
) -> WavSamples:
    """Find the true extent of samples that, by their header, don't end where the file does."""
    start = stated.offset
    length = stated.size
    there = size - stated.offset
    to_the_end = stated._replace(size=there, misstated=True)
    if length > there:
        # Some recorders write the size of the file, or of its RIFF chunk, in place of the samples'.
        is_files_size = length in (size, size - 8)
        is_placeholder = length == 0xFFFFFFFF or (length >= _STREAMED and head[:4] != b"RF64")
        if is_files_size or is_placeholder:
            return to_the_end
        raise cut_short(length, there)
    after = read(start + length, 9)
    if length == 0 and not _is_chunk(after[:8], there, order) and after[:4] != head[:4]:
        return to_the_end
    if length >= _STREAMED and there - length >= _STRAY:
        has_chunk = any(_is_chunk(after[k : k + 8], there - length, order) for k in (0, 1))
        if not has_chunk and tags.skip(read, start + length) != size:
            return to_the_end  # A stream that outgrew its placeholder.
    end = min(struct.unpack_from(f"{order}I", head, 4)[0] + 8, size)
    inside = end - start - length  # Bytes of the RIFF chunk that follow the samples.
    if inside >= _STRAY and not _is_metadata(after):
        raise Damaged(
            f"its header gives {length:,} bytes of audio, but {inside:,} more follow them"
        )
    end = max(end, start + length)
    if size - end >= PLAIN_HEADER:
        for candidate in (end, end + 1):  # A pad byte may come first.
            place = tags.skip(read, candidate)
            following = read(place, 12)
            if following[:4] == head[:4] and following[8:] == b"WAVE":
                return stated._replace(dtype=None, next_file=place)
    return stated


def _is_metadata(start: bytes) -> bool:
    """Tell whether bytes after the audio are filler or a chunk's name, perhaps after a pad byte."""
    return not any(start) or any(start[k : k + 3].replace(b"_", b"").isalnum() for k in (0, 1))


def _is_chunk(header: bytes, room: int, order: str) -> bool:
    """Tell whether what follows an empty data chunk is metadata, rather than streamed audio."""
    if len(header) < 8:
        return False
    name, length = struct.unpack(f"{order}4sI", header)
    return name.rstrip().isalnum() and length <= room - 8


def _parse_format(body: bytes, order: str) -> WavSamples:
    """Return how the samples are stored. Their offset and size are left at 0."""
    if len(body) < 16:
        raise Damaged("its wav format chunk is too short")
    tag, channels, rate, bytes_per_second, frame, bits = struct.unpack_from(f"{order}HHIIHH", body)
    if tag == _EXTENSIBLE and body[26:40] == _GUID_TAIL and order == "<":
        tag = int.from_bytes(body[24:26], "little")
    if not (1 <= channels <= 1024 and 1 <= rate < 2**31):
        raise Damaged(f"its wav header gives {channels} channels at {rate} Hz")
    code = _DTYPES.get((tag, bits))
    is_consistent = frame == channels * bits // 8 and bytes_per_second == frame * rate
    dtype = f"{order}{code}" if code is not None and is_consistent else None
    if dtype == ">i3":  # `kernels.pcm` lacks it.
        dtype = None
    return WavSamples(0, 0, rate, channels, dtype, tag)
