"""Tables in Arrow's form: `.arrow` files, Hugging Face's `Dataset`, and parquet files.

An Arrow file holds its audio files and its lists of numbers as plain bytes, which are read in place
like the members of a tar archive. Parquet compresses them in pages, so `pack` first copies them
out.
"""

import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from torchdata_ext.compat import hugging_face_datasets
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import TemporaryFiles, needs_packing, scratch_file
from torchdata_ext.speech.manifests import arrow_cells
from torchdata_ext.speech.manifests.arrow_cells import (
    AudioColumn,
    FileMapping,
    ListColumn,
    TableBytes,
)
from torchdata_ext.speech.manifests.records import ALREADY_CUT, RUN, ManifestRecord, Records
from torchdata_ext.speech.manifests.roles import NAMES, RATE_NAMES, Roles, matching
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.remote.urls import is_url

DATASET = "the Dataset"
"""Errors name a `Dataset` so, in place of a file's path."""

_FILE_MARK = b"ARROW1"
ARROW_MARKS = (_FILE_MARK, b"\xff" * 4)
"""An Arrow file begins with one of these. Hugging Face writes the second, which is a stream's."""

_END_OF_STREAM = b"\xff" * 4 + bytes(4)
_AUDIO_ROWS, _ROWS = 32, 1024
_MOST_UNPACKED = 256 << 20  # Bytes of a compressed file, which may have only paths and texts.
_COMPARED = 4096  # Bytes at each end of a mapped file.


class _ArrowTable:
    """This gives some `rows` of a table, in their order, column by column."""

    def __init__(self, table: Any, rows: Array) -> None:
        self._table, self.schema = table, table.schema
        self.rows, self.order = np.unique(rows, return_inverse=True)
        """The rows in the table's own order, and the position among those of each that
        is wanted.
        """

    def chunks(self, names: list[str]) -> Iterable[Any]:
        """Return these columns of all the table's rows, in record batches."""
        return self._table.select(names).to_batches()

    def runs(self, names: list[str]) -> Iterator[list[ManifestRecord]]:
        """Yield these columns of the wanted rows."""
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


class _ParquetTable(_ArrowTable):
    """This gives all the rows of a parquet file, of which only a few are in memory at a time."""

    def __init__(self, file: Any) -> None:
        self._file, self.schema = file, file.schema_arrow
        self.rows = self.order = np.arange(file.metadata.num_rows)

    def chunks(self, names: list[str]) -> Iterable[Any]:
        return self._file.iter_batches(_AUDIO_ROWS, columns=names)

    def runs(self, names: list[str]) -> Iterator[list[ManifestRecord]]:
        return (batch.to_pylist() for batch in self._file.iter_batches(_ROWS, columns=names))


def _features(schema: Any) -> dict[str, Any]:
    """Return Hugging Face's description of each column that has one."""
    try:
        described = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: one for name, one in described.items() if isinstance(one, dict)}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _members(kind: Any) -> set[str]:
    import pyarrow

    return {one.name for one in kind} if pyarrow.types.is_struct(kind) else set()


