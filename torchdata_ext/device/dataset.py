"""A dataset that is kept on the device."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

from torchdata_ext.compose.batch_dataset import BatchDataset, OnSample, OuterSum, has_own_getitems
from torchdata_ext.compose.derived import Summable
from torchdata_ext.compose.indices import checked_indices, row_numbers
from torchdata_ext.compose.reused_buffers import BufferWatch
from torchdata_ext.compose.stacking import Stacked
from torchdata_ext.compose.tree import children, map_leaves, named_leaves
from torchdata_ext.core.display import counted, progress, size
from torchdata_ext.core.summary import Displayed, Summary
from torchdata_ext.device.backend import (
    DeviceLike,
    check_device_name,
    narrowed_for,
    resolve_device,
    temporary_to_device,
)

_TOGETHER = 1024  # Samples that are read at a time.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_NO_WORKERS = "A DeviceDataset gathers its batches on the device. Use num_workers=0."


class DeviceDataset(Summable, BatchDataset, Displayed):
    """This dataset is uploaded once, and gathers its batches on the device.

    Use it with `num_workers=0`.

    `dataset[i]` is a sample, a slice is a view, and a list of indices or a mask gives a batch.

    Args:
        data: Tensors of one length, alone or in tuples and dicts, or a dataset or list of like
            samples. A list of tensors with one type and number of axes could be samples or fields,
            so it is refused: pass `torch.stack(data)` or `tuple(data)`.
        device: Where to keep the data: a `torch.device`, its name, or `"auto"` for an accelerator
            if there is one.
    """

    def __init__(self, data: Any, device: DeviceLike) -> None:
        check_device_name(device)
        self.device = resolve_device(device)
        self._structure, columns = _columns(data, self.device)
        # Copies even on the CPU, or `replace` would write over the caller's tensors.
        self._stores = {path: column.to(self.device, copy=True) for path, column in columns.items()}
        self._length = self._capacity = len(next(iter(columns.values())))

    def __len__(self) -> int:
        return self._length

    def _shaped(self, values: Any) -> Any:
        """Put one value for each store into the structure of a sample."""
        each = iter(values)
        return map_leaves(lambda _: next(each), self._structure)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, torch.Tensor) and not index.is_cpu:
            pass  # Checking it would wait for the device, which checks it too.
        elif not isinstance(index, slice):
            rows = row_numbers(index, self._length)
            if rows.ndim == 0:
                index = int(rows)
            else:
                index = temporary_to_device(torch.tensor(rows), self.device)
        return self._shaped(
            _signed(store)[: self._length][index].view(store.dtype)
            for store in self._stores.values()
        )

    def _samples(self, indices: Any, collate_fn: object, on_sample: OnSample) -> Iterable[Any]:
        if get_worker_info() is not None:
            raise ValueError(_NO_WORKERS)
        checked = checked_indices(indices, self._length)
        rows = temporary_to_device(torch.tensor(checked), self.device)
        columns = [
            _signed(store).index_select(0, rows).view(store.dtype)
            for store in self._stores.values()
        ]
        return Stacked(
            self._shaped(columns), len(rows), lambda: map(self._shaped, zip(*columns, strict=True))
        )

    def _before_workers(self, whole: OuterSum | None) -> None:
        raise ValueError(_NO_WORKERS)

    def replace(self, data: Any) -> None:
        """Swap the contents, at the same addresses.

        There may be fewer samples than at first, but not more.

        Args:
            data: The new contents, in any form that the constructor takes, with the same parts,
                types and shapes.
        """
        _, columns = _columns(data, self.device)
        if columns.keys() != self._stores.keys():
            raise ValueError(
                f"The new data has the parts {list(columns)}, not {list(self._stores)}. The old "
                "stays."
            )
        for path, column in columns.items():
            store = self._stores[path]
            if not _has_like_rows(column, store) or len(column) > self._capacity:
                raise ValueError(
                    f"data{path} is {_kind(column)}, which doesn't fit {_kind(store)}. The old "
                    "stays."
                )
        # A view of a store, such as a slice of this dataset, could be overwritten before its turn.
        own = {store.untyped_storage().data_ptr() for store in self._stores.values()}
        for path, column in columns.items():
            if column.untyped_storage().data_ptr() in own:
                columns[path] = column.clone()
        for path, column in columns.items():
            self._stores[path][: len(column)].copy_(column)
            self._length = len(column)

    def _summary(self) -> Summary:
        total = size(sum(store.nbytes for store in self._stores.values()))
        rows = [
            (f"data{path}", _kind(store[: self._length])) for path, store in self._stores.items()
        ]
        samples = counted(self._length, "sample")
        return Summary(f"{type(self).__name__}: {samples}, {total} on {self.device}", rows=rows)


def _has_like_rows(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and one.shape[1:] == other.shape[1:]


def _signed(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory in a type that torch can gather, unlike its wider unsigned ones."""
    if tensor.dtype in _SIGNED:
        return tensor.view(_SIGNED[tensor.dtype])
    return tensor


