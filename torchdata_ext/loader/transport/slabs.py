"""Reused shared memory for batches.

A slab is a segment that a worker creates and both sides map. It has one owner at a time: the worker
writes a batch into it and lends it to the training process, which gives it back when the last
view of it has died. Nobody waits for a slab: without a free one, the worker makes another.

Segments are of two kinds. Each is numbered from 1, and announced with the worker's next reply.
"""

import contextlib
import ctypes
import itertools
import os
import secrets
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from typing import Protocol

import numpy as np

from torchdata_ext.compat.multiprocessing_private import descriptor_of
from torchdata_ext.core.arrays import Array
from torchdata_ext.system import memfd
from torchdata_ext.system.memory import (
    ALIGNMENT,
    Mapping,
    MappingView,
    address_of,
    aligned_bytes,
    round_up,
)

SlabRange = tuple[int, int, int]
"""Slab, offset and size."""

_LARGE = 1 << 20  # An array this big gets its own slab, so that keeping a mask holds no images.
_MAX_OWN = 8  # Past this many slabs in a batch, arrays share: each slab costs a mapping.
_MAX_FREE = 64
_MAX_IDLE = 64  # Batches for which a free slab is kept.
_MAX_KEPT = 8
_MAX_LEASES = 8192  # Well under the kernel's limit of 65,530 mappings.
_CHEAP_TO_COPY = 1 << 20  # For a whole batch.
_KEEPING = 12  # With more of a worker's batches alive than this, the loop is collecting them.
_WINDOWS = sys.platform == "win32"


class Segments(Protocol):
    """One worker's segments. Each of the two processes has its own copy of this object."""

    fds: deque[int]
    """The descriptors that the worker must send, or that the training process has received."""

    def create(self, number: int, size: int) -> Mapping: ...

    def open(self, number: int, size: int) -> Mapping | None:
        """Return the segment, or None if it went with the worker that made it."""

    def remove_from(self, number: int) -> None:
        """Remove what a dead worker created, from `number` on, and never announced."""


class MemfdSegments:
    """Linux's nameless files, whose descriptors travel with the reply.

    They leave nothing behind.
    """

    def __init__(self) -> None:
        self.fds: deque[int] = deque()

    def create(self, number: int, size: int) -> Mapping:
        fd = memfd.create("torchdata_ext.batch")
        try:
            os.ftruncate(fd, size)
            mapping = Mapping(size, fd)
        except OSError:
            os.close(fd)
            raise
        self.fds.append(fd)
        return mapping

    def open(self, number: int, size: int) -> Mapping:
        fd = self.fds.popleft()
        try:
            return Mapping(size, fd)
        finally:
            os.close(fd)

    def remove_from(self, number: int) -> None:
        pass


class NamedSegments:
    """The standard library's shared memory, for the portable engine.

    A name lasts only until it has been opened.
    """

    def __init__(self) -> None:
        self.fds: deque[int] = deque()
        self._prefix = f"tdx_{os.getpid():x}_{secrets.token_hex(4)}_"  # macOS allows 30 characters.
        if sys.platform != "win32":
            # Workers must share our tracker, which removes the names if both of us are killed.
            resource_tracker.ensure_running()

    def create(self, number: int, size: int) -> Mapping:
        return _mapped(SharedMemory(f"{self._prefix}{number}", create=True, size=size), size)

    def open(self, number: int, size: int) -> Mapping | None:
        try:
            memory = SharedMemory(f"{self._prefix}{number}")
        except FileNotFoundError:
            return None
        memory.unlink()
        return _mapped(memory, size)

    def remove_from(self, number: int) -> None:
        # The last may have been left empty, which can't be mapped.
        with contextlib.suppress(OSError, ValueError):
            for one in itertools.count(number):
                if self.open(one, 1) is None:
                    return


class _HeldMapping(Mapping):
    """A mapping that `SharedMemory` made, and closes when it is collected."""

    def __init__(self, memory: SharedMemory, size: int) -> None:
        assert memory.buf is not None
        self._memory, self.size = memory, size
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory.buf))

    def __del__(self) -> None:
        pass


def _mapped(memory: SharedMemory, size: int) -> Mapping:
    if _WINDOWS:
        return _HeldMapping(memory, size)
    # Its own mapping keeps two descriptors open, and macOS allows a process only 256.
    with contextlib.closing(memory):
        return Mapping(size, descriptor_of(memory))


