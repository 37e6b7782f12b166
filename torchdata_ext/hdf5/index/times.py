"""The units of time of the CF conventions, such as "hours since 1900-01-01", as arithmetic into seconds."""

import re
from typing import NamedTuple

_SECONDS = {"week": 604_800, "day": 86_400, "d": 86_400, "hour": 3600, "hr": 3600, "h": 3600, "minute": 60, "min": 60}
_SECONDS |= {"second": 1, "sec": 1, "": 1}
_PER_SECOND = {"millisecond": 1e3, "msec": 1e3, "m": 1e3, "microsecond": 1e6, "u": 1e6, "nanosecond": 1e9, "n": 1e9}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CALENDARS = {"gregorian": "standard", "proleptic_gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
"""Other names of calendars that count the same seconds since 1970."""
_DATES = (
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    r"(?P<year>[-+]?\d{1,5})(?:[-/](?P<month>\d\d?)(?:[-/](?P<day>\d\d?))?)?",
    rf"(?P<day>\d\d?)[- ](?P<month>{'|'.join(_MONTHS)})[- ](?P<year>\d{{4}})",
)
_TIME = r"(?:(?:t|_|\s+)(?P<hour>\d\d?)(?::?(?P<minute>\d\d?)(?::?(?P<second>\d\d?(?:\.\d*)?))?)?)?"
_ZONE = r"\s*(?:z|utc|gmt)?\s*(?:(?P<sign>[-+]|(?<=\s))(?P<zone_hours>\d\d??)(?::?(?P<zone_minutes>\d\d))?)?"


class TimeUnits(NamedTuple):
    """Time units say what a variable counts, and from when. A duration has no `since` and no `calendar`."""

    unit: str
    since: str = ""
    calendar: str = ""

    def decoded(self) -> str:
        """Return the units of the decoded values, in words."""
        if not self.since:
            return "seconds"
        return f"seconds since 1970 in the {_CALENDARS.get(self.calendar, self.calendar)} calendar"

    def clock(self) -> tuple[float, float, float]:
        """Return the seconds in so many units, those units, and the seconds from 1970 to the count's 0.

        Raises:
            ValueError: If the unit has no fixed length, or the date or the calendar is unknown.
        """
        name = self.unit.removesuffix("s")
        zero = _seconds_since_1970(self.since, self.calendar) if self.since else 0.0
        if (name, self.calendar) == ("month", "360_day"):
            return 30 * 86_400, 1, zero
        if name in _SECONDS:
            return _SECONDS[name], 1, zero
        if name in _PER_SECOND and self.unit != "m":
            return 1, _PER_SECOND[name], zero
        raise ValueError(f"{self.unit} have no one length")


def _seconds_since_1970(text: str, calendar: str) -> float:
    import cftime

    # cftime's own parser ignores whatever it doesn't expect, such as an hour without minutes.
    matches = (re.fullmatch(date + _TIME + _ZONE, text.lower()) for date in _DATES)
    if (match := next(filter(None, matches), None)) is None:
        raise ValueError("that is no date")
    month = match["month"] or "1"
    if month in _MONTHS:
        month = str(_MONTHS.index(month) + 1)
    try:
        day = cftime.num2date(0, f"seconds since {match['year']}-{month}-{match['day'] or 1}", calendar)
        midnight = float(cftime.date2num(day, "seconds since 1970-01-01"))
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None
    hour, minute, second, zone_hours, zone_minutes = (
        float(match[part] or 0) for part in ("hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    zone = zone_hours * 3600 + zone_minutes * 60
    if match["sign"] == "-":
        zone = -zone
    return midnight + hour * 3600 + minute * 60 + second - zone
