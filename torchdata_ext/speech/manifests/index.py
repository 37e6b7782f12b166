"""The utterances of a corpus as an index table: how one is written, and how it is read."""

import json
import operator
import os
from array import array
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.speech.containers import AudioContainer, ContainerFile, Folder, TemporaryFiles
from torchdata_ext.speech.manifests.records import RUN, Block, stem
from torchdata_ext.storage.sharing import SharesArrays
from torchdata_ext.storage.table import (
    NONE,
    IndexTable,
    Interned,
    Strings,
    StringsWriter,
    TableColumn,
)

NOWHERE = NONE
"""The place of a row that has no audio, or no file for a field."""

_WORKING_FOLDER = Folder("")


class AudioLocations:
    """These say where each row's audio lies, which is somewhere in `places[place[row]]`.

    In a container it is entry `entry[row]`, counted from 1, which spans the bytes from `start[row]`
    to `stop[row]`. In a folder its entry is 0, and its file is `names[row]`.
    """

    places: list[Folder | ContainerFile]
    names: Strings
    place: Any
    entry: Any
    start: Any
    stop: Any

    def __len__(self) -> int:
        return len(self.entry)

    def path(self, row: int) -> str:
        """Return the path of the file that holds a row's audio, which may be a container."""
        place = self.places[self.place[row]]
        if isinstance(place, Folder):
            return place.prefix + self.names[row] + place.suffix
        return place.path

    def recording_keys(self, rows: Array) -> Array:
        """Return numbers that are equal for rows of one file or entry."""

        def key(row: int) -> int:
            entry = self.entry[row]
            return hash((self.path(row), entry, entry and self.start[row]))

        return np.fromiter(map(key, map(int, rows)), np.int64, len(rows))


class CorpusIndex(AudioLocations, SharesArrays):
    """The index says where each utterance of a corpus lies, with its text, times and fields.

    Args:
        table: What an `IndexWriter` made, or several such tables end to end.
        times: For an audio field, those of the corpus, since it is cut alike.
    """

    def __init__(self, table: IndexTable, times: dict[str, Array] | None = None) -> None:
        # Indexing a memoryview takes half as long as indexing an array.
        self.places, self.place = table["place"].values, table["place"].codes.data
        self.entry, self.has_text = table["entry"].data, table["has_text"].data
        if "start" in table.columns:
            self.start, self.stop = table["start"].data, table["stop"].data
        self.names = table.strings("names")
        self.texts = table.strings("texts")
        self.fields, self._ids = table.strings("fields"), table.strings("ids")
        self.with_text = np.count_nonzero(table["has_text"])
        """How many rows have a text, which may be an empty one."""
        self.times = times or _used_times(table["times"])
        """Each row's duration, offset, channel and so on, by role, with NaN for none.

        Unused roles are absent.
        """
        self.audio_fields: dict[str, CorpusIndex] = {}
        """For each further field of audio, an index that only says where that lies."""
        for name, field in table.table("audio_fields").columns.items():
            self.audio_fields[name] = CorpusIndex(field, self.times)
        self.array_fields: dict[str, CorpusIndex] = {}
        """For each field of arrays, an index whose `fields` are their layouts."""
        for name, field in table.table("array_fields").columns.items():
            self.array_fields[name] = CorpusIndex(field)
        self.inline = table.strings("inline")
        """For a field of arrays, the numbers that the manifest itself had."""
        self.measured: Array | None = table.table("measured").columns.get("size")
        """The seconds or the array's length of the rows whose header was read, and else NaN.

        In an index for windows, the first row of each recording has the seconds of all of it.
        """
        self.copies: TemporaryFiles | None = None
        """What keeps the files of a source that was only in memory."""
        self.first_without_text = ""
        """The line or file of the first row that has none."""
        self.notes: dict[str, str] = {}
        """Warnings for the user, by kind."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"times": self._shared(self.times)}

    def with_fields(self) -> list["CorpusIndex"]:
        """Return this index, and those of its fields of audio and of arrays."""
        return [self, *self.audio_fields.values(), *self.array_fields.values()]

    def is_in_a_file(self) -> Array:
        """Return whether each row has a place."""
        return np.asarray(self.place) != NOWHERE

    def extent(self, row: int) -> tuple[int, int]:
        """Return the offset and the size of a row's entry in its container."""
        start = self.start[row]
        return start, self.stop[row] - start

    def loose_paths(self) -> Iterator[list[str]]:
        """Yield the paths of the rows that are files of their own, some thousands at a time."""
        folders = [place if isinstance(place, Folder) else None for place in self.places] + [None]
        for start in range(0, len(self), RUN):
            stop = min(start + RUN, len(self))
            places = map(folders.__getitem__, self.place[start:stop])
            pairs = zip(places, self.names.to_list(start, stop), strict=True)
            yield [f"{folder[0]}{name}{folder[1]}" for folder, name in pairs if folder]

    def recordings(self) -> Array:
        """Return the first row of each file or entry, of which several rows may take parts."""
        rows = np.flatnonzero(self.is_in_a_file())
        if len(self.times) == 1:
            return rows
        _, firsts = np.unique(self.recording_keys(rows), return_index=True)
        return rows[np.sort(firsts)]

    def id(self, row: int) -> Any:
        """Return the manifest's id for a row, or else its file's stem.

        A seqbin entry's is `NAME.seqbin_K`. With no audio it is that of an array's file, or else
        the row's number.
        """
        text = self._ids[row]
        if text:
            return json.loads(text[1:]) if text[0] == "\0" else text
        if self.place[row] == NOWHERE:
            stored = (one for one in self.array_fields.values() if one.place[row] != NOWHERE)
            return next((one.id(row) for one in stored), str(row))
        return self.recording_name(row)

    def recording_name(self, row: int) -> str:
        """Return the stem of a row's file, or the name of its entry in a container."""
        if not self.entry[row]:
            return stem(self.path(row))
        if self.names[row]:
            return stem(self.names[row])
        return f"{os.path.basename(self.path(row))}_{self.entry[row]}"


