"""What the readers of HDF5 rows have in common."""

import math
from typing import Any

import numpy as np

from torchdata_ext.compose.regions import Picks, taken
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.chunk_index import ChunkIndex
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.stores.boxes import Boxes, BoxPattern, strides_of

_BYTE = np.dtype(np.uint8)
_BOXES, _SPARE_BYTES = 1 << 17, 16 << 20  # At a time, to bound the index arrays and the unwanted values.


class Rows:
    """Something that fills arrays with rows of one column."""

    def read(self, sources: Array, rows: Array, out: Array) -> None:
        """Fill `out`, which is contiguous and has the stored dtype, with those rows of those sources."""
        raise NotImplementedError

    def read_spans(self, sources: Array, firsts: Array, out: Array) -> None:
        """Do the same for `out.shape[1]` consecutive rows from each of `firsts`."""
        count = out.shape[1]
        rows = (firsts[:, None] + np.arange(count)).ravel()
        self.read(np.repeat(sources, count), rows, out.reshape(len(rows), *out.shape[2:]))

    def read_run(self, source: int, first: int, out: Array) -> None:
        """Do the same for consecutive rows of one source, which often takes no index arrays at all."""
        self.read(np.full(len(out), source), np.arange(first, first + len(out)), out)


class Reader(Rows):
    """A reader fills arrays with rows or regions of one column, from the sources that share one layout."""

    chunk_index: ChunkIndex | None = None
    """Where the chunks lie, if this reader finds them itself."""

    def __init__(self, index: ColumnIndex, layout: Layout) -> None:
        self.index, self.layout = index, layout
        self.total = int(index.rows.sum()) * layout.row_bytes
        """About how many bytes the whole column has."""
        self._regions: dict[Picks, BoxPattern] = {}

    def read_boxes(self, boxes: Boxes, out: Array) -> None:
        """Copy these boxes into `out`, which is contiguous and has the stored dtype."""
        raise NotImplementedError

    def read_once(self, boxes: Boxes, out: Array) -> None:
        """Do the same for a caller that keeps the values, so that no chunk needs keeping."""
        self.read_boxes(boxes, out)

    def read_region(self, sources: Array, origins: Array, picks: Picks, out: Array, *, once: bool = False) -> None:
        """Fill `out[k]` with every combination of `picks`, counted from `origins[k]` in `sources[k]`."""
        region, read = self._region(picks), self.read_once if once else self.read_boxes
        exact, step = region.shape == out.shape[1:], max(1, _BOXES // region.count)
        if not exact:
            step = min(step, max(1, _SPARE_BYTES // (math.prod(region.shape) * out.itemsize)))
        for first in range(0, len(sources), step):
            some = slice(first, first + step)
            wide = out[some] if exact else np.empty((len(out[some]), *region.shape), out.dtype)
            read(region.boxes(sources[some], origins[some]), wide.reshape(-1, *region.shape[1:]))
            if not exact:
                out[some] = taken(wide, region.wanted)

    def _region(self, picks: Picks) -> BoxPattern:
        is_key = all(isinstance(pick, range) for pick in picks)
        if (region := self._regions.get(picks) if is_key else None) is None:
            layout = self.layout
            region = BoxPattern(picks, strides_of((1, *layout.row_shape), layout.element.dtype.itemsize), layout.chunks)
            if is_key:  # The batches of a dataset all ask for the same.
                self._regions = {picks: region}
        return region

    def fill_value(self) -> Any:
        """Return the value of data that was never written."""
        dtype = self.layout.element.dtype
        return np.frombuffer(self.layout.fill or bytes(dtype.itemsize), dtype)[0]


class PickedRows(Rows):
    """These are rows of which only every combination of some picks is read."""

    def __init__(self, reader: Reader, picks: Picks) -> None:
        self._reader, self._picks = reader, picks
        self._once = reader.layout.band_rows == 1  # No other row needs the same chunks.

    def read(self, sources: Array, rows: Array, out: Array) -> None:
        self.read_spans(sources, rows, out[:, None])

    def read_spans(self, sources: Array, firsts: Array, out: Array) -> None:
        picks = (range(out.shape[1]), *self._picks)
        self._reader.read_region(sources, origins_at(firsts, len(picks)), picks, out, once=self._once)


def origins_at(rows: Array, axes: int) -> Array:
    """Return the first place of each of these rows."""
    origins = np.zeros((len(rows), axes), np.int64)
    origins[:, 0] = rows
    return origins


def as_bytes(rows: Array) -> Array:
    """Return a view with a row of bytes for each row."""
    return rows.reshape(len(rows), -1).view(_BYTE)


def flat_bytes(array: Array) -> Array:
    """Return a contiguous array's bytes as one flat view."""
    return array.reshape(-1).view(_BYTE)
