"""Rows of an ordinary dataset, and the regions that `select`, patches and `column()` ask for."""

from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose.regions import (
    Pick,
    Picks,
    as_places,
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
from torchdata_ext.hdf5.readers.tiles import tiling
from torchdata_ext.hdf5.readers.views import InnerPicks, RowView, placed_window, unsliced
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Element, Layout
from torchdata_ext.hdf5.stores.base import LayoutStore
from torchdata_ext.hdf5.stores.column_stores import ColumnStores
from torchdata_ext.hdf5.stores.plain import PlainStore

# Up to this many bytes, asking the fetch context for memory costs more than it could save.
_OWN_MEMORY = 128 * 1024
_ONE_ROW = range(1)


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
        windows = dict(zip(self.patch_axes, self.patch, strict=True))
        self._inner = tuple(map(windows.get, range(max(windows, default=-1) + 1)))
        """What a whole sample takes of each leading axis of a view."""
        self._check_shapes()

        picks = {k: view.picks for k, view in self.views.items() if column.select is not None}
        self.stores = ColumnStores(index, row_options.cache_bytes, picks, banded=not self.patch)
        self.all_stores = [self.stores]
        self._plans = {number: self._plan(number, self._inner) for number in self.views}
        """The plans for whole samples."""
        first = self._plans[self._first]
        self._settle(column, conversion.dtype, first.shape)

        self._is_single = len(self.views) == 1 and not self.ragged
        self._as_stored = self._is_single and not picks and first.is_copy
        self._few = _OWN_MEMORY // max(1, self.sample_bytes)
        self.reads_parts = not self.ragged
        self._fills_views = conversion.dtype.kind in "biufc" and conversion.categories is None
        has_values = all(layout.row_bytes for layout in layouts)
        has_options = picks or self.window or self.ragged or self.is_aligned
        self.reads_runs = has_values and not has_options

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
        if isinstance(column.axis, tuple):
            self._place_window(column)
            return
        if len(self.patch) > axes and column.window is not None:
            raise ValueError(
                f"The window of {column.path!r} has {len(self.patch) + 1} axes, and its data "
                f"{axes + 1}."
            )
        self.patch = self.patch[:axes]
        self.patch_axes = tuple(range(len(self.patch)))
        if any(None in view.along[: len(self.patch)] for view in self.views.values()):
            raise unsliced(column)

    def _place_window(self, column: Column) -> None:
        """Have the window run over the axes that the column names, and leave them in place."""
        layouts = list(self.index.layouts)
        places: dict[tuple[int, tuple[int, ...]], str] = {}
        for number, view in self.views.items():
            where = self.index.where_with(layouts, number)
            places.setdefault(placed_window(column, layouts[number], view, where), where)
        here, *others = places.values()
        if others:
            raise DataError(
                f"{here} and {others[0]} differ in their number of axes, so axis={column.axis} "
                "means others in each. Open them as separate datasets."
            )
        first, self.patch_axes = next(iter(places))
        row_axes = len(self._value_shape(self._first, []))
        if max(self.patch_axes, default=-1) >= row_axes:
            raise DataError(f"axis={column.axis} names an axis within the strings of {here}.")
        if self.window:
            self._first_axis = min(first, row_axes)

    def _value_shape(self, number: int, inner: InnerPicks) -> tuple[int, ...]:
        return self._conversion.shape(self.views[number].narrowed(inner)[1], self._elements[number])

    def _plan(self, number: int, inner: InnerPicks) -> _LayoutPlan:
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
        shape = self._value_shape(self._first, self._inner)
        layouts = list(self.index.layouts)
        for number in self.views:
            other = self._value_shape(number, self._inner)
            if other != shape and not self.ragged:
                here, there = (self.index.where_with(layouts, k) for k in (self._first, number))
                remedy = "If they differ on purpose, use Column(ragged=True)."
                if len(shape) == 1 and self._conversion.dtype == np.uint8:
                    remedy += ' If they are JPEG or PNG files, use Column(decode="image").'
                raise DataError(
                    f"{here} has rows of shape {shape}, but {there} has {other}. {remedy}"
                )

    def extents(self) -> Array:
        """Return each source's size on the later axes of the patch. A source without rows has 0."""
        sizes = np.zeros((len(self.index.layouts), len(self.patch)), np.int64)
        for number, view in self.views.items():
            sizes[number] = [view.shape[axis] for axis in self.patch_axes]
        return sizes[self.index.layout]

    def row_shape(self, source: int) -> tuple[int, ...]:
        """Return the shape of a row's value in a source, before a patch is cut from it."""
        return self._value_shape(self.index.layout.item(source), [])

    def tiling(self, source: int, values: int, most_rows: int) -> tuple[int, list[list[range]]]:
        """Return the boxes in which to pass over a source, as `tiling` does."""
        plan = self._plans[self.index.layout.item(source)]
        return tiling(plan.store.layout, plan.view, self.row_shape(source), values, most_rows)

    def dimensions(self) -> dict[str, int]:
        # One source will do, since sources with their dimensions in other orders are refused.
        for source, description in self.index.descriptions.items():
            if description.dimensions and self.index.rows[source]:
                names = [dimension.name for dimension in description.dimensions[1:]]
                along = self.views[self.index.layout.item(source)].along
                return {
                    name: self._sample_axis(along.index(stored))
                    for stored, name in enumerate(names)
                    if name and stored in along and names.count(name) == 1
                }
        return {}

    def lengths(self, sources: Array, rows: Array) -> Array:
        lengths = np.zeros(len(self.index.layouts), np.int64)
        for number, plan in self._plans.items():
            is_window = self.window and not self._first_axis
            lengths[number] = self.shape[0] if is_window else (*plan.shape, 1)[0]
        return lengths[self.index.layout[sources]]

    def bytes_in_files(self) -> PlainRows | None:
        store, window = self.stores.by_layout[self._first], self.window or range(1)
        if self.is_aligned or self.pad is not None or window.step != 1 or self.patch:
            return None
        if self._series or self._first_axis:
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
        patch = () if request.corners is None else self._inner
        if request.picks is None:
            return self._gather(request, patch)
        # A pick is read if it runs along a stored axis, and is otherwise taken from the values.
        inner: list[Pick | None] = []
        later: list[Pick | None] = []
        along = self.views[self._first].along
        for axis, pick in enumerate(request.picks):
            is_stored = axis < len(along) and along[axis] is not None
            later.append(None if is_stored else pick)
            window = patch[axis] if axis < len(patch) else None
            if window is not None:
                inner.append(narrowed(window, pick))
            else:
                inner.append(pick if is_stored else None)
        found = self._gather(request, inner)
        if isinstance(found, list):
            return found
        return taken(found, later, 1 if request.window is None else 2)

    def _gather(self, request: RowRequest, inner: InnerPicks) -> values.ColumnValues:
        """Read `inner` of each row's view, from the corners on, in sources of any layout."""
        count, dtype = len(request.rows), self._conversion.dtype
        span = () if request.window is None else (len(request.window),)
        shares = [] if self._is_single else list(self.stores.shares(request.sources))
        found: Any
        if self.ragged:
            found = [None] * count
        else:
            plan = self._plan_for(shares[0][0] if shares else self._first, inner)
            found = request.out
            if found is None or found.dtype != dtype or not self._fills_views:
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

    def _plan_for(self, number: int, inner: InnerPicks) -> _LayoutPlan:
        if inner is self._inner:
            return self._plans[number]
        return self._plan(number, inner)

    def _fill(self, plan: _LayoutPlan, request: RowRequest, out: Array) -> None:
        """Read the samples of one layout, and convert them unless they are stored as wanted."""
        if not out.size:
            return
        sources, rows, window, corners, _, _, keep = request
        span = _ONE_ROW if window is None else window
        shape = (len(rows), len(span), *plan.stored_shape)
        region, in_place, is_view = plan.region, plan.in_place, not out.flags.c_contiguous
        if is_view and in_place and region is None:
            # Plain bytes go straight into a view as a region, and cached rows if evenly spaced.
            if plan.store.bands is not None:
                in_place = window is None or out.strides[0] == len(span) * out.strides[1]
            elif isinstance(plan.store, PlainStore):
                region = plan.view.picks
            else:
                in_place = False
        raw = out.reshape(shape) if in_place else np.empty(shape, plan.element.dtype)
        if raw.size and region is not None:
            origins = plan.view.origins(rows, corners, self.patch_axes)
            plan.store.read_region(sources, origins, (span, *region), raw, keep)
        elif raw.size:
            _read_rows(plan.store, sources, rows, window, raw)
        if in_place and plan.is_copy:
            return
        each = len(rows) * len(span)
        if not in_place:
            raw = plan.view.finish(raw.reshape(each, *plan.stored_shape))
        if window is not None and not is_view:
            sources, out = np.repeat(sources, len(span)), out.reshape(each, *out.shape[2:])
        elif window is not None and not in_place:  # The first two axes of a view can't be merged.
            raw = raw.reshape(len(rows), len(span), *raw.shape[1:])
        self._conversion.apply(out if in_place else raw, sources, out)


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
