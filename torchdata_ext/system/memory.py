"""Raw memory: aligned arrays, and mappings that hold no descriptor.

Python's `mmap` keeps a descriptor open for each map, so these call libc's.
"""

import ctypes
import functools
import mmap
import os
from collections import deque
from collections.abc import Callable

import numpy as np

from torchdata_ext.core.arrays import Array

ALIGNMENT = 64
_LARGE = 1 << 19
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def address_of(array: Array) -> int:
    return array.__array_interface__["data"][0]


def aligned_bytes(nbytes: int) -> Array:
    """Return uninitialised bytes.

    A large block starts on a cache line, where large copies run fastest.
    """
    if nbytes < _LARGE:
        return np.empty(nbytes, np.uint8)
    padded = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -address_of(padded) % ALIGNMENT
    return padded[start : start + nbytes]


class _Loan:
    """A loan is the base of every array over a recycled block, and returns it after the last."""

    def __init__(self, block: Array, free: deque[Array]) -> None:
        self._block, self._free = block, free
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        self._free.append(self._block)


class Recycler:
    """A recycler gives one thread large buffers again once nothing refers to them any more.

    Fresh memory costs more to fault in than to fill.
    """

    def __init__(self, make: Callable[[int], Array] = aligned_bytes, keep: int = 4) -> None:
        self._make, self._free = make, deque[Array](maxlen=keep)

    def allocate(self, nbytes: int) -> Array:
        if nbytes < _LARGE:
            return np.empty(nbytes, np.uint8)
        for _ in range(len(self._free)):
            block = self._free.pop()
            if nbytes <= len(block) <= 2 * nbytes:
                break
            self._free.appendleft(block)
        else:
            # Room for the next batch to be a little larger.
            block = self._make(nbytes + nbytes // 4)
        return np.asarray(_Loan(block, self._free))[:nbytes]


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, length, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = pointer
    library.mmap.argtypes = [pointer, length, number, number, number, ctypes.c_int64]
    library.munmap.argtypes = [pointer, length]
    library.madvise.argtypes = [pointer, length, number]
    return library


def _map(address: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    result = libc().mmap(address, size, protection, flags, fd, 0)
    if result == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"{os.strerror(code)} while mapping {size:,} bytes")
    return result


class Mapping:
    """A mapping is a range of address space, which is unmapped when its last reference goes."""

    address = 0

    def __init__(self, size: int, fd: int | None = None) -> None:
        """Map `fd` shared and writable, or with no `fd` only reserve the addresses."""
        self.size = size
        self._unmap = libc().munmap  # Module globals may be gone when __del__ runs.
        if fd is None:
            self.address = _map(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        else:
            self.address = _map(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd)

    def place_file(self, offset: int, size: int, fd: int) -> None:
        """Show a file, read-only, in a reserved range."""
        _map(self.address + offset, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd)

    def advise(self, offset: int, size: int, advice: int) -> None:
        libc().madvise(self.address + offset, size, advice)

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)


class MappingView:
    """A view is the base of every array and tensor over a mapping, and lives as long as they do.

    `np.asarray(view)` gives the bytes.
    """

    def __init__(self, mapping: Mapping, *, readonly: bool = False) -> None:
        self.mapping = mapping
        self.__array_interface__ = {
            "shape": (mapping.size,),
            "typestr": "|u1",
            "data": (mapping.address, readonly),
            "version": 3,
        }
