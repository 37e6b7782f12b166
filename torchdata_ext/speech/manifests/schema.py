"""Settling which of a manifest's columns plays which role, and arranging records by those roles."""

import re
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing, short_repr
from torchdata_ext.speech.manifests import bounds, values
from torchdata_ext.speech.manifests.array_cells import (
    PACKED_ARRAYS,
    array_block,
    has_array,
    is_npy_path,
    like_arrays,
)
from torchdata_ext.speech.manifests.records import (
    FIRST_LABEL,
    AudioMember,
    Block,
    ManifestRecord,
    Records,
    names_audio,
    normalised,
)
from torchdata_ext.speech.manifests.roles import (
    NAMES,
    RATE_NAMES,
    SET_ASIDE,
    WORDS,
    Roles,
    matching,
    matching_arrays,
)
from torchdata_ext.speech.manifests.text import LineError, bad_line
from torchdata_ext.speech.manifests.toolkits import bound_meanings

_MOST_SCHEMAS = 64  # Lines with fields of their own may have a new set of names in every block.
_FORMATS_OWN = ("rate", "speed", "frames")  # Only a format can give these roles.
AUDIO_OFF = "Give every utterance audio, or pass columns={'audio': None} for the arrays alone."
_PACKED = re.compile(r"shard-[0-9]+\.seqbin_[0-9]+$")
_TEXT_NAME = re.compile(r"(^|_)(te?xt|transcri[a-z]*|sentences?|captions?|utterance)(_(?!id$)|$)")


