"""Which columns say where a segment starts and ends, and in what unit.

Obeying one bound and ignoring the other gives the wrong audio, so whatever looks like a bound is placed or refused.
"""

import functools
import re
from collections.abc import Mapping, Sequence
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
_UNITS = dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "s") | dict.fromkeys(("sample", "samples"), "samples")
_UNITS |= dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "ms")
_FILLERS = {"time", "t", "in", "segment", "seg", "audio", "clip", "utterance", "utt", "chunk", "cut"}
ELSEWHERE = {"source", "src", "orig", "original", "origin", "parent"}
"""The words with which a column's name says that it is about the recording that the audio was taken from."""
_NOT_AUDIO = ELSEWHERE | {"date", "year", "char", "word", "token", "text", "answer", "byte", "page", "line", "name"}
_NOT_AUDIO |= {"is", "has"}
_GLUED = re.compile(r"^(t|time|seg)?(start|begin|end|stop)(time|secs?|ms|sample|frame)?$")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
# A day of the calendar is no place in a recording, but for the days from which programs count.
_DATE = re.compile(
    r"(?!1899|1900|1904|1970)[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}|[0-9]{1,2}[./][0-9]{1,2}[./]20[0-9]{2}"
)
_WORD = re.compile(r"[A-Z]?[a-z]+[0-9]*|[A-Z]+[0-9]*(?![a-z])|[0-9]+")
_REMEDY = (
    "Pass columns={'offset': ..., 'end': ...} for seconds, {'first_sample': ..., 'end_sample': ...} for samples, "
    "or {'offset': None} to read whole files."
)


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
    words = [part for word in _WORD.findall(key) for part in _GLUED.sub(r"\1 \2 \3", word.lower()).split()]
    sides = [word for word in words if word in _SIDES] or [word for word in words if word in _WEAK_SIDES]
    if not sides and {"n", "num"} & set(words) and {"samples", "frames"} & set(words):
        return Bound(key, "length", None, weak=True)
    if not sides or _NOT_AUDIO & set(words):
        return None
    word = sides[0]
    others = tuple(one for one in words if one != word and one not in _UNITS and one not in _FILLERS)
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
    """Return whether a column has numbers, or what is meant as a time and doesn't parse, such as "0.5s"."""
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


def _by_dialect(bounds: list[Bound], keys: Sequence[str]) -> list[Bound]:
    """Give bare names the meaning that they have in the toolkit which the other columns point to."""
    names = set(map(normalised, keys))
    meanings: dict[str, tuple[str, str]] = {}
    if {"onset", "offset"} <= names and "duration" not in names:  # DCASE and other lists of sound events
        meanings = {"onset": ("start", "s"), "offset": ("end", "s")}
    elif {"wav", "start", "stop"} <= names:  # SpeechBrain
        meanings = {"start": ("start", "samples"), "stop": ("end", "samples")}
    elif {"key", "wav", "start", "end"} <= names:  # WeNet
        meanings = {"start": ("start", "s"), "end": ("end", "s")}
    return [Bound(one.key, *meanings[name]) if (name := normalised(one.key)) in meanings else one for one in bounds]


