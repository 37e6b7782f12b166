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


PlacedSamples = tuple[Array, Iterable[Any]]
"""Rising positions in the batch, and the samples for them."""


_Untransformed = tuple[Callable[[Any], Any], PlacedSamples]
"""A batch transform, and the samples that wait for it."""


class BatchMerger:
    """A merger reads one batch from its shares, and puts the samples in the order asked for."""

    def __init__(self, count: int, collate_fn: object, on_sample: OnSample) -> None:
        self._count, self._collate_fn, self._on_sample = count, collate_fn, on_sample
        self._begun = False

    def read(self, shares: list[LeafIndices]) -> PlacedSamples:
        """Return these shares' samples after their batch transforms, whole if possible."""
        found, notes = [], dict[Any, Any]()
        waiting: list[_Untransformed] = []
        for group in _grouped(shares, _key):
            first = group[0]
            if first.members is not None:
                found.append(self._stack(group))
                continue
            if not first.is_ours:
                found += map(self._foreign, group)
                continue
            step = first.dataset._batch_step()
            positions, samples = self._ours(group, notes)
            if step is None:
                found.append((positions, samples))
            else:
                waiting.append((step, (positions, Stacked(as_batch(samples), len(positions)))))
        if waiting:
            found += map(self._transformed, _grouped(waiting, _step_key))
        return self._in_order(found)

    def _transformed(self, alike: list[_Untransformed]) -> PlacedSamples:
        """Call the batch transform that these parts share, once for all of them."""
        step = alike[0][0]
        positions, samples = self._in_order([found for _, found in alike], lists=True)
        self.blame_nobody()
        return positions, Stacked(step(as_batch(samples)), len(positions))

    def blame_nobody(self) -> None:
        """Clear the last sample's position and source, so that no crash is laid on it."""
        if self._count > 1:
            self._on_sample(NO_SAMPLE)
            fetch.unmark()

    def _telling(self, positions: Array) -> OnSample:
        """Return an `OnSample` that takes a position within this share."""
        on_sample = self._on_sample
        if on_sample is ignore_position or len(positions) == self._count:
            return on_sample

        def in_batch(position: int) -> None:
            on_sample(position if position == NO_SAMPLE else positions.item(position))

        return in_batch

    def _ours(self, shares: list[LeafIndices], notes: dict[Any, Any]) -> PlacedSamples:
        """Read shares of our datasets that one call can serve."""
        dataset, whole = shares[0].dataset, shares[0].outer_sum
        read = dataset._samples_beside(notes)
        spots = [share.positions for share in shares]
        each = [share.indices for share in shares]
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

    def _foreign(self, share: LeafIndices) -> PlacedSamples:
        """Call what torch would: any `__getitems__`, except below a `ConcatDataset`."""
        dataset = share.dataset
        indices = share.indices.tolist()
        on_sample = self._telling(share.positions)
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

    def _stack(self, shares: list[LeafIndices]) -> PlacedSamples:
        """Read shares of `StackDataset`s that have the same members."""
        first, columns = shares[0], list[Any]()
        names = list(first.members or ())
        for name in names:
            of_member = [one for share in shares for one in (share.members or {})[name]]
            positions, samples = self.read(of_member)
            # torch reads member by member, except below a sum, and random transforms can tell.
            if not (first.outer_sum or isinstance(samples, Stacked)):
                samples = list(samples)
            columns.append(samples)

        def shaped(values: Iterable[Any]) -> Any:
            if _is_named(first.dataset):
                return dict(zip(names, values, strict=True))
            return tuple(values)

        def each() -> Iterable[Any]:
            return (shaped(values) for values in zip(*columns, strict=True))

        if not all(map(_can_stay_whole, columns)):
            return positions, each()
        batch = shaped(one.batch for one in columns)
        has_lists = any(one.has_lists for one in columns)
        return positions, Stacked(batch, len(positions), each, has_lists=has_lists)

    def _united(self, positions: list[Array]) -> tuple[Array, list[Array]]:
        """Return all these positions in rising order, and the places among them of each array's."""
        if sum(map(len, positions)) == self._count:
            return np.arange(self._count), positions
        united = np.sort(np.concatenate(positions))
        return united, [united.searchsorted(some) for some in positions]

    def _in_order(self, found: list[PlacedSamples], *, lists: bool = False) -> PlacedSamples:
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


def _can_stay_whole(samples: Iterable[Any]) -> bool:
    if not isinstance(samples, Stacked):
        return False
    return form_of(samples.batch, samples.count, lists=samples.has_lists) is not None


def _is_named(stack: StackDataset[Any]) -> bool:
    return isinstance(stack.datasets, dict)


def _key(share: LeafIndices) -> Hashable:
    """Return a key that is equal for the shares that are read together."""
    if share.members is not None:
        return StackDataset, _is_named(share.dataset), *share.members
    if share.is_ours:
        return share.dataset._join_key() or id(share.dataset)
    return None


def _step_key(waiting: _Untransformed) -> Hashable:
    step, (positions, samples) = waiting
    return identity_of(step), form_of(as_batch(samples), len(positions), lists=True) or id(samples)


def _grouped(items: list[T], key: Callable[[T], Hashable]) -> Sequence[list[T]]:
    if len(items) == 1:
        return [items]
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
