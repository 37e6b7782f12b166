"""Reading, checking and writing Ogg pages. libsndfile passes over a damaged one in silence."""

import struct
import zlib
from collections.abc import Iterator
from itertools import accumulate, compress, pairwise
from operator import itemgetter
from typing import NamedTuple

from torchdata_ext.audio import tags
from torchdata_ext.audio.span import Damaged, Read

CONTINUED, FIRST, LAST = 1, 2, 4
_HEADER = struct.Struct("<4sxBqIIIB")
_LONGEST = _HEADER.size + 255 + 255 * 255
_ENDS_PACKET = b"\1" * 255 + b"\0"
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Page(NamedTuple):
    """A page holds pieces of packets, whose sizes are its `lacing`. A piece under 255 bytes ends its packet."""

    flags: int
    granule: int  # The samples up to the end of its last whole packet, as the writer counts them.
    serial: int
    number: int
    lacing: bytes
    body: bytes

    def packed(self) -> bytes:
        page = _HEADER.pack(b"OggS", *self[:4], 0, len(self.lacing)) + self.lacing + self.body
        return page[:22] + _checksum(page).to_bytes(4, "little") + page[26:]


def _checksum(page: bytes) -> int:
    """Compute a page's CRC. Ogg's is zlib's with the bits in the other order."""
    mirrored = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_MIRRORED), "big")


def pages(read: Read, position: int, stop: int, *, check: bool) -> Iterator[tuple[Page, int]]:
    """Yield each page with the offset of its end. With `check`, each must be intact and follow the one before."""
    expected: dict[int, int] = {}
    while position < stop:
        head = read(position, _HEADER.size + 255)
        if head[:4] != b"OggS" or len(head) < _HEADER.size:
            if (after := tags.skip_with_padding(read, position)) > position and (head[0] or not expected):
                position = after
                continue
            if not expected and b"OggS" not in read(position, 2 * _LONGEST):
                return  # Every stream has ended, so these bytes are no audio.
            raise Damaged(f"it is cut short or damaged: its Ogg pages stop at byte {position:,}, before the last")
        _, flags, granule, serial, number, checksum, pieces = _HEADER.unpack_from(head)
        lacing = head[_HEADER.size : _HEADER.size + pieces]
        data = read(position, _HEADER.size + pieces + sum(lacing))
        if check:
            in_order = flags & FIRST or number == expected.get(serial)
            if not in_order or _checksum(data[:22] + bytes(4) + data[26:]) != checksum:
                raise Damaged(f"its Ogg page at byte {position:,} is damaged, cut short or out of order")
        expected[serial] = number + 1
        if flags & LAST:
            del expected[serial]
        position += len(data)
        yield Page(flags, granule, serial, number, lacing, data[_HEADER.size + pieces :]), position


class Ended(NamedTuple):
    """These are the packets that end on one page. Each lies in `data` from one of the `bounds` to the next."""

    data: bytes
    bounds: list[int]

    def split(self) -> list[bytes]:
        return [self.data[start:stop] for start, stop in pairwise(self.bounds)]

    def first_bytes(self) -> bytes:
        """Return the first byte of each packet. An hour has so many packets that a loop over them would show."""
        starts = self.bounds[:-1]
        return bytes(itemgetter(*starts)(self.data)) if len(starts) > 1 else bytes(self.data[start] for start in starts)


class Packets:
    """This puts a stream's packets together from its pages. It leaves out empty ones, which hold no audio."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def of(self, page: Page) -> Ended:
        """Return the packets that end on the next page."""
        lacing, data = page.lacing, page.body
        ends = accumulate(lacing, initial=len(self.unfinished))
        bounds = [0, *compress(ends, b"\0" + lacing.translate(_ENDS_PACKET))]
        if 0 in lacing:
            bounds = list(dict.fromkeys(bounds))
        if len(bounds) == 1:
            self.unfinished += data
            return Ended(b"", bounds)
        data = bytes(self.unfinished) + data
        self.unfinished = bytearray(data[bounds[-1] :])
        return Ended(data, bounds)


def header_pages(packets: list[bytes]) -> list[Page]:
    """Return the pages that start a stream with these packets, numbered from 0."""
    found: list[Page] = []
    for packet in packets:
        lacing = b"\xff" * (len(packet) // 255) + bytes([len(packet) % 255])
        for k in range(0, len(lacing), 255):
            flags = CONTINUED if k else 0 if found else FIRST
            found.append(Page(flags, 0, 0, len(found), lacing[k : k + 255], packet[255 * k : 255 * (k + 255)]))
    return found
