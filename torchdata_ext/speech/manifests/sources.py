"""From what the user points at, to an index of utterances.

`units` divides a source into parts that can be indexed by themselves, a `UnitReader` indexes each,
and `corpus_index` puts the results together.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compat import hugging_face_datasets, lhotse_private
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import TemporaryFiles, open_seqbin
from torchdata_ext.speech.manifests import arrow, hugging_face, transcripts
from torchdata_ext.speech.manifests.across_lines import AcrossLines
from torchdata_ext.speech.manifests.folders import FolderScanner, FoundManifest
from torchdata_ext.speech.manifests.formats import Formats, is_recording
from torchdata_ext.speech.manifests.index import NOWHERE, CorpusIndex, IndexWriter
from torchdata_ext.speech.manifests.json_files import dict_records
from torchdata_ext.speech.manifests.lhotse import without_paired_recordings
from torchdata_ext.speech.manifests.locate import Bases, Locator, bases_of
from torchdata_ext.speech.manifests.records import AUDIO, Block, Records
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.schema import AUDIO_OFF, SchemaCache
from torchdata_ext.speech.manifests.splits import SplitByLine
from torchdata_ext.speech.manifests.text import Rejects, place_of
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.indexing import JoinedIndex, UnitIndex

CorpusSource = PathLike | Iterable[Any]


class DatasetUnit(NamedTuple):
    """This marks a Hugging Face `Dataset` among the units."""

    dataset: Any


Unit = str | list[str] | Iterator[Any] | DatasetUnit
"""What can be indexed by itself: a manifest, a shard, a run of audio files or dicts,
a `Dataset`.
"""

_DICTS = "the source's dicts"  # Errors name them so, in place of a manifest's path.


class CorpusSources(NamedTuple):
    """The user asks for these to be indexed: a source, its `root`, and some splits or none."""

    source: CorpusSource
    root: PathLike | None = None
    splits: tuple[str, ...] = ()


class UnitSummary(NamedTuple):
    """A summary holds what one unit adds to the index besides its rows."""

    notes: dict[str, str]
    """Warnings for the user, by kind."""
    first_without_text: str
    """The line or file of the first row that has none."""
    without_manifest: str
    """The first file that has no manifest."""
    not_audio: list[str]
    """The fields that looked like audio or arrays, but whose files weren't found."""
    fields: Any
    """What `Fields.seen` gave."""


def _is_path(entry: object) -> bool:
    return isinstance(entry, str | os.PathLike)


def _is_audio(path: str) -> bool:
    return path.lower().endswith(AUDIO) or is_recording(path)


def units(sources: CorpusSources, formats: Formats, notes: dict[str, str]) -> Iterator[Unit]:
    """Yield the units that a source stands for, and add any warnings to `notes`.

    A run of dicts must be read before the next unit is asked for.
    """
    is_empty = True
    for kind, entries in itertools.groupby(_entries(sources.source), _kind):
        is_empty = False
        if kind == "path":
            scanner = FolderScanner(formats, sources.splits, notes.setdefault)
            files = [path for one in entries for path in scanner.files_of(one)]
            yield from _file_units(without_paired_recordings(files))
        elif kind == "DatasetDict":
            for whole in entries:
                names = hugging_face.chosen_splits("The DatasetDict", sources.splits, list(whole))
                yield from (DatasetUnit(whole[name]) for name in names)
        elif kind == "Dataset":
            if sources.splits:  # Its own `split` says "train" for both parts of train_test_split.
                raise ValueError("A Dataset is one split. Leave out split=, or give a DatasetDict.")
            yield from map(DatasetUnit, entries)
        elif sources.splits:
            raise ValueError(
                "split= is for folders and files. Leave out the dicts of the other splits instead."
            )
        elif kind == "CutSet":
            yield from map(_cuts_of, entries)
        else:
            yield entries
    if is_empty:
        raise ValueError("The list of sources is empty.")


def _kind(entry: object) -> str:
    if type(entry) is dict:
        return "dict"
    if _is_path(entry):
        return "path"
    for name in ("Dataset", "DatasetDict"):
        if hugging_face_datasets.is_instance(entry, name):
            return name
    if lhotse_private.is_lhotse_object(entry) and hasattr(entry, "to_dicts"):
        return "CutSet"
    return "dict"


def _entries(source: Any) -> Iterable[Any]:
    """Return a source as a list of sources."""
    if _kind(source) != "dict":
        return [source]
    streams = ("IterableDataset", "IterableDatasetDict")
    if any(hugging_face_datasets.is_instance(source, name) for name in streams):
        remedy = "Load it without streaming=True, or run `torchdata-ext pack` on its files."
        raise TypeError(f"The source is a stream, which allows no seeking. {remedy}")
    if hasattr(source, "columns"):  # A table would yield the names of its columns.
        remedy = "Give a list with a dict for each utterance, such as pandas' to_dict('records')."
        raise TypeError(f"The source is a {type(source).__name__}. {remedy}")
    return source


