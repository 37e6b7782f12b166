"""Finding frames in a FLAC stream. Each header has the number of its first sample, so a few reads find any sample."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchdata_ext.audio.span import Damaged, Read

_BLOCKS = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << k for k in range(8)))
_LONGEST_HEADER = 16
_NEAR = 8  # Frames, or `_NEAR_BYTES`, over which passing from header to header is quicker than another guess.
_NEAR_BYTES = 1 << 14
_PIECE = 1 << 20
JOINED = "it is several FLAC streams joined end to end, which FLAC doesn't allow"


def _crc8(byte: int) -> int:
    for _ in range(8):
        byte = byte << 1 ^ (0x107 if byte & 0x80 else 0)
    return byte


_CRC8 = bytes(map(_crc8, range(256)))


def parse(header: bytes) -> tuple[int, int] | None:
    """Return the number in a frame's header, and the frame's samples, or None if it is no intact header."""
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
    place += (rate >= 12) + (rate >= 13)
    checksum = 0
    for byte in header[: place + 1]:
        checksum = _CRC8[checksum ^ byte]
    return (number, samples) if samples and not checksum and place < len(header) else None


class Frame(NamedTuple):
    """This is a frame's first sample, its place in the file, and its number of samples."""

    sample: int
    offset: int
    samples: int


@functools.lru_cache(64)
def _sync(start: bytes, rate: int, form: int) -> re.Pattern[bytes]:
    """Match the start of a header with one stream's rate, channels and bits, which audio hardly has by chance."""
    rates = bytes(block << 4 | rate for block in range(1, 16))
    layouts = (1, 8, 9, 10) if form >> 4 in (1, 8, 9, 10) else (form >> 4,)  # Stereo is coded in four ways.
    forms = bytes(layout << 4 | form & 15 for layout in layouts)
    return re.compile(b"%s[%s][%s]" % (start, re.escape(rates), re.escape(forms)))


class Frames:
    """This finds the frames of the stream whose first frame is at `start`, and which ends at `stop`."""

    def __init__(self, read: Read, head: bytes, start: int, stop: int) -> None:
        header = read(start, _LONGEST_HEADER)
        if not (found := parse(header)):
            raise Damaged("its first FLAC frame is damaged or missing")
        self._block = max(int.from_bytes(head[10:12], "big"), found[1])
        # With blocks of one size, a header counts frames rather than samples.
        self._unit = 1 if header[1] & 1 or head[8:10] != head[10:12] else self._block
        self.first, self.stop = Frame(found[0] * self._unit, start, found[1]), stop
        self._longest = int.from_bytes(head[15:18], "big") or 33 * self._block + 64
        self._start, self._sync = header[:2], _sync(header[:2], header[2] & 15, header[3])

    def _frame(self, offset: int, header: bytes) -> Frame | None:
        found = parse(header)
        return found and Frame(found[0] * self._unit, offset, found[1])

    def _headers(self, read: Read, start: int, stop: int, step: int) -> Iterator[tuple[int, bytes]]:
        """Yield what looks like a header, after its offset, in a range that is read in growing steps."""
        while start < stop:
            step = min(step, stop - start, _PIECE)
            data = read(start, step + _LONGEST_HEADER)
            for match in self._sync.finditer(data, 0, step + 3):
                place = match.start()
                yield start + place, data[place : place + _LONGEST_HEADER]
            start, step = start + step, 2 * step

    def following(self, read: Read, start: int, stop: int) -> Frame | None:
        """Return the first frame whose header starts in a range of bytes."""
        for offset, header in self._headers(read, start, stop, 4096):
            if frame := self._frame(offset, header):
                return frame
        return None

    def last(self, read: Read) -> Frame | None:
        """Return the last frame, or None if there is no header near the end."""
        for reach in (min(self._longest, 1 << 14), 2 * self._longest):
            start = max(self.first.offset, self.stop - reach - 64)
            data = read(start, self.stop - start)
            place = len(data)
            while (place := data.rfind(self._start, 0, place)) >= 0:
                header = data[place : place + _LONGEST_HEADER]
                if self._sync.match(header) and (frame := self._frame(start + place, header)):
                    return frame
        return None

    def near(self, read: Read, sample: int, low: Frame, high: Frame) -> Frame:
        """Return a frame that starts at a sample or shortly before, given a frame on either side of it."""
        ceiling, tries = high.offset, 0  # No header lies between `ceiling` and `high`.
        while sample - low.sample > _NEAR * self._block and ceiling - low.offset > _NEAR_BYTES:
            tries += 1
            if tries % 4:
                share = (sample - _NEAR // 2 * self._block - low.sample) / (high.sample - low.sample)
                guess = low.offset + 1 + int(share * (ceiling - low.offset - 1))
            else:  # Halving bounds the search where the bitrate varies much.
                guess = (low.offset + ceiling) // 2
            frame = self.following(read, guess, ceiling)
            if frame and low.sample < frame.sample <= sample:
                low = frame
            else:
                ceiling, high = guess, frame if frame and frame.sample > sample else high
        return low

    def around(self, read: Read, first: int, last: int, low: Frame, end: Frame) -> tuple[Frame, Frame]:
        """Return the frame that holds sample `first` and the one after that of `last`, passing on from `low`."""
        per_sample = (end.offset - self.first.offset) / (end.sample - self.first.sample)
        step = int(1.25 * per_sample * (last - low.sample + self._block)) + 256
        unread = (first - low.sample) // self._block - 1  # Headers that can be neither of the two.
        for offset, header in self._headers(read, low.offset + 1, end.offset, step):
            unread -= 1
            if unread < 0 and (frame := self._frame(offset, header)) and low.sample < frame.sample < end.sample:
                if frame.sample > last:
                    return low, frame
                low = frame if frame.sample <= first else low
                if frame.sample + frame.samples > first:
                    unread = (last - frame.sample) // self._block
        return low, end
