"""Pulling index batches from the sampler, and knowing how to get back to the same place."""

import contextlib
import copy
import itertools
import pickle
import zlib
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from torchdata_ext.batching.plans import PlannedSampler, advanced, epoch_of, give_arrays
from torchdata_ext.compose.tree import map_leaves
from torchdata_ext.loader import random_state
from torchdata_ext.loader.order.samplers import (
    ArrayBatches,
    Samplers,
    SamplerSnapshot,
    as_array_batches,
    is_sharded_by_rank,
    runs_users_code,
    with_own_generator,
)
from torchdata_ext.loader.random_state import RandomState
from torchdata_ext.loader.transport.messages import count_of
from torchdata_ext.loader.user_state import StateThrottle, inexact_resume, is_plain

# These draw from the global streams at their first pull, if at all.
_DRAW_ONCE = (
    data.BatchSampler,
    data.SequentialSampler,
    data.RandomSampler,
    data.DistributedSampler,
    data.WeightedRandomSampler,
    data.SubsetRandomSampler,
    list,
    range,
    itertools.repeat,
    ArrayBatches,
)


@dataclass(kw_only=True)
class FeedPosition:
    """A place in an epoch."""

    origin: SamplerSnapshot  # Before the epoch began.
    epochs: list[int | None]  # What `set_epoch` had set.
    fresh: bool  # Whether the epoch began by starting workers.
    undelivered: int = 0  # The first batch not delivered.
    # The latest before that one, if the samplers' own state says where that is.
    snapshot: SamplerSnapshot | None = None
    snapshot_at: int = 0  # The number of batches that had been pulled then.
    pulled: int = 0
    ended: bool = False
    # Pulled and not delivered; None if not plain.
    pending: dict[int, Any] = field(default_factory=dict)
    check: tuple[int, int] | None = None  # A delivered batch's number and checksum.
    # That batch's number and indices, until `storable` makes `check` of them.
    last: tuple[int, Any] | None = None
    # Whether the sampler's generator was replaced by one seeded from the key.
    own_generator: bool = False

    def storable(self) -> "FeedPosition":
        """Do the work that looks at every index.

        Most feed positions that a framework takes are never stored.
        """
        check = self.check
        if self.last is not None:
            number, indices = self.last
            checksum = _checksum(indices)
            if checksum is not None:
                check = number, checksum
        pending = {
            number: indices if is_plain(indices) else None
            for number, indices in self.pending.items()
        }
        return replace(self, pending=pending, check=check, last=None)

    @property
    def has_gaps(self) -> bool:
        """Whether a batch past the first undelivered one has been delivered."""
        return len(self.pending) < self.pulled - self.undelivered

    def without_read_ahead(self) -> "FeedPosition":
        return replace(self, pulled=self.undelivered, ended=False, pending={}, check=None)


class _Replay(NamedTuple):
    """What was seen while the samplers were pulled as far as a feed position."""

    agrees: bool | None
    """Whether the indices were those of the feed position, or None if it has none to compare."""
    drew: bool
    """Whether the samplers drew from the random streams at all."""
    draws_all_along: bool
    """Whether they drew from the global streams after their first batch."""


def _checksum(indices: Any) -> int | None:
    indices = map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, indices)
    return zlib.crc32(repr(indices).encode()) if is_plain(indices) else None


def _own_copy(indices: Any, *, deep: bool) -> Any:
    """Copy indices that we keep, since their sampler may fill the same container again."""
    kind = type(indices)
    if kind is int:
        return indices
    if deep and kind in (list, tuple) and indices and type(indices[-1]) not in (int, str):
        return kind(_own_copy(item, deep=True) for item in indices)  # They may be views of one.
    if kind is list or kind is np.ndarray:
        return indices.copy()
    if kind in (dict, set, deque, array):
        return copy.copy(indices)
    if kind is torch.Tensor and indices.is_cpu:
        return indices.clone()
    return indices


