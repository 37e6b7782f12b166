"""Finding the audio in an Ogg file: its pages, the packets of each codec, and whole streams.

libsndfile passes over a damaged page in silence, trusts the granules, which remuxing leaves shifted
or rounded, and reads only a file's first stream. So we check each page, count the samples in the
packets, and give it the pages to decode as a new stream with true granules.
"""

import bisect
import re
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, compress, pairwise
from operator import itemgetter
from typing import NamedTuple, Protocol

from torchdata_ext.audio import flac, libsndfile, tags
from torchdata_ext.audio.recording import (
    ByteRange,
    Damaged,
    FileView,
    JoinedRecording,
    ReadBytes,
    Recording,
)
from torchdata_ext.core.arrays import Array

CONTINUED, FIRST, LAST = 1, 2, 4  # A page's flags.
_HEADER = struct.Struct("<4sxBqIIIB")
_LONGEST = _HEADER.size + 255 + 255 * 255
_ENDS_PACKET = b"\1" * 255 + b"\0"  # By the size of a piece.
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

# Recorders and ffmpeg's segmenter leave out the flag on the last page. These writers never do.
_ALWAYS_ENDS = re.compile(rb"ENCODER=(libsndfile|opusenc)")
# libsndfile doesn't sign its Opus files. It writes padding in place of comments, and pages of about
# a second.
_UNSIGNED = re.compile(rb"OpusTags.\0\0\0libopus [0-9.]+\0{500}", re.DOTALL)
_LONG_PAGE = 45_000


class OggPage(NamedTuple):
    """A page holds pieces of packets, whose sizes are its `lacing`.

    A piece under 255 bytes ends its packet.
    """

    flags: int
    granule: int  # The samples up to the end of its last whole packet, as the writer counts them.
    serial: int
    number: int
    lacing: bytes
    body: bytes

    def packed(self) -> bytes:
        """Return the page as it is stored, with its checksum."""
        flags, granule, serial, number, lacing, body = self
        page = _HEADER.pack(b"OggS", flags, granule, serial, number, 0, len(lacing)) + lacing + body
        return page[:22] + _checksum(page).to_bytes(4, "little") + page[26:]


def _checksum(page: bytes) -> int:
    """Compute a page's CRC. Ogg's is zlib's with the bits in the other order."""
    mirrored = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_MIRRORED), "big")


def pages(
    read: ReadBytes, position: int, stop: int, *, check: bool
) -> Iterator[tuple[OggPage, int]]:
    """Yield each page with the offset of its end.

    With `check`, each must be intact and follow the one before.
    """
    expected: dict[int, int] = {}  # The next page's number, for each stream that hasn't ended.
    while position < stop:
        head = read(position, _HEADER.size + 255)
        if head[:4] != b"OggS" or len(head) < _HEADER.size:
            after = tags.skip_with_padding(read, position)
            # Zeros within a stream are damage, and not padding.
            if after > position and (head[0] or not expected):
                position = after
                continue
            if not expected and b"OggS" not in read(position, 2 * _LONGEST):
                return  # Every stream has ended, so these bytes are no audio.
            raise Damaged(
                f"it is cut short or damaged: its Ogg pages stop at byte {position:,}, before the "
                "last"
            )
        _, flags, granule, serial, number, checksum, pieces = _HEADER.unpack_from(head)
        lacing = head[_HEADER.size : _HEADER.size + pieces]
        data = read(position, _HEADER.size + pieces + sum(lacing))
        if check:
            in_order = flags & FIRST or number == expected.get(serial)
            if not in_order or _checksum(data[:22] + bytes(4) + data[26:]) != checksum:
                raise Damaged(
                    f"its Ogg page at byte {position:,} is damaged, cut short or out of order"
                )
        expected[serial] = number + 1
        if flags & LAST:
            del expected[serial]
        position += len(data)
        body = data[_HEADER.size + pieces :]
        yield OggPage(flags, granule, serial, number, lacing, body), position


class EndedPackets(NamedTuple):
    """These are the packets that end on one page.

    Each lies in `data` from one of the `bounds` to the next.
    """

    data: bytes
    bounds: list[int]

    def split(self) -> list[bytes]:
        return [self.data[start:stop] for start, stop in pairwise(self.bounds)]

    def first_bytes(self) -> bytes:
        """Return the first byte of each packet.

        An hour has so many packets that a loop over them would show.
        """
        starts = self.bounds[:-1]
        if len(starts) > 1:  # For one item, `itemgetter` gives no tuple.
            return bytes(itemgetter(*starts)(self.data))
        return bytes(self.data[start] for start in starts)


