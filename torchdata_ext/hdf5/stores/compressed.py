"""Reading and decoding compressed chunks ourselves, on threads."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.scan import filters
from torchdata_ext.hdf5.scan.chunk_index import UNWRITTEN, ChunkIndex
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.stores.cache import Targets
from torchdata_ext.hdf5.stores.codecs import FilterPipeline, NeedsPlugin
from torchdata_ext.hdf5.stores.through_h5py import chunk_through_h5py
from torchdata_ext.hdf5.stores.whole_chunks import ChunkCache, WholeChunkReader
from torchdata_ext.kernels import chunks
from torchdata_ext.system.threads import run_all, threads_to_spare

# Smaller chunks decode faster than the GIL changes hands, so the quicker a codec is, the larger they have to be.
_THREADED_CHUNK = dict.fromkeys((filters.GZIP, filters.LZF, filters.ZSTD), 32 * 1024)
_THREADED_CHUNK |= dict.fromkeys((filters.BLOSC, filters.BLOSC2, filters.BITSHUFFLE), 64 * 1024)
_THREADED_OTHERWISE = 512 * 1024
_THREADED_WORK = 512 * 1024  # Fewer bytes decode faster than a thread starts.
_BYTE = np.dtype(np.uint8)

_Job = tuple[int, int, int, int, int, Array]
"""A chunk's source, number in the index, offset, size and filter mask, and the array that its values go into."""