class SchemaCache:
    """This turns records into blocks, and settles a schema once for each set of column names."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._schemas: dict[Hashable, ManifestSchema] = {}

    def block(self, path: str, some: Records) -> Block:
        """Check the records, and arrange their values by role."""
        keys, first = some.columns(), some.records[0]
        is_packed = _is_packed(first)
        txt_has_tokens = type(first.get("txt")) in (list, dict)
        kind = tuple(keys), tuple(some.roles.items()), is_packed, txt_has_tokens
        if kind not in self._schemas:
            if len(self._schemas) >= _MOST_SCHEMAS:
                self._schemas.clear()
            self._schemas[kind] = ManifestSchema(
                self._roles,
                keys,
                some.roles,
                is_packed=is_packed,
                txt_has_tokens=txt_has_tokens,
            )
        return self._schemas[kind].block(path, some)


class ManifestSchema:
    """A schema has the columns of each role, best first, for lines with these `keys`.

    They are the user's, else the format's, else those with a usual name.

    Args:
        format_roles: The columns whose role the format itself settles.
        is_packed: Whether `pack` wrote the lines. Their times tell where the audio came from.
        txt_has_tokens: Whether a column `txt` holds something other than the text.
    """

    def __init__(
        self,
        roles: Roles,
        keys: list[str],
        format_roles: Mapping[str, str | None],
        *,
        is_packed: bool,
        txt_has_tokens: bool,
    ) -> None:
        self._roles, self._keys, chosen = roles, keys, roles.chosen
        self._columns = columns = {role: roles.keys_for(role, keys) for role in NAMES}
        if txt_has_tokens and "text" not in chosen:
            columns["text"] = [key for key in columns["text"] if key != "txt"]
        columns.update((role, []) for role in _FORMATS_OWN)
        for role, key in format_roles.items():
            if role not in chosen:
                columns[role] = [key] if key in keys else []
        self._missing = [name for role, name in chosen.items() if name and not columns[role]]

        user_names_bounds = not chosen.keys().isdisjoint(bounds.ROLES.values())
        settled = chosen if user_names_bounds else format_roles
        named: dict[str, str | None] = {}
        for role in bounds.ROLES.values():
            if role in settled:
                named[role] = next(iter(columns[role]), None)
        timed = keys
        if is_packed:
            timed = [k for k in keys if normalised(k) in bounds.ALWAYS or k in named.values()]
        self._bounds = bounds.BoundColumns(timed, named, bound_meanings)
        self._is_already_cut = not user_names_bounds and format_roles.get("offset", "") is None

        # Mono files may have a column that is merely named `channel`.
        is_merely_named = [normalised(key) for key in columns["channel"][:1]] == ["channel"]
        self._picks_channel = "channel" in {*chosen, *format_roles} or not is_merely_named
        # What `pack` wrote has a header, and so needs no rate.
        self._raw_rates = [key for key in keys if normalised(key) in RATE_NAMES and not is_packed]
        self._fields: dict[str, list[str]] = {}
        for name in roles.fields.names:
            set_aside = matching(SET_ASIDE + name, keys) if is_packed else []
            self._fields[name] = set_aside + matching(name, keys)

    def block(self, path: str, some: Records) -> Block:
        """Check records that have this schema, and arrange their values by role."""
        columns, keys = self._columns, self._keys
        if self._missing:
            problem = f"no {self._missing[0]!r} among {listing(keys, len(keys))}"
            raise bad_line(path, some.numbers[0], problem, "Correct columns=.")
        array_names = self._array_names(some)
        array_keys = [key for name in array_names for key in matching_arrays(name, keys)]
        audio_keys = [key for key in columns["audio"] if key not in array_keys]
        # If only some lines have audio, that shows once all have been read.
        if array_names and not _has_audio(some, audio_keys):
            paths = [""] * len(some.records)
            times, bound_keys = self._numbers(path, some, ["duration"]), set[str]()
        else:
            paths = _paths(path, some, audio_keys, is_optional=bool(array_names))
            times, bound_keys = self._times(path, some, paths)
        texts = values.texts(path, some, columns["text"]) if columns["text"] else None
        audio_fields = self._roles.audio_fields
        if audio_fields is None and not any(paths):
            audio_fields = []
        elif audio_fields is None:
            audio_fields = _like_audio(some.records, sorted(set(keys) - set(array_keys)), paths)
        other_audio = {name: self._other_audio(path, some, name) for name in audio_fields}
        arrays = {name: self._arrays(path, some, name) for name in array_names}
        if not any(paths):
            self._check_not_empty(path, some, arrays)
        return Block(
            numbers=some.numbers,
            paths=paths,
            texts=texts,
            times=times,
            fields=self._encoded_fields(path, some, bound_keys, array_keys),
            ids=values.cells(some.records, columns["id"]) if columns["id"] else None,
            other_audio=other_audio,
            notes={**some.notes, **self._advice_on_text(path, some)},
            remedy=some.remedy,
            arrays=arrays,
        )

    def _array_names(self, some: Records) -> Sequence[str]:
        """Return the user's array fields, or else those that look like arrays.

        Lists count only where there is no audio, since they are otherwise kept like any field.
        """
        if self._roles.array_fields is not None:
            return self._roles.array_fields
        has_audio = _has_audio(some, self._columns["audio"])
        keys = [key for key in self._keys if key not in self._columns["audio"]]
        return like_arrays(some.records, keys, lists=not has_audio)

    def _arrays(self, path: str, some: Records, name: str) -> Block:
        block, present = array_block(path, some, name, matching_arrays(name, self._keys))
        self._roles.fields.note(path, some, self._keys, name, present)
        return block

    def _check_not_empty(self, path: str, some: Records, arrays: dict[str, Block]) -> None:
        """Raise if one of these records, which have no audio, has no array either."""
        for position, number in enumerate(some.numbers):
            if not any(has_array(block, position) for block in arrays.values()):
                wanted = " or ".join(map(repr, arrays))
                among = listing(self._keys, len(self._keys))
                raise bad_line(path, number, f"it has no audio, and no {wanted} among {among}")

    def _numbers(self, path: str, some: Records, roles: Sequence[str]) -> dict[str, Array]:
        remedy = "Correct it, or pass columns={'duration': None} to measure the recordings."
        keys = {role: self._columns[role] for role in roles if self._columns[role]}
        return {role: values.numbers(path, some, own, remedy) for role, own in keys.items()}

    def _advice_on_text(self, path: str, some: Records) -> dict[str, str]:
        if self._columns["text"] or "text" in self._roles.chosen:
            return {}
        key = _like_text(some.records, self._keys, self._columns["audio"])
        if not key:
            return {}
        advice = (
            f"{path} has no column with a usual name for the text, but {key!r} looks like one. "
            f"Pass columns={{'text': {key!r}}} to use it, or {{'text': None}} to do without."
        )
        return {"text": advice}

    def _times(
        self,
        path: str,
        some: Records,
        paths: list[str],
    ) -> tuple[dict[str, Array], set[str]]:
        """Return the numbers of each role that has any, and the columns of the bounds."""
        columns = self._columns
        times = self._numbers(path, some, ["duration", *_FORMATS_OWN])
        durations = times.get("duration")
        if durations is not None:
            durations[durations == 0] = np.nan  # NeMo reads to the end of the audio.
        cuts, bound_keys = self._bounds.read(path, some, durations)
        if self._is_already_cut:
            described = bounds.described_seconds(some, self._bounds.keys)
            if described is not None:
                times["described"] = described
        if columns["channel"]:
            channels = _channels(path, some, columns["channel"], is_sure=self._picks_channel)
            times["channel" if self._picks_channel else "side"] = channels
        times = {role: one for role, one in (times | cuts).items() if not np.isnan(one).all()}
        if self._raw_rates and ".seqbin_" in "".join(paths).lower():  # They may have no header.
            cells = values.cells(some.records, self._raw_rates)
            rates = np.array(list(map(values.number_in, cells)), np.float64)
            is_in_hertz = (rates >= 1000) & (rates < 1e7)
            times["raw_rate"] = np.where(is_in_hertz, rates, np.nan)
        return times, bound_keys

    def _other_audio(self, path: str, some: Records, name: str) -> list[str]:
        cells = values.cells(some.records, matching(name, self._keys))
        paths = ["" if values.is_unknown(cell) else cell for cell in cells]
        for number, cell in zip(some.numbers, paths, strict=True):
            if not isinstance(cell, str):
                raise bad_line(
                    path,
                    number,
                    f"{name!r} is {short_repr(cell)}, not the path of a recording that can be cut "
                    "like the audio",
                    "Correct it, or leave it out of audio_fields.",
                )
        self._roles.fields.note(path, some, self._keys, name, len(paths) - paths.count(""))
        return paths

    def _encoded_fields(
        self, path: str, some: Records, bound_keys: set[str], array_keys: list[str]
    ) -> list[str] | None:
        """Return each record's further fields as JSON, or None if the user wants none."""
        if self._roles.keeps_all:
            used = set(bound_keys)
            for role in ("audio", "text", "duration", *_FORMATS_OWN):
                used.update(self._columns[role][:1])
            # A path stays, to tell where its array came from.
            used.update(key for key in array_keys if not is_npy_path(some.records[0].get(key)))
            if array_keys:
                used.add(PACKED_ARRAYS)
            return values.all_fields(path, some, used)
        if self._fields:
            return self._roles.fields.encoded(path, some, self._keys, self._fields)
        return None