class PacketJoiner:
    """This puts a stream's packets together from its pages.

    It leaves out empty ones, which hold no audio.
    """

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def of(self, page: OggPage) -> EndedPackets:
        """Return the packets that end on the next page."""
        lacing, data = page.lacing, page.body
        ends = accumulate(lacing, initial=len(self.unfinished))
        bounds = [0, *compress(ends, b"\0" + lacing.translate(_ENDS_PACKET))]
        if 0 in lacing:
            bounds = list(dict.fromkeys(bounds))
        if len(bounds) == 1:
            self.unfinished += data
            return EndedPackets(b"", bounds)
        data = bytes(self.unfinished) + data
        self.unfinished = bytearray(data[bounds[-1] :])
        return EndedPackets(data, bounds)


def header_pages(packets: list[bytes]) -> list[OggPage]:
    """Return the pages that start a stream with these packets, numbered from 0."""
    found: list[OggPage] = []
    for packet in packets:
        lacing = b"\xff" * (len(packet) // 255) + bytes([len(packet) % 255])
        for k in range(0, len(lacing), 255):
            flags = CONTINUED if k else 0
            if not found:
                flags = FIRST
            body = packet[255 * k : 255 * (k + 255)]
            found.append(OggPage(flags, 0, 0, len(found), lacing[k : k + 255], body))
    return found


PacketCounter = Callable[[EndedPackets], int]
"""A function that takes one page's packets after another's, and returns the samples they add."""

_NO_COMMENTS = bytes(8)
_NOT_VORBIS_AUDIO = bytes(range(1, 256, 2))  # The first bytes of such packets.
# The top five bits of an Opus packet give the length of a frame, here in units of 2.5 ms. The low
# two give one or two frames, or else say that the next byte has their number.
_OPUS_UNIT = 120
_OPUS_FRAME = (4, 8, 16, 24) * 3 + (4, 8) * 2 + (1, 2, 4, 8) * 4
_OPUS_PACKET = bytes(_OPUS_FRAME[byte >> 3] * (1, 2, 2, 0)[byte & 3] for byte in range(256))


class OggCodec(Protocol):
    """A codec is made from the header packets of one stream.

    Its counts are in the unit of the stream's granules.
    """

    rate: int
    channels: int
    ticks: int
    """The counts in one decoded sample."""
    delay: int | None
    """The counts to drop at the start, or None if the first page's granule says."""
    lead: int
    """The counts to decode ahead of a segment, for the decoder to settle."""

    def counter(self) -> PacketCounter:
        """Start counting as a decoder would that starts on the next page."""

    def decode(self, pages: Sequence[OggPage], frames: int) -> Array:
        """Decode the first `frames` of some pages, whose granules count from their start."""


def _through_libsndfile(
    headers: list[bytes], pages: Sequence[OggPage], frames: int, channels: int
) -> Array:
    """Decode some pages, by making a whole stream of them."""
    stream = header_pages(headers)
    for page in pages:
        stream.append(page._replace(flags=page.flags & CONTINUED, serial=0, number=len(stream)))
    stream[-1] = stream[-1]._replace(flags=stream[-1].flags | LAST)
    return libsndfile.decode(b"".join(map(OggPage.packed, stream)), frames, channels)


class Opus:
    """Opus counts at 48 kHz.

    Like libsndfile, we decode at the lowest of its rates that holds the original's.
    """

    def __init__(self, headers: list[bytes]) -> None:
        head = headers[0]
        self.channels, delay, original = struct.unpack_from("<BHI", head, 9)
        enough = [rate for rate in (8000, 12_000, 16_000, 24_000) if 0 < original <= rate]
        self.rate = min(enough, default=48_000)
        self.delay: int | None = delay
        self.ticks, self.lead = 48_000 // self.rate, 48_000
        # We drop the delay ourselves, so the decoder is told of none.
        self._headers = [
            head[:10] + struct.pack("<HI", 0, self.rate) + head[16:],
            b"OpusTags" + _NO_COMMENTS,
        ]

    def counter(self) -> PacketCounter:
        return self._count

    @staticmethod
    def _count(ended: EndedPackets) -> int:
        units = ended.first_bytes().translate(_OPUS_PACKET)
        if 0 not in units:
            return _OPUS_UNIT * sum(units)
        total = 0
        for packet in ended.split():
            frames = sum(packet[1:2]) & 63  # From the second byte, if there is one.
            total += _OPUS_PACKET[packet[0]] or _OPUS_FRAME[packet[0] >> 3] * frames
        return _OPUS_UNIT * total

    def decode(self, pages: Sequence[OggPage], frames: int) -> Array:
        return _through_libsndfile(self._headers, pages, frames, self.channels)


class Vorbis:
    """In Vorbis, a packet adds a quarter of its block and a quarter of the one before.

    The first adds nothing.
    """

    def __init__(self, headers: list[bytes]) -> None:
        self.channels, self.rate, sizes = struct.unpack_from("<BI12xB", headers[0], 11)
        self._blocks = 1 << (sizes & 15), 1 << (sizes >> 4)
        # After a zero bit, a packet starts with the number of its mode, which says whether its
        # block is long.
        modes = self._modes(headers[2])
        mask = (1 << (len(modes) - 1).bit_length()) - 1
        modes += [0] * (mask + 1 - len(modes))
        self._is_long = bytes(modes[(byte >> 1) & mask] for byte in range(256))
        self.delay: int | None = None
        self.ticks, self.lead = 1, self._blocks[1]
        self._headers = [headers[0], b"\3vorbis" + _NO_COMMENTS + b"\1", headers[2]]

    @staticmethod
    def _modes(setup: bytes) -> list[int]:
        """Return whether each mode has long blocks.

        The modes end the setup header, so reading backwards saves parsing its codebooks. Each is a
        flag, 32 zero bits and a byte under 64, and six bits before the first give their number less
        one.
        """
        bits = int.from_bytes(setup[-400:], "little")
        flags: list[int] = []
        found: list[int] = []
        last_flag = bits.bit_length() - 1 - 41  # One set bit ends the header.
        for place in range(last_flag, 5, -41):
            if (bits >> (place + 1)) & 0xC0_FFFF_FFFF or len(flags) == 64:
                break
            flags.insert(0, (bits >> place) & 1)
            if (bits >> (place - 6)) & 63 == len(flags) - 1:
                found = flags.copy()
        if not found:
            raise Damaged("its Vorbis header is damaged")
        return found

    def counter(self) -> PacketCounter:
        short, long = self._blocks
        last = b""  # The flag of the packet before this page's, if there was one.

        def count(ended: EndedPackets) -> int:
            nonlocal last
            flags = last + ended.first_bytes().translate(self._is_long, _NOT_VORBIS_AUDIO)
            last = flags[-1:]
            sides = flags[1:] + flags[:-1]
            return (short * sides.count(0) + long * sides.count(1)) // 4

        return count

    def decode(self, pages: Sequence[OggPage], frames: int) -> Array:
        return _through_libsndfile(self._headers, pages, frames, self.channels)


class OggFlac:
    """In Ogg FLAC each packet is a frame, so the bodies of the pages are a plain FLAC stream."""

    def __init__(self, headers: list[bytes]) -> None:
        self._head = headers[0][9:]
        info = flac.stream_info(self._head)
        if info is None:
            raise Damaged("its FLAC header is damaged")
        self.rate, self.channels = info.rate, info.channels
        self.delay: int | None = 0
        self.ticks, self.lead = 1, 0

    def counter(self) -> PacketCounter:
        return self._count

    @staticmethod
    def _count(ended: EndedPackets) -> int:
        headers = (flac.parse_frame_header(packet[:16]) for packet in ended.split())
        # Further metadata comes in packets too, which have no frame header.
        return sum(samples for _, samples in filter(None, headers))

    def decode(self, pages: Sequence[OggPage], frames: int) -> Array:
        data = b"".join(page.body for page in pages)
        return flac.decode_frames(self._head, data, pages[-1].granule)[:frames]


CODECS: dict[bytes, tuple[Callable[[list[bytes]], OggCodec], int]] = {
    b"OpusH": (Opus, 2),
    b"\1vorb": (Vorbis, 3),
    b"\x7fFLAC": (OggFlac, 2),
}
"""Each codec and its number of header packets, by the first five bytes of a stream."""


class _OggStream(Recording):
    """A stream takes the pages of one Opus, Vorbis or FLAC recording.

    It can be read once it is finished.
    """

    _codec: OggCodec

    def __init__(self, first: OggPage) -> None:
        self.serial = first.serial
        self._make, self._header_count = CODECS[first.body[:5]]
        self._packets = PacketJoiner()
        self._headers: list[bytes] = []
        # The ends of the pages that end with a packet, where decoding can start, and the count up
        # to each.
        self._offsets, self._counts = array("q"), array("q")
        self._count = self._granule = 0  # So far: by the packets, and by the writer's word.
        self._delay = self._excess = 0  # The counts to drop at the start and at the end.
        self._ended = False
        self.frames = self.rate = self.channels = self.weight = 0

    def add(self, page: OggPage, end: int) -> None:
        """Take the stream's next page, which ends at this offset."""
        packets = self._packets.of(page)
        self._ended = bool(page.flags & LAST)
        missing = self._header_count - len(self._headers)
        if missing:
            self._headers += packets.split()[:missing]
            if len(self._headers) < self._header_count:
                return
            self._start()
            if self._counter(packets._replace(bounds=packets.bounds[missing:])):
                raise Damaged("its Ogg audio starts on the same page as its header")
        else:
            added = self._counter(packets)
            starts_vorbis = not self._count and self._codec.delay is None
            if added:
                # A granule that falls short of the packets trims the audio: on the last page, or
                # on Vorbis's first.
                self._excess = max(added - (page.granule - self._granule), 0)
                if starts_vorbis and not self._ended and page.granule > 0:
                    self._delay, self._excess = self._excess, 0
                self._count += added
                self._granule = page.granule
            elif starts_vorbis and packets.data:
                return  # Vorbis's first packet adds no samples, but the next needs it.
        if not self._packets.unfinished:
            self._offsets.append(end)
            self._counts.append(self._count)

    def _start(self) -> None:
        try:
            self._codec = self._make(self._headers)
        except struct.error:
            raise Damaged("its Ogg header is too short") from None
        self.rate, self.channels = self._codec.rate, self._codec.channels
        self._delay = self._codec.delay or 0
        if not (self.rate and self.channels):
            raise Damaged(f"its Ogg header gives {self.channels} channels at {self.rate} Hz")
        self._counter = self._codec.counter()

    def _should_end(self) -> bool:
        """Tell whether the stream's writer is known to flag the last page."""
        comments, counts = self._headers[1], self._counts
        if _UNSIGNED.match(comments):
            return len(counts) < 2 or counts[-1] - counts[-2] > _LONG_PAGE
        return _ALWAYS_ENDS.search(comments) is not None and b"Lavf" not in comments

    def finish(self) -> None:
        """Work out the length, and raise if the stream is cut short."""
        if not self._offsets or self._packets.unfinished:
            raise Damaged("it is cut short: its Ogg pages stop within a packet or a header")
        if not (self._ended or self._excess) and self._should_end():
            raise Damaged("it is cut short: its last Ogg page is missing")
        self.frames = max(self._count - self._excess - self._delay, 0) // self._codec.ticks
        self.weight = 16 * len(self._offsets) + 5000
        if self._header_count > 2:  # Vorbis keeps its setup header.
            self.weight += len(self._headers[-1])
        self._headers.clear()

    def read(self, source: ByteRange, first: int, count: int) -> Array:
        read = source.reader()
        codec, counts = self._codec, self._counts
        first += self._delay // codec.ticks
        # Decoding starts a lead before the segment, or else where the audio does.
        low = bisect.bisect_right(counts, max(first * codec.ticks - codec.lead, 0)) - 1
        high = bisect.bisect_left(counts, (first + count) * codec.ticks)
        packets, counter = PacketJoiner(), codec.counter()
        granule, chosen = 0, []
        for page, _ in pages(read, self._offsets[low], self._offsets[high], check=False):
            if page.serial == self.serial:
                ended = packets.of(page)
                granule += counter(ended)
                chosen.append(page._replace(granule=granule if ended.data else -1))
        skipped = first - (counts[high] - granule) // codec.ticks
        return codec.decode(chosen, skipped + count)[skipped:]


def open_recording(read: ReadBytes, view: FileView) -> JoinedRecording | None:
    """Check every page, and find the first audio stream of each joined file.

    Return None if one has none of ours.
    """
    links: list[_OggStream | None] = []  # One for each of the files that were joined.
    starting = False
    for page, end in pages(read, view.start, view.stop, check=True):
        if page.flags & FIRST:
            if not starting:  # Streams that run side by side all start before any goes on.
                links.append(None)
            if links[-1] is None and page.body[:5] in CODECS:
                links[-1] = _OggStream(page)
        starting = bool(page.flags & FIRST)
        stream = links[-1]
        if stream is not None and page.serial == stream.serial:
            stream.add(page, end)
    streams = [stream for stream in links if stream is not None]
    if not links:
        raise Damaged("its first Ogg page is damaged or cut short")
    if len(streams) < len(links):
        return None
    for stream in streams:
        stream.finish()
    return JoinedRecording(streams)
