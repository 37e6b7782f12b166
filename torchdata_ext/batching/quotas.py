"""Which samples an epoch of a mix draws, worked out without going through the earlier epochs.

A cell is the samples of one group in one bucket. It goes through its samples in cycles, each in a
new order, and has a quota for each epoch, which is rarely a whole number.

The quotas are laid end to end on a line. A comb is put on that line, and each quota gets as many
draws as it has teeth. So each, and each run of neighbours, is within one draw of its quota, and the
total never changes. The comb is shifted in each round by the round's number with its bits reversed
(van der Corput's sequence). Those shifts cover the gap between two teeth evenly, so even the
smallest quota has its turn, and they have a short formula for the draws of all earlier rounds.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchdata_ext.batching.mix import Shares
from torchdata_ext.batching.planner import PlanIdentity
from torchdata_ext.batching.steps import interleaving, ramps, shuffled_within
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.pickles import pickled_by_public_name
from torchdata_ext.system.threads import run_all

_MANY = 1 << 20  # Samples from which threads pay.
_GOLDEN = (5**0.5 - 1) / 2

BITS = 32
ONE = 1 << BITS
"""The gap between two teeth.

Places on the line are integers, so that sums over many rounds are exact.
"""

QuotaLine = tuple[Array, Array]
"""Where each quota begins and ends. It is a plain tuple, since stored pickles hold it."""


def _continued_fraction(terms: tuple[int, ...]) -> float:
    if terms:
        return 1 / (terms[0] + _continued_fraction(terms[1:]))
    return _GOLDEN


_STRIDES = np.array(
    [_continued_fraction(terms) for terms in itertools.product((1, 2, 3), repeat=5)]
)
"""Fractions of a circle whose multiples cover it evenly.

