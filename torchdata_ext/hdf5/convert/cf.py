"""The arithmetic of the CF conventions.

It has the same types and order as xarray's, so that the values are equal.
"""

from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.core.errors import DataError, Mismatch
from torchdata_ext.hdf5.convert.casting import Unrepresentable, cast
from torchdata_ext.hdf5.convert.conversion import Conversion, ConversionRequest
from torchdata_ext.hdf5.scan.codings import Packing, TimeUnits
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Element

_FLOAT32, _FLOAT64 = np.dtype("f4"), np.dtype("f8")


class _PackingKind(NamedTuple):
    """Sources of one kind are unpacked by the same steps, each with its own numbers."""

    stored: np.dtype[Any]
    """The stored type, with the sign that it should have had."""
    unpacked: np.dtype[Any]
    is_packed: bool
    is_time: bool
    fills: int


class Unpacking(Conversion):
    """This conversion gives stored numbers the values that each source's attributes mean."""

    def __init__(self, request: ConversionRequest, index: ColumnIndex) -> None:
        for number, element in enumerate(request.elements):
            if element.dtype.kind not in "biuf":
                raise DataError(
                    f"{request.where(number)} holds {element.dtype}, and CF's attributes are for "
                    "real numbers. Column(decode=False) gives it as it is stored."
                )
        wants_integers = request.asked is not None and request.asked.kind in "biu"
        layouts = list(index.layouts)
        kinds = dict[_PackingKind, int]()
        fills = []
        self._numbers = np.tile([1.0, 0.0, 1.0, 1.0, 0.0], (len(index.rows), 1))
        """For each source: scale, offset, seconds in so many units, those units, seconds at 0."""
        self._kind = np.zeros(len(index.rows), np.int64)
        for source in np.flatnonzero(index.rows).tolist():
            packing: Packing = index.codings.get(source, Packing())
            if wants_integers and packing.rescales:
                raise DataError(
                    f"{index.where(source)} is packed, and decodes to fractions and NaN, which "
                    f"{request.asked} can't hold. Choose a float dtype, or decode=False for the "
                    "stored numbers."
                )
            stored = _signed_as_meant(packing, layouts[index.layout[source]].element.dtype)
            own, is_time = _fills(packing, stored), packing.time is not None
            # A float on the way would round large integers.
            unpacked = stored if wants_integers and not is_time else _unpacked(packing, stored)
            kind = _PackingKind(stored, unpacked, packing.rescales, is_time, len(own))
            self._kind[source] = kinds.setdefault(kind, len(kinds))
            scale = 1 if packing.scale is None else packing.scale
            self._numbers[source, :2] = scale, packing.offset or 0
            if packing.time is not None:
                self._numbers[source, 2:] = _clock(packing.time, index.where(source))
            fills.append((source, own))
        self._kinds = list(kinds)
        self._fills = [np.zeros((len(index.rows), kind.fills), kind.stored) for kind in kinds]
        for source, own in fills:
            self._fills[self._kind[source]][source] = own
        self._check_times(index)
        natural = np.result_type(*(_FLOAT64 if kind.is_time else kind.unpacked for kind in kinds))
        super().__init__(request._replace(elements=[Element.of(natural)]))

    def _check_times(self, index: ColumnIndex) -> None:
        if len({kind.is_time for kind in self._kinds}) > 1:
            used = np.flatnonzero(index.rows)
            is_time = np.array([kind.is_time for kind in self._kinds])[self._kind[used]]
            raise Mismatch(
                f"{index.where(used[is_time][0])} has units of time, but "
                f"{index.where(used[~is_time][0])} has none, so they would count differently. Give "
                "it its units, or read both with decode=False."
            )

    def is_copy(self, element: Element) -> bool:
        return False

    def works_in_place(self, element: Element) -> bool:
        return len(self._kinds) == 1 and element.dtype == self._kinds[0].unpacked == self.dtype

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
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
        missing = None
        for fill in self._fills[number][sources].T:
            is_fill = raw == fill.reshape(each)
            if is_fill.any():
                missing = is_fill if missing is None else missing | is_fill
        values = out if out.dtype == kind.unpacked else np.empty(raw.shape, kind.unpacked)
        if values is not raw:
            values[...] = raw
        if missing is not None:
            if values.dtype.kind != "f":
                source = sources[np.nonzero(missing)[0][0]]
                raise Unrepresentable.of(self._where(source), np.nan, out.dtype)
            np.copyto(values, np.nan, where=missing)
        if kind.is_packed or kind.is_time:
            columns = [one.reshape(each) for one in self._numbers[sources].T]
            scale, offset, seconds, units, zero = columns
            if kind.is_packed:
                values *= scale.astype(kind.unpacked)
                values += offset.astype(kind.unpacked)
            if kind.is_time:
                values = values * seconds / units + zero
        if values is not out:
            cast(values, out, sources, self._where)


def _signed_as_meant(packing: Packing, stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return the stored type in this machine's byte order, with the sign that `_Unsigned` says."""
    kind = {"true": "u", "false": "i"}.get(packing.unsigned or "")
    if kind and stored.kind in "iu":
        return np.dtype(f"{kind}{stored.itemsize}")
    return stored.newbyteorder("=")


def _fills(packing: Packing, stored: np.dtype[Any]) -> list[Any]:
    """Return the fill values that the stored type can hold."""
    if stored.kind == "f":
        with np.errstate(over="ignore"):
            return list(np.array(packing.fills, _FLOAT64).astype(stored))
    if stored.kind not in "iu":
        return []
    limits = np.iinfo(stored)
    whole = [int(one) for one in packing.fills if np.isfinite(one) and one == int(one)]
    if packing.unsigned:  # They have the same wrong sign.
        whole = [(one - limits.min) % (1 << limits.bits) + limits.min for one in whole]
    # NumPy's "not a time", which xarray stores as it is.
    if packing.time is not None and stored == np.int64:
        whole.append(limits.min)
    return [one for one in dict.fromkeys(whole) if limits.min <= one <= limits.max]


def _unpacked(packing: Packing, stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type that xarray gives such values."""
    if packing.scale is not None or packing.offset is not None:
        is_single = packing.scale is not None and packing.scale.dtype == _FLOAT32
        if packing.offset is not None:
            is_32_bit_integer = stored.kind in "iu" and stored.itemsize == 4
            is_single = is_single and packing.offset.dtype == _FLOAT32 and not is_32_bit_integer
        return _FLOAT32 if is_single else _FLOAT64
    if packing.time is not None:
        return _FLOAT64
    if packing.fills and stored.kind in "iu":
        return _FLOAT32 if stored.itemsize <= 2 else _FLOAT64
    return np.dtype(bool) if packing.is_bool else stored


def _clock(units: TimeUnits, where: str) -> tuple[float, float, float]:
    try:
        return units.clock()
    except ValueError as error:
        what = units.unit
        if units.since:
            what += f" since {units.since} in the calendar {units.calendar!r}"
        raise DataError(
            f"{where} counts {what}, which can't be decoded ({error}). Read it with decode=False."
        ) from None
