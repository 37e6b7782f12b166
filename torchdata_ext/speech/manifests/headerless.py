"""Lists without a header, such as LJSpeech's, whose columns are told apart by their content.

Column N is named `column_N`, unless it is found to be the path, the text or the speaker.
"""

import difflib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

from torchdata_ext.core.display import short_repr
from torchdata_ext.speech.manifests.lines import Lines, bad_line
from torchdata_ext.speech.manifests.records import Records, names_audio
from torchdata_ext.speech.manifests.roles import WORDS, Roles
from torchdata_ext.speech.manifests.table_rows import DelimitedTable, csv_cells, unwrapped
from torchdata_ext.speech.manifests.transcripts import SUFFIXES

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_MAX_COLUMNS = 32
_COMPARED = 200  # Characters of a text. Comparing two takes time that grows with the square of this.

ColumnCells = tuple[str, ...]


def guessed_records(
    path: str, number: int, sample: list[str], lines: Iterator[Lines], roles: Roles
) -> Iterator[Records] | None:
    """Return the records of a list whose first lines are `sample`, or None if it doesn't look like a list of audio."""
    if (found := _split(sample)) is None:
        is_list = not re.search("[\t,;|]", sample[0]) and names_audio(sample[0].strip().strip('"'))
        return DelimitedTable(path, ["path"], "\t", 0, sample).records(lines) if is_list else None
    delimiter, columns, audio = found
    header = [f"column_{position + 1}" for position in range(len(columns))]
    asked = {*roles.chosen.values(), *roles.fields.names, *(roles.audio_fields or ())}
    if not {"offset", "first_sample"} & set(roles.chosen):
        _refuse_bounds(path, number, columns)
    taken = {audio} | {header.index(name) for name in roles.chosen.values() if name in header}
    others = {position: cells for position, cells in enumerate(columns) if position not in taken}
    is_ljspeech = delimiter == "|" and len(columns) == 3 and audio == 0
    if is_ljspeech and ("raw_text" in asked or roles.chosen.get("text") == "text"):
        text: int | None = 2
    elif "text" in roles.chosen:
        text = None
    else:
        text = _text_column(path, number, others)
        if text is None and delimiter == "|" and len(columns) <= 3:  # Such lists end in a text or a speaker.
            text = max((k for k, cells in others.items() if _is_numeric(cells)), default=None)
        if text is not None:
            _refuse_labels(path, number, text, columns[text])
    names = {audio: "path", text: "text"}
    if is_ljspeech and text == 2 and ("raw_text" in asked or not _is_numeric(columns[1])):
        names[1] = "raw_text"
    if len(whole := [k for k, cells in others.items() if k != text and all(map(str.isdecimal, cells))]) == 1:
        names.setdefault(whole[0], "speaker")
    header = [name if name in asked else names.get(position, name) for position, name in enumerate(header)]
    table = DelimitedTable(path, header, delimiter, audio, sample)
    spelled_out = "raw_text" in header and "text" in header and _are_alike(columns[1], columns[2])
    return (_finished(some, header[audio], spelled_out) for some in table.records(lines))


def _finished(some: Records, audio: str, spelled_out: bool) -> Records:
    if spelled_out:  # LJSpeech's last column may be empty where there was nothing to spell out.
        for record in some.records:
            record["text"] = record["text"] or record["raw_text"]
    return some._replace(roles={"audio": audio})


def _split(sample: list[str]) -> tuple[str, list[ColumnCells], int] | None:
    """Return the delimiter, the columns, and the position of that with the audio."""
    for delimiter in "|\t,;":
        texts = [unwrapped(text, delimiter) for text in sample if text.count(delimiter) < 10_000]
        literal = [[cell.strip() for cell in text.split(delimiter)] for text in texts]
        parsed = [csv_cells(text, delimiter) or cells for text, cells in zip(texts, literal, strict=True)]
        rows = [row for row in (literal if delimiter in "|\t" else parsed) if any(row)]
        widths = Counter(len(row) for row in rows if len(row) > 1)  # A cell of several lines gives shorter rows.
        if not rows or len(rows[0]) < 2 or (width := max(widths, key=lambda n: (widths[n], n))) > _MAX_COLUMNS:
            continue
        columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
        named = [k for k, cells in enumerate(columns) if any(names_audio(cell.strip('"')) for cell in cells)]
        if delimiter == "|":  # A text may end in a file's name, but most don't.
            named = [k for k in named if 2 * sum(names_audio(cell.strip('"')) for cell in columns[k]) > len(columns[k])]
        if named and names_audio(columns[named[0]][0].strip('"')) and (delimiter == "\t" or "\t" not in rows[0][0]):
            return delimiter, columns, named[0]
        if delimiter == "|" and not named and "\t" not in rows[0][0]:
            return delimiter, columns, 0  # LJSpeech has ids in place of paths.
    return None


