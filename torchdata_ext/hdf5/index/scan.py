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
from torchdata_ext.hdf5.index import netcdf
from torchdata_ext.hdf5.index.axes import AxisFinder
from torchdata_ext.hdf5.index.codings import Positions, coding_of
from torchdata_ext.hdf5.index.contents import Contents, Placed, Remarks
from torchdata_ext.hdf5.index.descriptions import Description, description_of
from torchdata_ext.hdf5.index.elsewhere import other_files
from torchdata_ext.hdf5.index.files import Files
from torchdata_ext.hdf5.index.forms import Form, check_offsets, group_form
from torchdata_ext.hdf5.index.layout import Layout, describe, describe_whole
from torchdata_ext.hdf5.index.links import note_links
from torchdata_ext.hdf5.index.members import Member, as_read
from torchdata_ext.hdf5.index.opening import (
    dataset_names,
    open_dataset,
    open_file,
    open_object,
    read_attribute,
    reading,
)
from torchdata_ext.hdf5.index.pairing import check_members
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.index.sources import Groups, Source, Sources, matching_groups
from torchdata_ext.hdf5.index.stored import Stored
from torchdata_ext.storage import dependencies
from torchdata_ext.storage.local import Stamp

_PLAIN = Column(".")


def default_keys(paths: Sequence[str], groups: Groups | None, locking: bool | None) -> str | dict[str, str]:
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
                    described = listing((f"{key}: {rows} rows" for key, rows in lengths.items()), len(lengths), 30)
                    raise DataError(f"The datasets of {source} differ in length: {described}. Choose some with keys=.")
                if lengths:
                    return {key: key for key in lengths}
    raise no_match(paths, groups, locking) if groups else DataError(f"{paths[0]} has no dataset with rows.")


def _anndata_advice(source: Source, root: h5py.Group) -> str:
    obs = root["obs"]
    groups = [name for name, node in obs.items() if isinstance(node, h5py.Group)] if isinstance(obs, h5py.Group) else []
    labels = [repr(f"obs/{name}") for name in groups if name[0] != "_"]
    keys = ["'X'"] * ("X" in root) + labels[:1]
    example = f", such as keys=[{', '.join(keys)}]" if keys else ""
    return (
        f"{source} is an anndata file, and only some of its parts have a row for each cell. Name those that you want"
        f"{example}. `torchdata-ext inspect` prints a line with all of them."
    )


def no_match(paths: Sequence[str], groups: Groups, locking: bool | None) -> DataError:
    names = dataset_names(open_file(paths[0], locking), 13)
    there = listing(names, len(names)).replace(" and 1 more", " and more") or "no datasets"
    wanted = "the names that groups= gave" if callable(groups) else listing(groups, len(groups))
    return DataError(f"No group with rows matches {wanted}. {paths[0]} has {there}.")


class Index(NamedTuple):
    """An index says where the values of each column are, in each source."""

    files: Files
    sources: Sources
    lengths: Array
    """The rows of each source. If no column has rows, a source is one sample."""
    parts: list[Parts]
    """For each column, where its datasets lie."""
    attributes: list[list[Any]]
    """For each column that is an attribute, its value in each source."""


def joined_index(indexes: Sequence[Index]) -> Index:
    """Put indexes of the same columns end to end, without opening any file."""
    first = indexes[0].files
    files = Files(locking=first.locking, use_mmap=first.use_mmap, warned=first.warned, store=first.store)
    sources = Sources.joined([index.sources for index in indexes])
    parts = [Parts.joined(files, sources, some) for some in zip(*(index.parts for index in indexes), strict=True)]
    columns = zip(*(index.attributes for index in indexes), strict=True)
    attributes = [[value for values in column for value in values] for column in columns]
    return Index(files, sources, np.concatenate([index.lengths for index in indexes]), parts, attributes)


