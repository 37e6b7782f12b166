"""Patches that stick out of their source on the axes after the first."""

from typing import Any

import numpy as np

from torchdata_ext.compose.regions import Pick, as_places
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.readers.base import RowOptions, RowRequest
from torchdata_ext.hdf5.readers.dense import DenseReader
from torchdata_ext.hdf5.readers.series import stand_ins
from torchdata_ext.hdf5.readers.views import InnerPicks
from torchdata_ext.hdf5.scan.column_index import ColumnIndex


class PaddedReader(DenseReader):
    """This reader reads what a source has of each patch, and fills in the rest.

    Its base pads the first axis.
    """

    def __init__(self, index: ColumnIndex, column: Column, row_options: RowOptions) -> None:
        super().__init__(index, column, row_options)
        self._extents = self.extents()

    def mask(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        mask = super().mask(sources, rows, corners)
        for axis, window in enumerate(self.patch):
            assert corners is not None
            places = corners[:, axis, None] + as_places(window)
            inside = (places >= 0) & (places < self._extents[sources, axis, None])
            mask = mask[..., None] & inside.reshape(len(rows), *[1] * (axis + 1), len(window))
        if not self.patch:
            return mask
        return np.ascontiguousarray(mask.transpose(0, *(1 + np.argsort(self.window_axes))))

    def _gather(self, request: RowRequest, inner: InnerPicks) -> values.ColumnValues:
        if request.corners is None:
            return super()._gather(request, inner)
        picks = [inner[axis] for axis in self.patch_axes]
        wanted = [as_places(pick) for pick in picks if pick is not None]
        if not all(map(len, wanted)):
            return super()._gather(request, inner)
        corners, count = request.corners[:, : len(wanted)], len(request.rows)
        # How far each patch sticks out at both ends of each axis.
        firsts = corners + [places[0] for places in wanted]
        lasts = corners + [places[-1] for places in wanted]
        before = np.maximum(0, -firsts)
        after = np.maximum(0, lasts - (self._extents[request.sources] - 1))
        if not (before.any() or after.any()):
            return super()._gather(request, inner)
        if self.ragged:
            return [self._read_alike(request.at([k]), inner, wanted)[0] for k in range(count)]
        traits = [before, after]
        if self.pad == "reflect":  # It may reach the other end, and turn again there.
            traits.append(self._extents[request.sources])
        kinds = _kinds(np.hstack(traits))
        found: Any = request.out
        for kind in range(kinds.max() + 1):
            chosen = np.flatnonzero(kinds == kind)
            some = self._read_alike(request.at(chosen), inner, wanted)
            if found is None:
                found = values.new_batch((count, *some.shape[1:]), self.dtype)
            found[chosen] = some
        return found

    def _read_alike(self, request: RowRequest, inner: InnerPicks, wanted: list[Array]) -> Array:
        """Read patches that all stick out by as much as the first does."""
        assert request.corners is not None
        corner, sizes = request.corners[0], self._extents[request.sources[0]]
        lead = 1 if request.window is None else 2
        picks, borders = list(inner), []
        for number, (axis, places) in enumerate(zip(self.patch_axes, wanted, strict=True)):
            real = stand_ins(places, -corner[number], sizes[number] - corner[number], self.pad)
            stored, positions = np.unique(real, return_inverse=True)
            picks[axis] = _as_pick(stored)
            outside = places != real
            if outside.any():
                borders.append((lead + axis, outside, positions))
        found = np.asarray(super()._gather(request, picks))
        for axis, outside, positions in borders:
            found = found.take(positions, axis)
            if self._pads_with_number:
                np.moveaxis(found, axis, 0)[outside] = self.pad
        return found


def _kinds(traits: Array) -> Array:
    """Number the different rows of a table. A patch that is read by rows repeats its own."""
    begins = np.append(True, (traits[1:] != traits[:-1]).any(axis=1))
    numbers = np.unique(traits[begins], axis=0, return_inverse=True)[1].ravel()
    return numbers[np.cumsum(begins) - 1]


def _as_pick(places: Array) -> Pick:
    """Return evenly spaced places as a range, which is read in one piece."""
    step = int(places[1] - places[0]) if len(places) > 1 else 1
    if (np.diff(places) == step).all():
        return range(int(places[0]), int(places[-1]) + 1, step)
    return places