def _is_numeric(cells: ColumnCells) -> bool:
    return all(_NUMBER.fullmatch(cell) for cell in cells if cell)


def _refuse_bounds(path: str, number: int, columns: list[ColumnCells]) -> None:
    for position, (starts, ends) in enumerate(itertools.pairwise(columns), 1):
        if all(map(_NUMBER.fullmatch, starts + ends)) and (
            "." in "".join(starts) or all(float(a) < float(b) for a, b in zip(starts, ends, strict=True))
        ):
            start, end = f"column_{position}", f"column_{position + 1}"
            remedy = (
                f"Pass columns={{'offset': {start!r}, 'end': {end!r}}} if those are seconds, or {{'offset': None}}."
            )
            raise bad_line(path, number, "it has no header, and two columns of numbers may be a segment", remedy)


def _letters(text: str) -> str:
    """Return a text's letters, in lower case and without accents."""
    return re.sub(r"[\W\d]", "", unicodedata.normalize("NFKD", text.lower()))


def _is_phrase(cell: str) -> bool:
    return " " in cell or WORDS.search(cell) is not None


def _are_alike(raw: ColumnCells, spelled_out: ColumnCells) -> bool:
    """Return whether most cells of the second column are those of the first, but for numbers and punctuation."""

    def alike(one: str, other: str) -> bool:
        letters = _letters(one[:_COMPARED])
        matcher = difflib.SequenceMatcher(None, letters, _letters(other[: 2 * _COMPARED]), autojunk=False)
        shared = sum(block.size for block in matcher.get_matching_blocks())
        return not other or shared >= max(0.85 * len(letters), 1) or (one != "" and not letters)

    votes = Counter(map(alike, raw[:20], spelled_out[:20]))
    return votes[True] > votes[False]


def _refuse_labels(path: str, number: int, position: int, cells: ColumnCells) -> None:
    """Raise if a column that would be the text has codes such as p225, or few single words, as speakers are named."""
    filled = list(filter(None, cells))
    if not filled or any(_is_phrase(cell) or cell.lower().endswith(SUFFIXES) for cell in filled):
        return
    are_codes = 2 * sum(re.search("[0-9]", cell) is not None for cell in filled) > len(filled)
    if are_codes or 4 * len(set(filled)) <= len(filled):
        name = f"column_{position + 1}"
        problem = f"it has no header, and {name} ({short_repr(filled[0])}) may be the text or a label"
        raise bad_line(path, number, problem, f"Pass columns={{'text': {name!r}}}, or {{'text': None}}.")


def _text_column(path: str, number: int, columns: dict[int, ColumnCells]) -> int | None:
    """Return the position of the text, or None if there is none, and raise if several columns might be it."""
    found = [k for k, cells in columns.items() if not _is_numeric(cells) and not names_audio(cells[0])]
    wordy = [k for k in found if 2 * sum(map(_is_phrase, columns[k])) > sum(map(bool, columns[k]))]
    found = wordy or found
    if len(found) > 1:  # Speakers and languages repeat, and sentences hardly do.
        distinct = {k: len(set(columns[k])) for k in found}
        repeats = {k for k in found if 4 * distinct[k] <= max(distinct.values()) and all(columns[k])}
        found = [k for k in found if k not in repeats] if wordy else found
    if found == [1, 2] and _are_alike(columns[1], columns[2]):
        return 2
    if len(found) > 1:
        examples = " or ".join(f"column_{k + 1} ({short_repr(columns[k][0])})" for k in found[:4])
        remedy = f"Name it, as in columns={{'text': 'column_{found[0] + 1}'}}."
        raise bad_line(path, number, f"it has no header, and the text may be {examples}", remedy)
    return next(iter(found + [k for k, cells in columns.items() if not any(cells)]), None)
