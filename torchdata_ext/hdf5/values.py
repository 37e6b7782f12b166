"""From stored types to what samples hold: tensors, `str` and dicts."""

from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np
import torch

from torchdata_ext.core.fetch import TORCH_DTYPES
from torchdata_ext.core.memory import Array
from torchdata_ext.hdf5.layout import kind_of


def has_tensor_form(dtype: np.dtype[Any]) -> bool:
    dtype = dtype.base
    kind = kind_of(dtype)
    if kind == "compound":
        return all(has_tensor_form(dtype[name]) for name in dtype.names or ())
    if kind == "ragged":
        return np.dtype(h5py.check_vlen_dtype(dtype)).newbyteorder("=") in TORCH_DTYPES
    return kind == "text" or (kind == "number" and dtype.newbyteorder("=") in TORCH_DTYPES)


def common_number(dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any] | None:
    """A native dtype that holds every value of each, if there is one."""
    common = np.dtype(np.result_type(*dtypes).newbyteorder("=").str)
    rounds = common.kind in "fc" and any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes)
    return None if rounds else common


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("=").str, order="C"))


def _text(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_text(item) for item in value]
    # h5py marks all bytes as ASCII, though they are mostly UTF-8. Other bytes survive as escapes.
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def _ragged(value: Array) -> Any:
    return [_ragged(item) for item in value] if value.dtype.hasobject else _tensor(value)


def to_samples(rows: Array) -> Sequence[Any]:
    kind = kind_of(rows.dtype)
    if kind == "number":
        ready = rows.dtype.isnative and rows.flags.c_contiguous and rows.flags.aligned
        return (torch.from_numpy(rows) if ready else _tensor(rows)).unbind()
    if kind == "compound":
        names = rows.dtype.names or ()
        fields = [to_samples(rows[name]) for name in names]
        return [dict(zip(names, values, strict=True)) for values in zip(*fields, strict=True)]
    convert: Callable[[Any], Any] = _text if kind == "text" else _ragged
    return [convert(row) for row in rows]


def to_batch(rows: Array) -> Any:
    """Numbers are stacked, compound fields each make a batch, and the rest stays a list."""
    kind = kind_of(rows.dtype)
    if kind == "compound":
        return {name: to_batch(rows[name]) for name in rows.dtype.names or ()}
    if kind != "number":
        return list(to_samples(rows))
    return torch.from_numpy(rows) if rows.dtype.isnative and rows.flags.c_contiguous else _tensor(rows)
