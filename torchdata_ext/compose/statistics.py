"""The mean, spread and range of a column, from pieces that are read and reduced on threads.

Each piece gives its count, mean and sum of squared deviations, and these are merged by the formulas
of Chan, Golub and LeVeque, which lose nothing to a large mean. They are merged in the order of the
pieces, so every rank gets the same bits.
"""

import contextlib
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.core.pickles import pickled_by_public_name
from torchdata_ext.system.threads import threads_to_spare

PIECE_VALUES = 1 << 20
"""About how many values to read at a time."""
_REDUCED_VALUES = 1 << 17  # So many float64 stay in a core's cache from one pass to the next.
_SMALL_ROW = 1 << 15


@pickled_by_public_name
@dataclass(frozen=True, eq=False)
class Statistics:
    """This is what `column(name).statistics()` gives: NumPy numbers, or arrays over the kept axes.

    `count` is int64 and the others are float64. Where nothing was counted, they are NaN.
    """

    mean: Any
    std: Any
    """That of the population, as in `numpy.std`."""
    min: Any
    max: Any
    count: Any


class RowPiece(NamedTuple):
    """A piece is the same box out of each of some rows."""

    values: Array
    """With a first axis that counts the rows."""
    row_shape: tuple[int, ...]
    corner: tuple[int, ...]
    """Where the box begins in a row."""


ReadPieces = Callable[[], Iterable[RowPiece]]
"""Reads a bounded amount of a column. Any thread may call it."""


def pieces_of(rows: Array | list[Array]) -> Iterator[RowPiece]:
    """Yield whole rows as pieces. They may be objects, such as arrays of varying shape."""
    if isinstance(rows, list) or rows.dtype == object:
        for row in rows:
            if row is not None:
                yield from _object_pieces(np.asarray(row))
    else:
        yield RowPiece(rows, rows.shape[1:], (0,) * (rows.ndim - 1))


def _object_pieces(row: Array) -> Iterator[RowPiece]:
    if row.dtype == object and row.ndim:
        yield from pieces_of(row.ravel())
    else:
        yield RowPiece(row[None], row.shape, (0,) * row.ndim)


class _Moments(NamedTuple):
    """These arrays describe the values at each kept place."""

    number: Array
    mean: Array
    squares: Array
    """The sum of squared deviations from the mean."""
    low: Array
    high: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "_Moments":
        low, high = np.full(shape, np.nan), np.full(shape, np.nan)
        return cls(np.zeros(shape, np.int64), np.zeros(shape), np.zeros(shape), low, high)

    @classmethod
    def of(cls, values: Array, kept: int) -> "_Moments":
        """Return the moments over all but so many leading axes."""
        shape = values.shape[:kept]
        wide = np.array(values, np.float64, order="C").reshape(math.prod(shape), -1)
        low, high = np.fmin.reduce(wide, axis=1), np.fmax.reduce(wide, axis=1)
        number, sums, missing = np.full(len(wide), wide.shape[1]), wide.sum(axis=1), None
        if np.isnan(sums).any():
            missing = np.isnan(wide)
            np.copyto(wide, 0, where=missing)
            number, sums = number - np.count_nonzero(missing, axis=1), wide.sum(axis=1)
        mean = sums / np.maximum(number, 1)
        wide -= mean[:, None]
        if missing is not None:
            np.copyto(wide, 0, where=missing)
        squares = np.einsum("ij,ij->i", wide, wide)
        return cls(*(array.reshape(shape) for array in (number, mean, squares, low, high)))

    def add(self, other: "_Moments", corner: Sequence[int]) -> None:
        """Take in the moments of further values, for the places from this corner on."""
        sizes = zip(corner, other.number.shape, strict=True)
        box: Any = (*(slice(start, start + size) for start, size in sizes), ...)
        number, mean, squares, low, high = (array[box] for array in self)
        step = other.mean - mean
        share = other.number / np.maximum(number + other.number, 1)
        squares += other.squares + step * share * number * step
        mean += np.where(np.isfinite(step), step * share, other.mean)  # Infinities stay infinite.
        number += other.number
        np.fmin(low, other.low, out=low)
        np.fmax(high, other.high, out=high)


