"""Reading all the plain columns of a batch in one compiled call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.samples.fields import Field
from torchdata_ext.hdf5.samples.selection import Selection
from torchdata_ext.kernels import extension
from torchdata_ext.kernels.gather import Gather, Rows

_INT64 = np.dtype(np.int64)


class Found(NamedTuple):
    """This holds each sample's source and row, and any values that were read in finding them."""

    sources: Array
    rows: Array
    done: dict[Field, Array]
    files: list[int] | None
    """The files that the first of those values came from."""
    corners: Array | None = None
    """Where each patch begins on the axes after the first."""


class PlainColumns:
    """The plain columns are those whose every value is one stretch of a mapped file, just as it is stored.

    This is a shortcut, which declines anything unusual. The general path then maps the file or raises the error.
    """

    def __init__(self, fields: Sequence[Field], selection: Selection) -> None:
        self._stretches = {field: stretch for field in fields if (stretch := field.bytes_in_files()) is not None}
        self._selection = selection
        self._files = next((stretch.parts.files for stretch in self._stretches.values()), None)
        self._ready: tuple[list[Field], Gather | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ready": None}

    def _prepare(self) -> tuple[list[Field], Gather | None]:
        columns = {}
        for field, (parts, first_row, row_bytes, total) in self._stretches.items():
            if parts.files.can_map_all and (space := parts.files.space_for(field.sample_bytes, total)) is not None:
                offsets = parts.offset + first_row * row_bytes
                columns[field] = Rows(space.mapped, parts.file, offsets, row_bytes, field.sample_bytes)
        selection = self._selection
        usable = columns and selection.length
        return list(columns), Gather(selection.runs(), selection.stride, list(columns.values())) if usable else None

    def read(self, indices: Array) -> Found | None:
        """Return the samples' places and their values in the plain columns, or None to leave all that to the caller."""
        level, count = extension.level, indices.size
        if level is None or self._files is None or self._files.is_cold():
            return None
        if self._ready is None:
            self._ready = self._prepare()
        fields, gather = self._ready
        if gather is None or indices.dtype != _INT64 or indices.ndim != 1 or not (count and indices.flags.aligned):
            return None
        outs = [fetch.empty((count, *field.shape), field.dtype) for field in fields]
        sources, rows = np.empty(count, _INT64), np.empty(count, _INT64)
        try:
            files = gather(level, np.ascontiguousarray(indices), outs, sources, rows)
        except EOFError:
            return None
        return None if files is None else Found(sources, rows, dict(zip(fields, outs, strict=True)), files)
