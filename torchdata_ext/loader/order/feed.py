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
from typing import Any

import numpy as np
import torch
from torch.utils import data

from torchdata_ext.core.plans import PlannedSampler, epoch_of
from torchdata_ext.core.tree import map_leaves
from torchdata_ext.core.warning import warn
from torchdata_ext.loader import random_state
from torchdata_ext.loader.order.array_batches import ArrayBatches, as_array_batches
from torchdata_ext.loader.order.samplers import Moment, Samplers
from torchdata_ext.loader.random_state import Streams
from torchdata_ext.loader.transport.records import count_of
from torchdata_ext.loader.user_state import Pace, is_plain

# These draw from the global streams at their first pull, if at all.
_DRAW_ONCE = (
    *(data.BatchSampler, data.SequentialSampler, data.RandomSampler, data.DistributedSampler),
    *(data.WeightedRandomSampler, data.SubsetRandomSampler, list, range, itertools.repeat, ArrayBatches),
)


@dataclass
class Bookmark:
    """A place in an epoch."""

    origin: Moment  # Before the epoch began.
    epochs: list[int | None]  # What `set_epoch` had set.
    fresh: bool  # Whether the epoch began by starting workers.
    cursor: int = 0  # The first batch not delivered.
    moment: Moment | None = None  # The latest before the cursor, if the samplers' own state says where that is.
    moment_at: int = 0  # The number of batches that had been pulled then.
    pulled: int = 0
    ended: bool = False
    pending: dict[int, Any] = field(default_factory=dict)  # Pulled and not delivered; None if not plain.
    check: tuple[int, int] | None = None  # A delivered batch's number and checksum.
    last: tuple[int, Any] | None = None  # That batch's number and indices, until `storable` makes `check` of them.

    def storable(self) -> "Bookmark":
        """Do the work that looks at every index. Most bookmarks that a framework takes are never stored."""
        checksum = self.last and _checksum(self.last[1])
        pending = {number: indices if is_plain(indices) else None for number, indices in self.pending.items()}
        check = (self.last[0], checksum) if self.last and checksum is not None else self.check
        return replace(self, pending=pending, check=check, last=None)

    def without_read_ahead(self) -> "Bookmark":
        return replace(self, pulled=self.cursor, ended=False, pending={}, check=None)


def _checksum(indices: Any) -> int | None:
    indices = map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, indices)
    return zlib.crc32(repr(indices).encode()) if is_plain(indices) else None


