"""Which columns say where a segment starts and ends, and in what unit.

Obeying one bound and ignoring the other gives the wrong audio, so whatever looks like a bound is
placed or refused.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.speech.manifests import values
from torchdata_ext.speech.manifests.records import Records, names_audio, normalised
from torchdata_ext.speech.manifests.text import LineError, bad_line

ROLES = {
    ("start", False): "offset",
    ("start", True): "first_sample",
    ("end", False): "end",
    ("end", True): "end_sample",
}
"""The role of each side of a segment, by whether it counts samples."""

ALWAYS = ("offset", "start_time", "end_time")
"""The names that are bounds in any manifest, even one that `pack` wrote, best first."""

_SIDES = dict.fromkeys(("start", "begin", "beg", "onset", "offset"), "start")
_SIDES |= dict.fromkeys(("end", "stop", "finish"), "end") | dict.fromkeys(
    ("duration", "dur", "length", "len"), "length"
)
# These have other meanings too, so that one alone proves nothing.
_WEAK_SIDES = dict.fromkeys(("from", "first", "st", "stime", "tmin", "xmin", "t0"), "start")
_WEAK_SIDES |= dict.fromkeys(("to", "last", "et", "etime", "tmax", "xmax", "t1"), "end")
_UNITS = dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "s") | dict.fromkeys(
    ("sample", "samples"), "samples"
)
_UNITS |= dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "ms")
_FILLERS = {
    "time",
    "t",
    "in",
    "segment",
    "seg",
    "audio",
    "clip",
    "utterance",
    "utt",
    "chunk",
    "cut",
}
ELSEWHERE = {"source", "src", "orig", "original", "origin", "parent"}
"""The words by which a column's name says that it is about the audio's original recording."""
_NOT_AUDIO = ELSEWHERE | {
    "date",
    "year",
    "char",
    "word",
    "token",
    "text",
    "answer",
    "byte",
    "page",
    "line",
    "name",
}
_NOT_AUDIO |= {"is", "has"}
_GLUED = re.compile(r"^(t|time|seg)?(start|begin|end|stop)(time|secs?|ms|sample|frame)?$")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
# A day of the calendar is no place in a recording, but for the days from which programs count.
_DATE = re.compile(
    r"(?!1899|1900|1904|1970)[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}|[0-9]{1,2}[./][0-9]{1,2}[./]20[0-9]{2}"
)
_WORD = re.compile(r"[A-Z]?[a-z]+[0-9]*|[A-Z]+[0-9]*(?![a-z])|[0-9]+")
_REMEDY = (
    "Pass columns={'offset': ..., 'end': ...} for seconds, {'first_sample': ..., 'end_sample': "
    "...} for samples, or {'offset': None} to read whole files."
)


BoundMeanings = Mapping[str, tuple[str, str]]
"""The side and the unit that a toolkit means by each of some names."""


class Bound(NamedTuple):
    """A bound is a column whose name suggests the start, the end or the length of a segment."""

    key: str
    side: str
    unit: str | None
    others: tuple[str, ...] = ()
    """The words of the name that we don't know."""
    weak: bool = False


@functools.lru_cache(1024)
def _bound(key: str) -> Bound | None:
    words = [
        part
        for word in _WORD.findall(key)
        for part in _GLUED.sub(r"\1 \2 \3", word.lower()).split()
    ]
    sides = [word for word in words if word in _SIDES] or [
        word for word in words if word in _WEAK_SIDES
    ]
    if not sides and {"n", "num"} & set(words) and {"samples", "frames"} & set(words):
        return Bound(key, "length", None, weak=True)
    if not sides or _NOT_AUDIO & set(words):
        return None
    word = sides[0]
    others = tuple(
        one for one in words if one != word and one not in _UNITS and one not in _FILLERS
    )
    unit = next((_UNITS[one] for one in words if one in _UNITS), "s" if "time" in words else None)
    weak = bool(others) or word in _WEAK_SIDES
    if normalised(key) in ("offset", "duration"):
        unit = "s"
    return Bound(key, _SIDES.get(word) or _WEAK_SIDES[word], None if weak else unit, others, weak)


def is_start(key: str) -> bool:
    """Return whether a column's name says that it has the starts of segments."""
    bound = _bound(key)
    return bound is not None and bound.side == "start" and not bound.weak


