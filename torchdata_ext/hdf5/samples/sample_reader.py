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
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, Identity, WindowSpec, as_patch, is_patch
from torchdata_ext.hdf5.convert.values import ColumnValues, to_numpy
from torchdata_ext.hdf5.readers.base import (
    ColumnReader,
    MaskReader,
    OriginReader,
    PlainRows,
    RowOptions,
    RowReader,
    Series,
)
from torchdata_ext.hdf5.readers.kinds import reader_for
from torchdata_ext.hdf5.readers.ragged import RaggedReader
from torchdata_ext.hdf5.samples.blocks import blocks_of
from torchdata_ext.hdf5.samples.grid import SampleGrid, number_samples
from torchdata_ext.hdf5.samples.meaning import check_continuity
from torchdata_ext.hdf5.samples.where import RowFilter, Where
from torchdata_ext.hdf5.scan.column_index import HDF5Index, joined_index
from torchdata_ext.hdf5.scan.layout import Element
from torchdata_ext.kernels import extension
from torchdata_ext.kernels.gather import Gather, MappedRows

_INT64 = np.dtype(np.int64)
_PIECE = 1 << 18  # Samples to locate at a time.
_SMALL_READ = 128 * 1024  # Up to this many bytes, preparing a read takes longer than the read does.
_KEPT_RUNS = 1024


class SampleOptions(NamedTuple):
    """These are the options that say how rows become samples."""

    names: list[str]
    columns: list[Column]
    window: WindowSpec
    stride: int | tuple[int, ...]
    cover: bool
    continuous: bool
    cache_bytes: int


class LocatedBatch(NamedTuple):
    """This holds where each sample lies, and any values that were read in finding that out."""

    sources: Array
    rows: Array
    corners: Array | None
    """Where each patch begins on the axes after the first."""
    done: dict[ColumnReader, Array]
    files: list[int] | None
    """The files that the first of those values came from."""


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


