"""Looking through torch's `Subset`, `ConcatDataset` and `StackDataset`, wherever that bypasses no user's code."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from torchdata_ext.compose.batch_dataset import has_own_getitems


def is_stock_subset(dataset: Any) -> bool:
    kind = type(dataset)
    return (
        isinstance(dataset, Subset)
        and kind.__getitems__ is Subset.__getitems__
        and kind.__getitem__ is Subset.__getitem__
    )


def is_stock_stack(dataset: Any) -> bool:
    return _picks_as(dataset, StackDataset) and type(dataset).__getitems__ is StackDataset.__getitems__


def _picks_as(dataset: Any, wrapper: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is wrapper.__getitem__


def _members(dataset: Any) -> Iterable[Any]:
    members = getattr(dataset, "datasets", ())  # A user's subclass may not have called torch's constructor.
    return members.values() if isinstance(members, dict) else members


def reads_whole_batches(dataset: Any) -> bool:
    """Tell whether torch would hand a batch's indices to a `__getitems__` that does more than loop over them."""
    if is_stock_subset(dataset):
        return reads_whole_batches(dataset.dataset)
    if is_stock_stack(dataset):
        return any(map(reads_whole_batches, _members(dataset)))
    return has_own_getitems(dataset)


def leaves(dataset: Any, *, stacks: bool) -> Iterator[Any]:
    """Yield the datasets below subsets and sums, and with `stacks` also those below a `StackDataset`."""
    waiting = [dataset]
    while waiting:
        if _picks_as(dataset := waiting.pop(), Subset):
            waiting.append(getattr(dataset, "dataset", None))
        elif _picks_as(dataset, ConcatDataset) or (stacks and _picks_as(dataset, StackDataset)):
            waiting += reversed(list(_members(dataset)))
        else:
            yield dataset


def holder(dataset: Any, index: Any) -> Any:
    """Return the dataset below subsets and sums that has this sample, or None if the index is bad."""
    try:
        while True:
            if _picks_as(dataset, Subset):
                dataset, index = dataset.dataset, dataset.indices[index]
            elif _picks_as(dataset, ConcatDataset):
                index, ends = range(len(dataset))[index], dataset.cumulative_sizes
                part = bisect.bisect_right(ends, index)
                dataset, index = dataset.datasets[part], index - (ends[part - 1] if part else 0)
            else:
                return dataset
    except (IndexError, TypeError):
        return None
