"""Fetching small uncompressed rows of remote files by blocks, since a request for each would take far longer."""

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.stores.base import Rows
from torchdata_ext.hdf5.stores.cache import Targets

_SMALL_ROW, _BLOCK = 16 << 10, 256 << 10
_AT_A_TIME = 1 << 19  # Rows, to bound the index arrays.


def in_blocks(index: ColumnIndex, layout: Layout) -> Layout:
    """Return a layout as if it had chunks of one block's rows, if it is to be read by blocks, and else unchanged."""
    if not index.files.is_remote or layout.is_cached or layout.declined or not 0 < layout.row_bytes < _SMALL_ROW:
        return layout
    rows = min(_BLOCK // layout.row_bytes, int(index.rows.max()))
    return layout._replace(chunks=(rows, *layout.row_shape)) if rows > 1 else layout


class RemoteBlocks:
    """This reads blocks of rows as if they were the bands of a compressed column, so that they are kept like those."""

    def __init__(self, index: ColumnIndex, layout: Layout, rows: Rows) -> None:
        self.index, self.layout, self._rows = index, layout, rows

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        """Fill each target with the block that begins at that row."""
        step = max(1, _AT_A_TIME // self.layout.band_rows)
        for first in range(0, len(targets), step):
            some = slice(first, first + step)
            self._read(sources[some], firsts[some], targets[some])

    def _read(self, sources: Array, firsts: Array, targets: Targets) -> None:
        counts = np.minimum(self.layout.band_rows, self.index.rows[sources] - firsts)
        starts, total = np.cumsum(counts) - counts, int(counts.sum())
        out = np.empty((total, *targets[0].shape[1:]), targets[0].dtype)
        self._rows.read(np.repeat(sources, counts), np.arange(total) + np.repeat(firsts - starts, counts), out)
        for target, start, count in zip(targets, starts.tolist(), counts.tolist(), strict=True):
            target[:count] = out[start : start + count]
