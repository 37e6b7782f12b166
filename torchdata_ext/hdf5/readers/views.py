"""The axes of a row as `select` leaves them, and which of those a patch runs over."""

from collections.abc import Sequence
from typing import Any

from torchdata_ext.compose.regions import Cut, Pick, Picks, cut_of, narrowed
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, patch_axes
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.stores.base import origins_at

InnerPicks = Sequence[Pick | None]
"""What to read of each leading axis of a view, with None for all of it."""


class RowView:
    """A view is a row of one stored shape as `select` leaves it.

    Patches and `column()` narrow it further.
    """

    def __init__(self, select: Any, row_shape: tuple[int, ...], where: str) -> None:
        self._cut: Cut | None = None
        self.picks: Picks = tuple(map(range, row_shape))
        self.shape, self._lead = row_shape, 0
        self.along: tuple[int | None, ...] = tuple(range(len(row_shape)))
        """For each axis of the view that a rising slice made, the axis of a row that it is."""
        if select is not None:
            try:
                self._cut = cut = cut_of(select, row_shape)
                self.picks, self.shape = cut.picks, cut.shape
                self._lead, self.along = cut.axes()
            except (IndexError, TypeError, ValueError) as error:
                raise DataError(
                    f"select doesn't fit {where}, whose rows have the shape {row_shape}. {error}"
                ) from None
        self.only_reshapes = self._cut is None or self._cut.only_reshapes

    def narrowed(self, inner: InnerPicks) -> tuple[Picks, tuple[int, ...]]:
        """Return the stored picks and the shape of the view, with only `inner` of it."""
        picks, shape = list(self.picks), list(self.shape)
        for axis, (stored, pick) in enumerate(zip(self.along, inner, strict=False)):
            if stored is not None and pick is not None:
                picks[stored], shape[axis] = narrowed(picks[stored], pick), len(pick)
        return tuple(picks), tuple(shape)

    def stored_axis(self, axis: int) -> tuple[int, range]:
        """Return the dataset's axis that an axis of a patch runs along, and its places there."""
        stored = self.along[axis]
        assert stored is not None
        places = self.picks[stored]
        assert isinstance(places, range)
        return stored + 1, places

    def axes_before(self, stored: int) -> int:
        """Return how many of the view's axes are made of those of a row before this one."""
        return stored if self._cut is None else self._cut.leading(stored).ndim

    def origins(self, rows: Array, corners: Array | None, axes: Sequence[int]) -> Array:
        """Return where the picks count from, for patches at these corners on these axes."""
        origins = origins_at(rows, 1 + len(self.picks))
        if corners is not None:
            for number, axis in enumerate(axes):
                stored, places = self.stored_axis(axis)
                along = corners[:, number]
                origins[:, stored] = along if places.step == 1 else along * places.step
        return origins

    def finish(self, picked: Array) -> Array:
        """Make rows of this view from rows of its picks."""
        if self._cut is None:
            return picked
        return self._cut.finish_each(picked, self._lead)


def placed_window(
    column: Column, layout: Layout, view: RowView, where: str
) -> tuple[int, tuple[int, ...]]:
    """Return where the window of a column with a tuple as `axis` lies in this view.

    That is the number of the view's axes that come before the window's first, and the view's axis
    for each of its others.
    """
    assert isinstance(column.axis, tuple)
    ndim = 1 + len(layout.row_shape) - len(layout.element.shape)
    named = {axis % ndim for axis in column.axis if -ndim <= axis < ndim}
    if len(named) < len(column.axis):
        raise DataError(
            f"{where} has {ndim} axes, so axis={column.axis} doesn't fit it. Name a different one "
            "of them for each entry of the window."
        )
    stored = patch_axes(column, ndim) or ()
    if not all(axis in view.along for axis in stored):
        raise unsliced(column)
    return view.axes_before(layout.axis), tuple(map(view.along.index, stored))


def unsliced(column: Column) -> ValueError:
    """Make the error for a `select` that leaves a patch no axis to run over."""
    return ValueError(
        f"On the axes that patches run over, the select of {column.path!r} must be rising slices."
    )
