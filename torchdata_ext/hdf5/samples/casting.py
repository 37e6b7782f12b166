"""Converting numbers to another type, which may round them but never replaces one by another."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError

Where = Callable[[int], str]
"""Names the dataset of the source, or with the element, of that number."""


class Unrepresentable(DataError):
    """This error means that a value has no equivalent in the type that a column asks for."""

    @classmethod
    def of(cls, where: str, value: Any, dtype: np.dtype[Any]) -> "Unrepresentable":
        if value != value:
            what, remedy = "a missing value or NaN", "Choose a float dtype"
        else:
            what, remedy = f"the value {value}", "Choose a wider dtype"
        return cls(f"{where} has {what}, which {dtype} can't hold. {remedy}, or leave such rows out with where=.")


@functools.cache
def is_safe(stored: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Return whether every value of one type is within the range of the other."""
    if stored.kind not in "iufc" or target.kind not in "iufc":
        return stored.kind not in "fc" or target.kind != "b"
    if target.kind in "iu":
        return bool(np.can_cast(stored, target))
    limits = np.iinfo(stored) if stored.kind in "iu" else np.finfo(stored)
    return float(limits.max) <= float(np.finfo(target).max)


def cast(values: Array, out: Array, sources: Array | int, where: Where) -> None:
    """Assign `values[k]`, which comes from `sources[k]`, to `out[k]`, or raise if its type can't hold one."""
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
    elif (position := _outside(values, out.dtype)) < 0:
        out[...] = values
        return
    source = sources if isinstance(sources, int) else int(sources[position // (values.size // len(values))])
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
