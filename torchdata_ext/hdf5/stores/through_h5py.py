"""The store that reads through h5py: slower than reading bytes, and right for every dataset."""

import bisect
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from torchdata_ext.compose import fetch
from torchdata_ext.compose.regions import Picks
from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.hdf5.scan.column_index import ColumnIndex, handle_limit
from torchdata_ext.hdf5.scan.elsewhere import Extent, extents_of
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.scan.opening import reading
from torchdata_ext.hdf5.stores import base
from torchdata_ext.hdf5.stores.base import LayoutStore, as_bytes, flat_bytes
from torchdata_ext.hdf5.stores.boxes import Boxes
from torchdata_ext.system.cache import Cache

_SPAN_WASTE = 4 * 1024  # Reading this many unwanted bytes costs less than asking for one more row.
_LARGE = 32 * 1024
_LISTED = 256  # HDF5 takes quadratic time over a list of rows.
_SPANNED = 16  # It also looks at every chunk between them, so allow at most this many for each.


class H5pyAccess:
    """This context gives a source's dataset, to read from about that row on.

    Errors and crashes in it name the place. It is a class because generators would cost as much as
    a small read.
    """

    def __init__(
        self,
        index: ColumnIndex,
        layout: Layout,
        source: int,
        row: int,
        cache_bytes: int = 0,
    ) -> None:
        self._arguments = index, layout, source, row, cache_bytes

    def __enter__(self) -> h5py.Dataset:
        index, layout, source, row, cache_bytes = self._arguments
        self._place = path, name = index.place(source)
        fetch.mark(path, "rows from", row)
        file = index.file.item(source)
        index.files.check([file])  # HDF5 is not safe on a file that has changed under it.
        try:
            return index.files.h5_dataset(file, name, layout, cache_bytes)
        except Exception:
            with reading(path, name):
                raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            with reading(*self._place):
                raise error
        fetch.unmark()


def values_at(dataset: h5py.Dataset, layout: Layout, region: tuple[Any, ...]) -> Array:
    """Return what slices or a rising list of rows take from a dataset, the sample axis first."""
    element, axis = layout.element, layout.axis
    if element.shape:  # HDF5 reads the axes of an array type only whole.
        axes = len(dataset.shape)
        region, inner = region[:axes], region[axes:]
    if axis:
        region = layout.stored_order((*region, *[slice(None)] * (axis + 1 - len(region))))
    is_raw = element.dtype.kind == "S" and element.is_plain
    found = _unconverted(dataset, region) if is_raw else dataset[region]
    if element.shape and inner:
        found = found[(*[slice(None)] * axes, *inner)]
    return np.moveaxis(found, axis, 0) if axis else found


def _unconverted(dataset: h5py.Dataset, region: tuple[slice, ...]) -> Array:
    """Read strings as they are stored, since converting ends some kinds at their first zero."""
    slices = (*region, *[slice(None)] * (len(dataset.shape) - len(region)))
    places = [range(size)[one] for size, one in zip(dataset.shape, slices, strict=True)]
    out = np.empty([len(one) for one in places], dataset.dtype)
    space = dataset.id.get_space()
    if out.size and places:
        starts = tuple(one.start for one in places)
        steps = tuple(one.step for one in places)
        space.select_hyperslab(starts, out.shape, steps)
    if out.size:
        dataset.id.read(h5py.h5s.create_simple(out.shape), space, out, dataset.id.get_type())
    return out


def chunk_through_h5py(
    index: ColumnIndex,
    layout: Layout,
    source: int,
    corner: Sequence[int],
) -> Array:
    """Return the bytes, in stored order, of the decoded chunk that begins at `corner`."""
    assert layout.chunks is not None
    region = tuple(slice(at, at + size) for at, size in zip(corner, layout.chunks, strict=True))
    with H5pyAccess(index, layout, source, corner[0]) as dataset:
        found = values_at(dataset, layout, region)
    if found.shape == layout.chunks and not layout.axis and found.dtype == layout.element.dtype:
        return flat_bytes(found)
    chunk = np.zeros(layout.stored_order(layout.chunks), layout.element.dtype)
    np.moveaxis(chunk, layout.axis, 0)[tuple(map(slice, found.shape))] = found
    return flat_bytes(chunk)


