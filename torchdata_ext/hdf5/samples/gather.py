"""Locating a batch and reading its plain columns in one compiled call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.readers.base import ColumnReader, PlainRows
from torchdata_ext.hdf5.samples.grid import SampleGrid
from torchdata_ext.kernels import extension
from torchdata_ext.kernels.gather import Gather, MappedRows

_INT64 = np.dtype(np.int64)


class LocatedBatch(NamedTuple):
    """This holds where each sample lies, and any values that were read in finding that out."""

    sources: Array
    rows: Array
    corners: Array | None
    """Where each patch begins on the axes after the first."""
    done: dict[ColumnReader, Array]
    files: list[int] | None
    """The files that the first of those values came from."""


class CompiledGather:
    """This shortcut locates a batch, and reads all its plain columns, in one compiled call.

    A column is plain if each value is one stretch of a mapped file, just as it is stored. Anything
    unusual is declined, and the general path then maps the file or raises the error.

    Args:
        members: Further columns, whose values are only copied into a batch, and so never go in the
            loader's memory.
    """

    def __init__(
        self, readers: Sequence[ColumnReader], members: Sequence[ColumnReader], grid: SampleGrid
    ) -> None:
        self._members = set(members)
        self._rows, self._files = grid.rows, None
        self._plain: dict[ColumnReader, PlainRows] = {}
        for reader in (*readers, *members):
            plain = reader.bytes_in_files()
            if plain is not None and grid.length and not grid.steps:
                self._plain[reader], self._files = plain, plain.column_index.files
        self._ready: tuple[list[ColumnReader], Gather | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ready": None}

    def close(self) -> None:
        """Let go of the mapped files."""
        self._ready = None

    def _prepare(self) -> tuple[list[ColumnReader], Gather | None]:
        columns = {}
        for reader, (index, first_row, row_bytes, total) in self._plain.items():
            size = reader.sample_bytes
            mapped = index.files.mapped(None, size, total)
            if mapped is not None:
                offsets = index.offset + first_row * row_bytes
                columns[reader] = MappedRows(mapped, index.file, offsets, row_bytes, size)
        if not columns:
            return [], None
        return list(columns), Gather(self._rows.runs(), self._rows.stride, list(columns.values()))

    def read(self, indices: Array) -> LocatedBatch | None:
        """Return the samples' places and plain values, or None to leave all that to the caller."""
        level, count = extension.level, indices.size
        if level is None or self._files is None or self._files.is_cold():
            return None
        ready = self._ready
        if ready is None:
            self._files.holders.add(self)
            ready = self._ready = self._prepare()
        readers, gather = ready
        is_usual = indices.dtype == _INT64 and indices.ndim == 1 and indices.flags.aligned
        if gather is None or not is_usual or not count:
            return None
        outs = []
        for reader in readers:
            allocate: Any = np.empty if reader in self._members else fetch.empty
            outs.append(allocate((count, *reader.shape), reader.dtype))
        sources, rows = np.empty(count, _INT64), np.empty(count, _INT64)
        try:
            files = gather(level, np.ascontiguousarray(indices), outs, sources, rows)
        except EOFError:
            return None
        if files is None:
            return None
        return LocatedBatch(sources, rows, None, dict(zip(readers, outs, strict=True)), files)
