"""Batch samplers whose epoch is a pure function of their arguments, a seed and the
epoch's number.
"""

import copy
import functools
import operator
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch.distributed
from torch.utils.data import DistributedSampler, Sampler

from torchdata_ext.batching import sampler_state
from torchdata_ext.batching.sampler_state import Identity
from torchdata_ext.batching.splitting import split_to_multiple, steps_per_rank
from torchdata_ext.compat import callers
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.pickles import upgrade
from torchdata_ext.system.ranks import has_unused_mesh, replica_and_count, value_of_first_rank

Settings = dict[str, int]
"""What shapes an epoch but may change between epochs: the seed, and whatever is tuned to the
machine.
"""


class Plan(NamedTuple):
    """A plan lists an epoch's batches: batch k is the samples `order[starts[k]:stops[k]]`."""

    order: Array
    starts: Array
    stops: Array


class EpochPart(NamedTuple):
    """This is a part of an epoch that ran on one number of ranks, each of which took `steps`
    batches.
    """

    ranks: int
    steps: int


class PlannedSampler(Sampler[list[int]]):
    """The base class of batch samplers that plan a whole epoch, share it among ranks, and resume
    anywhere in it.

    A subclass says how to plan. A state then names its plan in two parts: it is refused by a
    sampler with another `Identity`, and it brings along the `Settings` that its epoch began with.
    """

    _kind: str
    """The public name of the class, which states hold."""

    _keeps_to_workers = False
    """Whether it counts on workers taking batches in turn."""

    def __init__(
        self, seed: int | None, distributed: bool | None, num_replicas: int | None, rank: int | None
    ) -> None:
        if (num_replicas is None) != (rank is None):
            raise ValueError(
                "Give both num_replicas and rank, or distributed=True to read them from torch."
            )
        if num_replicas is not None and rank is not None and not 0 <= rank < num_replicas:
            raise ValueError(
                f"rank must be from 0 to num_replicas - 1, but it is {rank} of {num_replicas}."
            )
        self._seed = operator.index(0 if seed is None else seed)
        self._has_seed = seed is not None
        """Whether the user or a state gave the seed. If not, a loader's `seed` takes its place."""
        self._distributed = bool(distributed)
        self._reads_all = distributed is not None and not distributed
        """Whether the user said that every rank is meant to read everything."""
        self._even = True
        """Whether every rank gets as many batches.

        If not, the ranks take turns at the plan of a single rank.
        """
        self._place = None if rank is None or num_replicas is None else (rank, num_replicas)
        self._epoch = 0
        self._pinned = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade(self._kind, state))

    @property
    def sampler(self) -> "_EpochSetter":
        """An object that passes `set_epoch` on to this one, for frameworks that call it on
        `batch_sampler.sampler`.
        """
        return _ShardedEpochSetter(self) if self._is_sharded else _EpochSetter(self)

    if not TYPE_CHECKING:  # A type checker would then let any misspelt attribute pass.

        def __getattr__(self, name: str) -> Any:
            """Give a `batch_size` to Lightning's DeepSpeed strategy, which won't start without one,
            and to no other.

            DeepSpeed only keeps count with it. Accelerate would take it for the size of every
            batch, and lose samples.
            """
            if name == "batch_size" and callers.is_deepspeed_strategy():
                return usual_batch_size(self)
            return getattr(super(), "__getattr__", super().__getattribute__)(name)

    @property
    def _is_sharded(self) -> bool:
        return self._distributed or self._place is not None

    def _check_sharding(self) -> None:
        """Refuse to give several replicas the same samples, or the ranks of one replica different
        ones.
        """
        if self._place is not None or self._reads_all:
            return
        if self._distributed and has_unused_mesh():
            raise ValueError(
                "distributed=True gives each rank its own samples, but this job has a device mesh "
                f"with tensor, context or pipeline parallelism. Give {type(self).__name__} the "
                "num_replicas and rank of the data-parallel dimension instead, or those of the "
                "whole job if that mesh isn't the trained model's."
            )
        if (
            not self._distributed
            and (ranks := replica_and_count()[1]) > 1
            and not callers.is_sharding()
        ):
            raise ValueError(
                f"{type(self).__name__} isn't sharded, so each of the {ranks} ranks would get the "
                "same batches. Pass distributed=True to share them out, or distributed=False if "
                "every rank is meant to get them all."
            )

    def _counts(self) -> tuple[int, int]:
        """Batches and samples in an epoch, before any sharding."""
        raise NotImplementedError

    def _dataset_length(self) -> int:
        """Return the length of the dataset that this was made for."""
        raise NotImplementedError

    def _identify(self) -> Identity:
        """Return the options and data that decide the plan, with each fingerprint after those it
        depends on.
        """
        raise NotImplementedError

    @functools.cached_property
    def _identity(self) -> Identity:
        return self._identify()

    def _settings(self) -> Settings:
        """Return the settings that a new epoch begins with."""
        return {"seed": self._seed}

    def _plan(
        self, epoch: int, random: np.random.RandomState, ranks: int, settings: Settings
    ) -> Plan:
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
            raise RuntimeError(
                "distributed=True needs torch.distributed.init_process_group() before first use."
            )
        return replica_and_count() if self._distributed else (0, 1)

    def __len__(self) -> int:
        rank, ranks = self._rank_and_count()
        return (
            steps_per_rank(*self._counts(), ranks)
            if self._even
            else len(range(rank, self._counts()[0], ranks))
        )

    def _whole_plan(
        self,
        epoch: int,
        ranks: int,
        earlier: Sequence[EpochPart] = (),
        settings: Settings | None = None,
    ) -> Plan:
        settings = settings or self._settings()
        # Unlike Generator, RandomState promises the same numbers in every NumPy release.
        random = np.random.RandomState(np.random.PCG64([settings["seed"] % 2**64, epoch % 2**64]))
        if not self._even:
            plan, taken = (
                self._plan(epoch, random, 1, settings),
                sum(leg.ranks * leg.steps for leg in earlier),
            )
            return Plan(plan.order, plan.starts[taken:], plan.stops[taken:])
        counts = [*(leg.ranks for leg in earlier), ranks]
        steps_per_rank(*self._counts(), counts[0])
        plan = self._plan(epoch, random, counts[0], settings)
        for leg, count in zip(earlier, counts[1:], strict=True):
            starts, stops = (
                plan.starts[leg.ranks * leg.steps :],
                plan.stops[leg.ranks * leg.steps :],
            )
            steps_per_rank(len(starts), int((stops - starts).sum()), count)
            plan = self._deal(Plan(plan.order, starts, stops), random, count)
        return plan

    def _own_plan(self, epoch: int, earlier: Sequence[EpochPart], settings: Settings) -> Plan:
        rank, ranks = self._rank_and_count()
        order, starts, stops = self._whole_plan(epoch, ranks, earlier, settings)
        return Plan(order, starts[rank::ranks], stops[rank::ranks])

    def __iter__(self) -> Iterator[list[int]]:
        return _EpochIterator(self)

    def set_epoch(self, epoch: int) -> None:
        """Fix the epoch, and so the order. Until this is called, each pass is a new epoch."""
        self._epoch, self._pinned = operator.index(epoch), True

    def state_dict(self) -> dict[str, Any]:
        """Return the seed and the next epoch as plain data.

        The place within an epoch is the iterator's state.
        """
        return self._stamped({"seed": self._seed, "epoch": self._epoch})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the seed from `state_dict`, and the next epoch too unless `set_epoch` has fixed it.

        A state that was saved with other data or options is a `ValueError`, which names what
        differs.
        """
        self._check(state_dict)
        self._seed, self._has_seed = state_dict["seed"], True
        if not self._pinned:
            self._epoch = state_dict["epoch"]

    def _stamped(self, state: dict[str, Any]) -> dict[str, Any]:
        return {**sampler_state.header(self._kind, self._identity, self._counts()), **state}

    def _check(self, state: dict[str, Any]) -> None:
        sampler_state.check(state, self._kind, self._identity, self._counts())


class _EpochIterator(Iterator[list[int]]):
    """An iterator over one epoch of a `PlannedSampler`, whose state is the place in that epoch.

    It does nothing until its first batch, because torch calls `iter()` twice for each epoch.
    """

    _settings: Settings | None = None
    """Those that the epoch began with, perhaps in an earlier run, or None until they are known."""

    def __init__(self, sampler: PlannedSampler) -> None:
        self._sampler = sampler
        self.epoch: int | None = None
        self._plan: Plan | None = None
        self._earlier: list[EpochPart] = []
        self._position = 0

    def __next__(self) -> list[int]:
        if self._plan is None:
            sampler = self._sampler
            sampler._check_sharding()
            if self.epoch is None:
                self.epoch = sampler._epoch
                sampler._epoch += not sampler._pinned
            self._settings = self._settings or sampler._settings()
            self._plan = sampler._own_plan(self.epoch, self._earlier, self._settings)
        order, starts, stops = self._plan
        position = self._position
        if position >= len(starts):
            raise StopIteration
        self._position += 1
        return order[starts[position] : stops[position]].tolist()

    def state_dict(self) -> dict[str, Any]:
        legs = [
            *map(list, self._earlier),
            [int(self._sampler._rank_and_count()[1]), self._position],
        ]
        settings = self._settings and self._settings.copy()
        return self._sampler._stamped({"epoch": self.epoch, "settings": settings, "legs": legs})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._sampler._check(state_dict)
        legs = [EpochPart(*leg) for leg in state_dict["legs"]]
        self._position = (
            legs.pop().steps if legs[-1].ranks == self._sampler._rank_and_count()[1] else 0
        )
        self.epoch, self._earlier, self._plan = (
            state_dict["epoch"],
            [] if state_dict["epoch"] is None else legs,
            None,
        )
        # Version 1 has none, so its epoch goes on with the sampler's own.
        self._settings = dict(state_dict.get("settings") or {}) or None


class _EpochSetter(Sampler[int]):
    """This stands in as a batch sampler's `sampler`, which is where frameworks call `set_epoch`."""

    def __init__(self, batches: PlannedSampler) -> None:
        self._batches = batches

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)

    def __len__(self) -> int:
        return self._batches._counts()[1]

    def __iter__(self) -> Iterator[int]:
        raise TypeError("This only passes set_epoch on. Iterate the batch sampler.")


