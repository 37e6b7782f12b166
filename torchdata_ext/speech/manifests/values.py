"""From a manifest's cells to texts, numbers and channels, and to further fields kept as JSON."""

import base64
import datetime
import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing, short_repr
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.records import MIX, AudioMember, ManifestRecord, Records
from torchdata_ext.speech.manifests.text import bad_line

_AMBIGUOUS_NUMBER = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_CLOCK = re.compile(r"(?:([0-9]{1,3}):(?=.*:))?([0-9]{1,4}):([0-5][0-9](?:[.,][0-9]+)?)")
_UNKNOWN = {"", "nan", "n/a", "#n/a", "na", "<na>", "none", "null", "-", "?", "unknown"}
_CHANNELS = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1, "average": MIX}
_MAX_CHANNELS = 1024  # libsndfile's limit.


def cells(records: Sequence[ManifestRecord], keys: Sequence[str]) -> list[Any]:
    """Return each record's value under the first of these keys that has one, or else None."""
    if keys:
        values = list(map(dict.get, records, itertools.repeat(keys[0])))
    else:
        values = [None] * len(records)
    for key in keys[1:]:
        if None in values:
            values = [
                record.get(key) if value is None else value
                for value, record in zip(values, records, strict=True)
            ]
    return values


def is_unknown(value: Any) -> bool:
    """Return whether a cell is empty, or says that its value isn't known."""
    if isinstance(value, str):
        return value.strip().lower() in _UNKNOWN
    return value is None or (isinstance(value, float) and math.isnan(value))


def texts(path: str, some: Records, keys: Sequence[str]) -> list[str | None]:
    values = cells(some.records, keys)
    if set(map(type, values)) <= {str, type(None)}:
        return values
    return [_text(path, *pair) for pair in zip(some.numbers, values, strict=True)]


def _text(path: str, number: int | str, value: Any) -> str | None:
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if is_unknown(value):  # pandas has NaN for an empty cell.
        return None
    raise bad_line(path, number, f"the text is {short_repr(value)}, not a string")


def number_in(given: Any, *, decimal_comma: bool = True) -> float | None:
    """Return a cell's number or time, such as 1:02:03.5; NaN if it is unknown; or else None."""
    value = given[0] if isinstance(given, list) and given else given  # PaddleSpeech gives a shape.
    if is_unknown(value):
        return math.nan
    if isinstance(value, str):
        clock = _CLOCK.fullmatch(value)
        if clock:
            return (
                3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
            )
        if decimal_comma or not _AMBIGUOUS_NUMBER.fullmatch(value):
            value = value.replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def numbers(
    path: str, some: Records, keys: Sequence[str], remedy: str, *, open_end: bool = False
) -> Array:
    """Return a column's numbers, with NaN for unknown ones.

    None is negative, except -1 if `open_end` allows it.
    """
    values = cells(some.records, keys)
    try:
        if None in values:
            found = np.array(values, np.float64)
        else:
            found = np.fromiter(map(float, values), np.float64)
        if found.ndim == 1 and not ((found < 0) | (found >= 1e15)).any():
            return found
    except (TypeError, ValueError, OverflowError):
        pass
    parsed = [number_in(value, decimal_comma=some.decimal_comma) for value in values]
    for number, value, one in zip(some.numbers, values, parsed, strict=True):
        if one is None or one >= 1e15 or (one < 0 and not (open_end and one == -1)):
            raise bad_line(
                path,
                number,
                f"{keys[0]} is {short_repr(value)}, not a plain number such as 1.25",
                remedy,
            )
    return np.array(parsed, np.float64)


def channel_in(value: Any) -> float | None:
    """Return the channel that a cell names, counted from 0; NaN if it is empty; or else None."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and (named := _CHANNELS.get(value.strip().lower())) is not None:
        return named
    number = None if isinstance(value, list) else number_in(value)
    if number is None or math.isnan(number):
        return number
    if 0 <= number < _MAX_CHANNELS and number % 1 == 0:
        return number
    return None


def _plain(value: Any) -> Any:
    """Return a value from a user's dict or a parquet file in a form that JSON can hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"one of its fields is a {type(value).__name__}")


_KINDS: dict[type, str] = {bool: "bool", int: "int", float: "float", object: "other"}
_encode = json.JSONEncoder(default=_plain).encode


