"""Planning an epoch's batches from a seed and the epoch's number, and sharing them among ranks.

Batches are split so that every rank takes as many steps, and no sample is repeated or dropped.
"""

import functools
import hashlib
import heapq
import operator
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed

from torchdata_ext.compat import callers
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.summary import Summary
from torchdata_ext.system.ranks import has_unused_mesh, replica_and_count, value_of_first_rank

PlanSettings = dict[str, int]
"""What shapes an epoch but may change between epochs: the seed, and what suits the machine."""

PlanIdentity = dict[str, str | float | None]
"""What a state must share with the sampler that loads it, by name. A string is a `fingerprint`."""


class Plan(NamedTuple):
    """A plan lists an epoch's batches: batch k is the samples `order[starts[k]:stops[k]]`."""

    order: Array
    starts: Array
    stops: Array

    def only(self, batches: Array | slice) -> "Plan":
        """Return the plan with just these batches, in this order."""
        return Plan(self.order, self.starts[batches], self.stops[batches])

    def split_for(self, ranks: int) -> "Plan":
        """Return the plan with its fullest batches halved until every rank can have as many."""
        return Plan(self.order, *split_to_multiple(self.starts, self.stops, ranks))


class EpochPart(NamedTuple):
    """This is a part of an epoch that ran on so many `ranks`, each taking `steps` batches."""

    ranks: int
    steps: int

    @property
    def batches(self) -> int:
        return self.ranks * self.steps


def epoch_generator(seed: int, epoch: int) -> np.random.RandomState:
    """Return the source of an epoch's random numbers."""
    # Unlike Generator, RandomState promises the same numbers in every NumPy release.
    return np.random.RandomState(np.random.PCG64([seed % 2**64, epoch % 2**64]))


