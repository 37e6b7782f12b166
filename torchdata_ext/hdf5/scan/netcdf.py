"""How netCDF-4 keeps its dimensions in HDF5, as dimension scales."""

import contextlib
import posixpath

import h5py

from torchdata_ext.hdf5.scan.opening import text_of

DEFAULT_FILL = 9.969209968386869e36
"""What netCDF stores for a missing or unwritten float, in a variable without `_FillValue`."""

MARKS = frozenset({"DIMENSION_LIST", "_Netcdf4Dimid", "_Netcdf4Coordinates"})
"""A variable with dimensions has at least one of these attributes."""


_RENAMED = "_nc4_non_coord_"


def is_scale(dataset: h5py.h5d.DatasetID, attributes: set[str]) -> bool:
    """Return whether a dataset with attributes of these names stands for a dimension."""
    return "CLASS" in attributes and h5py.h5ds.is_scale(dataset)


def scale_of(dataset: h5py.Dataset, axis: int) -> h5py.Dataset | None:
    """Return the dataset that stands for one of a variable's dimensions."""
    return scales_of(dataset)[axis]


def scales_of(dataset: h5py.Dataset) -> list[h5py.Dataset | None]:
    """Return the dataset that stands for each dimension.

    A coordinate variable stands for its own first one.
    """
    scales: list[h5py.Dataset | None] = [None] * dataset.ndim
    if scales and dataset.is_scale:
        scales[0] = dataset
    by_axis = dataset.attrs.get("DIMENSION_LIST", ())
    for axis, references in enumerate(by_axis[: dataset.ndim]):
        # In a dataset that was copied from another file, the references lead nowhere, or to
        # anything.
        with contextlib.suppress(KeyError, ValueError, IndexError, RuntimeError):
            scale = h5py.h5r.dereference(references[0], dataset.id)
            if isinstance(scale, h5py.h5d.DatasetID) and h5py.h5ds.is_scale(scale):
                scales[axis] = h5py.Dataset(scale)
    return scales


def name_of(scale: h5py.Dataset) -> str:
    """Return the name that a dimension scale gives itself, or "" for any other dataset."""
    if scale.is_scale:
        return text_of(h5py.h5ds.get_scale_name(scale.id))
    return ""


def is_bare(scale: h5py.Dataset) -> bool:
    """Return whether this is the empty placeholder for a dimension without coordinates."""
    return name_of(scale).startswith("This is a netCDF dimension but not a netCDF variable")


def users_of(scale: h5py.Dataset) -> list[tuple[h5py.Dataset, int]]:
    """Return each variable that has this dimension, and on which axis."""
    return [(scale.file[user], int(axis)) for user, axis in scale.attrs.get("REFERENCE_LIST", ())]


def size_of(scale: h5py.Dataset) -> int:
    """Return the size of a dimension.

    The placeholder for an unlimited one doesn't grow with its variables.
    """
    return max([len(scale), *(user.shape[axis] for user, axis in users_of(scale))])


def full_shape(variable: h5py.Dataset) -> tuple[int, ...]:
    """Return a variable's shape in netCDF.

    Along an unlimited dimension, only as much is stored as was written.
    """
    shape = list(variable.shape)
    if None in variable.maxshape:
        for axis, (limit, scale) in enumerate(
            zip(variable.maxshape, scales_of(variable), strict=True)
        ):
            if limit is None and scale is not None:
                shape[axis] = max(shape[axis], size_of(scale) if is_bare(scale) else len(scale))
    return tuple(shape)


def own_name(stored: str) -> str:
    """Return the name of the variable that is stored under this one."""
    return stored.replace(_RENAMED, "")


def variable_named(file: h5py.File, name: str) -> str:
    """Return where a variable is stored.

    netCDF renames one that has the name of a dimension but other axes.
    """
    parent, last = posixpath.split(name)
    renamed = posixpath.join(parent, _RENAMED + last)
    return renamed if renamed in file else name
