"""From a manifest's cells to where each array lies, and how it is stored there."""

import functools
import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import short_repr
from torchdata_ext.speech.manifests.records import Block, ManifestRecord, Records
from torchdata_ext.speech.manifests.text import bad_line
from torchdata_ext.speech.manifests.values import cells, is_unknown

PACKED_ARRAYS = "array_fields"
"""The key under which `pack` lists those of a line's entries that are arrays, and not audio."""

TAKEN = ("audio", "audio_filepath", "sample_rate", "text", "id", "duration", "origin")
"""The names that a sample or a packed line needs for itself."""

_UNITS = re.compile(r"\s*-?[0-9]++(?:\s++-?[0-9]++)*+\s*")
_LOOKED_AT = 20  # Records that show whether a column has arrays.


class ArrayLayout(NamedTuple):
    """A layout says how some bytes hold an array, and which part of that is meant."""

    encoding: str = "npy"
    """It is "npy", "lilcom", or "list" for bare numbers of a `dtype` and a `shape`."""
    dtype: str = ""
    shape: Sequence[int] = ()
    chunks: Sequence[int] = ()
    """Where lilcom's pieces begin and the last ends, unless all the bytes are one piece."""
    axis: int = 0
    first: int = 0
    frames: int | None = None
    """How many steps along `axis` are meant from `first` on, as far as there are any."""
    repeats_last: bool = False
    """Whether to repeat the last frame if one is missing, as lhotse does for features."""

    def length_from(self, stored: int) -> int:
        """Return the length of the part's first axis, given that of the whole."""
        if self.frames is None or self.axis:
            return stored
        there = min(self.frames, max(stored - self.first, 0))
        if self.repeats_last and 0 < there == self.frames - 1:
            return self.frames
        return there


@functools.lru_cache(4096)
def layout_in(text: str) -> ArrayLayout:
    """Return the layout that an index keeps as this text, which is empty for a whole .npy file."""
    return ArrayLayout(*json.loads(text or "[]"))


class ArrayCell(NamedTuple):
    """This is an array at a `path`, or with its bytes in `data`.

    With no `length` it is measured.
    """

    path: str = ""
    layout: ArrayLayout | None = None
    length: float = math.nan
    data: bytes = b""


def narrowed(values: Array) -> Array:
    """Return integers in the smallest type that holds them, and other arrays as they are."""
    if values.dtype.kind not in "iu":
        return values
    least, most = int(values.min(initial=0)), int(values.max(initial=0))
    for dtype in (np.int8, np.int16, np.uint16, np.int32):
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return values.astype(dtype)
    return values


def _inline(cell: Any) -> ArrayCell:
    values = np.asarray(cell)
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise ValueError
    if not values.size:  # NumPy takes an empty list for one of floats.
        values = values.astype(np.int8)
    elif values.dtype.kind == "f":
        values = values.astype(np.float32)
    values = narrowed(values)
    layout = ArrayLayout("list", values.dtype.str, values.shape)
    return ArrayCell(layout=layout, length=len(values), data=values.tobytes())


def _array_cell(cell: Any) -> ArrayCell | None:
    if isinstance(cell, ArrayCell):
        return cell
    if is_unknown(cell):
        return None
    if not isinstance(cell, str):
        return _inline(cell)
    # A table has only text.
    if cell.startswith("[") and cell.endswith("]"):
        return _inline(json.loads(cell))
    if _UNITS.fullmatch(cell):
        return _inline(list(map(int, cell.split())))
    return ArrayCell(cell)


def array_block(path: str, some: Records, name: str, keys: list[str]) -> tuple[Block, int]:
    """Return where the records have one field's arrays, and how many records have one."""
    found, present = [], 0
    for number, cell in zip(some.numbers, cells(some.records, keys), strict=True):
        try:
            array = _array_cell(cell)
        except (ValueError, TypeError, RecursionError):
            problem = (
                f"{name!r} is {short_repr(cell)}, which is neither the path of a .npy file nor a "
                "list of numbers, or of such lists of one length"
            )
            remedy = "Correct it, or name only the fields that hold arrays with array_fields=."
            raise bad_line(path, number, problem, remedy) from None
        present += array is not None
        found.append(array or ArrayCell(length=0))
    times = {
        "length": np.array([one.length for one in found], np.float64),
        "is_float": np.array([_is_list_of_floats(one) or np.nan for one in found], np.float64),
    }
    block = Block(
        numbers=some.numbers,
        paths=[one.path for one in found],
        times=times,
        fields=[json.dumps(one.layout) if one.layout else "" for one in found],
        inline=[one.data for one in found],
    )
    return block, present


def has_array(block: Block, position: int) -> bool:
    """Return whether a row of a block that `array_block` made has an array."""
    return bool(block.paths[position] or (block.fields and block.fields[position]))


def _is_list_of_floats(cell: ArrayCell) -> bool:
    return cell.layout is not None and "f" in cell.layout.dtype


def is_npy_path(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lower().endswith(".npy")


def field_name(key: str) -> str:
    """Return the name by which to ask for a column, such as "codes" for a tar's "codes.npy"."""
    name = key.removesuffix(".npy")
    return key if name in TAKEN else name


def _is_inline_array(cell: list[Any]) -> bool:
    try:
        return np.asarray(cell).dtype.kind in "iuf"
    except ValueError:  # It is ragged.
        return False


def _are_inline_arrays(filled: list[Any]) -> bool:
    """Return whether the first lists that aren't empty are arrays."""
    telling = (cell for cell in filled if isinstance(cell, list) and cell)
    first = list(itertools.islice(telling, _LOOKED_AT))
    return bool(first) and all(map(_is_inline_array, first))


def like_arrays(records: Sequence[ManifestRecord], keys: list[str], *, lists: bool) -> list[str]:
    """Return the names of the fields that hold stored arrays, or with `lists` inline ones too."""
    listed = [cell for cell in cells(records, [PACKED_ARRAYS]) if isinstance(cell, list)]
    if listed:
        return list(dict.fromkeys(str(name) for cell in listed for name in cell))
    names = []
    for key in keys:
        filled = [cell for cell in cells(records, [key]) if not is_unknown(cell)]
        # Stored arrays may have lists among them, such as a table's empty rows.
        rest = [cell for cell in filled if not (isinstance(cell, ArrayCell) or is_npy_path(cell))]
        if len(rest) < len(filled) and all(isinstance(cell, list) for cell in rest):
            names.append(field_name(key))
        elif lists and _are_inline_arrays(filled):
            names.append(key)
    return names
