"""The further fields of a manifest's lines, which are kept as JSON text."""

import base64
import datetime
import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.lines import bad_line
from torchdata_ext.speech.manifests.records import AudioMember, ManifestRecord, Records
from torchdata_ext.speech.manifests.values import cells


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
        raise bad_line(path, some.numbers[len(texts)], error, "Give numbers, strings, lists and dicts.") from None
    return texts


def all_fields(path: str, some: Records, used: Collection[str]) -> list[str]:
    """Return each record as a JSON object, without the `used` columns."""

    def rest(record: ManifestRecord) -> ManifestRecord:
        return {key: value for key, value in record.items() if key not in used and type(value) is not AudioMember}

    return _encoded(path, some, list(map(rest, some.records)))


class Fields:
    """This keeps the fields that the user named, and notes the types of their values and which lines lack them."""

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

    def encoded(self, path: str, some: Records, keys: Sequence[str], find: Callable[[str], list[str]]) -> list[str]:
        """Return each record's fields as a JSON list. `find` gives the columns that a field's name may stand for."""
        columns = []
        for name in self.names:
            own = find(name)
            columns.append(column := cells(some.records, own))
            types = set(map(type, column))
            is_wide = int in types and any(type(value) is int and abs(value) >> 63 for value in column)
            self._types[name] |= {object} if is_wide else types
            present = len(column)
            if type(None) in types:  # A null that a line spells out isn't missing.
                present = sum(any(key in record for key in own) for record in some.records)
            self.note(path, some, keys, name, present)
        return _encoded(path, some, list(zip(*columns, strict=True)))

    def seen(self) -> Any:
        """Return all that has been noted, in a form that JSON can hold."""
        types = {name: sorted({_KINDS.get(one, "other") for one in some}) for name, some in self._types.items()}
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
        if (present := self._present[name]) == total:
            return None
        source = self._first_without.get(name, elsewhere)
        if present:
            return f"{total - present:,} of {total:,} utterances have no {name!r}, and get None. Some are in {source}."
        if not self._columns:
            raise DataError(f"The field {name!r} needs a manifest, and {source} is none.")
        raise DataError(f"{source} has no {name!r} among {listing(self._columns, len(self._columns))}.")
