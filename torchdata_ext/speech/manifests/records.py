"""The two forms in which utterances travel from a reader to the index: records, and then blocks."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import AudioContainer
from torchdata_ext.storage.remote.urls import parted

T = TypeVar("T")
ManifestRecord = dict[str, Any]

RUN = 4096
"""How many records a reader yields at a time."""

_THROUGH_LIBSNDFILE = (
    ".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".sph", ".aif", ".aiff", ".aifc", ".au",
    ".caf", ".w64", ".mp2", ".ogv",
)  # fmt: skip
THROUGH_PYAV = (
    ".m4a", ".m4b", ".aac", ".webm", ".mp4", ".mka", ".mkv", ".mov", ".avi", ".wma", ".amr", ".3gp",
    ".ac3", ".flv", ".m2ts", ".mpg", ".spx", ".tta", ".wv", ".ape", ".shn",
)  # fmt: skip
AUDIO = _THROUGH_LIBSNDFILE + THROUGH_PYAV
"""The extensions of the files that we take for recordings."""

MIX = -2
"""The channel that stands for the mean of all channels."""

FIRST_LABEL = -10
"""The numbers from this down stand for unknown words in a column `channel`."""

ALREADY_CUT = dict.fromkeys(("offset", "end", "first_sample", "end_sample", "channel"))
"""The roles of a format that stores each utterance's own audio, so that its times cut nothing."""

_ENTRY = re.compile(r"(\.seqbin_|:[0-9]+:)[0-9]+$|^tar:.*#")


class AudioMember(str):
    """A member is the name of audio that a reader has already found in a container.

    It stands in place of a path.
    """

    container: AudioContainer
    entry: int


def member(name: str, container: AudioContainer, entry: int) -> AudioMember:
    found = AudioMember(name)
    found.container, found.entry = container, entry
    return found


class Records(NamedTuple):
    """This is a run of a manifest's lines, each a dict under the manifest's own column names."""

    numbers: Sequence[int | str]
    records: Sequence[ManifestRecord]
    decimal_comma: bool = False
    unparsed: Sequence[tuple[int | str, DataError]] = ()
    """The lines in this run that gave no record, each with its error."""
    roles: Mapping[str, str | None] = {}
    """The columns whose role the format itself settles. The user's `columns` overrule them."""
    notes: Mapping[str, str] = {}
    """Warnings for the user, by kind. Only the first of each kind is shown."""
    remedy: str = ""
    """What to advise if a file isn't found, where the reader knows better than `root`."""
    keys: list[str] | None = None
    """The result of `columns`, if it is already known."""

    def columns(self) -> list[str]:
        """Return the names of all the records' columns."""
        if self.keys is None:
            return sorted(set().union(*self.records))
        return self.keys

    def part(self, positions: Iterable[int]) -> "Records":
        """Return the records at these positions."""
        chosen = list(positions)
        numbers = [self.numbers[k] for k in chosen]
        records = [self.records[k] for k in chosen]
        return self._replace(numbers=numbers, records=records, keys=None)


class Block(NamedTuple):
    """A block holds some utterances column by column, after each column's role has been settled."""

    numbers: Sequence[int | str]
    paths: list[str]
    texts: list[str | None] | None = None
    times: Mapping[str, Array] = {}
    """Each utterance's duration, offset, channel and so on, by role, with NaN for none.

    The role "side" is the channel from a column that is merely named `channel`, which mono files
    may have too. "described" is the length of a segment that a shard's metadata speaks of, and that
    we don't cut. "may_be_cut" has a number where the file may hold just the line's segment.
    "raw_rate" is the sample rate that a line gives, for a seqbin entry that may have no header.
    "speed" is the factor by which the line wants its audio played faster, while its other times are
    those of the stored audio. "frames" is how many it then has, at its "rate".
    `AcrossLines` adds "implied_start" and "one_of_sides" in the index.
    """
    fields: list[str] | None = None
    ids: list[Any] | None = None
    other_audio: Mapping[str, list[str]] = {}
    """The paths in each further audio field, with an empty one where a line has none."""
    notes: Mapping[str, str] = {}
    remedy: str = ""
    arrays: Mapping[str, "Block"] = {}
    """Where each array field's values lie. Such a block's `fields` are their layouts."""
    inline: list[bytes] | None = None
    """For an array field, the numbers of the rows that have no path."""

    def first_without_text(self) -> int | None:
        """Return the position of the first utterance that has no text, if there is one."""
        if self.texts is None:
            return 0
        return self.texts.index(None) if None in self.texts else None


def runs(items: Iterable[T]) -> Iterator[list[T]]:
    """Yield the items in lists of `RUN`."""
    rest = iter(items)
    while some := list(itertools.islice(rest, RUN)):
        yield some


@functools.lru_cache(4096)
def normalised(name: str) -> str:
    """Return a column's name as names are compared: in lower case, with underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def names_audio(value: object) -> bool:
    """Return whether a value is plainly the path of a recording."""
    if not isinstance(value, str):
        return False
    name = parted(value)[0] if "?" in value else value  # A signed URL goes on after its extension.
    return (
        isinstance(value, AudioMember)
        or name.lower().endswith(AUDIO)
        or _ENTRY.search(value) is not None
    )


def stem(path: str) -> str:
    """Return a file's name without its folder and its extension."""
    name = os.path.basename(path)
    return name.rpartition(".")[0] or name
