"""Showing a dataset's files side by side in memory."""

import mmap
import weakref

import numpy as np

from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.kernels.gather import Mapped
from torchdata_ext.storage.local import Stamp
from torchdata_ext.system.machine import mapping_limit
from torchdata_ext.system.memory import Mapping, MappingView, round_up

_in_process: "weakref.WeakSet[AddressSpace]" = weakref.WeakSet()


def room_for_mappings() -> int:
    """Return how many more files the process may map. Half of its limit is left to others."""
    return mapping_limit() // 2 - sum(len(space.files) for space in list(_in_process))


class AddressSpace:
    """An address space has room for all files, so that one call gathers from any of them.

    Args:
        scattered: The pieces that will be read are small, so the kernel should not read around
            them.
    """

    def __init__(self, stamps: list[Stamp], *, scattered: bool) -> None:
        sizes = np.array([round_up(stamp.size, mmap.PAGESIZE) for stamp in stamps], np.int64)
        self.files: dict[int, memoryview] = {}
        """The bytes of each file that is mapped."""
        self._mapping, self._scattered = Mapping(int(sizes.sum())), scattered
        extents = np.stack([np.cumsum(sizes) - sizes, np.zeros_like(sizes)], axis=1)
        self.mapped = Mapped(np.asarray(MappingView(self._mapping, readonly=True)), extents)
        _in_process.add(self)

    def add(self, number: int, stamp: Stamp) -> None:
        """Map the file with this number at its place."""
        file, base = stamp.open(), self.mapped.extents.item(number, 0)
        self._mapping.place_file(base, stamp.size, file.fd)
        if self._scattered:  # Otherwise each miss on a cold cache reads a megabyte.
            self._mapping.advise(base, stamp.size, mmap.MADV_RANDOM)
        self.mapped.extents[number, 1] = stamp.size
        self.files[number] = self.mapped.memory.data[base : base + stamp.size]

    def prefetch(self, files: Array, offsets: Array, size: int) -> None:
        """Have the disk start on the pages of these pieces."""
        for page in distinct((self.mapped.extents[:, 0][files] + offsets) // mmap.PAGESIZE):
            self._mapping.advise(page * mmap.PAGESIZE, mmap.PAGESIZE + size, mmap.MADV_WILLNEED)
