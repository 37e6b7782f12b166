"""Batch samplers whose epoch is a pure function of their arguments, a seed and the epoch's number."""

import heapq
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
from torch.utils.data import DistributedSampler, Sampler

from torchdata_ext.core.memory import Array
from torchdata_ext.core.ranks import rank_and_world_size
from torchdata_ext.core.warning import warn

_FORMAT = "torchdata_ext.sampler"
_VERSION = 1


class Plan(NamedTuple):
    """Batch k is `order[starts[k]:stops[k]]`."""

    order: Array
    starts: Array
    stops: Array


class Leg(NamedTuple):
    """A part of an epoch that ran on one world size."""

    ranks: int
    steps: int


def split_to_multiple(starts: Array, stops: Array, ranks: int) -> tuple[Array, Array]:
    """Halve the fullest batches until every rank can have the same number. The order is kept."""
    missing = -len(starts) % ranks
    if not missing:
        return starts, stops
    fullest = np.argsort(starts - stops, kind="stable")[:missing]
    heap = [(int(starts[k] - stops[k]), int(k), int(starts[k])) for k in fullest]
    heapq.heapify(heap)
    cuts = []
    for _ in range(missing):
        negative_size, batch, start = heapq.heappop(heap)
        half = -negative_size // 2
        cuts.append((batch, start + half))
        heapq.heappush(heap, (-half, batch, start))
        heapq.heappush(heap, (negative_size + half, batch, start + half))
    batches, points = np.array(sorted(cuts)).T
    return np.insert(starts, batches + 1, points), np.insert(stops, batches, points)