class _Tap:
    """This shows us the iterator that `BatchSampler` makes of its sampler."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self.sampler = sampler
        self.iterator: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.iterator is None:
            self.iterator = iter(self.sampler)
        return self.iterator


class Feed:
    """One epoch's indices, batch by batch.

    With `key`, the sampler draws from a random state of its own.
    """

    def __init__(
        self,
        index_sampler: Any,
        generator: torch.Generator | None = None,
        *,
        batched: bool = False,
        key: tuple[int, int] | None = None,
        arrays: bool = False,
    ) -> None:
        self.samplers = Samplers(index_sampler, generator)
        self._source = index_sampler
        self._generator = generator
        self._batched = batched
        self._key = key
        self._tap: _Tap | None = None
        self._arrays, self._drew_at_iter = arrays, False
        is_torchs = type(index_sampler) is data.BatchSampler
        if is_torchs and type(index_sampler.sampler) not in _DRAW_ONCE:
            self._tap = _Tap(index_sampler.sampler)
            size, drop_last = index_sampler.batch_size, index_sampler.drop_last
            self._source = data.BatchSampler(self._tap, size, drop_last)
        elif arrays:
            self._source = as_array_batches(index_sampler) or index_sampler
        chain = self.samplers.chain
        self._is_planned = isinstance(index_sampler, PlannedSampler) and not runs_users_code(chain)
        """Whether it is one of our samplers, whose states follow from one another."""
        self._noted_plan: tuple[int, int] | None = None
        self._draws_once = self._is_planned or all(type(link) in _DRAW_ONCE for link in chain)
        self._iterator: Iterator[Any] = iter(())
        self._private: RandomState | None = None
        self._pulled = self._errors = 0
        self._ended, self._reads_ahead = False, True
        self._stateful = True  # Until the first pull shows what the iterators are.
        # The latest, and the number of pulls before it.
        self._snapshot: tuple[int, SamplerSnapshot] | None = None
        self._moves, self._throttle = False, StateThrottle()
        self._undelivered: dict[int, tuple[Any, tuple[int, SamplerSnapshot] | None]] = {}
        self._backlog: deque[int] = deque()
        self._last: tuple[int, Any] | None = None
        self.resumed_epochs: list[int | None] = []
        """What the samplers had been told by the run that this one resumes."""

    @classmethod
    def of_items(cls, items: Iterable[Any]) -> "Feed":
        """Return a feed that is already open, draws nothing and keeps no state."""
        feed = cls(())
        feed._iterator, feed._stateful = iter(items), False
        return feed

    def open(self, *, fresh: bool, workers: bool, own_generator: bool = True) -> int | None:
        """Make torch's calls, in torch's order.

        Returns the seed that this draws for new workers.
        """
        self._opening = FeedPosition(
            origin=self.samplers.now(), epochs=self.samplers.epochs(), fresh=fresh
        )
        self._reads_ahead = workers
        if self._key is not None:
            self._open_with_key(self._key, own_generator=own_generator)
            return None
        self._iterator = self._new_iterator()
        self._drew_at_iter = random_state.capture() != self._opening.origin.streams
        if not fresh:
            return None
        seed = random_state.draw_seed(self._generator)
        if workers:
            self._iterator = self._new_iterator()
        return seed

    def _open_with_key(self, key: tuple[int, int], *, own_generator: bool) -> None:
        """Open the samplers on random streams of their own, and leave the global ones alone."""
        chain = self.samplers.chain
        if own_generator and self.samplers.generators and not runs_users_code(chain):
            self._opening.own_generator, self._tap = True, None
            self._source = with_own_generator(chain[0], key)
            if self._arrays:
                self._source = as_array_batches(self._source) or self._source
        with random_state.preserved():
            random_state.seed_from(*key, "sampler")
            seeded = random_state.capture()
            self._iterator = self._new_iterator()
            self._private = random_state.capture()
        self._drew_at_iter = self._private != seeded

    def _new_iterator(self) -> Iterator[Any]:
        iterator = iter(self._source)
        if self._arrays and self._is_planned:
            give_arrays(iterator)
        return iterator

    def _next(self) -> Any:
        if self._private is None or (self._draws_once and self._pulled):
            return next(self._iterator)
        with random_state.preserved():
            random_state.restore(self._private)
            try:
                return next(self._iterator)
            finally:
                self._private = random_state.capture()

    def pull(self) -> tuple[int, Any, int]:
        """Return the next batch's number, indices and size."""
        if self._backlog:
            number = self._backlog.popleft()
            indices = self._undelivered[number][0]
        else:
            try:
                indices = self._next()
            except StopIteration:
                self._ended = True
                raise
            if self._batched and hasattr(indices, "__next__"):
                indices = list(indices)
            indices = _own_copy(indices, deep=self._reads_ahead)
            number = self._pulled
            self._pulled += 1
            self._undelivered[number] = indices, self._snapshot
            if self._stateful:
                self._note_state(indices)
        return number, indices, count_of(indices) if self._batched else 1

    def _note_state(self, indices: Any) -> None:
        """Keep the samplers' state after a pull, if that is cheap or due.

        Otherwise a resume pulls on from the last.
        """
        if self._is_planned:
            plan = self._source._core.seed, self._source._core.epoch
            if plan == self._noted_plan:
                return
            self._noted_plan = plan
        elif not (self._throttle.is_due() or isinstance(self._source, PlannedSampler)):
            return
        if self._tap and len(indices) < self._source.batch_size:
            # The sampler inside has ended, and its state may already be that of the next epoch.
            return
        iterators = [self._iterator, self._tap and self._tap.iterator]
        chain = self.samplers.chain
        apart = [None if any(one is link for link in chain) else one for one in iterators]
        with self._throttle.timing():
            snapshot = SamplerSnapshot(
                samplers=self.samplers.states(chain),
                iterators=self.samplers.states(apart),
                streams=self._private,
            )
        self._stateful = any(snapshot.samplers + snapshot.iterators)
        if not any(snapshot.iterators) and snapshot.samplers == self._opening.origin.samplers:
            return  # It says nothing about the place, or has gone back to its start.
        # Some states hold only an epoch. We can tell once we have seen two.
        if any(snapshot.iterators):
            self._moves = True
        elif self._snapshot is not None:
            _, earlier = self._snapshot
            self._moves |= snapshot != earlier._replace(streams=snapshot.streams)
        self._snapshot = self._pulled, snapshot

    def skip(self, count: int) -> None:
        with contextlib.suppress(StopIteration):
            for _ in range(count):
                self.delivered(self.pull()[0])

    @property
    def planned_epoch(self) -> int | None:
        """The epoch that one of our samplers has begun, or None for any other sampler."""
        return epoch_of(self._iterator)

    def failed(self) -> int:
        """Return a number for an error of the sampler's.

        These are negative, since they are no batch.
        """
        self._errors += 1
        return -self._errors

    def delivered(self, number: int) -> None:
        entry = self._undelivered.pop(number, None)
        if entry:
            self._last = number, entry[0]

    def close(self) -> None:
        self._iterator, self._tap = iter(()), None

    def position(self) -> FeedPosition:
        undelivered, latest = self._pulled, self._snapshot
        if self._undelivered:
            undelivered, (_, latest) = next(iter(self._undelivered.items()))
        snapshot_at, snapshot = latest if latest and self._moves else (0, None)
        if self._is_planned and snapshot is not None and snapshot.iterators[0] is not None:
            state = advanced(pickle.loads(snapshot.iterators[0]), undelivered - snapshot_at)
            snapshot = snapshot._replace(iterators=(pickle.dumps(state), *snapshot.iterators[1:]))
            snapshot_at = undelivered
        return FeedPosition(
            origin=self._opening.origin,
            epochs=self._opening.epochs,
            fresh=self._opening.fresh,
            undelivered=undelivered,
            snapshot=snapshot,
            snapshot_at=snapshot_at,
            pulled=self._pulled,
            ended=self._ended,
            pending={number: indices for number, (indices, _) in self._undelivered.items()},
            last=self._last,
            own_generator=self._opening.own_generator,
        )

    def seek(
        self,
        position: FeedPosition,
        *,
        workers: bool,
        same_rank: bool,
        same_seed: bool,
        exact: bool,
    ) -> None:
        """Open the feed at a feed position.

        This moves the global random state, which the caller must set afterwards.

        `same_seed` means that the rank which saved it is known to have had the key's seed.
        """
        is_unproven = exact and not same_rank and not is_sharded_by_rank(self.samplers.chain)
        has_state = any(position.origin.samplers) or position.snapshot is not None
        # Only pulling from the start gives indices to compare with the other rank's.
        if is_unproven:
            position = replace(position, snapshot=None, snapshot_at=0)
        for link, epoch in zip(self.samplers.chain, position.epochs, strict=True):
            if epoch is not None:
                link.set_epoch(epoch)
        if position.snapshot is None:
            self.samplers.load(position.origin)
            assert position.origin.streams is not None
            random_state.restore(position.origin.streams)
            self.open(fresh=position.fresh, workers=workers, own_generator=position.own_generator)
        else:
            self._jump(position, position.snapshot)
        self._opening, self.resumed_epochs = position, position.epochs
        if type(self._source) is itertools.repeat:
            # An iterable dataset's batches are all alike to us.
            self._pulled = position.undelivered
        replay = self._catch_up(position, same_rank)
        if same_rank and replay.agrees is False and not replay.draws_all_along:
            raise ValueError(
                "The state doesn't fit this loader: the sampler now gives other indices than it "
                "gave then. Build it with the same arguments, or give it state_dict() and "
                "load_state_dict()."
            )
        if not exact:
            return
        has_replayed = position.snapshot is None or position.snapshot_at < position.undelivered
        if replay.draws_all_along and has_replayed and not (same_rank and replay.agrees):
            raise inexact_resume(
                "The sampler draws from the global random streams all through the epoch, as the "
                'training step may. Give the loader seeding="batch", or the sampler a state_dict() '
                "that is cheap enough for every batch."
            )
        # A sampler that shards itself gives other indices here. One that doesn't may have had an
        # order of its own.
        if is_unproven and replay.agrees and (has_state or (replay.drew and not same_seed)):
            raise inexact_resume(
                "The state is another rank's, and gives this one that rank's order. Save each "
                'rank\'s state and load it on that rank, or give every rank seeding="batch" and '
                "one seed."
            )

    def _jump(self, position: FeedPosition, snapshot: SamplerSnapshot) -> None:
        self.samplers.load(snapshot)
        self._iterator = self._new_iterator()
        iterators: list[Any] = [self._iterator, self._tap and iter(self._tap)]
        for iterator, state in zip(iterators, snapshot.iterators, strict=True):
            if state is not None:
                iterator.load_state_dict(pickle.loads(state))
        self._pulled, self._snapshot = position.snapshot_at, (position.snapshot_at, snapshot)
        self._moves, self._private = True, snapshot.streams

    def _catch_up(self, position: FeedPosition, same_rank: bool) -> _Replay:
        """Pull as far as the saved run had."""
        matches, private = [], self._private
        at_first = after_first = random_state.capture()
        while self._pulled < position.pulled:
            try:
                number, indices, _ = self.pull()
            except StopIteration:
                return _Replay(agrees=False, drew=False, draws_all_along=False)
            if number == 0:
                after_first = random_state.capture()
            if number not in position.pending:
                self.delivered(number)
                if position.check and position.check[0] == number:
                    matches.append(position.check[1] == _checksum(indices))
            elif position.pending[number] is not None:
                matches.append(_checksum(position.pending[number]) == _checksum(indices))
                if same_rank:
                    _, snapshot = self._undelivered[number]
                    self._undelivered[number] = position.pending[number], snapshot
        if position.ended:
            try:
                self._next()  # Some samplers draw or reset as they end.
            except StopIteration:
                pass
            else:
                if position.snapshot is not None and position.snapshot_at == position.pulled:
                    # It had reset already, and we have just begun its next epoch.
                    self.samplers.load(position.snapshot)
            self._iterator, self._ended = iter(()), True
        self._backlog = deque(self._undelivered)
        at_last = random_state.capture()
        drew_in_pulls = at_last != at_first or self._private != private
        drew = position.own_generator or self._drew_at_iter or drew_in_pulls
        return _Replay(
            agrees=all(matches) if matches else None,
            drew=drew,
            draws_all_along=at_last != after_first,
        )
