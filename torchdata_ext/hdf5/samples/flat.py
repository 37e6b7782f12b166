"""Rows that n + 1 offsets cut from a flat array: ragged ones, and those of a sparse matrix."""

import dataclasses
import itertools

import numpy as np

from torchdata_ext.compose.regions import Pick, Picks, as_places
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.index.layout import BYTES
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.read.boxes import Boxes
from torchdata_ext.hdf5.read.reader import origins_at
from torchdata_ext.hdf5.read.table import Table
from torchdata_ext.hdf5.samples import values
from torchdata_ext.hdf5.samples.decoding import conversion_of
from torchdata_ext.hdf5.samples.dense import DenseField, View
from torchdata_ext.hdf5.samples.rows import RowField, Setting
from torchdata_ext.kernels.sparse import densify


class _Flat:
    """This reads runs of rows from a flat dataset, and gives them end to end."""

    def __init__(self, parts: Parts, column: Column, cache_bytes: int) -> None:
        self.table, self.conversion = Table(parts, cache_bytes, banded=False), conversion_of(parts, column)
        layouts = self.table.layouts
        self._stored_shape = layouts[0].row_shape
        self.row_shape = self.conversion.shape(self._stored_shape, layouts[0].element)
        for number, layout in enumerate(layouts):
            if layout.row_shape != self._stored_shape:
                here, there = (parts.where_with(layouts, k) for k in (0, number))
                raise DataError(f"{here} has rows of shape {self._stored_shape}, but {there} has {layout.row_shape}.")

    def read(self, sources: Array, starts: Array, counts: Array) -> Array:
        total, shape, axes = int(counts.sum()), self._stored_shape, 1 + len(self._stored_shape)
        out = np.empty((total, *self.row_shape), self.conversion.dtype)
        if not out.size:
            return out
        sizes = np.empty((len(counts), axes), np.int64)
        sizes[:, 0], sizes[:, 1:] = counts, shape
        targets = origins_at(np.cumsum(counts) - counts, axes)
        boxes = Boxes(sources, origins_at(starts, axes), sizes, targets, (1,) * axes)
        boxes = boxes if counts.all() else boxes.at(counts > 0)
        for number, chosen in self.table.shares(boxes.sources):
            reader, own = self.table.readers[number], boxes.at(chosen)
            if self.conversion.is_copy(reader.layout.element):
                reader.read_boxes(own, out)
                continue
            lengths = own.counts[:, 0]
            places = np.cumsum(lengths) - lengths
            raw = np.empty((lengths.sum(), *shape), reader.layout.element.dtype)
            reader.read_boxes(own._replace(targets=origins_at(places, axes)), raw)
            some = out if len(raw) == total else np.empty((len(raw), *self.row_shape), out.dtype)
            self.conversion.apply(raw, np.repeat(own.sources, lengths), some)
            if some is not out:
                out[np.repeat(own.targets[:, 0] - places, lengths) + np.arange(len(raw))] = some
        return out


class FlatField(RowField):
    """The rows of this field lie between neighbouring offsets into a flat dataset."""

    parts: Parts

    def __init__(self, parts: Parts, column: Column, setting: Setting) -> None:
        super().__init__(column, setting)
        if self.patch:
            raise ValueError(f"{column.path!r} is sparse or has offsets, so patches can't run over its later axes.")
        offsets = parts.others["offsets"]
        self.parts, self._own_lengths = parts, offsets.rows - 1
        pairs = Setting((range(2),), offsets.rows, setting.cache_bytes)
        self._offsets = DenseField(offsets, Column(offsets.key, dtype=np.int64), pairs)

    def starts(self, sources: Array, rows: Array) -> Array:
        """Return where each of these main rows starts in the flat dataset."""
        return self.spans(sources, self._own_rows(sources, rows))[0]

    def spans(self, sources: Array, rows: Array) -> tuple[Array, Array]:
        """Return where each of the column's own rows starts in the flat dataset, and its length there."""
        starts, stops = np.asarray(self._offsets.read_samples(sources, rows, None)).T
        wrong = (starts < 0) | (stops < starts) | (stops > self.parts.rows[sources])
        if wrong.any():
            k = int(wrong.argmax())
            raise DataError(
                f"{self._offsets.parts.where(sources[k])} gives row {rows[k]} the offsets {starts[k]} and {stops[k]}. "
                f"They must rise, from 0 to at most {self.parts.rows[sources[k]]:,}."
            )
        return starts, stops - starts


