"""Reading compressed chunks: decoded on threads, and cached when they hold several rows."""

import itertools
import math
import os
import threading
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.core.memory import Array
from torchdata_ext.core.threads import run_all
from torchdata_ext.hdf5 import filters
from torchdata_ext.hdf5.chunk_index import UNWRITTEN, ChunkIndex
from torchdata_ext.hdf5.layout import Layout
from torchdata_ext.hdf5.opening import reading
from torchdata_ext.hdf5.parts import Parts, Reader

_THREADED_CHUNK = 16 * 1024  # Smaller chunks decode faster than the GIL changes hands.


class _Band(NamedTuple):
    number: int
    source: int
    first_row: int
    out: Array


class _BandCache:
    """Decoded bands in one array, so that a single `take` makes a batch of them."""

    def __init__(self, layout: Layout, band_rows: int, bands: int, limit: int) -> None:
        count = max(1, min(bands, limit // (band_rows * layout.row_bytes)))
        self.slots = np.empty((count, band_rows, *layout.row_shape), layout.element.dtype)
        self.rows = self.slots.reshape(count * band_rows, *layout.row_shape)
        self.slot_of = np.full(bands, -1, np.int64)
        self.band_in = np.full(count, -1, np.int64)
        self.used_at = np.zeros(count, np.int64)
        self.clock = 0
        self.lock = threading.Lock()
        self.pid = os.getpid()

    def evict(self, count: int) -> Array:
        slots = np.argsort(self.used_at, kind="stable")[:count]
        old = self.band_in[slots]
        self.slot_of[old[old >= 0]] = self.band_in[slots] = -1
        return slots


class CompressedReader(Reader):
    def __init__(self, parts: Parts, layout: Layout, cache_bytes: int) -> None:
        super().__init__(parts, layout)
        assert layout.chunks is not None
        self.index = ChunkIndex(parts, layout)
        self._chunks = layout.chunks
        self._chunk_bytes = math.prod(layout.chunks) * layout.element.dtype.itemsize
        steps = zip(layout.row_shape, layout.chunks[1:], strict=True)
        self._cells = list(
            itertools.product(*([slice(k, k + step) for k in range(0, size, step)] for size, step in steps))
        )
        self._cache_bytes = cache_bytes
        self._cache: _BandCache | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": None}

    def read(self, sources: Array, rows: Array, touched: list[int], out: Array) -> None:
        bands, within = self.index.locate(sources, rows)
        if self.index.band_rows == 1:
            places = enumerate(zip(bands.tolist(), sources.tolist(), rows.tolist(), strict=True))
            self._decode([_Band(*place, out[position : position + 1]) for position, place in places])
            return
        cache = self._cache
        if cache is None or cache.pid != os.getpid():
            cache = _BandCache(self.layout, self.index.band_rows, len(self.index.offsets), self._cache_bytes)
            self._cache = cache
        with cache.lock:
            cache.clock += 1
            slots = cache.slot_of[bands]
            if slots.min() >= 0:
                cache.used_at[slots] = cache.clock
                np.take(cache.rows, slots * self.index.band_rows + within, axis=0, out=out, mode="clip")
            else:
                self._read_with_misses(cache, sources, rows, bands, within, out)

    def _read_with_misses(
        self, cache: _BandCache, sources: Array, rows: Array, bands: Array, within: Array, out: Array
    ) -> None:
        """In waves, since a batch may need more bands than the cache holds."""
        waiting = np.arange(len(bands))
        while True:
            slots = cache.slot_of[bands[waiting]]
            ready, slots, waiting = waiting[slots >= 0], slots[slots >= 0], waiting[slots < 0]
            cache.used_at[slots] = cache.clock
            out[ready] = cache.slots[slots, within[ready]]
            if not len(waiting):
                return
            numbers, firsts = (found[: len(cache.slots)] for found in np.unique(bands[waiting], return_index=True))
            examples, slots = waiting[firsts], cache.evict(len(numbers))
            places = zip(numbers.tolist(), sources[examples].tolist(), (rows - within)[examples].tolist(), strict=True)
            self._decode([_Band(*place, cache.slots[slot]) for place, slot in zip(places, slots, strict=True)])
            cache.slot_of[numbers], cache.band_in[slots] = slots, numbers

    def _decode(self, bands: list[_Band]) -> None:
        index, storage = self.index, self.parts.storage
        bands.sort(key=lambda band: band.number)  # File by file, as there may be more than descriptors.
        work = [(band, cell) for band in bands for cell in range(len(self._cells))]
        if len(work) > 1 and storage.is_cold():
            numbers = [band.number for band in bands]
            written = index.offsets[numbers].ravel() != UNWRITTEN
            files = np.repeat(self.parts.file[[band.source for band in bands]], len(self._cells))
            ranges = files, index.offsets[numbers].ravel(), index.sizes[numbers].ravel()
            storage.prefetch(*(values[written].tolist() for values in ranges))
        if self._chunk_bytes >= _THREADED_CHUNK:
            run_all(self._decode_chunk, work)
        else:
            for item in work:
                self._decode_chunk(item)

    def _decode_chunk(self, item: tuple[_Band, int]) -> None:
        (band, source, first_row, out), cell = item
        index, parts = self.index, self.parts
        target = out[(slice(None), *self._cells[cell])]
        offset, size = int(index.offsets[band, cell]), int(index.sizes[band, cell])
        if offset == UNWRITTEN:
            target[...] = self.fill_value()
            return
        rows = min(index.band_rows, int(parts.rows[source]) - first_row)
        if size == self._chunk_bytes and (rows, *target.shape[1:]) != self._chunks:
            # An edge chunk may be stored unfiltered with nothing to say so. HDF5 knows.
            with reading(*parts.place(source)):
                target[:rows] = parts.h5_dataset(source)[(slice(first_row, first_row + rows), *self._cells[cell])]
            return
        data = parts.storage.descriptor(int(parts.file[source])).read(offset, size)
        in_place = target.shape == self._chunks and target.flags.c_contiguous
        chunk = target if in_place else np.empty(self._chunks, out.dtype)
        try:
            mask = int(index.masks[band, cell])
            filters.decode(data, self.layout.filters, mask, out.itemsize, chunk.reshape(-1).view(np.uint8))
        except (RuntimeError, ValueError) as error:
            path, name = parts.place(source)
            raise DataError(
                f"{path}: {name!r} has a damaged chunk at row {first_row}. Copy it again ({error})."
            ) from None
        if not in_place:
            target[...] = chunk[tuple(map(slice, target.shape))]