class _Placing:
    """This picks the start and the end among the bounds of lines that all have the same columns."""

    def __init__(self, path: str, some: Records, keys: Sequence[str], chosen: Mapping[str, str | None]) -> None:
        self._path, self._number, self._chosen = path, some.numbers[0], chosen
        self._keys = keys
        bounds = [one for one in map(_bound, keys) if one and one.key not in chosen.values()]
        bounds = [one for one in bounds if normalised(one.key) in ALWAYS or _may_have_times(some, one)]
        rank = {name: k for k, name in enumerate(ALWAYS)}
        bounds = sorted(_by_dialect(bounds, keys), key=lambda one: rank.get(normalised(one.key), len(rank)))
        self._sides = {side: [one for one in bounds if one.side == side] for side in ("start", "end", "length")}

    def _refusal(self, problem: str) -> LineError:
        return bad_line(self._path, self._number, problem, _REMEDY)

    def _named(self, side: str) -> Bound | None:
        """Return the column that the user or the format chose for this side."""
        for unit in ("s", "samples"):
            if (key := self._chosen.get(ROLES[side, unit == "samples"])) is not None and key in self._keys:
                return Bound(key, side, unit)
        return None

    def _is_settled(self, side: str) -> bool:
        return ROLES[side, False] in self._chosen or ROLES[side, True] in self._chosen

    def _known(self, side: str) -> Bound | None:
        """Return this side's best column of a known unit, unless its role was switched off or given to another."""
        free = (one for one in self._sides[side] if ROLES[side, one.unit == "samples"] not in self._chosen)
        return None if ROLES[side, False] in self._chosen else next((one for one in free if one.unit), None)

    def place(self, has_duration: bool) -> list[Bound]:
        start = self._named("start") or self._known("start")
        if start is not None:
            return [start, *self._closing(start, has_duration)]
        named, starts, ends = self._named("end"), self._sides["start"], self._sides["end"]
        if not self._is_settled("start"):
            for one in starts:
                if not one.weak or named or any(end.others == one.others or not end.weak for end in ends):
                    raise self._refusal(f"{one.key!r} may be in seconds or in samples, or not a segment's start")
            if not self._is_settled("end") and (lone := [one for one in ends if not one.weak]):
                problem = f"{lone[0].key!r} looks like the end of a segment, but no column has its start"
                remedy = f"Name the start in columns=, or pass columns={{'end': {lone[0].key!r}}} if it is 0, or "
                raise bad_line(self._path, self._number, problem, remedy + "{'end': None} to read whole files.")
        return [named] if named else []

    def _closing(self, start: Bound, has_duration: bool) -> list[Bound]:
        """Return the end or the length that goes with a start, or nothing if `duration` or the audio's end does."""
        if named := self._named("end"):
            return [named]
        by_duration = has_duration and start.unit == "s"
        rivals = [one for one in self._sides["start"] if one != start and not one.weak]
        if by_duration and rivals and normalised(start.key) == "offset":
            return []  # Any end belongs to the other start.
        if known := self._known("end"):
            is_nemo = by_duration and normalised(start.key) == "offset"
            return [] if is_nemo and normalised(known.key) not in ALWAYS else [known]
        if self._is_settled("end"):
            return []
        ends = self._sides["end"]
        if not rivals and (bare := [one for one in ends if not one.weak]):
            if by_duration and normalised(start.key) == "offset":
                return []
            return [bare[0]._replace(unit=start.unit)]
        if by_duration:
            return []
        lengths = [one for one in self._sides["length"] if normalised(one.key) != "duration" or has_duration]
        exact = [one for one in lengths if one.unit and normalised(one.key) != "duration"]
        if exact and (exact[0].unit == "samples") == (start.unit == "samples"):
            return exact[:1]
        if unplaced := ends + (lengths if self._named("start") is None else []):
            raise self._refusal(f"{start.key!r} starts a segment, and it is unclear how {unplaced[0].key!r} ends it")
        return []


def _check_whole(path: str, some: Records, key: str, numbers: Array, unit: str) -> None:
    """Refuse a count of samples that has a fraction, and one such as 12.000, whose point may mark thousands."""
    for position in np.flatnonzero((numbers < 1000) | (numbers % 1 > 0)).tolist():
        cell = some.records[position][key]
        if isinstance(cell, str) and _GROUPED.fullmatch(cell):
            problem = f"{key!r} is {cell!r}, which may be thousands of {unit}"
            raise bad_line(path, some.numbers[position], problem, "Write it in digits alone.")
        if unit == "samples" and abs(numbers[position] - round(numbers[position])) > 1e-6:  # Seconds × rate is inexact.
            raise bad_line(path, some.numbers[position], f"{key!r} should count samples, but is {cell}", _REMEDY)


def _check_known(
    path: str, some: Records, key: str, numbers: Array, bounds: list[Bound], durations: Array | None
) -> None:
    """Refuse a bound such as "n/a" if the line gives the segment's other half. Only an empty one means no bound."""
    for position in np.flatnonzero(np.isnan(numbers)).tolist():
        record = some.records[position]
        by_duration = len(bounds) == 1 and durations is not None and not np.isnan(durations[position])
        has_half = by_duration or not all(values.is_unknown(record.get(one.key)) for one in bounds)
        if has_half and record.get(key) not in (None, ""):
            problem = f"{key!r} is {record[key]!r}, so its segment is unknown"
            raise bad_line(path, some.numbers[position], problem, "Give the time, or leave it empty for no bound.")


