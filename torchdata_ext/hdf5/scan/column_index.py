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
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.scan.opening import open_dataset, open_file
from torchdata_ext.hdf5.scan.sources import Source
from torchdata_ext.storage.fileset import FileSet
from torchdata_ext.storage.sharing import SharesArrays
from torchdata_ext.storage.store import Store
from torchdata_ext.system.cache import Cache

_CHUNK_SLOTS = 10_007  # HDF5's chunk cache is a hash table, which does best with a prime size.
_MOST_SLOTS = 262_139


def handle_limit() -> int:
    """Return how many files a dataset may keep open in h5py."""
    return min(max(os.sysconf("SC_OPEN_MAX") // 64, 16), 128) if hasattr(os, "sysconf") else 16


class HDF5Files(FileSet):
    """This file set also keeps the most recently used HDF5 datasets open in h5py."""

    def __init__(
        self,
        *,
        locking: bool | None,
        use_mmap: bool,
        warned: Once | None = None,
        store: Store | None = None,
    ) -> None:
        super().__init__(use_mmap=use_mmap)
        self.locking, self.store = locking, store
        self.warned = warned or Once()
        """Whether any worker has warned that shuffling these files is slow."""
        self.close_handles()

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
    """A column's index has parallel arrays of each source's layout, file, offset and number of
    rows.
    """

    _last_place: tuple[int, tuple[str, str]] = (-1, ("", ""))

    def __init__(self, files: HDF5Files, sources: Sequence[Source], key: str) -> None:
        self.files, self.sources, self.key = files, sources, key
        self.layouts: dict[Layout, int] = {}
        self.linked: dict[int, str] = {}
        """The dataset's own name, for sources behind an external link, or in a group that the key
        names.
        """
        self.shapes: list[tuple[int, ...]] = []
        """The shape in each source, if the dataset is read whole."""
        self.others: dict[str, ColumnIndex] = {}
        """The datasets that say where rows lie in this flat one: "offsets", and for a sparse matrix
        "indices".
        """
        self.widths: list[int] = []
        """The length of a dense row in each source, if this holds the values of a sparse matrix."""
        self.codings: dict[int, Any] = {}
        """What the stored numbers stand for, in the sources that say so."""
        self.descriptions: dict[int, Description] = {}
        """The units and axes of the values, in the sources that tell them."""
        self.layout = self.file = self.offset = self.rows = np.zeros(0, np.int64)

    @classmethod
    def joined(
        cls, files: HDF5Files, sources: Sequence[Source], some: Sequence["ColumnIndex"]
    ) -> "ColumnIndex":
        """Put the same column of several datasets end to end, and add their files to `files`."""
        index, start, entries = cls(files, sources, some[0].key), 0, []
        for one in some:
            layouts = np.array(
                [index.layouts.setdefault(kind, len(index.layouts)) for kind in one.layouts],
                np.int64,
            )
            entries.append(
                [layouts[one.layout], files.add_all(one.files)[one.file], one.offset, one.rows]
            )
            index.linked.update({start + source: name for source, name in one.linked.items()})
            index.codings.update({start + source: coding for source, coding in one.codings.items()})
            index.shapes += one.shapes
            start += len(one.sources)
        index.layout, index.file, index.offset, index.rows = np.concatenate(entries, axis=1)
        return index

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
        return [
            layouts[number] for number in sorted(set(self.layout[self.rows > 0].tolist()) or {0})
        ]