@dataclass(slots=True)
class _Slab:
    """One segment, as the worker that owns it sees it."""

    number: int
    mapping: Mapping
    used: int = 0
    last_batch: int = 0
    view: "weakref.ref[MappingView] | None" = None

    def is_viewed(self) -> bool:
        return self.view is not None and self.view() is not None


@dataclass(slots=True)
class Handover:
    """What the training process must be told with a batch."""

    places: list[SlabRange]
    created: list[tuple[int, int]]  # Number and size.
    dropped: list[int]


_NO_SLABS = Handover([], [], [])


def _file_size_limit() -> int:
    """Return `ulimit -f`, which a slab's headroom must not pass where its batch doesn't."""
    if sys.platform != "win32":
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit != resource.RLIM_INFINITY:
            return limit
    return sys.maxsize


class SlabWriter:
    """A worker's slabs."""

    def __init__(self, segments: Segments) -> None:
        self._segments, self._largest = segments, _file_size_limit()
        self._unannounced: list[tuple[int, int]] = []
        self._free: list[_Slab] = []
        self._lent: dict[int, _Slab] = {}
        self._writing: list[tuple[_Slab, Array]] = []
        self._shared: tuple[_Slab, Array] | None = None
        self._dropped: list[int] = []
        self._created = self._batches = self._kept = 0
        self._pid = os.getpid()

    def allocate(self, nbytes: int) -> Array:
        """Return memory for an array that the user's code will see."""
        if self._kept > _MAX_KEPT or os.getpid() != self._pid:
            # User code holds on to what it returns, and each slab it keeps is lost to us.
            return aligned_bytes(nbytes)
        return self._allocate(nbytes)

    def _allocate(self, nbytes: int) -> Array:
        if nbytes >= _LARGE and len(self._writing) < _MAX_OWN:
            slab, memory = self._open(nbytes)
        else:
            if self._shared is None or self._shared[0].used + nbytes > self._shared[0].mapping.size:
                room = _LARGE if self._shared is None else 2 * self._shared[0].mapping.size
                self._shared = self._open(max(nbytes, min(room, self._largest)))
            slab, memory = self._shared
        start = slab.used
        slab.used = round_up(start + nbytes, ALIGNMENT)
        return memory[start : start + nbytes]

    def _open(self, nbytes: int) -> tuple[_Slab, Array]:
        # The latest to come back is the likeliest to be in cache.
        for position in range(len(self._free) - 1, -1, -1):
            if nbytes <= self._free[position].mapping.size <= 4 * nbytes:
                slab = self._free.pop(position)
                break
        else:
            slab = self._create(nbytes)
        view = MappingView(slab.mapping)
        slab.used, slab.view = 0, weakref.ref(view)
        self._writing.append((slab, np.asarray(view)))
        return self._writing[-1]

    def _create(self, nbytes: int) -> _Slab:
        # Headroom for varying shapes is free, since untouched pages take no memory.
        size = max(nbytes, min(1 << (nbytes - 1).bit_length(), self._largest))
        mapping = self._segments.create(self._created + 1, size)
        self._created += 1
        self._unannounced.append((self._created, size))
        return _Slab(self._created, mapping)

    def _find(self, data: Array) -> SlabRange | None:
        address = address_of(data)
        for slab, _ in self._writing:
            if 0 <= address - slab.mapping.address < slab.mapping.size:
                return slab.number, address - slab.mapping.address, data.nbytes
        return None

    def place(self, data: Array) -> SlabRange:
        """Return where these bytes are in this batch's slabs, after any copy that it takes."""
        found = self._find(data)
        if found is None:
            copy = self._allocate(data.nbytes)
            copy[:] = data
            found = self._find(copy)
        assert found is not None
        return found

    def finish(self, places: list[SlabRange]) -> Handover:
        """End the batch. The caller has dropped its own references to it."""
        if not self._writing and not self._free and not self._dropped:
            return _NO_SLABS
        slabs = self._close()
        kept = {slab.number: slab for slab in slabs if slab.is_viewed()}
        if kept:
            # A dataset cached part of the batch. That memory is now its own, and we send a copy.
            self._kept += 1
            for position, (number, offset, size) in enumerate(places):
                if number in kept:
                    memory = np.asarray(MappingView(kept[number].mapping))
                    places[position] = self.place(memory[offset : offset + size])
            slabs += self._close()
        handover = Handover(places, self._unannounced, self._dropped)
        needed = {place[0] for place in places}
        self._batches += 1
        for slab in slabs:
            if slab.number in kept:
                self._dropped.append(slab.number)
            elif slab.number not in needed:
                self._release(slab)
            else:
                self._lent[slab.number] = slab
        free = self._free
        while free and (len(free) > _MAX_FREE or self._batches - free[0].last_batch > _MAX_IDLE):
            self._dropped.append(free.pop(0).number)
        self._unannounced, self._dropped = [], []
        return handover

    def _close(self) -> list[_Slab]:
        slabs = [slab for slab, _ in self._writing]
        self._writing, self._shared = [], None
        return slabs

    def _release(self, slab: _Slab) -> None:
        slab.last_batch = self._batches
        self._free.append(slab)

    def take_back(self, numbers: Sequence[int]) -> None:
        """Free lent slabs. A negative number is one that must not be written again."""
        for number in numbers:
            slab = self._lent.pop(abs(number))
            if number > 0:
                self._release(slab)
            else:
                self._dropped.append(slab.number)


