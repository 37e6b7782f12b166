"""Decoding FLAC with dr_flac, which is exact and nearly twice as fast as libsndfile.

Each frame's header has the number of its first sample, so a few reads find the frames of any
segment. We decode just those, and count what comes out. Neither library's own seek is safe: after
it, dr_flac passes over a damaged frame, and libsndfile over a missing one, without an error.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchdata_ext.audio import libsndfile, tags
from torchdata_ext.audio.recording import (
    ByteRange,
    Damaged,
    FileView,
    ReadBytes,
    Recording,
    Unsupported,
    too_few,
)
from torchdata_ext.compat import dr_flac
from torchdata_ext.core.arrays import Array

# A frame's samples, by the code in its header. Codes 6 and 7 say that the number follows.
_BLOCKS = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << k for k in range(8)))
_LONGEST_HEADER = 16
# Frames, or `_NEAR_BYTES`, over which passing from header to header is quicker than another guess.
_NEAR = 8
_NEAR_BYTES = 1 << 14
_PIECE = 1 << 20
JOINED = "it is several FLAC streams joined end to end, which FLAC doesn't allow"

EXACT_BITS = (8, 16, 24)
"""The widths at which dr_flac is known to equal libsndfile."""
MAX_RATIO = 64
"""Samples to a byte, beyond which we don't allocate on a header's word."""
_MOST_SAMPLES = (1 << 36) - 1

# When ffmpeg copies a part of a stream, it keeps the length of the whole in the header.
_FFMPEG = b"Lavf"
# Bytes that may follow the last frame: writers to a pipe put there what they meant for the header.
_STRAY = 64
_PROBES = 6  # Parts of a file, at whose borders a frame is looked for.
_MAX_BLOCKS = 10_000  # Of metadata.


def _crc8(byte: int) -> int:
    for _ in range(8):
        byte = byte << 1 ^ (0x107 if byte & 0x80 else 0)
    return byte


_CRC8 = bytes(map(_crc8, range(256)))


def parse_frame_header(header: bytes) -> tuple[int, int] | None:
    """Return the number in a frame's header and the frame's samples, or None if it isn't intact."""
    if len(header) < 6 or header[0] != 0xFF or header[1] & 0xFE != 0xF8:
        return None
    number, place = header[4], 5
    if number >= 0x80:  # It is coded like UTF-8, but may be longer.
        more = 7 - (number ^ 0xFF).bit_length()
        number &= 0x3F >> more
        for byte in header[5 : 5 + more]:
            if byte >> 6 != 2:
                return None
            number = number << 6 | byte & 0x3F
        place += more
    block, rate = header[2] >> 4, header[2] & 15
    samples = _BLOCKS[block]
    if block in (6, 7):
        samples = int.from_bytes(header[place : place + block - 5], "big") + 1
        place += block - 5
    if rate >= 12:  # The sample rate follows.
        place += 1 if rate == 12 else 2
    checksum = 0
    for byte in header[: place + 1]:
        checksum = _CRC8[checksum ^ byte]
    if checksum or not samples or place >= len(header):
        return None
    return number, samples


class FlacFrame(NamedTuple):
    """This is a frame's first sample, its place in the file, and its number of samples."""

    sample: int
    offset: int
    samples: int


@functools.lru_cache(64)
def _sync(start: bytes, rate: int, form: int) -> re.Pattern[bytes]:
    """Match the start of a header with one stream's rate, channels and bits.

    Audio hardly has those bytes by chance.
    """
    rates = bytes(block << 4 | rate for block in range(1, 16))
    # Stereo is coded in four ways.
    layouts = (1, 8, 9, 10) if form >> 4 in (1, 8, 9, 10) else (form >> 4,)
    forms = bytes(layout << 4 | form & 15 for layout in layouts)
    return re.compile(b"%s[%s][%s]" % (start, re.escape(rates), re.escape(forms)))