def _own_copy(indices: Any, *, deep: bool) -> Any:
    """Copy a container that its sampler may fill again, while we keep it for a retry, a report or a checkpoint."""
    if deep and type(indices) in (list, tuple) and indices and type(indices[-1]) not in (int, str):
        return type(indices)(_own_copy(item, deep=True) for item in indices)  # Its items may be views of one.
    if type(indices) in (list, np.ndarray):
        return indices.copy()
    if type(indices) in (dict, set, deque, array):
        return copy.copy(indices)
    return indices.clone() if type(indices) is torch.Tensor and indices.is_cpu else indices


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
    """One epoch's indices, batch by batch. With `key`, the sampler draws from a random state of its own."""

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
        self._source, self._generator, self._batched, self._key = index_sampler, generator, batched, key
        self._tap: _Tap | None = None
        if type(index_sampler) is data.BatchSampler and type(index_sampler.sampler) not in _DRAW_ONCE:
            self._tap = _Tap(index_sampler.sampler)
            self._source = data.BatchSampler(self._tap, index_sampler.batch_size, index_sampler.drop_last)
        elif arrays:
            self._source = as_array_batches(index_sampler) or index_sampler
        self._draws_once = all(type(link) in _DRAW_ONCE for link in self.samplers.chain)
        self._iterator: Iterator[Any] = iter(())
        self._private: Streams | None = None
        self._pulled = self._errors = 0
        self._ended, self._reads_ahead = False, True
        self._stateful = True  # Until the first pull shows what the iterators are.
        self._moment: tuple[int, Moment] | None = None  # The latest, and the number of pulls before it.
        self._moves, self._pace = False, Pace()
        self._undelivered: dict[int, tuple[Any, tuple[int, Moment] | None]] = {}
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

    def open(self, *, fresh: bool, workers: bool) -> int | None:
        """Make torch's calls, in torch's order. Returns the seed that this draws for new workers."""
        self._mark = Bookmark(self.samplers.now(), self.samplers.epochs(), fresh)
        self._reads_ahead = workers
        if self._key is not None:
            with random_state.preserved():
                random_state.seed_from(*self._key, "sampler")
                self._iterator = iter(self._source)
                self._private = random_state.capture()
            return None
        self._iterator = iter(self._source)
        if not fresh:
            return None
        seed = random_state.draw_seed(self._generator)
        if workers:
            self._iterator = iter(self._source)
        return seed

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
            if self._batched and type(indices) is not list and isinstance(indices, Iterator):
                indices = list(indices)
            indices = _own_copy(indices, deep=self._reads_ahead)
            number = self._pulled
            self._pulled += 1
            self._undelivered[number] = indices, self._moment
            if self._stateful:
                self._note_state(indices)
        return number, indices, count_of(indices) if self._batched else 1

    def _note_state(self, indices: Any) -> None:
        """Keep the samplers' state after a pull, if that is cheap or due. Otherwise a resume pulls on from the last."""
        if not (self._pace.is_due() or isinstance(self._source, PlannedSampler)):
            return
        if self._tap and len(indices) < self._source.batch_size:
            return  # The sampler inside has ended, and its state may already be that of the next epoch.
        iterators = [self._iterator, self._tap and self._tap.iterator]
        chain = self.samplers.chain
        apart = [None if any(one is link for link in chain) else one for one in iterators]
        with self._pace.timing():
            moment = Moment(self.samplers.states(chain), self.samplers.states(apart), self._private)
        self._stateful = any(moment.samplers + moment.iterators)
        if not any(moment.iterators) and moment.samplers == self._mark.origin.samplers:
            return  # It says nothing about the place, or has gone back to its start.
        # Some states hold only an epoch. We can tell once we have seen two.
        self._moves |= any(moment.iterators) or (
            self._moment is not None and moment != self._moment[1]._replace(streams=moment.streams)
        )
        self._moment = self._pulled, moment

    def skip(self, count: int) -> None:
        with contextlib.suppress(StopIteration):
            for _ in range(count):
                self.delivered(self.pull()[0])

    @property
    def planned_epoch(self) -> int | None:
        """The epoch that one of our samplers has begun, or None for any other sampler."""
        return epoch_of(self._iterator)

    def failed(self) -> int:
        """Return a number for an error of the sampler's. These are negative, since they are no batch."""
        self._errors += 1
        return -self._errors

    def delivered(self, number: int) -> None:
        if entry := self._undelivered.pop(number, None):
            self._last = number, entry[0]

    def close(self) -> None:
        self._iterator, self._tap = iter(()), None

    def bookmark(self) -> Bookmark:
        cursor = next(iter(self._undelivered), self._pulled)
        latest = self._undelivered[cursor][1] if self._undelivered else self._moment
        moment_at, moment = latest if latest and self._moves else (0, None)
        return Bookmark(
            self._mark.origin,
            self._mark.epochs,
            self._mark.fresh,
            cursor,
            moment,
            moment_at,
            self._pulled,
            self._ended,
            {number: indices for number, (indices, _) in self._undelivered.items()},
            last=self._last,
        )

    def seek(self, mark: Bookmark, *, workers: bool, same_rank: bool) -> None:
        """Open the feed at a bookmark. This moves the global random state, which the caller must set afterwards."""
        for link, epoch in zip(self.samplers.chain, mark.epochs, strict=True):
            if epoch is not None:
                link.set_epoch(epoch)
        if mark.moment is None:
            self.samplers.load(mark.origin)
            assert mark.origin.streams is not None
            random_state.restore(mark.origin.streams)
            self.open(fresh=mark.fresh, workers=workers)
        else:
            self._jump(mark, mark.moment)
        self._mark, self.resumed_epochs = mark, mark.epochs
        if type(self._source) is itertools.repeat:
            self._pulled = mark.cursor  # An iterable dataset's batches are all alike to us.
        differs, draws = self._catch_up(mark, same_rank)
        if differs and not draws:
            raise ValueError(
                "The state doesn't fit this loader: the sampler now gives other indices than it gave then. "
                "Build it with the same arguments, or give it state_dict() and load_state_dict()."
            )
        if differs and (mark.moment is None or mark.moment_at < mark.cursor):
            warn(
                "The sampler draws from the global random streams all through the epoch, and has no state_dict() that "
                "is cheap enough for every batch. It resumes exactly only if its draws don't depend on earlier ones.",
                RuntimeWarning,
            )

    def _jump(self, mark: Bookmark, moment: Moment) -> None:
        self.samplers.load(moment)
        self._iterator = iter(self._source)
        iterators: list[Any] = [self._iterator, self._tap and iter(self._tap)]
        for iterator, state in zip(iterators, moment.iterators, strict=True):
            if state is not None:
                iterator.load_state_dict(pickle.loads(state))
        self._pulled, self._moment = mark.moment_at, (mark.moment_at, moment)
        self._moves, self._private = True, moment.streams

    def _catch_up(self, mark: Bookmark, same_rank: bool) -> tuple[bool, bool]:
        """Pull as far as the saved run had. Returns whether indices differed, and whether we drew."""
        differs = False
        early = random_state.capture()
        while self._pulled < mark.pulled:
            try:
                number, indices, _ = self.pull()
            except StopIteration:
                return True, False
            if number == 0:
                early = random_state.capture()
            if number not in mark.pending:
                self.delivered(number)
                if same_rank and mark.check and mark.check[0] == number:
                    differs |= mark.check[1] != _checksum(indices)
            elif same_rank and mark.pending[number] is not None:
                differs |= _checksum(mark.pending[number]) != _checksum(indices)
                self._undelivered[number] = mark.pending[number], self._undelivered[number][1]
        if mark.ended:
            try:
                self._next()  # Some samplers draw or reset as they end.
            except StopIteration:
                pass
            else:
                if mark.moment is not None and mark.moment_at == mark.pulled:
                    self.samplers.load(mark.moment)  # It had reset already, and we have just begun its next epoch.
            self._iterator, self._ended = iter(()), True
        self._backlog = deque(self._undelivered)
        return differs, early != random_state.capture()
