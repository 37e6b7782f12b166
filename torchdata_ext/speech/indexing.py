"""Indexing a corpus one manifest or shard at a time, so that an earlier open's work can be used again."""

import functools
import importlib.util
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.speech import measuring
from torchdata_ext.speech.containers import Container
from torchdata_ext.speech.manifests import stored
from torchdata_ext.speech.manifests.index import Index
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.sources import Builder, Sources, Unit, note_gaps, reading_of
from torchdata_ext.speech.measuring import Measured
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.indexing import Indexer, Unstorable
from torchdata_ext.storage.store import Store, digest


class _Summary(NamedTuple):
    """A summary holds what one unit adds to the index besides its rows."""

    first: int
    stop: int
    first_without_text: str
    notes: dict[str, str]
    fields: Any
    without_manifest: str


class _Piece(NamedTuple):
    """A piece is a frozen index, of which the rows that the summaries give are meant."""

    utterances: Index
    measured: Measured
    """Its rows count from the first of those."""
    summaries: list[_Summary]


def _indexed(unit: Unit, root: PathLike | None, roles: Roles) -> tuple[Index, _Summary]:
    builder = Builder(root, roles)
    builder.add(unit)
    index = builder.index
    index.freeze()
    seen = roles.fields.seen()
    return index, _Summary(0, len(index), index.first_without_text, index.notes, seen, builder.without_manifest)


class _Indexer(Indexer[_Piece]):
    """This indexer's units are manifests and shards, runs of audio files, and runs of dicts."""

    packages = ("speech", "audio")

    def __init__(self, store: Store | None, sources: Sources, roles: Roles, raw_rate: int) -> None:
        source, root, splits = sources
        self._raw_rate, self._known, self._pid = raw_rate, dict[int, float](), os.getpid()
        self._jobs: list[Callable[[], tuple[Index, _Summary]]] = []
        lister, names, variants = Builder(root, roles.anew()), [], []
        for unit in lister.units(source, splits):
            self._jobs.append(job := functools.partial(lambda unit: _indexed(unit, root, roles.anew()), unit))
            if isinstance(unit, str):
                name, variant = str(unit), json.dumps(reading_of(unit, root))
            elif isinstance(unit, list):
                name, variant = os.path.dirname(os.path.commonprefix(unit)), digest("\0".join(unit))  # noqa: RUF071
            else:  # An iterator can be read only now, and only once.
                name, variant, self._jobs[-1] = "dicts", "", functools.partial(_unchecked, job())
            names.append(name)
            variants.append(variant)
        self.notes = lister.index.notes
        options = sorted(roles.chosen.items()), roles.fields.names, roles.audio_fields, int(raw_rate)
        super().__init__(store, (options, os.path.expanduser("~"), _decoders() if store else None), names, variants)

    def scan(self, number: int) -> _Piece:
        taken = (access := paths.current_access()).secrets_taken
        index, summary = self._jobs[number]()
        if access.secrets_taken != taken:  # The index lacks its URLs' signatures, and only this process has them.
            dependencies.never_holds()
            if os.getpid() != self._pid:
                raise Unstorable("The parent must read this unit itself.")
        return _Piece(index, measuring.measure(index, self._raw_rate, self._known), [summary])

    def join(self, pieces: Sequence[_Piece]) -> _Piece:
        if len(pieces) == 1 and pieces[0].summaries[0][:2] == (0, len(pieces[0].utterances)):
            return pieces[0]
        index, summaries, columns = Index(), [], []
        for other, measured, (summary,) in pieces:
            first = len(index)
            index.extend(other, summary.first, summary.stop)
            summaries.append(summary._replace(first=first, stop=len(index)))
            columns.append(measured._replace(rows=measured.rows + first))
        index.freeze()
        return _Piece(index, Measured(*map(np.concatenate, zip(*columns, strict=True))), summaries)

    def split(self, whole: _Piece, number: int) -> _Piece:
        summary = whole.summaries[number]
        return _Piece(whole.utterances, whole.measured.between(summary.first, summary.stop), [summary])

    def encode(self, whole: _Piece) -> tuple[Any, dict[str, Array]]:
        meta, arrays = stored.encoded(whole.utterances)
        return [meta, whole.summaries], arrays | whole.measured._asdict()

    def decode(self, meta: Any, arrays: dict[str, Array]) -> _Piece:
        measured = Measured(*(arrays[name] for name in Measured._fields))
        return _Piece(stored.decoded(meta[0], arrays), measured, [_Summary(*one) for one in meta[1]])

    def is_current(self, whole: _Piece, number: int) -> bool:
        return measuring.is_current(whole.utterances, self.split(whole, number).measured, whole.summaries[number].first)

    def learn_from(self, whole: _Piece) -> None:
        self._known = whole.measured.by_key()


def _unchecked(indexed: tuple[Index, _Summary]) -> tuple[Index, _Summary]:
    dependencies.never_holds()
    return indexed


@functools.cache
def _decoders() -> list[str]:
    """Return what changes when a package that measures durations is installed or replaced, without importing it."""
    specs = map(importlib.util.find_spec, measuring.DECODERS)
    return [dependencies.signature(spec.origin or "").rsplit(" ", 2)[0] if spec else "" for spec in specs]


def open_index(sources: Sources, roles: Roles, raw_rate: int, store: Store | None) -> tuple[Index, tuple[Array, Array]]:
    """Return what `build_index` does, and the rows whose durations had to be measured, with their seconds."""
    began = time.perf_counter()
    indexer = _Indexer(store, sources, roles, raw_rate)
    index, measured, summaries = indexer.run(began)
    index.notes = indexer.notes
    for one in (index, *index.audio_fields.values()):
        for number, place in enumerate(one.places):
            if isinstance(place, Container):
                one.places[number] = place._replace(stamp=paths.reachable(place.stamp))
    for summary in summaries:
        roles.fields.add_seen(summary.fields)
        index.lacks_text(summary.first_without_text)
        for kind, text in summary.notes.items():
            index.note(kind, text)
    note_gaps(index, roles, next((one.without_manifest for one in summaries if one.without_manifest), ""))
    return index, (measured.rows, measured.seconds)
