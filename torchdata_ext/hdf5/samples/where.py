"""Asking a user's `where` which rows of a source to keep."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.index.codings import Categories, coding_of
from torchdata_ext.hdf5.index.elsewhere import other_files
from torchdata_ext.hdf5.index.indexing import index_of_source
from torchdata_ext.hdf5.index.opening import open_file, open_object, read_whole, reading
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.index.scan import Index
from torchdata_ext.hdf5.index.stored import Stored
from torchdata_ext.hdf5.samples import values
from torchdata_ext.hdf5.samples.casting import Unrepresentable
from torchdata_ext.hdf5.samples.field_kinds import field_for
from torchdata_ext.hdf5.samples.fields import Field
from torchdata_ext.hdf5.samples.names import names_of
from torchdata_ext.hdf5.samples.rows import Setting

Where = Callable[[Mapping[str, Any]], Any]
ReadWhole = Callable[[Field, int], Array]
"""Returns all the rows of that field in that source."""


class RowFilter:
    """A row filter calls `where` for one source at a time, with the decoded values of whatever it asks for."""

    def __init__(
        self, where: Where, index: Index, keys: Sequence[tuple[str, Column, Field]], read: ReadWhole, cache_bytes: int
    ) -> None:
        self._where, self._index, self._keys, self._read = where, index, keys, read
        self.names = [name for name, _, _ in keys]
        self._setting = Setting((), index.lengths, cache_bytes)
        self._unconverted: dict[tuple[int, Any], Field] = {}

    def __call__(self, source: int) -> Array:
        """Return a bool for each row of a source."""
        length, named = int(self._index.lengths[source]), self._index.sources[source]
        try:
            mask = np.asarray(self._where(_SourceColumns(self, source)))
        except Exception as error:
            error.add_note(f"This happened in where=, on {named}.")
            raise
        if mask.dtype != bool or mask.shape not in ((), (length,)):
            raise ValueError(
                f"where must give one bool for each of the {length:,} rows of {named}, "
                f"but it gave {mask.dtype}{list(mask.shape)}."
            )
        return np.broadcast_to(mask, length)

    def key(self, number: int, source: int) -> Array:
        """Return one of the keys. If its `dtype` or `categories` can't hold some rows, these may be those to drop."""
        _, column, field = self._keys[number]
        parts = self._index.parts[number]
        try:
            return _named(self._read(field, source), field, parts)
        except Unrepresentable:
            coding, categories = parts.codings.get(source), None
        if column.categories is not None and isinstance(coding, Categories):
            categories = tuple(dict.fromkeys([*column.categories, *coding.names]))
        if (number, categories) not in self._unconverted:
            plain = dataclasses.replace(column, dtype=None, categories=categories, window=None, pad=None)
            self._unconverted[number, categories] = field_for(self._index, number, plain, self._setting)
        field = self._unconverted[number, categories]
        return _named(self._read(field, source), field, parts)

    def other(self, key: str, source: int) -> Array:
        """Return the whole of a dataset that is no key, just as a key would give it."""
        named, locking = self._index.sources[source], self._index.files.locking
        path, name = named.file, named.name_of(key)
        with reading(path, name):
            file = open_file(path, locking)
            found = open_object(file, name, path)
            # Indexing takes far longer than reading a small dataset, and most are not coded.
            if isinstance(found, h5py.h5d.DatasetID) and coding_of(file, name, Stored.of(found)) is None:
                other_files(found, path, name, locking)  # For its checks.
                return values.to_numpy(read_whole(h5py.Dataset(found)))
        column, first = Column(key, whole=True, join="position"), np.zeros(1, np.int64)
        index = index_of_source(named, column, locking)
        field = field_for(index, 0, column, self._setting)
        return _named(values.to_numpy(field.read(first, first))[0, ...], field, index.parts[0])


def _named(found: Array, field: Field, parts: Parts) -> Array:
    if field.categories is None or field.ragged:
        return found
    is_ordered = any(isinstance(coding, Categories) and coding.is_ordered for coding in parts.codings.values())
    return names_of(found, field.categories, is_ordered)


class _SourceColumns(Mapping[str, Any]):
    """This mapping gives `where` the whole columns of one source, by key or by any other path in the source."""

    def __init__(self, rows: RowFilter, source: int) -> None:
        self._rows, self._source = rows, source

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows.names)

    def __len__(self) -> int:
        return len(self._rows.names)

    def __contains__(self, name: object) -> bool:
        return name in self._rows.names

    def __getitem__(self, name: str) -> Array:
        if name in self:
            return self._rows.key(self._rows.names.index(name), self._source)
        return self._rows.other(name, self._source)
