"""Where utterances lie: in a folder, a seqbin file or a tar archive.

tarfile is the authority for listing an archive. It takes several times as long as `plain_listing`
over the simple archives that shards are.
"""

import bz2
import glob
import gzip
import lzma
import os
import platform
import posixpath
import re
import shutil
import sys
import tarfile
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.seqbin import read_offsets
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.local import Stamp

_BLOCK = tarfile.BLOCKSIZE
# Enough for a small pax header, its records, and the header that they are about.
_AHEAD = 3 * _BLOCK
# Size, time, checksum and type.
_NUMBERS = re.compile(rb"([0-7]{11})[\0 ].{12}([0-7]{6})\0 ([05x])", re.DOTALL)
_PAX_RECORD = re.compile(rb"([0-9]{1,4}) (path|[mac]time)=([^\n]*)\n")

_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"BZh": bz2, b"\xfd7z": lzma}
_COMPRESSED_NAMES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
TAR_NAMES = (".tar", *_COMPRESSED_NAMES)
_CORRUPT = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)


class Listing(NamedTuple):
    """A listing has the name and the span of each file in an archive, and where the last ends."""

    names: list[str]
    spans: list[tuple[int, int]]
    end: int


def _header(block: bytes) -> tuple[bytes, int, bytes] | None:
    """Return a header's name, size and type, or None if it is damaged or of an unknown kind."""
    # A long name goes on at 345.
    match = _NUMBERS.match(block, 124)
    # A long name goes on at 345.
    if len(block) < _BLOCK or block[345] or not match:
        return None
    # The low half of Adler-32 is 1 plus the sum of the bytes, if that is small enough.
    parts = block[:148], block[156:400], block[400:_BLOCK]
    total = sum((zlib.adler32(part) & 0xFFFF) - 1 for part in parts)
    if total + 8 * ord(" ") != int(match[2], 8):  # The checksum's own field counts as spaces.
        return None
    return block[:100].partition(b"\0")[0], int(match[1], 8), match[3]


def _pax_path(records: bytes) -> bytes | None:
    """Return the path in pax records: empty if they have only times, None if anything else."""
    path, position = b"", 0
    while position < len(records):
        match = _PAX_RECORD.match(records, position)
        if not match or int(match[1]) != len(match[0]):
            return None
        path = match[3] if match[2] == b"path" else path
        position = match.end()
    return path


def plain_listing(path: str) -> Listing | None:
    """List an archive of files and folders. Return None if it has more, or may be damaged."""
    file, names, spans, offset = paths.open_for_skipping(path), [], [], 0
    while (data := file.read_some(offset, _AHEAD))[:_BLOCK] != bytes(_BLOCK):
        header, long_name = _header(data[:_BLOCK]), b""
        if header and header[2] == b"x":
            records = data[_BLOCK : _BLOCK + header[1]]
            found = _pax_path(records) if 0 < header[1] <= _BLOCK else None
            if found is None:
                return None
            header, long_name = _header(data[2 * _BLOCK :]), found
            offset += 2 * _BLOCK
        if header is None or header[2] == b"x":
            return None
        name, length, kind = header
        offset += _BLOCK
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
    """List any archive, in which a hard link spans its target's bytes.

    Raise `tarfile.TarError` if it is damaged.
    """
    names, spans, latest = [], [], dict[str, tuple[int, int]]()
    with (
        paths.open_binary(path) as file,
        tarfile.open(None, "r:", file, encoding="utf-8") as archive,
    ):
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


class Folder(NamedTuple):
    """A folder of loose files, each of whose paths is its name between `prefix` and `suffix`."""

    prefix: str
    suffix: str = ""


class ContainerFile(NamedTuple):
    """This is a seqbin file, an archive or an Arrow file, as an index keeps it."""

    stamp: Stamp
    is_seqbin: bool = False
    original: str = ""
    """The user's file, if ours is a temporary copy of its audio."""

    @property
    def path(self) -> str:
        """The path by which the user knows this container."""
        return self.original or self.stamp.path


@dataclass(eq=False)
class AudioContainer:
    """This is a file whose entry K, counted from 1, spans `starts[K - 1]` to `stops[K - 1]`."""

    file: ContainerFile
    starts: Array
    stops: Array

    @property
    def path(self) -> str:
        return self.file.path


class Archive(NamedTuple):
    """An archive is an indexed tar file."""

    container: AudioContainer
    names: list[str]
    """The name of each entry, in order."""
    entries: dict[str, int]
    """The last entry of each name, which is the one that tar extracts."""
    is_whole: bool
    """Whether its files are followed by the zeros that end an archive, and by nothing else."""


def open_seqbin(path: str) -> AudioContainer:
    """Index a seqbin file."""
    stamp = dependencies.stamp(path)
    offsets = read_offsets(stamp)
    return AudioContainer(ContainerFile(stamp, is_seqbin=True), offsets[:-1], offsets[1:])


