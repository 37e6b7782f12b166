"""The file of one stored index: a fixed head, a description in JSON, and plain arrays."""

import contextlib
import functools
import json
import os
import struct
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.storage.sharing import MappedFile
from torchdata_ext.system.memory import ALIGNMENT, round_up

if sys.platform != "win32":
    import fcntl

VERSION = 1
_MAGIC = b"torchdata_ext.index\n"
# The magic, the version, and the description's length and checksum.
_HEAD = struct.Struct("<20sIQI")
_MAPPED_FROM = 1 << 18  # A smaller entry isn't worth a descriptor.
_STEP = 1 << 30


class Unusable(Exception):
    """This error says that a file is not a whole entry of our version."""


def _bytes_of(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


@functools.cache
def quickest_crc32() -> Callable[[Any, int], int]:
    try:
        # Several times as fast as zlib's, which takes most of a second open.
        from imagecodecs import deflate_crc32
    except ImportError:  # A checkout runs with only torch, NumPy and h5py.
        return zlib.crc32
    return deflate_crc32


def _checksum(values: Array) -> int:
    crc32, data, value = quickest_crc32(), _bytes_of(values), 0
    for start in range(0, len(data), _STEP):
        value = crc32(data[start : start + _STEP], value)
    return value


class Draft:
    """A draft is an entry that is ready to be written.

    Its `description` differs if anything in it does.
    """

    def __init__(self, meta: Any, arrays: Mapping[str, Array]) -> None:
        self._arrays, table, end = arrays, {}, 0
        for name, values in arrays.items():
            assert values.dtype.kind in "biuf"
            table[name] = values.dtype.str, values.shape, end, _checksum(values)
            end += round_up(values.nbytes, ALIGNMENT)
        self.description = json.dumps(
            {"meta": meta, "arrays": table, "bytes": end}, separators=(",", ":")
        ).encode()
        self.size = round_up(_HEAD.size + len(self.description), ALIGNMENT) + end

    def pieces(self) -> Iterator[Any]:
        """Yield the file's bytes."""
        head = _HEAD.pack(_MAGIC, VERSION, len(self.description), zlib.crc32(self.description))
        arrays = [_bytes_of(values).data for values in self._arrays.values()]
        for data in (head + self.description, *arrays):
            yield data
            yield bytes(-len(data) % ALIGNMENT)


class StoredIndex:
    """This is an open stored index.

    Opening it checks the description, and `arrays` checks the rest.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "rb") as file:
            if sys.platform != "win32":
                # The lock lasts as long as the mapping. See `remove_if_unused`.
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_large = os.fstat(file.fileno()).st_size >= _MAPPED_FROM
            self._data: Any = MappedFile.of(file.fileno()) if is_large else file.read()
        magic, version, length, checksum = _HEAD.unpack(self._data[: _HEAD.size].ljust(_HEAD.size))
        if (magic, version) != (_MAGIC, VERSION) or length > len(self._data):
            raise Unusable(path)
        text = self._data[_HEAD.size : _HEAD.size + length]
        if not length or zlib.crc32(text) != checksum:
            raise Unusable(path)
        description = json.loads(text)
        self.meta, self._table = description["meta"], description["arrays"]
        self._start = round_up(_HEAD.size + length, ALIGNMENT)
        if self._start + description["bytes"] != len(self._data):
            raise Unusable(path)

    def arrays(self) -> dict[str, Array]:
        """Return the arrays, which are read-only."""
        found = {}
        for name, (dtype, shape, offset, checksum) in self._table.items():
            found[name] = np.frombuffer(
                self._data, dtype, int(np.prod(shape)), self._start + offset
            ).reshape(shape)
            if _checksum(found[name]) != checksum:
                raise Unusable(self.path)
        return found


def remove_if_unused(path: str) -> bool:
    """Delete an entry unless a process has it mapped, which on NFS would kill that process."""
    try:
        if sys.platform != "win32":
            with open(path, "r+b") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
                except OSError:
                    pass  # This file system has no locks.
        os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True
