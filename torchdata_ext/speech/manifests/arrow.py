"""Tables in Arrow's form: `.arrow` files, Hugging Face's `Dataset`, and parquet files.

An Arrow file holds its audio files and its lists of numbers as plain bytes, which are read in place
like the members of a tar archive. Parquet compresses them in pages, so `pack` first copies them
out.
"""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from torchdata_ext.compat import hugging_face_datasets
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import TemporaryFiles, needs_packing, scratch_file
from torchdata_ext.speech.manifests.arrow_cells import FileMapping, TableBytes
from torchdata_ext.speech.manifests.arrow_rows import (
    ArrowTable,
    ParquetTable,
    SelectedRows,
    TableReader,
    features_in,
)
from torchdata_ext.speech.manifests.records import Records
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.remote.urls import is_url

DATASET = "the Dataset"
"""Errors name a `Dataset` so, in place of a file's path."""

_FILE_MARK = b"ARROW1"
ARROW_MARKS = (_FILE_MARK, b"\xff" * 4)
"""An Arrow file begins with one of these. Hugging Face writes the second, which is a stream's."""

_END_OF_STREAM = b"\xff" * 4 + bytes(4)
_MOST_UNPACKED = 256 << 20  # Bytes of a compressed file, which may have only paths and texts.
_COMPARED = 4096  # Bytes at each end of a mapped file.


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
            features = features_in(file.schema_arrow)
            reader = TableReader(ParquetTable(file), stored, roles, features, may_encode=True)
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
            raise needs_packing(path, "a compressed Arrow file, or one of binary views")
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
        reader = TableReader(
            ArrowTable(table),
            TableBytes(path, [FileMapping(whole.address, stamp)], open_copy),
            roles,
            features_in(table.schema),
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
    reader = TableReader(
        SelectedRows(dataset.data.table, hugging_face_datasets.selected_rows(dataset)),
        TableBytes(DATASET, sorted(filter(None, found)), copies.open),
        roles,
        features_in(dataset.features.arrow_schema),
        may_encode=False,
    )
    return reader.records("item {}".format, reader.decoding())
