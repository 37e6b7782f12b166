"""One key of a sample: from a source and a row there to its value."""

import math
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose.regions import Picks
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.index.layout import Layout, kind_of
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.samples import values


class Stretch(NamedTuple):
    """This says that the value at row r of source s starts at `parts.offset[s] + (r + first_row) * row_bytes`."""

    parts: Parts
    first_row: int
    row_bytes: int
    total: int
    """The bytes of the whole column."""


class Field:
    """A field is one key of the samples, and reads its values for a batch."""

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
    parts: Parts | None = None
    layouts: list[Layout] = []  # noqa: RUF012

    def read(self, sources: Array, rows: Array) -> values.Rows:
        """Return the value at each of those rows of those sources, without any window."""
        raise NotImplementedError

    def read_samples(self, sources: Array, rows: Array, corners: Array | None) -> values.Rows:
        """Return the values of the samples at those rows. `corners` has a patch's place on each later axis."""
        return self.read(sources, rows)

    def read_run(self, source: int, first: int, count: int) -> values.Rows:
        """Return the values of the samples at consecutive rows of one source."""
        return self.read_samples(np.full(count, source), np.arange(first, first + count), None)

    def read_part(self, sources: Array, rows: Array, corners: Array | None, picks: Picks) -> Array:
        """Return every combination of `picks` from each of those values, and read no more than that needs."""
        raise NotImplementedError

    def bytes_in_files(self) -> Stretch | None:
        """Return where each value lies, if it is one stretch of a file's bytes that needs no converting."""
        return None

    def lengths(self, sources: Array, rows: Array) -> Array:
        """Return the length of the first axis of each of those samples' values, if this field is `ragged`."""
        raise NotImplementedError

    @property
    def is_stackable(self) -> bool:
        return self.dtype.kind in "biufc" and not self.ragged

    @property
    def needs_list(self) -> bool:
        """Whether a batch has to be a list, since torch's collate function may fail on its values."""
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
        return self.type_name() + ("[varies]" if self.ragged else str(list(self.shape)) if self.shape else "")


class IdField(Field):
    """This field gives the number of each sample's source, or of its row there."""

    def __init__(self, of_row: bool, source_ids: Array | None) -> None:
        self._of_row, self._ids = of_row, source_ids

    def read(self, sources: Array, rows: Array) -> Array:
        return (rows if self._of_row else sources if self._ids is None else self._ids[sources]).astype(np.int64)


class OriginField(Field):
    """This field gives the place in its source at which each patch begins."""

    def __init__(self, axes: int) -> None:
        self.shape = (axes,)

    def read(self, sources: Array, rows: Array) -> Array:
        return rows.astype(np.int64)

    def read_samples(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        return np.column_stack([rows] if corners is None else [rows, corners])
