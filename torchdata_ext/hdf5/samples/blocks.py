"""Which samples need the same compressed chunks, so that a sampler can keep them together."""

import math
from collections.abc import Sequence

import numpy as np

from torchdata_ext.compose.blocks import Blocks
from torchdata_ext.compose.regions import as_places
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.readers.base import RowReader
from torchdata_ext.hdf5.readers.dense import DenseReader
from torchdata_ext.hdf5.readers.images import ImageReader
from torchdata_ext.hdf5.readers.ragged import OffsetsReader
from torchdata_ext.hdf5.samples.grid import SampleGrid
from torchdata_ext.hdf5.samples.selection import RowSelection

# In a block of a flat array. Its last row reaches into the next chunk, which is decoded twice.
_FLAT_CHUNKS = 4


def blocks_of(readers: Sequence[RowReader], samples: SampleGrid, lengths: Array) -> Blocks:
    """Return which samples need the same chunks, given each source's number of main rows."""
    if samples.steps:
        return _patch_blocks(readers, samples)
    return _row_blocks(readers, samples.rows, lengths)


def _row_blocks(readers: Sequence[RowReader], selection: RowSelection, lengths: Array) -> Blocks:
    """Return which samples begin in the same chunk.

    The column that counts is the one with the most data in chunks of many rows.
    """
    main = max(readers, key=lambda reader: reader.stores.bytes_in_bands(), default=None)
    if main is None or not main.stores.bytes_in_bands():
        return Blocks.none(selection.length)
    if isinstance(main, ImageReader):
        main = main.encoded
    stores = main.stores
    rows, band_bytes = stores.band_rows(), stores.largest_band()
    if isinstance(main, OffsetsReader):
        sources, firsts = _flat_starts(main, rows * _FLAT_CHUNKS, lengths)
        bands = _FLAT_CHUNKS + 1
    else:
        # In main rows, which an aligned column has fewer or more of.
        rows = np.maximum(1, rows * lengths // np.maximum(stores.index.rows, 1))
        counts = -(-lengths // rows)
        sources = np.repeat(np.arange(len(counts)), counts)
        numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        firsts = numbers * rows[sources]
        # A window reaches into the chunks after its own.
        reach = max((one.window[-1] - one.window[0] for one in readers if one.window), default=0)
        bands = 1 + -(-reach // int(rows.max()))
    edges = np.append(selection.first_at_or_after(sources, firsts), selection.length)
    fits = isinstance(main, OffsetsReader) and stores.bytes_in_chunks() <= stores.cache_bytes
    capacity = len(edges) if fits else stores.cache_bytes // (band_bytes * bands)
    return Blocks(edges, capacity, stores.bytes_in_bands())


def _flat_starts(reader: OffsetsReader, block_values: Array, lengths: Array) -> tuple[Array, Array]:
    """Return the source and row at which each block of so many values of a flat array begins."""
    found = [np.zeros((2, 0), np.int64)]
    for source in np.flatnonzero(lengths).tolist():
        starts = reader.starts(np.full(lengths[source], source), np.arange(lengths[source]))
        firsts = np.flatnonzero(np.diff(starts // block_values[source], prepend=-1))
        found.append(np.stack([np.full(len(firsts), source), firsts]))
    sources, firsts = np.concatenate(found, axis=1)
    return sources, firsts


def _patch_blocks(readers: Sequence[RowReader], samples: SampleGrid) -> Blocks:
    """Return which patches begin in the same tile of chunks.

    The column that counts is the one with the most data in compressed chunks.

    A tile is at least as large as a patch, so that most of the chunks that its patches need are
    shared among them.
    """
    dense = [reader for reader in readers if isinstance(reader, DenseReader)]
    main = max(dense, key=lambda reader: reader.stores.bytes_in_chunks())
    stores, rows = main.stores, samples.rows
    if not stores.bytes_in_chunks() or not samples.length:
        return Blocks.tiled([[np.array([0, samples.length])]])
    grids, count, largest = [], 0, 1
    for source in np.unique(rows.sources[rows.counts * samples.per_row[rows.sources] > 0]).tolist():
        starts = [rows.rows_in(source)]
        starts += [axis.at(source, np.arange(axis.totals[source])) for axis in samples.steps]
        grid, nbytes = _tiles(main, source, starts)
        grids.append(grid)
        count = count + math.prod(len(edges) - 1 for edges in grid)
        largest = max(largest, nbytes)
    fits = stores.bytes_in_chunks() <= stores.cache_bytes
    capacity = count if fits else stores.cache_bytes // largest
    return Blocks.tiled(grids, capacity, stores.bytes_in_chunks())


def _tiles(reader: DenseReader, source: int, starts: list[Array]) -> tuple[list[Array], int]:
    """Return the tiles' edges among the starts on each axis, and the most bytes that one needs."""
    number = int(reader.index.layout[source])
    layout, view = reader.stores.by_layout[number].layout, reader.views[number]
    chunks = (*(layout.chunks or ()), *[1] * (1 + len(layout.row_shape)))
    windows = [reader.window or range(1), *reader.patch]
    needed = [1]  # The most chunks that one tile takes on each stored axis.
    for pick, size in zip(view.picks, chunks[1:], strict=False):
        needed.append(len(np.unique(as_places(pick) // size)))
    tiles = []
    for axis, origins in enumerate(starts):
        if axis >= len(windows):
            tiles.append(np.array([0, len(origins)]))
            continue
        stored, places = view.stored_axis(reader.patch_axes[axis - 1]) if axis else (0, range(1))
        window, size = windows[axis], chunks[stored]
        low = (places.start + (origins + window[0]) * places.step) // size
        high = (places.start + (origins + window[-1]) * places.step) // size
        begins = np.append(True, np.diff(low // max(1, int((high - low).max()))) > 0)
        tiles.append(np.append(np.flatnonzero(begins), len(origins)))
        needed[stored] = int((high[np.append(begins[1:], True)] - low[begins]).max()) + 1
    return tiles, math.prod(needed) * math.prod(chunks) * layout.element.dtype.itemsize
