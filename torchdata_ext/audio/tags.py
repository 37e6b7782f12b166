"""Stepping over ID3 and APE tags, which taggers put around audio of any format."""

import re

from torchdata_ext.audio.recording import ReadBytes

ID3 = rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}"
_ID3 = re.compile(ID3, re.DOTALL)
_ID3_FRAME = re.compile(rb"(?!RIF[FX]|RF64|FORM|NIST)[A-Z][A-Z0-9]{3}.{6}", re.DOTALL)
# An APE tag has a footer of this size, and may have a header like it.
_ID3V1_SIZE, _APE_FRAME = 128, 32


def _size(stored: bytes, bits: int) -> int:
    """Return a size as ID3 stores it: big-endian, with so many bits in each byte."""
    return sum(byte << bits * k for k, byte in enumerate(reversed(stored)))


def _length(start: bytes) -> int:
    """Return the size of the tag that begins with these 32 bytes, or 0 if none does."""
    if _ID3.match(start):
        has_footer = start[3] == 4 and start[5] & 0x10
        return (20 if has_footer else 10) + _size(start[6:10], bits=7)
    if start[:8] == b"APETAGEX" and len(start) == _APE_FRAME:
        is_header = start[23] & 0x20
        return _APE_FRAME + (int.from_bytes(start[12:16], "little") if is_header else 0)
    return _ID3V1_SIZE if start[:3] == b"TAG" else 0


def skip(read: ReadBytes, position: int) -> int:
    """Return the offset after any tags at `position`.

    It lies past the end if the last tag is cut short.
    """
    while True:
        start = read(position, _APE_FRAME)
        length = _length(start)
        if not length:
            return position
        position += length
        if start[:3] == b"ID3" and not any(start[6:10]):
            position = _after_frames(read, position, version=start[3])


def _after_frames(read: ReadBytes, position: int, version: int) -> int:
    """Return the end of an ID3 tag whose size is 0.

    ffmpeg leaves it so when it writes a cover picture to a pipe.
    """
    first = position
    bits = 7 if version == 4 else 8
    while _ID3_FRAME.match(header := read(position, 10)):
        position += 10 + _size(header[4:8], bits)
    padding = read(position, 4096) if position > first else b""
    return position + len(padding) - len(padding.lstrip(b"\0"))


def skip_with_padding(read: ReadBytes, position: int) -> int:
    """Return the offset after any tags and zeros at `position`."""
    while True:
        position = skip(read, position)
        piece = read(position, 4096)
        if piece[:1] != b"\0":
            return position
        position += len(piece) - len(piece.lstrip(b"\0"))


def end_of_audio(read: ReadBytes, size: int) -> int:
    """Return the offset at which the tags at the end of a recording start."""
    if size >= _ID3V1_SIZE and read(size - _ID3V1_SIZE, 3) == b"TAG":
        size -= _ID3V1_SIZE
    footer = read(size - _APE_FRAME, _APE_FRAME) if size >= _APE_FRAME else b""
    if footer[:8] == b"APETAGEX":
        has_header = footer[23] & 0x80
        size -= int.from_bytes(footer[12:16], "little") + (_APE_FRAME if has_header else 0)
    return max(size, 0)
