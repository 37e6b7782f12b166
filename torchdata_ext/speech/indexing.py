"""Indexing a corpus one manifest or shard at a time, so that a later open can use the work again.

Durations that a manifest doesn't give are measured, and kept in a form that such an open can check.
"""

import contextlib
import functools
import hashlib
import importlib.util
import json
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.audio.recording import Damaged
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.speech.containers import AudioContainer
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.manifests.index import CorpusIndex, decode_index, encode_index
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.sources import (
    CorpusSources,
    IndexBuilder,
    Unit,
    note_gaps,
    reading_of,
)
from torchdata_ext.speech.remote import has_loose_objects
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.forking import map_in_processes
from torchdata_ext.storage.indexing import Indexer, Unstorable
from torchdata_ext.storage.remote.batches import map_in_threads
from torchdata_ext.storage.store import Store, digest

DECODERS = ("soundfile", "miniaudio", "av")
"""The packages on whose versions a measured duration depends."""

_NEVER = 0  # The key of a file that had not settled.


class Measured(NamedTuple):
    """These are the rows of an index whose durations were measured, in rising order."""

    rows: Array
    seconds: Array
    """NaN where that failed. Every open tries again, and so has its own error to report."""
    keys: Array
    """For a loose file, a digest of all that its duration follows from.

    A container is checked as a whole instead.
    """

    def between(self, first: int, stop: int) -> "Measured":
        """Return those of these rows, counted from `first`."""
        own = slice(*self.rows.searchsorted([first, stop]))
        return Measured(self.rows[own] - first, self.seconds[own], self.keys[own])

    def by_key(self) -> dict[int, float]:
        known = (self.keys != _NEVER) & ~np.isnan(self.seconds)
        return dict(zip(self.keys[known].tolist(), self.seconds[known].tolist(), strict=True))


def _key(index: CorpusIndex, row: int, since: int | None = None) -> int:
    path = index.path(row)
    if (signature := dependencies.signature(path, since)) == dependencies.UNSETTLED:
        return _NEVER
    times = sorted(
        (role, value)
        for role, values in index.times.items()
        if not math.isnan(value := values.item(row))
    )
    return int.from_bytes(
        hashlib.blake2b(ascii((path, signature, times)).encode(), digest_size=8).digest()
    )


def are_current(index: CorpusIndex, measured: Measured, first: int) -> bool:
    """Return whether the loose files among these rows, which count from `first`, are still as they
    were measured.
    """
    loose = np.asarray(index.entry)[measured.rows + first] == 0
    if has_loose_objects(index):
        paths.look_up(map(index.path, map(int, measured.rows[loose] + first)))
    pairs = zip(map(int, measured.rows[loose] + first), map(int, measured.keys[loose]), strict=True)
    return all(key != _NEVER and key == _key(index, row) for row, key in pairs)


def measure(index: CorpusIndex, raw_rate: int, known: Mapping[int, float]) -> Measured:
    """Measure the rows that have no duration, except for loose files whose keys are `known`."""
    corpus, watch = Corpus(index, raw_rate), dependencies.current()
    rows = np.flatnonzero(np.isnan(corpus.stated_durations()))

    def one(position: int) -> tuple[float, int]:
        row = rows.item(position)
        key = _NEVER if watch is None or index.entry[row] else _key(index, row, watch.began)
        with contextlib.suppress(Damaged):
            return known[key] if key in known else corpus.seconds(row), key
        return math.nan, key

    each = (map_in_threads if corpus.is_remote else map_in_processes)(one, range(len(rows)))
    found = progress(each, "Reading durations", "utterance", len(rows))
    table = np.fromiter(found, [("seconds", np.float64), ("keys", np.uint64)])
    return Measured(rows, table["seconds"], table["keys"])


class _UnitSummary(NamedTuple):
    """A summary holds what one unit adds to the index besides its rows."""

    first: int
    stop: int
    first_without_text: str
    notes: dict[str, str]
    fields: Any
    without_manifest: str


class _IndexedUnits(NamedTuple):
    """This is a frozen index, of which the rows that the summaries give are meant."""

    utterances: CorpusIndex
    measured: Measured
    """Its rows count from the first of those."""
    summaries: list[_UnitSummary]


def _indexed(unit: Unit, root: PathLike | None, roles: Roles) -> tuple[CorpusIndex, _UnitSummary]:
    roles = roles.anew()  # What it notes of the fields must be of this unit alone.
    builder = IndexBuilder(root, roles)
    builder.add(unit)
    index = builder.index
    index.freeze()
    summary = _UnitSummary(
        first=0,
        stop=len(index),
        first_without_text=index.first_without_text,
        notes=index.notes,
        fields=roles.fields.seen(),
        without_manifest=builder.without_manifest,
    )
    return index, summary


