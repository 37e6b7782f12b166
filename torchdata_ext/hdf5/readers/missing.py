"""Columns that don't store all their values.

anndata's nullable columns have a mask, and their missing values decode to NaN, or among strings to
None. netCDF's dimensions without coordinates hold nothing, and read as 0, 1, 2 and so on, as in
xarray.
"""

import dataclasses

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, as_dtype
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.convert.casting import Unrepresentable, cast
from torchdata_ext.hdf5.convert.categories import Codebook
from torchdata_ext.hdf5.convert.conversion import ConversionRequest
from torchdata_ext.hdf5.convert.decoding import conversion_for
from torchdata_ext.hdf5.readers.base import RowOptions, RowReader, RowRequest
from torchdata_ext.hdf5.readers.dense import DenseReader
from torchdata_ext.hdf5.readers.per_source import WholeReader
from torchdata_ext.hdf5.scan.codings import Missing, Positions
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Element


def has_missing(index: ColumnIndex) -> bool:
    """Return whether a column has a source whose mask says that values are missing."""
    return any(isinstance(one, Missing) and one.bits for one in index.codings.values())


class _MissingMasks:
    """This marks the values that are missing, and only then numbers any categories."""

    def __init__(self, index: ColumnIndex, column: Column) -> None:
        if column.offsets is not None or column.select is not None:
            raise DataError(
                f"{index.where(0)} has missing values, so offsets= and select= need decode=False."
            )
        codings = map(index.codings.get, range(len(index.rows)))
        masks = [getattr(coding, "bits", b"") for coding in codings]
        sizes = np.array(list(map(len, masks)))
        self._bits = np.frombuffer(b"".join(masks), np.uint8)
        self._where = index.where
        self._starts, self._has_mask = np.cumsum(sizes) - sizes, sizes > 0
        self.column, self.codebook = column, None
        """The column whose values `apply` takes, and what numbers them."""
        if column.categories is not None:
            self.column = dataclasses.replace(column, categories=None, dtype=None)
            self.codebook = Codebook(column.categories, index.where)
        self.code_dtype = as_dtype(column.dtype) or np.dtype(np.int64)

    def apply(self, found: Array, sources: Array, rows: Array) -> Array:
        """Return the finished values, where `found[k]` was read from `rows[k]` of `sources[k]`."""
        bits = self._bits.take(self._starts[sources] + rows // 8, mode="clip") >> (7 - rows % 8) & 1
        missing = np.flatnonzero(bits & self._has_mask[sources])
        if len(missing):
            if found.dtype.kind in "biu":
                raise Unrepresentable.of(self._where(sources[missing[0]]), np.nan, found.dtype)
            found[missing] = None if found.dtype.hasobject else np.nan
        if self.codebook is None:
            return found
        codes = values.new_batch(found.shape, self.code_dtype)
        cast(self.codebook.codes(found, sources), codes, sources, self._where)
        return codes


class NullableReader(DenseReader):
    """This reader gives the rows of a nullable column."""

    _reads_windows = False

    def __init__(self, index: ColumnIndex, column: Column, row_options: RowOptions) -> None:
        self._masks = masks = _MissingMasks(index, column)
        # Its rows are single values, so none can differ in shape, and the pad is of the final type.
        stored = dataclasses.replace(masks.column, ragged=False, pad=None)
        super().__init__(index, stored, row_options)
        self.reads_runs, self.pad, self._fills_views = False, column.pad, False
        if masks.codebook is not None:
            self.categories, self.gives_none = masks.codebook.categories, False
        self._settle(column, self.dtype if masks.codebook is None else masks.code_dtype, ())

    def _read(self, request: RowRequest) -> values.ColumnValues:
        return self._masks.apply(np.asarray(super()._read(request)), request.sources, request.rows)


class NullableWholeReader(WholeReader):
    """This reader gives the whole of a nullable column."""

    def __init__(self, index: ColumnIndex, column: Column) -> None:
        self._masks = masks = _MissingMasks(index, column)
        super().__init__(index, masks.column)
        self.reads_parts = False
        if masks.codebook is not None:
            self.dtype, self.categories = masks.code_dtype, masks.codebook.categories
            self.gives_none = False

    def _one(self, source: int, out: Array) -> Array:
        found = super()._one(source, np.empty(out.shape, self._conversion.dtype))
        out[...] = self._masks.apply(found, np.full(len(found), source), np.arange(len(found)))
        return out


def is_dimension(index: ColumnIndex) -> bool:
    """Return whether a column is a dimension without coordinates in every source."""
    if len(index.codings) != len(index.rows):
        return False
    return all(isinstance(coding, Positions) for coding in index.codings.values())


class PositionReader(RowReader):
    """This reader gives each row's position along the dimension, and reads no file."""

    def __init__(self, index: ColumnIndex, column: Column, row_options: RowOptions) -> None:
        super().__init__(column, row_options)
        if column.select is not None or column.offsets is not None:
            raise ValueError(
                f"{column.path!r} is a dimension without coordinates, so it takes no select or "
                "offsets."
            )
        if isinstance(column.axis, tuple) and self.patch:
            raise DataError(f"{index.where(0)} has 1 axis, so axis={column.axis} doesn't fit it.")
        elements = [Element.of(np.dtype(np.int64))]
        request = ConversionRequest(elements, as_dtype(column.dtype), index.where, index.where)
        self._conversion = conversion_for(request, column)
        self._own_lengths = index.rows
        self.all_stores, self.patch, self.categories = [], (), self._conversion.categories
        self._settle(column, self._conversion.dtype, ())

    def _read(self, request: RowRequest) -> values.ColumnValues:
        out = values.new_batch(request.rows.shape, self.dtype)
        self._conversion.apply(request.rows, request.sources, out)
        return out
