"""The store for chunks that have to be decoded whole, and the two decoders that it can have."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchdata_ext.compose import fetch
from torchdata_ext.compose.regions import Picks
from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.scan import filters
from torchdata_ext.hdf5.scan.chunk_index import UNWRITTEN, ChunkIndex
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout, front_first
from torchdata_ext.hdf5.stores.base import LayoutStore, flat_bytes, origins_at
from torchdata_ext.hdf5.stores.boxes import Boxes, split, strides_of
from torchdata_ext.hdf5.stores.cache import ChunkCache, Targets, leading, serve_once
from torchdata_ext.hdf5.stores.codecs import FilterPipeline, NeedsPlugin
from torchdata_ext.hdf5.stores.through_h5py import H5pyAccess, chunk_through_h5py, values_at
from torchdata_ext.kernels import chunks
from torchdata_ext.kernels.boxes import copy_boxes
from torchdata_ext.system.threads import run_all, threads_to_spare

# Smaller chunks decode faster than the GIL changes hands, so the quicker a codec is, the larger
# they have to be.
_THREADED_CHUNK = {
    filters.GZIP: 32 * 1024,
    filters.LZF: 32 * 1024,
    filters.ZSTD: 32 * 1024,
    filters.BLOSC: 64 * 1024,
    filters.BLOSC2: 64 * 1024,
    filters.BITSHUFFLE: 64 * 1024,
}
_THREADED_OTHERWISE = 512 * 1024
_THREADED_WORK = 512 * 1024  # Fewer bytes decode faster than a thread starts.
_BYTE = np.dtype(np.uint8)

_ChunkJob = tuple[int, int, int, int, int, Array]
"""A chunk's source, number in the index, offset, size and filter mask, and where its values go."""


class ChunkStore(LayoutStore):
    """This store takes boxes out of decoded chunks, which it keeps, and whole rows out of bands.

    A band is the chunks that hold the same rows. Whoever decodes them, they are kept alike.
    """

    def __init__(
        self,
        index: ColumnIndex,
        layout: Layout,
        picks: Picks | None,
        cache: ChunkCache,
    ) -> None:
        super().__init__(index, layout, picks, has_whole_rows=layout.band_rows == 1)
        assert layout.chunks is not None
        self._chunks, self._cache = layout.chunks, cache
        self._chunk_bytes, self._cell_steps = layout.chunk_bytes, np.array(layout.cell_steps)
        self._strides = _chunk_strides(layout)
        self.decoder: DirectDecoder | H5pyDecoder
        if layout.declined:
            self.decoder = H5pyDecoder(index, layout)
        else:
            self.chunk_index = ChunkIndex(index, layout)
            self.decoder = DirectDecoder(index, layout, self.chunk_index)

    def _read_whole_rows(self, sources: Array, rows: Array, out: Array) -> None:
        """Decode rows that are each a band. One that windows repeat is decoded once."""
        places = list(zip(sources.tolist(), rows.tolist(), strict=True))
        first_at = dict(zip(reversed(places), range(len(places) - 1, -1, -1), strict=True))
        if len(first_at) == len(places):
            self.decoder.read_bands(sources, rows, out[:, None])
            return
        firsts = list(first_at.values())
        targets = [out[first : first + 1] for first in firsts]
        self.decoder.read_bands(sources[firsts], rows[firsts], targets)
        for position, place in enumerate(places):
            if first_at[place] != position:
                out[position] = out[first_at[place]]

    def _read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        if self._picks is None:
            self.decoder.read_bands(sources, firsts, targets)
            return
        counts = np.minimum(self._chunks[0], self.index.rows[sources] - firsts).tolist()
        origins = origins_at(firsts, 1 + len(self._picks))
        for k, (count, target) in enumerate(zip(counts, targets, strict=True)):
            one, picks = slice(k, k + 1), (range(count), *self._picks)
            self.read_region(sources[one], origins[one], picks, target[None, :count], keep=False)

    def read_boxes(self, boxes: Boxes, out: Array, keep: bool = True) -> None:
        boxes, flat, size = split(boxes, self._chunks)[0], flat_bytes(out), self._chunk_bytes
        cells, within = np.divmod(boxes.starts, self._chunks)
        keys = self._cache.first_keys[boxes.sources] + cells @ self._cell_steps
        records, steps = boxes.records(within @ self._strides, self._strides, out)

        def copy(memory: Array, slots: Array, positions: Array) -> None:
            some = records[positions]
            some[:, 0] += slots * memory.shape[1]
            copy_boxes(memory.reshape(-1), some, steps, out.itemsize, flat)

        def decode(positions: Array, targets: Targets) -> None:
            corners = cells[positions] * self._chunks
            self.decoder.read_chunks(boxes.sources[positions], corners, leading(targets, size))

        if keep:
            self._cache.slots.serve(keys, copy, decode)
        else:
            serve_once((size,), flat.dtype, keys, np.arange(len(keys)), copy, decode)


