"""The files of one dataset, and the fastest way to gather bytes from them."""

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.kernels import extension, gather
from torchdata_ext.storage import dependencies
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.mapped import AddressSpace
from torchdata_ext.storage.open_files import OpenFileCheck, OpenFiles
from torchdata_ext.storage.remote.batches import RemoteFiles
from torchdata_ext.storage.remote.objects import RemoteStamp
from torchdata_ext.storage.source import ByteSource
from torchdata_ext.system.machine import memory_limit
from torchdata_ext.system.threads import run_all

if sys.platform == "linux":
    import resource

_SMALL = 16 * 1024  # A system call costs more than copying fewer bytes than this.
_MAX_MAPPED = 10_000
_COLD_BATCHES = 4
_THREADED_BATCH, _THREADED_READ = 4 << 20, 64 << 10

_Read = tuple[int, int, int, int]
"""A file, an offset in it, and where those bytes start and stop in the batch."""


class FileSet:
    """A file set numbers a dataset's files, checks that they stay as they were, and gathers rows
    from them.
    """

    def __init__(self, *, use_mmap: bool) -> None:
        self.stamps: list[Stamp] = []
        self.needs: dict[int, set[int]] = {}
        """The other files that a file's data draws on, which are checked along with it."""
        self.use_mmap = use_mmap and sys.platform == "linux"
        self._numbers: dict[str | Stamp, int] = {}
        self._open = OpenFiles()
        self.remote, self.is_remote = RemoteFiles(), False
        """What fetches the files that are remote objects, and whether there are any."""
        self._remote_bytes = 0
        self._spaces: dict[bool, AddressSpace] = {}
        """By whether it is for small pieces."""
        self._can_map = self.use_mmap
        self._cold, self._blocks = _COLD_BATCHES * (sys.platform == "linux"), -1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_spaces": {}}

    def add(self, file: str | Stamp) -> int:
        """Return a file's number. One that is given by its path is stamped the first time."""
        if file not in self._numbers:
            self.stamps.append(stamp := dependencies.stamp(file) if isinstance(file, str) else file)
            self._numbers[file] = len(self.stamps) - 1
            if isinstance(stamp, RemoteStamp):
                self.add_remote_bytes(stamp.size)
        return self._numbers[file]

    def add_remote_bytes(self, nbytes: int) -> None:
        """Note that the dataset has so much more in remote objects, which need not be among the
        numbered files.
        """
        self.is_remote, self._can_map, self._remote_bytes = True, False, self._remote_bytes + nbytes
        self.remote.may_map = self.use_mmap and self._remote_bytes <= memory_limit() // 4

    def add_all(self, other: "FileSet") -> Array:
        """Take in another set's files, as they were when it stamped them, and return their numbers
        here.
        """
        numbers = [self.add(stamp) for stamp in other.stamps]
        for file, needed in other.needs.items():
            self.needs.setdefault(numbers[file], set()).update(numbers[one] for one in needed)
        return np.array(numbers, np.int64)

    @property
    def must_check_first(self) -> bool:
        """Whether reading a truncated file could kill the process.

        The kernels survive it, and their twins don't.
        """
        return self._can_map and extension.level is None

    @property
    def can_map_all(self) -> bool:
        return self._can_map and len(self.stamps) <= _MAX_MAPPED

    def check(self, files: list[int]) -> None:
        """Raise `DataError` if one of these files has changed.

        Only a check after reading vouches for what was read.
        """
        if self.needs:
            files = [*files, *{other for file in files for other in self.needs.get(file, ())}]
        stamps = list(map(self.stamps.__getitem__, files))
        if self.is_remote:  # Every read of a remote object checks its version.
            stamps = [stamp for stamp in stamps if not isinstance(stamp, RemoteStamp)]
        self._open.check(stamps)

    def watch(self, files: list[int]) -> OpenFileCheck | None:
        """Return a quicker way to `check` the same files again and again, if there is one."""
        needed = {other for file in files for other in (file, *self.needs.get(file, ()))}
        return None if self.is_remote else self._open.watch([self.stamps[file] for file in needed])

    def distinct(self, files: Array) -> list[int]:
        return (
            np.bincount(files).nonzero()[0].tolist() if len(self.stamps) <= 64 else distinct(files)
        )

    def source(self, file: int) -> ByteSource:
        stamp = self.stamps[file]
        return (
            self.remote.source(stamp) if isinstance(stamp, RemoteStamp) else self._open.get(stamp)
        )

    def note_batch(self) -> None:
        """Note, once for each batch, whether the process has been to the disk since the last."""
        if self.is_remote:
            self.remote.begin()
        elif sys.platform == "linux":
            usage = resource.getrusage(resource.RUSAGE_SELF)
            blocks = usage.ru_inblock + usage.ru_majflt
            self._cold = _COLD_BATCHES if blocks != self._blocks else max(self._cold - 1, 0)
            self._blocks = blocks

    def is_cold(self) -> bool:
        """Return whether recent batches went to the disk, so that asking ahead is worth its system
        calls.
        """
        return self._cold > 0 or self.is_remote

    def prefetch(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        """Have the disk or the server work on all of these at once.

        Each is a file, an offset and a size.
        """
        remote: dict[RemoteStamp, list[tuple[int, int]]] = {}
        for file, offset, size in ranges:
            if isinstance(stamp := self.stamps[file], RemoteStamp):
                remote.setdefault(stamp, []).append((offset, size))
            else:
                self._open.get(stamp).expect(offset, size)
        for stamp, own in remote.items():
            self.remote.source(stamp).expect_all(own)

    def gather(self, files: Array, offsets: Array, out: Array, total: int) -> None:
        """Fill each row of `out`, a matrix of bytes, from its own file and offset, out of `total`
        bytes like them.
        """
        size = out.shape[1]
        # On a cold cache, one large read beats the many faults that the same bytes would take.
        space = self.space_for(size, total) if size < _SMALL or not self._cold else None
        if space is None or not (
            len(space.files) == len(self.stamps) or self._map(space, self.distinct(files))
        ):
            return self._read_pieces(files, offsets, out)
        if self._cold:
            space.prefetch(files, offsets, size)
        try:
            gather.pieces(space.mapped, files, offsets, out)
        except EOFError:
            self.check(self.distinct(files))
            self._read_pieces(files, offsets, out)  # A failing disk gives its own error this way.

    def lend(
        self, total: int, file: int, offset: int, size: int, kernel: Callable[[memoryview], None]
    ) -> bool:
        """Run a compiled loop on a range of a mapped file.

        Return False if the caller must read the range instead.
        """
        space = None if self._cold else self.space_for(_SMALL, total)
        if space is None or not (file in space.files or self._map(space, [file])):
            return False
        try:
            kernel(space.files[file][offset : offset + size])
        except EOFError:
            return False
        finally:
            # The rest of a truncated file's last page reads as zeros.
            if self.needs or not self._open.is_unchanged(self.stamps[file]):
                self.check([file])
        return True

    def space_for(self, size: int, total: int) -> AddressSpace | None:
        """Return where to map files for pieces of that size, out of `total` bytes, or None if they
        are to be read.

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
        missing = [file for file in files if file not in space.files]
        if sum(len(one.files) for one in self._spaces.values()) + len(missing) > _MAX_MAPPED:
            return False
        try:
            for file in missing:
                space.add(file, self.stamps[file])
        except OSError:
            # No address space, or a file system that can't map. Reading reports any other trouble.
            self._can_map, self._spaces = False, {}
        return self._can_map

    def _read_pieces(self, files: Array, offsets: Array, out: Array) -> None:
        size, flat = out.shape[1], out.reshape(-1).data
        places: Sequence[int] = range(0, out.nbytes + 1, size)
        if size < _SMALL:  # Neighbours in one read.
            firsts = np.flatnonzero(
                np.append(True, (np.diff(offsets) != size) | (np.diff(files) != 0))
            )
            files, offsets, places = (
                files[firsts],
                offsets[firsts],
                [*(firsts * size).tolist(), out.nbytes],
            )
        # File by file, since there may be more files than descriptors.
        reads = sorted(zip(files.tolist(), offsets.tolist(), places, places[1:], strict=False))
        if self.is_remote:
            reads = self._fetch_remote(reads, flat)
        if not reads:
            return
        if len(reads) > 1 and self.is_cold():
            self.prefetch((file, offset, stop - start) for file, offset, start, stop in reads)

        def read(first: int) -> None:
            for file, some in itertools.groupby(
                reads[first : first + step], operator.itemgetter(0)
            ):
                self.source(file).read_ranges(
                    [(offset, flat[start:stop]) for _, offset, start, stop in some]
                )

        threaded = out.nbytes >= _THREADED_BATCH and out.nbytes // len(reads) >= _THREADED_READ
        step = max(1, len(reads) // 8) if threaded else len(reads)
        run_all(read, range(0, len(reads), step))

    def _fetch_remote(self, reads: list[_Read], flat: memoryview) -> list[_Read]:
        """Carry out together the reads that are of remote objects, and return the others."""
        remote, local = [], list[_Read]()
        for file, some in itertools.groupby(reads, operator.itemgetter(0)):
            if isinstance(stamp := self.stamps[file], RemoteStamp):
                remote.append(
                    (stamp, [(offset, flat[start:stop]) for _, offset, start, stop in some])
                )
            else:
                local += some
        self.remote.gather(remote)
        return local
