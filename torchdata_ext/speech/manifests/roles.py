"""Which of a manifest's columns mean what, in every dialect."""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing, short_repr
from torchdata_ext.speech.manifests import bounds, values
from torchdata_ext.speech.manifests.records import (
    AUDIO,
    FIRST_LABEL,
    AudioMember,
    Block,
    ManifestRecord,
    Records,
    names_audio,
    normalised,
)
from torchdata_ext.speech.manifests.text import LineError, bad_line
from torchdata_ext.speech.manifests.values import Fields, all_fields

NAMES = {
    "audio": (
        *("audio_filepath", "wav_filename", "file_name", "audio_path", "audio_file", "wav_path", "wav", "path"),
        *("feat", "audio", "filename", "filepath", "file_path", "file", "audio_filename", "video_filepath"),
    ),
    "text": (
        *("text", "transcript", "sentence", "transcription", "normalized_text", "wrd", "words", "tgt_text"),
        *("txt", "text_tn"),
    ),
    "id": ("id", "utt_id", "utterance_id", "uttid", "utt", "key", "segment_id", "cut_id"),
    "duration": ("duration", "feat_shape"),
    "channel": ("channel_selector", "channel"),
    **dict.fromkeys(bounds.ROLES.values(), ()),
}
"""For each role, the names that it goes by, best first. `bounds` knows the names of a segment's start and end."""

SET_ASIDE = "origin."
"""The prefix under which `pack` keeps a field that it replaces, or that would cut its audio a second time."""

_RATE_NAMES = ("sample_rate", "sampling_rate", "samplerate", "sr")
_PACKED = re.compile(r"shard-[0-9]+\.seqbin_[0-9]+$")
_TEXT_NAME = re.compile(r"(^|_)(te?xt|transcri[a-z]*|sentences?|captions?|utterance)(_(?!id$)|$)")
WORDS = re.compile(r"[^\W\d]{2}\W* +\W*[^\W\d]|[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{2}")
"""This finds two words, or two characters of a script that has no spaces."""


