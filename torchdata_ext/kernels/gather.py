"""Copying scattered pieces of mapped files into the rows of a batch."""

from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import extension
from torchdata_ext.system.threads import threads_to_spare

_STREAMED_PIECE = 4096  # Smaller pieces are copied at half the rate if they go past the cache.


class Mapped(NamedTuple):
    """This shows files side by side in `memory`.

    Row k of `extents` has file k's start and size, or 0 if unmapped.
    """

    memory: Array
    extents: Array


class Interleave(NamedTuple):
    """Columns that share an output take turns in it.

    Of every `turn` bytes, one has `run` bytes from `start` on.
    """

    start: int
    run: int
    turn: int


ALONE = Interleave(start=0, run=0, turn=0)
"""This is for a column that has its output to itself."""


class MappedRows(NamedTuple):
    """This says where a column's values lie in mapped files.

    That for row r of source s begins `offsets[s] + r * row_bytes` into file `files[s]`.
    """

    mapped: Mapped
    files: Array
    offsets: Array
    row_bytes: int
    value_bytes: int
    interleave: Interleave


def pieces(mapped: Mapped, files: Array, offsets: Array, out: Array) -> None:
    """Fill each row of `out`, a contiguous matrix of bytes, from its own file and offset.

    The kernel raises `EOFError` for a piece that its file doesn't have. Its twin relies on the
    caller to check.
    """
    size, level = out.shape[1], extension.level
    if level is None:
        # An item of this array is the piece that begins at that byte.
        count = len(mapped.memory) - size + 1
        everywhere = np.ndarray(count, f"V{size}", mapped.memory, strides=(1,))
        out.view(everywhere.dtype)[:, 0] = everywhere[mapped.extents[:, 0][files] + offsets]
        return
    files = np.ascontiguousarray(files, np.int64)
    offsets = np.ascontiguousarray(offsets, np.int64)
    stream = out.nbytes >= extension.STREAM_FROM and size >= _STREAMED_PIECE
    column = mapped.memory, mapped.extents, files, offsets, 0, stream, ALONE
    if extension.compiled.pieces(level, column, out, _threads_for(out.nbytes)) is None:
        raise EOFError("A piece lies beyond the end of its file.")


class Gather:
    """A gather goes from a batch's indices to the values of several columns in one compiled call.

    Its twin is the general path of whoever made it.

    Args:
        runs: Three rows, with each run's end among the indices, the row that index 0 would have in
            it, and its source.
        stride: The rows from one index to the next.
    """

    def __init__(self, runs: Array, stride: int, columns: list[MappedRows]) -> None:
        self._runs, self._stride = np.ascontiguousarray(runs, np.int64).data, stride
        self._bytes = sum(column.value_bytes for column in columns)
        self._cached = [_for_kernel(column, is_large=False) for column in columns]
        self._streamed = [_for_kernel(column, is_large=True) for column in columns]

    def __call__(
        self, level: int, indices: Array, outs: list[Array], sources: Array, rows: Array
    ) -> list[int] | None:
        """Fill `outs` and each index's source and row, and return the first column's files.

        Return None if an index is out of range or a file is not mapped yet, and raise `EOFError` if
        one has shrunk.
        """
        nbytes = len(indices) * self._bytes
        columns = self._cached if nbytes < extension.STREAM_FROM else self._streamed
        threads = _threads_for(nbytes)
        return extension.compiled.rows(
            level, indices, self._runs, self._stride, columns, outs, sources, rows, threads
        )


def _for_kernel(column: MappedRows, *, is_large: bool) -> tuple[Any, ...]:
    """Describe a column for batches that are large enough to go past the cache, or for others."""
    (memory, extents), files, offsets, row_bytes, value_bytes, interleave = column
    stream = is_large and (interleave.run or value_bytes) >= _STREAMED_PIECE
    # A memoryview gives up its address several times faster than an array does.
    return memory.data, extents.data, files.data, offsets.data, row_bytes, stream, interleave


def _threads_for(nbytes: int) -> int:
    """Return how many threads share a copy, since one core can't fill the memory bus."""
    return threads_to_spare() if nbytes >= extension.STREAM_FROM else 1
