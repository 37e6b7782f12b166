"""The files of one dataset, and the fastest way to get bytes from them, wherever they are."""

import itertools
import operator
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.kernels import extension, gather
from torchdata_ext.kernels.gather import Mapped
from torchdata_ext.storage import dependencies
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.mapped import AddressSpace, room_for_mappings
from torchdata_ext.storage.open_files import OpenFiles
from torchdata_ext.storage.remote.batches import RemoteFiles
from torchdata_ext.storage.remote.objects import RemoteStamp
from torchdata_ext.storage.source import ByteSource
from torchdata_ext.system.machine import mapping_limit, memory_limit
from torchdata_ext.system.threads import run_all

if sys.platform == "linux":
    import resource

_SMALL = 16 * 1024  # A system call costs more than copying fewer bytes than this.
_REMOTE_BLOCK = 256 * 1024  # A request for fewer bytes takes about as long.
_COLD_BATCHES = 4
_LOOK_SECONDS = 1e-3  # Batches that come sooner than this haven't waited long for a disk.
_THREADED_BATCH, _THREADED_READ = 4 << 20, 64 << 10
_HAS_PREADV = hasattr(os, "preadv")
_FILE = operator.itemgetter(0)

_Read = tuple[int, int, int, int]
"""A file, an offset in it, and where those bytes start and stop in the batch."""


class FileHolder(Protocol):
    """A holder keeps some of a set's files open or mapped, apart from the set itself."""

    def close(self) -> None:
        """Let go of them, until they are next needed."""