class Planner:
    """A planner is the `_core` of one of our samplers, and does its work.

    The loader and the integrations call it, so that the sampler has no public names but those in
    the manual. A subclass says how to plan, in the first group of methods.
    """

    kind: str
    """The public name of the sampler's class, which states hold."""

    stored: tuple[str, ...] = (
        "seed",
        "has_seed",
        "distributed",
        "reads_all",
        "even",
        "place",
        "epoch",
        "pinned",
        "identity",
    )
    """The attributes that the sampler's pickle holds, each under its name after an underscore."""

    keeps_to_workers = False
    """Whether the plan counts on workers taking batches in turn."""

    def __init__(
        self, seed: int | None, distributed: bool | None, num_replicas: int | None, rank: int | None
    ) -> None:
        self.place: tuple[int, int] | None = None
        """This rank and the number of ranks, if they were given."""
        if num_replicas is not None and rank is not None:
            if not 0 <= rank < num_replicas:
                raise ValueError(
                    f"rank must be from 0 to num_replicas - 1, but it is {rank} of {num_replicas}."
                )
            self.place = rank, num_replicas
        elif num_replicas is not None or rank is not None:
            raise ValueError(
                "Give both num_replicas and rank, or distributed=True to read them from torch."
            )
        self.seed = operator.index(0 if seed is None else seed)
        self.has_seed = seed is not None
        """Whether the user or a state gave the seed. If not, a loader's `seed` takes its place."""
        self.distributed = bool(distributed)
        self.reads_all = distributed is not None and not distributed
        """Whether the user said that every rank is meant to read everything."""
        self.even = True
        """Whether every rank gets as many batches. If not, they take turns at one rank's plan."""
        self.epoch = 0
        """The number of the next epoch."""
        self.pinned = False
        """Whether `set_epoch` has fixed that number."""

    # What a subclass provides.

    def counts(self) -> tuple[int, int]:
        """Return the numbers of batches and of samples in an epoch, before any sharding."""
        raise NotImplementedError

    def dataset_length(self) -> int:
        """Return the length of the dataset that the sampler was made for."""
        raise NotImplementedError

    def summary(self) -> Summary:
        """Return what printing the sampler shows."""
        raise NotImplementedError

    def settings(self) -> PlanSettings:
        """Return the settings that a new epoch begins with."""
        return {"seed": self.seed}

    def _identify(self) -> PlanIdentity:
        """Return the options and data that decide the plan.

        Each fingerprint comes after those that it depends on.
        """
        raise NotImplementedError

    def _plan(
        self, epoch: int, random: np.random.RandomState, ranks: int, settings: PlanSettings
    ) -> Plan:
        """Return the batches of all ranks, in runs of `ranks` that are each one step."""
        raise NotImplementedError

    def _replan(self, rest: Plan, random: np.random.RandomState, ranks: int) -> Plan:
        """Arrange the batches that an epoch has left for another number of ranks."""
        return rest.split_for(ranks)

    # Plans.

    @functools.cached_property
    def identity(self) -> PlanIdentity:
        return self._identify()

    def whole_plan(
        self,
        epoch: int,
        ranks: int,
        earlier: Sequence[EpochPart] = (),
        settings: PlanSettings | None = None,
    ) -> Plan:
        """Return the batches of all ranks that are left after the `earlier` parts of the epoch."""
        settings = settings or self.settings()
        random = epoch_generator(settings["seed"], epoch)
        if not self.even:
            taken = sum(part.batches for part in earlier)
            return self._plan(epoch, random, 1, settings).only(slice(taken, None))
        first_ranks, *later_ranks = [part.ranks for part in earlier] + [ranks]
        steps_per_rank(*self.counts(), first_ranks)  # It refuses too few samples.
        plan = self._plan(epoch, random, first_ranks, settings)
        for part, next_ranks in zip(earlier, later_ranks, strict=True):
            rest = plan.only(slice(part.batches, None))
            steps_per_rank(len(rest.starts), int((rest.stops - rest.starts).sum()), next_ranks)
            plan = self._replan(rest, random, next_ranks)
        return plan

    def rank_plan(
        self,
        epoch: int,
        rank: int,
        ranks: int,
        earlier: Sequence[EpochPart],
        settings: PlanSettings,
    ) -> Plan:
        """Return one rank's share of the whole plan."""
        return self.whole_plan(epoch, ranks, earlier, settings).only(slice(rank, None, ranks))

    def samples_per_epoch(self) -> int:
        """Return the number of samples in an epoch, over all ranks."""
        return self.counts()[1]

    def usual_batch_size(self) -> int:
        """Return the `batch_size` that the sampler was given, or else its batches' mean size."""
        batches, samples = self.counts()
        mean = max(1, round(samples / max(batches, 1)))
        return int(self.identity.get("batch_size") or mean)

    def check_covers(self, dataset: Any) -> None:
        """Refuse a dataset that has more samples than the sampler was made for.

        With fewer, the dataset itself raises.
        """
        try:
            samples = len(dataset)
        except (TypeError, NotImplementedError):
            return  # A dataset that is only ever indexed needs no length.
        known = self.dataset_length()
        if known < samples:
            raise ValueError(
                f"{self.kind} was made for {counted(known, 'sample')}, but the loader's dataset "
                f"has {samples:,}, so the last {samples - known:,} would never be loaded. Make it "
                "for this dataset, in the same order. To load a part, give both a subset()."
            )

    # Epochs and seeds.

    def begin_epoch(self) -> int:
        """Return the number of the epoch that begins now, and count it unless it is fixed."""
        epoch = self.epoch
        if not self.pinned:
            self.epoch += 1
        return epoch

    def fixed_epoch(self) -> int | None:
        """Return the epoch that `set_epoch` has fixed, if it has been called."""
        return self.epoch if self.pinned else None

    def lend_seed(self, seed: int) -> None:
        """Take the seed of the loader, unless the sampler has its own."""
        if not self.has_seed:
            self.seed = seed

    def seed_to_lend(self, seed: int | None) -> int:
        """Return the loader's seed, or 0 where we can't check that all ranks have the same.

        It is a common habit to give each rank's loader `seed + rank`.
        """
        if seed is None or self.has_seed:
            return 0
        _, ranks = self.rank_and_count()
        if ranks == 1:
            return seed
        key = f"{self.kind} {ranks} {sorted(self.identity.items())}"
        other = value_of_first_rank(key, str(seed))
        if other is None:
            return 0
        if other != str(seed):
            raise ValueError(
                f"{self.kind} has no seed, so it takes the loader's, which is {seed} on this rank "
                f"and {other} on another. The ranks' shares would overlap. Give the sampler a "
                "seed, the same on every rank."
            )
        return seed

    # Ranks.

    @property
    def is_sharded(self) -> bool:
        return self.distributed or self.place is not None

    @property
    def needs_sharding(self) -> bool:
        """Whether the user has left it open how the ranks share the batches."""
        return not (self.is_sharded or self.reads_all)

    def rank_and_count(self) -> tuple[int, int]:
        """Return which share of the batches is this process's, and how many shares there are."""
        if self.place is not None:
            return self.place
        if not self.distributed:
            return 0, 1
        has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        if os.environ.get("WORLD_SIZE", "1") != "1" and not has_group:
            raise RuntimeError(
                "distributed=True needs torch.distributed.init_process_group() before first use."
            )
        return replica_and_count()

    def steps(self) -> int:
        """Return the number of batches that this rank gets in an epoch."""
        rank, ranks = self.rank_and_count()
        batches, samples = self.counts()
        if self.even:
            return steps_per_rank(batches, samples, ranks)
        return len(range(rank, batches, ranks))

    def check_sharding(self) -> None:
        """Refuse to give several replicas the same samples, or one replica's ranks unlike ones."""
        if self.place is not None or self.reads_all:
            return
        if self.distributed:
            if has_unused_mesh():
                raise ValueError(
                    "distributed=True gives each rank its own samples, but this job has a device "
                    f"mesh with tensor, context or pipeline parallelism. Give {self.kind} the "
                    "num_replicas and rank of the data-parallel dimension instead, or those of the "
                    "whole job if that mesh isn't the trained model's."
                )
            return
        _, ranks = replica_and_count()
        if ranks > 1 and not callers.is_sharding():
            raise ValueError(
                f"{self.kind} isn't sharded, so each of the {ranks} ranks would get the same "
                "batches. Pass distributed=True to share them out, or distributed=False if every "
                "rank is meant to get them all."
            )


