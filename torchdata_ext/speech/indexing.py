"""Opening a corpus through the store, so that a later open can use each unit's index again.

Durations that a manifest doesn't give are measured, and so are the lengths of stored arrays. They
are kept in the column `measured` of the corpus's table or the field's, whose `size` is NaN where
that failed, so that every open has its own error to report. Its `key` is a digest of all that a
loose file's size follows from. A container is checked as a whole.
"""

import contextlib
import functools
import hashlib
import importlib.util
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from torchdata_ext.audio.recording import Damaged
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.speech.containers import ContainerFile, Folder, TemporaryFiles
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.locations import RowLocations
from torchdata_ext.speech.manifests.formats import Formats
from torchdata_ext.speech.manifests.index import CorpusIndex
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.sources import (
    CorpusSources,
    UnitReader,
    UnitSummary,
    corpus_index,
    reading_of,
    units,
)
from torchdata_ext.speech.remote import has_loose_objects
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.dependencies import folder_of
from torchdata_ext.storage.forking import map_in_processes
from torchdata_ext.storage.indexing import Indexer, JoinedIndex, UnitIndex
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.remote.threads import map_in_threads
from torchdata_ext.storage.serialization import Serializer, Unstorable
from torchdata_ext.storage.store import Store, digest
from torchdata_ext.storage.table import IndexTable

DECODERS = ("soundfile", "miniaudio", "av")
"""The packages on whose versions a measured duration depends."""

_NO_KEY = 0
_UNSETTLED = 1  # The key of a file that could still change without showing it.


def _key(index: CorpusIndex, row: int, since: int | None = None) -> int:
    path = index.path(row)
    signature = dependencies.signature(path, since)
    if signature == dependencies.UNSETTLED:
        return _UNSETTLED
    times = [(role, values.item(row)) for role, values in sorted(index.times.items())]
    given = [(role, value) for role, value in times if not math.isnan(value)]
    text = ascii((path, signature, given))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _hashes(paths: Iterable[str]) -> Array:
    return np.fromiter(map(hash, paths), np.int64)


def _measure_all(
    table: IndexTable, raw_rate: int, known: Mapping[int, float], *, is_windowed: bool
) -> None:
    """Measure the rows that have no duration, and the arrays that have no length.

    For windows, measure each recording in place of the rows.
    """
    corpus = Corpus(CorpusIndex(table), raw_rate)
    if corpus.has_audio and is_windowed:
        stated = np.zeros(len(corpus.index))
        stated[corpus.index.recordings()] = np.nan
        _measure(table, corpus, stated, corpus.recording_seconds, known)
    elif corpus.has_audio:
        _measure(table, corpus, corpus.stated_durations(), corpus.seconds, known)
    for name, field in corpus.array_fields.items():
        _measure(table["array_fields"][name], field, field.stated_lengths(), field.length, known)


def _measured_tables(table: IndexTable) -> list[IndexTable]:
    tables = [table, *table.table("array_fields").columns.values()]
    return [one for one in tables if "measured" in one.columns]


def _measure(
    table: IndexTable,
    stored: RowLocations,
    stated: Array,
    measure: Callable[[int], float],
    known: Mapping[int, float],
) -> None:
    """Measure the rows that have no `stated` size, except loose files whose keys are `known`."""
    index, log = stored.index, dependencies.current()
    rows = np.flatnonzero(np.isnan(stated))
    if not len(rows):
        return

    def one(position: int) -> tuple[float, int]:
        row, key = rows.item(position), _NO_KEY
        if log is not None and not index.entry[row]:
            key = _key(index, row, log.began)
        if key in known:
            return known[key], key
        with contextlib.suppress(Damaged):
            return measure(row), key
        return math.nan, key

    spread = map_in_threads if stored.is_remote else map_in_processes
    results = progress(spread(one, range(len(rows))), "Reading lengths", "utterance", len(rows))
    found = np.fromiter(results, [("size", np.float64), ("key", np.uint64)])
    sizes = np.full(len(index), np.nan)
    keys = np.full(len(index), _NO_KEY, np.uint64)
    sizes[rows], keys[rows] = found["size"], found["key"]
    table.columns["measured"] = IndexTable(len(index), {"size": sizes, "key": keys})


def _is_as_measured(table: IndexTable) -> bool:
    index, keys = CorpusIndex(table), table["measured"]["key"]
    rows = np.flatnonzero(keys != _NO_KEY)
    if len(rows) and has_loose_objects(index):
        paths.look_up(map(index.path, map(int, rows)))
    if (keys == _UNSETTLED).any():
        return False
    return all(keys.item(row) == _key(index, row) for row in map(int, rows))


