"""Opening every file once, to learn where its columns are."""

import os
import posixpath
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing, progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, Identity, has_rows, is_decoded
from torchdata_ext.hdf5.scan import netcdf
from torchdata_ext.hdf5.scan.axes import AxisFinder
from torchdata_ext.hdf5.scan.codings import Positions, coding_of
from torchdata_ext.hdf5.scan.column_index import ColumnIndex, HDF5Files
from torchdata_ext.hdf5.scan.contents import ScannedColumn, ScannedFiles, ScanNotes
from torchdata_ext.hdf5.scan.descriptions import Description, description_of
from torchdata_ext.hdf5.scan.elsewhere import other_files
from torchdata_ext.hdf5.scan.forms import ColumnForm, check_offsets, group_form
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
from torchdata_ext.hdf5.scan.sources import Groups, PackedSources, Source, matching_groups
from torchdata_ext.storage import dependencies
from torchdata_ext.storage.local import Stamp

_PLAIN = Column(".")


def default_keys(
    paths: Sequence[str], groups: Groups | None, locking: bool | None
) -> str | dict[str, str]:
    """Every dataset with rows in the first source, or "." if that is itself a dataset."""
    for path in paths:
        file = open_file(path, locking)
        for group in [""] if groups is None else matching_groups(file, path, groups)[0][:1]:
            with reading(path, "/"):
                source, node = Source(path, group), file[group or "/"]
                if isinstance(node, h5py.Dataset):
                    return "."
                lengths = {}
                for key in dataset_names(node):
                    dataset = h5py.Dataset(open_dataset(file, source.name_of(key), path))
                    if dataset.shape and not netcdf.is_bare(dataset):
                        lengths[netcdf.own_name(key)] = dataset.shape[0]
                if len(set(lengths.values())) > 1:
                    if {"obs", "var"} <= node.keys():
                        raise DataError(_anndata_advice(source, node))
                    described = listing(
                        (f"{key}: {rows} rows" for key, rows in lengths.items()), len(lengths), 30
                    )
                    raise DataError(
                        f"The datasets of {source} differ in length: {described}. Choose some with "
                        "keys=."
                    )
                if lengths:
                    return {key: key for key in lengths}
    raise (
        no_match(paths, groups, locking)
        if groups
        else DataError(f"{paths[0]} has no dataset with rows.")
    )


def _anndata_advice(source: Source, root: h5py.Group) -> str:
    obs = root["obs"]
    groups = (
        [name for name, node in obs.items() if isinstance(node, h5py.Group)]
        if isinstance(obs, h5py.Group)
        else []
    )
    labels = [repr(f"obs/{name}") for name in groups if name[0] != "_"]
    keys = ["'X'"] * ("X" in root) + labels[:1]
    example = f", such as keys=[{', '.join(keys)}]" if keys else ""
    return (
        f"{source} is an anndata file, and only some of its parts have a row for each cell. Name "
        f"those that you want{example}. `torchdata-ext inspect` prints a line with all of them."
    )


def no_match(paths: Sequence[str], groups: Groups, locking: bool | None) -> DataError:
    names = dataset_names(open_file(paths[0], locking), 13)
    there = listing(names, len(names)).replace(" and 1 more", " and more") or "no datasets"
    wanted = "the names that groups= gave" if callable(groups) else listing(groups, len(groups))
    return DataError(f"No group with rows matches {wanted}. {paths[0]} has {there}.")


class HDF5Index(NamedTuple):
    """An index says where the values of each column are, in each source."""

    files: HDF5Files
    sources: PackedSources
    lengths: Array
    """The rows of each source. If no column has rows, a source is one sample."""
    columns: list[ColumnIndex]
    """For each column, where its datasets lie."""
    attributes: list[list[Any]]
    """For each column that is an attribute, its value in each source."""


def joined_index(indexes: Sequence[HDF5Index]) -> HDF5Index:
    """Put indexes of the same columns end to end, without opening any file."""
    first = indexes[0].files
    files = HDF5Files(
        locking=first.locking, use_mmap=first.use_mmap, warned=first.warned, store=first.store
    )
    sources = PackedSources.joined([index.sources for index in indexes])
    columns = [
        ColumnIndex.joined(files, sources, some)
        for some in zip(*(index.columns for index in indexes), strict=True)
    ]
    by_column = zip(*(index.attributes for index in indexes), strict=True)
    attributes = [[value for values in column for value in values] for column in by_column]
    return HDF5Index(
        files, sources, np.concatenate([index.lengths for index in indexes]), columns, attributes
    )


