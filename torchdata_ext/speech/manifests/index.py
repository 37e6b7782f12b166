"""The utterances of a corpus, in packed arrays: Python objects would be copied into
every worker.
"""

import json
import operator
import os
import re
from array import array
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.speech.containers import AudioContainer, Folder, open_seqbin
from torchdata_ext.speech.manifests.records import Block, stem
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.sharing import SharesArrays, shared

NOWHERE = -1
"""The place of a row that lacks an audio field."""


class RowStrings(SharesArrays):
    """This stores a string for each row in one buffer.

    A row that was never given one has the empty string.
    """

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._ends = array("I", [0])

    def put(self, first: int, texts: Sequence[str]) -> None:
        """Store the strings of the rows from `first` on. Rows must be put in rising order."""
        joined = "".join(texts)
        if joined.isascii():
            data, sizes = joined.encode(), map(len, texts)
        else:
            encoded = [text.encode(errors="surrogatepass") for text in texts]
            data, sizes = b"".join(encoded), map(len, encoded)
        self._append(first, data, np.fromiter(sizes, np.int64, len(texts)).cumsum())

    def put_from(self, first: int, other: "RowStrings", start: int, stop: int) -> None:
        """Do the same with the strings of some rows of another."""
        data, ends = other.arrays()
        if len(ends := ends[start : stop + 1].astype(np.int64)) > 1:
            self._append(first, data[ends[0] : ends[-1]].data, ends[1:] - ends[0])

    def _append(self, first: int, data: bytes | memoryview, ends: Array) -> None:
        self._ends.extend(self._ends[-1:] * (first + 1 - len(self._ends)))
        ends = ends + len(self._bytes)
        self._bytes += data
        if len(self._bytes) >> 8 * self._ends.itemsize:
            self._ends = array("q", self._ends)
        self._ends.frombytes(ends.astype(self._ends.typecode).tobytes())

    def __getitem__(self, row: int) -> str:
        if row + 1 >= len(self._ends):
            return ""
        return str(self._bytes[self._ends[row] : self._ends[row + 1]], "utf-8", "surrogatepass")

    def arrays(self) -> tuple[Array, Array]:
        """Return all the bytes, and where each row's begin and end."""
        return np.frombuffer(self._bytes, np.uint8), np.asarray(self._ends)

    def adopt(self, data: Array, ends: Array) -> None:
        """Use such arrays as they are. Nothing can be put afterwards."""
        self._bytes, self._ends = data.data, ends.data  # type: ignore[assignment]

    def contains(self, text: bytes) -> bool:
        """Return whether these bytes occur in the strings, taken end to end."""
        return re.search(re.escape(text), self._bytes) is not None

    def any(self) -> bool:
        """Return whether some row's string isn't empty."""
        return bool(self._bytes)


