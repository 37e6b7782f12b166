"""From a table's lines to records, with a header or without one.

Real tables have unmatched quotes, so a quote alone never joins two lines. In a list without a
header, such as LJSpeech's, the columns are told apart by their content. Column N is named
`column_N`, unless it is found to be the path, the text or the speaker.
"""

import csv
import difflib
import itertools
import operator
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torchdata_ext.core.display import short_repr
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.records import Records, names_audio
from torchdata_ext.speech.manifests.roles import WORDS, Roles
from torchdata_ext.speech.manifests.text import Lines, bad_line
from torchdata_ext.speech.manifests.transcripts import SUFFIXES

TableLine = tuple[int, str]

_MAX_JOINED = 200
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_MAX_COLUMNS = 32
# Characters of a text. Comparing two takes time that grows with the square of this.
_COMPARED = 200

ColumnCells = tuple[str, ...]


def csv_cells(text: str, delimiter: str) -> list[str] | None:
    """Split a line into cells by the rules of CSV, or return None if it breaks them."""
    try:
        (cells,) = csv.reader(
            [text.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True
        )
    except (csv.Error, ValueError):
        return None
    return [cell.strip() for cell in cells]


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"')


def unwrapped(text: str, delimiter: str) -> str:
    """Return a row without the quotes that Excel adds when it took the whole row for one cell."""
    if text.startswith('"'):
        bare = text.rstrip(",;\t ")
        if delimiter in bare and _QUOTED.fullmatch(bare):
            return _unquoted(bare)
    return text


def _quotes_as_excel(texts: Sequence[str]) -> bool:
    """Return whether a TSV quotes exactly its cells with a comma or a quote, as Excel does."""
    cells = [cell for text in texts for cell in text.split("\t") if "," in cell or '"' in cell]
    return bool(cells) and all(
        _QUOTED.fullmatch(cell) and ("," in cell or '""' in cell) for cell in cells
    )


class DelimitedTable:
    """This parses a table's lines into records, and tolerates stray quotes.

    `audio` is the position of the column of paths, and `sample` some of the lines, which show how
    quotes are used.
    """

    def __init__(
        self, path: str, header: list[str], delimiter: str, audio: int, sample: Sequence[str]
    ) -> None:
        while not header[-1]:
            header.pop()
        self._path, self._header, self._delimiter, self._audio = path, header, delimiter, audio
        is_quoted = (
            bool(sample)
            and _QUOTED.fullmatch(sample[0].partition(delimiter)[0].strip()) is not None
        )
        is_quoted = is_quoted or (delimiter == "\t" and _quotes_as_excel(sample))
        self._quotes_are_text = delimiter in "\t|" and not is_quoted
        self._has_extensions = any(
            names_audio(cell.strip('"')) for text in sample for cell in self._literal(text)
        )
        named = list(filter(None, header))
        if len(set(named)) < len(named):
            twice = next(
                name
                for name, later in zip(sorted(named), sorted(named)[1:], strict=False)
                if name == later
            )
            raise DataError(f"{path} has two columns named {twice!r}. Rename one.")

    def records(self, blocks: Iterable[Lines]) -> Iterator[Records]:
        """Yield the records of each block of lines."""
        blocks, keys = iter(blocks), sorted(set(self._header))
        for block in blocks:
            numbers, rows = block.numbers, self._regular_rows(block.texts)
            unparsed: Sequence[tuple[int | str, DataError]] = ()
            if not rows:
                numbers, rows, unparsed = self._rows(block, blocks)
            cells = map(map, itertools.repeat(str.strip), rows)
            records = list(map(dict, map(zip, itertools.repeat(self._header), cells)))
            if records or unparsed:
                yield Records(numbers, records, self._delimiter == ";", unparsed, keys=keys)

    def _regular_rows(self, texts: list[str]) -> list[list[str]] | None:
        """Split all the lines at once, or return None if one of them needs a closer look."""
        if '"' not in "".join(texts):
            rows = list(map(str.split, texts, itertools.repeat(self._delimiter)))
        elif self._quotes_are_text:
            return None
        else:
            try:
                rows = list(
                    csv.reader(texts, delimiter=self._delimiter, skipinitialspace=True, strict=True)
                )
            except csv.Error:
                return None
        if len(rows) != len(texts) or set(map(len, rows)) != {len(self._header)}:
            return None
        paths = map(str.strip, map(operator.itemgetter(self._audio), rows))
        if {"", self._header[self._audio]}.isdisjoint(paths):
            return rows
        return None

    def _rows(
        self, block: Lines, later: Iterator[Lines]
    ) -> tuple[list[int], list[list[str]], list[Any]]:
        """Split a block line by line into numbers, rows and errors.

        A cell that goes on may take a later block too.
        """
        header, lines = self._header, deque(zip(*block, strict=True))
        numbers, rows, unparsed = [], [], []
        while lines:
            number, text = line = lines.popleft()
            cells = self._with_quotes(line, lines, later) if '"' in text else self._literal(text)
            if not any(cells) or cells == header:
                continue
            if len(cells) == len(header) or self._fits(cells):
                numbers.append(number)
                rows.append(cells)
            else:
                problem = f"it has {len(cells)} columns, and the header {len(header)}"
                remedy = f"Correct it; text with a {self._delimiter!r} needs quotes."
                unparsed.append((number, bad_line(self._path, number, problem, remedy)))
        return numbers, rows, unparsed

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) >= len(self._header) and not any(cells[len(self._header) :])

    def _literal(self, text: str) -> list[str]:
        return list(map(str.strip, text.split(self._delimiter)))

    def _with_quotes(
        self, line: TableLine, ahead: deque[TableLine], later: Iterator[Lines]
    ) -> list[str]:
        """Split a line that has quotes, with further lines if a quoted cell goes on in them."""
        text = unwrapped(line[1], self._delimiter) if len(self._header) > 1 else line[1]
        literal, cells = self._literal(text), csv_cells(text, self._delimiter)
        if cells is None and (joined := self._joined((line[0], text), literal, ahead, later)):
            return joined
        if self._quotes_are_text and self._fits(literal):
            # Doubled quotes show that a writer added the outer ones.
            return [
                _unquoted(cell) if '""' in cell and _QUOTED.fullmatch(cell) else cell
                for cell in literal
            ]
        if cells is None or (self._fits(literal) and not self._fits(cells)):
            return literal
        return cells

    def _joined(
        self, line: TableLine, literal: list[str], ahead: deque[TableLine], later: Iterator[Lines]
    ) -> list[str] | None:
        """Return the cells of a row that goes on in later lines, or None if those are rows."""
        number, text = line
        for count in range(_MAX_JOINED):
            if count == len(ahead):
                following = next(later, None)
                if following is None:
                    break
                ahead.extend(zip(*following, strict=True))
            next_number, more = ahead[count]
            if self._is_row(self._literal(more), literal) or len(text) > csv.field_size_limit():
                break
            # Blank lines were left out.
            text += "\n" * (next_number - number) + more
            number = next_number
            cells = csv_cells(text, self._delimiter) if '"' in more else None
            if cells is not None and self._fits(cells):
                for _ in range(count + 1):
                    ahead.popleft()
                return cells
        return None

    def _is_row(self, cells: list[str], before: list[str]) -> bool:
        """Return whether a line is a row of its own, rather than the rest of the line `before`."""
        if min(len(before), len(cells)) < len(self._header):
            return False
        return not self._has_extensions or all(
            names_audio(row[self._audio].strip('"')) for row in (before, cells)
        )


