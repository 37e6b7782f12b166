"""Planning packed rows, as many in every epoch.

How many rows a shuffled order needs is a matter of chance, so the number is settled beforehand by
packing a template: sizes that are at least those of any epoch, longest for longest. An epoch that
needs fewer rows splits some. One that needs more tries again, and in the end takes the template's
rows, in which its samples are sure to fit.
"""

from typing import Any

import numpy as np

from torchdata_ext.batching import rows, steps
from torchdata_ext.batching.bucket_planner import BucketPlanner
from torchdata_ext.batching.edges import buckets_of, members_of
from torchdata_ext.batching.limits import BatchLimits
from torchdata_ext.batching.mix import Mix
from torchdata_ext.batching.planner import (
    Plan,
    PlanIdentity,
    PlanSettings,
    epoch_generator,
    fingerprint,
    split_fullest,
)
from torchdata_ext.batching.quotas import Quotas
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.summary import Summary

_MIX_EDGES = 192  # At quantiles of the lengths, and as many at even steps.
_TEMPLATE_SAMPLES = 1 << 16  # A larger epoch's template is so many samples, several times over.
_TEMPLATE_ROWS = 2048  # The fewest rows in that part, since its last one may be nearly empty.
_TRIALS = 5  # Packings of a small template, of which the median counts.
_SPARE = 400  # There is a spare row for every so many, so that a large epoch fits at once.
_ATTEMPTS = 16
_FULL_ENOUGH = 0.98  # With rows less full than this, first fit decreasing is tried too.
_LEAST_SAVING = 0.01  # The share of the rows that it has to save.
_LEAST_WINDOWS = 3  # With fewer, it would make much the same rows in every epoch.


