"""Listing the files of a tar archive.

tarfile is the authority. It takes several times as long as `plain_listing` over the simple archives that shards are.
"""

import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from torchdata_ext.core.display import progress
from torchdata_ext.storage import paths

_BLOCK = tarfile.BLOCKSIZE
_AHEAD = 3 * _BLOCK  # Enough for a small pax header, its records, and the header that they are about.
_NUMBERS = re.compile(rb"([0-7]{11})[\0 ].{12}([0-7]{6})\0 ([05x])", re.DOTALL)  # Size, time, checksum and type.
_PAX_RECORD = re.compile(rb"([0-9]{1,4}) (path|[mac]time)=([^\n]*)\n")


class Listing(NamedTuple):
    """A listing has the name of each file in an archive, the bytes that it spans, and where the last one ends."""

    names: list[str]
    spans: list[tuple[int, int]]
    end: int


def _header(block: bytes) -> tuple[bytes, int, bytes] | None:
    """Return the name, size and type in a header, or None unless it is an intact one of a kind that we know."""
    if len(block) < _BLOCK or block[345] or not (match := _NUMBERS.match(block, 124)):  # A long name goes on at 345.
        return None
    # The low half of Adler-32 is 1 plus the sum of the bytes, if that is small enough. The field counts as spaces.
    total = sum(zlib.adler32(part) & 0xFFFF for part in (block[:148], block[156:400], block[400:_BLOCK])) - 3
    if total + 8 * ord(" ") != int(match[2], 8):
        return None
    return block[:100].partition(b"\0")[0], int(match[1], 8), match[3]


def _pax_path(records: bytes) -> bytes | None:
    """Return the path in pax records, which is empty if they have only times, or None if they say anything else."""
    path, position = b"", 0
    while position < len(records):
        if not (match := _PAX_RECORD.match(records, position)) or int(match[1]) != len(match[0]):
            return None
        path, position = match[3] if match[2] == b"path" else path, match.end()
    return path


def plain_listing(path: str) -> Listing | None:
    """List an archive of regular files and folders, or return None if it has anything else, or may be damaged."""
    file, names, spans, offset = paths.open_for_skipping(path), [], [], 0
    while (data := file.read_some(offset, _AHEAD))[:_BLOCK] != bytes(_BLOCK):
        header, long_name = _header(data[:_BLOCK]), b""
        if header and header[2] == b"x":
            if not 0 < header[1] <= _BLOCK or (found := _pax_path(data[_BLOCK : _BLOCK + header[1]])) is None:
                return None
            header, long_name, offset = _header(data[2 * _BLOCK :]), found, offset + 2 * _BLOCK
        if header is None or header[2] == b"x":
            return None
        (name, length, kind), offset = header, offset + _BLOCK
        if kind == b"0":
            names.append(posixpath.normpath((long_name or name).decode(errors="surrogateescape")))
            spans.append((offset, offset + length))
            offset += -(-length // _BLOCK) * _BLOCK
    return Listing(names, spans, offset)


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while (member := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep a kilobyte for each.
        yield member


def tarfile_listing(path: str) -> Listing:
    """List any archive, in which a hard link spans its target's bytes. Raise `tarfile.TarError` if it is damaged."""
    names, spans, latest = [], [], dict[str, tuple[int, int]]()
    with paths.open_binary(path) as file, tarfile.open(None, "r:", file, encoding="utf-8") as archive:
        for member in progress(_members(archive), f"Indexing {posixpath.basename(path)}", "file"):
            if member.isreg() and not member.issparse():
                spans.append((member.offset_data, member.offset_data + member.size))
            elif member.islnk() and (linked := latest.get(posixpath.normpath(member.linkname))):
                spans.append(linked)
            else:
                continue
            names.append(posixpath.normpath(member.name))
            latest[names[-1]] = spans[-1]
        return Listing(names, spans, archive.offset)