class CorpusIndex(SharesArrays):
    """The index says where each utterance of a corpus lies, with its text, times and further
    fields.

    Row k lies in `places[place[k]]`. In a container it is entry `entry[k]`, counted from 1. In a
    folder its entry is 0, and its file is `names[k]`.
    """

    def __init__(self) -> None:
        self.places: list[Folder | AudioContainer] = []
        self.place, self.entry = array("i"), array("i")
        self.names, self.texts, self.fields, self._ids = (
            RowStrings(),
            RowStrings(),
            RowStrings(),
            RowStrings(),
        )
        self.has_text = array("b")
        self.with_text = 0
        """How many rows have a text, which may be an empty one."""
        self.first_without_text = ""
        """The line or file of the first row that has none."""
        self.times: dict[str, Any] = {"duration": array("d")}
        """Each row's duration, offset, channel and so on, by role, with NaN for none.

        Unused roles are absent.
        """
        self.audio_fields: dict[str, CorpusIndex] = {}
        """For each further field of audio, an index with the same rows that only says where that
        lies.
        """
        self.not_audio: set[str] = set()
        """The fields that looked like audio, but whose files weren't found."""
        self.notes: dict[str, str] = {}
        """Warnings for the user, by kind."""
        self._numbers: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self.entry)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "times": {role: shared(values) for role, values in self.times.items()}
        }

    def strings(self) -> tuple[RowStrings, ...]:
        return self.names, self.texts, self.fields, self._ids

    def number_of(self, place: Folder | AudioContainer) -> int:
        """Return the position of a folder or container in `places`, adding it if it is new."""
        key: Hashable
        if isinstance(place, Folder):
            key = place
        elif place.is_seqbin:
            key = place.stamp.path
        else:  # Several containers may describe different parts of one archive.
            key = id(place.starts)
        number = self._numbers.setdefault(key, len(self.places))
        self.places[number : number + 1] = [place]
        return number

    def note(self, kind: str, text: str) -> None:
        """Keep a warning for the user, unless there is already one of its kind."""
        self.notes.setdefault(kind, text)

    def lacks_text(self, place: str) -> None:
        """Note a line or file that has no text."""
        self.first_without_text = self.first_without_text or place

    def add(self, block: Block, places: Array, entries: Array, names: Sequence[str] | None) -> None:
        """Append a block's utterances, given the place, entry and name of each."""
        first = len(self)
        self.place.frombytes(places.astype(np.intc).tobytes())
        self.entry.frombytes(entries.astype(np.intc).tobytes())
        if names is not None:
            self.names.put(first, names)
        texts = block.texts
        if texts is None:
            has_text = bytes(len(entries))
        elif None in texts:
            has_text, texts = (
                bytes(text is not None for text in texts),
                [text or "" for text in texts],
            )
        else:
            has_text = b"\1" * len(texts)
        self._add_marks(has_text)
        if texts is not None:
            self.texts.put(first, texts)  # type: ignore[arg-type]
        if block.fields is not None:
            self.fields.put(first, block.fields)
        if block.ids is not None:
            self._ids.put(
                first,
                block.ids if set(map(type, block.ids)) == {str} else list(map(_id_text, block.ids)),
            )
        for role, values in block.times.items():
            self._padded(role, first).frombytes(values.tobytes())
        for kind, text in block.notes.items():
            self.note(kind, text)

    def _add_marks(self, has_text: bytes) -> None:
        self.has_text.frombytes(has_text)
        self.with_text += has_text.count(1)

    def extend(self, other: "CorpusIndex", start: int, stop: int) -> None:
        """Append some rows of a frozen index, but not its notes."""
        first = len(self)
        self._extend_rows(other, start, stop)
        for role, values in other.times.items():
            if not np.isnan(values[start:stop]).all():
                self._padded(role, first).frombytes(values[start:stop].tobytes())
        for name, field in other.audio_fields.items():
            self.audio_fields.setdefault(name, CorpusIndex()).pad(first)
            self.audio_fields[name]._extend_rows(field, start, stop)

    def _extend_rows(self, other: "CorpusIndex", start: int, stop: int) -> None:
        for ours, theirs in zip(self.strings(), other.strings(), strict=True):
            ours.put_from(len(self), theirs, start, stop)
        used, inverse = np.unique(np.asarray(other.place)[start:stop], return_inverse=True)
        numbers = [
            NOWHERE if place == NOWHERE else self.number_of(other.places[place])
            for place in used.tolist()
        ]
        self.place.frombytes(np.array(numbers, np.intc)[inverse].tobytes())
        self.entry.frombytes(np.asarray(other.entry)[start:stop].tobytes())
        self._add_marks(bytes(other.has_text[start:stop]))

    def _padded(self, role: str, length: int) -> "array[float]":
        values = self.times.setdefault(role, array("d"))
        values.extend(array("d", [np.nan]) * (length - len(values)))
        return values

    def numbers(self, role: str, first: int) -> Array:
        """Return a copy of a role's numbers from row `first` on, while the index is being built."""
        return np.array(self._padded(role, len(self))[first:])

    def set_numbers(self, role: str, rows: Array, value: float) -> None:
        """Change some rows' numbers for a role, while the index is being built."""
        if len(rows):
            np.frombuffer(self._padded(role, len(self)), np.float64)[rows] = value

    def pad(self, length: int) -> None:
        """Append rows that have no audio, up to this length."""
        count = length - len(self)
        self.add(Block((), []), np.full(count, NOWHERE), np.zeros(count), None)

    def add_seqbin(self, path: str) -> None:
        """Append every entry of a seqbin file that has no manifest."""
        container = open_seqbin(path)
        entries = np.arange(1, len(container.starts) + 1, dtype=np.intc)
        self.add(
            Block((), []), np.full(len(entries), self.number_of(container), np.intc), entries, None
        )

    def add_loose(self, block: Block, folder: Folder = Folder("")) -> int:  # noqa: B008
        """Append utterances that are files of their own.

        The prefix that all their paths share is stored once, and its length is returned.
        """
        common = os.path.commonprefix(block.paths)  # noqa: RUF071
        if (
            "://" not in common and "://" in block.paths[0]
        ):  # A scheme stays whole, since it shows that a row is remote.
            common = ""
        place = self.number_of(folder._replace(prefix=folder.prefix + common))
        names = list(map(operator.itemgetter(slice(len(common), None)), block.paths))
        self.add(block, np.full(len(names), place), np.zeros(len(names)), names)
        return len(common)

    def path(self, row: int) -> str:
        """Return the path of the file that holds a row's audio, which may be a container."""
        place = self.places[self.place[row]]
        return (
            place.prefix + self.names[row] + place.suffix
            if isinstance(place, Folder)
            else place.path
        )

    def recordings(self) -> Array:
        """Return the first row of each file or entry, of which several rows may take segments or
        channels.
        """
        if len(self.times) == 1:
            return np.arange(len(self))
        return np.sort(np.unique(self.recording_keys(np.arange(len(self))), return_index=True)[1])

    def recording_keys(self, rows: Array) -> Array:
        """Return numbers that are equal for rows of one file or entry."""
        keys = (
            hash((self.path(row), self.entry[row] and self.place[row], self.entry[row]))
            for row in map(int, rows)
        )
        return np.fromiter(keys, np.int64, len(rows))

    def id(self, row: int) -> Any:
        """Return the manifest's id for a row, or else its file's stem.

        A seqbin entry's is `NAME.seqbin_K`.
        """
        if text := self._ids[row]:
            return json.loads(text[1:]) if text[0] == "\0" else text
        if not self.entry[row]:
            return stem(self.path(row))
        if name := self.names[row]:
            return stem(name)
        return f"{os.path.basename(self.path(row))}_{self.entry[row]}"

    def freeze(self) -> None:
        """Finish the index, which turns `times` into NumPy arrays.

        Nothing can be added afterwards.
        """
        self.times = {
            role: np.frombuffer(self._padded(role, len(self)), np.float64)
            for role in list(self.times)
        }
        self.times = {
            role: one
            for role, one in self.times.items()
            if role == "duration" or not np.isnan(one).all()
        }
        self._numbers.clear()
        for other in self.audio_fields.values():
            other.pad(len(self))
            other.times = self.times
            other._numbers.clear()