class _ShardedEpochSetter(_EpochSetter, DistributedSampler[int]):
    """This stand-in is a `DistributedSampler` by type, which tells Lightning that the batches are
    sharded already.
    """


# What the loader and the integrations need to know. These are functions because a method would be a
# public name.


def is_sharded(sampler: PlannedSampler) -> bool:
    return sampler._is_sharded


def needs_sharding(sampler: PlannedSampler) -> bool:
    """Whether the user has left it open how the ranks share this sampler's batches."""
    return not (sampler._is_sharded or sampler._reads_all)


def check_covers(sampler: PlannedSampler, dataset: Any) -> None:
    """Refuse a sampler that was made for fewer samples than the dataset has.

    With more, the dataset itself raises.
    """
    try:
        samples = len(dataset)
    except (TypeError, NotImplementedError):  # A dataset that is only ever indexed needs no length.
        return
    if (known := sampler._dataset_length()) < samples:
        raise ValueError(
            f"{type(sampler).__name__} was made for {counted(known, 'sample')}, but the loader's "
            f"dataset has {samples:,}, so the last {samples - known:,} would never be loaded. Make "
            "it for this dataset, in the same order. To load a part, give both a subset()."
        )


def lend_seed(sampler: PlannedSampler, seed: int) -> None:
    """Give a sampler the seed of its loader, unless it has its own."""
    if not sampler._has_seed:
        sampler._seed = seed