class CompiledGather:
    """This shortcut locates a batch, and reads all its plain columns, in one compiled call.

    A column is plain if each value is one stretch of a mapped file, just as it is stored. Anything
    unusual is declined, and the general path then maps the file or raises the error.
    """

    def __init__(self, readers: Sequence[ColumnReader], grid: SampleGrid) -> None:
        self._rows, self._files = grid.rows, None
        self._plain: dict[ColumnReader, PlainRows] = {}
        for reader in readers:
            plain = reader.bytes_in_files()
            if plain is not None and grid.length and not grid.steps:
                self._plain[reader], self._files = plain, plain.column_index.files
        self._ready: tuple[list[ColumnReader], Gather | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ready": None}

    def _prepare(self) -> tuple[list[ColumnReader], Gather | None]:
        columns = {}
        for reader, (index, first_row, row_bytes, total) in self._plain.items():
            size = reader.sample_bytes
            mapped = index.files.mapped(None, size, total)
            if mapped is not None:
                offsets = index.offset + first_row * row_bytes
                columns[reader] = MappedRows(mapped, index.file, offsets, row_bytes, size)
        if not columns:
            return [], None
        return list(columns), Gather(self._rows.runs(), self._rows.stride, list(columns.values()))

    def read(self, indices: Array) -> LocatedBatch | None:
        """Return the samples' places and plain values, or None to leave all that to the caller."""
        level, count = extension.level, indices.size
        if level is None or self._files is None or self._files.is_cold():
            return None
        if self._ready is None:
            self._ready = self._prepare()
        readers, gather = self._ready
        is_usual = indices.dtype == _INT64 and indices.ndim == 1 and indices.flags.aligned
        if gather is None or not is_usual or not count:
            return None
        outs = [fetch.empty((count, *reader.shape), reader.dtype) for reader in readers]
        sources, rows = np.empty(count, _INT64), np.empty(count, _INT64)
        try:
            files = gather(level, np.ascontiguousarray(indices), outs, sources, rows)
        except EOFError:
            return None
        if files is None:
            return None
        return LocatedBatch(sources, rows, None, dict(zip(readers, outs, strict=True)), files)


class SampleReader:
    """A sample reader gives a dataset's samples as columns of arrays, and vouches for the files.

    Args:
        keep: A user's filter, or the grid itself if that is known.
        source_ids: What `Column.SOURCE` gives for each source, if not its position.
    """

    def __init__(
        self,
        index: HDF5Index,
        options: SampleOptions,
        keep: Where | SampleGrid | None,
        source_ids: Array | None = None,
    ) -> None:
        self.index, self.sources, self.names = index, index.sources, options.names
        self._options, window = options, as_patch(options.window)
        self._series = series = Series(index.lengths) if options.continuous else None
        self._row_options = RowOptions(window, index.lengths, options.cache_bytes, series)
        self.readers = readers = _column_readers(index, options, self._row_options, source_ids)
        self._files = _files_by_source(readers)
        self._runs: dict[int, _RowRun] = {}
        """The runs that slices were read from, by their starts."""
        self._last_run = _RowRun(start=0, stop=0, base=0, stride=1, source=0, name="", files=[])
        windows = [reader.window for reader in readers if reader.window]
        self._lowest = min([0, *(window[0] for window in windows)])
        self._highest = max([0, *(window[-1] for window in windows)])
        """How far before and after its own row a sample reaches."""
        if series is not None and self._lowest < self._highest:
            for column_index in index.columns:
                check_continuity(column_index)
        self.grid = keep if isinstance(keep, SampleGrid) else self._number_samples(keep)
        self.length = self.grid.length
        self._settle()
        index.files.close_handles()

    def _number_samples(self, where: Where | None) -> SampleGrid:
        index, options, readers, kept = self.index, self._options, self.readers, None
        if where is not None:
            keys = list(zip(self.names, options.columns, readers, strict=True))
            kept = RowFilter(where, index, keys, self._whole_column, options.cache_bytes)
        return number_samples(index, readers, options.stride, options.cover, self._series, kept)

    def _settle(self) -> None:
        """Work out all that follows from the column readers."""
        self.outputs: list[tuple[str, ColumnReader]] = []
        """The name and reader of each value in a sample. A padded key is followed by its mask."""
        for name, reader in zip(self.names, self.readers, strict=True):
            self.outputs.append((name, reader))
            if isinstance(reader, RowReader) and reader.pad is not None:
                self.outputs.append((f"{name}_mask", MaskReader(reader)))
        self._to_read = [reader for _, reader in self.outputs]
        self._gather = CompiledGather(self._to_read, self.grid)
        self.run_plan = self.plan_runs(self._to_read)
        columns = list(map(_settled, self._options.columns, self.readers))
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
    def _checked(self, sources: Array) -> Iterator[None]:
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
        with self._checked(np.array([source])):
            return to_numpy(reader.read(np.full(length, source), np.arange(length)))

    def lengths(self, reader: ColumnReader) -> Array:
        """Return the length of each sample's value of a ragged key."""
        out = np.empty(self.length, np.int64)
        reads_offsets = isinstance(reader, RaggedReader)
        for start in range(0, self.length, _PIECE):
            sources, rows, _ = self.grid.locate(np.arange(start, min(start + _PIECE, self.length)))
            with self._checked(sources) if reads_offsets else contextlib.nullcontext():
                out[start : start + _PIECE] = reader.lengths(sources, rows)
        return out

    # Chunks

    def _row_readers(self) -> list[RowReader]:
        return [one for one in self.readers if isinstance(one, RowReader) and one.all_stores]

    def list_chunks(self) -> None:
        """Find every chunk now, instead of when its source is first read."""
        for reader in self._row_readers():
            for stores in reader.all_stores:
                stores.list_chunks()

    def blocks(self) -> Blocks:
        """Return which samples need the same compressed chunks."""
        every_source = np.arange(len(self.sources))
        with self._checked(every_source) if self._has_offsets() else contextlib.nullcontext():
            return blocks_of(self._row_readers(), self.grid, self.index.lengths)

    def _has_offsets(self) -> bool:
        return any(column_index.others for column_index in self.index.columns)

    # The parts of a sum

    def renumbered(self, categories: Mapping[int, list[Any]]) -> "SampleReader":
        """Return the same samples, with other lists of categories for the keys of these numbers."""
        columns, readers = list(self._options.columns), list(self.readers)
        for number, names in categories.items():
            columns[number] = dataclasses.replace(columns[number], categories=names)
            readers[number] = reader_for(self.index, number, columns[number], self._row_options)
        other = copy.copy(self)
        other.readers = readers
        other._options = self._options._replace(columns=columns)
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
        stored = [(Element.of(one.dtype), () if one.ragged else one.shape) for one in self.readers]
        # A cache's slots all have the size of its largest band, so unlike ones would crowd it.
        bands = [reader.stores.largest_band().bit_length() for reader in self._row_readers()]
        files = self.index.files
        options = self._options._replace(cache_bytes=0)
        return repr((options, stored, codings, bands, files.locking, files.use_mmap))

    @classmethod
    def joined(cls, parts: Sequence["SampleReader"]) -> "SampleReader":
        """Return the samples of like parts end to end, so that one gather reads from them all."""
        source_counts = [len(part.sources) for part in parts]
        cache_bytes = sum(part._options.cache_bytes for part in parts)
        return cls(
            joined_index([part.index for part in parts]),
            parts[0]._options._replace(cache_bytes=cache_bytes),
            keep=SampleGrid.joined([part.grid for part in parts], source_counts),
            source_ids=np.concatenate(list(map(np.arange, source_counts))),
        )


def _kind(coding: Any) -> tuple[str, bool]:
    return type(coding).__name__, getattr(coding, "time", None) is None


def _settled(column: Column, reader: ColumnReader) -> Column:
    """Return the column with its final dtype and categories, and no `file`: it may not pickle."""
    if isinstance(column, Identity):
        return column
    options = {option.name: getattr(column, option.name) for option in dataclasses.fields(Column)}
    options["file"] = None
    if reader.dtype.kind in "biufc":
        options["dtype"] = reader.dtype
    if reader.categories is not None:
        options["categories"] = reader.categories
    return Column(**options)


def _files_by_source(readers: Sequence[ColumnReader]) -> list[Array]:
    """Return arrays that each give every source a file, and together all that it is read from.

    There is usually one, since columns differ only by companion files and links.
    """
    found = {}
    for reader in readers:
        if reader.index is not None:
            for column_index in (reader.index, *reader.index.others.values()):
                found[column_index.file.tobytes()] = column_index.file
    return list(found.values())


def _column_readers(
    index: HDF5Index,
    options: SampleOptions,
    row_options: RowOptions,
    source_ids: Array | None,
) -> list[ColumnReader]:
    """Return a reader for each key, once the dataset's window is known to fit them."""
    readers, axes, is_inherited = [], 0, False
    for number, column in enumerate(options.columns):
        reader = reader_for(index, number, column, row_options, source_ids)
        readers.append(reader)
        if reader.window:
            axes = max(axes, 1 + len(reader.patch))
            is_inherited |= column.window is None
    window_axes = len(row_options.window)
    if window_axes and not axes:
        raise ValueError("window needs a key with rows. Whole datasets and attributes have none.")
    if is_inherited and axes < window_axes:
        raise ValueError(f"window has {window_axes} axes, but no key has more than {axes}.")
    if is_patch(options.window) or any(is_patch(column.window) for column in options.columns):
        for number, column in enumerate(options.columns):
            if column == Column.ROW:
                readers[number] = OriginReader(axes)
    return readers
