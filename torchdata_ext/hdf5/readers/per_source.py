"""Values of which a source has one: a whole dataset, or an attribute."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from torchdata_ext.compose.regions import Picks, as_places, lengths_of, taken
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, as_dtype
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.convert.conversion import ConversionRequest
from torchdata_ext.hdf5.convert.decoding import conversion_for, conversion_of
from torchdata_ext.hdf5.readers.base import ColumnReader, PlainRows
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Element
from torchdata_ext.hdf5.stores.base import as_bytes, flat_bytes
from torchdata_ext.hdf5.stores.through_h5py import H5pyAccess, values_at

_SMALL = 256 * 1024  # Reading this many bytes costs less than asking h5py for a part of them.


def _check_shapes(shapes: list[tuple[int, ...]], where: Callable[[int], str]) -> None:
    for source, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise DataError(
                f"{where(0)} has the shape {shapes[0]}, but {where(source)} has {shape}. "
                "If they differ on purpose, use Column(ragged=True)."
            )


class _PerSourceReader(ColumnReader):
    """This reader has one value for each source, which all its samples get."""

    shapes: list[tuple[int, ...]]

    def lengths(self, sources: Array, rows: Array) -> Array:
        return np.array([shape[0] if shape else 1 for shape in self.shapes], np.int64)[sources]


class WholeReader(_PerSourceReader):
    """This reader gives the whole of an HDF5 dataset in each sample's source."""

    index: ColumnIndex

    def __init__(self, index: ColumnIndex, column: Column) -> None:
        self.index, self.ragged, self.layouts = index, column.ragged, index.used_layouts()
        self._conversion = conversion = conversion_of(index, column)
        self.dtype, self.categories, self.shapes = (
            conversion.dtype,
            conversion.categories,
            index.shapes,
        )
        self.gives_none = conversion.gives_none
        if not conversion.keeps_shape:
            pairs = zip(index.shapes, index.layout.tolist(), strict=True)
            self.shapes = [
                conversion.shape(shape, self.layouts[number].element) for shape, number in pairs
            ]
        self.shape = self.shapes[0]
        if not self.ragged:
            _check_shapes(self.shapes, index.where)
        self._all_direct = all(
            not layout.declined and conversion.is_copy(layout.element) for layout in self.layouts
        )
        self._total = self.sample_bytes * len(self.shapes)
        self.reads_parts = conversion.keeps_shape and not self.ragged and self.sample_bytes > _SMALL

    def read(self, sources: Array, rows: Array) -> values.ColumnValues:
        index = self.index
        if self.ragged or not self._all_direct:
            index.files.prefetch(self._plain_ranges(sources))
        if self.ragged:
            return [
                self._one(source, np.empty(self.shapes[source], self.dtype))
                for source in sources.tolist()
            ]
        out = values.new_batch((len(sources), *self.shapes[0]), self.dtype)
        if self._all_direct and out.size:
            index.files.gather(
                index.file[sources], index.offset[sources], as_bytes(out), self._total
            )
        else:
            for position, source in enumerate(sources.tolist()):
                self._one(source, out[position, ...])
        return out

    def _plain_ranges(self, sources: Array) -> Iterator[tuple[int, int, int]]:
        """Yield the file, offset and size of each of these datasets that lies in one piece."""
        index = self.index
        for source in sources.tolist():
            layout = self.layouts[index.layout[source]]
            if not layout.declined:
                size = math.prod(index.shapes[source]) * layout.element.dtype.itemsize
                yield index.file.item(source), index.offset.item(source), size

    def bytes_in_files(self) -> PlainRows | None:
        plain = self._all_direct and not self.ragged and self.sample_bytes
        return PlainRows(self.index, 0, 0, self._total) if plain else None

    def _one(self, source: int, out: Array) -> Array:
        index = self.index
        layout = self.layouts[index.layout[source]]
        is_copy = self._conversion.is_copy(layout.element)
        raw = out if is_copy else np.empty(index.shapes[source], layout.element.dtype)
        if layout.declined:
            with H5pyAccess(index, layout, source, 0) as dataset:
                raw[...] = values_at(dataset, layout, ()) if dataset.shape else dataset[...]
        else:
            index.files.source(int(index.file[source])).read_ranges(
                [(int(index.offset[source]), flat_bytes(raw).data)]
            )
        if not is_copy:
            self._conversion.apply(raw[None], np.array([source]), out[None])
        return out

    def read_part(self, sources: Array, rows: Array, corners: Array | None, picks: Picks) -> Array:
        out = np.empty((len(sources), *lengths_of(picks)), self.dtype)
        spans = (
            [pick if isinstance(pick, range) else range(pick[0], pick[-1] + 1) for pick in picks]
            if out.size
            else []
        )
        region = tuple(slice(span.start, span.stop, span.step) for span in spans)
        inner = [
            None if pick is span else as_places(pick) - span.start
            for pick, span in zip(picks, spans, strict=False)
        ]
        for position, source in enumerate(sources.tolist() if out.size else ()):
            layout = self.layouts[self.index.layout[source]]
            with H5pyAccess(self.index, layout, source, spans[0].start) as dataset:
                raw = taken(values_at(dataset, layout, region)[None], inner)
            self._conversion.apply(
                raw, sources[position : position + 1], out[position : position + 1]
            )
        return out


class AttributeReader(_PerSourceReader):
    """This reader gives an attribute of each sample's source, or other values that are known on
    opening.
    """

    def __init__(self, found: list[Any], column: Column, where: Callable[[int], str]) -> None:
        stored = [
            np.array(value, h5py.string_dtype()) if isinstance(value, str) else np.asarray(value)
            for value in found
        ]
        elements = [Element.of(array.dtype) for array in stored]
        asked = None if column.dtype is bytes else as_dtype(column.dtype)
        conversion, ragged = (
            conversion_for(ConversionRequest(elements, asked, where, where), column),
            column.ragged,
        )
        self.categories = conversion.categories
        self.shapes = [
            conversion.shape(array.shape, element)
            for array, element in zip(stored, elements, strict=True)
        ]
        self.shape, self.ragged, self.dtype = self.shapes[0], ragged, conversion.dtype
        if not ragged:
            _check_shapes(self.shapes, where)
        arrays = [np.empty(shape, self.dtype) for shape in self.shapes]
        for source, (raw, out) in enumerate(zip(stored, arrays, strict=True)):
            conversion.apply(raw[None], np.array([source]), out[None])
        self._values = arrays if ragged else np.stack(arrays).view(self.dtype)

    def read(self, sources: Array, rows: Array) -> values.ColumnValues:
        if isinstance(self._values, list):
            return [self._values[source].copy() for source in sources.tolist()]
        return self._values[sources]
