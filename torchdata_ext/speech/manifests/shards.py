"""Tar archives that hold their own metadata.

In an archive of WebDataset or WeNet, the files of one sample have the same name up to its first
dot, and the rest of each name is a column. A dot that is part of a recording's own name, as in
"Mr. Ash.wav", is told by the names around it.
"""

import json
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import Archive
from torchdata_ext.speech.manifests.array_cells import field_name
from torchdata_ext.speech.manifests.records import (
    ALREADY_CUT,
    AUDIO,
    ManifestRecord,
    Records,
    member,
    runs,
    stem,
)
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.text import MAX_LINE, bad_line, too_long
from torchdata_ext.speech.manifests.transcripts import SUFFIXES, transcript_in
from torchdata_ext.storage import paths

_TEXT = ("txt", "text", "transcript", "lab", "cls")
_MANIFESTS = (".csv", ".tsv", ".jsonl", ".scp")
_COLUMN = re.compile(r"[A-Za-z_][\w.-]*")
_OF_A_SET = re.compile(r"recording(\.[0-9]+)?\.tar|audio_[0-9]+\.tar")


def _parted(name: str) -> tuple[str, str]:
    """Return a name's key and column by WebDataset's rule. The key is empty for a hidden file."""
    folder, slash, base = name.rpartition("/")
    head, _, column = base.partition(".")
    return folder + slash + head if head else "", column


def _dotted_stems(names: list[str]) -> set[str]:
    """Return the stems of the recordings in whose names the first dot begins no column."""
    parts = list(map(_parted, names))
    dotted = [
        (key, column.rpartition(".")[0])
        for key, column in parts
        if "." in column and _is_audio(column)
    ]
    if not dotted:
        return set()
    uses = Counter(middle for _, middle in dotted)
    is_one_sample = len({key for key, _ in parts}) == 1
    described = {name.rpartition(".")[0] for name in names if not _is_audio(name)}
    stems = set()
    for key, middle in dotted:
        is_column = _COLUMN.fullmatch(middle) and (uses[middle] > 1 or is_one_sample)
        if not is_column and (f"{key}.{middle}" in described or key not in described):
            stems.add(f"{key}.{middle}")
    return stems


def _is_audio(column: str) -> bool:
    return f".{column}".lower().endswith(AUDIO)


def _is_array(column: str) -> bool:
    return column.rpartition(".")[2] == "npy"


def _samples(archive: Archive) -> list[tuple[str, dict[str, int]]]:
    """Return each sample's key and the entry of each of its columns.

    Its files need not be next to one another.
    """
    samples: list[tuple[str, dict[str, int]]] = []
    latest: dict[str, dict[str, int]] = {}
    stems = _dotted_stems(archive.names)
    for entry, name in enumerate(archive.names, 1):
        key, column = _parted(name)
        if key and stems:
            prefixes = (name[: dot.start()] for dot in re.finditer(r"\.", name))
            longest = max(filter(stems.__contains__, prefixes), key=len, default=None)
            if longest:
                key, column = longest, name[len(longest) + 1 :]
        # This leaves out hidden files, such as the `._name` twins that macOS adds.
        if key and column:
            column = column.lower()
            columns = latest.get(key)
            if columns is None or column in columns:
                columns = latest[key] = {}
                samples.append((key, columns))
            columns[column] = entry
    return samples


