"""What a writer says that its stored numbers stand for.

That is CF's attributes and units of time, and anndata's categories and masks.
"""

import contextlib
import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.scan import netcdf
from torchdata_ext.hdf5.scan.layout import OpenDataset
from torchdata_ext.hdf5.scan.opening import note_links, read_whole, text_of

_OTHER_UNITS = {"week": (604_800, 1), "u": (1, 1e6), "nanosecond": (1, 1e9), "n": (1, 1e9)}
"""The units that cftime lacks, without their last "s", and the seconds in so many of them."""
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CALENDARS = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}
"""Other names of calendars that count the same seconds since 1970."""
_DATES = (
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    r"(?P<year>[-+]?\d{1,5})(?:[-/](?P<month>\d\d?)(?:[-/](?P<day>\d\d?))?)?",
    rf"(?P<day>\d\d?)[- ](?P<month>{'|'.join(_MONTHS)})[- ](?P<year>\d{{4}})",
)
_TIME = r"(?:(?:t|_|\s+)(?P<hour>\d\d?)(?::?(?P<minute>\d\d?)(?::?(?P<second>\d\d?(?:\.\d*)?))?)?)?"
_ZONE = (
    r"\s*(?:z|utc|gmt)?\s*"
    r"(?:(?P<sign>[-+]|(?<=\s))(?P<zone_hours>\d\d??)(?::?(?P<zone_minutes>\d\d))?)?"
)

_SINCE = re.compile(r"\s*([A-Za-z]+)\s+since\s+([-+]?\d.*)", re.DOTALL)
_FILLS = ("_FillValue", "missing_value")
_CF_NAMES = frozenset(
    {"scale_factor", "add_offset", "units", "dtype", "_Unsigned", "calendar", *_FILLS}
)
_SIGNS = _CF_NAMES | netcdf.MARKS | {"categories", "_Encoding"}
"""A dataset that has none of these attributes is not coded, unless the group around it says so."""


class TimeUnits(NamedTuple):
    """Time units say what a variable counts, and from when.

    A duration has no `since` and no `calendar`.
    """

    unit: str
    since: str = ""
    calendar: str = ""

    def decoded(self) -> str:
        """Return the units of the decoded values, in words."""
        if not self.since:
            return "seconds"
        return f"seconds since 1970 in the {_CALENDARS.get(self.calendar, self.calendar)} calendar"

    def clock(self) -> tuple[float, float, float]:
        """Return the seconds in so many units, those units, and the count's 0 in Unix time.

        Raises:
            ValueError: If the unit has no fixed length, or the date or the calendar is unknown.
        """
        zero = seconds_since_1970(self.since, self.calendar) if self.since else 0.0
        seconds, units = _length_of(self.unit, self.calendar or "standard")
        return seconds, units, zero


def _length_of(unit: str, calendar: str) -> tuple[float, float]:
    """Return whole seconds and how many units make them, since a fraction would round."""
    import cftime

    if unit.removesuffix("s") in _OTHER_UNITS:
        return _OTHER_UNITS[unit.removesuffix("s")]
    try:
        start, end = cftime.num2date([0, 1], f"{unit} since 2000-01-01", calendar)
    except ValueError:
        raise ValueError(f"{unit} have no one length") from None
    seconds = (end - start).total_seconds()
    return (seconds, 1) if seconds >= 1 else (1, round(1 / seconds))


