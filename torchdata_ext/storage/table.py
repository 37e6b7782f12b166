"""The one form of every index: a table of numbers, packed strings and interned values.

Python objects for each row would be copied into every worker, and could not be mapped from a file.
"""

import itertools
import re
from array import array
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.storage.sharing import SharesArrays

NONE = -1
"""The code of a row that has no interned value."""


class Strings(SharesArrays):
    """This column keeps its strings in one buffer, which `ends` cuts into rows.

    Rows past the last end have the empty string, so a column that nothing uses takes no memory.
    """

    def __init__(self, data: Array | None = None, ends: Array | None = None) -> None:
        # Indexing a memoryview takes half as long as indexing an array.
        self._data: Any = b"" if data is None else data.data
        self._ends: Any = array("I") if ends is None else ends.data

    @staticmethod
    def of(texts: Sequence[str]) -> "Strings":
        writer = StringsWriter()
        writer.put(0, texts)
        return writer.finish()

    def __getitem__(self, row: int) -> str:
        ends = self._ends
        if row + 1 >= len(ends):
            return ""
        return str(self._data[ends[row] : ends[row + 1]], "utf-8", "surrogatepass")

    def bytes_of(self, row: int) -> bytes:
        """Return a row as it is stored, which is the way to read what `put_bytes` wrote."""
        ends = self._ends
        return bytes(self._data[ends[row] : ends[row + 1]]) if row + 1 < len(ends) else b""

    def to_list(self, start: int, stop: int) -> list[str]:
        """Return some rows' strings, several times sooner than one by one."""
        ends = np.asarray(self._ends[start : stop + 1], np.int64)
        data = bytes(self._data[ends[0] : ends[-1]]) if len(ends) else b""
        if len(ends) <= stop - start or not data.isascii():
            return [self[row] for row in range(start, stop)]
        text, edges = data.decode(), (ends - ends[0]).tolist()
        return [text[first:last] for first, last in itertools.pairwise(edges)]

    def arrays(self) -> tuple[Array, Array]:
        """Return the buffer, and where in it each row begins and the last one ends."""
        return np.frombuffer(self._data, np.uint8), np.asarray(self._ends)

    def slice(self, start: int, stop: int) -> "Strings":
        data, ends = self.arrays()
        return Strings(data, ends[start : stop + 1])

    def contains(self, text: bytes) -> bool:
        """Return whether these bytes occur in the strings, taken end to end."""
        if not self.any():
            return False
        pattern = re.compile(re.escape(text))
        return pattern.search(self._data, self._ends[0], self._ends[-1]) is not None

    def any(self) -> bool:
        """Return whether some row's string isn't empty."""
        return len(self._ends) > 1 and self._ends[0] < self._ends[-1]


class StringsWriter(Strings):
    """This is a column of strings that grows. Rows must be put in rising order."""

    def __init__(self) -> None:
        self._data, self._ends = bytearray(), array("I", [0])

    def put(self, first: int, texts: Sequence[str]) -> None:
        """Store the strings of the rows from `first` on."""
        joined = "".join(texts)
        if joined.isascii():
            data, sizes = joined.encode(), map(len, texts)
        else:
            encoded = [text.encode(errors="surrogatepass") for text in texts]
            data, sizes = b"".join(encoded), map(len, encoded)
        self._append(first, data, np.fromiter(sizes, np.int64, len(texts)).cumsum())

    def put_bytes(self, first: int, rows: Sequence[bytes]) -> None:
        """Store any bytes in the rows from `first` on."""
        self._append(first, b"".join(rows), np.fromiter(map(len, rows), np.int64).cumsum())

    def put_column(self, first: int, other: Strings) -> None:
        """Store another column's strings in the rows from `first` on."""
        if other.any():
            data, ends = other.arrays()
            self._append(first, data[ends[0] : ends[-1]].data, ends[1:].astype(np.int64) - ends[0])

    def _append(self, first: int, data: bytes | memoryview, ends: Array) -> None:
        skipped = first + 1 - len(self._ends)
        self._ends.extend(self._ends[-1:] * skipped)
        ends = ends + len(self._data)
        self._data += data
        if len(self._data) >> 8 * self._ends.itemsize:
            self._ends = array("q", self._ends)
        self._ends.frombytes(ends.astype(self._ends.typecode).tobytes())

    def finish(self) -> Strings:
        """Return the column, without copying it. Nothing can be put afterwards."""
        return Strings(*self.arrays())


