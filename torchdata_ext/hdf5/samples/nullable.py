"""anndata's nullable columns, whose missing values decode to NaN, or among strings to None."""

import dataclasses

import numpy as np

from torchdata_ext.compose.regions import Pick, Picks
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, as_dtype
from torchdata_ext.hdf5.index.codings import Missing
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.samples import values
from torchdata_ext.hdf5.samples.casting import Unrepresentable, cast
from torchdata_ext.hdf5.samples.categories import Codebook
from torchdata_ext.hdf5.samples.dense import DenseField
from torchdata_ext.hdf5.samples.per_source import WholeField
from torchdata_ext.hdf5.samples.rows import Setting


def has_missing(parts: Parts) -> bool:
    """Return whether a column has a source whose mask says that values are missing."""
    return any(isinstance(one, Missing) and one.bits for one in parts.codings.values())


class _Masks:
    """This marks the values that a column's masks say are missing, and only then numbers any categories."""

    def __init__(self, parts: Parts, column: Column) -> None:
        if column.offsets is not None or column.select is not None:
            raise DataError(f"{parts.where(0)} has missing values, so offsets= and select= need decode=False.")
        masks = [getattr(parts.codings.get(source), "bits", b"") for source in range(len(parts.rows))]
        sizes = np.array(list(map(len, masks)))
        self._bits, self._where = np.frombuffer(b"".join(masks), np.uint8), parts.where
        self._starts, self._has_mask = np.cumsum(sizes) - sizes, sizes > 0
        self.column, self.codebook = column, None
        """The column whose values `apply` takes, and what numbers them."""
        if column.categories is not None:
            self.column = dataclasses.replace(column, categories=None, dtype=None)
            self.codebook = Codebook(column.categories, parts.where)
        self.code_dtype = as_dtype(column.dtype) or np.dtype(np.int64)

    def apply(self, found: Array, sources: Array, rows: Array) -> Array:
        """Return the finished values, where `found[k]` was read from `rows[k]` of `sources[k]`."""
        bits = self._bits.take(self._starts[sources] + rows // 8, mode="clip") >> (7 - rows % 8) & 1
        if len(missing := np.flatnonzero(bits & self._has_mask[sources])):
            if found.dtype.kind in "biu":
                raise Unrepresentable.of(self._where(sources[missing[0]]), np.nan, found.dtype)
            found[missing] = None if found.dtype.hasobject else np.nan
        if self.codebook is None:
            return found
        codes = values.new_batch(found.shape, self.code_dtype)
        cast(self.codebook.codes(found, sources), codes, sources, self._where)
        return codes


class NullableField(DenseField):
    """This field gives the rows of a nullable column."""

    _reads_windows = False

    def __init__(self, parts: Parts, column: Column, setting: Setting) -> None:
        self._masks = masks = _Masks(parts, column)
        # Its rows are single values, so none can differ in shape, and the pad is of the final type.
        super().__init__(parts, dataclasses.replace(masks.column, ragged=False, pad=None), setting)
        self.reads_runs, self.pad = False, column.pad
        if masks.codebook is not None:
            self.categories, self.gives_none = masks.codebook.categories, False
        self._settle(column, self.dtype if masks.codebook is None else masks.code_dtype, ())

    def _read(
        self, sources: Array, rows: Array, window: Pick | None, corners: Array | None, picks: Picks | None
    ) -> values.Rows:
        return self._masks.apply(np.asarray(super()._read(sources, rows, window, corners, picks)), sources, rows)


class NullableWholeField(WholeField):
    """This field gives the whole of a nullable column."""

    def __init__(self, parts: Parts, column: Column) -> None:
        self._masks = masks = _Masks(parts, column)
        super().__init__(parts, masks.column)
        self.reads_parts = False
        if masks.codebook is not None:
            self.dtype, self.categories, self.gives_none = masks.code_dtype, masks.codebook.categories, False

    def _one(self, source: int, out: Array) -> Array:
        found = super()._one(source, np.empty(out.shape, self._conversion.dtype))
        out[...] = self._masks.apply(found, np.full(len(found), source), np.arange(len(found)))
        return out
