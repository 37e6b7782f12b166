"""From what the user points at, to an index of utterances."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests import transcripts
from torchdata_ext.speech.manifests.bounds import is_start
from torchdata_ext.speech.manifests.folders import FolderScanner, FoundManifest
from torchdata_ext.speech.manifests.formats import Formats, is_recording
from torchdata_ext.speech.manifests.index import CorpusIndex
from torchdata_ext.speech.manifests.json_files import dict_records
from torchdata_ext.speech.manifests.locate import Bases, Locator, bases_of
from torchdata_ext.speech.manifests.records import AUDIO, FIRST_LABEL, Block, Records
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.schema import SchemaCache
from torchdata_ext.speech.manifests.splits import SplitByLine
from torchdata_ext.speech.manifests.text import Rejects, place_of
from torchdata_ext.storage.filenames import PathLike

CorpusSource = PathLike | Iterable[PathLike | Mapping[str, Any]]
Unit = str | list[str] | Iterator[Any]
"""What can be indexed by itself: a manifest or a shard, a run of audio files, or a run of dicts."""

_DICTS = "the source's dicts"  # Errors name them so, in place of a manifest's path.


class AcrossLines:
    """This is shown each block that a manifest adds to an index, and at its end settles what they
    left open.
    """

    def __init__(self, index: CorpusIndex, manifest: str, start_column: str | None) -> None:
        self._index, self._manifest, self._first = index, manifest, len(index)
        self._start_column, self._has_offsets, self._null_starts = start_column, False, list[int]()

    def note(self, first: int, some: Records, block: Block) -> None:
        """Note the block that was made of some records, and begins at row `first`."""
        # Otherwise the format itself tells which lines are whole files.
        if "offset" not in some.roles:
            self._has_offsets |= "offset" in block.times
            if keys := {
                key for key in some.columns() if key == self._start_column or is_start(key)
            }:
                unknown = np.flatnonzero(
                    np.isnan(block.times.get("offset", np.full(len(block.paths), np.nan)))
                )
                self._null_starts += [
                    first + k for k in unknown.tolist() if not keys.isdisjoint(some.records[k])
                ]

    def finish(self) -> None:
        if self._has_offsets:
            self._imply_starts()
        if "side" in self._index.times:
            self._settle_sides()

    def _imply_starts(self) -> None:
        """Start a line with only a duration at 0, if its start is null or other lines are segments
        of its recording.
        """
        index = self._index
        rows = np.arange(self._first, len(index))
        has_start = ~np.isnan(index.numbers("offset", self._first))
        if "first_sample" in index.times:
            has_start |= ~np.isnan(index.numbers("first_sample", self._first))
        open_rows = rows[~has_start & ~np.isnan(index.numbers("duration", self._first))]
        if len(open_rows):
            is_shared = np.isin(
                index.recording_keys(open_rows), index.recording_keys(rows[has_start])
            )
            index.set_numbers(
                "implied_start", open_rows[is_shared | np.isin(open_rows, self._null_starts)], 0
            )

    def _settle_sides(self) -> None:
        """Mark the lines whose file is named with several channels, and raise if those are words
        that we don't know.
        """
        index = self._index
        sides = index.numbers("side", self._first)
        rows, sides = self._first + np.flatnonzero(~np.isnan(sides)), sides[~np.isnan(sides)]
        # With one value throughout, no file can have two.
        files = index.recording_keys(rows) if len(np.unique(sides)) > 1 else np.zeros(len(rows))
        _, first, inverse = np.unique(files, return_index=True, return_inverse=True)
        is_shared = np.isin(inverse, inverse[sides != sides[first][inverse]])
        is_label = sides <= FIRST_LABEL
        # A broadcaster's name, say, picks nothing.
        index.set_numbers("side", rows[is_label], np.nan)
        index.set_numbers("one_of_sides", rows[is_shared & ~is_label], 1)
        if (unknown := rows[is_shared & is_label]).size:
            raise DataError(
                f"{self._manifest} names {index.path(unknown.item(0))} with several values of "
                "'channel', which aren't A, B or numbers from 0, so each would get the mix of all "
                "channels. Write them so, or pass columns={'channel': None} if they are no "
                "channels."
            )


class CorpusSources(NamedTuple):
    """These are what the user asks to be indexed: a source, its `root` for relative paths, and
    splits or none.
    """

    source: CorpusSource
    root: PathLike | None = None
    splits: tuple[str, ...] = ()


class _Manifest:
    """This adds the records of one manifest to an index."""

    def __init__(
        self, index: CorpusIndex, path: str, bases: list[str], formats: Formats, roles: Roles
    ) -> None:
        self._index, self._path, self._roles = index, path, roles
        self._schemas = SchemaCache(roles)
        self._bases, self._across_lines = (
            Bases(bases),
            AcrossLines(index, path, roles.chosen.get("offset")),
        )
        self._new_locator = lambda index: Locator(index, path, self._bases, formats.open_tar)
        self._locator, self._field_locators = self._new_locator(index), dict[str, Locator]()

    def add(self, some: Records, rejects: Rejects) -> None:
        """Add records.

        If errors are tolerated, halve a run that fails until the bad lines are found.
        """
        first = len(self._index)
        try:
            block = transcripts.with_files_read(
                self._path, self._schemas.block(self._path, some), self._bases
            )
            self._locator.add(block)
        except (DataError, OSError) as error:
            if not (rejects.tolerant and (middle := len(some.records) // 2)):
                return rejects.add(self._path, some.numbers[0], error)
            self.add(some.part(range(middle)), rejects)
            return self.add(some.part(range(middle, len(some.records))), rejects)
        self._across_lines.note(first, some, block)
        if None in (texts := block.texts or [None]):
            self._index.lacks_text(f"{self._path}, {place_of(block.numbers[texts.index(None)])}")
        for name, paths in block.other_audio.items():
            if name not in self._index.not_audio:
                with self._guessed(name):
                    self._add_field(name, first, Block(block.numbers, paths))

    @contextlib.contextmanager
    def _guessed(self, name: str) -> Iterator[None]:
        """Give up an audio field whose files aren't there, unless the user asked for it."""
        try:
            yield
        except (DataError, FileNotFoundError) as error:
            if self._roles.audio_fields is not None:
                raise
            self._index.audio_fields.pop(name, None)
            self._index.not_audio.add(name)
            self._index.note(
                f"no audio in {name}", f"{name!r} looks like audio, but is kept as text. {error}"
            )

    def _add_field(self, name: str, first: int, block: Block) -> None:
        index = self._index.audio_fields.setdefault(name, CorpusIndex())
        index.pad(first)
        if name not in self._field_locators:
            self._field_locators[name] = self._new_locator(index)
        self._field_locators[name].add(block)
        if set(index.times) != {"duration"}:
            problem = f"the paths in {name!r} pick a segment, a channel or a rate of their own"
            raise DataError(
                f"In {self._path}, {problem}. An audio field is cut like the audio, so give plain "
                "paths."
            )

    def finish(self, missing_ok: bool) -> None:
        self._locator.finish(missing_ok)
        for name, locator in self._field_locators.items():
            with self._guessed(name):
                locator.finish(missing_ok)
        self._across_lines.finish()