def _may_have_times(some: Records, bound: Bound) -> bool:
    """Return whether a column has numbers, or times that don't parse, such as "0.5s"."""
    for record in some.records:
        cell = record.get(bound.key)
        if isinstance(cell, bool | list | dict) or values.is_unknown(cell) or names_audio(cell):
            continue
        if values.number_in(cell) is not None:
            return True
        text = str(cell)
        if re.search("^[0-9]" if bound.weak else "[0-9]", text) and not _DATE.match(text):
            return True
    return False


class _Candidates:
    """These are the bounds of lines that all have the same columns, best first on each side."""

    def __init__(
        self,
        path: str,
        some: Records,
        columns: "BoundColumns",
        durations: Array | None,
    ) -> None:
        self._path, self._number, self._columns = path, some.numbers[0], columns
        self.has_duration = durations is not None and not np.isnan(durations).all()
        # Whether a column has times is asked of each block, since it may be empty in the first.
        bounds = [one for one in columns.free if _is_always(one) or _may_have_times(some, one)]
        bounds = [columns.meant[one.key] for one in bounds]
        self.starts = [one for one in bounds if one.side == "start"]
        self.ends = [one for one in bounds if one.side == "end"]
        self.lengths = [one for one in bounds if one.side == "length"]
        self.plain_ends = [one for one in self.ends if not one.weak]

    def refusal(self, problem: str, remedy: str = _REMEDY) -> LineError:
        return bad_line(self._path, self._number, problem, remedy)

    def named(self, side: str) -> Bound | None:
        """Return the column that the user or the format chose for this side."""
        for unit in ("s", "samples"):
            key = self._columns.chosen.get(ROLES[side, unit == "samples"])
            if key is not None and key in self._columns.keys:
                return Bound(key, side, unit)
        return None

    def is_settled(self, side: str) -> bool:
        """Tell whether the user or the format chose this side's column, or switched it off."""
        chosen = self._columns.chosen
        return ROLES[side, False] in chosen or ROLES[side, True] in chosen

    def known(self, side: str) -> Bound | None:
        """Return this side's best column of a known unit, unless its role is settled."""
        chosen = self._columns.chosen
        if ROLES[side, False] in chosen:
            return None
        for one in self.starts if side == "start" else self.ends:
            if one.unit and ROLES[side, one.unit == "samples"] not in chosen:
                return one
        return None

    def has_rival(self, start: Bound) -> bool:
        """Tell whether another column is plainly a start too, so that an end may belong to that."""
        return any(one != start and not one.weak for one in self.starts)

    def usable_lengths(self) -> list[Bound]:
        return [one for one in self.lengths if self.has_duration or not _is_duration(one)]


def _is_always(bound: Bound) -> bool:
    return normalised(bound.key) in ALWAYS


def _is_duration(bound: Bound) -> bool:
    return normalised(bound.key) == "duration"


# Each rule returns the column that ends a segment, or an empty list if `duration` or the end of the
# audio does, or None to leave that to the next rule.


def _end_that_was_named(found: _Candidates, start: Bound) -> list[Bound] | None:
    named = found.named("end")
    return None if named is None else [named]


def _offset_and_duration(found: _Candidates, start: Bound) -> list[Bound] | None:
    """In NeMo's lines, other ends tell where the audio came from, unless they are never that."""
    if not (found.has_duration and start.unit == "s" and normalised(start.key) == "offset"):
        return None
    end = found.known("end")
    if end is not None and _is_always(end) and not found.has_rival(start):
        return [end]
    return []


def _end_of_known_unit(found: _Candidates, start: Bound) -> list[Bound] | None:
    end = found.known("end")
    return None if end is None else [end]


def _end_that_is_switched_off(found: _Candidates, start: Bound) -> list[Bound] | None:
    return [] if found.is_settled("end") else None


def _end_in_the_unit_of_the_start(found: _Candidates, start: Bound) -> list[Bound] | None:
    if found.plain_ends and not found.has_rival(start):
        return [found.plain_ends[0]._replace(unit=start.unit)]
    return None


def _seconds_and_duration(found: _Candidates, start: Bound) -> list[Bound] | None:
    return [] if found.has_duration and start.unit == "s" else None


def _length_of_like_unit(found: _Candidates, start: Bound) -> list[Bound] | None:
    exact = [one for one in found.lengths if one.unit and not _is_duration(one)]
    if exact and (exact[0].unit == "samples") == (start.unit == "samples"):
        return exact[:1]
    return None


