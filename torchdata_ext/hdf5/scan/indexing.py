"""From a dataset's files to its index. Only the files that the store doesn't know are scanned."""

import functools
import glob
import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py

from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, Identity, is_decoded, sample_axis
from torchdata_ext.hdf5.scan import codings, descriptions
from torchdata_ext.hdf5.scan.column_index import HDF5Files, HDF5Index
from torchdata_ext.hdf5.scan.file_scan import FileScan, ScanSummary
from torchdata_ext.hdf5.scan.keys import no_match
from torchdata_ext.hdf5.scan.layout import Element, Layout
from torchdata_ext.hdf5.scan.opening import open_file
from torchdata_ext.hdf5.scan.sources import Groups, Source, patterns_for
from torchdata_ext.storage import paths
from torchdata_ext.storage.indexing import Indexer, JoinedIndex, UnitIndex
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.remote.urls import is_url, origin
from torchdata_ext.storage.serialization import Serializer
from torchdata_ext.storage.store import digest

_VARIABLES = ("HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX", "HDF5_EXTFILE_PREFIX")
_RECORDS = (
    ScanSummary,
    Stamp,
    Layout,
    Element,
    descriptions.Description,
    descriptions.Dimension,
    descriptions.Period,
    codings.Packing,
    codings.TimeUnits,
    codings.Categories,
    codings.TextCoding,
    codings.Missing,
    codings.Positions,
)
SERIALIZER = Serializer(_RECORDS, classes=(str, bytes, h5py.Reference, h5py.RegionReference))


@functools.cache
def libraries() -> tuple[str, ...]:
    """Return the versions of the libraries that decide how a dataset is read."""
    try:
        from imagecodecs import __version__ as codecs
    except ImportError:
        codecs = ""
    return h5py.__version__, h5py.version.hdf5_version, codecs


def _scanned_options(column: Column) -> Any:
    """Return the options of a column that a scan looks at.

    The others may differ from one open to the next.
    """
    return (
        isinstance(column, Identity),
        column.dtype is bytes,
        is_decoded(column),
        column.join,
        column.path,
        column.align,
        sample_axis(column),
        column.whole,
        column.attribute,
        column.decode,
        column.offsets,
    )


def _holder(column: Column, path: str) -> str:
    """Return the file that holds a column for this main file."""
    if column.file is None:
        return path
    # A `Path` would fold the slashes after a URL's scheme, so the function gets only what follows
    # the host.
    host = origin(path) if is_url(path) else ""
    given = os.fspath(column.file(Path(path.removeprefix(host))))
    if host and not is_url(given):
        companion = host + Path(given).as_posix()
    else:
        companion = paths.absolute(paths.name_of(given))
    if not paths.is_file(companion):
        raise FileNotFoundError(
            f"{companion} is missing. It should have {column.path!r} for {path}."
        )
    return companion


class _HDF5Indexer(Indexer):
    """This indexer's units are the main files.

    A user's functions run at every open, and in this process.
    """

    packages = ("hdf5", "compose")
    serializer = SERIALIZER

    def __init__(
        self,
        paths: list[str],
        columns: Sequence[Column],
        groups: Groups | None,
        files: HDF5Files,
        continuous: bool,
    ) -> None:
        self._columns, self._groups, self._continuous = columns, groups, continuous
        self._locking = files.locking
        self._asked: list[tuple[Sequence[str] | None, list[str]]] = []
        """Each file's patterns and holders, if they come from a user's function."""
        if callable(groups) or any(column.file is not None for column in columns):
            self._asked = list(map(self._ask, paths))
        variants = [digest(json.dumps(asked)) for asked in self._asked] or [""] * len(paths)
        patterns = None if callable(groups) else groups
        options = list(map(_scanned_options, columns)), patterns, continuous
        versions = libraries() if files.store else ()
        variables = list(map(os.environ.get, _VARIABLES))
        super().__init__(files.store, (options, versions, variables), paths, variants)
        self._written = _files_being_written() if files.store else set()

    def _ask(self, path: str) -> tuple[Sequence[str] | None, list[str]]:
        groups = self._groups
        if callable(groups):
            groups = patterns_for(open_file(path, self._locking), path, groups)
        try:
            return groups, [_holder(column, path) for column in self._columns]
        except Exception:
            # A file without sources needs no companion.
            if groups is None or FileScan([], self._locking).run(path, groups, []).table.length:
                raise
            return groups, []

    def scan(self, number: int) -> UnitIndex:
        path = self.names[number]
        if self._asked:
            patterns, holders = self._asked[number]
        else:
            assert not callable(self._groups)
            patterns, holders = self._groups, [path] * len(self._columns)
        scan = FileScan(self._columns, self._locking, self._continuous)
        return scan.run(path, patterns, holders)

    def is_current(self, stored: JoinedIndex, number: int) -> bool:
        return self._written.isdisjoint(stamp.inode for stamp in stored.summaries[number].stamps)


