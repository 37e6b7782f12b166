"""Segments of FLAC files, and files whose header doesn't give their true length."""

import bisect
import itertools
from typing import NamedTuple

from torchdata_ext.audio import flac, tags
from torchdata_ext.audio.flac_frames import JOINED, Frame, Frames
from torchdata_ext.audio.readers import Joined, View, too_few
from torchdata_ext.audio.span import Damaged, Read, Unsupported
from torchdata_ext.core.arrays import Array

_FFMPEG = b"Lavf"  # When ffmpeg copies a part of a stream, it keeps the length of the whole in the header.
_STRAY = 64  # Bytes that may follow the last frame: writers to a pipe put there what they meant for the header.
_PROBES = 6
_MAX_BLOCKS = 10_000


def _audio_start(read: Read, position: int) -> int:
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


def may_be_stale(head: bytes, info: flac.Info, read: Read, size: int) -> bool:
    """Tell whether the length in a header may be that of a longer stream, of which ffmpeg copied a part."""
    if _FFMPEG not in head:
        return False
    start = _audio_start(read, 0)
    if start >= size:
        return True
    frames = Frames(read, head, start, size)
    last = frames.last(read)
    return frames.first.sample > 0 or last is None or last.sample + last.samples != info.frames


class _Stream:
    """This is the `Part` for a FLAC stream. It reads only the frames that a segment needs."""

    weight = 2000

    def __init__(self, read: Read, head: bytes, info: flac.Info, frames: Frames) -> None:
        self._head, self._frames, self.rate, self.channels = head[:42], frames, info.rate, info.channels
        first, last = frames.first, frames.last(read)
        end = first.sample + info.frames
        if last is None or last.sample + last.samples != end:
            end = self._true_end(read, last, info.frames, is_copy=_FFMPEG in head or first.sample > 0)
        self.frames = end - first.sample
        self._known = [first, Frame(end, frames.stop, 0)]
        self._probed = False

    def _true_end(self, read: Read, last: Frame | None, stated: int, *, is_copy: bool) -> int:
        """Return where a stream ends whose last frame is not the one that its header promises."""
        first = self._frames.first
        if stated and last and last.sample + last.samples - first.sample > stated:
            raise Damaged(f"it holds more than the {stated:,} frames that its header gives")
        if stated and not is_copy:
            return stated  # It is cut short, which a read finds when it gets that far.
        if last is None or last.sample < first.sample:
            raise Damaged("its last FLAC frames are damaged")
        data = read(last.offset, self._frames.stop - last.offset)
        flac.decode_frames(self._head, data, last.samples)
        try:
            flac.decode_frames(self._head, data[:-_STRAY], last.samples)
        except Damaged:
            return last.sample + last.samples
        # The frame is whole without the last bytes, so a frame with a damaged header follows it.
        raise Damaged("its last FLAC frames are damaged")

    def _probe(self, read: Read) -> None:
        """Look at frames across the file. They shorten each search, and show if the numbers start again."""
        first, end = self._known[0], self._known[-1]
        starts = [first.offset + 1 + k * (end.offset - first.offset) // _PROBES for k in range(1, _PROBES + 1)]
        found = (
            self._frames.following(read, start, min(stop, end.offset)) for start, stop in itertools.pairwise(starts)
        )
        known = [first, *filter(None, found), end]
        if any(one.sample + one.samples > other.sample for one, other in itertools.pairwise(known)):
            raise Unsupported(JOINED)
        self._known, self._probed = known, True

    def samples(self, read: Read, first: int, count: int) -> Array:
        low, high = self._known[0], self._known[-1]
        first += low.sample
        if count < self.frames:
            if not self._probed:
                self._probe(read)
            place = bisect.bisect(self._known, (first + 1,))
            low = self._frames.near(read, first, *self._known[place - 1 : place + 1])
            low, high = self._frames.around(read, first, first + count - 1, low, high)
        audio = flac.decode_frames(self._head, read(low.offset, high.offset - low.offset), high.sample - low.sample)
        return audio[first - low.sample :][:count]


class _Empty(NamedTuple):
    """This is the `Part` for a stream that has a header and no frames."""

    rate: int
    channels: int
    frames: int = 0
    weight: int = 0

    def samples(self, read: Read, first: int, count: int) -> Array:
        raise too_few(0, count)


def open_reader(read: Read, view: View) -> Joined | None:
    """Find a stream's first and last frames. Return None if its samples are too wide for our decoders."""
    head = read(view.start, 256)
    if (info := flac.stream_info(head)) is None or not info.rate:
        raise Damaged("its FLAC header is damaged")
    if info.bits > 24:
        return None
    start, stop = _audio_start(read, view.start), tags.end_of_audio(read, view.stop)
    if start == stop and not info.frames:
        return Joined([_Empty(info.rate, info.channels)])
    return Joined([_Stream(read, head, info, Frames(read, head, start, stop))])
