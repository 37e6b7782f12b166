"""One column over all sources: its common type, and a reader for each layout in it."""

from typing import Any

import h5py
import numpy as np

from torchdata_ext.core import fetch
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.memory import Array
from torchdata_ext.hdf5 import values
from torchdata_ext.hdf5.compressed import CompressedReader
from torchdata_ext.hdf5.general import GeneralReader
from torchdata_ext.hdf5.layout import Layout
from torchdata_ext.hdf5.parts import Parts, Reader
from torchdata_ext.hdf5.plain import ContiguousReader, PlainChunkReader
from torchdata_ext.hdf5.storage import distinct


class Table:
    def __init__(self, parts: Parts, cache_bytes: int) -> None:
        parts.freeze()
        self.parts = parts
        layouts = list(parts.layouts)
        # Empty files often have placeholder types and shapes.
        used = set(parts.layout[parts.rows > 0].tolist()) or {0}
        self.layouts = [layouts[number] for number in sorted(used)]
        self.row_shape = self.layouts[0].row_shape
        self.dtype = self._common_dtype()
        cached = sum(bool(layout.filters and not layout.declined) for layout in self.layouts)
        self.readers = {parts.layouts[one]: _reader(parts, one, cache_bytes // max(cached, 1)) for one in self.layouts}

    def _where(self, layout: Layout) -> str:
        return "{1!r} in {0}".format(*self.parts.place(self.parts.sources_with(layout)[0]))

    def _common_dtype(self) -> np.dtype[Any]:
        first = self.layouts[0]
        for layout in self.layouts:
            if not values.has_tensor_form(layout.element.dtype):
                raise DataError(f"{self._where(layout)} holds {layout.element.dtype}, which has no tensor form.")
            if layout.row_shape != first.row_shape:
                raise DataError(
                    f"{self._where(first)} has rows of shape {first.row_shape}, but {self._where(layout)} has "
                    f"{layout.row_shape}."
                )
            if _common([first, layout]) is None:
                raise DataError(
                    f"{self._where(first)} holds {first.element.dtype}, but {self._where(layout)} holds "
                    f"{layout.element.dtype}, and no type has every value of both."
                )
        common = _common(self.layouts)
        if common is None:
            raise DataError(f"No type has every value of {self._where(first)} and of the other files.")
        return common

    def read(self, sources: Array, rows: Array) -> Array:
        shape = (len(rows), *self.row_shape)
        out = fetch.empty(shape, self.dtype) if self.dtype.kind in "biufc" else np.empty(shape, self.dtype)
        if not out.size:
            return out
        touched = distinct(self.parts.file[sources])
        self.parts.storage.check(touched)
        if len(self.readers) == 1:
            _read(next(iter(self.readers.values())), sources, rows, touched, out)
            return out
        layouts = self.parts.layout[sources]
        for number in distinct(layouts):
            chosen = np.flatnonzero(layouts == number)
            some = np.empty((len(chosen), *self.row_shape), self.dtype)
            _read(self.readers[number], sources[chosen], rows[chosen], touched, some)
            out[chosen] = some
        return out


def _read(reader: Reader, sources: Array, rows: Array, touched: list[int], out: Array) -> None:
    stored = reader.layout.element.dtype
    if stored == out.dtype or reader.layout.declined:
        reader.read(sources, rows, touched, out)
    else:
        raw = np.empty(out.shape, stored)
        reader.read(sources, rows, touched, raw)
        out[...] = raw


def _reader(parts: Parts, layout: Layout, cache_bytes: int) -> Reader:
    if layout.declined:
        return GeneralReader(parts, layout)
    if layout.chunks is None:
        return ContiguousReader(parts, layout)
    return CompressedReader(parts, layout, cache_bytes) if layout.filters else PlainChunkReader(parts, layout)


def _common(layouts: list[Layout]) -> np.dtype[Any] | None:
    first = layouts[0].element
    if any(layout.element.kind != first.kind for layout in layouts):
        return None
    if first.kind == "number":
        return values.common_number([layout.element.dtype for layout in layouts])
    if first.kind == "text":
        return h5py.string_dtype()
    same = all((layout.element.dtype, layout.element.ragged) == (first.dtype, first.ragged) for layout in layouts)
    return first.dtype if same else None