They do so because their continued fractions have only small terms.
"""


@pickled_by_public_name
class Quotas:
    """This holds a mix's cells, bucket after bucket, and draws each epoch's samples from them."""

    batches: int
    """The number of batches that is enough for every epoch."""
    samples: int
    """The number of samples in an epoch, or the least if it varies."""

    _line: QuotaLine
    """Each cell's samples in an epoch, or with a `_batch_line` its share of its bucket."""
    _batch_line: QuotaLine | None = None
    """Each bucket's batches in an epoch, if several buckets have to give full ones."""

    def __init__(
        self,
        shares: Shares,
        lengths: Array,
        members: Array,
        bounds: Array,
        batch_sizes: list[int],
        drop_last: bool,
    ) -> None:
        """Divide the buckets into cells, which reorders `members` in place.

        The samples of bucket k are `members[bounds[k]:bounds[k + 1]]`.
        """
        self._members, self._batch_sizes = members, np.array(batch_sizes)
        groups = self._find_cells(shares, lengths, bounds)
        self.samples = round(shares.samples)
        if drop_last and len(batch_sizes) == 1:
            self.samples = self._some_batches(self.samples / batch_sizes[0]) * batch_sizes[0]
        shares = shares.for_epoch_of(self.samples)
        quotas = shares.passes[groups] * self._sizes
        if drop_last and len(batch_sizes) > 1:
            shares = shares.for_epoch_of(self._share_out_batches(quotas))
        else:
            self._line = line_of(quotas, self.samples, _line_order(groups))
            self.batches = most_batches(self._line, self._buckets, self._batch_sizes)
        self._shares = shares.plain()

    def _find_cells(self, shares: Shares, lengths: Array, bounds: Array) -> Array:
        """Note each cell's first member, size and bucket, and return its group."""
        keys, length_bits = _sort_keys(shares, lengths)
        starts = [np.zeros(0, np.intp)] * (len(bounds) - 1)

        def sort(bucket: int) -> None:
            low, high = bounds[bucket], bounds[bucket + 1]
            groups = _sort_by(keys, self._members[low:high]) >> length_bits
            starts[bucket] = low + np.flatnonzero(np.append(True, groups[1:] != groups[:-1]))

        _for_each(sort, np.flatnonzero(np.diff(bounds)).tolist(), len(self._members))
        self._firsts = np.concatenate(starts)
        self._sizes = np.diff(self._firsts, append=len(self._members))
        self._buckets = np.repeat(np.arange(len(starts)), list(map(len, starts)))
        return shares.codes[self._members[self._firsts]].astype(np.intp)

    def _some_batches(self, batches: float) -> int:
        """Round a number of batches down, and refuse an epoch that is left with none."""
        whole = math.floor(batches + 1e-6)
        if not whole:
            raise ValueError(
                f"drop_last leaves nothing of an epoch of {counted(self.samples, 'sample')}."
            )
        return whole

    def _share_out_batches(self, quotas: Array) -> float:
        """Give each bucket a quota of full batches, and return the samples in an average epoch.

        Dropping each bucket's partial batch would starve a rare length. This way it fills a batch
        now and then.
        """
        totals = np.bincount(self._buckets, quotas, len(self._batch_sizes))
        batches = totals / self._batch_sizes
        self.batches = self._some_batches(math.fsum(batches))
        kept = self.batches / math.fsum(batches)
        lows, highs = self._batch_line = line_of(batches * kept, self.batches)
        least = (highs - lows) >> BITS
        spare = self.batches - least.sum()
        self.samples = int(least @ self._batch_sizes + spare * self._batch_sizes.min())
        parts = np.split(quotas, np.flatnonzero(np.diff(self._buckets)) + 1)
        lines = [line_of(part / (math.fsum(part) or 1), 1) for part in parts]
        self._line = (
            np.concatenate([line[0] for line in lines]),
            np.concatenate([line[1] for line in lines]),
        )
        return math.fsum(totals) * kept

    def shares(self) -> Shares:
        return Shares._make(self._shares)

    def identity(self) -> PlanIdentity:
        return self.shares().identity()

    def _draws(self, epoch: int, seed: int) -> tuple[Array, Array]:
        """Count each cell's draws before the epoch, and in it."""
        shift = int(hashed(seed)[0]) % ONE
        earlier = epoch % ONE
        before = self._drawn_in(earlier, shift)
        return before, self._drawn_in(earlier + 1, shift) - before

    def _drawn_in(self, epochs: int, shift: int) -> Array:
        """Count each cell's draws in the first so many epochs."""
        if self._batch_line is None:
            return drawn_in(self._line, epochs, shift)
        # A round is now one sample of the cell's bucket.
        samples = drawn_in(self._batch_line, epochs, shift) * self._batch_sizes
        # With one shift, all buckets would round a group the same way.
        shifts = (shift + self._buckets * int(_GOLDEN * ONE)) % ONE
        return drawn_in(self._line, samples[self._buckets], shifts)

    def bounds(self, epoch: int, seed: int) -> Array:
        """Return the buckets' bounds among the epoch's samples."""
        counts = np.bincount(self._buckets, self._draws(epoch, seed)[1], len(self._batch_sizes))
        return np.append(0, np.cumsum(counts.astype(np.int64)))

    def most_from_each_bucket_on(self) -> Array:
        """Return the most samples that any epoch draws from each bucket and all later ones.

        Like `most_batches`, this slides the comb all the way.
        """
        lows, highs = self._line
        shifts, moments = np.unique(-np.stack([highs, lows]) % ONE, return_inverse=True)
        gains, losses = moments.reshape(2, -1)
        at_first = teeth(self._line, 0)
        cell_bounds = np.searchsorted(self._buckets, np.arange(len(self._batch_sizes) + 1))
        changes, most = np.zeros(len(shifts), np.int64), np.zeros(len(self._batch_sizes), np.int64)
        drawn = 0
        for bucket in reversed(range(len(most))):
            cells = slice(cell_bounds[bucket], cell_bounds[bucket + 1])
            drawn += at_first[cells].sum()
            np.add.at(changes, gains[cells], 1)
            np.add.at(changes, losses[cells], -1)
            most[bucket] = drawn + np.cumsum(changes[shifts > 0]).max(initial=0)
        return most

    def draw(self, epoch: int, seed: int, random: np.random.RandomState) -> Array:
        """Return the epoch's samples, bucket after bucket.

        Within a bucket, they are in the order to deliver them.
        """
        before, counts = self._draws(epoch, seed)
        drawing = np.flatnonzero(counts)
        order = np.empty(counts.sum(), self._members.dtype)
        starts = np.cumsum(counts) - counts
        entropy = int(random.randint(1 << 63, dtype=np.int64))

        def fill(cells: Array) -> None:
            # Each bucket has its own stream, so that the number of threads makes no difference.
            own = np.random.RandomState(np.random.PCG64([entropy, int(cells[0])]))
            samples = self._from_cells(cells, before[cells], counts[cells], seed, own)
            start = starts[cells[0]]
            order[start : start + len(samples)] = samples[interleaving(counts[cells], own)]

        cells_by_bucket = np.split(drawing, np.flatnonzero(np.diff(self._buckets[drawing])) + 1)
        _for_each(fill, cells_by_bucket, len(order))
        return order

    def _from_cells(
        self, cells: Array, before: Array, count: Array, seed: int, random: np.random.RandomState
    ) -> Array:
        """Return the next `count` samples of each cell.

        A run is the part of one cycle that falls in this epoch.
        """
        sizes = self._sizes[cells]
        runs = (before + count - 1) // sizes - before // sizes + 1
        cells, before, count, sizes = (
            np.repeat(column, runs) for column in (cells, before, count, sizes)
        )
        cycles = before // sizes + ramps(runs)
        begins = np.maximum(before - cycles * sizes, 0)
        spans = np.minimum(before + count - cycles * sizes, sizes) - begins
        # A cycle strides around its cell, which is sorted by length, so any part of it has the
        # cell's mean length. That only decides which epoch a sample falls in, since each run is
        # then shuffled.
        strides, offsets = np.ones_like(sizes), np.zeros_like(sizes)
        partial = spans < sizes
        keys = hashed(seed, cells[partial], cycles[partial])
        strides[partial], offsets[partial] = _walks(sizes[partial], keys)
        places = shuffled_within(spans, random)
        places += np.repeat(begins - (np.cumsum(spans) - spans), spans)
        places *= np.repeat(strides, spans)
        places += np.repeat(offsets, spans)
        _wrap(places, sizes, spans)
        places += np.repeat(self._firsts[cells], spans)
        return self._members.take(places)