def fingerprint(numbers: Any) -> str:
    """Return a short hash of the numbers in a 1-D array, whatever their dtype and the platform."""
    array, digest = np.asarray(numbers), hashlib.sha256()
    digest.update(len(array).to_bytes(8, "little"))
    for start in range(0, len(array), 1 << 18):  # In pieces, to bound memory.
        digest.update(np.ascontiguousarray(array[start : start + (1 << 18)], "<f8").data)
    return digest.hexdigest()[:16]


def split_to_multiple(starts: Array, stops: Array, ranks: int) -> tuple[Array, Array]:
    """Halve the fullest batches until every rank can have the same number. The order is kept."""
    return split_fullest(starts, stops, -len(starts) % ranks)


def split_fullest(starts: Array, stops: Array, missing: int) -> tuple[Array, Array]:
    """Halve the fullest batches until there are `missing` more. The order is kept."""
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


def steps_per_rank(batches: int, samples: int, ranks: int) -> int:
    """Return how many batches each rank gets after splitting.

    Too few samples for that is a `ValueError`.
    """
    steps = -(-batches // ranks)
    if steps * ranks > samples:
        raise ValueError(
            f"{samples} samples are too few to give each of {ranks} ranks {steps} batches, without "
            "repeating or dropping any. Use larger batches or fewer ranks."
        )
    return steps
