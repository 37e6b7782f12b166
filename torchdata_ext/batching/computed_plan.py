"""An epoch's plan for samples that are too many to list.

Each batch is worked out when it is asked for.
"""

import numpy as np

from torchdata_ext.batching.planner import split_fullest
from torchdata_ext.compose.blocks import Tiling
from torchdata_ext.core.arrays import Array
from torchdata_ext.system.cache import Cache

_STRIPS = 1 << 18  # The most tiles, or strips of them, that are listed.
_PAGE = 8192  # Places of the order that are worked out at a time.
_ROUNDS = 8  # Of the Feistel network.


def permuted(places: Array, sizes: Array, keys: Array) -> Array:
    """Return where each place goes in the permutation of `range(size)` that its key chooses.

    This is a Feistel network over the next power of four, applied again until the result is in
    range.
    """
    found, limits = places.astype(np.uint64), sizes.astype(np.uint64)
    halves = ((np.frexp(sizes - 1)[1] + 1) // 2).astype(np.uint64)
    waiting = np.arange(len(found))
    while len(waiting):
        bits, key = halves[waiting], keys[waiting]
        mask = (np.uint64(1) << bits) - np.uint64(1)
        left, right = found[waiting] >> bits, found[waiting] & mask
        for _ in range(_ROUNDS):
            key = key + np.uint64(0x9E3779B97F4A7C15)
            left, right = right, left ^ (_mixed(right ^ key) & mask)
        found[waiting] = left << bits | right
        waiting = waiting[found[waiting] >= limits[waiting]]
    return found.astype(np.int64)


def _mixed(numbers: Array) -> Array:
    """Return a hash of each number, as SplitMix64 makes it."""
    numbers = (numbers ^ numbers >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ numbers >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ numbers >> np.uint64(31)


class TileOrder:
    """This order has every sample once: pool after pool of random tiles, each pool shuffled.

    If even the tiles are too many to list, strips of consecutive ones are drawn instead. A band of
    `pool` strips then gives one pool for the first tile of each strip, one for the second, and so
    on.

    Args:
        pool: The tiles in a pool, or 0 to shuffle all the samples together.
        lanes: How many stretches of the order are read in turn.
    """

    def __init__(
        self, tiling: Tiling, pool: int, random: np.random.RandomState, lanes: int
    ) -> None:
        if not pool:
            tiling = Tiling([[np.array([0, tiling.length])]])  # One tile holds everything.
        self._tiling = tiling
        self._key = random.randint(1 << 63, dtype=np.uint64)
        self._depth = -(-tiling.count // _STRIPS)
        """The tiles in a strip."""
        firsts = np.arange(0, tiling.count, self._depth)
        strips = random.permutation(len(firsts))
        self._pool = min(max(pool, 1), len(firsts))
        no_strips = np.full(-len(strips) % self._pool, tiling.count)
        self._bands = np.append(firsts[strips], no_strips)
        """The first tile of each strip, in whole bands."""
        strip_sizes = np.diff(tiling.samples_before(firsts), append=tiling.length)[strips]
        band_sizes = np.add.reduceat(strip_sizes, np.arange(0, len(strips), self._pool))
        self._before = np.append(0, np.cumsum(band_sizes))
        """The samples before each band."""
        self._pages: Cache[Array] = Cache(2 * lanes)

    def __getitem__(self, places: slice) -> Array:
        first, last = places.start // _PAGE, (places.stop - 1) // _PAGE
        pieces = [
            self._page(page)[max(places.start - page * _PAGE, 0) :]
            for page in range(first, last + 1)
        ]
        joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return joined[: places.stop - places.start]

    def _page(self, page: int) -> Array:
        stop = min((page + 1) * _PAGE, self._tiling.length)
        return self._pages.get(page, lambda: self._samples(np.arange(page * _PAGE, stop)))

    def _samples(self, places: Array) -> Array:
        """Return the samples at these consecutive places of the order."""
        first, last = self._before.searchsorted(places[[0, -1]], "right") - 1
        bands = self._bands.reshape(-1, 1, self._pool)[first : last + 1]
        tiles = (bands + np.arange(self._depth)[:, None]).ravel()
        sizes, exists = np.zeros_like(tiles), tiles < self._tiling.count
        sizes[exists] = self._tiling.sizes(tiles[exists])
        edges = np.append(0, np.cumsum(sizes)) + self._before[first]
        pool_edges = edges[:: self._pool]
        pools = pool_edges.searchsorted(places, "right") - 1
        starts = pool_edges[pools]
        keys = _mixed((pools + first * self._depth).astype(np.uint64) + self._key)
        places = starts + permuted(places - starts, pool_edges[pools + 1] - starts, keys)
        slots = edges.searchsorted(places, "right") - 1
        return self._tiling.samples(tiles[slots], places - edges[slots])


class ComputedBatches:
    """These are an epoch's batches as places in its order.

    Batch k is in lane `k % lanes`, which is one stretch of it.

    Only the first few are listed, so that they can be halved when the ranks need more batches.
    """

    def __init__(self, samples: int, size: int, lanes: int) -> None:
        self._size = size
        self._lanes = lanes
        self._count = -(-samples // size)
        self._short = -samples % size
        """The samples that the last batch lacks."""
        self._listed: list[tuple[int, int]] = []
        self._next = 0
        """The number of the first batch that is neither listed nor dropped."""

    def __len__(self) -> int:
        return len(self._listed) + self._count - self._next

    def __getitem__(self, number: int) -> tuple[int, int]:
        """Return the start and stop of a batch."""
        if number < len(self._listed):
            return self._listed[number]
        number += self._next - len(self._listed)
        turn, lane = divmod(number, self._lanes)
        turns, longer_lanes = divmod(self._count, self._lanes)
        start = (lane * turns + min(lane, longer_lanes) + turn) * self._size
        last = self._count - 1
        if lane > last % self._lanes:  # The short batch lies in an earlier lane.
            start -= self._short
        stop = start + self._size
        if number == last:
            stop -= self._short
        return start, stop

    @property
    def samples(self) -> int:
        rest = max(0, (self._count - self._next) * self._size - self._short)
        return rest + sum(stop - start for start, stop in self._listed)

    def drop(self, count: int) -> None:
        """Forget the first so many batches."""
        self._next = min(self._count, self._next + max(0, count - len(self._listed)))
        del self._listed[:count]

    def split_for(self, ranks: int) -> None:
        """Halve the fullest of the first batches until every rank can have the same number."""
        missing = -len(self) % ranks
        if not missing:
            return
        more = min(ranks, self._count - self._next)
        starts, stops = np.array([self[k] for k in range(len(self._listed) + more)]).T
        starts, stops = split_fullest(starts, stops, missing)
        self._listed = list(zip(starts.tolist(), stops.tolist(), strict=True))
        self._next += more


class BatchEnds:
    """This stands in for the starts of one rank's batches, or with `end` 1 for their stops."""

    def __init__(self, batches: ComputedBatches, rank: int, ranks: int, end: int) -> None:
        self._batches = batches
        self._numbers = range(rank, len(batches), ranks)
        self._end = end

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, step: int) -> int:
        return self._batches[self._numbers[step]][self._end]
