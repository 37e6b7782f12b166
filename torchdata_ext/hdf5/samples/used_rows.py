"""The stored rows that some samples use, each once, and reading them in the order of the chunks."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchdata_ext.compose.regions import Picks
from torchdata_ext.compose.statistics import PIECE_VALUES, ReadPieces, RowPiece, pieces_of
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.readers.base import ColumnReader, RowReader
from torchdata_ext.hdf5.readers.dense import DenseReader
from torchdata_ext.hdf5.readers.series import Series
from torchdata_ext.hdf5.readers.stacked import StackedReader
from torchdata_ext.hdf5.samples.sample_reader import SampleReader

_AT_A_TIME = 1 << 18  # Samples or rows, to bound the index arrays.
_OF_UNKNOWN_SIZE = 64  # Rows to read at a time.


class _RowSet(NamedTuple):
    """A set of rows is held as rising runs that don't touch."""

    starts: Array
    stops: Array

    @classmethod
    def of(cls, starts: Array, stops: Array) -> "_RowSet":
        """Return the union of any runs."""
        order = np.flatnonzero(starts < stops)
        order = order[starts[order].argsort(kind="stable")]
        starts, stops = starts[order], np.maximum.accumulate(stops[order])
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        return cls(np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:]))

    def within(self, start: int, stop: int) -> "_RowSet":
        """Return those in this range."""
        runs = slice(self.stops.searchsorted(start, "right"), self.starts.searchsorted(stop))
        return _RowSet(np.maximum(self.starts[runs], start), np.minimum(self.stops[runs], stop))

    def rows(self) -> Array:
        counts = self.stops - self.starts
        return np.repeat(self.stops - np.cumsum(counts), counts) + np.arange(counts.sum())

    def in_blocks(self, size: int) -> Iterator["_RowSet"]:
        """Yield the rows from each multiple of `size` up to the next, where there are any."""
        blocks = _RowSet.of(self.starts // size, (self.stops - 1) // size + 1)
        for block in blocks.rows().tolist():
            yield self.within(block * size, (block + 1) * size)


class UsedRows(NamedTuple):
    """This plans the reads for one key's statistics. It is equal for all subsets of a dataset."""

    sample_reader: SampleReader
    reader: ColumnReader

    def reads(self, samples: Array | None) -> list[ReadPieces]:
        """Return calls that together read each row of these samples, or of all, once."""
        key = self.reader
        members = key.readers if isinstance(key, StackedReader) else [key]
        lengths = self.sample_reader.index.lengths
        series = Series(lengths)
        used = self._used(members[0], samples, series)
        reads: list[ReadPieces] = []
        for source, start in enumerate(series.starts.tolist()):
            starts, stops = used.within(start, start + lengths.item(source))
            if not len(starts):
                continue
            for number, member in enumerate(members):
                for read in _reads_in(member, source, _RowSet(starts - start, stops - start)):
                    reads.append(functools.partial(self._checked, source, number, read))
        return reads

    def _used(self, reader: ColumnReader, samples: Array | None, series: Series) -> _RowSet:
        """Return the main rows in the samples' windows, numbered through all sources."""
        window, found = reader.window or range(1), [_RowSet(*np.zeros((2, 0), np.int64))]
        spans = [(window.start, window.stop)]
        if window.step > 1:
            spans = [(row, row + 1) for row in window]
        for sources, rows in self._origins(samples):
            before, here = series.starts[sources], found[0]
            start, stop = 0, series.length
            if isinstance(reader, RowReader):
                first, last = reader.stretches(sources, rows)
                start, stop = before + np.ravel(first), before + np.ravel(last)
            for low, high in spans:
                starts = np.append(here.starts, np.maximum(before + rows + low, start))
                stops = np.append(here.stops, np.minimum(before + rows + high, stop))
                here = _RowSet.of(starts, stops)
            found.append(here)
        return _RowSet.of(*map(np.concatenate, zip(*found, strict=True)))

    def _origins(self, samples: Array | None) -> Iterator[tuple[Array, Array]]:
        """Yield the sources and rows at which samples begin."""
        grid = self.sample_reader.grid
        if samples is None:  # By rows, since each may have millions of patches.
            for start in range(0, grid.rows.length, _AT_A_TIME):
                yield grid.rows.locate(np.arange(start, min(start + _AT_A_TIME, grid.rows.length)))
        else:
            for start in range(0, len(samples), _AT_A_TIME):
                yield grid.locate(samples[start : start + _AT_A_TIME])[:2]

    def _checked(self, source: int, member: int, read: ReadPieces) -> list[RowPiece]:
        self.sample_reader.index.files.note_batch()
        with self.sample_reader.checked(np.array([source])):
            pieces = list(read())
        if isinstance(self.reader, StackedReader):
            return [self.reader.placed(member, piece) for piece in pieces]
        return pieces


def _reads_in(reader: ColumnReader, source: int, used: _RowSet) -> Iterator[ReadPieces]:
    """Yield the reads of one dataset, for these main rows of a source."""
    if not isinstance(reader, RowReader):
        yield functools.partial(_read_whole, reader, source)
        return
    if reader.is_aligned:
        rows = used.rows()
        own = reader.own_rows(np.full(len(rows), source), rows)
        used = _RowSet.of(own, own + 1)
    if isinstance(reader, DenseReader) and not reader.dtype.hasobject:
        size, tiles = reader.tiling(source, PIECE_VALUES, _AT_A_TIME)
        for block in used.in_blocks(size):
            for picks in itertools.product(*tiles):
                yield functools.partial(_read_box, reader, source, block, picks)
        return
    size = _OF_UNKNOWN_SIZE
    if reader.is_stackable:
        row_values = reader.sample_bytes // reader.dtype.itemsize // len(reader.window or [0])
        size = min(max(PIECE_VALUES // max(row_values, 1), 1), _AT_A_TIME)
    for block in used.in_blocks(size):
        yield functools.partial(_read_rows, reader, source, block)


def _read_whole(reader: ColumnReader, source: int) -> Iterator[RowPiece]:
    return pieces_of(reader.read(np.array([source]), np.zeros(1, np.int64)))


def _read_rows(reader: RowReader, source: int, block: _RowSet) -> Iterator[RowPiece]:
    return pieces_of(reader.read_own(source, block.rows()))


def _read_box(reader: DenseReader, source: int, block: _RowSet, picks: Picks) -> list[RowPiece]:
    values = np.asarray(reader.read_own(source, block.rows(), picks))
    return [RowPiece(values, reader.row_shape(source), tuple(int(pick[0]) for pick in picks))]
