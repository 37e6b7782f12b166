"""One column of one source, while a scan has its file open."""

from typing import NamedTuple

import h5py

from torchdata_ext.hdf5.column import Column, has_rows
from torchdata_ext.hdf5.index.axes import Axis, AxisFinder
from torchdata_ext.hdf5.index.labels import Labels
from torchdata_ext.hdf5.index.layout import front_first


class Member(NamedTuple):
    """A member is one column of one source."""

    column: Column
    file: h5py.File
    path: str
    name: str
    rows: int
    axes: list[Axis]
    """With the one that counts samples first. There are none if the file says nothing of them."""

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
    first = column.axis % ndim
    # The axis that counts a string's characters is not among them.
    return list(front_first(tuple(axes), first)) if first < len(axes) else []
