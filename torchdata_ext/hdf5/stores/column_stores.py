"""One column's rows over all sources, with a reader for each layout in it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torchdata_ext.compose.regions import Picks, lengths_of
from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.stores.bands import CachedRows
from torchdata_ext.hdf5.stores.base import PickedRows, Reader, Rows
from torchdata_ext.hdf5.stores.cache import SlotCache
from torchdata_ext.hdf5.stores.compressed import CompressedReader
from torchdata_ext.hdf5.stores.direct import ContiguousReader, PlainChunkReader
from torchdata_ext.hdf5.stores.remote_blocks import RemoteBlocks, in_blocks
from torchdata_ext.hdf5.stores.through_h5py import H5pyChunkReader
from torchdata_ext.hdf5.stores.unchunked import reader_for
from torchdata_ext.hdf5.stores.whole_chunks import ChunkCache, WholeChunkReader

_MAX_BAND = 1 << 30  # Rows of a larger band are read as regions, a chunk at a time.


class ColumnStores:
    """A table gives each layout of a column a reader, and shares the column's cache among them.

    Args:
        picks: The part of a row to read, by the number of each layout whose rows are not wanted whole.
        banded: Whether to keep bands. Patches, and the pieces of a flat array, need only chunks.
    """

    def __init__(
        self, index: ColumnIndex, cache_bytes: int, picks: Mapping[int, Picks] = {}, *, banded: bool = True
    ) -> None:
        self.index, self.cache_bytes, self._picks = index, cache_bytes, dict(picks)
        self.layouts = index.used_layouts()
        self._counts = np.bincount(index.layout, index.rows, 1).astype(np.int64).tolist()
        self._kept_as = {number: in_blocks(index, one) if banded else one for one, number in index.layouts.items()}
        """Each layout as its cache sees it, which differs for small remote rows."""
        shelves = self._chunk_shelves()
        self.by_layout = {
            index.layouts[one]: _reader(index, one, shelves.get(one), cache_bytes) for one in self.layouts
        }
        self.rows: dict[int, Rows] = {number: self._uncached(number) for number in self.by_layout}
        """For each layout, what reads the picked part of its rows."""
        if banded:
            self._add_band_caches()

    def _shelf(self, numbers: list[int], keys: Array, shape: tuple[int, ...], dtype: Any, share: float) -> ChunkCache:
        """Return a cache for the layouts with these numbers. Each source has so many `keys`."""
        own = np.where(np.isin(self.index.layout, numbers), keys, 0)
        cache = SlotCache(shape, np.dtype(dtype), int(own.sum()), int(self.cache_bytes * share))
        return ChunkCache(cache, np.cumsum(own) - own)

    def _chunk_shelves(self) -> dict[Layout, ChunkCache]:
        """Return where each layout keeps chunks. Those of about one size share a cache, whose slots are all alike."""
        cached, numbers = [one for one in self.layouts if one.is_cached], self.index.layouts
        alike: dict[int, list[Layout]] = {}
        if not cached:
            return {}
        for layout in cached:
            alike.setdefault(layout.chunk_bytes.bit_length(), []).append(layout)
        cells = np.array([layout.cell_steps[0] if layout.is_cached else 0 for layout in numbers])
        keys = -(-self.index.rows // self._band_rows()) * cells[self.index.layout]
        sizes = {layout: max(1, self._counts[numbers[layout]] * layout.row_bytes) for layout in cached}
        shelves: dict[Layout, ChunkCache] = {}
        for some in alike.values():
            slot, share = max(one.chunk_bytes for one in some), sum(map(sizes.__getitem__, some)) / sum(sizes.values())
            shelves |= dict.fromkeys(some, self._shelf([numbers[one] for one in some], keys, (slot,), np.uint8, share))
        return shelves

    def _uncached(self, number: int) -> Rows:
        reader = self.by_layout[number]
        if number in self._picks or (isinstance(reader, WholeChunkReader) and reader.layout.band_rows > 1):
            return PickedRows(reader, self._picks.get(number, tuple(map(range, reader.layout.row_shape))))
        return reader

    def _row_shape(self, number: int) -> tuple[int, ...]:
        return lengths_of(self._picks[number]) if number in self._picks else self.by_layout[number].layout.row_shape

    def _bytes(self, number: int, rows: int) -> int:
        return rows * math.prod(self._row_shape(number)) * self.by_layout[number].layout.element.dtype.itemsize

    def _add_band_caches(self) -> None:
        whole: dict[int, WholeChunkReader | RemoteBlocks] = {}
        for number, one in self.by_layout.items():
            if isinstance(one, WholeChunkReader):
                whole[number] = one
            elif self._kept_as[number] != one.layout:
                whole[number] = RemoteBlocks(self.index, self._kept_as[number], self.rows[number])
        # Rows that are bands of their own are met again only in the next epoch, so all of them must fit.
        fits = sum(self._bytes(number, self._counts[number]) for number in whole) <= self.cache_bytes
        alike: dict[Any, list[int]] = {}
        for number, reader in whole.items():
            rows = reader.layout.band_rows
            if (rows > 1 or fits) and self._bytes(number, rows) <= _MAX_BAND:
                alike.setdefault((self._row_shape(number), reader.layout.element.dtype, rows > 1), []).append(number)
        sizes = {key: sum(self._bytes(number, self._counts[number]) for number in some) for key, some in alike.items()}
        bands, total = -(-self.index.rows // self._band_rows()), max(1, sum(sizes.values()))
        for key, numbers in alike.items():
            shape = (max(whole[number].layout.band_rows for number in numbers), *key[0])
            cache, firsts = self._shelf(numbers, bands, shape, key[1], sizes[key] / total)
            for number in numbers:
                self.rows[number] = CachedRows(whole[number], self._picks.get(number), cache, firsts, self.rows[number])

    def _band_rows(self) -> Array:
        return np.array([layout.band_rows for layout in self._kept_as.values()])[self.index.layout]

    def _decoded(self) -> dict[int, Layout]:
        layouts = [(number, reader.layout, self._kept_as[number]) for number, reader in self.by_layout.items()]
        return {
            number: kept for number, layout, kept in layouts if layout.filters or layout.is_decoded or kept != layout
        }

    def bytes_in_chunks(self) -> int:
        """Return how much of the data is in chunks that must be decoded whole."""
        return sum(self._counts[number] * layout.row_bytes for number, layout in self._decoded().items())

    def bytes_in_bands(self) -> int:
        """Return how much of the data is in chunks that must be decoded whole for the sake of one row among several."""
        return sum(self._bytes(k, self._counts[k]) for k, layout in self._decoded().items() if layout.band_rows > 1)

    def bands(self) -> tuple[Array, int]:
        """Return the rows in a band of each source, and the bytes of the largest band that is decoded."""
        return self._band_rows(), max((self._bytes(k, one.band_rows) for k, one in self._decoded().items()), default=0)

    def shares(self, sources: Array) -> Iterator[tuple[int, Array]]:
        """Yield the number of each layout that these sources have, with the positions of its own among them."""
        layouts = self.index.layout[sources]
        return ((number, np.flatnonzero(layouts == number)) for number in distinct(layouts))


def _reader(index: ColumnIndex, layout: Layout, shelf: ChunkCache | None, cache_bytes: int) -> Reader:
    if shelf is not None:
        return (H5pyChunkReader if layout.declined else CompressedReader)(index, layout, shelf)
    if layout.declined:
        return reader_for(index, layout, cache_bytes)
    return ContiguousReader(index, layout) if layout.chunks is None else PlainChunkReader(index, layout)
