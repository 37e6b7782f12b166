"""The seqbin container: a table of offsets, then the entries. docs/formats.md gives the layout."""

import contextlib
import errno
import operator
import os
import secrets
import shutil
import struct
import tempfile
from collections.abc import Sequence
from typing import Any, Self, overload

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.storage import paths
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.open_files import OpenFiles
from torchdata_ext.storage.remote.urls import is_url

_HEADER = struct.Struct("<iii")  # Version, entries, bytes per offset.
_VERSION = 1
# Offsets that are checked at a time, so that a wrong count is refused before its table is in
# memory.
_PIECE = 1 << 20
# More entries than this must be large enough on average to be utterances. A shard of 2 GB has some
# tens of thousands.
MAX_TINY_ENTRIES, _TINY = 5_000_000, 64


def _are_too_many(count: int, size: int) -> bool:
    return count > MAX_TINY_ENTRIES and size < _TINY * count


def read_offsets(stamp: Stamp) -> Array:
    """Return a seqbin file's table.

    Entry k, counted from 0, spans `offsets[k]` to `offsets[k + 1]`.
    """

    def refuse(problem: str) -> DataError:
        return DataError(
            f"{stamp.path} is not a complete seqbin file: {problem}. Copy or pack it again."
        )

    file = stamp.open()
    if stamp.size < _HEADER.size:
        raise refuse(f"it has {stamp.size} bytes, and the header alone takes {_HEADER.size}")
    _, count, width = _HEADER.unpack(file.read(0, _HEADER.size))
    if width not in (4, 8):
        raise refuse(f"byte 8 gives offsets of {width} bytes, where 4 or 8 belongs")
    table_end = _HEADER.size + width * (count + 1)
    if count < 0 or table_end > stamp.size:
        raise refuse(f"byte 4 gives {count:,} entries, which its {stamp.size:,} bytes can't hold")
    if _are_too_many(count, stamp.size - table_end):
        raise refuse(
            f"byte 4 gives {count:,} entries, and over {MAX_TINY_ENTRIES:,} must average {_TINY} "
            "bytes"
        )
    pieces, last = [], table_end
    for done in range(0, count + 1, _PIECE):
        data = file.read(_HEADER.size + width * done, width * min(_PIECE, count + 1 - done))
        piece = np.frombuffer(data, f"<i{width}").astype(np.int64)
        wrong = np.flatnonzero(piece < np.append(last, piece[:-1]))
        if wrong.size:
            raise refuse(
                f"offset {done + wrong[0]} of its table is {piece[wrong[0]]:,}, which points "
                "backwards"
            )
        pieces.append(piece)
        last = piece[-1]
    offsets = np.concatenate(pieces)
    if offsets[-1] > stamp.size:
        first = max(1, np.searchsorted(offsets, stamp.size, side="right"))
        raise refuse(f"it ends at byte {stamp.size:,}, inside utterance {first} of {count:,}")
    return offsets


class SeqbinReader(Sequence[bytes]):
    """A reader gives the entries of a seqbin file as `bytes`, counted from 0.

    It can be pickled, forked and shared by threads.

    Args:
        path: The seqbin file's path or URL.
    """

    def __init__(self, path: PathLike) -> None:
        with paths.opening():
            self._stamp = paths.stamp_of(paths.absolute(paths.name_of(path)))
        self._offsets = read_offsets(self._stamp)
        self._files = OpenFiles()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(
                f"Index {index} is out of range: {self._stamp.path} has {len(self)} entries."
            )
        start, stop = self._offsets[index % len(self) :][:2].tolist()
        self._stamp.check()
        file = self._stamp.open() if is_url(self._stamp.path) else self._files.get(self._stamp)
        return file.read(start, stop - start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files = OpenFiles()

    def __repr__(self) -> str:
        return f"<SeqbinReader: {len(self):,} entries in {self._stamp.path!r}>"


class SeqbinWriter:
    """A writer makes a seqbin file, which appears whole when its `with` block ends without error.

    Args:
        path: Where to put the file. Its folder must exist.
        offset_bytes: The width of an offset. The original reader knows only 4, which holds under 2
            GiB. 8 has no limit.
        overwrite: Replace a file that is already there.
    """

    def __init__(self, path: PathLike, *, offset_bytes: int = 4, overwrite: bool = False) -> None:
        if offset_bytes not in (4, 8):
            raise ValueError(f"offset_bytes must be 4 or 8, not {offset_bytes!r}.")
        self._path = os.path.join(os.getcwd(), path)
        self._width, self._overwrite = offset_bytes, overwrite
        self._refuse_to_overwrite()
        folder = os.path.dirname(self._path)
        if not os.path.isdir(folder):
            raise FileNotFoundError(errno.ENOENT, "No such folder", folder)
        # The table comes first and its size is known last, so entries wait in a nameless file.
        self._entries = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._ends = [0]

    def _refuse_to_overwrite(self) -> None:
        if not self._overwrite and os.path.lexists(self._path):
            raise FileExistsError(
                errno.EEXIST, "File exists; pass overwrite=True to replace it", self._path
            )

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, data: Any) -> int:
        """Append an audio file's bytes, or raw PCM. Return K, as in `NAME.seqbin_K`."""
        view = memoryview(data)
        size = _HEADER.size + self._width * (len(self._ends) + 1) + self._ends[-1] + view.nbytes
        if self._width == 4 and size >= 2**31:
            raise ValueError(
                f"{self._path} would reach 2 GiB. Start another file, or pass offset_bytes=8."
            )
        if _are_too_many(len(self._ends), self._ends[-1] + view.nbytes):
            raise ValueError(
                f"{self._path} would have over {MAX_TINY_ENTRIES:,} tiny entries. Start another "
                "file."
            )
        try:
            self._entries.write(view if view.c_contiguous else view.tobytes())
        except OSError:
            self._discard()  # Part of the entry may be there, and would shift all that follow.
            raise
        self._ends.append(self._ends[-1] + view.nbytes)
        return len(self)

    def _discard(self) -> None:
        with contextlib.suppress(OSError):
            self._entries.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *exception: object) -> None:
        folder, name = os.path.split(self._path)
        partial = os.path.join(folder, f".{name}.{secrets.token_hex(4)}.part")
        try:
            if error_type is None:
                self._write(partial)
                self._refuse_to_overwrite()
                os.replace(partial, self._path)
        finally:
            self._discard()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)

    def _write(self, path: str) -> None:
        offsets = np.array(self._ends, np.int64) + _HEADER.size + self._width * len(self._ends)
        with open(path, "xb") as file:
            file.write(_HEADER.pack(_VERSION, len(self), self._width))
            file.write(offsets.astype(f"<i{self._width}").tobytes())
            self._entries.seek(0)
            shutil.copyfileobj(self._entries, file, 1 << 20)
            file.flush()
            os.fsync(file.fileno())
