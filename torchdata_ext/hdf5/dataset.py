"""Many HDF5 files as one dataset."""

import copy
import functools
import operator
import os
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch

from torchdata_ext.compose import fetch
from torchdata_ext.compose.batch_dataset import (
    NO_SAMPLE,
    BatchDataset,
    Meanings,
    OnSample,
    OuterSum,
    Read,
    as_batch,
    ignore_position,
    other_codes,
    overrides,
    read_alone,
    refuse_option,
    renumbered_keys,
)
from torchdata_ext.compose.blocks import Blocks
from torchdata_ext.compose.columns import LazyColumn, Values, all_from
from torchdata_ext.compose.derived import Divisible
from torchdata_ext.compose.indices import row_numbers
from torchdata_ext.compose.nesting import Closable, check_concatenation
from torchdata_ext.compose.stacking import Stacked, Transform, identity_of, steps_of
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted, listing
from torchdata_ext.core.summary import Displayed, Summary
from torchdata_ext.hdf5.column import Column, Identity, as_patch, as_stored, is_patch, path_of
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.convert.categories import listings_of
from torchdata_ext.hdf5.readers import kinds
from torchdata_ext.hdf5.readers.base import ColumnReader, IdReader, OriginReader
from torchdata_ext.hdf5.samples.keys import Keys, flattened
from torchdata_ext.hdf5.samples.meaning import KeyMeaning, agreed_claims, claims_of_key
from torchdata_ext.hdf5.samples.options import SampleOptions
from torchdata_ext.hdf5.samples.sample_reader import SampleReader
from torchdata_ext.hdf5.samples.used_rows import UsedRows
from torchdata_ext.hdf5.samples.where import RowConditions, Where
from torchdata_ext.hdf5.scan.column_index import HDF5Files
from torchdata_ext.hdf5.scan.indexing import open_index
from torchdata_ext.hdf5.scan.keys import default_keys
from torchdata_ext.hdf5.scan.layout import kind_of
from torchdata_ext.hdf5.scan.sources import Source, as_patterns
from torchdata_ext.kernels import extension
from torchdata_ext.storage import paths
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.store import store_for

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".hd5", ".nc", ".nc4", ".nxs", ".mat", ".h5ad", ".loom")


class _JoinedReader(NamedTuple):
    """This holds one sample reader for all the like parts of a sum."""

    reader: SampleReader
    spans: dict[SampleReader, range]
    """The indices in `reader` of the samples of each part's own."""


