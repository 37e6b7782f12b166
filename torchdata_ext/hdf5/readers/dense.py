"""Rows of an ordinary HDF5 dataset, and the regions that `select`, patches and `column()`
ask for.
"""

from typing import Any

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
from torchdata_ext.hdf5.readers.base import PlainRows, RowOptions, RowReader
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.stores.base import LayoutStore, origins_at
from torchdata_ext.hdf5.stores.column_stores import ColumnStores
from torchdata_ext.hdf5.stores.plain import PlainStore

# Up to this many bytes, asking the fetch context for memory costs more than it could save.
_OWN_MEMORY = 128 * 1024


class RowView:
    """A view is a row of one stored shape as `select` leaves it.

    Patches and `column()` narrow it further.
    """

    def __init__(self, select: Any, row_shape: tuple[int, ...], where: str) -> None:
        self._cut: Cut | None = None
        self.picks: Picks = tuple(map(range, row_shape))
        self.shape, self._lead = row_shape, 0
        self.along: tuple[int | None, ...] = tuple(range(len(row_shape)))
        """For each axis of the view, the stored axis of a row that it runs along, if a rising slice
        made it.
        """
        if select is not None:
            try:
                self._cut = cut = cut_of(select, row_shape)
                self.picks, self.shape, (self._lead, self.along) = cut.picks, cut.shape, cut.axes()
            except (IndexError, TypeError, ValueError) as error:
                raise DataError(
                    f"select doesn't fit {where}, whose rows have the shape {row_shape}. {error}"
                ) from None
        self.only_reshapes = self._cut is None or self._cut.only_reshapes

    def narrowed(self, inner: list[Pick | None]) -> tuple[Picks, tuple[int, ...]]:
        """Return the stored picks and the shape of the view, with only `inner` of its
        leading axes.
        """
        picks, shape = list(self.picks), list(self.shape)
        for axis, (stored, pick) in enumerate(zip(self.along, inner, strict=False)):
            if stored is not None and pick is not None:
                picks[stored], shape[axis] = narrowed(picks[stored], pick), len(pick)
        return tuple(picks), tuple(shape)

    def stored_axis(self, axis: int) -> tuple[int, range]:
        """Return the stored axis, counted with the sample axis, that an axis of a patch runs along,
        and its places.
        """
        stored = self.along[axis]
        assert stored is not None
        places = self.picks[stored]
        assert isinstance(places, range)
        return stored + 1, places

    def origins(self, rows: Array, corners: Array | None, axes: int) -> Array:
        """Return where the picks count from, for patches at these corners on so many leading axes
        of the view.
        """
        origins = origins_at(rows, 1 + len(self.picks))
        if corners is not None:
            for axis in range(axes):
                stored, places = self.stored_axis(axis)
                origins[:, stored] = corners[:, axis] * places.step
        return origins

    def finish(self, picked: Array) -> Array:
        """Make rows of this view from rows of its picks."""
        return picked if self._cut is None else self._cut.finish_each(picked, self._lead)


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
        self._copied = {k for k, element in self._elements.items() if conversion.is_copy(element)}
        """The layouts whose values need no converting."""
        self.views = self._views(layouts, column.select)
        self._first = next(iter(self.views))
        self._fit_patch(column)
        self._shapes = {k: self._value_shape(k, list(self.patch)) for k in self.views}
        self._check_shapes()

        picks = {k: view.picks for k, view in self.views.items() if column.select is not None}
        self.stores = ColumnStores(index, row_options.cache_bytes, picks, banded=not self.patch)
        self.all_stores = [self.stores]
        self._settle(column, conversion.dtype, self._shapes[self._first])

        self._is_single = len(self.views) == 1 and not self.ragged
        self._as_stored = self._is_single and not picks and self._first in self._copied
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

    def _value_shape(self, number: int, inner: list[Pick | None]) -> tuple[int, ...]:
        return self._conversion.shape(self.views[number].narrowed(inner)[1], self._elements[number])

    def _check_shapes(self) -> None:
        (first, shape), *others = self._shapes.items()
        for number, other in others:
            if other != shape and not self.ragged:
                here, there = (
                    self.index.where_with(list(self.index.layouts), k) for k in (first, number)
                )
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
        for number, shape in self._shapes.items():
            lengths[number] = len(self.window) if self.window else (*shape, 1)[0]
        return lengths[self.index.layout[sources]]

    def bytes_in_files(self) -> PlainRows | None:
        store, window = self.stores.by_layout[self._first], self.window or range(1)
        if self._aligned or self.pad is not None or window.step != 1 or self.patch or self._series:
            return None
        plain = self._as_stored and isinstance(store, PlainStore) and store.is_contiguous
        return (
            PlainRows(store.index, window.start, store.layout.row_bytes, store.total)
            if plain
            else None
        )

    def _read(
        self,
        sources: Array,
        rows: Array,
        window: Pick | None,
        corners: Array | None,
        picks: Picks | None,
    ) -> values.ColumnValues:
        if self._as_stored and window is None and corners is None and picks is None:
            out = values.new_batch((len(rows), *self.views[self._first].shape), self.dtype)
            if out.size:
                self.stores.by_layout[self._first].read_rows(sources, rows, out)
            return out
        inner, later = self._narrowing(corners, picks)
        found = self._gather(sources, rows, window, corners, inner)
        return found if isinstance(found, list) else taken(found, later, 1 if window is None else 2)

    def _gather(
        self,
        sources: Array,
        rows: Array,
        window: Pick | None,
        corners: Array | None,
        inner: list[Pick | None],
    ) -> values.ColumnValues:
        """Read `inner` of each axis of the view, from the corners on, in sources of any layout."""
        dtype, span = self._conversion.dtype, () if window is None else (len(window),)
        shares = [] if self._is_single else list(self.stores.shares(sources))
        first = shares[0][0] if shares else self._first
        found: Any
        if self.ragged:
            found = [None] * len(rows)
        else:
            found = values.new_batch((len(rows), *span, *self._value_shape(first, inner)), dtype)
            if len(shares) <= 1:
                self._fill(first, sources, rows, window, corners, inner, found)
                return found
        for number, positions in shares:
            # One sample for each layout is the usual case if each volume has its own size.
            in_place = len(positions) == 1 and not self.ragged
            if in_place:
                some = found[positions[0] :][:1]
            else:
                some = np.empty((len(positions), *span, *self._value_shape(number, inner)), dtype)
            own = None if corners is None else corners[positions]
            self._fill(number, sources[positions], rows[positions], window, own, inner, some)
            if self.ragged:
                for k, position in enumerate(positions.tolist()):
                    found[position] = some[k, ...]
            elif not in_place:
                found[positions] = some
        return found

    def read_run(self, source: int, first: int, count: int) -> Array:
        number = self._first if self._is_single else self.index.layout.item(source)
        allocate = np.empty if count <= self._few else values.new_batch
        out = raw = allocate((count, *self.shape), self.dtype)
        if number in self._copied:
            self.stores.by_layout[number].read_run(source, first, out)
            return out
        element = self._elements[number]
        if not self._conversion.works_in_place(element):
            raw = np.empty((count, *self.views[number].shape), element.dtype)
        self.stores.by_layout[number].read_run(source, first, raw)
        self._conversion.apply_to_run(raw, source, out)
        return out

    def _narrowing(
        self, corners: Array | None, picks: Picks | None
    ) -> tuple[list[Pick | None], list[Pick | None]]:
        """Return what to read of each axis of a view, and what to take of each axis of the value
        afterwards.
        """
        inner: list[Pick | None] = [] if corners is None else list(self.patch)
        later: list[Pick | None] = []
        along = self.views[self._first].along
        for axis, pick in enumerate(picks or ()):
            is_stored = axis < len(along) and along[axis] is not None
            later.append(None if is_stored else pick)
            if axis < len(inner):
                inner[axis] = narrowed(self.patch[axis], pick)
            else:
                inner.append(pick if is_stored else None)
        return inner, later

    def _fill(
        self,
        number: int,
        sources: Array,
        rows: Array,
        window: Pick | None,
        corners: Array | None,
        inner: list[Pick | None],
        out: Array,
    ) -> None:
        """Read the samples of one layout, by way of the stored type and shape if those are not the
        final ones.
        """
        if not out.size:
            return
        view, element = self.views[number], self._elements[number]
        store, is_copy = self.stores.by_layout[number], number in self._copied
        count = 1 if window is None else len(window)
        picks = view.narrowed(inner)[0] if inner else view.picks
        shape = (len(rows), count, *lengths_of(picks))
        in_place = view.only_reshapes and (is_copy or self._conversion.works_in_place(element))
        raw = out.reshape(shape) if in_place else np.empty(shape, element.dtype)
        if raw.size and inner:
            origins = view.origins(rows, corners, len(self.patch))
            store.read_region(
                sources, origins, (range(1) if window is None else window, *picks), raw
            )
        elif raw.size:
            _read_rows(store, sources, rows, window, raw)
        if not (in_place and is_copy):
            each = len(rows) * count
            target = out if window is None else out.reshape(each, *out.shape[2:])
            raw = target if in_place else view.finish(raw.reshape(each, *shape[2:]))
            self._conversion.apply(raw, np.repeat(sources, count), target)


