"""Choosing a store for each layout of a column, and dividing the column's cache among them."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torchdata_ext.compose.regions import Picks, lengths_of
from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.stores.base import LayoutStore
from torchdata_ext.hdf5.stores.cache import BandCache, ChunkCache, SlotCache
from torchdata_ext.hdf5.stores.chunked import ChunkStore
from torchdata_ext.hdf5.stores.plain import PlainStore
from torchdata_ext.hdf5.stores.through_h5py import H5pyStore
from torchdata_ext.system.per_process import PerProcess

_MAX_BAND = 1 << 30  # Rows of a larger band are read as regions, a chunk at a time.


class ColumnStores:
    """This holds one column's stores. Layouts go by their numbers in the column's index.

    Args:
        picks: The part of a row to read, for each layout whose rows are not wanted whole.
        banded: Whether to keep bands. Patches, and the pieces of a flat array, need only chunks.
    """

    def __init__(
        self,
        index: ColumnIndex,
        cache_bytes: int,
        picks: Mapping[int, Picks] = {},
        *,
        banded: bool = True,
    ) -> None:
        self.index = index
        self.cache_bytes = cache_bytes
        self._picks = dict(picks)
        self.layouts = index.used_layouts()
        self._used = {index.layouts[layout]: layout for layout in self.layouts}
        self._rows = np.bincount(index.layout, index.rows, 1).astype(np.int64).tolist()
        """How many rows have each layout."""
        self._block_rows = [_block_rows(index, one) if banded else 0 for one in index.layouts]
        self._band_rows = [self._block_rows[k] or one.band_rows for one, k in index.layouts.items()]
        caches = self._chunk_caches()
        self.by_layout = {number: self._store(number, caches.get(number)) for number in self._used}
        if banded:
            self._add_band_caches()

    def _store(self, number: int, cache: ChunkCache | None) -> LayoutStore:
        layout, picks = self._used[number], self._picks.get(number)
        if cache is not None:
            return ChunkStore(self.index, layout, picks, cache)
        if layout.declined:
            return H5pyStore(self.index, layout, picks, self.cache_bytes)
        return PlainStore(self.index, layout, picks)

    def _chunk_caches(self) -> dict[int, ChunkCache]:
        """Return where each layout keeps chunks. Those of about one size share equal slots."""
        cached = {number: layout for number, layout in self._used.items() if layout.is_cached}
        if not cached:
            return {}
        alike: dict[int, list[int]] = {}
        sizes, cells = {}, np.zeros(len(self.index.layouts), np.int64)
        for number, layout in cached.items():
            alike.setdefault(layout.chunk_bytes.bit_length(), []).append(number)
            sizes[number] = max(1, self._rows[number] * layout.row_bytes)
            cells[number] = layout.cell_steps[0]
        keys = self._band_counts() * cells[self.index.layout]
        total, caches = sum(sizes.values()), {}
        for numbers in alike.values():
            slot = max(cached[number].chunk_bytes for number in numbers)
            share = sum(sizes[number] for number in numbers) / total
            cache = self._cache(numbers, keys, (slot,), np.dtype(np.uint8), share)
            caches.update(dict.fromkeys(numbers, cache))
        return caches

    def _add_band_caches(self) -> None:
        sizes = {}
        for number, layout in self._used.items():
            if layout.is_cached or self._block_rows[number]:
                sizes[number] = self._bytes(number, self._rows[number])
        # Rows that are bands of their own are met again only in the next epoch, so all must fit.
        all_fit = sum(sizes.values()) <= self.cache_bytes
        alike: dict[tuple[tuple[int, ...], np.dtype[Any], bool], list[int]] = {}
        for number in sizes:
            rows = self._band_rows[number]
            if (rows > 1 or all_fit) and self._bytes(number, rows) <= _MAX_BAND:
                kind = self._row_shape(number), self._used[number].element.dtype, rows > 1
                alike.setdefault(kind, []).append(number)
        total = max(1, sum(sizes[number] for numbers in alike.values() for number in numbers))
        keys = self._band_counts()
        for (row_shape, dtype, _), numbers in alike.items():
            shape = (max(self._band_rows[number] for number in numbers), *row_shape)
            share = sum(sizes[number] for number in numbers) / total
            cache = self._cache(numbers, keys, shape, dtype, share)
            for number in numbers:
                rows, is_block = self._band_rows[number], self._block_rows[number] > 0
                self.by_layout[number].bands = BandCache(self.index, cache, rows, is_block)

    def _cache(
        self,
        numbers: list[int],
        keys: Array,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        share: float,
    ) -> ChunkCache:
        """Give these layouts a `share` of the cache's bytes. Each source has so many `keys`."""
        own = np.where(np.isin(self.index.layout, numbers), keys, 0)
        limit = int(self.cache_bytes * share)
        slots = PerProcess(functools.partial(SlotCache, shape, dtype, int(own.sum()), limit))
        return ChunkCache(slots, np.cumsum(own) - own)

    def _row_shape(self, number: int) -> tuple[int, ...]:
        if number in self._picks:
            return lengths_of(self._picks[number])
        return self._used[number].row_shape

    def _bytes(self, number: int, rows: int) -> int:
        """Return the size of the picked part of so many rows."""
        return rows * math.prod(self._row_shape(number)) * self._used[number].element.dtype.itemsize

    def _band_counts(self) -> Array:
        return -(-self.index.rows // self.band_rows())

    def _decoded_whole(self) -> list[int]:
        """Return the layouts of which a whole chunk or block is read for any value in it."""
        return [
            number
            for number, layout in self._used.items()
            if layout.filters or layout.is_decoded or self._block_rows[number]
        ]

    def list_chunks(self) -> None:
        """Find every chunk now, instead of when its source is first read."""
        for store in self.by_layout.values():
            if store.chunk_index is not None:
                store.chunk_index.list_all()

    def band_rows(self) -> Array:
        """Return the rows in a band of each source."""
        return np.array(self._band_rows)[self.index.layout]

    def largest_band(self) -> int:
        """Return the bytes of the largest band that is decoded whole."""
        return max((self._bytes(k, self._band_rows[k]) for k in self._decoded_whole()), default=0)

    def bytes_in_chunks(self) -> int:
        """Return how much of the data is in chunks that must be decoded whole."""
        return sum(self._rows[k] * self._used[k].row_bytes for k in self._decoded_whole())

    def bytes_in_bands(self) -> int:
        """Return how much of the picked data is in such chunks that have several rows."""
        banded = [number for number in self._decoded_whole() if self._band_rows[number] > 1]
        return sum(self._bytes(number, self._rows[number]) for number in banded)

    def shares(self, sources: Array) -> Iterator[tuple[int, Array]]:
        """Yield each layout that these sources have, with the positions of its own among them."""
        layouts = self.index.layout[sources]
        return ((number, np.flatnonzero(layouts == number)) for number in distinct(layouts))


def _block_rows(index: ColumnIndex, layout: Layout) -> int:
    """Return how many plain rows to fetch at a time, or 0 if they are read one by one."""
    if layout.is_cached or layout.declined:
        return 0
    rows = min(index.files.rows_per_block(layout.row_bytes), int(index.rows.max()))
    return rows if rows > 1 else 0
