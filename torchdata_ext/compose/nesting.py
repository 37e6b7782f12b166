"""What is inside torch's wrappers, how each may be read, and whether the datasets in them agree.

The wrappers are `Subset`, `ConcatDataset` and `StackDataset`. Everything is looked up when it is
asked for, as torch does, so a user may change a wrapper's `indices` or `datasets` in place.
"""

import bisect
import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, StackDataset, Subset

from torchdata_ext.compat import torch_private
from torchdata_ext.compose.batch_dataset import (
    BatchDataset,
    Meanings,
    has_own_getitems,
    joined_meanings,
    other_codes,
    overrides,
    renumbered_keys,
)


class DatasetKind(enum.Enum):
    """This says how a batch's indices pass through a dataset."""

    OURS = enum.auto()
    SUBSET = enum.auto()
    SUM = enum.auto()
    STACK = enum.auto()
    FOREIGN = enum.auto()
    """It has a user's code, or holds none of ours, so it is read just as torch would read it."""


_TORCH_WRAPPERS: dict[Any, DatasetKind] = {
    Subset: DatasetKind.SUBSET,
    ConcatDataset: DatasetKind.SUM,
    StackDataset: DatasetKind.STACK,
}
_WRAPPER_TYPES = tuple(_TORCH_WRAPPERS)


class Enclosing:
    """This marks a dataset whose sample i is made from sample i of its `dataset`, one at a time."""


class Closable:
    """A dataset with this base has `close()`, which the end of a `with` block calls too."""

    def close(self) -> None:
        """Let go of the HDF5 files, so that they can be written. A later read opens them again.

        That holds for all the subsets and sums that share these files. A loader's workers keep
        their own hold until they end. Once a file has been written to, make a new dataset for it.
        """
        for dataset in ours_in(self):
            dataset._close_files()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Wrapper(Closable):
    """This marks our own subsets and sums, which derive directly from it and from torch's class.

    They pick samples just as torch's do, although they override its methods.
    """

    @property
    def _meanings(self) -> Meanings:
        raise NotImplementedError


def kind_of(dataset: Any) -> DatasetKind:
    """Return how the dataset may be read without bypassing a user's code."""
    if isinstance(dataset, BatchDataset):
        if overrides(dataset, "__getitem__", "__getitems__"):
            return DatasetKind.FOREIGN
        return DatasetKind.OURS
    if Wrapper in type(dataset).__bases__:
        if isinstance(dataset, Subset):
            return DatasetKind.SUBSET
        return DatasetKind.SUM
    if isinstance(dataset, Subset) and not _is_flat(getattr(dataset, "indices", None)):
        return DatasetKind.FOREIGN
    for base, kind in _TORCH_WRAPPERS.items():
        if is_stock(dataset, base) and holds_ours(dataset):
            return kind
    return DatasetKind.FOREIGN


def _picks_as(dataset: Any, wrapper: Any) -> bool:
    """Return whether the dataset takes a single sample just as this class of torch's does."""
    if wrapper is ConcatDataset and Wrapper in type(dataset).__bases__:
        return isinstance(dataset, wrapper)  # Our sum only checks the index first.
    return getattr(type(dataset), "__getitem__", None) is wrapper.__getitem__


def is_stock(dataset: Any, wrapper: Any) -> bool:
    """Tell whether the dataset takes both samples and batches by this torch class's code."""
    if not isinstance(dataset, wrapper) or not _picks_as(dataset, wrapper):
        return False
    return getattr(type(dataset), "__getitems__", None) is getattr(wrapper, "__getitems__", None)


def _is_flat(indices: Any) -> bool:
    if isinstance(indices, np.ndarray | torch.Tensor):
        return indices.ndim == 1
    if type(indices) not in (list, tuple, range):
        return False
    return not indices or not isinstance(indices[0], list | tuple | slice)


def named_parts(dataset: Any) -> Iterable[tuple[Any, Any]]:
    """Return each dataset that is directly inside this one, with its name or its number."""
    parts = _parts(dataset)
    return parts.items() if isinstance(parts, dict) else enumerate(parts)


def parts_of(dataset: Any) -> list[Any]:
    """Return the datasets that are directly inside this one."""
    parts = _parts(dataset)
    return list(parts.values() if isinstance(parts, dict) else parts)


def _parts(dataset: Any) -> Any:
    # A user's subclass may not have called torch's constructor.
    if isinstance(dataset, Subset | Enclosing):
        return [getattr(dataset, "dataset", None)]
    if isinstance(dataset, _WRAPPER_TYPES):
        return getattr(dataset, "datasets", None) or ()
    return ()


def chained_in(dataset: Any) -> list[Any]:
    """Return the streams that a `ChainDataset` joins, which no index can reach."""
    if not isinstance(dataset, ChainDataset):
        return []
    streams = getattr(dataset, "datasets", None)
    # It may hold an iterator, which we must not use up.
    return list(streams) if isinstance(streams, list | tuple) else []