def _steps(batches: int, samples: int, ranks: int) -> int:
    steps = -(-batches // ranks)
    if steps * ranks > samples:
        raise ValueError(
            f"{samples} samples are too few to give each of {ranks} ranks {steps} batches, without "
            "repeating or dropping any. Use larger batches or fewer ranks."
        )
    return steps


class PlannedSampler(Sampler[list[int]]):
    _keeps_to_workers = False
    """Whether it counts on workers taking batches in turn."""

    def __init__(self, seed: int, distributed: bool, num_replicas: int | None, rank: int | None) -> None:
        if (num_replicas is None) != (rank is None):
            raise ValueError("Give both num_replicas and rank, or distributed=True to read them from torch.")
        if num_replicas is not None and rank is not None and not 0 <= rank < num_replicas:
            raise ValueError(f"rank must be from 0 to num_replicas - 1, but it is {rank} of {num_replicas}.")
        self._seed = operator.index(seed)
        self._distributed = distributed
        self._place = None if rank is None or num_replicas is None else (rank, num_replicas)
        self._epoch = 0
        self._pinned = self._warned = False

    @property
    def sampler(self) -> "_EpochSetter":
        return _ShardedEpochSetter(self) if self._is_sharded else _EpochSetter(self)

    @property
    def _is_sharded(self) -> bool:
        return self._distributed or self._place is not None

    def _warn_if_unsharded(self) -> None:
        if not (self._is_sharded or self._warned) and (ranks := rank_and_world_size()[1]) > 1:
            self._warned = True
            warn(
                f"{type(self).__name__} isn't sharded, so each of the {ranks} ranks gets all the data. Pass "
                "distributed=True, or num_replicas=1 and rank=0 if that is what you want."
            )

    def _counts(self) -> tuple[int, int]:
        """Batches and samples in an epoch, before any sharding."""
        raise NotImplementedError

    def _plan(self, epoch: int, random: np.random.RandomState, ranks: int) -> Plan:
        """All ranks' batches, a multiple of `ranks` of them. Each run of `ranks` is one step."""
        raise NotImplementedError

    def _deal(self, rest: Plan, random: np.random.RandomState, ranks: int) -> Plan:
        """The batches that an epoch has left, for another number of ranks."""
        return Plan(rest.order, *split_to_multiple(rest.starts, rest.stops, ranks))

    def _rank_and_count(self) -> tuple[int, int]:
        if self._place is not None:
            return self._place
        alone = os.environ.get("WORLD_SIZE", "1") == "1"
        if (
            self._distributed
            and not alone
            and not (torch.distributed.is_available() and torch.distributed.is_initialized())
        ):
            raise RuntimeError("distributed=True needs torch.distributed.init_process_group() before first use.")
        return rank_and_world_size() if self._distributed else (0, 1)

    def __len__(self) -> int:
        return _steps(*self._counts(), self._rank_and_count()[1])

    def _whole_plan(self, epoch: int, ranks: int, earlier: Sequence[Leg] = ()) -> Plan:
        # Unlike Generator, RandomState promises the same numbers in every NumPy release.
        random = np.random.RandomState(np.random.PCG64([self._seed % 2**64, epoch % 2**64]))
        counts = [*(leg.ranks for leg in earlier), ranks]
        _steps(*self._counts(), counts[0])
        plan = self._plan(epoch, random, counts[0])
        for leg, count in zip(earlier, counts[1:], strict=True):
            starts, stops = plan.starts[leg.ranks * leg.steps :], plan.stops[leg.ranks * leg.steps :]
            _steps(len(starts), int((stops - starts).sum()), count)
            plan = self._deal(Plan(plan.order, starts, stops), random, count)
        return plan

    def _own_plan(self, epoch: int, earlier: Sequence[Leg]) -> Plan:
        rank, ranks = self._rank_and_count()
        order, starts, stops = self._whole_plan(epoch, ranks, earlier)
        return Plan(order, starts[rank::ranks], stops[rank::ranks])

    def __iter__(self) -> Iterator[list[int]]:
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        """Fix the epoch, and so the order. Until this is called, each pass is a new epoch."""
        self._epoch, self._pinned = operator.index(epoch), True

    def state_dict(self) -> dict[str, Any]:
        """The next epoch. The place within an epoch is the state of the iterator."""
        return self._stamped({"seed": self._seed, "epoch": self._epoch})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check(state_dict)
        self._seed = state_dict["seed"]
        if not self._pinned:
            self._epoch = state_dict["epoch"]

    def _stamped(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"format": _FORMAT, "version": _VERSION, "counts": list(self._counts()), **state}

    def _check(self, state: dict[str, Any]) -> None:
        if state.get("format") != _FORMAT or state.get("version") != _VERSION:
            raise ValueError(f"This is not a sampler state of format version {_VERSION}.")
        if (counts := tuple(state["counts"])) != self._counts():
            raise ValueError(
                "The state doesn't fit this sampler: it had {} batches of {} samples, and now has {} of {}.".format(
                    *counts, *self._counts()
                )
            )


class _Pass(Iterator[list[int]]):
    """Does nothing until its first batch, because torch calls `iter()` twice for each epoch."""

    def __init__(self, sampler: PlannedSampler) -> None:
        self._sampler = sampler
        self.epoch: int | None = None
        self._plan: Plan | None = None
        self._earlier: list[Leg] = []
        self._position = 0

    def __next__(self) -> list[int]:
        if self._plan is None:
            sampler = self._sampler
            if self.epoch is None:
                self.epoch = sampler._epoch
                sampler._epoch += not sampler._pinned
            sampler._warn_if_unsharded()
            self._plan = sampler._own_plan(self.epoch, self._earlier)
        order, starts, stops = self._plan
        position = self._position
        if position >= len(starts):
            raise StopIteration
        self._position += 1
        return order[starts[position] : stops[position]].tolist()

    def state_dict(self) -> dict[str, Any]:
        legs = [*self._earlier, Leg(self._sampler._rank_and_count()[1], self._position)]
        return self._sampler._stamped({"epoch": self.epoch, "legs": [list(leg) for leg in legs]})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._sampler._check(state_dict)
        legs = [Leg(*leg) for leg in state_dict["legs"]]
        self._position = legs.pop().steps if legs[-1].ranks == self._sampler._rank_and_count()[1] else 0
        self.epoch, self._earlier, self._plan = state_dict["epoch"], [] if state_dict["epoch"] is None else legs, None


class _EpochSetter(Sampler[int]):
    """Frameworks call `set_epoch` on a batch sampler's `sampler`, and never on the batch sampler."""

    def __init__(self, batches: PlannedSampler) -> None:
        self._batches = batches

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)

    def __len__(self) -> int:
        return self._batches._counts()[1]

    def __iter__(self) -> Iterator[int]:
        raise TypeError("This only passes set_epoch on. Iterate the batch sampler.")


class _ShardedEpochSetter(_EpochSetter, DistributedSampler[int]):
    """Its type tells Lightning that the batches are sharded already."""