class _FileHolders:
    """This is a weak set of holders, to which one thread may add while another closes them."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[FileHolder, None] = weakref.WeakKeyDictionary()

    def add(self, holder: FileHolder) -> None:
        self._known[holder] = None

    def close(self) -> None:
        for reference in self._known.keyrefs():  # Unlike iterating, this copies in one step.
            holder = reference()
            if holder is not None:
                holder.close()


class FileSet:
    """A file set numbers a dataset's files, reads them, and checks that they stay as they were.

    A batch begins with `note_batch` and ends with `check`. In between, it can `gather` pieces of
    one size, `read_into` one array, or `prefetch` any ranges and then read them from each `source`.
    Compiled loops work on the files in place, through `mapped` and `lend`.

    Where an argument is called `total`, it is the size of all the data that is read in that way,
    which decides whether to map it.
    """

    def __init__(self, *, use_mmap: bool) -> None:
        self.stamps: list[Stamp] = []
        self.needs: dict[int, set[int]] = {}
        """The other files that a file's data draws on, which are checked along with it.

        They are all known before the first check.
        """
        self.use_mmap = use_mmap and sys.platform == "linux"
        self.remote = RemoteFiles()
        """What fetches the files that are remote objects."""
        self.is_remote = False
        """Whether there are any of those."""
        self._remote_bytes = 0
        self._numbers: dict[str | Stamp, int] = {}
        self._open = OpenFiles()
        self._last_checked: tuple[list[int], list[Stamp]] = [], []
        """One batch mostly has the files of the one before."""
        self._spaces: dict[bool, AddressSpace] = {}
        """By whether it is for small pieces."""
        self._can_map = self.use_mmap
        self._cold = _COLD_BATCHES if sys.platform == "linux" else 0
        """For how many more batches the page cache counts as cold."""
        self._disk_reads, self._next_look = -1, 0.0
        self.holders = _FileHolders()
        """What is closed along with this set."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_spaces": {}, "holders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, holders=_FileHolders())

    def close(self) -> None:
        """Let go of every file, until it is next read.

        That only drops references, so nothing closes under a thread that is reading.
        """
        self._open, self._spaces = OpenFiles(), {}
        self.holders.close()

    # Numbering

    def add(self, file: str | Stamp) -> int:
        """Return a file's number. One that is given by its path is stamped the first time."""
        if file not in self._numbers:
            stamp = dependencies.stamp(file) if isinstance(file, str) else file
            self._numbers[file] = len(self.stamps)
            self.stamps.append(stamp)
            if isinstance(stamp, RemoteStamp):
                self.add_remote_bytes(stamp.size)
        return self._numbers[file]

    def add_remote_bytes(self, nbytes: int) -> None:
        """Note that the dataset has so much more in remote objects, numbered or not."""
        self.is_remote, self._can_map = True, False
        self._remote_bytes += nbytes
        self.remote.may_map = self.use_mmap and self._remote_bytes <= memory_limit() // 4

    def add_all(self, other: "FileSet") -> Array:
        """Take in another set's files, as it stamped them, and return their numbers here."""
        numbers = [self.add(stamp) for stamp in other.stamps]
        for file, needed in other.needs.items():
            self.needs.setdefault(numbers[file], set()).update(numbers[one] for one in needed)
        return np.array(numbers, np.int64)

    def distinct(self, files: Array) -> list[int]:
        """Return each of these numbers once."""
        if len(self.stamps) == 1 and len(files):
            return [0]
        if len(self.stamps) <= 64:
            return np.bincount(files).nonzero()[0].tolist()
        return distinct(files)

    # Before and after a batch

    def note_batch(self) -> None:
        """Note, once for each batch, whether the process has been to the disk since the last."""
        if self.is_remote:
            self.remote.begin()
        elif sys.platform == "linux" and (self._cold or time.monotonic() > self._next_look):
            self._next_look = time.monotonic() + _LOOK_SECONDS
            usage = resource.getrusage(resource.RUSAGE_SELF)
            disk_reads = usage.ru_inblock + usage.ru_majflt
            if disk_reads != self._disk_reads:
                self._cold, self._disk_reads = _COLD_BATCHES, disk_reads
            elif self._cold:
                self._cold -= 1

    def is_cold(self) -> bool:
        """Return whether recent batches had to wait for a disk or a server."""
        return self._cold > 0 or self.is_remote

    def check(self, files: list[int]) -> None:
        """Raise `DataError` if one of these files has changed.

        Only a check after reading vouches for what was read.
        """
        last, stamps = self._last_checked
        if files != last:
            stamps = self._stamps_behind(files)
            self._last_checked = files, stamps
        self._open.check(stamps)

    def _stamps_behind(self, files: list[int]) -> list[Stamp]:
        """Return the stamps to check for these files, and for those that they draw on."""
        if self.needs:
            files = [*files, *{other for file in files for other in self.needs.get(file, ())}]
        stamps = list(map(self.stamps.__getitem__, files))
        if self.is_remote:  # Every read of a remote object checks its version.
            return [stamp for stamp in stamps if not isinstance(stamp, RemoteStamp)]
        return stamps

    # Reading

    def rows_per_block(self, row_bytes: int) -> int:
        """Return how many such rows to read and keep together, or 0 if one is cheap to read."""
        if self.is_remote and 0 < row_bytes < _SMALL:
            return _REMOTE_BLOCK // row_bytes
        return 0

    def source(self, file: int) -> ByteSource:
        """Return the open file."""
        stamp = self.stamps[file]
        if self.is_remote and isinstance(stamp, RemoteStamp):
            return self.remote.source(stamp)
        return self._open.get(stamp)

    def prefetch(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        """Have the disk or the server work on all these at once: each a file, offset and size.

        While the files are in memory this does nothing, and leaves `ranges` unread.
        """
        if not self.is_cold():
            return
        # File by file, since there may be more files than descriptors.
        ordered = sorted(ranges)
        if len(ordered) < 2:
            return
        for file, own in itertools.groupby(ordered, _FILE):
            stamp = self.stamps[file]
            if isinstance(stamp, RemoteStamp):
                self.remote.source(stamp).expect_all([one[1:] for one in own])
            else:
                opened = self._open.get(stamp)
                for _, offset, size in own:
                    opened.expect(offset, size)

    def read_into(self, file: int, offset: int, out: Any) -> None:
        """Fill a small contiguous array from one place in a file."""
        if _HAS_PREADV and not self.is_remote:
            # Making a view of the bytes costs half as much as reading them does.
            opened = self._open.get(self.stamps[file])
            if os.preadv(opened.fd, (out,), offset) == out.nbytes:
                return
        self.source(file).read_ranges([(offset, out.reshape(-1).view(np.uint8).data)])

    def gather(self, files: Array, offsets: Array, out: Array, total: int) -> None:
        """Fill each row of `out`, a matrix of bytes, from its own file and offset."""
        size = out.shape[1]
        # On a cold cache, one large read beats the many faults that the same bytes would take.
        suits_mapping = size < _SMALL or not self._cold
        space = self._space_with(files, size, total) if suits_mapping else None
        if space is not None:
            if self._cold:
                space.prefetch(files, offsets, size)
            try:
                gather.pieces(space.mapped, files, offsets, out)
                return
            except EOFError:
                # Otherwise the disk is failing, and gives its own error below.
                self.check(self.distinct(files))
        self._read_pieces(files, offsets, out)

    def _read_pieces(self, files: Array, offsets: Array, out: Array) -> None:
        reads, flat = _reads_for(files, offsets, out), out.reshape(-1).data
        if self.is_remote:
            reads = self._fetch_remote(reads, flat)
        if not reads:
            return
        self.prefetch((file, offset, stop - start) for file, offset, start, stop in reads)
        is_threaded = out.nbytes >= _THREADED_BATCH and out.nbytes // len(reads) >= _THREADED_READ
        step = max(1, len(reads) // 8) if is_threaded else len(reads)

        def read(first: int) -> None:
            for file, own in itertools.groupby(reads[first : first + step], _FILE):
                self.source(file).read_ranges(_ranges(own, flat))

        run_all(read, range(0, len(reads), step))

    def _fetch_remote(self, reads: list[_Read], flat: memoryview) -> list[_Read]:
        """Carry out together the reads that are of remote objects, and return the others."""
        remote, local = [], list[_Read]()
        for file, own in itertools.groupby(reads, _FILE):
            stamp = self.stamps[file]
            if isinstance(stamp, RemoteStamp):
                remote.append((stamp, _ranges(own, flat)))
            else:
                local += own
        self.remote.gather(remote)
        return local

    # Mapping

    def mapped(self, files: Array | None, size: int, total: int) -> Mapped | None:
        """Return memory that shows these files, or None if pieces of that size are to be read.

        With None for `files`, it shows each file from the time that `gather` first needs it. The
        caller may keep that, and is to read from it only through a kernel, and unless `is_cold`.
        """
        space = None
        if files is None and len(self.stamps) <= mapping_limit() // 2:
            space = self._space(size, total)
        elif files is not None and not self._cold:
            space = self._space_with(files, size, total)
        return None if space is None else space.mapped

    def lend(
        self, total: int, file: int, offset: int, size: int, kernel: Callable[[memoryview], None]
    ) -> bool:
        """Run a compiled loop on a range of a mapped file, or return False if it must be read.

        The rest of a truncated file's last page reads as zeros, which only `check` notices.
        """
        space = None if self._cold else self._space(_SMALL, total)
        if space is None or not (file in space.files or self._map(space, [file])):
            return False
        try:
            kernel(space.files[file][offset : offset + size])
        except EOFError:
            self.check([file])  # Otherwise the disk is failing, and reading gives its own error.
            return False
        return True

    def _space_with(self, files: Array, size: int, total: int) -> AddressSpace | None:
        """Return a space in which these files are mapped and safe to read, if there can be one."""
        space = self._space(size, total)
        if space is None:
            return None
        if extension.level is None:
            # Reading a truncated file kills the process, unless a kernel does it.
            self.check(self.distinct(files))
        has_all = len(space.files) == len(self.stamps)
        if has_all or self._map(space, self.distinct(files)):
            return space
        return None

    def _space(self, size: int, total: int) -> AddressSpace | None:
        """Return where to map files for pieces of that size, or None if they are to be read.

        Mapped pages count as resident and need page tables, so data that can't stay in memory is
        never mapped. Large pieces gain less by it, so they may take only a quarter of the memory.
        """
        small = size < _SMALL
        if not self._can_map or not (small or extension.level is not None):
            return None
        if total > memory_limit() // (1 if small else 4):
            return None
        if small not in self._spaces:
            try:
                self._spaces[small] = AddressSpace(self.stamps, scattered=small)
            except OSError:
                self._can_map = False
        return self._spaces.get(small)

    def _map(self, space: AddressSpace, files: list[int]) -> bool:
        """Map those of the files that aren't yet, and return whether that could be done."""
        missing = [file for file in files if file not in space.files]
        if missing and len(missing) > room_for_mappings():
            return False
        try:
            for file in missing:
                space.add(file, self.stamps[file])
        except OSError:
            # No address space, or a file system that can't map. Reading reports any other trouble.
            self._can_map, self._spaces = False, {}
        return self._can_map


def _reads_for(files: Array, offsets: Array, out: Array) -> list[_Read]:
    """Return the reads that fill each row of `out`. Small neighbours share one."""
    size = out.shape[1]
    edges: Sequence[int] = range(0, out.nbytes + 1, size)
    if size < _SMALL:
        is_apart = (np.diff(offsets) != size) | (np.diff(files) != 0)
        firsts = np.flatnonzero(np.append(True, is_apart))
        files, offsets = files[firsts], offsets[firsts]
        edges = [*(firsts * size).tolist(), out.nbytes]
    # File by file, since there may be more files than descriptors.
    return sorted(zip(files.tolist(), offsets.tolist(), edges, edges[1:], strict=False))


def _ranges(reads: Iterable[_Read], flat: memoryview) -> list[tuple[int, memoryview]]:
    return [(offset, flat[start:stop]) for _, offset, start, stop in reads]
