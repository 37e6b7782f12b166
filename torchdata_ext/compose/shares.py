"""Reading a batch whose samples come from several datasets, and restoring their order."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import StackDataset

from torchdata_ext.compose import fetch
from torchdata_ext.compose.batch_dataset import (
    NO_SAMPLE,
    OnSample,
    OuterSum,
    as_batch,
    has_own_getitems,
    ignore_position,
)
from torchdata_ext.compose.indices import checked_indices
from torchdata_ext.compose.stacking import Stacked, form_of, identity_of, merge
from torchdata_ext.core.arrays import Array

T = TypeVar("T")


class LeafIndices(NamedTuple):
    """This is one dataset's share of a batch."""

    dataset: Any
    positions: Array
    """Their rising positions in the batch."""
    indices: Array
    outer_sum: OuterSum | None
    members: "dict[Any, list[LeafIndices]] | None" = None
    """For a `StackDataset`, the shares of each of its members."""
    is_ours: bool = False
    """Whether the dataset's hooks may be called, since that bypasses no user's code."""


Found = tuple[Array, Iterable[Any]]
"""Rising positions in the batch, and the samples for them."""


class BatchMerger:
    """A merger reads one batch from its shares, and puts the samples in the order asked for."""

    def __init__(self, count: int, collate_fn: object, on_sample: OnSample) -> None:
        self._count, self._collate_fn, self._on_sample = count, collate_fn, on_sample
        self._begun = False

    def read(self, shares: list[LeafIndices]) -> Found:
        """Return these shares' samples after their batch transforms, whole if possible."""
        found, notes = [], dict[Any, Any]()
        waiting: list[tuple[Callable[[Any], Any], Found]] = []
        for group in _grouped(shares, _key):
            first = group[0]
            if first.members is not None:
                found.append(self._stack(group))
            elif not first.is_ours:
                found += map(self._foreign, group)
            elif (step := first.dataset._batch_step()) is None:
                found.append(self._ours(group, notes))
            else:
                positions, samples = self._ours(group, notes)
                waiting.append((step, (positions, Stacked(as_batch(samples), len(positions)))))
        for alike in _grouped(waiting, _step_key) if waiting else ():
            positions, samples = self._in_order([one for _, one in alike], lists=True)
            self.blame_nobody()
            found.append((positions, Stacked(alike[0][0](as_batch(samples)), len(positions))))
        return self._in_order(found)

    def blame_nobody(self) -> None:
        """Clear the last sample's position and source, so that no crash is laid on it."""
        if self._count > 1:
            self._on_sample(NO_SAMPLE)
            fetch.unmark()

    def _telling(self, positions: Array) -> OnSample:
        on_sample = self._on_sample
        if on_sample is ignore_position or len(positions) == self._count:
            return on_sample
        return lambda position: on_sample(
            position if position == NO_SAMPLE else positions.item(position)
        )

    def _ours(self, shares: list[LeafIndices], notes: dict[Any, Any]) -> Found:
        dataset, whole, read = (
            shares[0].dataset,
            shares[0].outer_sum,
            shares[0].dataset._samples_beside(notes),
        )
        spots, each = [share.positions for share in shares], [share.indices for share in shares]
        if whole is not None and dataset._join_key() is not None:
            read, spans = dataset._joined([share.dataset for share in shares], whole)
            for number, span in enumerate(spans):
                # Each is checked first, or an index past one part's end would read the next part.
                rows = checked_indices(each[number], len(span))
                each[number] = rows + span.start if span.start else rows
        positions, indices = spots[0], each[0]
        if len(shares) > 1:
            positions, places = self._united(spots)
            indices = np.empty(len(positions), np.int64)
            for some, rows in zip(each, places, strict=True):
                indices[rows] = some
        if self._begun:
            self.blame_nobody()
        self._begun = True
        return positions, read(indices, self._collate_fn, self._telling(positions))

    def _foreign(self, share: LeafIndices) -> Found:
        """Call what torch would: any `__getitems__`, except below a `ConcatDataset`."""
        dataset, indices, on_sample = (
            share.dataset,
            share.indices.tolist(),
            self._telling(share.positions),
        )
        self._begun = True
        if share.outer_sum is None and has_own_getitems(dataset):
            on_sample(0)
            self.blame_nobody()
            samples = dataset.__getitems__(indices)
            if len(samples) != len(indices):
                raise ValueError(
                    f"{type(dataset).__name__} gave {len(samples)} samples for {len(indices)} "
                    "indices."
                )
            return share.positions, samples

        def read(position: int, index: int) -> Any:
            on_sample(position)
            fetch.unmark()
            return dataset[index]

        return share.positions, (read(*pair) for pair in enumerate(indices))

    def _stack(self, shares: list[LeafIndices]) -> Found:
        first, columns = shares[0], list[Any]()
        names = list(first.members or ())
        for name in names:
            positions, samples = self.read(
                [one for share in shares for one in (share.members or {})[name]]
            )
            # torch reads member by member, except below a ConcatDataset, and random transforms can
            # tell.
            columns.append(
                samples if first.outer_sum or isinstance(samples, Stacked) else list(samples)
            )

        def shaped(values: Iterable[Any]) -> Any:
            return (
                dict(zip(names, values, strict=True)) if _is_named(first.dataset) else tuple(values)
            )

        def each() -> Iterable[Any]:
            return (shaped(values) for values in zip(*columns, strict=True))

        if all(
            isinstance(one, Stacked) and form_of(one.batch, one.count, lists=one.has_lists)
            for one in columns
        ):
            batch, has_lists = (
                shaped(one.batch for one in columns),
                any(one.has_lists for one in columns),
            )
            return positions, Stacked(batch, len(positions), each, has_lists=has_lists)
        return positions, each()

    def _united(self, positions: list[Array]) -> tuple[Array, list[Array]]:
        """Return all these positions in rising order, and the places among them of each array's."""
        if sum(map(len, positions)) == self._count:
            return np.arange(self._count), positions
        united = np.sort(np.concatenate(positions))
        return united, [united.searchsorted(some) for some in positions]

    def _in_order(self, found: list[Found], *, lists: bool = False) -> Found:
        if len(found) == 1:
            return found[0]
        positions, places = self._united([some for some, _ in found])

        def each() -> Iterable[Any]:
            owners = np.empty(len(positions), np.int64)
            for number, rows in enumerate(places):
                owners[rows] = number
            iterators = [iter(samples) for _, samples in found]
            return (next(iterators[owner]) for owner in owners.tolist())

        stacked = [samples for _, samples in found if isinstance(samples, Stacked)]
        if len(stacked) == len(found):
            has_lists = any(one.has_lists for one in stacked)
            forms = {form_of(one.batch, one.count, lists=lists or has_lists) for one in stacked}
            if len(forms) == 1 and None not in forms:
                batch = merge([one.batch for one in stacked], places)
                return positions, Stacked(batch, len(positions), each, has_lists=has_lists)
        return positions, each()


def _is_named(stack: StackDataset[Any]) -> bool:
    return isinstance(stack.datasets, dict)


def _key(share: LeafIndices) -> Hashable:
    if share.members is not None:
        return StackDataset, _is_named(share.dataset), *share.members
    return (share.dataset._join_key() or id(share.dataset)) if share.is_ours else None


def _step_key(waiting: tuple[Callable[[Any], Any], Found]) -> Hashable:
    step, (positions, samples) = waiting
    return identity_of(step), form_of(as_batch(samples), len(positions), lists=True) or id(samples)


def _grouped(items: list[T], key: Callable[[T], Hashable]) -> Sequence[list[T]]:
    if len(items) == 1:
        return [items]
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