_END_RULES = (
    _end_that_was_named,
    _offset_and_duration,
    _end_of_known_unit,
    _end_that_is_switched_off,
    _end_in_the_unit_of_the_start,
    _seconds_and_duration,
    _length_of_like_unit,
)
"""The ways in which a segment ends, in the order in which they are tried."""


def _placed(found: _Candidates) -> list[Bound]:
    """Return the start and the end or length that cut the audio, or raise if that is unclear."""
    start = found.named("start") or found.known("start")
    if start is None:
        return _placed_without_start(found)
    for rule in _END_RULES:
        end = rule(found, start)
        if end is not None:
            return [start, *end]
    unplaced = found.ends if found.named("start") else found.ends + found.usable_lengths()
    if unplaced:
        unclear = f"it is unclear how {unplaced[0].key!r} ends it"
        raise found.refusal(f"{start.key!r} starts a segment, and {unclear}")
    return [start]


def _placed_without_start(found: _Candidates) -> list[Bound]:
    named_end = found.named("end")
    if not found.is_settled("start"):
        for one in found.starts:
            has_partner = any(end.others == one.others for end in found.ends)
            if not one.weak or named_end or found.plain_ends or has_partner:
                doubt = "may be in seconds or in samples, or not a segment's start"
                raise found.refusal(f"{one.key!r} {doubt}")
        if found.plain_ends and not found.is_settled("end"):
            key = found.plain_ends[0].key
            raise found.refusal(
                f"{key!r} looks like the end of a segment, but no column has its start",
                f"Name the start in columns=, or pass columns={{'end': {key!r}}} if it is 0, or "
                "{'end': None} to read whole files.",
            )
    return [named_end] if named_end else []


def _check_whole(path: str, some: Records, key: str, numbers: Array, unit: str) -> None:
    """Refuse a count of samples with a fraction, or with a point that may mark thousands."""
    for position in np.flatnonzero((numbers < 1000) | (numbers % 1 > 0)).tolist():
        cell = some.records[position][key]
        if isinstance(cell, str) and _GROUPED.fullmatch(cell):
            problem = f"{key!r} is {cell!r}, which may be thousands of {unit}"
            raise bad_line(path, some.numbers[position], problem, "Write it in digits alone.")
        # Seconds × rate is inexact.
        if unit == "samples" and abs(numbers[position] - round(numbers[position])) > 1e-6:
            raise bad_line(
                path,
                some.numbers[position],
                f"{key!r} should count samples, but is {cell}",
                _REMEDY,
            )


def _check_known(
    path: str, some: Records, key: str, numbers: Array, bounds: list[Bound], durations: Array | None
) -> None:
    """Refuse a bound such as "n/a" if the line gives the segment's other half.

    Only an empty one means no bound.
    """
    for position in np.flatnonzero(np.isnan(numbers)).tolist():
        record = some.records[position]
        by_duration = (
            len(bounds) == 1 and durations is not None and not np.isnan(durations[position])
        )
        has_half = by_duration or not all(values.is_unknown(record.get(one.key)) for one in bounds)
        if has_half and record.get(key) not in (None, ""):
            problem = f"{key!r} is {record[key]!r}, so its segment is unknown"
            raise bad_line(
                path,
                some.numbers[position],
                problem,
                "Give the time, or leave it empty for no bound.",
            )


def _read(
    path: str, some: Records, bounds: list[Bound], durations: Array | None
) -> dict[str, Array]:
    """Return the values of the placed bounds by role.

    Where a segment has an open end, `durations` becomes NaN.
    """
    times: dict[str, Array] = {}
    first = None
    for key, side, unit, *_ in bounds:
        remedy = "Correct it, or pass columns={'offset': None} to read whole files."
        numbers = values.numbers(path, some, [key], remedy, open_end=side == "end")
        if unit == "samples" or (unit == "ms" and some.decimal_comma):
            _check_whole(path, some, key, numbers, unit)
        _check_known(path, some, key, numbers, bounds, durations)
        is_open = numbers == -1  # Kaldi's mark for the end of the recording.
        if side == "length":
            is_open |= numbers == 0
        elif unit == "samples":  # SpeechBrain's is a stop at the segment's own start.
            is_open |= numbers == first
        if unit == "ms":
            numbers = numbers / 1000
        numbers = np.where(is_open, np.nan, numbers)
        if durations is not None:
            durations[is_open] = np.nan
        if side == "start":
            first = numbers
        elif side == "length":
            numbers = numbers + first
        elif first is not None:
            wrong = np.flatnonzero(np.isnan(first) & ~np.isnan(numbers))
            if len(wrong):
                problem = f"it has {key!r} but no {bounds[0].key!r}"
                raise bad_line(path, some.numbers[wrong[0]], problem)
        role_side = "start" if side == "start" else "end"
        times[ROLES[role_side, unit == "samples"]] = numbers
    return times


