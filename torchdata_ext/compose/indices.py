"""Checking the indices that users give, and turning them into arrays."""

import struct
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


def as_array(indices: Any) -> Array:
    """Return the indices as an array, unchecked."""
    if type(indices) is list:
        array = np.empty(len(indices), _INT64)
        try:  # This is several times as fast as asarray. It refuses floats and huge numbers.
            struct.pack_into(f"{len(indices)}q", array.data, 0, *indices)
        except (struct.error, TypeError):
            return np.asarray(indices)
        return array
    return np.asarray(indices)


def checked_indices(indices: Any, length: int) -> Array:
    """Return the indices as int64 in `range(length)`. Negative ones count from the end."""
    array = indices if type(indices) is np.ndarray else as_array(indices)
    if array.dtype == _INT64 and array.size:
        unsigned = array.view(_UINT64)
        # On a batch, max() takes several times as long.
        if unsigned.item(unsigned.argmax()) < length:
            return array
    if array.size == 0:
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"Indices must be integers, not {array.dtype.name}.")
    low, high = int(array.min()), int(array.max())
    if low < -length or high >= length:
        bad = high if high >= length else low
        raise IndexError(f"Index {bad} is out of range for {length} samples.")
    array = array.astype(np.int64, copy=False)
    return np.where(array < 0, array + length, array) if low < 0 else array


def row_numbers(index: Any, length: int) -> Array:
    """Return the rows that a slice, a mask, a number or an array of numbers picks."""
    if isinstance(index, slice):
        return np.arange(*index.indices(length))
    index = np.asarray(index)
    if index.dtype != bool:
        return checked_indices(index, length)
    if index.shape != (length,):
        raise IndexError(f"A mask of shape {index.shape} doesn't fit {length} samples.")
    return np.flatnonzero(index)


def flat(indices: Array) -> Array:
    """Return the indices, which must have one axis."""
    if indices.ndim != 1:
        raise IndexError(f"Indices must be a flat list, but these have the shape {indices.shape}.")
    return indices


def by_part(indices: Array, ends: Any) -> list[tuple[int, Array, Array]]:
    """Share checked indices among parts that lie end to end.

    Each part that gets any has an entry: its number, the positions in `indices` that are its own,
    and their rows in it.
    """
    if len(ends) == 2:  # The usual sum needs no sorting.
        second = indices >= ends[0]
        low, high = (~second).nonzero()[0], second.nonzero()[0]
        shares = (0, low, indices[low]), (1, high, indices[high] - ends[0])
        return [share for share in shares if len(share[1])]
    if not len(indices):
        return []
    parts = np.searchsorted(ends, indices, "right")
    order = parts.argsort(kind="stable")
    parts, rows = parts[order], indices[order]
    changes = ((parts[1:] != parts[:-1]).nonzero()[0] + 1).tolist()
    starts, stops = [0, *changes], [*changes, len(parts)]
    found = []
    for part, start, stop in zip(parts[starts].tolist(), starts, stops, strict=True):
        own = rows[start:stop]
        if part:
            own = own - ends[part - 1]
        found.append((part, order[start:stop], own))
    return found
