"""Telling a file's format by its content, and choosing the reader for it."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from torchdata_ext.core.display import shorten
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech import containers
from torchdata_ext.speech.manifests import hugging_face
from torchdata_ext.speech.manifests.array_cells import like_arrays
from torchdata_ext.speech.manifests.arrow import ARROW_MARKS, arrow_records, parquet_records
from torchdata_ext.speech.manifests.json_files import json_records
from torchdata_ext.speech.manifests.records import AUDIO, Records, names_audio
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.schema import SchemaCache
from torchdata_ext.speech.manifests.shards import tar_records
from torchdata_ext.speech.manifests.tables import (
    DelimitedTable,
    csv_cells,
    guessed_records,
    unwrapped,
)
from torchdata_ext.speech.manifests.text import (
    LineError,
    Lines,
    bad_line,
    check_blanks,
    read_text,
    split_lines,
    too_long,
)
from torchdata_ext.speech.manifests.toolkits import (
    TOOLKITS,
    HeaderlessTable,
    JsonManifest,
    is_fairseq,
)
from torchdata_ext.speech.manifests.values import cells
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.remote.urls import is_url

_DELIMITERS = "\t,;|"
_TITLE_LINES = 20
_SAMPLE = 200
_UNREAD = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Extract it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Decompress it",
    rb"BZh[1-9]1AY|\xfd7zXZ": "compressed with bzip2 or xz. Decompress it, or use gzip",
    rb"\x93NUMPY": "an array. List such files in a manifest, and pass array_fields=",
    rb"\x89HDF": "HDF5, and this is not text. Read it with HDF5Dataset",
}
_NO_RECORDINGS = (
    ".seqbin",
    ".tar",
    ".parquet",
    ".arrow",
    ".jsonl",
    ".json",
    ".csv",
    ".tsv",
    ".scp",
    ".gz",
)
_COMMENTS_ABOVE_JSON = re.compile(r"(?:\s*+(?:#|//).*\n){1,20}(?=\s*(?:\[|\{\s*\"))")
_AUDIO_NAME = re.compile(rb"\w(%s)\b" % "|".join(map(re.escape, AUDIO)).encode(), re.IGNORECASE)
_RECORDING = re.compile(
    rb"(RIFF|RF64|FORM)....(WAVE|AIF)|fLaC[\0\x80]|OggS\0|ID3[\2-\4]|NIST_1A|....ftyp|G@[\0\x11]",
    re.DOTALL,
)


def _head(path: str) -> bytes:
    """Return a file's first bytes, or none for a pipe, which can be read only once."""
    dependencies.will_read(path)
    if not paths.is_file(path):
        return b""
    with paths.open_binary(path) as file:
        return file.read(12)


def is_recording(path: str) -> bool:
    """Return whether a file begins as audio does, whatever its name."""
    # Looking would cost a request for each shard.
    if is_url(path) and path.lower().endswith(_NO_RECORDINGS):
        return False
    return _RECORDING.match(_head(path)) is not None


class Formats:
    """This reads manifests and shards into records.

    With a `scratch` folder it also takes files that allow no seeking, by copying their audio there.
    """

    def __init__(self, roles: Roles, scratch: str | None = None) -> None:
        self._roles, self._scratch = roles, scratch

    def open_tar(self, path: str) -> containers.Archive:
        return containers.open_tar(path, self._scratch)

    def records(self, path: str, bases: list[str]) -> tuple[str, Iterator[Records]]:
        """Return the file whose lines the records come from, and the records.

        Relative paths start at `bases`.
        """
        for toolkit in TOOLKITS:
            found = toolkit.read_file(path) if toolkit.read_file else None
            if found is not None:
                return found
        hugging_face.refuse_description(path)
        head = _head(path)
        if head.startswith(b"PAR1") and not head[4:5].isalnum():
            if self._scratch is None:
                raise containers.needs_packing(path, "a parquet file")
            return path, parquet_records(path, self._roles, self._scratch)
        if head.startswith(ARROW_MARKS):
            return path, arrow_records(path, self._roles, self._scratch)
        if head and containers.is_tar(path):
            return path, tar_records(self.open_tar(path), self._roles)
        for pattern, what in _UNREAD.items():
            if re.match(pattern, head):
                raise DataError(f"{path} is {what}.")
        return path, self._text_records(path, bases)

    def _text_records(self, path: str, bases: list[str]) -> Iterator[Records]:
        pieces = read_text(path)
        for first in pieces:
            if not first.text.isspace():
                break
            if not first.whole:
                raise too_long(path, first.number)
            check_blanks(path, first.number, first.number)
        else:
            raise DataError(f"{path} is empty. Give a manifest with at least one utterance.")
        comments = _COMMENTS_ABOVE_JSON.match(first.text)
        if comments:
            first = first._replace(
                number=first.number + comments[0].count("\n"), text=first.text[comments.end() :]
            )
        if re.match(r"\s*(\[|\{(?!\w+\}))", first.text):  # A path may begin with {data_root}.
            return self.in_dialect(path, bases, json_records(path, first, pieces))
        blocks = split_lines(path, itertools.chain([first], pieces))
        return _table_records(path, next(blocks), blocks, self._roles)

    def in_dialect(self, path: str, bases: list[str], runs: Iterator[Records]) -> Iterator[Records]:
        """Rewrite each toolkit's JSON objects as plain records, and pass on the others."""
        manifest = JsonManifest(path, bases, self._roles, self.open_tar)
        runs = (some._replace(keys=some.columns()) for some in runs)  # Each step asks for them.
        for toolkit in TOOLKITS:
            if toolkit.rewrite_json:
                runs = toolkit.rewrite_json(manifest, runs)
        return runs

    def _runs(self, path: str) -> Iterator[Records]:
        return self.records(path, [os.path.dirname(path)])[1]

    def is_manifest(self, path: str) -> bool:
        """Return whether a text file begins like a manifest."""
        try:
            some = next(self._runs(path), None)
        except DataError:
            return False
        return some is not None and bool(
            some.roles or self._roles.main_keys(some.columns()) or self._has_arrays(some)
        )

    def _has_arrays(self, some: Records) -> bool:
        is_guessed = self._roles.array_fields is None
        return is_guessed and bool(like_arrays(some.records, some.columns(), lists=False))

    def names_recordings(self, path: str) -> bool:
        """Return whether a file's beginning names a recording, whether or not it parses."""
        with paths.open_binary(path) as file:
            return _AUDIO_NAME.search(file.read(1 << 16)) is not None

    def listed_audio(self, path: str) -> Iterator[str]:
        """Yield the audio of each of a manifest's lines, as it is written there."""
        for some in self._runs(path):
            key = some.roles.get("audio")
            if key:
                keys = [key]
            else:
                keys = self._roles.keys_for("audio", some.columns())
            yield from map(str, cells(some.records, keys))

    def first_utterances(self, path: str) -> list[tuple[Any, ...]]:
        """Return the path, the start and the channel of each of a manifest's first lines."""
        some = next(self._runs(path), None)
        if some is None or not some.records:
            return []
        block = SchemaCache(self._roles.anew()).block(path, some)
        if not any(block.paths):  # They have only arrays.
            return []
        numbers = [
            block.times[role]
            for role in ("offset", "first_sample", "channel", "side", "speed")
            if role in block.times
        ]
        return list(
            zip(block.paths, *(map(repr, column.tolist()) for column in numbers), strict=True)
        )


