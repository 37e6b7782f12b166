"""How our objects display themselves: a title, a table and a note, as text or as HTML."""

import html
from collections.abc import Sequence
from typing import NamedTuple

from torchdata_ext.core.display import printable, shorten

_MAX_ROWS = 40
# No colours, so that it reads in any theme.
_CELL = "text-align:left;vertical-align:top;padding:2px 12px 2px 0"


class Summary(NamedTuple):
    """A summary is what an object shows of itself: a title, a table and a note."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    note: str = ""
    blocks: Sequence[tuple[str, str]] = ()
    """Pairs of a caption and preformatted text, shown last."""

    def _shown_rows(self) -> list[Sequence[str]]:
        shown = list(self.rows[:_MAX_ROWS])
        if len(self.rows) > _MAX_ROWS:
            shown.append([f"and {len(self.rows) - _MAX_ROWS:,} more"])
        return shown

    def _table_lines(self) -> list[str]:
        rows = [row for row in (self.header, *self._shown_rows()) if row]
        if not rows:
            return []
        table = [[shorten(_line(cell), 120) for cell in row] for row in rows]
        widths = [max(len(row[k]) for row in table if len(row) > k) for k in range(len(table[0]))]
        return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]

    def text(self) -> str:
        parts = [_line(self.title), *self._table_lines(), printable(self.note)]
        parts += [f"{caption}\n{printable(text)}" for caption, text in self.blocks]
        return "\n".join(part for part in parts if part)

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            inner = "".join(f'<{tag} style="{_CELL}">{escaped(cell)}</{tag}>' for cell in cells)
            return f"<tr>{inner}</tr>"

        rows = [row("th", self.header)] if self.header else []
        rows += [row("td", cells) for cells in self._shown_rows()]
        parts = [f"<p><strong>{escaped(self.title)}</strong></p>"]
        if rows:
            parts.append(f'<table style="margin-left:0">{"".join(rows)}</table>')
        if self.note:
            parts.append(f"<p>{escaped(self.note)}</p>")
        for caption, text in self.blocks:
            parts.append(f"<p>{escaped(caption)}</p>")
            if text:
                parts.append(f"<pre>{escaped(text)}</pre>")
        # Those classes keep MathJax from reading a name's dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def escaped(text: str) -> str:
    return html.escape(printable(text))


class Displayed:
    """This base class gives an object a repr and a notebook display, both from its `_summary`."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()
