"""What a writer says that its stored numbers stand for: CF's attributes, and anndata's categories and masks."""

import posixpath
import re
from typing import Any, NamedTuple

import h5py
import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.core.warning import warn
from torchdata_ext.hdf5.index.links import note_links
from torchdata_ext.hdf5.index.parts import Parts

_SINCE = re.compile(r"\s*([A-Za-z]+)\s+since\s+([-+]?\d.*)", re.DOTALL)
_CF_NAMES = (b"scale_factor", b"add_offset", b"units", b"dtype")
_DECODING_NAMES = (*_CF_NAMES, b"_FillValue", b"missing_value", b"_Unsigned", b"calendar")


class Packing(NamedTuple):
    """A packing holds the attributes of the CF conventions that bear on a dataset's values."""

    scale: Any = None
    offset: Any = None
    fills: tuple[Any, ...] = ()
    unsigned: str = ""
    """"true" or "false" if the stored type has the wrong sign, as in netCDF-3's types."""
    time: tuple[str, str, str] | None = None
    """The unit, the date that it counts from, and the calendar. A duration has only the unit."""
    is_bool: bool = False


class Categories(NamedTuple):
    """Categories are what the codes 0, 1, 2 and so on stand for in one source."""

    names: tuple[Any, ...]


class Characters(NamedTuple):
    """This says that the last axis holds the characters of a string, as in netCDF's arrays of `char`."""

    encoding: str


class Missing(NamedTuple):
    """This says which values of a nullable column are missing, with a bit for each row, or no bytes if none is."""

    bits: bytes


def is_nullable(group: h5py.Group) -> bool:
    return text_of(group.attrs.get("encoding-type", "")).startswith("nullable") and {"values", "mask"} <= group.keys()


def text_of(value: Any) -> str:
    """Return an attribute as text, however its writer stored that."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def coding_of(file: h5py.File, name: str, dataset: h5py.h5d.DatasetID, decode: bool) -> Any:
    """Return a dataset's coding. Without `decode`, that is only as much as a warning needs."""
    parent, last = posixpath.split(name)
    if last == "codes" and "categories" in file[parent or "/"]:
        note_links(file, listing := posixpath.join(parent, "categories"))
        if isinstance(file[listing], h5py.Group):
            note_links(file, f"{listing}/values")
        return _categories(file[listing])
    if last == "values" and is_nullable(file[parent or "/"]):
        return _missing(file, posixpath.join(parent, "mask"), dataset.shape)
    if decode and dataset.dtype.kind in "SO":
        return _characters(h5py.Dataset(dataset))
    if not h5py.h5a.get_num_attrs(dataset):
        return None
    names = [one.decode() for one in (_DECODING_NAMES if decode else _CF_NAMES) if h5py.h5a.exists(dataset, one)]
    found = _units_of_bounds(h5py.Dataset(dataset), last) if decode and "units" not in names else {}
    if not (names or found or h5py.h5a.exists(dataset, b"categories")):
        return None
    attributes = h5py.Dataset(dataset).attrs
    if isinstance(listed := attributes.get("categories"), h5py.Reference):  # As anndata wrote them before 0.8.
        return _categories(file[listed])
    return _packing(found | {one: attributes[one] for one in names}, file.filename, name)


def _missing(file: h5py.File, name: str, shape: tuple[int, ...]) -> Missing:
    note_links(file, name)
    mask = file[name][...]
    if mask.shape != shape or mask.ndim != 1:
        raise DataError(
            f"{file.filename}: {name!r} has the shape {mask.shape}, and its values {shape}. Write it again."
        )
    return Missing(np.packbits(mask).tobytes() if mask.any() else b"")


def _dimension(dataset: h5py.Dataset, axis: int) -> h5py.Dataset | None:
    """Return the dataset that stands for one of a netCDF variable's dimensions."""
    references = dataset.attrs.get("DIMENSION_LIST", ())
    return dataset.file[references[axis][0]] if len(references) and len(references[axis]) else None


