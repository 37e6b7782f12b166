"""Which kind of reader a column gets, and how to say in words how it is stored and read."""

import dataclasses

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.column import Column, Identity, as_stored, sample_axis
from torchdata_ext.hdf5.readers.base import ColumnReader, IdReader, RowOptions, RowReader
from torchdata_ext.hdf5.readers.dense import DenseReader
from torchdata_ext.hdf5.readers.images import ImageReader, WholeImageReader
from torchdata_ext.hdf5.readers.missing import (
    NullableReader,
    NullableWholeReader,
    PositionReader,
    has_missing,
    is_dimension,
)
from torchdata_ext.hdf5.readers.padding import PaddedReader
from torchdata_ext.hdf5.readers.per_source import AttributeReader, WholeReader
from torchdata_ext.hdf5.readers.ragged import RaggedReader, SparseReader
from torchdata_ext.hdf5.scan.column_index import ColumnIndex, HDF5Index
from torchdata_ext.hdf5.scan.filters import filter_name
from torchdata_ext.hdf5.scan.layout import READ_WHOLE, Layout


def reader_for(
    index: HDF5Index,
    number: int,
    column: Column,
    row_options: RowOptions,
    source_ids: Array | None = None,
) -> ColumnReader:
    """Return the reader for the index's column of that number."""
    column_index = index.columns[number]
    if isinstance(column, Identity):
        return IdReader(column.path == "row", source_ids)
    if column.attribute is not None:

        def where(source: int) -> str:
            return f"The attribute {column.attribute!r} in {index.sources[source]}"

        return AttributeReader(index.attributes[number], column, where)
    if column.decode == "image":
        return _image_reader(index, number, column, row_options)
    if column.whole:
        return _whole_reader(column_index, column)
    if is_dimension(column_index):
        return PositionReader(column_index, column, row_options)
    if has_missing(column_index):
        return NullableReader(column_index, column, row_options)
    if column_index.others and column_index.widths:
        return SparseReader(column_index, column, row_options)
    if column_index.others:
        return RaggedReader(column_index, column, row_options)
    if column.pad is not None:
        return PaddedReader(column_index, column, row_options)
    return DenseReader(column_index, column, row_options)


def _image_reader(
    index: HDF5Index, number: int, column: Column, row_options: RowOptions
) -> ColumnReader:
    stored = dataclasses.replace(
        as_stored(column), axis=sample_axis(column), window=None, pad=None, ragged=False
    )
    encoded = reader_for(index, number, stored, row_options._replace(window=()))
    if isinstance(encoded, RowReader):
        return ImageReader(index.columns[number], encoded, column, row_options)
    return WholeImageReader(index.columns[number], encoded, column)


def _whole_reader(index: ColumnIndex, column: Column) -> ColumnReader:
    if is_dimension(index):
        return AttributeReader([np.arange(size) for (size,) in index.shapes], column, index.where)
    if has_missing(index):
        return NullableWholeReader(index, column)
    return WholeReader(index, column)


def _some(texts: list[str]) -> str:
    different = list(dict.fromkeys(texts))
    if len(different) > 3:
        different[3:] = [f"{len(different) - 3} more"]
    return "; ".join(different)


def _storage(layout: Layout) -> str:
    text = layout.storage
    if layout.chunks is not None:
        text = f"chunks {list(layout.stored_order(layout.chunks))}"
    return " + ".join([text, *map(filter_name, layout.filters)])


def storage(reader: ColumnReader) -> str:
    """Return how a reader's data is stored, in words."""
    return _some([_storage(layout) for layout in reader.layouts]) or "in memory"


def _read_path(layout: Layout) -> str:
    if layout.declined == READ_WHOLE and layout.filters:
        return f"h5py unless it is large, because {READ_WHOLE}"
    if layout.declined:
        return f"h5py, because {layout.declined}"
    if not layout.is_decoded:
        return "direct"
    if layout.band_rows == 1:
        return "direct, decoded"
    return "direct, decoded and cached"


def read_path(reader: ColumnReader) -> str:
    """Return how a reader is read, and why, in words."""
    return _some([_read_path(layout) for layout in reader.layouts]) or "memory"
