"""How much of an array is data, where a transform such as Whisper's has padded its last axis.

The length rides on the array and not in a field, so that it outlives a user's rebuilding of the
sample, and never reaches a model as an unknown argument.
"""

from typing import TypeVar

from torchdata_ext.compose.batch_dataset import Pending

T = TypeVar("T")

_ATTRIBUTE = "unpadded_length"


class _MarkedPending(Pending):
    """Unlike its base, which is a plain tuple, this can have attributes."""


def marked(array: T, length: int | None) -> T:
    """Return a tensor or a `Pending` array with this length noted on it. None notes nothing."""
    if length is not None:
        if isinstance(array, Pending):
            array = _MarkedPending(*array)  # type: ignore[assignment]
        setattr(array, _ATTRIBUTE, length)
    return array


def length_of(array: object) -> int | None:
    """Return the length that `marked` noted, if it did."""
    return getattr(array, _ATTRIBUTE, None)
