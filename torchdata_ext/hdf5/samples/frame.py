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
from torchdata_ext.hdf5.column import Column, Identity, Window, as_patch, is_patch
from torchdata_ext.hdf5.index.layout import Element
from torchdata_ext.hdf5.index.scan import Index, joined_index
from torchdata_ext.hdf5.samples import locality, values
from torchdata_ext.hdf5.samples.continuity import check_continuity
from torchdata_ext.hdf5.samples.field_kinds import field_for
from torchdata_ext.hdf5.samples.fields import Field, OriginField
from torchdata_ext.hdf5.samples.flat import RaggedField
from torchdata_ext.hdf5.samples.numbering import Numbering, number_samples
from torchdata_ext.hdf5.samples.plain import Found, PlainColumns
from torchdata_ext.hdf5.samples.rows import MaskField, RowField, Series, Setting
from torchdata_ext.hdf5.samples.selection import Selection
from torchdata_ext.hdf5.samples.where import RowFilter, Where

_PIECE = 1 << 18  # Samples to locate at a time.
_SMALL_READ = 128 * 1024  # Up to this many bytes, preparing a read takes longer than the read does.
_KEPT_SOURCES = 64


class Recipe(NamedTuple):
    """A recipe holds the options that say how rows become samples."""

    names: list[str]
    columns: list[Column]
    window: Window
    stride: int | tuple[int, ...]
    cover: bool
    continuous: bool
    cache_bytes: int


class RunPlan(NamedTuple):
    """A run plan holds what is the same for every slice or single sample of some fields."""

    fields: Sequence[Field]
    few: int
    """The most samples that make a small read."""
    has_plain: bool
    """Whether the compiled gather takes one of the fields."""