class _ColumnBuilder:
    """This collects where one column lies in the sources of a file.

    `ColumnIndex` explains its attributes.
    """

    def __init__(self, key: str) -> None:
        self.key, self.entries = key, array("q")
        self.layouts: dict[Layout, int] = {}
        self.linked: dict[int, str] = {}
        self.shapes: list[tuple[int, ...]] = []
        self.widths: list[int] = []
        self.codings: dict[int, Any] = {}
        self.descriptions: dict[int, Description] = {}
        self.others: dict[str, _ColumnBuilder] = {}

    def append(self, layout: Layout, file: int, offset: int, rows: int) -> None:
        self.entries.extend(
            (self.layouts.setdefault(layout, len(self.layouts)), file, offset, rows)
        )

    def finish(self) -> ScannedColumn:
        entries = np.frombuffer(self.entries, np.int64).reshape(-1, 4).T.copy()
        others = {role: other.finish() for role, other in self.others.items()}
        return ScannedColumn(
            self.key,
            list(self.layouts),
            entries,
            self.linked,
            self.shapes,
            self.widths,
            self.codings,
            self.descriptions,
            others,
        )


class FileScan:
    """A scan opens one main file, checks that its columns fit together, and gives its
    `ScannedFiles`.

    Args:
        continuous: Whether to note the period that each source covers.
    """

    def __init__(
        self, columns: Sequence[Column], locking: bool | None, continuous: bool = False
    ) -> None:
        self._columns, self._locking, self._continuous = columns, locking, continuous
        self._finder = AxisFinder()
        self.sources: list[Source] = []
        self.lengths: list[int] = []
        self._builders = [_ColumnBuilder(column.path) for column in columns]
        self.attributes: list[list[Any]] = [[] for _ in columns]
        self._open: dict[str, h5py.File] = {}
        self._stamps: list[Stamp] = []
        self._numbers: dict[str, int] = {}
        self._needs: set[tuple[int, int]] = set()

    def run(self, path: str, patterns: Sequence[str] | None, holders: list[str]) -> ScannedFiles:
        """Scan a file. `holders` has the path of the file that holds each column."""
        file = self._file(path)
        names, missing = ([""], []) if patterns is None else matching_groups(file, path, patterns)
        with reading(path, "/"):
            is_unmatched = not names and bool(dataset_names(file, 1))
        for name in (
            progress(names, os.path.basename(path), "group") if len(names) > 1000 else names
        ):
            self._add_source(Source(path, name), holders)
        self._open.clear()
        self._finder = AxisFinder()  # It holds files open.
        notes = ScanNotes(list(self._numbers.values()), sorted(self._needs), is_unmatched, missing)
        lengths, columns = (
            np.array(self.lengths, np.int64),
            [builder.finish() for builder in self._builders],
        )
        return ScannedFiles(
            self._stamps, PackedSources.of(path, names), lengths, columns, self.attributes, [notes]
        )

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

    def _add_source(self, source: Source, holders: list[str]) -> None:
        members = []
        for column, builder, attributes, path in zip(
            self._columns, self._builders, self.attributes, holders, strict=True
        ):
            if isinstance(column, Identity):
                continue
            name = source.name_of(column.path)
            with reading(path, name):
                if column.attribute is not None:
                    attributes.append(
                        read_attribute(self._file(path), name, column.attribute, path)
                    )
                    continue
                member = self._add_column(column, builder, source, path, name)
            if has_rows(column):
                members.append(member)
        if len(members) > 1:
            check_members(members, self._finder)
        self.sources.append(source)
        self.lengths.append(members[0].rows if members else 1)

    def _add_column(
        self, column: Column, builder: _ColumnBuilder, source: Source, path: str, name: str
    ) -> OpenColumn:
        """Note where a source keeps one column, and what it says of its values."""
        file, number = self._file(path), len(self.sources)
        found, form = open_object(file, name, path), None
        if isinstance(found, h5py.h5g.GroupID):
            if found.links.exists(b"shape"):
                note_links(file, posixpath.join(name, "shape"))
            form = group_form(column, h5py.Group(found), name, path)
        is_group = form is not None
        if form is not None:
            builder.linked[number] = form.values
        else:
            form = ColumnForm(name, {})
        if column.offsets is not None:
            form.others["offsets"] = source.name_of(column.offsets)
        if number and (form.width is None) != (not builder.widths):
            raise DataError(
                f"{name!r} is a sparse matrix in only one of {self.sources[0]} and {source}. "
                "Convert one."
            )
        dataset = (
            found
            if isinstance(found, h5py.h5d.DatasetID)
            else open_dataset(file, form.values, path)
        )
        stored = OpenDataset.of(dataset, column.dtype is bytes and form.width is None)
        if "NAME" in stored.attributes and (renamed := netcdf.variable_named(file, name)) != name:
            builder.linked[number] = renamed
            return self._add_column(column, builder, source, path, renamed)
        if is_decoded(column):
            coding = coding_of(file, form.values, stored, is_member=is_group)
            if coding is not None:
                builder.codings[number] = coding
            if isinstance(coding, Positions):
                stored = stored._replace(shape=(coding.size,))
            elif "DIMENSION_LIST" in stored.attributes:
                stored = stored._replace(shape=netcdf.full_shape(h5py.Dataset(dataset)))
        rows = self._add_part(
            column if form.width is None else _PLAIN, builder, stored, path, form.values
        )
        if form.others:
            rows = self._add_others(form, builder, path, rows)
        if form.width is not None:
            stored = stored._replace(
                shape=(rows, form.width) if column.axis % 2 == 0 else (form.width, rows)
            )
        axes = [] if column.join else self._finder.axes(file, name, stored)
        member = OpenColumn(
            column, file, path, name, rows, axes and as_read(axes, column, len(stored.shape))
        )
        description = description_of(member, stored, self._finder, self._continuous)
        if description is not None:
            builder.descriptions[number] = description
        return member

    def _add_others(
        self, form: ColumnForm, builder: _ColumnBuilder, path: str, flat_rows: int
    ) -> int:
        """Note the datasets that cut a flat one into rows, and return the number of those."""
        file, number = self._file(path), len(self.sources)
        counts = {}
        for role, other in form.others.items():
            own = builder.others.setdefault(role, _ColumnBuilder(other))
            own.linked[number] = other
            counts[role] = self._add_part(
                _PLAIN, own, OpenDataset.of(open_dataset(file, other, path)), path, other
            )
        check_offsets(
            file,
            form.others["offsets"],
            path,
            form.values,
            flat_rows,
            is_sparse=form.width is not None,
        )
        if form.width is not None:
            builder.widths.append(form.width)
        return counts["offsets"] - 1

    def _add_part(
        self, column: Column, builder: _ColumnBuilder, stored: OpenDataset, path: str, name: str
    ) -> int:
        file, (dataset, shape, element, attributes) = self._file(path), stored
        _check_shape(column, shape, path, name)
        holder = file.id
        if dataset.fileno != holder.fileno:
            # Behind an external link, and its offsets belong to that file.
            holder = h5py.h5i.get_file_id(dataset)
            path, name = (
                os.path.join(os.getcwd(), os.fsdecode(holder.name)),
                h5py.h5i.get_name(dataset).decode(),
            )
            builder.linked[len(self.sources)] = name
        if column.whole:
            layout, offset = describe_whole(dataset, shape, element)
            shape += layout.element.shape
            builder.shapes.append(
                builder.shapes[-1] if builder.shapes and builder.shapes[-1] == shape else shape
            )
        else:
            layout, offset = describe(dataset, shape, element, column.axis % len(shape), holder)
        if layout.declined and "DIMENSION_LIST" in attributes and stored.shape != dataset.shape:
            raise DataError(
                f"{path}: {name!r} has the shape {stored.shape} in netCDF, but only "
                f"{dataset.shape} was written. Write the rest, or read what there is with "
                "Column(decode=False)."
            )
        number = self._number(path)
        if offset and offset + dataset.get_storage_size() > self._stamps[number].size:
            raise DataError(f"{path} is truncated: {name!r} runs past its end. Copy it again.")
        if layout.declined:
            others = other_files(dataset, path, name, self._locking)
            self._needs.update((number, self._number(other)) for other in others)
        rows = 1 if column.whole else shape[column.axis]
        builder.append(layout, number, offset, rows)
        return rows


def _check_shape(column: Column, shape: tuple[int, ...] | None, path: str, name: str) -> None:
    if shape is None:
        raise DataError(f"{path}: {name!r} has no values at all. Leave it out.")
    if not column.whole and not shape:
        raise DataError(
            f"{path}: {name!r} is a single value, with no rows. Column(whole=True) reads it."
        )
    if not column.whole and not -len(shape) <= column.axis < len(shape):
        raise DataError(f"{path}: {name!r} has the shape {shape}, with no axis {column.axis}.")