class ConcatHDF5Dataset(Divisible, Closable, BatchDataset, Displayed):
    """This dataset gives the rows of many HDF5 files, end to end, and reads them a batch at a time.

    `dataset[i]` is a sample. A slice, a list of indices or a mask gives a batch. `a + b` joins
    datasets. Numbers come as tensors in native byte order, text as `str`, and compound rows as
    dicts. Types that differ between files are promoted if no value can change. A dataset that would
    have no samples is an error that gives the reason.

    Args:
        files: A path or URL, a folder or a glob, in natural order, or a list, in its own order.
        keys: One HDF5 path or `Column` gives bare samples, a sequence gives tuples, and a mapping
            gives dicts, which may be nested. `column()` and `where` know a nested key by a name
            such as `"obs/state"`. None gives a dict of all the datasets. The first key with rows
            sets the length. If none has rows, each source is one sample.
        groups: A pattern such as `"data/demo_*"`, or several. Each group that matches is a source
            of rows, as each file is otherwise, and keys are relative to it. A function takes an
            open `h5py.File` and returns its names, which may be none. Otherwise a name that no file
            has is an error, and so is a file in which nothing matches.
        window: A sample is this many consecutive rows of one source. A tuple gives patches of that
            shape over the leading axes of each dataset, or those of `Column(axis=...)`, numbered in
            C order within a source. A dataset with fewer axes takes as many as it has, and keys
            must be equally long on the axes that they share. A source that is too short for a
            window gives no samples. Without `pad`, one that is too small for a patch, or under
            `cover`, is an error.
        stride: The distance from one sample to the next, on every axis or as a tuple for each.
        cover: On each axis, add one more window flush with the far edge if the stride leaves a
            rest.
        continuous: The sources are one long series, and windows cross from one into the next. If
            there are windows and times, a step at a join that goes back, or is over 1.5 times
            longer or shorter than any within the sources, is an error. Like `where`, it concerns
            the first axis alone.
        where: A function that takes a mapping from name to one source's whole column, and returns a
            mask of the rows to keep. It may ask for any other dataset by its path. The columns are
            decoded, and categories are their names. Times can be compared with a date such as
            `"2020-01-31"`, which is taken in the file's calendar, and in UTC unless it has a zone.
            A window is kept only if all its rows are.
        starts: A function like `where`, which judges only the row at which a sample starts. That is
            its `Column.ROW`, from which its windows count.
        episodes: The path of a dataset that is true, or 1, at each episode's last row, or a
            function like `where` that gives such a mask. Windows stay within an episode and are
            padded at its ends, and `stride` counts from its start. A source's end also ends an
            episode, unless `continuous`. `Column.SOURCE` and `Column.ROW` still refer to sources.
        transform: A function that maps a sample to a sample, or a list of them, which are applied
            in order.
        batch_transform: A function that maps a batch to a batch, after `transform`. It should
            return tensors, tuples and dicts. In a sum, it gets one batch from all the parts that
            have this same function and whose samples stack.
        locking: False reads files that a writer has locked. None leaves that to HDF5.
        mmap: False never maps a file, for file systems where one can vanish in mid-read.
        cache_bytes: The most decoded data that each process keeps of each compressed column. The
            cache takes memory only as it fills, and always holds at least the chunks of one row, up
            to 1 GB. Taking parts of a `column()` has a second one.
        index_cache: The folder in which a slow open stores its index for the next, or False for
            none. True means `$TORCHDATA_EXT_CACHE`, or else the user's cache folder.
        storage_options: Options for fsspec, such as an endpoint or credentials, for sources that
            are URLs.
        data_cache: A local folder that keeps what is fetched from URLs, for all workers, ranks and
            later runs.
        data_cache_bytes: The most disk space that folder may take.
    """

    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        keys: Keys | None = None,
        *,
        groups: str | Sequence[str] | Callable[[h5py.File], Iterable[str]] | None = None,
        window: int | Sequence[int] | None = None,
        stride: int | Sequence[int] = 1,
        cover: bool = False,
        continuous: bool = False,
        where: Where | None = None,
        starts: Where | None = None,
        episodes: str | Where | None = None,
        transform: Transform = None,
        batch_transform: Callable[[Any], Any] | None = None,
        locking: bool | None = None,
        mmap: bool = True,
        cache_bytes: int = 256 << 20,
        index_cache: bool | PathLike = True,
        storage_options: Mapping[str, Any] | None = None,
        data_cache: PathLike | None = None,
        data_cache_bytes: int = paths.DATA_CACHE_BYTES,
    ) -> None:
        window, stride = _listed(window), _listed(stride)
        cover, continuous = bool(cover), bool(continuous)
        strides = tuple(map(operator.index, stride if isinstance(stride, Sequence) else [stride]))
        if min(strides, default=0) < 1 or operator.index(cache_bytes) < 0:
            raise ValueError("stride must be at least 1, and cache_bytes at least 0.")
        patch = as_patch(window)
        conditions = RowConditions(where, starts, episodes)
        conditions.check()
        store = store_for(index_cache)
        began = time.perf_counter()
        self.transform, self.batch_transform = transform, batch_transform
        with paths.opening(storage_options, data_cache, data_cache_bytes):
            found = paths.find_files(_without_handles(files), _is_hdf5_name, "HDF5 files")
            patterns = groups if groups is None or callable(groups) else as_patterns(groups)
            keys = default_keys(found, patterns, locking) if keys is None else keys
            self._form, columns = flattened(keys)
            file_set = HDF5Files(locking=locking, use_mmap=mmap, store=store)
            stored = list(map(as_stored, columns))
            index = open_index(found, stored, patterns, file_set, began, continuous=continuous)
            # Before shapes are compared, since other genes or another grid explain more.
            claims = []
            for column_index, column in zip(index.columns, stored, strict=True):
                later_axes = () if continuous else (as_patch(column.window) or patch)[1:]
                claims.append(agreed_claims(column_index, column, later_axes))
            options = SampleOptions(
                keys=self._form.keys,
                columns=columns,
                window=patch if is_patch(window) else next(iter(patch), None),
                stride=strides if isinstance(stride, Sequence) else strides[0],
                cover=cover,
                continuous=continuous,
                cache_bytes=cache_bytes,
            )
            self._sample_reader = SampleReader(index, options, conditions)
        readers = self._sample_reader.readers
        self._stackable = all(reader.is_stackable for reader in readers)
        self._needs_lists = any(reader.needs_list for reader in readers)
        self._meanings = {}
        for key, reader in zip(self._form.keys, readers, strict=True):
            first = key.numbers[0]
            own = claims_of_key([claims[number] for number in key.numbers])
            if own or reader.categories is not None:
                listings = listings_of(index.columns[first])
                is_given = columns[first].categories is not None
                meaning = KeyMeaning(key.name, own, listings, reader.categories, is_given)
                self._meanings[key.place] = meaning

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is ConcatHDF5Dataset:  # A subclass may keep its arguments under their names.
            refuse_option(name, [self])
        super().__setattr__(name, value)

    def __len__(self) -> int:
        if self._meanings:
            check_concatenation(self)
        return self._sample_reader.length

    @property
    def sources(self) -> Sequence[Source]:
        """The `file` and `group` of each source, in order."""
        return self._sample_reader.sources

    def _named_reader(self, name: str | int | Column) -> tuple[str, ColumnReader]:
        sample_reader = self._sample_reader
        if isinstance(name, Identity):
            return path_of(name), sample_reader.identity_reader(name)
        if isinstance(name, Column):
            raise TypeError(
                "A key goes by its name or position. Only Column.SOURCE and Column.ROW are "
                "available without being keys."
            )
        if not isinstance(name, str):
            return sample_reader.names[name], sample_reader.readers[name]
        for known, reader in sample_reader.outputs:
            if known == name:
                return name, reader
        keys = listing(sample_reader.names, len(sample_reader.names))
        raise KeyError(f"There is no key {name!r}. The keys are {keys}.")

    def column(self, name: str | int | Column) -> LazyColumn:
        """Return one key as a lazy array over all files.

        Item i is its value in sample i, before any transform.

        Args:
            name: The key's name, or its position among the keys. `Column.SOURCE` and `Column.ROW`
                need not be keys. In a sum, each part numbers its own sources.
        """
        name, reader = self._named_reader(name)
        has_objects = reader.ragged or kind_of(reader.dtype) == "text"
        dtype = np.dtype(object) if has_objects else reader.dtype
        shape = () if reader.ragged else reader.shape
        path = kinds.read_path(reader)
        described = Values(
            name, shape, dtype, reader.sample_bytes, reader.describe(), path, reader.categories
        )
        sample_reader = self._sample_reader
        read = functools.partial(sample_reader.read_column, reader)
        read_part = read if reader.reads_parts else None
        plan = sample_reader.plan_runs([reader])
        run = None if plan is None else functools.partial(sample_reader.read_column_run, plan)
        uses = None
        if reader in sample_reader.readers and not isinstance(reader, IdReader | OriginReader):
            uses = functools.partial(all_from, UsedRows(sample_reader, reader))
        return LazyColumn(read, sample_reader.length, described, read_part, run, uses)

    def lengths(self, name: str | int = 0) -> Array:
        """Return the length of each sample's first axis in one key, for `BucketBatchSampler`.

        Args:
            name: The key's name, or its position in `keys`.
        """
        known, reader = self._named_reader(name)
        if reader.ragged:
            return self._sample_reader.lengths(reader)
        if reader.shape:
            return np.full(len(self), reader.shape[0])
        if kind_of(reader.dtype) not in ("ragged", "text", "bytes"):
            raise ValueError(f"{known!r} is a single value in each sample, so it has no length.")
        # HDF5 tells the length of a variable-length value only by reading it.
        column = self.column(name)
        pieces = (column[start : start + 256] for start in range(0, len(self), 256))
        return np.fromiter((len(value) for piece in pieces for value in piece), np.int64, len(self))

    def __getitem__(self, index: Any) -> Any:
        is_untransformed = self.transform is None and self.batch_transform is None
        found = self._run(index) if is_untransformed else None
        if found is not None:
            return found
        indices = row_numbers(index, len(self))
        if indices.ndim == 0:
            if is_untransformed:
                columns = self._sample_reader.read(indices[None])
                return self._form.filled(list(map(values.to_sample, columns)))
            return read_alone(self, indices[None], None, ignore_position)[0]
        batch = as_batch(self._samples(indices, None, ignore_position, as_one=True))
        if self.batch_transform is None:
            return batch
        return self.batch_transform(batch)

    def _run(self, index: Any) -> Any:
        """Return a sample or a slice as one run of rows, or None if it must be a batch."""
        sample_reader = self._sample_reader
        plan = sample_reader.run_plan
        if plan is None:
            return None
        convert: Callable[[Any], Any]
        if type(index) is slice:
            start, stop, step = index.indices(len(self))
            if step != 1 or start >= stop:
                return None
            convert = torch.from_numpy if self._stackable else values.to_batch
        elif type(index) is int and index < len(self):
            start, stop = index, index + 1
            convert = _first_tensor if self._stackable else values.to_sample
        else:
            return None
        columns: Any = sample_reader.read_run(plan, start, stop)
        if columns is None:
            return None
        if self._form.root is None:
            return convert(columns[0])
        return self._form.filled(list(map(convert, columns)))

    def _samples(
        self,
        indices: Any,
        collate_fn: object,
        on_sample: OnSample,
        sample_reader: SampleReader | None = None,
        as_one: bool = False,
    ) -> Iterable[Any]:
        sample_reader = sample_reader or self._sample_reader
        steps = steps_of(self.transform)
        columns = sample_reader.read(indices, on_sample)

        def each() -> list[Any]:
            samples = zip(*map(values.to_samples, columns), strict=True)
            return list(map(self._form.filled, samples))

        if steps and len(indices):
            return _transformed(each(), steps, sample_reader, indices, on_sample)
        if self._stackable:
            batch = self._form.filled(list(map(torch.from_numpy, columns)))
            return Stacked(batch, len(indices), each)
        # Text stays a list in our batches, which isn't quite what a collate function makes of it.
        if as_one or self._needs_lists or self.batch_transform is not None:
            batch = self._form.filled(list(map(values.to_batch, columns)))
            return Stacked(batch, len(indices), each, has_lists=self._needs_lists)
        return each()

    def _batch_step(self) -> Callable[[Any], Any] | None:
        return self.batch_transform

    def _join_key(self) -> Hashable:
        batch_step = None if self.batch_transform is None else identity_of(self.batch_transform)
        steps = map(identity_of, steps_of(self.transform))
        return self._sample_reader.likeness, self._form.root, batch_step, *steps

    def _joined(self, datasets: Sequence[Any], whole: OuterSum) -> tuple[Read, list[range]]:
        parts = [dataset._sample_reader for dataset in datasets]
        reader, spans = self._joined_reader(parts, whole)
        return functools.partial(self._samples, sample_reader=reader), [spans[one] for one in parts]

    def _joined_reader(self, needed: list[SampleReader], whole: OuterSum) -> _JoinedReader:
        """Return one reader for all the parts like this one. It halves the cost of small rows."""
        likeness = self._sample_reader.likeness
        joined = whole.memo.get(likeness)
        if joined is not None and all(map(joined.spans.__contains__, needed)):
            return joined
        ours = [one for one in whole.datasets() if isinstance(one, ConcatHDF5Dataset)]
        alike = [one._sample_reader for one in ours if one._sample_reader.likeness == likeness]
        parts = list(dict.fromkeys(alike + needed))
        spans, start = {}, 0
        for part in parts:
            spans[part] = range(start, start + part.length)
            start += part.length
        reader = parts[0] if len(parts) == 1 else SampleReader.joined(parts)
        joined = whole.memo[likeness] = _JoinedReader(reader, spans)
        return joined

    def _renumbered(self, whole: Meanings) -> "ConcatHDF5Dataset":
        keys = renumbered_keys(self._meanings, whole)
        is_subclassed = overrides(self, "__getitem__", "__getitems__")
        if is_subclassed or steps_of(self.transform) or self.batch_transform is not None:
            reason = "a part's own code or transform may count on those that it has"
            raise other_codes(whole[keys[0]].name, reason)
        categories = {}
        for key in self._form.keys:
            if key.place in keys:
                categories[key.numbers[0]] = whole[key.place].categories or []
        other = copy.copy(self)
        other._sample_reader = self._sample_reader.renumbered(categories)
        other._meanings = {**self._meanings, **{key: whole[key] for key in keys}}
        return other

    def _before_workers(self, whole: OuterSum | None) -> None:
        reader = self._sample_reader
        if whole is not None:
            reader = self._joined_reader([reader], whole).reader
        reader.list_chunks()

    def _close_files(self) -> None:
        self._sample_reader.index.files.close()

    def _storage_blocks(self) -> Blocks:
        return self._sample_reader.blocks()

    def _summary(self) -> Summary:
        files = list(dict.fromkeys(source.file for source in self.sources))
        groups = f"{counted(len(self.sources), 'group')} of " if self.sources[0].group else ""
        names = files[0] if len(files) == 1 else f"{len(files):,} files, {files[0]} to {files[-1]}"
        rows = []
        for name, reader in self._sample_reader.outputs:
            rows.append((name, reader.describe(), kinds.storage(reader), kinds.read_path(reader)))
        title = f"{type(self).__name__}: {counted(len(self), 'sample')} from {groups}{names}"
        note = f"Kernels: {extension.describe()}."
        lost = self._sample_reader.grid.lost_windows
        if lost:
            note = (
                f"The boundaries between sources cost {counted(lost, 'window')}. If the sources "
                f"are one series, continuous=True lets windows cross them.\n{note}"
            )
        short = self._sample_reader.grid.short_sources
        if short:
            note = (
                f"Sources that are shorter than the window give no samples: {short:,} of "
                f"{len(self.sources):,}.\n{note}"
            )
        short = self._sample_reader.grid.short_episodes
        if short:
            note = f"Episodes that are shorter than the window give no samples: {short:,}.\n{note}"
        return Summary(title, ("key", "sample", "storage", "read path"), rows, note)


