"""Opening a file once, to learn where its columns are.

The result is a table with a row for each source: its `file`, `group` and `length`, and under
`columns` a table for each column. `ColumnIndex` explains what those hold.
"""

import os
import posixpath
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from torchdata_ext.core.display import progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, Identity, has_rows, is_decoded, path_of, sample_axis
from torchdata_ext.hdf5.scan import netcdf
from torchdata_ext.hdf5.scan.axes import AxisFinder
from torchdata_ext.hdf5.scan.codings import Positions, coding_of
from torchdata_ext.hdf5.scan.descriptions import description_of
from torchdata_ext.hdf5.scan.elsewhere import other_files
from torchdata_ext.hdf5.scan.forms import ColumnForm, check_offsets, group_form, mixed_forms
from torchdata_ext.hdf5.scan.layout import Layout, OpenDataset, describe, describe_whole
from torchdata_ext.hdf5.scan.opening import (
    dataset_names,
    note_links,
    open_dataset,
    open_file,
    open_object,
    read_attribute,
    reading,
)
from torchdata_ext.hdf5.scan.pairing import OpenColumn, as_read, check_members
from torchdata_ext.hdf5.scan.sources import Source, matching_groups
from torchdata_ext.storage import dependencies
from torchdata_ext.storage.indexing import UnitIndex
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.table import IndexTable, Interned, Strings, TableColumn

_PLAIN = Column(".")
_PROGRESS_FROM = 1000  # Groups in one file.


class ScanSummary(NamedTuple):
    """This holds what the scan of one file found besides its sources."""

    stamps: list[Stamp]
    """Each file that it looked at."""
    needs: list[tuple[int, int]]
    """Pairs of positions in `stamps`, of which the first file's data draws on the second."""
    is_unmatched: bool
    missing: list[str]
    """The patterns of `groups` that match nothing."""


def _constant(value: Any, length: int) -> Interned:
    return Interned([value], np.zeros(length, np.int64))


class _ColumnBuilder:
    """This collects where one column lies in the sources of a file."""

    def __init__(self, key: str) -> None:
        self._key, self._entries = key, array("q")
        self._layouts: dict[Layout, int] = {}
        self.optional: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        """What only some columns or sources have, by its name in the table and then by source."""
        self.others: dict[str, _ColumnBuilder] = {}

    def append(self, layout: Layout, file: int, offset: int, rows: int) -> None:
        number = self._layouts.setdefault(layout, len(self._layouts))
        self._entries.extend((number, file, offset, rows))

    def finish(self, length: int, stamps: list[Stamp]) -> IndexTable:
        columns: dict[str, TableColumn] = {"key": _constant(self._key, length)}
        if self._entries:
            layouts, files, offsets, rows = np.array(self._entries).reshape(-1, 4).T.copy()
            columns["layout"] = Interned(list(self._layouts), layouts)
            columns["file"] = Interned(stamps, files)
            columns["offset"], columns["rows"] = offsets, rows
        for name, values in self.optional.items():
            columns[name] = Interned.by_row(values, length)
        if self.others:
            others = {role: one.finish(length, stamps) for role, one in self.others.items()}
            columns["others"] = IndexTable(length, others)
        return IndexTable(length, columns)


