"""The two ways from a chunk's place in its dataset to its values: our own, and h5py's."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.scan import filters
from torchdata_ext.hdf5.scan.chunk_index import UNWRITTEN, ChunkIndex
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout, front_first
from torchdata_ext.hdf5.stores.boxes import strides_of
from torchdata_ext.hdf5.stores.cache import Targets
from torchdata_ext.hdf5.stores.codecs import SMALL_CHUNK, FilterPipeline, NeedsPlugin
from torchdata_ext.hdf5.stores.through_h5py import H5pyAccess, chunk_through_h5py, values_at
from torchdata_ext.kernels import chunks
from torchdata_ext.storage.fileset import FileSet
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
_MANY = 16  # So many small chunks are worth decoding together.
_AT_A_TIME = 2048  # Small chunks, to bound the memory for their bytes.
_GAP = 4096  # Reading this many unwanted bytes costs less than another system call.
_BYTE = np.dtype(np.uint8)

_ChunkJob = tuple[int, int, Array]
"""A chunk's number in the index, its source, and where its values go."""


def chunk_strides(layout: Layout) -> tuple[int, ...]:
    """Return the strides of a decoded chunk, with the sample axis first."""
    stored = strides_of(layout.stored_order(layout.chunks or ()), layout.element.dtype.itemsize)
    return front_first(stored, layout.axis)


class H5pyDecoder:
    """This decoder has h5py undo the filters that we can't."""

    def __init__(self, index: ColumnIndex, layout: Layout) -> None:
        self._index, self._layout = index, layout

    def read_band(self, source: int, first: int, target: Array) -> None:
        """Fill the target with the band that begins at that row."""
        with H5pyAccess(self._index, self._layout, source, first) as dataset:
            self._copy_band(dataset, first, target)

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        """Fill each target with the band that begins at that row."""
        index, layout, rows = self._index, self._layout, firsts.tolist()
        unit = "row" if layout.band_rows == 1 else "rows from"
        for source in distinct(sources):
            positions = np.flatnonzero(sources == source).tolist()
            path = index.place(source)[0]
            with H5pyAccess(index, layout, source, rows[positions[0]]) as dataset:
                for position in positions:
                    fetch.mark(path, unit, rows[position])
                    self._copy_band(dataset, rows[position], targets[position])

    def _copy_band(self, dataset: h5py.Dataset, first: int, target: Array) -> None:
        band = values_at(dataset, self._layout, (slice(first, first + self._layout.band_rows),))
        target[: len(band)] = band

    def read_chunks(self, sources: Array, corners: Array, targets: Targets) -> None:
        """Fill each target with the bytes, in stored order, of the chunk at that corner."""
        for source, corner, target in zip(sources.tolist(), corners.tolist(), targets, strict=True):
            target[:] = chunk_through_h5py(self._index, self._layout, source, corner)