class _Shard:
    """This reads the small files of an archive's samples into records."""

    def __init__(self, archive: Archive) -> None:
        self._archive, self._path = archive, archive.container.path
        container, kinds = archive.container, (*_TEXT, "json")
        spans = zip(archive.names, container.starts.tolist(), container.stops.tolist(), strict=True)
        small = (
            (a, b - a)
            for name, a, b in spans
            if b - a <= MAX_LINE and name.rpartition(".")[2].lower() in kinds
        )
        self._file = paths.open_for_ranges(container.file.stamp, small)
        self.transcripts: dict[str, str] = {}
        """LibriSpeech's texts, which an archive of it has in one file for each chapter."""
        for entry, name in enumerate(archive.names, 1):
            if name.endswith(".trans.txt") and not posixpath.basename(name).startswith("."):
                lines = (line.partition(" ") for line in self._text(entry).splitlines())
                self.transcripts |= {
                    posixpath.join(posixpath.dirname(name), key): text for key, _, text in lines
                }

    def _text(self, entry: int) -> str:
        container, place = self._archive.container, f"file {self._archive.names[entry - 1]!r}"
        start = container.starts.item(entry - 1)
        stop = container.stops.item(entry - 1)
        if stop - start > MAX_LINE:
            raise too_long(self._path, place, MAX_LINE)
        try:
            return self._file.read(start, stop - start).decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise bad_line(
                self._path, place, "this is not UTF-8", "Write the shard again."
            ) from None

    def _json(self, entry: int) -> Any:
        text = self._text(entry)
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            place = f"file {self._archive.names[entry - 1]!r}"
            raise bad_line(self._path, place, "not JSON", "Write the shard again.") from None

    def record(self, key: str, columns: dict[str, int], audio: list[str]) -> ManifestRecord:
        described, record = dict[str, Any](), dict[str, Any]()
        for column, entry in columns.items():
            kind = column.rpartition(".")[2]
            if column in audio or _is_array(column):
                record[column] = member(
                    self._archive.names[entry - 1], self._archive.container, entry
                )
            elif kind in _TEXT:
                text = self._text(entry)
                if kind == "cls" and re.fullmatch("-?[0-9]{1,18}", text):
                    record[column] = int(text)
                else:
                    record[column] = text
            elif kind == "json":
                value = self._json(entry)
                described |= value if isinstance(value, dict) else {column: value}
        # The sample's own recording is the one with no name before its extension, or the only one.
        plain = [column for column in audio if "." not in column] or audio
        record["audio_filepath"] = record[plain[0]] if len(plain) == 1 else None
        if len(audio) != 1:
            name = key
        else:
            name = posixpath.join(posixpath.dirname(key), stem(record[audio[0]]))
        if name in self.transcripts:
            record["text"] = self.transcripts[name].strip()
        elif len(audio) == 1 and not {"text", "txt"} & {*described, *record}:
            # The key itself may have a dot, or the transcript another suffix.
            middle = f".{audio[0]}".rpartition(".")[0]
            own = ((middle + suffix)[1:] for suffix in SUFFIXES)
            found = next(filter(record.__contains__, own), None)
            spoken = transcript_in(record[found].splitlines()) if found else None
            if spoken is not None:
                record["txt"] = spoken
        return {"id": name} | described | record


def tar_records(archive: Archive, roles: Roles) -> Iterator[Records]:
    """Yield a record for each sample of an archive that has audio, or arrays that are wanted."""
    path = archive.container.path
    if not archive.is_whole:
        raise DataError(
            f"{path} is cut short or damaged after its file {len(archive.names):,}. Copy it again."
        )
    shard, samples, left_out = _Shard(archive), [], Counter[str]()
    grouped = _samples(archive)
    arrays = _array_columns(roles, list({column for _, columns in grouped for column in columns}))
    for key, columns in grouped:
        audio = [column for column in columns if _is_audio(column)]
        if audio or not arrays.isdisjoint(columns):
            samples.append((key, columns, audio))
        else:
            left_out.update(
                f".{column}" for column in columns if not _describes_the_corpus(key, column)
            )
    found = ", ".join(f"{count:,} {kind}" for kind, count in left_out.most_common(8))
    if not samples:
        names = [field_name(kind[1:]) for kind in left_out if _is_array(kind)]
        remedy = "Give an archive of audio."
        if names:
            remedy = f"To read its arrays without audio, pass array_fields={names[:8]!r}."
        raise DataError(f"{path} has no audio files{f', only {found}' if found else ''}. {remedy}")
    notes = {}
    if left_out:
        notes["left out"] = f"Left out files of {path} that belong to no recording: {found}."
        if any(kind in _MANIFESTS for kind in left_out):
            notes["left out"] += " To use a manifest in it, extract it."
    for some in runs(samples):
        records = [shard.record(*sample) for sample in some]
        if _OF_A_SET.fullmatch(os.path.basename(path)) and not {"text", "txt"} & set(records[0]):
            notes["set"] = (
                f"{path} has no texts. If it is part of a Shar or NeMo set, give that set's folder "
                "instead."
            )
        numbers = [f"sample {key!r}" for key, _, _ in some]
        yield Records(
            numbers, records, roles=ALREADY_CUT | {"audio": "audio_filepath"}, notes=notes
        )


def _array_columns(roles: Roles, columns: list[str]) -> set[str]:
    """Return those of an archive's columns that make a sample although it has no audio."""
    has_audio = any(map(_is_audio, columns))
    if roles.array_fields is None:
        return set() if has_audio else set(filter(_is_array, columns))
    named = set(roles.array_keys(columns))
    if roles.array_fields and not (named or has_audio):
        return {"json"}  # They may be inline there.
    return named


def _describes_the_corpus(key: str, column: str) -> bool:
    """Return whether a file is one such as README.TXT, which nobody expects in a sample."""
    name = posixpath.basename(key)
    return column in ("trans.txt", "md") or (name.isupper() and name.isalpha())