class Roles:
    """This decides which of a manifest's columns is the audio, the text, the duration and so on.

    `columns` has the user's choices by role, where None switches a role off. `fields` names further columns to keep,
    and None keeps all of them. `audio_fields` names further columns of audio, and None takes all that look like it.
    """

    def __init__(
        self,
        columns: Mapping[str, str | None] | None,
        fields: Sequence[str] | None,
        audio_fields: Sequence[str] | None = (),
    ) -> None:
        self.chosen = {role: name for role, name in (columns or {}).items() if name != ""}
        if unknown := set(self.chosen) - set(NAMES):
            raise ValueError(f"columns has the key {unknown.pop()!r}. Its keys are {listing(NAMES, len(NAMES))}.")
        self.keeps_all, self.audio_fields = fields is None, audio_fields
        self.fields = Fields([name for name in fields or () if name not in ("id", "text")])

    def anew(self) -> "Roles":
        """Return the same choices, which have seen no line yet."""
        return Roles(self.chosen, None if self.keeps_all else self.fields.names, self.audio_fields)

    def keys_for(self, role: str, keys: Iterable[str]) -> list[str]:
        """Return those of a manifest's column names that can play a role, best first."""
        if role in self.chosen:
            return [] if (name := self.chosen[role]) is None else matching(name, keys)
        names = NAMES[role]
        return sorted((key for key in keys if normalised(key) in names), key=lambda key: names.index(normalised(key)))

    def block(self, path: str, some: Records) -> Block:
        """Check the records, and arrange their values by role."""
        keys = some.columns()
        found, notes = self._columns(path, some, keys), dict(some.notes)
        paths = _paths(path, some, found["audio"])
        texts = values.texts(path, some, found["text"]) if found["text"] else None
        if texts is None and "text" not in self.chosen and (key := _like_text(some.records, keys, found["audio"])):
            notes["text"] = (
                f"{path} has no column with a usual name for the text, but {key!r} looks like one. "
                f"Pass columns={{'text': {key!r}}} to use it, or {{'text': None}} to do without."
            )
        times, used = self._times(path, some, keys, found)
        times |= _raw_rates(some, keys, paths)
        names = _like_audio(some.records, keys, paths) if self.audio_fields is None else self.audio_fields
        other_audio = {name: self._other_audio(path, some, keys, name) for name in names}
        fields = None
        if self.keeps_all:
            used.update(key for role in ("audio", "text", "duration", "rate") for key in found[role][:1])
            fields = all_fields(path, some, used)
        elif self.fields.names:
            prefixes = (SET_ASIDE, "") if _is_packed(some.records[0]) else ("",)
            fields = self.fields.encoded(
                path, some, keys, lambda name: [key for prefix in prefixes for key in matching(prefix + name, keys)]
            )
        ids = values.cells(some.records, found["id"]) if found["id"] else None
        return Block(some.numbers, paths, texts, times, fields, ids, other_audio, notes, some.remedy)

    def _columns(self, path: str, some: Records, keys: list[str]) -> dict[str, list[str]]:
        """Return the columns for each role: the user's, else the format's, else those with a usual name."""
        found = {role: self.keys_for(role, keys) for role in NAMES}
        if "text" not in self.chosen:  # `txt` may also hold tokens.
            found["text"] = [k for k in found["text"] if k != "txt" or type(some.records[0].get(k)) not in (list, dict)]
        found["rate"] = []  # Only a format can give this role.
        for role, name in self.chosen.items():
            if name is not None and not found[role]:
                problem = f"no {name!r} among {listing(keys, len(keys))}"
                raise bad_line(path, some.numbers[0], problem, "Correct columns=.")
        found |= {role: [key] if key in keys else [] for role, key in some.roles.items() if role not in self.chosen}
        return found

    def _times(
        self, path: str, some: Records, keys: list[str], found: dict[str, list[str]]
    ) -> tuple[dict[str, Array], set[str]]:
        """Return the numbers of each role that has any, and the columns of the bounds."""
        remedy = "Correct it, or pass columns={'duration': None} to measure the recordings."
        times = {role: values.numbers(path, some, found[role], remedy) for role in ("duration", "rate") if found[role]}
        if (durations := times.get("duration")) is not None:
            durations[durations == 0] = np.nan  # NeMo reads to the end of the audio.
        settled = self.chosen if set(self.chosen) & set(bounds.ROLES.values()) else some.roles
        chosen = {role: next(iter(found[role]), None) for role in bounds.ROLES.values() if role in settled}
        if _is_packed(some.records[0]):  # Its other times tell where the audio came from.
            keys = [key for key in keys if normalised(key) in bounds.ALWAYS or key in chosen.values()]
        cuts, used = bounds.segments(path, some, keys, chosen, durations)
        is_cut = some.roles.get("offset", "") is None and settled is some.roles
        if is_cut and (described := bounds.described_seconds(some, keys)) is not None:
            times["described"] = described
        if found["channel"]:
            is_sure = (
                "channel" in self.chosen or "channel" in some.roles or normalised(found["channel"][0]) != "channel"
            )
            times["channel" if is_sure else "side"] = _channels(path, some, found["channel"], is_sure=is_sure)
        return {role: one for role, one in (times | cuts).items() if not np.isnan(one).all()}, used

    def _other_audio(self, path: str, some: Records, keys: list[str], name: str) -> list[str]:
        paths = ["" if values.is_unknown(cell) else cell for cell in values.cells(some.records, matching(name, keys))]
        for number, cell in zip(some.numbers, paths, strict=True):
            if not isinstance(cell, str):
                problem = f"{name!r} is {short_repr(cell)}, not the path of a recording that can be cut like the audio"
                raise bad_line(path, number, problem, "Correct it, or leave it out of audio_fields.")
        self.fields.note(path, some, keys, name, len(paths) - paths.count(""))
        return paths


def matching(name: str, keys: Iterable[str]) -> list[str]:
    """Return the columns that a name from the user stands for, best first. "clean" also finds a tar's "clean.wav"."""
    wanted, keys = normalised(name), list(keys)
    if name in keys:
        return [name]
    same = [key for key in keys if normalised(key) == wanted]
    return same or [key for key in keys if normalised(key).removeprefix(wanted) in AUDIO]


def _is_packed(record: ManifestRecord) -> bool:
    return "origin" in record and _PACKED.search(str(record.get("audio_filepath"))) is not None


