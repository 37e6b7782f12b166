"""Which rows begin a sample, given windows, a stride and a filter."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.hdf5.samples.fields import Field
from torchdata_ext.hdf5.samples.rows import Series


class Selection:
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


def row_steps(lengths: Array, fields: Sequence[Field], stride: int, cover: bool) -> Steps:
    """Return the rows at which every window fits or is padded."""
    fitting = [field.window for field in fields if field.window and field.pad is None]
    padded = [field.window for field in fields if field.window and field.pad is not None]
    return Steps.of(lengths, fitting, padded, stride, cover)


def select(steps: Steps, fields: Sequence[Field], kept_rows: Callable[[int], Array] | None) -> Selection:
    """Select the steps whose windows hold only rows that `kept_rows(source)` keeps."""
    first, stride, counts, flush = steps
    flushed = np.flatnonzero(flush >= 0)
    if kept_rows is None:
        runs = [np.stack([np.arange(len(counts)), np.full(len(counts), first), counts])]
        runs.append(np.stack([flushed, flush[flushed], np.ones_like(flushed)]))
    else:
        windows = {range(1), *(field.window for field in fields if field.window)}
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
    return Selection(sources, firsts, counts, stride)


def by_source(whole: Selection, series: Series) -> Selection:
    """Turn a selection from a series, as if it were one source, into one from the sources themselves."""
    borders = whole.first_at_or_after(np.zeros_like(series.starts), series.starts)
    cuts = np.unique(np.concatenate([np.cumsum(whole.counts) - whole.counts, borders]))
    cuts = cuts[cuts < whole.length]
    return Selection(*series.locate(whole.locate(cuts)[1]), np.diff(cuts, append=whole.length), whole.stride)


def _whole(kept: Array, starts: Array, windows: set[range]) -> Array:
    """Return whether every row of the windows at each start is kept. Padding counts as kept."""
    dropped_before = np.concatenate([[0], np.cumsum(~kept)])
    whole = np.ones(len(starts), bool)
    for window in windows:
        spans = [(window.start, window.stop)] if window.step == 1 else [(row, row + 1) for row in window]
        for low, high in spans:
            whole &= dropped_before.take(starts + low, mode="clip") == dropped_before.take(starts + high, mode="clip")
    return whole