class FrameFinder:
    """This finds the frames of a stream, which lie from `start` to `stop`."""

    def __init__(self, read: ReadBytes, head: bytes, start: int, stop: int) -> None:
        header = read(start, _LONGEST_HEADER)
        found = parse_frame_header(header)
        if found is None:
            raise Damaged("its first FLAC frame is damaged or missing")
        number, samples = found
        least_block, most_block, most_bytes = head[8:10], head[10:12], head[15:18]
        self._block = max(int.from_bytes(most_block, "big"), samples)
        # With blocks of one size, a header counts frames rather than samples.
        blocks_vary = header[1] & 1 or least_block != most_block
        self._unit = 1 if blocks_vary else self._block
        self.first = FlacFrame(number * self._unit, start, samples)
        self.stop = stop
        self._longest = int.from_bytes(most_bytes, "big") or 33 * self._block + 64
        self._start = header[:2]
        self._sync = _sync(self._start, header[2] & 15, header[3])

    def _frame(self, offset: int, header: bytes) -> FlacFrame | None:
        found = parse_frame_header(header)
        return found and FlacFrame(found[0] * self._unit, offset, found[1])

    def _headers(
        self, read: ReadBytes, start: int, stop: int, step: int
    ) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and bytes of what looks like a header, reading in growing steps."""
        while start < stop:
            step = min(step, stop - start, _PIECE)
            data = read(start, step + _LONGEST_HEADER)
            for match in self._sync.finditer(data, 0, step + 3):
                place = match.start()
                yield start + place, data[place : place + _LONGEST_HEADER]
            start, step = start + step, 2 * step

    def following(self, read: ReadBytes, start: int, stop: int) -> FlacFrame | None:
        """Return the first frame whose header starts in a range of bytes."""
        for offset, header in self._headers(read, start, stop, 4096):
            frame = self._frame(offset, header)
            if frame:
                return frame
        return None

    def last(self, read: ReadBytes) -> FlacFrame | None:
        """Return the last frame, or None if there is no header near the end."""
        for reach in (min(self._longest, 1 << 14), 2 * self._longest):
            start = max(self.first.offset, self.stop - reach - 64)
            data = read(start, self.stop - start)
            place = len(data)
            while (place := data.rfind(self._start, 0, place)) >= 0:
                header = data[place : place + _LONGEST_HEADER]
                frame = self._frame(start + place, header) if self._sync.match(header) else None
                if frame:
                    return frame
        return None

    def near(self, read: ReadBytes, sample: int, low: FlacFrame, high: FlacFrame) -> FlacFrame:
        """Return a frame that starts at a sample or shortly before, given one on either side."""
        ceiling, tries = high.offset, 0  # No header lies between `ceiling` and `high`.
        while sample - low.sample > _NEAR * self._block and ceiling - low.offset > _NEAR_BYTES:
            tries += 1
            if tries % 4:
                aim = sample - _NEAR // 2 * self._block
                share = (aim - low.sample) / (high.sample - low.sample)
                guess = low.offset + 1 + int(share * (ceiling - low.offset - 1))
            else:  # Halving bounds the search where the bitrate varies much.
                guess = (low.offset + ceiling) // 2
            frame = self.following(read, guess, ceiling)
            if frame and low.sample < frame.sample <= sample:
                low = frame
            else:
                ceiling = guess
                if frame and frame.sample > sample:
                    high = frame
        return low

    def around(
        self, read: ReadBytes, first: int, last: int, low: FlacFrame, end: FlacFrame
    ) -> tuple[FlacFrame, FlacFrame]:
        """Return the frame that holds sample `first`, and the one after that of `last`.

        The search passes from header to header, starting at `low`.
        """
        per_sample = (end.offset - self.first.offset) / (end.sample - self.first.sample)
        step = int(1.25 * per_sample * (last - low.sample + self._block)) + 256
        unread = (first - low.sample) // self._block - 1  # Headers that can be neither of the two.
        for offset, header in self._headers(read, low.offset + 1, end.offset, step):
            unread -= 1
            if unread >= 0:
                continue
            frame = self._frame(offset, header)
            if frame is None or not low.sample < frame.sample < end.sample:
                continue
            if frame.sample > last:
                return low, frame
            if frame.sample <= first:
                low = frame
            if frame.sample + frame.samples > first:
                unread = (last - frame.sample) // self._block
        return low, end


class StreamInfo(NamedTuple):
    """This is what a FLAC stream's header says about its audio."""

    frames: int  # 0 if the encoder didn't know.
    channels: int
    rate: int
    bits: int


