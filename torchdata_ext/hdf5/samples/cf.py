"""The arithmetic of the CF conventions, in the same types and order as xarray's, so that the values are equal."""

from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.core.indices import distinct
from torchdata_ext.core.memory import Array
from torchdata_ext.hdf5.index.codings import Packing
from torchdata_ext.hdf5.index.parts import Parts

_SECONDS = {"week": 604_800, "day": 86_400, "d": 86_400, "hour": 3600, "hr": 3600, "h": 3600, "minute": 60, "min": 60}
_SECONDS |= {"second": 1, "sec": 1, "": 1}
_PER_SECOND = {"millisecond": 1e3, "msec": 1e3, "m": 1e3, "microsecond": 1e6, "u": 1e6, "nanosecond": 1e9, "n": 1e9}
_FLOAT32, _FLOAT64 = np.dtype("f4"), np.dtype("f8")


class _Kind(NamedTuple):
    """Sources of one kind are unpacked by the same steps, each with its own numbers."""

    stored: np.dtype[Any]
    """The stored type, with the sign that it should have had."""
    unpacked: np.dtype[Any]
    is_packed: bool
    is_time: bool
    fills: int


class Unpacker:
    """An unpacker turns the stored numbers of a column into the values that each source's attributes give them."""

    def __init__(self, parts: Parts) -> None:
        layouts, kinds, fills = list(parts.layouts), dict[_Kind, int](), []
        self._numbers = np.tile([1.0, 0.0, 1.0, 1.0, 0.0], (len(parts.rows), 1))
        """For each source: scale, offset, seconds in so many units, those units, and the seconds at 0."""
        self._kind = np.zeros(len(parts.rows), np.int64)
        for source in np.flatnonzero(parts.rows).tolist():
            packing: Packing = parts.codings.get(source, Packing())
            stored = layouts[parts.layout[source]].element.dtype.newbyteorder("=")
            if stored.kind in "iu" and packing.unsigned in ("true", "false"):
                stored = np.dtype(f"{'u' if packing.unsigned == 'true' else 'i'}{stored.itemsize}")
            own = _fills(packing, stored)
            is_packed = packing.scale is not None or packing.offset is not None
            kind = _Kind(stored, _unpacked(packing, stored), is_packed, packing.time is not None, len(own))
            self._kind[source] = kinds.setdefault(kind, len(kinds))
            self._numbers[source, :2] = 1 if packing.scale is None else packing.scale, packing.offset or 0
            if packing.time is not None:
                self._numbers[source, 2:] = _clock(*packing.time, parts.where(source))
            fills.append((source, own))
        self._kinds = list(kinds)
        self._fills = [np.zeros((len(parts.rows), kind.fills), kind.stored) for kind in kinds]
        for source, own in fills:
            self._fills[self._kind[source]][source] = own
        self.dtypes = [_FLOAT64 if kind.is_time else kind.unpacked for kind in kinds]
        """The types of the results."""

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        """Fill `out[k]` from `raw[k]`, which comes from `sources[k]`."""
        numbers = distinct(self._kind[sources]) if len(self._kinds) > 1 else [0]
        if len(numbers) == 1:
            return self._apply(numbers[0], raw, sources, out)
        for number in numbers:
            chosen = self._kind[sources] == number
            some = np.empty(raw[chosen].shape, out.dtype)
            self._apply(number, raw[chosen], sources[chosen], some)
            out[chosen] = some

    def _apply(self, number: int, raw: Array, sources: Array, out: Array) -> None:
        kind, each = self._kinds[number], (-1, *[1] * (raw.ndim - 1))
        raw = raw.astype(kind.stored, copy=False)
        scale, offset, seconds, units, zero = (one.reshape(each) for one in self._numbers[sources].T)
        values = out if out.dtype == kind.unpacked else np.empty(raw.shape, kind.unpacked)
        values[...] = raw
        if kind.is_packed:
            with np.errstate(over="ignore"):  # Fill values are often the largest floats.
                values *= scale.astype(kind.unpacked)
            values += offset.astype(kind.unpacked)
        for fill in self._fills[number][sources].T:
            np.copyto(values, np.nan, where=raw == fill.reshape(each))
        if kind.is_time:
            out[...] = values * seconds / units + zero
        elif values is not out:
            out[...] = values


def _fills(packing: Packing, stored: np.dtype[Any]) -> list[Any]:
    """Return the fill values that the stored type can hold."""
    if stored.kind == "f":
        with np.errstate(over="ignore"):
            return list(np.array(packing.fills, _FLOAT64).astype(stored))
    if stored.kind not in "iu":
        return []
    limits, whole = np.iinfo(stored), [int(one) for one in packing.fills if np.isfinite(one) and one == int(one)]
    if packing.unsigned:  # They have the same wrong sign.
        whole = [(one - limits.min) % (1 << limits.bits) + limits.min for one in whole]
    if packing.time is not None and stored == np.int64:  # NumPy's "not a time", which xarray stores as it is.
        whole.append(limits.min)
    return [one for one in dict.fromkeys(whole) if limits.min <= one <= limits.max]


def _unpacked(packing: Packing, stored: np.dtype[Any]) -> np.dtype[Any]:
    if packing.scale is not None or packing.offset is not None:
        is_single = [one is not None and one.dtype == _FLOAT32 for one in (packing.scale, packing.offset)]
        if packing.offset is None:
            return _FLOAT32 if is_single[0] else _FLOAT64
        return _FLOAT32 if all(is_single) and not (stored.kind in "iu" and stored.itemsize == 4) else _FLOAT64
    if packing.time is not None:
        return _FLOAT64
    if packing.fills and stored.kind in "iu":
        return _FLOAT32 if stored.itemsize <= 2 else _FLOAT64
    return np.dtype(bool) if packing.is_bool else stored


def _clock(unit: str, date: str, calendar: str, where: str) -> tuple[float, float, float]:
    """Return the seconds in so many units, those units, and the seconds from 1970 to `date` in that calendar."""
    import cftime

    name = unit.removesuffix("s")
    seconds = 30 * 86_400 if (name, calendar) == ("month", "360_day") else _SECONDS.get(name)
    try:
        if (seconds is None and name not in _PER_SECOND) or unit == "m":
            raise ValueError(f"{unit} have no one length")
        start = cftime.num2date(0, f"seconds since {date}", calendar) if date else None
        zero = 0 if start is None else cftime.date2num(start, "seconds since 1970-01-01")
    except (ValueError, TypeError, OverflowError) as error:
        what = f"{unit} since {date} in the calendar {calendar!r}" if date else unit
        raise DataError(
            f"{where} counts {what}, which can't be decoded ({error}). Read it with decode=False."
        ) from None
    return (seconds, 1, float(zero)) if seconds else (1, _PER_SECOND[name], float(zero))
