"""Numbering a dataset's samples, and finding where the sample of each index lies.

Every sample is a patch on a grid. On the first axis the grid has the selected rows, and a single
row or a window is a patch with no further axis. It is all arithmetic, so any number of samples
takes no memory.
"""

import functools
from collections.abc import Sequence

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.errors import DataError, Mismatch
from torchdata_ext.hdf5.readers.base import ColumnReader
from torchdata_ext.hdf5.readers.dense import DenseReader
from torchdata_ext.hdf5.readers.series import Episodes, Series
from torchdata_ext.hdf5.samples.selection import (
    RowMask,
    RowRules,
    RowSelection,
    Steps,
    row_steps,
    select_rows,
)
from torchdata_ext.hdf5.scan.column_index import HDF5Index


class SampleGrid:
    """A grid numbers samples in C order: by selected row, and then by step on each later axis.

    Args:
        steps: Where patches begin on each axis after the first. Rows and windows have none.
    """

    lost_windows = 0
    """How many more windows there would be, before any filter, if they could cross sources."""
    short_sources = 0
    """How many sources have rows, but too few for a window."""
    short_episodes = 0
    """How many episodes have too few."""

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
            _check_dimension(main, reader, axis)
            _check_dimension(reader, main, axis)
            unlike = used[own[used] != sizes[used]]
            if len(unlike):
                source = unlike[0]
                raise DataError(
                    f"Patches run over axis {axis + 1}, where {main.index.where(source)} has "
                    f"{sizes[source]:,} values but {reader.index.where(source)} has "
                    f"{own[source]:,}. Name the axes of each with Column(axis=(...)), or if they "
                    "differ on purpose, give one a shorter window of its own, such as "
                    "Column(window=1)."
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


def _check_dimension(main: DenseReader, other: DenseReader, axis: int) -> None:
    """Refuse patches that run along one dimension in `main`, and across it in the other."""
    theirs = other.dimensions()
    for name, place in main.dimensions().items():
        is_across = name in theirs and theirs[name] != other.window_axes[axis + 1]
        if is_across and place == main.window_axes[axis + 1]:
            raise Mismatch(
                f"Axis {axis + 1} of the window runs along {name!r} in {main.index.where(0)}, but "
                f"{other.index.where(0)} has {name!r} on another axis. Name the axes of each with "
                "Column(axis=(...))."
            )


def number_samples(
    index: HDF5Index,
    readers: Sequence[ColumnReader],
    stride: int | tuple[int, ...],
    cover: bool,
    rules: RowRules,
) -> SampleGrid:
    """Return the grid for these columns."""
    axes = 1 + max(len(reader.patch) for reader in readers)
    lengths, series, episodes = index.lengths, rules.series, rules.episodes
    strides = stride if isinstance(stride, tuple) else (stride,) * axes
    if len(strides) != axes:
        raise ValueError(f"stride has {len(strides)} axes, but the window has {axes}.")
    later = _later_steps(readers, strides[1:], cover, series is not None)
    apart = row_steps(lengths, readers, strides[0], cover)
    joined = row_steps(lengths.sum(keepdims=True), readers, strides[0], cover)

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
        if rules.where is not None:
            short = [source for source in short if rules.where(source).any()]
        if short:
            raise _too_small(index, readers, short, series)

    steps = row_steps(rules.stretches(lengths), readers, strides[0], cover)
    if episodes is not None and (cover or not steps.counts.any()):
        _check_episodes(index, episodes, np.flatnonzero(steps.counts == 0), rules.where)
    rows = select_rows(steps, readers, lengths, rules)
    has_windows = any(reader.window for reader in readers)
    if not rows.length:
        raise _nothing_left(index, rules, has_windows)

    grid = SampleGrid(rows, later)
    grid.short_sources = int(is_short.sum())
    if episodes is not None:
        grid.short_episodes = int((steps.counts == 0).sum())
    elif series is None and has_windows and len(np.unique(per_row[has_rows])) == 1:
        lost_rows = max(0, int(joined.totals[0] - apart.totals.sum()))
        grid.lost_windows = lost_rows * int(per_row[has_rows][0])
    return grid


def _check_episodes(
    index: HDF5Index, episodes: Episodes, short: Array, where: RowMask | None
) -> None:
    """Raise `DataError` for the first of these short episodes that has a row which is kept."""
    kept = None if where is None else functools.lru_cache(1)(where)
    sources, firsts = episodes.series.locate(episodes.edges[short])
    for source, first, size in zip(sources.tolist(), firsts, episodes.sizes[short], strict=True):
        if kept is None or kept(source)[first : first + size].any():
            raise DataError(
                f"{len(short):,} of {len(episodes.sizes):,} episodes would give no sample: the one "
                f"at row {first:,} of {index.sources[source]} has {counted(size, 'row')}, which is "
                "too few for the window. Check that episodes= is true only at an episode's last "
                "row, choose a smaller window, or give the keys Column(pad=...)."
            )


def _nothing_left(index: HDF5Index, rules: RowRules, has_windows: bool) -> DataError:
    if rules.starts is None:
        what = "no window all of whose rows it keeps" if has_windows else "no row"
        cause = f"where= leaves {what}"
    elif rules.where is None:
        cause = "starts= takes no row at which one could start"
    else:
        cause = "where= and starts= together leave none"
    return DataError(
        f"There are no samples, since {cause} in {index.sources[0]} or any other source. Check the "
        "condition against the decoded values, which dataset.column() shows.",
    )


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
