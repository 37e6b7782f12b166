"""Opening every file once, to learn where its columns are."""

import contextlib
import os
import posixpath
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from torchdata_ext.core.display import listing, progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.memory import Array
from torchdata_ext.hdf5.column import Column, Identity, has_rows
from torchdata_ext.hdf5.index.codings import coding_of
from torchdata_ext.hdf5.index.contents import Contents, Placed, Remarks
from torchdata_ext.hdf5.index.elsewhere import other_files
from torchdata_ext.hdf5.index.files import Files
from torchdata_ext.hdf5.index.forms import Form, check_offsets, group_form
from torchdata_ext.hdf5.index.genes import genes_of
from torchdata_ext.hdf5.index.layout import Layout, describe, describe_whole, element_of
from torchdata_ext.hdf5.index.links import note_links
from torchdata_ext.hdf5.index.opening import (
    H5PY_ERRORS,
    dataset_names,
    open_dataset,
    open_file,
    open_object,
    read_attribute,
    reading,
)
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.index.sources import Groups, Source, Sources, matching_groups
from torchdata_ext.storage import facts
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
                shapes = {key: open_dataset(file, source.name_of(key), path).shape for key in dataset_names(node)}
                lengths = {key: shape[0] for key, shape in shapes.items() if shape}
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
    labels = [f"Column({f'obs/{name}'!r}, decode=True)" for name in groups if name[0] != "_"]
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
        self.others: dict[str, _Found] = {}

    def append(self, layout: Layout, file: int, offset: int, rows: int) -> None:
        self.entries.extend((self.layouts.setdefault(layout, len(self.layouts)), file, offset, rows))

    def placed(self) -> Placed:
        entries = np.frombuffer(self.entries, np.int64).reshape(-1, 4).T.copy()
        others = {role: other.placed() for role, other in self.others.items()}
        return Placed(
            self.key, list(self.layouts), entries, self.linked, self.shapes, self.widths, self.codings, others
        )


class Scan:
    """A scan opens one main file, checks that its columns fit together, and gives its `Contents`."""

    def __init__(self, columns: Sequence[Column], locking: bool | None) -> None:
        self._columns, self._locking = columns, locking
        self.sources: list[Source] = []
        self.lengths: list[int] = []
        self.parts = [_Found(column.path) for column in columns]
        self.attributes: list[list[Any]] = [[] for _ in columns]
        self._open: dict[str, h5py.File] = {}
        self._stamps: list[Stamp] = []
        self._numbers: dict[str, int] = {}
        self._needs: set[tuple[int, int]] = set()
        self._warnings: list[str] = []

    def run(self, path: str, patterns: Sequence[str] | None, holders: list[str]) -> Contents:
        """Scan a file. `holders` has the path of the file that holds each column."""
        file = self._file(path)
        names, missing = ([""], []) if patterns is None else matching_groups(file, path, patterns)
        with reading(path, "/"):
            is_unmatched = not names and bool(dataset_names(file, 1))
        for name in progress(names, os.path.basename(path), "group") if len(names) > 1000 else names:
            self._add_source(Source(path, name), holders)
        genes = "" if patterns else genes_of(file, (column.path for column in self._columns))
        self._open.clear()
        remarks = Remarks(
            list(self._numbers.values()), sorted(self._needs), is_unmatched, missing, self._warnings, genes
        )
        lengths, columns = np.array(self.lengths, np.int64), [parts.placed() for parts in self.parts]
        return Contents(self._stamps, Sources.of(path, names), lengths, columns, self.attributes, [remarks])

    def _number(self, path: str) -> int:
        if path not in self._numbers:
            self._numbers[path] = len(self._stamps)
            self._stamps.append(facts.stamp(path))
        return self._numbers[path]

    def _file(self, path: str) -> h5py.File:
        if path not in self._open:
            self._number(path)  # First, so that a change while we look is noticed later.
            self._open[path] = open_file(path, self._locking)
        return self._open[path]

    def _add_source(self, source: Source, holders: list[str]) -> None:
        main: tuple[str, int] | None = None
        for column, parts, attributes, path in zip(self._columns, self.parts, self.attributes, holders, strict=True):
            if isinstance(column, Identity):
                continue
            name = source.name_of(column.path)
            with reading(path, name):
                if column.attribute is not None:
                    attributes.append(read_attribute(self._file(path), name, column.attribute, path))
                    continue
                rows = self._add_column(column, parts, source, path, name)
            if has_rows(column):
                main = main or (name, rows)
                if rows != main[1] and not (column.align and rows):
                    other = repr(name) if path == source.file else f"{name!r} in {path}"
                    raise DataError(
                        f"{source.file}: {main[0]!r} has {main[1]:,} rows, but {other} has {rows:,}. "
                        'If they differ on purpose, see Column\'s align="linspace", axis and whole.'
                    )
        self.sources.append(source)
        self.lengths.append(1 if main is None else main[1])

    def _add_column(self, column: Column, parts: _Found, source: Source, path: str, name: str) -> int:
        """Note where a source keeps one column, and return its number of rows."""
        file, number = self._file(path), len(self.sources)
        found, form = open_object(file, name, path), None
        if isinstance(found, h5py.h5g.GroupID):
            if found.links.exists(b"shape"):
                note_links(file, posixpath.join(name, "shape"))
            form = group_form(column, h5py.Group(found), name, path)
        if form is not None:
            parts.linked[number] = form.values
        else:
            form = Form(name, {})
        if column.offsets is not None:
            form.others["offsets"] = source.name_of(column.offsets)
        if number and (form.width is None) != (not parts.widths):
            raise DataError(f"{name!r} is a sparse matrix in only one of {self.sources[0]} and {source}. Convert one.")
        dataset = found if isinstance(found, h5py.h5d.DatasetID) else open_dataset(file, form.values, path)
        rows = self._add_part(column if form.width is None else _PLAIN, parts, dataset, path, form.values)
        if column.decode is not False:
            # Attributes that make no sense don't stand in the way of raw numbers.
            with contextlib.nullcontext() if column.decode else contextlib.suppress(*H5PY_ERRORS):
                if (coding := coding_of(file, form.values, dataset, bool(column.decode))) is not None:
                    parts.codings[number] = coding
        if not form.others:
            return rows
        counts = {}
        for role, other in form.others.items():
            own = parts.others.setdefault(role, _Found(other))
            own.linked[number] = other
            counts[role] = self._add_part(_PLAIN, own, open_dataset(file, other, path), path, other)
        offsets = form.others["offsets"]
        self._warnings += check_offsets(file, offsets, path, form.values, rows, is_whole=form.width is None)
        parts.widths += [] if form.width is None else [form.width]
        return counts["offsets"] - 1

    def _add_part(self, column: Column, parts: _Found, dataset: h5py.h5d.DatasetID, path: str, name: str) -> int:
        file, shape = self._file(path), dataset.shape
        _check_shape(column, shape, path, name)
        element = element_of(dataset, column.dtype is bytes)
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
