"""Rows that n + 1 offsets cut from a flat array: ragged ones, and those of a sparse matrix."""

import dataclasses
import itertools

import numpy as np

from torchdata_ext.compose.regions import as_places
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, sample_axis
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.convert.decoding import conversion_of
from torchdata_ext.hdf5.readers.base import RowOptions, RowReader, RowRequest
from torchdata_ext.hdf5.readers.dense import DenseReader
from torchdata_ext.hdf5.readers.views import RowView
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import BYTES
from torchdata_ext.hdf5.stores.base import origins_at
from torchdata_ext.hdf5.stores.boxes import Boxes
from torchdata_ext.hdf5.stores.column_stores import ColumnStores
from torchdata_ext.kernels.sparse import densify


class _FlatValues:
    """This reads runs of rows from a flat dataset, and gives them end to end."""

    def __init__(self, index: ColumnIndex, column: Column, cache_bytes: int) -> None:
        self.stores = ColumnStores(index, cache_bytes, banded=False)
        self.conversion = conversion_of(index, column)
        layouts = self.stores.layouts
        self._stored_shape = layouts[0].row_shape
        self.row_shape = self.conversion.shape(self._stored_shape, layouts[0].element)
        for number, layout in enumerate(layouts):
            if layout.row_shape != self._stored_shape:
                here, there = (index.where_with(layouts, k) for k in (0, number))
                raise DataError(
                    f"{here} has rows of shape {self._stored_shape}, but {there} has "
                    f"{layout.row_shape}."
                )

    def read(self, sources: Array, starts: Array, counts: Array) -> Array:
        """Return `counts[k]` rows from `starts[k]` on in each of the sources."""
        total = int(counts.sum())
        shape = self._stored_shape
        axes = 1 + len(self._stored_shape)
        out = np.empty((total, *self.row_shape), self.conversion.dtype)
        if not out.size:
            return out
        sizes = np.empty((len(counts), axes), np.int64)
        sizes[:, 0], sizes[:, 1:] = counts, shape
        targets = origins_at(np.cumsum(counts) - counts, axes)
        boxes = Boxes(sources, origins_at(starts, axes), sizes, targets, (1,) * axes)
        if not counts.all():
            boxes = boxes.at(counts > 0)
        for number, chosen in self.stores.shares(boxes.sources):
            store, own = self.stores.by_layout[number], boxes.at(chosen)
            if self.conversion.is_copy(store.layout.element):
                store.read_boxes(own, out)
                continue
            lengths = own.counts[:, 0]
            places = np.cumsum(lengths) - lengths
            raw = np.empty((lengths.sum(), *shape), store.layout.element.dtype)
            store.read_boxes(own._replace(targets=origins_at(places, axes)), raw)
            some = out if len(raw) == total else np.empty((len(raw), *self.row_shape), out.dtype)
            self.conversion.apply(raw, np.repeat(own.sources, lengths), some)
            if some is not out:
                out[np.repeat(own.targets[:, 0] - places, lengths) + np.arange(len(raw))] = some
        return out


class OffsetsReader(RowReader):
    """The rows of this reader lie between neighbouring offsets into a flat dataset."""

    index: ColumnIndex

    def __init__(self, index: ColumnIndex, column: Column, row_options: RowOptions) -> None:
        super().__init__(column, row_options)
        if self.patch:
            raise ValueError(
                f"{column.path!r} is sparse or has offsets, so patches can't run over its later "
                "axes."
            )
        if isinstance(column.axis, tuple) and self.window and sample_axis(column) not in (0, -2):
            raise ValueError(
                f"{column.path!r} is sparse or has offsets, so its rows come first in a sample. "
                f"Write axis={sample_axis(column)}."
            )
        offsets = index.others["offsets"]
        self.index, self._own_lengths = index, offsets.rows - 1
        pairs = RowOptions((range(2),), offsets.rows, row_options.cache_bytes)
        self._offsets = DenseReader(offsets, Column(offsets.key, dtype=np.int64), pairs)

    def starts(self, sources: Array, rows: Array) -> Array:
        """Return where each of these main rows starts in the flat dataset."""
        return self.spans(sources, self.own_rows(sources, rows))[0]

    def spans(self, sources: Array, rows: Array) -> tuple[Array, Array]:
        """Return the start and length in the flat dataset of each of the column's own rows."""
        starts, stops = np.asarray(self._offsets.read_samples(sources, rows, None)).T
        wrong = (starts < 0) | (stops < starts) | (stops > self.index.rows[sources])
        if wrong.any():
            k = int(wrong.argmax())
            raise DataError(
                f"{self._offsets.index.where(sources[k])} gives row {rows[k]} the offsets "
                f"{starts[k]} and {stops[k]}. They must rise, from 0 to at most "
                f"{self.index.rows[sources[k]]:,}."
            )
        return starts, stops - starts


