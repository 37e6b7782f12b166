"""Columns that are kept as several datasets: sparse matrices, categories, nullable values and
offset arrays.
"""

import posixpath
from typing import NamedTuple

import h5py

from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column, has_rows
from torchdata_ext.hdf5.scan.codings import is_nullable
from torchdata_ext.hdf5.scan.opening import open_dataset, text_of


class ColumnForm(NamedTuple):
    """A form names the dataset that has a column's values in one source, and any that say where its
    rows lie.
    """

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
    if not all(member in group for member in ("data", "indices", "indptr")):
        return None
    if not has_rows(column) or column.offsets is not None or column.axis not in (-2, -1, 0, 1):
        raise DataError(
            f"{path}: {name!r} is a sparse matrix. It gives rows, so it takes neither whole nor "
            "offsets."
        )
    attributes, lines = group.attrs, len(group["indptr"]) - 1
    stated = attributes.get("shape", attributes.get("h5sparse_shape", group.get("shape")))
    if stated is None or len(stated) != 2:
        raise DataError(
            f"{path}: {name!r} looks like a sparse matrix, but has no attribute that gives its "
            "shape."
        )
    shape = [int(size) for size in stated[:]]
    kind = text_of(
        attributes.get(
            "encoding-type", attributes.get("h5sparse_format", attributes.get("format", ""))
        )
    )[:3]
    # 10x Genomics names no format, and stores by columns.
    major = {"csr": 0, "csc": 1}.get(
        kind, int(shape[1] == lines and (shape[0] != lines or "shape" in group))
    )
    if (
        shape[major] != lines
        or group["data"].shape != group["indices"].shape
        or group["data"].ndim != 1
    ):
        raise DataError(
            f"{path}: the parts of the sparse matrix {name!r} don't fit its shape {shape}. Write "
            "it again."
        )
    if major != column.axis % 2:
        if major == 0:
            problem = (
                "rows (CSR), so only those can be read one by one. Leave out axis=, or convert it "
                "with tocsc()"
            )
        elif is_by_cells(group):
            problem = (
                "columns (CSC), and as 10x Genomics writes it, those are the cells. Read it with "
                "Column(axis=1)"
            )
        else:
            problem = (
                "columns (CSC), so its rows can't be read one by one. Convert it with tocsr() and "
                "write it again"
            )
        raise DataError(f"{path}: {name!r} is a sparse matrix stored by {problem}.")
    others = {"offsets": posixpath.join(name, "indptr"), "indices": posixpath.join(name, "indices")}
    return ColumnForm(posixpath.join(name, "data"), others, shape[1 - major])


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