class _CorpusIndexer(Indexer):
    """This indexer's units are manifests and shards, runs of audio files, and runs of dicts."""

    packages = ("speech", "audio")
    serializer = Serializer((UnitSummary, Folder, ContainerFile, Stamp))

    def __init__(
        self, store: Store | None, sources: CorpusSources, roles: Roles, raw_rate: int
    ) -> None:
        self._root, self._roles, self._raw_rate = sources.root, roles, raw_rate
        self._opener = os.getpid()
        self._known: dict[int, float] = {}
        self._units: list[Any] = []
        self.notes: dict[str, str] = {}
        self.copies = TemporaryFiles()
        names, variants = [], []
        for unit in units(sources, Formats(roles.anew()), self.notes):
            if isinstance(unit, str):
                names.append(str(unit))
                variants.append(json.dumps(reading_of(unit, self._root)))
                self._units.append(unit)
            elif isinstance(unit, list):
                names.append(os.path.dirname(os.path.commonprefix(unit)))  # noqa: RUF071
                variants.append(digest("\0".join(unit)))
                self._units.append(unit)
            else:  # An iterator can be read only now, and no file vouches for a `Dataset`.
                names.append("dicts")
                variants.append("")
                self._units.append(UnitReader(self._root, roles, copies=self.copies).read(unit))
        fields = roles.fields.names, roles.audio_fields, roles.array_fields
        asked = sorted(roles.chosen.items()), fields, int(raw_rate), roles.is_windowed
        options = asked, os.path.expanduser("~"), _decoders() if store else None
        super().__init__(store, options, names, variants)

    def scan(self, number: int) -> UnitIndex:
        found = self._units[number]
        if isinstance(found, UnitIndex):
            dependencies.never_holds()
        else:
            found = self._read(found)
        _measure_all(found.table, self._raw_rate, self._known, is_windowed=self._roles.is_windowed)
        return found

    def _read(self, unit: str | list[str]) -> UnitIndex:
        access = paths.current_access()
        taken = access.secrets_taken
        found = UnitReader(self._root, self._roles).read(unit)
        # The index lacks its URLs' signatures, and only this process has them.
        if access.secrets_taken != taken:
            dependencies.never_holds()
            if os.getpid() != self._opener:
                raise Unstorable("The parent must read this unit itself.")
        return found

    def is_current(self, stored: JoinedIndex, number: int) -> bool:
        """Return whether the unit's loose files are still as they were measured."""
        if not _measured_tables(stored.table):
            return True
        return all(map(_is_as_measured, _measured_tables(stored.unit(number).table)))

    def still_has_files(self, stored: JoinedIndex, number: int, folders: list[str]) -> bool:
        """Compare hashes, since millions of paths would take gigabytes."""
        try:
            listed = [_hashes(map(folder.__add__, os.listdir(folder))) for folder in folders]
        except OSError:
            return False
        index, changed = CorpusIndex(stored.unit(number).table), set(folders)
        needed = [np.empty(0, np.int64)]
        for one in index.with_fields():
            for some in one.loose_paths():
                needed.append(_hashes(path for path in some if folder_of(path) in changed))
        return bool(np.isin(np.concatenate(needed), np.concatenate(listed)).all())

    def learn_from(self, outdated: JoinedIndex) -> None:
        for table in _measured_tables(outdated.table):
            keys, sizes = table["measured"]["key"], table["measured"]["size"]
            is_known = (keys > _UNSETTLED) & ~np.isnan(sizes)
            self._known.update(zip(keys[is_known].tolist(), sizes[is_known].tolist(), strict=True))


@functools.cache
def _decoders() -> list[str]:
    """Return what changes when a decoder is installed or replaced, without importing any."""
    signatures = []
    for spec in map(importlib.util.find_spec, DECODERS):
        signature = dependencies.signature(spec.origin or "") if spec else ""
        signatures.append(signature.rsplit(" ", 2)[0])
    return signatures


def open_index(
    sources: CorpusSources, roles: Roles, raw_rate: int, store: Store | None
) -> CorpusIndex:
    """Return a corpus's index, with the durations and lengths that had to be measured."""
    began = time.perf_counter()
    indexer = _CorpusIndexer(store, sources, roles, raw_rate)
    joined = indexer.run(began)
    index = corpus_index(joined, roles, indexer.notes)
    for one in index.with_fields():
        for number, place in enumerate(one.places):
            if isinstance(place, ContainerFile):
                one.places[number] = place._replace(stamp=paths.reachable(place.stamp))
    index.copies = indexer.copies
    return index
