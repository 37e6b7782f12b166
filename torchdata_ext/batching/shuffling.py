"""Shuffling and interleaving many runs of items at once.

The runs lie end to end, and are given by their lengths.
"""

import numpy as np

from torchdata_ext.core.arrays import Array


def ramps(counts: Array) -> Array:
    """Return `arange(count)` for each count, end to end."""
    places = np.arange(counts.sum())
    places -= np.repeat(np.cumsum(counts) - counts, counts)
    return places


def shuffled_within(spans: Array, random: np.random.RandomState) -> Array:
    """Return a random order in which each run of `spans` items keeps its place."""
    low = int(spans.sum()).bit_length()
    middle = min(32, 63 - low - len(spans).bit_length())
    keys = np.repeat(np.arange(len(spans)) << middle, spans)
    keys |= random.randint(1 << middle, size=len(keys), dtype=np.uint32)
    return _order_of(keys)


def interleaving(counts: Array, random: np.random.RandomState) -> Array | slice:
    """Return an order that spreads each run of `counts` items evenly through the whole, and keeps
    its own order.
    """
    if len(counts) == 1:
        return slice(None)
    # Item k of a run comes at a random time in the k-th of as many equal slots as the run has
    # items.
    times = ramps(counts)
    times <<= 16
    times |= random.randint(1 << 16, size=len(times), dtype=np.uint16)
    times *= np.repeat((1 << 46) // counts, counts)
    times >>= 30
    return _order_of(times)


def _order_of(keys: Array) -> Array:
    """Return the stable order of the keys, which are overwritten, and must leave enough bits free
    for a position.

    Sorting keys that end in their own position is several times as fast as a stable `argsort`.
    """
    low = len(keys).bit_length()
    keys <<= low
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= (1 << low) - 1
    return keys