def _id_text(value: Any) -> str:
    """Return an id as it is stored.

    One that is no string, such as a number, is JSON after a zero character.
    """
    value = value.item() if isinstance(value, np.generic) else value
    if value is None:
        return ""
    return value if isinstance(value, str) else "\0" + json.dumps(value, default=str)


def encode_index(index: CorpusIndex) -> tuple[Any, dict[str, Array]]:
    """Return the plain form of a frozen index, without its notes."""
    arrays = {f"times/{role}": values for role, values in index.times.items()}
    fields = {
        name: _encode_rows(one, f"{k}/", arrays)
        for k, (name, one) in enumerate(index.audio_fields.items())
    }
    return [_encode_rows(index, "", arrays), fields, list(index.times), index.with_text], arrays


def decode_index(meta: Any, arrays: dict[str, Array]) -> CorpusIndex:
    """Return a frozen index over these arrays, which are not copied."""
    places, fields, roles, with_text = meta
    index = _decode_rows(places, "", arrays)
    index.times, index.with_text = {role: arrays[f"times/{role}"] for role in roles}, with_text
    index.audio_fields = {
        name: _decode_rows(one, f"{k}/", arrays) for k, (name, one) in enumerate(fields.items())
    }
    for other in index.audio_fields.values():
        other.times = index.times
    return index


def _encode_rows(index: CorpusIndex, prefix: str, arrays: dict[str, Array]) -> list[Any]:
    """Add an index's rows to `arrays`, and return its places."""
    arrays[f"{prefix}place"], arrays[f"{prefix}entry"] = (
        np.asarray(index.place),
        np.asarray(index.entry),
    )
    arrays[f"{prefix}has_text"] = np.asarray(index.has_text)
    for k, strings in enumerate(index.strings()):
        arrays[f"{prefix}bytes{k}"], arrays[f"{prefix}ends{k}"] = strings.arrays()
    containers = [place for place in index.places if isinstance(place, AudioContainer)]
    for name in ("starts", "stops"):
        arrays[prefix + name] = np.concatenate(
            [np.empty(0, np.int64), *(getattr(one, name) for one in containers)]
        )
    return [
        one if isinstance(one, Folder) else (one.stamp, len(one.starts), one.is_seqbin)
        for one in index.places
    ]


def _decode_rows(places: list[Any], prefix: str, arrays: dict[str, Array]) -> CorpusIndex:
    index, first = CorpusIndex(), 0
    index.place, index.entry = arrays[f"{prefix}place"].data, arrays[f"{prefix}entry"].data  # type: ignore[assignment]
    index.has_text = arrays[f"{prefix}has_text"].data  # type: ignore[assignment]
    for k, strings in enumerate(index.strings()):
        strings.adopt(arrays[f"{prefix}bytes{k}"], arrays[f"{prefix}ends{k}"])
    for place in places:
        if isinstance(place[0], str):
            index.places.append(Folder(*place))
        else:
            stamp, count, is_seqbin = place
            starts, stops = (
                arrays[prefix + name][first : first + count] for name in ("starts", "stops")
            )
            index.places.append(AudioContainer(Stamp(*stamp), starts, stops, is_seqbin))
            first += count
    return index