def _used_times(table: IndexTable) -> dict[str, Array]:
    return {
        role: values
        for role, values in table.columns.items()
        if role == "duration" or not np.isnan(values).all()
    }


class IndexWriter(AudioLocations):
    """A writer collects blocks of utterances in buffers that grow in place."""

    names: StringsWriter

    def __init__(self) -> None:
        self.places, self.place, self.entry = [], array("i"), array("i")
        self.start, self.stop = array("q"), array("q")
        self.names, self._texts = StringsWriter(), StringsWriter()
        self._fields, self._ids = StringsWriter(), StringsWriter()
        self._has_text = bytearray()
        self.times = {"duration": array("d")}
        self.audio_fields: dict[str, IndexWriter] = {}
        self.array_fields: dict[str, IndexWriter] = {}
        self._inline = StringsWriter()
        self._numbers: dict[Hashable, int] = {}
        # The entries of all places end to end, so that one gather serves a block of any of them.
        self._starts = array("q")
        self._stops = array("q")
        self._first_entries = array("q", [0])

    def number_of(self, place: Folder | AudioContainer) -> int:
        """Return the position of a folder or container in `places`, adding it if it is new."""
        # A container is its own key, since several may describe different parts of one archive.
        if place not in self._numbers:
            self._numbers[place] = len(self.places)
            if isinstance(place, Folder):
                self.places.append(place)
            else:
                self.places.append(place.file)
                self._starts.frombytes(place.starts.tobytes())
                self._stops.frombytes(place.stops.tobytes())
            self._first_entries.append(len(self._starts))
        return self._numbers[place]

    def entry_counts(self, places: Array) -> Array:
        """Return how many entries each of these places has."""
        firsts = np.frombuffer(self._first_entries, np.int64)
        return firsts[places + 1] - firsts[places]

    def add(self, block: Block, places: Array, entries: Array, names: Sequence[str] | None) -> None:
        """Append a block's utterances, given the place, entry and name of each."""
        first = len(self)
        places, entries = places.astype(np.intc), entries.astype(np.intc)
        if entries.any():
            self._add_extents(places, entries)
        self.place.frombytes(places.tobytes())
        self.entry.frombytes(entries.tobytes())
        if names is not None:
            self.names.put(first, names)
        self._add_texts(first, block.texts)
        if block.fields is not None:
            self._fields.put(first, block.fields)
        if block.inline is not None and any(block.inline):
            self._inline.put_bytes(first, block.inline)
        if block.ids is not None:
            are_strings = set(map(type, block.ids)) == {str}
            self._ids.put(first, block.ids if are_strings else list(map(_id_text, block.ids)))
        for role, values in block.times.items():
            self._padded_times(role, first).frombytes(values.tobytes())

    def _add_extents(self, places: Array, entries: Array) -> None:
        positions = np.frombuffer(self._first_entries, np.int64)[places] + entries - 1
        positions[entries == 0] = 0  # A loose file's extent is never read.
        for column, known in ((self.start, self._starts), (self.stop, self._stops)):
            found = np.frombuffer(known, np.int64)[positions]
            _padded(column, len(self), 0).frombytes(found.tobytes())

    def _add_texts(self, first: int, texts: list[str | None] | None) -> None:
        if texts is None:
            self._has_text += bytes(len(self) - first)
        elif None in texts:
            self._has_text += bytes(text is not None for text in texts)
            self._texts.put(first, [text or "" for text in texts])
        else:
            self._has_text += b"\1" * len(texts)
            self._texts.put(first, texts)  # type: ignore[arg-type]

    def add_loose(self, block: Block, folder: Folder = _WORKING_FOLDER) -> int:
        """Append utterances that are files of their own.

        The prefix that all their paths share is stored once, and its length is returned.
        """
        common = os.path.commonprefix(block.paths)  # noqa: RUF071
        # A scheme stays whole, since it shows that a row is remote.
        if "://" not in common and "://" in block.paths[0]:
            common = ""
        place = self.number_of(folder._replace(prefix=folder.prefix + common))
        names = list(map(operator.itemgetter(slice(len(common), None)), block.paths))
        self.add(block, np.full(len(names), place), np.zeros(len(names)), names)
        return len(common)

    def add_container(self, container: AudioContainer) -> None:
        """Append every entry of a container that has no manifest."""
        entries = np.arange(1, len(container.starts) + 1)
        self.add(Block((), []), np.full(len(entries), self.number_of(container)), entries, None)

    def pad(self, length: int) -> None:
        """Append rows that have no audio, up to this length."""
        count = length - len(self)
        self.add(Block((), []), np.full(count, NOWHERE), np.zeros(count), None)

    def _padded_times(self, role: str, length: int) -> "array[float]":
        return _padded(self.times.setdefault(role, array("d")), length, np.nan)

    def numbers(self, role: str) -> Array:
        """Return a copy of each row's number for a role."""
        return np.array(self._padded_times(role, len(self)))

    def set_numbers(self, role: str, rows: Array, value: float) -> None:
        """Change some rows' numbers for a role."""
        if len(rows):
            np.frombuffer(self._padded_times(role, len(self)), np.float64)[rows] = value

    def finish(self) -> IndexTable:
        """Return the table, without copying it. Nothing can be added afterwards."""
        length = len(self)
        times = {role: np.asarray(self._padded_times(role, length)) for role in self.times}
        table = self._locations()
        table.columns["times"] = IndexTable(length, times)
        fields = {}
        for name, field in self.audio_fields.items():
            field.pad(length)
            fields[name] = field._locations()
        table.columns["audio_fields"] = IndexTable(length, fields)
        arrays = {}
        for name, field in self.array_fields.items():
            field.pad(length)
            arrays[name] = field.finish()
        table.columns["array_fields"] = IndexTable(length, arrays)
        return table

    def _locations(self) -> IndexTable:
        columns: dict[str, TableColumn] = {
            "place": Interned(self.places, np.asarray(self.place)),
            "entry": np.asarray(self.entry),
            "has_text": np.frombuffer(self._has_text, np.uint8),
            "names": self.names.finish(),
            "texts": self._texts.finish(),
            "fields": self._fields.finish(),
            "ids": self._ids.finish(),
            "inline": self._inline.finish(),
        }
        if self.start:
            columns["start"] = np.asarray(_padded(self.start, len(self), 0))
            columns["stop"] = np.asarray(_padded(self.stop, len(self), 0))
        return IndexTable(len(self), columns)


def _padded(values: "array[Any]", length: int, filler: float) -> "array[Any]":
    values.extend(array(values.typecode, [filler]) * (length - len(values)))
    return values


def _id_text(value: Any) -> str:
    """Return an id as it is stored.

    One that is no string, such as a number, is JSON after a zero character.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return "\0" + json.dumps(value, default=str)
