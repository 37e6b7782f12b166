"""Manifests in CSV and TSV: finding the header, or the toolkit whose list has none."""

import itertools
import os
import re
from collections.abc import Iterator

from torchdata_ext.core.display import shorten
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.records import ALREADY_CUT, Records, names_audio
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.tables import DelimitedTable, csv_cells, guessed_records, unwrapped
from torchdata_ext.speech.manifests.text import LineError, Lines, bad_line, read_lines
from torchdata_ext.storage import dependencies, paths

_DELIMITERS = "\t,;|"
_TITLE_LINES = 20
_SAMPLE = 200
_MLS = re.compile(r"([0-9]+)_([0-9]+)_[0-9]+\t[^\t]*")
_FLEURS = re.compile(r"[0-9]+\t[0-9]+\.wav(\t[^\t]*){3}\t[0-9]+\t[A-Z]+\s*")
_FLEURS_COLUMNS = ["id", "file_name", "raw_transcription", "transcription", "characters", "num_samples", "gender"]
_FLEURS_RATE = 16_000
_GIGASPEECH = {"sid", "aid", "text_tn"}


def table_records(path: str, first: Lines, rest: Iterator[Lines], roles: Roles) -> Iterator[Records]:
    """Parse a manifest that isn't JSON into records, given its first block of lines and the rest."""

    def lines_after(count: int) -> Iterator[Lines]:
        return itertools.chain([Lines(first.numbers[count:], first.texts[count:])], rest)

    if re.fullmatch("sep=.", first.texts[0].strip()) and len(first.texts) > 1:  # This line is a hint for Excel.
        first = Lines(first.numbers[1:], first.texts[1:])
    texts = first.texts[:_SAMPLE]
    if found := _header(texts, roles):
        skipped, delimiter, header = found
        table = DelimitedTable(
            path, header, delimiter, header.index(roles.keys_for("audio", header)[0]), texts[skipped:]
        )
        rows = table.records(lines_after(skipped + 1))
        return _gigaspeech(rows, roles) if set(header) >= _GIGASPEECH else rows
    titles = _count_titles(texts)
    first = Lines(first.numbers[titles:], first.texts[titles:])
    texts, lines = first.texts[:_SAMPLE], lines_after(0)
    if _is_fairseq(texts):
        return _fairseq(path, texts[0].strip(), lines_after(1))
    if _FLEURS.fullmatch(texts[0]):
        return _fleurs(path, lines)
    if _MLS.fullmatch(texts[0]) and os.path.basename(path).startswith("transcripts"):
        return _mls(path, lines)
    if (records := guessed_records(path, first.numbers[0], texts, lines, roles)) is None:
        raise _unknown(path, first)
    return records


def _header(texts: list[str], roles: Roles) -> tuple[int, str, list[str]] | None:
    """Return the position, the delimiter and the cells of the line that names an audio column."""
    for skipped, text in enumerate(texts[:_TITLE_LINES]):
        splits = {delimiter: csv_cells(unwrapped(text, delimiter), delimiter) or [] for delimiter in _DELIMITERS}
        if any(len(cells) > 1 and any(map(names_audio, cells)) for cells in splits.values()) and not any(
            roles.chosen.get("audio") in cells for cells in splits.values()
        ):
            break  # The rows have begun, and a word such as "file" in them is someone's text.
        for delimiter, header in splits.items():
            if roles.keys_for("audio", header) and (len(header) > 1 or delimiter == _DELIMITERS[-1]):
                return skipped, delimiter, header
    return None


def _is_fairseq(texts: list[str]) -> bool:
    """Return whether a folder is followed by paths and their lengths."""
    return "\t" not in texts[0].strip() and all(re.fullmatch(r"[^\t]+\t[0-9]+\s*", text) for text in texts[1:3] or [""])