class IndexBuilder:
    """A builder adds each source to an index in turn."""

    def __init__(
        self,
        root: PathLike | None,
        roles: Roles,
        rejects: Rejects | None = None,
        scratch: str | None = None,
    ) -> None:
        self.index, self.without_manifest = CorpusIndex(), ""
        self._root, self._roles, self._formats = root, roles, Formats(roles, scratch)
        self._rejects = rejects or Rejects(tolerant=False)

    def units(self, source: CorpusSource, splits: tuple[str, ...]) -> Iterator[Unit]:
        """Yield the units that a source stands for.

        A run of dicts must be read before the next unit is asked for.
        """
        if hasattr(source, "columns"):  # A table would yield the names of its columns.
            remedy = (
                "Give a list with a dict for each utterance, such as pandas' to_dict('records')."
            )
            raise TypeError(f"The source is a {type(source).__name__}. {remedy}")
        entries: Iterable[Any] = [source] if isinstance(source, str | os.PathLike) else source
        is_empty = True
        for are_paths, some in itertools.groupby(
            entries, lambda entry: isinstance(entry, str | os.PathLike)
        ):
            if splits and not are_paths:
                raise ValueError(
                    "split= is for folders and files. Leave out the dicts of the other splits "
                    "instead."
                )
            yield from self._files(some, splits) if are_paths else [some]  # noqa: B031
            is_empty = False
        if is_empty:
            raise ValueError("The list of sources is empty.")

    def _files(self, entries: Iterable[PathLike], splits: tuple[str, ...]) -> Iterator[Unit]:
        scanner = FolderScanner(self._formats, splits, self.index.note)
        files = [path for entry in entries for path in scanner.files_of(entry)]
        for is_audio, some in itertools.groupby(
            files, lambda path: path.lower().endswith(AUDIO) or is_recording(path)
        ):
            yield from [list(some)] if is_audio else some  # noqa: B031

    def add(self, unit: Unit) -> None:
        if isinstance(unit, str):
            self._add_file(unit)
        elif isinstance(unit, list):
            self._add_recordings(unit)
        else:
            bases = bases_of(_DICTS, self._root)
            self._add_records(
                _DICTS, bases, self._formats.in_dialect(_DICTS, bases, dict_records(_DICTS, unit))
            )

    def _add_recordings(self, paths: list[str]) -> None:
        wants_text = self._roles.chosen.get("text", "text") is not None
        texts = transcripts.beside(paths, self.index.note) if wants_text else None
        self.index.add_loose(Block(range(len(paths)), paths, texts))
        self.without_manifest = self.without_manifest or paths[0]
        if None in (texts := texts or [None]):
            self.index.lacks_text(paths[texts.index(None)])

    def _add_file(self, path: str) -> None:
        try:
            if path.lower().endswith(".seqbin"):
                self.index.add_seqbin(path)
                self.without_manifest = self.without_manifest or path
                self.index.lacks_text(path)
            else:
                bases, splits = reading_of(path, self._root)
                listing, runs = self._formats.records(str(path), bases)
                if splits is not None:
                    runs = SplitByLine(listing, splits, self._roles).filtered(runs)
                self._add_records(listing, bases, runs)
        except (DataError, OSError) as error:
            self._rejects.add(path, "the file", error)

    def _add_records(self, path: str, bases: list[str], runs: Iterator[Records]) -> None:
        manifest, rejects = (
            _Manifest(self.index, path, bases, self._formats, self._roles),
            self._rejects,
        )
        try:
            for some in runs:
                for number, error in some.unparsed:
                    rejects.add(path, number, error)
                if some.records:
                    manifest.add(some, rejects)
        except DataError as error:
            rejects.add(path, "the file", error)
        manifest.finish(missing_ok=rejects.tolerant)


