"""Choosing a column's conversion, from its options and from the codings of its sources."""

import functools
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError, Mismatch
from torchdata_ext.hdf5.column import Column, as_dtype
from torchdata_ext.hdf5.convert.categories import Lookup, Recoding
from torchdata_ext.hdf5.convert.cf import Unpacking
from torchdata_ext.hdf5.convert.conversion import Conversion, ConversionRequest, Members, ToBytes
from torchdata_ext.hdf5.scan.codings import Categories, Missing, Packing, Positions, TextCoding
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Element


class ToStrings(Conversion):
    """This conversion makes strings of netCDF's text, and None of its fills.

    The last stored axis may count characters.
    """

    def __init__(self, request: ConversionRequest, index: ColumnIndex, joins: bool) -> None:
        super().__init__(request)
        codings = index.codings.items()
        self._texts = {source: one for source, one in codings if isinstance(one, TextCoding)}
        self._joins, self.keeps_shape = joins, not joins
        self.gives_none = any(text.fills for text in self._texts.values())
        for source, text in self._texts.items():
            try:
                b" ".decode(text.encoding, "ignore")
            except LookupError:
                raise DataError(
                    f"{index.where(source)} has the unknown encoding {text.encoding!r}. Read it "
                    "with decode=False."
                ) from None

    def joins(self, element: Element) -> bool:
        return self._joins and element.dtype == "S1"

    def shape(self, stored: tuple[int, ...], element: Element) -> tuple[int, ...]:
        return stored[:-1] if self.joins(element) else stored

    def is_copy(self, element: Element) -> bool:
        return False

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        if raw.shape != out.shape:
            raw = _joined(raw)
        for position, source in enumerate(sources.tolist()):
            encoding, _, fills = self._texts.get(source, TextCoding("utf-8", False, ()))
            texts: list[Any] = []
            for text in raw[position, ...].ravel().tolist():
                if isinstance(text, bytes):
                    text = text.decode(encoding, "surrogateescape")
                texts.append(None if text in fills else text)
            out[position, ...] = np.array(texts, object).reshape(out.shape[1:])


def _joined(characters: Array) -> Array:
    """Return one string for the characters along each last axis."""
    width = characters.shape[-1]
    if not width:
        return np.zeros(characters.shape[:-1], "S1")
    return np.ascontiguousarray(characters).view(f"S{width}")


class Widening(Conversion):
    """This conversion gives a nullable column a type that can say that a value is missing.

    Its reader then does so.
    """

    def __init__(self, request: ConversionRequest) -> None:
        if request.asked is None and all(one.kind == "number" for one in request.elements):
            floats = np.result_type(np.float32, *(one.dtype for one in request.elements))
            request = request._replace(asked=floats)
        super().__init__(request)
        self.gives_none = self.dtype.hasobject

    def is_copy(self, element: Element) -> bool:
        return False


def conversion_for(request: ConversionRequest, column: Column) -> Conversion:
    """Return the conversion that a column's options ask for, of values that are what is stored."""
    if column.dtype is bytes:
        return ToBytes(request)
    if column.fields is not None:
        return Members(request, column.fields)
    if column.categories is not None:
        return Lookup(request, Conversion(request._replace(asked=None)), column.categories)
    return Conversion(request)


def conversion_of(index: ColumnIndex, column: Column) -> Conversion:
    """Return the conversion for a column of datasets, which may be coded."""
    layouts = index.used_layouts()
    asked = None if column.dtype is bytes else as_dtype(column.dtype)
    elements = [one.element for one in layouts]
    where = functools.partial(index.where_with, layouts)
    request = ConversionRequest(elements, asked, where, index.where)
    kinds = {type(coding): source for source, coding in index.codings.items() if index.rows[source]}
    if Categories in kinds:
        return Recoding(request, index, column.categories)
    if len(kinds) > 1 or Positions in kinds:
        one, other = _unlike_sources(index)
        raise Mismatch(
            f"{index.where(one)} and {index.where(other)} code their values in different ways. "
            "Write them alike, or open them as separate datasets."
        )
    if not kinds:
        return conversion_for(request, column)
    (kind,) = kinds
    if column.categories is not None:
        inner = _decoding(request._replace(asked=None), index, column, kind)
        return Lookup(request, inner, column.categories)
    return _decoding(request, index, column, kind)


def _decoding(
    request: ConversionRequest, index: ColumnIndex, column: Column, kind: type
) -> Conversion:
    if kind is Packing:
        return Unpacking(request, index)
    if kind is Missing:
        return Widening(request)
    texts = [coding for coding in index.codings.values() if isinstance(coding, TextCoding)]
    has_characters = any(text.is_characters for text in texts)
    arrays = [layout for layout in index.used_layouts() if layout.element.dtype == "S1"]
    has_own_axis = column.whole or all(layout.axis < len(layout.row_shape) for layout in arrays)
    return ToStrings(request, index, has_characters and has_own_axis)


def _unlike_sources(index: ColumnIndex) -> tuple[int, int]:
    first, *others = np.flatnonzero(index.rows).tolist()
    kind = type(index.codings.get(first))
    return first, next(source for source in others if type(index.codings.get(source)) is not kind)