class DirectDecoder:
    """This decoder finds chunks in their files, and undoes their filters itself, on threads.

    `_decode_each` is the general path. Its one shortcut is for many small chunks, around each of
    which Python would do more work than the codec does.

    With `as_stored`, a target is contiguous memory for a whole chunk. Otherwise it has any strides,
    has the sample axis first, and may end before the chunk does.
    """

    def __init__(self, index: ColumnIndex, layout: Layout, chunk_index: ChunkIndex) -> None:
        assert layout.chunks is not None
        self._index, self._layout, self._chunk_index = index, layout, chunk_index
        self._chunks, self._chunk_bytes = layout.chunks, layout.chunk_bytes
        self._dtype = layout.element.dtype
        self._strides, item = chunk_strides(layout), self._dtype.itemsize
        self._plane_strides = (self._chunk_bytes // item, *(one // item for one in self._strides))
        """The strides of a shuffled chunk's bytes, with a first axis for the bytes of a value."""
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

    def read_band(self, source: int, first: int, target: Array) -> None:
        """Fill the target with the band that begins at that row."""
        if self._band_is_chunk:
            number = self._chunk_index.first_band(source) + first // self._chunks[0]
            self._decode_each(True, [(number, source, target)])
        else:
            self.read_bands(np.array([source]), np.array([first]), [target])

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        """Fill each target with the band that begins at that row."""
        bands = self._chunk_index.locate(sources, firsts)[0]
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
        """Decode the chunks with these numbers."""
        self._index.files.prefetch(self._ranges(sources, numbers))
        if as_stored and self._chunk_bytes <= SMALL_CHUNK and len(numbers) >= _MANY:
            left = self._decode_small(sources, numbers, targets)
            sources = sources[left]
            numbers = numbers[left]
            targets = [targets[k] for k in left]
        each = zip(numbers.tolist(), sources.tolist(), targets, strict=True)
        # File by file, since there may be more files than descriptors.
        jobs = iter(sorted(each, key=operator.itemgetter(0)))
        threads = 1
        if self._suits_threads and self._chunk_bytes * len(numbers) >= _THREADED_WORK:
            threads = min(threads_to_spare(), len(numbers))
        run_all(functools.partial(self._decode_each, as_stored), [jobs] * threads)

    def _ranges(self, sources: Array, numbers: Array) -> Iterator[tuple[int, int, int]]:
        """Yield the file, offset and size of each of these chunks that was written."""
        found = self._chunk_index
        for source, number in zip(sources.tolist(), numbers.tolist(), strict=True):
            offset = found.offsets.item(number)
            if offset != UNWRITTEN:
                yield self._index.file.item(source), offset, found.sizes.item(number)

    def _decode_each(self, as_stored: bool, jobs: Iterable[_ChunkJob]) -> None:
        """Decode jobs until none is left. Other threads may be taking from the same iterator."""
        index, found, nbytes = self._index, self._chunk_index, self._chunk_bytes
        scratch, last_source = None, -1
        for number, source, target in jobs:
            if source != last_source:
                last_source = source
                file = index.files.source(index.file.item(source))
            mask = found.masks.item(number)
            pipeline = self._pipelines.get(mask) or self._pipeline(mask)
            in_place = as_stored and not pipeline.leaves_shuffled
            if scratch is None and not in_place:
                scratch = np.empty(nbytes, _BYTE)
            out: Any = np.ndarray(nbytes, _BYTE, target) if in_place else scratch
            offset, size = found.offsets.item(number), found.sizes.item(number)
            may_be_raw = size == self._doubtful_size and not mask
            try:
                if offset == UNWRITTEN or (may_be_raw and self._is_edge(source, number)):
                    raise NeedsPlugin
                pipeline.undo(file.read(offset, size), out)
                is_shuffled = pipeline.leaves_shuffled
            except NeedsPlugin:
                self._decode_otherwise(source, number, out)
                is_shuffled = False
            except DataError:
                raise
            except (RuntimeError, ValueError) as error:
                raise self._damaged(source, number, error) from None
            if not in_place:
                self._place(out, target, is_shuffled, as_stored)

    def _place(self, chunk: Array, target: Array, is_shuffled: bool, as_stored: bool) -> None:
        """Copy a chunk's decoded bytes into its target."""
        dtype, item = self._dtype, self._dtype.itemsize
        if as_stored and is_shuffled:
            values = np.ndarray(len(chunk) // item, dtype, target)
            chunks.unshuffle(chunk.reshape(item, -1), values)
        elif as_stored:
            np.ndarray(len(chunk), _BYTE, target)[:] = chunk
        elif is_shuffled:
            planes = np.ndarray((item, *target.shape), _BYTE, chunk, 0, self._plane_strides)
            chunks.unshuffle(planes, target)
        else:
            chunks.place(np.ndarray(target.shape, dtype, chunk, 0, self._strides), target)

    def _decode_small(self, sources: Array, numbers: Array, targets: Targets) -> list[int]:
        """Decode small chunks together, and return the positions of those that were left out.

        These are unusual ones, and any that came with a damaged one, which has yet to be named.
        """
        found, files = self._chunk_index, self._index.file[sources]
        offsets = found.offsets.take(numbers)
        sizes = found.sizes.take(numbers)
        masks = found.masks.take(numbers)
        may_be_raw = (sizes == self._doubtful_size) & (masks == 0)
        is_left = (offsets == UNWRITTEN) | may_be_raw | (sizes > 2 * SMALL_CHUNK)
        order = np.lexsort((offsets, files))
        order = order[~is_left[order]]
        for mask in distinct(masks[order]):
            alike = order[masks[order] == mask]
            for first in range(0, len(alike), _AT_A_TIME):
                some = alike[first : first + _AT_A_TIME]
                stored = _read_rising(self._index.files, files[some], offsets[some], sizes[some])
                try:
                    plain = self._pipeline(mask).undo_all(stored, self._chunk_bytes)
                except (NeedsPlugin, RuntimeError, ValueError):
                    is_left[some] = True
                else:
                    _deal_out(plain, targets, some)
        return np.flatnonzero(is_left).tolist()

    def _pipeline(self, mask: int) -> FilterPipeline:
        if mask not in self._pipelines:
            self._pipelines[mask] = FilterPipeline(self._layout, mask)
        return self._pipelines[mask]

    def _decode_otherwise(self, source: int, number: int, out: Array) -> None:
        """Give the unshuffled bytes of a chunk that was never written, or that h5py has to read."""
        if self._chunk_index.offsets.item(number) == UNWRITTEN:
            out.view(self._dtype)[:] = self._layout.fill_value
        else:
            corner = self._corner(source, number)
            out[:] = chunk_through_h5py(self._index, self._layout, source, corner)

    def _damaged(self, source: int, number: int, error: Exception) -> DataError:
        path, name = self._index.place(source)
        problem = f"has a damaged chunk at row {self._corner(source, number)[0]}"
        return DataError(f"{path}: {name!r} {problem}. Copy it again ({error}).")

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


def _read_rising(file_set: FileSet, files: Array, offsets: Array, sizes: Array) -> list[bytes]:
    """Return the bytes of these ranges, which rise within each file. Near ones share a read."""
    ends = offsets + sizes
    begins = np.append(True, (offsets[1:] - ends[:-1] > _GAP) | (files[1:] != files[:-1]))
    firsts = np.flatnonzero(begins)
    starts = offsets[firsts]
    lengths = np.maximum.reduceat(ends, firsts) - starts
    reads = zip(files[firsts].tolist(), starts.tolist(), lengths.tolist(), strict=True)
    pieces = []
    for file, own in itertools.groupby(reads, operator.itemgetter(0)):
        source = file_set.source(file)
        pieces += [source.read(start, length) for _, start, length in own]
    data, shifts = b"".join(pieces), np.cumsum(lengths) - lengths - starts
    places = offsets + shifts[np.cumsum(begins) - 1]
    spans = zip(places.tolist(), (places + sizes).tolist(), strict=True)
    return [data[start:stop] for start, stop in spans]


def _deal_out(plain: Array, targets: Targets, positions: Array) -> None:
    """Copy each row of bytes into the target at its position."""
    values = np.ndarray((len(positions), *targets[0].shape), targets[0].dtype, plain)
    if isinstance(targets, np.ndarray):
        targets[positions] = values
        return
    for position, value in zip(positions.tolist(), values, strict=True):
        targets[position][...] = value