def _paths(path: str, some: Records, keys: list[str]) -> list[str]:
    paths = values.cells(some.records, keys)
    if not (set(map(type, paths)) <= {str, AudioMember} and all(paths)):
        for number, record, value in zip(some.numbers, some.records, paths, strict=True):
            if not (isinstance(value, str) and value):
                raise _no_path(path, number, record, value)
    return paths


def _no_path(path: str, number: int | str, record: ManifestRecord, value: Any) -> LineError:
    """Make the error for a record whose audio is `value`, which is no path."""
    if isinstance(value, list) and value and all(isinstance(one, str) for one in value):
        problem = f"its audio is a list of {len(value)} files, one for each channel"
        return bad_line(path, number, problem, "Give one of them, or merge them into one file.")
    if not isinstance(value, str | int | float | None):
        remedy = "Give paths. For a Hugging Face dataset, run `torchdata-ext pack` on its parquet files."
        return bad_line(path, number, f"its audio is a {type(value).__name__}, not the path of a file", remedy)
    if value == "":
        return bad_line(path, number, "its audio path is empty")
    example = next((repr(key) for key, cell in record.items() if names_audio(cell)), "...")
    remedy = f"Correct the line, or name the column with columns={{'audio': {example}}}."
    return bad_line(path, number, f"no audio path among {listing(record, len(record))}", remedy)


def _like_text(records: Sequence[ManifestRecord], keys: list[str], audio: list[str]) -> str | None:
    """Return a column that seems to hold the text, by its name or because its cells have several words."""
    columns = {key: values.cells(records[:20], [key]) for key in keys if key not in (*audio, "origin")}
    strings = {
        key: [cell for cell in cells if isinstance(cell, str) and cell and not names_audio(cell)]
        for key, cells in columns.items()
    }
    named = [key for key, cells in strings.items() if cells and _TEXT_NAME.search(normalised(key))]
    wordy = [key for key, cells in strings.items() if 2 * len(set(filter(WORDS.search, cells))) > len(columns[key])]
    return next(iter(named + wordy), None)


def _like_audio(records: Sequence[ManifestRecord], keys: list[str], paths: list[str]) -> list[str]:
    """Return the columns that hold further audio: neither the sample's own, nor the recording that it came from."""

    def holds_audio(key: str) -> bool:
        pairs = zip(values.cells(records, [key]), paths, strict=True)
        others = [cell for cell, own in pairs if not values.is_unknown(cell) and cell is not own]
        if others and all(isinstance(cell, AudioMember) for cell in others):
            return True
        is_about_audio = normalised(key) in NAMES["audio"] + NAMES["id"] + NAMES["text"]
        is_elsewhere = bounds.ELSEWHERE & set(re.split("[_.]", normalised(key)))
        return bool(others) and not (is_about_audio or is_elsewhere) and all(map(names_audio, others))

    return list(filter(holds_audio, keys))


def _raw_rates(some: Records, keys: list[str], paths: list[str]) -> dict[str, Array]:
    """Return the rates that lines give for seqbin entries, which may have no header. What `pack` wrote has one."""
    columns = [key for key in keys if normalised(key) in _RATE_NAMES]
    if not columns or _is_packed(some.records[0]) or ".seqbin_" not in "".join(paths).lower():
        return {}
    rates = np.array(list(map(values.number_in, values.cells(some.records, columns))), np.float64)
    return {"raw_rate": np.where((rates >= 1000) & (rates < 1e7), rates, np.nan)}  # Less would be kHz.


def _channels(path: str, some: Records, keys: list[str], *, is_sure: bool) -> Array:
    """Return each record's channel. Unless the column `is_sure` to pick one, it may be about something else."""
    cells = values.cells(some.records, keys)
    channels = list(map(values.channel_in, cells))
    for position in [position for position, channel in enumerate(channels) if channel is None]:
        cell = cells[position]
        is_list = isinstance(cell, list)
        if is_sure or (is_list and cell != list(range(len(cell)))):
            problem = f"{keys[0]} is {short_repr(cell)}, which is not A, B or one number from 0"
            remedy = "Correct it, or pass columns={'channel': None} to read all channels."
            raise bad_line(path, some.numbers[position], problem, remedy)
        if not is_list:  # A broadcaster, a kind of line, or a side of a call. The manifest's other lines tell which.
            channels[position] = FIRST_LABEL - zlib.crc32(ascii(cell).lower().encode())
    return np.array(channels, np.float64)
