"""anndata's nullable columns, whose missing values decode to NaN, or among strings to None."""

import numpy as np

from torchdata_ext.core.memory import Array
from torchdata_ext.core.regions import Pick, Picks
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.index.codings import Missing
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.samples import values
from torchdata_ext.hdf5.samples.dense import DenseField
from torchdata_ext.hdf5.samples.rows import Setting


def is_nullable(parts: Parts, column: Column) -> bool:
    """Return whether a column is to be decoded by the masks of its sources."""
    return bool(column.decode) and any(isinstance(one, Missing) and one.bits for one in parts.codings.values())


class NullableField(DenseField):
    """This field marks the values that its sources' masks say are missing."""

    _reads_windows = False

    def __init__(self, parts: Parts, column: Column, setting: Setting) -> None:
        super().__init__(parts, column, setting)
        self.reads_runs = False
        masks = {source: coding.bits for source, coding in parts.codings.items()}
        sizes = np.array([len(masks.get(source, b"")) for source in range(len(parts.rows))])
        self._bits = np.frombuffer(b"".join(masks[source] for source in sorted(masks)), np.uint8)
        self._starts, self._has_mask = np.cumsum(sizes) - sizes, sizes > 0

    def _read(
        self, sources: Array, rows: Array, window: Pick | None, corners: Array | None, picks: Picks | None
    ) -> values.Rows:
        out = super()._read(sources, rows, window, corners, picks)
        bits = self._bits.take(self._starts[sources] + rows // 8, mode="clip") >> (7 - rows % 8) & 1
        missing, mark = np.flatnonzero(bits & self._has_mask[sources]), None if self.dtype.hasobject else np.nan
        if isinstance(out, list):
            for position in missing.tolist():
                out[position][...] = mark
        else:
            out[missing] = mark
        return out
