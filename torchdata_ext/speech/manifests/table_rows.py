"""From a table's lines to its rows. Real tables have unmatched quotes, so a quote alone never joins two lines."""

import csv
import itertools
import operator
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.lines import Lines, bad_line
from torchdata_ext.speech.manifests.records import Records, names_audio

TableLine = tuple[int, str]

_MAX_JOINED = 200
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


def csv_cells(text: str, delimiter: str) -> list[str] | None:
    """Split a line into cells by the rules of CSV, or return None if it breaks them."""
    try:
        (cells,) = csv.reader([text.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True)
    except (csv.Error, ValueError):
        return None
    return [cell.strip() for cell in cells]


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"')


def unwrapped(text: str, delimiter: str) -> str:
    """Return a row without the quotes that Excel puts around it when it took the whole row for one cell."""
    if text.startswith('"') and delimiter in (bare := text.rstrip(",;\t ")) and _QUOTED.fullmatch(bare):
        return _unquoted(bare)
    return text


def _quotes_as_excel(texts: Sequence[str]) -> bool:
    """Return whether a TSV quotes exactly its cells with a comma or a quote, as Excel does."""
    cells = [cell for text in texts for cell in text.split("\t") if "," in cell or '"' in cell]
    return bool(cells) and all(_QUOTED.fullmatch(cell) and ("," in cell or '""' in cell) for cell in cells)


class DelimitedTable:
    """This parses a table's lines into records, and tolerates stray quotes.

    `audio` is the position of the column of paths, and `sample` some of the lines, which show how quotes are used.
    """

    def __init__(self, path: str, header: list[str], delimiter: str, audio: int, sample: Sequence[str]) -> None:
        while not header[-1]:
            header.pop()
        self._path, self._header, self._delimiter, self._audio = path, header, delimiter, audio
        is_quoted = bool(sample) and _QUOTED.fullmatch(sample[0].partition(delimiter)[0].strip()) is not None
        is_quoted = is_quoted or (delimiter == "\t" and _quotes_as_excel(sample))
        self._quotes_are_text = delimiter in "\t|" and not is_quoted
        self._has_extensions = any(names_audio(cell.strip('"')) for text in sample for cell in self._literal(text))
        if len(set(named := list(filter(None, header)))) < len(named):
            twice = next(name for name, later in zip(sorted(named), sorted(named)[1:], strict=False) if name == later)
            raise DataError(f"{path} has two columns named {twice!r}. Rename one.")

    def records(self, blocks: Iterable[Lines]) -> Iterator[Records]:
        """Yield the records of each block of lines."""
        blocks, keys = iter(blocks), sorted(set(self._header))
        for block in blocks:
            rows = self._regular_rows(block.texts)
            numbers, rows, unparsed = (block.numbers, rows, []) if rows else self._rows(block, blocks)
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
                rows = list(csv.reader(texts, delimiter=self._delimiter, skipinitialspace=True, strict=True))
            except csv.Error:
                return None
        if len(rows) != len(texts) or set(map(len, rows)) != {len(self._header)}:
            return None
        paths = map(str.strip, map(operator.itemgetter(self._audio), rows))
        return rows if {"", self._header[self._audio]}.isdisjoint(paths) else None

    def _rows(self, block: Lines, later: Iterator[Lines]) -> tuple[list[int], list[list[str]], list[Any]]:
        """Split a block line by line into numbers, rows and errors. A cell that goes on may take a later block too."""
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

    def _with_quotes(self, line: TableLine, ahead: deque[TableLine], later: Iterator[Lines]) -> list[str]:
        """Split a line that has quotes, taking further lines too if a quoted cell really goes on in them."""
        text = unwrapped(line[1], self._delimiter) if len(self._header) > 1 else line[1]
        literal, cells = self._literal(text), csv_cells(text, self._delimiter)
        if cells is None and (joined := self._joined((line[0], text), literal, ahead, later)):
            return joined
        if self._quotes_are_text and self._fits(literal):
            # Doubled quotes show that a writer added the outer ones.
            return [_unquoted(cell) if '""' in cell and _QUOTED.fullmatch(cell) else cell for cell in literal]
        return literal if cells is None or (self._fits(literal) and not self._fits(cells)) else cells

    def _joined(
        self, line: TableLine, literal: list[str], ahead: deque[TableLine], later: Iterator[Lines]
    ) -> list[str] | None:
        """Return the cells of a row whose quoted cell goes on in later lines, or None if those are rows themselves."""
        number, text = line
        for count in range(_MAX_JOINED):
            if count == len(ahead):
                if (following := next(later, None)) is None:
                    break
                ahead.extend(zip(*following, strict=True))
            next_number, more = ahead[count]
            if self._is_row(self._literal(more), literal) or len(text) > csv.field_size_limit():
                break
            text, number = text + "\n" * (next_number - number) + more, next_number  # Blank lines were left out.
            if '"' in more and (cells := csv_cells(text, self._delimiter)) is not None and self._fits(cells):
                for _ in range(count + 1):
                    ahead.popleft()
                return cells
        return None

    def _is_row(self, cells: list[str], before: list[str]) -> bool:
        """Return whether a line is a row of its own, rather than the rest of the line `before`."""
        if min(len(before), len(cells)) < len(self._header):
            return False
        return not self._has_extensions or all(names_audio(row[self._audio].strip('"')) for row in (before, cells))