class _RunningMoments:
    """These are the moments so far, for a box of the kept axes of one column."""

    def __init__(self, name: str, keep: tuple[int, ...]) -> None:
        self._name, self._keep = name, keep
        self.sizes: tuple[int, ...] | None = None
        """Those of the kept axes, once a row has been seen."""
        self.boxes: dict[tuple[tuple[int, ...], tuple[int, ...]], _Moments] = {}
        """By their corners and shapes."""
        self._whole: _Moments | None = None
        """Those of other totals. Files differ in their boxes, so these would pile up."""

    def add_pieces(self, pieces: Iterable[RowPiece]) -> None:
        """Take in pieces. Small ones of varying length are joined, as each has a fixed cost."""
        alike: dict[tuple[Any, ...], list[RowPiece]] = {}
        for piece in pieces:
            values = piece.values
            is_small = values.ndim > 1 and len(values) == 1 and values.size < _SMALL_ROW
            if is_small and 0 not in self._kept_axes(piece.row_shape):
                kind = piece.row_shape[1:], piece.corner[1:], values.shape[2:], values.dtype
                alike.setdefault(kind, []).append(piece)
            else:
                self._add_piece(piece)
        for some in alike.values():
            self._add_piece(some[0]._replace(values=np.hstack([one.values for one in some])))

    def _add_piece(self, piece: RowPiece) -> None:
        if piece.values.dtype.kind not in "biuf":
            raise not_numbers(self._name, f"values of the type {piece.values.dtype}")
        axes = self._kept_axes(piece.row_shape)
        self._check_sizes(tuple(piece.row_shape[axis] for axis in axes))
        if not piece.values.size:
            return
        values = np.moveaxis(piece.values, [1 + axis for axis in axes], range(len(axes)))
        moments = _Moments.empty(values.shape[: len(axes)])
        for place, part in _parts(values, (0,) * values.ndim):
            moments.add(_Moments.of(part, len(axes)), place[: len(axes)])
        corner = tuple(piece.corner[axis] for axis in axes)
        known = self.boxes.setdefault((corner, moments.number.shape), moments)
        if known is not moments:
            known.add(moments, [0] * len(corner))

    def add_totals(self, other: "_RunningMoments") -> None:
        """Take in the pieces that another has taken in."""
        if other.sizes is None:
            return
        self._check_sizes(other.sizes)
        if self._whole is None:
            self._whole = _Moments.empty(other.sizes)
        for (corner, _), moments in other.boxes.items():
            self._whole.add(moments, corner)

    def _kept_axes(self, row_shape: tuple[int, ...]) -> list[int]:
        ndim = len(row_shape)
        axes = {axis % ndim for axis in self._keep if -ndim <= axis < ndim}
        if len(axes) < len(self._keep):
            raise ValueError(
                f"keep={self._keep} doesn't fit {self._name!r}, whose rows have the shape "
                f"{row_shape}. Name each axis of a row at most once. The axis that counts rows is "
                "not among them."
            )
        return sorted(axes)

    def _check_sizes(self, sizes: tuple[int, ...]) -> None:
        if self.sizes not in (None, sizes):
            raise ValueError(
                f"On the axes of keep={self._keep}, some rows of {self._name!r} have the sizes "
                f"{self.sizes} and others {sizes}. Keep only axes on which they all agree."
            )
        self.sizes = sizes

    def finish(self) -> Statistics:
        """Return the statistics of all that `add_totals` was given."""
        whole = self._whole
        if whole is None:
            raise ValueError(f"{self._name!r} has no statistics, since the samples use no row.")
        mean = np.where(whole.number > 0, whole.mean, np.nan)
        std = np.sqrt(whole.squares / whole.number)
        return Statistics(mean[()], std, whole.low[()], whole.high[()], whole.number[()])


def _parts(values: Array, corner: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yield an array in parts that are small enough to reduce, each after its corner."""
    if values.size <= _REDUCED_VALUES:
        yield corner, values
        return
    axis = int(np.argmax(np.where(np.array(values.shape) > 1, np.abs(values.strides), -1)))
    size = values.shape[axis]
    step = max(1, _REDUCED_VALUES * size // values.size)
    for start in range(0, size, step):
        part = values[(*[slice(None)] * axis, slice(start, start + step))]
        yield from _parts(part, (*corner[:axis], corner[axis] + start, *corner[axis + 1 :]))


def not_numbers(name: str, what: str) -> TypeError:
    """Make the error for a column that has no statistics."""
    return TypeError(f"statistics() needs real numbers, but {name!r} has {what}.")


def kept_axes(keep: Any) -> tuple[int, ...]:
    """Return a user's `keep` as a tuple."""
    axes = list(keep) if np.ndim(keep) else [keep]
    if not any(isinstance(axis, bool) for axis in axes):  # True would be axis 1.
        with contextlib.suppress(TypeError):
            return tuple(map(operator.index, axes))
    raise TypeError(f"keep must be an axis or a tuple of axes, by number, not {keep!r}.")


def statistics_of(name: str, reads: Sequence[ReadPieces], keep: tuple[int, ...]) -> Statistics:
    """Return the statistics of all that these calls read."""

    def reduce(read: ReadPieces) -> _RunningMoments:
        own = _RunningMoments(name, keep)
        with np.errstate(invalid="ignore", over="ignore"):
            own.add_pieces(read())
        return own

    totals, threads = _RunningMoments(name, keep), threads_to_spare()
    waiting: deque[Future[_RunningMoments]] = deque()
    pool = ThreadPoolExecutor(threads, "torchdata_ext.statistics")
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            for read in progress(reads, "Statistics", "piece", len(reads)):
                waiting.append(pool.submit(reduce, read))
                if len(waiting) > 2 * threads:
                    totals.add_totals(waiting.popleft().result())
            for future in waiting:
                totals.add_totals(future.result())
            return totals.finish()
    finally:
        pool.shutdown(cancel_futures=True)
