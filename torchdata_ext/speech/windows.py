"""Long recordings as consecutive windows, and the segments that each window has."""

import bisect
import json
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.manifests.records import MIX
from torchdata_ext.speech.request import SegmentBounds
from torchdata_ext.speech.timelines import Timeline
from torchdata_ext.storage.table import StringsWriter

_EDGE = 1e-3  # Seconds by which a whole segment may pass its window's edge, as in lhotse.
_ROUNDING = 1e-6  # Seconds, which are less than a frame.
_MOST_WINDOWS = 50_000_000


class AudioWindow(NamedTuple):
    """This is one window of a timeline, in seconds of the stored recording."""

    timeline: int
    number: int
    start: float
    end: float

    @property
    def bounds(self) -> SegmentBounds:
        # By its duration, so that all full windows have as many frames.
        return SegmentBounds(offset=self.start, duration=self.end - self.start)


class AudioWindows:
    """These are all timelines' windows at the first speed, then all at the next.

    They are laid out after the change of speed, so that a full one lasts `seconds` at any.
    """

    def __init__(
        self,
        corpus: Corpus,
        timelines: Iterable[Timeline],
        seconds: float,
        stride: float,
        speeds: Sequence[float],
    ) -> None:
        self._corpus, self.seconds, self.stride = corpus, seconds, stride
        self.has_text = bool(corpus.index.with_text)
        # Of each timeline. Its segments are those from its entry in `_firsts` to the next one.
        self._rows, self._firsts, self._is_gathered = array("q"), array("q", [0]), bytearray()
        self._fields = StringsWriter()
        # Of each segment. Its reach is the latest end so far in its timeline, which never falls.
        self._starts, self._ends, self._reaches = array("d"), array("d"), array("d")
        self._segment_rows = array("q")
        self._texts, self._segment_fields = StringsWriter(), StringsWriter()
        self.with_none: set[str] = set()
        """The fields that are None for some timeline."""
        self.mixed: dict[str, int] = {}
        """Those that are None because a timeline's segments differ, with the first one's row."""
        extents = array("d")
        for timeline in timelines:
            line_speed = corpus.speed(timeline.row)
            self._check_is_timed(timeline, line_speed * min(speeds))
            self._add(timeline)
            extents.extend((timeline.start, timeline.end, line_speed))
        self._lay_out(np.asarray(extents).reshape(-1, 3), speeds)

    def _check_is_timed(self, timeline: Timeline, speed: float) -> None:
        """Raise if a line's text is of more audio than a window holds, and has no times."""
        if timeline.is_gathered or timeline.lists_segments:
            return
        seconds = (timeline.end - timeline.start) / speed
        if seconds > self.seconds + _EDGE and any(one.text for one in timeline.segments):
            at_speed = "" if speed == 1 else f" at speed {speed:g}"
            raise DataError(
                f"{self._corpus.where(timeline.row)} lasts {seconds:,.2f} s{at_speed}, and its "
                f"text has no times, so no window of {self.seconds:g} s could have any of it. Give "
                "a manifest of its segments or a longer window, or pass columns={'text': None}."
            )

    def _add(self, timeline: Timeline) -> None:
        segments, first = timeline.segments, len(self._starts)
        if timeline.fields:
            self._fields.put(len(self._rows), [json.dumps(timeline.fields)])
            self._segment_fields.put(first, [json.dumps(one.fields) for one in segments])
            for name, value in timeline.fields.items():
                if value is None:
                    self.with_none.add(name)
                    if any(one.fields[name] is not None for one in segments):
                        self.mixed.setdefault(name, timeline.row)
        if any(one.text is not None for one in segments):
            self.has_text = True
            self._texts.put(first, [one.text or "" for one in segments])
        reach = -math.inf
        for one in segments:
            reach = max(reach, one.end)
            self._starts.append(one.start)
            self._ends.append(one.end)
            self._reaches.append(reach)
            self._segment_rows.append(one.row)
        self._rows.append(timeline.row)
        self._is_gathered.append(timeline.is_gathered)
        self._firsts.append(len(self._starts))

    def _lay_out(self, extents: Array, speeds: Sequence[float]) -> None:
        """Make the windows, given each timeline's start, end and own speed."""
        starts, ends, line_speeds = np.tile(extents, (len(speeds), 1)).T
        own_speeds = np.repeat(speeds, len(extents))
        paces = line_speeds * own_speeds
        lengths, strides = self.seconds * paces, self.stride * paces
        spans = ends - starts - _ROUNDING
        # The last is the first that reaches the end, or else the last that starts before it.
        counts = np.minimum(np.ceil((spans - lengths) / strides) + 1, np.ceil(spans / strides))
        counts = counts.clip(min=1)
        if counts.sum() > _MOST_WINDOWS:
            raise ValueError(
                f"A stride of {self.stride:g} s gives {counts.sum():,.0f} windows, and at most "
                f"{_MOST_WINDOWS:,} are allowed. Take a longer one, or random pieces with crop=."
            )
        counts = counts.astype(np.int64)
        owners = np.repeat(np.arange(len(counts)), counts)
        self._timelines = owners % len(extents)
        self._numbers = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        self._window_starts = starts[owners] + self._numbers * strides[owners]
        self._window_ends = np.minimum(self._window_starts + lengths[owners], ends[owners])
        self.speeds: Array = own_speeds[owners]
        self.rows: Array = np.asarray(self._rows)[self._timelines]
        """The row by which each window is read."""
        played = (self._window_ends - self._window_starts) / paces[owners]
        self.durations: Array = np.where(played > self.seconds - _ROUNDING, self.seconds, played)

    def __getitem__(self, position: int) -> AudioWindow:
        return AudioWindow(
            timeline=self._timelines.item(position),
            number=self._numbers.item(position),
            start=self._window_starts.item(position),
            end=self._window_ends.item(position),
        )

    @property
    def segment_count(self) -> int:
        return len(self._starts)

    def _overlapping(self, window: AudioWindow) -> list[int]:
        """Return the segments that have some audio in a window, in order of time."""
        first, stop = self._firsts[window.timeline], self._firsts[window.timeline + 1]
        first = bisect.bisect_right(self._reaches, window.start, first, stop)
        stop = bisect.bisect_left(self._starts, window.end, first, stop)
        return [
            segment
            for segment in range(first, stop)
            if self._ends[segment] > window.start + _ROUNDING
            and self._starts[segment] < window.end - _ROUNDING
        ]

    def touching(self, is_marked: Array) -> Array:
        """Return whether each window has audio of one of the rows that are marked."""
        found = np.zeros(len(self.rows), bool)
        for position in range(len(found)):
            window = self[position]
            rows = [self._segment_rows[segment] for segment in self._overlapping(window)]
            if not self._is_gathered[window.timeline]:
                rows = [self._rows[window.timeline]]
            found[position] = is_marked[rows].any()
        return found

    def segments(self, window: AudioWindow, speed: float) -> list[dict[str, Any]]:
        """Return a window's segments, timed from its start when it is played at this speed."""
        found = []
        for segment in self._overlapping(window):
            start, end = self._starts[segment], self._ends[segment]
            is_whole = start >= window.start - _EDGE and end <= window.end + _EDGE
            if is_whole:
                start, end = max(start, window.start), min(end, window.end)
            own = {
                "start": round((start - window.start) / speed, 6),
                "end": round((end - window.start) / speed, 6),
                "text": self._texts[segment] if self.has_text else None,
                "whole": is_whole,
            }
            for name, value in json.loads(self._segment_fields[segment] or "{}").items():
                own.setdefault(name, value)
            found.append(own)
        return found

    def fields(self, window: AudioWindow) -> dict[str, Any]:
        """Return the manifest's fields for a window."""
        return json.loads(self._fields[window.timeline] or "{}")

    def id(self, window: AudioWindow) -> str:
        """Return the id of a window's line, or else its recording's name, and then its number."""
        corpus, row = self._corpus, self._rows[window.timeline]
        if not self._is_gathered[window.timeline]:
            return f"{corpus.index.id(row)}-{window.number}"
        name, channel = corpus.index.recording_name(row), corpus.named_channel(row)
        if channel not in (None, MIX):
            name += f"_channel{channel}"
        if corpus.speed(row) != 1:
            name += f"_sp{corpus.speed(row):g}"
        return f"{name}-{window.number}"
