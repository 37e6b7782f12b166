"""One key of a dataset as a lazy array."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchdata_ext.compose.indices import by_part, row_numbers
from torchdata_ext.compose.regions import Pick, Picks, as_places, cut_of, lengths_of, taken
from torchdata_ext.compose.statistics import (
    PIECE_VALUES,
    ReadPieces,
    RowPiece,
    Statistics,
    kept_axes,
    not_numbers,
    pieces_of,
    statistics_of,
)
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


class StoredRows(Protocol):
    """These are the rows behind a column. Columns that draw on the same rows have equal ones."""

    def reads(self, samples: Array | None) -> list[ReadPieces]:
        """Return calls that together read each row of these samples, or of all, once."""


RowUse = tuple[StoredRows, Array | None]
"""Some rows, with the samples that use them, or None for all."""
RowUses = Callable[[Array | None], list[RowUse]]
"""This finds the rows behind those samples of a column, or with None behind all."""


def all_from(rows: StoredRows, samples: Array | None) -> list[RowUse]:
    """Stand in for `RowUses`, given the rows of a column that is no subset or sum."""
    return [(rows, samples)]


@dataclass(eq=False)
class _SampleRows:
    """These rows are the samples themselves."""

    read: Callable[[Array], Array]
    length: int
    nbytes: int
    """About the size of one."""

    def reads(self, samples: Array | None) -> list[ReadPieces]:
        rows = range(self.length) if samples is None else np.unique(samples)
        step = max(1, min(_PIECE_ROWS, PIECE_VALUES // max(self.nbytes, 1)))
        starts = range(0, len(rows), step)
        return [functools.partial(self._pieces, rows[start : start + step]) for start in starts]

    def _pieces(self, rows: Pick) -> Iterator[RowPiece]:
        return pieces_of(np.asarray(self.read(as_places(rows))))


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
        uses: RowUses | None = None,
    ) -> None:
        self._uses = uses or functools.partial(all_from, _SampleRows(read, length, values.nbytes))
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

    def statistics(self, keep: int | Sequence[int] = ()) -> Statistics:
        """Return the `mean`, `std`, `min`, `max` and `count` of the values, before any transform.

        Each stored row that the samples use counts once, however many windows hold it, so those of
        a training split are of that split alone. Padding and NaN don't count. A row counts whole,
        as `select` leaves it, even if patches take only a part. A whole dataset or an attribute is
        one row for each source. In a sum, datasets that were opened apart count separately. A mask,
        `Column.ROW` and a corpus's field have a row for each sample of each part.

        It reads in one pass and on all cores, a few chunks at a time.

        Args:
            keep: The axes of a row to give separate figures for, such as its channels. The results
                have these axes, in the order that a row has them. A row lacks the axis that counts
                rows, so for `[time, level, y, x]`, and for `[channel, z, y, x]` with
                `Column(axis=(1, 2, 3))`, 0 keeps the levels or channels.
        """
        axes, name = kept_axes(keep), self._values.name
        if self._values.categories is not None:
            raise not_numbers(name, "the codes of categories")
        if self.dtype.kind not in "biufO" or self._values.kind.startswith(("text", "bytes")):
            raise not_numbers(name, self._values.kind)
        users: dict[StoredRows, list[Array | None]] = {}
        for rows, samples in self._uses(None):
            users.setdefault(rows, []).append(samples)
        reads = []
        for rows, each in users.items():
            listed = [samples for samples in each if samples is not None]
            is_all = len(listed) < len(each)
            reads += rows.reads(None if is_all else np.sort(np.concatenate(listed)))
        return statistics_of(name, reads, axes)

    def __len__(self) -> int:
        return self.shape[0]

    def __eq__(self, other: object) -> bool:
        # Python would answer with one bool, which `&` then spreads over a mask.
        if isinstance(other, int | float | str | bytes) and not isinstance(other, np.generic):
            raise TypeError(
                f"A column is on disk, so read it to compare its values: "
                f"column({self._values.name!r})[:] == {other!r}."
            )
        return NotImplemented

    __hash__ = object.__hash__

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
    uses = functools.partial(_uses_at, column, rows)
    return LazyColumn(read, len(rows), column._values, read, uses=uses)


def _uses_at(column: LazyColumn, chosen: Array, samples: Array | None) -> list[RowUse]:
    return column._uses(chosen if samples is None else chosen[samples])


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
    part = read if len(known) == len(columns) else None
    uses = functools.partial(_uses_joined, list(map(_uses_of, columns)), ends)
    return LazyColumn(read, int(ends[-1]), values, part, uses=uses)


def _uses_of(column: Any) -> RowUses:
    if isinstance(column, LazyColumn):
        return column._uses
    nbytes = math.prod(column.shape[1:]) * column.dtype.itemsize
    return functools.partial(all_from, _SampleRows(column.__getitem__, len(column), nbytes))


def _uses_joined(parts: list[RowUses], ends: Array, samples: Array | None) -> list[RowUse]:
    if samples is None:
        return [use for uses in parts for use in uses(None)]
    return [use for part, _, own in by_part(samples, ends) for use in parts[part](own)]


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
