"""Where each source keeps its part of one column, and the files that those lie in."""

import os
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.once import Once
from torchdata_ext.hdf5.scan.descriptions import Description
from torchdata_ext.hdf5.scan.filters import BLOSC, load_plugin, missing_filter
from torchdata_ext.hdf5.scan.forms import mixed_forms
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.scan.opening import open_dataset, open_file
from torchdata_ext.hdf5.scan.sources import PackedSources, Source
from torchdata_ext.storage.fileset import FileSet
from torchdata_ext.storage.sharing import SharesArrays
from torchdata_ext.storage.store import Store
from torchdata_ext.storage.table import NONE, IndexTable, Interned, TableColumn
from torchdata_ext.system.cache import Cache

_CHUNK_SLOTS = 10_007  # HDF5's chunk cache is a hash table, which does best with a prime size.
_MOST_SLOTS = 262_139


def handle_limit() -> int:
    """Return how many files a dataset may keep open in h5py."""
    if hasattr(os, "sysconf"):
        return min(max(os.sysconf("SC_OPEN_MAX") // 64, 16), 128)
    return 16


class HDF5Files(FileSet):
    """This file set also keeps the most recently used HDF5 datasets open in h5py.

    Args:
        parts: The sets whose files it has. Closing any of them closes this one.
    """

    def __init__(
        self,
        *,
        locking: bool | None,
        use_mmap: bool,
        warned: Once | None = None,
        store: Store | None = None,
        parts: Sequence[FileSet] = (),
    ) -> None:
        super().__init__(use_mmap=use_mmap)
        self.locking, self.store = locking, store
        self.warned = warned or Once()
        """Whether any worker has warned that shuffling these files is slow."""
        self.close_handles()
        self._parts = parts
        for part in parts:
            self.add_all(part)
            part.holders.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for part in self._parts:
            part.holders.add(self)

    def close(self) -> None:
        self.close_handles()
        super().close()

    def close_handles(self) -> None:
        """Close h5py's handles, since an open one locks its file."""
        self._h5_files: Cache[h5py.File] = Cache(handle_limit())
        self._h5_datasets: Cache[h5py.Dataset] = Cache(2 * handle_limit())

    def h5_dataset(self, file: int, name: str, layout: Layout, cache_bytes: int) -> h5py.Dataset:
        """Return an open dataset.

        If it has to be opened, HDF5 may keep `cache_bytes` of its chunks.
        """

        def open_it() -> h5py.Dataset:
            path = self.stamps[file].path
            for code in layout.filters:
                if not load_plugin(code):  # This may be a new process.
                    raise DataError(f"{path}: {name!r} is compressed with {missing_filter(code)}.")
            handle = self._h5_files.get(file, lambda: open_file(self.stamps[file], self.locking))
            access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
            slots = min(cache_bytes // layout.chunk_bytes | 1, _MOST_SLOTS) if layout.chunks else 0
            access.set_chunk_cache(max(slots, _CHUNK_SLOTS) if cache_bytes else 1, cache_bytes, 0.0)
            try:
                dataset = h5py.Dataset(
                    h5py.h5d.open(handle.id, name.encode(), access), readonly=True
                )
            except KeyError:
                open_dataset(handle, name, path)  # For its message.
                raise
            # Its sources may need hdf5plugin, which perhaps only another process has imported.
            if dataset.is_virtual:
                load_plugin(BLOSC)
            return dataset

        return self._h5_datasets.get((file, name), open_it)


class ColumnIndex(SharesArrays):
    """A column's index has arrays of each source's layout, file, offset and number of rows."""

    _last_place: tuple[int, tuple[str, str]] = (-1, ("", ""))

    def __init__(self, files: HDF5Files, sources: Sequence[Source], table: IndexTable) -> None:
        """Take a column's part of the table that `file_scan` makes."""
        self.files, self.sources = files, sources
        self.key: str = table["key"].values[0] if table.length else ""
        self.layouts: dict[Layout, int] = {}
        self.layout = self.file = self.offset = self.rows = np.zeros(0, np.int64)
        if "layout" in table.columns:  # An attribute has no dataset.
            self.layout = table["layout"].numbered(self._number_of)
            self.file = table["file"].numbered(files.add)
            self.offset, self.rows = table["offset"], table["rows"]
        self.linked: dict[int, str] = table.interned("linked").to_dict()
        """The dataset's own name, if it is behind an external link or in the key's group."""
        self.shapes: list[tuple[int, ...]] = list(table.interned("shape").to_dict().values())
        """The shape in each source, if the dataset is read whole."""
        self.widths: list[int] = list(table.interned("width").to_dict().values())
        """The length of a dense row in each source, if this holds the values of a sparse matrix."""
        self.codings: dict[int, Any] = table.interned("coding").to_dict()
        """What the stored numbers stand for, in the sources that say so."""
        self.descriptions: dict[int, Description] = table.interned("description").to_dict()
        """The units and axes of the values, in the sources that tell them."""
        self.others: dict[str, ColumnIndex] = {}
        """The datasets that cut this flat one into rows: "offsets", and "indices" if sparse."""
        for role, other in table.table("others").columns.items():
            if (other["layout"].codes != NONE).any():  # A stored table may have had other files.
                self.others[role] = ColumnIndex(files, sources, other)

    def _number_of(self, layout: Layout) -> int:
        return self.layouts.setdefault(layout, len(self.layouts))

    def of_one_source(self, source: int, layout: Layout, rows: int) -> "ColumnIndex":
        """Return an index whose only source is this one's chunked dataset, taken as rows."""
        zero = np.zeros(1, np.int64)
        columns: dict[str, TableColumn] = {
            "key": Interned([self.key], zero),
            "layout": Interned([layout], zero),
            "file": Interned([self.files.stamps[self.file[source]]], zero),
            "linked": Interned([self.place(source)[1]], zero),
            "offset": zero,
            "rows": np.array([rows]),
        }
        return ColumnIndex(self.files, [self.sources[source]], IndexTable(1, columns))

    def place(self, source: int) -> tuple[str, str]:
        """Return the file's path and the dataset's name."""
        last, place = self._last_place
        if last != source:
            name = self.linked.get(source) or self.sources[source].name_of(self.key)
            place = self.files.stamps[self.file[source]].path, name
            self._last_place = source, place
        return place

    def where(self, source: int) -> str:
        return "{1!r} in {0}".format(*self.place(source))

    def where_with(self, layouts: Sequence[Layout], number: int) -> str:
        """Name a dataset that has one of these layouts."""
        return self.where(self.sources_with(layouts[number])[0])

    def sources_with(self, layout: Layout) -> Array:
        return np.flatnonzero(self.layout == self.layouts[layout])

    def used_layouts(self) -> list[Layout]:
        """Return the layouts of sources that have rows.

        Empty files often have placeholder types and shapes.
        """
        layouts = list(self.layouts)
        numbers = set(self.layout[self.rows > 0].tolist()) or {0}
        return [layouts[number] for number in sorted(numbers)]


class HDF5Index:
    """An index says where the values of each column are, in each source.

    Args:
        files: It has every file that `table` names.
        table: A row for each source, as `file_scan` makes it.
    """

    def __init__(self, files: HDF5Files, table: IndexTable) -> None:
        self.files, self._table = files, table
        self.sources = PackedSources(table)
        self.lengths: Array = table["length"].copy()
        """The rows of each source. If no column has rows, a source is one sample."""
        columns = table["columns"].columns.values()
        for column in columns:
            _check_one_form(column, self.sources)
        self.columns = [ColumnIndex(files, self.sources, column) for column in columns]
        self.attributes = [column.interned("attribute").to_list() for column in columns]
        """For each column that is an attribute, its value in each source."""


def joined_index(indexes: Sequence[HDF5Index]) -> HDF5Index:
    """Put indexes of the same columns end to end, without opening any file."""
    first = indexes[0].files
    files = HDF5Files(
        locking=first.locking,
        use_mmap=first.use_mmap,
        warned=first.warned,
        store=first.store,
        parts=[index.files for index in indexes],
    )
    return HDF5Index(files, IndexTable.concat(index._table for index in indexes))


def _check_one_form(column: IndexTable, sources: Sequence[Source]) -> None:
    is_sparse = column.interned("width").codes != NONE
    if is_sparse.any() and not is_sparse.all():
        other = sources[int(np.argmax(is_sparse != is_sparse[0]))]
        raise mixed_forms(other.name_of(column["key"].values[0]), sources[0], other)
