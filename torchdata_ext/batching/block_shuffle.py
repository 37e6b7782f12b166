"""Shuffling that keeps to a few compressed chunks at a time."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchdata_ext.batching.computed_plan import Batches, Ends, TileOrder
from torchdata_ext.batching.plans import EpochPart, Plan, PlannedSampler, Settings
from torchdata_ext.batching.sampler_state import Identity, fingerprint
from torchdata_ext.batching.splitting import split_to_multiple, steps_per_rank
from torchdata_ext.compose.batches import blocks_of
from torchdata_ext.compose.blocks import Tiling
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.pickles import pickled_by_public_name
from torchdata_ext.core.summary import Displayed, Summary

_LANES = 8  # A multiple of the commonest worker counts.
_CACHE_SHARE = 0.6  # The rest keeps one lane's next pool from evicting another's current one.
_LISTED = 1 << 20  # The most patches whose order is listed rather than computed.


@pickled_by_public_name
class BlockShuffleSampler(PlannedSampler, Displayed):
    """A batch sampler that shuffles compressed HDF5 data so that each chunk is decoded about once
    an epoch.

    A block is the samples that begin in one chunk. Blocks are shuffled and gathered into pools that
    fit the dataset's cache, and samples are shuffled within a pool. Batches come from several pools
    in turn, so that each worker has its own. Data that isn't compressed, or that fits the cache, is
    shuffled fully.

    An epoch that is resumed with other workers, ranks or `cache_bytes` is finished with the pools
    that it began with.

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
        num_replicas, rank: The number of ranks and this one's, to take a share without asking
            torch.distributed.
    """

    _kind = "BlockShuffleSampler"
    _keeps_to_workers = True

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
        super().__init__(seed, distributed, num_replicas, rank)
        if operator.index(batch_size) < 1 or operator.index(num_workers or 0) < 0:
            raise ValueError("batch_size must be at least 1, and num_workers at least 0.")
        self._size, self._length = batch_size, len(dataset)
        self._samples = self._length - (self._length % batch_size if drop_last else 0)
        self._lanes = _LANES if num_workers is None else max(num_workers, 1)
        if (blocks := blocks_of(dataset)) is None:
            raise TypeError(
                "BlockShuffleSampler needs a ConcatHDF5Dataset, or a subset or sum, not "
                f"{type(dataset).__name__}."
            )
        self._tiling: Tiling | None = None
        """The blocks, if they are of patches that are too many to list."""
        if blocks.tiling is not None and self._length > _LISTED:
            self._tiling = blocks.tiling
        else:
            blocks = blocks.listed()
        places, capacity = blocks.places, blocks.capacity
        # Hashed now, so that the indices needn't be kept. Taking every row in order is the same as
        # no subset.
        whole = places is None or (
            len(places) == blocks.edges[-1] and np.array_equal(places, np.arange(len(places)))
        )
        self._given: Identity | None = {
            "drop_last": bool(drop_last),
            "subset's indices": "all" if whole else fingerprint(places),
        }
        self._members, self._edges = blocks.members()
        self._pool = max(1, int(capacity * _CACHE_SHARE) // (_LANES if num_workers is None else 1))
        self._is_full = self._block_count() <= max(capacity, 1)

    def _block_count(self) -> int:
        return len(self._edges) - 1 if self._tiling is None else self._tiling.count

    def _counts(self) -> tuple[int, int]:
        return -(-self._samples // self._size), self._samples

    def _dataset_length(self) -> int:
        return self._length

    def _identify(self) -> Identity:
        return {
            "batch_size": int(self._size),
            "dataset length": self._length,
            **(self._given or {}),
            "dataset's blocks": fingerprint(
                self._edges if self._tiling is None else np.append(self._tiling.edges, -1)
            ),
        }

    def _settings(self) -> Settings:
        """Add the lanes of each rank, and the blocks in a pool, which is 0 if the samples are
        shuffled fully.
        """
        return {
            **super()._settings(),
            "lanes": int(self._lanes),
            "pool": 0 if self._is_full else int(self._pool),
        }

    def _plan(
        self, epoch: int, random: np.random.RandomState, ranks: int, settings: Settings
    ) -> Plan:
        pool, count = settings["pool"], self._counts()[0]
        lanes = settings["lanes"] * ranks if pool else 1
        sizes = np.minimum(self._size, self._samples - self._size * np.arange(count))
        # Batch k belongs to lane k % lanes, and a lane is one stretch of the order.
        by_lane = np.argsort(np.arange(count) % lanes, kind="stable")
        stops = np.empty(count, np.int64)
        stops[by_lane] = np.cumsum(sizes[by_lane])
        starts = stops - sizes
        order = (
            self._pooled(random, starts[:lanes], pool) if pool else random.permutation(self._length)
        )
        return Plan(
            order if self._members is None else self._members[order],
            *split_to_multiple(starts, stops, ranks),
        )

    def _own_plan(self, epoch: int, earlier: Sequence[EpochPart], settings: Settings) -> Plan:
        if self._tiling is None:
            return super()._own_plan(epoch, earlier, settings)
        (rank, ranks), pool = self._rank_and_count(), settings["pool"]
        legs = [*earlier, EpochPart(ranks, 0)]
        batches = Batches(
            self._samples, self._size, settings["lanes"] * legs[0].ranks if pool else 1
        )
        for leg in legs:
            steps_per_rank(len(batches), batches.samples, leg.ranks)
            batches.split_for(leg.ranks)
            batches.drop(leg.ranks * leg.steps)
        random = np.random.RandomState(np.random.PCG64([settings["seed"] % 2**64, epoch % 2**64]))
        starts, stops = (Ends(batches, rank, ranks, end) for end in (0, 1))
        return Plan(TileOrder(self._tiling, pool, random, settings["lanes"]), starts, stops)  # type: ignore[arg-type]

    def _pooled(self, random: np.random.RandomState, lane_starts: Array, pool_blocks: int) -> Array:
        blocks = random.permutation(len(self._edges) - 1)
        sizes = np.diff(self._edges)[blocks]
        ends = np.cumsum(sizes)
        order = np.repeat(self._edges[blocks] - (ends - sizes), sizes)
        order += np.arange(self._length)
        lane_ends = [*lane_starts[1:].tolist(), self._length]
        for start, stop in zip(lane_starts.tolist(), lane_ends, strict=False):
            inner = ends[ends.searchsorted(start, "right") : ends.searchsorted(stop)]
            for pool in np.split(order[start:stop], inner[pool_blocks - 1 :: pool_blocks] - start):
                random.shuffle(pool)
        return order

    def _summary(self) -> Summary:
        title = f"BlockShuffleSampler: {counted(self._counts()[0], 'batch')} of {self._size}"
        if self._is_full:
            return Summary(
                title,
                note=(
                    "It shuffles fully, since the data isn't in many-row chunks or fits the cache."
                ),
            )
        blocks = self._block_count()
        note = (
            f"A batch is drawn from {self._pool:,} of {blocks:,} blocks, of about "
            f"{self._length // blocks:,} samples each. {self._lanes} such pools take turns. A "
            "larger cache_bytes in the dataset mixes more."
        )
        return Summary(title, note=note)
