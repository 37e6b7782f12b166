"""Finding the rows of an external or virtual dataset as plain bytes in other files, where they are nothing more."""

import itertools
import math
import os
from collections.abc import Mapping
from typing import NamedTuple

import h5py

from torchdata_ext.hdf5.index.elsewhere import external_path
from torchdata_ext.hdf5.index.layout import Layout, direct_offset, element_of
from torchdata_ext.hdf5.index.links import first_file
from torchdata_ext.hdf5.index.opening import open_dataset, open_file


class Stretch(NamedTuple):
    """A stretch is the rows from `first` up to `stop`, of which row r lies at `base + r * row_bytes` in a file."""

    first: int
    stop: int
    file: int
    base: int


def stretches_of(
    dataset: h5py.Dataset, layout: Layout, path: str, files: Mapping[str, int], locking: bool | None
) -> list[Stretch]:
    """Return stretches that hold each row once, in order, or none if HDF5 has more to do than to copy bytes.

    Args:
        files: By path, the number of each file that the dataset was found to need, and that is therefore checked.
    """
    plist = dataset.id.get_create_plist()
    if layout.storage == "external":
        found = _external(plist, layout, len(dataset), path, files)
    else:
        found = sorted(_virtual(plist, layout, path, files, locking))
    is_whole = found and found[0].first == 0 and found[-1].stop == len(dataset)
    return found if is_whole and all(a.stop == b.first for a, b in itertools.pairwise(found)) else []


def _external(
    plist: h5py.h5p.PropDCID, layout: Layout, rows: int, path: str, files: Mapping[str, int]
) -> list[Stretch]:
    found, first = [], 0
    for name, offset, size in map(plist.get_external, range(plist.get_external_count())):
        count, rest = divmod(min(size, (rows - first) * layout.row_bytes), layout.row_bytes)
        if rest or (file := files.get(os.path.join(os.getcwd(), external_path(name, path)))) is None:
            break
        found.append(Stretch(first, first + count, file, offset - first * layout.row_bytes))
        first += count
    return found


def _virtual(
    plist: h5py.h5p.PropDCID, layout: Layout, path: str, files: Mapping[str, int], locking: bool | None
) -> list[Stretch]:
    found = []
    for k in range(plist.get_virtual_count()):
        file_name, name = plist.get_virtual_filename(k), plist.get_virtual_dsetname(k)
        other = path if file_name == "." else first_file(file_name, path, "HDF5_VDS_PREFIX")
        if "%" in file_name + name or other is None or other not in files:
            return []
        file = open_file(other, locking)
        source = open_dataset(file, name, other)
        if source.fileno != file.id.fileno or source.shape[1:] != layout.row_shape or not source.shape:
            return []
        offset = direct_offset(source, element := element_of(source), source.shape)
        if offset is None or element != layout.element:
            return []
        try:
            space = plist.get_virtual_vspace(k)
            rows, taken = _rows_in(space, space.shape), _rows_in(plist.get_virtual_srcspace(k), source.shape)
        except (RuntimeError, ValueError, TypeError):  # An unlimited or empty selection has no bounds.
            return []
        if not rows or len(rows) != len(taken) or space.shape[1:] != layout.row_shape:
            return []
        found.append(Stretch(rows.start, rows.stop, files[other], offset + (taken[0] - rows[0]) * layout.row_bytes))
    return found


def _rows_in(space: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> range:
    """Return the rows that a selection takes from an array of this shape, or none unless they are whole neighbours."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return range(shape[0])
    low, high = space.get_select_bounds()
    rows = range(low[0], high[0] + 1)
    is_inside = len(high) == len(shape) and all(last < size for last, size in zip(high, shape, strict=True))
    return rows if is_inside and space.get_select_npoints() == len(rows) * math.prod(shape[1:]) else range(0)
