"""Asking a user's `where`, `starts` or `episodes` about the rows of a source.

Their functions get the arrays of `comparisons`, which take categories' names and dates.
"""

import dataclasses
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, sample_axis
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.convert.casting import Unrepresentable
from torchdata_ext.hdf5.readers.base import ColumnReader, RowOptions
from torchdata_ext.hdf5.readers.kinds import reader_for
from torchdata_ext.hdf5.readers.stacked import StackedReader
from torchdata_ext.hdf5.samples.comparisons import names_of, times_of
from torchdata_ext.hdf5.samples.keys import SampleKey
from torchdata_ext.hdf5.scan.codings import Categories, Packing, coding_of
from torchdata_ext.hdf5.scan.column_index import ColumnIndex, HDF5Index
from torchdata_ext.hdf5.scan.elsewhere import other_files
from torchdata_ext.hdf5.scan.indexing import index_of_source
from torchdata_ext.hdf5.scan.layout import OpenDataset
from torchdata_ext.hdf5.scan.opening import open_file, open_object, read_whole, reading

Where = Callable[[Mapping[str, Any]], Any]
ReadWhole = Callable[[ColumnReader, int], Array]
"""Returns all the rows of that reader in that source."""


class RowConditions(NamedTuple):
    """These are the options of a dataset that depend on the values of its rows."""

    where: Where | None
    starts: Where | None
    episodes: Where | str | None

    def check(self) -> None:
        """Raise `TypeError` for one that is of the wrong kind."""
        for option, given in zip(self._fields, self, strict=True):
            is_path = option == "episodes" and isinstance(given, str) and given
            if not (given is None or callable(given) or is_path):
                path = "the path of a dataset, or " if option == "episodes" else ""
                raise TypeError(
                    f"{option} must be {path}a function from a source's columns to a bool for each "
                    f"row, not {reprlib.repr(given)}."
                )


class RowValues:
    """This calls a user's function for a source, with the decoded values that it asks for.

    Args:
        keys: Each key, with its reader.
        columns: Each of the index's columns, with its reader.
    """

    def __init__(
        self,
        index: HDF5Index,
        keys: Sequence[tuple[SampleKey, ColumnReader]],
        columns: Sequence[tuple[Column, ColumnReader]],
        read: ReadWhole,
        cache_bytes: int,
    ) -> None:
        self._index, self._keys, self._columns, self._read = index, keys, columns, read
        self.names = [key.name for key, _ in keys]
        self._row_options = RowOptions((), index.lengths, cache_bytes)
        self._unconverted: dict[tuple[int, Any], ColumnReader] = {}

    def mask(self, option: str, function: Where, source: int) -> Array:
        """Return a bool for each row of a source, from the function that is given as `option`."""
        length = int(self._index.lengths[source])
        named = self._index.sources[source]
        try:
            mask = np.asarray(function(_SourceColumns(self, source)))
        except Exception as error:
            error.add_note(f"This happened in {option}=, on {named}.")
            raise
        if mask.dtype != bool or mask.shape not in ((), (length,)):
            raise ValueError(
                f"{option} must give one bool for each of the {length:,} rows of {named}, "
                f"but it gave {mask.dtype}{list(mask.shape)}."
            )
        return np.broadcast_to(mask, length)

    def last_rows(self, episodes: Where | str, source: int) -> Array:
        """Return the rows of a source at which an episode ends."""
        length = int(self._index.lengths[source])
        if not length:
            return np.zeros(0, np.int64)
        if not isinstance(episodes, str):
            return np.flatnonzero(self.mask("episodes", episodes, source))
        flags = np.asarray(self.other(episodes, source))
        if flags.shape not in ((length,), (length, 1)):
            problem = f"has the shape {flags.shape}"
        elif flags.dtype.kind not in "biuf" or not np.isin(flags, (0, 1)).all():
            problem = "has values other than 0 and 1"
        else:
            return np.flatnonzero(flags)
        named = self._index.sources[source]
        raise DataError(
            f"episodes= needs a flag for each of the {length:,} rows of {named}, but "
            f"{episodes!r} {problem}. Give it a function that makes such flags, as in "
            f"lambda rows: np.diff(rows[{episodes!r}], append=-1) != 0 for an episode's number."
        )

    def key(self, position: int, source: int) -> Array:
        """Return all the rows of one of the keys."""
        key, reader = self._keys[position]
        columns = [self._column(number, source) for number in key.numbers]
        return reader.joined_rows(columns) if isinstance(reader, StackedReader) else columns[0]

    def _column(self, number: int, source: int) -> Array:
        """Return all the rows of one column.

        If its `dtype` or `categories` can't hold some rows, these may be those to drop.
        """
        column, reader = self._columns[number]
        index = self._index.columns[number]
        try:
            return _comparable(self._read(reader, source), reader, index, source)
        except Unrepresentable:
            coding, categories = index.codings.get(source), None
        if column.categories is not None and isinstance(coding, Categories):
            categories = tuple(dict.fromkeys([*column.categories, *coding.names]))
        if (number, categories) not in self._unconverted:
            plain = dataclasses.replace(column, dtype=None, window=None, pad=None)
            plain = dataclasses.replace(plain, categories=categories, axis=sample_axis(column))
            reader = reader_for(self._index, number, plain, self._row_options)
            self._unconverted[number, categories] = reader
        reader = self._unconverted[number, categories]
        return _comparable(self._read(reader, source), reader, index, source)

    def other(self, key: str, source: int) -> Array:
        """Return the whole of a dataset that is no key, just as a key would give it."""
        named, locking = self._index.sources[source], self._index.files.locking
        path, name = named.file, named.name_of(key)
        with reading(path, name):
            file = open_file(path, locking)
            found = open_object(file, name, path)
            # Indexing takes far longer than reading a small dataset, and most are not coded.
            is_dataset = isinstance(found, h5py.h5d.DatasetID)
            if is_dataset and coding_of(file, name, OpenDataset.of(found)) is None:
                other_files(found, path, name, locking)  # For its checks.
                return values.to_numpy(read_whole(h5py.Dataset(found)))
        column = Column(key, whole=True, join="position")
        first = np.zeros(1, np.int64)
        index = index_of_source(named, column, locking)
        reader = reader_for(index, 0, column, self._row_options)
        found = values.to_numpy(reader.read(first, first))[0, ...]
        return _comparable(found, reader, index.columns[0], 0)


def _comparable(found: Array, reader: ColumnReader, index: ColumnIndex, source: int) -> Array:
    if reader.ragged:
        return found
    coding = index.codings.get(source)
    if isinstance(coding, Packing) and coding.time is not None and coding.time.since:
        return times_of(found, coding.time.calendar)
    if reader.categories is None:
        return found
    lists = [coding for coding in index.codings.values() if isinstance(coding, Categories)]
    return names_of(found, reader.categories, any(one.is_ordered for one in lists))


class _SourceColumns(Mapping[str, Any]):
    """This mapping gives `where` the whole columns of one source, by key or by any other path."""

    def __init__(self, rows: RowValues, source: int) -> None:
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