def guessed_records(
    path: str, number: int, sample: list[str], lines: Iterator[Lines], roles: Roles
) -> Iterator[Records] | None:
    """Return the records of a list that begins with `sample`, or None if it is no list of audio."""
    found = _split(sample)
    if found is None:
        is_list = not re.search("[\t,;|]", sample[0]) and names_audio(sample[0].strip().strip('"'))
        if is_list:
            return DelimitedTable(path, ["path"], "\t", 0, sample).records(lines)
        return None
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
        # Such lists end in a text or a speaker.
        if text is None and delimiter == "|" and len(columns) <= 3:
            text = max((k for k, cells in others.items() if _is_numeric(cells)), default=None)
        if text is not None:
            _refuse_labels(path, number, text, columns[text])
    names = {audio: "path", text: "text"}
    if is_ljspeech and text == 2 and ("raw_text" in asked or not _is_numeric(columns[1])):
        names[1] = "raw_text"
    whole = [k for k, cells in others.items() if k != text and all(map(str.isdecimal, cells))]
    if len(whole) == 1:
        names.setdefault(whole[0], "speaker")
    header = [
        name if name in asked else names.get(position, name) for position, name in enumerate(header)
    ]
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
        parsed = [
            csv_cells(text, delimiter) or cells for text, cells in zip(texts, literal, strict=True)
        ]
        rows = [row for row in (literal if delimiter in "|\t" else parsed) if any(row)]
        # A cell of several lines gives shorter rows.
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not rows or len(rows[0]) < 2:
            continue
        width = max(widths, key=lambda size: (widths[size], size))
        has_other_tabs = delimiter != "\t" and "\t" in rows[0][0]
        if width > _MAX_COLUMNS or has_other_tabs:
            continue
        columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
        counts = [sum(names_audio(cell.strip('"')) for cell in cells) for cells in columns]
        # A text may end in a file's name, but most don't.
        too_few = len(columns[0]) / 2 if delimiter == "|" else 0
        named = [position for position, count in enumerate(counts) if count > too_few]
        if named and names_audio(columns[named[0]][0].strip('"')):
            return delimiter, columns, named[0]
        if delimiter == "|" and not named:
            return delimiter, columns, 0  # LJSpeech has ids in place of paths.
    return None