def reading_of(manifest: str, root: PathLike | None) -> tuple[list[str], tuple[str, ...] | None]:
    """Return where a manifest's relative paths may start, and the splits to pick among its lines,
    if it has any.
    """
    if isinstance(manifest, FoundManifest):
        return bases_of(manifest, root, manifest.folder), manifest.line_splits
    return bases_of(manifest, root), None


def build_index(
    sources: CorpusSources, roles: Roles, rejects: Rejects | None = None, scratch: str | None = None
) -> CorpusIndex:
    """Index every utterance of the manifests, shards, audio files and dicts that `sources` names or
    holds.

    With tolerant `rejects`, bad lines and files go there instead of raising, and missing audio
    fails only when read. With a `scratch` folder, the audio of parquet files and compressed
    archives is copied there.
    """
    builder = IndexBuilder(sources.root, roles, rejects, scratch)
    for unit in builder.units(sources.source, sources.splits):
        builder.add(unit)
    note_gaps(builder.index, roles, builder.without_manifest)
    builder.index.freeze()
    return builder.index


def note_gaps(index: CorpusIndex, roles: Roles, without_manifest: str) -> None:
    """Note the fields that some utterances of a whole corpus lack, and raise if all lack one."""
    for name in (*roles.fields.names, *(roles.audio_fields or ())):
        if lacking := roles.fields.lacking(name, len(index), without_manifest):
            index.note(f"lacking {name}", lacking)
    if index.with_text and not index.texts.any():
        index.note(
            "no text",
            "Every text is empty. If another column has them, pass columns={'text': ...}.",
        )
