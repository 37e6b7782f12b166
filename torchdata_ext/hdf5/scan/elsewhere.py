"""External and virtual datasets, whose bytes lie in other files.

HDF5 reads zeros where those files are missing, so the scan looks for them. Where the rows are plain
bytes there, their extents let a batch be read without h5py.
"""

import itertools
import math
import os
from collections.abc import Mapping
from typing import NamedTuple

import h5py

from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.scan.filters import load_plugin, missing_filter
from torchdata_ext.hdf5.scan.layout import Layout, direct_offset, element_of
from torchdata_ext.hdf5.scan.opening import first_file, open_dataset, open_file
from torchdata_ext.storage import dependencies
from torchdata_ext.storage.remote.urls import is_url

_MAX_DEPTH = 16

dependencies.QUESTIONS["filter"] = lambda code: load_plugin(int(code))


def other_files(
    dataset: h5py.h5d.DatasetID, path: str, name: str, locking: bool | None, depth: int = 0
) -> list[str]:
    """The files, besides `path`, that reading this dataset needs."""
    plist = dataset.get_create_plist()
    for code in (plist.get_filter(k)[0] for k in range(plist.get_nfilters())):
        dependencies.depends_on("filter", str(code))
        if not load_plugin(code):
            raise DataError(f"{path}: {name!r} is compressed with {missing_filter(code)}.")
    if is_url(path) and (plist.get_layout() == h5py.h5d.VIRTUAL or plist.get_external_count()):
        problem = "is virtual or has its bytes in other files, which can't be read from a URL"
        raise DataError(
            f"{path}: {name!r} {problem}. Give the files that hold the data, or download them all."
        )
    if plist.get_layout() == h5py.h5d.VIRTUAL:
        return _virtual_sources(plist, path, name, locking, depth)
    found = []
    needed = dataset.get_space().get_simple_extent_npoints() * dataset.get_type().get_size()
    for raw_name, offset, size in map(plist.get_external, range(plist.get_external_count())):
        if needed <= 0:
            break
        other = external_path(raw_name, path)
        if not os.path.isabs(other):
            dependencies.depends_on("working folder")
        other = os.path.join(os.getcwd(), other)
        dependencies.will_read(other)
        if not os.path.isfile(other) or os.path.getsize(other) < offset + min(size, needed):
            raise DataError(
                f"{path}: {name!r} is stored in {other}, which is missing or too short. Restore "
                "it, or if it lies beside the HDF5 file, start Python with "
                "HDF5_EXTFILE_PREFIX='${ORIGIN}'."
            )
        found.append(other)
        needed -= size
    return found


def external_path(name: bytes, path: str) -> str:
    """Return where HDF5 looks for the raw bytes that the file at `path` keeps under this name.

    It may be relative.
    """
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", os.path.dirname(path))
    return os.path.join(prefix, os.fsdecode(name))


def _virtual_sources(
    plist: h5py.h5p.PropDCID, path: str, name: str, locking: bool | None, depth: int
) -> list[str]:
    if depth > _MAX_DEPTH:
        raise DataError(f"{path}: the virtual dataset {name!r} is its own source.")
    wanted: dict[tuple[str, str], list[int]] = {}
    for k in range(plist.get_virtual_count()):
        wanted.setdefault(
            (plist.get_virtual_filename(k), plist.get_virtual_dsetname(k)), []
        ).append(k)
    found = []
    for (file_name, source_name), mappings in wanted.items():
        # A numbered series has as many members as exist, and the dataset's length follows it.
        if "%b" in (file_name + source_name).replace("%%", ""):
            dependencies.never_holds()
            continue
        file_name = file_name.replace("%%", "%")
        source_name = source_name.replace("%%", "%")
        other = path if file_name == "." else first_file(file_name, path, "HDF5_VDS_PREFIX")
        if other is None:
            raise DataError(
                f"{path}: {name!r} is virtual, and its source {file_name} is missing. Restore it."
            )
        try:
            source = open_dataset(open_file(other, locking), source_name, other)
            for k in mappings:
                _check_extent(plist, k, source.shape, other, source_name)
            found += [other, *other_files(source, other, source_name, locking, depth + 1)]
        except DataError as error:
            raise (
                error
                if depth
                else DataError(f"{path}: {name!r} is virtual, and needs this: {error}")
            ) from None
    return found


