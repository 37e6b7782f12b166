"""What the writers of HDF5 files mean: which arrays are data, and which axis counts samples."""

import dataclasses
import pickletools
import posixpath
import re

import h5py

from torchdata_ext.cli.inspect.arrays import Candidate, attribute_of
from torchdata_ext.core.display import listing
from torchdata_ext.hdf5.scan import netcdf
from torchdata_ext.hdf5.scan.opening import text_of

_TIME = re.compile(r"(valid_)?time|t", re.IGNORECASE)
_ANNDATA_PARTS = {
    "layers": "another version of X",
    "raw": "another version of X",
    "obsp": "a graph over the cells",
    "uns": "not per cell",
}


def writer_of(file: h5py.File, found: list[Candidate]) -> str | None:
    """Return the name of the program or convention that a file follows, if we know it."""
    has_anndatas_parts = all(name in file for name in ("X", "obs", "var"))
    if has_anndatas_parts or attribute_of(file, "encoding-type") == "anndata":
        return "anndata"
    if all(name in file for name in ("matrix", "row_attrs", "col_attrs")):
        return "loom"
    if "t0_fields" in file and "dimensions" in file:
        return "The Well"
    if "_NCProperties" in file.attrs or any(one.attribute("_Netcdf4Dimid") for one in found):
        return "netCDF"
    if any(one.attribute("MATLAB_class") for one in found):
        return "MATLAB"
    return "pandas" if any(_pandas_type(one) for one in found) else None


def interpret(writer: str | None, found: list[Candidate]) -> list[Candidate]:
    """Return the candidates as that writer means them."""
    if writer == "netCDF":
        return _netcdf(found)
    if writer == "pandas":
        return [part for one in found for part in _pandas(one)]
    if writer is not None:
        adjust = {"anndata": _anndata, "loom": _loom, "The Well": _well, "MATLAB": _matlab}[writer]
        for one in found:
            adjust(one)
    return found


def _anndata(one: Candidate) -> None:
    part = one.name.partition("/")[0]
    one.dimension, one.rank = "cells", int(one.name == "X")
    if part.startswith("var"):
        one.unfit = "per gene"
    elif part not in ("X", "obs", "obsm"):
        one.unfit = _ANNDATA_PARTS.get(part, "not per cell")
    elif "__categories/" in one.name:
        one.unfit = "the names of categories"
    elif one.attribute("encoding-type").startswith("nullable"):
        one.note = "gives NaN, or among strings None, where a value is missing"
    elif one.attribute("encoding-type") == "categorical" or one.attribute("categories"):
        one.note = f"gives positions in dataset.column({one.name!r}).categories"


def _loom(one: Candidate) -> None:
    one.dimension, one.rank = "cells", int(one.name == "matrix")
    if one.name == "matrix":
        one.options["axis"] = 1
    elif one.name.startswith("layers/"):
        one.unfit = "another version of the matrix"
    elif not one.name.startswith("col_attrs/"):
        one.unfit = "not per cell"


def _well(one: Candidate) -> None:
    is_constant = one.attribute("sample_varying") in ("False", "0")
    if is_constant or one.name.startswith("boundary_conditions/"):
        one.unfit = "no part of a trajectory"


def _matlab(one: Candidate) -> None:
    shape = one.stored_shape
    if one.name.startswith("#") or one.attribute("MATLAB_class") == "cell":
        one.unfit = "part of a cell array or an object"
    elif one.node is not None and attribute_of(one.node.parent, "MATLAB_sparse"):
        one.unfit = "part of a sparse matrix. Save it with full()"
    elif one.attribute("MATLAB_empty"):
        one.unfit = "empty"
    elif one.attribute("MATLAB_class") == "char":
        one.unfit = "MATLAB's text"
    elif len(shape) == 2 and shape[1] >= shape[0]:
        # MATLAB stores its axes in reverse, so its rows are the last axis here.
        one.options["axis"] = -1


def _dimensions(one: Candidate) -> list[str]:
    if one.attribute("CLASS") == "DIMENSION_SCALE":
        return [one.node.name] + [""] * (one.node.ndim - 1)
    return [axis[0].name if len(axis) else "" for axis in one.node.dims]


def _is_time(file: h5py.File, dimension: str) -> bool:
    if not dimension:
        return False
    if _TIME.fullmatch(posixpath.basename(dimension)):
        return True
    return " since " in attribute_of(file[dimension], "units")


