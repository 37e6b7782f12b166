"""Values of which a source has one: a whole dataset, or an attribute."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from torchdata_ext.compose.regions import Pick, Picks, lengths_of, taken
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, as_dtype
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.convert.conversion import ConversionRequest
from torchdata_ext.hdf5.convert.decoding import conversion_for, conversion_of
from torchdata_ext.hdf5.readers.base import ColumnReader, PlainRows
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Element, Layout, describe
from torchdata_ext.hdf5.stores.base import LayoutStore, as_bytes, flat_bytes, origins_at
from torchdata_ext.hdf5.stores.column_stores import ColumnStores
from torchdata_ext.hdf5.stores.through_h5py import H5pyAccess, values_at
from torchdata_ext.system.cache import Cache

_SMALL = 256 * 1024  # Reading this many bytes costs less than asking h5py for a part of them.
_WORTH_LISTING = 2 << 20  # h5py decodes fewer bytes in about the time that listing chunks takes.
_KEPT_LISTS = 1024
_FIRST = np.zeros(1, np.int64)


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
        self.index = index
        self.ragged = column.ragged
        self.layouts = index.used_layouts()
        self._conversion = conversion = conversion_of(index, column)
        self.dtype, self.categories = conversion.dtype, conversion.categories
        self.shapes, self.gives_none = index.shapes, conversion.gives_none
        if not conversion.keeps_shape:
            elements = [self.layouts[number].element for number in index.layout.tolist()]
            self.shapes = list(map(conversion.shape, index.shapes, elements))
        self._stores: Cache[LayoutStore | None] = Cache(_KEPT_LISTS)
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
            return [self._one(k, np.empty(self.shapes[k], self.dtype)) for k in sources.tolist()]
        out = values.new_batch((len(sources), *self.shapes[0]), self.dtype)
        if self._all_direct and out.size:
            files, offsets = index.file[sources], index.offset[sources]
            index.files.gather(files, offsets, as_bytes(out), self._total)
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
        """Fill `out` with the value of one source, and return it."""
        index = self.index
        layout, shape = self.layouts[index.layout[source]], index.shapes[source]
        is_copy = self._conversion.is_copy(layout.element)
        raw = out if is_copy else np.empty(shape, layout.element.dtype)
        if not layout.declined:
            file = index.files.source(index.file.item(source))
            file.read_ranges([(index.offset.item(source), flat_bytes(raw).data)])
        elif not self._read_from_chunks(source, layout, tuple(map(range, shape)), raw):
            with H5pyAccess(index, layout, source, 0) as dataset:
                raw[...] = values_at(dataset, layout, ()) if dataset.shape else dataset[...]
        if not is_copy:
            self._conversion.apply(raw[None], np.array([source]), out[None])
        return out

    def _read_from_chunks(self, source: int, layout: Layout, picks: Picks, out: Array) -> bool:
        """Decode much of a compressed dataset as a column's rows are, or return False."""
        is_compressed = layout.storage == "chunked" and layout.filters
        if out.nbytes < _WORTH_LISTING or not (is_compressed and layout.element.is_plain):
            return False
        store = self._stores.get(source, functools.partial(self._store_for, source, layout))
        if store is None:
            return False
        size, done = store.layout.band_rows, 0
        if out.shape == self.index.shapes[source] and len(out) >= size:
            # As in a long slice, whole bands go straight into the batch.
            done = len(out) - len(out) % size
            firsts = np.arange(0, done, size)
            bands = out[:done].reshape(-1, size, *out.shape[1:])
            store.read_bands(np.zeros_like(firsts), firsts, bands)
            picks = (range(done, len(out)), *picks[1:])
        if done < len(out):
            origins = origins_at(_FIRST, len(picks))
            store.read_region(_FIRST, origins, picks, out[None, done:], keep=False)
        return True

    def _store_for(self, source: int, whole: Layout) -> LayoutStore | None:
        """Return a store that has this dataset as its one source, if we can decode its chunks.

        The scan leaves chunks out of a whole dataset's layout, so that many sizes share that.
        """
        index, shape = self.index, self.index.shapes[source]
        with H5pyAccess(index, whole, source, 0) as dataset:
            layout = describe(dataset.id, shape, whole.element, 0, dataset.file.id)[0]
        if layout.declined:
            return None
        own = index.of_one_source(source, layout, shape[0])
        return ColumnStores(own, cache_bytes=0, banded=False).by_layout[0]

    def read_part(self, sources: Array, rows: Array, corners: Array | None, picks: Picks) -> Array:
        shape = lengths_of(picks)
        out = np.empty((len(sources), *shape), self.dtype)
        if not out.size:
            return out
        slices, inner = zip(*map(_covering, picks), strict=True)
        for position, source in enumerate(sources.tolist()):
            layout = self.layouts[self.index.layout[source]]
            own = slice(position, position + 1)
            raw = np.empty((1, *shape), layout.element.dtype)
            if not self._read_from_chunks(source, layout, picks, raw[0]):
                with H5pyAccess(self.index, layout, source, slices[0].start) as dataset:
                    raw = taken(values_at(dataset, layout, slices)[None], list(inner))
            self._conversion.apply(raw, sources[own], out[own])
        return out


def _covering(pick: Pick) -> tuple[slice, Array | None]:
    """Return a slice that has all these places, and where in it they are unless they fill it."""
    if isinstance(pick, range):
        return slice(pick.start, pick.stop, pick.step), None
    return slice(int(pick[0]), int(pick[-1]) + 1, 1), pick - pick[0]


class AttributeReader(_PerSourceReader):
    """This reader gives an attribute of each sample's source, or other values known on opening."""

    def __init__(self, found: list[Any], column: Column, where: Callable[[int], str]) -> None:
        stored = list(map(_as_array, found))
        elements = [Element.of(array.dtype) for array in stored]
        asked = None if column.dtype is bytes else as_dtype(column.dtype)
        conversion = conversion_for(ConversionRequest(elements, asked, where, where), column)
        self.categories, ragged = conversion.categories, column.ragged
        self.shapes = list(map(conversion.shape, [array.shape for array in stored], elements))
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


def _as_array(value: Any) -> Array:
    if isinstance(value, str):
        return np.array(value, h5py.string_dtype())
    return np.asarray(value)
