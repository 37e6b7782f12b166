"""The one type that a column has, and converting numbers to it.

A conversion may round a number, but never replaces it by another.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np

from torchdata_ext.compose.fetch import TORCH_DTYPES
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.scan.layout import Element, kind_of

Namer = Callable[[int], str]
"""Names the dataset of the source, or with the element, of that number."""


def has_tensor_form(dtype: np.dtype[Any]) -> bool:
    """Return whether such values can be given as tensors, strings or dicts of those."""
    dtype = dtype.base
    kind = kind_of(dtype)
    if kind == "compound":
        return all(has_tensor_form(dtype[name]) for name in dtype.names or ())
    if kind == "ragged":
        return np.dtype(h5py.check_vlen_dtype(dtype)).newbyteorder("=") in TORCH_DTYPES
    return kind == "text" or (kind == "number" and dtype.newbyteorder("=") in TORCH_DTYPES)


def common_dtype(
    elements: Sequence[Element], asked: np.dtype[Any] | None, where: Namer
) -> np.dtype[Any]:
    """Return the type that is asked for, or else the one that holds all these elements."""
    if asked is not None:
        for number, element in enumerate(elements):
            if element.kind != "number" or (element.dtype.kind == "c" and asked.kind != "c"):
                problem = f"holds {_name(element)}, which can't be converted to {asked}"
                raise DataError(f"{where(number)} {problem}.")
        return asked
    for number, element in enumerate(elements):
        if not has_tensor_form(element.dtype):
            problem = f"holds {_name(element)}, which has no tensor form"
            raise DataError(f"{where(number)} {problem}. {_remedy(element)}.")
    common = _common(elements)
    if common is None:
        number = next(k for k in range(len(elements)) if _common(elements[: k + 1]) is None)
        first, other = elements[0], elements[number]
        are_numbers = first.kind == other.kind == "number"
        remedy = " Choose one with Column(dtype=...)." if are_numbers else ""
        raise DataError(
            f"{where(0)} holds {_name(first)}, but {where(number)} holds {_name(other)}, and no "
            f"type has every value of these files.{remedy}"
        )
    return common


def _remedy(element: Element) -> str:
    if element.kind == "number":
        return "Convert it with Column(dtype=...)"
    if element.kind == "other" and element.dtype.kind == "V":
        return "Leave it out with keys=, or read it with Column(dtype=bytes)"
    return "Leave it out with keys="


def _name(element: Element) -> str:
    if h5py.check_ref_dtype(element.dtype):
        return "references"
    if element.kind == "ragged":
        return f"arrays of {element.ragged}"
    return "text" if element.kind == "text" else str(element.dtype)


def _common(elements: Sequence[Element]) -> np.dtype[Any] | None:
    first = elements[0]
    if any(element.kind != first.kind for element in elements):
        return None
    if first.kind == "number":
        return common_number([element.dtype for element in elements])
    if first.kind == "text":
        return h5py.string_dtype()
    if first.kind == "compound" and any(element.dtype != first.dtype for element in elements):
        return _common_compound([element.dtype for element in elements])
    if all(element.ragged == first.ragged for element in elements):
        return first.dtype
    return None


def common_number(dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any] | None:
    """Return the type that holds every value of these, if there is one."""
    common = np.dtype(np.result_type(*set(dtypes)).newbyteorder("=").str)
    has_wide_integers = any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes)
    return None if has_wide_integers and common.kind in "fc" else common


def _common_compound(dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any] | None:
    """Return a common type for each field. Fixed strings often have each file's own width."""
    if any(dtype.names != dtypes[0].names for dtype in dtypes):
        return None
    fields = []
    for name in dtypes[0].names or ():
        if any(dtype[name].shape != dtypes[0][name].shape for dtype in dtypes):
            return None
        common = _common([Element.of(dtype[name]) for dtype in dtypes])
        if common is None:
            return None
        fields.append((name, common, dtypes[0][name].shape))
    return np.dtype(fields)


class Unrepresentable(DataError):
    """This error means that a value has no equivalent in the type that a column asks for."""

    @classmethod
    def of(cls, where: str, value: Any, dtype: np.dtype[Any]) -> "Unrepresentable":
        if value != value:
            what, remedy = "a missing value or NaN", "Choose a float dtype"
        else:
            what, remedy = f"the value {value}", "Choose a wider dtype"
        return cls(
            f"{where} has {what}, which {dtype} can't hold. {remedy}, or leave such rows out with "
            "where=."
        )


@functools.cache
def is_safe(stored: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Return whether every value of one type is within the range of the other."""
    if stored.kind not in "iufc" or target.kind not in "iufc":
        return stored.kind not in "fc" or target.kind != "b"
    if target.kind in "iu":
        return bool(np.can_cast(stored, target))
    limits = np.iinfo(stored) if stored.kind in "iu" else np.finfo(stored)
    return float(limits.max) <= float(np.finfo(target).max)


def cast(values: Array, out: Array, sources: Array | int, where: Namer) -> None:
    """Assign `values[k]`, from `sources[k]`, to `out[k]`, or raise if its type can't hold one."""
    if is_safe(values.dtype, out.dtype) or not values.size:
        out[...] = values
        return
    if out.dtype.kind in "fc":
        try:
            with np.errstate(over="raise", invalid="ignore"):
                out[...] = values
            return
        except FloatingPointError:
            with np.errstate(all="ignore"):
                position = int((np.isinf(values.astype(out.dtype)) & np.isfinite(values)).argmax())
    else:
        position = _outside(values, out.dtype)
        if position < 0:
            out[...] = values
            return
    row = position // (values.size // len(values))
    source = sources if isinstance(sources, int) else int(sources[row])
    raise Unrepresentable.of(where(source), values.flat[position], out.dtype)


def _outside(values: Array, dtype: np.dtype[Any]) -> int:
    """Return the flat position of a value that bool or this type of integer can't hold, or -1."""
    if dtype.kind == "b":
        missing = np.isnan(values)
        return int(missing.argmax()) if missing.any() else -1
    limits, least, greatest = np.iinfo(dtype), values.min(), values.max()
    # As Python's integers, since float64 rounds the limits of int64.
    if not math.isfinite(least) or int(least) < limits.min:
        return int(values.argmin())
    if not math.isfinite(greatest) or int(greatest) > limits.max:
        return int(values.argmax())
    return -1
