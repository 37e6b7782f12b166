"""The way of a batch's indices through torch's wrappers, to the datasets that hold its samples.

`route` follows them down, and gives each dataset its share. `shares.BatchMerger` reads the shares
and restores the batch's order.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from torchdata_ext.compose.batch_dataset import (
    NO_SAMPLE,
    BatchDataset,
    OnSample,
    OuterSum,
    for_collate,
    has_own_getitems,
    read_alone,
    takes_pending,
)
from torchdata_ext.compose.blocks import Blocks, end_to_end
from torchdata_ext.compose.indices import as_array, by_part, checked_indices, flat
from torchdata_ext.compose.nesting import (
    DatasetKind,
    holds_ours,
    kind_of,
    meanings_of,
    named_parts,
    ours_in,
    parts_of,
)
from torchdata_ext.compose.shares import BatchMerger, LeafIndices
from torchdata_ext.core.arrays import Array

_MEMO = "_torchdata_ext"
"""The attribute of a sum in which its parts keep what they have worked out together."""


class BatchReader:
    """A reader fills a whole batch at once from our datasets, alone or inside torch's wrappers.

    It holds nothing that the dataset could outdate, so it can be kept for as long as that is.
    """

    def __init__(self, dataset: Any, kind: DatasetKind) -> None:
        self._dataset = dataset
        self._kind = kind

    def read_batch(self, indices: Any, collate_fn: object, on_sample: OnSample) -> Any:
        """Return the samples in a form for `collate_fn`, or as a list if that is None."""
        dataset, kind = self._dataset, self._kind
        while kind is DatasetKind.SUBSET:
            indices = _looked_up(dataset, indices)
            dataset = dataset.dataset
            kind = kind_of(dataset)
        if kind is DatasetKind.OURS:
            return read_alone(dataset, indices, collate_fn, on_sample)
        if kind is DatasetKind.FOREIGN and has_own_getitems(dataset):
            on_sample(0 if len(indices) == 1 else NO_SAMPLE)
            # It may return anything, such as a whole batch.
            return dataset.__getitems__(indices.tolist())
        return _read_shares(dataset, flat(as_array(indices)), collate_fn, on_sample)


def reader_for(dataset: Any) -> BatchReader | None:
    """Return the dataset's batch reader, or None if it has none that runs all a user's code."""
    kind = kind_of(dataset)
    if kind is DatasetKind.FOREIGN:
        return None
    return BatchReader(dataset, kind)


def _read_shares(dataset: Any, indices: Array, collate_fn: object, on_sample: OnSample) -> Any:
    count = len(indices)
    if not count:
        return []
    merger = BatchMerger(count, collate_fn if takes_pending(collate_fn) else None, on_sample)
    _, samples = merger.read(route(dataset, np.arange(count), indices, None))
    samples = for_collate(samples, collate_fn)
    if type(samples) is list:
        merger.blame_nobody()
    return samples


def route(
    dataset: Any, positions: Array, indices: Array, outer: OuterSum | None
) -> list[LeafIndices]:
    """Follow indices down to the datasets that hold their samples.

    Args:
        positions: The rising position in the batch of each index.
        outer: The outermost sum above this dataset, if there is one.
    """
    kind = kind_of(dataset)
    if kind is DatasetKind.SUBSET:
        return route(dataset.dataset, positions, _looked_up(dataset, indices), outer)
    if kind is DatasetKind.STACK:
        members = {
            name: route(one, positions, indices, outer) for name, one in named_parts(dataset)
        }
        return [LeafIndices(dataset, positions, indices, outer, members=members)]
    if kind is not DatasetKind.SUM:
        return [LeafIndices(dataset, positions, indices, outer, is_ours=kind is DatasetKind.OURS)]
    outer = outer or _as_outer_sum(dataset)
    is_whole_batch = positions.item(-1) == len(positions) - 1
    shares = []
    for part, chosen, rows in by_part(_checked_for_sum(dataset, indices), dataset.cumulative_sizes):
        own_positions = chosen if is_whole_batch else positions[chosen]
        shares += route(dataset.datasets[part], own_positions, rows, outer)
    return shares


def _looked_up(subset: Any, indices: Any) -> Array:
    """Return what these indices of a subset are in the dataset below it."""
    chosen, is_array = subset.indices, type(indices) is np.ndarray
    if type(chosen) in (list, tuple):
        return as_array([chosen[index] for index in (indices.tolist() if is_array else indices)])
    if type(chosen) is range:
        return chosen.start + chosen.step * checked_indices(indices, len(chosen))
    if not is_array or indices.dtype != np.int64:  # NumPy checks those itself.
        indices = checked_indices(indices, len(chosen))
    if isinstance(chosen, torch.Tensor):
        chosen = chosen.numpy(force=True)
    return chosen[indices]


def _checked_for_sum(dataset: Any, indices: Array) -> Array:
    try:
        return checked_indices(indices, len(dataset))
    except IndexError as error:
        if min(indices) < -len(dataset):
            raise ValueError(*error.args) from None  # As torch's does.
        raise


def _as_outer_sum(dataset: Any) -> OuterSum:
    attributes = vars(dataset)
    if _MEMO not in attributes:
        meanings_of(dataset)  # Torch's own wrappers around the parts hid them when this was made.
    return OuterSum(functools.partial(ours_in, dataset), attributes.setdefault(_MEMO, {}))


def prepare_for_workers(dataset: Any) -> None:
    """Tell our datasets in this one that they are about to be copied into new workers."""
    waiting: list[tuple[Any, OuterSum | None]] = [(dataset, None)]
    while waiting:
        dataset, outer = waiting.pop()
        if not holds_ours(dataset):
            continue
        kind = kind_of(dataset)
        if kind is DatasetKind.FOREIGN:
            outer = None  # A user's code reads this, sample by sample.
        elif kind is DatasetKind.SUM and outer is None:
            outer = _as_outer_sum(dataset)
        if isinstance(dataset, BatchDataset):
            dataset._before_workers(outer)
        waiting += [(part, outer) for part in reversed(parts_of(dataset))]


def blocks_of(dataset: Any) -> Blocks | None:
    """Return which samples are stored together, or None if none of our datasets is in this one.

    Blocks only guide a sampler, so a user's subclass is taken to keep the order of its base class.
    """
    return _blocks(dataset) if holds_ours(dataset) else None


def _blocks(dataset: Any) -> Blocks:
    if isinstance(dataset, BatchDataset):
        blocks = dataset._storage_blocks()
    elif not holds_ours(dataset):
        return Blocks.none(len(dataset))
    elif isinstance(dataset, Subset):
        inner: Any = dataset.dataset
        blocks = _blocks(inner).taken(np.asarray(dataset.indices, np.int64) % max(len(inner), 1))
    elif isinstance(dataset, ConcatDataset):
        blocks = end_to_end(list(map(_blocks, dataset.datasets)))
    else:
        blocks = max(map(_blocks, parts_of(dataset)), key=lambda one: one.nbytes)
    return blocks.fitted(len(dataset))
