"""The options that say how rows become samples, and the readers that follow from them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.column import Column, Identity, WindowSpec, is_patch, path_of
from torchdata_ext.hdf5.readers.base import (
    ColumnReader,
    OriginReader,
    RowOptions,
)
from torchdata_ext.hdf5.readers.kinds import reader_for
from torchdata_ext.hdf5.readers.stacked import StackedReader
from torchdata_ext.hdf5.samples.keys import SampleKey
from torchdata_ext.hdf5.scan.column_index import HDF5Index


class SampleOptions(NamedTuple):
    """These are the options that say how rows become samples."""

    keys: list[SampleKey]
    columns: list[Column]
    window: WindowSpec
    stride: int | tuple[int, ...]
    cover: bool
    continuous: bool
    cache_bytes: int


def reach(readers: Sequence[ColumnReader]) -> tuple[int, int]:
    """Return how far before and after its own row a sample may have values from."""
    places = [0]
    for reader in readers:
        if reader.window:
            ends = [reader.window[0], reader.window[-1]]
            places += ends
            if reader.pad == "reflect":
                places += [-end for end in ends]
    return min(places), max(places)


def settled(column: Column, reader: ColumnReader) -> Column:
    """Return the column with its final dtype and categories, and no `file`: it may not pickle."""
    if isinstance(column, Identity):
        return column
    options = {option.name: getattr(column, option.name) for option in dataclasses.fields(Column)}
    options["file"] = None
    if reader.dtype.kind in "biufc":
        options["dtype"] = reader.dtype
    if reader.categories is not None:
        options["categories"] = reader.categories
    return Column(**options)


def files_by_source(readers: Sequence[ColumnReader]) -> list[Array]:
    """Return arrays that each give every source a file, and together all that it is read from.

    There is usually one, since columns differ only by companion files and links.
    """
    found = {}
    for reader in readers:
        if reader.index is not None:
            for column_index in (reader.index, *reader.index.others.values()):
                found[column_index.file.tobytes()] = column_index.file
    return list(found.values())


def readers_of_columns(
    index: HDF5Index,
    options: SampleOptions,
    row_options: RowOptions,
    source_ids: Array | None,
) -> list[ColumnReader]:
    """Return a reader for each column, once the dataset's window is known to fit them."""
    readers, axes, is_inherited = [], 0, False
    for number, column in enumerate(options.columns):
        reader = reader_for(index, number, column, row_options, source_ids)
        readers.append(reader)
        if reader.window:
            axes = max(axes, 1 + len(reader.patch))
            is_inherited |= column.window is None
    window_axes = len(row_options.window)
    if window_axes and not axes:
        raise ValueError("window needs a key with rows. Whole datasets and attributes have none.")
    if is_inherited and axes < window_axes:
        raise ValueError(f"window has {window_axes} axes, but no key has more than {axes}.")
    if has_patches(options):
        for number, column in enumerate(options.columns):
            if column == Column.ROW:
                readers[number] = OriginReader(axes)
    return readers


def has_patches(options: SampleOptions) -> bool:
    return is_patch(options.window) or any(is_patch(column.window) for column in options.columns)


def readers_of_keys(
    index: HDF5Index, options: SampleOptions, column_readers: Sequence[ColumnReader]
) -> list[ColumnReader]:
    readers = []
    for key in options.keys:
        members = [column_readers[number] for number in key.numbers]
        if key.stacking is None:
            readers.append(members[0])
            continue
        names = []
        for number, member in zip(key.numbers, members, strict=True):
            column = options.columns[number]
            name = f"{column.attribute or path_of(column)!r} in {index.sources[0]}"
            names.append(name if member.index is None else member.index.where(0))
        readers.append(StackedReader(members, names, key.stacking))
    return readers