class Interned(SharesArrays):
    """This column has few `values`, which may be any objects, and each row's position among them.

    A value may be listed twice, or not be used at all.
    """

    def __init__(self, values: list[Any], codes: Array) -> None:
        self.values, self.codes = values, codes

    @classmethod
    def by_row(cls, values: Mapping[int, Any], length: int) -> "Interned":
        """Make a column in which only these rows have a value."""
        codes = np.full(length, NONE)
        codes[list(values)] = np.arange(len(values))
        return cls(list(values.values()), codes)

    def slice(self, start: int, stop: int) -> "Interned":
        return Interned(self.values, self.codes[start:stop])

    def to_dict(self) -> dict[int, Any]:
        """Return the value of each row that has one."""
        rows = np.flatnonzero(self.codes != NONE)
        values = map(self.values.__getitem__, self.codes[rows].tolist())
        return dict(zip(rows.tolist(), values, strict=True))

    def to_list(self) -> list[Any]:
        """Return each row's value, or None."""
        return list(map([*self.values, None].__getitem__, self.codes.tolist()))

    def numbered(self, number_of: Callable[[Any], int]) -> Array:
        """Return the number that a function gives to each row's value."""
        numbers = list(map(number_of, self.values))
        if numbers == list(range(len(numbers))):
            return self.codes  # A copy would no longer be shared through a mapped file.
        return np.array([*numbers, NONE], self.codes.dtype)[self.codes]

    def distinct(self, key: Callable[[Any], Hashable]) -> "Interned":
        """Return the column with one value for each key, in the order in which rows use them."""
        length = len(self.codes)
        first_rows = np.full(len(self.values) + 1, length)  # The last is that of `NONE`.
        np.minimum.at(first_rows, self.codes, np.arange(length))
        used = np.flatnonzero(first_rows[:-1] < length)
        values: list[Any] = []
        known: dict[Hashable, int] = {}
        numbers = [NONE] * len(first_rows)
        for code in used[first_rows[used].argsort()].tolist():
            numbers[code] = known.setdefault(key(self.values[code]), len(known))
            if len(known) > len(values):
                values.append(self.values[code])
        return Interned(values, np.array(numbers, self.codes.dtype)[self.codes])


TableColumn: TypeAlias = "Array | Strings | Interned | IndexTable"


class IndexTable(SharesArrays):
    """A table has named columns of one length. A column may itself be a table.

    Args:
        columns: The first axis of an array counts the rows.
    """

    def __init__(self, length: int, columns: Mapping[str, TableColumn]) -> None:
        self.length = length
        self.columns: dict[str, Any] = dict(columns)

    def __getstate__(self) -> dict[str, Any]:
        return {"length": self.length, "columns": self._shared(self.columns)}

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def strings(self, name: str) -> Strings:
        """Return a column of strings, which are all empty if the table lacks it."""
        return self.columns.get(name) or Strings()

    def interned(self, name: str) -> Interned:
        """Return a column of interned values, of which there are none if the table lacks it."""
        return self.columns.get(name) or Interned([], np.zeros(0, np.int64))

    def table(self, name: str) -> "IndexTable":
        """Return a column that is a table, which is empty if this one lacks it."""
        return self.columns.get(name) or IndexTable(self.length, {})

    def slice(self, start: int, stop: int) -> "IndexTable":
        """Return a view of some rows."""
        columns = {}
        for name, column in self.columns.items():
            is_array = isinstance(column, np.ndarray)
            columns[name] = column[start:stop] if is_array else column.slice(start, stop)
        return IndexTable(stop - start, columns)

    @staticmethod
    def concat(tables: Iterable["IndexTable"]) -> "IndexTable":
        """Put tables end to end.

        The rows of one that lacks a column get NaN, 0, the empty string or no value there.
        """
        length = 0
        parts: dict[str, _Parts] = {}
        for table in tables:
            for name, column in table.columns.items():
                parts.setdefault(name, []).append((length, column))
            length += table.length
        return IndexTable(length, {name: _joined(own, length) for name, own in parts.items()})


_Parts = list[tuple[int, Any]]
"""The parts of one column, each with its first row."""

_PAGE = 4096


def _joined(parts: _Parts, length: int) -> TableColumn:
    sample = parts[0][1]
    if isinstance(sample, Strings):
        writer = StringsWriter()
        for first, part in parts:
            writer.put_column(first, part)
        return writer.finish()
    if isinstance(sample, Interned):
        return _joined_values(parts, length)
    if isinstance(sample, IndexTable):
        return _joined_tables(parts, length)
    return _joined_numbers(parts, length)


def _joined_numbers(parts: _Parts, length: int) -> Array:
    sample = parts[0][1]
    joined = np.zeros((length, *sample.shape[1:]), sample.dtype)
    is_float = joined.dtype.kind == "f"
    if is_float:
        joined.fill(np.nan)
    for first, part in parts:
        if is_float or part.nbytes < _PAGE:
            joined[first : first + len(part)] = part
        else:  # The chunks of a sparse volume are nearly all zero, and untouched pages are free.
            np.copyto(joined[first : first + len(part)], part, where=part != 0)
    return joined


def _joined_values(parts: _Parts, length: int) -> Interned:
    codes = np.full(length, NONE, parts[0][1].codes.dtype)
    shifts = np.zeros_like(codes)
    values: list[Any] = []
    starts: dict[int, int] = {}  # The slices of one column have the same list of values.
    for first, part in parts:
        if id(part.values) not in starts:
            starts[id(part.values)] = len(values)
            values += part.values
        rows = slice(first, first + len(part.codes))
        codes[rows], shifts[rows] = part.codes, starts[id(part.values)]
    np.add(codes, shifts, out=codes, where=codes != NONE)
    # Not by equality, by which 1 and 1.0 would become one value.
    return Interned(values, codes).distinct(id)


def _joined_tables(parts: _Parts, length: int) -> IndexTable:
    tables, stop = [], 0
    for first, part in parts:
        if first > stop:
            tables.append(IndexTable(first - stop, {}))
        tables.append(part)
        stop = first + part.length
    return IndexTable.concat([*tables, IndexTable(length - stop, {})])