def _chunk_strides(layout: Layout) -> tuple[int, ...]:
    """Return the strides of a decoded chunk, with the sample axis first."""
    stored = strides_of(layout.stored_order(layout.chunks or ()), layout.element.dtype.itemsize)
    return front_first(stored, layout.axis)


class H5pyDecoder:
    """This decoder has h5py undo the filters that we can't."""

    def __init__(self, index: ColumnIndex, layout: Layout) -> None:
        self._index, self._layout = index, layout

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        """Fill each target with the band that begins at that row."""
        index, layout, rows = self._index, self._layout, firsts.tolist()
        unit = "row" if layout.band_rows == 1 else "rows from"
        for source in distinct(sources):
            positions, path = np.flatnonzero(sources == source).tolist(), index.place(source)[0]
            with H5pyAccess(index, layout, source, rows[positions[0]]) as dataset:
                for position in positions:
                    first = rows[position]
                    fetch.mark(path, unit, first)
                    band = values_at(dataset, layout, (slice(first, first + layout.band_rows),))
                    targets[position][: len(band)] = band

    def read_chunks(self, sources: Array, corners: Array, targets: Targets) -> None:
        """Fill each target with the bytes, in stored order, of the chunk at that corner."""
        for source, corner, target in zip(sources.tolist(), corners.tolist(), targets, strict=True):
            target[:] = chunk_through_h5py(self._index, self._layout, source, corner)


