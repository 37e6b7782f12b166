"""Carrying values from one HDF5 file to another.

Numbers and records go as their stored bytes, so that no type is converted. Values of variable
length go as Python objects, and references are made anew, since they are addresses in their file.
"""

from typing import Any

import h5py
import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.opening import H5PY_ERRORS


class CannotCopy(Exception):
    """h5py can't read and write this type without changing its values."""


def address_of(node: Any) -> int:
    """Return where an object lies in its file, which is the same under each of its names."""
    return h5py.h5o.get_info(node).addr


def _parts(stored: h5py.h5t.TypeID) -> list[h5py.h5t.TypeID]:
    """Return a type and all the types inside it."""
    inner = []
    if isinstance(stored, h5py.h5t.TypeCompoundID):
        inner = [stored.get_member_type(k) for k in range(stored.get_nmembers())]
    elif isinstance(stored, h5py.h5t.TypeArrayID | h5py.h5t.TypeVlenID):
        inner = [stored.get_super()]
    return [stored, *(part for one in inner for part in _parts(one))]


def holds_references(stored: h5py.h5t.TypeID) -> bool:
    return any(isinstance(part, h5py.h5t.TypeReferenceID) for part in _parts(stored))


def holds_objects(stored: h5py.h5t.TypeID) -> bool:
    """Return whether a type's bytes point elsewhere in the file."""
    for part in _parts(stored):
        if isinstance(part, h5py.h5t.TypeReferenceID | h5py.h5t.TypeVlenID):
            return True
        if isinstance(part, h5py.h5t.TypeStringID) and part.is_variable_str():
            return True
    return False


def memory_form(stored: h5py.h5t.TypeID) -> tuple[np.dtype[Any], h5py.h5t.TypeID]:
    """Return the dtype of a buffer for a type's values, and HDF5's type for that buffer."""
    if not holds_objects(stored):
        return np.dtype(f"V{stored.get_size()}"), stored.copy()
    try:
        dtype = stored.dtype
    except H5PY_ERRORS as error:
        raise CannotCopy(f"h5py lacks its type ({error})") from None
    for part in _parts(stored):
        if not isinstance(part, h5py.h5t.TypeVlenID):
            continue
        if not part.get_super().dtype.isnative:
            raise CannotCopy("h5py swaps the bytes of big-endian values of variable length")
        if any(map(_is_terminated_string, _parts(part))):
            raise CannotCopy("h5py cuts the strings of fixed length in values of variable length")
    return dtype, _memory_type(stored, dtype)


def _is_terminated_string(stored: h5py.h5t.TypeID) -> bool:
    """Return whether this is a string that loses its last byte if it is written from NumPy's."""
    if not isinstance(stored, h5py.h5t.TypeStringID) or stored.is_variable_str():
        return False
    return stored.get_strpad() == h5py.h5t.STR_NULLTERM


def _memory_type(stored: h5py.h5t.TypeID, dtype: np.dtype[Any]) -> h5py.h5t.TypeID:
    """Return HDF5's type for a dtype, in which each part that is no object stays as stored."""
    if not holds_objects(stored):
        return stored.copy()
    if isinstance(stored, h5py.h5t.TypeArrayID):
        return h5py.h5t.array_create(
            _memory_type(stored.get_super(), dtype.base), stored.get_array_dims()
        )
    if dtype.fields is None:
        return h5py.h5t.py_create(dtype)
    record = h5py.h5t.create(h5py.h5t.COMPOUND, dtype.itemsize)
    for k, (member, offset, *_) in enumerate(dtype.fields.values()):
        member_type = _memory_type(stored.get_member_type(k), member)
        record.insert(stored.get_member_name(k), offset, member_type)
    return record


class References:
    """This turns the references of a file into those of its copy.

    Attributes:
        names: The path of each object, by its address in the source.
        broken: How many references led to no object. Their copies are null.
    """

    def __init__(self, source: h5py.h5f.FileID, copy: h5py.h5f.FileID) -> None:
        self._source, self._copy = source, copy
        self.names: dict[int, bytes] = {}
        self.broken = 0

    def translate(self, values: Array) -> None:
        """Replace each reference in an array, however deep it lies."""
        if not values.dtype.hasobject:
            return
        if values.dtype.names:
            for name in values.dtype.names:
                self.translate(values[name])
            return
        for index, value in np.ndenumerate(values):
            if isinstance(value, np.ndarray):
                self.translate(value)
            elif isinstance(value, h5py.Reference) and value:
                values[index] = self._translated(value)

    def _translated(self, reference: h5py.Reference) -> h5py.Reference:
        try:
            name = self.names[address_of(h5py.h5r.dereference(reference, self._source))]
        except H5PY_ERRORS:
            self.broken += 1
            return type(reference)()
        if isinstance(reference, h5py.RegionReference):
            region = h5py.h5r.get_region(reference, self._source)
            return h5py.h5r.create(self._copy, name, h5py.h5r.DATASET_REGION, region)
        return h5py.h5r.create(self._copy, name, h5py.h5r.OBJECT)