def _kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _holds_samples(data: Any) -> bool:
    """Whether `data` is a dataset or a list of samples, rather than a tensor for each field."""
    if not isinstance(data, list):
        if isinstance(data, Dataset):
            return True
        return not (isinstance(data, torch.Tensor | np.ndarray) or children(data))
    if not any(isinstance(item, torch.Tensor | np.ndarray) and item.ndim for item in data):
        return True

    def all_share(*attributes: str) -> bool:
        kinds = {tuple(getattr(item, name, None) for name in attributes) for item in data}
        return len(kinds) == 1

    if all_share("__class__", "shape", "dtype"):
        raise ValueError(
            f"DeviceDataset can't tell whether a list of {len(data)} like tensors holds samples or "
            "fields. Pass torch.stack(data) for samples, or tuple(data) for fields."
        )
    if all_share("ndim", "dtype"):
        raise ValueError(
            f"DeviceDataset can't tell whether these {len(data)} tensors of unlike shapes are "
            "fields, or samples that need padding. Pass tuple(data) for fields, or pad the samples "
            "and pass torch.stack(data)."
        )
    return False


def _columns(data: Any, device: torch.device) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return a sample's structure, and a tensor for each of its leaves."""
    if isinstance(data, IterableDataset):
        raise TypeError("DeviceDataset needs tensors or a map-style dataset, not an iterable one.")
    if _holds_samples(data):
        sample, named = _read(data)
    else:
        sample, named = data, dict(named_leaves(data))
    columns = {}
    for path, leaf in named.items():
        if not isinstance(leaf, torch.Tensor | np.ndarray) or not leaf.ndim:
            raise TypeError(
                f"data{path} must be a tensor with a row for each sample, not "
                f"{type(leaf).__name__}."
            )
        if isinstance(leaf, np.ndarray):
            leaf = np.require(leaf, requirements=["C", "W"])
        columns[path] = narrowed_for(torch.as_tensor(leaf).detach(), device)
    if len({len(column) for column in columns.values()}) != 1:
        raise ValueError(
            "The tensors must have one length, but they are "
            f"{', '.join(map(_kind, columns.values()))}."
        )
    return map_leaves(lambda _: None, sample), columns


def _read(dataset: Any) -> tuple[Any, dict[str, Any]]:
    """Read every sample, and return the first and a tensor for each leaf."""
    length = len(dataset)
    if not length:
        raise ValueError("DeviceDataset needs at least one sample.")
    in_batches = isinstance(dataset, BatchDataset) or has_own_getitems(dataset)
    buffers = BufferWatch()
    first = None
    columns: dict[str, Any] = {}
    for start in progress(range(0, length, _TOGETHER), "Reading", "batch"):
        indices = list(range(start, min(start + _TOGETHER, length)))
        if in_batches:
            samples = dataset.__getitems__(indices)
        else:
            samples = buffers.gather(dataset[k] for k in indices)
        if not start:
            first = samples[0]
        leaves = [dict(named_leaves(sample)) for sample in samples]
        for path, piece in default_collate(leaves).items():
            if not isinstance(piece, torch.Tensor):
                raise TypeError(
                    f"sample{path} is {type(leaves[0][path]).__name__}, which a device can't hold. "
                    "Leave it out."
                )
            if not start:
                columns[path] = piece.new_empty((length, *piece.shape[1:]))
            if not _has_like_rows(piece, columns[path]):
                raise ValueError(f"sample{path} changes its shape or type at sample {start}.")
            columns[path][start : start + len(piece)] = piece
    return first, columns
