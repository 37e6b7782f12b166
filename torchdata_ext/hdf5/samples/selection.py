"""The rows at which samples begin, after windows, strides, episodes and the user's filters."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.hdf5.readers.base import ColumnReader
from torchdata_ext.hdf5.readers.series import Episodes, Series, stand_ins

RowMask = Callable[[int], Array]
"""Returns a bool for each row of that source."""


class RowRules(NamedTuple):
    """These rules say which rows a sample may hold, and at which it may start."""

    series: Series | None
    episodes: Episodes | None
    where: RowMask | None
    starts: RowMask | None

    def stretches(self, lengths: Array) -> Array:
        """Return the sizes of the stretches of rows that windows stay within."""
        if self.episodes is not None:
            return self.episodes.sizes
        return lengths if self.series is None else lengths.sum(keepdims=True)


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

    def rows_in(self, source: int) -> Array:
        """Return the rows of all the samples in a source that has some."""
        first, stop = self.sources.searchsorted([source, source + 1])
        indices = np.arange(self._ends[first] - self.counts[first], self._ends[stop - 1])
        return np.repeat(self._bases[first:stop], self.counts[first:stop]) + indices * self.stride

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


def row_steps(lengths: Array, readers: Sequence[ColumnReader], stride: int, cover: bool) -> Steps:
    """Return the rows at which every window fits or is padded."""
    fitting = [reader.window for reader in readers if reader.window and reader.pad is None]
    padded = [reader.window for reader in readers if reader.window and reader.pad is not None]
    return Steps.of(lengths, fitting, padded, stride, cover)


def select_rows(
    steps: Steps, readers: Sequence[ColumnReader], lengths: Array, rules: RowRules
) -> RowSelection:
    """Select the samples that the filters keep, of those at these steps in each stretch."""
    series, episodes = rules.series, rules.episodes
    sources, firsts, counts = _runs_of(steps)
    # A series is taken as one source, until the end.
    if episodes is not None:
        has_samples = counts > 0
        firsts, counts = (firsts + episodes.edges[sources])[has_samples], counts[has_samples]
        sources = np.zeros_like(firsts)
        if series is None:
            sources, firsts = episodes.series.locate(firsts)
    rows = RowSelection(sources, firsts, counts, steps.stride)
    if series is not None:
        where, starts = _end_to_end(rules.where, lengths), _end_to_end(rules.starts, lengths)
        rules = rules._replace(where=where, starts=starts)
    if rules.where is not None or rules.starts is not None:
        rows = _filtered(rows, readers, rules)
    return rows if series is None else _by_source(rows, series)


def _runs_of(steps: Steps) -> Array:
    """Return three rows, with the stretch, first row and count of each run of even steps."""
    first, _, counts, flush = steps
    table = np.stack([np.arange(len(counts)), np.full(len(counts), first), counts])
    flushed = np.flatnonzero(flush >= 0)
    if not len(flushed):
        return table
    table = np.hstack([table, np.stack([flushed, flush[flushed], np.ones_like(flushed)])])
    return table[:, np.argsort(table[0], kind="stable")]


def _end_to_end(mask: RowMask | None, lengths: Array) -> RowMask | None:
    """Turn a filter of each source into one of the whole series, as if that were one source."""
    if mask is None:
        return None
    sources = np.flatnonzero(lengths).tolist()
    return lambda _: np.concatenate([mask(source) for source in sources])


def _filtered(rows: RowSelection, readers: Sequence[ColumnReader], rules: RowRules) -> RowSelection:
    """Keep the samples that `starts` takes, and all of whose rows `where` does."""
    runs = [np.zeros((3, 0), np.int64)]
    for source in progress(
        np.unique(rows.sources[rows.counts > 0]).tolist(), "Filtering", "source"
    ):
        starts = rows.rows_in(source)
        if rules.where is not None:
            kept = rules.where(source)
            stretches: tuple[Array | int, Array | int] = 0, len(kept)
            if rules.episodes is not None:
                stretches = rules.episodes.around(source, starts)
            starts = starts[_whole(kept, starts, readers, *stretches)]
        if rules.starts is not None:
            starts = starts[rules.starts(source)[starts]]
        begins = np.flatnonzero(np.diff(starts, prepend=starts[:1]) != rows.stride)
        counts = np.diff(begins, append=len(starts))
        runs.append(np.stack([np.full(len(begins), source), starts[begins], counts]))
    sources, firsts, counts = np.concatenate(runs, axis=1)
    return RowSelection(sources, firsts, counts, rows.stride)


def _whole(
    kept: Array,
    starts: Array,
    readers: Sequence[ColumnReader],
    first: Array | int,
    stop: Array | int,
) -> Array:
    """Return whether every row of the windows at each start is kept.

    Rows before `first` and from `stop` on are padding. That counts as kept, unless it repeats a
    row that isn't.
    """
    dropped_before = np.concatenate([[0], np.cumsum(~kept)])
    whole = kept[starts]
    for window in {reader.window for reader in readers if reader.window}:
        spans = [(window.start, window.stop)]
        if window.step != 1:
            spans = [(row, row + 1) for row in window]
        for low, high in spans:
            dropped = dropped_before[np.clip(starts + low, first, stop)]
            whole &= dropped == dropped_before[np.clip(starts + high, first, stop)]
    padded = {(one.window, one.pad) for one in readers if one.window and isinstance(one.pad, str)}
    for window, pad in padded:
        outer = np.flatnonzero((starts + window[0] < first) | (starts + window[-1] >= stop))
        low_ends, high_ends = (np.broadcast_to(end, starts.shape)[outer] for end in (first, stop))
        for row in window if pad == "reflect" else (window[0], window[-1]):
            whole[outer] &= kept[stand_ins(starts[outer] + row, low_ends, high_ends, pad)]
    return whole


def _by_source(whole: RowSelection, series: Series) -> RowSelection:
    """Turn a selection from a series, as if that were one source, into one from its sources."""
    borders = whole.first_at_or_after(np.zeros_like(series.starts), series.starts)
    cuts = np.unique(np.concatenate([np.cumsum(whole.counts) - whole.counts, borders]))
    cuts = cuts[cuts < whole.length]
    sources, firsts = series.locate(whole.locate(cuts)[1])
    return RowSelection(sources, firsts, np.diff(cuts, append=whole.length), whole.stride)
