"""What is cut into windows: each recording or cut, with the segments that lie on it.

All times here are seconds of the stored recording, whatever the speed at which it is played.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.audio.recording import Damaged
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import short_repr
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.manifests.roles import SEGMENT_LISTS, Roles
from torchdata_ext.speech.manifests.values import decoded_fields
from torchdata_ext.speech.request import OVERSHOOT, wrong_length

_SLACK = 0.01  # Seconds by which rounding may move a listed segment.
_FINE_RATE = 10**9  # Stands in for a recording's rate, where its lines count seconds.
_PACKED_FROM = re.compile(r", (\d+\.\d+) to \d+\.\d+ s")  # In the `origin` that `pack` writes.


class TimedSegment(NamedTuple):
    """This is a line, or an item of a line's list of segments, in its place in the recording."""

    start: float
    end: float
    text: str | None
    fields: dict[str, Any]
    row: int
    speaker: Any = None


class Timeline(NamedTuple):
    """A timeline is a stretch of one recording, which is read as its `row` says."""

    row: int
    start: float
    end: float
    segments: list[TimedSegment]
    """In order of time."""
    fields: dict[str, Any]
    """The values on which its lines agree, and None for other fields."""
    is_gathered: bool = False
    lists_segments: bool = False


class Timelines:
    """This gives a corpus's timelines, in the order of their recordings' first lines.

    Lines that are segments of one recording are gathered into a timeline of all of it, with one for
    each channel and speed that they name. Any other line is a timeline of its own, as a cut is in
    lhotse.

    Args:
        names: The manifest's fields that the user asked for.
    """

    def __init__(self, corpus: Corpus, roles: Roles, names: Sequence[str]) -> None:
        self._corpus, self._stored_names, self._names = corpus, roles.fields.names, names
        self._text_key = roles.chosen.get("text", "text")
        self._counts_samples = not {"first_sample", "end_sample"}.isdisjoint(corpus.index.times)
        self.errors: list[DataError] = []
        """Those of the recordings that can't be measured, whose timelines are empty."""

    def __iter__(self) -> Iterator[Timeline]:
        corpus = self._corpus
        for rows in _groups(corpus.index.recording_keys(np.arange(len(corpus.index)))):
            try:
                frames, rate = self._size(rows[0])
            except Damaged as problem:
                self.errors.append(corpus.error(rows[0], problem))
                yield Timeline(rows[0], 0, 0, [], self._named(self._stored(rows[0])))
                continue
            alike: dict[tuple[Any, ...], list[int]] = {}
            for row in rows:
                reading = corpus.named_channel(row), corpus.speed(row), corpus.rate(row)
                alike.setdefault(reading, []).append(row)
            for some in alike.values():
                lines = [self._line(row, frames, rate) for row in some]
                is_cut = any(corpus.segment(row) is not None for row in some)
                if is_cut and all(map(_is_one_segment, lines)):
                    yield self._gathered(lines, frames / rate)
                else:
                    yield from lines

    def _size(self, row: int) -> tuple[int, int]:
        """Return a recording's frames and rate, from the index if seconds are all that matters."""
        measured = self._corpus.index.measured
        if measured is None or math.isnan(measured.item(row)) or self._counts_samples:
            return self._corpus.stored_size(row)
        return round(measured.item(row) * _FINE_RATE), _FINE_RATE

    def _stored(self, row: int) -> dict[str, Any]:
        return decoded_fields(self._stored_names, self._corpus.index.fields[row])

    def _named(self, stored: dict[str, Any]) -> dict[str, Any]:
        return {name: stored[name] for name in self._names}

    def _line(self, row: int, frames: int, rate: int) -> Timeline:
        """Return the timeline of one line alone."""
        corpus, first, count = self._corpus, 0, frames
        bounds = corpus.segment(row)
        if bounds is not None:
            try:
                first, count = bounds.locate(frames, rate)
            except Damaged as problem:
                raise corpus.error(row, problem) from None
            self._check_fields_start(row, first / rate)
        stored = self._stored(row)
        line = Timeline(row, first / rate, (first + count) / rate, [], self._named(stored))
        text = corpus.index.texts[row] if corpus.index.has_text[row] else None
        for name in SEGMENT_LISTS:
            if isinstance(stored[name], list):
                self._check_list(line, name, stored[name], stored["origin"])
                listed = self._with_text(line, name, self._listed(line, stored[name]), text)
                return line._replace(segments=_in_order(listed), lists_segments=True)
        if text is not None or bounds is not None:
            line.segments.append(TimedSegment(line.start, line.end, text, line.fields, row))
        return line

    def _check_fields_start(self, row: int, start: float) -> None:
        """Raise if only some of a line's files are cut already, since a window has one start."""
        for name, field in self._corpus.audio_fields.items():
            try:
                is_apart = field.has(row) and abs(field.start(row) - start) > _SLACK
            except Damaged:  # Reading it reports that, where it can be skipped.
                continue
            if is_apart:
                raise DataError(
                    f"{self._corpus.where(row)}: only one of its audio and its {name!r} is cut to "
                    "its segment already, so a window would have another moment of each. Leave out "
                    "that field, or window=."
                )

    def _check_list(self, line: Timeline, name: str, items: list[Any], origin: object) -> None:
        """Raise unless a line's segments are plainly in seconds from its start."""
        where = self._corpus.where(line.row)
        for item in items:
            if not _is_timed(item) or not isinstance(item.get(self._text_key), str | None):
                raise DataError(
                    f"{where}: its {name!r} have {short_repr(item)}. Give each a 'start' and a "
                    "later 'end' in seconds, and any 'text' as a string."
                )
        if name == "supervisions" or not items:  # lhotse defines them, and lets them reach out.
            return
        # A packed entry starts at 0, but its list is still that of the line that it was cut from.
        cut = _PACKED_FROM.search(str(origin))
        start = float(cut[1]) if cut else line.start
        if start:
            raise DataError(
                f"{where}: it starts at {start:g} s, so its {name!r} may be timed from there "
                "or from the start of the recording. Give each a line of its own, or call them "
                "'supervisions' if they are timed from the line's start."
            )
        last = max(item["end"] for item in items)
        if last > line.end + OVERSHOOT:
            raise DataError(
                f"{where}: its {name!r} go on until {last:g}, in audio of {line.end:g} s. Give "
                "their times in seconds from the start of that audio."
            )

    def _listed(self, line: Timeline, items: list[Any]) -> list[TimedSegment]:
        """Place the items of a line's list, which are timed from its start and at its speed."""
        speed, segments = self._corpus.speed(line.row), []
        latest_end, bounds = line.end, self._corpus.segment(line.row)
        if bounds is not None and bounds.duration:  # It may overshoot its recording a little.
            latest_end += min(max(line.start + bounds.duration - line.end, 0), OVERSHOOT)
        own_names = [name for name in line.fields if any(name in item for item in items)]
        for item in items:
            start, end = line.start + item["start"] * speed, line.start + item["end"] * speed
            if line.start - _SLACK <= start < line.start:
                start = line.start
            if line.end < end <= latest_end + _SLACK:
                end = line.end
            text = item.get(self._text_key)
            fields = line.fields | {name: item.get(name) for name in own_names}
            segments.append(TimedSegment(start, end, text, fields, line.row, item.get("speaker")))
        return segments

    def _with_text(
        self, line: Timeline, name: str, listed: list[TimedSegment], text: str | None
    ) -> list[TimedSegment]:
        """Give a line's text to its only segment, or raise, if its list lacks that text."""
        if not (text and text.strip()) or any(segment.text for segment in listed):
            return listed
        if len(listed) == 1 and _coincide(listed[0], line):
            return [listed[0]._replace(text=text)]
        raise DataError(
            f"{self._corpus.where(line.row)}: its {name!r} have no {self._text_key!r}, so its text "
            "has no times. Give each its text, or pass columns={'text': None}."
        )

    def _gathered(self, lines: list[Timeline], seconds: float) -> Timeline:
        self._check_one_reading([line.row for line in lines])
        for line in lines:  # Reading a window checks only the first line against the recording.
            if self._corpus.segment(line.row) is None:
                problem = wrong_length(self._corpus.index, line.row, seconds)
                if problem is not None:
                    raise self._corpus.error(line.row, problem)
        agreed = {}
        for name, value in lines[0].fields.items():
            agreed[name] = value if all(line.fields[name] == value for line in lines) else None
        segments = _in_order([segment for line in lines for segment in line.segments])
        return Timeline(lines[0].row, 0, seconds, _once_each(segments), agreed, is_gathered=True)

    def _check_one_reading(self, rows: list[int]) -> None:
        """Raise if lines have audio or arrays of their own, which a window of them can't have."""
        corpus = self._corpus
        own = list(corpus.array_fields)
        for name, field in corpus.audio_fields.items():
            if len({field.file(row) if field.has(row) else None for row in rows}) > 1:
                own.append(name)
        if own:
            raise DataError(
                f"{corpus.where(rows[0])}: window= gathers the segments of this recording, and "
                f"each has its own {own[0]!r}. Leave out that field, or window=."
            )