class PackPlanner(BucketPlanner):
    """This plans the epochs of a `BucketBatchSampler` with `pack=True`."""

    layout = "packed"
    stored = (
        *BucketPlanner.stored,
        "units",
        "capacity",
        "most",
        "decreasing",
        "template",
        "copies",
        "row_count",
    )

    def make_buckets(
        self,
        limits: BatchLimits,
        mix: Mix | None,
        num_buckets: int | None,
        boundaries: Any,
        drop_last: bool,
    ) -> None:
        """Settle the number of rows, which every epoch shares."""
        if self.lengths.ndim == 2:
            raise ValueError(
                "pack=True takes one length for each sample. Give the one that fills the row, or "
                "the sum of the two."
            )
        if limits.budget is None:
            raise ValueError("pack=True needs max_batch_length, the length of a row.")
        self._refuse(
            "pack=True fills each row with samples of all lengths, and has no buckets.",
            num_buckets=num_buckets,
            boundaries=boundaries,
            sortagrad=bool(self.sortagrad),
            drop_last=bool(drop_last),
        )
        self.limits = {**limits.identity(), "pack": True}
        self.costs = None
        self.units, self.capacity = rows.in_units(limits.costs, limits.budget)
        """What each sample takes of a row, and what a row holds."""
        self.quotas = None
        if mix is None:
            largest = np.sort(self.units)[::-1]
        else:
            largest = self._make_quotas(mix)
        self.samples = len(largest)
        self.most = limits.batch_size or self.samples
        """The most samples that a row may have."""
        self._make_template(largest)
        shortest = max(int(self.units.min(initial=self.capacity)), 1)
        self._make_one_bucket(min(self.most, self.capacity // shortest))

    def _make_quotas(self, mix: Mix) -> Array:
        """Settle a mix's draws, and return falling sizes that no epoch's exceed."""
        shares = mix._shares(self.lengths)
        edges = _narrow_edges(self.lengths)
        members, bounds = members_of(buckets_of(self.lengths, edges), len(edges))
        self.quotas = Quotas(shares, self.lengths, members, bounds, [1] * len(edges), False)
        used = np.flatnonzero(np.diff(bounds))
        dearest = np.zeros(len(edges), self.units.dtype)
        dearest[used] = np.maximum.reduceat(self.units[members], bounds[used])
        dearest = np.maximum.accumulate(dearest)  # A shorter sample may cost more.
        counts = np.diff(self.quotas.most_from_each_bucket_on()[::-1], prepend=0)
        return np.repeat(dearest[::-1], counts)

    def _make_template(self, largest: Array) -> None:
        """Pack these falling sizes. The template's order has places among them."""
        full_rows = int(largest.sum(dtype=np.int64)) // self.capacity
        self.copies = max(1, min(self.samples // _TEMPLATE_SAMPLES, full_rows // _TEMPLATE_ROWS))
        """How many samples each of the template's stands for, as the largest of them."""
        sizes = largest[:: self.copies]
        template = self._typical_packing(sizes, decreasing=False)
        self.decreasing = False
        """Whether rows are filled by first fit decreasing."""
        room = len(template.starts) * self.capacity
        is_loose = int(sizes.sum(dtype=np.int64)) < _FULL_ENOUGH * room
        if is_loose and self.samples >= _LEAST_WINDOWS * rows.window_for(self.samples):
            tighter = self._typical_packing(sizes, decreasing=True)
            if len(tighter.starts) <= (1 - _LEAST_SAVING) * len(template.starts):
                template, self.decreasing = tighter, True
        self.template = tuple(template)  # Stored pickles must not name `Plan`.
        self.row_count = len(self._template_rows().starts)
        if self.samples and largest[0] != largest[-1]:  # Equal sizes leave nothing to chance.
            self.row_count = min(self.row_count + self.row_count // _SPARE, self.samples)

    def _typical_packing(self, sizes: Array, decreasing: bool) -> Plan:
        """Return a packing with as many rows as a shuffled order of these sizes usually needs."""
        random = epoch_generator(0, 0)  # A loader may lend its seed after it has asked for len().
        trials = []
        for _ in range(_TRIALS if len(sizes) < _TEMPLATE_SAMPLES // 2 else 1):
            order = random.permutation(len(sizes))
            packed = rows.fill_rows(sizes[order], self.capacity, self.most, random, decreasing)
            trials.append(packed._replace(order=order[packed.order]))
        trials.sort(key=lambda trial: len(trial.starts))
        return trials[len(trials) // 2]

    def _template_rows(self) -> Plan:
        """Return rows that hold any epoch. The order has places among its falling sizes."""
        template = Plan(*self.template)
        numbers = np.arange(self.copies)[:, None]
        places = (template.order * self.copies + numbers).ravel()
        starts = (template.starts + len(template.order) * numbers).ravel()
        exists = places < self.samples
        before = np.cumsum(exists) - exists
        bounds = np.unique(np.append(before[starts], self.samples))
        return Plan(places[exists], bounds[:-1], bounds[1:])

    def counts(self) -> tuple[int, int]:
        return self.row_count, self.samples

    def paddings(self) -> list[float]:
        plan = self.whole_plan(epoch=1, ranks=1)
        if not self.row_count:
            return [0.0]
        used = int(self.units[plan.order].sum(dtype=np.int64))
        return [1 - used / (self.row_count * self.capacity)]

    def _identify(self) -> PlanIdentity:
        identity = super()._identify()
        del identity["boundaries"], identity["batch sizes"]
        return {**identity, "costs": fingerprint(self.units)}

    def _plan(
        self, epoch: int, random: np.random.RandomState, ranks: int, settings: PlanSettings
    ) -> Plan:
        if not self.shuffle:
            epoch, random = 0, epoch_generator(settings["seed"], 0)
        plan = self._packed(epoch, settings["seed"], random)
        starts, stops = split_fullest(plan.starts, plan.stops, self.row_count - len(plan.starts))
        plan = Plan(plan.order, starts, stops).split_for(ranks)
        # A window's first rows have its longest samples. Rows stay in their window, so that a mix's
        # samples keep their turns.
        windows = plan.starts // rows.window_for(self.samples)
        order = steps.shuffled_within(np.bincount(windows), random)
        if self.largest_first and len(order):
            loads = steps.per_batch(np.add, self.units, plan)
            steps.move_to_front(order.reshape(-1, ranks), loads)
        return plan.only(order)

    def _packed(self, epoch: int, seed: int, random: np.random.RandomState) -> Plan:
        """Return the epoch's samples in no more rows than it may have."""
        for _ in range(_ATTEMPTS):
            samples = self._shuffled(epoch, seed, random)
            sizes = self.units[samples]
            packed = rows.fill_rows(sizes, self.capacity, self.most, random, self.decreasing)
            if len(packed.starts) <= self.row_count:
                return packed._replace(order=samples[packed.order])
        samples = self._shuffled(epoch, seed, random)
        falling = samples[np.argsort(-self.units[samples], kind="stable")]
        packed = self._template_rows()
        return packed._replace(order=falling[packed.order])

    def _shuffled(self, epoch: int, seed: int, random: np.random.RandomState) -> Array:
        if self.quotas is None:
            return random.permutation(self.samples)
        counts = np.diff(self.quotas.bounds(epoch, seed))
        return self.quotas.draw(epoch, seed, random)[steps.interleaving(counts[counts > 0], random)]

    def _replan(self, rest: Plan, random: np.random.RandomState, ranks: int) -> Plan:
        return rest.split_for(ranks)

    def summary(self) -> Summary:
        samples, packed = counted(self.samples, "sample"), counted(self.row_count, "row")
        full = 1 - self.paddings()[0]
        title = f"BucketBatchSampler: {samples} packed in {packed}, {full:.1%} full"
        summary = Summary("")
        if self.quotas is not None:
            summary = self.quotas.shares().table()
        return self._titled(summary, title)


def _narrow_edges(lengths: Array) -> Array:
    """Return edges for a mix, whose template rounds each size up to its bucket's longest."""
    count = min(_MIX_EDGES, 1 + len(lengths) // 4)
    ordered, parts = np.sort(lengths).astype(np.float64), np.arange(1, count + 1)
    quantiles = ordered[parts * (len(ordered) - 1) // count]
    return np.union1d(quantiles, ordered[-1] * (parts / count))
