"""The frames of MPEG audio: their headers, and the Xing header that may come first."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from torchdata_ext.audio.span import Read

_KBITS = {
    (True, 1): (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
}
_LOW_KBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_SYNC = re.compile(rb"\xff(?=[\xe2-\xe7\xf2-\xf7\xfa-\xfd][\x10-\xef])")  # Not layer I, which PCM often resembles.
_PIECE = 1 << 20
LONGEST = 5800  # Bytes, at the 640 kbit/s of a free bitrate.
_CHAIN = 5  # Frames in a row, which other data doesn't form by chance.
_DECODER_DELAY = 529
SLACK = 2  # Frames by which a Xing header may be off: encoders differ on counting it, and a partial frame.


class Form(NamedTuple):
    """The form is what all frames of a stream have in common."""

    rate: int
    channels: int
    layer: int

    @property
    def samples(self) -> int:
        return 384 if self.layer == 1 else 576 if self.layer == 3 and self.rate < 32_000 else 1152

    @property
    def side_info(self) -> int:
        """The bytes between a layer III frame's header and its audio."""
        return ((17, 32) if self.rate >= 32_000 else (9, 17))[self.channels - 1]

    @property
    def reservoir(self) -> int:
        """The most bytes that a layer III frame may borrow from those before it."""
        return 511 if self.rate >= 32_000 else 255


@functools.lru_cache(1024)
def parse(header: bytes) -> tuple[Form | None, int]:
    """Return a frame's form, or None if this is no frame header, and its bytes, or 0 if its bitrate is free."""
    if len(header) < 4 or header[0] != 0xFF or header[1] < 0xE0:
        return None, 0
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    bitrate, rate, padding = header[2] >> 4, header[2] >> 2 & 3, header[2] >> 1 & 1
    if version == 1 or layer == 4 or bitrate == 15 or rate == 3:
        return None, 0
    form = Form((44100, 48000, 32000)[rate] >> {3: 0, 2: 1, 0: 2}[version], 1 if header[3] >> 6 == 3 else 2, layer)
    if not bitrate:
        return form, 0
    bits, slot = 1000 * _KBITS.get((version == 3, layer), _LOW_KBITS)[bitrate - 1], 4 if layer == 1 else 1
    return form, (form.samples // 8 // slot * bits // form.rate + padding) * slot


def frame_length(header: bytes) -> int:
    """Return the bytes in the layer II or III frame that has this header, or 0 if it is no such header."""
    if header[:1] != b"\xff":
        return 0
    form, length = parse(header[:4])
    return length if form and form.layer > 1 else 0


@functools.lru_cache(64)
def run_of(count: int, start: bytes, form: Form) -> re.Pattern[bytes]:
    """Match so many audio frames of one form that begin with these two bytes, ten times as fast as a loop would."""
    lengths: dict[int, bytes] = {}
    mode = 0xC0 if form.channels == 1 else 0
    for byte in range(256):
        found, length = parse(start + bytes([byte, mode]))
        if found == form and length:
            lengths[length] = lengths.get(length, b"") + re.escape(bytes([byte]))
    ahead = b"(?=.[%s](?!.{%d}(?:Xing|Info)))" % (b"\xc0-\xff" if mode else b"\0-\xbf", form.side_info)
    rests = b"|".join(b"[%s].{%d}" % (third, length - 3) for length, third in lengths.items())
    return re.compile(b"(?:%s%s(?:%s)){%d}" % (start, ahead, rests, count), re.DOTALL)


def free_length(start: bytes) -> int:
    """Return the unpadded bytes in each frame of a stream whose bitrate is free, from where the second one starts."""
    second = re.escape(start[:2]) + b"[%s]" % re.escape(bytes([start[2] & ~2, start[2] | 2]))
    match = re.compile(second).search(start, 24)
    return match.start() - (start[2] >> 1 & 1) if match else 0


def is_chain(read: Read, position: int, size: int) -> bool:
    """Tell whether several frames of one form follow each other from `position`, or at least two up to the end."""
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
        position += length or free + (header[2] >> 1 & 1)
    return True


def find_frames(read: Read, start: int, stop: int, size: int) -> int | None:
    """Return the first offset from `start` to `stop` at which a chain of frames begins."""
    for offset in range(start, min(stop, size), _PIECE):
        for match in _SYNC.finditer(read(offset, min(_PIECE, stop - offset) + 2)):
            if is_chain(read, offset + match.start(), size):
                return offset + match.start()
    return None


def silenced(data: bytes, form: Form, length_of: Callable[[bytes], int]) -> bytes:
    """Return layer III frames in which the first, which borrow bytes from before the start, are silent.

    libsndfile would print errors for these, and lose the bytes that later frames borrow from them.
    """
    pieces, place, there, spare = [], 0, 0, 16 - form.reservoir.bit_length()
    while length := length_of(data[place : place + 4]):
        side = place + (4 if data[place + 1] & 1 else 6)  # A checksum may come first.
        if int.from_bytes(data[side : side + 2], "big") >> spare <= there:
            break
        rest = data[side + form.side_info : place + length]
        pieces += [data[place:side], (there << spare).to_bytes(2, "big").ljust(form.side_info, b"\0"), rest]
        place, there = place + length, there + len(rest)
    return b"".join([*pieces, data[place:]])


class Xing(NamedTuple):
    """This is what the frame without audio at the start of a stream says. Its counts are 0 where it gives none."""

    frames: int
    size: int
    delay: int
    padding: int

    def bounds(self, form: Form, frames: int) -> tuple[int, int]:
        """Return the first and the end of the samples that count, in a stream of so many frames."""
        total = frames * form.samples
        if not self.frames:
            return 0, total
        stop = total if frames > self.frames + SLACK else self.frames * form.samples - self.padding + _DECODER_DELAY
        first = min(self.delay + _DECODER_DELAY, total)
        return first, max(first, min(stop, total))


def xing_in(frame: bytes, form: Form) -> Xing | None:
    """Return what a frame says of its stream, or None if it holds audio."""
    tag = frame[4 + form.side_info :]
    if form.layer != 3 or tag[:4] not in (b"Xing", b"Info") or len(tag) < 8 or any(frame[6 : 4 + form.side_info]):
        return None
    place, fields = 8, []
    for bit, width in enumerate((4, 4, 100, 4)):  # Frames, bytes, a table for seeking, and a quality.
        width *= tag[7] >> bit & 1
        fields.append(tag[place : place + width])
        place += width
    lame = tag[place : place + 24]
    gaps = int.from_bytes(lame[21:], "big") if len(lame) == 24 and lame[0] else 0
    return Xing(int.from_bytes(fields[0], "big"), int.from_bytes(fields[1], "big"), gaps >> 12, gaps & 0xFFF)


def xing_at(read: Read, position: int) -> tuple[Form, Xing] | None:
    """Return the form and the Xing header of the frame at `position`, or None if it is no such frame."""
    start = read(position, 256)
    form, length = parse(start[:4])
    return (form, xing) if form and (xing := xing_in(start[: length or None], form)) else None
