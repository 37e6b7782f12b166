"""Reading and decoding compressed chunks ourselves, on threads."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.index import filters
from torchdata_ext.hdf5.index.chunk_index import UNWRITTEN, ChunkIndex
from torchdata_ext.hdf5.index.layout import Layout
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.read.codecs import Pipeline, Unfamiliar
from torchdata_ext.hdf5.read.slots import Targets
from torchdata_ext.hdf5.read.through_h5py import chunk_through_h5py
from torchdata_ext.hdf5.read.whole_chunks import Shelf, WholeChunkReader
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

    index: ChunkIndex

    def __init__(self, parts: Parts, layout: Layout, shelf: Shelf) -> None:
        super().__init__(parts, layout, shelf)
        self.index = ChunkIndex(parts, layout)
        self._band_is_chunk = not layout.axis and self._chunks[1:] == layout.row_shape
        self._pipelines: dict[int, Pipeline] = {}
        least = min([_THREADED_OTHERWISE, *(_THREADED_CHUNK.get(code, _THREADED_OTHERWISE) for code in layout.filters)])
        self._suits_threads = self._chunk_bytes >= least
        rows = parts.rows[parts.sources_with(layout)]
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
        bands = self.index.locate(sources, firsts)[0]
        if self._band_is_chunk:
            return self._decode(sources, bands, targets, as_stored=True)
        count = len(self._cells)
        numbers = (bands[:, None] * count + np.arange(count)).reshape(-1)
        cells = [target[cell] for target in targets for cell in self._cells]
        self._decode(np.repeat(sources, count), numbers, cells, as_stored=False)

    def _load(self, sources: Array, corners: Array, targets: Targets) -> None:
        self._decode(sources, self.index.chunks_at(sources, corners), targets, as_stored=True)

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
        index, files = self.index, self.parts.files
        where = [self.parts.file[sources], index.offsets.take(numbers), index.sizes.take(numbers)]
        if len(numbers) > 1 and files.is_cold():
            ranges = zip(*(one.tolist() for one in where), strict=True)
            files.prefetch(sorted(one for one in ranges if one[1] != UNWRITTEN))
        return [*where, index.masks.take(numbers)]

    def _threads_for(self, count: int) -> int:
        is_large = self._suits_threads and self._chunk_bytes * count >= _THREADED_WORK
        return min(threads_to_spare(), count) if is_large else 1

    def _work(self, as_stored: bool, jobs: Iterable[_Job]) -> None:
        """Decode jobs until none is left. Other threads may be taking from the same iterator."""
        parts, size_decoded, dtype = self.parts, self._chunk_bytes, self.layout.element.dtype
        plain, planes = np.empty(size_decoded, _BYTE), None
        last_source = last_mask = -1
        for source, number, offset, size, mask, target in jobs:
            if source != last_source:
                last_source, read = source, parts.files.source(parts.file.item(source)).read
            if mask != last_mask:
                last_mask, pipeline = mask, self._pipeline(mask)
            shuffled = pipeline.leaves_shuffled
            out = np.ndarray(size_decoded, _BYTE, target) if as_stored and not shuffled else plain
            try:
                if offset == UNWRITTEN or (size == self._doubtful_size and not mask and self._is_edge(source, number)):
                    raise Unfamiliar
                pipeline.undo(read(offset, size), out)
            except Unfamiliar:
                self._decode_otherwise(source, number, out)
                if as_stored and shuffled:
                    np.ndarray(size_decoded, np.uint8, target)[:] = plain
                shuffled = False
            except DataError:
                raise
            except (RuntimeError, ValueError) as error:
                (path, name), row = self.parts.place(source), self._corner(source, number)[0]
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

    def _pipeline(self, mask: int) -> Pipeline:
        if mask not in self._pipelines:
            self._pipelines[mask] = Pipeline(self.layout, mask)
        return self._pipelines[mask]

    def _decode_otherwise(self, source: int, number: int, out: Array) -> None:
        """Fill `out` with the unshuffled bytes of a chunk that was never written, or that h5py has to read."""
        if self.index.offsets.item(number) == UNWRITTEN:
            out.view(self.layout.element.dtype)[:] = self.fill_value()
            return
        out[:] = chunk_through_h5py(self.parts, self.layout, source, self._corner(source, number))

    def _corner(self, source: int, number: int) -> list[int]:
        """Return the place in its dataset at which a chunk begins."""
        steps = self._cell_steps.tolist()
        number, corner = number - self.index.first_band(source) * steps[0], []
        for step, size in zip(steps, self._chunks, strict=True):
            cell, number = divmod(number, step)
            corner.append(cell * size)
        return corner

    def _is_edge(self, source: int, number: int) -> bool:
        places = zip(self._corner(source, number), self._chunks, strict=True)
        shape = (self.parts.rows.item(source), *self.layout.row_shape)
        return any(first + size > whole for (first, size), whole in zip(places, shape, strict=True))