def _encoded(path: str, some: Records, rows: Sequence[Any]) -> list[str]:
    texts: list[str] = []
    try:
        texts.extend(map(_encode, rows))
    except (TypeError, ValueError) as error:
        raise bad_line(
            path, some.numbers[len(texts)], error, "Give numbers, strings, lists and dicts."
        ) from None
    return texts


def all_fields(path: str, some: Records, used: Collection[str]) -> list[str]:
    """Return each record as a JSON object, without the `used` columns."""

    def rest(record: ManifestRecord) -> ManifestRecord:
        return {
            key: value
            for key, value in record.items()
            if key not in used and type(value) is not AudioMember
        }

    return _encoded(path, some, list(map(rest, some.records)))


def decoded_fields(names: Sequence[str], text: str) -> dict[str, Any]:
    """Return what `Fields.encoded` gave for a row. A source without a manifest has no text."""
    if text:
        return dict(zip(names, json.loads(text), strict=True))
    return dict.fromkeys(names)


class Fields:
    """This keeps the fields that the user named, and notes their types and gaps."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._types: dict[str, set[type]] = {name: set() for name in names}
        self._present = Counter[str]()
        self._first_without: dict[str, str] = {}
        self._columns: dict[str, None] = {}

    def note(self, path: str, some: Records, keys: Sequence[str], name: str, present: int) -> None:
        """Record that `present` of these records have a field."""
        self._present[name] += present
        if present < len(some.records):
            self._first_without.setdefault(name, path)
            self._columns.update(dict.fromkeys(keys[:100]))

    def encoded(
        self, path: str, some: Records, keys: Sequence[str], keys_of: Mapping[str, list[str]]
    ) -> list[str]:
        """Return each record's fields as a JSON list.

        `keys_of` has the columns that a field's name may stand for.
        """
        columns = []
        for name in self.names:
            own = keys_of[name]
            column = cells(some.records, own)
            columns.append(column)
            types = set(map(type, column))
            is_wide = int in types and any(
                type(value) is int and abs(value) >> 63 for value in column
            )
            self._types[name] |= {object} if is_wide else types
            present = len(column)
            if type(None) in types:  # A null that a line spells out isn't missing.
                present = sum(any(key in record for key in own) for record in some.records)
            self.note(path, some, keys, name, present)
        return _encoded(path, some, list(zip(*columns, strict=True)))

    def seen(self) -> Any:
        """Return all that has been noted, in a form that JSON can hold."""
        types = {
            name: sorted({_KINDS.get(one, "other") for one in some})
            for name, some in self._types.items()
        }
        return types, dict(self._present), self._first_without, list(self._columns)

    def add_seen(self, seen: Any) -> None:
        """Take in what was noted of further lines."""
        types, present, first_without, columns = seen
        for name, kinds in types.items():
            self._types[name] |= {one for one, kind in _KINDS.items() if kind in kinds}
        self._present.update(present)
        self._first_without = first_without | self._first_without
        self._columns.update(dict.fromkeys(columns))

    def dtype(self, name: str, total: int) -> np.dtype[Any]:
        """Return the type of an array that holds a field's values for all `total` utterances."""
        types = self._types[name] if self._present[name] == total else {object}
        for kind, dtype in ((bool, np.bool_), (int, np.int64), (float, np.float64)):
            if types and types <= ({int, float} if kind is float else {kind}):
                return np.dtype(dtype)
        return np.dtype(object)

    def lacking(self, name: str, total: int, elsewhere: str) -> str | None:
        """Return a warning if some of the `total` utterances lack a field, and raise if all do.

        `elsewhere` is a source that has no manifest, if there is one.
        """
        present = self._present[name]
        if present == total:
            return None
        source = self._first_without.get(name, elsewhere)
        if present:
            return (
                f"{total - present:,} of {total:,} utterances have no {name!r}, and get None. Some "
                f"are in {source}."
            )
        hint = " With window=, every source has it." if name == "segments" else ""
        if not self._columns:
            raise DataError(f"The field {name!r} needs a manifest, and {source} is none.{hint}")
        raise DataError(
            f"{source} has no {name!r} among {listing(self._columns, len(self._columns))}.{hint}"
        )
