"""Checking that the columns of one source belong together, row for row."""

from typing import NamedTuple

import h5py

from torchdata_ext.core.errors import DataError, Mismatch
from torchdata_ext.hdf5.column import Column, has_rows, sample_axis
from torchdata_ext.hdf5.scan.axes import Axis, AxisFinder, Labels
from torchdata_ext.hdf5.scan.layout import front_first
from torchdata_ext.hdf5.scan.opening import reading


class OpenColumn(NamedTuple):
    """This holds one column of one source, while a scan has its file open."""

    column: Column
    file: h5py.File
    path: str
    name: str
    rows: int
    axes: list[Axis]
    """With the one that counts samples first. There are none if the file says nothing of them."""
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name!r} in {self.path}"

    @property
    def dimension(self) -> str:
        """What its rows run along, if the file tells."""
        return self.axes[0].dimension if self.axes else ""

    def times(self, finder: AxisFinder) -> Labels | None:
        """Return the time of each row, if the file tells."""
        return finder.times(self.file, self.name, self.axes[0] if self.axes else Axis(), self.rows)


def as_read(axes: list[Axis], column: Column, ndim: int) -> list[Axis]:
    """Return an array's axes with the one that counts this column's samples first."""
    if not has_rows(column):
        return axes
    if column.offsets is not None:
        return [Axis(), *axes[1:]]
    first = sample_axis(column) % ndim
    # The axis that counts a string's characters is not among them.
    if first < len(axes):
        return list(front_first(tuple(axes), first))
    return []


def check_members(members: list[OpenColumn], finder: AxisFinder) -> None:
    """Raise `DataError` unless row i of each of these columns is of the same sample."""
    main, *others = members
    for one in others:
        if main.axes and one.axes:
            _check_sample_axis(main, one)
            _check_sample_axis(one, main)
        if one.rows != main.rows and not (one.column.align and one.rows):
            other = repr(one.name) if one.path == main.path else str(one)
            raise DataError(
                f"{main.path}: {main.name!r} has {main.rows:,} rows, but {other} has {one.rows:,}. "
                "Each key needs a row for every sample: leave out one that is of something else, "
                "and write an incomplete one again."
                f"{_channel_advice(main, one) or _channel_advice(one, main)}"
                f"{_static_advice(main, one) or _static_advice(one, main)}"
            )
        if one.path != main.path and one.rows and not (one.column.join or main.column.join):
            with reading(one.path, one.name):
                _check_companion(main, one, finder)


def _channel_advice(image: OpenColumn, label: OpenColumn) -> str:
    """Return a further sentence if one array looks like the other with channels in front."""
    if image.column.axis != 0 or len(label.shape) < 2 or image.shape[1:] != label.shape:
        return ""
    axes = tuple(range(1, len(image.shape)))
    return (
        f" If {image.name!r} has its channels first, give it Column(axis={axes}) for patches, or "
        "axis=1 for rows."
    )


def _static_advice(static: OpenColumn, field: OpenColumn) -> str:
    """Return a further sentence if one array looks like the last axes of the other."""
    count = len(static.shape)
    if not 1 < count < len(field.shape) or field.shape[-count:] != static.shape:
        return ""
    return (
        f" If {static.name!r} is the same for every row, as a land mask is, give it "
        "Column(whole=True). For patches, crop that in a transform, at the origin that the key "
        "Column.ROW gives."
    )


def _check_sample_axis(main: OpenColumn, other: OpenColumn) -> None:
    dimensions = [axis.dimension for axis in other.axes]
    along = main.dimension
    if along and along in dimensions[1:] and dimensions[0] != along:
        raise Mismatch(
            f"The rows of {main} run along {along!r}, but those of {other} along "
            f"{dimensions[0]!r}. Leave one out, or give each the Column(axis=...) that has the "
            f"same dimension.{_static_advice(main, other)}"
        )


def _check_companion(main: OpenColumn, other: OpenColumn, finder: AxisFinder) -> None:
    remedy = (
        'Check the function given as file=. To pair them regardless, pass Column(join="position").'
    )
    ours, theirs = main.times(finder), other.times(finder)
    if other.column.align:
        if ours is not None and theirs is not None and _are_apart(ours, theirs):
            raise Mismatch(
                f"{main} runs from {ours.shown(0)} to {ours.shown(-1)}, but {other} from "
                f"{theirs.shown(0)} to {theirs.shown(-1)}. {remedy}"
            )
    else:
        shares_dimension = main.dimension and main.dimension == other.dimension
        if shares_dimension and (ours is None or theirs is None):
            ours = finder.labels(main.axes[0])
            theirs = finder.labels(other.axes[0])
        row = None if ours is None or theirs is None else ours.first_difference(theirs)
        if ours is not None and theirs is not None and row is not None:
            raise Mismatch(
                f"Row {row} of {main} is of {ours.shown(row)}, but in {other} of "
                f"{theirs.shown(row)}. {remedy}"
            )
    # A target may well lie on a finer grid than its input, but hardly on one that is upside down.
    later = {axis.dimension: finder.labels(axis) for axis in main.axes[1:]}
    for axis in other.axes[1:]:
        ours, theirs = later.get(axis.dimension), finder.labels(axis)
        if ours is not None and theirs is not None and _are_reordered(ours, theirs):
            raise Mismatch(
                f"{main} and {other} have their {axis.dimension!r} in different orders. {remedy}"
            )


def _are_apart(ours: Labels, theirs: Labels) -> bool:
    if not (ours.is_dates and ours.time_units == theirs.time_units and len(ours.values)):
        return False
    return ours.values.max() < theirs.values.min() or theirs.values.max() < ours.values.min()


def _are_reordered(ours: Labels, theirs: Labels) -> bool:
    if ours.is_text and theirs.is_text:
        return set(ours.values) == set(theirs.values) and ours.first_difference(theirs) is not None
    return ours.direction() * theirs.direction() < 0