class _CorpusIndexer(Indexer[_IndexedUnits]):
    """This indexer's units are manifests and shards, runs of audio files, and runs of dicts."""

    packages = ("speech", "audio")

    def __init__(
        self, store: Store | None, sources: CorpusSources, roles: Roles, raw_rate: int
    ) -> None:
        self._raw_rate, self._known, self._pid = raw_rate, dict[int, float](), os.getpid()
        self._jobs: list[Callable[[], tuple[CorpusIndex, _UnitSummary]]] = []
        root, names, variants = sources.root, [], []
        lister = IndexBuilder(root, roles.anew())
        for unit in lister.units(sources.source, sources.splits):
            job = functools.partial(_indexed, unit, root, roles)
            if isinstance(unit, str):
                names.append(str(unit))
                variants.append(json.dumps(reading_of(unit, root)))
            elif isinstance(unit, list):
                names.append(os.path.dirname(os.path.commonprefix(unit)))  # noqa: RUF071
                variants.append(digest("\0".join(unit)))
            else:  # An iterator can be read only now, and only once.
                job = functools.partial(_unchecked, job())
                names.append("dicts")
                variants.append("")
            self._jobs.append(job)
        self.notes = lister.index.notes
        options = (
            sorted(roles.chosen.items()),
            roles.fields.names,
            roles.audio_fields,
            int(raw_rate),
        )
        super().__init__(
            store,
            (options, os.path.expanduser("~"), _decoders() if store else None),
            names,
            variants,
        )

    def scan(self, number: int) -> _IndexedUnits:
        access = paths.current_access()
        taken = access.secrets_taken
        index, summary = self._jobs[number]()
        # The index lacks its URLs' signatures, and only this process has them.
        if access.secrets_taken != taken:
            dependencies.never_holds()
            if os.getpid() != self._pid:
                raise Unstorable("The parent must read this unit itself.")
        return _IndexedUnits(index, measure(index, self._raw_rate, self._known), [summary])

    def join(self, pieces: Sequence[_IndexedUnits]) -> _IndexedUnits:
        if len(pieces) == 1 and pieces[0].summaries[0][:2] == (0, len(pieces[0].utterances)):
            return pieces[0]
        index, summaries, columns = CorpusIndex(), [], []
        for other, measured, (summary,) in pieces:
            first = len(index)
            index.extend(other, summary.first, summary.stop)
            summaries.append(summary._replace(first=first, stop=len(index)))
            columns.append(measured._replace(rows=measured.rows + first))
        index.freeze()
        return _IndexedUnits(
            index, Measured(*map(np.concatenate, zip(*columns, strict=True))), summaries
        )

    def split(self, whole: _IndexedUnits, number: int) -> _IndexedUnits:
        summary = whole.summaries[number]
        return _IndexedUnits(
            whole.utterances, whole.measured.between(summary.first, summary.stop), [summary]
        )

    def encode(self, whole: _IndexedUnits) -> tuple[Any, dict[str, Array]]:
        meta, arrays = encode_index(whole.utterances)
        return [meta, whole.summaries], arrays | whole.measured._asdict()

    def decode(self, meta: Any, arrays: dict[str, Array]) -> _IndexedUnits:
        measured = Measured(*(arrays[name] for name in Measured._fields))
        return _IndexedUnits(
            decode_index(meta[0], arrays), measured, [_UnitSummary(*one) for one in meta[1]]
        )

    def is_current(self, whole: _IndexedUnits, number: int) -> bool:
        return are_current(
            whole.utterances, self.split(whole, number).measured, whole.summaries[number].first
        )

    def learn_from(self, whole: _IndexedUnits) -> None:
        self._known = whole.measured.by_key()


def _unchecked(indexed: tuple[CorpusIndex, _UnitSummary]) -> tuple[CorpusIndex, _UnitSummary]:
    dependencies.never_holds()
    return indexed


@functools.cache
def _decoders() -> list[str]:
    """Return what changes when a package that measures durations is installed or replaced, without
    importing it.
    """
    specs = map(importlib.util.find_spec, DECODERS)
    return [
        dependencies.signature(spec.origin or "").rsplit(" ", 2)[0] if spec else ""
        for spec in specs
    ]


def open_index(
    sources: CorpusSources, roles: Roles, raw_rate: int, store: Store | None
) -> tuple[CorpusIndex, tuple[Array, Array]]:
    """Return what `build_index` does, and the rows whose durations had to be measured, with their
    seconds.
    """
    began = time.perf_counter()
    indexer = _CorpusIndexer(store, sources, roles, raw_rate)
    index, measured, summaries = indexer.run(began)
    index.notes = indexer.notes
    for one in (index, *index.audio_fields.values()):
        for number, place in enumerate(one.places):
            if isinstance(place, AudioContainer):
                one.places[number] = place._replace(stamp=paths.reachable(place.stamp))
    for summary in summaries:
        roles.fields.add_seen(summary.fields)
        index.lacks_text(summary.first_without_text)
        for kind, text in summary.notes.items():
            index.note(kind, text)
    note_gaps(
        index, roles, next((one.without_manifest for one in summaries if one.without_manifest), "")
    )
    return index, (measured.rows, measured.seconds)
