"""From what the user points at, to an index of utterances."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torchdata_ext.core.errors import DataError
from torchdata_ext.core.paths import PathLike
from torchdata_ext.speech.manifests.formats import Formats, is_recording
from torchdata_ext.speech.manifests.index import Index
from torchdata_ext.speech.manifests.json_manifest import dict_records
from torchdata_ext.speech.manifests.lines import pairs
from torchdata_ext.speech.manifests.locating import Locator, bases_of
from torchdata_ext.speech.manifests.records import AUDIO, Block, Records, stem
from torchdata_ext.speech.manifests.rejects import Rejects
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.scanning import files_of
from torchdata_ext.storage import anywhere, facts

Source = PathLike | Iterable[PathLike | Mapping[str, Any]]
Unit = str | list[str] | Iterator[Any]
"""What can be indexed by itself: a manifest or a shard, a run of audio files, or a run of dicts."""

_DICTS = "the source's dicts"  # Errors name them so, in place of a manifest's path.
_CHAPTER = re.compile(r"([0-9]+-[0-9]+)-[0-9]+")


def _chapter_texts(folder: str, audio: str, note: Callable[[str, str], None]) -> list[str]:
    """Return the paths of LibriSpeech's transcripts in the folder of some audio."""
    if found := facts.matches(folder, "*.trans.txt"):
        return found
    # A folder that can't be listed looks empty, so the usual name is tried too.
    if (chapter := _CHAPTER.fullmatch(stem(audio))) is None:
        return []
    listing = anywhere.join(folder, f"{chapter[1]}.trans.txt")
    try:
        return [listing] if facts.isfile(listing) else []
    except PermissionError:
        facts.never_holds()
        note("transcripts", f"{audio} has no text, since access to {listing} is denied.")
        return []


def _transcripts(paths: list[str], note: Callable[[str, str], None]) -> list[str | None] | None:
    """Return the texts that LibriSpeech keeps beside its audio, and MLS beside the folder `audio`."""
    texts: dict[str, str] = {}
    corpora = set()
    for folder, audio in {os.path.dirname(path): path for path in paths}.items():
        for listing in _chapter_texts(folder, audio, note):
            texts.update({anywhere.join(folder, key): text for _, key, text in pairs(listing)})
        corpora.add(os.path.dirname(os.path.dirname(folder)))
    for audio in corpora:
        listing = anywhere.join(os.path.dirname(audio), "transcripts.txt")
        if os.path.basename(audio) == "audio" and facts.isfile(listing):
            texts.update({anywhere.join(audio, *key.split("_")[:2], key): text for _, key, text in pairs(listing)})
    return [texts.get(anywhere.join(os.path.dirname(path), stem(path))) for path in paths] if texts else None


