"""From the stored values of a column to those that its options ask for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.memory import Array
from torchdata_ext.core.once import Once
from torchdata_ext.core.warning import warn
from torchdata_ext.hdf5.column import Column, as_dtype
from torchdata_ext.hdf5.index.codings import Categories, Characters, Missing
from torchdata_ext.hdf5.index.dtypes import common_dtype, common_number
from torchdata_ext.hdf5.index.layout import BYTES, Element
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.samples.cf import Unpacker

Where = Callable[[int], str]
"""Names a dataset that has the element of that number."""


class Conversion:
    """This plainest conversion gives every source's values one type, and warns once if that changes an integer."""

    keeps_shape = True
    categories: list[Any] | None = None

    def __init__(self, elements: Sequence[Element], asked: np.dtype[Any] | None, where: Where) -> None:
        self.dtype, self._name = common_dtype(elements, asked, where), where(0)
        self._at_risk = {
            one.dtype for one in elements if one.dtype.kind in "iu" and not self._holds(*_range(one.dtype))
        }
        self._warned = Once() if self._at_risk else None

    def shape(self, stored: tuple[int, ...], element: Element) -> tuple[int, ...]:
        """Return the shape of the value that is made of one with this stored shape."""
        return stored

    def is_copy(self, element: Element) -> bool:
        """Return whether such values are right as they are stored."""
        return element.dtype == self.dtype

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        """Fill `out[k]` from `raw[k]`, which comes from `sources[k]`."""
        self._assign(raw, out)

    def apply_to_run(self, raw: Array, source: int, out: Array) -> None:
        """Do the same for rows of one source."""
        if type(self) is Conversion:
            return self._assign(raw, out)
        self.apply(raw, np.full(len(raw), source), out)

    def _holds(self, low: int, high: int) -> bool:
        least, most = _range(self.dtype)
        return least <= low and high <= most

    def _assign(self, raw: Array, out: Array) -> None:
        if self._warned is None or raw.dtype not in self._at_risk or not raw.size:
            out[...] = raw
            return
        with np.errstate(all="ignore"):
            out[...] = raw
            if self._holds(int(raw.min()), int(raw.max())):
                return
            changed = (out.real.astype(raw.dtype) != raw) | ((out.real < 0) != (raw < 0)) | np.isinf(out)
        if changed.any() and self._warned.take():
            warn(
                f"{self._name} has integers that {self.dtype} can't hold: {raw[changed][0]} became {out[changed][0]}. "
                "Choose a wider type with Column(dtype=...)."
            )