class Frame:
    """A frame reads a dataset's samples as columns of arrays.

    Args:
        keep: A user's filter, or the selection itself if that is known.
        source_ids: What `Column.SOURCE` gives for each source, if not its position.
    """

    def __init__(
        self, index: Index, recipe: Recipe, keep: Where | Selection | None, source_ids: Array | None = None
    ) -> None:
        self.index, self.sources, self.names = index, index.sources, recipe.names
        self._series = Series(index.lengths) if recipe.continuous else None
        self._setting = Setting(as_patch(recipe.window), index.lengths, recipe.cache_bytes, self._series)
        self.fields = _fields(index, recipe, self._setting, source_ids)
        parts = [one for field in self.fields if field.parts for one in (field.parts, *field.parts.others.values())]
        # Usually one, since columns differ only by companion files and links.
        self._files = list({one.file.tobytes(): one.file for one in parts}.values())
        if self._series is not None and any(field.window not in (None, range(1)) for field in self.fields):
            for one in index.parts:
                check_continuity(one)
        if isinstance(keep, Selection):
            numbering = Numbering(keep)
        else:
            keys = list(zip(self.names, recipe.columns, self.fields, strict=True))
            kept = None if keep is None else RowFilter(keep, index, keys, self._whole_column, recipe.cache_bytes)
            numbering = number_samples(index, self.fields, recipe.stride, recipe.cover, self._series, kept)
        self.selection, self._patches, self.lost_windows, self.short_sources = numbering
        self.length = (self._patches or self.selection).length
        self._recipe = recipe
        self._described: dict[int, tuple[str, list[int]]] = {}
        self._settle()
        index.files.close_handles()

    def _settle(self) -> None:
        """Work out all that follows from the fields."""
        self.outputs: list[tuple[str, Field]] = []
        """The name and field of each value in a sample, where a padded field is followed by its mask."""
        for name, field in zip(self.names, self.fields, strict=True):
            self.outputs.append((name, field))
            if isinstance(field, RowField) and field.pad is not None:
                self.outputs.append((f"{name}_mask", MaskField(field)))
        self._to_read = [field for _, field in self.outputs]
        self._plain = PlainColumns([] if self._patches else self._to_read, self.selection)
        self.run_plan = self.plan_runs(self._to_read)
        self._recipe = self._recipe._replace(columns=list(map(_settled, self._recipe.columns, self.fields)))
        vars(self).pop("_likeness", None)

    def renumbered(self, categories: Mapping[int, list[Any]]) -> "Frame":
        """Return the same samples, with other lists of categories for the fields of these numbers."""
        frame, columns, fields = copy.copy(self), list(self._recipe.columns), list(self.fields)
        for number, names in categories.items():
            columns[number] = dataclasses.replace(columns[number], categories=names)
            fields[number] = field_for(self.index, number, columns[number], self._setting)
        frame.fields, frame._recipe = fields, self._recipe._replace(columns=columns)
        frame._settle()
        return frame

    @property
    def likeness(self) -> Hashable:
        """A key that is equal for frames that can be `joined`. For one that is read alone, it is the frame itself."""
        return self._likeness or self

    @functools.cached_property
    def _likeness(self) -> str:
        if self._patches or self._series or any(parts.others for parts in self.index.parts):
            return ""
        # Only sources that are coded alike make one column.
        codings = [sorted({_kind(coding) for coding in parts.codings.values()}) for parts in self.index.parts]
        stored = [(Element.of(field.dtype), () if field.ragged else field.shape) for field in self.fields]
        # A cache's slots all have the size of its largest band, so unlike ones would crowd each other out.
        bands = [field.table.bands()[1].bit_length() for field in self._row_fields()]
        files, recipe = self.index.files, self._recipe._replace(cache_bytes=0)
        return repr((recipe, stored, codings, bands, files.locking, files.use_mmap))

    @classmethod
    def joined(cls, frames: Sequence["Frame"]) -> "Frame":
        """Return the samples of like frames end to end, so that one gather reads a batch from them all."""
        sizes, selections = [len(frame.sources) for frame in frames], [frame.selection for frame in frames]
        runs = [
            [one.sources + before, one.firsts, one.counts]
            for one, before in zip(selections, np.cumsum(sizes) - sizes, strict=True)
        ]
        sources, firsts, counts = np.concatenate(runs, axis=1)
        recipe = frames[0]._recipe._replace(cache_bytes=sum(frame._recipe.cache_bytes for frame in frames))
        selection = Selection(sources, firsts, counts, selections[0].stride)
        ids = np.concatenate(list(map(np.arange, sizes)))
        return cls(joined_index([frame.index for frame in frames]), recipe, selection, ids)

    def check(self, sources: Array) -> None:
        """Raise `DataError` if a file of these sources has changed."""
        files = self.index.files
        if len(self._files) == 1:
            files.check(files.distinct(self._files[0][sources]))
        elif self._files:
            files.check(files.distinct(np.concatenate([numbers[sources] for numbers in self._files])))

    def read(
        self, indices: Any, on_sample: OnSample = ignore_position, fields: Sequence[Field] | None = None
    ) -> list[values.Rows]:
        """Return these samples' values in each of `fields`, by default those of `outputs`."""
        self.index.files.note_batch()
        indices = as_array(indices)
        found = None if fields else self._plain.read(indices)
        if found is None:
            found = self.locate(flat(checked_indices(indices, self.length)))
        if len(indices) == 1:
            on_sample(0)
            fetch.mark(str(self.sources[found.sources[0]]), "row", int(found.rows[0]))
        try:
            return self.complete(found, fields or self._to_read)
        except DataError:
            if len(indices) > 1 and on_sample is not ignore_position:
                # One by one, so that the report can name the sample.
                for position in range(len(indices)):
                    on_sample(position)
                    self.read(indices[position : position + 1], fields=fields)
            raise

    def plan_runs(self, fields: Sequence[Field]) -> RunPlan | None:
        """Return what `read_run` needs for these fields, or None if one of them is read only in batches."""
        if self._patches or not all(field.reads_runs for field in fields if field.parts):
            return None
        few = _SMALL_READ // max(1, sum(field.sample_bytes for field in fields))
        return RunPlan(fields, few, any(field.bytes_in_files() for field in fields))

    def read_run(self, plan: RunPlan, start: int, stop: int) -> list[values.Rows] | None:
        """Return the values of one or more samples, or None unless they are neighbouring rows of one source.

        This makes no index arrays, which would cost more than so small a read does.
        """
        fields, few, has_plain = plan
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
            return [field.read_run(source, row, count) for field in fields]
        finally:
            files.check(numbers)

    def _describe(self, source: int) -> tuple[str, list[int]]:
        """Return a source's name and files, and keep them, since they cost as much to find as a row does to read."""
        found = str(self.sources[source]), [numbers.item(source) for numbers in self._files]
        if len(self._described) >= _KEPT_SOURCES:
            self._described.clear()
        self._described[source] = found
        return found

    def locate(self, indices: Array) -> Found:
        """Return where these samples lie. The indices must have been checked."""
        if self._patches is None:
            return Found(*self.selection.locate(indices), {}, None)
        sources, rows, corners = self._patches.locate(indices)
        return Found(sources, rows, {}, None, corners)

    def complete(self, found: Found, fields: Sequence[Field], picks: Picks | None = None) -> list[values.Rows]:
        """Read the fields that haven't been, and then check that the files stayed as they were throughout."""
        sources, rows, done, files, corners = found
        touched = sources if self._series is None else self._crossed(self._series, sources, rows)
        if self.index.files.must_check_first:
            self.check(touched)
        try:
            if picks is not None:
                return [one.read_part(sources, rows, corners, picks) for one in fields]
            return [done[one] if one in done else one.read_samples(sources, rows, corners) for one in fields]
        finally:  # After an error too, since a changed file is then its true cause.
            if files is not None and len(self._files) == 1 and touched is sources:
                self.index.files.check(files)
            else:
                self.check(touched)

    def _crossed(self, series: Series, sources: Array, rows: Array) -> Array:
        """Return every source that the windows of these samples reach into."""
        reach = [0, *(end for field in self.fields if field.window for end in (field.window[0], field.window[-1]))]
        first, last = (series.locate(series.starts[sources] + rows + end)[0] for end in (min(reach), max(reach)))
        return np.minimum(first[:, None] + np.arange((last - first).max(initial=0) + 1), last[:, None]).reshape(-1)

    def read_column(self, field: Field, indices: Array, picks: Picks | None = None) -> Array:
        """Return these samples' values in one field as one NumPy array, whole or with only `picks` of each."""
        if picks is None:
            return values.to_numpy(self.read(indices, fields=[field])[0])
        self.index.files.note_batch()
        return values.to_numpy(self.complete(self.locate(indices), [field], picks)[0])

    def read_column_run(self, plan: RunPlan, start: int, stop: int) -> Array | None:
        """Return consecutive samples of one field as one NumPy array, or None if `read_run` declines."""
        found = self.read_run(plan, start, stop)
        return None if found is None else values.to_numpy(found[0])

    def _whole_column(self, field: Field, source: int) -> Array:
        """Return all the rows of a column in one source, without windows."""
        length = self.index.lengths[source]
        with self._checked(np.array([source])):
            return values.to_numpy(field.read(np.full(length, source), np.arange(length)))

    @contextlib.contextmanager
    def _checked(self, sources: Array) -> Iterator[None]:
        self.check(sources)
        try:
            yield
        finally:
            self.check(sources)

    def lengths(self, field: Field) -> Array:
        """Return the length of each sample's value in a ragged field."""
        out = np.empty(self.length, np.int64)
        for start in range(0, self.length, _PIECE):
            sources, rows = self.locate(np.arange(start, min(start + _PIECE, self.length)))[:2]
            with self._checked(sources) if isinstance(field, RaggedField) else contextlib.nullcontext():
                out[start : start + _PIECE] = field.lengths(sources, rows)
        return out

    def places(self, indices: Any) -> Iterator[tuple[int, int]]:
        """Return the source and row of each of these samples."""
        found = self.locate(checked_indices(indices, self.length))
        return zip(found.sources.tolist(), found.rows.tolist(), strict=True)

    def _row_fields(self) -> list[RowField]:
        return [field for field in self.fields if isinstance(field, RowField) and field.tables]

    def list_chunks(self) -> None:
        """Find every chunk now, instead of when its source is first read."""
        for table in (table for field in self._row_fields() for table in field.tables):
            for reader in table.readers.values():
                if reader.index is not None:
                    reader.index.list_all()

    def blocks(self) -> Blocks:
        """Return which samples need the same compressed chunks."""
        if self._patches is not None:
            return locality.patch_blocks(self._row_fields(), self._patches)
        reads_offsets = any(parts.others for parts in self.index.parts)
        with self._checked(np.arange(len(self.sources) * reads_offsets)):
            return locality.row_blocks(self._row_fields(), self.selection, self.index.lengths)


