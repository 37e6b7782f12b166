"""The compiled loops. Each releases the GIL, and most take the instruction set to use as `level`.

Each raises ValueError if its buffers don't fit one another, and EOFError if it reads a mapped page
that the file has lost. A `format` is 0 to 3, for little-endian int16, int24, int32 and float32.
"""

from typing import Any, TypeAlias

_Buffer: TypeAlias = Any
_Column: TypeAlias = tuple[_Buffer, _Buffer, _Buffer, _Buffer, int, bool, tuple[int, int, int]]
"""Mapped memory; each file's start and size in it; each source's file and offset; a row's bytes;
whether to stream; and its `Interleave` with other columns in `out`.
"""

BEST_LEVEL: int
MAX_WINDOW: int
MAX_ITEM: int

def unchanged(kept: dict[Any, Any], keys: list[Any], now: float, /) -> bool:
    """Tell whether each key has an open file in `kept`, as its `record` says and not overdue.

    `storage.open_files` packs the records.
    """

def plan(
    window: _Buffer,
    size: int,
    hop: int,
    emphasis: float,
    filters: _Buffer,
    offset: float,
    floor: float,
    /,
) -> object | None:
    """Prepare for `features`, or return None if the FFT's `size` has a large prime factor.

    `filters` has a row of weights for each bin. A bin is `log(max(weights @ powers + offset,
    floor))`.
    """

def features(
    level: int,
    plan: object,
    samples: _Buffer,
    format: int,
    mirrored: int,
    power: float,
    mean: _Buffer | None,
    scale: _Buffer | None,
    out: _Buffer,
    /,
) -> None:
    """Write as many frames of log features as `out` holds. Silence follows the samples.

    Unless it is 0, `mirrored` is the length at which the audio is mirrored, with frames centred on
    their places, and `power` is the mean square that the audio is first scaled to.
    """

def pcm(
    level: int,
    samples: _Buffer,
    format: int,
    channels: int,
    channel: int,
    out: _Buffer,
    stream: bool,
    /,
) -> None:
    """Write one channel as float32, or with `channel` -1 the mean of all."""

def pieces(level: int, column: _Column, out: _Buffer, threads: int, /) -> list[int] | None:
    """Fill row k of `out` from source k.

    Return the files that were read, or None if a piece isn't mapped.
    """

def rows(
    level: int,
    indices: _Buffer,
    runs: _Buffer,
    stride: int,
    columns: list[_Column],
    outs: list[_Buffer],
    sources: _Buffer,
    rows: _Buffer,
    threads: int,
    /,
) -> list[int] | None:
    """Write each index's source and row, and fill each column's `out`.

    Return as `pieces` does for the first column.

    `runs` has three rows: each run's end among the indices, the row that index 0 would have in it,
    and its source.
    """

def place(level: int, source: _Buffer, target: _Buffer, /) -> None:
    """Copy between strided arrays.

    If `source` has one more axis, its first counts the bytes of an item.
    """

def boxes(
    level: int, memory: _Buffer, records: _Buffer, steps: _Buffer, item: int, out: _Buffer, /
) -> None:
    """Do what `kernels.boxes.copy_boxes` describes."""

def cached_rows(
    level: int,
    sources: _Buffer,
    rows: _Buffer,
    firsts: _Buffer,
    band_rows: int,
    slot_of: _Buffer,
    used_at: _Buffer,
    clock: int,
    memory: _Buffer,
    out: _Buffer,
    /,
) -> bool:
    """Do what `kernels.slots.cached_rows` describes."""

def fletcher32(data: _Buffer, /) -> int:
    """Return HDF5's checksum of these bytes."""

def densify(
    values: _Buffer,
    item: int,
    indices: _Buffer,
    index_bytes: int,
    counts: _Buffer,
    width: int,
    places: _Buffer | None,
    out: _Buffer,
    /,
) -> int | None:
    """Do what `kernels.sparse.densify` describes, for floats and signed indices of 4 or 8 bytes."""
