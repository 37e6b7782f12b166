"""One key of a dataset as a lazy array."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose.indices import by_part, row_numbers
from torchdata_ext.compose.regions import Picks, as_places, cut_of, lengths_of, taken
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import printable

_PIECE_BYTES = 32 << 20
_PIECE_ROWS = 1 << 18


class MissingField(KeyError):
    """A corpus lacks this field. A sum fills it with None if another part has it."""


class Values(NamedTuple):
    """A description of what one key holds for each sample."""

    name: str
    shape: tuple[int, ...]
    """The shape of one value, which is empty if the values are objects of varying shape."""
    dtype: np.dtype[Any]
    nbytes: int
    """About how much memory one value takes."""
    kind: str
    """The type and shape in words, such as "uint8[3, 160, 320]"."""
    read_path: str
    categories: list[Any] | None = None
    """What each code stands for, if the values are codes."""


ReadPart = Callable[[Array, Picks], Array]
"""This reads only the picked places on each later axis of some rows."""
ReadRun = Callable[[int, int], Array | None]
"""This reads the rows from a start up to a greater stop quickly, or returns None if it can't."""


class LazyColumn:
    """An array on disk whose item i is one key's value in sample i, before any transform.

    It takes NumPy's indexing.
    """

    def __init__(
        self,
        read: Callable[[Array], Array],
        length: int,
        values: Values,
        part: ReadPart | None = None,
        run: ReadRun | None = None,
    ) -> None:
        self._read, self._values, self._part, self._run = read, values, part, run
        self._longest_run = _PIECE_BYTES // max(values.nbytes, 1)
        self.shape, self.dtype = (length, *values.shape), values.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    @property
    def read_path(self) -> str:
        """How the column is read, and why."""
        return self._values.read_path

    @property
    def categories(self) -> list[Any]:
        """What each code stands for, in a column of categories."""
        if self._values.categories is None:
            raise AttributeError(
                f"{self._values.name!r} has no list of categories. That takes anndata's categories "
                "without decode=False, or Column(categories=[...]), and in a sum one of these in "
                "every part."
            )
        return list(self._values.categories)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return printable(
            f"<column {self._values.name!r}: {len(self):,} × {self._values.kind}, {self.read_path}>"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A column is on disk, so it can't become an array without a copy.")
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> Any:
        if self._run is not None:
            if type(index) is slice:
                start, stop, step = index.indices(self.shape[0])
                if step == 1 and 0 < stop - start <= self._longest_run:
                    found = self._run(start, stop)
                    if found is not None:
                        return found
            elif type(index) is int:
                found = self._run(index, index + 1)
                if found is not None:
                    return found[0]
        if isinstance(index, str):  # A field of a structured type.
            rows = np.arange(len(self))
            return self._in_pieces(rows, self._values.nbytes, lambda some: self._read(some)[index])
        if not (isinstance(index, tuple | bool) or index is None or index is Ellipsis):
            first = index if isinstance(index, slice) else np.asarray(index)
            if isinstance(first, slice) or first.ndim == 1:
                return self._gather(row_numbers(first, len(self)), None)
        cut = cut_of(index, self.shape)
        picks: Picks | None = cut.picks[1:]
        if lengths_of(cut.picks[1:]) == self.shape[1:]:
            picks = None
        return self._gather(as_places(cut.picks[0]), picks)[cut.rest]

    def _gather(self, rows: Array, picks: Picks | None) -> Array:
        """Return these rows, whole or with only those places on the later axes."""
        part, row_bytes = self._part, self._values.nbytes
        if picks is None:
            return self._in_pieces(rows, row_bytes, self._read)
        if part is None:
            return self._in_pieces(rows, row_bytes, lambda some: taken(self._read(some), picks))
        picked_bytes = math.prod(lengths_of(picks)) * self.dtype.itemsize
        return self._in_pieces(rows, picked_bytes, lambda some: part(some, picks))

    def _in_pieces(self, rows: Array, row_bytes: int, read: Callable[[Array], Array]) -> Array:
        """Read a few rows at a time, so that what `read` drops takes no memory."""
        step = max(1, min(_PIECE_ROWS, _PIECE_BYTES // max(row_bytes, 1)))
        if len(rows) <= step:
            return read(rows)
        out = None
        for start in range(0, len(rows), step):
            piece = read(rows[start : start + step])
            if out is None:
                out = np.empty((len(rows), *piece.shape[1:]), piece.dtype)
            out[start : start + step] = piece
        assert out is not None
        return out


def column_of_none(name: str, length: int) -> LazyColumn:
    """Return the column of a corpus that lacks this field."""
    return LazyColumn(_nones, length, Values(name, (), np.dtype(object), 8, "None", "absent"))


def _nones(rows: Array) -> Array:
    return np.full(len(rows), None, object)


def column_at(column: LazyColumn, rows: Array) -> LazyColumn:
    """Return those rows of a column, still unread."""
    read = functools.partial(_read_at, column, rows)
    return LazyColumn(read, len(rows), column._values, read)


def _read_at(column: LazyColumn, chosen: Array, rows: Array, picks: Picks | None = None) -> Array:
    return column._gather(chosen[rows], picks)


def joined_column(columns: Sequence[Any]) -> LazyColumn:
    """Return columns end to end, still unread.

    If no one type and shape keeps every value, each is an object.
    """
    known = [column._values for column in columns if isinstance(column, LazyColumn)]
    dtype, shape = _common_form(columns)
    categories = known[0].categories
    if any(one.categories != categories for one in known):
        categories = None
    values = Values(
        name=known[0].name,
        shape=shape,
        dtype=dtype,
        nbytes=max(one.nbytes for one in known),
        kind="; ".join(dict.fromkeys(one.kind for one in known)),
        read_path="; ".join(dict.fromkeys(one.read_path for one in known)),
        categories=categories,
    )
    ends = np.cumsum([len(column) for column in columns])
    read = functools.partial(_read_joined, columns, ends, values)
    return LazyColumn(read, int(ends[-1]), values, read if len(known) == len(columns) else None)


def _common_form(columns: Sequence[Any]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Return the type and the shape that keep the values of all these columns."""
    as_objects = np.dtype(object), ()
    dtypes, shape = {column.dtype for column in columns}, columns[0].shape[1:]
    if any(column.shape[1:] != shape for column in columns):
        return as_objects
    if any(one.kind not in "biufc" for one in dtypes):
        return as_objects if len(dtypes) > 1 else (columns[0].dtype, shape)
    dtype = np.result_type(*dtypes)
    has_long_integers = any(one.kind in "iu" and one.itemsize == 8 for one in dtypes)
    would_round = has_long_integers and dtype.kind in "fc"
    return as_objects if would_round else (dtype, shape)


def _read_joined(
    columns: Sequence[Any], ends: Array, values: Values, rows: Array, picks: Picks | None = None
) -> Array:
    shape = values.shape if picks is None else lengths_of(picks)
    out = np.empty((len(rows), *shape), values.dtype)
    for part, positions, own in by_part(rows, ends):
        found = columns[part][own] if picks is None else columns[part]._gather(own, picks)
        if found.shape[1:] != shape:
            found = np.fromiter(found, object, len(found))
        out[positions] = found
    return out


def name_of(column: LazyColumn) -> str:
    """Return the name of a column's key, for plots. A property would be a public name."""
    return column._values.name
