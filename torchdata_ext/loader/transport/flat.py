"""Short forms for the commonest messages: a flat batch of tensors, and an array of indices.

For a small batch, pickle's look-ups of functions by name cost more than its data does. Each short form ends with a byte
that no pickle ends with, and whatever doesn't fit one is pickled as usual.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext.compose.fetch import SMALL
from torchdata_ext.core.arrays import Array
from torchdata_ext.loader.transport.reducers import TensorBytes

BATCH, INDICES = b"BI"

_INT64 = np.dtype(np.int64)
_STRINGS = frozenset({str})


def pack_indices(indices: Any) -> bytes | None:
    if type(indices) is np.ndarray and indices.dtype is _INT64 and indices.ndim == 1:
        return indices.tobytes() + b"I"
    return None


def unpack_indices(data: bytes) -> Array:
    return np.frombuffer(bytearray(data), _INT64, len(data) // 8)


def pack_batch(batch: Any, large: list[Array]) -> bytes | None:
    """Return a list or dict of plain tensors in its short form, or None. Large ones are appended to `large`."""
    if type(batch) is list:
        keys, leaves = None, batch
    elif type(batch) is dict and _STRINGS.issuperset(map(type, batch)):
        keys, leaves = list(batch), list(batch.values())
    else:
        return None
    fields: list[tuple[bytearray | None, str, tuple[int, ...]]] = []
    arrays = []
    for leaf in leaves:
        if type(leaf) is TensorBytes:
            fields.append(leaf.fields)
            continue
        if type(leaf) is not torch.Tensor or leaf.__dict__:
            return None
        try:
            array: Any = leaf.numpy()
        except (TypeError, RuntimeError):  # It is more than its bytes, or isn't on the CPU.
            return None
        if not (array.flags.c_contiguous and array.size):
            return None
        if array.nbytes < SMALL:
            fields.append((bytearray(array.data), array.dtype.char, array.shape))
        else:
            fields.append((None, array.dtype.char, array.shape))
            arrays.append(np.frombuffer(array, np.uint8))
    if len(set(map(id, leaves))) < len(leaves):  # A tensor that comes twice must arrive as one.
        return None
    large += arrays
    return pickle.dumps((keys, fields), 5) + b"B"


def unpack_batch(data: Any, large: Sequence[Array]) -> Any:
    keys, fields = pickle.loads(data)  # It ignores what follows the pickle.
    arrays = iter(large)
    leaves = [
        torch.from_numpy(np.ndarray(shape, code, next(arrays) if small is None else small))
        for small, code, shape in fields
    ]
    return leaves if keys is None else dict(zip(keys, leaves, strict=True))
