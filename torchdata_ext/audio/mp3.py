"""Walking the frames of MPEG audio.

libsndfile guesses the length of a file without a Xing header, stops at the first of several joined
files, and seeks by reading from the start. So we count the frames and trim the encoder's delay, and
give it only the frames to decode.
"""

import bisect
import functools
import re
from array import array
from collections.abc import Callable
from typing import NamedTuple

from torchdata_ext.audio import libsndfile, tags
from torchdata_ext.audio.recording import (
    ByteRange,
    Damaged,
    FileView,
    JoinedRecording,
    ReadBytes,
    Recording,
)
from torchdata_ext.core.arrays import Array

# Bitrates, by whether the stream is MPEG-1 and by its layer. The rest have `_LOW_KBITS`.
_KBITS = {
    (True, 1): (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
}
_LOW_KBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
"""The sample rates of MPEG-1, 2 and 2.5, by the version's code in a header."""
# Not layer I, which PCM often resembles.
_SYNC = re.compile(rb"\xff(?=[\xe2-\xe7\xf2-\xf7\xfa-\xfd][\x10-\xef])")
_PIECE = 1 << 20
LONGEST = 5800  # Bytes, at the 640 kbit/s of a free bitrate.
_CHAIN = 5  # Frames in a row, which other data doesn't form by chance.
_DECODER_DELAY = 529
# Frames by which a Xing header may be off: encoders differ on counting it, and a partial frame.
SLACK = 2

_STRIDE = 8  # Frames from one remembered offset to the next.
# Bytes around the frames that are no known tag, such as a part of a frame in a captured stream.
_MAX_JUNK = 4096


class MpegForm(NamedTuple):
    """The form is what all frames of a stream have in common."""

    rate: int
    channels: int
    layer: int

    @property
    def samples(self) -> int:
        if self.layer == 1:
            return 384
        return 576 if self.layer == 3 and self.rate < 32_000 else 1152

    @property
    def side_info(self) -> int:
        """The bytes between a layer III frame's header and its audio."""
        return ((17, 32) if self.rate >= 32_000 else (9, 17))[self.channels - 1]

    @property
    def reservoir(self) -> int:
        """The most bytes that a layer III frame may borrow from those before it."""
        return 511 if self.rate >= 32_000 else 255


@functools.lru_cache(1024)
def parse(header: bytes) -> tuple[MpegForm | None, int]:
    """Return a frame's form and its bytes.

    The form is None if this is no frame header, and the bytes are 0 if its bitrate is free.
    """
    if len(header) < 4 or header[0] != 0xFF or header[1] < 0xE0:
        return None, 0
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    bitrate = header[2] >> 4
    rate = header[2] >> 2 & 3
    padding = header[2] >> 1 & 1
    if version == 1 or layer == 4 or bitrate == 15 or rate == 3:
        return None, 0
    channels = 1 if header[3] >> 6 == 3 else 2
    form = MpegForm(_RATES[version][rate], channels, layer)
    if not bitrate:
        return form, 0
    bits = 1000 * _KBITS.get((version == 3, layer), _LOW_KBITS)[bitrate - 1]
    slot = 4 if layer == 1 else 1  # A frame is a whole number of slots of so many bytes.
    return form, (form.samples // 8 // slot * bits // form.rate + padding) * slot


def frame_length(header: bytes) -> int:
    """Return the bytes in the layer II or III frame with this header, or 0 if it is none."""
    if header[:1] != b"\xff":
        return 0
    form, length = parse(header[:4])
    return length if form and form.layer > 1 else 0


@functools.lru_cache(64)
def run_of(count: int, start: bytes, form: MpegForm) -> re.Pattern[bytes]:
    """Match so many audio frames of one form that begin with these two bytes.

    The pattern is ten times as fast as a loop.
    """
    lengths: dict[int, bytes] = {}  # The third bytes of the headers that give each length.
    mode = 0xC0 if form.channels == 1 else 0
    for byte in range(256):
        found, length = parse(start + bytes([byte, mode]))
        if found == form and length:
            lengths[length] = lengths.get(length, b"") + re.escape(bytes([byte]))
    # The fourth byte must give these channels, and the frame must not be a Xing header.
    fourth = b"\xc0-\xff" if mode else b"\0-\xbf"
    ahead = b"(?=.[%s](?!.{%d}(?:Xing|Info)))" % (fourth, form.side_info)
    rests = b"|".join(b"[%s].{%d}" % (third, length - 3) for length, third in lengths.items())
    return re.compile(b"(?:%s%s(?:%s)){%d}" % (start, ahead, rests, count), re.DOTALL)


def _pad_bytes(header: bytes) -> int:
    return header[2] >> 1 & 1


def free_length(start: bytes) -> int:
    """Return the unpadded bytes in each frame at a free bitrate, by finding the second frame."""
    second = re.escape(start[:2]) + b"[%s]" % re.escape(bytes([start[2] & ~2, start[2] | 2]))
    match = re.compile(second).search(start, 24)
    return match.start() - _pad_bytes(start) if match else 0


def is_chain(read: ReadBytes, position: int, size: int) -> bool:
    """Tell whether several frames of one form follow from `position`, or two up to the end."""
    first, length = parse(read(position, 4))
    free = free_length(read(position, LONGEST)) if first and not length else 0
    for frames in range(_CHAIN):
        header = read(position, 4)
        if position == size or header[:3] == b"TAG":
            return frames > 1
        if position > size:  # It is cut short.
            return frames > 2
        form, length = parse(header)
        if form is None or form != first or not (length or free):
            return False
        position += length or free + _pad_bytes(header)
    return True


def find_frames(read: ReadBytes, start: int, stop: int, size: int) -> int | None:
    """Return the first offset from `start` to `stop` at which a chain of frames begins."""
    for offset in range(start, min(stop, size), _PIECE):
        for match in _SYNC.finditer(read(offset, min(_PIECE, stop - offset) + 2)):
            if is_chain(read, offset + match.start(), size):
                return offset + match.start()
    return None


def silenced(data: bytes, form: MpegForm, length_of: Callable[[bytes], int]) -> bytes:
    """Return layer III frames, with those silenced that borrow bytes from before the start.

    libsndfile would print errors for these, and lose the bytes that later frames borrow from them.
    """
    # A frame's side info begins with the number of bytes that it borrows, in 8 or 9 of 16 bits.
    spare_bits = 16 - form.reservoir.bit_length()
    pieces = []
    place = there = 0  # `there` counts the bytes that the frames so far can lend.
    while length := length_of(data[place : place + 4]):
        side = place + (4 if data[place + 1] & 1 else 6)  # A checksum may come first.
        borrowed = int.from_bytes(data[side : side + 2], "big") >> spare_bits
        if borrowed <= there:
            break
        silence = (there << spare_bits).to_bytes(2, "big").ljust(form.side_info, b"\0")
        rest = data[side + form.side_info : place + length]
        pieces += [data[place:side], silence, rest]
        place += length
        there += len(rest)
    return b"".join([*pieces, data[place:]])


class Xing(NamedTuple):
    """This is what the frame without audio at the start of a stream says.

    Its counts are 0 where it gives none.
    """

    frames: int
    size: int
    delay: int
    padding: int

    def bounds(self, form: MpegForm, frames: int) -> tuple[int, int]:
        """Return the first and the end of the samples that count, in a stream of so many frames."""
        total = frames * form.samples
        if not self.frames:
            return 0, total
        stop = self.frames * form.samples - self.padding + _DECODER_DELAY
        if frames > self.frames + SLACK:  # More follows, so the padding isn't at the end.
            stop = total
        first = min(self.delay + _DECODER_DELAY, total)
        return first, max(first, min(stop, total))


def xing_in(frame: bytes, form: MpegForm) -> Xing | None:
    """Return what a frame says of its stream, or None if it holds audio."""
    tag = frame[4 + form.side_info :]
    if form.layer != 3 or tag[:4] not in (b"Xing", b"Info"):
        return None
    if len(tag) < 8 or any(frame[6 : 4 + form.side_info]):
        return None
    place, fields = 8, []
    # A bit says of each whether it is there: frames, bytes, a table for seeking, and a quality.
    for bit, width in enumerate((4, 4, 100, 4)):
        stop = place + width if tag[7] >> bit & 1 else place
        fields.append(tag[place:stop])
        place = stop
    lame = tag[place : place + 24]
    gaps = int.from_bytes(lame[21:], "big") if len(lame) == 24 and lame[0] else 0
    frames, size = (int.from_bytes(field, "big") for field in fields[:2])
    return Xing(frames, size, delay=gaps >> 12, padding=gaps & 0xFFF)


def xing_at(read: ReadBytes, position: int) -> tuple[MpegForm, Xing] | None:
    """Return the form and Xing header of the frame at `position`, or None if it has none."""
    start = read(position, 256)
    form, length = parse(start[:4])
    if form is None:
        return None
    xing = xing_in(start[: length or None], form)
    return None if xing is None else (form, xing)


class _MpegStream(Recording):
    """A stream is a run of frames of one form, under at most one Xing header.

    It can be read once it is finished.
    """

    def __init__(self, read: ReadBytes, position: int, form: MpegForm) -> None:
        start = read(position, LONGEST)
        self.form, self.rate, self.channels = form, form.rate, form.channels
        self._free = 0 if parse(start[:4])[1] else free_length(start)
        first_length = self._length(start[:4])
        self._xing = xing_in(start[:first_length], form)
        self.end = position + (first_length if self._xing else 0)
        self._count = self._first = self.frames = self.weight = 0
        self._offsets = array("q")  # Of each `_STRIDE`-th frame.
        self._gaps: list[tuple[int, int]] = []  # Tags between frames.

    def _length(self, header: bytes) -> int:
        """Return the bytes in a frame, or 0 if it can't belong to this stream."""
        form, length = parse(header)
        if form != self.form or not (length or self._free):
            return 0
        return length or self._free + _pad_bytes(header)

    def walk(self, read: ReadBytes, position: int) -> bool:
        """Take the whole frames from `position` on, up to anything else.

        Return whether there were any.
        """
        if not self._length(read(position, 4)):
            return False
        offsets, count = self._offsets, self._count
        start, step = position, 4 * LONGEST
        match = run_of(_STRIDE, read(position, 2), self.form).match
        while True:
            piece, place = read(position, step + LONGEST), 0
            while place < step:
                is_kept = not count % _STRIDE
                run = match(piece, place) if is_kept else None
                if run:
                    after, frames = run.end(), _STRIDE
                else:
                    after, frames = place + self._length(piece[place : place + 4]), 1
                    if not place < after <= len(piece) or xing_in(piece[place:after], self.form):
                        break
                if is_kept:
                    offsets.append(position + place)
                place, count = after, count + frames
            position += place
            if place < step:
                break
            # A file of many short streams must not be read again for each.
            step = min(4 * step, _PIECE)
        if position > start:
            if start > self.end:
                self._gaps.append((self.end, start))
            self.end, self._count = position, count
        return position > start

    def finish(self, *, is_last: bool) -> None:
        """Work out the length.

        A last stream that is cut short keeps its stated one, as its start is still good.
        """
        xing = self._xing or Xing(0, 0, 0, 0)
        is_short = self._count < xing.frames - SLACK
        if is_short and not is_last:
            raise self._cut_short()
        self._first, stop = xing.bounds(self.form, xing.frames if is_short else self._count)
        self.frames = stop - self._first
        self.weight = 8 * len(self._offsets) + 100 * len(self._gaps)

    def is_whole(self) -> bool:
        """Tell whether a Xing header vouches that no frame is missing."""
        return self._xing is not None and 0 < self._xing.frames <= self._count

    def _cut_short(self) -> Damaged:
        stated = self._xing.frames if self._xing else 0
        return Damaged(
            f"it is cut short: the header gives {stated:,} MPEG frames, and {self._count:,} are "
            "there"
        )

    def _lead(self, read: ReadBytes, frame: int) -> int:
        """Return the number of the offset to decode from, for a segment starting in this frame.

        The frames just before it overlap it, and in layer III they may borrow bytes from still
        earlier ones.
        """
        low = max(frame - 3, 0) // _STRIDE
        lacking = self.form.reservoir if self.form.layer == 3 else 0
        while low and lacking > 0:
            low -= 1
            size = len(self._bytes(read, self._offsets[low], self._offsets[low + 1]))
            lacking -= size - _STRIDE * (6 + self.form.side_info)
        return low

    def _bytes(self, read: ReadBytes, start: int, stop: int) -> bytes:
        """Return the frames between two offsets, without any tags among them."""
        low = bisect.bisect(self._gaps, (start,))
        high = bisect.bisect(self._gaps, (stop,))
        pieces = []
        for gap_start, gap_stop in self._gaps[low:high]:
            pieces.append(read(start, gap_start - start))
            start = gap_stop
        return b"".join([*pieces, read(start, stop - start)])

    def read(self, source: ByteRange, first: int, count: int) -> Array:
        read = source.reader()
        first, each = first + self._first, self.form.samples
        needed = -(-(first + count) // each)
        if needed > self._count:
            raise self._cut_short()
        low, high = self._lead(read, first // each), needed // _STRIDE + 1
        stop = self._offsets[high] if high < len(self._offsets) else self.end
        data = self._bytes(read, self._offsets[low], stop)
        skipped, frames = first - low * _STRIDE * each, needed - low * _STRIDE
        if self.form.layer == 3:
            data = silenced(data, self.form, self._length)
        # libsndfile wants two frames, and stops at a length that it guesses from the file's size
        # and the first frame's.
        if self._count - low * _STRIDE == 1:
            data *= 2
        size = (frames + 2) * (self._length(data[:4]) + 4)
        return libsndfile.decode(data, skipped + count, self.channels, padded_to=size)[skipped:]


def _started(read: ReadBytes, position: int, size: int, *, is_first: bool) -> _MpegStream | None:
    """Return any stream that starts at `position`, walked as far as it goes."""
    form, length = parse(read(position, 4))
    if form is None or position + length > size:
        return None
    # One frame of another form in the midst of a stream is a damaged header.
    is_only_frame = is_first and position + length == size
    if not (xing_at(read, position) or is_chain(read, position, size) or is_only_frame):
        return None
    stream = _MpegStream(read, position, form)
    stream.walk(read, stream.end)
    return stream if stream.end > position else None


def _after_junk(read: ReadBytes, position: int, size: int, last: _MpegStream | None) -> int:
    """Return the offset after bytes that are no frames. Raise if audio may be lost in them."""
    found = find_frames(read, position + 1, size, size)
    stop = found or tags.end_of_audio(read, size)
    junk = read(position, min(stop - position, _MAX_JUNK))
    is_brief = len(junk) < _MAX_JUNK and b"Xing" not in junk and b"Info" not in junk
    is_outside = last is None or found is None
    is_between_files = last and last.is_whole() and (found is None or xing_at(read, found))
    if (is_brief and is_outside) or is_between_files:
        return found or size
    raise Damaged(f"its MPEG frames are damaged from byte {position:,} to {found or size:,}")


def open_recording(read: ReadBytes, view: FileView) -> JoinedRecording:
    """Walk all frames.

    Only tags and zeros may lie between them, unless Xing headers show that none is lost.
    """
    streams: list[_MpegStream] = []
    position, size = view.start, view.stop
    read = FileView(0, size).reader(read)
    while (position := tags.skip_with_padding(read, position)) < size:
        last = streams[-1] if streams else None
        if last is not None and last.walk(read, position):
            position = last.end
            continue
        stream = _started(read, position, size, is_first=last is None)
        if stream is None:
            position = _after_junk(read, position, size, last)
        else:
            streams.append(stream)
            position = stream.end
    if not streams:
        raise Damaged("it is cut short or damaged: it has no run of MPEG frames")
    for stream in streams:
        stream.finish(is_last=stream is streams[-1])
    return JoinedRecording(streams)


def starts_soon(read: ReadBytes, start: int, size: int) -> bool:
    """Tell whether a chain of frames begins at `start`, or after padding or a partial frame."""
    start = tags.skip_with_padding(read, start)
    if is_chain(read, start, size):
        return True
    return find_frames(read, start, start + _MAX_JUNK, size) is not None


def stated_size(read: ReadBytes, size: int) -> tuple[int, int] | None:
    """Return the frames and rate without a walk, if a Xing header accounts for the whole file."""
    start = tags.skip(read, 0)
    found = xing_at(read, start)
    if found is None:
        return None
    form, xing = found
    if not xing.frames or xing.size != tags.end_of_audio(read, size) - start:
        return None
    first, stop = xing.bounds(form, xing.frames)
    return stop - first, form.rate
