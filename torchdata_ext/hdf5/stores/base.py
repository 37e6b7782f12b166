"""The interface of the three stores, and what follows from it for all of them.

A store reads rows and boxes. Windows, runs of rows and regions are worked out from those two here,
and a store overrides one of them only where it has a much quicker way.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from torchdata_ext.compose.regions import Picks, taken
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.chunk_index import ChunkIndex
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.stores.boxes import Boxes, BoxPattern
from torchdata_ext.hdf5.stores.cache import BandCache, Targets

_BYTE = np.dtype(np.uint8)
# At a time, to bound the index arrays and the unwanted values.
_BOXES, _SPARE_BYTES = 1 << 17, 16 << 20

ONE_READ = 256 * 1024  # More bytes than this are copied sooner from a mapping.


class LayoutStore(ABC):
    """A store fills arrays with the values of one column, from the sources that share one layout.

    Every `out` has the stored dtype, and is contiguous. For rows, regions and boxes of numbers
    it may also be a slice of a batch, with its later axes in any order. So it may for windows, if
    the store has `bands` and all their rows lie evenly apart.

    Args:
        picks: The part of each row that a read of rows gives, or None for all of it.
        has_whole_rows: Whether `_read_whole_rows` suits this layout. Otherwise rows are regions.
    """

    chunk_index: ChunkIndex | None = None
    """Where the chunks lie, if this store finds them itself."""
    bands: BandCache | None = None
    """What keeps rows between batches, if anything does."""

    def __init__(
        self,
        index: ColumnIndex,
        layout: Layout,
        picks: Picks | None,
        has_whole_rows: bool = True,
    ) -> None:
        self.index, self.layout, self._picks = index, layout, picks
        self.total = int(index.rows.sum()) * layout.row_bytes
        """About how many bytes the whole column has."""
        self._row_region = picks
        """The region that each row is read as, or None if rows are read whole."""
        if picks is None and not has_whole_rows:
            self._row_region = tuple(map(range, layout.row_shape))
        self._last_pattern: BoxPattern | None = None

    def read_rows(self, sources: Array, rows: Array, out: Array) -> None:
        """Fill `out[k]` with row `rows[k]` of `sources[k]`."""
        if self.bands is not None and self.bands.read_rows(sources, rows, out, self):
            return
        if out.flags.c_contiguous:
            self._read_uncached(sources, rows, out)
            return
        dense = np.empty(out.shape, out.dtype)
        self._read_uncached(sources, rows, dense)
        out[...] = dense

    @abstractmethod
    def read_boxes(self, boxes: Boxes, out: Array, keep: bool = True) -> None:
        """Copy these boxes into `out`. Without `keep`, no decoded chunk is kept for later."""

    @abstractmethod
    def _read_whole_rows(self, sources: Array, rows: Array, out: Array) -> None:
        """Read rows with all their values, and past any cache of bands."""

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        """Fill each target with the band that begins at that row, for a store that has `bands`."""
        raise NotImplementedError

    def read_band(self, source: int, first: int, target: Array) -> None:
        """Do the same for one band."""
        self.read_bands(np.array([source]), np.array([first]), [target])

    def _read_uncached(self, sources: Array, rows: Array, out: Array) -> None:
        if self._row_region is None:
            self._read_whole_rows(sources, rows, out)
        else:
            self._read_as_regions(sources, rows, self._row_region, out[:, None])

    def _read_as_regions(self, sources: Array, firsts: Array, row: Picks, out: Array) -> None:
        picks = (range(out.shape[1]), *row)
        keep = self.layout.band_rows > 1  # Otherwise no other row needs the same chunks.
        self.read_region(sources, origins_at(firsts, len(picks)), picks, out, keep)

    def read_windows(self, sources: Array, firsts: Array, out: Array) -> None:
        """Fill `out[k]` with consecutive rows of `sources[k]`, from `firsts[k]` on."""
        if self.bands is None and self._row_region is not None:
            self._read_as_regions(sources, firsts, self._row_region, out)
            return
        count = out.shape[1]
        rows = (firsts[:, None] + np.arange(count)).ravel()
        self.read_rows(np.repeat(sources, count), rows, out.reshape(len(rows), *out.shape[2:]))

    def read_run(self, source: int, first: int, out: Array) -> None:
        """Fill `out` with consecutive whole rows of one source, at best without index arrays."""
        if self.bands is None or not self.bands.read_run(source, first, out, self):
            self._read_run_as_rows(source, first, out)

    def _read_run_as_rows(self, source: int, first: int, out: Array) -> None:
        self.read_rows(np.full(len(out), source), np.arange(first, first + len(out)), out)

    def read_region(
        self,
        sources: Array,
        origins: Array,
        picks: Picks,
        out: Array,
        keep: bool = True,
    ) -> None:
        """Fill `out[k]` with every combination of `picks`, from `origins[k]` in `sources[k]`."""
        pattern = self._pattern(picks)
        is_exact = pattern.shape == out.shape[1:]
        step = max(1, _BOXES // pattern.count)
        if not is_exact:
            step = min(step, max(1, _SPARE_BYTES // (math.prod(pattern.shape) * out.itemsize)))
        for first in range(0, len(sources), step):
            some = slice(first, first + step)
            wide = out[some] if is_exact else np.empty((len(out[some]), *pattern.shape), out.dtype)
            rows, pitch = _as_rows(wide)
            self.read_boxes(pattern.boxes(sources[some], origins[some], pitch), rows, keep)
            if not is_exact:
                out[some] = taken(wide, pattern.wanted)

    def _pattern(self, picks: Picks) -> BoxPattern:
        """Return the pattern of these picks. The batches of a dataset all ask for the same."""
        pattern = self._last_pattern
        if pattern is None or not pattern.is_for(picks):
            item, shape = self.layout.element.dtype.itemsize, (1, *self.layout.row_shape)
            pattern = self._last_pattern = BoxPattern(picks, shape, item, self.layout.chunks)
        return pattern


def _as_rows(regions: Array) -> tuple[Array, int]:
    """Return a view whose first axis runs through all these regions, and its rows for each one.

    In a slice of a batch, the rows between one region and the next lie over other values, and must
    never be written.
    """
    count, height, *row_shape = regions.shape
    if regions.flags.c_contiguous:
        return regions.reshape(-1, *row_shape), height
    if height == 1:
        return regions[:, 0], 1
    if count == 1:
        return regions[0], height
    pitch, rest = divmod(regions.strides[0], regions.strides[1])
    assert pitch >= height and not rest
    shape = ((count - 1) * pitch + height, *row_shape)
    return as_strided(regions, shape, regions.strides[1:]), pitch


def origins_at(rows: Array, axes: int) -> Array:
    """Return the first place of each of these rows."""
    origins = np.zeros((len(rows), axes), np.int64)
    origins[:, 0] = rows
    return origins


def as_bytes(rows: Array) -> Array:
    """Return a view with a row of bytes for each row."""
    return rows.reshape(len(rows), -1).view(_BYTE)


def spanned_bytes(array: Array) -> Array:
    """Return the memory from an array's first value to its last as one flat view of bytes."""
    if array.flags.c_contiguous:
        return flat_bytes(array)
    last = sum((size - 1) * step for size, step in zip(array.shape, array.strides, strict=True))
    return as_strided(array, (last // array.itemsize + 1,), (array.itemsize,)).view(_BYTE)


def flat_bytes(array: Array) -> Array:
    """Return a contiguous array's bytes as one flat view."""
    return array.reshape(-1).view(_BYTE)
