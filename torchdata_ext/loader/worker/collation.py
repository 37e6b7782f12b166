"""`default_collate` for the commonest samples, with less dispatch. All else goes to `default_collate` itself.

For small batches, the cost is the amount of code that runs once per batch, so this runs little.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchdata_ext.compose.fetch import SMALL
from torchdata_ext.loader.transport.reducers import CODES, TensorBytes

_NUMBERS = {int: ("q", CODES[torch.int64]), float: ("d", CODES[torch.float64])}


def quick_collate(batch: Sequence[Any], *, sending: bool) -> Any:
    """When `sending`, small tensors come as `TensorBytes`, and become tensors only on arrival."""
    try:
        if type(batch) is list:  # A dataset's __getitems__ may return anything.
            return _collate(batch, sending)
    except Exception:
        pass
    return default_collate(batch)  # type: ignore[arg-type]  # It has its own words for what is wrong.


def _collate(batch: Any, sending: bool) -> Any:
    first = batch[0]
    kind = type(first)
    if kind is torch.Tensor:
        if sending and first.nbytes * len(batch) < SMALL:
            stacked = torch.stack(batch)
            # In torch's workers the first sample sets the dtype.
            if stacked.dtype is first.dtype and type(stacked) is kind:
                try:
                    data: Any = stacked.numpy()
                    return TensorBytes(bytearray(data), data.dtype.char, data.shape)
                except (TypeError, RuntimeError):  # It has no NumPy form.
                    pass
    elif kind is tuple or kind is list:
        return [_collate(column, sending) for column in zip(*batch, strict=True)]
    elif kind is dict:
        return {key: _collate([sample[key] for sample in batch], sending) for key in first}
    elif kind in _NUMBERS and 8 * len(batch) < SMALL and {kind}.issuperset(map(type, batch)):
        packing, code = _NUMBERS[kind]
        data = bytearray(array(packing, batch))
        if sending:
            return TensorBytes(data, code, (len(batch),))
        return torch.from_numpy(np.frombuffer(data, code)).clone()  # For a storage that can be resized.
    return default_collate(batch)