def _count_titles(texts: list[str]) -> int:
    """Count the comments and titles above a list that has no header. A title is one cell of several words."""
    for count, text in enumerate(texts[:-1][:_TITLE_LINES]):
        cells = [cell.strip(' "') for cell in re.split(f"[{_DELIMITERS}]", text.rstrip(_DELIMITERS + " "))]
        is_comment = re.match(r"\s*(#|//)(\s|#|$)", text) is not None or (text[0] == "#" and not names_audio(cells[0]))
        is_title = len(cells) == 1 and " " in cells[0] and not re.search(r"[/\\]|\.\w{2,4}( |$)", cells[0])
        if not (is_comment or (is_title and not _is_fairseq(texts[count:]))):
            return count
    return min(len(texts) - 1, _TITLE_LINES)


def _unknown(path: str, first: Lines) -> LineError:
    text, number = first.texts[0].strip(), first.numbers[0]
    if "," not in text and paths.is_file(paths.join(os.path.dirname(path), "wav.scp")):
        return bad_line(path, number, "this is one of Kaldi's tables", "Give its folder.")
    if re.fullmatch(r"\S+\.tar(\.gz)?", text):
        return bad_line(path, number, "this is a list of archives", "Give those as a list or a glob, or their folder.")
    problem = f"{shorten(text)!r} is neither JSON nor a header with a known audio column"
    remedy = "Add a header, or name the column with columns={'audio': ...}. If it is a title or a comment, remove it."
    return bad_line(path, number, problem, remedy)


def _gigaspeech(runs: Iterator[Records], roles: Roles) -> Iterator[Records]:
    """Mark Hugging Face's table of GigaSpeech. Its `path` is the whole recording, and its archives hold `sid`.wav."""
    if roles.chosen.get("audio") == "sid":
        return (some._replace(roles={"id": "sid", **ALREADY_CUT}) for some in runs)
    remedy = (
        "that is the whole recording. For Hugging Face's segments, extract their archive, and pass its folder as "
        "root= with columns={'audio': 'sid'}"
    )
    return (some._replace(roles={"id": "sid"}, remedy=remedy) for some in runs)


def _mls(path: str, lines: Iterator[Lines]) -> Iterator[Records]:
    """Parse the lines of Multilingual LibriSpeech, whose ids give the speaker, the book and thus the audio's path."""
    for some in DelimitedTable(path, ["id", "text"], "\t", 0, ()).records(lines):
        for record in some.records:
            parts = record["id"].split("_")
            record.update(path="/".join(["audio", *parts[:2], record["id"]]), speaker=parts[0])
        yield some._replace(keys=None)


def _fleurs(path: str, lines: Iterator[Lines]) -> Iterator[Records]:
    remedy = "extract its archive of audio there, or set root= to the folder that has the files"
    for some in DelimitedTable(path, list(_FLEURS_COLUMNS), "\t", 1, ()).records(lines):
        for record in some.records:
            record["duration"] = int(count) / _FLEURS_RATE if (count := record["num_samples"]).isdecimal() else None
        yield some._replace(keys=None, remedy=remedy)


def _fairseq(path: str, root: str, lines: Iterator[Lines]) -> Iterator[Records]:
    """Parse fairseq's lines: paths under `root` with their lengths in samples. A `.wrd` file may have the texts."""
    words = os.path.splitext(path)[0] + ".wrd"
    texts = None
    if dependencies.isfile(words):
        texts = {number: text.strip() for block in read_lines(words) for number, text in zip(*block, strict=True)}
    folder = root if dependencies.isdir(root) else ""  # The corpus may have moved.
    count = 0
    for some in DelimitedTable(path, ["path", "samples"], "\t", 0, ()).records(lines):
        records = [{**record, "path": paths.join(folder, record["path"])} for record in some.records]
        if texts is not None:
            records = [{**record, "text": texts.get(count + k, "")} for k, record in enumerate(records, 1)]
        count += len(records) + len(some.unparsed)
        yield some._replace(records=records, keys=None)
    if texts is not None and max(texts, default=0) != count:
        raise DataError(f"{words} has {max(texts, default=0):,} lines, but {path} has {count:,} paths. Make it again.")