def _kind(coding: Any) -> tuple[str, bool]:
    return type(coding).__name__, getattr(coding, "time", None) is None


def _settled(column: Column, field: Field) -> Column:
    """Return a plain column with the field's dtype and categories, and without `file`, which may not pickle."""
    options = {option.name: getattr(column, option.name) for option in dataclasses.fields(Column)}
    options.update(file=None, dtype=field.dtype if field.dtype.kind in "biufc" else column.dtype)
    if field.categories is not None:
        options.update(categories=field.categories)
    return column if isinstance(column, Identity) else Column(**options)


def _fields(index: Index, recipe: Recipe, setting: Setting, source_ids: Array | None) -> list[Field]:
    fields = [field_for(index, number, column, setting, source_ids) for number, column in enumerate(recipe.columns)]
    axes = max((1 + len(field.patch) for field in fields if field.window), default=0)
    if setting.window and not axes:
        raise ValueError("window needs a key with rows. Whole datasets and attributes have none.")
    inheriting = [f for f, column in zip(fields, recipe.columns, strict=True) if f.window and column.window is None]
    if inheriting and axes < len(setting.window):
        raise ValueError(f"window has {len(setting.window)} axes, but no key has more than {axes}.")
    if is_patch(recipe.window) or any(is_patch(column.window) for column in recipe.columns):
        pairs = zip(fields, recipe.columns, strict=True)
        return [OriginField(axes) if column == Column.ROW else field for field, column in pairs]
    return fields
