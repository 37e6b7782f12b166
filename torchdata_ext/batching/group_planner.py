"""Planning batches of P groups with K samples each.

A set is K samples of one group. A group goes through its samples in cycles, each in a new order,
and a cycle's last set is filled up from the cycle's beginning. Each group has a quota of sets for
an epoch, which the comb of `quotas` rounds. The sets are then dealt to the batches.
"""

from typing import Any

import numpy as np

from torchdata_ext.batching import steps
from torchdata_ext.batching.bucket_planner import BucketPlanner
from torchdata_ext.batching.computed_plan import permuted
from torchdata_ext.batching.limits import BatchLimits, columns
from torchdata_ext.batching.mix import Mix, Shares
from torchdata_ext.batching.planner import Plan, PlanIdentity, PlanSettings, epoch_generator
from torchdata_ext.batching.quotas import ONE, drawn_in, hashed
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted, short_repr
from torchdata_ext.core.summary import Summary


class GroupPlanner(BucketPlanner):
    """This plans the epochs of a `BucketBatchSampler` whose mix has `together`."""

    layout = "groups"
    stored = (*BucketPlanner.stored, "together", "groups_each", "batches", "shares", "line")

    def make_buckets(
        self,
        limits: BatchLimits,
        mix: Mix | None,
        num_buckets: int | None,
        boundaries: Any,
        drop_last: bool,
    ) -> None:
        """Settle each group's quota. Every batch is full, so `drop_last` has nothing to drop."""
        assert mix is not None and mix._together is not None
        size, self.together = limits.batch_size, mix._together
        if size is None or size % self.together:
            raise ValueError(
                f"Mix(together={self.together}) needs a batch_size that is a multiple of "
                f"{self.together}, such as {8 * self.together} for 8 groups a batch, not {size}."
            )
        self._refuse(
            "Mix(together=) fills each batch by group, whatever the samples' lengths.",
            max_batch_length=limits.has_budget,
            num_buckets=num_buckets,
            boundaries=boundaries,
            sortagrad=bool(self.sortagrad),
            largest_first=bool(self.largest_first),
        )
        self.limits = {**limits.identity(), "together": self.together}
        self.costs, self.quotas = None, None
        self.groups_each = size // self.together
        shares = mix._shares(columns(self.lengths)[0])
        self.batches = max(1, round(shares.samples / size))
        self.samples = self.batches * size
        shares = _one_place_each(shares, self.groups_each, mix._weights is not None)
        shares = shares.for_epoch_of(self.samples)
        self.shares = shares.plain()
        quotas = np.minimum(shares.passes * shares.counts / self.together, self.batches)
        self.line = _line_within(quotas, self.batches * self.groups_each, self.batches)
        self.members = np.argsort(shares.codes, kind="stable")
        self._make_one_bucket(size)

    def counts(self) -> tuple[int, int]:
        return self.batches, self.samples

    def fullest_batches(self) -> list[int]:
        return list(self.sizes)

    def _identify(self) -> PlanIdentity:
        return super()._identify() | Shares._make(self.shares).identity()

    def _plan(
        self, epoch: int, random: np.random.RandomState, ranks: int, settings: PlanSettings
    ) -> Plan:
        seed = settings["seed"]
        if not self.shuffle:
            epoch, random = 0, epoch_generator(seed, 0)
        shift = int(hashed(seed)[0]) % ONE
        before = drawn_in(self.line, epoch % ONE, shift)
        counts = drawn_in(self.line, epoch % ONE + 1, shift) - before
        return self._dealt(self._sets(before, counts, seed), counts, random, ranks)

    def _replan(self, rest: Plan, random: np.random.RandomState, ranks: int) -> Plan:
        if not len(rest.starts):
            return rest
        sets = rest.order[rest.starts[0] :].reshape(-1, self.together)
        groups = Shares._make(self.shares).codes[sets[:, 0]]
        by_group = np.argsort(groups, kind="stable")
        return self._dealt(sets[by_group], np.bincount(groups), random, ranks)

    def _sets(self, before: Array, counts: Array, seed: int) -> Array:
        """Return each group's next `counts` sets, group after group, as rows of K samples."""
        group_sizes = Shares._make(self.shares).counts
        groups = np.repeat(np.arange(len(counts)), counts)
        sizes = group_sizes[groups]
        cycles, turns = np.divmod(before[groups] + steps.ramps(counts), -(-sizes // self.together))
        places = (turns[:, None] * self.together + np.arange(self.together)) % sizes[:, None]
        keys = hashed(seed, groups, cycles).astype(np.uint64)
        places = permuted(places.ravel(), sizes.repeat(self.together), keys.repeat(self.together))
        firsts = np.cumsum(group_sizes) - group_sizes
        return self.members[firsts[groups, None] + places.reshape(-1, self.together)]

    def _dealt(self, sets: Array, counts: Array, random: np.random.RandomState, ranks: int) -> Plan:
        """Deal the sets, which come group after group, to a whole number of steps."""
        batches = len(sets) // self.groups_each
        missing = -batches % ranks
        # A split batch would have too few groups, so some give their first sets again instead.
        wanted = counts.copy()
        shuffled = random.permutation(len(counts))
        ends = np.cumsum(counts[shuffled]) * missing // batches
        wanted[shuffled] += np.diff(ends, prepend=0)
        firsts = np.cumsum(counts) - counts
        turns = steps.ramps(wanted) % np.repeat(counts, wanted)
        groups = _deal(wanted, batches + missing, ranks, random)
        order = np.empty((len(groups), self.together), sets.dtype)
        order[np.argsort(groups, kind="stable")] = sets[np.repeat(firsts, wanted) + turns]
        starts = np.arange(0, order.size, self.sizes[0])
        return Plan(order.ravel(), starts, starts + self.sizes[0])

    def summary(self) -> Summary:
        batches, groups = counted(self.batches, "batch"), counted(self.groups_each, "group")
        padding = " and ".join(f"{share:.1%}" for share in self.paddings())
        title = (
            f"BucketBatchSampler: {batches} of {groups} × {counted(self.together, 'sample')}, "
            f"{padding} padding"
        )
        return self._titled(Shares._make(self.shares).table(), title)


def _one_place_each(shares: Shares, places: int, has_weights: bool) -> Shares:
    """Return shares in which no group needs more than one of a batch's `places`."""
    drawn = shares.passes * shares.counts
    if np.count_nonzero(drawn) < places:
        raise ValueError(
            f"Each batch needs {places} different groups, which is batch_size / together, but the "
            f"mix draws from only {np.count_nonzero(drawn)}. Lower batch_size, or raise together."
        )
    largest = int(drawn.argmax())
    if drawn[largest] * places <= shares.samples * (1 + 1e-9):
        return shares
    if has_weights:
        raise ValueError(
            f"The weights give group {short_repr(shares.labels[largest])} "
            f"{drawn[largest] / shares.samples:.1%} of the samples, but a group has at most one of "
            f"a batch's {places} places. Lower its weight, or lower batch_size."
        )
    # If the k largest groups are in every batch, the others share the places that are left.
    falling = np.sort(drawn)[::-1]
    per_place = np.cumsum(falling[::-1])[::-1][:places] / np.arange(places, 0, -1)
    most = per_place[np.argmax(falling[:places] <= per_place)]
    return shares._replace(passes=np.minimum(shares.passes, most / np.maximum(shares.counts, 1)))


def _line_within(quotas: Array, total: int, most: int) -> tuple[Array, Array]:
    """Lay the quotas on a line, and let no rounding error take one of them past `most`."""
    widths = np.floor(quotas * ONE).astype(np.int64)
    lacking = total * ONE - int(widths.sum())
    if lacking < 0:
        widths[widths.argmax()] += lacking
    for group in np.flatnonzero(quotas):
        if lacking <= 0:
            break
        added = min(lacking, most * ONE - int(widths[group]))
        widths[group] += added
        lacking -= added
    highs = np.cumsum(widths)
    return highs - widths, highs


def _deal(counts: Array, batches: int, ranks: int, random: np.random.RandomState) -> Array:
    """Return the groups of batch after batch, where each group comes so many times.

    The epoch is halved again and again, between steps for as long as a stretch has several. Each
    group's count is shared between the halves in proportion, and rounded at random so that both
    come out full. So a group is spread evenly, and comes twice in no batch and in no step, unless
    it has more sets than there are of those.
    """
    groups = np.flatnonzero(counts)
    counts = counts[groups]
    # Each entry is a group's count in the stretch of `widths` batches from `firsts` on.
    firsts, widths = np.zeros_like(counts), np.full_like(counts, batches)
    while True:
        keys = firsts << 32 | random.randint(1 << 32, size=len(firsts), dtype=np.int64)
        order = np.argsort(keys, kind="stable")
        groups, counts, firsts, widths = groups[order], counts[order], firsts[order], widths[order]
        if widths.max() == 1:
            return groups
        halves = np.where(widths > ranks, widths // ranks // 2 * ranks, widths // 2)
        # A stretch's shares sum to a multiple of its width, so where they begin doesn't matter.
        ends = np.cumsum(counts * halves) + random.randint(1 << 32, dtype=np.int64)
        early = ends // widths - (ends - counts * halves) // widths
        counts = np.append(early, counts - early)
        kept = counts > 0
        groups, counts = np.tile(groups, 2)[kept], counts[kept]
        firsts = np.append(firsts, firsts + halves)[kept]
        widths = np.append(halves, widths - halves)[kept]
