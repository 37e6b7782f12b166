"""Bringing one field's values in a batch to one dtype, and writing them out padded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext.compose import fetch
from torchdata_ext.compose.batch_dataset import Pending

_ARRAYS = (Pending, np.ndarray)


class Ragged(NamedTuple):
    """This holds one field's array from each sample, the axis to pad, and their lengths on it."""

    items: list[Any]
    axis: int
    lengths: list[int]

    def padded(self, rows: int, width: int, value: Any, what: str, side: str) -> torch.Tensor:
        """Return the items as one tensor.

        A `Pending` one fills its part itself, which need not be contiguous.
        """
        items, axis, lengths = self
        first, lead = items[0], (slice(None),) * axis
        shape = (rows, *first.shape[:axis], width, *first.shape[axis + 1 :])
        value = _fitted(value, first.dtype, what)
        out = _empty_for(first, shape)
        for row, (item, length) in enumerate(zip(items, lengths, strict=True)):
            if side == "right":
                data, padding = slice(length), slice(length, None)
            else:
                data, padding = slice(width - length, None), slice(width - length)
            if isinstance(item, Pending):
                item.fill(out[(row, *lead, data)])
            else:
                out[(row, *lead, data)] = item
            if length < width:
                out[(row, *lead, padding)] = value
        out[len(items) :] = value
        return torch.as_tensor(out)

    def joined(self, width: int, value: Any, what: str) -> torch.Tensor:
        """Return the items end to end on their first axis, as the one row of a batch."""
        first = self.items[0]
        out = _empty_for(first, (1, width, *first.shape[1:]))
        start = 0
        for item, length in zip(self.items, self.lengths, strict=True):
            if isinstance(item, Pending):
                item.fill(out[0, start : start + length])
            else:
                out[0, start : start + length] = item
            start += length
        out[0, start:] = _fitted(value, first.dtype, what)
        return torch.as_tensor(out)


def _empty_for(item: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(item, torch.Tensor):
        return item.new_empty(shape)
    return fetch.empty(shape, item.dtype)


def mask_of(lengths: torch.Tensor, width: int, side: str) -> torch.Tensor:
    """Return rows of 1 for data and 0 for padding.

    They are int32, since some models do arithmetic that bool lacks.
    """
    mask = fetch.empty((len(lengths), width), np.dtype(np.int32))
    rows = mask if side == "right" else mask[:, ::-1]
    for row, length in zip(rows, lengths.tolist(), strict=True):
        row[:length], row[length:] = 1, 0
    return torch.as_tensor(mask)


def as_arrays(values: Sequence[Any]) -> list[Any]:
    """Convert the values to one dtype: as NumPy or `Pending` arrays if possible, else tensors."""
    first = values[0]
    alike = all(isinstance(value, _ARRAYS) and value.dtype == first.dtype for value in values)
    if alike and first.dtype in fetch.TORCH_DTYPES:
        return list(values)
    # A `Pending` value stays unread if it can, also beside tensors, as in a batch from both wav and
    # FLAC files.
    tensors = [
        _as_tensor(np.empty(0, value.dtype) if isinstance(value, Pending) else value)
        for value in values
    ]
    dtype = _common_dtype(values, tensors)
    as_numpy = dtype in fetch.NUMPY_DTYPES and all(
        tensor.is_cpu and not tensor.requires_grad for tensor in tensors
    )
    items: list[Any] = []
    for value, tensor in zip(values, tensors, strict=True):
        if isinstance(value, Pending):
            if as_numpy and tensor.dtype == dtype:
                items.append(value)
                continue
            tensor = value.read()
        if tensor.dtype != dtype:
            tensor = tensor.to(dtype)
        items.append(tensor.numpy(force=True) if as_numpy else tensor)
    return items


def _common_dtype(values: Sequence[Any], tensors: list[torch.Tensor]) -> torch.dtype:
    dtype = None
    for value, tensor in zip(values, tensors, strict=True):
        if not tensor.numel() and not hasattr(value, "dtype"):
            continue  # An empty list has no dtype of its own.
        if dtype is None:
            dtype = tensor.dtype
        elif tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return torch.int64 if dtype is None else dtype


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        value = np.array(value, value.dtype.newbyteorder("="))
    return torch.as_tensor(value)


def _fitted(value: Any, dtype: Any, what: str) -> Any:
    """Return the pad value, after checking that the dtype can hold it."""
    if isinstance(dtype, np.dtype) and dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not (low <= value <= high and value == int(value)):
            raise ValueError(
                f"pad_value {value} doesn't fit {what}, which is {dtype}. Give one for each field."
            )
    return value
