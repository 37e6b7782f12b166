"""Fetching all the ranges of a batch at once, in few requests and with little waste."""

import bisect
import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.storage.remote.objects import RemoteFile, RemoteStamp
from torchdata_ext.storage.remote.threads import (
    RequestThreads,
    map_in_threads,
    results,
    shared_pool,
)
from torchdata_ext.system.per_process import PerProcess

_FREE_GAP = 1024  # A request's headers take about as many bytes.
_GAP_SHARE = 32  # A wider gap is fetched only if the range after it is this many times as large.
_LARGEST = 4 << 20  # Beyond this, parallel requests are faster than one.
_MOST_AHEAD = 1 << 30  # What a batch may hold that it has not asked for yet.


def merged(ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int, range]]:
    """Group rising pairs of offset and size. Return each group's start, stop and positions."""
    groups: list[tuple[int, int, range]] = []
    for position, (offset, size) in enumerate(ranges):
        if groups:
            start, stop, members = groups[-1]
            is_near = offset - stop <= max(_FREE_GAP, size // _GAP_SHARE)
            if offset + size <= stop or (is_near and offset + size - start <= _LARGEST):
                groups[-1] = start, max(stop, offset + size), range(members.start, position + 1)
                continue
        groups.append((offset, offset + size, range(position, position + 1)))
    return groups


class _FetchedRange(NamedTuple):
    """This is a range that was fetched ahead, or is on its way."""

    start: int
    stop: int
    data: Future[memoryview]


class _Prefetched:
    """This holds what one thread has fetched ahead for its batch, in order for each object."""

    def __init__(self) -> None:
        self.pieces: dict[bytes, list[_FetchedRange]] = {}
        self.nbytes = 0

    def add(self, key: bytes, piece: _FetchedRange) -> None:
        bisect.insort(self.pieces.setdefault(key, []), piece, key=lambda one: one[:2])
        self.nbytes += piece.stop - piece.start

    def find(self, key: bytes, offset: int, size: int) -> _FetchedRange | None:
        pieces = self.pieces.get(key, ())
        after = bisect.bisect_right(pieces, offset, key=lambda one: one.start)
        # A header that was read first may lie within a longer piece, so the nearest is not always
        # the one.
        for piece in reversed(pieces[max(0, after - 8) : after]):
            if offset + size <= piece.stop:
                return piece
        return None


_rehearsed: contextvars.ContextVar[_Prefetched | None] = contextvars.ContextVar(
    "rehearsed", default=None
)


class RemoteFiles:
    """These are one dataset's remote objects, with what was fetched ahead for its batches."""

    def __init__(self) -> None:
        self.may_map = False
        """Whether copies in the data cache may be mapped."""
        self._batches = PerProcess[dict[int, _Prefetched]](dict)
        """By thread."""
        self._pool: RequestThreads | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}

    def pool(self) -> RequestThreads:
        """Return the threads for requests, and keep them for the next batch."""
        self._pool = pool = shared_pool()
        return pool

    def begin(self) -> None:
        """Drop what this thread fetched for its last batch, and what threads that ended did."""
        others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        batches = self._batches.get()
        for thread in set(batches) - others:
            batches.pop(thread, None)

    def batch(self) -> _Prefetched:
        return _rehearsed.get() or self._batches.get().setdefault(
            threading.get_ident(), _Prefetched()
        )

    def ahead(self, key: bytes, offset: int, size: int) -> _FetchedRange | None:
        """Return the piece that has these bytes.

        It may be another thread's, since chunks are decoded on several.
        """
        for batch in list(self._batches.get().values()):
            piece = batch.find(key, offset, size)
            if piece is not None:
                return piece
        return None

    def source(self, stamp: RemoteStamp) -> "BatchFile":
        return BatchFile(stamp, self)

    def rehearse(self, read: Callable[[Any], object], items: Sequence[Any]) -> None:
        """Run chains of dependent reads side by side, and keep the bytes for the real reads."""

        def attempt(item: Any) -> None:
            # The real read meets it again, and can name the sample.
            with contextlib.suppress(Exception):
                read(item)

        token = _rehearsed.set(self.batch())
        try:
            list(map_in_threads(attempt, items))
        finally:
            _rehearsed.reset(token)

    def gather(self, reads: Iterable[tuple[RemoteStamp, list[tuple[int, memoryview]]]]) -> None:
        """Fill each object's buffers, which come in the rising order of their offsets."""
        futures = [future for stamp, ranges in reads for future in self.source(stamp).start(ranges)]
        results(futures)


