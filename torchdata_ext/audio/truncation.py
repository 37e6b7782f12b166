"""Comparing the sizes in a header with the file.

One that is cut short is refused, and one that was streamed gets its true size. Decoders read what
is left of the first in silence, and may find no audio in the second.
"""

import re
import struct
from typing import NamedTuple

from torchdata_ext.audio.recording import Damaged, FileView, ReadBytes, Unsupported, cut_short
from torchdata_ext.system.memory import round_up

_STREAMED = 0x7EFF0000  # Writers that can't seek leave about this size or more, or else 0.
_MAX_CHUNKS = 1000
_JOINED = "it is several files joined end to end, which its format doesn't allow"

_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_TOP_ELEMENTS = "1a45dfa3 114d9b74 1549a966 1654ae6b 1c53bb6b 1941a469 1043a770 1254c367"
_CLUSTER_ELEMENTS = "e7 a7 ab a3 a0 af 5854 ec bf"
_MATROSKA_ELEMENTS = {
    _SEGMENT,
    _CLUSTER,
    *map(bytes.fromhex, _TOP_ELEMENTS.split()),
    *map(bytes.fromhex, _CLUSTER_ELEMENTS.split()),
}


class _ChunkedFormat(NamedTuple):
    """This is a format of named chunks: where the `first` starts, and which holds the `audio`."""

    first: int
    header: str  # A name and a size, for `struct`. The size is last.
    audio: bytes
    alignment: int
    counted: int = 0  # Bytes of the header that its size includes.
    preamble: int = 0  # Bytes in the chunk before the samples.


_CHUNKED = {
    b"FORM": _ChunkedFormat(12, ">4sI", b"SSND", 2, preamble=8),
    b"caff": _ChunkedFormat(8, ">4sQ", b"data", 1, preamble=4),
    b"riff": _ChunkedFormat(40, "<4s12xQ", b"data", 8, counted=24),
}


def checked(read: ReadBytes, size: int) -> FileView:
    """Return the view of a file to decode, or raise if its header promises more than it has."""
    head = read(0, 1024)
    if head[:4] in _CHUNKED:
        return _chunked(_CHUNKED[head[:4]], read, size)
    if head[:4] in (b".snd", b"dns.") and len(head) >= 12:
        start, length = struct.unpack_from(">II" if head[:4] == b".snd" else "<II", head, 4)
    elif head[:8] == b"NIST_1A\n":
        start, length = _sphere_audio(head, size)
    elif head[:4] == b"RIFF":  # AVI.
        start, length = 8, int.from_bytes(head[4:8], "little")
    elif head[:4] == b"\x1a\x45\xdf\xa3":
        start, length = _matroska_segment(head)
    elif head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
        start, length = _last_box(read, size)
    else:
        start, length = 0, 0
    if start + length > size and length < _STREAMED:
        raise cut_short(length, size - start)
    if length and head[:4] in (b".snd", b"dns.", b"NIST"):
        _check_single(read, start + length)
    return FileView(0, size)


def _check_single(read: ReadBytes, end: int) -> None:
    """Refuse a file in which another like it starts at `end`, where decoders stop in silence."""
    if read(end, 4) == read(0, 4):
        raise Unsupported(_JOINED)


def _chunked(form: _ChunkedFormat, read: ReadBytes, size: int) -> FileView:
    """Check an AIFF, CAF or Wave64 file, and mend the header of one that was streamed."""
    start, length = _audio_chunk(form, read, size)
    first, stop = start + form.preamble, size
    magic = read(0, 12)
    if start and read(first, 12) == magic:
        # sox, through libsndfile, writes the header to a pipe twice before the samples, and again
        # after them.
        if size >= 3 * first and read(size - first, 12) == magic:
            stop -= first
        first *= 2
    elif start + length <= size or (form.counted and start + length < size + form.alignment):
        _check_single(read, start + length)
        return FileView(0, size)  # Wave64 writers may count padding that they leave out.
    elif length < _STREAMED:
        raise cut_short(length, size - start)
    audio_bytes = max(stop - first, 0)
    size_field = struct.Struct(form.header[0] + form.header[-1])
    length = min(audio_bytes + form.preamble + form.counted, 256**size_field.size - 1)
    header = read(0, start + form.preamble)
    header = header[: start - size_field.size] + size_field.pack(length) + header[start:]
    if form.counted:  # Wave64 also has the size of the whole file.
        header = header[:16] + struct.pack("<Q", len(header) + audio_bytes) + header[24:]
    return FileView(min(first, stop), stop, header)