def needs_packing(path: str, what: str) -> DataError:
    """Make the error for a file whose audio can't be read at random."""
    remedy = (
        "Convert it with `torchdata-ext pack SOURCE FOLDER`, and --split for one split of a folder."
    )
    return DataError(f"{path} is {what}, which allows no seeking. {remedy}")


def scratch_file(folder: str) -> IO[bytes]:
    """Open a new file in a folder that `pack` deletes afterwards."""
    return tempfile.NamedTemporaryFile(dir=folder, delete=False)


class TemporaryFiles:
    """These files are deleted with this object, or when the process that made them ends.

    Workers only borrow them, whether they were forked or got a pickle. Those of a process that was
    killed are deleted by the next that makes any.
    """

    def __init__(self) -> None:
        self._folder: str | None = None

    def open(self) -> IO[bytes]:
        """Open a new file for writing."""
        if self._folder is None:
            # A lock on a folder isn't seen by other machines that share it.
            prefix = f"torchdata_ext-{zlib.crc32(os.fsencode(platform.node())):08x}-"
            _remove_abandoned(prefix)
            self._folder = tempfile.mkdtemp(prefix=prefix)
            lock = _locked_descriptor(self._folder)
            weakref.finalize(self, _remove_own, self._folder, os.getpid(), lock)
        return scratch_file(self._folder)

    def __deepcopy__(self, memo: object) -> "TemporaryFiles":
        return self


def _locked_descriptor(folder: str) -> int | None:
    """Lock a folder until the result is closed. Return None if it is taken or can't be locked."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def _remove_abandoned(prefix: str) -> None:
    # A folder that has no file yet may be about to be locked.
    pattern = os.path.join(glob.escape(tempfile.gettempdir()), f"{prefix}*", "*")
    for folder in set(map(os.path.dirname, glob.glob(pattern))):
        lock = _locked_descriptor(folder)
        if lock is not None:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)


def _remove_own(folder: str, owner: int, lock: int | None) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        if lock is not None:
            os.close(lock)


def _compression(path: str) -> Any:
    """Return the module that decompresses a file, or None if it isn't compressed."""
    with paths.open_binary(path) as file:
        head = file.read(tarfile.BLOCKSIZE)
    return None if head[257:262] == b"ustar" else _COMPRESSED.get(head[:3])


def is_tar(path: str) -> bool:
    """Return whether a file is a tar archive, which may be compressed."""
    module = _compression(path)
    if module is not None and path.lower().endswith(_COMPRESSED_NAMES):
        return True  # Even if it is too damaged to show that.
    try:
        with paths.open_binary(path) as raw, raw if module is None else module.open(raw) as file:
            return bool(file.read(262)[257:] == b"ustar") or (
                module is None and path.lower().endswith(".tar")
            )
    except ConnectionError:
        raise
    except (*_CORRUPT, OSError):
        return False


def is_compressed(path: str) -> bool:
    return _compression(path) is not None


def _decompressed(path: str, scratch: str) -> str:
    with (
        paths.open_binary(path) as raw,
        _compression(path).open(raw) as packed,
        scratch_file(scratch) as plain,
    ):
        try:
            shutil.copyfileobj(packed, plain, 1 << 20)
        except (*_CORRUPT, OSError) as error:
            if getattr(error, "errno", None) or isinstance(
                error, ConnectionError
            ):  # bz2 reports damage as a bare OSError.
                raise
            raise DataError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
    return plain.name


def _only_zeros_follow(stamp: Stamp, offset: int) -> bool:
    rest = stamp.open().read(offset, max(0, min(stamp.size - offset, 1 << 20)))
    return len(rest) >= tarfile.BLOCKSIZE and not rest.strip(b"\0")


def open_tar(path: str, scratch: str | None = None) -> Archive:
    """Index a tar archive.

    A compressed one is refused, unless there is a `scratch` folder to unpack it in.
    """
    if not is_compressed(path):
        file = ContainerFile(dependencies.stamp(path))
    elif scratch is not None:
        file = ContainerFile(dependencies.stamp(_decompressed(path, scratch)), original=path)
    else:
        raise DataError(f"{needs_packing(path, 'a compressed tar archive')} Or decompress it.")
    try:
        names, spans, end = plain_listing(file.stamp.path) or tarfile_listing(file.stamp.path)
    except tarfile.TarError as error:
        raise DataError(f"{path} is not a complete tar archive ({error}). Copy it again.") from None
    starts, stops = np.array(spans, np.int64).reshape(-1, 2).T.copy()
    return Archive(
        container=AudioContainer(file, starts, stops),
        names=names,
        entries={name: entry for entry, name in enumerate(names, 1)},
        # tarfile takes a damaged header for the end of the archive.
        is_whole=_only_zeros_follow(file.stamp, end),
    )
