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
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout, kind_of
from torchdata_ext.hdf5.stores.column_stores import ColumnStores


class PlainRows(NamedTuple):
    """This says where values lie that are each one stretch of a file's bytes.

    That of row r in source s starts at `offset[s] + (r + first_row) * row_bytes`.
    """

    column_index: ColumnIndex
    first_row: int
    row_bytes: int
    total: int
    """The bytes of the whole column."""


class ColumnReader:
    """A column reader gives the values of one key for a batch."""

    dtype: np.dtype[Any] = np.dtype(np.int64)
    shape: tuple[int, ...] = ()
    """The shape of one sample's value, or if `ragged`, only of those in the first source."""
    ragged = False
    window: range | None = None
    patch: tuple[range, ...] = ()
    """The window's places on the axes after the first."""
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

    def read_run(self, source: int, first: int, count: int) -> values.ColumnValues:
        """Return the values of the samples at consecutive rows of one source."""
        return self.read_samples(np.full(count, source), np.arange(first, first + count), None)

    def read_part(self, sources: Array, rows: Array, corners: Array | None, picks: Picks) -> Array:
        """Return every combination of `picks` from each of those values, reading no more."""
        raise NotImplementedError

    def bytes_in_files(self) -> PlainRows | None:
        """Return where each value lies, if it is one stretch of bytes, just as it is stored."""
        return None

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


class Series:
    """A series numbers the rows of all sources end to end, so that windows can cross them."""

    def __init__(self, lengths: Array) -> None:
        self._ends = np.cumsum(lengths)
        self.starts, self.length = self._ends - lengths, int(lengths.sum())

    def locate(self, places: Array) -> tuple[Array, Array]:
        """Return the source and row of each place, or of the nearest end if it lies outside."""
        places = np.clip(places, 0, self.length - 1)
        sources = self._ends.searchsorted(places, "right")
        return sources, places - self.starts[sources]

    def sources_between(self, sources: Array, rows: Array, low: int, high: int) -> Array:
        """Return every source that has a row from `low` to `high` places on from one of these."""
        places = self.starts[sources] + rows
        first, last = self.locate(places + low)[0], self.locate(places + high)[0]
        steps = np.arange((last - first).max(initial=0) + 1)
        return np.minimum(first[:, None] + steps, last[:, None]).reshape(-1)


class RowOptions(NamedTuple):
    """These options are what a column with rows takes over from its dataset."""

    window: tuple[range, ...]
    lengths: Array
    """The main rows of each source."""
    cache_bytes: int
    series: Series | None = None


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

    def at(self, chosen: Any) -> "RowRequest":
        """Return the request for only these of its samples."""
        corners = None if self.corners is None else self.corners[chosen]
        return RowRequest(self.sources[chosen], self.rows[chosen], self.window, corners, self.picks)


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

    def __init__(self, column: Column, row_options: RowOptions) -> None:
        patch = as_patch(column.window) or row_options.window
        if patch:
            self.window, self.patch = patch[0], patch[1:]
        self.pad = column.pad
        self._lengths, self._aligned = row_options.lengths, column.align is not None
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
        self.shape = (len(self.window), *row_shape) if self.window else row_shape
        self.layouts = [layout for stores in self.all_stores for layout in stores.layouts]
        if self.pad not in (None, "edge") and not _fits(self.pad, dtype):
            problem = f"pad={self.pad} doesn't fit {column.path!r}, which is {self.describe()}."
            raise ValueError(f'{problem} Try "edge".')

    def _read(self, request: RowRequest) -> values.ColumnValues:
        """Read and convert the values of a request."""
        raise NotImplementedError

    def read(self, sources: Array, rows: Array) -> values.ColumnValues:
        return self._read(RowRequest(sources, self._own_rows(sources, rows)))

    def _own_rows(self, sources: Array, rows: Array) -> Array:
        """Return the column's rows that go with these main rows."""
        if not self._aligned:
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
        return self._read_windows(sources, rows, self.window, corners, None)

    def read_part(self, sources: Array, rows: Array, corners: Array | None, picks: Picks) -> Any:
        if self.window is None:
            return self._read(RowRequest(sources, self._own_rows(sources, rows), picks=picks))
        window = narrowed(self.window, picks[0])
        return self._read_windows(sources, rows, window, corners, picks[1:])

    def _read_windows(
        self, sources: Array, rows: Array, window: Pick, corners: Array | None, picks: Picks | None
    ) -> values.ColumnValues:
        """Read windows whole if they can be, and otherwise row by row, with their padding."""
        if not self.patch:
            corners = None
        if self._reads_windows and not self._aligned and self._all_fit(sources, rows, window):
            return self._read(RowRequest(sources, rows, window, corners, picks))
        size, wanted = len(window), rows[:, None] + as_places(window)
        owners, places = self._nearest(sources, wanted)
        if corners is not None:
            corners = np.repeat(corners, size, axis=0)
        flat = self._read(RowRequest(owners, self._own_rows(owners, places), None, corners, picks))
        out: Any
        if isinstance(flat, list):
            out = [np.stack(flat[k : k + size]).view(self.dtype) for k in range(0, len(flat), size)]
        else:
            out = flat.reshape(len(rows), size, *flat.shape[1:])
        if self.pad not in (None, "edge"):
            inside = self._inside(sources, wanted)
            for position in np.flatnonzero(~inside.all(axis=1)):
                out[position][~inside[position]] = self.pad
        return out

    def _all_fit(self, sources: Array, rows: Array, window: Pick) -> bool:
        """Return whether the window at each of these rows lies inside its source."""
        if not len(window) or (self.pad is None and self._series is None):
            return True
        return bool(((rows + window[0] >= 0) & (rows + window[-1] < self._lengths[sources])).all())

    def _nearest(self, sources: Array, wanted: Array) -> tuple[Array, Array]:
        """Return the source and main row nearest to each wanted row, as flat arrays."""
        if self._series is not None:
            return self._series.locate((wanted + self._series.starts[sources, None]).ravel())
        places = np.clip(wanted, 0, self._lengths[sources, None] - 1)
        return np.repeat(sources, wanted.shape[1]), places.ravel()

    def _inside(self, sources: Array, wanted: Array) -> Array:
        if self._series is None:
            return (wanted >= 0) & (wanted < self._lengths[sources, None])
        places = wanted + self._series.starts[sources, None]
        return (places >= 0) & (places < self._series.length)

    def mask(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        """Return which places of each window are real, and no padding."""
        return self._inside(sources, rows[:, None] + np.asarray(self.window))


class MaskReader(ColumnReader):
    """This reader says which places of a padded window are real."""

    dtype = np.dtype(bool)

    def __init__(self, padded: RowReader) -> None:
        self._padded, self.shape = padded, padded.shape[: 1 + len(padded.patch)]

    def read_samples(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        return self._padded.mask(sources, rows, corners)


def _fits(value: Any, dtype: np.dtype[Any]) -> bool:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)
    if dtype.kind in "fc":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    return dtype.kind == "b" and value in (0, 1)