def stream_info(head: bytes) -> StreamInfo | None:
    """Parse the header at the start of a FLAC stream, or return None if it isn't there."""
    if len(head) < 42 or head[:4] != b"fLaC" or head[4] & 0x7F or head[5:8] != b"\0\0\x22":
        return None
    word = int.from_bytes(head[18:26], "big")
    frames, rate = word & _MOST_SAMPLES, word >> 44
    channels, bits = (word >> 41 & 7) + 1, (word >> 36 & 31) + 1
    return StreamInfo(frames, channels, rate, bits)


def _decode_into(data: bytes, info: StreamInfo, out: Array) -> None:
    """Decode a FLAC stream into `out`, which is contiguous float32 of `frames * channels`."""
    assert out.size == info.frames * info.channels and out.flags.c_contiguous
    # The file was read a second time, and the decoder sizes its writes by this header.
    outcome = dr_flac.decode(data, info.frames, out) if stream_info(data) == info else None
    if outcome is None:
        raise Damaged("its FLAC header is damaged")
    if outcome.frames != info.frames:  # It passes over a frame whose checksum fails.
        raise too_few(outcome.frames, info.frames)
    if outcome.has_more and data.find(b"fLaC", 4) > 0:
        raise Unsupported(JOINED)
    if outcome.has_more:
        raise Damaged(f"it holds more than the {info.frames:,} frames that its header gives")


def _as_stream(head: bytes, data: bytes, claimed: int) -> bytes:
    """Put a header before some frames.

    It is the one in `head`, but gives `claimed` as the number of samples.
    """
    word = int.from_bytes(head[18:26], "big") & ~_MOST_SAMPLES | claimed & _MOST_SAMPLES
    return b"".join([b"fLaC\x80", head[5:18], word.to_bytes(8, "big"), bytes(16), data])


def decode_frames(head: bytes, data: bytes, count: int) -> Array:
    """Decode whole frames with `count` samples in all, of the stream that starts with `head`."""
    stream = _as_stream(head, data, count)
    info = stream_info(stream)
    assert info is not None
    is_plausible = count * info.channels <= max(MAX_RATIO * len(data), 1 << 22)
    if not (dr_flac.library() and info.bits in EXACT_BITS and is_plausible):
        # Older libFLAC stops once a frame's place in the whole stream is past the header's count.
        return libsndfile.decode(_as_stream(head, data, _MOST_SAMPLES), count, info.channels)
    out = np.empty((count, info.channels), np.float32)
    _decode_into(stream, info, out)
    return out


def _audio_start(read: ReadBytes, position: int) -> int:
    """Return the offset after the metadata of the stream at `position`."""
    position += 4
    for _ in range(_MAX_BLOCKS):
        block = read(position, 4)
        if len(block) < 4:
            break
        position += 4 + int.from_bytes(block[1:], "big")
        if block[0] & 0x80:
            return position
    raise Damaged("its FLAC header is damaged or cut short")


def _may_be_stale(head: bytes, info: StreamInfo, read: ReadBytes, view: FileView) -> bool:
    """Tell whether a header's length may be that of a longer stream, which ffmpeg copied from."""
    if _FFMPEG not in head:
        return False
    start = _audio_start(read, view.start)
    if start >= view.stop:
        return True
    frames = FrameFinder(read, head, start, view.stop)
    last = frames.last(read)
    return frames.first.sample > 0 or last is None or last.sample + last.samples != info.frames


