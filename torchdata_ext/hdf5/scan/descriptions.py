"""What a file says that a column's values are, on which files that are joined must agree."""

from typing import NamedTuple

import h5py
import numpy as np

from torchdata_ext.hdf5.column import has_rows
from torchdata_ext.hdf5.scan import netcdf
from torchdata_ext.hdf5.scan.axes import Axis, AxisFinder, Labels
from torchdata_ext.hdf5.scan.codings import time_units
from torchdata_ext.hdf5.scan.layout import OpenDataset
from torchdata_ext.hdf5.scan.opening import text_of
from torchdata_ext.hdf5.scan.pairing import OpenColumn


class Dimension(NamedTuple):
    """A dimension is what the index keeps of an axis.

    Its labels are read again only to look into a difference.
    """

    name: str
    size: int = 0
    labels: str = ""
    """The dataset with its labels, if it has any."""
    file: str = ""
    """The file that has that dataset, if it is another than the one with the column's values."""
    digest: str = ""
    direction: int = 0
    is_text: bool = False


class Period(NamedTuple):
    """A period says when the rows of one source begin and end, and how far apart they are."""

    first: float
    last: float
    least_step: float | None
    greatest_step: float | None
    time_units: str

    @classmethod
    def of(cls, times: Labels) -> "Period":
        values = times.values.astype(np.float64)
        steps = np.diff(values)
        steps = steps[np.isfinite(steps)]
        least, greatest = (float(steps.min()), float(steps.max())) if len(steps) else (None, None)
        return cls(float(values[0]), float(values[-1]), least, greatest, times.time_units)


class Description(NamedTuple):
    """A description holds what one source says of a column."""

    units: str = ""
    flags: tuple[tuple[int, str], ...] = ()
    """The name of each number, by an enumerated type or by CF's `flag_meanings`."""
    dimensions: tuple[Dimension, ...] = ()
    """With the one that counts samples first."""
    period: Period | None = None
    """Only if windows are to cross from one source into the next."""


def description_of(
    member: OpenColumn, stored: OpenDataset, finder: AxisFinder, continuous: bool
) -> Description | None:
    """Return what a source says of a column, or None if that is nothing."""
    column, (dataset, _, element, attributes) = member.column, stored
    if column.join or not (attributes or member.axes or continuous or element.dtype.metadata):
        return None
    found = Description()
    if "units" in attributes:
        found = found._replace(units=_units(h5py.Dataset(dataset), bool(column.decode)))
    if "flag_meanings" in attributes or h5py.check_enum_dtype(element.dtype):
        found = found._replace(flags=_flags(h5py.Dataset(dataset)))
    if member.axes:
        # Each source has its own samples, and a coordinate that is itself the key says what its
        # places are.
        own = 1 if has_rows(column) or netcdf.is_scale(dataset, attributes) else 0
        dimensions = [Dimension(axis.dimension) for axis in member.axes[:own]]
        dimensions += [_dimension(axis, finder, dataset) for axis in member.axes[own:]]
        found = found._replace(dimensions=tuple(dimensions))
    if continuous and has_rows(column) and member.rows:
        times = member.times(finder)
        if times is not None:
            found = found._replace(period=Period.of(times))
    return found if any(found) else None


def _units(dataset: h5py.Dataset, decode: bool) -> str:
    """Return the units of the values that a column gives.

    Raw times are asked for in whatever units they have.
    """
    time = time_units(dataset.attrs)
    if time is not None:
        return time.decoded() if decode else ""
    return text_of(dataset.attrs["units"]).strip()


def _flags(dataset: h5py.Dataset) -> tuple[tuple[int, str], ...]:
    members = h5py.check_enum_dtype(dataset.dtype)
    if members:
        return tuple((int(number), name) for name, number in members.items())
    numbers = np.ravel(dataset.attrs.get("flag_values", ()))
    names = text_of(dataset.attrs["flag_meanings"]).split()
    if numbers.dtype.kind not in "iu" or len(numbers) != len(names):
        return ()
    return tuple(zip(numbers.tolist(), names, strict=True))


def _dimension(axis: Axis, finder: AxisFinder, dataset: h5py.h5d.DatasetID) -> Dimension:
    """Describe an axis within a sample.

    Dates and cells are each file's own, so they have no labels to compare.
    """
    labels = None if axis.dimension == "cells" else finder.labels(axis)
    if labels is None or axis.file is None or labels.is_dates:
        return Dimension(axis.dimension, axis.size)
    return Dimension(
        name=axis.dimension,
        size=axis.size,
        labels=axis.labels,
        file="" if axis.file.id.fileno == dataset.fileno else axis.file.filename,
        digest=labels.digest(),
        direction=labels.direction(),
        is_text=labels.is_text,
    )