def seconds_since_1970(text: str, calendar: str) -> float:
    """Return the time of a date in a calendar, or raise `ValueError`. Without a zone it is UTC."""
    import cftime

    # cftime's own parser ignores whatever it doesn't expect, such as an hour without minutes.
    matches = (re.fullmatch(date + _TIME + _ZONE, text.lower()) for date in _DATES)
    match = next(filter(None, matches), None)
    if match is None:
        raise ValueError("that is no date")
    month = match["month"] or "1"
    if month in _MONTHS:
        month = str(_MONTHS.index(month) + 1)
    try:
        day = cftime.num2date(
            0, f"seconds since {match['year']}-{month}-{match['day'] or 1}", calendar
        )
        midnight = float(cftime.date2num(day, "seconds since 1970-01-01"))
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None
    hour, minute, second, zone_hours, zone_minutes = (
        float(match[part] or 0)
        for part in ("hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    zone = zone_hours * 3600 + zone_minutes * 60
    if match["sign"] == "-":
        zone = -zone
    return midnight + hour * 3600 + minute * 60 + second - zone


class Packing(NamedTuple):
    """A packing holds the attributes of the CF conventions that bear on a dataset's numbers."""

    scale: Any = None
    offset: Any = None
    fills: tuple[Any, ...] = ()
    unsigned: str = ""
    """"true" or "false" if the stored type has the wrong sign, as in netCDF-3's types."""
    time: TimeUnits | None = None
    is_bool: bool = False

    @property
    def rescales(self) -> bool:
        return self.scale not in (None, 1) or self.offset not in (None, 0)


class Categories(NamedTuple):
    """Categories are what the codes 0, 1, 2 and so on stand for in one source."""

    names: tuple[Any, ...]
    is_ordered: bool = False


class TextCoding(NamedTuple):
    """This says how to make strings of a netCDF variable's text."""

    encoding: str
    is_characters: bool
    """Whether the last axis holds the characters of a string, as in an array of `char`."""
    fills: tuple[str, ...]


class Missing(NamedTuple):
    """This has a bit for each row of a nullable column, or no bytes if no value is missing."""

    bits: bytes


class Positions(NamedTuple):
    """This stands for a netCDF dimension without coordinates. Its values are 0, 1 and so on."""

    size: int


Coding = Packing | Categories | TextCoding | Missing | Positions


def is_nullable(group: h5py.Group) -> bool:
    return (
        text_of(group.attrs.get("encoding-type", "")).startswith("nullable")
        and {"values", "mask"} <= group.keys()
    )


def coding_of(
    file: h5py.File, name: str, stored: OpenDataset, *, is_member: bool = False
) -> Coding | None:
    """Return a dataset's coding, or None if its values are what is stored.

    Args:
        is_member: The key names the group around the dataset, which is thus known to stand for one
            array.
    """
    dataset, shape, _, names = stored
    if name.endswith(("codes", "values")):
        coding = _of_group(file, name, dataset, is_member)
        if coding is not None:
            return coding
    is_netcdf = not netcdf.MARKS.isdisjoint(names) or (
        shape == () and h5py.h5a.exists(file.id, b"_NCProperties")
    )
    if _SIGNS.isdisjoint(names) and not is_netcdf:
        return None
    node = h5py.Dataset(dataset)
    if "NAME" in names and netcdf.is_bare(node):
        return Positions(netcdf.size_of(node))
    if "categories" in names and isinstance(node.attrs["categories"], h5py.Reference):
        listed = node.file[node.attrs["categories"]]  # As anndata wrote them before 0.8.
        return _categories(listed, listed)
    found = {one: node.attrs[one] for one in names & _CF_NAMES}
    if h5py.check_string_dtype(node.dtype):
        return _text(node, found) if is_netcdf else None
    if node.dtype.base.kind not in "iufc":
        return None
    if is_netcdf:
        found = _units_of_bounds(node, posixpath.basename(name)) | found
        if node.dtype.kind == "f":
            found.setdefault("_FillValue", netcdf.DEFAULT_FILL)
    return _packing(found, f"{name!r} in {file.filename}")


def _of_group(
    file: h5py.File, name: str, dataset: h5py.h5d.DatasetID, is_member: bool
) -> Coding | None:
    parent, last = posixpath.split(name)
    group = file[parent or "/"]
    if last == "codes" and (
        is_member or text_of(group.attrs.get("encoding-type", "")) == "categorical"
    ):
        listing = posixpath.join(parent, "categories")
        note_links(file, listing)
        if isinstance(file[listing], h5py.Group):
            listing = f"{listing}/values"
            note_links(file, listing)
        return _categories(file[listing], group)
    if last == "values" and is_nullable(group):
        return _missing(file, posixpath.join(parent, "mask"), dataset.shape)
    return None


def _categories(listing: h5py.Dataset, holder: h5py.HLObject) -> Categories:
    names = tuple(
        text_of(name) if isinstance(name, bytes) else name for name in read_whole(listing).tolist()
    )
    return Categories(names, bool(holder.attrs.get("ordered", False)))


def _missing(file: h5py.File, name: str, shape: tuple[int, ...]) -> Missing:
    note_links(file, name)
    mask = read_whole(file[name])
    if mask.shape != shape or mask.ndim != 1:
        raise DataError(
            f"{file.filename}: {name!r} has the shape {mask.shape}, and its values {shape}. Write "
            "it again."
        )
    return Missing(np.packbits(mask).tobytes() if mask.any() else b"")


def _text(dataset: h5py.Dataset, found: Mapping[str, Any]) -> TextCoding | None:
    fills = tuple(text_of(fill) for name in _FILLS for fill in _values(found.get(name, ())))
    text = TextCoding(
        text_of(dataset.attrs.get("_Encoding", "utf-8")), has_characters(dataset), fills
    )
    return None if text == ("utf-8", False, ()) else text


def has_characters(dataset: h5py.Dataset) -> bool:
    """Return whether the last axis counts characters.

    As in xarray, it does unless it has coordinates, or serves another purpose too.
    """
    if dataset.dtype != "S1" or not dataset.shape:
        return False
    scale = netcdf.scale_of(dataset, -1)
    if scale is None:
        return dataset.is_scale  # netCDF attaches no dimensions to a coordinate variable.
    users = netcdf.users_of(scale)
    return netcdf.is_bare(scale) and all(
        user.dtype.kind == "S" and axis == user.ndim - 1 for user, axis in users
    )


def _units_of_bounds(dataset: h5py.Dataset, name: str) -> dict[str, Any]:
    """Return the units and calendar that CF's bounds inherit from their coordinate."""
    if dataset.ndim != 2 or (coordinate := netcdf.scale_of(dataset, 0)) is None:
        return {}
    is_bounds = text_of(coordinate.attrs.get("bounds", "")) == name
    return {
        one: coordinate.attrs[one]
        for one in ("units", "calendar")
        if is_bounds and one in coordinate.attrs
    }


def time_units(attributes: Mapping[str, Any]) -> TimeUnits | None:
    """Return a variable's units, if it holds times, or durations as xarray marks them."""
    units = text_of(attributes.get("units", ""))
    if units and text_of(attributes.get("dtype", "")).startswith("timedelta64"):
        return TimeUnits(units.lower())
    since = _SINCE.match(units)
    if since is None:
        return None
    return TimeUnits(
        since[1].lower(), since[2].strip(), text_of(attributes.get("calendar", "standard")).lower()
    )


def _values(attribute: Any) -> list[Any]:
    if isinstance(attribute, h5py.Empty):
        return []
    return list(np.ravel(attribute))


def _numbers(attribute: Any) -> list[Any]:
    """Return the numbers in an attribute.

    Some writers give them as text, and a word such as "none" holds none.
    """
    numbers = []
    for value in _values(attribute):
        if isinstance(value, str | bytes):
            for word in re.split(r"[\s,]+", text_of(value)):
                with contextlib.suppress(ValueError):
                    numbers.append(np.float64(re.sub(r"(?<=[\d.])[fF]$", "", word)))
        elif np.asarray(value).dtype.kind in "iuf":
            numbers.append(value)
    return numbers


def _packing(found: Mapping[str, Any], where: str) -> Packing | None:
    def factor(name: str) -> Any:
        if name not in found:
            return None
        numbers = set(_numbers(found[name]))
        if len(numbers) != 1:
            raise DataError(
                f"The {name} of {where} is {text_of(found[name])!r}, which is not one number. "
                "Column(decode=False) gives the numbers as they are stored."
            )
        return numbers.pop()

    packing = Packing(
        scale=factor("scale_factor"),
        offset=factor("add_offset"),
        fills=tuple(
            fill for name in _FILLS for fill in _numbers(found.get(name, ())) if not np.isnan(fill)
        ),
        unsigned=text_of(found.get("_Unsigned", "")).lower(),
        time=time_units(found),
        is_bool=text_of(found.get("dtype", "")) == "bool",
    )
    return None if packing == Packing() else packing
