"""Filling rows of a fixed capacity with samples, one window of a shuffled order at a time.

A row begins with the window's longest sample, which is the hardest to place. It goes on with random
ones, and ends with the one or two that fit best. Where only two or three samples fit in a row, that
can use up the short ones too soon. Then each row takes the longest sample that fits, again and
again (first fit decreasing), at the price that batch-mates meet again more often.
"""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np

from torchdata_ext.batching.planner import Plan
from torchdata_ext.core.arrays import Array

_CAPACITY_BITS = 29  # Python is quickest with integers of up to 30 bits.
_WINDOWS = 8  # The fewest, so that most samples of a small dataset have new neighbours.
_LEAST_WINDOW, _MOST_WINDOW = 256, 2048
_SLACK = 128  # A row counts as full when it lacks no more than one part in so many.
_TRIES = 4  # Pairs that are tried for the end of a row.


def in_units(costs: Array, budget: float) -> tuple[Array, int]:
    """Return the costs and the budget as integers, whose sums have no rounding errors.

    The unit is a power of two, so whole numbers that fill a row exactly still do.
    """
    doublings = _CAPACITY_BITS - math.frexp(budget)[1]
    capacity = int(math.ldexp(budget, doublings))
    units = np.ceil(np.ldexp(costs.astype(np.float64), doublings))
    return np.minimum(units, capacity).astype(np.int32), capacity


def window_for(samples: int) -> int:
    """Return how many samples of an epoch's order are packed together."""
    return min(max(-(-samples // _WINDOWS), _LEAST_WINDOW), _MOST_WINDOW)


def fill_rows(
    sizes: Array, capacity: int, most: int, random: np.random.RandomState, decreasing: bool
) -> Plan:
    """Pack the sizes in rows of at most `most`. The plan's order has positions in `sizes`."""
    order = np.empty(len(sizes), np.intp)
    window, slack = window_for(len(sizes)), capacity // _SLACK
    fractions = _fractions(random)
    starts = [0]
    room, count = capacity, 0  # A window's last row goes on in the next window.
    for first in range(0, len(sizes), window):
        by_size = first + np.argsort(sizes[first : first + window], kind="stable")
        left, places, taken = sizes[by_size].tolist(), by_size.tolist(), []
        while left:
            if left[0] > room or count == most:
                starts.append(starts[-1] + count)
                room, count = capacity, 0
            if decreasing or not count:
                choice = bisect_right(left, room) - 1
            elif room > 2 * left[-1]:
                choice = int(next(fractions) * len(left))
            else:
                choice, partner = _best_ending(left, room, slack, fractions)
                if partner is not None and count + 1 < most:
                    room -= left.pop(partner)
                    taken.append(places.pop(partner))
                    count += 1
            room -= left.pop(choice)
            taken.append(places.pop(choice))
            count += 1
        order[first : first + window] = taken
    bounds = np.append(starts, len(sizes)) if len(sizes) else np.zeros(1, np.intp)
    return Plan(order, bounds[:-1], bounds[1:])


def _best_ending(
    left: list[int], room: int, slack: int, fractions: Iterator[float]
) -> tuple[int, int | None]:
    """Choose among the sorted sizes `left` one that fills the room well, alone or with one more.

    If two are found that complete the row, the second comes too. It is the later one in `left`.
    """
    longest = left[-1]
    best = len(left) - 1 if room >= longest else bisect_right(left, room) - 1
    least_gap = room - left[best]
    if least_gap <= slack:
        return best, None
    # The first of a pair leaves room for the shortest, and no more than the longest can fill.
    low = bisect_left(left, room - longest) if room > longest else 0
    high = len(left) if room - left[0] >= longest else bisect_right(left, room - left[0])
    for _ in range(_TRIES if low < high else 0):
        choice = low + int(next(fractions) * (high - low))
        rest = room - left[choice]
        partner = bisect_right(left, rest) - 1
        gap = rest - left[partner]
        if gap <= slack and partner != choice:
            return min(choice, partner), max(choice, partner)
        if gap < least_gap:
            best, least_gap = choice, gap
    return best, None


def _fractions(random: np.random.RandomState) -> Iterator[float]:
    """Return endless random numbers from 0 to 1, which are slow to draw one at a time."""
    pieces = (random.random_sample(1024).tolist() for _ in itertools.count())
    return itertools.chain.from_iterable(pieces)