def _audio_chunk(form: _ChunkedFormat, read: ReadBytes, size: int) -> tuple[int, int]:
    """Return the start and stated size of the audio chunk's body, or zeros if there is none."""
    position, header_size = form.first, struct.calcsize(form.header)
    for _ in range(_MAX_CHUNKS):
        if position + header_size > size:
            break
        name, length = struct.unpack(form.header, read(position, header_size))
        position = position + header_size
        length = max(length - form.counted, 0)
        if name == form.audio:
            return position, length
        position += round_up(length, form.alignment)
    return 0, 0


def _sphere_audio(head: bytes, size: int) -> tuple[int, int]:
    """Return the start and stated size of a SPHERE file's samples, or zeros if unknown."""
    if not head[8:15].strip().isdigit() or b"embedded" in head:  # That marks compression.
        return 0, 0
    start = int(head[8:15])
    numbers = re.findall(rb"\n(\w+) -(?:i|s1) ([0-9]{1,18})", head)
    fields = {name: int(value) for name, value in numbers}
    length = fields.get(b"sample_count", 0) * fields.get(b"sample_n_bytes", 1)
    if start + length == size:  # Some writers count the samples of all channels together.
        return start, length
    return start, length * fields.get(b"channel_count", 1)


def _last_box(read: ReadBytes, size: int) -> tuple[int, int]:
    """Return the start and size of the last box of an MP4 file that holds audio or its tables."""
    position, has_movie, found = 0, False, (0, 0)
    while len(box := read(position, 16)) >= 8:
        length, name = int.from_bytes(box[:4], "big"), box[4:8]
        if length == 1:  # A 64-bit size follows the name.
            length = int.from_bytes(box[8:], "big")
        if length < 8 or not name.isalnum():
            break
        if name == b"moov":
            if has_movie:
                raise Unsupported(_JOINED)
            has_movie = True
        if name in (b"mdat", b"moov", b"moof"):
            found = position, length
        position += length
    return found


def _element(data: bytes) -> tuple[bytes, int, int | None]:
    """Return a Matroska element's name, its header's bytes, and its body's if they were known."""
    # In both the name and the size, the first byte's leading zeros count the bytes that follow.
    name = data[: 9 - data[0].bit_length()] if data else b""
    width = 9 - sum(data[len(name) : len(name) + 1]).bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(data[len(name) : len(name) + width], "big") & unknown
    return name, len(name) + width, None if length == unknown else length


def _matroska_segment(head: bytes) -> tuple[int, int]:
    """Return the start and stated size of a Matroska file's segment, or zeros if unknown."""
    _, header, length = _element(head)
    start = header + (length or 0)
    name, header, length = _element(head[start:])
    if name == _SEGMENT and length:
        return start + header, length
    return 0, 0


def check_matroska(read: ReadBytes, size: int) -> None:
    """Raise `Damaged` unless each block leads to the next.

    FFmpeg skips from a damaged one to the next cluster.
    """
    position, end = 0, None  # A live recording has no stated end, and may stop anywhere.
    while position + 12 <= size:
        name, header, length = _element(read(position, 12))
        if position == end and name not in _MATROSKA_ELEMENTS:
            return
        is_parent = name in (_SEGMENT, _CLUSTER)
        after = position + header + (0 if is_parent else length or 0)
        overshoots = end is not None and position < end < after
        if name not in _MATROSKA_ELEMENTS or (length is None and not is_parent) or overshoots:
            raise Damaged(f"its WebM or Matroska blocks are damaged at byte {position:,}")
        if name == _SEGMENT:
            end = None if length is None else after + length
        position = after