class _TableReader:
    """This turns a table's rows into records, and leaves the columns unread that nobody wants.

    Args:
        features: Hugging Face's description of the columns.
        may_encode: Whether audio that is stored as arrays may be copied, as wav files.
    """

    def __init__(
        self,
        table: _ArrowTable,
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
        own = roles.keys_for("audio", self._audio)
        if len(self._audio) == 1 and "audio" not in roles.chosen:
            own = self._audio
        self._own = next(iter(own), None)

    def _holds_audio(self, name: str) -> bool:
        kind, members = self._types[name], _members(self._types[name])
        if "bytes" in members:  # Images are stored in the same form.
            return self._features.get(name, {}).get("_type") not in ("Image", "Pdf")
        if {"array", "sampling_rate"} <= members:
            return True
        is_samples = arrow_cells.is_list_of_numbers(kind) and bool(self._rate_column)
        is_samples = is_samples and name not in self._named(self._roles.array_fields)
        is_named_so = bool(self._roles.keys_for("audio", [name]))
        return is_named_so and (is_samples or arrow_cells.is_binary(kind))

    def _named(self, names: Iterable[str] | None) -> set[str]:
        return {key for name in names or () for key in matching(name, self._types)}

    def _audio_column(self, name: str) -> AudioColumn:
        import pyarrow

        table, label, members = self._table, self._stored.label, _members(self._types[name])
        chunks: Iterable[Any] = (batch.column(0) for batch in table.chunks([name]))
        is_bare = arrow_cells.is_list_of_numbers(self._types[name])
        if is_bare:
            chunks = (
                pyarrow.StructArray.from_arrays(batch.columns, ["array", "sampling_rate"])
                for batch in table.chunks([name, *self._rate_column])
            )
        if is_bare or {"array", "sampling_rate"} <= members:
            if self._may_encode:
                chunks = arrow_cells.as_files(label, chunks)
            elif "bytes" not in members:
                raise DataError(
                    f"In {label}, {name!r} has arrays of samples, and not audio files. Convert "
                    "it with `torchdata-ext pack SOURCE FOLDER`, which takes Arrow files and the "
                    "folder of save_to_disk()."
                )
        return AudioColumn(self._stored, chunks, table.rows)

    def _placed_columns(self) -> dict[str, AudioColumn | ListColumn]:
        roles = self._roles
        is_undecided = self._own is None and "audio" not in roles.chosen
        wanted = {self._own, *self._named(roles.audio_fields)}
        columns: dict[str, AudioColumn | ListColumn] = {}
        for name in self._audio:
            if name in wanted or roles.audio_fields is None or is_undecided:
                columns[name] = self._audio_column(name)
        arrays = self._named(roles.array_fields)
        if not arrays and not (self._audio or roles.keys_for("audio", self._types)):
            arrays = set(self._types)  # They are what `pack` takes, and what an error suggests.
        for name, kind in self._types.items():
            if name in arrays and arrow_cells.is_list_of_numbers(kind):
                chunks = (batch.column(0) for batch in self._table.chunks([name]))
                columns[name] = ListColumn(self._stored, chunks, self._table.rows)
        return columns

    def _is_read(self, name: str) -> bool:
        """Tell whether to read a column's values. One of features may take gigabytes."""
        roles, kind = self._roles, getattr(self._types[name], "storage_type", self._types[name])
        if name in self._audio:
            return False
        if roles.keeps_all or not (kind.num_fields or arrow_cells.is_binary(kind)):
            return True
        asked = [*roles.fields.names, *(roles.array_fields or ()), *(roles.audio_fields or ())]
        return name in self._named(asked) or any(roles.keys_for(role, [name]) for role in NAMES)

    def decoding(self) -> ManifestRecord:
        """Return what the `Audio` feature asks of a decoder, by role."""
        feature = self._features.get(self._own or "", {})
        if feature.get("_type") != "Audio":
            return {}
        if feature.get("stream_index") is not None:
            raise DataError(
                f"In {self._stored.label}, {self._own!r} has a stream_index, and we read only a "
                "file's main audio stream. Cast the column to Audio() if that is the one."
            )
        asked: ManifestRecord = {}
        if feature.get("sampling_rate"):
            asked["rate"] = feature["sampling_rate"]
        if feature.get("num_channels") == 1:
            asked["channel"] = "average"
        return asked

    def records(self, place: Callable[[int], str], decoding: ManifestRecord) -> Iterator[Records]:
        """Yield the records. `place` names a row, given its position among those wanted."""
        table, placed = self._table, self._placed_columns()
        others = [name for name in self._types if name not in placed and self._is_read(name)]
        constants = {f"decoded_{role}": value for role, value in decoding.items()}
        settled: dict[str, str | None] = {}
        remedy = ""
        if self._audio:
            settled = ALREADY_CUT | {"audio": self._own}
            settled |= dict(zip(decoding, constants, strict=True))
            remedy = f"{os.path.basename(self._stored.label)} has only its path"
        keys = sorted([*self._types, *constants])
        runs, first, total = table.runs(others), 0, len(table.order)
        while first < total:
            records = next(runs) if others else [{} for _ in range(min(RUN, total - first))]
            stop = first + len(records)
            for record, position in zip(records, table.order[first:stop].tolist(), strict=True):
                record.update(constants)
                for name, column in placed.items():
                    record[name] = column.cell(position)
            numbers = list(map(place, range(first, stop)))
            yield Records(numbers, records, roles=settled, remedy=remedy, keys=keys)
            first = stop


def _row(position: int) -> str:
    return f"row {position + 1}"


@contextlib.contextmanager
def _reading(path: str, kind: str) -> Iterator[Any]:
    """Give pyarrow, and name the file in its errors."""
    try:
        import pyarrow
    except ImportError:
        remedy = "Install it with: pip install 'torchdata_ext[parquet]'"
        raise DataError(f"{path} is in {kind} format, which needs pyarrow. {remedy}") from None
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        # Damage is a bare OSError.
        if getattr(error, "errno", None) or isinstance(error, ConnectionError):
            raise
        raise DataError(f"{path} is not a complete {kind} file ({error}). Copy it again.") from None


def parquet_records(path: str, roles: Roles, scratch: str) -> Iterator[Records]:
    """Yield a record for each row of a parquet file, whose audio is copied into `scratch`."""
    with _reading(path, "parquet"):
        from pyarrow.parquet import ParquetFile

        with (
            paths.open_binary(path) as raw,
            ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            stored = TableBytes(path, [], functools.partial(scratch_file, scratch))
            features = _features(file.schema_arrow)
            reader = _TableReader(_ParquetTable(file), stored, roles, features, may_encode=True)
            yield from reader.records(_row, {})


@contextlib.contextmanager
def _local_copy(path: str) -> Iterator[str]:
    """Give a path at which a file can be mapped. Offsets in a copy hold for the original too."""
    if not is_url(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with paths.open_binary(path) as remote, scratch_file(folder) as copy:
            shutil.copyfileobj(remote, copy, 1 << 20)
        yield copy.name


def _record_batches(whole: Any) -> tuple[Any, Iterable[Any]]:
    """Return the schema and the batches of a mapped file, in either of Arrow's two forms."""
    from pyarrow import ipc

    # A process that opens many files forks, which Arrow's threads would not survive.
    options = ipc.IpcReadOptions(use_threads=False)
    if whole[: len(_FILE_MARK)].to_pybytes() == _FILE_MARK:
        file = ipc.open_file(whole, options=options)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    if whole[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
        # Arrow would take a stream that is cut between two batches for a whole one.
        raise OSError("it has no mark at its end")
    stream = ipc.open_stream(whole, options=options)
    return stream.schema, stream


def arrow_records(path: str, roles: Roles, scratch: str | None) -> Iterator[Records]:
    """Yield a record for each row of an Arrow file. Only `scratch` allows anything to be copied."""

    def open_copy() -> IO[bytes]:
        if scratch is None:
            raise needs_packing(path, "a compressed Arrow file")
        return scratch_file(scratch)

    stamp = dependencies.stamp(path)
    with _reading(path, "Arrow") as pyarrow, _local_copy(path) as local:
        with pyarrow.memory_map(local) as file:
            whole = file.read_buffer()
        schema, batches = _record_batches(whole)
        kept, allocated = [], pyarrow.total_allocated_bytes()
        for batch in batches:
            batch.validate(full=True)  # It reads offsets and texts, and no audio.
            kept.append(batch)
            if scratch is None and pyarrow.total_allocated_bytes() - allocated > _MOST_UNPACKED:
                raise needs_packing(path, "a compressed Arrow file")
        table = pyarrow.Table.from_batches(kept, schema)
        reader = _TableReader(
            _ArrowTable(table, np.arange(len(table))),
            TableBytes(path, [FileMapping(whole.address, stamp)], open_copy),
            roles,
            _features(table.schema),
            may_encode=scratch is not None,
        )
        yield from reader.records(_row, reader.decoding())


def _mapping_of(path: str, table: Any) -> FileMapping | None:
    """Return where a table has its file mapped, unless it uses none of it."""
    roots = (
        _root(buffer)
        for column in table.columns
        for chunk in column.chunks[:1] + column.chunks[-1:]
        for buffer in chunk.buffers()
        if buffer is not None and buffer.parent is not None
    )
    # A mapped file is the only memory that Arrow can't write to.
    whole = max((root for root in roots if not root.is_mutable), key=len, default=None)
    if whole is None:
        return None
    if os.path.isfile(path):
        stamp = Stamp.of(path)
        size = min(_COMPARED, stamp.size)
        if stamp.size == whole.size and all(
            stamp.open().read(start, size) == whole.slice(start, size).to_pybytes()
            for start in (0, (stamp.size - size) // 2, stamp.size - size)
        ):
            return FileMapping(whole.address, stamp)
    raise DataError(f"{path} was changed or deleted after {DATASET} was loaded. Load it again.")


def _root(buffer: Any) -> Any:
    while buffer.parent is not None:
        buffer = buffer.parent
    return buffer


def dataset_records(dataset: Any, roles: Roles, copies: TemporaryFiles) -> Iterator[Records]:
    """Yield a record for each row of a `Dataset`. What it has only in memory goes to `copies`."""
    if dataset.format["type"] == "custom":
        raise DataError(
            "The Dataset has a transform, which wouldn't run. Give "
            "dataset.with_format(None), and pass a function as transform= here."
        )
    found = (_mapping_of(*mapped) for mapped in hugging_face_datasets.mapped_tables(dataset.data))
    reader = _TableReader(
        _ArrowTable(dataset.data.table, hugging_face_datasets.selected_rows(dataset)),
        TableBytes(DATASET, sorted(filter(None, found)), copies.open),
        roles,
        _features(dataset.features.arrow_schema),
        may_encode=False,
    )
    return reader.records("item {}".format, reader.decoding())
