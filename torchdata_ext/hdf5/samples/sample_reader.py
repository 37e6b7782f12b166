"""The samples of a dataset as columns of arrays, before they take the form of tensors and dicts."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose import fetch
from torchdata_ext.compose.batch_dataset import OnSample, ignore_position
from torchdata_ext.compose.blocks import Blocks
from torchdata_ext.compose.indices import as_array, checked_indices, flat
from torchdata_ext.compose.regions import Picks
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, as_patch
from torchdata_ext.hdf5.convert.values import ColumnValues, to_numpy
from torchdata_ext.hdf5.readers.base import (
    ColumnReader,
    IdReader,
    MaskReader,
    OriginReader,
    RowOptions,
    RowReader,
)
from torchdata_ext.hdf5.readers.images import ImageReader, WholeImageReader
from torchdata_ext.hdf5.readers.kinds import reader_for
from torchdata_ext.hdf5.readers.ragged import RaggedReader
from torchdata_ext.hdf5.readers.series import Episodes, Series
from torchdata_ext.hdf5.samples.blocks import blocks_of
from torchdata_ext.hdf5.samples.gather import CompiledGather, LocatedBatch
from torchdata_ext.hdf5.samples.grid import SampleGrid, number_samples
from torchdata_ext.hdf5.samples.meaning import check_continuity
from torchdata_ext.hdf5.samples.options import (
    SampleOptions,
    files_by_source,
    has_patches,
    reach,
    readers_of_columns,
    readers_of_keys,
    settled,
)
from torchdata_ext.hdf5.samples.selection import RowRules
from torchdata_ext.hdf5.samples.where import RowConditions, RowValues
from torchdata_ext.hdf5.scan.column_index import HDF5Index, joined_index
from torchdata_ext.hdf5.scan.layout import Element

_PIECE = 1 << 18  # Samples to locate at a time.
_SMALL_READ = 128 * 1024  # Up to this many bytes, preparing a read takes longer than the read does.
_KEPT_RUNS = 1024


class RunPlan(NamedTuple):
    """A run plan holds what is the same for every slice or single sample of some keys."""

    readers: Sequence[ColumnReader]
    few: int
    """The most samples that make a small read."""
    has_plain: bool
    """Whether the compiled gather takes one of the keys."""


class _RowRun(NamedTuple):
    """This describes the samples from `start` up to `stop`, which are rows of one source."""

    start: int
    stop: int
    base: int
    """The row that index 0 would have."""
    stride: int
    source: int
    name: str
    files: list[int]


class SampleReader:
    """A sample reader gives a dataset's samples as columns of arrays, and vouches for the files.

    Args:
        keep: The user's conditions, or the grid itself if that is known.
        source_ids: What `Column.SOURCE` gives for each source, if not its position.
        episodes: Those that a known grid was made with.
    """

    def __init__(
        self,
        index: HDF5Index,
        options: SampleOptions,
        keep: RowConditions | SampleGrid,
        source_ids: Array | None = None,
        episodes: Episodes | None = None,
    ) -> None:
        self.index, self.sources = index, index.sources
        self.names = [key.name for key in options.keys]
        self._options, self._source_ids = options, source_ids
        self._series = series = Series(index.lengths) if options.continuous else None
        self._make_readers(episodes)
        self._files = files_by_source(self.column_readers)
        self._runs: dict[int, _RowRun] = {}
        """The runs that slices were read from, by their starts."""
        self._last_run = _RowRun(start=0, stop=0, base=0, stride=1, source=0, name="", files=[])
        self._lowest, self._highest = reach(self.column_readers)
        if series is not None and self._lowest < self._highest:
            for column_index in index.columns:
                check_continuity(column_index)
        self.grid = keep if isinstance(keep, SampleGrid) else self._number_samples(keep)
        self.length = self.grid.length
        self._settle()
        index.files.close_handles()

    def _make_readers(self, episodes: Episodes | None) -> None:
        index, options = self.index, self._options
        self._row_options = RowOptions(
            as_patch(options.window), index.lengths, options.cache_bytes, self._series, episodes
        )
        self.column_readers = readers_of_columns(
            index, options, self._row_options, self._source_ids
        )
        """One for each of the index's columns."""
        self.readers = readers_of_keys(index, options, self.column_readers)
        """One for each key."""

    def _number_samples(self, conditions: RowConditions) -> SampleGrid:
        index, options = self.index, self._options
        keys = list(zip(options.keys, self.readers, strict=True))
        columns = list(zip(options.columns, self.column_readers, strict=True))
        values = RowValues(index, keys, columns, self._whole_column, options.cache_bytes)
        where = starts = episodes = None
        if conditions.where is not None:
            where = functools.partial(values.mask, "where", conditions.where)
        if conditions.starts is not None:
            starts = functools.partial(values.mask, "starts", conditions.starts)
        if conditions.episodes is not None:
            sources = progress(range(len(self.sources)), "Finding episodes", "source")
            last_rows = [values.last_rows(conditions.episodes, source) for source in sources]
            episodes = Episodes.ending_at(last_rows, index.lengths, options.continuous)
            self._make_readers(episodes)  # It took readers to find where they have to pad.
        rules = RowRules(self._series, episodes, where, starts)
        return number_samples(index, self.column_readers, options.stride, options.cover, rules)

    def identity_reader(self, column: Column) -> ColumnReader:
        """Return the reader that `Column.SOURCE` or `Column.ROW` would have as a key."""
        if column == Column.ROW and has_patches(self._options):
            return OriginReader(1 + len(self.grid.steps))
        return IdReader(column == Column.ROW, self._source_ids)

    def _settle(self) -> None:
        """Work out all that follows from the readers."""
        self.outputs: list[tuple[str, ColumnReader]] = []
        """The name and reader of each value in a sample. A padded key is followed by its mask."""
        for name, reader in zip(self.names, self.readers, strict=True):
            self.outputs.append((name, reader))
            if reader.pad is not None:
                self.outputs.append((f"{name}_mask", MaskReader(reader)))
        self._to_read = [reader for _, reader in self.outputs]
        self._gather = CompiledGather(self._to_read, self.grid)
        self.run_plan = self.plan_runs(self._to_read)
        columns = list(map(settled, self._options.columns, self.column_readers))
        self._options = self._options._replace(columns=columns)
        vars(self).pop("_likeness", None)

    # A batch

    def read(
        self,
        indices: Any,
        on_sample: OnSample = ignore_position,
        readers: Sequence[ColumnReader] | None = None,
    ) -> list[ColumnValues]:
        """Return these samples' values from each of `readers`, by default those of `outputs`."""
        self.index.files.note_batch()
        indices = as_array(indices)
        batch = None if readers else self._gather.read(indices)
        if batch is None:
            batch = self._locate(flat(checked_indices(indices, self.length)))
        if len(indices) == 1:
            on_sample(0)
            fetch.mark(str(self.sources[batch.sources[0]]), "row", int(batch.rows[0]))
        try:
            return self._complete(batch, readers or self._to_read)
        except DataError:
            if len(indices) > 1 and on_sample is not ignore_position:
                # One by one, so that the report can name the sample.
                for position in range(len(indices)):
                    on_sample(position)
                    self.read(indices[position : position + 1], readers=readers)
            raise

    def _locate(self, indices: Array) -> LocatedBatch:
        sources, rows, corners = self.grid.locate(indices)
        return LocatedBatch(sources, rows, corners, done={}, files=None)

    def _complete(
        self,
        batch: LocatedBatch,
        readers: Sequence[ColumnReader],
        picks: Picks | None = None,
    ) -> list[ColumnValues]:
        """Read what is still to be read, and then check that the files stayed as they were."""
        sources, rows, corners, done, files = batch
        touched = sources
        if self._series is not None:
            touched = self._series.sources_between(sources, rows, self._lowest, self._highest)
        try:
            if picks is not None:
                return [reader.read_part(sources, rows, corners, picks) for reader in readers]
            found: list[ColumnValues] = []
            for reader in readers:
                if reader in done:
                    found.append(done[reader])
                else:
                    found.append(reader.read_samples(sources, rows, corners))
            return found
        finally:  # After an error too, since a changed file is then its true cause.
            if files is not None and len(self._files) == 1 and touched is sources:
                self.index.files.check(files)
            else:
                self._check(touched)

    def _check(self, sources: Array) -> None:
        """Raise `DataError` if a file of these sources has changed."""
        files = self.index.files
        if len(self._files) == 1:
            files.check(files.distinct(self._files[0][sources]))
        elif self._files:
            files.check(files.distinct(np.concatenate([each[sources] for each in self._files])))

    @contextlib.contextmanager
    def checked(self, sources: Array) -> Iterator[None]:
        """Raise `DataError` if a file of these sources changes before the block ends."""
        self._check(sources)
        try:
            yield
        finally:
            self._check(sources)

    def places(self, indices: Any) -> Iterator[tuple[int, int]]:
        """Return the source and row of each of these samples."""
        sources, rows, _ = self.grid.locate(checked_indices(indices, self.length))
        return zip(sources.tolist(), rows.tolist(), strict=True)

    # A slice or a single sample

    def plan_runs(self, readers: Sequence[ColumnReader]) -> RunPlan | None:
        """Return what `read_run` needs for these keys, or None if one is read only in batches."""
        if self.grid.steps or not all(reader.reads_runs for reader in readers if reader.index):
            return None
        few = _SMALL_READ // max(1, sum(reader.sample_bytes for reader in readers))
        return RunPlan(readers, few, has_plain=any(reader.bytes_in_files() for reader in readers))

    def read_run(self, plan: RunPlan, start: int, stop: int) -> list[ColumnValues] | None:
        """Return the values of one or more samples, or None unless they are neighbouring rows.

        This makes no index arrays, which would cost more than so small a read does.
        """
        run = self._last_run
        if not run.start <= start < run.stop:
            if not 0 <= start < self.length:
                return None
            run = self._last_run = self._run_at(start)
        _, end, base, stride, source, name, numbers = run
        readers, few, has_plain = plan
        files, count = self.index.files, stop - start
        row = base + start * stride
        if count == 1:
            fetch.mark(name, "row", row)
        elif stride > 1 or stop > end:
            return None
        if count > few or files.is_cold():
            if count > few and has_plain:  # A mapping is quicker for many bytes.
                return None
            files.note_batch()
        try:
            found = []
            for reader in readers:  # A comprehension would show in the time.
                found.append(reader.read_run(source, row, count))
            return found
        finally:
            files.check(numbers)

    def _run_at(self, index: int) -> _RowRun:
        """Return the run that has this sample. Describing one takes longer than reading a row."""
        start, stop, base, source = self.grid.rows.run_at(index)
        run = self._runs.get(start)
        if run is None:
            if len(self._runs) >= _KEPT_RUNS:
                self._runs.clear()
            files = [each.item(source) for each in self._files]
            name = str(self.sources[source])
            run = _RowRun(start, stop, base, self.grid.rows.stride, source, name, files)
            self._runs[start] = run
        return run

    # One key

    def read_column(
        self,
        reader: ColumnReader,
        indices: Array,
        picks: Picks | None = None,
    ) -> Array:
        """Return these samples' values of one key as one array, or only `picks` of each."""
        if picks is None:
            return to_numpy(self.read(indices, readers=[reader])[0])
        self.index.files.note_batch()
        return to_numpy(self._complete(self._locate(indices), [reader], picks)[0])

    def read_column_run(self, plan: RunPlan, start: int, stop: int) -> Array | None:
        """Return consecutive samples of one key as one array, or None if `read_run` declines."""
        found = self.read_run(plan, start, stop)
        return None if found is None else to_numpy(found[0])

    def _whole_column(self, reader: ColumnReader, source: int) -> Array:
        """Return all the rows of a column in one source, without windows."""
        length = self.index.lengths[source]
        with self.checked(np.array([source])):
            return to_numpy(reader.read(np.full(length, source), np.arange(length)))

    def lengths(self, reader: ColumnReader) -> Array:
        """Return the length of each sample's value of a ragged key."""
        out = np.empty(self.length, np.int64)
        reads_files = isinstance(reader, RaggedReader | ImageReader | WholeImageReader)
        for start in range(0, self.length, _PIECE):
            sources, rows, _ = self.grid.locate(np.arange(start, min(start + _PIECE, self.length)))
            with self.checked(sources) if reads_files else contextlib.nullcontext():
                out[start : start + _PIECE] = reader.lengths(sources, rows)
        return out

    # Chunks

    def _row_readers(self) -> list[RowReader]:
        return [one for one in self.column_readers if isinstance(one, RowReader) and one.all_stores]

    def list_chunks(self) -> None:
        """Find every chunk now, instead of when its source is first read."""
        for reader in self._row_readers():
            for stores in reader.all_stores:
                stores.list_chunks()

    def blocks(self) -> Blocks:
        """Return which samples need the same compressed chunks."""
        every_source = np.arange(len(self.sources))
        with self.checked(every_source) if self._has_offsets() else contextlib.nullcontext():
            return blocks_of(self._row_readers(), self.grid, self.index.lengths)

    def _has_offsets(self) -> bool:
        return any(column_index.others for column_index in self.index.columns)

    # The parts of a sum

    def renumbered(self, categories: Mapping[int, list[Any]]) -> "SampleReader":
        """Return the same samples, with other lists of categories for these of its columns."""
        columns, readers = list(self._options.columns), list(self.column_readers)
        for number, names in categories.items():
            columns[number] = dataclasses.replace(columns[number], categories=names)
            readers[number] = reader_for(self.index, number, columns[number], self._row_options)
        other = copy.copy(self)
        other._options = self._options._replace(columns=columns)
        other.column_readers = readers
        other.readers = readers_of_keys(self.index, other._options, readers)
        other._settle()
        return other

    @property
    def likeness(self) -> Hashable:
        """A key that is equal for those that can be `joined`. One that can't is its own key."""
        return self._likeness or self

    @functools.cached_property
    def _likeness(self) -> str:
        if self.grid.steps or self._series or self._has_offsets():
            return ""
        # Only sources that are coded alike make one column.
        codings = [sorted(set(map(_kind, one.codings.values()))) for one in self.index.columns]
        readers = self.column_readers
        stored = [(Element.of(one.dtype), () if one.ragged else one.shape) for one in readers]
        # A cache's slots all have the size of its largest band, so unlike ones would crowd it.
        bands = [reader.stores.largest_band().bit_length() for reader in self._row_readers()]
        files = self.index.files
        options = self._options._replace(cache_bytes=0)
        has_episodes = self._row_options.episodes is not None
        return repr((options, stored, codings, bands, has_episodes, files.locking, files.use_mmap))

    @classmethod
    def joined(cls, parts: Sequence["SampleReader"]) -> "SampleReader":
        """Return the samples of like parts end to end, so that one gather reads from them all."""
        source_counts = [len(part.sources) for part in parts]
        cache_bytes = sum(part._options.cache_bytes for part in parts)
        index = joined_index([part.index for part in parts])
        episodes = [part._row_options.episodes for part in parts if part._row_options.episodes]
        return cls(
            index,
            parts[0]._options._replace(cache_bytes=cache_bytes),
            keep=SampleGrid.joined([part.grid for part in parts], source_counts),
            source_ids=np.concatenate(list(map(np.arange, source_counts))),
            episodes=Episodes.joined(episodes, index.lengths) if episodes else None,
        )


def _kind(coding: Any) -> tuple[str, bool]:
    return type(coding).__name__, getattr(coding, "time", None) is None
