"""The flat views of an array. Its shape, type, values and name decide what it is."""

import re
from typing import Literal, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.plots.samples import FEW

_VECTOR_NAMES = re.compile(
    r"veloc|momentum|magnetic|flow|wind(?!ow)|displace|force|vector|t1_fields", re.IGNORECASE
)
_NORMALISED = 5  # A standardised photograph has no larger value.


class PanelValues(NamedTuple):
    """These are one panel's values: a line, a field, RGB(A) colours, or vectors on a last axis."""

    kind: Literal["line", "field", "colours", "vectors"]
    values: Array
    place: str = ""
    """The index that takes it from the array, such as "[16, :, :]"."""
    arrows: tuple[int, int] = (0, 1)
    """The components of the vectors that point down and to the right."""


def views_of(name: str, array: Array, *, has_channels: bool = True) -> list[PanelValues]:
    """Return one view of an array, or of a volume the middle slice across each of three axes."""
    axes = [axis for axis, length in enumerate(array.shape) if length != 1]
    if len(axes) < 2 or not array.size:
        return [PanelValues("line", array.ravel())]
    kind, channel = _channels(name, array, axes) if has_channels else ("field", None)
    space = [axis for axis in axes if axis != channel]
    ends_short = len(space) > 2 and array.shape[space[-1]] <= FEW < array.shape[space[-3]]
    if kind == "field" and ends_short:
        space.pop()  # Of several quantities on a last axis, the first is shown.
    is_deep = len(space) > 2 and min(array.shape[axis] for axis in space[-3:]) > FEW
    planes = [space[-2:]]
    if is_deep and kind == "field":
        planes += [[space[-3], space[-1]], space[-3:-1]]
    views = []
    for plane in planes:
        index: list[int | slice] = [length // 2 if length > FEW else 0 for length in array.shape]
        for axis in (*plane, channel):
            if axis is not None:
                index[axis] = slice(None)
        values = array[tuple(index)]
        if channel is not None and channel < plane[0]:
            values = np.moveaxis(values, 0, 2)
        words = [":" if isinstance(step, slice) else str(step) for step in index]
        place = f"[{', '.join(words)}]" if len(axes) > values.ndim else ""
        # Component k points along axis k, but optical flow has the horizontal one first.
        if is_deep and values.shape[-1] == 3:
            arrows = (1, 2)
        elif "flow" in name.lower():
            arrows = (1, 0)
        else:
            arrows = (0, 1)
        views.append(PanelValues(kind, values, place, arrows))
    return views


def _channels(
    name: str, array: Array, axes: list[int]
) -> tuple[Literal["field", "colours", "vectors"], int | None]:
    """Return whether an array has colours or vectors, and on which axis.

    That is the last, or else the one before the image.
    """
    if len(axes) < 3:
        return "field", None
    last = array.shape[axes[-1]] <= 4
    axis = axes[-1] if last else axes[-3]
    count = array.shape[axis]
    if count > 4:
        return "field", None
    low, high = finite_range(array)
    is_float = array.dtype.kind == "f"
    if count < 4 and array.dtype != np.uint8 and _VECTOR_NAMES.search(name):
        return "vectors", axis
    if is_float and low < 0 and (count == 2 or (count == 3 and last)):
        return "vectors", axis
    if count == 4 and last and array.dtype == np.uint8:
        return "colours", axis
    is_photo = not is_float or max(-low, high) <= _NORMALISED or (low >= 0 and high <= 255)
    if count == 3 and is_photo and array.dtype != bool:
        return "colours", axis
    return "field", None


def finite_range(array: Array) -> tuple[float, float]:
    """Return the least and the greatest finite value, or zeros if there is none."""
    finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array
    if finite.size:
        return float(finite.min()), float(finite.max())
    return 0.0, 0.0
