"""Reading uncompressed rows and regions straight from the file."""

import math
import os

import numpy as np

from torchdata_ext.compose.regions import Picks
from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.hdf5.scan.chunk_index import UNWRITTEN, ChunkIndex
from torchdata_ext.hdf5.scan.column_index import ColumnIndex, HDF5Files
from torchdata_ext.hdf5.scan.layout import Layout, front_first
from torchdata_ext.hdf5.stores.base import PickedRows, Reader, as_bytes, flat_bytes, origins_at
from torchdata_ext.hdf5.stores.boxes import Boxes, split, strides_of
from torchdata_ext.hdf5.stores.strided import read_strided
from torchdata_ext.kernels.boxes import copy_boxes
from torchdata_ext.storage.local import LocalFile

_PIECES = 1 << 18  # At a time, to bound the index arrays.
_SHORT = 4096
_ONE_READ = 256 * 1024  # More bytes than this are copied sooner from a mapping.


_HAS_PREADV = hasattr(os, "preadv")


def _read_at(files: HDF5Files, number: int, offset: int, out: Array) -> None:
    """Fill a small array from one place in a file."""
    file = files.source(number)
    # Making a view of the bytes costs half as much as reading them does.
    if _HAS_PREADV and type(file) is LocalFile and os.preadv(file.fd, (out,), offset) == out.nbytes:  # type: ignore[arg-type]
        return
    file.read_ranges([(offset, flat_bytes(out).data)])


class ContiguousReader(Reader):
    """This reader gathers rows of contiguous datasets by their byte offsets."""

    def __init__(self, index: ColumnIndex, layout: Layout) -> None:
        super().__init__(index, layout)
        self._row_bytes = layout.row_bytes
        self.strides = strides_of((1, *layout.row_shape), layout.element.dtype.itemsize)

    def read(self, sources: Array, rows: Array, out: Array) -> None:
        if self.layout.axis:
            return self.read_spans(sources, rows, out[:, None])
        offsets = self.index.offset[sources] + rows * self._row_bytes
        self.index.files.gather(self.index.file[sources], offsets, as_bytes(out), self.total)

    def read_spans(self, sources: Array, firsts: Array, out: Array) -> None:
        if not self.layout.axis:
            return self.read(sources, firsts, out)
        PickedRows(self, tuple(map(range, self.layout.row_shape))).read_spans(sources, firsts, out)

    def read_run(self, source: int, first: int, out: Array) -> None:
        if self.layout.axis or out.nbytes > _ONE_READ:
            return super().read_run(source, first, out)
        index = self.index
        offset = index.offset.item(source) + first * self._row_bytes
        _read_at(index.files, index.file.item(source), offset, out)

    def stretch_of(self, picks: Picks) -> int | None:
        """Return how far from its origin a region begins, if it is one stretch of bytes."""
        start, run = 0, self.layout.element.dtype.itemsize
        for pick, stride in zip(picks[::-1], self.strides[::-1], strict=True):
            if self.layout.axis or not isinstance(pick, range) or (len(pick) > 1 and pick.step * stride != run):
                return None
            start, run = start + pick.start * stride, run * len(pick)
        return start

    def read_stretches(self, sources: Array, offsets: Array, out: Array) -> bool:
        """Fill `out[k]` from `offsets[k]` on in the data of `sources[k]`. Return False to leave them to boxes."""
        files, numbers, rows = self.index.files, self.index.file[sources], as_bytes(out)
        if rows.shape[1] < _SHORT and files.mapped(numbers, rows.shape[1], self.total) is None:
            return False  # Neighbours then share a read.
        files.gather(numbers, self.index.offset[sources] + offsets, rows, self.total)
        return True

    def read_region(self, sources: Array, origins: Array, picks: Picks, out: Array, *, once: bool = False) -> None:
        """A region that is one stretch of bytes, such as some steps of a trajectory, is gathered as rows are."""
        start = self.stretch_of(picks)
        if start is None or not self.read_stretches(sources, origins @ self.strides + start, out):
            super().read_region(sources, origins, picks, out, once=once)

    def read_boxes(self, boxes: Boxes, out: Array) -> None:
        index, layout = self.index, self.layout
        # The strides of the axes that are stored before the sample axis depend on the number of rows.
        lengths = distinct(index.rows[boxes.sources]) if layout.axis else [1]
        for length in lengths:
            some = boxes if len(lengths) == 1 else boxes.at(index.rows[boxes.sources] == length)
            stored = strides_of(layout.stored_order((length, *layout.row_shape)), out.itemsize)
            strides = front_first(stored, layout.axis)
            offsets = index.offset[some.sources] + some.starts @ strides
            read_strided(
                index.files, some._replace(sources=index.file[some.sources]), offsets, strides, out, self.total
            )


