"""From stored types to what samples hold: tensors, `str` and dicts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.layout import kind_of

ColumnValues = Array | list[Array]
"""One key of a batch: an array, or a list of them if their shapes may differ."""


def new_batch(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return memory for a batch, which for numbers may be where the loader wants them."""
    if dtype.kind in "biufc":
        return fetch.empty(shape, dtype)
    return np.empty(shape, dtype)


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("=").str, order="C"))


def _text(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_text(item) for item in value]
    # h5py marks all bytes as ASCII, though they are mostly UTF-8. Other bytes survive as escapes.
    if isinstance(value, str | None):
        return value
    return value.decode(errors="surrogateescape")


def _texts(items: list[Any]) -> list[str]:
    try:
        return list(map(bytes.decode, items))
    except (TypeError, UnicodeDecodeError):
        return list(map(_text, items))


def _ragged(value: Array) -> Any:
    if value.dtype.hasobject:
        return [_ragged(item) for item in value]
    return _tensor(value)


def _numbers(rows: Array) -> torch.Tensor:
    ready = rows.dtype.isnative and rows.flags.c_contiguous and rows.flags.aligned
    # NumPy's flags ignore the stride of a single row, which in a compound's member is that of the
    # whole compound.
    ready = ready and not any(stride % rows.itemsize for stride in rows.strides)
    return torch.from_numpy(rows) if ready else _tensor(rows)


def _one_sample(value: Array) -> Any:
    if value.dtype.kind in "biufc":
        return _numbers(value)
    return to_samples(value[None])[0]


def to_samples(rows: ColumnValues) -> Sequence[Any]:
    """Return each of these rows as a sample holds it."""
    if isinstance(rows, list):
        return list(map(_one_sample, rows))
    kind = kind_of(rows.dtype)
    if kind == "number":
        return _numbers(rows).unbind()
    if kind == "compound":
        names = rows.dtype.names or ()
        fields = [to_samples(rows[name]) for name in names]
        return [dict(zip(names, values, strict=True)) for values in zip(*fields, strict=True)]
    if kind == "bytes":
        return rows.tolist()
    if kind == "text" and rows.ndim == 1:
        return _texts(rows.tolist())
    convert: Callable[[Any], Any] = _text if kind == "text" else _ragged
    return [convert(row) for row in rows]


def to_sample(rows: ColumnValues) -> Any:
    """Return the first of these rows as a sample holds it."""
    if not isinstance(rows, list) and rows.dtype.kind in "biufc":
        return _numbers(rows[0, ...])
    return to_samples(rows)[0]


def to_batch(rows: ColumnValues) -> Any:
    """Return rows as a batch: numbers as a tensor, compounds as a dict, and the rest as a list."""
    if not isinstance(rows, list):
        kind = kind_of(rows.dtype)
        if kind == "compound":
            return {name: to_batch(rows[name]) for name in rows.dtype.names or ()}
        if kind == "number":
            return _numbers(rows)
        if kind == "text" and rows.ndim == 1:
            return _texts(rows.tolist())
    return list(to_samples(rows))


def to_numpy(rows: ColumnValues) -> Array:
    """Return rows as one array, in which text is `str`, and a list an array of arrays."""
    if isinstance(rows, list):
        out = np.empty(len(rows), object)
        for position, row in enumerate(rows):
            out[position] = to_numpy(row)
        return out
    if rows.dtype.kind in "SO" and kind_of(rows.dtype) == "text":
        return np.array(_texts(rows.ravel().tolist()), object).reshape(rows.shape)
    return rows
