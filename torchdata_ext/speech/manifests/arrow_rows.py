"""From the rows of an Arrow table to records, whatever kind of file the table came from."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests import arrow_cells
from torchdata_ext.speech.manifests.arrow_cells import AudioColumn, ListColumn, TableBytes
from torchdata_ext.speech.manifests.records import ALREADY_CUT, RUN, ManifestRecord, Records
from torchdata_ext.speech.manifests.roles import NAMES, RATE_NAMES, Roles, matching
from torchdata_ext.speech.manifests.text import bad_line

_AUDIO_ROWS, _ROWS = 32, 1024
_LONG_LIST = 4096  # Bytes in a row, from which a list is too long for a manifest's line.


class ArrowTable:
    """This gives all the rows of a table, column by column."""

    def __init__(self, table: Any) -> None:
        self._table, self.schema = table, table.schema
        self.rows = np.arange(len(table))
        """The wanted rows, each once and in the table's own order."""
        self.order = self.rows
        """For each sample, its position among those."""

    def chunks(self, names: list[str]) -> Iterable[Any]:
        """Return these columns of all the table's rows, in record batches."""
        return self._table.select(names).to_batches()

    def runs(self, names: list[str]) -> Iterator[list[ManifestRecord]]:
        """Yield these columns of the samples."""
        table = self._table.select(names)
        return (table.slice(first, RUN).to_pylist() for first in range(0, len(table), RUN))


class SelectedRows(ArrowTable):
    """This gives some `rows` of a table, in their order and as often as they are named."""

    def __init__(self, table: Any, rows: Array) -> None:
        super().__init__(table)
        self.rows, self.order = np.unique(rows, return_inverse=True)

    def runs(self, names: list[str]) -> Iterator[list[ManifestRecord]]:
        import pyarrow

        # Arrow would join a column's chunks anew for each run that is taken from it.
        taken, first = [], 0
        for batch in self.chunks(names):
            start, stop = self.rows.searchsorted([first, first + len(batch)])
            if stop > start:
                taken.append(batch.take(self.rows[start:stop] - first))
            first += len(batch)
        if taken:
            table = pyarrow.Table.from_batches(taken).combine_chunks()
            taken.clear()
            for first in range(0, len(self.order), RUN):
                yield table.take(self.order[first : first + RUN]).to_pylist()


class ParquetTable(ArrowTable):
    """This gives all the rows of a parquet file, of which only a few are in memory at a time."""

    def __init__(self, file: Any) -> None:
        self._file, self.schema = file, file.schema_arrow
        self.rows = self.order = np.arange(file.metadata.num_rows)

    def chunks(self, names: list[str]) -> Iterable[Any]:
        return self._file.iter_batches(_AUDIO_ROWS, columns=names)

    def runs(self, names: list[str]) -> Iterator[list[ManifestRecord]]:
        return (batch.to_pylist() for batch in self._file.iter_batches(_ROWS, columns=names))


def features_in(schema: Any) -> dict[str, Any]:
    """Return Hugging Face's description of each column that has one."""
    try:
        described = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: one for name, one in described.items() if isinstance(one, dict)}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _members(kind: Any) -> dict[str, Any]:
    """Return the types of a struct's members, or none for another type."""
    import pyarrow

    return {one.name: one.type for one in kind} if pyarrow.types.is_struct(kind) else {}


def _has_samples(members: dict[str, Any]) -> bool:
    return "array" in members and "sampling_rate" in members