class RaggedField(FlatField):
    """This field gives each row as an array of its own length, or as `bytes`."""

    def __init__(self, parts: Parts, column: Column, setting: Setting) -> None:
        super().__init__(parts, column, setting)
        if self.window is not None:
            raise ValueError(f"{column.path!r} has offsets, and rows of varying length make no window.")
        self._joins_bytes = column.dtype is bytes and not conversion_of(parts, column).keeps_shape
        stored = dataclasses.replace(column, dtype=None) if self._joins_bytes else column
        self._flat = flat = _Flat(parts, stored, setting.cache_bytes)
        self.table, self.tables, self.categories = (
            flat.table,
            [flat.table, self._offsets.table],
            flat.conversion.categories,
        )
        self._select, self.ragged = column.select, not self._joins_bytes
        self._settle(column, BYTES if self._joins_bytes else flat.conversion.dtype, ())

    def _read(
        self, sources: Array, rows: Array, window: Pick | None, corners: Array | None, picks: Picks | None
    ) -> values.Rows:
        starts, counts = self.spans(sources, rows)
        flat = self._flat.read(sources, starts, counts)
        found = [flat[start:stop] for start, stop in itertools.pairwise([0, *np.cumsum(counts).tolist()])]
        if self._select is not None:
            found = [self._selected(*one) for one in zip(found, sources.tolist(), rows.tolist(), strict=True)]
        return (
            np.fromiter((row.tobytes() for row in found), object, len(found)).view(BYTES)
            if self._joins_bytes
            else found
        )

    def _selected(self, value: Array, source: int, row: int) -> Array:
        try:
            return np.array(value[self._select], value.dtype)
        except IndexError as error:
            raise DataError(f"select doesn't fit row {row} of {self.parts.where(source)}: {error}.") from None

    def lengths(self, sources: Array, rows: Array) -> Array:
        counts = self.spans(sources, self._own_rows(sources, rows))[1]
        if self._select is None:
            return counts
        sizes, firsts, inverse = np.unique(counts, return_index=True, return_inverse=True)
        stand_ins = [np.empty((size, *self._flat.row_shape), []) for size in sizes]
        shapes = [self._selected(one, sources[k], rows[k]).shape for one, k in zip(stand_ins, firsts, strict=True)]
        return np.array([(*shape, 1)[0] for shape in shapes], np.int64)[inverse]


class SparseField(FlatField):
    """This field gives the rows of a compressed sparse matrix as dense ones."""

    def __init__(self, parts: Parts, column: Column, setting: Setting) -> None:
        super().__init__(parts, column, setting)
        self._width = width = parts.widths[0]
        for source, other in enumerate(parts.widths):
            if other != width:
                raise DataError(
                    f"{parts.where(0)} has rows of {width:,} values, but {parts.where(source)} {other:,}. Write them "
                    "with the same columns, or open them as separate datasets."
                )
        self._values = _Flat(parts, column, setting.cache_bytes // 2)
        self._indices = _Flat(parts.others["indices"], Column("indices"), setting.cache_bytes // 2)
        if self._values.conversion.dtype.kind not in "biufc" or self._indices.conversion.dtype.kind not in "iu":
            raise DataError(f"{parts.where(0)} is part of a sparse matrix, which must have numbers at integer indices.")
        self.table, self.tables = self._values.table, [self._values.table, self._indices.table, self._offsets.table]
        self._view = View(column.select, (width,), parts.where(0))
        self._kept, self._places = len(self._view.picks[0]), None
        if self._kept < width:
            self._places = np.full(width, -1)
            self._places[as_places(self._view.picks[0])] = np.arange(self._kept)
        self._settle(column, self._values.conversion.dtype, self._view.shape)

    def _read(
        self, sources: Array, rows: Array, window: Pick | None, corners: Array | None, picks: Picks | None
    ) -> values.Rows:
        starts, counts = self.spans(sources, rows)
        found, indices = self._values.read(sources, starts, counts), self._indices.read(sources, starts, counts)
        out = values.new_batch((len(rows), *self._view.shape), self.dtype)
        in_place = self._view.only_reshapes
        dense = out.reshape(len(rows), self._kept) if in_place else np.empty((len(rows), self._kept), self.dtype)
        if (wrong := densify(found, indices, counts, self._width, self._places, dense)) is not None:
            where = self._indices.table.parts.where(sources[wrong])
            raise DataError(f"{where} has an index outside the {self._width:,} values of row {rows[wrong]}.")
        if not in_place:
            out[...] = self._view.finish(dense)
        return out
