"""Shuffling that keeps to a few compressed chunks at a time."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchdata_ext.batching.computed_plan import BatchEnds, ComputedBatches, TileOrder
from torchdata_ext.batching.planner import (
    EpochPart,
    Plan,
    PlanIdentity,
    Planner,
    PlanSettings,
    epoch_generator,
    fingerprint,
    steps_per_rank,
)
from torchdata_ext.batching.plans import PlannedSampler
from torchdata_ext.compose.batches import blocks_of
from torchdata_ext.compose.blocks import Tiling
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.pickles import pickled_by_public_name
from torchdata_ext.core.summary import Summary

_LANES = 8  # A multiple of the commonest worker counts.
_CACHE_SHARE = 0.6  # The rest keeps one lane's next pool from evicting another's current one.
_LISTED = 1 << 20  # The most patches whose order is listed rather than computed.


class BlockPlanner(Planner):
    """This plans the epochs of a `BlockShuffleSampler`.

    The epoch's order is cut into lanes, one for each worker of each rank, and batch k comes from
    lane `k % lanes`. Each lane is a run of pools.
    """

    kind = "BlockShuffleSampler"
    keeps_to_workers = True
    stored = (
        *Planner.stored,
        "size",
        "length",
        "samples",
        "lanes",
        "tiling",
        "given",
        "members",
        "edges",
        "pool",
        "is_full",
    )

    def find_blocks(
        self, dataset: Any, batch_size: int, num_workers: int | None, drop_last: bool
    ) -> None:
        """Note how the dataset is stored, and how many blocks a pool may have."""
        if operator.index(batch_size) < 1 or operator.index(num_workers or 0) < 0:
            raise ValueError("batch_size must be at least 1, and num_workers at least 0.")
        self.size = batch_size
        self.length = len(dataset)
        self.samples = self.length
        if drop_last:
            self.samples -= self.length % batch_size
        blocks = blocks_of(dataset)
        if blocks is None:
            raise TypeError(
                "BlockShuffleSampler needs a ConcatHDF5Dataset, or a subset or sum, not "
                f"{type(dataset).__name__}."
            )
        self.tiling: Tiling | None = None
        """The blocks, if they are of patches that are too many to list."""
        if blocks.tiling is not None and self.length > _LISTED:
            self.tiling = blocks.tiling
        else:
            blocks = blocks.listed()
        self.given: PlanIdentity | None = {
            "drop_last": bool(drop_last),
            # Hashed now, so that the indices needn't be kept.
            "subset's indices": _subset_fingerprint(blocks.places, blocks.edges),
        }
        self.members, self.edges = blocks.members()
        room = int(blocks.capacity * _CACHE_SHARE)
        if num_workers is None:  # One process may then read all the lanes.
            self.lanes = _LANES
            self.pool = max(1, room // _LANES)
        else:
            self.lanes = max(num_workers, 1)
            self.pool = max(1, room)
        self.is_full = self._block_count() <= max(blocks.capacity, 1)
        """Whether the samples are shuffled fully, since all the blocks fit the cache."""

    def _block_count(self) -> int:
        return len(self.edges) - 1 if self.tiling is None else self.tiling.count

    def counts(self) -> tuple[int, int]:
        return -(-self.samples // self.size), self.samples

    def dataset_length(self) -> int:
        return self.length

    def _identify(self) -> PlanIdentity:
        edges = self.edges if self.tiling is None else np.append(self.tiling.edges, -1)
        return {
            "batch_size": int(self.size),
            "dataset length": self.length,
            **(self.given or {}),
            "dataset's blocks": fingerprint(edges),
        }

    def settings(self) -> PlanSettings:
        """Add the lanes of each rank, and the blocks in a pool, which is 0 for a full shuffle."""
        pool = 0 if self.is_full else int(self.pool)
        return {**super().settings(), "lanes": int(self.lanes), "pool": pool}

    def _plan(
        self, epoch: int, random: np.random.RandomState, ranks: int, settings: PlanSettings
    ) -> Plan:
        count, _ = self.counts()
        lanes = _all_lanes(settings, ranks)
        sizes = np.minimum(self.size, self.samples - self.size * np.arange(count))
        by_lane = np.argsort(np.arange(count) % lanes, kind="stable")
        stops = np.empty(count, np.int64)
        stops[by_lane] = np.cumsum(sizes[by_lane])
        starts = stops - sizes
        if settings["pool"]:
            order = self._pooled(random, starts[:lanes], settings["pool"])
        else:
            order = random.permutation(self.length)
        if self.members is not None:
            order = self.members[order]
        return Plan(order, starts, stops).split_for(ranks)

    def _pooled(self, random: np.random.RandomState, lane_starts: Array, pool_blocks: int) -> Array:
        """Return the samples block after random block, and then shuffled within each pool."""
        blocks = random.permutation(len(self.edges) - 1)
        sizes = np.diff(self.edges)[blocks]
        ends = np.cumsum(sizes)
        order = np.repeat(self.edges[blocks] - (ends - sizes), sizes)
        order += np.arange(self.length)
        lane_ends = [*lane_starts[1:].tolist(), self.length]
        for start, stop in zip(lane_starts.tolist(), lane_ends, strict=False):
            inner = ends[ends.searchsorted(start, "right") : ends.searchsorted(stop)]
            for pool in np.split(order[start:stop], inner[pool_blocks - 1 :: pool_blocks] - start):
                random.shuffle(pool)
        return order

    def rank_plan(
        self,
        epoch: int,
        rank: int,
        ranks: int,
        earlier: Sequence[EpochPart],
        settings: PlanSettings,
    ) -> Plan:
        if self.tiling is None:
            return super().rank_plan(epoch, rank, ranks, earlier, settings)
        parts = [*earlier, EpochPart(ranks, 0)]
        batches = ComputedBatches(self.samples, self.size, _all_lanes(settings, parts[0].ranks))
        for part in parts:
            steps_per_rank(len(batches), batches.samples, part.ranks)  # It refuses too few samples.
            batches.split_for(part.ranks)
            batches.drop(part.batches)
        random = epoch_generator(settings["seed"], epoch)
        # These three are indexed as a plan's arrays are, and work out what is asked for.
        order: Any = TileOrder(self.tiling, settings["pool"], random, settings["lanes"])
        starts: Any = BatchEnds(batches, rank, ranks, end=0)
        stops: Any = BatchEnds(batches, rank, ranks, end=1)
        return Plan(order, starts, stops)

    def summary(self) -> Summary:
        title = f"BlockShuffleSampler: {counted(self.counts()[0], 'batch')} of {self.size}"
        if self.is_full:
            note = "It shuffles fully, since the data isn't in many-row chunks or fits the cache."
        else:
            blocks = self._block_count()
            note = (
                f"A batch is drawn from {self.pool:,} of {blocks:,} blocks, of about "
                f"{self.length // blocks:,} samples each. {self.lanes} such pools take turns. A "
                "larger cache_bytes in the dataset mixes more."
            )
        return Summary(title, note=note)


def _all_lanes(settings: PlanSettings, ranks: int) -> int:
    """Return the lanes of all ranks together. A full shuffle needs only one."""
    return settings["lanes"] * ranks if settings["pool"] else 1


def _subset_fingerprint(places: Array | None, edges: Array) -> str:
    """Name the rows that a subset takes. Taking every row in order is the same as no subset."""
    if places is None:
        return "all"
    if len(places) == edges[-1] and np.array_equal(places, np.arange(len(places))):
        return "all"
    return fingerprint(places)


@pickled_by_public_name
class BlockShuffleSampler(PlannedSampler):
    """A batch sampler that shuffles compressed HDF5 data, decoding each chunk about once an epoch.

    A block is the samples that begin in one chunk. Blocks are shuffled and gathered into pools that
    fit the dataset's cache, and samples are shuffled within a pool. Batches come from several pools
    in turn, so that each worker has its own. Data that isn't compressed, or that fits the cache, is
    shuffled fully.

    An epoch that is resumed with other workers, ranks or `cache_bytes` is finished with the pools
    that it began with.

    A pool has 60% of `cache_bytes`, or an eighth of that without `num_workers`, and in a sum the
    tightest cache counts. A batch holds rows of one pool, or of two where one ends. Patches are
    shuffled in tiles of chunks, so a chunk is decoded up to twice for each axis of the patch.
    Beyond a million patches, each batch is computed when it is asked for, so a volume of any size
    can be shuffled.

    Args:
        dataset: A `ConcatHDF5Dataset`, or any nesting of subsets, sums and `StackDataset`s over our
            datasets.
        batch_size: The number of samples in a batch.
        seed: Together with the epoch's number, this decides the order. Give every rank the same. By
            default it is the `seed` of our loader, or else 0.
        num_workers: The loader's worker count. The default suits 0, 1, 2, 4 and 8, with smaller
            pools than need be.
        drop_last: Leave out the partial batch.
        distributed: Take only this rank's share, asking torch.distributed when first needed. False
            says that every rank is meant to get all batches. Under several ranks, one of the two is
            required.
        num_replicas: The number of ranks, to take a share without asking torch.distributed.
        rank: This rank's number among those, from 0.
    """

    _core: BlockPlanner
    _core_class = BlockPlanner

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        seed: int | None = None,
        num_workers: int | None = None,
        drop_last: bool = False,
        distributed: bool | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self._core = BlockPlanner(seed, distributed, num_replicas, rank)
        self._core.find_blocks(dataset, batch_size, num_workers, drop_last)