def _is_numeric(cells: ColumnCells) -> bool:
    return all(_NUMBER.fullmatch(cell) for cell in cells if cell)


def _refuse_bounds(path: str, number: int, columns: list[ColumnCells]) -> None:
    for position, (starts, ends) in enumerate(itertools.pairwise(columns), 1):
        if not all(map(_NUMBER.fullmatch, starts + ends)):
            continue
        pairs = zip(starts, ends, strict=True)
        if "." in "".join(starts) or all(float(a) < float(b) for a, b in pairs):
            start, end = f"column_{position}", f"column_{position + 1}"
            remedy = (
                f"Pass columns={{'offset': {start!r}, 'end': {end!r}}} if those are seconds, or "
                "{'offset': None}."
            )
            raise bad_line(
                path,
                number,
                "it has no header, and two columns of numbers may be a segment",
                remedy,
            )


def _letters(text: str) -> str:
    """Return a text's letters, in lower case and without accents."""
    return re.sub(r"[\W\d]", "", unicodedata.normalize("NFKD", text.lower()))


def _is_phrase(cell: str) -> bool:
    return " " in cell or WORDS.search(cell) is not None


def _are_alike(raw: ColumnCells, spelled_out: ColumnCells) -> bool:
    """Return whether the second column mostly repeats the first, but for numbers and marks."""

    def alike(one: str, other: str) -> bool:
        letters = _letters(one[:_COMPARED])
        matcher = difflib.SequenceMatcher(
            None, letters, _letters(other[: 2 * _COMPARED]), autojunk=False
        )
        shared = sum(block.size for block in matcher.get_matching_blocks())
        return not other or shared >= max(0.85 * len(letters), 1) or (one != "" and not letters)

    votes = Counter(map(alike, raw[:20], spelled_out[:20]))
    return votes[True] > votes[False]


def _refuse_labels(path: str, number: int, position: int, cells: ColumnCells) -> None:
    """Raise if the would-be text has codes such as p225, or few single words, as speakers do."""
    filled = list(filter(None, cells))
    if not filled or any(_is_phrase(cell) or cell.lower().endswith(SUFFIXES) for cell in filled):
        return
    are_codes = 2 * sum(re.search("[0-9]", cell) is not None for cell in filled) > len(filled)
    if are_codes or 4 * len(set(filled)) <= len(filled):
        name = f"column_{position + 1}"
        problem = (
            f"it has no header, and {name} ({short_repr(filled[0])}) may be the text or a label"
        )
        raise bad_line(
            path, number, problem, f"Pass columns={{'text': {name!r}}}, or {{'text': None}}."
        )


def _text_column(path: str, number: int, columns: dict[int, ColumnCells]) -> int | None:
    """Return the position of the text, if there is one. Raise if several columns might be it."""
    found = [
        k for k, cells in columns.items() if not _is_numeric(cells) and not names_audio(cells[0])
    ]
    wordy = [k for k in found if 2 * sum(map(_is_phrase, columns[k])) > sum(map(bool, columns[k]))]
    found = wordy or found
    if len(found) > 1:  # Speakers and languages repeat, and sentences hardly do.
        distinct = {k: len(set(columns[k])) for k in found}
        repeats = {
            k for k in found if 4 * distinct[k] <= max(distinct.values()) and all(columns[k])
        }
        found = [k for k in found if k not in repeats] if wordy else found
    if found == [1, 2] and _are_alike(columns[1], columns[2]):
        return 2
    if len(found) > 1:
        examples = " or ".join(f"column_{k + 1} ({short_repr(columns[k][0])})" for k in found[:4])
        remedy = f"Name it, as in columns={{'text': 'column_{found[0] + 1}'}}."
        raise bad_line(path, number, f"it has no header, and the text may be {examples}", remedy)
    return next(iter(found + [k for k, cells in columns.items() if not any(cells)]), None)
