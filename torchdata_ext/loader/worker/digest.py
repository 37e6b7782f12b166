"""A quick hash of a sample, to tell whether a restored dataset gives the same one again.

It is equal in every process for equal samples. It reads only a little of each, since every batch
pays for it. Stored states hold these hashes, so a change here needs a new version of that format.
"""

import zlib
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from torchdata_ext.compat.tensor_memory import some_bytes

_ITEMS = 16
_VALUES = 256
_LEAVES = 48


def digest(sample: Any, so_far: int = 0) -> int:
    waiting = [sample]
    for node in islice(waiting, _LEAVES):  # The list grows as we go.
        try:
            so_far = zlib.crc32(_own_bytes(node, waiting), so_far)
        except Exception:  # A user's object may refuse any question, and then simply doesn't count.
            continue
    return so_far


def _own_bytes(node: Any, waiting: list[Any]) -> bytes:
    """Return some bytes of a leaf, or append some of a container's parts to `waiting`."""
    if isinstance(node, torch.Tensor):
        return some_bytes(node, _VALUES)
    if isinstance(node, (str, bytes)):
        return ascii((len(node), node[:: len(node) // _VALUES + 1])).encode()
    if isinstance(node, (int, float, np.generic)):
        return str(node).encode()
    if isinstance(node, (list, tuple)):
        waiting += node[:: len(node) // _ITEMS + 1]
    elif isinstance(node, np.ndarray):
        return b"" if node.dtype.hasobject else node.flat[:: node.size // _VALUES + 1].tobytes()
    elif isinstance(node, Mapping):
        waiting += islice(node.values(), _ITEMS)
    else:
        waiting += islice(vars(node).values(), _ITEMS)
    return b""