class _FlacStream:
    """This knows where a stream truly starts and ends, and decodes the frames around a segment."""

    def __init__(self, read: ReadBytes, head: bytes, info: StreamInfo, frames: FrameFinder) -> None:
        self._head, self._frames = head[:42], frames
        first, last = frames.first, frames.last(read)
        end = first.sample + info.frames
        if last is None or last.sample + last.samples != end:
            is_copy = _FFMPEG in head or first.sample > 0
            end = self._true_end(read, last, info.frames, is_copy=is_copy)
        self.length = end - first.sample
        # Frames from which to search. The last is an empty one that marks the end.
        self._known = [first, FlacFrame(end, frames.stop, 0)]
        self._probed = False

    def _true_end(
        self, read: ReadBytes, last: FlacFrame | None, stated: int, *, is_copy: bool
    ) -> int:
        """Return where a stream ends whose last frame is not the one that its header promises."""
        first = self._frames.first
        if stated and last and last.sample + last.samples - first.sample > stated:
            raise Damaged(f"it holds more than the {stated:,} frames that its header gives")
        if stated and not is_copy:
            return stated  # It is cut short, which a read finds when it gets that far.
        if last is None or last.sample < first.sample:
            raise Damaged("its last FLAC frames are damaged")
        data = read(last.offset, self._frames.stop - last.offset)
        decode_frames(self._head, data, last.samples)
        try:
            decode_frames(self._head, data[:-_STRAY], last.samples)
        except Damaged:
            return last.sample + last.samples
        # The frame is whole without the last bytes, so a frame with a damaged header follows it.
        raise Damaged("its last FLAC frames are damaged")

    def _probe(self, read: ReadBytes) -> None:
        """Look at frames across the file.

        They shorten each search, and show if the numbers start again.
        """
        first, end = self._known[0], self._known[-1]
        size = end.offset - first.offset
        starts = [first.offset + 1 + k * size // _PROBES for k in range(1, _PROBES + 1)]
        known = [first]
        for start, stop in itertools.pairwise(starts):
            frame = self._frames.following(read, start, min(stop, end.offset))
            if frame:
                known.append(frame)
        known.append(end)
        if any(one.sample + one.samples > other.sample for one, other in itertools.pairwise(known)):
            raise Unsupported(JOINED)
        self._known, self._probed = known, True

    def samples(self, read: ReadBytes, first: int, count: int) -> Array:
        """Return so many samples of each channel, counted from the stream's true start."""
        if first + count > self.length:
            raise too_few(self.length, first + count)
        low, high = self._known[0], self._known[-1]
        first += low.sample
        if count < self.length:
            if not self._probed:
                self._probe(read)
            place = bisect.bisect(self._known, (first + 1,))
            low = self._frames.near(read, first, self._known[place - 1], self._known[place])
            low, high = self._frames.around(read, first, first + count - 1, low, high)
        data = read(low.offset, high.offset - low.offset)
        audio = decode_frames(self._head, data, high.sample - low.sample)
        return audio[first - low.sample :][:count]


class FlacRecording(Recording):
    """This reads a FLAC file of up to 24 bits, whose first bytes are `head`.

    If its header is sound, the whole goes straight into a batch, and its frames are looked for only
    once a segment is wanted. Otherwise the first and the last of them give its length.
    """

    weight = 2000

    def __init__(self, read: ReadBytes, view: FileView, head: bytes, info: StreamInfo) -> None:
        self._view, self._head, self._info = view, head, info
        self.frames, self.rate, self.channels = info.frames, info.rate, info.channels
        self._stream: _FlacStream | None = None
        is_plausible = 0 < info.frames * info.channels <= MAX_RATIO * view.size
        is_exact = info.bits in EXACT_BITS and dr_flac.library() is not None
        self._is_sound = is_plausible and is_exact and not _may_be_stale(head, info, read, view)
        if self._is_sound:
            self.decoder = "direct FLAC"
        elif info.frames or self._has_audio(read):
            self.frames = self._found_stream(read).length

    def _has_audio(self, read: ReadBytes) -> bool:
        return _audio_start(read, self._view.start) != tags.end_of_audio(read, self._view.stop)

    def _found_stream(self, read: ReadBytes) -> _FlacStream:
        if self._stream is None:
            start = _audio_start(read, self._view.start)
            finder = FrameFinder(read, self._head, start, tags.end_of_audio(read, self._view.stop))
            self._stream = _FlacStream(read, self._head, self._info, finder)
        return self._stream

    def is_direct(self, count: int) -> bool:
        return self._is_sound and count == self.frames

    def read(self, source: ByteRange, first: int, count: int) -> Array:
        if self.is_direct(count):
            return super().read(source, first, count)
        if not count:
            return np.empty((0, self.channels), np.float32)
        read = source.reader()
        return self._found_stream(read).samples(read, first, count)

    def read_into(
        self,
        source: ByteRange,
        first: int,
        count: int,
        channel: int | None,
        out: Array,
        stream: bool = False,
    ) -> None:
        takes_all = channel is None or self.channels == 1
        if self.is_direct(count) and takes_all and out.flags.c_contiguous:
            _decode_into(source.reader()(self._view.start, self._view.size), self._info, out)
        else:
            super().read_into(source, first, count, channel, out)
