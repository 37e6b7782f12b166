"""What a user asks of one key."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeGuard

import numpy as np
import torch

from torchdata_ext.compose.fetch import NUMPY_DTYPES, TORCH_DTYPES
from torchdata_ext.storage.filenames import PathLike

WindowSpec = int | range | Sequence[int | range] | None
"""A window as users give it: over rows, or with an entry for each of the leading axes."""


@dataclass(frozen=True)
class Column:
    """A column names an HDF5 dataset, and says how to take a sample from it.

    Args:
        path: The dataset's path, relative to the source, which is a file or a group. `"."` is the
            source itself. It may also be a sparse matrix, which gives dense rows, or anndata's
            categories or nullable values.
        file: A function from a main file's `Path` to that of the companion file which has this
            dataset.
        align: `"linspace"` reads n rows beside m main rows at `linspace(0, n - 1, m)`, rounded
            down.
        dtype: A NumPy or torch dtype to convert numbers to, or `bytes` for opaque, string or uint8
            rows. A number outside its range is a `DataError`, and so is NaN for an integer.
        axis: The axis that counts samples.
        window: This column's own window: a number of rows, or a `range` of them relative to the
            sample's row. A tuple of these is a patch over the leading axes.
        pad: `"edge"` or a number, for the places of the window that lie outside the source, on any
            of its axes. It adds a mask of the window's shape.
        whole: Every sample of a source gets the whole dataset.
        attribute: Every sample of a source gets this attribute of `path`.
        ragged: Shapes may differ from source to source, so a batch is a list. After a `transform`,
            it is collated like any other.
        select: A NumPy index, such as `np.s_[0, ::2]`, which is applied to each row. Only that part
            is read.
        decode: Give the values that the writer meant: CF's `scale_factor` and `add_offset` are
            applied, fill values and missing ones become NaN, times become seconds since 1970,
            durations become seconds, arrays of characters become strings, and categories become
            codes into `dataset.column(name).categories`. False gives the numbers as they are
            stored.
        offsets: The path of n + 1 offsets, which cut this flat dataset into n rows of varying
            length.
        fields: The members of a compound type to take, side by side on a last axis.
        categories: The names to number from 0, so that datasets of other files agree. It also gives
            codes for strings and numbers that are stored as such. A missing value is -1, and one
            that isn't listed is a `DataError`.
        join: `"position"` joins files, and the parts of a sum, although their genes, coordinates or
            units differ.

    `Column.SOURCE` gives a sample's position in `dataset.sources`, and `Column.ROW` its row there,
    or for patches the origin, as a vector.
    """

    SOURCE: ClassVar["Column"]
    ROW: ClassVar["Column"]

    path: str
    _: KW_ONLY
    file: Callable[[Path], PathLike] | None = None
    align: Literal["linspace"] | None = None
    dtype: Any = None
    axis: int = 0
    window: WindowSpec = None
    pad: Literal["edge"] | float | None = None
    whole: bool = False
    attribute: str | None = None
    ragged: bool = False
    select: Any = field(default=None, hash=False)
    decode: bool = True
    offsets: str | None = None
    fields: Sequence[str] | None = None
    categories: Sequence[Any] | None = None
    join: Literal["position"] | None = None

    def __post_init__(self) -> None:
        self._check_options()
        # As plain values, which compare and print in full, and which the caller can't change later.
        if is_patch(self.window):
            object.__setattr__(self, "window", tuple(self.window))
        if self.select is not None:
            object.__setattr__(self, "select", _plain_index(self.select))
        if self.fields is not None:
            object.__setattr__(self, "fields", _member_names(self.fields, self.dtype))
        if self.categories is not None:
            object.__setattr__(self, "categories", _category_names(self.categories))

    def _check_options(self) -> None:
        if not isinstance(self.path, str) or not self.path:
            raise TypeError(f"A key must be an HDF5 path or a Column, not {self.path!r}.")
        if self.file is not None and not callable(self.file):
            raise TypeError("file must be a function from a main file's Path to its companion's.")
        if self.align not in (None, "linspace"):
            raise ValueError(f'align must be "linspace" or None, not {self.align!r}.')
        if not (self.pad in (None, "edge") or isinstance(self.pad, Real)):
            raise ValueError(f'pad must be "edge" or a number, not {self.pad!r}.')
        row_options = self.align, self.axis, self.window, self.pad
        if not has_rows(self) and row_options != (None, 0, None, None):
            raise ValueError(
                "A whole dataset or an attribute has no rows, so it takes no align, axis, window "
                "or pad."
            )
        operator.index(self.axis)
        if not has_rows(self) and (self.select is not None or self.offsets is not None):
            raise ValueError(
                "A whole dataset or an attribute has no rows, so it takes neither select nor "
                "offsets."
            )
        if self.offsets is not None and not (isinstance(self.offsets, str) and self.offsets):
            raise TypeError(f"offsets must be the path of a dataset, not {self.offsets!r}.")
        if self.decode not in (True, False):
            raise ValueError(f"decode must be True or False, not {self.decode!r}.")
        if self.join not in (None, "position"):
            raise ValueError(f'join must be "position" or None, not {self.join!r}.')
        if self.categories is not None and not is_decoded(self):
            raise ValueError(
                "categories numbers decoded values, so it goes with none of decode=False, fields "
                "and bytes."
            )
        as_patch(self.window)
        if self.dtype is not bytes:
            as_dtype(self.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle keeps its meaning, and one that has None for `decode` stands for the stored
        # numbers.
        vars(self).update(state, decode=bool(state.get("decode")))


class Identity(Column):
    """This column is read from no file: it is `Column.SOURCE` or `Column.ROW`."""


def has_rows(column: Column) -> bool:
    """Return whether a column has a value for each row, rather than one for each source."""
    return not (column.whole or column.attribute is not None)


def is_decoded(column: Column) -> bool:
    """Return whether a column follows its dataset's attributes. Bytes and members never do."""
    return column.decode and column.dtype is not bytes and column.fields is None


