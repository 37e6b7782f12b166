"""Many HDF5 files as one dataset."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext.core import fetch, torch_private
from torchdata_ext.core.batches import BatchDataset, Collated, OnSample, checked_indices, ignore_position
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.memory import Array
from torchdata_ext.core.paths import PathLike, find_files
from torchdata_ext.hdf5 import values
from torchdata_ext.hdf5.scan import default_keys, scan
from torchdata_ext.hdf5.storage import Storage
from torchdata_ext.hdf5.table import Table

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".hd5", ".nc", ".nc4", ".nxs", ".mat")


class ConcatHDF5Dataset(BatchDataset):
    """The rows of many HDF5 files, end to end.

    `dataset[i]` is a sample. A slice, a list of indices or a mask gives a batch.

    Args:
        files: A path, folder or glob, in natural order, or a list, in its own order.
        keys: One HDF5 path gives bare samples, a sequence gives tuples, and a mapping from name to
            path gives dicts. None gives a dict of all the file's datasets.
    """

    __module__ = "torchdata_ext"

    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        keys: str | Sequence[str] | Mapping[str, str] | None = None,
        *,
        locking: bool | None = None,
        mmap: bool = True,
        cache_bytes: int = 256 << 20,
    ) -> None:
        paths = find_files(files, lambda name: name.endswith(_SUFFIXES), "HDF5 files")
        if keys is None:
            keys = {name: name for name in default_keys(paths[0], locking)}
        self._form = str if isinstance(keys, str) else dict if isinstance(keys, Mapping) else tuple
        self._names = [keys] if isinstance(keys, str) else list(keys)
        wanted = list(keys.values()) if isinstance(keys, Mapping) else self._names
        storage = Storage(locking=locking, use_mmap=mmap)
        self._tables = [Table(parts, cache_bytes) for parts in scan(paths, wanted, storage)]
        lengths = self._tables[0].parts.rows
        self._ends = np.cumsum(lengths)
        self._starts = self._ends - lengths

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        index = np.asarray(index)
        if index.ndim == 0:
            return self._samples(index[None], None, ignore_position)[0]
        if index.dtype == bool:
            if index.shape != (len(self),):
                raise IndexError(f"A mask of shape {index.shape} doesn't fit {len(self)} samples.")
            index = np.flatnonzero(index)
        return self._shaped([values.to_batch(rows) for rows in self._read(index, ignore_position)])

    def _shaped(self, fields: Sequence[Any]) -> Any:
        if self._form is dict:
            return dict(zip(self._names, fields, strict=True))
        return tuple(fields) if self._form is tuple else fields[0]

    def _read(self, indices: Any, on_sample: OnSample) -> list[Array]:
        indices = checked_indices(indices, len(self))
        sources = np.searchsorted(self._ends, indices, side="right")
        rows = indices - self._starts[sources]
        if len(rows) == 1:
            on_sample(0)
            fetch.mark(self._tables[0].parts.place(sources[0])[0], "row", int(rows[0]))
        try:
            return [table.read(sources, rows) for table in self._tables]
        except DataError:
            if len(rows) > 1:
                # One by one, so that the report can name the sample.
                for position in range(len(rows)):
                    on_sample(position)
                    self._read(indices[position : position + 1], ignore_position)
            raise

    def _samples(self, indices: Any, collate_fn: object, on_sample: OnSample) -> Any:
        columns = self._read(indices, on_sample)
        if all(rows.dtype.kind in "biufc" for rows in columns) and torch_private.is_stock_collate(collate_fn):
            batch = [torch.from_numpy(rows) for rows in columns]
            return Collated(batch if self._form is tuple else self._shaped(batch))
        return [self._shaped(fields) for fields in zip(*map(values.to_samples, columns), strict=True)]