def _is_packed(record: ManifestRecord) -> bool:
    has_entry = PACKED_ARRAYS in record or _PACKED.search(str(record.get("audio_filepath")))
    return "origin" in record and bool(has_entry)


def _has_audio(some: Records, keys: list[str]) -> bool:
    return not all(map(values.is_unknown, values.cells(some.records, keys)))


def _paths(path: str, some: Records, keys: list[str], *, is_optional: bool) -> list[str]:
    paths = values.cells(some.records, keys)
    if not (set(map(type, paths)) <= {str, AudioMember} and all(paths)):
        for number, record, value in zip(some.numbers, some.records, paths, strict=True):
            if is_optional and values.is_unknown(value):
                raise bad_line(path, number, "it has no audio, where other lines have", AUDIO_OFF)
            if not (isinstance(value, str) and value):
                raise _no_path(path, number, record, value)
    return paths


def _no_path(path: str, number: int | str, record: ManifestRecord, value: Any) -> LineError:
    """Make the error for a record whose audio is `value`, which is no path."""
    if isinstance(value, list) and value and all(isinstance(one, str) for one in value):
        problem = f"its audio is a list of {len(value)} files, one for each channel"
        return bad_line(path, number, problem, "Give one of them, or merge them into one file.")
    if not isinstance(value, str | int | float | None):
        remedy = (
            "Give paths. Give a Hugging Face dataset itself, not its rows, and don't stream it."
        )
        return bad_line(
            path, number, f"its audio is a {type(value).__name__}, not the path of a file", remedy
        )
    if value == "":
        return bad_line(path, number, "its audio path is empty")
    arrays = like_arrays([record], list(record), lists=True)
    others = record.keys() - {*arrays, "origin"}
    if arrays and not any(names_audio(record[key]) for key in others):
        remedy = f"To read its arrays without audio, pass array_fields={arrays!r}."
        return bad_line(path, number, f"no audio path among {listing(record, len(record))}", remedy)
    example = next((repr(key) for key, cell in record.items() if names_audio(cell)), "...")
    remedy = f"Correct the line, or name the column with columns={{'audio': {example}}}."
    return bad_line(path, number, f"no audio path among {listing(record, len(record))}", remedy)


