"""Several datasets in one key. Each is read into its own slice of the batch."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose.regions import Picks, as_places, lengths_of
from torchdata_ext.compose.statistics import RowPiece
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError, Mismatch
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.convert.casting import common_number
from torchdata_ext.hdf5.readers.base import ColumnReader, KeyMember
from torchdata_ext.kernels.gather import ALONE, Interleave

_ALL = slice(None)
_SMALL = 16 * 1024  # Bytes in a sample. A batch of such is copied sooner than a region is prepared.


class Stacking(NamedTuple):
    """A stacking says along which axis of a row the datasets of a key lie."""

    axis: int
    is_new_axis: bool

    def __str__(self) -> str:
        return f"{'stack' if self.is_new_axis else 'concat'}={self.axis}"


class _Member(NamedTuple):
    """A member is one dataset of a key, with the places that it has on the joined axis."""

    reader: ColumnReader
    where: str
    places: range
    has_axis: bool
    """Whether its own values have that axis."""

    @property
    def step(self) -> slice | int:
        """The index on the joined axis that gives an array of its own shape."""
        return slice(self.places.start, self.places.stop) if self.has_axis else self.places.start


class StackedReader(ColumnReader):
    """This reader gives the values of several others as one array.

    Args:
        names: For each reader, its dataset and a file that has it.
    """

    def __init__(
        self, readers: Sequence[ColumnReader], names: Sequence[str], stacking: Stacking
    ) -> None:
        self.readers, self._stacking = readers, stacking
        self.dtype = _common_dtype(readers, names)
        number = max(range(len(readers)), key=lambda k: len(readers[k].shape))
        widest = readers[number]
        row_axes = len(widest.shape) - bool(widest.window)
        adds_axis = stacking.is_new_axis or not row_axes
        self._row_axis, self.axis = _joined_axes(widest, names[number], stacking, adds_axis)
        """The joined axis in a row, and in a sample."""
        self._members, start = [], 0
        for reader, name in zip(readers, names, strict=True):
            has_axis = not adds_axis and len(reader.shape) == len(widest.shape)
            width = reader.shape[self.axis] if has_axis else 1
            self._members.append(_Member(reader, name, range(start, start + width), has_axis))
            start += width
        main = self._members[number]
        others = self._other_sizes(main)
        self.shape = (*others[: self.axis], start, *others[self.axis :])
        self.window, self.patch, self.pad = widest.window, widest.patch, widest.pad
        self.window_axes = self._moved(main, widest.window_axes)
        self._check_members(main)
        self.index = next((one.index for one in readers if one.index is not None), None)
        self.layouts = [layout for reader in readers for layout in reader.layouts]
        self.reads_parts = all(reader.reads_parts for reader in readers)
        self._regions = [(*[_ALL] * (1 + self.axis), member.step) for member in self._members]

    def members(self) -> list[KeyMember]:
        place_bytes = math.prod(self.shape[self.axis + 1 :]) * self.dtype.itemsize
        turn, found = self.shape[self.axis] * place_bytes, []
        for (reader, _, places, _), region in zip(self._members, self._regions, strict=True):
            if not reader.sample_bytes:
                continue
            if reader.dtype == self.dtype:
                share = Interleave(places.start * place_bytes, len(places) * place_bytes, turn)
                found.append(KeyMember(reader, share))
            else:
                found.append(KeyMember(reader, ALONE, cast_into=region))
        return found

    def _other_sizes(self, member: _Member) -> tuple[int, ...]:
        """Return a member's shape without the joined axis."""
        shape = member.reader.shape
        return shape[: self.axis] + shape[self.axis + 1 :] if member.has_axis else shape

    def _moved(self, member: _Member, axes: Sequence[int]) -> tuple[int, ...]:
        """Return which of our axes these axes of a member's are."""
        if member.has_axis:
            return tuple(axes)
        return tuple(axis + 1 if axis >= self.axis else axis for axis in axes)

    def _check_members(self, main: _Member) -> None:
        """Raise `DataError` unless a place on any other axis means the same in every member."""
        if self.axis in self.window_axes:
            raise DataError(
                f"{self._stacking} is an axis that the patches of {main.where} run over. Use "
                "stack= for a new axis, or name the patches' axes with Column(axis=...)."
            )
        seen: dict[str, tuple[int, str]] = {}
        for member in self._members:
            reader = member.reader
            if self._other_sizes(member) != self._other_sizes(main):
                raise DataError(
                    f"{self._stacking} can't join {main.where}, which gives the shape "
                    f"{main.reader.shape}, with {member.where}, which gives {reader.shape}. stack= "
                    "needs equal shapes, and concat= lets them differ on its axis alone."
                )
            if self._moved(member, reader.window_axes) != self.window_axes:
                raise DataError(
                    f"{self._stacking} can't join {main.where} with {member.where}, since the "
                    "window would lie on other axes of the key for each. Check their axis=."
                )
            dimensions = reader.dimensions()
            moved = self._moved(member, list(dimensions.values()))
            for name, axis in zip(dimensions, moved, strict=True):
                known, where = seen.setdefault(name, (axis, member.where))
                if known != axis:
                    raise Mismatch(
                        f"{self._stacking} would put {name!r} on axis {known} for {where}, but on "
                        f"axis {axis} for {member.where}. Transpose one, or pass "
                        'Column(join="position") to join them as they are.'
                    )

    def read_samples(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        out = values.new_batch((len(rows), *self.shape), self.dtype)
        if not out.size:
            return out
        for reader, region in zip(self.readers, self._regions, strict=True):
            if reader.sample_bytes <= _SMALL:
                out[region] = reader.read_samples(sources, rows, corners)
            else:
                reader.read_into(sources, rows, corners, out[region])
        return out

    def read_part(self, sources: Array, rows: Array, corners: Array | None, picks: Picks) -> Array:
        out = np.empty((len(rows), *lengths_of(picks)), self.dtype)
        before, after = picks[: self.axis], picks[self.axis + 1 :]
        wanted = as_places(picks[self.axis])
        for reader, _, places, has_axis in self._members:
            start, stop = wanted.searchsorted([places.start, places.stop])
            if start == stop:
                continue
            target = out[(*[_ALL] * (1 + self.axis), slice(start, stop))]
            own = (wanted[start:stop] - places.start,) if has_axis else ()
            found = reader.read_part(sources, rows, corners, (*before, *own, *after))
            target[...] = found.reshape(target.shape)
        return out

    def mask(self, sources: Array, rows: Array, corners: Array | None) -> Array:
        return self.readers[0].mask(sources, rows, corners)

    def placed(self, number: int, piece: RowPiece) -> RowPiece:
        """Return a piece of one member's rows as a piece of ours."""
        member, axis = self._members[number], self._row_axis
        found, row_shape, corner = piece.values, list(piece.row_shape), list(piece.corner)
        if not member.has_axis:
            found = np.expand_dims(found, 1 + axis)
            row_shape.insert(axis, 1)
            corner.insert(axis, 0)
        row_shape[axis] = self.shape[self.axis]
        corner[axis] += member.places.start
        return RowPiece(found, tuple(row_shape), tuple(corner))

    def joined_rows(self, columns: Sequence[Array]) -> Array:
        """Join whole rows of each member, as `where` sees them."""
        axis, arrays = 1 + self._row_axis, []
        for member, rows in zip(self._members, columns, strict=True):
            arrays.append(rows if member.has_axis else np.expand_dims(rows, axis))
        return np.concatenate(arrays, axis)


def _joined_axes(
    reader: ColumnReader, where: str, stacking: Stacking, adds_axis: bool
) -> tuple[int, int]:
    """Return the joined axis in a row and in a sample, for the member with the most axes."""
    row_axes = len(reader.shape) - bool(reader.window)
    count = row_axes + adds_axis
    has_rows_first = reader.window_axes[:1] == (0,)
    if stacking.is_new_axis and has_rows_first and stacking.axis == -count - 1:
        return 0, 0
    if not -count <= stacking.axis < count:
        raise DataError(
            f"{stacking} doesn't fit {where}, whose rows have {row_axes} axes. Choose one from "
            f"{-count} to {count - 1}. The axis that counts samples is not among them."
        )
    axis = stacking.axis % count
    if reader.window and axis >= reader.window_axes[0]:
        return axis, axis + 1
    return axis, axis


def _common_dtype(readers: Sequence[ColumnReader], names: Sequence[str]) -> np.dtype[Any]:
    for reader, name in zip(readers, names, strict=True):
        if not reader.is_stackable or reader.categories is not None:
            what = reader.type_name() if reader.categories is None else "categories"
            raise DataError(
                f"stack and concat join numbers, but {name} holds {what}. Give it a key of its own."
            )
    common = common_number([reader.dtype for reader in readers])
    if common is not None:
        return common
    kinds = {reader.dtype: name for reader, name in zip(readers, names, strict=True)}
    pairs = itertools.combinations(kinds, 2)
    one, other = next(pair for pair in pairs if common_number(pair) is None)
    raise DataError(
        f"{kinds[one]} holds {one}, but {kinds[other]} holds {other}, and no type has every value "
        "of both. Choose one with Column(dtype=...)."
    )
