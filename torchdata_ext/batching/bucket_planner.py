"""Planning batches of samples with similar lengths."""

import itertools
from typing import Any

import numpy as np

from torchdata_ext.batching import steps
from torchdata_ext.batching.edges import buckets_of, edges_for, members_of
from torchdata_ext.batching.limits import BatchLimits, columns
from torchdata_ext.batching.mix import Mix
from torchdata_ext.batching.planner import (
    Plan,
    PlanIdentity,
    Planner,
    PlanSettings,
    fingerprint,
    split_fullest,
)
from torchdata_ext.batching.quotas import Quotas
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.summary import Summary


class BucketPlanner(Planner):
    """This plans the epochs of a `BucketBatchSampler`.

    An epoch's order is bucket after bucket, from the shortest. Each bucket is cut into batches, and
    only then are the batches shuffled.
    """

    kind = "BucketBatchSampler"
    layout = "buckets"
    """The name by which a pickle tells this class from its subclasses."""
    stored: tuple[str, ...] = (
        *Planner.stored,
        "lengths",
        "shuffle",
        "sortagrad",
        "largest_first",
        "limits",
        "costs",
        "quotas",
        "edges",
        "members",
        "bounds",
        "sizes",
        "starts",
        "stops",
        "samples",
    )

    lengths: Array
    shuffle: bool
    sortagrad: bool
    largest_first: bool

    def make_buckets(
        self,
        limits: BatchLimits,
        mix: Mix | None,
        num_buckets: int | None,
        boundaries: Any,
        drop_last: bool,
    ) -> None:
        """Settle the buckets' edges, members and batch sizes, which every epoch shares."""
        self.limits: PlanIdentity | None = {**limits.identity(), "drop_last": bool(drop_last)}
        self.costs = limits.costs if limits.has_cost and self.largest_first else None
        """What each sample takes of the budget, if `largest_first` needs more than its length."""
        first_lengths = columns(self.lengths)[0]
        shares, passes, samples = None, None, len(self.lengths)
        if mix is not None:
            shares = mix._shares(first_lengths)
            passes, samples = shares.passes[shares.codes], round(shares.samples)
        self.edges = edges_for(self.lengths, limits, passes, num_buckets, boundaries)
        del passes  # It has a number for each sample, and the next step needs the memory.
        # Bucket k has the samples `members[bounds[k]:bounds[k + 1]]`.
        self.members, self.bounds = members_of(
            buckets_of(self.lengths, self.edges), len(self.edges)
        )
        self.sizes = limits.batch_sizes(self.edges, self.members, self.bounds, samples)
        self.quotas: Quotas | None = None
        """The draws of a mix. Without one, every epoch is cut at the same `starts` and `stops`."""
        if shares is None:
            self.starts, self.stops = steps.cut(self.bounds, self.sizes, drop_last)
            self.samples = int((self.stops - self.starts).sum())
        else:
            self.quotas = Quotas(
                shares, first_lengths, self.members, self.bounds, self.sizes, drop_last
            )

    def _refuse(self, reason: str, **given: object) -> None:
        """Refuse the options among these that are in use."""
        names = [name for name, value in given.items() if value is not None and value is not False]
        if names:
            raise ValueError(f"{reason} Leave out {' and '.join(names)}.")

    def _make_one_bucket(self, size: int) -> None:
        """Describe the batches as one bucket that holds every sample, for a plan without any."""
        self.edges = self.lengths.max(axis=0, initial=0, keepdims=True).astype(np.float64)
        self.bounds = np.array([0, len(self.lengths)])
        self.sizes = [size]

    def counts(self) -> tuple[int, int]:
        if self.quotas is not None:
            return self.quotas.batches, self.quotas.samples
        return len(self.starts), self.samples

    def dataset_length(self) -> int:
        return len(self.lengths)

    def fullest_batches(self) -> list[int]:
        """Return the most samples that a batch of each bucket ever has."""
        if self.quotas is not None:  # A mix may draw more than a bucket holds.
            return list(self.sizes)
        return np.minimum(self.sizes, np.diff(self.bounds)).tolist()

    def paddings(self) -> list[float]:
        """Return the share of epoch 1 that is padding, for each kind of length."""
        plan = self.whole_plan(epoch=1, ranks=1)
        return [steps.padding(lengths, plan) for lengths in columns(self.lengths)]

    def _identify(self) -> PlanIdentity:
        identity = dict(self.limits or {})
        if not self.even:
            identity["even"] = False
        identity["shuffle"] = bool(self.shuffle)
        identity["sortagrad"] = bool(self.sortagrad)
        identity["largest_first"] = bool(self.largest_first)
        identity["lengths"] = fingerprint(self.lengths.ravel())
        if self.quotas is not None:
            identity |= self.quotas.identity()
        if self.costs is not None:
            # In single precision, since machines differ in the last digit of a power, say.
            identity["costs"] = fingerprint(self.costs.astype(np.float32).ravel())
        identity["boundaries"] = fingerprint(self.edges.ravel())
        identity["batch sizes"] = fingerprint(self.sizes)
        return identity

    def _cut(self, epoch: int, seed: int) -> tuple[Array, Array, Array]:
        """Return the buckets' bounds in the epoch's order, and its batches' starts and stops."""
        if self.quotas is None:
            return self.bounds, self.starts, self.stops
        bounds = self.quotas.bounds(epoch, seed)
        starts, stops = steps.cut(bounds, self.sizes)
        starts, stops = split_fullest(starts, stops, self.quotas.batches - len(starts))
        return bounds, starts, stops

    def _plan(
        self, epoch: int, random: np.random.RandomState, ranks: int, settings: PlanSettings
    ) -> Plan:
        shuffle = self.shuffle and not (self.sortagrad and epoch == 0)
        if self.quotas is not None:
            order = self.quotas.draw(epoch, settings["seed"], random)
        else:
            order = self.members.copy()
            for low, high in itertools.pairwise(self.bounds):
                bucket = order[low:high]
                if shuffle:
                    random.shuffle(bucket)
                else:
                    bucket[:] = bucket[np.lexsort(columns(self.lengths[bucket])[::-1])]
        _, starts, stops = self._cut(epoch, settings["seed"])
        return self._in_steps(Plan(order, starts, stops), random if shuffle else None, ranks)

    def _replan(self, rest: Plan, random: np.random.RandomState, ranks: int) -> Plan:
        was_sorted = not self.shuffle or (self.sortagrad and (np.diff(rest.starts) > 0).all())
        rising = rest.only(np.argsort(rest.starts))
        return self._in_steps(rising, None if was_sorted else random, ranks)

    def _in_steps(self, rising: Plan, random: np.random.RandomState | None, ranks: int) -> Plan:
        costs = None
        if self.largest_first:
            costs = self.lengths if self.costs is None else self.costs
        if self.quotas is None:
            return steps.in_steps(rising, random, ranks, costs)
        return steps.in_turns(
            rising, random, ranks, costs, lambda rows: buckets_of(self.lengths[rows], self.edges)
        )

    def summary(self) -> Summary:
        bounds, starts, stops = self._cut(1, self.seed)
        summary = self._bucket_table(bounds, starts)
        if self.quotas is not None:
            buckets = ("Buckets in epoch 1:", summary.text())
            summary = self.quotas.shares().table()._replace(blocks=[buckets])
        samples = counted(int((stops - starts).sum()), "sample")
        batches = counted(len(starts), "batch")
        padding = " and ".join(f"{share:.1%}" for share in self.paddings())
        return self._titled(
            summary, f"BucketBatchSampler: {samples} in {batches}, {padding} padding"
        )

    def _titled(self, summary: Summary, title: str) -> Summary:
        note = summary.note
        if self.is_sharded:
            note = f"{note} The ranks share these batches.".strip()
        return summary._replace(title=title, note=note)

    def _bucket_table(self, bounds: Array, starts: Array) -> Summary:
        samples = np.diff(bounds)
        batches = np.diff(np.searchsorted(starts, bounds))
        rows = []
        for k, edges in enumerate(columns(self.edges).T):
            edge = " × ".join(f"{one:g}" for one in edges)
            rows.append((edge, f"{samples[k]:,}", f"{self.sizes[k]:,}", f"{batches[k]:,}"))
        return Summary("", ("lengths up to", "samples", "batch size", "batches"), rows)
