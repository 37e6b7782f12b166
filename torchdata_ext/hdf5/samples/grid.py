"""Numbering a dataset's samples: rows, windows, which may cross sources, and patches."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.readers.base import ColumnReader, Series
from torchdata_ext.hdf5.readers.dense import DenseReader
from torchdata_ext.hdf5.scan.file_scan import HDF5Index


class RowSelection:
    """A selection numbers the samples, as runs of them whose rows are `stride` apart in one source.

    Run k has `counts[k]` samples, from row `firsts[k]` of `sources[k]`. Without a filter, each source is one run.
    """

    def __init__(self, sources: Array, firsts: Array, counts: Array, stride: int) -> None:
        self.sources, self.firsts, self.counts, self.stride = sources, firsts, counts, stride
        self._ends, self.length = np.cumsum(counts), int(counts.sum())
        self._bases = firsts - (self._ends - counts) * stride
        self._one_run_each = np.array_equal(sources, np.arange(len(sources)))

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """Return each sample's source, and its row there."""
        runs = self._ends.searchsorted(indices, "right")
        rows = self._bases[runs] + (indices if self.stride == 1 else indices * self.stride)
        return runs if self._one_run_each else self.sources[runs], rows

    def run_at(self, index: int) -> tuple[int, int, int]:
        """Return where the run that has this sample ends, and the sample's source and row."""
        run = bisect.bisect(self._ends.data, index)  # NumPy takes longer to start a search.
        return self._ends.item(run), self.sources.item(run), self._bases.item(run) + index * self.stride

    def runs(self) -> Array:
        """Return three rows, which have each run's end, the row that it gives index 0, and its source."""
        return np.stack([self._ends, self._bases, self.sources])

    def first_at_or_after(self, sources: Array, rows: Array) -> Array:
        """Invert `locate`, rounding up to the next sample."""
        if not len(self.counts):
            return np.zeros(len(rows), np.int64)
        scale = int(max(rows.max(initial=0), self.firsts.max())) + 1
        runs = np.searchsorted(self.sources * scale + self.firsts, sources * scale + rows, "right") - 1
        inside = np.minimum(-((self._bases[runs] - rows) // self.stride), self._ends[runs])
        return np.where(runs < 0, 0, np.where(self.sources[runs] == sources, inside, self._ends[runs]))


class Steps(NamedTuple):
    """Steps are the places on one axis at which windows begin, in each source.

    There are `counts` of them, `stride` apart from `first` on, and then one more at `flush`, unless that is -1.
    """

    first: int
    stride: int
    counts: Array
    flush: Array

    @classmethod
    def of(cls, sizes: Array, fitting: list[range], padded: list[range], stride: int, cover: bool) -> "Steps":
        """Return the steps at which the `fitting` windows lie inside an axis of each of these sizes."""
        first = max([0, *(-window[0] for window in fitting)])
        counts = np.maximum(-((first - sizes + max([0, *(window[-1] for window in fitting)])) // stride), 0)
        flush = sizes - 1 - max([0, *(window[-1] for window in fitting or padded)])
        leaves_rest = cover & (counts > 0) & (flush > first + (counts - 1) * stride)
        return cls(first, stride, counts, np.where(leaves_rest, flush, -1))

    @property
    def totals(self) -> Array:
        return self.counts + (self.flush >= 0)

    def at(self, sources: Array | int, numbers: Array) -> Array:
        """Return the places of the steps with these numbers."""
        return np.where(numbers < self.counts[sources], self.first + numbers * self.stride, self.flush[sources])


def row_steps(lengths: Array, readers: Sequence[ColumnReader], stride: int, cover: bool) -> Steps:
    """Return the rows at which every window fits or is padded."""
    fitting = [reader.window for reader in readers if reader.window and reader.pad is None]
    padded = [reader.window for reader in readers if reader.window and reader.pad is not None]
    return Steps.of(lengths, fitting, padded, stride, cover)


def select(steps: Steps, readers: Sequence[ColumnReader], kept_rows: Callable[[int], Array] | None) -> RowSelection:
    """Select the steps whose windows hold only rows that `kept_rows(source)` keeps."""
    first, stride, counts, flush = steps
    flushed = np.flatnonzero(flush >= 0)
    if kept_rows is None:
        runs = [np.stack([np.arange(len(counts)), np.full(len(counts), first), counts])]
        runs.append(np.stack([flushed, flush[flushed], np.ones_like(flushed)]))
    else:
        windows = {range(1), *(reader.window for reader in readers if reader.window)}
        runs = [np.zeros((3, 0), np.int64)]
        for source in progress(np.flatnonzero(counts).tolist(), "Filtering", "source"):
            count = counts[source]
            starts = steps.at(source, np.arange(count + (flush[source] >= 0)))
            whole = _whole(kept_rows(source), starts, windows)
            edges = np.flatnonzero(np.diff(whole[:count], prepend=False, append=False))
            runs.append(np.stack([np.full(len(edges) // 2, source), starts[edges[::2]], edges[1::2] - edges[::2]]))
            runs += [np.array([[source], [starts[-1]], [1]])] * bool(whole[count:].any())
    table = np.concatenate(runs, axis=1)
    sources, firsts, counts = table[:, np.argsort(table[0], kind="stable")] if len(flushed) else table
    return RowSelection(sources, firsts, counts, stride)


def by_source(whole: RowSelection, series: Series) -> RowSelection:
    """Turn a selection from a series, as if it were one source, into one from the sources themselves."""
    borders = whole.first_at_or_after(np.zeros_like(series.starts), series.starts)
    cuts = np.unique(np.concatenate([np.cumsum(whole.counts) - whole.counts, borders]))
    cuts = cuts[cuts < whole.length]
    return RowSelection(*series.locate(whole.locate(cuts)[1]), np.diff(cuts, append=whole.length), whole.stride)


def _whole(kept: Array, starts: Array, windows: set[range]) -> Array:
    """Return whether every row of the windows at each start is kept. Padding counts as kept."""
    dropped_before = np.concatenate([[0], np.cumsum(~kept)])
    whole = np.ones(len(starts), bool)
    for window in windows:
        spans = [(window.start, window.stop)] if window.step == 1 else [(row, row + 1) for row in window]
        for low, high in spans:
            whole &= dropped_before.take(starts + low, mode="clip") == dropped_before.take(starts + high, mode="clip")
    return whole


class Patches:
    """Patches are numbered in C order: each selected row has one for every combination of steps on the later axes."""

    def __init__(self, rows: RowSelection, steps: list[Steps]) -> None:
        self.rows, self.steps = rows, steps
        self._totals = [axis.totals for axis in steps]
        self.per_row = np.prod(self._totals, axis=0)
        """How many patches begin in one row of each source."""
        sizes = rows.counts * self.per_row[rows.sources]
        self._ends, self.length = np.cumsum(sizes), int(sizes.sum())
        self._starts = self._ends - sizes
        self._alike = [_if_regular(axis) for axis in steps]

    def locate(self, indices: Array) -> tuple[Array, Array, Array]:
        """Return each patch's source, its first row, and where it begins on the later axes."""
        runs = self._ends.searchsorted(indices, "right")
        sources, rest = self.rows.sources[runs], indices - self._starts[runs]
        corners = np.empty((len(indices), len(self.steps)), np.int64)
        for axis in reversed(range(len(self.steps))):
            steps, count = self.steps[axis], self._alike[axis]
            rest, numbers = np.divmod(rest, count or self._totals[axis][sources])
            corners[:, axis] = numbers * steps.stride + steps.first if count else steps.at(sources, numbers)
        return sources, self.rows.firsts[runs] + rest * self.rows.stride, corners


def _if_regular(steps: Steps) -> int:
    """Return the number of steps if every source has as many, all evenly spaced, and otherwise 0."""
    return int(steps.counts[0]) if (steps.flush < 0).all() and (steps.counts == steps.counts[0]).all() else 0


def later_steps(readers: Sequence[ColumnReader], strides: Sequence[int], cover: bool, continuous: bool) -> list[Steps]:
    """Return the steps on each axis after the first, along which the columns that have it must be equally long."""
    patched = [(reader, reader.extents()) for reader in readers if isinstance(reader, DenseReader) and reader.patch]
    steps = []
    for axis, stride in enumerate(strides):
        having = [(reader, extents[:, axis]) for reader, extents in patched if axis < len(reader.patch)]
        main, sizes = having[0]
        used = np.flatnonzero(main.index.rows)
        for reader, own in having[1:]:
            if len(unlike := used[own[used] != sizes[used]]):
                source = unlike[0]
                raise DataError(
                    f"Patches run over axis {axis + 1}, where {main.index.where(source)} has {sizes[source]:,} values "
                    f"but {reader.index.where(source)} has {own[source]:,}. If they differ on purpose, give one a "
                    "shorter window of its own, such as Column(window=1)."
                )
        if continuous and len(unlike := used[sizes[used] != sizes[used[:1]]]):
            raise DataError(
                f"{main.index.where(used[0])} and {main.index.where(unlike[0])} differ in size on axis {axis + 1}, so "
                "patches can't be continuous across them."
            )
        fitting = [reader.patch[axis] for reader, _ in having if reader.pad is None]
        padded = [reader.patch[axis] for reader, _ in having if reader.pad is not None]
        steps.append(Steps.of(sizes, fitting, padded, stride, cover))
    return steps


class Numbering(NamedTuple):
    """A numbering says which rows begin samples, and how each of them is divided into patches."""

    rows: RowSelection
    patches: Patches | None = None
    lost: int = 0
    """How many more windows there would be, before any filter, if they could cross from one source into the next."""
    short: int = 0
    """How many sources have rows, but too few for a window."""


def number_samples(
    index: HDF5Index,
    readers: Sequence[ColumnReader],
    stride: int | tuple[int, ...],
    cover: bool,
    series: Series | None,
    kept_rows: Callable[[int], Array] | None,
) -> Numbering:
    """Number the samples of these readers. With a `series`, windows cross from one source into the next."""
    axes, lengths = 1 + max(len(reader.patch) for reader in readers), index.lengths
    strides = stride if isinstance(stride, tuple) else (stride,) * axes
    if len(strides) != axes:
        raise ValueError(f"stride has {len(strides)} axes, but the window has {axes}.")
    later = later_steps(readers, strides[1:], cover, series is not None)
    apart, joined = (row_steps(sizes, readers, strides[0], cover) for sizes in (lengths, lengths.sum(keepdims=True)))
    used, per_row = lengths > 0, np.prod([np.ones_like(lengths), *(axis.totals for axis in later)], axis=0)
    is_short = used & (per_row * (apart if series is None else joined).totals == 0)
    if not used.any():
        raise DataError(f"There are no samples, since no source has any rows. The first is {index.sources[0]}.")
    if later or cover or is_short[used].all():
        lost_sources = [one for one in np.flatnonzero(is_short).tolist() if kept_rows is None or kept_rows(one).any()]
        if lost_sources:
            raise _too_small(index, readers, lost_sources, series)
    lost = 0
    if series is None:
        rows = select(apart, readers, kept_rows)
        if any(reader.window for reader in readers) and len(np.unique(per_row[used])) == 1:
            lost = max(0, int(joined.totals[0] - apart.totals.sum())) * int(per_row[used][0])
    else:

        def all_kept(_: int) -> Array:
            assert kept_rows is not None
            return np.concatenate([kept_rows(source) for source in np.flatnonzero(used).tolist()])

        rows = by_source(select(joined, readers, kept_rows and all_kept), series)
    if not rows.length:
        what = "no row" if all(reader.window is None for reader in readers) else "no window all of whose rows it keeps"
        raise DataError(
            f"There are no samples, since where= leaves {what} in {index.sources[0]} or any other source. Check the "
            "condition against the decoded values, which dataset.column() shows."
        )
    return Numbering(rows, Patches(rows, later) if later else None, lost, int(is_short.sum()))


def _too_small(
    index: HDF5Index, readers: Sequence[ColumnReader], sources: list[int], series: Series | None
) -> DataError:
    source = sources[0]
    size = [index.lengths.item(source) if series is None else series.length]
    needed = []
    patched = [reader for reader in readers if isinstance(reader, DenseReader) and reader.patch]
    if patched:
        size += max(patched, key=lambda reader: len(reader.patch)).extents()[source].tolist()
    windows = [(reader.window, *reader.patch) for reader in readers if reader.window and reader.pad is None]
    for axis in range(len(size)):
        ends = [0, *(end for window in windows if axis < len(window) for end in (window[axis][0], window[axis][-1]))]
        needed.append(max(ends) - min(ends) + 1)
    return DataError(
        f"{len(sources):,} of {len(index.sources):,} sources would give no sample: {index.sources[source]} has the "
        f"size {size}, and the window needs {needed}. Choose a smaller window, give the keys Column(pad=...), or leave "
        "such sources out."
    )
