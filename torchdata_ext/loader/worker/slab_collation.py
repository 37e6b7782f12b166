"""Default collation inside a worker: the same result as torch's, written straight into slabs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext.compat import torch_private
from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array

_EARLY = 16 * 1024  # Leaves this big are copied as soon as they are made.


def _stack_tensors(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    first = batch[0]
    if fetch.is_ordinary(first):
        # As in torch's workers, the first sample sets the dtype.
        return torch.stack(batch, out=fetch.empty_tensor((len(batch), *first.shape), first.dtype))  # type: ignore[arg-type]
    if first.is_nested or first.layout != torch.strided:
        return torch_private.collate_tensors(batch)  # For its errors.
    return torch.stack(batch)  # type: ignore[arg-type]


def _stack_arrays(batch: Sequence[Array], *, collate_fn_map: Any = None) -> torch.Tensor:
    shape, dtype = batch[0].shape, batch[0].dtype
    if (
        shape
        and dtype in fetch.TORCH_DTYPES
        and collate_fn_map[torch.Tensor] is _stack_tensors
        and all(type(item) is np.ndarray and item.shape == shape and item.dtype == dtype for item in batch)
    ):
        out = fetch.empty((len(batch), *shape), dtype)
        np.concatenate(batch, out=out.reshape(len(batch) * shape[0], *shape[1:]))
        return torch.from_numpy(out)
    return torch_private.collate_arrays(batch, collate_fn_map=collate_fn_map)


class _CopiedLeaf:
    """This stands for a leaf that is already in its row of the batch."""

    __slots__ = ("out", "row")

    def __init__(self, out: Array, row: int) -> None:
        self.out, self.row = out, row

    @property
    def shape(self) -> tuple[int, ...]:
        return self.out.shape[1:]


def _join_placed(batch: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
    out = batch[0].out
    if all(type(item) is _CopiedLeaf and item.out is out for item in batch):
        return torch.from_numpy(out if len(batch) == len(out) else out[: len(batch)])
    rows = [torch.from_numpy(item.out[item.row]) if type(item) is _CopiedLeaf else item for item in batch]
    return _stack_tensors([torch.as_tensor(row) if isinstance(row, np.ndarray) else row for row in rows])


def install() -> None:
    """Replace torch's rules, which ask for fresh shared memory for every batch.

    That also serves a custom collate function that calls `default_collate`.
    """
    rules = torch_private.collate_fn_map
    if rules.get(torch.Tensor) is torch_private.collate_tensors:
        rules[torch.Tensor] = _stack_tensors
    if rules.get(np.ndarray) is torch_private.collate_arrays:
        rules[np.ndarray] = _stack_arrays
    rules[_CopiedLeaf] = _join_placed


def _as_array(leaf: Any) -> Array | None:
    if type(leaf) is np.ndarray:
        return leaf if leaf.dtype in fetch.TORCH_DTYPES else None
    if fetch.is_ordinary(leaf) and leaf.dtype in fetch.NUMPY_DTYPES:
        return leaf.numpy(force=True)
    return None


def _entries(node: Any) -> Any:
    """The keys and values of a container that we can rebuild exactly."""
    kind = type(node)
    if kind is dict:
        return node.items()
    if kind is list or kind is tuple:
        return enumerate(node)
    # A user's rule for a named tuple must see its real leaves.
    if kind.__base__ is tuple and hasattr(kind, "_make") and not isinstance(node, tuple(torch_private.collate_fn_map)):
        return enumerate(node)
    return ()


def _plan(node: Any, count: int) -> Any:
    """The sample's structure, with a batch array for each large leaf. None if it has none."""
    if type(node) is torch.Tensor or type(node) is np.ndarray:
        array = _as_array(node)
        if array is None or array.nbytes < _EARLY:
            return None
        return fetch.empty((count, *array.shape), array.dtype)
    plans = {key: plan for key, value in _entries(node) if (plan := _plan(value, count)) is not None}
    return plans or None


def _place(node: Any, plan: Any, row: int) -> Any:
    if type(plan) is not dict:
        array = _as_array(node)
        if array is None or array.shape != plan.shape[1:] or array.dtype != plan.dtype:
            return node
        plan[row] = array
        return _CopiedLeaf(plan, row)
    items = {key: _place(value, plan[key], row) if key in plan else value for key, value in _entries(node)}
    if not items:
        return node
    kind = type(node)
    return items if kind is dict else getattr(kind, "_make", kind)(items.values())


class EarlyCopy:
    """This copies large leaves into the batch one sample at a time, while they are still in cache.

    The next sample then reuses their memory. Valid only if `default_collate` comes next.
    """

    def __init__(self) -> None:
        self._pause = 0

    def is_worth_trying(self) -> bool:
        """Tell whether to `place` the next batch. After one without large leaves, we leave out many."""
        if self._pause:
            self._pause -= 1
            return False
        return True

    def place(self, samples: Iterator[Any], count: int) -> Iterator[Any]:
        """Yield the samples, with each large leaf in its row of the batch."""
        plan, row = None, 0
        for sample in samples:
            if not row and (plan := _plan(sample, count)) is None:
                self._pause = 64  # Looking costs as much as collating tiny samples.
                yield sample
                yield from samples
                return
            sample, row = _place(sample, plan, row), row + 1  # The original goes, so the next can reuse its memory.
            yield sample
