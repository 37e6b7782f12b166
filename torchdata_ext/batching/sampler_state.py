"""The stored format of a sampler's state: its header, and the check that a state fits the sampler
that loads it.
"""

import hashlib
from typing import Any

import numpy as np

Identity = dict[str, str | float | None]
"""What a state must share with the sampler that loads it, by name. A string is a `fingerprint`."""


def fingerprint(numbers: Any) -> str:
    """Return a short hash of the numbers in a 1-D array, whatever their dtype and the platform."""
    array, digest = np.asarray(numbers), hashlib.sha256()
    digest.update(len(array).to_bytes(8, "little"))
    for start in range(0, len(array), 1 << 18):  # In pieces, to bound memory.
        digest.update(np.ascontiguousarray(array[start : start + (1 << 18)], "<f8").data)
    return digest.hexdigest()[:16]
