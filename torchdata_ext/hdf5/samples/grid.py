"""Numbering a dataset's samples, and finding where the sample of each index lies.

Every sample is a patch on a grid. On the first axis the grid has the selected rows, and a single
row or a window is a patch with no further axis. It is all arithmetic, so any number of samples
takes no memory.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.readers.base import ColumnReader, Series
from torchdata_ext.hdf5.readers.dense import DenseReader
from torchdata_ext.hdf5.scan.column_index import HDF5Index


class RowSelection:
    """A selection numbers the samples, as runs of them whose rows are `stride` apart in one source.

    Run k has `counts[k]` samples, from row `firsts[k]` of `sources[k]`. Without a filter, each
    source is one run.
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

    def run_at(self, index: int) -> tuple[int, int, int, int]:
        """Return the start, stop, row at index 0 and source of the run that has this sample."""
        run = bisect.bisect(self._ends.data, index)  # NumPy takes longer to start a search.
        stop = self._ends.item(run)
        return stop - self.counts.item(run), stop, self._bases.item(run), self.sources.item(run)

    def runs(self) -> Array:
        """Return three rows: each run's end, the row that it gives index 0, and its source."""
        return np.stack([self._ends, self._bases, self.sources])

    def first_at_or_after(self, sources: Array, rows: Array) -> Array:
        """Invert `locate`, rounding up to the next sample."""
        if not len(self.counts):
            return np.zeros(len(rows), np.int64)
        scale = int(max(rows.max(initial=0), self.firsts.max())) + 1
        starts = self.sources * scale + self.firsts  # One number that sorts by source and row.
        runs = starts.searchsorted(sources * scale + rows, "right") - 1
        inside = np.minimum(-((self._bases[runs] - rows) // self.stride), self._ends[runs])
        found = np.where(self.sources[runs] == sources, inside, self._ends[runs])
        return np.where(runs < 0, 0, found)


class Steps(NamedTuple):
    """Steps are the places on one axis at which windows begin, in each source.

    There are `counts` of them, `stride` apart from `first` on, and then one more at `flush`,
    unless that is -1.
    """

    first: int
    stride: int
    counts: Array
    flush: Array

    @classmethod
    def of(
        cls,
        sizes: Array,
        fitting: list[range],
        padded: list[range],
        stride: int,
        cover: bool,
    ) -> "Steps":
        """Return the steps at which the `fitting` windows lie inside axes of these sizes."""
        first = max([0, *(-window[0] for window in fitting)])
        reach = max([0, *(window[-1] for window in fitting)])
        counts = np.maximum(-((first - sizes + reach) // stride), 0)
        flush = sizes - 1 - max([0, *(window[-1] for window in fitting or padded)])
        leaves_rest = cover & (counts > 0) & (flush > first + (counts - 1) * stride)
        return cls(first, stride, counts, np.where(leaves_rest, flush, -1))

    @property
    def totals(self) -> Array:
        return self.counts + (self.flush >= 0)

    def common_count(self) -> int:
        """Return the number of steps if every source has as many, all evenly spaced, and else 0."""
        is_regular = (self.flush < 0).all() and (self.counts == self.counts[0]).all()
        return int(self.counts[0]) if is_regular else 0

    def at(self, sources: Array | int, numbers: Array) -> Array:
        """Return the places of the steps with these numbers."""
        regular = self.first + numbers * self.stride
        return np.where(numbers < self.counts[sources], regular, self.flush[sources])


def _row_steps(lengths: Array, readers: Sequence[ColumnReader], stride: int, cover: bool) -> Steps:
    """Return the rows at which every window fits or is padded."""
    fitting = [reader.window for reader in readers if reader.window and reader.pad is None]
    padded = [reader.window for reader in readers if reader.window and reader.pad is not None]
    return Steps.of(lengths, fitting, padded, stride, cover)


def _select(
    steps: Steps,
    readers: Sequence[ColumnReader],
    kept_rows: Callable[[int], Array] | None,
) -> RowSelection:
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
            begins, ends = edges[::2], edges[1::2]
            runs.append(np.stack([np.full(len(begins), source), starts[begins], ends - begins]))
            if whole[count:].any():  # The window that is flush with the end.
                runs.append(np.array([[source], [starts[-1]], [1]]))
    table = np.concatenate(runs, axis=1)
    if len(flushed):
        table = table[:, np.argsort(table[0], kind="stable")]
    sources, firsts, counts = table
    return RowSelection(sources, firsts, counts, stride)


def _by_source(whole: RowSelection, series: Series) -> RowSelection:
    """Turn a selection from a series, as if that were one source, into one from its sources."""
    borders = whole.first_at_or_after(np.zeros_like(series.starts), series.starts)
    cuts = np.unique(np.concatenate([np.cumsum(whole.counts) - whole.counts, borders]))
    cuts = cuts[cuts < whole.length]
    sources, firsts = series.locate(whole.locate(cuts)[1])
    return RowSelection(sources, firsts, np.diff(cuts, append=whole.length), whole.stride)


def _whole(kept: Array, starts: Array, windows: set[range]) -> Array:
    """Return whether every row of the windows at each start is kept. Padding counts as kept."""
    dropped_before = np.concatenate([[0], np.cumsum(~kept)])
    whole = np.ones(len(starts), bool)
    for window in windows:
        spans = [(window.start, window.stop)]
        if window.step != 1:
            spans = [(row, row + 1) for row in window]
        for low, high in spans:
            dropped = dropped_before.take(starts + low, mode="clip")
            whole &= dropped == dropped_before.take(starts + high, mode="clip")
    return whole


class SampleGrid:
    """A grid numbers samples in C order: by selected row, and then by step on each later axis.

    Args:
        steps: Where patches begin on each axis after the first. Rows and windows have none.
    """

    lost_windows = 0
    """How many more windows there would be, before any filter, if they could cross sources."""
    short_sources = 0
    """How many sources have rows, but too few for a window."""

    def __init__(self, rows: RowSelection, steps: Sequence[Steps] = ()) -> None:
        self.rows, self.steps, self.length = rows, steps, rows.length
        if not steps:
            return
        self._totals = [axis.totals for axis in steps]
        self._common_counts = [axis.common_count() for axis in steps]
        self.per_row = np.prod(self._totals, axis=0)
        """How many patches begin in one row of each source."""
        sizes = rows.counts * self.per_row[rows.sources]
        self._ends, self.length = np.cumsum(sizes), int(sizes.sum())
        self._starts = self._ends - sizes

    @classmethod
    def joined(cls, grids: Sequence["SampleGrid"], source_counts: Sequence[int]) -> "SampleGrid":
        """Put grids of one stride and no later axes end to end, each over so many sources."""
        runs, before = [], 0
        for grid, count in zip(grids, source_counts, strict=True):
            runs.append([grid.rows.sources + before, grid.rows.firsts, grid.rows.counts])
            before += count
        sources, firsts, counts = np.concatenate(runs, axis=1)
        return cls(RowSelection(sources, firsts, counts, grids[0].rows.stride))

    def locate(self, indices: Array) -> tuple[Array, Array, Array | None]:
        """Return each sample's source, its first row, and where it begins on any later axes."""
        if not self.steps:
            sources, rows = self.rows.locate(indices)
            return sources, rows, None
        runs = self._ends.searchsorted(indices, "right")
        sources, rest = self.rows.sources[runs], indices - self._starts[runs]
        corners = np.empty((len(indices), len(self.steps)), np.int64)
        for axis in reversed(range(len(self.steps))):
            steps, count = self.steps[axis], self._common_counts[axis]
            if count:
                rest, numbers = np.divmod(rest, count)
                if steps.first or steps.stride > 1:
                    numbers = steps.first + numbers * steps.stride
                corners[:, axis] = numbers
            else:
                rest, numbers = np.divmod(rest, self._totals[axis][sources])
                corners[:, axis] = steps.at(sources, numbers)
        return sources, self.rows.firsts[runs] + rest * self.rows.stride, corners


def _patched(readers: Sequence[ColumnReader]) -> list[DenseReader]:
    return [reader for reader in readers if isinstance(reader, DenseReader) and reader.patch]


def _later_steps(
    readers: Sequence[ColumnReader],
    strides: Sequence[int],
    cover: bool,
    continuous: bool,
) -> list[Steps]:
    """Return the steps on each later axis, on which the columns that have it must be as long."""
    patched = [(reader, reader.extents()) for reader in _patched(readers)]
    steps = []
    for axis, stride in enumerate(strides):
        having = [(one, extents[:, axis]) for one, extents in patched if axis < len(one.patch)]
        main, sizes = having[0]
        used = np.flatnonzero(main.index.rows)
        for reader, own in having[1:]:
            unlike = used[own[used] != sizes[used]]
            if len(unlike):
                source = unlike[0]
                raise DataError(
                    f"Patches run over axis {axis + 1}, where {main.index.where(source)} has "
                    f"{sizes[source]:,} values but {reader.index.where(source)} has "
                    f"{own[source]:,}. If they differ on purpose, give one a shorter window of its "
                    "own, such as Column(window=1)."
                )
        unlike = used[sizes[used] != sizes[used[:1]]]
        if continuous and len(unlike):
            raise DataError(
                f"{main.index.where(used[0])} and {main.index.where(unlike[0])} differ in size on "
                f"axis {axis + 1}, so patches can't be continuous across them."
            )
        fitting = [reader.patch[axis] for reader, _ in having if reader.pad is None]
        padded = [reader.patch[axis] for reader, _ in having if reader.pad is not None]
        steps.append(Steps.of(sizes, fitting, padded, stride, cover))
    return steps


def number_samples(
    index: HDF5Index,
    readers: Sequence[ColumnReader],
    stride: int | tuple[int, ...],
    cover: bool,
    series: Series | None,
    kept_rows: Callable[[int], Array] | None,
) -> SampleGrid:
    """Return the grid for these keys. With a `series`, windows cross the sources' borders."""
    axes = 1 + max(len(reader.patch) for reader in readers)
    lengths = index.lengths
    strides = stride if isinstance(stride, tuple) else (stride,) * axes
    if len(strides) != axes:
        raise ValueError(f"stride has {len(strides)} axes, but the window has {axes}.")
    later = _later_steps(readers, strides[1:], cover, series is not None)
    apart = _row_steps(lengths, readers, strides[0], cover)
    joined = _row_steps(lengths.sum(keepdims=True), readers, strides[0], cover)

    has_rows, per_row = lengths > 0, np.ones_like(lengths)
    if not has_rows.any():
        raise DataError(
            f"There are no samples, since no source has any rows. The first is {index.sources[0]}.",
        )
    for axis in later:
        per_row = per_row * axis.totals
    row_counts = apart.totals if series is None else joined.totals
    is_short = has_rows & (per_row * row_counts == 0)
    if later or cover or is_short[has_rows].all():
        short = np.flatnonzero(is_short).tolist()
        if kept_rows is not None:
            short = [source for source in short if kept_rows(source).any()]
        if short:
            raise _too_small(index, readers, short, series)

    if series is None:
        rows = _select(apart, readers, kept_rows)
    else:
        rows = _by_source(_select(joined, readers, _end_to_end(kept_rows, has_rows)), series)
    has_windows = any(reader.window for reader in readers)
    if not rows.length:
        what = "no window all of whose rows it keeps" if has_windows else "no row"
        raise DataError(
            f"There are no samples, since where= leaves {what} in {index.sources[0]} or any other "
            "source. Check the condition against the decoded values, which dataset.column() shows.",
        )

    grid = SampleGrid(rows, later)
    grid.short_sources = int(is_short.sum())
    if series is None and has_windows and len(np.unique(per_row[has_rows])) == 1:
        lost_rows = max(0, int(joined.totals[0] - apart.totals.sum()))
        grid.lost_windows = lost_rows * int(per_row[has_rows][0])
    return grid


def _end_to_end(
    kept_rows: Callable[[int], Array] | None,
    has_rows: Array,
) -> Callable[[int], Array] | None:
    """Turn a filter of each source into one of the whole series, as if that were one source."""
    if kept_rows is None:
        return None
    sources = np.flatnonzero(has_rows).tolist()
    return lambda _: np.concatenate([kept_rows(source) for source in sources])


def _too_small(
    index: HDF5Index, readers: Sequence[ColumnReader], sources: list[int], series: Series | None
) -> DataError:
    source = sources[0]
    size = [index.lengths.item(source) if series is None else series.length]
    needed = []
    patched = _patched(readers)
    if patched:
        size += max(patched, key=lambda reader: len(reader.patch)).extents()[source].tolist()
    windows = [(one.window, *one.patch) for one in readers if one.window and one.pad is None]
    for axis in range(len(size)):
        spans = [range(1), *(window[axis] for window in windows if axis < len(window))]
        needed.append(max(span[-1] for span in spans) - min(span[0] for span in spans) + 1)
    return DataError(
        f"{len(sources):,} of {len(index.sources):,} sources would give no sample: "
        f"{index.sources[source]} has the size {size}, and the window needs {needed}. Choose a "
        "smaller window, give the keys Column(pad=...), or leave such sources out."
    )