def _read_rows(
    store: LayoutStore, sources: Array, rows: Array, window: Pick | None, out: Array
) -> None:
    """Fill `out`, which has an axis for the window even if there is none."""
    if isinstance(window, range) and window.step == 1:
        return store.read_windows(sources, rows + window.start, out)
    if window is not None:
        sources, rows = np.repeat(sources, len(window)), (rows[:, None] + as_places(window)).ravel()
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

    def _gather(
        self,
        sources: Array,
        rows: Array,
        window: Pick | None,
        corners: Array | None,
        inner: list[Pick | None],
    ) -> values.ColumnValues:
        wanted = [as_places(pick) for pick in inner[: len(self.patch)] if pick is not None]
        if corners is None or not all(map(len, wanted)):
            return super()._gather(sources, rows, window, corners, inner)
        corners = corners[:, : len(wanted)]
        # How far each patch sticks out at both ends of each axis. Those for which this is alike are
        # read together.
        before = np.maximum(0, -(corners + [places[0] for places in wanted]))
        after = np.maximum(
            0, corners + [places[-1] for places in wanted] - (self._extents[sources] - 1)
        )
        if not (before.any() or after.any()):
            return super()._gather(sources, rows, window, corners, inner)
        kinds = np.unique(np.hstack([before, after]), axis=0, return_inverse=True)[1].ravel()
        found: Any = [None] * len(rows) if self.ragged else None
        for kind in range(kinds.max() + 1):
            chosen = np.flatnonzero(kinds == kind)
            if self.ragged:
                for position in chosen.tolist():
                    one = [position]
                    found[position] = self._alike(
                        sources[one], rows[one], window, corners[one], inner, wanted
                    )[0]
                continue
            some = self._alike(
                sources[chosen], rows[chosen], window, corners[chosen], inner, wanted
            )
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
        nearest = [
            np.clip(places, low, high)
            for places, low, high in zip(wanted, lows, highs, strict=True)
        ]
        stored = [np.unique(places) for places in nearest]
        picks = [*map(_as_pick, stored), *inner[len(wanted) :]]
        found = np.asarray(super()._gather(sources, rows, window, corners, picks))
        first_axis = 1 if window is None else 2
        for axis, (places, near, read) in enumerate(
            zip(wanted, nearest, stored, strict=True), first_axis
        ):
            outside = places != near
            if outside.any():
                found = found.take(read.searchsorted(near), axis)
                if self.pad != "edge":
                    found[(*[slice(None)] * axis, outside)] = self.pad
        return found


def _as_pick(places: Array) -> Pick:
    """Return evenly spaced places as a range, which is read in one piece."""
    step = int(places[1] - places[0]) if len(places) > 1 else 1
    return (
        range(int(places[0]), int(places[-1]) + 1, step)
        if (np.diff(places) == step).all()
        else places
    )
