"""The type of any NumPy array, and a quick way to its distinct numbers."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]


def distinct(numbers: Array) -> list[int]:
    """Return each number once, in any order. On a batch this is faster than `np.unique`."""
    return list(set(numbers.tolist()))
