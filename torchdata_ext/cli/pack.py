"""`pack`: from a manifest, shards or a folder to seqbin shards and a manifest for them.

The folder of output appears whole, or not at all.
"""

import argparse
import contextlib
import errno
import functools
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchdata_ext.cli.pack_entries import PackedUtterance, Storing, entry_of, line_of
from torchdata_ext.cli.staging import naming_a_full_disk, staged
from torchdata_ext.cli.targets import field_names, speech_sources
from torchdata_ext.core.display import counted, printable, progress, size
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.warning import warn
from torchdata_ext.loader.parallel_map import parallel_map
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.manifests.array_cells import PACKED_ARRAYS, TAKEN
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.sources import build_index
from torchdata_ext.speech.selection import dropped_rows
from torchdata_ext.speech.seqbin import SeqbinWriter

_OURS = re.compile(r"manifest\.jsonl|shard-[0-9]+\.seqbin")
_SHARD_HEADER = 12  # Bytes of a shard besides its entries and their offsets.
_TOGETHER = 8  # Utterances in one task.


def _entries(
    corpus: Corpus, storing: Storing, rows: list[int]
) -> list[PackedUtterance] | Exception:
    try:
        corpus.begin_batch(rows)
        return [entry_of(corpus, storing, row) for row in rows]
    except (ValueError, OSError) as error:
        # Raised here, it would reach the user with the worker's traceback in its message.
        return error


def _flattened(results: Iterable[list[PackedUtterance] | Exception]) -> Iterator[PackedUtterance]:
    for result in results:
        if isinstance(result, Exception):
            raise result
        yield from result


def _write(
    folder: Path, corpus: Corpus, entries: Iterable[PackedUtterance], limit: int, offset_bytes: int
) -> dict[str, Any]:
    """Write the shards, of at most `limit` bytes, and the manifest. Return what they hold."""
    shards = count = total = 0
    room, seconds, writer = 0, 0.0, None
    with open(folder / "manifest.jsonl", "w") as manifest, contextlib.ExitStack() as shard:
        for entry in entries:
            needed = sum(len(data) + offset_bytes for data in entry.files.values())
            if writer is None or needed > room:
                shard.close()
                name = f"shard-{shards:05}.seqbin"
                shards += 1
                room = limit - _SHARD_HEADER - offset_bytes
                writer = shard.enter_context(SeqbinWriter(folder / name, offset_bytes=offset_bytes))
            places = {field: f"{name}_{writer.add(data)}" for field, data in entry.files.items()}
            manifest.write(line_of(corpus, entry, places))
            room -= needed
            total += needed
            count += 1
            seconds += np.nan_to_num(entry.seconds).item()
        manifest.flush()
        os.fsync(manifest.fileno())
    if not count:
        raise DataError("There is no utterance to pack.")
    return {"utterances": count, "hours": seconds / 3600, "shards": shards, "bytes": total}


def _corpus(arguments: argparse.Namespace, scratch: str) -> Corpus:
    audio, arrays = field_names(arguments.audio_field), field_names(arguments.array_field)
    roles = Roles(dict(arguments.column), None, audio, arrays)
    index = build_index(speech_sources(arguments.sources, arguments), roles, scratch=scratch)
    for note in index.notes.values():
        warn(note)
    for name in index.array_fields:
        if name in (*TAKEN, PACKED_ARRAYS):
            raise DataError(
                f"The arrays in {name!r} can't be packed, since a packed line has its own use for "
                "that name. Rename the field."
            )
    corpus = Corpus(index, arguments.raw_sample_rate)
    corpus.spot_check()
    return corpus


def run(arguments: argparse.Namespace) -> int:
    limit = int(arguments.shard_mb * 1e6)
    if arguments.offset_bytes == 4 and limit >= 2**31:
        raise ValueError("Shards of 2 GiB or more need --offset-bytes 8.")
    skipped: list[str] = []

    def good(entries: Iterable[PackedUtterance]) -> Iterator[PackedUtterance]:
        for entry in entries:
            if entry.error is None:
                yield entry
            elif arguments.skip_bad:
                skipped.append(entry.error)
            else:
                raise DataError(f"{entry.error} --skip-bad leaves it out.")

    with (
        naming_a_full_disk(arguments.output, "packed"),
        _staged_folder(Path(arguments.output), overwrite=arguments.overwrite) as folder,
        tempfile.TemporaryDirectory(dir=folder) as scratch,
    ):
        corpus = _corpus(arguments, scratch)
        dropped = dropped_rows(corpus.index, arguments.missing_text)
        rows = np.arange(len(corpus.index)) if dropped is None else np.flatnonzero(~dropped)
        tasks = (
            rows[first : first + _TOGETHER].tolist() for first in range(0, len(rows), _TOGETHER)
        )
        load = functools.partial(_entries, corpus, Storing(arguments.flac, arguments.sample_rate))
        with parallel_map(load, tasks, num_workers=arguments.workers) as results:
            entries = progress(_flattened(results), "Packing", "utterance", len(rows))
            summary = _write(folder, corpus, good(entries), limit, arguments.offset_bytes)
    manifest = os.path.join(arguments.output, "manifest.jsonl")
    if arguments.json:
        print(json.dumps({"manifest": manifest, **summary, "skipped": skipped}))
        return 0
    for error in skipped:
        print(printable(f"Left out: {error}"), file=sys.stderr)
    _print_summary(summary, manifest, corpus)
    return 0


def _print_summary(summary: dict[str, Any], manifest: str, corpus: Corpus) -> None:
    utterances = counted(summary["utterances"], "utterance")
    shards = counted(summary["shards"], "shard")
    amounts = f"{utterances}, {summary['hours']:,.2f} hours, in {shards}"
    fields = {"audio_fields": list(corpus.audio_fields), "array_fields": list(corpus.array_fields)}
    options = "".join(f", {option}={names!r}" for option, names in fields.items() if names)
    call = f"SeqbinAudioDataset({manifest!r}{options})"
    print(f"Packed {amounts} of {size(summary['bytes'])} in all. Load them with:\n    {call}")


def _check_replaceable(target: Path, overwrite: bool) -> None:
    if not os.path.lexists(target):
        return
    names = os.listdir(target)
    foreign = [name for name in names if not _OURS.fullmatch(name)]
    if foreign:
        raise FileExistsError(
            errno.EEXIST, f"Give a new or empty folder; this one holds {foreign[0]!r}", str(target)
        )
    if names and not overwrite:
        raise FileExistsError(
            errno.EEXIST, "This folder was packed before; --overwrite replaces it", str(target)
        )


@contextlib.contextmanager
def _staged_folder(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden folder to write in, which becomes `target` if the block ends without an error.

    An existing folder is replaced only with `overwrite`, and only if it holds nothing but
    what `pack` writes.
    """
    with staged(target, functools.partial(_check_replaceable, overwrite=overwrite)) as folder:
        folder.mkdir()
        yield folder