class _Found:
    """This collects where one column lies in the sources of a file. `Parts` explains its attributes."""

    def __init__(self, key: str) -> None:
        self.key, self.entries = key, array("q")
        self.layouts: dict[Layout, int] = {}
        self.linked: dict[int, str] = {}
        self.shapes: list[tuple[int, ...]] = []
        self.widths: list[int] = []
        self.codings: dict[int, Any] = {}
        self.descriptions: dict[int, Description] = {}
        self.others: dict[str, _Found] = {}

    def append(self, layout: Layout, file: int, offset: int, rows: int) -> None:
        self.entries.extend((self.layouts.setdefault(layout, len(self.layouts)), file, offset, rows))

    def placed(self) -> Placed:
        entries = np.frombuffer(self.entries, np.int64).reshape(-1, 4).T.copy()
        others = {role: other.placed() for role, other in self.others.items()}
        return Placed(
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


class Scan:
    """A scan opens one main file, checks that its columns fit together, and gives its `Contents`.

    Args:
        continuous: Whether to note the period that each source covers.
    """

    def __init__(self, columns: Sequence[Column], locking: bool | None, continuous: bool = False) -> None:
        self._columns, self._locking, self._continuous = columns, locking, continuous
        self._finder = AxisFinder()
        self.sources: list[Source] = []
        self.lengths: list[int] = []
        self.parts = [_Found(column.path) for column in columns]
        self.attributes: list[list[Any]] = [[] for _ in columns]
        self._open: dict[str, h5py.File] = {}
        self._stamps: list[Stamp] = []
        self._numbers: dict[str, int] = {}
        self._needs: set[tuple[int, int]] = set()

    def run(self, path: str, patterns: Sequence[str] | None, holders: list[str]) -> Contents:
        """Scan a file. `holders` has the path of the file that holds each column."""
        file = self._file(path)
        names, missing = ([""], []) if patterns is None else matching_groups(file, path, patterns)
        with reading(path, "/"):
            is_unmatched = not names and bool(dataset_names(file, 1))
        for name in progress(names, os.path.basename(path), "group") if len(names) > 1000 else names:
            self._add_source(Source(path, name), holders)
        self._open.clear()
        self._finder = AxisFinder()  # It holds files open.
        remarks = Remarks(list(self._numbers.values()), sorted(self._needs), is_unmatched, missing)
        lengths, columns = np.array(self.lengths, np.int64), [parts.placed() for parts in self.parts]
        return Contents(self._stamps, Sources.of(path, names), lengths, columns, self.attributes, [remarks])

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
        for column, parts, attributes, path in zip(self._columns, self.parts, self.attributes, holders, strict=True):
            if isinstance(column, Identity):
                continue
            name = source.name_of(column.path)
            with reading(path, name):
                if column.attribute is not None:
                    attributes.append(read_attribute(self._file(path), name, column.attribute, path))
                    continue
                member = self._add_column(column, parts, source, path, name)
            if has_rows(column):
                members.append(member)
        if len(members) > 1:
            check_members(members, self._finder)
        self.sources.append(source)
        self.lengths.append(members[0].rows if members else 1)

    def _add_column(self, column: Column, parts: _Found, source: Source, path: str, name: str) -> Member:
        """Note where a source keeps one column, and what it says of its values."""
        file, number = self._file(path), len(self.sources)
        found, form = open_object(file, name, path), None
        if isinstance(found, h5py.h5g.GroupID):
            if found.links.exists(b"shape"):
                note_links(file, posixpath.join(name, "shape"))
            form = group_form(column, h5py.Group(found), name, path)
        is_group = form is not None
        if form is not None:
            parts.linked[number] = form.values
        else:
            form = Form(name, {})
        if column.offsets is not None:
            form.others["offsets"] = source.name_of(column.offsets)
        if number and (form.width is None) != (not parts.widths):
            raise DataError(f"{name!r} is a sparse matrix in only one of {self.sources[0]} and {source}. Convert one.")
        dataset = found if isinstance(found, h5py.h5d.DatasetID) else open_dataset(file, form.values, path)
        stored = Stored.of(dataset, column.dtype is bytes and form.width is None)
        if "NAME" in stored.attributes and (renamed := netcdf.variable_named(file, name)) != name:
            parts.linked[number] = renamed
            return self._add_column(column, parts, source, path, renamed)
        if is_decoded(column):
            coding = coding_of(file, form.values, stored, is_member=is_group)
            if coding is not None:
                parts.codings[number] = coding
            if isinstance(coding, Positions):
                stored = stored._replace(shape=(coding.size,))
            elif "DIMENSION_LIST" in stored.attributes:
                stored = stored._replace(shape=netcdf.full_shape(h5py.Dataset(dataset)))
        rows = self._add_part(column if form.width is None else _PLAIN, parts, stored, path, form.values)
        if form.others:
            rows = self._add_others(form, parts, path, rows)
        if form.width is not None:
            stored = stored._replace(shape=(rows, form.width) if column.axis % 2 == 0 else (form.width, rows))
        axes = [] if column.join else self._finder.axes(file, name, stored)
        member = Member(column, file, path, name, rows, axes and as_read(axes, column, len(stored.shape)))
        if (description := description_of(member, stored, self._finder, self._continuous)) is not None:
            parts.descriptions[number] = description
        return member

    def _add_others(self, form: Form, parts: _Found, path: str, flat_rows: int) -> int:
        """Note the datasets that cut a flat one into rows, and return the number of those."""
        file, number = self._file(path), len(self.sources)
        counts = {}
        for role, other in form.others.items():
            own = parts.others.setdefault(role, _Found(other))
            own.linked[number] = other
            counts[role] = self._add_part(_PLAIN, own, Stored.of(open_dataset(file, other, path)), path, other)
        check_offsets(file, form.others["offsets"], path, form.values, flat_rows, is_sparse=form.width is not None)
        parts.widths += [] if form.width is None else [form.width]
        return counts["offsets"] - 1

    def _add_part(self, column: Column, parts: _Found, stored: Stored, path: str, name: str) -> int:
        file, (dataset, shape, element, attributes) = self._file(path), stored
        _check_shape(column, shape, path, name)
        holder = file.id
        if dataset.fileno != holder.fileno:
            # Behind an external link, and its offsets belong to that file.
            holder = h5py.h5i.get_file_id(dataset)
            path, name = (os.path.join(os.getcwd(), os.fsdecode(holder.name)), h5py.h5i.get_name(dataset).decode())
            parts.linked[len(self.sources)] = name
        if column.whole:
            layout, offset = describe_whole(dataset, shape, element)
            shape += layout.element.shape
            parts.shapes.append(parts.shapes[-1] if parts.shapes and parts.shapes[-1] == shape else shape)
        else:
            layout, offset = describe(dataset, shape, element, column.axis % len(shape), holder)
        if layout.declined and "DIMENSION_LIST" in attributes and stored.shape != dataset.shape:
            raise DataError(
                f"{path}: {name!r} has the shape {stored.shape} in netCDF, but only {dataset.shape} was written. Write "
                "the rest, or read what there is with Column(decode=False)."
            )
        number = self._number(path)
        if offset and offset + dataset.get_storage_size() > self._stamps[number].size:
            raise DataError(f"{path} is truncated: {name!r} runs past its end. Copy it again.")
        if layout.declined and (others := other_files(dataset, path, name, self._locking)):
            self._needs.update((number, self._number(other)) for other in others)
        rows = 1 if column.whole else shape[column.axis]
        parts.append(layout, number, offset, rows)
        return rows


def _check_shape(column: Column, shape: tuple[int, ...] | None, path: str, name: str) -> None:
    if shape is None:
        raise DataError(f"{path}: {name!r} has no values at all. Leave it out.")
    if not column.whole and not shape:
        raise DataError(f"{path}: {name!r} is a single value, with no rows. Column(whole=True) reads it.")
    if not column.whole and not -len(shape) <= column.axis < len(shape):
        raise DataError(f"{path}: {name!r} has the shape {shape}, with no axis {column.axis}.")
