"""What each axis of an array runs along, and the labels of its places, such as times or genes.

netCDF, anndata, 10x Genomics, loom and pandas each keep these in their own way.
"""

import contextlib
import posixpath
import re
from typing import NamedTuple

import h5py
import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan import netcdf
from torchdata_ext.hdf5.scan.codings import (
    Categories,
    Packing,
    coding_of,
    has_characters,
    time_units,
)
from torchdata_ext.hdf5.scan.layout import OpenDataset
from torchdata_ext.hdf5.scan.opening import note_links, read_whole, text_of
from torchdata_ext.storage.store import digest

_TIME = re.compile(r"(valid_)?time", re.IGNORECASE)
_CELLS, _GENES = ("cells", "obs"), ("genes", "var")
# The name of an array, and for each of its axes a dimension and the places where that may be
# labelled.
_TABLES: dict[str, list[tuple[str, ...]]] = {
    r"raw/X": [_CELLS, ("genes", "raw/var")],
    r"X|layers/[^/]+": [_CELLS, _GENES],
    r"obsm?/[^/]+": [_CELLS],
    r"varm?/[^/]+": [_GENES],
    r"matrix|layers/[^/]+": [
        ("genes", "matrix/features/id", "row_attrs/Accession", "row_attrs/Gene"),
        ("cells", "matrix/barcodes", "col_attrs/CellID"),
    ],
    r"(block\d+_)values": [(), ("columns", r"\2items")],
}
_PATTERNS = [(re.compile(rf"(.*/|)(?:{pattern})"), axes) for pattern, axes in _TABLES.items()]
_ANY_TABLE = re.compile(rf"(?:^|/)(?:{'|'.join(_TABLES)})$")


class Labels(NamedTuple):
    """Labels are numbers or strings, one for each place along an axis."""

    values: Array
    time_units: str = ""
    """The units of times, which are those of the decoded values if they can be decoded."""

    @classmethod
    def read(cls, file: h5py.File, name: str) -> "Labels":
        """Return the decoded values of a list, or the index of an early table of anndata's."""
        node = file[name]
        values = read_whole(node)
        if values.dtype.names:
            values = values[values.dtype.names[0]]
        if has_characters(node):
            values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
        if values.dtype.kind not in "biuf":
            return cls(np.array(list(map(text_of, values.tolist())), object))
        coding = coding_of(file, name, OpenDataset.of(node.id))
        if isinstance(coding, Categories):
            return cls(np.array([*coding.names, None], object)[values])
        if not isinstance(coding, Packing):
            return cls(values)
        if coding.rescales:
            values = values * float(coding.scale or 1) + float(coding.offset or 0)
        if coding.time is None:
            return cls(values)
        with contextlib.suppress(ValueError):
            seconds, units, zero = coding.time.clock()
            return cls(values.astype(np.float64) * seconds / units + zero, coding.time.decoded())
        return cls(values, f"{coding.time.unit} since {coding.time.since}")

    @property
    def is_text(self) -> bool:
        return self.values.dtype.hasobject

    @property
    def is_dates(self) -> bool:
        return " since " in self.time_units

    def digest(self) -> str:
        if self.is_text:
            return digest(ascii(self.values.tolist()))
        return digest(
            self.values.tobytes()
            + f"{self.values.dtype.str}{self.time_units}".encode(errors="replace")
        )

    def direction(self) -> int:
        """Return 1 for numbers that rise, -1 for numbers that fall, and 0 for all other labels."""
        if self.is_text or len(self.values) < 2:
            return 0
        steps = np.diff(self.values.astype(np.float64))
        return int((steps > 0).all()) - int((steps < 0).all())

    def shown(self, place: int) -> str:
        """Return one label for a message."""
        if place >= len(self.values):
            return "nothing"
        value = self.values[place]
        if self.time_units.endswith("standard calendar") and abs(value) < 1e15:
            return str(np.datetime64(round(float(value)), "s"))
        if self.is_text:
            return repr(value)
        return f"{value!s} {self.time_units}".strip()

    def first_difference(self, other: "Labels") -> int | None:
        """Return the first place whose labels differ by more than rounding, if there is one."""
        count = min(len(self.values), len(other.values))
        ours, theirs = self.values[:count], other.values[:count]
        if self.time_units != other.time_units and self.time_units and other.time_units:
            same = np.zeros(count, bool)
        elif self.is_text or other.is_text:
            same = ours.astype(object) == theirs.astype(object)
        elif "f" in (ours.dtype.kind, theirs.dtype.kind):
            same = np.isclose(ours.astype(np.float64), theirs, 0, self._tolerance(), equal_nan=True)
        else:
            same = ours == theirs
        if not same.all():
            return int(same.argmin())
        return None if len(self.values) == len(other.values) else count

    def _tolerance(self) -> float:
        """Return a distance that covers float32's rounding, and is far below a label's step."""
        values = np.unique(self.values[np.isfinite(self.values)].astype(np.float64))
        rounding = 1.0 if self.is_dates else 1e-6 * np.abs(values).max(initial=0)
        return min(rounding, np.diff(values).min(initial=np.inf) / 10)


class Axis(NamedTuple):
    """An axis has its dimension's name and the dataset with its labels, if the file tells."""

    dimension: str = ""
    size: int = 0
    file: h5py.File | None = None
    labels: str = ""
    """The name of that dataset in `file`."""