class FileScan:
    """A scan opens one main file, checks that its columns fit together, and indexes them.

    Args:
        continuous: Whether to note the period that each source covers.
    """

    def __init__(
        self, columns: Sequence[Column], locking: bool | None, continuous: bool = False
    ) -> None:
        self._columns, self._locking, self._continuous = columns, locking, continuous
        self._builders = [_ColumnBuilder(path_of(column)) for column in columns]
        self._finder = AxisFinder()
        self._sources: list[Source] = []
        self._lengths: list[int] = []
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        """One object for each shape, however many sources have it."""
        self._open: dict[str, h5py.File] = {}
        self._stamps: list[Stamp] = []
        self._numbers: dict[str, int] = {}
        self._needs: set[tuple[int, int]] = set()

    def run(self, path: str, patterns: Sequence[str] | None, holders: list[str]) -> UnitIndex:
        """Scan a file. `holders` has the path of the file that holds each column."""
        file = self._file(path)
        names, missing = ([""], []) if patterns is None else matching_groups(file, path, patterns)
        with reading(path, "/"):
            is_unmatched = not names and bool(dataset_names(file, 1))
        groups: Iterable[str] = names
        if len(names) > _PROGRESS_FROM:
            groups = progress(names, os.path.basename(path), "group")
        for name in groups:
            self._add_source(Source(path, name), holders)
        self._open.clear()
        self._finder = AxisFinder()  # It holds files open.
        summary = ScanSummary(self._stamps, sorted(self._needs), is_unmatched, missing)
        return UnitIndex(self._table(path, names), summary)

    def _table(self, path: str, groups: list[str]) -> IndexTable:
        length = len(groups)
        by_number = {
            str(number): builder.finish(length, self._stamps)
            for number, builder in enumerate(self._builders)
        }
        columns: dict[str, TableColumn] = {
            "file": _constant(path, length),
            "length": np.array(self._lengths, np.int64),
            "columns": IndexTable(length, by_number),
        }
        if any(groups):
            columns["group"] = Strings.of(groups)
        return IndexTable(length, columns)

    def _number(self, path: str) -> int:
        if path not in self._numbers:
            self._numbers[path] = len(self._stamps)
            self._stamps.append(dependencies.stamp(path))
        return self._numbers[path]

    def _file(self, path: str) -> h5py.File:
        if path not in self._open:
            self._number(path)  # First, so that a change while we look is noticed later.
            self._open[path] = open_file(path, self._locking)
        return self._open[path]

    def _note(self, builder: _ColumnBuilder, name: str, value: Any) -> None:
        """Give the current source a value in one of the optional columns."""
        builder.optional[name][len(self._sources)] = value

    def _add_source(self, source: Source, holders: list[str]) -> None:
        members = []
        for column, builder, path in zip(self._columns, self._builders, holders, strict=True):
            if isinstance(column, Identity):
                continue
            name = source.name_of(path_of(column))
            with reading(path, name):
                if column.attribute is not None:
                    value = read_attribute(self._file(path), name, column.attribute, path)
                    self._note(builder, "attribute", value)
                    continue
                member = self._add_column(column, builder, source, path, name)
            if has_rows(column):
                members.append(member)
        if len(members) > 1:
            check_members(members, self._finder)
        self._sources.append(source)
        self._lengths.append(members[0].rows if members else 1)

    def _add_column(
        self, column: Column, builder: _ColumnBuilder, source: Source, path: str, name: str
    ) -> OpenColumn:
        """Note where a source keeps one column, and what it says of its values."""
        file = self._file(path)
        form, dataset = _open_values(column, file, name, path)
        is_group, is_sparse = form.values != name, form.width is not None
        if self._sources and is_sparse != ("width" in builder.optional):
            raise mixed_forms(name, self._sources[0], source)
        stored = OpenDataset.of(dataset, as_bytes=column.dtype is bytes and not is_sparse)
        if "NAME" in stored.attributes:
            renamed = netcdf.variable_named(file, name)
            if renamed != name:
                self._note(builder, "linked", renamed)
                return self._add_column(column, builder, source, path, renamed)
        if is_group:
            self._note(builder, "linked", form.values)
        if column.offsets is not None:
            form.others["offsets"] = source.name_of(column.offsets)
        if is_decoded(column):
            coding = coding_of(file, form.values, stored, is_member=is_group)
            if coding is not None:
                self._note(builder, "coding", coding)
            if isinstance(coding, Positions):
                stored = stored._replace(shape=(coding.size,))
            elif "DIMENSION_LIST" in stored.attributes:
                stored = stored._replace(shape=netcdf.full_shape(h5py.Dataset(dataset)))
        rows = self._add_part(_PLAIN if is_sparse else column, builder, stored, path, form.values)
        if form.others:
            rows = self._add_others(form, builder, path, rows)
        if form.width is not None:
            self._note(builder, "width", form.width)
            shape = (form.width, rows) if sample_axis(column) % 2 else (rows, form.width)
            stored = stored._replace(shape=shape)
        axes = [] if column.join else self._finder.axes(file, name, stored)
        if axes:
            axes = as_read(axes, column, len(stored.shape))
        member = OpenColumn(column, file, path, name, rows, axes, stored.shape)
        description = description_of(member, stored, self._finder, self._continuous)
        if description is not None:
            self._note(builder, "description", description)
        return member

    def _add_others(
        self, form: ColumnForm, builder: _ColumnBuilder, path: str, flat_rows: int
    ) -> int:
        """Note the datasets that cut a flat one into rows, and return the number of those."""
        file, counts = self._file(path), {}
        for role, name in form.others.items():
            own = builder.others.setdefault(role, _ColumnBuilder(name))
            self._note(own, "linked", name)
            stored = OpenDataset.of(open_dataset(file, name, path))
            counts[role] = self._add_part(_PLAIN, own, stored, path, name)
        offsets, is_sparse = form.others["offsets"], form.width is not None
        check_offsets(file, offsets, path, form.values, flat_rows, is_sparse=is_sparse)
        return counts["offsets"] - 1

    def _add_part(
        self, column: Column, builder: _ColumnBuilder, stored: OpenDataset, path: str, name: str
    ) -> int:
        """Note how and where one dataset is stored, and return its number of rows."""
        dataset, shape, element, attributes = stored
        _check_shape(column, shape, path, name)
        holder = self._file(path).id
        if dataset.fileno != holder.fileno:
            # It is behind an external link, and its offsets belong to that file.
            holder = h5py.h5i.get_file_id(dataset)
            path = os.path.join(os.getcwd(), os.fsdecode(holder.name))
            name = h5py.h5i.get_name(dataset).decode()
            self._note(builder, "linked", name)
        if column.whole:
            layout, offset = describe_whole(dataset, shape, element)
            whole = shape + layout.element.shape
            self._note(builder, "shape", self._shapes.setdefault(whole, whole))
        else:
            axis = sample_axis(column) % len(shape)
            layout, offset = describe(dataset, shape, element, axis, holder)
        if layout.declined and "DIMENSION_LIST" in attributes and shape != dataset.shape:
            raise DataError(
                f"{path}: {name!r} has the shape {shape} in netCDF, but only {dataset.shape} was "
                "written. Write the rest, or read what there is with Column(decode=False)."
            )
        number = self._number(path)
        if offset and offset + dataset.get_storage_size() > self._stamps[number].size:
            raise DataError(f"{path} is truncated: {name!r} runs past its end. Copy it again.")
        if layout.declined:
            others = other_files(dataset, path, name, self._locking)
            self._needs.update((number, self._number(other)) for other in others)
        rows = 1 if column.whole else shape[sample_axis(column)]
        builder.append(layout, number, offset, rows)
        return rows


def _open_values(
    column: Column, file: h5py.File, name: str, path: str
) -> tuple[ColumnForm, h5py.h5d.DatasetID]:
    """Return a column's form, and the dataset with its values."""
    found = open_object(file, name, path)
    if isinstance(found, h5py.h5d.DatasetID):
        return ColumnForm(name, {}), found
    form = None
    if isinstance(found, h5py.h5g.GroupID):
        if found.links.exists(b"shape"):
            note_links(file, posixpath.join(name, "shape"))
        form = group_form(column, h5py.Group(found), name, path)
    form = form or ColumnForm(name, {})  # Opening it then says what it is instead.
    return form, open_dataset(file, form.values, path)


def _check_shape(column: Column, shape: tuple[int, ...] | None, path: str, name: str) -> None:
    if shape is None:
        raise DataError(f"{path}: {name!r} has no values at all. Leave it out.")
    if column.whole:
        return
    if not shape:
        raise DataError(
            f"{path}: {name!r} is a single value, with no rows. Column(whole=True) reads it."
        )
    axis = sample_axis(column)
    if not -len(shape) <= axis < len(shape):
        raise DataError(f"{path}: {name!r} has the shape {shape}, with no axis {axis}.")
