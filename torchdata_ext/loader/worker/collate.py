"""Default collation: the same batch as torch's, made where it is cheapest to send.

`collate` does the commonest samples itself, since a small batch costs as much as the code that runs
for it. All else goes to `default_collate`, whose rules in a worker write straight into slabs.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchdata_ext.compat import torch_private
from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.loader.transport.buffers import CODES, TensorBytes

_NUMBERS = {int: ("q", torch.int64), float: ("d", torch.float64)}
_FEW_NUMBERS = fetch.SMALL // 8
_EARLY = 16 * 1024  # Leaves this big are copied as soon as they are made.


def collate(samples: Sequence[Any], *, sending: bool) -> Any:
    """Return what `default_collate` would. When `sending`, small tensors come as `TensorBytes`."""
    try:
        if type(samples) is list:  # A dataset's __getitems__ may return anything.
            return _collate(samples, sending)
    except Exception:
        pass  # torch has its own words for what is wrong.
    return default_collate(samples)  # type: ignore[arg-type]


def _collate(column: Any, sending: bool) -> Any:
    first = column[0]
    kind = type(first)
    if kind is tuple or kind is list:
        return [_collate(part, sending) for part in zip(*column, strict=True)]
    if kind is dict:
        return {key: _collate([sample[key] for sample in column], sending) for key in first}
    if kind is torch.Tensor:
        if sending and first.nbytes * len(column) < fetch.SMALL:
            return _small_tensors(column) or default_collate(column)
        if not sending and first.layout is torch.strided and not first.is_nested:
            return torch.stack(column)
    elif kind in _NUMBERS and len(column) < _FEW_NUMBERS and {kind}.issuperset(map(type, column)):
        packing, dtype = _NUMBERS[kind]
        data = array(packing, column)
        if sending:
            return TensorBytes(bytearray(data), CODES[dtype], (len(column),))
        return torch.frombuffer(data, dtype=dtype).clone()  # So that it can be resized.
    return default_collate(column)


def _small_tensors(column: Any) -> TensorBytes | None:
    stacked = torch.stack(column)
    # In torch's workers the first sample sets the dtype.
    if stacked.dtype is not column[0].dtype or type(stacked) is not torch.Tensor:
        return None
    try:
        data: Any = stacked.numpy()
    except (TypeError, RuntimeError):  # It has no NumPy form.
        return None
    return TensorBytes(bytearray(data), data.dtype.char, data.shape)


def _stack_tensors(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    first = batch[0]
    if fetch.is_ordinary(first):
        # As in torch's workers, the first sample sets the dtype.
        out = fetch.empty_tensor((len(batch), *first.shape), first.dtype)
        return torch.stack(batch, out=out)  # type: ignore[arg-type]
    if first.is_nested or first.layout != torch.strided:
        return torch_private.collate_tensors(batch)  # For its errors.
    return torch.stack(batch)  # type: ignore[arg-type]


def _stack_arrays(batch: Sequence[Array], *, collate_fn_map: Any = None) -> torch.Tensor:
    shape, dtype = batch[0].shape, batch[0].dtype
    is_plain = shape and dtype in fetch.TORCH_DTYPES
    are_alike = all(type(a) is np.ndarray and a.shape == shape and a.dtype == dtype for a in batch)
    if not (is_plain and are_alike and collate_fn_map[torch.Tensor] is _stack_tensors):
        return torch_private.collate_arrays(batch, collate_fn_map=collate_fn_map)
    out = fetch.empty((len(batch), *shape), dtype)
    np.concatenate(batch, out=out.reshape(len(batch) * shape[0], *shape[1:]))
    return torch.from_numpy(out)


class _CopiedLeaf:
    """This stands for a leaf that is already in its row of the batch."""

    __slots__ = ("out", "row")

    def __init__(self, out: Array, row: int) -> None:
        self.out, self.row = out, row

    @property
    def shape(self) -> tuple[int, ...]:
        return self.out.shape[1:]


def _join_copied(batch: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
    out = batch[0].out
    if all(type(item) is _CopiedLeaf and item.out is out for item in batch):
        return torch.from_numpy(out if len(batch) == len(out) else out[: len(batch)])
    rows = [item.out[item.row] if type(item) is _CopiedLeaf else item for item in batch]
    return _stack_tensors(
        [torch.as_tensor(row) if isinstance(row, np.ndarray) else row for row in rows],
    )


def install_slab_rules() -> None:
    """Replace torch's rules, which ask for fresh shared memory for every batch.

    That also serves a custom collate function that calls `default_collate`.
    """
    rules = torch_private.collate_fn_map
    if rules.get(torch.Tensor) is torch_private.collate_tensors:
        rules[torch.Tensor] = _stack_tensors
    if rules.get(np.ndarray) is torch_private.collate_arrays:
        rules[np.ndarray] = _stack_arrays
    rules[_CopiedLeaf] = _join_copied


def _as_array(leaf: Any) -> Array | None:
    if type(leaf) is np.ndarray:
        return leaf if leaf.dtype in fetch.TORCH_DTYPES else None
    if fetch.is_ordinary(leaf) and leaf.dtype in fetch.NUMPY_DTYPES:
        return leaf.numpy(force=True)
    return None


def _entries(node: Any) -> Any:
    """Return the keys and values of a container that we can rebuild exactly."""
    kind = type(node)
    if kind is dict:
        return node.items()
    if kind is list or kind is tuple:
        return enumerate(node)
    # A user's rule for a named tuple must see its real leaves.
    is_named = kind.__base__ is tuple and hasattr(kind, "_make")
    if is_named and not isinstance(node, tuple(torch_private.collate_fn_map)):
        return enumerate(node)
    return ()


def _plan(node: Any, count: int) -> Any:
    """Return the sample's structure with a batch array for each large leaf, if it has any."""
    if type(node) is torch.Tensor or type(node) is np.ndarray:
        array = _as_array(node)
        if array is None or array.nbytes < _EARLY:
            return None
        return fetch.empty((count, *array.shape), array.dtype)
    plans = {key: _plan(value, count) for key, value in _entries(node)}
    return {key: plan for key, plan in plans.items() if plan is not None} or None


def _place(node: Any, plan: Any, row: int) -> Any:
    if type(plan) is not dict:
        array = _as_array(node)
        if array is None or array.shape != plan.shape[1:] or array.dtype != plan.dtype:
            return node
        plan[row] = array
        return _CopiedLeaf(plan, row)
    items = dict(_entries(node))
    for key, part in plan.items():
        if key in items:
            items[key] = _place(items[key], part, row)
    if not items:
        return node
    kind = type(node)
    if kind is dict:
        return items
    return getattr(kind, "_make", kind)(items.values())


class EarlyCopy:
    """This copies large leaves into the batch one sample at a time, while they are still in cache.

    The next sample then reuses their memory. Valid only if `default_collate` comes next.
    """

    def __init__(self) -> None:
        self._pause = 0

    def is_worth_trying(self) -> bool:
        """Tell whether to `place` the next batch.

        After one without large leaves, we leave out many.
        """
        if self._pause:
            self._pause -= 1
            return False
        return True

    def place(self, samples: Iterator[Any], count: int) -> Iterator[Any]:
        """Yield the samples, with each large leaf in its row of the batch."""
        plan, row = None, 0
        for sample in samples:
            if not row:
                plan = _plan(sample, count)
            if plan is None:
                self._pause = 64  # Looking costs as much as collating tiny samples.
                yield sample
                yield from samples
                return
            # The original goes, so the next can reuse its memory.
            sample, row = _place(sample, plan, row), row + 1
            yield sample
