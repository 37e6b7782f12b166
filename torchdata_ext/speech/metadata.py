"""What a sample has besides audio: its text, its id, and the fields that the user asked for."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchdata_ext.compose.columns import LazyColumn, MissingField, Values
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.fields import Fields
from torchdata_ext.speech.manifests.index import Index


class Metadata:
    """This gives the rows' texts, ids and fields: by row for a sample, or by name for a column.

    `names` are the fields that a sample has, and `stored` describes those of them that are in `index.fields`. A sample
    that `is_cropped` has no text unless `names` has it, since that is the text of the whole.
    """

    def __init__(self, index: Index, names: Sequence[str], stored: Fields, *, is_cropped: bool) -> None:
        if "text" in names and not index.with_text:
            raise DataError("fields has 'text', but this corpus has no texts. Name their column in columns=.")
        self._index, self._names = index, [name for name in names if name != "text"]
        self._gives_text = "text" in names or (index.with_text > 0 and not is_cropped)
        self._dtypes = {name: stored.dtype(name, len(index)) for name in stored.names}

    def _stored(self, row: int) -> dict[str, Any]:
        text = self._index.fields[row]  # It is empty for a source that has no manifest.
        return dict(zip(self._dtypes, json.loads(text), strict=True)) if text else dict.fromkeys(self._dtypes)

    def fill(self, sample: dict[str, Any], row: int) -> None:
        """Put a row's text and fields into its sample."""
        if self._gives_text:
            sample["text"] = self._index.texts[row]
        if self._names:
            stored = self._stored(row)
            sample.update((name, self._index.id(row) if name == "id" else stored[name]) for name in self._names)

    def column(self, name: str, rows: Array | None) -> LazyColumn:
        """Return a field of these rows, or with None of all rows."""
        known = dict.fromkeys(["text"] * bool(self._index.with_text) + ["id", *self._dtypes])
        if name not in known:
            remedy = "This corpus has no texts." if name == "text" else "Name any other field in fields= first."
            raise MissingField(f"There is no column {name!r}, only {listing(known, len(known))}. {remedy}")
        dtype = self._dtypes.get(name, np.dtype(object))
        values = Values(name, (), dtype, 100, dtype.name, "from the index")
        length = len(self._index if rows is None else rows)
        return LazyColumn(functools.partial(self._read, name, dtype, rows), length, values)

    def _read(self, name: str, dtype: np.dtype[Any], rows: Array | None, wanted: Array) -> Array:
        own = (wanted if rows is None else rows[wanted]).tolist()
        if name in self._dtypes:
            return np.fromiter((self._stored(row)[name] for row in own), dtype, len(own))
        return np.fromiter(map(self._index.id if name == "id" else self._index.texts.__getitem__, own), dtype, len(own))