def _check_extent(
    plist: h5py.h5p.PropDCID, mapping: int, shape: tuple[int, ...], path: str, name: str
) -> None:
    try:
        selection = plist.get_virtual_srcspace(mapping)
        needed = plist.get_virtual_vspace(mapping).get_select_npoints()
        if selection.get_select_type() == h5py.h5s.SEL_ALL:
            fits = h5py.h5s.create_simple(shape).get_simple_extent_npoints() >= needed
        else:
            fits = all(
                last < size
                for last, size in zip(selection.get_select_bounds()[1], shape, strict=True)
            )
    except (RuntimeError, ValueError, TypeError):
        return  # An unlimited or empty selection fits any source.
    if not fits:
        raise DataError(
            f"{path}: {name!r} has the shape {shape}, smaller than the part taken from it."
        )


class Extent(NamedTuple):
    """An extent has the rows from `first` up to `stop`. Row r lies at `base + r * row_bytes`."""

    first: int
    stop: int
    file: int
    base: int


def extents_of(
    dataset: h5py.Dataset, layout: Layout, path: str, files: Mapping[str, int], locking: bool | None
) -> list[Extent]:
    """Return extents that hold each row once, in order, or none unless HDF5 only copies bytes.

    Args:
        files: By path, the number of each file that the dataset was found to need, and that is
            therefore checked.
    """
    plist = dataset.id.get_create_plist()
    if layout.storage == "external":
        found = _external(plist, layout, len(dataset), path, files)
    else:
        found = sorted(_virtual(plist, layout, path, files, locking))
    is_whole = found and found[0].first == 0 and found[-1].stop == len(dataset)
    if is_whole and all(a.stop == b.first for a, b in itertools.pairwise(found)):
        return found
    return []


def _external(
    plist: h5py.h5p.PropDCID, layout: Layout, rows: int, path: str, files: Mapping[str, int]
) -> list[Extent]:
    found, first = [], 0
    for name, offset, size in map(plist.get_external, range(plist.get_external_count())):
        count, rest = divmod(min(size, (rows - first) * layout.row_bytes), layout.row_bytes)
        file = files.get(os.path.join(os.getcwd(), external_path(name, path)))
        if rest or file is None:
            break
        found.append(Extent(first, first + count, file, offset - first * layout.row_bytes))
        first += count
    return found


def _virtual(
    plist: h5py.h5p.PropDCID,
    layout: Layout,
    path: str,
    files: Mapping[str, int],
    locking: bool | None,
) -> list[Extent]:
    found = []
    for k in range(plist.get_virtual_count()):
        file_name = plist.get_virtual_filename(k)
        name = plist.get_virtual_dsetname(k)
        other = path if file_name == "." else first_file(file_name, path, "HDF5_VDS_PREFIX")
        if "%" in file_name + name or other is None or other not in files:
            return []
        file = open_file(other, locking)
        source = open_dataset(file, name, other)
        if (
            source.fileno != file.id.fileno
            or source.shape[1:] != layout.row_shape
            or not source.shape
        ):
            return []
        element = element_of(source)
        offset = direct_offset(source, element, source.shape)
        if offset is None or element != layout.element:
            return []
        try:
            space = plist.get_virtual_vspace(k)
            rows = _rows_in(space, space.shape)
            taken = _rows_in(plist.get_virtual_srcspace(k), source.shape)
        # An unlimited or empty selection has no bounds.
        except (RuntimeError, ValueError, TypeError):
            return []
        if not rows or len(rows) != len(taken) or space.shape[1:] != layout.row_shape:
            return []
        found.append(
            Extent(
                rows.start,
                rows.stop,
                files[other],
                offset + (taken[0] - rows[0]) * layout.row_bytes,
            )
        )
    return found


def _rows_in(space: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> range:
    """Return the rows that a selection takes, or none unless they are whole neighbours."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return range(shape[0])
    low, high = space.get_select_bounds()
    rows = range(low[0], high[0] + 1)
    is_inside = len(high) == len(shape) and all(
        last < size for last, size in zip(high, shape, strict=True)
    )
    if is_inside and space.get_select_npoints() == len(rows) * math.prod(shape[1:]):
        return rows
    return range(0)
