"""Rounding quotas to whole numbers of draws, for any epoch, without going through the earlier ones.

The quotas are laid end to end on a line. A comb is put on that line, and each quota gets as many
draws as it has teeth. So each, and each run of neighbours, is within one draw of its quota, and the
total never changes. The comb is shifted in each round by the round's number with its bits reversed
(van der Corput's sequence). Those shifts cover the gap between two teeth evenly, so even the
smallest quota has its turn, and they have a short formula for the draws of all earlier rounds.
"""

from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array

BITS = 32
ONE = 1 << BITS
"""The gap between two teeth.

Places on the line are integers, so that sums over many rounds are exact.
"""

Line = tuple[Array, Array]
"""Where each quota begins and ends. It is a plain tuple, since stored pickles hold it."""


def line_of(quotas: Array, total: int, order: Array | slice = slice(None)) -> Line:
    """Lay the quotas on a line in that order.

    Their sum must be `total`, but for rounding errors.
    """
    widths = np.ceil(quotas * ONE).astype(np.int64)
    widths[widths.argmax()] += total * ONE - widths.sum()
    highs = np.empty_like(widths)
    highs[order] = np.cumsum(widths[order])
    return highs - widths, highs


def teeth(line: Line, shift: Any, doublings: int = 0) -> Array:
    """Count the teeth on each quota, for 2 ** `doublings` combs that are evenly spaced from `shift`
    on.
    """
    lows, highs = line
    return ((highs + shift) >> (BITS - doublings)) - ((lows + shift) >> (BITS - doublings))


def drawn_in(line: Line, rounds: int | Array, shift: int | Array) -> Array:
    """Count each quota's draws in the first so many rounds, which may be given for each.

    Round 0 has this `shift`.
    """
    drawn, shifts = (rounds >> BITS) * (line[1] - line[0]), shift + 0 * rounds
    # Each set bit of `rounds` stands for a run of rounds whose shifts are evenly spaced.
    for bit in reversed(range(BITS)):
        if np.any(is_set := rounds >> bit & 1):
            drawn += is_set * teeth(line, shifts, bit)
            shifts += is_set << (BITS - 1 - bit)
    return drawn


def most_batches(line: Line, buckets: Array, sizes: Array) -> int:
    """Return the most batches that any round needs, given each quota's bucket, by sliding the comb
    all the way.
    """
    lows, highs = line
    at_first = np.bincount(buckets, teeth(line, 0), len(sizes)).astype(np.int64)
    # A quota gains a tooth when one passes its high end, and loses one at its low end.
    shifts = -np.concatenate([highs, lows]) % ONE
    changes = np.repeat([1, -1], len(lows)) * (shifts > 0)
    buckets = np.tile(buckets, 2)
    order = np.argsort(buckets * ONE + shifts)
    shifts, changes, buckets = shifts[order], changes[order], buckets[order]
    running = np.cumsum(changes)
    counts = at_first[buckets] + running - (running - changes)[np.searchsorted(buckets, buckets)]
    more = (changes - counts) // sizes[buckets] - -counts // sizes[buckets]
    extra = np.cumsum(np.bincount(np.unique(shifts, return_inverse=True)[1], more))
    return int(-(-at_first // sizes).sum() + max(extra.max(), 0))
