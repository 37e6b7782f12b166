"""netCDF's dimensions without coordinates, which hold nothing and read as 0, 1, 2 and so on, as in xarray."""

import numpy as np

from torchdata_ext.compose.regions import Pick, Picks
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.column import Column, as_dtype
from torchdata_ext.hdf5.index.codings import Positions
from torchdata_ext.hdf5.index.layout import Element
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.samples import values
from torchdata_ext.hdf5.samples.conversion import Request
from torchdata_ext.hdf5.samples.decoding import conversion_for
from torchdata_ext.hdf5.samples.rows import RowField, Setting


def is_dimension(parts: Parts) -> bool:
    """Return whether a column is a dimension without coordinates in every source."""
    codings = parts.codings.values()
    return len(codings) == len(parts.rows) and all(isinstance(coding, Positions) for coding in codings)


class PositionField(RowField):
    """This field gives each row's position along the dimension, and reads no file."""

    def __init__(self, parts: Parts, column: Column, setting: Setting) -> None:
        super().__init__(column, setting)
        if column.select is not None or column.offsets is not None:
            raise ValueError(f"{column.path!r} is a dimension without coordinates, so it takes no select or offsets.")
        request = Request([Element.of(np.dtype(np.int64))], as_dtype(column.dtype), parts.where, parts.where)
        self._conversion, self._own_lengths = conversion_for(request, column), parts.rows
        self.tables, self.patch, self.categories = [], (), self._conversion.categories
        self._settle(column, self._conversion.dtype, ())

    def _read(
        self, sources: Array, rows: Array, window: Pick | None, corners: Array | None, picks: Picks | None
    ) -> values.Rows:
        out = values.new_batch(rows.shape, self.dtype)
        self._conversion.apply(rows, sources, out)
        return out