def _characters(dataset: h5py.Dataset) -> Characters | None:
    """As in xarray, the last axis counts characters unless it has coordinates, or serves another purpose too."""
    if dataset.dtype != "S1" or not dataset.shape:
        return None
    if (dimension := _dimension(dataset, -1)) is not None:
        users = [(dataset.file[user], axis) for user, axis in dimension.attrs.get("REFERENCE_LIST", ())]
        is_bare = "not a netCDF variable" in text_of(dimension.attrs.get("NAME", ""))
        if not is_bare or any(user.dtype.kind != "S" or axis != user.ndim - 1 for user, axis in users):
            return None
    return Characters(text_of(dataset.attrs.get("_Encoding", "utf-8")))


def _units_of_bounds(dataset: h5py.Dataset, name: str) -> dict[str, Any]:
    """Return the units and calendar of the coordinate whose bounds this dataset holds, since CF lets it omit them."""
    if dataset.ndim != 2 or (coordinate := _dimension(dataset, 0)) is None:
        return {}
    is_bounds = text_of(coordinate.attrs.get("bounds", "")) == name
    return {one: coordinate.attrs[one] for one in ("units", "calendar") if is_bounds and one in coordinate.attrs}


def _categories(node: Any) -> Categories:
    values = (node["values"] if isinstance(node, h5py.Group) else node)[...].tolist()
    return Categories(tuple(text_of(value) if isinstance(value, bytes) else value for value in values))


def _packing(found: dict[str, Any], path: str, key: str) -> Packing | None:
    def numbers(name: str) -> list[Any]:
        values = np.asarray(found.get(name, ())).reshape(-1)
        if values.dtype.kind in "SUO" and values.size:  # Some writers give numbers as text.
            try:
                values = np.array([float(text_of(value)) for value in values])
            except ValueError:
                text = f"{path}: the {name} of {key!r} is {text_of(values)!r}, which is no number. Use decode=False."
                raise DataError(text) from None
        return list(values)

    since = _SINCE.match(text_of(found.get("units", "")))
    calendar = text_of(found.get("calendar", "standard")).lower()
    time = (since[1].lower(), since[2].strip(), calendar) if since else None
    if text_of(found.get("dtype", "")).startswith("timedelta64") and "units" in found:  # As xarray marks durations.
        time = text_of(found["units"]).lower(), "", ""
    packing = Packing(
        scale=next(iter(numbers("scale_factor")), None),
        offset=next(iter(numbers("add_offset")), None),
        fills=tuple(one for one in numbers("_FillValue") + numbers("missing_value") if not np.isnan(one)),
        unsigned=text_of(found.get("_Unsigned", "")).lower(),
        time=time,
        is_bool=text_of(found.get("dtype", "")) == "bool",
    )
    return None if packing == Packing() else packing


def warn_if_raw(parts: Parts) -> None:
    """Warn if a column that is not decoded is packed, or has numbers that mean other things from source to source."""
    problem = None
    first, kept = next(iter(parts.codings.items()), (0, None))
    for source, coding in parts.codings.items():
        if isinstance(coding, Packing) and (coding.scale not in (None, 1) or coding.offset not in (None, 0)):
            problem = f"{parts.where(source)} is packed with scale_factor and add_offset"
        elif isinstance(coding, Missing) and coding.bits:
            problem = f"{parts.where(source)} has missing values, with placeholders in their stead"
        elif isinstance(coding, Categories) and coding != kept:
            problem = f"{parts.where(first)} and {parts.where(source)} number their categories differently"
        elif isinstance(coding, Packing) and isinstance(kept, Packing) and coding.time != kept.time:
            problem = f"{parts.where(first)} and {parts.where(source)} count time in different units"
        if problem:
            return warn(
                f"{problem}, and you will get the raw numbers. Column({parts.key!r}, decode=True) gives the values "
                "that they stand for, and decode=False keeps them raw without this warning."
            )