def _plain_index(index: Any) -> Any:
    def plain(step: Any) -> Any:
        if step is None or step is Ellipsis or isinstance(step, slice):
            return step
        array = np.asarray(step)
        if array.dtype.kind not in "biu" and array.size:
            raise TypeError(f"select must be a NumPy index, such as np.s_[0, :10], not {index!r}.")
        return array.tolist()

    if isinstance(index, tuple):
        return tuple(map(plain, index))
    return plain(index)


def _member_names(fields: Sequence[str], dtype: Any) -> tuple[str, ...]:
    names = (fields,) if isinstance(fields, str) else tuple(fields)
    if not names or not all(isinstance(name, str) for name in names) or dtype is bytes:
        raise ValueError(
            f"fields must name members of a compound type that are numbers, not {fields!r}."
        )
    return names


def _category_names(categories: Any) -> tuple[Any, ...]:
    if isinstance(categories, str | bytes | Set) or not isinstance(categories, Iterable):
        raise TypeError(
            f"categories must be a list of names, in the order of their codes, not {categories!r}."
        )
    names = tuple(name.item() if isinstance(name, np.generic) else name for name in categories)
    for name, count in Counter(names).items():
        if count > 1 or not isinstance(name, str | Real) or name != name:
            raise ValueError(
                "categories must be strings or numbers, each once and none missing, but it has "
                f"{name!r}."
            )
    return names


def is_patch(window: WindowSpec) -> TypeGuard[Sequence[int | range]]:
    """Return whether a window has an entry for each axis, rather than being one over rows."""
    return isinstance(window, Sequence) and not isinstance(window, range)


def as_patch(window: WindowSpec) -> tuple[range, ...]:
    """Return a window's places on each axis, counted from the sample's own.

    No window has no axes.
    """
    if window is None:
        return ()
    sizes: Any = window if is_patch(window) else [window]
    patch = tuple(map(_places, sizes))
    if not patch or any(not places or places.step < 0 for places in patch):
        raise ValueError(
            "window must be a positive number or a rising range, or a tuple of these, not "
            f"{window!r}."
        )
    return patch


def _places(size: int | range) -> range:
    return size if isinstance(size, range) else range(operator.index(size))


def as_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Return a NumPy or torch dtype as NumPy's, in this machine's byte order."""
    if dtype is None:
        return None
    if isinstance(dtype, torch.dtype):
        found = NUMPY_DTYPES.get(dtype)
    else:
        found = np.dtype(dtype).newbyteorder("=")
    if found is None or found not in TORCH_DTYPES:
        raise ValueError(
            f"dtype must be a type of number that both NumPy and torch have, not {dtype!r}."
        )
    return np.dtype(found.str)


Column.SOURCE = Identity("source", whole=True, decode=False)
Column.ROW = Identity("row", whole=True, decode=False)
