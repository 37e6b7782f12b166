"""Rows of an ordinary dataset, and the regions that `select`, patches and `column()` ask for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose.regions import (
    Cut,
    Pick,
    Picks,
    as_places,
    cut_of,
    lengths_of,
    narrowed,
    taken,
)
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.convert.decoding import conversion_of
from torchdata_ext.hdf5.readers.base import PlainRows, RowOptions, RowReader, RowRequest
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Element, Layout
from torchdata_ext.hdf5.stores.base import LayoutStore, origins_at
from torchdata_ext.hdf5.stores.column_stores import ColumnStores
from torchdata_ext.hdf5.stores.plain import PlainStore

# Up to this many bytes, asking the fetch context for memory costs more than it could save.
_OWN_MEMORY = 128 * 1024
_ONE_ROW = range(1)

_Inner = Sequence[Pick | None]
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

    def narrowed(self, inner: _Inner) -> tuple[Picks, tuple[int, ...]]:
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

    def origins(self, rows: Array, corners: Array | None, axes: int) -> Array:
        """Return where the picks count from, for patches at these corners on so many axes."""
        origins = origins_at(rows, 1 + len(self.picks))
        if corners is not None:
            for axis in range(axes):
                stored, places = self.stored_axis(axis)
                along = corners[:, axis]
                origins[:, stored] = along if places.step == 1 else along * places.step
        return origins

    def finish(self, picked: Array) -> Array:
        """Make rows of this view from rows of its picks."""
        if self._cut is None:
            return picked
        return self._cut.finish_each(picked, self._lead)


class _LayoutPlan(NamedTuple):
    """A plan holds what it takes to read one part of each row from the sources of one layout."""

    store: LayoutStore
    view: RowView
    element: Element
    region: Picks | None
    """The stored places to read, or None for the rows as the store gives them."""
    stored_shape: tuple[int, ...]
    """The shape of what is read of a row."""
    shape: tuple[int, ...]
    """The shape of the value that is made of that."""
    is_copy: bool
    """Whether the stored values need no converting."""
    in_place: bool
    """Whether they can be read into the batch itself."""


class DenseReader(RowReader):
    """This reader gives rows of an HDF5 dataset, or parts, windows or patches of them."""

    index: ColumnIndex
    _reads_windows = True

    def __init__(self, index: ColumnIndex, column: Column, row_options: RowOptions) -> None:
        super().__init__(column, row_options)
        self.index, self._own_lengths, self.ragged = index, index.rows, column.ragged
        self._conversion = conversion = conversion_of(index, column)
        self.categories, self.gives_none = conversion.categories, conversion.gives_none
        layouts = index.used_layouts()
        # Here and below, layouts go by their numbers in the index.
        self._elements = {index.layouts[layout]: layout.element for layout in layouts}
        self.views = self._views(layouts, column.select)
        self._first = next(iter(self.views))
        self._fit_patch(column)
        self._check_shapes()

        picks = {k: view.picks for k, view in self.views.items() if column.select is not None}
        self.stores = ColumnStores(index, row_options.cache_bytes, picks, banded=not self.patch)
        self.all_stores = [self.stores]
        self._plans = {number: self._plan(number, self.patch) for number in self.views}
        """The plans for whole samples."""
        first = self._plans[self._first]
        self._settle(column, conversion.dtype, first.shape)

        self._is_single = len(self.views) == 1 and not self.ragged
        self._as_stored = self._is_single and not picks and first.is_copy
        self._few = _OWN_MEMORY // max(1, self.sample_bytes)
        self.reads_parts = not self.ragged
        has_values = all(layout.row_bytes for layout in layouts)
        self.reads_runs = has_values and not (picks or self.window or self.ragged or self._aligned)

    def _views(self, layouts: list[Layout], select: Any) -> dict[int, RowView]:
        """Return a view for each layout. Those with one shape of row share it."""
        views, by_shape = {}, dict[tuple[int, ...], RowView]()
        for position, layout in enumerate(layouts):
            if layout.row_shape not in by_shape:
                stored = select
                if select is not None and self._conversion.joins(layout.element):
                    # It is meant for the strings, which have one axis less.
                    stored = (*np.index_exp[select], slice(None))
                where = self.index.where_with(layouts, position)
                by_shape[layout.row_shape] = RowView(stored, layout.row_shape, where)
            views[self.index.layouts[layout]] = by_shape[layout.row_shape]
        return views

    def _fit_patch(self, column: Column) -> None:
        """Keep as much of the dataset's window as this column has axes for."""
        shapes = [view.shape for view in self.views.values()]
        if any(map(self._conversion.joins, self._elements.values())):
            shapes = [self._value_shape(number, []) for number in self.views]
        axes = min(map(len, shapes))
        if len(self.patch) > axes and column.window is not None:
            raise ValueError(
                f"The window of {column.path!r} has {len(self.patch) + 1} axes, and its data "
                f"{axes + 1}."
            )
        self.patch = self.patch[:axes]
        if any(None in view.along[: len(self.patch)] for view in self.views.values()):
            raise ValueError(
                f"On the axes that patches run over, the select of {column.path!r} must be rising "
                "slices."
            )

    def _value_shape(self, number: int, inner: _Inner) -> tuple[int, ...]:
        return self._conversion.shape(self.views[number].narrowed(inner)[1], self._elements[number])

    def _plan(self, number: int, inner: _Inner) -> _LayoutPlan:
        view, element, conversion = self.views[number], self._elements[number], self._conversion
        picks, view_shape = view.narrowed(inner)
        is_copy = conversion.is_copy(element)
        return _LayoutPlan(
            store=self.stores.by_layout[number],
            view=view,
            element=element,
            region=picks if inner else None,
            stored_shape=lengths_of(picks),
            shape=conversion.shape(view_shape, element),
            is_copy=is_copy,
            in_place=view.only_reshapes and (is_copy or conversion.works_in_place(element)),
        )

    def _check_shapes(self) -> None:
        shape = self._value_shape(self._first, self.patch)
        layouts = list(self.index.layouts)
        for number in self.views:
            other = self._value_shape(number, self.patch)
            if other != shape and not self.ragged:
                here, there = (self.index.where_with(layouts, k) for k in (self._first, number))
                raise DataError(
                    f"{here} has rows of shape {shape}, but {there} has {other}. "
                    "If they differ on purpose, use Column(ragged=True)."
                )

    def extents(self) -> Array:
        """Return each source's size on the later axes of the patch. A source without rows has 0."""
        sizes = np.zeros((len(self.index.layouts), len(self.patch)), np.int64)
        for number, view in self.views.items():
            sizes[number] = view.shape[: len(self.patch)]
        return sizes[self.index.layout]

    def lengths(self, sources: Array, rows: Array) -> Array:
        lengths = np.zeros(len(self.index.layouts), np.int64)
        for number, plan in self._plans.items():
            lengths[number] = len(self.window) if self.window else (*plan.shape, 1)[0]
        return lengths[self.index.layout[sources]]

    def bytes_in_files(self) -> PlainRows | None:
        store, window = self.stores.by_layout[self._first], self.window or range(1)
        if self._aligned or self.pad is not None or window.step != 1 or self.patch or self._series:
            return None
        if not (self._as_stored and isinstance(store, PlainStore) and store.is_contiguous):
            return None
        return PlainRows(store.index, window.start, store.layout.row_bytes, store.total)

    def read_run(self, source: int, first: int, count: int) -> Array:
        plan = self._plans[self._first if self._is_single else self.index.layout.item(source)]
        allocate = np.empty if count <= self._few else values.new_batch
        out = raw = allocate((count, *self.shape), self.dtype)
        if not plan.in_place:
            raw = np.empty((count, *plan.stored_shape), plan.element.dtype)
        plan.store.read_run(source, first, raw)
        if not plan.is_copy:
            self._conversion.apply_to_run(raw, source, out)
        return out

    def _read(self, request: RowRequest) -> values.ColumnValues:
        patch = () if request.corners is None else self.patch
        if request.picks is None:
            return self._gather(request, patch)
        # A pick is read if it runs along a stored axis, and is otherwise taken from the values.
        inner: list[Pick | None] = list(patch)
        later: list[Pick | None] = []
        along = self.views[self._first].along
        for axis, pick in enumerate(request.picks):
            is_stored = axis < len(along) and along[axis] is not None
            later.append(None if is_stored else pick)
            if axis < len(patch):
                inner[axis] = narrowed(patch[axis], pick)
            else:
                inner.append(pick if is_stored else None)
        found = self._gather(request, inner)
        if isinstance(found, list):
            return found
        return taken(found, later, 1 if request.window is None else 2)

    def _gather(self, request: RowRequest, inner: _Inner) -> values.ColumnValues:
        """Read `inner` of each row's view, from the corners on, in sources of any layout."""
        count, dtype = len(request.rows), self._conversion.dtype
        span = () if request.window is None else (len(request.window),)
        shares = [] if self._is_single else list(self.stores.shares(request.sources))
        found: Any
        if self.ragged:
            found = [None] * count
        else:
            plan = self._plan_for(shares[0][0] if shares else self._first, inner)
            found = values.new_batch((count, *span, *plan.shape), dtype)
            if len(shares) <= 1:
                self._fill(plan, request, found)
                return found
        for number, positions in shares:
            plan, own = self._plan_for(number, inner), request.at(positions)
            # One sample for each layout is the usual case if each volume has its own size.
            if len(positions) == 1 and not self.ragged:
                self._fill(plan, own, found[positions[0] :][:1])
                continue
            some = np.empty((len(positions), *span, *plan.shape), dtype)
            self._fill(plan, own, some)
            if self.ragged:
                for k, position in enumerate(positions.tolist()):
                    found[position] = some[k, ...]
            else:
                found[positions] = some
        return found

    def _plan_for(self, number: int, inner: _Inner) -> _LayoutPlan:
        if inner is self.patch:
            return self._plans[number]
        return self._plan(number, inner)

    def _fill(self, plan: _LayoutPlan, request: RowRequest, out: Array) -> None:
        """Read the samples of one layout, and convert them unless they are stored as wanted."""
        if not out.size:
            return
        sources, rows, window, corners, _ = request
        span = _ONE_ROW if window is None else window
        shape = (len(rows), len(span), *plan.stored_shape)
        raw = out.reshape(shape) if plan.in_place else np.empty(shape, plan.element.dtype)
        if raw.size and plan.region is not None:
            origins = plan.view.origins(rows, corners, len(self.patch))
            plan.store.read_region(sources, origins, (span, *plan.region), raw)
        elif raw.size:
            _read_rows(plan.store, sources, rows, window, raw)
        if plan.in_place and plan.is_copy:
            return
        each = len(rows) * len(span)
        target = out if window is None else out.reshape(each, *out.shape[2:])
        raw = target if plan.in_place else plan.view.finish(raw.reshape(each, *plan.stored_shape))
        self._conversion.apply(raw, np.repeat(sources, len(span)), target)


