"""The contents of files as arrays of numbers and values for JSON, and back.

Only the types named here are ever made.
"""

import json
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.codings import (
    Categories,
    Missing,
    Packing,
    Positions,
    TextCoding,
    TimeUnits,
)
from torchdata_ext.hdf5.scan.contents import ScannedColumn, ScannedFiles, ScanNotes
from torchdata_ext.hdf5.scan.descriptions import Description, Dimension, Period
from torchdata_ext.hdf5.scan.layout import Element, Layout
from torchdata_ext.hdf5.scan.sources import PackedSources
from torchdata_ext.storage.indexing import Unstorable
from torchdata_ext.storage.local import Stamp

_CODINGS = Packing, TimeUnits, Categories, TextCoding, Missing, Positions
_RECORDS: dict[str, Any] = {
    one.__name__: one for one in (Layout, Element, Description, Dimension, Period, *_CODINGS)
}
_TYPES = {one.__name__: one for one in (str, bytes, h5py.Reference, h5py.RegionReference)}
"""The classes that h5py's notes on a dtype may name."""


def to_plain(value: Any) -> Any:
    """Return a value as itself if JSON keeps it exactly, and otherwise as a list that begins with
    its kind.
    """
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is tuple or _RECORDS.get(kind.__name__) is kind:
        return [kind.__name__, *map(to_plain, value)]
    if kind is dict:
        return ["dict", *map(to_plain, value.items())]
    if isinstance(value, type) and value in _TYPES.values():
        return ["type", value.__name__]
    if isinstance(value, np.dtype):
        return [
            "dtype",
            to_plain(_described(value)),
            to_plain(dict(value.metadata) if value.metadata else None),
        ]
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return [
            "array" if kind is np.ndarray else "scalar",
            *map(to_plain, (array.dtype, array.shape, _data(array))),
        ]
    raise Unstorable(kind)


def _described(dtype: np.dtype[Any]) -> Any:
    """Return what `np.dtype` makes this type from."""
    if dtype.names is None:
        return dtype.subdtype or dtype.str
    offsets = tuple(dtype.fields[name][1] for name in dtype.names)  # type: ignore[index]
    formats = tuple(dtype[name] for name in dtype.names)
    return {
        "names": dtype.names,
        "formats": formats,
        "offsets": offsets,
        "itemsize": dtype.itemsize,
    }


def _data(array: Array) -> Any:
    if not array.dtype.hasobject:
        return array.tobytes()
    return (
        tuple(array[name] for name in array.dtype.names) if array.dtype.names else tuple(array.flat)
    )


def from_plain(value: Any) -> Any:
    if type(value) is not list:
        return value
    kind, items = value[0], tuple(map(from_plain, value[1:]))
    match kind:
        case "tuple":
            return items
        case "bytes":
            return bytes.fromhex(items[0])
        case "dict":
            return dict(items)
        case "type":
            return _TYPES[items[0]]
        case "dtype":
            return np.dtype(items[0]) if items[1] is None else np.dtype(items[0], metadata=items[1])
        case "array":
            return _array(*items)
        case "scalar":
            return _array(*items)[()]
    return _RECORDS[kind](*items)


def _array(dtype: np.dtype[Any], shape: tuple[int, ...], data: Any) -> Array:
    if not dtype.hasobject:
        return np.frombuffer(data, dtype).reshape(shape)
    out = np.empty(shape, dtype)
    for place, item in zip(dtype.names or np.ndindex(shape), data, strict=True):
        out[place] = item
    return out


class _Writer:
    """A writer collects arrays, and stands for each by its name."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}

    def array(self, values: Any) -> str:
        name = str(len(self.arrays))
        self.arrays[name] = values if isinstance(values, np.ndarray) else np.array(values, int)
        return name

    def repeating(self, values: Sequence[Any]) -> Any:
        """Store a value for each source as the few distinct ones, and an array of their numbers."""
        known: dict[str, int] = {}
        by_id: dict[int, int] = {}
        for value in values:
            if id(value) not in by_id:
                by_id[id(value)] = known.setdefault(json.dumps(to_plain(value)), len(known))
        return list(known), self.array([by_id[id(value)] for value in values])

    def by_source(self, values: dict[int, Any]) -> Any:
        return self.array(list(values)), self.repeating(list(values.values()))

    def column(self, column: ScannedColumn) -> Any:
        return [
            column.key,
            list(map(to_plain, column.layouts)),
            self.array(column.entries),
            [self.array(list(column.linked)), list(column.linked.values())],
            self.repeating(column.shapes),
            self.repeating(column.widths),
            self.by_source(column.codings),
            self.by_source(column.descriptions),
            {role: self.column(other) for role, other in column.others.items()},
        ]


def encoded(contents: ScannedFiles) -> tuple[Any, dict[str, Array]]:
    writer, sources = _Writer(), contents.sources
    meta = [
        contents.stamps,
        [sources.paths, sources.firsts, writer.array(sources.text), writer.array(sources.bounds)],
        writer.array(contents.lengths),
        list(map(writer.column, contents.columns)),
        list(map(writer.repeating, contents.attributes)),
        contents.notes,
    ]
    return meta, writer.arrays


def decoded(meta: Any, arrays: dict[str, Array]) -> ScannedFiles:
    def repeated(known: list[str], numbers: str) -> list[Any]:
        values = np.fromiter((from_plain(json.loads(text)) for text in known), object, len(known))
        return values[arrays[numbers]].tolist()

    def by_source(sources: str, values: Any) -> dict[int, Any]:
        return dict(zip(arrays[sources].tolist(), repeated(*values), strict=True))

    def column(stored: Any) -> ScannedColumn:
        key, layouts, entries, linked, shapes, widths, codings, descriptions, others = stored
        return ScannedColumn(
            key,
            list(map(from_plain, layouts)),
            arrays[entries],
            dict(zip(arrays[linked[0]].tolist(), linked[1], strict=True)),
            repeated(*shapes),
            repeated(*widths),
            by_source(*codings),
            by_source(*descriptions),
            {role: column(other) for role, other in others.items()},
        )

    stamps, (paths, firsts, text, bounds), lengths, columns, attributes, notes = meta
    return ScannedFiles(
        [Stamp(*fields) for fields in stamps],
        PackedSources(paths, firsts, arrays[text], arrays[bounds]),
        arrays[lengths],
        list(map(column, columns)),
        [repeated(*values) for values in attributes],
        list(map(ScanNotes._make, notes)),
    )
