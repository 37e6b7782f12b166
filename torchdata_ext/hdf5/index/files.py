"""The HDF5 files of one dataset, with h5py's handles for those that h5py has to read."""

import os

import h5py

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.once import Once
from torchdata_ext.hdf5.index.filters import BLOSC, load_plugin, missing_filter
from torchdata_ext.hdf5.index.layout import Layout
from torchdata_ext.hdf5.index.opening import open_dataset, open_file
from torchdata_ext.kernels.gather import Mapped
from torchdata_ext.storage.fileset import FileSet
from torchdata_ext.storage.store import Store
from torchdata_ext.system.cache import Cache

_CHUNK_SLOTS = 10_007  # HDF5's chunk cache is a hash table, which does best with a prime size.
_MOST_SLOTS = 262_139


def handle_limit() -> int:
    """Return how many files a dataset may keep open in h5py."""
    return min(max(os.sysconf("SC_OPEN_MAX") // 64, 16), 128) if hasattr(os, "sysconf") else 16


class Files(FileSet):
    """This file set also keeps the most recently used HDF5 datasets open in h5py."""

    def __init__(
        self, *, locking: bool | None, use_mmap: bool, warned: Once | None = None, store: Store | None = None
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
        """Return an open dataset. If it has to be opened, HDF5 may keep `cache_bytes` of its chunks."""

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
                dataset = h5py.Dataset(h5py.h5d.open(handle.id, name.encode(), access), readonly=True)
            except KeyError:
                open_dataset(handle, name, path)  # For its message.
                raise
            if dataset.is_virtual:  # Its sources may need hdf5plugin, which perhaps only another process has imported.
                load_plugin(BLOSC)
            return dataset

        return self._h5_datasets.get((file, name), open_it)

    def mapped(self, files: Array, size: int, total: int) -> Mapped | None:
        """Return memory that shows these files, or None if such pieces, out of `total` bytes, are to be read."""
        space = None if self.is_cold() else self.space_for(size, total)
        if space is None or not (len(space.files) == len(self.stamps) or self._map(space, self.distinct(files))):
            return None
        return space.mapped