class PlainChunkReader(Reader):
    """This reader gathers rows from uncompressed chunks.

    A row is one piece from each chunk of its band. The rest of those chunks is never read.
    """

    chunk_index: ChunkIndex

    def __init__(self, index: ColumnIndex, layout: Layout) -> None:
        super().__init__(index, layout)
        assert layout.chunks is not None
        self.chunk_index = ChunkIndex(index, layout)
        self._piece, self._grid = layout.chunks[1:], layout.grid
        self._piece_bytes = math.prod(self._piece) * layout.element.dtype.itemsize
        self._padded = tuple(count * size for count, size in zip(self._grid, self._piece, strict=True))
        # Pieces are already in row order if they tile the row and are runs of its bytes.
        cut = max((axis for axis, count in enumerate(self._grid) if count > 1), default=0)
        self._in_order = self._padded == layout.row_shape and all(size == 1 for size in self._piece[:cut])

    def read(self, sources: Array, rows: Array, out: Array) -> None:
        step = max(1, _PIECES // math.prod(self._grid))
        for first in range(0, len(rows), step):
            some = slice(first, first + step)
            self._read(sources[some], rows[some], out[some])

    def read_run(self, source: int, first: int, out: Array) -> None:
        chunk_index, rows = self.chunk_index, self.chunk_index.band_rows
        if self._piece == self.layout.row_shape and out.nbytes <= _ONE_READ and first % rows + len(out) <= 2 * rows:
            band, within = chunk_index.first_band(source) + first // rows, first % rows
            if not chunk_index.has_gaps:
                files, file, count = self.index.files, self.index.file.item(source), rows - within
                _read_at(files, file, chunk_index.offsets.item(band) + within * self._piece_bytes, out[:count])
                if count < len(out):
                    _read_at(files, file, chunk_index.offsets.item(band + 1), out[count:])
                return None
        if self._in_order or out.nbytes <= _ONE_READ:
            return super().read_run(source, first, out)
        # As a region it is copied once, whereas the pieces of rows are gathered and then sorted.
        origins = origins_at(np.array([first]), out.ndim)
        self.read_region(np.array([source]), origins, tuple(map(range, out.shape)), out[None])

    def _read(self, sources: Array, rows: Array, out: Array) -> None:
        bands, within = self.chunk_index.locate(sources, rows)
        starts = self.chunk_index.offsets[bands]
        pieces = out if self._in_order else np.empty((len(rows), *self._grid, *self._piece), out.dtype)
        flat = pieces.reshape(starts.size, -1)
        files = np.repeat(self.index.file[sources], starts.shape[1])
        offsets = (starts + (within * self._piece_bytes)[:, None]).ravel()
        if self.chunk_index.has_gaps:
            written = starts.ravel() != UNWRITTEN
            flat[~written] = self.fill_value()
            if written.any():
                some = np.empty((int(written.sum()), flat.shape[1]), out.dtype)
                self.index.files.gather(files[written], offsets[written], as_bytes(some), self.total)
                flat[written] = some
        else:
            self.index.files.gather(files, offsets, as_bytes(flat), self.total)
        if not self._in_order:
            axes = len(self._grid)
            order = [0, *(axis for k in range(1, axes + 1) for axis in (k, k + axes))]
            padded = pieces.transpose(order).reshape(len(rows), *self._padded)
            out[...] = padded[(slice(None), *map(slice, self.layout.row_shape))]

    def read_boxes(self, boxes: Boxes, out: Array) -> None:
        chunks = (self.chunk_index.band_rows, *self._piece)
        boxes, strides = split(boxes, chunks)[0], strides_of(chunks, out.itemsize)
        numbers = self.chunk_index.chunks_at(boxes.sources, boxes.starts)
        starts = self.chunk_index.offsets.reshape(-1)[numbers]
        if self.chunk_index.has_gaps:
            written = starts != UNWRITTEN
            records = boxes.at(~written).records(np.zeros((~written).sum(), np.int64), [0] * len(chunks), out)
            fill = np.frombuffer(self.layout.fill or bytes(out.itemsize), np.uint8)
            copy_boxes(fill, *records, out.itemsize, flat_bytes(out))
            boxes, starts = boxes.at(written), starts[written]
        if len(starts):
            offsets, files = starts + boxes.starts % chunks @ strides, self.index.file[boxes.sources]
            read_strided(self.index.files, boxes._replace(sources=files), offsets, strides, out, self.total)