def _read_rows(
    store: LayoutStore, sources: Array, rows: Array, window: Pick | None, out: Array
) -> None:
    """Fill `out`, which has an axis for the window even if there is none."""
    if window is None:
        store.read_rows(sources, rows, out[:, 0])
    elif isinstance(window, range) and window.step == 1:
        store.read_windows(sources, rows + window.start, out)
    else:
        sources = np.repeat(sources, len(window))
        rows = (rows[:, None] + as_places(window)).ravel()
        store.read_rows(sources, rows, out.reshape(len(rows), *out.shape[2:]))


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
        return mask

    def _gather(self, request: RowRequest, inner: _Inner) -> values.ColumnValues:
        wanted = [as_places(pick) for pick in inner[: len(self.patch)] if pick is not None]
        if request.corners is None or not all(map(len, wanted)):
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
        kinds = np.unique(np.hstack([before, after]), axis=0, return_inverse=True)[1].ravel()
        found: Any = None
        for kind in range(kinds.max() + 1):
            chosen = np.flatnonzero(kinds == kind)
            some = self._read_alike(request.at(chosen), inner, wanted)
            if found is None:
                found = values.new_batch((count, *some.shape[1:]), self.dtype)
            found[chosen] = some
        return found

    def _read_alike(self, request: RowRequest, inner: _Inner, wanted: list[Array]) -> Array:
        """Read patches that all stick out by as much as the first does."""
        assert request.corners is not None
        corner, sizes = request.corners[0], self._extents[request.sources[0]]
        nearest = []
        for axis, places in enumerate(wanted):
            nearest.append(np.clip(places, -corner[axis], sizes[axis] - 1 - corner[axis]))
        stored = [np.unique(places) for places in nearest]
        picks = [*map(_as_pick, stored), *inner[len(wanted) :]]
        found = np.asarray(super()._gather(request, picks))
        lead = 1 if request.window is None else 2
        for axis, places in enumerate(wanted):
            outside = places != nearest[axis]
            if outside.any():
                found = found.take(stored[axis].searchsorted(nearest[axis]), lead + axis)
                if self.pad != "edge":
                    np.moveaxis(found, lead + axis, 0)[outside] = self.pad
        return found


def _as_pick(places: Array) -> Pick:
    """Return evenly spaced places as a range, which is read in one piece."""
    step = int(places[1] - places[0]) if len(places) > 1 else 1
    if (np.diff(places) == step).all():
        return range(int(places[0]), int(places[-1]) + 1, step)
    return places
