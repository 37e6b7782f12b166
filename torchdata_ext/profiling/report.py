"""The result of `profile`, as a table in a terminal and as source with bars in a notebook."""

import linecache
import textwrap
from dataclasses import dataclass, field, replace

from torchdata_ext.core.display import counted, shorten
from torchdata_ext.core.summary import Displayed, Summary, escaped
from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.profiling.advice import place_of
from torchdata_ext.profiling.findings import Findings
from torchdata_ext.profiling.probe import LineSums

_SHOWN_FROM = 0.01
_MOST_LINES, _MOST_FUNCTIONS = 15, 8
_CONTEXT = 12  # In a long function, lines that are further from any that matters are left out.
_COMPUTING, _WAITING = "#e8710a", "#4285f4"  # These read on a light and on a dark page.
_OURS = "torchdata_ext's own work"


@dataclass(frozen=True)
class ProfiledLine:
    """This is one line of a profile. Its time includes the libraries that it calls.

    Attributes:
        file: The file that has it.
        line: Its number, counted from 1.
        share: Its share of the time that samples take, from 0 to 1.
        waiting: The share of its own time for which it waits, as on a disk, and doesn't compute.
        draws: Whether it draws random numbers.
        source: Its text.
        steps: The transforms of libraries that it calls, each with its name as its `source`.
    """

    file: str
    line: int
    share: float
    waiting: float
    draws: bool
    source: str
    steps: tuple["ProfiledLine", ...] = field(default=(), repr=False)


def _seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile(Displayed):
    """A profile says where the time of a dataset's samples goes, and what to change.

    Attributes:
        lines: The lines that ran, the slowest first. Our own work has the rest of the time.
        advice: Sentences on what to change, and about what that would gain.
        samples: How many samples were measured.
        seconds_per_sample: What one takes to load and collate in one worker, without tracing.
        failures: A `FailureReport` for each crash or exception that interrupted the profile.
    """

    lines: list[ProfiledLine]
    advice: list[str]
    samples: int
    seconds_per_sample: float
    failures: list[FailureReport]
    _functions: dict[tuple[str, int, str], list[ProfiledLine]]
    """The lines again, by their function's file and first line, or the transform that they are."""

    def _title(self) -> str:
        if not self.samples:
            return "No sample could be loaded."
        each = _seconds(self.seconds_per_sample)
        return f"A sample takes {each} in one worker, by {counted(self.samples, 'sample')}."

    def _own_share(self) -> float:
        return max(1 - sum(line.share for line in self.lines), 0) if self.samples else 0

    def _notes(self) -> list[str]:
        notes = list(self.advice)
        if self.samples and not notes:
            notes.append("No option would gain much, so make the top lines cheaper.")
        if len(self.failures) > 1:
            notes.append(f"The worker failed {len(self.failures)} times. The first report follows.")
        return notes

    def _failure(self) -> list[tuple[str, str]]:
        return [("The worker failed:", str(report)) for report in self.failures[:1]]

    def _summary(self) -> Summary:
        rows = []
        for line in [one for one in self.lines if _matters(one)][:_MOST_LINES]:
            rows.append(_row(line, place_of(line.file, line.line), line.source))
            rows += [_row(step, "", f"  {step.source}") for step in line.steps if _matters(step)]
        if self._own_share() >= _SHOWN_FROM:
            rows.append([f"{self._own_share():4.0%}", "", "", "", _OURS])
        header = ("time", "waiting", "random", "line", "") if rows else ()
        notes = [textwrap.fill(f"- {note}", 100, subsequent_indent="  ") for note in self._notes()]
        return Summary(self._title(), header, rows, "\n".join(notes), self._failure())

    def _repr_html_(self) -> str:
        functions = [item for item in self._functions.items() if any(map(_matters, item[1]))]
        functions.sort(key=lambda item: -sum(line.share for line in item[1]))
        rows = []
        for (file, first, alone), lines in functions[:_MOST_FUNCTIONS]:
            if alone:
                rows.append(_html_row(lines[0], "", alone))
            else:
                rows += _source_rows(file, first, lines)
        if self._own_share() >= _SHOWN_FROM:
            rows.append(_html_row(ProfiledLine("", 0, self._own_share(), 0, False, ""), "", _OURS))
        key = (
            f'<span style="color:{_COMPUTING}">■</span> computing '
            f'<span style="color:{_WAITING}">■</span> waiting'
        )
        parts = [f"<p><strong>{escaped(self._title())}</strong> {key}</p>"]
        parts += ['<table style="margin-left:0;border-collapse:collapse">', *rows, "</table>"]
        parts.append(f"<ul>{''.join(f'<li>{escaped(note)}</li>' for note in self._notes())}</ul>")
        parts += [
            f"<p>{caption}</p><pre>{escaped(text)}</pre>" for caption, text in self._failure()
        ]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _matters(line: ProfiledLine) -> bool:
    return line.share >= _SHOWN_FROM or line.draws


