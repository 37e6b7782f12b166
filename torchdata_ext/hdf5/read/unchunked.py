"""Rows of compact, external and virtual datasets, without a call of h5py for each read where that can be spared."""

import bisect
import operator

import numpy as np

from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.hdf5.index.layout import Layout
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.index.stretches import Stretch, stretches_of
from torchdata_ext.hdf5.read.direct import stretch_filler
from torchdata_ext.hdf5.read.reader import Fill, as_bytes
from torchdata_ext.hdf5.read.through_h5py import H5pyReader, Opened, values_at
from torchdata_ext.system.cache import Cache


class CompactReader(H5pyReader):
    """This reader keeps the values of compact datasets, which have at most 64 kB, for slices and single rows."""

    def __init__(self, parts: Parts, layout: Layout, cache_bytes: int) -> None:
        super().__init__(parts, layout, cache_bytes)
        self._values: Cache[Array] = Cache(cache_bytes, operator.attrgetter("nbytes"))

    def filler(self, source: int) -> Fill:
        values = self._values.get(source, lambda: self._whole(source))

        def fill(first: int, out: Array) -> None:
            out[...] = values[first : first + len(out)]

        return fill

    def _whole(self, source: int) -> Array:
        with Opened(self.parts, self.layout, source, 0) as dataset:
            values = values_at(dataset, self.layout, (slice(None),))
        self.parts.files.check([self.parts.file.item(source)])  # Values are kept only if they are the file's own.
        return values


class StretchReader(H5pyReader):
    """This reader takes rows straight from the files behind an external or virtual dataset, if they are plain there."""

    def __init__(self, parts: Parts, layout: Layout, cache_bytes: int) -> None:
        super().__init__(parts, layout, cache_bytes)
        self._row_bytes = layout.row_bytes
        self._found: dict[int, tuple[list[Stretch], Array]] = {}

    def stretches(self, source: int) -> tuple[list[Stretch], Array]:
        """Return a source's stretches, as a list and as the columns of a matrix. With none, h5py has to read it."""
        if source not in self._found:
            files, file = self.parts.files, self.parts.file.item(source)
            numbers = {files.stamps[one].path: one for one in (file, *files.needs.get(file, ()))}
            with Opened(self.parts, self.layout, source, 0, self._cache_bytes) as dataset:
                found = stretches_of(dataset, self.layout, files.stamps[file].path, numbers, files.locking)
            files.check([file])
            self._found[source] = found, np.array(found, np.int64).T
        return self._found[source]

    def read(self, sources: Array, rows: Array, out: Array) -> None:
        files, offsets, each = np.empty_like(rows), rows * self._row_bytes, distinct(sources)
        for source in each:
            stretches, matrix = self.stretches(source)
            if not stretches:
                return super().read(sources, rows, out)
            own = slice(None) if len(each) == 1 else np.flatnonzero(sources == source)
            files[own], bases = matrix[2:, matrix[1].searchsorted(rows[own], "right")]
            offsets[own] += bases
        self.parts.files.gather(files, offsets, as_bytes(out), self.total)

    def read_run(self, source: int, first: int, out: Array) -> None:
        if not self.stretches(source)[0]:
            return super().read_run(source, first, out)
        self.read(np.full(len(out), source), np.arange(first, first + len(out)), out)

    def filler(self, source: int) -> Fill:
        stretches, files, general = self.stretches(source)[0], self.parts.files, super().filler(source)
        if len(stretches) == 1:
            return stretch_filler(files, stretches[0].file, stretches[0].base, self._row_bytes, general)
        stops = [stretch.stop for stretch in stretches]

        def fill(first: int, out: Array) -> None:
            _, stop, file, base = stretches[bisect.bisect(stops, first)]
            if first + len(out) > stop:
                return general(first, out)
            stretch_filler(files, file, base, self._row_bytes, general)(first, out)

        return fill if stretches else general


def reader_for(parts: Parts, layout: Layout, cache_bytes: int) -> H5pyReader:
    """Return the quickest reader for a layout that was left to h5py."""
    if not layout.element.is_plain or not layout.row_bytes:
        return H5pyReader(parts, layout, cache_bytes)
    if layout.storage == "compact":
        return CompactReader(parts, layout, cache_bytes)
    is_elsewhere = layout.storage in ("external", "virtual") and not layout.axis
    return (StretchReader if is_elsewhere else H5pyReader)(parts, layout, cache_bytes)