def _netcdf(found: list[Candidate]) -> list[Candidate]:
    """Take samples along time if a variable has it, or else along the largest's first dimension."""

    def is_dataset(one: Candidate) -> bool:
        return isinstance(one.node, h5py.Dataset)

    found = [one for one in found if not (is_dataset(one) and netcdf.is_bare(one.node))]
    arrays = [one for one in found if is_dataset(one) and one.stored_shape and one.nbytes]
    bounds = {one.attribute("bounds") for one in found}
    coordinates = {name for one in found for name in one.attribute("coordinates").split()}
    for one in arrays:
        name = posixpath.basename(one.name)
        if name in bounds:
            one.unfit = "the bounds of a coordinate"
        if name in coordinates or one.attribute("CLASS") == "DIMENSION_SCALE":
            one.rank = -1
        elif any(_is_time(one.node.file, dimension) for dimension in _dimensions(one)):
            one.rank = 1
    usable = [one for one in arrays if not one.unfit]
    if not usable:
        return found
    main = max(usable, key=lambda one: (one.rank, one.nbytes))
    dimensions = _dimensions(main)
    along = next((name for name in dimensions if _is_time(main.node.file, name)), dimensions[0])
    if along:
        for one in arrays:
            _take_along(one, along)
    return found


def _take_along(one: Candidate, along: str) -> None:
    """Make a netCDF variable's samples run along a dimension, or mark it as unfit."""
    dimensions = _dimensions(one)
    if along not in dimensions:
        one.unfit = one.unfit or f"not along {along.lstrip('/')!r}"
        return
    one.dimension = along
    if dimensions[0] != along:
        one.options["axis"] = dimensions.index(along)
    if one.node.name == along:  # A sample's own time or place is worth having beside it.
        one.unfit = ""
    if " since " in one.attribute("units"):
        one.note = "gives seconds since 1970"
    elif one.attribute("dtype").startswith("timedelta64"):
        one.note = "gives seconds"


def _pandas_type(one: Candidate) -> str:
    if one.node is None:
        return ""
    return attribute_of(one.node.parent, "pandas_type")


def _pandas(one: Candidate) -> list[Candidate]:
    kind = _pandas_type(one)
    if not kind:
        return [one]
    frame, last = posixpath.split(one.name)
    one.dimension = frame
    if kind.endswith("_table"):
        if re.search(r"/meta/[^/]+/meta$", frame):
            one.unfit = "the names of categories"
        if one.unfit or not one.node.dtype.names:
            return [one]
        return _pandas_table(one)
    if not re.fullmatch(r"(block\d+_)?values", last):
        one.unfit = "pandas' index and column names"
        return [one]
    items = one.node.parent.get(last.replace("values", "items")) if last != "values" else None
    names = []
    if items is not None and not items.dtype.hasobject:
        names = [text_of(name) for name in items[...].tolist()]
    # pandas stores one dummy value for an empty array, and the true shape here.
    if one.attribute("shape"):
        one.unfit = "empty"
    elif one.attribute("PSEUDOATOM") == "object":
        what = listing(names, len(names)) or "it"
        one.unfit = f"pandas pickled {what}. Write text with format='table'"
    elif names:
        one.note = _columns_note(names, one.attribute("value_type"))
    return [one]


def _member_kind(table: Candidate, name: str) -> str:
    """Return "index", "text" or "category" for a member of a table, or else its type of number."""
    if name == "index":
        return "index"
    if table.node.dtype[name].base.kind not in "biufc":
        return "text"
    if table.attribute(f"{name}_meta") == "category":
        return "category"
    return table.attribute(f"{name}_dtype")


def _pandas_table(table: Candidate) -> list[Candidate]:
    """Split a table into a key for each type of number, since a tensor has one type.

    pandas' fixed format does the same.
    """
    dtype = table.node.dtype
    members: dict[str, list[str]] = {}
    for name in dtype.names:
        members.setdefault(_member_kind(table, name), []).append(name)
    remedy = "Without fields=, a sample is a dict of all the members"
    parts = []
    for kind, names in members.items():
        columns = []
        for name in names:
            columns += _listed(table.attribute(f"{name}_kind")) or [name]
        one = dataclasses.replace(table, options={"fields": names})
        one.note = _columns_note(columns, kind)
        one.nbytes = table.stored_shape[0] * sum(dtype[name].itemsize for name in names)
        one.is_local = kind == "category"
        if kind == "index":
            one.unfit = f"its index. {remedy}"
        elif kind == "text":
            one.unfit = f"the text in {listing(columns, len(columns))}. {remedy}"
        parts.append(one)
    return parts


def _listed(pickled: str) -> list[str]:
    """Return the names in a list that PyTables pickled.

    Loading the pickle could run code from the file.
    """
    try:
        steps = list(pickletools.genops(pickled.encode(errors="surrogateescape")))
    except ValueError:
        return []
    wanted = ("UNICODE", "STRING", "INT", "LONG", "FLOAT")
    return [str(value) for code, value, _ in steps if code.name in wanted]


def _columns_note(names: list[str], kind: str) -> str:
    noun = "columns" if len(names) > 1 else "column"
    note = f"has the {noun} {listing(names, len(names))}"
    if kind == "category":
        return f"{note}, as codes that each file numbers in its own way"
    if kind.startswith(("datetime64", "timedelta64")):
        return f"{note}, as the integers of {kind}"
    return note