def seed_to_lend(sampler: PlannedSampler, seed: int | None) -> int:
    """Return the loader's seed, or 0 where we can't check that the ranks which share a plan have
    the same.

    It is a common habit to give each rank's loader `seed + rank`.
    """
    if seed is None or sampler._has_seed:
        return 0
    if (ranks := sampler._rank_and_count()[1]) == 1:
        return seed
    other = value_of_first_rank(
        f"{sampler._kind} {ranks} {sorted(sampler._identity.items())}", str(seed)
    )
    if other is None:
        return 0
    if other != str(seed):
        raise ValueError(
            f"{type(sampler).__name__} has no seed, so it takes the loader's, which is {seed} on "
            f"this rank and {other} on another. The ranks' shares would overlap. Give the sampler "
            "a seed, the same on every rank."
        )
    return seed


def usual_batch_size(sampler: PlannedSampler) -> int:
    """Return the `batch_size` that the sampler was given, or else the mean size of its batches."""
    batches, samples = sampler._counts()
    return int(sampler._identity.get("batch_size") or max(1, round(samples / max(batches, 1))))


def samples_per_epoch(sampler: PlannedSampler) -> int:
    """Return the number of samples in an epoch, over all ranks."""
    return sampler._counts()[1]


def is_even(sampler: PlannedSampler) -> bool:
    """Whether every rank gets the same number of batches."""
    return sampler._even


def order_over_ranks(sampler: PlannedSampler, epoch: int) -> Array:
    """Return an epoch's samples step by step, and within a step rank by rank."""
    ranks = sampler._rank_and_count()[1]
    plans = [
        sharded_copy(sampler, rank, ranks)._own_plan(epoch, (), sampler._settings())
        for rank in range(ranks)
    ]
    steps = range(len(plans[0].starts))
    return np.concatenate(
        [order[starts[k] : stops[k]] for k in steps for order, starts, stops in plans]
    )


def keeps_to_workers(sampler: object) -> bool:
    """Whether the sampler counts on workers taking batches in turn."""
    return isinstance(sampler, PlannedSampler) and sampler._keeps_to_workers


def rank_count_and_seed(sampler: PlannedSampler) -> tuple[int, int, int]:
    return *sampler._rank_and_count(), sampler._seed


def fixed_epoch(sampler: PlannedSampler) -> int | None:
    """Return the epoch that `set_epoch` has fixed, if it has been called."""
    return sampler._epoch if sampler._pinned else None


def epoch_of(iterator: object) -> int | None:
    """Return the epoch that an iterator of one of our samplers has begun, or None for any other."""
    return iterator.epoch if isinstance(iterator, _EpochIterator) else None


def sharded_copy(sampler: PlannedSampler, rank: int, ranks: int) -> PlannedSampler:
    sharded = copy.copy(sampler)
    sharded._place = rank, ranks
    return sharded