def _row(line: ProfiledLine, place: str, source: str) -> list[str]:
    is_waiting = line.waiting >= 0.1 and line.share >= _SHOWN_FROM
    waiting = f"{line.waiting:7.0%}" if is_waiting else ""
    return [
        f"{line.share:4.0%}",
        waiting,
        "draws" if line.draws else "",
        place,
        shorten(source, 70),
    ]


def _source_rows(file: str, first: int, lines: list[ProfiledLine]) -> list[str]:
    """Return a function's source as rows of a table."""
    heading = (
        f'<td colspan="5" style="text-align:left;padding-top:8px"><em>{escaped(file)}</em></td>'
    )
    rows = [f'<tr style="background:none">{heading}</tr>']
    by_number = {line.line: line for line in lines}
    important = [first, *(line.line for line in lines if _matters(line))]
    for number in range(first, max(by_number) + 1):
        if min(abs(number - other) for other in important) > _CONTEXT:
            continue
        line = by_number.get(number)
        text = linecache.getline(file, number).rstrip()
        rows.append(_html_row(line, str(number), text))
        indent = " " * (len(text) - len(text.lstrip()) + 4)
        for step in filter(_matters, line.steps if line else ()):
            rows.append(_html_row(step, "", f"{indent}↳ {step.source}"))
    return rows


def _html_row(line: ProfiledLine | None, number: str, text: str) -> str:
    bar = share = mark = ""
    if line is not None and _matters(line):
        for colour, part in ((_COMPUTING, 1 - line.waiting), (_WAITING, line.waiting)):
            style = f"background:{colour};height:1em;width:{120 * line.share * part:.0f}px"
            bar += f'<span style="display:inline-block;vertical-align:middle;{style}"></span>'
        share, mark = f"{line.share:.0%}", "draws" if line.draws else ""
    cells = [
        (bar, "text-align:right;min-width:120px"),
        (share, "text-align:right"),
        (mark, "font-style:italic"),
        (number, "text-align:right;opacity:0.5"),
        (escaped(text), "text-align:left;font-family:monospace;white-space:pre"),
    ]
    inner = "".join(f'<td style="padding:0 6px;{style}">{cell}</td>' for cell, style in cells)
    return f'<tr style="background:none">{inner}</tr>'


def _line_of(parts: list[LineSums], total: float, source: str) -> ProfiledLine:
    seconds = sum(part.seconds for part in parts)
    return ProfiledLine(
        file=parts[0].where.file,
        line=parts[0].where.line,
        share=seconds / total,
        waiting=sum(part.waiting for part in parts) / seconds if seconds else 0.0,
        draws=any(part.draws for part in parts),
        source=source,
    )


def profile_of(findings: Findings, advice: list[str]) -> Profile:
    """Return the report on what a session found."""
    total = findings.seconds or 1.0
    by_line: dict[tuple[str, int, str], list[LineSums]] = {}
    for part in findings.lines.values() if findings.samples else ():
        where = part.where
        if where.file:
            # A transform that no line of the user's calls stands by itself.
            alone = "" if where.function else where.step
            by_line.setdefault((where.file, where.line, alone), []).append(part)
    functions: dict[tuple[str, int, str], list[ProfiledLine]] = {}
    for (file, number, alone), parts in by_line.items():
        line = _line_of(parts, total, alone or linecache.getline(file, number).strip())
        if not alone:
            steps = [_line_of([one], total, one.where.step) for one in parts if one.where.step]
            line = replace(line, steps=tuple(steps))
        # A lambda is shown within the function around it.
        first = min(part.where.first_line for part in parts)
        functions.setdefault((file, first, alone), []).append(line)
    lines = [line for own in functions.values() for line in own]
    return Profile(
        lines=sorted(lines, key=lambda line: -line.share),
        advice=advice,
        samples=findings.samples,
        seconds_per_sample=findings.seconds / max(findings.samples, 1),
        failures=findings.failures,
        _functions=functions,
    )