def _for_each(function: Callable[[Any], None], buckets: list[Any], samples: int) -> None:
    """Call the function for each bucket, on several threads if enough samples pay for them."""
    if samples >= _MANY:
        return run_all(function, buckets)
    for bucket in buckets:
        function(bucket)


def _sort_keys(shares: Shares, lengths: Array) -> tuple[Array, int]:
    """Return each sample's 32-bit key, which sorts by group and length, and the length's bits.

    A bucket's samples lie all over memory, so fetching one small key for each is much quicker than
    group and length.
    """
    length_bits = 32 - len(shares.labels).bit_length()
    # Floats without a sign sort as their bits do.
    keys = np.abs(lengths, dtype=np.float32).view(np.uint32)
    keys >>= 31 - length_bits
    keys |= np.left_shift(shares.codes, length_bits, dtype=np.uint32)
    return keys, length_bits


def _sort_by(keys: Array, members: Array) -> Array:
    """Sort the sample numbers in place by their keys, and return those."""
    pairs = np.empty((len(members), 2), "<u4")
    pairs[:, 0], pairs[:, 1] = members, keys.take(members)
    pairs.view("<u8").sort(axis=0)
    members[:] = pairs[:, 0]
    return pairs[:, 1]


def _line_order(groups: Array) -> Array:
    """Return the order of the cells on the line: by group, and within a group around its buckets.

    Each group starts at another bucket, or groups that are alike would all round up their longest
    in the same epoch.
    """
    order, counts = np.argsort(groups, kind="stable"), np.bincount(groups)
    turns = (np.arange(len(counts)) * _GOLDEN % 1 * counts).astype(np.intp)
    places = ramps(counts)
    turned = (places + np.repeat(turns, counts)) % np.repeat(counts, counts)
    return order[np.arange(len(order)) - places + turned]


