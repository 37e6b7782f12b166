"""Where utterances lie: in a folder, a seqbin file or a tar archive."""

import bz2
import gzip
import lzma
import shutil
import tarfile
import tempfile
import zlib
from typing import IO, Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.seqbin import read_offsets
from torchdata_ext.speech.tar_headers import plain_listing, tarfile_listing
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.sharing import shared

_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"BZh": bz2, b"\xfd7z": lzma}
_COMPRESSED_NAMES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
TAR_NAMES = (".tar", *_COMPRESSED_NAMES)
_CORRUPT = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)


class Folder(NamedTuple):
    """A folder of loose files, each of whose paths is its name between `prefix` and `suffix`."""

    prefix: str
    suffix: str = ""


class Container(NamedTuple):
    """A seqbin file or an archive, whose entry K, counted from 1, spans `starts[K - 1]` to `stops[K - 1]`."""

    stamp: Stamp
    starts: Array
    stops: Array
    is_seqbin: bool
    original: str = ""
    """The user's file, if ours is a temporary copy that `pack` unpacked from it."""

    @property
    def path(self) -> str:
        """The path by which the user knows this container."""
        return self.original or self.stamp.path

    def extent(self, entry: int) -> tuple[int, int]:
        """Return an entry's offset and size."""
        start = self.starts.item(entry - 1)
        return start, self.stops.item(entry - 1) - start

    def __reduce__(self) -> tuple[Any, ...]:
        return Container, tuple(map(shared, self))


class Archive(NamedTuple):
    """An archive is an indexed tar file."""

    container: Container
    names: list[str]
    """The name of each entry, in order."""
    entries: dict[str, int]
    """The last entry of each name, which is the one that tar extracts."""
    is_whole: bool
    """Whether its files are followed by the zeros that end an archive, and by nothing else."""


def open_seqbin(path: str) -> Container:
    """Index a seqbin file."""
    stamp = dependencies.stamp(path)
    offsets = read_offsets(stamp)
    return Container(stamp, offsets[:-1], offsets[1:], True)


def needs_packing(path: str, what: str) -> DataError:
    """Make the error for a file whose audio can't be read at random."""
    remedy = "Convert it with `torchdata-ext pack SOURCE FOLDER`, and --split for one split of a folder."
    return DataError(f"{path} is {what}, which allows no seeking. {remedy}")


def scratch_file(folder: str) -> IO[bytes]:
    """Open a new file in a folder that `pack` deletes afterwards."""
    return tempfile.NamedTemporaryFile(dir=folder, delete=False)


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
            return bool(file.read(262)[257:] == b"ustar") or (module is None and path.lower().endswith(".tar"))
    except ConnectionError:
        raise
    except (*_CORRUPT, OSError):
        return False


def is_compressed(path: str) -> bool:
    return _compression(path) is not None


def _decompressed(path: str, scratch: str) -> str:
    with paths.open_binary(path) as raw, _compression(path).open(raw) as packed, scratch_file(scratch) as plain:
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
    """Index a tar archive. A compressed one is refused, unless there is a `scratch` folder to unpack it in."""
    if (compressed := is_compressed(path)) and scratch is None:
        raise DataError(f"{needs_packing(path, 'a compressed tar archive')} Or decompress it.")
    stamp = dependencies.stamp(_decompressed(path, scratch) if compressed and scratch else path)
    try:
        names, spans, end = plain_listing(stamp.path) or tarfile_listing(stamp.path)
    except tarfile.TarError as error:
        raise DataError(f"{path} is not a complete tar archive ({error}). Copy it again.") from None
    starts, stops = np.array(spans, np.int64).reshape(-1, 2).T.copy()
    container = Container(stamp, starts, stops, False, path if compressed else "")
    # tarfile takes a damaged header for the end of the archive.
    return Archive(container, names, {name: k for k, name in enumerate(names, 1)}, _only_zeros_follow(stamp, end))
