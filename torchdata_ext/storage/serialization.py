"""Index tables and the values in them as arrays of numbers and data for JSON, and back.

Unlike unpickling, decoding makes only the types that are named here or by the caller.
"""

import json
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.storage.table import IndexTable, Interned, Strings

_EXACT_IN_JSON = frozenset((type(None), bool, int, float, str))


class Unstorable(Exception):
    """This error says that an index holds a value which has no plain form."""


class Serializer:
    """A serializer stores a value as itself, or as a list that begins with the value's kind.

    Args:
        records: The named tuples that may occur.
        classes: The classes that may occur as values, as they do in h5py's notes on a dtype.
    """

    def __init__(self, records: tuple[type, ...] = (), classes: tuple[type, ...] = ()) -> None:
        self._records = {one.__name__: one for one in records}
        self._classes = {one.__name__: one for one in classes}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _EXACT_IN_JSON:
            return value
        name, items = self._parts(value)
        return [name, *map(self.encode, items)]

    def _parts(self, value: Any) -> tuple[str, Any]:
        """Return the name of a value's kind, and the items that it is made from."""
        kind = type(value)
        if kind is tuple or kind is list:
            return kind.__name__, value
        if kind is dict:
            return "dict", value.items()
        if kind is bytes:
            return "bytes", [value.hex()]
        for base in kind.__mro__:
            if self._records.get(base.__name__) is base:
                return base.__name__, value
        if isinstance(value, type) and value in self._classes.values():
            return "class", [value.__name__]
        if isinstance(value, np.dtype):
            return "dtype", [_described(value), dict(value.metadata or {})]
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            name = "array" if kind is np.ndarray else "scalar"
            return name, [array.dtype, array.shape, _data(array)]
        raise Unstorable(kind)

    def decode(self, stored: Any) -> Any:
        if type(stored) is not list:
            return stored
        name = stored[0]
        items = [self.decode(item) if type(item) is list else item for item in stored[1:]]
        if name in self._records:
            return self._records[name](*items)
        match name:
            case "tuple":
                return tuple(items)
            case "list":
                return items
            case "dict":
                return dict(items)
            case "bytes":
                return bytes.fromhex(items[0])
            case "class":
                return self._classes[items[0]]
            case "dtype":
                if items[1]:
                    return np.dtype(items[0], metadata=items[1])
                return np.dtype(items[0])
            case "array":
                return _array(*items)
            case _:
                return _array(*items)[()]

    def save(self, table: IndexTable) -> tuple[Any, dict[str, Array]]:
        """Return a table as data for JSON, and the arrays that this names."""
        arrays: dict[str, Array] = {}

        def named(values: Array) -> str:
            name = str(len(arrays))
            arrays[name] = values
            return name

        def described(column: Any) -> Any:
            if isinstance(column, IndexTable):
                columns = {name: described(one) for name, one in column.columns.items()}
                return "table", column.length, columns
            if isinstance(column, Strings):
                return "strings", *map(named, column.arrays())
            if isinstance(column, Interned):
                encoded = Interned(list(map(self.encode, column.values)), column.codes)
                encoded = encoded.distinct(json.dumps)
                return "interned", encoded.values, named(encoded.codes)
            return "numbers", named(column)

        return described(table), arrays

    def load(self, described: Any, arrays: dict[str, Array]) -> Any:
        """Return the table that `save` described. Its arrays are not copied."""
        match described:
            case "table", length, columns:
                loaded = {name: self.load(one, arrays) for name, one in columns.items()}
                return IndexTable(length, loaded)
            case "strings", data, ends:
                return Strings(arrays[data], arrays[ends])
            case "interned", values, codes:
                return Interned(list(map(self.decode, values)), arrays[codes])
            case _:
                return arrays[described[1]]


def _described(dtype: np.dtype[Any]) -> Any:
    """Return what `np.dtype` makes this type from."""
    if dtype.names is None or dtype.fields is None:
        return dtype.subdtype or dtype.str
    return {
        "names": dtype.names,
        "formats": tuple(dtype[name] for name in dtype.names),
        "offsets": tuple(dtype.fields[name][1] for name in dtype.names),
        "itemsize": dtype.itemsize,
    }


def _data(array: Array) -> Any:
    """Return an array's bytes, or if it holds objects, its fields or items."""
    if not array.dtype.hasobject:
        return array.tobytes()
    if array.dtype.names:
        return tuple(array[name] for name in array.dtype.names)
    return tuple(array.flat)


def _array(dtype: np.dtype[Any], shape: tuple[int, ...], data: Any) -> Array:
    if not dtype.hasobject:
        return np.frombuffer(data, dtype).reshape(shape)
    out = np.empty(shape, dtype)
    for place, item in zip(dtype.names or np.ndindex(shape), data, strict=True):
        out[place] = item
    return out