def _read(path: str, some: Records, bounds: list[Bound], durations: Array | None) -> dict[str, Array]:
    """Return the values of the placed bounds by role. Where a segment has an open end, `durations` becomes NaN."""
    times: dict[str, Array] = {}
    first = None
    for key, side, unit, *_ in bounds:
        remedy = "Correct it, or pass columns={'offset': None} to read whole files."
        numbers = values.numbers(path, some, [key], remedy, open_end=side == "end")
        if unit == "samples" or (unit == "ms" and some.decimal_comma):
            _check_whole(path, some, key, numbers, unit)
        _check_known(path, some, key, numbers, bounds, durations)
        # Kaldi ends a segment at -1 to mean the end of its recording, and SpeechBrain at its own start.
        is_open = (numbers == -1) | (numbers == 0 if side == "length" else unit == "samples" and numbers == first)
        numbers = np.where(is_open, np.nan, numbers / 1000 if unit == "ms" else numbers)
        if durations is not None:
            durations[is_open] = np.nan
        if side == "start":
            first = numbers
        elif side == "length":
            numbers = numbers + first
        elif first is not None and (wrong := np.flatnonzero(np.isnan(first) & ~np.isnan(numbers))).size:
            raise bad_line(path, some.numbers[wrong[0]], f"it has {key!r} but no {bounds[0].key!r}")
        times[ROLES["start" if side == "start" else "end", unit == "samples"]] = numbers
    return times


def _may_be_history(start: Bound, chosen: Mapping[str, str | None]) -> bool:
    """Return whether a start may only tell where a file was cut from, since no toolkit or user asked to cut there."""
    return normalised(start.key) not in (*ALWAYS, "start") and start.key not in chosen.values()


def described_seconds(some: Records, keys: Sequence[str]) -> Array | None:
    """Return the length of the segments that the records speak of, where their audio is taken to be cut already."""
    found = [one for one in map(_bound, keys) if one and not one.weak and one.unit in (None, "s")]
    sides = {one.side: one.key for one in reversed(found)}
    if "start" not in sides or len(sides) == 1:
        return None
    numbers = {
        side: np.array(list(map(values.number_in, values.cells(some.records, [key]))), np.float64)
        for side, key in sides.items()
    }
    return numbers["end"] - numbers["start"] if "end" in numbers else numbers["length"]


def segments(
    path: str, some: Records, keys: Sequence[str], chosen: Mapping[str, str | None], durations: Array | None
) -> tuple[dict[str, Array], set[str]]:
    """Return the records' bounds by role, and the columns that they came from.

    `chosen` has the columns that the user or the format gave a role, and None for a role that is switched off.
    """
    relevant = [key for key in keys if key in chosen.values() or _bound(key)]
    if not any(map(chosen.get, ROLES.values())) and all(one.side == "length" for one in map(_bound, keys) if one):
        return {}, set()
    groups: dict[tuple[str, ...], Sequence[int]] = {tuple(relevant): range(len(some.records))}
    if min(map(len, some.records)) < len(keys):  # Manifests of several toolkits may have been joined.
        found: dict[tuple[str, ...], list[int]] = {}
        for position, record in enumerate(some.records):
            found.setdefault(tuple(filter(record.__contains__, relevant)), []).append(position)
        groups = dict(found)
    times: dict[str, Array] = {}
    used: set[str] = set()
    for present, positions in groups.items():
        part, rows = (some, slice(None)) if len(groups) == 1 else (some.part(positions), np.array(positions))
        own = [key for key in keys if key in present or key not in relevant]
        seconds = None if durations is None else durations[rows].copy()
        bounds = _Placing(path, part, own, chosen).place(seconds is not None and not np.isnan(seconds).all())
        for role, numbers in _read(path, part, bounds, seconds).items():
            times.setdefault(role, np.full(len(some.records), np.nan))[rows] = numbers
            if role in ("offset", "first_sample") and _may_be_history(bounds[0], chosen):
                times.setdefault("may_be_cut", np.full(len(some.records), np.nan))[rows] = numbers
        if durations is not None:
            durations[rows] = seconds
        used.update(one.key for one in bounds)
    return times, used
