"""What every key of a sample has: a reader, from a source and a row there to the value.

Keys with rows also share windows, their padding, and alignment with the main rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose.regions import Pick, Picks, as_places, narrowed
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.column import Column, as_patch
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.readers.series import Episodes, Series, stand_ins
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout, kind_of
from torchdata_ext.hdf5.stores.column_stores import ColumnStores
from torchdata_ext.kernels.gather import ALONE, Interleave


class PlainRows(NamedTuple):
    """This says where values lie that are each one stretch of a file's bytes.

    That of row r in source s starts at `offset[s] + (r + first_row) * row_bytes`.
    """

    column_index: ColumnIndex
    first_row: int
    row_bytes: int
    total: int
    """The bytes of the whole column."""


class KeyMember(NamedTuple):
    """This is a key's only column, or one of those that are stacked in it."""

    reader: "ColumnReader"
    interleave: Interleave
    cast_into: tuple[Any, ...] | None = None
    """If the key has another dtype, the part of a batch to assign this column's own array to."""


class ColumnReader:
    """A column reader gives the values of one key for a batch."""

    dtype: np.dtype[Any] = np.dtype(np.int64)
    shape: tuple[int, ...] = ()
    """The shape of one sample's value, or if `ragged`, only of those in the first source."""
    ragged = False
    window: range | None = None
    patch: tuple[range, ...] = ()
    """The window's places on the axes after the first."""
    window_axes: tuple[int, ...] = ()
    """The axis of a sample that each of the window's is."""
    categories: list[Any] | None = None
    gives_none = False
    """Whether a missing string is None."""
    reads_parts = False
    """Whether it has `read_part`."""
    reads_runs = False
    """Whether it has a quick `read_run` of its own."""
    pad: str | float | None = None
    index: ColumnIndex | None = None
    layouts: list[Layout] = []  # noqa: RUF012

    def read(self, sources: Array, rows: Array) -> values.ColumnValues:
        """Return the value at each of those rows of those sources, without any window."""
        raise NotImplementedError

    def read_samples(
        self, sources: Array, rows: Array, corners: Array | None
    ) -> values.ColumnValues:
        """Return the values of the samples at those rows.

        `corners` has a patch's place on each later axis.
        """
        return self.read(sources, rows)

    def read_into(self, sources: Array, rows: Array, corners: Array | None, out: Array) -> None:
        """Do the same into a slice of a batch, whose type holds every value of ours."""
        out[...] = self.read_samples(sources, rows, corners)

    def mask(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        """Return which places of each window are real, and no padding, if it has `pad`."""
        raise NotImplementedError

    def dimensions(self) -> dict[str, int]:
        """Return the axis of a sample that each dimension is, as far as the files name them."""
        return {}

    def read_run(self, source: int, first: int, count: int) -> values.ColumnValues:
        """Return the values of the samples at consecutive rows of one source."""
        return self.read_samples(np.full(count, source), np.arange(first, first + count), None)

    def read_part(self, sources: Array, rows: Array, corners: Array | None, picks: Picks) -> Array:
        """Return every combination of `picks` from each of those values, reading no more."""
        raise NotImplementedError

    def bytes_in_files(self) -> PlainRows | None:
        """Return where each value lies, if it is one stretch of bytes, just as it is stored."""
        return None

    def members(self) -> list["KeyMember"]:
        """Return the columns that a batch is made of."""
        return [KeyMember(self, ALONE)]

    def lengths(self, sources: Array, rows: Array) -> Array:
        """Return the length of the first axis of each of those values, if `ragged`."""
        raise NotImplementedError

    @property
    def is_stackable(self) -> bool:
        return self.dtype.kind in "biufc" and not self.ragged

    @property
    def needs_list(self) -> bool:
        """Whether a batch has to be a list, since torch's collate function may fail on it."""
        return self.ragged or self.gives_none or kind_of(self.dtype) == "ragged"

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def type_name(self) -> str:
        """Return the type in a word, such as "uint8" or "text"."""
        kind = kind_of(self.dtype)
        return {"number": self.dtype.name, "ragged": "arrays"}.get(kind, kind)

    def describe(self) -> str:
        """Return the type and shape in words, such as "uint8[3, 160, 320]"."""
        if self.ragged:
            return f"{self.type_name()}[varies]"
        return f"{self.type_name()}{list(self.shape) or ''}"


class IdReader(ColumnReader):
    """This reader gives the number of each sample's source, or of its row there."""

    def __init__(self, of_row: bool, source_ids: Array | None) -> None:
        self._of_row, self._ids = of_row, source_ids

    def read(self, sources: Array, rows: Array) -> Array:
        if self._of_row:
            return rows.astype(np.int64)
        ids = sources if self._ids is None else self._ids[sources]
        return ids.astype(np.int64)


class OriginReader(ColumnReader):
    """This reader gives the place in its source at which each patch begins."""

    def __init__(self, axes: int) -> None:
        self.shape = (axes,)

    def read(self, sources: Array, rows: Array) -> Array:
        return rows.astype(np.int64)

    def read_samples(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        return np.column_stack([rows] if corners is None else [rows, corners])


class RowOptions(NamedTuple):
    """These options are what a column with rows takes over from its dataset."""

    window: tuple[range, ...]
    lengths: Array
    """The main rows of each source."""
    cache_bytes: int
    series: Series | None = None
    episodes: Episodes | None = None


class RowRequest(NamedTuple):
    """A request is for the values at some of a column's own rows, all of which exist."""

    sources: Array
    rows: Array
    window: Pick | None = None
    """The rows to read, counted from each of `rows`, if the value has an axis for them."""
    corners: Array | None = None
    """Where each patch begins on the later axes."""
    picks: Picks | None = None
    """What is wanted of each axis of a row's value, if not all of it."""
    out: Array | None = None
    """A view of a batch. The reader may put the values there, and then returns this very array."""
    keep: bool = True
    """Whether the chunks of a region are worth keeping for later requests."""

    def at(self, chosen: Any) -> "RowRequest":
        """Return the request for only these of its samples."""
        corners = None if self.corners is None else self.corners[chosen]
        sources, rows = self.sources[chosen], self.rows[chosen]
        return RowRequest(sources, rows, self.window, corners, self.picks, keep=self.keep)


class RowReader(ColumnReader):
    """This reader gives rows, or windows of them.

    It locates each sample among the column's own rows, which takes care of alignment, of windows
    that cross sources and of padding. A subclass then reads and converts that `RowRequest`.
    """

    stores: ColumnStores
    """What reads the values."""
    all_stores: list[ColumnStores]
    """Those, and what reads any offsets and indices."""
    _own_lengths: Array
    _reads_windows = False
    """Whether `_read` takes a window, rather than being asked for each of its rows."""
    patch_axes: tuple[int, ...] = ()
    """The axis of a row's value that each entry of `patch` runs over."""
    _first_axis = 0
    """The axis of a sample that the window's rows lie along. They are read as if it were 0."""

    def __init__(self, column: Column, row_options: RowOptions) -> None:
        patch = as_patch(column.window) or row_options.window
        if patch:
            self.window, self.patch = patch[0], patch[1:]
        if isinstance(column.axis, tuple) and len(column.axis) != max(len(patch), 1):
            window = f"a window of {len(patch)} axes" if patch else "no window"
            raise ValueError(
                f"{column.path!r} has axis={column.axis}, but {window}. Give it, or the dataset, a "
                "window with one entry for each of those axes."
            )
        self.pad, self._episodes = column.pad, row_options.episodes
        self._lengths, self.is_aligned = row_options.lengths, column.align is not None
        self._series = row_options.series if self.window not in (None, range(1)) else None
        if self.pad is not None and self.window is None:
            raise ValueError(
                f"{column.path!r} has pad= but no window, of its own or from the dataset."
            )
        if self._series and column.ragged:
            raise ValueError(
                f"{column.path!r} is ragged, so its windows can't be continuous across sources."
            )

    def _settle(self, column: Column, dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> None:
        """Finish the constructor, once the subclass has its stores."""
        self.dtype = dtype
        self.shape, first = row_shape, self._first_axis
        if self.window:
            self.shape = (*row_shape[:first], len(self.window), *row_shape[first:])
            self.window_axes = (first, *map(self._sample_axis, self.patch_axes))
        self.layouts = [layout for stores in self.all_stores for layout in stores.layouts]
        if self._pads_with_number and not _fits(self.pad, dtype):
            problem = f"pad={self.pad} doesn't fit {column.path!r}, which is {self.describe()}."
            raise ValueError(f'{problem} Try "edge".')

    @property
    def _pads_with_number(self) -> bool:
        return self.pad is not None and not isinstance(self.pad, str)

    def _sample_axis(self, axis: int) -> int:
        """Return the axis of a sample that this axis of a row's value is."""
        return axis + 1 if self.window and axis >= self._first_axis else axis

    def _read(self, request: RowRequest) -> values.ColumnValues:
        """Read and convert the values of a request."""
        raise NotImplementedError

    def read(self, sources: Array, rows: Array) -> values.ColumnValues:
        return self._read(RowRequest(sources, self.own_rows(sources, rows)))

    def read_own(self, source: int, rows: Array, picks: Picks | None = None) -> values.ColumnValues:
        """Return some of the column's own rows, or `picks` of each, for a single pass over it."""
        return self._read(RowRequest(np.full(len(rows), source), rows, picks=picks, keep=False))

    def own_rows(self, sources: Array, rows: Array) -> Array:
        """Return the column's rows that go with these main rows."""
        if not self.is_aligned:
            return rows
        last = self._own_lengths[sources] - 1
        main_last = self._lengths[sources] - 1
        # NumPy's own arithmetic, rounding and all, since users compare with np.linspace.
        found = (rows * (last / np.maximum(main_last, 1))).astype(np.int64)
        return np.where((rows == main_last) & (main_last > 0), last, found)

    def read_samples(
        self, sources: Array, rows: Array, corners: Array | None
    ) -> values.ColumnValues:
        if self.window is None:
            return self.read(sources, rows)
        first = self._first_axis
        if first and not self.ragged:
            out = values.new_batch((len(rows), *self.shape), self.dtype)
            self.read_into(sources, rows, corners, out)
            return out
        found = self._read_windows(RowRequest(sources, rows, self.window, corners))
        return [np.moveaxis(one, 0, first).copy() for one in found] if first else found

    def read_into(self, sources: Array, rows: Array, corners: Array | None, out: Array) -> None:
        if self.window is None:
            found = self._read(RowRequest(sources, self.own_rows(sources, rows), out=out))
        else:
            if self._first_axis:
                out = np.moveaxis(out, 1 + self._first_axis, 1)
            found = self._read_windows(RowRequest(sources, rows, self.window, corners, out=out))
        if found is not out:
            out[...] = found

    def read_part(self, sources: Array, rows: Array, corners: Array | None, picks: Picks) -> Any:
        if self.window is None:
            return self._read(RowRequest(sources, self.own_rows(sources, rows), picks=picks))
        first = self._first_axis
        window, of_row = narrowed(self.window, picks[first]), picks[:first] + picks[first + 1 :]
        found = self._read_windows(RowRequest(sources, rows, window, corners, of_row))
        return np.moveaxis(np.asarray(found), 1, 1 + first).copy() if first else found

    def _read_windows(self, request: RowRequest) -> values.ColumnValues:
        """Read windows at main rows: whole if they can be, and else row by row, with padding."""
        sources, rows, window, corners, picks, out, _ = request
        assert window is not None
        if not self.patch:
            corners = None
        if self._reads_windows and not self.is_aligned and self._all_fit(sources, rows, window):
            return self._read(RowRequest(sources, rows, window, corners, picks, out))
        size, wanted = len(window), rows[:, None] + as_places(window)
        start, stop = self.stretches(sources, rows)
        owners, places = self._located(sources, stand_ins(wanted, start, stop, self.pad))
        if corners is not None:
            corners = np.repeat(corners, size, axis=0)
        flat = self._read(RowRequest(owners, self.own_rows(owners, places), None, corners, picks))
        found: Any
        if isinstance(flat, list):
            firsts = range(0, len(flat), size)
            found = [np.stack(flat[k : k + size]).view(self.dtype) for k in firsts]
        else:
            found = flat.reshape(len(rows), size, *flat.shape[1:])
        if self._pads_with_number:
            outside = (wanted < start) | (wanted >= stop)
            if isinstance(found, list):
                for one, own in zip(found, outside, strict=True):
                    one[own] = self.pad
            else:
                found[outside] = self.pad
        return found

    def _all_fit(self, sources: Array, rows: Array, window: Pick) -> bool:
        """Return whether the window at each of these rows lies inside its source and episode."""
        if not len(window) or (self.pad is None and self._series is None):
            return True
        firsts, lasts = rows + window[0], rows + window[-1]
        fits = (firsts >= 0) & (lasts < self._lengths[sources])
        if self._episodes is not None:
            start, stop = self._episodes.around(sources, rows)
            fits &= (firsts >= start) & (lasts < stop)
        return bool(fits.all())

    def stretches(self, sources: Array, rows: Array) -> tuple[Array | int, Array]:
        """Return where the real rows around each sample start and stop, each as a column.

        They count from the start of the sample's source, even where they lie in another.
        """
        if self._episodes is not None:
            return self._episodes.around(sources[:, None], rows[:, None])
        if self._series is not None:
            before = self._series.starts[sources, None]
            return -before, self._series.length - before
        return 0, self._lengths[sources, None]

    def _located(self, sources: Array, places: Array) -> tuple[Array, Array]:
        """Return the source and main row of each place of each window, as flat arrays."""
        if self._series is not None:
            return self._series.locate((places + self._series.starts[sources, None]).ravel())
        return np.repeat(sources, places.shape[1]), places.ravel()

    def mask(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        wanted = rows[:, None] + np.asarray(self.window)
        start, stop = self.stretches(sources, rows)
        return (wanted >= start) & (wanted < stop)


class MaskReader(ColumnReader):
    """This reader says which places of a padded window are real."""

    dtype = np.dtype(bool)

    def __init__(self, padded: ColumnReader) -> None:
        self._padded = padded
        self.shape = tuple(padded.shape[axis] for axis in sorted(padded.window_axes))

    def read_samples(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        return self._padded.mask(sources, rows, corners)


def _fits(value: Any, dtype: np.dtype[Any]) -> bool:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)
    if dtype.kind in "fc":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    return dtype.kind == "b" and value in (0, 1)
