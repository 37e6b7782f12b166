"""Parquet files as Hugging Face writes them. Their audio is compressed in pages, so `pack` first copies it out."""

import io
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import AudioContainer, scratch_file
from torchdata_ext.speech.manifests.lines import bad_line
from torchdata_ext.speech.manifests.records import ALREADY_CUT, ManifestRecord, Records, member, stem
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.storage import paths
from torchdata_ext.storage.local import Stamp

_AUDIO_ROWS, _ROWS = 32, 1024


def _audio_columns(schema: Any, roles: Roles) -> list[str]:
    """Return the columns that hold audio files, the samples' own first. Images are stored in the same form."""
    import pyarrow

    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = []
    for field in schema:
        feature = described.get(field.name)
        is_other = isinstance(feature, dict) and feature.get("_type") in ("Image", "Pdf")
        members = {member.name for member in field.type} if pyarrow.types.is_struct(field.type) else set()
        is_file = "bytes" in members or {"array", "sampling_rate"} <= members
        is_bytes = pyarrow.types.is_binary(field.type) or pyarrow.types.is_large_binary(field.type)
        if (is_file and not is_other) or (is_bytes and roles.keys_for("audio", [field.name])):
            names.append(field.name)
    own = roles.keys_for("audio", names)[:1]
    return own + [name for name in names if name not in own]


def _as_wav(samples: Any, rate: int) -> bytes:
    """Return decoded audio, which Hugging Face keeps as `[time]` or `[channels, time]`, as a file that holds it."""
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
        raise bad_line(path, f"row {row}", f"its audio is no array that we can read ({error})", remedy) from None


def _copy_out(file: Any, path: str, column: str, scratch: str) -> list[str | None]:
    """Write a column's audio to a scratch file, and return for each row its member there, or its path, or None."""
    names, ends = list[Any](), [0]
    with scratch_file(scratch) as copy:
        for batch in file.iter_batches(_AUDIO_ROWS, columns=[column]):
            for cell in batch.column(0).to_pylist():
                data, name = _file_in(cell, path, len(names) + 1)
                names.append(name)
                ends.append(ends[-1] + copy.write(data or b""))
    container = AudioContainer(Stamp.of(copy.name), np.array(ends[:-1]), np.array(ends[1:]), False, path)
    return [
        member(name or f"{stem(path)}-{row}", container, row) if ends[row] > ends[row - 1] else name
        for row, name in enumerate(names, 1)
    ]


def parquet_records(path: str, roles: Roles, scratch: str) -> Iterator[Records]:
    """Yield a record for each row of a parquet file, whose audio is copied into the folder `scratch`."""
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
        if getattr(error, "errno", None) or isinstance(error, ConnectionError):  # Damage is a bare OSError.
            raise
        raise DataError(f"{path} is not a complete parquet file ({error}). Copy it again.") from None


def _rows(file: Any, path: str, roles: Roles, scratch: str) -> Iterator[Records]:
    audio = {name: _copy_out(file, path, name, scratch) for name in _audio_columns(file.schema_arrow, roles)}
    others = [name for name in file.schema_arrow.names if name not in audio]
    is_plain = len(audio) == 1 or bool(roles.keys_for("audio", audio))
    settled = ALREADY_CUT | {"audio": next(iter(audio)) if is_plain else None} if audio else {}
    batches = (batch.to_pylist() for batch in file.iter_batches(_ROWS, columns=others))
    total = file.metadata.num_rows
    first = 0
    while first < total:
        records: list[ManifestRecord] = next(batches) if others else [{} for _ in range(min(_ROWS, total - first))]
        for row, record in enumerate(records, first):
            record |= {name: cells[row] for name, cells in audio.items()}
        numbers = [f"row {row}" for row in range(first + 1, first + len(records) + 1)]
        yield Records(
            numbers, records, roles=settled, remedy=f"{os.path.basename(path)} has only its path" * bool(audio)
        )
        first += len(records)
