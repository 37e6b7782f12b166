"""Walking the frames of MPEG audio.

libsndfile guesses the length of a file without a Xing header, stops at the first of several joined files, and seeks by
reading from the start. So we count the frames and trim the encoder's delay, and give it only the frames to decode.
"""

import bisect
from array import array

from torchdata_ext.audio import sndfile, tags
from torchdata_ext.audio.mp3_frames import (
    LONGEST,
    SLACK,
    Form,
    Xing,
    find_frames,
    free_length,
    is_chain,
    parse,
    run_of,
    silenced,
    xing_at,
    xing_in,
)
from torchdata_ext.audio.readers import Joined, View
from torchdata_ext.audio.span import Damaged, Read
from torchdata_ext.core.arrays import Array

_STRIDE = 8  # Frames from one remembered offset to the next.
_PIECE = 1 << 20
_MAX_JUNK = 4096  # Bytes around the frames that are no known tag, such as a part of a frame in a captured stream.


class _Stream:
    """A stream is a run of frames of one form, under at most one Xing header. It is a `Part` once it is finished."""

    def __init__(self, read: Read, position: int, form: Form) -> None:
        start = read(position, LONGEST)
        self.form, self.rate, self.channels = form, form.rate, form.channels
        self._free = 0 if parse(start[:4])[1] else free_length(start)
        first_length = self._length(start[:4])
        self._xing = xing_in(start[:first_length], form)
        self.end = position + (first_length if self._xing else 0)
        self._count = self._first = self.frames = self.weight = 0
        self._offsets = array("q")
        self._gaps: list[tuple[int, int]] = []  # Tags between frames.

    def _length(self, header: bytes) -> int:
        """Return the bytes in a frame, or 0 if it can't belong to this stream."""
        form, length = parse(header)
        if form != self.form or not (length or self._free):
            return 0
        return length or self._free + (header[2] >> 1 & 1)

    def walk(self, read: Read, position: int) -> bool:
        """Take the whole frames from `position` on, up to anything else. Return whether there were any."""
        if not self._length(read(position, 4)):
            return False
        offsets, count, start, step = self._offsets, self._count, position, 4 * LONGEST
        match = run_of(_STRIDE, read(position, 2), self.form).match
        while True:
            piece, place = read(position, step + LONGEST), 0
            while place < step:
                is_kept = not count % _STRIDE
                if is_kept and (run := match(piece, place)):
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
            step = min(4 * step, _PIECE)  # A file of many short streams must not be read again for each.
        if position > start:
            self._gaps += [(self.end, start)] * (start > self.end)
            self.end, self._count = position, count
        return position > start

    def finish(self, *, is_last: bool) -> None:
        """Work out the length. A last stream that is cut short keeps its stated one, as its start is still good."""
        xing = self._xing or Xing(0, 0, 0, 0)
        is_short = self._count < xing.frames - SLACK
        if is_short and not is_last:
            raise self._cut_short()
        self._first, stop = xing.bounds(self.form, xing.frames if is_short else self._count)
        self.frames, self.weight = stop - self._first, 8 * len(self._offsets) + 100 * len(self._gaps)

    def is_whole(self) -> bool:
        """Tell whether a Xing header vouches that no frame is missing."""
        return self._xing is not None and 0 < self._xing.frames <= self._count

    def _cut_short(self) -> Damaged:
        stated = self._xing.frames if self._xing else 0
        return Damaged(f"it is cut short: the header gives {stated:,} MPEG frames, and {self._count:,} are there")

    def _lead(self, read: Read, frame: int) -> int:
        """Return the number of the offset from which to decode, for a segment that starts in this frame.

        The frames just before it overlap it, and in layer III they may borrow bytes from still earlier ones.
        """
        low = max(frame - 3, 0) // _STRIDE
        lacking = self.form.reservoir if self.form.layer == 3 else 0
        while low and lacking > 0:
            low -= 1
            size = len(self._bytes(read, self._offsets[low], self._offsets[low + 1]))
            lacking -= size - _STRIDE * (6 + self.form.side_info)
        return low

    def _bytes(self, read: Read, start: int, stop: int) -> bytes:
        pieces = []
        for gap in self._gaps[bisect.bisect(self._gaps, (start,)) : bisect.bisect(self._gaps, (stop,))]:
            pieces.append(read(start, gap[0] - start))
            start = gap[1]
        return b"".join([*pieces, read(start, stop - start)])

    def samples(self, read: Read, first: int, count: int) -> Array:
        first, each = first + self._first, self.form.samples
        needed = -(-(first + count) // each)
        if needed > self._count:
            raise self._cut_short()
        low, high = self._lead(read, first // each), needed // _STRIDE + 1
        data = self._bytes(read, self._offsets[low], self._offsets[high] if high < len(self._offsets) else self.end)
        skipped, frames = first - low * _STRIDE * each, needed - low * _STRIDE
        data = silenced(data, self.form, self._length) if self.form.layer == 3 else data
        # libsndfile wants two frames, and stops at a length that it guesses from the file's size and the first frame's.
        data *= 2 if self._count - low * _STRIDE == 1 else 1
        size = (frames + 2) * (self._length(data[:4]) + 4)
        return sndfile.decode(data, skipped + count, self.channels, padded_to=size)[skipped:]


def _started(read: Read, position: int, size: int, *, is_first: bool) -> _Stream | None:
    """Return the stream that starts at `position`, walked as far as it goes, or None if none starts there."""
    form, length = parse(read(position, 4))
    if form is None or position + length > size:
        return None
    # One frame of another form in the midst of a stream is a damaged header.
    if not (xing_at(read, position) or is_chain(read, position, size)) and not (is_first and position + length == size):
        return None
    stream = _Stream(read, position, form)
    stream.walk(read, stream.end)
    return stream if stream.end > position else None


def open_reader(read: Read, view: View) -> Joined:
    """Walk all frames. Only tags and zeros may lie between them, unless Xing headers show that none is lost."""
    streams, position, size = list[_Stream](), view.start, view.stop
    read = View(0, size).reader(read)
    while (position := tags.skip_with_padding(read, position)) < size:
        if streams and streams[-1].walk(read, position):
            position = streams[-1].end
        elif stream := _started(read, position, size, is_first=not streams):
            streams.append(stream)
            position = stream.end
        else:
            found = find_frames(read, position + 1, size, size)
            junk = read(position, min((found or tags.end_of_audio(read, size)) - position, _MAX_JUNK))
            is_brief = len(junk) < _MAX_JUNK and b"Xing" not in junk and b"Info" not in junk
            is_outside = not streams or found is None
            is_between_files = streams and streams[-1].is_whole() and (found is None or xing_at(read, found))
            if not ((is_brief and is_outside) or is_between_files):
                raise Damaged(f"its MPEG frames are damaged from byte {position:,} to {found or size:,}")
            position = found or size
    if not streams:
        raise Damaged("it is cut short or damaged: it has no run of MPEG frames")
    for stream in streams:
        stream.finish(is_last=stream is streams[-1])
    return Joined(streams)


def starts_soon(read: Read, start: int, size: int) -> bool:
    """Tell whether a chain of frames begins at `start`, or after some padding or a part of a frame."""
    start = tags.skip_with_padding(read, start)
    return is_chain(read, start, size) or find_frames(read, start, start + _MAX_JUNK, size) is not None


def stated_size(read: Read, size: int) -> tuple[int, int] | None:
    """Return the frames and rate from a Xing header that accounts for the whole file, without walking it."""
    start = tags.skip(read, 0)
    if not (found := xing_at(read, start)):
        return None
    form, xing = found
    if not xing.frames or xing.size != tags.end_of_audio(read, size) - start:
        return None
    first, stop = xing.bounds(form, xing.frames)
    return stop - first, form.rate
