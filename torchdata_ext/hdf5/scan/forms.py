"""Columns kept as several datasets: sparse matrices, categories, nullable values and offsets."""

import posixpath
from typing import Any, NamedTuple

import h5py

from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, has_rows, sample_axis
from torchdata_ext.hdf5.scan.codings import is_nullable
from torchdata_ext.hdf5.scan.opening import open_dataset, text_of


class ColumnForm(NamedTuple):
    """A form names the dataset with a column's values, and any that say where its rows lie."""

    values: str
    others: dict[str, str]
    width: int | None = None
    """The length of a dense row, if this is a sparse matrix."""


def is_by_cells(matrix: h5py.Group) -> bool:
    """Return whether a sparse matrix is 10x Genomics', whose columns are cells.

    Anyone else's rows are the samples.
    """
    return "shape" in matrix and "encoding-type" not in matrix.attrs


def group_form(column: Column, group: h5py.Group, name: str, path: str) -> ColumnForm | None:
    """Return the form of a group that stands for one array, or None if it is an ordinary group."""
    if "codes" in group and "categories" in group:
        return ColumnForm(posixpath.join(name, "codes"), {})
    if is_nullable(group):
        return ColumnForm(posixpath.join(name, "values"), {})
    if all(member in group for member in ("data", "indices", "indptr")):
        return _sparse_form(column, group, name, path)
    return None


def _sparse_form(column: Column, group: h5py.Group, name: str, path: str) -> ColumnForm:
    axis = sample_axis(column)
    if not has_rows(column) or column.offsets is not None or axis not in (-2, -1, 0, 1):
        raise DataError(
            f"{path}: {name!r} is a sparse matrix. It gives rows, so it takes neither whole nor "
            "offsets."
        )
    stated = _first_attribute(group, "shape", "h5sparse_shape", default=group.get("shape"))
    if stated is None or len(stated) != 2:
        raise DataError(
            f"{path}: {name!r} looks like a sparse matrix, but has no attribute that gives its "
            "shape."
        )
    shape = [int(size) for size in stated[:]]
    lines = len(group["indptr"]) - 1
    major = _major_axis(group, shape, lines)
    data = group["data"]
    if shape[major] != lines or data.shape != group["indices"].shape or data.ndim != 1:
        raise DataError(
            f"{path}: the parts of the sparse matrix {name!r} don't fit its shape {shape}. Write "
            "it again."
        )
    if major != axis % 2:
        problem = _other_axis(group, major)
        raise DataError(f"{path}: {name!r} is a sparse matrix stored by {problem}.")
    others = {"offsets": posixpath.join(name, "indptr"), "indices": posixpath.join(name, "indices")}
    return ColumnForm(posixpath.join(name, "data"), others, shape[1 - major])


def _first_attribute(group: h5py.Group, *names: str, default: Any) -> Any:
    return next((group.attrs[name] for name in names if name in group.attrs), default)


def _major_axis(matrix: h5py.Group, shape: list[int], lines: int) -> int:
    """Return the axis whose lines are stored one after another."""
    stated = _first_attribute(matrix, "encoding-type", "h5sparse_format", "format", default="")
    kind = text_of(stated)[:3]
    if kind in ("csr", "csc"):
        return int(kind == "csc")
    # 10x Genomics names no format, and stores by columns.
    return int(shape[1] == lines and (shape[0] != lines or "shape" in matrix))


def _other_axis(matrix: h5py.Group, major: int) -> str:
    """Say how a matrix is stored that the user wants to read the other way, and what to do."""
    if major == 0:
        return (
            "rows (CSR), so only those can be read one by one. Leave out axis=, or convert it "
            "with tocsc()"
        )
    if is_by_cells(matrix):
        return (
            "columns (CSC), and as 10x Genomics writes it, those are the cells. Read it with "
            "Column(axis=1)"
        )
    return (
        "columns (CSC), so its rows can't be read one by one. Convert it with tocsr() and "
        "write it again"
    )


def mixed_forms(name: str, first: object, other: object) -> DataError:
    """Make the error for two sources, of which one has a column sparse and the other dense."""
    return DataError(
        f"{name!r} is a sparse matrix in only one of {first} and {other}. Convert one."
    )


def check_offsets(
    file: h5py.File, name: str, path: str, flat_name: str, flat_rows: int, *, is_sparse: bool
) -> None:
    """Check that a dataset is the n + 1 offsets into a flat one.

    A sparse matrix may have room to spare at its end.
    """
    offsets = h5py.Dataset(open_dataset(file, name, path))
    if offsets.dtype.kind not in "iu" or offsets.ndim != 1 or not len(offsets):
        raise DataError(
            f"{path}: {name!r} is {offsets.dtype}{list(offsets.shape or ())}, but offsets are n + "
            "1 integers in a row."
        )
    first, last = int(offsets[0]), int(offsets[-1])
    if last > flat_rows:
        raise DataError(
            f"{path}: {name!r} ends at {last:,}, but {flat_name!r} has only {flat_rows:,} rows."
        )
    lacking = []
    if first != 0:
        lacking.append(f"the first offset, 0, and begins at {first:,}")
    if last < flat_rows and not is_sparse:
        lacking.append(f"the last offset, {flat_rows:,}, and ends at {last:,}")
    if lacking:
        raise DataError(
            f"{path}: {name!r} lacks {', and '.join(lacking)}, so some rows of {flat_name!r} would "
            "be in no sample. Write n + 1 offsets for n samples, and not their starts, ends or "
            "lengths alone."
        )
