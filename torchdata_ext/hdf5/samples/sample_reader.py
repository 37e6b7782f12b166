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
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.readers.base import ColumnReader, MaskReader, OriginReader, RowOptions, RowReader, Series
from torchdata_ext.hdf5.readers.kinds import reader_for
from torchdata_ext.hdf5.readers.ragged import RaggedReader
from torchdata_ext.hdf5.samples import blocks
from torchdata_ext.hdf5.samples.grid import Numbering, RowSelection, number_samples
from torchdata_ext.hdf5.samples.meaning import check_continuity
from torchdata_ext.hdf5.samples.where import RowFilter, Where
from torchdata_ext.hdf5.scan.file_scan import HDF5Index, joined_index
from torchdata_ext.hdf5.scan.layout import Element
from torchdata_ext.kernels import extension
from torchdata_ext.kernels.gather import Gather, Rows

_INT64 = np.dtype(np.int64)

_PIECE = 1 << 18  # Samples to locate at a time.
_SMALL_READ = 128 * 1024  # Up to this many bytes, preparing a read takes longer than the read does.
_KEPT_SOURCES = 64


class LocatedBatch(NamedTuple):
    """This holds each sample's source and row, and any values that were read in finding them."""

    sources: Array
    rows: Array
    done: dict[ColumnReader, Array]
    files: list[int] | None
    """The files that the first of those values came from."""
    corners: Array | None = None
    """Where each patch begins on the axes after the first."""


