"""What we need to know of the codecs in Ogg files: their headers, and the samples in each packet."""

import struct
from collections.abc import Callable, Sequence
from typing import Protocol

from torchdata_ext.audio import flac, flac_frames, sndfile
from torchdata_ext.audio.ogg_pages import CONTINUED, LAST, Ended, Page, header_pages
from torchdata_ext.audio.span import Damaged
from torchdata_ext.core.arrays import Array

Counter = Callable[[Ended], int]
"""A function that takes the packets of one page after another, and returns the samples that each page adds."""

_NO_COMMENTS = bytes(8)
_NOT_VORBIS_AUDIO = bytes(range(1, 256, 2))  # The first bytes of such packets.
# The top five bits of an Opus packet give the length of a frame, here in units of 2.5 ms. The low two give one or two
# frames, or else say that the next byte has their number.
_OPUS_UNIT = 120
_OPUS_FRAME = (4, 8, 16, 24) * 3 + (4, 8) * 2 + (1, 2, 4, 8) * 4
_OPUS_PACKET = bytes(_OPUS_FRAME[byte >> 3] * (1, 2, 2, 0)[byte & 3] for byte in range(256))


class Codec(Protocol):
    """A codec is made from the header packets of one stream. Its counts are in the unit of the stream's granules."""

    rate: int
    channels: int
    ticks: int
    """The counts in one decoded sample."""
    delay: int | None
    """The counts to drop at the start, or None if the first page's granule says."""
    lead: int
    """The counts to decode ahead of a segment, for the decoder to settle."""

    def counter(self) -> Counter:
        """Start counting as a decoder would that starts on the next page."""

    def decode(self, pages: Sequence[Page], frames: int) -> Array:
        """Decode the first `frames` of some pages, whose granules were counted from the first of them."""


def _through_libsndfile(headers: list[bytes], pages: Sequence[Page], frames: int, channels: int) -> Array:
    stream = header_pages(headers)
    for page in pages:
        stream.append(page._replace(flags=page.flags & CONTINUED, serial=0, number=len(stream)))
    stream[-1] = stream[-1]._replace(flags=stream[-1].flags | LAST)
    return sndfile.decode(b"".join(map(Page.packed, stream)), frames, channels)


class Opus:
    """Opus counts at 48 kHz. Like libsndfile, we decode at the lowest of its rates that holds the original's."""

    def __init__(self, headers: list[bytes]) -> None:
        head = headers[0]
        self.channels, delay, original = struct.unpack_from("<BHI", head, 9)
        self.rate = next((rate for rate in (8000, 12_000, 16_000, 24_000) if 0 < original <= rate), 48_000)
        self.delay: int | None = delay
        self.ticks, self.lead = 48_000 // self.rate, 48_000
        self._headers = [head[:10] + struct.pack("<HI", 0, self.rate) + head[16:], b"OpusTags" + _NO_COMMENTS]

    def counter(self) -> Counter:
        return self._count

    @staticmethod
    def _count(ended: Ended) -> int:
        if 0 not in (units := ended.first_bytes().translate(_OPUS_PACKET)):
            return _OPUS_UNIT * sum(units)
        return _OPUS_UNIT * sum(
            _OPUS_PACKET[p[0]] or _OPUS_FRAME[p[0] >> 3] * (sum(p[1:2]) & 63) for p in ended.split()
        )

    def decode(self, pages: Sequence[Page], frames: int) -> Array:
        return _through_libsndfile(self._headers, pages, frames, self.channels)


class Vorbis:
    """In Vorbis, a packet adds a quarter of its block and a quarter of the one before, and the first adds nothing."""

    def __init__(self, headers: list[bytes]) -> None:
        self.channels, self.rate, sizes = struct.unpack_from("<BI12xB", headers[0], 11)
        self._blocks = 1 << (sizes & 15), 1 << (sizes >> 4)
        # After a zero bit, a packet starts with the number of its mode, which says whether its block is long.
        modes = self._modes(headers[2])
        modes += [0] * ((1 << (len(modes) - 1).bit_length()) - len(modes))
        self._is_long = bytes(modes[byte >> 1 & len(modes) - 1] for byte in range(256))
        self.delay: int | None = None
        self.ticks, self.lead = 1, self._blocks[1]
        self._headers = [headers[0], b"\3vorbis" + _NO_COMMENTS + b"\1", headers[2]]

    @staticmethod
    def _modes(setup: bytes) -> list[int]:
        """Return whether each mode has long blocks.

        The modes end the setup header, so reading backwards saves parsing its codebooks. Each is a flag, 32 zero
        bits and a byte under 64, and six bits before the first give their number less one.
        """
        bits = int.from_bytes(setup[-400:], "little")
        place, flags, found = bits.bit_length() - 1, list[int](), list[int]()
        while (place := place - 41) >= 6 and not bits >> place + 1 & 0xC0_FFFF_FFFF and len(flags) < 64:
            flags.insert(0, bits >> place & 1)
            if bits >> place - 6 & 63 == len(flags) - 1:
                found = flags.copy()
        if not found:
            raise Damaged("its Vorbis header is damaged")
        return found

    def counter(self) -> Counter:
        last, (short, long) = b"", self._blocks

        def count(ended: Ended) -> int:
            nonlocal last
            flags = last + ended.first_bytes().translate(self._is_long, _NOT_VORBIS_AUDIO)
            last = flags[-1:]
            sides = flags[1:] + flags[:-1]
            return (short * sides.count(0) + long * sides.count(1)) // 4

        return count

    def decode(self, pages: Sequence[Page], frames: int) -> Array:
        return _through_libsndfile(self._headers, pages, frames, self.channels)


class Flac:
    """In Ogg FLAC each packet is a frame, so the bodies of the pages are a plain FLAC stream."""

    def __init__(self, headers: list[bytes]) -> None:
        self._head = headers[0][9:]
        if (info := flac.stream_info(self._head)) is None:
            raise Damaged("its FLAC header is damaged")
        self.rate, self.channels = info.rate, info.channels
        self.delay: int | None = 0
        self.ticks, self.lead = 1, 0

    def counter(self) -> Counter:
        # Further metadata comes in packets too, which have no frame header.
        return lambda ended: sum(found[1] for packet in ended.split() if (found := flac_frames.parse(packet[:16])))

    def decode(self, pages: Sequence[Page], frames: int) -> Array:
        data = b"".join(page.body for page in pages)
        return flac.decode_frames(self._head, data, pages[-1].granule)[:frames]


CODECS: dict[bytes, tuple[Callable[[list[bytes]], Codec], int]] = {
    b"OpusH": (Opus, 2),
    b"\1vorb": (Vorbis, 3),
    b"\x7fFLAC": (Flac, 2),
}
"""Each codec and its number of header packets, by the first five bytes of a stream."""
