"""Choosing the bucket edges that waste the least padding."""

import math
from collections.abc import Callable

import numpy as np

from torchdata_ext.core.arrays import Array

_CANDIDATES = 256  # Of each kind.
_SAMPLE = 200_000
_PIECE = 1 << 16  # Weights at a time, to stay in the processor's cache.
_MOST = 128  # Edges that we choose along one length.

MAX_BUCKETS = 1000


def default_bucket_count(batches: float) -> int:
    """Choose a number of buckets for an epoch of so many batches.

    More buckets pad less, but the same samples meet in a batch more often. The square root balances
    the two.
    """
    return max(1, min(_MOST, round(0.84 * math.sqrt(batches))))


def default_pair_count(batches: float) -> int:
    """Choose a number of buckets on two lengths.

    It takes more, though each ends in a batch that isn't full.
    """
    return max(1, round(min(MAX_BUCKETS, 4 * math.sqrt(batches), batches / 3)))


def typical_lengths(lengths: Array, weights: Array | None = None) -> Array:
    """Return few enough of the lengths to choose edges by, each picked in proportion to
    its weight.
    """
    random = np.random.RandomState(0)
    if weights is None:
        return (
            lengths
            if len(lengths) < _SAMPLE
            else lengths[random.randint(len(lengths), size=_SAMPLE - 1)]
        )
    # The weights are laid end to end, a piece at a time, and each pick falls in its own stretch of
    # that line.
    count, pieces = min(_SAMPLE - 1, 20 * len(lengths)), range(0, len(lengths), _PIECE)
    bounds = np.append(0, np.cumsum(np.add.reduceat(weights, pieces)))
    points = (np.arange(count) + random.random_sample(count)) * (bounds[-1] / count)
    picks = []
    for start, low, own in zip(
        pieces, bounds, np.split(points, np.searchsorted(points, bounds[1:-1])), strict=False
    ):
        picks.append(
            start + np.searchsorted(np.cumsum(weights[start : start + _PIECE])[:-1], own - low)
        )
    return lengths[np.concatenate(picks)]


def best_edges(
    lengths: Array,
    count: int,
    cost: Callable[[Array], Array] | None = None,
    candidates: int = _CANDIDATES,
) -> Array:
    """Return the upper edges of at most `count` buckets that pad least.

    The last edge is the longest length.
    """
    if len(lengths) > _SAMPLE:
        # Not a stride, which could beat against a period in the corpus.
        picks = np.random.RandomState(0).randint(len(lengths), size=_SAMPLE)
        lengths = np.append(lengths[picks], lengths.max())
    ordered = np.sort(lengths).astype(np.float64)
    # Quantiles cover where samples are dense, and even steps cover a long tail.
    spread = max(candidates, 2 * count)
    by_rank = np.linspace(0, len(ordered) - 1, spread).astype(np.int64)
    by_value = (
        np.searchsorted(ordered, np.linspace(ordered[0], ordered[-1], spread), side="right") - 1
    )
    edges = np.unique(ordered[np.concatenate([by_rank, by_value, [-1]])])
    if len(edges) <= count:
        return edges
    below = np.searchsorted(ordered, edges, side="right")
    each = edges if cost is None else cost(edges)
    # padded[j, i]: the padded size of one bucket for all above edges[i], up to edges[j].
    padded = (below[:, None] - below[None, :]) * each[:, None]
    padded[np.triu_indices(len(edges))] = np.inf
    best = below * each
    choices, totals = [], np.empty_like(padded)
    for _ in range(count - 1):
        np.add(padded, best, out=totals)
        choices.append(totals.argmin(axis=1))
        best = totals[np.arange(len(edges)), choices[-1]]
    chosen = [len(edges) - 1]
    for choice in reversed(choices):
        chosen.append(choice[chosen[-1]])
    return edges[chosen[::-1]]


def best_pair_edges(
    lengths: Array, typical: Array, count: int, bands: Array | None = None
) -> Array:
    """Return the upper corners of at most `count` buckets on two lengths, in rising order.

    The first length is cut into bands, unless their edges are given, and each band is cut by the
    second length. The number of bands is the one, of several tried, for which the two shares of
    padding have the least sum.
    """
    typical = typical[np.argsort(typical[:, 0], kind="stable")].astype(np.float64)
    if bands is None:
        firsts = np.append(typical[:, 0], lengths[:, 0].max())
        tries = {
            min(count, _MOST, math.ceil(math.sqrt(count) * 1.4**step))
            for step in (-20, *range(-3, 5), 20)
        }
        options = [best_edges(firsts, number, candidates=128) for number in sorted(tries)]
    else:
        options = [bands]
    _, bands, seconds = min(
        (_cut_bands(typical, one, count) for one in options), key=lambda found: found[0]
    )
    # The typical lengths may lack a band's longest.
    tops = np.zeros(len(bands))
    np.maximum.at(tops, np.searchsorted(bands, lengths[:, 0]), lengths[:, 1].astype(np.float64))
    rows = zip(bands, seconds, tops, strict=True)
    return np.array([(band, edge) for band, edges, top in rows for edge in (*edges[:-1], top)])


def _cut_bands(rising: Array, bands: Array, count: int) -> tuple[float, Array, list[Array]]:
    """Share `count` buckets among the bands.

    Return the summed padding, the bands, and each one's second edges.
    """
    parts = np.split(rising[:, 1], np.searchsorted(rising[:, 0], bands[:-1], side="right"))
    # A band's padding is about its samples × their spread ÷ its buckets, and roots minimise the sum
    # of those.
    needs = np.cumsum([math.sqrt(len(part) * part.std()) if len(part) else 0 for part in parts])
    spare = np.rint(needs / (needs[-1] or 1) * max(count - len(bands), 0))
    seconds, padded = [], np.zeros(2)
    for band, part, more in zip(bands, parts, np.diff(spare, prepend=0), strict=True):
        edges = (
            best_edges(part, min(1 + int(more), _MOST), candidates=32) if len(part) else np.zeros(1)
        )
        seconds.append(edges)
        padded += band * len(part), edges[np.searchsorted(edges, part)].sum()
    return (
        float(((padded - rising.sum(axis=0)) / np.where(padded, padded, 1)).sum()),
        bands,
        seconds,
    )