def _like_text(records: Sequence[ManifestRecord], keys: list[str], audio: list[str]) -> str | None:
    """Return a column that seems to hold the text, by its name or by its cells' several words."""
    columns = {
        key: values.cells(records[:20], [key]) for key in keys if key not in (*audio, "origin")
    }
    strings = {
        key: [cell for cell in cells if isinstance(cell, str) and cell and not names_audio(cell)]
        for key, cells in columns.items()
    }
    named = [key for key, cells in strings.items() if cells and _TEXT_NAME.search(normalised(key))]
    wordy = [
        key
        for key, cells in strings.items()
        if 2 * len(set(filter(WORDS.search, cells))) > len(columns[key])
    ]
    return next(iter(named + wordy), None)


def _like_audio(records: Sequence[ManifestRecord], keys: list[str], paths: list[str]) -> list[str]:
    """Return the columns of further audio, which is neither the sample's own nor its source."""

    def holds_audio(key: str) -> bool:
        pairs = zip(values.cells(records, [key]), paths, strict=True)
        others = [cell for cell, own in pairs if not values.is_unknown(cell) and cell is not own]
        if others and all(isinstance(cell, AudioMember) for cell in others):
            return not is_npy_path(others[0])
        is_about_audio = normalised(key) in NAMES["audio"] + NAMES["id"] + NAMES["text"]
        is_elsewhere = bounds.ELSEWHERE & set(re.split("[_.]", normalised(key)))
        return (
            bool(others) and not (is_about_audio or is_elsewhere) and all(map(names_audio, others))
        )

    return list(filter(holds_audio, keys))


def _channels(path: str, some: Records, keys: list[str], *, is_sure: bool) -> Array:
    """Return each record's channel.

    Unless the column `is_sure` to pick one, it may be about something else.
    """
    cells = values.cells(some.records, keys)
    channels = list(map(values.channel_in, cells))
    for position in [position for position, channel in enumerate(channels) if channel is None]:
        cell = cells[position]
        is_list = isinstance(cell, list)
        if is_sure or (is_list and cell != list(range(len(cell)))):
            problem = f"{keys[0]} is {short_repr(cell)}, which is not A, B or one number from 0"
            remedy = "Correct it, or pass columns={'channel': None} to read all channels."
            raise bad_line(path, some.numbers[position], problem, remedy)
        # A broadcaster, a kind of line, or a side of a call. The manifest's other lines tell which.
        if not is_list:
            channels[position] = FIRST_LABEL - zlib.crc32(ascii(cell).lower().encode())
    return np.array(channels, np.float64)