class _Manifest:
    """This adds the records of one manifest to an index."""

    def __init__(self, index: Index, path: str, bases: list[str], formats: Formats, roles: Roles) -> None:
        self._index, self._path, self._roles = index, path, roles
        self._new_locator = lambda index: Locator(index, path, bases, formats.open_tar)
        self._locator, self._field_locators = self._new_locator(index), dict[str, Locator]()

    def add(self, some: Records, rejects: Rejects) -> None:
        """Add records. If errors are tolerated, halve a run that fails until the bad lines are found."""
        first = len(self._index)
        try:
            self._locator.add(block := self._roles.block(self._path, some))
        except (DataError, OSError) as error:
            if not (rejects.tolerant and (middle := len(some.records) // 2)):
                return rejects.add(self._path, some.numbers[0], error)
            self.add(some.part(range(middle)), rejects)
            return self.add(some.part(range(middle, len(some.records))), rejects)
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
            self._index.note(f"no audio in {name}", f"{name!r} looks like audio, but is kept as text. {error}")

    def _add_field(self, name: str, first: int, block: Block) -> None:
        index = self._index.audio_fields.setdefault(name, Index())
        index.pad(first)
        if name not in self._field_locators:
            self._field_locators[name] = self._new_locator(index)
        self._field_locators[name].add(block)
        if set(index.times) != {"duration"}:
            problem = f"the paths in {name!r} pick a segment, a channel or a rate of their own"
            raise DataError(f"In {self._path}, {problem}. An audio field is cut like the audio, so give plain paths.")

    def finish(self, missing_ok: bool) -> None:
        self._locator.finish(missing_ok)
        for name, locator in self._field_locators.items():
            with self._guessed(name):
                locator.finish(missing_ok)


class Builder:
    """A builder adds each source to an index in turn."""

    def __init__(
        self, root: PathLike | None, roles: Roles, rejects: Rejects | None = None, scratch: str | None = None
    ) -> None:
        self.index, self.without_manifest = Index(), ""
        self._root, self._roles, self._formats = root, roles, Formats(roles, scratch)
        self._rejects = rejects or Rejects(tolerant=False)

    def units(self, source: Source) -> Iterator[Unit]:
        """Yield the units that a source stands for. A run of dicts must be read before the next unit is asked for."""
        if hasattr(source, "columns"):  # A table would yield the names of its columns.
            remedy = "Give a list with a dict for each utterance, such as pandas' to_dict('records')."
            raise TypeError(f"The source is a {type(source).__name__}. {remedy}")
        entries: Iterable[Any] = [source] if isinstance(source, str | os.PathLike) else source
        is_empty = True
        for are_paths, some in itertools.groupby(entries, lambda entry: isinstance(entry, str | os.PathLike)):
            yield from self._files(some) if are_paths else [some]  # noqa: B031
            is_empty = False
        if is_empty:
            raise ValueError("The list of sources is empty.")

    def _files(self, entries: Iterable[PathLike]) -> Iterator[Unit]:
        files = [path for entry in entries for path in files_of(entry, self._formats.is_manifest, self.index.note)]
        for is_audio, some in itertools.groupby(files, lambda path: path.lower().endswith(AUDIO) or is_recording(path)):
            yield from [list(some)] if is_audio else some  # noqa: B031

    def add(self, unit: Unit) -> None:
        if isinstance(unit, str):
            self._add_file(unit)
        elif isinstance(unit, list):
            self.index.add_loose(Block(range(len(unit)), unit, _transcripts(unit, self.index.note)))
            self.without_manifest = self.without_manifest or unit[0]
        else:
            bases = bases_of(_DICTS, self._root)
            self._add_records(_DICTS, bases, self._formats.in_dialect(_DICTS, bases, dict_records(_DICTS, unit)))

    def _add_file(self, path: str) -> None:
        try:
            if path.lower().endswith(".seqbin"):
                self.index.add_seqbin(path)
                self.without_manifest = self.without_manifest or path
            else:
                bases = bases_of(path, self._root)
                listing, runs = self._formats.records(path, bases)
                self._add_records(listing, bases, runs)
        except (DataError, OSError) as error:
            self._rejects.add(path, "the file", error)

    def _add_records(self, path: str, bases: list[str], runs: Iterator[Records]) -> None:
        manifest, rejects = _Manifest(self.index, path, bases, self._formats, self._roles), self._rejects
        try:
            for some in runs:
                for number, error in some.unparsed:
                    rejects.add(path, number, error)
                if some.records:
                    manifest.add(some, rejects)
        except DataError as error:
            rejects.add(path, "the file", error)
        manifest.finish(missing_ok=rejects.tolerant)


def build_index(
    source: Source, root: PathLike | None, roles: Roles, rejects: Rejects | None = None, scratch: str | None = None
) -> Index:
    """Index every utterance of the manifests, shards, audio files and dicts that `source` names or holds.

    With tolerant `rejects`, bad lines and files go there instead of raising, and missing audio fails only when read.
    With a `scratch` folder, the audio of parquet files and compressed archives is copied there.
    """
    builder = Builder(root, roles, rejects, scratch)
    for unit in builder.units(source):
        builder.add(unit)
    note_gaps(builder.index, roles, builder.without_manifest)
    builder.index.freeze()
    return builder.index


def note_gaps(index: Index, roles: Roles, without_manifest: str) -> None:
    """Note the texts and fields that some utterances of a whole corpus lack, and raise if all lack a field."""
    for name in (*roles.fields.names, *(roles.audio_fields or ())):
        if lacking := roles.fields.lacking(name, len(index), without_manifest):
            index.note(f"lacking {name}", lacking)
    if 0 < index.with_text < len(index):
        missing = len(index) - index.with_text
        index.note("no text", f"{missing:,} of {len(index):,} utterances have no text, and get an empty one.")
    elif index.with_text and not index.texts.any():
        index.note("no text", "Every text is empty. If another column has them, pass columns={'text': ...}.")