class RaggedReader(OffsetsReader):
    """This reader gives each row as an array of its own length, or as `bytes`."""

    def __init__(self, index: ColumnIndex, column: Column, row_options: RowOptions) -> None:
        super().__init__(index, column, row_options)
        if self.window is not None:
            raise ValueError(
                f"{column.path!r} has offsets, and rows of varying length make no window."
            )
        self._joins_bytes = column.dtype is bytes and not conversion_of(index, column).keeps_shape
        stored = dataclasses.replace(column, dtype=None) if self._joins_bytes else column
        self._flat = flat = _FlatValues(index, stored, row_options.cache_bytes)
        self.stores, self.all_stores = flat.stores, [flat.stores, self._offsets.stores]
        self.categories = flat.conversion.categories
        self._select, self.ragged = column.select, not self._joins_bytes
        self._settle(column, BYTES if self._joins_bytes else flat.conversion.dtype, ())

    def _read(self, request: RowRequest) -> values.ColumnValues:
        sources, rows = request.sources, request.rows
        starts, counts = self.spans(sources, rows)
        flat = self._flat.read(sources, starts, counts)
        edges = [0, *np.cumsum(counts).tolist()]
        found = [flat[start:stop] for start, stop in itertools.pairwise(edges)]
        if self._select is not None:
            found = list(map(self._selected, found, sources.tolist(), rows.tolist()))
        if self._joins_bytes:
            return np.fromiter((row.tobytes() for row in found), object, len(found)).view(BYTES)
        return found

    def _selected(self, value: Array, source: int, row: int) -> Array:
        try:
            return np.array(value[self._select], value.dtype)
        except IndexError as error:
            raise DataError(
                f"select doesn't fit row {row} of {self.index.where(source)}: {error}."
            ) from None

    def lengths(self, sources: Array, rows: Array) -> Array:
        counts = self.spans(sources, self.own_rows(sources, rows))[1]
        if self._select is None:
            return counts
        sizes, firsts, inverse = np.unique(counts, return_index=True, return_inverse=True)
        lengths = []
        for size, k in zip(sizes, firsts, strict=True):
            stand_in = np.empty((size, *self._flat.row_shape), [])  # Its values take no bytes.
            shape = self._selected(stand_in, sources[k], rows[k]).shape
            lengths.append(shape[0] if shape else 1)
        return np.array(lengths, np.int64)[inverse]


class SparseReader(OffsetsReader):
    """This reader gives the rows of a compressed sparse matrix as dense ones."""

    def __init__(self, index: ColumnIndex, column: Column, row_options: RowOptions) -> None:
        super().__init__(index, column, row_options)
        self._width = width = index.widths[0]
        for source, other in enumerate(index.widths):
            if other != width:
                raise DataError(
                    f"{index.where(0)} has rows of {width:,} values, but {index.where(source)} "
                    f"{other:,}. Write them with the same columns, or open them as separate "
                    "datasets."
                )
        cache_bytes = row_options.cache_bytes // 2
        self._values = _FlatValues(index, column, cache_bytes)
        self._indices = _FlatValues(index.others["indices"], Column("indices"), cache_bytes)
        has_numbers = self._values.conversion.dtype.kind in "biufc"
        if not has_numbers or self._indices.conversion.dtype.kind not in "iu":
            raise DataError(
                f"{index.where(0)} is part of a sparse matrix, which must have numbers at integer "
                "indices."
            )
        self.stores = self._values.stores
        self.all_stores = [self.stores, self._indices.stores, self._offsets.stores]
        self._view = RowView(column.select, (width,), index.where(0))
        self._kept, self._places = len(self._view.picks[0]), None
        if self._kept < width:
            self._places = np.full(width, -1)
            self._places[as_places(self._view.picks[0])] = np.arange(self._kept)
        self._settle(column, self._values.conversion.dtype, self._view.shape)

    def _read(self, request: RowRequest) -> values.ColumnValues:
        sources, rows = request.sources, request.rows
        starts, counts = self.spans(sources, rows)
        found = self._values.read(sources, starts, counts)
        indices = self._indices.read(sources, starts, counts)
        out = values.new_batch((len(rows), *self._view.shape), self.dtype)
        in_place, shape = self._view.only_reshapes, (len(rows), self._kept)
        dense = out.reshape(shape) if in_place else np.empty(shape, self.dtype)
        wrong = densify(found, indices, counts, self._width, self._places, dense)
        if wrong is not None:
            where = self._indices.stores.index.where(sources[wrong])
            raise DataError(
                f"{where} has an index outside the {self._width:,} values of row {rows[wrong]}."
            )
        if not in_place:
            out[...] = self._view.finish(dense)
        return out