class DirectDecoder:
    """This decoder finds chunks in their files, and undoes their filters itself, on threads."""

    def __init__(self, index: ColumnIndex, layout: Layout, chunk_index: ChunkIndex) -> None:
        assert layout.chunks is not None
        self._index, self._layout, self._chunk_index = index, layout, chunk_index
        self._chunks, self._chunk_bytes = layout.chunks, layout.chunk_bytes
        self._strides = _chunk_strides(layout)
        self._band_is_chunk = not layout.axis and self._chunks[1:] == layout.row_shape
        self._pipelines: dict[int, FilterPipeline] = {}
        sizes = [_THREADED_CHUNK[code] for code in layout.filters if code in _THREADED_CHUNK]
        self._suits_threads = self._chunk_bytes >= min(sizes, default=_THREADED_OTHERWISE)
        ends_early = (index.rows[index.sources_with(layout)] % self._chunks[0]).any()
        has_edges = ends_early or any(map(operator.mod, layout.row_shape, self._chunks[1:]))
        self._doubtful_size = self._chunk_bytes if has_edges and layout.filters else -1
        """An edge chunk of this size may be stored unfiltered, which only HDF5 can tell."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pipelines": {}}

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        """Fill each target with the band that begins at that row."""
        bands = self._chunk_index.bands_at(sources, firsts)
        if self._band_is_chunk:
            self._decode(sources, bands, targets, as_stored=True)
            return
        count = len(self._cells)
        numbers = (bands[:, None] * count + np.arange(count)).reshape(-1)
        cells = [target[cell] for target in targets for cell in self._cells]
        self._decode(np.repeat(sources, count), numbers, cells, as_stored=False)

    def read_chunks(self, sources: Array, corners: Array, targets: Targets) -> None:
        """Fill each target with the bytes, in stored order, of the chunk at that corner."""
        numbers = self._chunk_index.chunks_at(sources, corners)
        self._decode(sources, numbers, targets, as_stored=True)

    @functools.cached_property
    def _cells(self) -> list[tuple[slice, ...]]:
        """The slices of a band that each of its chunks holds."""
        slices = [[slice(None)]]
        for size, step in zip(self._layout.row_shape, self._chunks[1:], strict=True):
            slices.append([slice(first, first + step) for first in range(0, size, step)])
        return list(itertools.product(*slices))

    def _decode(self, sources: Array, numbers: Array, targets: Targets, *, as_stored: bool) -> None:
        """Decode the chunks with these numbers.

        With `as_stored`, each target is contiguous memory for a whole chunk. Otherwise it has any
        strides, has the sample axis first, and may end before the chunk does.
        """
        found, files = self._chunk_index, self._index.files
        offsets, sizes = found.offsets.take(numbers).tolist(), found.sizes.take(numbers).tolist()
        masks = found.masks.take(numbers).tolist()
        ranges = zip(self._index.file[sources].tolist(), offsets, sizes, strict=True)
        files.prefetch(one for one in ranges if one[1] != UNWRITTEN)
        each = zip(sources.tolist(), numbers.tolist(), offsets, sizes, masks, targets, strict=True)
        # File by file, since there may be more files than descriptors.
        jobs = iter(sorted(each, key=operator.itemgetter(1)))
        threads = 1
        if self._suits_threads and self._chunk_bytes * len(numbers) >= _THREADED_WORK:
            threads = min(threads_to_spare(), len(numbers))
        run_all(functools.partial(self._work, as_stored), [jobs] * threads)

    def _work(self, as_stored: bool, jobs: Iterable[_ChunkJob]) -> None:
        """Decode jobs until none is left. Other threads may be taking from the same iterator."""
        index, nbytes, dtype = self._index, self._chunk_bytes, self._layout.element.dtype
        scratch, planes, doubtful_size = np.empty(nbytes, _BYTE), None, self._doubtful_size
        last_source = last_mask = -1
        for source, number, offset, size, mask, target in jobs:
            if source != last_source:
                last_source, read = source, index.files.source(index.file.item(source)).read
            if mask != last_mask:
                last_mask, pipeline = mask, self._pipeline(mask)
            is_shuffled = pipeline.leaves_shuffled
            in_place = as_stored and not is_shuffled
            out = np.ndarray(nbytes, _BYTE, target) if in_place else scratch
            may_be_raw = size == doubtful_size and not mask
            try:
                if offset == UNWRITTEN or (may_be_raw and self._is_edge(source, number)):
                    raise NeedsPlugin
                pipeline.undo(read(offset, size), out)
            except NeedsPlugin:
                self._decode_otherwise(source, number, out)
                if as_stored and is_shuffled:
                    np.ndarray(nbytes, _BYTE, target)[:] = scratch
                is_shuffled = False
            except DataError:
                raise
            except (RuntimeError, ValueError) as error:
                raise self._damaged(source, number, error) from None
            if is_shuffled:
                if planes is None:
                    planes = self._planes(scratch, as_stored)
                if as_stored:
                    chunks.unshuffle(planes, np.ndarray(planes.shape[1], dtype, target))
                else:
                    chunks.unshuffle(planes[(slice(None), *map(slice, target.shape))], target)
            elif not as_stored:
                chunks.place(np.ndarray(target.shape, dtype, scratch, 0, self._strides), target)

    def _damaged(self, source: int, number: int, error: Exception) -> DataError:
        path, name = self._index.place(source)
        problem = f"has a damaged chunk at row {self._corner(source, number)[0]}"
        return DataError(f"{path}: {name!r} {problem}. Copy it again ({error}).")

    def _planes(self, chunk: Array, as_stored: bool) -> Array:
        """Return a shuffled chunk's bytes, with a first axis that counts the bytes of a value."""
        layout, item = self._layout, self._layout.element.dtype.itemsize
        if as_stored:
            return chunk.reshape(item, -1)
        planes = chunk.reshape(item, *layout.stored_order(self._chunks))
        return np.moveaxis(planes, layout.axis + 1, 1)

    def _pipeline(self, mask: int) -> FilterPipeline:
        if mask not in self._pipelines:
            self._pipelines[mask] = FilterPipeline(self._layout, mask)
        return self._pipelines[mask]

    def _decode_otherwise(self, source: int, number: int, out: Array) -> None:
        """Give the unshuffled bytes of a chunk that was never written, or that h5py has to read."""
        if self._chunk_index.offsets.item(number) == UNWRITTEN:
            out.view(self._layout.element.dtype)[:] = self._layout.fill_value
        else:
            corner = self._corner(source, number)
            out[:] = chunk_through_h5py(self._index, self._layout, source, corner)

    def _corner(self, source: int, number: int) -> list[int]:
        """Return the place in its dataset at which a chunk begins."""
        steps, corner = self._layout.cell_steps, []
        number -= self._chunk_index.first_band(source) * steps[0]
        for step, size in zip(steps, self._chunks, strict=True):
            cell, number = divmod(number, step)
            corner.append(cell * size)
        return corner

    def _is_edge(self, source: int, number: int) -> bool:
        ends = map(operator.add, self._corner(source, number), self._chunks)
        return any(map(operator.gt, ends, (self._index.rows.item(source), *self._layout.row_shape)))
