"""The store for bytes that need no decoding: contiguous datasets and uncompressed chunks.

Values go straight from the file into the batch, out of a mapping or by reads of merged ranges.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np

from torchdata_ext.compose.regions import Picks
from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.hdf5.scan.chunk_index import UNWRITTEN, ChunkIndex
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout, front_first
from torchdata_ext.hdf5.stores import base
from torchdata_ext.hdf5.stores.base import LayoutStore, as_bytes, origins_at, spanned_bytes
from torchdata_ext.hdf5.stores.boxes import Boxes, split, strides_of
from torchdata_ext.hdf5.stores.cache import Targets
from torchdata_ext.hdf5.stores.strided import read_strided
from torchdata_ext.kernels.boxes import copy_boxes

_PIECES = 1 << 18  # At a time, to bound the index arrays.
_BLOCK_ROWS = 1 << 19  # Likewise.
_SHORT = 4096  # Unless they are mapped, shorter regions gain by sharing a read with neighbours.


class PlainStore(LayoutStore):
    """This store finds values by arithmetic on byte offsets.

    In a contiguous dataset a row is one piece. In uncompressed chunks it is one piece from each
    chunk of its band, and the rest of those chunks is never read.
    """

    def __init__(self, index: ColumnIndex, layout: Layout, picks: Picks | None) -> None:
        super().__init__(index, layout, picks, has_whole_rows=not layout.axis)
        item = layout.element.dtype.itemsize
        self._strides = np.array(strides_of((1, *layout.row_shape), item))
        self.is_contiguous = layout.chunks is None and not layout.axis
        """Whether the rows of a source lie end to end in its file."""
        self._piece = layout.row_shape
        self._grid = (1,) * len(layout.row_shape)
        """The shape of a piece, and how many of them a row has on each axis."""
        if layout.chunks is not None:
            self.chunk_index = ChunkIndex(index, layout)
            self._piece, self._grid = layout.chunks[1:], layout.grid
        self._piece_bytes = math.prod(self._piece) * item
        self._piece_is_row = self._piece == layout.row_shape
        self._padded = tuple(map(operator.mul, self._grid, self._piece))
        # Pieces are already in row order if they tile the row and are runs of its bytes.
        cut = max((axis for axis, count in enumerate(self._grid) if count > 1), default=0)
        self._in_order = self._padded == layout.row_shape and math.prod(self._piece[:cut]) == 1

    def _read_whole_rows(self, sources: Array, rows: Array, out: Array) -> None:
        if self.chunk_index is None:
            self._gather(sources, rows * self._piece_bytes, out)
            return
        step = max(1, _PIECES // math.prod(self._grid))
        for first in range(0, len(rows), step):
            some = slice(first, first + step)
            self._gather_from_chunks(self.chunk_index, sources[some], rows[some], out[some])

    def _gather(self, sources: Array, offsets: Array, out: Array) -> None:
        """Fill `out[k]` from `offsets[k]` on in the contiguous data of `sources[k]`."""
        index = self.index
        in_files = index.offset[sources] + offsets
        index.files.gather(index.file[sources], in_files, as_bytes(out), self.total)

    def _gather_from_chunks(
        self,
        chunk_index: ChunkIndex,
        sources: Array,
        rows: Array,
        out: Array,
    ) -> None:
        bands, within = chunk_index.locate(sources, rows)
        starts, files = chunk_index.offsets[bands], self.index.files
        numbers = np.repeat(self.index.file[sources], starts.shape[1])
        offsets = (starts + (within * self._piece_bytes)[:, None]).ravel()
        pieces = out
        if not self._in_order:
            pieces = np.empty((len(rows), *self._grid, *self._piece), out.dtype)
        flat = pieces.reshape(starts.size, -1)
        if chunk_index.has_gaps:
            written = starts.ravel() != UNWRITTEN
            flat[~written] = self.layout.fill_value
            if written.any():
                some = np.empty((int(written.sum()), flat.shape[1]), out.dtype)
                files.gather(numbers[written], offsets[written], as_bytes(some), self.total)
                flat[written] = some
        else:
            files.gather(numbers, offsets, as_bytes(flat), self.total)
        if not self._in_order:
            axes = len(self._grid)
            order = [0, *(axis for k in range(1, axes + 1) for axis in (k, k + axes))]
            padded = pieces.transpose(order).reshape(len(rows), *self._padded)
            out[...] = padded[(slice(None), *map(slice, self.layout.row_shape))]

    def read_boxes(self, boxes: Boxes, out: Array, keep: bool = True) -> None:
        if self.chunk_index is not None:
            self._read_boxes_from_chunks(self.chunk_index, boxes, out)
            return
        index, layout = self.index, self.layout
        # The strides of the axes that are stored before the sample axis depend on the rows' number.
        lengths = distinct(index.rows[boxes.sources]) if layout.axis else [1]
        for length in lengths:
            some = boxes if len(lengths) == 1 else boxes.at(index.rows[boxes.sources] == length)
            stored = strides_of(layout.stored_order((length, *layout.row_shape)), out.itemsize)
            strides = front_first(stored, layout.axis)
            self._copy_boxes(some, index.offset[some.sources] + some.starts @ strides, strides, out)

    def _read_boxes_from_chunks(self, chunk_index: ChunkIndex, boxes: Boxes, out: Array) -> None:
        shape = (chunk_index.band_rows, *self._piece)
        boxes = split(boxes, shape)[0]
        strides = strides_of(shape, out.itemsize)
        numbers = chunk_index.chunks_at(boxes.sources, boxes.starts)
        starts = chunk_index.offsets.reshape(-1)[numbers]
        if chunk_index.has_gaps:
            written = starts != UNWRITTEN
            gaps = boxes.at(~written)
            # Strides of 0 repeat the one fill value.
            records = gaps.records(np.zeros(len(gaps.sources), np.int64), [0] * len(shape), out)
            fill = np.frombuffer(self.layout.fill or bytes(out.itemsize), np.uint8)
            copy_boxes(fill, *records, out.itemsize, spanned_bytes(out))
            boxes, starts = boxes.at(written), starts[written]
        if len(starts):
            self._copy_boxes(boxes, starts + boxes.starts % shape @ strides, strides, out)

    def _copy_boxes(self, boxes: Boxes, offsets: Array, strides: Sequence[int], out: Array) -> None:
        in_files = boxes._replace(sources=self.index.file[boxes.sources])
        read_strided(self.index.files, in_files, offsets, strides, out, self.total)

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        """Fetch blocks of small remote rows, since a request for each row would take far longer."""
        assert self.bands is not None
        step = max(1, _BLOCK_ROWS // self.bands.rows)
        counts = np.minimum(self.bands.rows, self.index.rows[sources] - firsts)
        for first in range(0, len(targets), step):
            some = slice(first, first + step)
            self._read_blocks(sources[some], firsts[some], counts[some], targets[some])

    def _read_blocks(self, sources: Array, firsts: Array, counts: Array, targets: Targets) -> None:
        starts, total = np.cumsum(counts) - counts, int(counts.sum())
        out = np.empty((total, *targets[0].shape[1:]), targets[0].dtype)
        rows = np.arange(total) + np.repeat(firsts - starts, counts)
        self._read_uncached(np.repeat(sources, counts), rows, out)
        for target, start, count in zip(targets, starts.tolist(), counts.tolist(), strict=True):
            target[:count] = out[start : start + count]

    # The rest is for values that lie in one stretch of bytes, however they were asked for.

    def read_windows(self, sources: Array, firsts: Array, out: Array) -> None:
        if self.is_contiguous and self.bands is None and self._picks is None:
            self._gather(sources, firsts * self._piece_bytes, out)
        else:
            super().read_windows(sources, firsts, out)

    def read_region(
        self,
        sources: Array,
        origins: Array,
        picks: Picks,
        out: Array,
        keep: bool = True,
    ) -> None:
        start = self._pattern(picks).stretch_start if self.is_contiguous else None
        if start is None or not out.flags.c_contiguous:
            super().read_region(sources, origins, picks, out, keep)
            return
        files = self.index.files
        numbers = self.index.file[sources]
        rows = as_bytes(out)
        size = rows.shape[1]
        if size < _SHORT and files.mapped(numbers, size, self.total) is None:
            super().read_region(sources, origins, picks, out, keep)
        else:
            offsets = self.index.offset[sources] + origins.dot(self._strides) + start
            files.gather(numbers, offsets, rows, self.total)

    def read_run(self, source: int, first: int, out: Array) -> None:
        index, is_small = self.index, out.nbytes <= base.ONE_READ
        if self.bands is not None:
            super().read_run(source, first, out)
        elif is_small and self.is_contiguous:
            offset = index.offset.item(source) + first * self._piece_bytes
            index.files.read_into(index.file.item(source), offset, out)
        elif not is_small and not self._in_order:
            # As a region it is copied once, whereas pieces of rows are gathered and then sorted.
            origins = origins_at(np.array([first]), out.ndim)
            self.read_region(np.array([source]), origins, tuple(map(range, out.shape)), out[None])
        elif not (is_small and self._read_run_from_chunks(source, first, out)):
            super().read_run(source, first, out)

    def _read_run_from_chunks(self, source: int, first: int, out: Array) -> bool:
        """Read a run that lies in one or two chunks of whole rows, and return False for others."""
        chunk_index = self.chunk_index
        if chunk_index is None or not self._piece_is_row:
            return False
        band, within = divmod(first, chunk_index.band_rows)
        band += chunk_index.first_band(source)  # This lists the source, and so finds its gaps.
        count = chunk_index.band_rows - within
        if chunk_index.has_gaps or len(out) > count + chunk_index.band_rows:
            return False
        files, file = self.index.files, self.index.file.item(source)
        offset = chunk_index.offsets.item(band) + within * self._piece_bytes
        end = offset + count * self._piece_bytes
        # Chunks often follow each other in the file.
        if len(out) <= count or chunk_index.offsets.item(band + 1) == end:
            files.read_into(file, offset, out)
        else:
            files.read_into(file, offset, out[:count])
            files.read_into(file, chunk_index.offsets.item(band + 1), out[count:])
        return True