class TableReader:
    """This turns a table's rows into records, and leaves the columns unread that nobody wants.

    Args:
        features: Hugging Face's description of the columns.
        may_encode: Whether audio that is stored as arrays may be copied, as wav files.
    """

    def __init__(
        self,
        table: ArrowTable,
        stored: TableBytes,
        roles: Roles,
        features: dict[str, Any],
        *,
        may_encode: bool,
    ) -> None:
        self._table, self._stored, self._roles = table, stored, roles
        self._features, self._may_encode = features, may_encode
        self._types = {field.name: field.type for field in table.schema}
        if len(self._types) < len(table.schema):
            raise DataError(f"{stored.label} has two columns of one name. Rename one.")
        self._rate_column = [key for name in RATE_NAMES for key in matching(name, self._types)][:1]
        self._audio = list(filter(self._holds_audio, self._types))
        self._has_path_column = self._finds_path_column()
        self._own = self._own_audio()
        for name in self._audio:
            if name in self._named(roles.fields.names):
                raise DataError(
                    f"In {stored.label}, {name!r} holds audio. Leave it out of fields=. Further "
                    "audio goes in audio_fields=."
                )

    def _feature(self, name: str | None, key: str) -> Any:
        return self._features.get(name or "", {}).get(key)

    def _holds_audio(self, name: str) -> bool:
        kind, members = self._types[name], _members(self._types[name])
        if "bytes" in members:  # Images and documents are stored in the same form.
            is_file = arrow_cells.is_binary(members["bytes"]) or members["bytes"] == "null"
            return is_file and self._feature(name, "_type") in (None, "Audio", "Video")
        if _has_samples(members):
            return True
        if arrow_cells.is_binary(kind):  # `Dataset.flatten` gives "audio.bytes".
            return bool(self._roles.keys_for("audio", [name, name.removesuffix(".bytes")]))
        if name in self._named(self._roles.array_fields) or not self._rate_column:
            return False
        return arrow_cells.is_list_of_numbers(kind) and bool(self._roles.keys_for("audio", [name]))

    def _finds_path_column(self) -> bool:
        """Tell whether the samples' own audio is named by a column of plain paths.

        Beside stored audio, a mere `path` or `file` only tells where that came from.
        """
        named = self._roles.keys_for("audio", self._types)
        if any(name in self._audio for name in named):
            return False
        if "audio" in self._roles.chosen or set(self._audio) <= self._further_audio():
            return bool(named)
        return any("audio" in name.lower() or "wav" in name.lower() for name in named)

    def _own_audio(self) -> str | None:
        """Return the column that stores the samples' own audio, if that is clear."""
        named = self._roles.keys_for("audio", self._audio)
        if named:
            return named[0]
        if "audio" in self._roles.chosen or self._has_path_column:
            return None
        left = [name for name in self._audio if name not in self._further_audio()]
        return left[0] if len(left) == 1 else None

    def _further_audio(self) -> set[str]:
        return self._named(self._roles.audio_fields)

    def _named(self, names: Iterable[str] | None) -> set[str]:
        return {key for name in names or () for key in matching(name, self._types)}

    def _audio_column(self, name: str) -> AudioColumn:
        import pyarrow

        table, label, members = self._table, self._stored.label, _members(self._types[name])
        if self._feature(name, "stream_index") is not None:
            raise DataError(
                f"In {label}, {name!r} has a stream_index, and we read only a file's main audio "
                "stream. Cast the column to Audio() if that is the one."
            )
        chunks: Iterable[Any] = (batch.column(0) for batch in table.chunks([name]))
        is_bare = arrow_cells.is_list_of_numbers(self._types[name])
        if is_bare:
            chunks = (
                pyarrow.StructArray.from_arrays(batch.columns, ["array", "sampling_rate"])
                for batch in table.chunks([name, *self._rate_column])
            )
        if is_bare or _has_samples(members):
            if self._may_encode:
                chunks = arrow_cells.as_files(label, chunks)
            elif "bytes" not in members:
                raise DataError(
                    f"In {label}, {name!r} has arrays of samples, and not audio files. Convert "
                    "it with `torchdata-ext pack SOURCE FOLDER`, which takes Arrow files and the "
                    "folder of save_to_disk()."
                )
        return AudioColumn(self._stored, chunks, table.rows)

    def _audio_columns(self) -> dict[str, AudioColumn]:
        roles = self._roles
        # Then an error suggests one of them.
        is_undecided = not (self._own or self._has_path_column or "audio" in roles.chosen)
        wanted = {self._own, *self._further_audio()}
        if is_undecided or roles.audio_fields is None:
            wanted = set(self._audio)
        return {name: self._audio_column(name) for name in self._audio if name in wanted}

    def _list_columns(self) -> dict[str, ListColumn]:
        named, columns = self._named(self._roles.array_fields), {}
        for name, kind in self._types.items():
            if name in self._audio or not arrow_cells.is_list_of_numbers(kind):
                continue
            if name in named or (not named and self._seems_an_array(name)):
                chunks = (batch.column(0) for batch in self._table.chunks([name]))
                column = ListColumn(self._stored, chunks, self._table.rows, kind)
                if name in named or column.has_only_arrays():
                    columns[name] = column
        return columns

    def _seems_an_array(self, name: str) -> bool:
        """Tell whether `pack` should take a list as an array, or an error suggest that."""
        if self._plays_a_role(name):
            return False
        if not (self._audio or self._has_path_column):
            return True
        if self._roles.array_fields is not None:
            return False
        first = next(filter(len, self._table.chunks([name])), None)
        return first is not None and bool(first.nbytes > _LONG_LIST * len(first))

    def _is_read(self, name: str) -> bool:
        """Tell whether to read a column's values. One of features may take gigabytes."""
        roles, kind = self._roles, getattr(self._types[name], "storage_type", self._types[name])
        if name in self._audio:
            return False
        if roles.keeps_all or not (kind.num_fields or arrow_cells.is_binary(kind)):
            return True
        asked = [*roles.fields.names, *(roles.array_fields or ()), *(roles.audio_fields or ())]
        return name in self._named(asked) or self._plays_a_role(name)

    def _plays_a_role(self, name: str) -> bool:
        return any(self._roles.keys_for(role, [name]) for role in NAMES)

    def decoding(self) -> ManifestRecord:
        """Return what the `Audio` feature asks of a decoder, by role."""
        asked: ManifestRecord = {}
        if self._feature(self._own, "_type") == "Audio":
            if self._feature(self._own, "sampling_rate"):
                asked["rate"] = self._feature(self._own, "sampling_rate")
            if self._feature(self._own, "num_channels") == 1:
                asked["channel"] = "average"
        return asked

    def _class_names(self) -> dict[str, dict[int, str]]:
        """Return what the numbers stand for, in each column of text that is a `ClassLabel`."""
        return {
            name: dict(enumerate(self._feature(name, "names")))
            for name in self._roles.keys_for("text", self._types)
            if self._feature(name, "_type") == "ClassLabel" and self._feature(name, "names")
        }

    def _samples(self) -> Iterator[list[ManifestRecord]]:
        """Yield runs of records, in which stored audio and arrays are only pointed at."""
        table, class_names = self._table, self._class_names()
        placed = self._audio_columns() | self._list_columns()
        others = [name for name in self._types if name not in placed and self._is_read(name)]
        runs, first, total = table.runs(others), 0, len(table.order)
        while first < total:
            records = next(runs) if others else [{} for _ in range(min(RUN, total - first))]
            positions = table.order[first : first + len(records)].tolist()
            for record, position in zip(records, positions, strict=True):
                for name, column in placed.items():
                    record[name] = column.cell(position)
                for name, names in class_names.items():
                    record[name] = names.get(record[name])  # -1 stands for no label.
            yield records
            first += len(records)

    def records(self, place: Callable[[int], str], decoding: ManifestRecord) -> Iterator[Records]:
        """Yield the records. `place` names a row, given its position among those wanted."""
        decoding_keys = {role: f"{self._own}.decoded_{role}" for role in decoding}
        constants = {decoding_keys[role]: value for role, value in decoding.items()}
        settled: dict[str, str | None] = {}
        remedy = ""
        if self._audio and not self._has_path_column:
            settled = ALREADY_CUT | {"audio": self._own} | decoding_keys
            remedy = f"{os.path.basename(self._stored.label)} has only its path"
        elif self._audio and "audio" not in self._roles.chosen:
            remedy = f"for the audio that is stored, pass columns={{'audio': {self._audio[0]!r}}}"
        keys, first = sorted([*self._types, *constants]), 0
        for records in self._samples():
            for record in records:
                record.update(constants)
            numbers = list(map(place, range(first, first + len(records))))
            first += len(records)
            some = Records(numbers, records, roles=settled, remedy=remedy, keys=keys)
            yield self._with_audio(some)

    def _with_audio(self, some: Records) -> Records:
        """Turn each record that lacks its audio into an error, unless arrays may do without."""
        if self._own is None or self._roles.array_fields:
            return some
        kept, errors = [], []
        for position, number in enumerate(some.numbers):
            if some.records[position][self._own]:
                kept.append(position)
            else:
                problem, remedy = f"its {self._own!r} is empty", "Filter out such rows."
                errors.append((number, bad_line(self._stored.label, number, problem, remedy)))
        return some.part(kept)._replace(unparsed=errors) if errors else some