def _is_hdf5_name(name: str) -> bool:
    return name.endswith(SUFFIXES)


def _first_tensor(rows: Array) -> torch.Tensor:
    return torch.from_numpy(rows[0, ...])


def _listed(sizes: Any) -> Any:
    return sizes.tolist() if isinstance(sizes, np.ndarray) else sizes


def _without_handles(files: Any) -> Any:
    """Return `files`, unless it has an object of h5py's, which would iterate over its names."""
    is_one = isinstance(files, str | os.PathLike | h5py.HLObject)
    entries = [files] if is_one else list(files)
    for entry in entries:
        if isinstance(entry, h5py.HLObject):
            example = repr(entry.file.filename) if entry else "file.filename"
            raise TypeError(
                f"ConcatHDF5Dataset takes the path of a file, such as {example}, and not an open "
                f"h5py.{type(entry).__name__}, because each worker has to open it for itself."
            )
    return files if is_one else entries


def _transformed(
    samples: list[Any],
    steps: Sequence[Callable[[Any], Any]],
    sample_reader: SampleReader,
    indices: Any,
    on_sample: OnSample,
) -> Iterator[Any]:
    """Yield each sample after these steps, having noted its place in case one of them fails."""
    places = sample_reader.places(indices)
    for position, (sample, (source, row)) in enumerate(zip(samples, places, strict=True)):
        on_sample(position)
        fetch.mark(str(sample_reader.sources[source]), "row", row)
        for step in steps:
            sample = step(sample)
        yield sample
    if len(samples) > 1:
        on_sample(NO_SAMPLE)
        fetch.unmark()


def first_field(dataset: ConcatHDF5Dataset) -> ColumnReader:
    """Return the reader of the dataset's first column, for the command line.

    A method would be a public name.
    """
    return dataset._sample_reader.readers[0]