class CompiledGather:
    """The plain columns are those whose every value is one stretch of a mapped file, just as it is stored.

    This is a shortcut, which declines anything unusual. The general path then maps the file or raises the error.
    """

    def __init__(self, readers: Sequence[ColumnReader], selection: RowSelection) -> None:
        self._stretches = {reader: stretch for reader in readers if (stretch := reader.bytes_in_files()) is not None}
        self._selection = selection
        self._files = next((stretch.column_index.files for stretch in self._stretches.values()), None)
        self._ready: tuple[list[ColumnReader], Gather | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ready": None}

    def _prepare(self) -> tuple[list[ColumnReader], Gather | None]:
        columns = {}
        for reader, (index, first_row, row_bytes, total) in self._stretches.items():
            if index.files.can_map_all and (space := index.files.space_for(reader.sample_bytes, total)) is not None:
                offsets = index.offset + first_row * row_bytes
                columns[reader] = Rows(space.mapped, index.file, offsets, row_bytes, reader.sample_bytes)
        selection = self._selection
        usable = columns and selection.length
        return list(columns), Gather(selection.runs(), selection.stride, list(columns.values())) if usable else None

    def read(self, indices: Array) -> LocatedBatch | None:
        """Return the samples' places and their values in the plain columns, or None to leave all that to the caller."""
        level, count = extension.level, indices.size
        if level is None or self._files is None or self._files.is_cold():
            return None
        if self._ready is None:
            self._ready = self._prepare()
        readers, gather = self._ready
        if gather is None or indices.dtype != _INT64 or indices.ndim != 1 or not (count and indices.flags.aligned):
            return None
        outs = [fetch.empty((count, *reader.shape), reader.dtype) for reader in readers]
        sources, rows = np.empty(count, _INT64), np.empty(count, _INT64)
        try:
            files = gather(level, np.ascontiguousarray(indices), outs, sources, rows)
        except EOFError:
            return None
        return None if files is None else LocatedBatch(sources, rows, dict(zip(readers, outs, strict=True)), files)


class SampleOptions(NamedTuple):
    """A recipe holds the options that say how rows become samples."""

    names: list[str]
    columns: list[Column]
    window: WindowSpec
    stride: int | tuple[int, ...]
    cover: bool
    continuous: bool
    cache_bytes: int


class RunPlan(NamedTuple):
    """A run plan holds what is the same for every slice or single sample of some readers."""

    readers: Sequence[ColumnReader]
    few: int
    """The most samples that make a small read."""
    has_plain: bool
    """Whether the compiled gather takes one of the readers."""


class SampleReader:
    """A sample reader reads a dataset's samples as columns of arrays.

    Args:
        keep: A user's filter, or the selection itself if that is known.
        source_ids: What `Column.SOURCE` gives for each source, if not its position.
    """

    def __init__(
        self,
        index: HDF5Index,
        options: SampleOptions,
        keep: Where | RowSelection | None,
        source_ids: Array | None = None,
    ) -> None:
        self.index, self.sources, self.names = index, index.sources, options.names
        self._series = Series(index.lengths) if options.continuous else None
        self._row_options = RowOptions(as_patch(options.window), index.lengths, options.cache_bytes, self._series)
        self.readers = _column_readers(index, options, self._row_options, source_ids)
        column_index = [
            one for reader in self.readers if reader.index for one in (reader.index, *reader.index.others.values())
        ]
        # Usually one, since columns differ only by companion files and links.
        self._files = list({one.file.tobytes(): one.file for one in column_index}.values())
        if self._series is not None and any(reader.window not in (None, range(1)) for reader in self.readers):
            for one in index.columns:
                check_continuity(one)
        if isinstance(keep, RowSelection):
            numbering = Numbering(keep)
        else:
            keys = list(zip(self.names, options.columns, self.readers, strict=True))
            kept = None if keep is None else RowFilter(keep, index, keys, self._whole_column, options.cache_bytes)
            numbering = number_samples(index, self.readers, options.stride, options.cover, self._series, kept)
        self.selection, self._patches, self.lost_windows, self.short_sources = numbering
        self.length = (self._patches or self.selection).length
        self._options = options
        self._described: dict[int, tuple[str, list[int]]] = {}
        self._settle()
        index.files.close_handles()

    def _settle(self) -> None:
        """Work out all that follows from the readers."""
        self.outputs: list[tuple[str, ColumnReader]] = []
        """The name and reader of each value in a sample, where a padded reader is followed by its mask."""
        for name, reader in zip(self.names, self.readers, strict=True):
            self.outputs.append((name, reader))
            if isinstance(reader, RowReader) and reader.pad is not None:
                self.outputs.append((f"{name}_mask", MaskReader(reader)))
        self._to_read = [reader for _, reader in self.outputs]
        self._plain = CompiledGather([] if self._patches else self._to_read, self.selection)
        self.run_plan = self.plan_runs(self._to_read)
        self._options = self._options._replace(columns=list(map(_settled, self._options.columns, self.readers)))
        vars(self).pop("_likeness", None)

    def renumbered(self, categories: Mapping[int, list[Any]]) -> "SampleReader":
        """Return the same samples, with other lists of categories for the readers of these numbers."""
        sample_reader, columns, readers = copy.copy(self), list(self._options.columns), list(self.readers)
        for number, names in categories.items():
            columns[number] = dataclasses.replace(columns[number], categories=names)
            readers[number] = reader_for(self.index, number, columns[number], self._row_options)
        sample_reader.readers, sample_reader._options = readers, self._options._replace(columns=columns)
        sample_reader._settle()
        return sample_reader

    @property
    def likeness(self) -> Hashable:
        """A key that is equal for readers that can be `joined`. One that is read alone is its own key."""
        return self._likeness or self

    @functools.cached_property
    def _likeness(self) -> str:
        if self._patches or self._series or any(index.others for index in self.index.columns):
            return ""
        # Only sources that are coded alike make one column.
        codings = [sorted({_kind(coding) for coding in index.codings.values()}) for index in self.index.columns]
        stored = [(Element.of(reader.dtype), () if reader.ragged else reader.shape) for reader in self.readers]
        # A cache's slots all have the size of its largest band, so unlike ones would crowd each other out.
        bands = [reader.stores.largest_band().bit_length() for reader in self._row_readers()]
        files, options = self.index.files, self._options._replace(cache_bytes=0)
        return repr((options, stored, codings, bands, files.locking, files.use_mmap))

    @classmethod
    def joined(cls, sample_readers: Sequence["SampleReader"]) -> "SampleReader":
        """Return the samples of like sample readers end to end, so that one gather reads a batch from them all."""
        sizes, selections = (
            [len(sample_reader.sources) for sample_reader in sample_readers],
            [sample_reader.selection for sample_reader in sample_readers],
        )
        runs = [
            [one.sources + before, one.firsts, one.counts]
            for one, before in zip(selections, np.cumsum(sizes) - sizes, strict=True)
        ]
        sources, firsts, counts = np.concatenate(runs, axis=1)
        options = sample_readers[0]._options._replace(
            cache_bytes=sum(sample_reader._options.cache_bytes for sample_reader in sample_readers)
        )
        selection = RowSelection(sources, firsts, counts, selections[0].stride)
        ids = np.concatenate(list(map(np.arange, sizes)))
        return cls(joined_index([sample_reader.index for sample_reader in sample_readers]), options, selection, ids)

    def check(self, sources: Array) -> None:
        """Raise `DataError` if a file of these sources has changed."""
        files = self.index.files
        if len(self._files) == 1:
            files.check(files.distinct(self._files[0][sources]))
        elif self._files:
            files.check(files.distinct(np.concatenate([numbers[sources] for numbers in self._files])))

    def read(
        self, indices: Any, on_sample: OnSample = ignore_position, readers: Sequence[ColumnReader] | None = None
    ) -> list[values.ColumnValues]:
        """Return these samples' values in each of `readers`, by default those of `outputs`."""
        self.index.files.note_batch()
        indices = as_array(indices)
        found = None if readers else self._plain.read(indices)
        if found is None:
            found = self.locate(flat(checked_indices(indices, self.length)))
        if len(indices) == 1:
            on_sample(0)
            fetch.mark(str(self.sources[found.sources[0]]), "row", int(found.rows[0]))
        try:
            return self.complete(found, readers or self._to_read)
        except DataError:
            if len(indices) > 1 and on_sample is not ignore_position:
                # One by one, so that the report can name the sample.
                for position in range(len(indices)):
                    on_sample(position)
                    self.read(indices[position : position + 1], readers=readers)
            raise

    def plan_runs(self, readers: Sequence[ColumnReader]) -> RunPlan | None:
        """Return what `read_run` needs for these readers, or None if one of them is read only in batches."""
        if self._patches or not all(reader.reads_runs for reader in readers if reader.index):
            return None
        few = _SMALL_READ // max(1, sum(reader.sample_bytes for reader in readers))
        return RunPlan(readers, few, any(reader.bytes_in_files() for reader in readers))

    def read_run(self, plan: RunPlan, start: int, stop: int) -> list[values.ColumnValues] | None:
        """Return the values of one or more samples, or None unless they are neighbouring rows of one source.

        This makes no index arrays, which would cost more than so small a read does.
        """
        readers, few, has_plain = plan
        selection, files, count = self.selection, self.index.files, stop - start
        if not 0 <= start < selection.length or (count > 1 and selection.stride > 1):
            return None
        end, source, row = selection.run_at(start)
        if stop > end or (count > few and has_plain):  # A mapping is quicker for many bytes.
            return None
        name, numbers = self._described.get(source) or self._describe(source)
        if count == 1:
            fetch.mark(name, "row", row)
        if count > few or files.is_cold():
            files.note_batch()
        if files.must_check_first:
            files.check(numbers)
        try:
            return [reader.read_run(source, row, count) for reader in readers]
        finally:
            files.check(numbers)

    def _describe(self, source: int) -> tuple[str, list[int]]:
        """Return a source's name and files, and keep them, since they cost as much to find as a row does to read."""
        found = str(self.sources[source]), [numbers.item(source) for numbers in self._files]
        if len(self._described) >= _KEPT_SOURCES:
            self._described.clear()
        self._described[source] = found
        return found

    def locate(self, indices: Array) -> LocatedBatch:
        """Return where these samples lie. The indices must have been checked."""
        if self._patches is None:
            return LocatedBatch(*self.selection.locate(indices), {}, None)
        sources, rows, corners = self._patches.locate(indices)
        return LocatedBatch(sources, rows, {}, None, corners)

    def complete(
        self, found: LocatedBatch, readers: Sequence[ColumnReader], picks: Picks | None = None
    ) -> list[values.ColumnValues]:
        """Read the readers that haven't been, and then check that the files stayed as they were throughout."""
        sources, rows, done, files, corners = found
        touched = sources if self._series is None else self._crossed(self._series, sources, rows)
        if self.index.files.must_check_first:
            self.check(touched)
        try:
            if picks is not None:
                return [one.read_part(sources, rows, corners, picks) for one in readers]
            return [done[one] if one in done else one.read_samples(sources, rows, corners) for one in readers]
        finally:  # After an error too, since a changed file is then its true cause.
            if files is not None and len(self._files) == 1 and touched is sources:
                self.index.files.check(files)
            else:
                self.check(touched)

    def _crossed(self, series: Series, sources: Array, rows: Array) -> Array:
        """Return every source that the windows of these samples reach into."""
        reach = [0, *(end for reader in self.readers if reader.window for end in (reader.window[0], reader.window[-1]))]
        first, last = (series.locate(series.starts[sources] + rows + end)[0] for end in (min(reach), max(reach)))
        return np.minimum(first[:, None] + np.arange((last - first).max(initial=0) + 1), last[:, None]).reshape(-1)

    def read_column(self, reader: ColumnReader, indices: Array, picks: Picks | None = None) -> Array:
        """Return these samples' values in one reader as one NumPy array, whole or with only `picks` of each."""
        if picks is None:
            return values.to_numpy(self.read(indices, readers=[reader])[0])
        self.index.files.note_batch()
        return values.to_numpy(self.complete(self.locate(indices), [reader], picks)[0])

    def read_column_run(self, plan: RunPlan, start: int, stop: int) -> Array | None:
        """Return consecutive samples of one reader as one NumPy array, or None if `read_run` declines."""
        found = self.read_run(plan, start, stop)
        return None if found is None else values.to_numpy(found[0])

    def _whole_column(self, reader: ColumnReader, source: int) -> Array:
        """Return all the rows of a column in one source, without windows."""
        length = self.index.lengths[source]
        with self._checked(np.array([source])):
            return values.to_numpy(reader.read(np.full(length, source), np.arange(length)))

    @contextlib.contextmanager
    def _checked(self, sources: Array) -> Iterator[None]:
        self.check(sources)
        try:
            yield
        finally:
            self.check(sources)

    def lengths(self, reader: ColumnReader) -> Array:
        """Return the length of each sample's value in a ragged reader."""
        out = np.empty(self.length, np.int64)
        for start in range(0, self.length, _PIECE):
            sources, rows = self.locate(np.arange(start, min(start + _PIECE, self.length)))[:2]
            with self._checked(sources) if isinstance(reader, RaggedReader) else contextlib.nullcontext():
                out[start : start + _PIECE] = reader.lengths(sources, rows)
        return out

    def places(self, indices: Any) -> Iterator[tuple[int, int]]:
        """Return the source and row of each of these samples."""
        found = self.locate(checked_indices(indices, self.length))
        return zip(found.sources.tolist(), found.rows.tolist(), strict=True)

    def _row_readers(self) -> list[RowReader]:
        return [reader for reader in self.readers if isinstance(reader, RowReader) and reader.all_stores]

    def list_chunks(self) -> None:
        """Find every chunk now, instead of when its source is first read."""
        for stores in (stores for reader in self._row_readers() for stores in reader.all_stores):
            for store in stores.by_layout.values():
                if store.chunk_index is not None:
                    store.chunk_index.list_all()

    def blocks(self) -> Blocks:
        """Return which samples need the same compressed chunks."""
        if self._patches is not None:
            return blocks.patch_blocks(self._row_readers(), self._patches)
        reads_offsets = any(index.others for index in self.index.columns)
        with self._checked(np.arange(len(self.sources) * reads_offsets)):
            return blocks.row_blocks(self._row_readers(), self.selection, self.index.lengths)


def _kind(coding: Any) -> tuple[str, bool]:
    return type(coding).__name__, getattr(coding, "time", None) is None


def _settled(column: Column, reader: ColumnReader) -> Column:
    """Return a plain column with the reader's dtype and categories, and without `file`, which may not pickle."""
    options = {option.name: getattr(column, option.name) for option in dataclasses.fields(Column)}
    options.update(file=None, dtype=reader.dtype if reader.dtype.kind in "biufc" else column.dtype)
    if reader.categories is not None:
        options.update(categories=reader.categories)
    return column if isinstance(column, Identity) else Column(**options)


def _column_readers(
    index: HDF5Index, options: SampleOptions, row_options: RowOptions, source_ids: Array | None
) -> list[ColumnReader]:
    readers = [
        reader_for(index, number, column, row_options, source_ids) for number, column in enumerate(options.columns)
    ]
    axes = max((1 + len(reader.patch) for reader in readers if reader.window), default=0)
    if row_options.window and not axes:
        raise ValueError("window needs a key with rows. Whole datasets and attributes have none.")
    inheriting = [f for f, column in zip(readers, options.columns, strict=True) if f.window and column.window is None]
    if inheriting and axes < len(row_options.window):
        raise ValueError(f"window has {len(row_options.window)} axes, but no key has more than {axes}.")
    if is_patch(options.window) or any(is_patch(column.window) for column in options.columns):
        pairs = zip(readers, options.columns, strict=True)
        return [OriginReader(axes) if column == Column.ROW else reader for reader, column in pairs]
    return readers
