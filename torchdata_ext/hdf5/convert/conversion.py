"""From the stored values of a column to those that its options ask for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.convert.casting import Namer, cast, common_dtype, common_number
from torchdata_ext.hdf5.scan.layout import BYTES, Element


class ConversionRequest(NamedTuple):
    """A request says which types a column's sources store, and which the user asks for."""

    elements: Sequence[Element]
    asked: np.dtype[Any] | None
    where: Namer
    """Names a dataset that has the element of that number."""
    where_source: Namer


class Conversion:
    """This plainest conversion gives all values one type, and raises if that can't hold one."""

    keeps_shape = True
    gives_none = False
    """Whether a missing string is None."""
    categories: list[Any] | None = None

    def __init__(self, request: ConversionRequest) -> None:
        self.dtype = common_dtype(request.elements, request.asked, request.where)
        self._where = request.where_source

    def shape(self, stored: tuple[int, ...], element: Element) -> tuple[int, ...]:
        """Return the shape of the value that is made of one with this stored shape."""
        return stored

    def joins(self, element: Element) -> bool:
        """Return whether the last stored axis of such values holds the characters of a string."""
        return False

    def is_copy(self, element: Element) -> bool:
        """Return whether such values are right as they are stored."""
        return element.dtype == self.dtype

    def works_in_place(self, element: Element) -> bool:
        """Return whether such values may be read into `out`, which `apply` gets as `raw` too."""
        return False

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        """Fill `out[k]` from `raw[k]`, which comes from `sources[k]`."""
        cast(raw, out, sources, self._where)

    def apply_to_run(self, raw: Array, source: int, out: Array) -> None:
        """Do the same for rows of one source."""
        if type(self) is Conversion:
            return cast(raw, out, source, self._where)
        self.apply(raw, np.full(len(raw), source), out)


class Members(Conversion):
    """This conversion puts some members of a compound type side by side, on a last axis."""

    keeps_shape = False

    def __init__(self, request: ConversionRequest, names: Sequence[str]) -> None:
        elements, asked, where, _ = request
        _check_members(elements, names, where)
        if asked is None:
            _check_common_type(elements, names, where)

        def where_member(number: int) -> str:
            element, name = divmod(number, len(names))
            return f"{names[name]!r} of {where(element)}"

        members = [Element.of(element.dtype[name]) for element in elements for name in names]
        super().__init__(request._replace(elements=members, where=where_member))
        self._widths = [(name, math.prod(elements[0].dtype[name].shape)) for name in names]

    def shape(self, stored: tuple[int, ...], element: Element) -> tuple[int, ...]:
        return (*stored, sum(width for _, width in self._widths))

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        start = 0
        for name, width in self._widths:
            member = raw[name].reshape(*raw.shape, width)
            cast(member, out[..., start : start + width], sources, self._where)
            start += width


def _check_members(elements: Sequence[Element], names: Sequence[str], where: Namer) -> None:
    """Raise `DataError` unless each element has these members, as numbers of the same shapes."""
    for number, element in enumerate(elements):
        there = element.dtype.names or ()
        for name in names:
            if name not in there:
                has = "It is not of a compound type"
                if there:
                    has = f"It has {listing(there, len(there), 30)}"
                raise DataError(f"{where(number)} has no member {name!r}. {has}.")
            if element.dtype[name].base.kind not in "biufc":
                problem = f"of {where(number)} is no number, so leave it out of fields="
            elif element.dtype[name].shape != elements[0].dtype[name].shape:
                problem = f"has one shape in {where(0)} and another in {where(number)}"
            else:
                continue
            raise DataError(f"The member {name!r} {problem}.")


def _check_common_type(elements: Sequence[Element], names: Sequence[str], where: Namer) -> None:
    for number, element in enumerate(elements):
        if common_number([element.dtype[name].base for name in names]) is None:
            kinds = ", ".join(f"{name!r} is {element.dtype[name].base.name}" for name in names)
            raise DataError(
                f"fields= puts members of {where(number)} into one array, but {kinds}, and no "
                'type holds them all exactly. Add dtype="float64", which is exact up to 2**53, '
                "or give each type a Column of its own."
            )


class ToBytes(Conversion):
    """This conversion makes `bytes` of opaque values, strings, and arrays or rows of uint8."""

    def __init__(self, request: ConversionRequest) -> None:
        elements, where = request.elements, request.where
        for number, one in enumerate(elements):
            is_opaque = one.dtype.kind == "V" and not one.dtype.names
            if not (is_opaque or one.kind == "text" or _is_byte(one.dtype) or _is_byte(one.ragged)):
                raise DataError(
                    f"{where(number)} holds {one.dtype}, but dtype=bytes takes opaque, string or "
                    'uint8 data, and so does decode="image".'
                )
        self.dtype, self.keeps_shape = BYTES, not any(_is_byte(one.dtype) for one in elements)

    def shape(self, stored: tuple[int, ...], element: Element) -> tuple[int, ...]:
        return () if _is_byte(element.dtype) else stored

    def is_copy(self, element: Element) -> bool:
        return False

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        items = raw if _is_byte(raw.dtype) else raw.reshape(-1).tolist()
        out[...] = np.fromiter(map(_as_bytes, items), object, len(items)).reshape(out.shape)


def _is_byte(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and dtype.kind in "iu" and dtype.itemsize == 1


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    return value if isinstance(value, bytes) else value.tobytes()
