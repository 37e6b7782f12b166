"""A batch as a structure and a list of buffers, which is both its form on the wire and its size.

For a small batch, pickle's look-ups of functions by name cost more than its data does. A list or
dict of plain tensors therefore travels in a short form, as does an array of indices. Each ends with
a byte that no pickle ends with. Any other batch is pickled, and its size is estimated.
"""

import math
import pickle
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from torchdata_ext.compose.fetch import NUMPY_DTYPES, SMALL
from torchdata_ext.core.arrays import Array

CODES = {tensor: numpy.char for tensor, numpy in NUMPY_DTYPES.items()}

BATCH, INDICES = b"BI"

_INT64 = np.dtype(np.int64)
_STRINGS = frozenset({str})

_LOOKS = 64  # The leaves that an estimate measures.
_FEW = 4
_DEEPEST = 6  # This also ends the walk through a batch that contains itself.


def tensor_from(
    buffer: Any,
    code: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
) -> torch.Tensor:
    # from_numpy gives a storage of exactly this size, so torch.save won't write the whole slab.
    return torch.from_numpy(np.ndarray(shape, code, buffer, strides=strides))


class TensorBytes:
    """A small tensor's bytes, which unpickle as the tensor."""

    __slots__ = ("fields",)

    def __init__(self, data: bytearray, code: str, shape: tuple[int, ...]) -> None:
        self.fields = data, code, shape

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return tensor_from, (*self.fields, None)


def pack_indices(indices: Any) -> bytes | None:
    if type(indices) is np.ndarray and indices.dtype is _INT64 and indices.ndim == 1:
        return indices.tobytes() + b"I"
    return None


def unpack_indices(data: bytes) -> Array:
    return np.frombuffer(bytearray(data), _INT64, len(data) // 8)


def pack_batch(batch: Any, large: list[Array]) -> tuple[bytes, int] | None:
    """Return a batch's short form and its size, or None if it has none.

    The buffers that are to travel in slabs are appended to `large`.
    """
    if type(batch) is list:
        keys, leaves = None, batch
    elif type(batch) is dict and _STRINGS.issuperset(map(type, batch)):
        keys, leaves = list(batch), list(batch.values())
    else:
        return None
    fields: list[tuple[bytearray | None, str, tuple[int, ...]]] = []
    buffers, nbytes = [], 0
    for leaf in leaves:
        if type(leaf) is TensorBytes:
            fields.append(leaf.fields)
            nbytes += len(leaf.fields[0])
            continue
        array = _plain_array(leaf)
        if array is None:
            return None
        nbytes += array.nbytes
        if array.nbytes < SMALL:
            fields.append((bytearray(array.data), array.dtype.char, array.shape))
        else:
            fields.append((None, array.dtype.char, array.shape))
            buffers.append(np.frombuffer(array, np.uint8))
    if len(set(map(id, leaves))) < len(leaves):  # A tensor that comes twice must arrive as one.
        return None
    large += buffers
    return pickle.dumps((keys, fields), 5) + b"B", nbytes


def _plain_array(leaf: Any) -> Any:
    """Return a tensor as an array, or None unless it is nothing more than a run of bytes."""
    if type(leaf) is not torch.Tensor or leaf.__dict__:
        return None
    try:
        array = leaf.numpy()
    except (TypeError, RuntimeError):  # NumPy lacks its type, or it isn't on the CPU.
        return None
    return array if array.flags.c_contiguous and array.size else None


def unpack_batch(data: Any, large: Sequence[Array]) -> Any:
    keys, fields = pickle.loads(data)  # It ignores what follows the pickle.
    arrays = iter(large)
    leaves = [
        torch.from_numpy(np.ndarray(shape, code, next(arrays) if small is None else small))
        for small, code, shape in fields
    ]
    return leaves if keys is None else dict(zip(keys, leaves, strict=True))


def estimated_bytes(batch: Any) -> int:
    """Return the size of a batch that has no short form, or that never leaves its process."""
    try:
        return _bytes(batch, _LOOKS, _DEEPEST)
    except Exception:  # A user's class may refuse any question, and that must never fail a load.
        return 0


def _bytes(node: Any, looks: int, depth: int) -> int:
    """Measure about `looks` of the leaves, and take them to stand for the rest."""
    kind = type(node)
    if kind is int or kind is float:
        return 0
    if kind is TensorBytes:
        return len(node.fields[0])
    if issubclass(kind, torch.Tensor):
        return node.numel() * node.element_size()
    if not issubclass(kind, (list, tuple, dict)):
        if issubclass(kind, (str, bytes)):
            return len(node)
        return node.nbytes if issubclass(kind, np.ndarray) else 0
    count = len(node)
    if not count or not depth:
        return 0
    if issubclass(kind, dict):
        some = list(islice(dict.values(node), looks))
    elif count > looks // _FEW:
        some = node[:: math.ceil(count / min(looks, _FEW))]
    else:
        some = node
    each, total = looks // len(some) or 1, 0
    for child in some:
        if type(child) is torch.Tensor:  # Most batches are a few of these, and a call costs more.
            total += child.numel() * child.element_size()
        else:
            total += _bytes(child, each, depth - 1)
    return total * count // len(some)