class BatchFile(RemoteFile):
    """This is a remote object as a `ByteSource` that fetches ranges together and ahead of time."""

    def __init__(self, stamp: RemoteStamp, files: RemoteFiles) -> None:
        super().__init__(stamp, is_mapped=files.may_map)
        self._files = files

    def view(self, offset: int, size: int) -> memoryview | None:
        """Return a range without copying it, if it was fetched ahead or is in a mapped copy."""
        piece = self._files.ahead(self.stamp.key, offset, size)
        if piece is not None:
            return piece.data.result()[offset - piece.start : offset - piece.start + size]
        copy = self.cached(offset, size) if self._is_mapped else None
        return None if copy is None else copy.view(offset, size)

    def lend(self, offset: int, size: int, kernel: Callable[[memoryview], None]) -> bool:
        """Run a compiled loop on a range that is here already.

        Return False if the caller must read it instead.
        """
        view = self.view(offset, size)
        if view is not None:
            kernel(view)
        return view is not None

    def expect(self, offset: int, size: int) -> None:
        self.expect_all([(offset, size)])

    def expect_all(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Start fetching these ranges, each an offset and a size."""
        key, ahead = self.stamp.key, self._files.ahead
        wanted = sorted(
            {one for one in ranges if one[1] > 0 and not (self.cached(*one) or ahead(key, *one))}
        )
        for start, stop, _ in merged(wanted):
            batch = self._files.batch()
            if batch.nbytes + stop - start <= _MOST_AHEAD:
                data = self._files.pool().submit(self._fetched, start, stop)
                batch.add(key, _FetchedRange(start, stop, data))

    def _fetched(self, start: int, stop: int) -> memoryview:
        data = np.empty(stop - start, np.uint8).data
        self.fetch(start, data)
        return data

    def read(self, offset: int, size: int) -> bytes:
        if size and (view := self.view(offset, size)) is not None:
            return view.tobytes()
        data = super().read(offset, size)
        batch = _rehearsed.get()
        if batch is not None and batch.nbytes <= _MOST_AHEAD:
            done = Future[memoryview]()
            done.set_result(memoryview(data))
            batch.add(self.stamp.key, _FetchedRange(offset, offset + size, done))
        return data

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        results(self.start(sorted(ranges, key=lambda one: one[0])))

    def start(self, ranges: list[tuple[int, memoryview]]) -> list[Future[None]]:
        """Fill the buffers whose bytes are here already, and start requests for the rest."""
        absent: list[tuple[int, memoryview]] = []
        for offset, buffer in ranges:
            if not len(buffer):
                continue
            copy = self.cached(offset, len(buffer))
            if copy is not None:
                copy.read_into(offset, buffer)
            elif (view := self.view(offset, len(buffer))) is not None:
                buffer[:] = view
            else:
                absent += [
                    (offset + k, buffer[k : k + _LARGEST]) for k in range(0, len(buffer), _LARGEST)
                ]
        absent.sort(key=lambda one: one[0])
        groups = merged([(offset, len(buffer)) for offset, buffer in absent])
        return [
            self._files.pool().submit(self._fill, start, stop, absent[some.start : some.stop])
            for start, stop, some in groups
        ]

    def _fill(self, start: int, stop: int, ranges: list[tuple[int, memoryview]]) -> None:
        if len(ranges) == 1:
            return self.fetch(*ranges[0])
        data = self._fetched(start, stop)
        for offset, buffer in ranges:
            buffer[:] = data[offset - start : offset - start + len(buffer)]