class _Extents(NamedTuple):
    """These are the extents of one source. If there are none, h5py reads it."""

    each: list[Extent]
    matrix: Array
    """The same, with a column for each."""


class H5pyStore(LayoutStore):
    """This store asks h5py for just the values that are wanted, and HDF5 keeps any decoded chunks.

    Its one shortcut is for external and virtual datasets. Whether a source's rows are plain bytes
    in other files shows only when it is first read, and if so they are gathered from there.
    """

    def __init__(
        self,
        index: ColumnIndex,
        layout: Layout,
        picks: Picks | None,
        cache_bytes: int,
    ) -> None:
        super().__init__(index, layout, picks)
        element, self._row_bytes = layout.element, layout.row_bytes
        self._cache_bytes = 0
        if layout.filters or layout.storage == "virtual":
            # HDF5 has a cache for each open dataset, and for each source of a virtual one.
            datasets = min(len(index.rows), 2 * handle_limit())
            sources = max([1, *map(len, index.files.needs.values())])
            self._cache_bytes = cache_bytes // (datasets * sources)
        has_number_rows = element.kind == "number" and not layout.axis
        # With other storage, HDF5 may leave the memory as it was where nothing was ever written.
        is_written = layout.storage in ("external", "compact")
        self._in_place = is_written and has_number_rows and not element.shape
        is_raw = element.dtype.kind == "S" and element.is_plain
        self._takes_lists = not is_raw and not (self._in_place and layout.row_bytes >= _LARGE)
        self._indexes_rows = self._takes_lists and has_number_rows
        self._chunks_per_row = 1 / layout.band_rows if layout.chunks else 0
        has_plain_rows = element.is_plain and layout.row_bytes > 0 and not layout.axis
        self._may_have_extents = has_plain_rows and layout.storage in ("external", "virtual")
        self._extents: dict[int, _Extents] = {}
        self._compact: Cache[Array] | None = None
        """The values of compact datasets, which have at most 64 kB, for slices and single rows."""
        if layout.storage == "compact" and element.is_plain and layout.row_bytes:
            self._compact = Cache(cache_bytes, operator.attrgetter("nbytes"))

    def _access(self, source: int, row: int) -> H5pyAccess:
        return H5pyAccess(self.index, self.layout, source, row, self._cache_bytes)

    def _read_whole_rows(self, sources: Array, rows: Array, out: Array) -> None:
        if self._may_have_extents and self._gather(sources, rows, out):
            return
        order = np.lexsort((rows, sources))
        sources, rows = sources[order], rows[order]
        edges = [0, *(np.flatnonzero(sources[1:] != sources[:-1]) + 1).tolist(), len(rows)]
        for start, stop in itertools.pairwise(edges):
            source = sources.item(start)
            with self._access(source, rows.item(start)) as dataset:
                for first in range(start, stop, _LISTED):
                    some = slice(first, min(first + _LISTED, stop))
                    self._read_rising(dataset, source, rows[some], order[some], out)

    def _read_rising(
        self,
        dataset: h5py.Dataset,
        source: int,
        rows: Array,
        positions: Array,
        out: Array,
    ) -> None:
        """Read rows as one slice, as a list or one by one, whichever costs HDF5 least."""
        layout, first, last = self.layout, rows.item(0), rows.item(-1)
        unwanted = last - first + 1 - len(rows)
        is_decoded = layout.element.dtype.hasobject or layout.filters
        wastes_much = is_decoded or unwanted * self._row_bytes > _SPAN_WASTE * len(rows)
        spans_few_chunks = (last - first) * self._chunks_per_row < _SPANNED * len(rows)
        if unwanted <= 0 or not wastes_much:
            out[positions] = values_at(dataset, layout, (slice(first, last + 1),))[rows - first]
        elif len(rows) > 2 and self._takes_lists and spans_few_chunks:
            begins = np.append(True, rows[1:] != rows[:-1])
            found = values_at(dataset, layout, (rows[begins],))
            out[positions] = found if len(found) == len(rows) else found[np.cumsum(begins) - 1]
        else:
            path = self.index.place(source)[0]
            for row, position in zip(rows.tolist(), positions.tolist(), strict=True):
                fetch.mark(path, "row", row)
                if self._indexes_rows:
                    out[position] = dataset[row]
                else:
                    self._read_slice(dataset, row, out[position : position + 1])

    def _read_slice(self, dataset: h5py.Dataset, first: int, out: Array) -> None:
        if self._in_place and out.nbytes >= _LARGE:
            # h5py would clear an array of its own, which we would then copy.
            space = dataset.id.get_space()
            space.select_hyperslab((first, *[0] * (out.ndim - 1)), out.shape)
            dataset.id.read(h5py.h5s.create_simple(out.shape), space, out)
        else:
            out[...] = values_at(dataset, self.layout, (slice(first, first + len(out)),))

    def read_run(self, source: int, first: int, out: Array) -> None:
        if self._compact is not None:
            values = self._compact.get(source, lambda: self._whole(source))
            out[...] = values[first : first + len(out)]
        elif not (self._may_have_extents and self._read_run_from_extents(source, first, out)):
            with self._access(source, first) as dataset:
                self._read_slice(dataset, first, out)

    def _whole(self, source: int) -> Array:
        with self._access(source, 0) as dataset:
            values = values_at(dataset, self.layout, (slice(None),))
        # Values are kept only if they are the file's own.
        self.index.files.check([self.index.file.item(source)])
        return values

    def _read_run_from_extents(self, source: int, first: int, out: Array) -> bool:
        """Read a run from its extents, or return False if the source has none."""
        extents = (self._extents.get(source) or self.extents(source)).each
        if not extents:
            return False
        _, stop, file, start = extents[bisect.bisect(extents, (first, math.inf)) - 1]
        if first + len(out) <= stop and out.nbytes <= base.ONE_READ:
            self.index.files.read_into(file, start + first * self._row_bytes, out)
        else:
            self._read_run_as_rows(source, first, out)
        return True

    def read_boxes(self, boxes: Boxes, out: Array, keep: bool = True) -> None:
        for source in distinct(boxes.sources):
            own = boxes.at(boxes.sources == source)
            with self._access(source, own.starts.item(0)) as dataset:
                for region, target in own.slices():
                    out[target] = values_at(dataset, self.layout, region)

    def extents(self, source: int) -> _Extents:
        """Return where a source's rows lie as plain bytes, which is found when first asked."""
        if source not in self._extents:
            files, file = self.index.files, self.index.file.item(source)
            numbers = {files.stamps[one].path: one for one in (file, *files.needs.get(file, ()))}
            path = files.stamps[file].path
            with self._access(source, 0) as dataset:
                found = extents_of(dataset, self.layout, path, numbers, files.locking)
            files.check([file])
            self._extents[source] = _Extents(found, np.array(found, np.int64).T)
        return self._extents[source]

    def _gather(self, sources: Array, rows: Array, out: Array) -> bool:
        """Read rows from their extents, or return False if one of the sources has none."""
        files = np.empty_like(rows)
        offsets = rows * self._row_bytes
        each = distinct(sources)
        for source in each:
            extents = self.extents(source).matrix
            if not extents.size:
                return False
            own = slice(None) if len(each) == 1 else np.flatnonzero(sources == source)
            files[own], bases = extents[2:, extents[1].searchsorted(rows[own], "right")]
            offsets[own] += bases
        self.index.files.gather(files, offsets, as_bytes(out), self.total)
        return True