def _may_be_history(start: Bound, chosen: Mapping[str, str | None]) -> bool:
    """Return whether a start may only tell where a file was cut from.

    It may if neither a toolkit nor the user asked to cut there.
    """
    return normalised(start.key) not in (*ALWAYS, "start") and start.key not in chosen.values()


def described_seconds(some: Records, keys: Sequence[str]) -> Array | None:
    """Return the length of the records' segments, for audio that is taken to be cut already."""
    found = [one for one in map(_bound, keys) if one and not one.weak and one.unit in (None, "s")]
    sides = {one.side: one.key for one in reversed(found)}
    if "start" not in sides or len(sides) == 1:
        return None
    numbers = {
        side: np.array(list(map(values.number_in, values.cells(some.records, [key]))), np.float64)
        for side, key in sides.items()
    }
    if "end" in numbers:
        return numbers["end"] - numbers["start"]
    return numbers["length"]


class BoundColumns:
    """These are the bounds among some columns, as far as their names tell.

    Args:
        chosen: The columns that the user or the format gave a role, or None to switch one off.
        meanings_for: Gives what bare names mean in the toolkit that some columns point to.
    """

    def __init__(
        self,
        keys: Sequence[str],
        chosen: Mapping[str, str | None],
        meanings_for: Callable[[Sequence[str]], BoundMeanings],
    ) -> None:
        self.keys, self.chosen, self._meanings_for = keys, chosen, meanings_for
        bounds = [one for one in map(_bound, keys) if one is not None]
        self._relevant = [key for key in keys if key in chosen.values() or _bound(key)]
        self._may_cut = any(chosen.values()) or any(one.side != "length" for one in bounds)
        rank = {name: position for position, name in enumerate(ALWAYS)}
        self.free = [one for one in bounds if one.key not in chosen.values()]
        """The bounds that have no role yet, best first."""
        self.free.sort(key=lambda one: rank.get(normalised(one.key), len(rank)))
        self.meant = {one.key: one for one in self.free}
        """The same by their column, with the side and the unit that their toolkit means."""
        meanings = meanings_for(keys)
        for key in self.meant:
            if normalised(key) in meanings:
                side, unit = meanings[normalised(key)]
                self.meant[key] = Bound(key, side, unit)

    def _groups(self, some: Records) -> list[tuple["BoundColumns", Records, Array | slice]]:
        """Divide records by the bounds that they have, since manifests may have been joined."""
        if min(map(len, some.records)) >= len(self.keys):
            return [(self, some, slice(None))]
        positions: dict[tuple[str, ...], list[int]] = {}
        for position, record in enumerate(some.records):
            present = tuple(filter(record.__contains__, self._relevant))
            positions.setdefault(present, []).append(position)
        groups: list[tuple[BoundColumns, Records, Array | slice]] = []
        for present, rows in positions.items():
            keys = [key for key in self.keys if key in present or key not in self._relevant]
            columns = BoundColumns(keys, self.chosen, self._meanings_for)
            groups.append((columns, some.part(rows), np.array(rows)))
        return groups

    def read(
        self,
        path: str,
        some: Records,
        durations: Array | None,
    ) -> tuple[dict[str, Array], set[str]]:
        """Return the records' bounds by role, and the columns that they came from."""
        times: dict[str, Array] = {}
        used: set[str] = set()
        if not self._may_cut:
            return times, used
        for columns, part, rows in self._groups(some):
            seconds = None if durations is None else durations[rows].copy()
            bounds = _placed(_Candidates(path, part, columns, seconds))
            own = _read(path, part, bounds, seconds)
            start = own.get("offset", own.get("first_sample"))
            if start is not None and _may_be_history(bounds[0], self.chosen):
                own["may_be_cut"] = start
            for role, numbers in own.items():
                times.setdefault(role, np.full(len(some.records), np.nan))[rows] = numbers
            if durations is not None:
                durations[rows] = seconds
            used.update(one.key for one in bounds)
        return times, used