def _files_being_written() -> set[int]:
    """Return the inodes of the files that h5py has open for writing here.

    Their data may not be on disk yet.
    """
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP
    handles = map(h5py.h5i.get_file_id, h5py.h5f.get_obj_ids(types=kinds))
    names = {handle.name for handle in handles if handle.get_intent() & h5py.h5f.ACC_RDWR}
    return {os.stat(name).st_ino for name in names if os.path.exists(name)}


def open_index(
    paths: list[str],
    columns: Sequence[Column],
    groups: Groups | None,
    files: HDF5Files,
    began: float,
    *,
    continuous: bool,
) -> HDF5Index:
    """Index these files, and add them to `files`. The open `began` at that time."""
    found = _HDF5Indexer(paths, columns, groups, files, continuous).run(began)
    if groups is not None:
        if not found.table.length:
            raise no_match(paths, groups, files.locking)
        _check_groups(paths, found.summaries, groups)
    return _index(found, files)


def index_of_source(source: Source, column: Column, locking: bool | None) -> HDF5Index:
    """Index one more column of one source."""
    patterns = [glob.escape(source.group)] if source.group else None
    found = FileScan([column], locking).run(source.file, patterns, [source.file])
    return _index(JoinedIndex.of([found]), HDF5Files(locking=locking, use_mmap=False))


def _index(found: JoinedIndex, files: HDF5Files) -> HDF5Index:
    for summary in found.summaries:
        numbers = [files.add(paths.reachable(stamp)) for stamp in summary.stamps]
        for file, needed in summary.needs:
            files.needs.setdefault(numbers[file], set()).add(numbers[needed])
    return HDF5Index(files, found.table)


def _check_groups(paths: list[str], summaries: list[ScanSummary], groups: Groups) -> None:
    """Refuse to leave out a group or a file.

    A list is for all the files together, and a function speaks of each.
    """
    if callable(groups):
        for path, own in zip(paths, summaries, strict=True):
            if own.missing:
                lost = listing(own.missing, len(own.missing))
                raise DataError(
                    f"{path} lacks {lost}, which groups= gave for it. Return only names that it "
                    "has."
                )
        return
    absent = Counter(name for own in summaries for name in dict.fromkeys(own.missing))
    nowhere = [name for name, count in absent.items() if count == len(paths)]
    if nowhere:
        raise DataError(
            f"groups= names {listing(nowhere, len(nowhere))}, which neither {paths[0]} nor any "
            "other file has. Correct the names, or leave them out."
        )
    unmatched = [path for path, own in zip(paths, summaries, strict=True) if own.is_unmatched]
    if unmatched:
        raise DataError(
            f"Nothing matches groups= in {len(unmatched):,} of {len(paths):,} files, such as "
            f"{unmatched[0]}. Widen the pattern or leave those files out. A function as groups= "
            "may return no names for a file."
        )
