"""What a user asks of one key."""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeGuard, TypeVar

import numpy as np
import torch

from torchdata_ext.compose.fetch import NUMPY_DTYPES, TORCH_DTYPES
from torchdata_ext.core.pickles import upgrade
from torchdata_ext.storage.filenames import PathLike

WindowSpec = int | range | Sequence[int | range] | None
"""A window as users give it: over rows, or with an entry for each of the leading axes."""

_PAD_MODES = ("edge", "reflect")
_OF_THE_KEY = {"window", "pad", "stack", "concat"}

_Class = TypeVar("_Class", bound=type)


def _noting_keywords(cls: _Class) -> _Class:
    """Have a dataclass keep the keywords that it was called with, which its fields can't tell."""
    initialise = vars(cls)["__init__"]

    @functools.wraps(initialise)
    def noting(self: object, *arguments: Any, **options: Any) -> None:
        initialise(self, *arguments, **options)
        vars(self)["_keywords"] = tuple(options)

    cls.__init__ = noting  # type: ignore[misc]
    return cls


@_noting_keywords
@dataclass(frozen=True)
class Column:
    """A column names an HDF5 dataset, and says how to take a sample from it.

    Args:
        path: The dataset's path, relative to the source, which is a file or a group. `"."` is the
            source itself. It may also be a sparse matrix, which gives dense rows, or anndata's
            categories or nullable values. Of CSC matrices only 10x Genomics' is read, with
            `axis=1`. With `stack` or `concat` it is a list of datasets, and the other options apply
            to each. An entry may be a `Column` with options of its own, other than `window` and
            `pad`, though it can't set one back to its default.
        file: A function from a main file's `Path` to that of the companion file which has this
            dataset.
        align: `"linspace"` reads n rows beside m main rows at `linspace(0, n - 1, m)`, rounded
            down.
        dtype: A NumPy or torch dtype to convert numbers to, or `bytes` for opaque, string or uint8
            rows. A number outside its range is a `DataError`, and so is NaN for an integer. It
            rounds as NumPy's `astype` does. Strings of fixed size lose the zeros at their end.
        axis: The axis that counts samples, which then comes first. A tuple gives the dataset's axis
            for each entry of the window. The other axes stay whole, and all keep their places, so
            `(1, 2, 3)` gives patches of `[channel, z, y, x]`. A row is the dataset at one place on
            the first of these axes.
        window: This column's own window: a number of rows, or a `range` of them relative to the
            sample's row. A tuple of these is a patch over the leading axes, or those of `axis`. A
            range may have a step.
        pad: `"edge"`, `"reflect"` or a number, for the places of the window that lie outside the
            source or episode, on any of its axes. The words mean what they do in `numpy.pad`. It
            adds a mask that has the window's axes, in the order that they have in the sample. A
            dict gains it as `<name>_mask`, and in a tuple the field becomes a `(values, mask)`
            pair.
        whole: Every sample of a source gets the whole dataset.
        attribute: Every sample of a source gets this attribute of `path`.
        ragged: Shapes may differ from source to source, so a batch is a list. After a `transform`,
            it is collated like any other.
        select: A NumPy index, such as `np.s_[0, ::2]`, which is applied to each row. Only that part
            is read. It applies after a single `axis` and before a patch, on whose axes it must have
            rising slices. To add an axis, write `np.s_[None, ...]`. A sparse row, or one with
            `offsets`, is read whole first. For images it picks a file, and not pixels.
        decode: Give the values that the writer meant: CF's `scale_factor` and `add_offset` are
            applied, fill values and missing ones become NaN, times become seconds since 1970,
            durations become seconds, arrays of characters become strings, and categories become
            codes into `dataset.column(name).categories`. False gives the numbers as they are
            stored. `"image"` takes each row, or whole dataset, as a JPEG or PNG file that may be
            padded with zeros, and gives uint8 `[height, width, channels]`. The channels are the
            file's: grey or RGB, then any alpha. Palettes and CMYK give RGB, and EXIF's orientation
            is ignored. What OpenCV encoded comes out with red and blue exchanged, since it takes
            arrays as BGR. Images must have the shape of the first, unless `ragged`. One that is cut
            short, or has more than 8 bits or 100 million pixels, is a `DataError`. JPEG has no
            checksum, so damage within one may go unnoticed.
        offsets: The path of n + 1 offsets, which cut this flat dataset into n rows of varying
            length. They run from 0 to its length, and make no windows.
        fields: The members of a compound type to take, side by side on a last axis.
        categories: The names to number from 0, so that datasets of other files agree. It also gives
            codes for strings and numbers that are stored as such. A missing value is -1, and one
            that isn't listed is a `DataError`.
        join: `"position"` joins files, and the parts of a sum, although their genes, coordinates or
            units differ.
        stack: Put the datasets of `path` side by side on a new axis, at this place in a row. The
            window's first axis isn't counted, so 0 gives `[time, dataset, y, x]`. To put the new
            axis before that one too, count from the end: -4 gives `[dataset, z, y, x]`. They must
            be numbers of one shape, and get a type that holds them all. Each has its own cache.
        concat: Put them end to end on this axis of a row instead, which no patch may run over. A
            dataset that lacks just that axis takes one place on it, as a surface field does among
            pressure levels.

    `Column.SOURCE` gives a sample's position in `dataset.sources`, and `Column.ROW` its row there,
    or for patches the origin, as a vector.
    """

    SOURCE: ClassVar["Column"]
    ROW: ClassVar["Column"]

    path: "str | Sequence[str | Column]"
    _: KW_ONLY
    file: Callable[[Path], PathLike] | None = None
    align: Literal["linspace"] | None = None
    dtype: Any = None
    axis: int | Sequence[int] = 0
    window: WindowSpec = None
    pad: Literal["edge", "reflect"] | float | None = None
    whole: bool = False
    attribute: str | None = None
    ragged: bool = False
    select: Any = field(default=None, hash=False)
    decode: bool | Literal["image"] = True
    offsets: str | None = None
    fields: Sequence[str] | None = None
    categories: Sequence[Any] | None = None
    join: Literal["position"] | None = None
    stack: int | None = None
    concat: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "axis", _plain_axis(self.axis))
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
        if not isinstance(self.path, str):
            object.__setattr__(self, "path", tuple(self.path))
            _check_members(self)

    def _check_path(self) -> None:
        axes = [operator.index(axis) for axis in (self.stack, self.concat) if axis is not None]
        if isinstance(self.path, list | tuple):
            if len(axes) != 1:
                raise ValueError(
                    f"To make one key of {self.path!r}, give Column either stack= for a new axis "
                    "or concat= for one that they have."
                )
        elif not isinstance(self.path, str) or not self.path:
            raise TypeError(f"A key must be an HDF5 path or a Column, not {self.path!r}.")
        elif axes:
            raise ValueError(f"stack and concat take a list of datasets, such as [{self.path!r}].")

    def _check_options(self) -> None:
        self._check_path()
        if self.file is not None and not callable(self.file):
            raise TypeError("file must be a function from a main file's Path to its companion's.")
        if self.align not in (None, "linspace"):
            raise ValueError(f'align must be "linspace" or None, not {self.align!r}.')
        if not (self.pad in (None, *_PAD_MODES) or isinstance(self.pad, Real)):
            raise ValueError(f'pad must be "edge", "reflect" or a number, not {self.pad!r}.')
        row_options = self.align, self.axis, self.window, self.pad
        if not has_rows(self) and row_options != (None, 0, None, None):
            raise ValueError(
                "A whole dataset or an attribute has no rows, so it takes no align, axis, window "
                "or pad."
            )
        if not has_rows(self) and (self.select is not None or self.offsets is not None):
            raise ValueError(
                "A whole dataset or an attribute has no rows, so it takes neither select nor "
                "offsets."
            )
        if self.offsets is not None and not (isinstance(self.offsets, str) and self.offsets):
            raise TypeError(f"offsets must be the path of a dataset, not {self.offsets!r}.")
        if self.decode not in (True, False, "image"):
            raise ValueError(f'decode must be True, False or "image", not {self.decode!r}.')
        if self.decode == "image":
            self._check_image_options()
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

    def _check_image_options(self) -> None:
        is_uint8 = self.dtype is None or (self.dtype is not bytes and as_dtype(self.dtype) == "u1")
        others = self.attribute, self.fields, self.categories
        if not is_uint8 or any(option is not None for option in others):
            raise ValueError(
                'decode="image" gives uint8 from a dataset, so it goes with none of dtype, '
                "attribute, fields and categories. Convert the pixels in a batch_transform."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_keywords"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle keeps its meaning, and one that has None for `decode` stands for the stored
        # numbers.
        vars(self).update(upgrade("Column", state), decode=state.get("decode") or False)


class Identity(Column):
    """This column is read from no file: it is `Column.SOURCE` or `Column.ROW`."""


def members_of(column: Column) -> list[Column]:
    """Return a column for each dataset of a key. Unless it joins several, that is itself."""
    if isinstance(column.path, str):
        return [column]
    members = []
    for entry in column.path:
        own = _given_options(entry) if isinstance(entry, Column) else {"path": entry}
        members.append(dataclasses.replace(column, stack=None, concat=None, **own))
    return members


def _given_options(column: Column) -> dict[str, Any]:
    options = {}
    for option in dataclasses.fields(Column):
        value = getattr(column, option.name)
        # By type too, since NumPy's float64 is equal to None.
        if type(value) is not type(option.default) or value != option.default:
            options[option.name] = value
    return options


def _check_defaults(entry: Column, outer: Column) -> None:
    """Refuse an entry that spells out a default, since it would get the outer column's value."""
    inherited = _given_options(outer).keys() - _given_options(entry).keys() - _OF_THE_KEY
    for name in vars(entry).get("_keywords", ()):
        if name in inherited:
            raise ValueError(
                f"{entry.path!r} has {name}={getattr(entry, name)!r}, which is the default, and so "
                f"can't undo the {name} of the Column around it. Move that to the other entries."
            )


def _check_members(column: Column) -> None:
    if not column.path:
        raise ValueError("stack and concat need at least one dataset.")
    for entry in column.path:
        is_column = type(entry) is Column and isinstance(entry.path, str)
        if not (is_column or isinstance(entry, str)):
            raise TypeError(f"stack and concat take paths, or Columns of one path, not {entry!r}.")
        if isinstance(entry, Column) and (entry.window is not None or entry.pad is not None):
            raise ValueError(
                f"The datasets of one key share their window and pad, so move those from "
                f"{entry.path!r} to the Column around it."
            )
        if isinstance(entry, Column):
            _check_defaults(entry, column)
    members = members_of(column)
    if any(member.ragged or member.offsets is not None for member in members):
        raise ValueError(
            "stack and concat need rows of one shape, so they go with neither ragged nor offsets. "
            "Give each dataset a key of its own."
        )
    if len(set(map(has_rows, members))) > 1:
        raise ValueError(
            "stack and concat can't join rows with a whole dataset or an attribute. Give that a "
            "key of its own."
        )


def path_of(column: Column) -> str:
    """Return the path of a column that has one dataset, as all do that `members_of` gives."""
    assert isinstance(column.path, str)
    return column.path


def sample_axis(column: Column) -> int:
    """Return the dataset's axis that counts samples, which may be negative."""
    return column.axis[0] if isinstance(column.axis, Sequence) else int(column.axis)


def patch_axes(column: Column, ndim: int) -> tuple[int, ...] | None:
    """Return the axis of a row for each entry of the window after the first, if `axis` tells.

    Args:
        ndim: The dataset's number of axes.
    """
    if not isinstance(column.axis, Sequence):
        return None
    first, *later = (axis % ndim for axis in column.axis)
    return tuple(axis if axis < first else axis - 1 for axis in later)


def _plain_axis(axis: Any) -> int | tuple[int, ...]:
    try:
        if not np.ndim(axis):
            return operator.index(axis)
        axes = tuple(map(operator.index, axis))
    except TypeError:
        raise TypeError(f"axis must be a number, or a tuple of numbers, not {axis!r}.") from None
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis must name at least one axis, and each only once, not {axis!r}.")
    return axes


def has_rows(column: Column) -> bool:
    """Return whether a column has a value for each row, rather than one for each source."""
    return not (column.whole or column.attribute is not None)


def is_decoded(column: Column) -> bool:
    """Return whether a column follows its dataset's attributes. Bytes and members never do."""
    return bool(column.decode) and column.dtype is not bytes and column.fields is None


def as_stored(column: Column) -> Column:
    """Return the column that a scan looks for, which for images is that of their bytes."""
    if column.decode != "image":
        return column
    return dataclasses.replace(column, decode=True, dtype=bytes)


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
