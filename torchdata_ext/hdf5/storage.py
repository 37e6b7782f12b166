"""The files of one dataset, and the fastest way to gather bytes from them."""

import mmap
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import h5py
import numpy as np

from torchdata_ext.core.files import Cache, OpenFile, OpenFiles, Stamp
from torchdata_ext.core.memory import Array, Mapping, View, round_up
from torchdata_ext.core.once import Once
from torchdata_ext.core.threads import run_all
from torchdata_ext.hdf5.opening import open_dataset, open_file

if sys.platform == "linux":
    import resource

_MAPPED_BELOW = 16 * 1024  # Larger pieces are read, which adds no resident memory and can't raise SIGBUS.
_MAX_MAPPED = 10_000
_COLD_BATCHES = 4
_THREADED_BATCH, _THREADED_READ = 4 << 20, 64 << 10


def distinct(numbers: Array) -> list[int]:
    """Faster than `np.unique` on a batch."""
    return list(set(numbers.tolist()))


class _AddressSpace:
    """All files side by side, so that one fancy index gathers a batch from any of them."""

    def __init__(self, stamps: list[Stamp]) -> None:
        sizes = np.array([round_up(stamp.size, mmap.PAGESIZE) for stamp in stamps], np.int64)
        self.bases = np.cumsum(sizes) - sizes
        self.mapped: set[int] = set()
        self._mapping = Mapping(int(sizes.sum()))
        self._bytes = np.asarray(View(self._mapping, readonly=True))
        self._pieces: dict[int, Array] = {}

    def add(self, number: int, stamp: Stamp) -> None:
        file = OpenFile(stamp.path)
        stamp.check(file)
        self._mapping.place_file(int(self.bases[number]), stamp.size, file.fd)
        # Otherwise each miss on a cold cache reads a megabyte.
        self._mapping.advise(int(self.bases[number]), stamp.size, mmap.MADV_RANDOM)
        self.mapped.add(number)

    def prefetch(self, addresses: Array, size: int) -> None:
        for page in distinct(addresses // mmap.PAGESIZE):
            self._mapping.advise(page * mmap.PAGESIZE, mmap.PAGESIZE + size, mmap.MADV_WILLNEED)

    def pieces(self, size: int) -> Array:
        """Item k is the `size` bytes at address k."""
        if size not in self._pieces:
            self._pieces[size] = np.ndarray(len(self._bytes) - size + 1, f"V{size}", self._bytes, strides=(1,))
        return self._pieces[size]


class Storage:
    def __init__(self, *, locking: bool | None, use_mmap: bool) -> None:
        self.locking = locking
        self.stamps: list[Stamp] = []
        self.needs: dict[int, set[int]] = {}
        """Other files that a file's datasets draw on."""
        self._numbers: dict[str, int] = {}
        self._use_mmap = use_mmap and sys.platform == "linux"
        self._descriptors = OpenFiles()
        self.once = Once()
        self.let_go()
        self._space: _AddressSpace | None = None
        self._cold, self._blocks = 0, -1

    def let_go(self) -> None:
        """Of h5py's handles, which lock their files."""
        self._h5_files: Cache[h5py.File] = Cache(16)
        self._h5_datasets: Cache[h5py.Dataset] = Cache(32)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_space": None}

    def add(self, path: str) -> int:
        if path not in self._numbers:
            self.stamps.append(Stamp.of(path))
            self._numbers[path] = len(self.stamps) - 1
        return self._numbers[path]

    def check(self, files: list[int]) -> None:
        """Begins a batch. Offsets hold only in an unchanged file, and h5py reads zeros from a truncated one."""
        if sys.platform == "linux":
            self._note_disk_reads()
        for file in files:
            self.stamps[file].check()
            for other in self.needs.get(file, ()):
                self.stamps[other].check()

    def descriptor(self, file: int) -> OpenFile:
        return self._descriptors.get(self.stamps[file])

    def h5_dataset(self, file: int, name: str) -> h5py.Dataset:
        path = self.stamps[file].path

        def open_it() -> h5py.Dataset:
            handle = self._h5_files.get(file, lambda: open_file(path, self.locking))
            return h5py.Dataset(open_dataset(handle, name, path), readonly=True)

        return self._h5_datasets.get((file, name), open_it)

    def _note_disk_reads(self) -> None:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        blocks = usage.ru_inblock + usage.ru_majflt
        self._cold = _COLD_BATCHES if blocks != self._blocks else max(self._cold - 1, 0)
        self._blocks = blocks

    def is_cold(self) -> bool:
        """Whether recent batches went to the disk, so that asking ahead is worth its system calls."""
        return self._cold > 0

    def prefetch(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        """Have the disk work on all of these at once. Each is a file, an offset and a size."""
        for file, offset, size in ranges:
            os.posix_fadvise(self.descriptor(file).fd, offset, size, os.POSIX_FADV_WILLNEED)

    def gather(self, files: Array, touched: list[int], offsets: Array, out: Array) -> None:
        """Fill each row of `out`, a matrix of bytes. `touched` lists the distinct `files`."""
        size = out.shape[1]
        space = self._mapped(touched) if size < _MAPPED_BELOW else None
        if space is not None:
            addresses = space.bases[files] + offsets
            if self.is_cold():
                space.prefetch(addresses, size)
            pieces = space.pieces(size)
            out.view(pieces.dtype)[:, 0] = pieces[addresses]
            return
        self._read_pieces(files, offsets, out)

    def _read_pieces(self, files: Array, offsets: Array, out: Array) -> None:
        size, flat = out.shape[1], out.reshape(-1).data
        places: Sequence[int] = range(0, out.nbytes + 1, size)
        if size < _MAPPED_BELOW:  # Neighbours in one read.
            firsts = np.flatnonzero(np.append(True, (np.diff(offsets) != size) | (np.diff(files) != 0)))
            files, offsets, places = files[firsts], offsets[firsts], [*(firsts * size).tolist(), out.nbytes]
        # File by file, since there may be more files than descriptors.
        reads = sorted(zip(files.tolist(), offsets.tolist(), places, places[1:], strict=False))
        if len(reads) > 1 and self.is_cold():
            self.prefetch((file, offset, stop - start) for file, offset, start, stop in reads)

        def read(first: int) -> None:
            current, handle = -1, None
            for file, offset, start, stop in reads[first : first + step]:
                if handle is None or file != current:
                    current, handle = file, self.descriptor(file)
                handle.read_into(flat[start:stop], offset)

        threaded = out.nbytes >= _THREADED_BATCH and out.nbytes // len(reads) >= _THREADED_READ
        step = max(1, len(reads) // 8) if threaded else len(reads)
        run_all(read, range(0, len(reads), step))

    def _mapped(self, files: list[int]) -> _AddressSpace | None:
        if not self._use_mmap:
            return None
        space = self._space
        if space is not None and space.mapped.issuperset(files):
            return space
        try:
            space = self._space = space or _AddressSpace(self.stamps)
            missing = set(files) - space.mapped
            if len(space.mapped) + len(missing) > _MAX_MAPPED:
                return None
            for file in missing:
                space.add(file, self.stamps[file])
        except OSError:
            # No address space, or a file system that can't map. Reading reports any other trouble.
            self._use_mmap, self._space = False, None
            return None
        return space