def _cuts_of(cuts: Any) -> Iterator[Any]:
    if lhotse_private.is_endless(cuts):
        raise ValueError(
            f"This {type(cuts).__name__} never ends. Leave out repeat() and infinite_mux(): a "
            "sampler goes through the epochs, and Mix weights corpora."
        )
    return iter(cuts)


def _file_units(files: list[str]) -> Iterator[Unit]:
    for are_audio, some in itertools.groupby(files, _is_audio):
        run = list(some)
        if are_audio:
            yield run
        else:
            yield from run


def reading_of(manifest: str, root: PathLike | None) -> tuple[list[str], tuple[str, ...] | None]:
    """Return where a manifest's relative paths may start, and any splits to pick from its lines."""
    if isinstance(manifest, FoundManifest):
        return bases_of(manifest, root, manifest.folder), manifest.line_splits
    return bases_of(manifest, root), None


class UnitReader:
    """A reader indexes one unit.

    Args:
        rejects: If it is tolerant, bad lines and files go there instead of raising, and missing
            audio fails only when it is read.
        scratch: A folder to which the audio of parquet files and compressed archives is copied.
        copies: Where to copy what a `Dataset` has only in memory.
    """

    def __init__(
        self,
        root: PathLike | None,
        roles: Roles,
        rejects: Rejects | None = None,
        scratch: str | None = None,
        copies: TemporaryFiles | None = None,
    ) -> None:
        self._root, self._copies = root, copies or TemporaryFiles()
        self._roles = roles.anew()  # What it notes of the fields must be of this unit alone.
        self._formats = Formats(self._roles, scratch)
        self._rejects = rejects or Rejects(tolerant=False)
        self._writer = IndexWriter()
        self._notes: dict[str, str] = {}
        self._not_audio: list[str] = []
        self._first_without_text = self._without_manifest = ""

    def read(self, unit: Unit) -> UnitIndex:
        if isinstance(unit, str):
            try:
                self._add_file(unit)
            except (DataError, OSError) as error:
                self._rejects.add(unit, "the file", error)
        elif isinstance(unit, list):
            self._add_recordings(unit)
        elif isinstance(unit, DatasetUnit):
            runs = arrow.dataset_records(unit.dataset, self._roles, self._copies)
            self._add_manifest(arrow.DATASET, bases_of(arrow.DATASET, self._root), runs)
        else:
            bases = bases_of(_DICTS, self._root)
            runs = self._formats.in_dialect(_DICTS, bases, dict_records(_DICTS, unit))
            self._add_manifest(_DICTS, bases, runs)
        summary = UnitSummary(
            notes=self._notes,
            first_without_text=self._first_without_text,
            without_manifest=self._without_manifest,
            not_audio=self._not_audio,
            fields=self._roles.fields.seen(),
        )
        return UnitIndex(self._writer.finish(), summary)

    def _add_recordings(self, paths: list[str]) -> None:
        texts = None
        if self._roles.chosen.get("text", "text") is not None:
            texts = transcripts.beside(paths, self._notes.setdefault)
        block = Block(range(len(paths)), paths, texts)
        self._writer.add_loose(block)
        self._without_manifest = paths[0]
        position = block.first_without_text()
        if position is not None:
            self._first_without_text = paths[position]

    def _add_file(self, path: str) -> None:
        if path.lower().endswith(".seqbin"):
            self._writer.add_container(open_seqbin(path))
            self._without_manifest = self._first_without_text = str(path)
            return
        bases, splits = reading_of(path, self._root)
        listing, runs = self._formats.records(str(path), bases)
        if splits is not None:
            runs = SplitByLine(listing, splits, self._roles).filtered(runs)
        self._add_manifest(listing, bases, runs)

    def _add_manifest(self, path: str, bases: list[str], runs: Iterator[Records]) -> None:
        self._path, self._bases = path, Bases(bases)
        self._schemas = SchemaCache(self._roles)
        self._across_lines = AcrossLines(self._writer, path, self._roles.chosen.get("offset"))
        self._locator = self._locator_for(self._writer)
        self._field_locators: dict[str, Locator] = {}
        try:
            for some in runs:
                for number, error in some.unparsed:
                    self._rejects.add(path, number, error)
                if some.records:
                    self._add_records(some)
        except DataError as error:
            self._rejects.add(path, "the file", error)
        self._locator.finish(missing_ok=self._rejects.tolerant)
        for name, locator in self._field_locators.items():
            with self._guessed(name):
                locator.finish(missing_ok=self._rejects.tolerant)
        self._across_lines.finish()

    def _locator_for(self, writer: IndexWriter) -> Locator:
        return Locator(writer, self._path, self._bases, self._formats.open_tar)

    def _add_records(self, some: Records) -> None:
        """Add records. If errors are tolerated, halve a run that fails to find its bad lines."""
        path, first = self._path, len(self._writer)
        try:
            block = transcripts.with_files_read(path, self._schemas.block(path, some), self._bases)
            self._locator.add(block)
        except (DataError, OSError) as error:
            count = len(some.records)
            if count == 1 or not self._rejects.tolerant:
                self._rejects.add(path, some.numbers[0], error)
            else:
                self._add_records(some.part(range(count // 2)))
                self._add_records(some.part(range(count // 2, count)))
            return
        self._across_lines.note(first, some, block)
        for kind, text in block.notes.items():
            self._notes.setdefault(kind, text)
        position = block.first_without_text()
        if position is not None and not self._first_without_text:
            self._first_without_text = f"{path}, {place_of(block.numbers[position])}"
        for name, paths in block.other_audio.items():
            self._add_field(self._writer.audio_fields, name, first, Block(block.numbers, paths))
        for name, arrays in block.arrays.items():
            self._add_field(self._writer.array_fields, name, first, arrays)

    @contextlib.contextmanager
    def _guessed(self, name: str) -> Iterator[None]:
        """Give up a field whose files aren't there, unless the user asked for it."""
        try:
            yield
        except (DataError, FileNotFoundError) as error:
            is_array = name in self._writer.array_fields
            asked = self._roles.array_fields if is_array else self._roles.audio_fields
            if asked is not None or (is_array and self._has_no_audio()):
                raise
            self._not_audio.append(name)
            kind = "arrays" if is_array else "audio"
            warning = f"{name!r} looks like {kind}, but is kept as text. {error}"
            self._notes.setdefault(f"no audio in {name}", warning)

    def _has_no_audio(self) -> bool:
        return self._writer.place[0] == NOWHERE

    def _add_field(
        self, writers: dict[str, IndexWriter], name: str, first: int, block: Block
    ) -> None:
        if name in self._not_audio:
            return
        if name not in writers:
            writers[name] = IndexWriter()
            self._field_locators[name] = self._locator_for(writers[name])
        writer = writers[name]
        writer.pad(first)
        with self._guessed(name):
            self._field_locators[name].add(block)
            if not set(writer.times) <= {"duration", *block.times}:
                raise DataError(
                    f"In {self._path}, the paths in {name!r} pick a segment, a channel or a rate "
                    "of their own. An audio field is cut like the audio, so give plain paths."
                )


def corpus_index(joined: JoinedIndex, roles: Roles, notes: dict[str, str]) -> CorpusIndex:
    """Return the index of a whole corpus, and tell `roles` what its units saw of the fields.

    Raise if no utterance has one of those.

    Args:
        notes: The warnings that `units` gave.
    """
    index, without_manifest = CorpusIndex(joined.table), ""
    for summary in joined.summaries:
        roles.fields.add_seen(summary.fields)
        index.first_without_text = index.first_without_text or summary.first_without_text
        without_manifest = without_manifest or summary.without_manifest
        for kind, text in summary.notes.items():
            notes.setdefault(kind, text)
        for name in summary.not_audio:
            index.audio_fields.pop(name, None)
            index.array_fields.pop(name, None)
    for name in (*roles.fields.names, *(roles.audio_fields or ()), *(roles.array_fields or ())):
        if name in roles.optional_fields:
            continue
        lacking = roles.fields.lacking(name, len(index), without_manifest)
        if lacking:
            notes[f"lacking {name}"] = lacking
    _check_audio(index)
    if index.with_text and not index.texts.any():
        advice = "If another column has them, pass columns={'text': ...}."
        notes["no text"] = f"Every text is empty. {advice}"
    index.notes = notes
    return index


def _check_audio(index: CorpusIndex) -> None:
    """Raise unless all utterances have audio, or none has."""
    if not index.array_fields:
        return
    without = np.flatnonzero(~index.is_in_a_file())
    if 0 < len(without) < len(index):
        first = f"The first is utterance {without[0] + 1:,}, {index.id(without.item(0))!r}"
        raise DataError(
            f"{len(without):,} of {len(index):,} utterances have no audio. {first}. {AUDIO_OFF}"
        )
    if len(without) and index.audio_fields:
        raise DataError(
            "audio_fields are cut like the audio, and there is none. Name one of them with "
            "columns={'audio': ...}."
        )


def build_index(
    sources: CorpusSources, roles: Roles, rejects: Rejects | None = None, scratch: str | None = None
) -> CorpusIndex:
    """Index a corpus in this process, without the store and without measuring any audio."""
    notes: dict[str, str] = {}
    found = [
        UnitReader(sources.root, roles, rejects, scratch).read(unit)
        for unit in units(sources, Formats(roles.anew(), scratch), notes)
    ]
    return corpus_index(JoinedIndex.of(found), roles, notes)