def hashed(seed: int, *columns: Array) -> Array:
    """Return a random 63-bit number for each row.

    This is SplitMix64, since seeding a generator for each is slow.
    """
    state = np.zeros(1, np.uint64)
    for column in (np.array([seed % 2**64], np.uint64), *columns):
        state = state + column.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return (state >> np.uint64(1)).astype(np.int64)


def _walks(sizes: Array, keys: Array) -> tuple[Array, Array]:
    """Return a stride and a start that visit each place once, for each circle of `sizes`."""
    rest, choices = np.divmod(keys, len(_STRIDES))
    strides = np.rint(sizes * _STRIDES[choices]).astype(np.int64)
    while (shared := np.gcd(strides, sizes) > 1).any():
        strides += shared
    return strides, rest % sizes


def _wrap(places: Array, sizes: Array, spans: Array) -> None:
    """Reduce each run of places modulo its size.

    Dividing floats is several times as fast, and exact below 2 ** 53.
    """
    each = np.repeat(sizes, spans)
    each *= (places / each).astype(np.int64) if sizes.max() < 1 << 26 else places // each
    places -= each


def line_of(quotas: Array, total: int, order: Array | slice = slice(None)) -> QuotaLine:
    """Lay the quotas on a line in that order.

    Their sum must be `total`, but for rounding errors.
    """
    widths = np.ceil(quotas * ONE).astype(np.int64)
    widths[widths.argmax()] += total * ONE - widths.sum()
    highs = np.empty_like(widths)
    highs[order] = np.cumsum(widths[order])
    return highs - widths, highs


def teeth(line: QuotaLine, shift: Any, doublings: int = 0) -> Array:
    """Count the teeth on each quota, of 2 ** `doublings` combs evenly spaced from `shift` on."""
    lows, highs = line
    return ((highs + shift) >> (BITS - doublings)) - ((lows + shift) >> (BITS - doublings))


def drawn_in(line: QuotaLine, rounds: int | Array, shift: int | Array) -> Array:
    """Count each quota's draws in the first so many rounds, which may be given for each.

    Round 0 has this `shift`.
    """
    lows, highs = line
    drawn = (rounds >> BITS) * (highs - lows)
    shifts = shift + 0 * rounds  # A new value of their joint shape, to be changed in place.
    # Each set bit of `rounds` stands for a run of rounds whose shifts are evenly spaced.
    for bit in reversed(range(BITS)):
        is_set = rounds >> bit & 1
        if np.any(is_set):
            drawn += is_set * teeth(line, shifts, bit)
            shifts += is_set << (BITS - 1 - bit)
    return drawn


def most_batches(line: QuotaLine, buckets: Array, sizes: Array) -> int:
    """Return the most batches that any round needs, by sliding the comb all the way.

    `buckets` has each quota's bucket, and `sizes` each bucket's batch size.
    """
    lows, highs = line
    at_first = np.bincount(buckets, teeth(line, 0), len(sizes)).astype(np.int64)
    # A quota gains a tooth when one passes its high end, and loses one at its low end.
    shifts = -np.concatenate([highs, lows]) % ONE
    changes = np.repeat([1, -1], len(lows)) * (shifts > 0)
    buckets = np.tile(buckets, 2)
    order = np.argsort(buckets * ONE + shifts)
    shifts, changes, buckets = shifts[order], changes[order], buckets[order]
    # After each change: its bucket's samples, and the batches that this adds or saves.
    running = np.cumsum(changes)
    counts = at_first[buckets] + running - (running - changes)[np.searchsorted(buckets, buckets)]
    more = (changes - counts) // sizes[buckets] - -counts // sizes[buckets]
    # Changes at one shift happen together.
    extra = np.cumsum(np.bincount(np.unique(shifts, return_inverse=True)[1], more))
    return int(-(-at_first // sizes).sum() + max(extra.max(), 0))
