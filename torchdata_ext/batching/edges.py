"""Choosing the bucket edges that waste the least padding, and putting each sample in its bucket."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchdata_ext.batching.limits import BatchLimits, check_count, columns
from torchdata_ext.core.arrays import Array

_CELLS = 1 << 14  # Of the table from length to bucket.
_PIECE = 1 << 18  # Samples at a time, to bound memory.

_CANDIDATES = 256  # Possible edges at quantiles, and as many at even steps.
_SAMPLE = 200_000  # The most lengths by which edges are chosen.
_WEIGHTS_PIECE = 1 << 16  # Weights at a time, to stay in the processor's cache.
_MOST = 128  # Edges that we choose along one length.

_MAX_BUCKETS = 1000


def edges_for(
    lengths: Array,
    limits: BatchLimits,
    passes: Array | None,
    num_buckets: int | None,
    boundaries: Any,
) -> Array:
    """Return each bucket's upper edge, or pair of edges.

    `passes` says how often each sample comes in an epoch.
    """
    check_count("num_buckets", num_buckets)
    given, asked = None, num_buckets or 0
    if boundaries is not None:
        given = _checked_boundaries(boundaries, lengths.ndim)
        asked = len(given)
        if num_buckets is not None:
            raise ValueError("Give num_buckets or boundaries, not both.")
    if asked > _MAX_BUCKETS:
        raise ValueError(f"There can be at most {_MAX_BUCKETS} buckets.")
    if not len(lengths):
        return np.zeros((1, *lengths.shape[1:]))
    longest = np.array([column.max() for column in columns(lengths)], np.float64)
    if given is not None and given.ndim == 2:
        edges = np.unique(np.minimum(given, longest), axis=0)
        if buckets_of(lengths, edges).max() == len(edges):  # Some sample fits none of them.
            edges = np.vstack([edges, longest])
        return edges
    bands = None  # The edges of the first length, if they are given.
    if given is not None:
        bands = np.append(given[given < longest[0]], longest[0])
    if lengths.ndim == 2:
        count = num_buckets or _default_pair_count(limits.batches(passes))
        return _best_pair_edges(lengths, _typical_lengths(lengths, passes), count, bands)
    if bands is not None:
        return bands
    typical = lengths if passes is None else np.append(_typical_lengths(lengths, passes), longest)
    count = num_buckets or _default_bucket_count(limits.batches(passes))
    return best_edges(typical, count, limits.cost_of)


def _checked_boundaries(boundaries: Any, lengths_each: int) -> Array:
    given = np.asarray(boundaries, np.float64)
    if given.shape[1:] == (2,) and lengths_each == 2:
        if not (given >= 0).all():
            raise ValueError(
                f"boundaries must be pairs of lengths that aren't negative, not {boundaries!r}."
            )
    elif given.ndim != 1:
        raise ValueError(
            "boundaries must be a list of numbers, or of pairs for lengths of shape [N, 2]."
        )
    elif not (np.diff(given, prepend=0) > 0).all():
        raise ValueError(f"boundaries must be positive and rising, not {boundaries!r}.")
    return given


def buckets_of(lengths: Array, edges: Array) -> Array:
    """Return the number of each sample's bucket, which is the first that holds it."""
    if edges.ndim == 2:
        return _buckets_of_pairs(lengths, edges)
    buckets = np.empty(len(lengths), np.uint8 if len(edges) <= 256 else np.uint16)
    # A table is five times as fast as a search, and is right in every cell that has no edge.
    scale = _CELLS / max(float(edges[-1]), 1e-9)
    cells = (edges * scale).astype(np.intp)
    table = np.searchsorted(cells, np.arange(_CELLS + 1)).astype(np.int16)
    table[cells] = -1
    for start in range(0, len(lengths), _PIECE):
        some = lengths[start : start + _PIECE].astype(np.float64, copy=False)
        found = table[(some * scale).astype(np.intp)]
        unsure = np.flatnonzero(found < 0)
        found[unsure] = np.searchsorted(edges, some[unsure])
        buckets[start : start + _PIECE] = found
    return buckets


def _buckets_of_pairs(lengths: Array, edges: Array) -> Array:
    """Return each sample's bucket, or the number after the last if none holds it."""
    bands, firsts = np.unique(edges[:, 0], return_index=True)
    reach = np.append(bands, max(bands[-1], float(lengths[:, 0].max(initial=0))))
    members, bounds = members_of(buckets_of(lengths[:, 0], reach), len(reach))
    buckets = np.full(len(lengths), len(edges), np.uint16)
    second_edges = np.split(edges[:, 1], firsts[1:])
    left = members[:0]
    for band, (first, seconds) in enumerate(zip(firsts, second_edges, strict=True)):
        # What is too long in its second length for one band goes on to the next.
        left = np.concatenate([left, members[bounds[band] : bounds[band + 1]]])
        places = np.searchsorted(seconds, lengths[left, 1])
        fits = places < len(seconds)
        buckets[left[fits]] = first + places[fits]
        left = left[~fits]
    return buckets


