"""Rows of external and virtual datasets, without a call of h5py for each read where that can be spared."""

import numpy as np

from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.elsewhere import Extent, extents_of
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.stores.base import as_bytes
from torchdata_ext.hdf5.stores.through_h5py import H5pyAccess, H5pyReader


class StretchReader(H5pyReader):
    """This reader takes rows straight from the files behind an external or virtual dataset, if they are plain there."""

    def __init__(self, index: ColumnIndex, layout: Layout, cache_bytes: int) -> None:
        super().__init__(index, layout, cache_bytes)
        self._row_bytes = layout.row_bytes
        self._found: dict[int, tuple[list[Extent], Array]] = {}

    def stretches(self, source: int) -> tuple[list[Extent], Array]:
        """Return a source's stretches, as a list and as the columns of a matrix. With none, h5py has to read it."""
        if source not in self._found:
            files, file = self.index.files, self.index.file.item(source)
            numbers = {files.stamps[one].path: one for one in (file, *files.needs.get(file, ()))}
            with H5pyAccess(self.index, self.layout, source, 0, self._cache_bytes) as dataset:
                found = extents_of(dataset, self.layout, files.stamps[file].path, numbers, files.locking)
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
        self.index.files.gather(files, offsets, as_bytes(out), self.total)

    def read_run(self, source: int, first: int, out: Array) -> None:
        if not self.stretches(source)[0]:
            return super().read_run(source, first, out)
        self.read(np.full(len(out), source), np.arange(first, first + len(out)), out)


def reader_for(index: ColumnIndex, layout: Layout, cache_bytes: int) -> H5pyReader:
    """Return the quickest reader for a layout that was left to h5py."""
    if not layout.element.is_plain or not layout.row_bytes:
        return H5pyReader(index, layout, cache_bytes)
    is_elsewhere = layout.storage in ("external", "virtual") and not layout.axis
    return (StretchReader if is_elsewhere else H5pyReader)(index, layout, cache_bytes)