def _range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Return the ends of the run of integers that this type holds exactly."""
    if dtype.kind in "fc":
        return -(2 << np.finfo(dtype).nmant), 2 << np.finfo(dtype).nmant
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


class Members(Conversion):
    """This conversion puts some members of a compound type side by side, on a last axis."""

    keeps_shape = False

    def __init__(
        self, elements: Sequence[Element], asked: np.dtype[Any] | None, where: Where, names: Sequence[str]
    ) -> None:
        for number, element in enumerate(elements):
            there = element.dtype.names or ()
            for name in names:
                if name not in there:
                    has = f"It has {listing(there, len(there), 30)}" if there else "It is not of a compound type"
                    raise DataError(f"{where(number)} has no member {name!r}. {has}.")
                if element.dtype[name].base.kind not in "biufc":
                    raise DataError(f"The member {name!r} of {where(number)} is no number, so leave it out of fields=.")
                if element.dtype[name].shape != elements[0].dtype[name].shape:
                    raise DataError(f"The member {name!r} has one shape in {where(0)} and another in {where(number)}.")
        members = [Element.of(element.dtype[name]) for element in elements for name in names]
        for number, element in enumerate(elements if asked is None else ()):
            if common_number([element.dtype[name].base for name in names]) is None:
                kinds = ", ".join(f"{name!r} is {element.dtype[name].base.name}" for name in names)
                raise DataError(
                    f"fields= puts members of {where(number)} into one array, but {kinds}, and no type holds them all "
                    'exactly. Add dtype="float64", which is exact up to 2**53, or give each type a Column of its own.'
                )
        super().__init__(members, asked, lambda k: f"{names[k % len(names)]!r} of {where(k // len(names))}")
        self._name = where(0)
        self._widths = [(name, math.prod(elements[0].dtype[name].shape)) for name in names]

    def shape(self, stored: tuple[int, ...], element: Element) -> tuple[int, ...]:
        return (*stored, sum(width for _, width in self._widths))

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        start = 0
        for name, width in self._widths:
            self._assign(raw[name].reshape(*raw.shape, width), out[..., start : start + width])
            start += width


class ToBytes(Conversion):
    """This conversion makes `bytes` of each opaque value, string or array of variable length, or of a row of uint8."""

    def __init__(self, elements: Sequence[Element], where: Where) -> None:
        for number, one in enumerate(elements):
            is_opaque = one.dtype.kind == "V" and not one.dtype.names
            if not (is_opaque or one.kind == "text" or _is_byte(one.dtype) or _is_byte(one.ragged)):
                raise DataError(
                    f"{where(number)} holds {one.dtype}, but dtype=bytes takes opaque, string or uint8 data."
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


class Joining(Conversion):
    """This conversion makes a string of the characters along the last axis."""

    keeps_shape = False

    def __init__(self, parts: Parts, elements: Sequence[Element], asked: np.dtype[Any] | None, where: Where) -> None:
        super().__init__(elements, asked, where)
        codings = parts.codings.items()
        self._encodings = {source: one.encoding for source, one in codings if isinstance(one, Characters)}
        for source, encoding in self._encodings.items():
            try:
                b" ".decode(encoding, "ignore")
            except LookupError:
                raise DataError(f"{parts.where(source)} has the unknown encoding {encoding!r}.") from None

    def shape(self, stored: tuple[int, ...], element: Element) -> tuple[int, ...]:
        return stored[:-1] if element.dtype == "S1" else stored

    def is_copy(self, element: Element) -> bool:
        return False

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        if raw.shape == out.shape:
            out[...] = raw
            return
        width = raw.shape[-1]
        strings = np.ascontiguousarray(raw).view(f"S{width}") if width else np.zeros(out.shape, "S1")
        for position, (source, own) in enumerate(zip(sources.tolist(), strings, strict=True)):
            texts = [one.decode(self._encodings.get(source, "utf-8"), "surrogateescape") for one in own.reshape(-1)]
            out[position, ...] = np.array(texts, object).reshape(out.shape[1:])


class Widening(Conversion):
    """This conversion gives a nullable column a type that can say that a value is missing. Its field then does so."""

    def __init__(self, elements: Sequence[Element], asked: np.dtype[Any] | None, where: Where) -> None:
        if asked is not None and asked.kind not in "fc":
            raise DataError(f"{where(0)} decodes to numbers and NaN, which {asked} can't hold. Choose a float dtype.")
        if asked is None and all(one.kind == "number" for one in elements):
            asked = np.result_type(np.float32, *(one.dtype for one in elements))
        super().__init__(elements, asked, where)

    def is_copy(self, element: Element) -> bool:
        return False


class Unpacking(Conversion):
    """This conversion follows the CF conventions, with each source's own attributes."""

    def __init__(self, parts: Parts, elements: Sequence[Element], asked: np.dtype[Any] | None, where: Where) -> None:
        for number, element in enumerate(elements):
            if element.dtype.kind not in "biuf":
                raise DataError(f"{where(number)} holds {element.dtype}, and decode=True takes only real numbers.")
        self._unpacker = Unpacker(parts)
        found = [Element.of(dtype) for dtype in self._unpacker.dtypes] or elements
        if asked is not None and asked.kind not in "fc" and any(one.dtype.kind == "f" for one in found):
            raise DataError(f"{where(0)} decodes to fractions and NaN, which {asked} can't hold. Choose a float dtype.")
        self._natural = np.result_type(*(one.dtype for one in found))
        super().__init__([Element.of(self._natural)], asked, where)

    def is_copy(self, element: Element) -> bool:
        return False

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        if not self._at_risk:
            return self._unpacker.apply(raw, sources, out)
        values = np.empty(raw.shape, self._natural)
        self._unpacker.apply(raw, sources, values)
        self._assign(values, out)


