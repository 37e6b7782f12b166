"""Finding the audio in an Ogg file.

libsndfile trusts the granules, which remuxing leaves shifted or rounded, and reads only a file's first stream. So we
count the samples in the packets, and give it the pages to decode as a new stream with true granules.
"""

import bisect
import re
import struct
from array import array

from torchdata_ext.audio.ogg_codecs import CODECS, Codec
from torchdata_ext.audio.ogg_pages import FIRST, LAST, Packets, Page, pages
from torchdata_ext.audio.readers import Joined, View
from torchdata_ext.audio.span import Damaged, Read
from torchdata_ext.core.arrays import Array

# Recorders and ffmpeg's segmenter leave out the flag on the last page. These writers never do.
_ALWAYS_ENDS = re.compile(rb"ENCODER=(libsndfile|opusenc)")
# libsndfile doesn't sign its Opus files. It writes padding in place of comments, and pages of about a second.
_UNSIGNED = re.compile(rb"OpusTags.\0\0\0libopus [0-9.]+\0{500}", re.DOTALL)
_LONG_PAGE = 45_000


class _Stream:
    """A stream takes the pages of one Opus, Vorbis or FLAC recording. It is a `Part` once it is finished."""

    _codec: Codec

    def __init__(self, first: Page) -> None:
        self.serial, (self._make, self._header_count) = first.serial, CODECS[first.body[:5]]
        self._packets, self._headers = Packets(), list[bytes]()
        # The ends of the pages that end with a packet, where decoding can start, and the count up to each.
        self._offsets, self._counts = array("q"), array("q")
        self._count = self._granule = self._delay = self._excess = 0
        self._ended = False
        self.frames = self.rate = self.channels = self.weight = 0

    def add(self, page: Page, end: int) -> None:
        packets = self._packets.of(page)
        self._ended = bool(page.flags & LAST)
        if missing := self._header_count - len(self._headers):
            self._headers += packets.split()[:missing]
            if len(self._headers) < self._header_count:
                return
            self._start()
            if self._counter(packets._replace(bounds=packets.bounds[missing:])):
                raise Damaged("its Ogg audio starts on the same page as its header")
        elif added := self._counter(packets):
            # A granule that falls short of the packets trims the audio: on the last page, or on Vorbis's first.
            self._excess = max(added - (page.granule - self._granule), 0)
            if not self._count and not self._ended and self._codec.delay is None and page.granule > 0:
                self._delay, self._excess = self._excess, 0
            self._count, self._granule = self._count + added, page.granule
        elif packets.data and not self._count and self._codec.delay is None:
            return  # Vorbis's first packet adds no samples, but the next needs it.
        if not self._packets.unfinished:
            self._offsets.append(end)
            self._counts.append(self._count)

    def _start(self) -> None:
        try:
            self._codec = self._make(self._headers)
        except struct.error:
            raise Damaged("its Ogg header is too short") from None
        self.rate, self.channels, self._delay = self._codec.rate, self._codec.channels, self._codec.delay or 0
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
        if not self._offsets or self._packets.unfinished:
            raise Damaged("it is cut short: its Ogg pages stop within a packet or a header")
        if not (self._ended or self._excess) and self._should_end():
            raise Damaged("it is cut short: its last Ogg page is missing")
        self.frames = max(self._count - self._excess - self._delay, 0) // self._codec.ticks
        self.weight = 16 * len(self._offsets) + len(self._headers[-1]) * (self._header_count > 2) + 5000
        self._headers.clear()

    def samples(self, read: Read, first: int, count: int) -> Array:
        codec, counts = self._codec, self._counts
        first += self._delay // codec.ticks
        low = max(bisect.bisect_right(counts, first * codec.ticks - codec.lead) - 1, bisect.bisect_right(counts, 0) - 1)
        high = bisect.bisect_left(counts, (first + count) * codec.ticks)
        packets, counter, granule, chosen = Packets(), codec.counter(), 0, []
        for page, _ in pages(read, self._offsets[low], self._offsets[high], check=False):
            if page.serial == self.serial:
                granule += counter(ended := packets.of(page))
                chosen.append(page._replace(granule=granule if ended.data else -1))
        skipped = first - (counts[high] - granule) // codec.ticks
        return codec.decode(chosen, skipped + count)[skipped:]


def open_reader(read: Read, view: View) -> Joined | None:
    """Check every page, and find the first audio stream of each joined file. Return None if one has none of ours."""
    links: list[_Stream | None] = []
    starting = False
    for page, end in pages(read, view.start, view.stop, check=True):
        if page.flags & FIRST:
            links += [None] * (not starting)  # Streams that run side by side all start before any goes on.
            if links[-1] is None and page.body[:5] in CODECS:
                links[-1] = _Stream(page)
        starting = bool(page.flags & FIRST)
        if (stream := links[-1]) is not None and page.serial == stream.serial:
            stream.add(page, end)
    streams = [stream for stream in links if stream is not None]
    if not links:
        raise Damaged("its first Ogg page is damaged or cut short")
    if len(streams) < len(links):
        return None
    for stream in streams:
        stream.finish()
    return Joined(streams)
