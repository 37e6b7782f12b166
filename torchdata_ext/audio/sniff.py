"""Telling a file's format from its first bytes, and any file from headerless PCM.

We can't ask libsndfile: it takes some PCM for MP3, and what it refuses may be a damaged file.
"""

import re
from typing import NamedTuple

from torchdata_ext.audio import mp3_frames, tags
from torchdata_ext.audio.span import Read

HEAD = 256


class Format(NamedTuple):
    """A format has a `name` for messages, and the `mark` that its files start with, as a regular expression."""

    name: str
    mark: bytes
    demuxer: str | None = None  # FFmpeg's name for it.


# Each of the common formats has a second mark, so that damage to the first doesn't make it noise.
FORMATS = {
    "avi": Format("an AVI video", rb"RIFF....AVI\x20", "avi"),
    "webp": Format("an image", rb"RIFF....WEBP"),
    "wav": Format("wav", rb"RIF[FX] | RF64 | .{8}WAVE | .{12}fmt\x20[\x10\x12\x28]\x00\x00\x00", "wav"),
    "flac": Format("FLAC", rb"fLaC | .{4}[\x00\x80]\x00\x00\x22(?P<block>[\x01-\x12][\x00\x80])(?P=block)\x00", "flac"),
    "ogg": Format("Ogg", rb"OggS | .{28}(?:\x01vorbis|OpusHead|\x7fFLAC)", "ogg"),
    "tagged": Format("an ID3 tag", tags.ID3),
    "mpeg": Format("MP3", rb".{6}\x00{7,30}(?:Xing|Info)\x00{3}"),
    "aiff": Format("AIFF", rb"FORM....AIF[FC]", "aiff"),
    "caf": Format("CAF", rb"caff", "caf"),
    "au": Format("AU", rb"\.snd | dns\.", "au"),
    "w64": Format("Wave64", rb"riff\x2e\x91", "w64"),
    "sphere": Format("SPHERE", rb"NIST_1A", "nistsphere"),
    "rare": Format(
        "a format of libsndfile's",
        rb"""FORM....(?:8SVX|16SV) | Creative\x20Voice | \x20paf | fap\x20 | PVF1 | 2BIT | Extended\x20Instrument
        | ALawSoundFile | MATLAB\x205 | \x64\xa3[\x01-\x04]\x00.{4}(?:.\x00{3}|\x00{3}.) | .{20}samplerate
        | \xf0\x7e.\x01.{16}\xf7 | \x01\x04[\x20-\x7e]{17}""",
    ),
    "mp4": Format("MP4 (m4a)", rb".{4}(?:ftyp|styp|moov|moof|mdat|wide)", "mov"),
    "webm": Format("WebM or Matroska", rb"\x1a\x45\xdf\xa3 | .{4,40}?\x42\x82.(?:webm|matroska)", "matroska"),
    "aac": Format("AAC", rb"ADIF", "aac"),
    "ac3": Format("AC-3", rb"(?!)", "ac3"),  # It has no mark: `identify` looks for a chain of frames.
    "ts": Format("an MPEG transport stream", rb"(?:.{4})?\x47\x40[\x00\x11][\x10-\x3f].{184}(?:.{4})?\x47", "mpegts"),
    "ps": Format("an MPEG video", rb"\x00\x00\x01\xba.{8,17}\x00\x00\x01", "mpeg"),
    "flv": Format("a Flash video", rb"FLV\x01", "flv"),
    "wma": Format("WMA", rb"\x30\x26\xb2\x75\x8e\x66", "asf"),
    "amr": Format("AMR", rb"\#!AMR", "amr"),
    "wavpack": Format("WavPack", rb"wvpk", "wv"),
    "ape": Format("Monkey's Audio", rb"MAC\x20.\x0f", "ape"),
    "tta": Format("TTA", rb"TTA1", "tta"),
    "shorten": Format("Shorten", rb"ajkg", "shn"),
    "pointer": Format("a Git LFS pointer", rb"version\x20https://git-lfs"),
    "page": Format("a web page or XML", rb"<(?i:!doctype|html|\?xml)"),
    "archive": Format("a compressed file", rb"PK\x03\x04 | \x1f\x8b\x08[\x00\x08] | \x28\xb5\x2f\xfd | \xfd7zXZ"),
    "array": Format("a NumPy file", rb"\x93NUMPY"),
    "image": Format("an image", rb"\x89PNG\r\n | \xff\xd8\xff[\xe0\xe1]..(?:JFIF|Exif)"),
}
NOT_AUDIO = ("webp", "pointer", "page", "archive", "array", "image")
_MARKS = re.compile(
    b"|".join(b"(?:%s)(?P<%s>)" % (form.mark, key.encode()) for key, form in FORMATS.items()), re.VERBOSE | re.DOTALL
)


def _is_adts(read: Read, size: int) -> bool:
    """Tell whether the bytes are a chain of AAC frames."""
    position, first = 0, read(0, 3)
    for frames in range(5):
        if position >= size:
            return frames > 1
        header = read(position, 6)
        length = int.from_bytes(header[3:], "big") >> 5 & 0x1FFF
        if header[:3] != first or length < 8:
            return False
        position += length
    return True


def _is_ac3(read: Read) -> bool:
    """Tell whether an AC-3 header comes again twice, a frame apart. Frames differ by two bytes at most."""
    data = read(0, 8200)
    marks = [m.start() for m in re.finditer(rb"\x0b\x77...%s" % re.escape(data[5:7]), data, re.DOTALL)]
    return len(marks) > 2 and marks[1] >= 128 and abs(marks[2] - 2 * marks[1]) <= 2 and data[5] >> 3 in (6, 8, 16)


def identify(head: bytes, read: Read, size: int) -> str | None:
    """Return a recording's key in `FORMATS`, or None if it has no known mark. `head` is its first `HEAD` bytes."""
    if match := _MARKS.match(head):
        return match.lastgroup
    if head[8:12] == b"\x00\x02\x00\x00" and 2 * int.from_bytes(head[:4], "big") + 12 == size:
        return "rare"  # HTK.
    # The rest have no header but that of each frame. One may occur in PCM by chance. A chain of them doesn't, unless
    # the signal is constant.
    if head[:1] not in (b"\xff", b"\x0b") or head[:32] == head[2:34]:
        return None
    if mp3_frames.frame_length(head) and mp3_frames.is_chain(read, 0, size):
        return "mpeg"
    if head[:2] in (b"\xff\xf0", b"\xff\xf1", b"\xff\xf8", b"\xff\xf9") and _is_adts(read, size):
        return "aac"
    return "ac3" if head[:2] == b"\x0b\x77" and _is_ac3(read) else None


def sniff(head: bytes, read: Read, size: int) -> str:
    """Sort a recording as "wav", "flac", "ogg", "other" or "raw". `head` is its first `HEAD` bytes."""
    key = identify(head, read, size)
    return "raw" if key is None else key if key in ("wav", "flac", "ogg") else "other"