def _table_records(
    path: str, first: Lines, rest: Iterator[Lines], roles: Roles
) -> Iterator[Records]:
    """Parse a manifest that isn't JSON, given its first block of lines and the rest."""
    if re.fullmatch("sep=.", first.texts[0].strip()) and len(first.texts) > 1:
        first = first.after(1)  # That line is a hint for Excel.
    sample = first.texts[:_SAMPLE]
    found = _header(sample, roles)
    if found is None:
        return _headerless_records(path, first.after(_count_titles(sample)), rest, roles)
    skipped, delimiter, header = found
    audio = header.index(roles.main_keys(header)[0])
    table = DelimitedTable(path, header, delimiter, audio, sample[skipped:])
    runs = table.records(itertools.chain([first.after(skipped + 1)], rest))
    for toolkit in TOOLKITS:
        if toolkit.amend_table:
            runs = toolkit.amend_table(header, roles, runs)
    return runs


def _headerless_records(
    path: str,
    first: Lines,
    rest: Iterator[Lines],
    roles: Roles,
) -> Iterator[Records]:
    table = HeaderlessTable(path, first.texts[:_SAMPLE], itertools.chain([first], rest))
    for toolkit in TOOLKITS:
        runs = toolkit.read_headerless(table) if toolkit.read_headerless else None
        if runs is not None:
            return runs
    runs = guessed_records(path, first.numbers[0], table.sample, table.lines, roles)
    if runs is None:
        raise _unknown(path, first)
    return runs


def _header(texts: list[str], roles: Roles) -> tuple[int, str, list[str]] | None:
    """Return the position, the delimiter and the cells of the line that names an audio column."""
    for skipped, text in enumerate(texts[:_TITLE_LINES]):
        splits = {
            delimiter: csv_cells(unwrapped(text, delimiter), delimiter) or []
            for delimiter in _DELIMITERS
        }
        if any(
            len(cells) > 1 and any(map(names_audio, cells)) for cells in splits.values()
        ) and not any(roles.chosen.get("audio") in cells for cells in splits.values()):
            break  # The rows have begun, and a word such as "file" in them is someone's text.
        for delimiter, header in splits.items():
            if roles.main_keys(header) and (len(header) > 1 or delimiter == _DELIMITERS[-1]):
                return skipped, delimiter, header
    return None


def _count_titles(texts: list[str]) -> int:
    """Count the comments and titles above a list that has no header.

    A title is one cell of several words.
    """
    for count, text in enumerate(texts[:-1][:_TITLE_LINES]):
        cells = [
            cell.strip(' "')
            for cell in re.split(f"[{_DELIMITERS}]", text.rstrip(_DELIMITERS + " "))
        ]
        is_comment = re.match(r"\s*(#|//)(\s|#|$)", text) is not None or (
            text[0] == "#" and not names_audio(cells[0])
        )
        is_title = (
            len(cells) == 1 and " " in cells[0] and not re.search(r"[/\\]|\.\w{2,4}( |$)", cells[0])
        )
        if not (is_comment or (is_title and not is_fairseq(texts[count:]))):
            return count
    return min(len(texts) - 1, _TITLE_LINES)


def _unknown(path: str, first: Lines) -> LineError:
    text, number = first.texts[0].strip(), first.numbers[0]
    if "," not in text and paths.is_file(paths.join(os.path.dirname(path), "wav.scp")):
        return bad_line(path, number, "this is one of Kaldi's tables", "Give its folder.")
    if re.fullmatch(r"\S+\.tar(\.gz)?", text):
        return bad_line(
            path,
            number,
            "this is a list of archives",
            "Give those as a list or a glob, or their folder.",
        )
    problem = f"{shorten(text)!r} is neither JSON nor a header with a known audio column"
    remedy = (
        "Add a header, or name the column with columns={'audio': ...}. If it is a title or a "
        "comment, remove it. For a table of arrays without audio, pass array_fields=."
    )
    return bad_line(path, number, problem, remedy)
