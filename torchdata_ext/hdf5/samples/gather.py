"""Locating a batch and reading its plain columns in one compiled call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.readers.base import ColumnReader, KeyMember, PlainRows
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


class _PlainColumn(NamedTuple):
    """This is a member of a key, with where its values lie."""

    member: KeyMember
    rows: PlainRows


class _PreparedGather(NamedTuple):
    """This is a gather for the keys whose files can be mapped."""

    gather: Gather | None
    keys: list[ColumnReader]


def _plain_columns(reader: ColumnReader) -> list[_PlainColumn]:
    """Return the columns of a key if all are plain, and otherwise none."""
    columns = []
    for member in reader.members():
        rows = member.reader.bytes_in_files()
        if rows is None:
            return []
        columns.append(_PlainColumn(member, rows))
    return columns


class CompiledGather:
    """This shortcut locates a batch, and reads all its plain columns, in one compiled call.

    A column is plain if each value is one stretch of a mapped file, just as it is stored. Anything
    unusual is declined, and the general path then maps the file or raises the error.
    """

    def __init__(self, readers: Sequence[ColumnReader], grid: SampleGrid) -> None:
        self._rows, self._files = grid.rows, None
        self._plain: dict[ColumnReader, list[_PlainColumn]] = {}
        for reader in readers:
            columns = _plain_columns(reader)
            if columns and grid.length and not grid.steps:
                self._plain[reader], self._files = columns, columns[0].rows.column_index.files
        self._ready: _PreparedGather | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ready": None}

    def close(self) -> None:
        """Let go of the mapped files."""
        self._ready = None

    def _prepare(self) -> _PreparedGather:
        keys, columns = [], []
        for reader, plain in self._plain.items():
            mapped = [rows for rows in map(_mapped, plain) if rows is not None]
            if len(mapped) == len(plain):
                keys.append(reader)
                columns += mapped
        if not columns:
            return _PreparedGather(None, [])
        return _PreparedGather(Gather(self._rows.runs(), self._rows.stride, columns), keys)

    def read(self, indices: Array) -> LocatedBatch | None:
        """Return the samples' places and plain values, or None to leave all that to the caller."""
        level, count = extension.level, indices.size
        if level is None or self._files is None or self._files.is_cold():
            return None
        ready = self._ready
        if ready is None:
            self._files.holders.add(self)
            ready = self._ready = self._prepare()
        gather, keys = ready
        is_usual = indices.dtype == _INT64 and indices.ndim == 1 and indices.flags.aligned
        if gather is None or not is_usual or not count:
            return None
        done, outs, casts = {}, [], []
        for key in keys:
            done[key] = batch = fetch.empty((count, *key.shape), key.dtype)
            for (reader, _, cast_into), _ in self._plain[key]:
                out = batch
                if cast_into is not None:
                    out = np.empty((count, *reader.shape), reader.dtype)
                    casts.append((batch[cast_into], out))
                outs.append(out)
        sources, rows = np.empty(count, _INT64), np.empty(count, _INT64)
        try:
            files = gather(level, np.ascontiguousarray(indices), outs, sources, rows)
        except EOFError:
            return None
        if files is None:
            return None
        for target, own in casts:
            target[...] = own
        return LocatedBatch(sources, rows, None, done, files)


def _mapped(column: _PlainColumn) -> MappedRows | None:
    index, first_row, row_bytes, total = column.rows
    value_bytes, interleave = column.member.reader.sample_bytes, column.member.interleave
    mapped = index.files.mapped(None, value_bytes, total)
    if mapped is None:
        return None
    offsets = index.offset + first_row * row_bytes
    return MappedRows(mapped, index.file, offsets, row_bytes, value_bytes, interleave)