def _groups(keys: Array) -> Iterator[list[int]]:
    """Yield the positions of each key, in the order in which the keys first come."""
    _, firsts, codes = np.unique(keys, return_index=True, return_inverse=True)
    leaders = firsts[codes]
    order = np.argsort(leaders, kind="stable")
    begin = 0
    for end in [*(np.flatnonzero(np.diff(leaders[order])) + 1).tolist(), len(order)]:
        yield order[begin:end].tolist()
        begin = end


def _is_timed(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if not {type(item.get("start")), type(item.get("end"))} <= {int, float}:
        return False
    return bool(-1e15 < item["start"] <= item["end"] < 1e15)


def _in_order(segments: list[TimedSegment]) -> list[TimedSegment]:
    return sorted(segments, key=lambda segment: segment.start)


def _coincide(one: TimedSegment, other: TimedSegment | Timeline) -> bool:
    return abs(one.start - other.start) <= _SLACK and abs(one.end - other.end) <= _SLACK


def _is_one_segment(line: Timeline) -> bool:
    """Tell whether a line is a plain one, or a cut that was trimmed to a supervision."""
    return not line.lists_segments or any(_coincide(segment, line) for segment in line.segments)


def _once_each(segments: list[TimedSegment]) -> list[TimedSegment]:
    """Leave out what several lines have, as trimmed cuts do where speakers overlap."""
    kept, latest = [], dict[str, TimedSegment]()
    for segment in segments:
        if segment.text or segment.speaker is not None:
            who = segment.fields if segment.speaker is None else segment.speaker
            key = repr((segment.text, who))
            known = latest.get(key)
            if known is not None and known.row != segment.row and _coincide(known, segment):
                continue
            latest[key] = segment
        kept.append(segment)
    return kept