class Recoding(Conversion):
    """This conversion turns each source's own codes into positions in one sorted list. A missing value stays -1."""

    def __init__(self, parts: Parts, elements: Sequence[Element], asked: np.dtype[Any] | None, where: Where) -> None:
        for source in np.flatnonzero(parts.rows).tolist():
            if not isinstance(parts.codings.get(source), Categories):
                raise DataError(
                    f"{parts.where(source)} has no categories, as other sources have. In anndata, make the column "
                    'categorical with astype("category") before writing.'
                )
        for number, element in enumerate(elements):
            if element.dtype.kind not in "iu":
                raise DataError(f"{where(number)} has categories, but holds {element.dtype} instead of their codes.")
        super().__init__([Element.of(np.dtype(np.int64))], asked, where)
        lists = [getattr(parts.codings.get(source), "names", ()) for source in range(len(parts.rows))]
        try:
            self.categories = sorted({name for names in lists for name in names})
        except TypeError:
            raise DataError(f"The categories of {parts.key!r} are text in some files, and numbers in others.") from None
        code, shared = {name: k for k, name in enumerate(self.categories)}, dict.fromkeys(lists, 0)
        table: list[int] = []
        for names in shared:
            shared[names] = len(table) + 1
            table += [-1, *map(code.__getitem__, names)]
        self._table, self._parts = np.array(table, np.int64), parts
        self._starts, self._counts = np.array([(shared[names], len(names)) for names in lists], np.int64).T

    def is_copy(self, element: Element) -> bool:
        return False

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        each, codes = (-1, *[1] * (raw.ndim - 1)), raw.astype(np.int64)
        wrong = (codes < -1) | (codes >= self._counts[sources].reshape(each))
        if wrong.any():
            where = self._parts.where(sources[np.nonzero(wrong)[0][0]])
            raise DataError(f"{where} has the code {raw[wrong][0]}, for which it lists no category. Write it again.")
        self._assign(self._table[codes + self._starts[sources].reshape(each)], out)


def conversion_for(elements: Sequence[Element], column: Column, where: Where) -> Conversion:
    """Return the conversion that a column's `dtype` and `fields` ask for."""
    if column.dtype is bytes:
        return ToBytes(elements, where)
    if column.fields is not None:
        return Members(elements, as_dtype(column.dtype), where, column.fields)
    return Conversion(elements, as_dtype(column.dtype), where)


def conversion_of(parts: Parts, column: Column) -> Conversion:
    """Return the conversion for a column of datasets, which may also be decoded."""
    layouts = parts.used_layouts()
    elements, where = [layout.element for layout in layouts], functools.partial(parts.where_with, layouts)
    if not (column.decode and parts.codings):
        return conversion_for(elements, column, where)
    kinds, asked = set(map(type, parts.codings.values())), as_dtype(column.dtype)
    if Characters in kinds:
        has_own_axis = column.whole or all(
            one.axis < len(one.row_shape) for one in layouts if one.element.dtype == "S1"
        )
        return Joining(parts, elements, asked, where) if has_own_axis else Conversion(elements, asked, where)
    if Missing in kinds and Categories not in kinds:
        if column.whole or column.offsets is not None or column.select is not None or len(kinds) > 1:
            raise DataError(f"{where(0)} is a nullable column, which is decoded only as plain rows, and not packed.")
        return Widening(elements, asked, where)
    return (Recoding if Categories in kinds else Unpacking)(parts, elements, asked, where)
