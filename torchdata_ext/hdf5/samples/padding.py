"""Patches that reach beyond their source on the axes after the first."""

from typing import Any

import numpy as np

from torchdata_ext.compose.regions import Pick, as_places
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.samples import values
from torchdata_ext.hdf5.samples.dense import DenseField
from torchdata_ext.hdf5.samples.rows import Setting


class PaddedField(DenseField):
    """This field reads what a source has of each patch, and fills in the rest. Its base pads the first axis."""

    def __init__(self, parts: Parts, column: Column, setting: Setting) -> None:
        super().__init__(parts, column, setting)
        self._extents = self.extents()

    def mask(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        mask = super().mask(sources, rows, corners)
        for axis, window in enumerate(self.patch):
            assert corners is not None
            places = corners[:, axis, None] + as_places(window)
            inside = (places >= 0) & (places < self._extents[sources, axis, None])
            mask = mask[..., None] & inside.reshape(len(rows), *[1] * (axis + 1), len(window))
        return mask

    def _gather(
        self, sources: Array, rows: Array, window: Pick | None, corners: Array | None, inner: list[Pick | None]
    ) -> values.Rows:
        wanted = [as_places(pick) for pick in inner[: len(self.patch)] if pick is not None]
        if corners is None or not all(map(len, wanted)):
            return super()._gather(sources, rows, window, corners, inner)
        corners = corners[:, : len(wanted)]
        # How far each patch sticks out at both ends of each axis. Those for which this is alike are read together.
        before = np.maximum(0, -(corners + [places[0] for places in wanted]))
        after = np.maximum(0, corners + [places[-1] for places in wanted] - (self._extents[sources] - 1))
        if not (before.any() or after.any()):
            return super()._gather(sources, rows, window, corners, inner)
        kinds = np.unique(np.hstack([before, after]), axis=0, return_inverse=True)[1].ravel()
        found: Any = [None] * len(rows) if self.ragged else None
        for kind in range(kinds.max() + 1):
            chosen = np.flatnonzero(kinds == kind)
            if self.ragged:
                for position in chosen.tolist():
                    one = [position]
                    found[position] = self._alike(sources[one], rows[one], window, corners[one], inner, wanted)[0]
                continue
            some = self._alike(sources[chosen], rows[chosen], window, corners[chosen], inner, wanted)
            if found is None:
                found = values.new_batch((len(rows), *some.shape[1:]), self.dtype)
            found[chosen] = some
        return found

    def _alike(
        self,
        sources: Array,
        rows: Array,
        window: Pick | None,
        corners: Array,
        inner: list[Pick | None],
        wanted: list[Array],
    ) -> Array:
        """Read patches that all stick out by as much as the first does."""
        lows, highs = -corners[0], self._extents[sources[0]] - 1 - corners[0]
        nearest = [np.clip(places, low, high) for places, low, high in zip(wanted, lows, highs, strict=True)]
        stored = [np.unique(places) for places in nearest]
        picks = [*map(_as_pick, stored), *inner[len(wanted) :]]
        found = np.asarray(super()._gather(sources, rows, window, corners, picks))
        first_axis = 1 if window is None else 2
        for axis, (places, near, read) in enumerate(zip(wanted, nearest, stored, strict=True), first_axis):
            if (outside := places != near).any():
                found = found.take(read.searchsorted(near), axis)
                if self.pad != "edge":
                    found[(*[slice(None)] * axis, outside)] = self.pad
        return found


def _as_pick(places: Array) -> Pick:
    """Return evenly spaced places as a range, which is read in one piece."""
    step = int(places[1] - places[0]) if len(places) > 1 else 1
    return range(int(places[0]), int(places[-1]) + 1, step) if (np.diff(places) == step).all() else places