class AxisFinder:
    """An axis finder keeps the names and labels that it reads, which a file's arrays share."""

    def __init__(self) -> None:
        self._names: dict[h5py.h5d.DatasetID, str] = {}
        self._labels: dict[tuple[h5py.h5f.FileID, str], Labels] = {}

    def labels(self, axis: Axis) -> Labels | None:
        if axis.file is None:
            return None
        key = (axis.file.id, axis.labels)
        if key not in self._labels:
            self._labels[key] = Labels.read(axis.file, axis.labels)
        return self._labels[key]

    def axes(self, file: h5py.File, name: str, stored: OpenDataset) -> list[Axis]:
        """Return the axes of the array that a key names, or none if the file doesn't tell."""
        dataset, shape, _, attributes = stored
        if "DIMENSION_LIST" in attributes or netcdf.is_scale(dataset, attributes):
            axes = self._of_variable(h5py.Dataset(dataset), shape)
        else:
            axes = _of_table(file, name, shape) if _ANY_TABLE.search(name) else []
        return axes if axes and any(axis.dimension for axis in axes) else []

    def _of_variable(self, variable: h5py.Dataset, shape: tuple[int, ...]) -> list[Axis]:
        axes, file, group = [], variable.file, variable.parent
        for size, scale in zip(shape, netcdf.scales_of(variable), strict=False):
            if scale is None:
                axes.append(Axis(size=size))
                continue
            name = self._name_of(scale, group)
            if netcdf.is_bare(scale):
                holder, labels = self._auxiliary(variable, scale)
            else:
                holder, labels = scale, name
            if labels and _count(holder) == size:
                axes.append(Axis(posixpath.basename(name), size, file, labels))
            else:
                axes.append(Axis(posixpath.basename(name), size))
        return axes[:-1] if len(axes) > 1 and has_characters(variable) else axes

    def _name_of(self, scale: h5py.Dataset, group: h5py.Group) -> str:
        """Return a scale's name. Look in this group first, since HDF5 searches the whole file."""
        if scale.id not in self._names:
            own = netcdf.name_of(scale)
            is_here = (
                own
                and isinstance(group.get(own, getlink=True), h5py.HardLink)
                and group[own] == scale
            )
            self._names[scale.id] = posixpath.join(group.name, own) if is_here else scale.name or ""
        return self._names[scale.id]

    def _auxiliary(
        self, variable: h5py.Dataset, scale: h5py.Dataset
    ) -> tuple[h5py.Dataset | None, str]:
        """Return a coordinate and its name, for a dimension that has none of its own."""
        for name in sorted(text_of(variable.attrs.get("coordinates", "")).split()):
            node = variable.parent.get(name)
            is_list = isinstance(node, h5py.Dataset) and _count(node) is not None
            if is_list and netcdf.scale_of(node, 0) == scale:
                return node, node.name
        return None, ""

    def times(self, file: h5py.File, name: str, axis: Axis, rows: int) -> Labels | None:
        """Return the time of each row: from the array's axis, itself, or a "time" beside it."""
        labels = self.labels(axis)
        if labels is not None:
            is_time = labels.time_units or _TIME.fullmatch(axis.dimension)
            return labels if is_time and not labels.is_text else None
        for other in (name, posixpath.join(posixpath.dirname(name), "time")):
            if other in file:
                note_links(file, other)
                if _has_dates(file.get(other), rows):
                    return self.labels(Axis("time", rows, file, other))
        return None


def _has_dates(node: object, rows: int) -> bool:
    if not isinstance(node, h5py.Dataset) or node.shape != (rows,) or node.dtype.kind not in "iuf":
        return False
    units = time_units(node.attrs)
    return units is not None and bool(units.since)


def _count(node: h5py.Dataset) -> int | None:
    """Return how many labels a dataset holds, or None if it is no list."""
    return len(node) if node.ndim == 1 + has_characters(node) else None


def _of_table(file: h5py.File, name: str, shape: tuple[int, ...]) -> list[Axis]:
    for pattern, table in _PATTERNS:
        match = pattern.fullmatch(name)
        if match is None:
            continue
        axes = [Axis(size=size) for size in shape]
        for number, (size, entry) in enumerate(zip(shape, table, strict=False)):
            for place in entry[1:]:
                labels = _labels_at(file, match[1] + match.expand(place), size)
                if labels:
                    axes[number] = Axis(entry[0], size, file, labels)
                    break
        if any(axis.dimension for axis in axes):
            return axes
    return []


def _labels_at(file: h5py.File, name: str, size: int) -> str:
    """Return the dataset with so many labels at this place, or "".

    Other programs use these names too.
    """
    if name not in file:
        return ""
    note_links(file, name)
    node = file.get(name)
    is_table = posixpath.basename(name) in ("obs", "var")
    if isinstance(node, h5py.Group):
        # A table names its index, which is itself a group if it is nullable or categorical.
        if "_index" in node.attrs:
            members = [text_of(node.attrs["_index"])]
        elif is_table:
            members = []
        else:
            members = ["values", "codes"]
        return next(
            filter(None, (_labels_at(file, posixpath.join(name, one), size) for one in members)), ""
        )
    if not isinstance(node, h5py.Dataset) or node.shape != (size,):
        return ""
    is_early_table = (node.dtype.names or ("",))[0] in ("index", "_index")
    return name if is_early_table == is_table else ""
