"""Shards that hold their own metadata: tar archives and parquet files.

In an archive of WebDataset or WeNet, the files of one sample have the same name up to its first
dot, and the rest of each name is a column. A dot that is part of a recording's own name, as in
"Mr. Ash.wav", is told by the names around it.

Hugging Face's parquet files compress their audio in pages, so `pack` first copies it out.
"""

import io
import json
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import Archive, AudioContainer, ContainerFile, scratch_file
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
from torchdata_ext.storage.local import Stamp

_TEXT = ("txt", "text", "transcript", "lab", "cls")
_MANIFESTS = (".csv", ".tsv", ".jsonl", ".scp")
_COLUMN = re.compile(r"[A-Za-z_][\w.-]*")
_OF_A_SET = re.compile(r"recording(\.[0-9]+)?\.tar|audio_[0-9]+\.tar")

_AUDIO_ROWS, _ROWS = 32, 1024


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
            if column in audio:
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
        if len(audio) > 1:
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


def tar_records(archive: Archive) -> Iterator[Records]:
    """Yield a record for each sample of an archive that has audio."""
    path = archive.container.path
    if not archive.is_whole:
        raise DataError(
            f"{path} is cut short or damaged after its file {len(archive.names):,}. Copy it again."
        )
    shard, samples, left_out = _Shard(archive), [], Counter[str]()
    for key, columns in _samples(archive):
        audio = [column for column in columns if _is_audio(column)]
        if audio:
            samples.append((key, columns, audio))
        else:
            left_out.update(
                f".{column}" for column in columns if not _describes_the_corpus(key, column)
            )
    found = ", ".join(f"{count:,} {kind}" for kind, count in left_out.most_common(8))
    if not samples:
        raise DataError(
            f"{path} has no audio files{f', only {found}' if found else ''}. Give an archive of "
            "audio."
        )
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


def _describes_the_corpus(key: str, column: str) -> bool:
    """Return whether a file is one such as README.TXT, which nobody expects in a sample."""
    name = posixpath.basename(key)
    return column in ("trans.txt", "md") or (name.isupper() and name.isalpha())


def _audio_columns(schema: Any, roles: Roles) -> list[str]:
    """Return the columns that hold audio files, the samples' own first.

    Images are stored in the same form.
    """
    import pyarrow

    described = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        .get("info", {})
        .get("features", {})
    )
    names = []
    for field in schema:
        feature = described.get(field.name)
        is_other = isinstance(feature, dict) and feature.get("_type") in ("Image", "Pdf")
        if pyarrow.types.is_struct(field.type):
            members = {member.name for member in field.type}
        else:
            members = set()
        is_file = "bytes" in members or {"array", "sampling_rate"} <= members
        is_bytes = pyarrow.types.is_binary(field.type) or pyarrow.types.is_large_binary(field.type)
        if (is_file and not is_other) or (is_bytes and roles.keys_for("audio", [field.name])):
            names.append(field.name)
    own = roles.keys_for("audio", names)[:1]
    return own + [name for name in names if name not in own]


def _as_wav(samples: Any, rate: int) -> bytes:
    """Return Hugging Face's decoded audio, `[time]` or `[channels, time]`, as a wav file."""
    import soundfile

    audio = np.asarray(samples).T
    if audio.dtype.kind != "f" and audio.size:
        raise ValueError("its samples are no floats, so their scale is unknown")
    whole = np.clip(np.nan_to_num(audio) * 32768, -32768, 32767).astype(np.int16)
    file = io.BytesIO()
    if np.array_equal(whole / 32768, audio):
        soundfile.write(file, whole, rate, "PCM_16", format="WAV")
    else:
        soundfile.write(file, audio, rate, "FLOAT", format="WAV")
    return file.getvalue()


def _file_in(cell: Any, path: str, row: int) -> tuple[bytes | None, str | None]:
    """Return the bytes and the name of the audio in a cell."""
    if not isinstance(cell, dict):
        return cell, None
    if cell.get("bytes") or cell.get("array") is None:
        return cell.get("bytes"), cell.get("path")
    try:
        return _as_wav(cell["array"], cell["sampling_rate"]), cell.get("path")
    except (ValueError, TypeError, RuntimeError) as error:
        remedy = "Store floats from -1 to 1, as [time] or [channels, time], and their rate."
        raise bad_line(
            path, f"row {row}", f"its audio is no array that we can read ({error})", remedy
        ) from None


def _copy_out(file: Any, path: str, column: str, scratch: str) -> list[str | None]:
    """Write a column's audio to a scratch file, and return each row's member, path or None."""
    names, ends = list[Any](), [0]
    with scratch_file(scratch) as copy:
        for batch in file.iter_batches(_AUDIO_ROWS, columns=[column]):
            for cell in batch.column(0).to_pylist():
                data, name = _file_in(cell, path, len(names) + 1)
                names.append(name)
                ends.append(ends[-1] + copy.write(data or b""))
    offsets = np.array(ends, np.int64)
    copied = ContainerFile(Stamp.of(copy.name), original=path)
    container = AudioContainer(copied, offsets[:-1], offsets[1:])
    for row, name in enumerate(names, 1):
        if ends[row] > ends[row - 1]:
            names[row - 1] = member(name or f"{stem(path)}-{row}", container, row)
    return names


def parquet_records(path: str, roles: Roles, scratch: str) -> Iterator[Records]:
    """Yield a record for each row of a parquet file, whose audio is copied into `scratch`."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        remedy = "Install it with: pip install 'torchdata_ext[parquet]'"
        raise DataError(f"{path} is a parquet file, which needs pyarrow. {remedy}") from None
    try:
        with (
            paths.open_binary(path) as raw,
            pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            yield from _rows(file, path, roles, scratch)
    except (pyarrow.ArrowException, OSError) as error:
        # Damage is a bare OSError.
        if getattr(error, "errno", None) or isinstance(error, ConnectionError):
            raise
        raise DataError(
            f"{path} is not a complete parquet file ({error}). Copy it again."
        ) from None


def _rows(file: Any, path: str, roles: Roles, scratch: str) -> Iterator[Records]:
    audio = {
        name: _copy_out(file, path, name, scratch)
        for name in _audio_columns(file.schema_arrow, roles)
    }
    others = [name for name in file.schema_arrow.names if name not in audio]
    is_plain = len(audio) == 1 or bool(roles.keys_for("audio", audio))
    settled: dict[str, str | None] = {}
    remedy = ""
    if audio:
        settled = ALREADY_CUT | {"audio": next(iter(audio)) if is_plain else None}
        remedy = f"{os.path.basename(path)} has only its path"
    batches = (batch.to_pylist() for batch in file.iter_batches(_ROWS, columns=others))
    total = file.metadata.num_rows
    first = 0
    while first < total:
        records: list[ManifestRecord]
        if others:
            records = next(batches)
        else:
            records = [{} for _ in range(min(_ROWS, total - first))]
        for row, record in enumerate(records, first):
            record |= {name: cells[row] for name, cells in audio.items()}
        numbers = [f"row {row}" for row in range(first + 1, first + len(records) + 1)]
        yield Records(numbers, records, roles=settled, remedy=remedy)
        first += len(records)