def below_subsets(dataset: Any, indices: Any) -> tuple[Any, Any]:
    """Return the dataset below torch's own subsets, and what these indices are in it."""
    while is_stock(dataset, Subset):
        indices = [dataset.indices[index] for index in indices]
        dataset = dataset.dataset
    return dataset, indices


def ours_in(dataset: Any) -> Iterator[BatchDataset]:
    """Yield our datasets in this one, at any depth and in order."""
    waiting = [dataset]  # Not recursion, since torch's `a + b + ...` nests as deep as it has parts.
    while waiting:
        dataset = waiting.pop()
        if isinstance(dataset, BatchDataset):
            yield dataset
        else:
            waiting += reversed(parts_of(dataset))


def holds_ours(dataset: Any) -> bool:
    """Return whether this is one of our datasets, subsets or sums, or has one inside."""
    waiting = [dataset]
    while waiting:
        dataset = waiting.pop()
        if isinstance(dataset, BatchDataset | Wrapper):
            return True
        parts = parts_of(dataset)
        # By type first, since a sum may have thousands of other people's datasets.
        types = set(map(type, parts))
        if any(issubclass(one, BatchDataset) for one in types):
            return True
        if any(issubclass(one, (*_WRAPPER_TYPES, Enclosing)) for one in types):
            waiting += parts
    return False


def reads_whole_batches(dataset: Any) -> bool:
    """Tell whether torch would hand a batch to a `__getitems__` that does more than loop."""
    if is_stock(dataset, Subset) or is_stock(dataset, StackDataset):
        return any(map(reads_whole_batches, parts_of(dataset)))
    return has_own_getitems(dataset)


def leaves(dataset: Any, *, stacks: bool) -> Iterator[Any]:
    """Yield the datasets below subsets and sums, and with `stacks` below `StackDataset` too."""
    wrappers = _WRAPPER_TYPES if stacks else (Subset, ConcatDataset)
    waiting = [dataset]
    while waiting:
        dataset = waiting.pop()
        if any(_picks_as(dataset, wrapper) for wrapper in wrappers):
            waiting += reversed(parts_of(dataset))
        else:
            yield dataset


def holder(dataset: Any, index: Any) -> Any:
    """Return the dataset below subsets and sums that has this sample, or None for a bad index."""
    try:
        while True:
            if _picks_as(dataset, Subset):
                dataset, index = dataset.dataset, dataset.indices[index]
            elif _picks_as(dataset, ConcatDataset):
                index, ends = range(len(dataset))[index], dataset.cumulative_sizes
                part = bisect.bisect_right(ends, index)
                dataset = dataset.datasets[part]
                index = index - (ends[part - 1] if part else 0)
            else:
                return dataset
    except (IndexError, TypeError):
        return None


def meanings_of(dataset: Any) -> Meanings:
    """Return what the keys of our datasets in this one stand for.

    It is a `DataError` if they disagree.
    """
    if isinstance(dataset, BatchDataset | Wrapper):
        return dataset._meanings
    return _agreed_meanings([dataset]) if holds_ours(dataset) else {}


def check_concatenation(dataset: BatchDataset | Wrapper) -> None:
    """If torch's `ConcatDataset` is being made of this and others, raise unless they agree.

    Only `__len__` itself may call this.

    That is the only moment at which they can be compared, since torch then asks each for one
    sample at a time.
    """
    parts = torch_private.concatenated_parts() or ()
    ours = (part for part in parts if isinstance(part, BatchDataset | Wrapper) and part._meanings)
    if next(ours, None) is dataset:  # One part checks for all.
        _agreed_meanings(parts)


def _agreed_meanings(parts: Sequence[Any]) -> Meanings:
    found = _each_meanings(parts)
    agreed: Meanings = {}
    for own in found:
        agreed = joined_meanings(agreed, own)
    for own in found:
        keys = renumbered_keys(own, agreed)
        if keys:
            reason = "torch's ConcatDataset doesn't renumber them as `a + b` does"
            raise other_codes(own[keys[0]].name, reason)
    return agreed


def _each_meanings(parts: Sequence[Any]) -> list[Meanings]:
    """Return the meanings of each of our datasets.

    A key inside a stack begins with its member's name.
    """
    found: list[Meanings] = []
    waiting: list[tuple[tuple[Any, ...], Any]] = [((), part) for part in reversed(parts)]
    while waiting:
        path, dataset = waiting.pop()
        if isinstance(dataset, StackDataset):
            waiting += [((*path, name), member) for name, member in named_parts(dataset)]
        elif not isinstance(dataset, BatchDataset | Wrapper):
            waiting += [(path, part) for part in reversed(parts_of(dataset))]
        elif path:
            found.append({(*path, key): meaning for key, meaning in dataset._meanings.items()})
        else:
            found.append(dataset._meanings)
    return found
