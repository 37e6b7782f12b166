"""Batches of samples with similar lengths."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchdata_ext.batching import steps
from torchdata_ext.batching.grouping import buckets_of, edges_for, members_of
from torchdata_ext.batching.limits import BatchLimits, checked_lengths, columns
from torchdata_ext.batching.mix import Mix, shares_of
from torchdata_ext.batching.plans import Plan, PlannedSampler, Settings
from torchdata_ext.batching.quotas import Quotas
from torchdata_ext.batching.sampler_state import Identity, fingerprint
from torchdata_ext.batching.splitting import split_fullest
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.pickles import pickled_by_public_name
from torchdata_ext.core.summary import Displayed, Summary


@pickled_by_public_name
class BucketBatchSampler(PlannedSampler, Displayed):
    """A batch sampler that puts samples of similar length together, so that little of a batch is
    padding.

    Each sample comes once an epoch, unless a `mix` says otherwise, and `len()` is the same in every
    epoch.

    Args:
        lengths: The length of each sample, in any unit, such as `dataset.durations`. With the shape
            `[N, 2]`, such as seconds and tokens, buckets go by both.
        batch_size: The most samples in a batch.
        max_batch_length: The most that count × longest may be, in the unit of `lengths`. With two
            lengths, one number bounds the first, and a pair bounds each.
        cost: A function from an array of lengths to what they take of `max_batch_length`, such as
            `lambda d: d + d * d / 30` for attention. With two lengths it gives one number for each
            sample, or two.
        mix: A `Mix`, by which each epoch is drawn.
        num_buckets: How many ranges of length to batch within. By default it grows with the number
            of batches.
        boundaries: Upper edges of buckets, inclusive, instead of the ones that pad least. With two
            lengths, they are pairs, or edges of the first alone.
        shuffle: If false, batches run from the shortest samples to the longest.
        seed: Together with the epoch's number, this decides the order. Give every rank the same. By
            default it is the `seed` of our loader, or else 0.
        drop_last: Leave out each bucket's partial batch. With a mix, its samples wait until they
            fill one.
        sortagrad: Run epoch 0 from the shortest samples to the longest, and shuffle the later ones.
        largest_first: Begin each epoch with the largest batch, so that running out of memory
            happens at once.
        distributed: Take only this rank's share, asking torch.distributed when first needed. False
            says that every rank is meant to get all batches. Under several ranks, one of the two is
            required.
        num_replicas, rank: The number of ranks and this one's, to take a share without asking
            torch.distributed.
        even: Split batches until every rank has as many. If false, some may have one more, which
            suits evaluation.
    """

    _kind = "BucketBatchSampler"

    def __init__(
        self,
        lengths: Any,
        *,
        batch_size: int | None = None,
        max_batch_length: float | Sequence[float | None] | None = None,
        cost: Callable[[Any], Any] | None = None,
        mix: Mix | None = None,
        num_buckets: int | None = None,
        boundaries: Sequence[float] | Sequence[Sequence[float]] | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        sortagrad: bool = False,
        largest_first: bool = False,
        distributed: bool | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        even: bool = True,
    ) -> None:
        super().__init__(seed, distributed, num_replicas, rank)
        self._lengths = lengths = checked_lengths(lengths)
        self._shuffle, self._sortagrad, self._largest_first, self._even = (
            shuffle,
            sortagrad,
            largest_first,
            even,
        )
        limits = BatchLimits(lengths, batch_size, max_batch_length, cost)
        self._limits: Identity | None = {**limits.identity(), "drop_last": bool(drop_last)}
        self._costs = limits.costs if cost is not None and largest_first else None
        """What each sample takes of the budget, if that isn't its length and `largest_first` needs
        it.
        """
        self._quotas: Quotas | None = None
        shares = None if mix is None else shares_of(mix, columns(lengths)[0])
        self._edges = edges_for(
            lengths, limits, shares and shares.passes[shares.codes], num_buckets, boundaries
        )
        self._members, self._bounds = members_of(buckets_of(lengths, self._edges), len(self._edges))
        samples = len(lengths) if shares is None else round(shares.samples)
        self._sizes = limits.batch_sizes(self._edges, self._members, self._bounds, samples)
        if shares is None:
            self._starts, self._stops = steps.cut(self._bounds, self._sizes, drop_last)
            self._samples = int((self._stops - self._starts).sum())
        else:
            self._quotas = Quotas(
                shares, columns(lengths)[0], self._members, self._bounds, self._sizes, drop_last
            )

    @property
    def boundaries(self) -> list[Any]:
        """The upper edge of each bucket, in the unit of `lengths`.

        With two lengths, each is a pair.
        """
        return (
            self._edges.tolist()
            if self._edges.ndim == 1
            else list(map(tuple, self._edges.tolist()))
        )

    @property
    def batch_sizes(self) -> list[int]:
        """The number of samples in a full batch of each bucket."""
        return list(self._sizes)

    @property
    def padding(self) -> Any:
        """The share of epoch 1 that is padding, when each batch is padded to its longest.

        Two lengths give a pair.
        """
        shares = self._paddings()
        return shares[0] if len(shares) == 1 else tuple(shares)

    def _paddings(self) -> list[float]:
        plan = self._whole_plan(1, 1)
        return [steps.padding(lengths, plan) for lengths in columns(self._lengths)]

    def _summary(self) -> Summary:
        bounds, (starts, stops) = self._cut(1, self._seed)
        edges = [" × ".join(map("{:g}".format, edge)) for edge in columns(self._edges).T]
        table = zip(
            edges,
            np.diff(bounds),
            self._sizes,
            np.diff(np.searchsorted(starts, bounds)),
            strict=True,
        )
        rows = [(edge, *(f"{number:,}" for number in numbers)) for edge, *numbers in table]
        buckets = Summary("", ("lengths up to", "samples", "batch size", "batches"), rows)
        sheet = buckets
        if self._quotas is not None:
            sheet = (
                self._quotas.shares()
                .sheet()
                ._replace(blocks=[("Buckets in epoch 1:", buckets.text())])
            )
        padding = " and ".join(map("{:.1%}".format, self._paddings()))
        title = (
            f"{counted(int((stops - starts).sum()), 'sample')} in {counted(len(starts), 'batch')}, "
            f"{padding} padding"
        )
        note = f"{sheet.note} {'The ranks share these batches.' * self._is_sharded}".strip()
        return sheet._replace(title=f"BucketBatchSampler: {title}", note=note)

    def _counts(self) -> tuple[int, int]:
        if self._quotas is not None:
            return self._quotas.batches, self._quotas.samples
        return len(self._starts), self._samples

    def _dataset_length(self) -> int:
        return len(self._lengths)

    def _identify(self) -> Identity:
        return {
            **(self._limits or {}),
            **({} if self._even else {"even": False}),
            "shuffle": bool(self._shuffle),
            "sortagrad": bool(self._sortagrad),
            "largest_first": bool(self._largest_first),
            "lengths": fingerprint(self._lengths.ravel()),
            **({} if self._quotas is None else self._quotas.identity()),
            # In single precision, since machines differ in the last digit of functions such as a
            # power.
            **(
                {}
                if self._costs is None
                else {"costs": fingerprint(self._costs.astype(np.float32).ravel())}
            ),
            "boundaries": fingerprint(self._edges.ravel()),
            "batch sizes": fingerprint(self._sizes),
        }

    def _cut(self, epoch: int, seed: int) -> tuple[Array, tuple[Array, Array]]:
        """Return where the buckets lie among the epoch's samples, and where its batches start and
        stop.
        """
        if self._quotas is None:
            return self._bounds, (self._starts, self._stops)
        bounds = self._quotas.bounds(epoch, seed)
        starts, stops = steps.cut(bounds, self._sizes)
        return bounds, split_fullest(starts, stops, self._quotas.batches - len(starts))

    def _plan(
        self, epoch: int, random: np.random.RandomState, ranks: int, settings: Settings
    ) -> Plan:
        shuffle = self._shuffle and not (self._sortagrad and epoch == 0)
        if self._quotas is not None:
            order = self._quotas.draw(epoch, settings["seed"], random)
        else:
            order = self._members.copy()
            for low, high in itertools.pairwise(self._bounds):
                bucket = order[low:high]
                if shuffle:
                    random.shuffle(bucket)
                else:
                    bucket[:] = bucket[np.lexsort(columns(self._lengths[bucket])[::-1])]
        return self._in_steps(
            Plan(order, *self._cut(epoch, settings["seed"])[1]), random if shuffle else None, ranks
        )

    def _deal(self, rest: Plan, random: np.random.RandomState, ranks: int) -> Plan:
        by_length = np.argsort(rest.starts)
        was_sorted = not self._shuffle or (self._sortagrad and (np.diff(rest.starts) > 0).all())
        rest = Plan(rest.order, rest.starts[by_length], rest.stops[by_length])
        return self._in_steps(rest, None if was_sorted else random, ranks)

    def _in_steps(self, rising: Plan, random: np.random.RandomState | None, ranks: int) -> Plan:
        costs = None
        if self._largest_first:
            costs = self._lengths if self._costs is None else self._costs
        if self._quotas is None:
            return steps.in_steps(rising, random, ranks, costs)
        return steps.in_turns(
            rising, random, ranks, costs, lambda rows: buckets_of(self._lengths[rows], self._edges)
        )


def fullest_batches(sampler: BucketBatchSampler) -> list[int]:
    """Return the most samples that a batch of each bucket ever has.

    A mix may draw more than a bucket holds.
    """
    return (
        sampler.batch_sizes
        if sampler._quotas
        else np.minimum(sampler._sizes, np.diff(sampler._bounds)).tolist()
    )


def lengths_of(sampler: BucketBatchSampler) -> Array:
    """Return the lengths that the sampler was given, for plots. A method would be a public name."""
    return sampler._lengths