class _Lease(MappingView):
    """The root of one batch's arrays in a slab.

    When the last of them goes, the slab is due back to its worker.
    """

    forks = 0
    alive: "set[int]" = set()  # noqa: RUF012

    def __init__(self, mapping: Mapping, number: int, returned: deque[int]) -> None:
        super().__init__(mapping)
        self._number, self._returned, self._forks_at_start = number, returned, self.forks
        self.alive.add(id(self))

    def __del__(self) -> None:
        # A child forked during the lease may still be reading the batch.
        self._returned.append(self._number if self._forks_at_start == self.forks else -self._number)
        self.alive.discard(id(self))


def _count_fork() -> None:
    _Lease.forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class SlabReader:
    """One worker's slabs, in the training process.

    A lease keeps its mapping alive after this is gone.
    """

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._mappings: dict[int, Mapping] = {}
        # The bytes of each slab that have ever held an array, and so take memory.
        self._touched: dict[int, int] = {}
        self._lent: dict[int, int] = {}  # The batch that each slab is lent to.
        self._returned: deque[int] = deque()  # Leases end on any thread.
        self._announced = self._batches = 0

    def update(self, created: list[tuple[int, int]], dropped: list[int]) -> None:
        for number, size in created:
            mapping = self._segments.open(number, size)
            if mapping:
                self._mappings[number], self._touched[number] = mapping, 0
            self._announced = number
        for number in dropped:
            if number in self._mappings:
                del self._mappings[number], self._touched[number]

    def borrow(self, places: list[SlabRange]) -> list[Array]:
        """Return a batch's arrays. `EOFError` means that its memory went with the worker."""
        self._batches += 1
        leases: dict[int, Array] = {}
        for number, offset, size in places:
            if number not in leases:
                if number not in self._mappings:
                    raise EOFError
                leases[number] = np.asarray(_Lease(self._mappings[number], number, self._returned))
                self._lent[number] = self._batches
            self._touched[number] = max(self._touched[number], offset + size)
        arrays = [leases[number][offset : offset + size] for number, offset, size in places]
        if len(_Lease.alive) > _MAX_LEASES:
            return [array.copy() for array in arrays]
        # Keeping a batch's labels must not keep the images that share their slab, or once filled
        # it.
        wasteful = [
            (size, n)
            for n, (number, _, size) in enumerate(places)
            if 1.4 * size < self._touched[number]
        ]
        budget = sys.maxsize if wasteful and self._is_keeping() else _CHEAP_TO_COPY
        for size, n in sorted(wasteful):
            budget -= size
            if budget < 0:
                break
            arrays[n] = arrays[n].copy()
        return arrays

    def _is_keeping(self) -> bool:
        """Tell whether the loop is collecting its batches."""
        if len(self._lent) <= _KEEPING:
            return False
        return len(self._lent) > 32 * _KEEPING or len(set(self._lent.values())) > _KEEPING

    def returned(self) -> list[int]:
        if not self._returned:
            return []
        returned = [self._returned.popleft() for _ in range(len(self._returned))]
        for number in returned:
            del self._lent[abs(number)]
        return returned

    def close(self, *, worker_ended: bool) -> None:
        self.update([], list(self._mappings))
        if worker_ended:
            self._segments.remove_from(self._announced + 1)