def members_of(buckets: Array, count: int) -> tuple[Array, Array]:
    """Return the sample numbers, bucket after bucket, and the buckets' bounds among them."""
    pieces = [buckets[start : start + _PIECE] for start in range(0, len(buckets), _PIECE)]
    counts = [np.bincount(piece, minlength=count) for piece in pieces]
    bounds = np.append(0, np.cumsum(sum(counts, np.zeros(count, np.int64))))
    members = np.empty(len(buckets), np.int32 if len(buckets) < 2**31 else np.int64)
    free = bounds[:-1].copy()  # Where each bucket's next member goes.
    positions = np.arange(min(_PIECE, len(buckets)), dtype=np.uint32)
    for number, (piece, sizes) in enumerate(zip(pieces, counts, strict=True)):
        # Sorting keys that end in their own position is several times as fast as a stable
        # `argsort`.
        keys = np.multiply(piece, _PIECE, dtype=np.uint32) | positions[: len(piece)]
        keys.sort()
        places = np.repeat(free - (np.cumsum(sizes) - sizes), sizes) + positions[: len(piece)]
        members[places] = (keys & (_PIECE - 1)).astype(members.dtype) + number * _PIECE
        free += sizes
    return members, bounds


def _default_bucket_count(batches: float) -> int:
    """Choose a number of buckets for an epoch of so many batches.

    More buckets pad less, but the same samples meet in a batch more often. The square root balances
    the two.
    """
    return max(1, min(_MOST, round(0.84 * math.sqrt(batches))))


def _default_pair_count(batches: float) -> int:
    """Choose a number of buckets on two lengths.

    It takes more, though each ends in a batch that isn't full.
    """
    return max(1, round(min(_MAX_BUCKETS, 4 * math.sqrt(batches), batches / 3)))


def _typical_lengths(lengths: Array, weights: Array | None = None) -> Array:
    """Return few enough lengths to choose edges by, each picked in proportion to its weight."""
    random = np.random.RandomState(0)
    if weights is None:
        if len(lengths) < _SAMPLE:
            return lengths
        return lengths[random.randint(len(lengths), size=_SAMPLE - 1)]
    # The weights are laid end to end, a piece at a time, and each pick falls in its own stretch of
    # that line.
    count = min(_SAMPLE - 1, 20 * len(lengths))
    pieces = range(0, len(lengths), _WEIGHTS_PIECE)
    bounds = np.append(0, np.cumsum(np.add.reduceat(weights, pieces)))
    points = (np.arange(count) + random.random_sample(count)) * (bounds[-1] / count)
    picks = []
    points_by_piece = np.split(points, np.searchsorted(points, bounds[1:-1]))
    for start, low, own in zip(pieces, bounds, points_by_piece, strict=False):
        ends = np.cumsum(weights[start : start + _WEIGHTS_PIECE])
        picks.append(start + np.searchsorted(ends[:-1], own - low))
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
    even_steps = np.linspace(ordered[0], ordered[-1], spread)
    by_value = np.searchsorted(ordered, even_steps, side="right") - 1
    edges = np.unique(ordered[np.concatenate([by_rank, by_value, [-1]])])
    if len(edges) <= count:
        return edges
    below = np.searchsorted(ordered, edges, side="right")
    each = edges if cost is None else cost(edges)
    # padded[j, i]: the padded size of one bucket for all above edges[i], up to edges[j].
    padded = (below[:, None] - below[None, :]) * each[:, None]
    padded[np.triu_indices(len(edges))] = np.inf
    # best[j]: the least padded size of all up to edges[j], with one more bucket in each round.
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


def _best_pair_edges(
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
    cuts = [_cut_bands(typical, option, count) for option in options]
    _, bands, seconds = min(cuts, key=lambda cut: cut[0])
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
        edges = np.zeros(1)
        if len(part):
            edges = best_edges(part, min(1 + int(more), _MOST), candidates=32)
        seconds.append(edges)
        padded += band * len(part), edges[np.searchsorted(edges, part)].sum()
    shares = (padded - rising.sum(axis=0)) / np.where(padded, padded, 1)
    return float(shares.sum()), bands, seconds