class CompressedReader(WholeChunkReader):
    """This reader finds chunks in their files, and decodes them without h5py."""

    chunk_index: ChunkIndex

    def __init__(self, index: ColumnIndex, layout: Layout, shelf: ChunkCache) -> None:
        super().__init__(index, layout, shelf)
        self.chunk_index = ChunkIndex(index, layout)
        self._band_is_chunk = not layout.axis and self._chunks[1:] == layout.row_shape
        self._pipelines: dict[int, FilterPipeline] = {}
        least = min([_THREADED_OTHERWISE, *(_THREADED_CHUNK.get(code, _THREADED_OTHERWISE) for code in layout.filters)])
        self._suits_threads = self._chunk_bytes >= least
        rows = index.rows[index.sources_with(layout)]
        has_edges = (rows % self._chunks[0]).any() or any(map(operator.mod, layout.row_shape, self._chunks[1:]))
        self._doubtful_size = self._chunk_bytes if has_edges and layout.filters else -1
        """An edge chunk of this size may be stored unfiltered, with nothing to say so. HDF5 knows."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pipelines": {}}

    @functools.cached_property
    def _cells(self) -> list[tuple[slice, ...]]:
        """The slices of a band that each of its chunks holds."""
        steps = zip(self.layout.row_shape, self._chunks[1:], strict=True)
        slices = ([slice(first, first + step) for first in range(0, size, step)] for size, step in steps)
        return list(itertools.product([slice(None)], *slices))

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        bands = self.chunk_index.locate(sources, firsts)[0]
        if self._band_is_chunk:
            return self._decode(sources, bands, targets, as_stored=True)
        count = len(self._cells)
        numbers = (bands[:, None] * count + np.arange(count)).reshape(-1)
        cells = [target[cell] for target in targets for cell in self._cells]
        self._decode(np.repeat(sources, count), numbers, cells, as_stored=False)

    def _load(self, sources: Array, corners: Array, targets: Targets) -> None:
        self._decode(sources, self.chunk_index.chunks_at(sources, corners), targets, as_stored=True)

    def _decode(self, sources: Array, numbers: Array, targets: Targets, *, as_stored: bool) -> None:
        """Decode the chunks with these numbers.

        With `as_stored`, each target is contiguous memory for a whole chunk. Otherwise it has any strides, has the
        sample axis first, and may end before the chunk does.
        """
        where = self._locate(sources, numbers)
        columns = [sources, numbers, *where[1:]]
        jobs: list[_Job] = list(zip(*(one.tolist() for one in columns), targets, strict=True))
        jobs.sort(key=operator.itemgetter(1))  # File by file, since there may be more files than descriptors.
        run_all(functools.partial(self._work, as_stored), [iter(jobs)] * self._threads_for(len(jobs)))

    def _locate(self, sources: Array, numbers: Array) -> list[Array]:
        """Return each chunk's file, offset, size and filter mask, and have a disk or a server begin to fetch them."""
        chunk_index, files = self.chunk_index, self.index.files
        where = [self.index.file[sources], chunk_index.offsets.take(numbers), chunk_index.sizes.take(numbers)]
        if len(numbers) > 1 and files.is_cold():
            ranges = zip(*(one.tolist() for one in where), strict=True)
            files.prefetch(sorted(one for one in ranges if one[1] != UNWRITTEN))
        return [*where, chunk_index.masks.take(numbers)]

    def _threads_for(self, count: int) -> int:
        is_large = self._suits_threads and self._chunk_bytes * count >= _THREADED_WORK
        return min(threads_to_spare(), count) if is_large else 1

    def _work(self, as_stored: bool, jobs: Iterable[_Job]) -> None:
        """Decode jobs until none is left. Other threads may be taking from the same iterator."""
        index, size_decoded, dtype = self.index, self._chunk_bytes, self.layout.element.dtype
        plain, planes = np.empty(size_decoded, _BYTE), None
        last_source = last_mask = -1
        for source, number, offset, size, mask, target in jobs:
            if source != last_source:
                last_source, read = source, index.files.source(index.file.item(source)).read
            if mask != last_mask:
                last_mask, pipeline = mask, self._pipeline(mask)
            shuffled = pipeline.leaves_shuffled
            out = np.ndarray(size_decoded, _BYTE, target) if as_stored and not shuffled else plain
            try:
                if offset == UNWRITTEN or (size == self._doubtful_size and not mask and self._is_edge(source, number)):
                    raise NeedsPlugin
                pipeline.undo(read(offset, size), out)
            except NeedsPlugin:
                self._decode_otherwise(source, number, out)
                if as_stored and shuffled:
                    np.ndarray(size_decoded, np.uint8, target)[:] = plain
                shuffled = False
            except DataError:
                raise
            except (RuntimeError, ValueError) as error:
                (path, name), row = self.index.place(source), self._corner(source, number)[0]
                raise DataError(
                    f"{path}: {name!r} has a damaged chunk at row {row}. Copy it again ({error})."
                ) from None
            if shuffled:
                planes = self._planes(plain, as_stored) if planes is None else planes
                target = np.ndarray(planes.shape[1], dtype, target) if as_stored else target
                whole = target.shape == planes.shape[1:]
                chunks.unshuffle(planes if whole else planes[(slice(None), *map(slice, target.shape))], target)
            elif not as_stored:
                values = np.ndarray(target.shape, dtype, plain, 0, self._strides)
                chunks.place(values, target)

    def _planes(self, plain: Array, as_stored: bool) -> Array:
        """Return the bytes of a shuffled chunk, with a first axis that counts the bytes of a value."""
        layout, item = self.layout, self.layout.element.dtype.itemsize
        if as_stored:
            return plain.reshape(item, -1)
        return np.moveaxis(plain.reshape(item, *layout.stored_order(self._chunks)), layout.axis + 1, 1)

    def _pipeline(self, mask: int) -> FilterPipeline:
        if mask not in self._pipelines:
            self._pipelines[mask] = FilterPipeline(self.layout, mask)
        return self._pipelines[mask]

    def _decode_otherwise(self, source: int, number: int, out: Array) -> None:
        """Fill `out` with the unshuffled bytes of a chunk that was never written, or that h5py has to read."""
        if self.chunk_index.offsets.item(number) == UNWRITTEN:
            out.view(self.layout.element.dtype)[:] = self.fill_value()
            return
        out[:] = chunk_through_h5py(self.index, self.layout, source, self._corner(source, number))

    def _corner(self, source: int, number: int) -> list[int]:
        """Return the place in its dataset at which a chunk begins."""
        steps = self._cell_steps.tolist()
        number, corner = number - self.chunk_index.first_band(source) * steps[0], []
        for step, size in zip(steps, self._chunks, strict=True):
            cell, number = divmod(number, step)
            corner.append(cell * size)
        return corner

    def _is_edge(self, source: int, number: int) -> bool:
        places = zip(self._corner(source, number), self._chunks, strict=True)
        shape = (self.index.rows.item(source), *self.layout.row_shape)
        return any(first + size > whole for (first, size), whole in zip(places, shape, strict=True))
