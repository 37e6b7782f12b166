"""Settling the buckets' edges, and putting each sample in its bucket."""

from typing import Any

import numpy as np

from torchdata_ext.batching.edges import (
    MAX_BUCKETS,
    best_edges,
    best_pair_edges,
    default_bucket_count,
    default_pair_count,
    typical_lengths,
)
from torchdata_ext.batching.limits import BatchLimits, check_count, columns
from torchdata_ext.core.arrays import Array

_CELLS = 1 << 14
_PIECE = 1 << 18  # Samples at a time, to bound memory.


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
    given = None if boundaries is None else _checked_boundaries(boundaries, lengths.ndim)
    if given is not None and num_buckets is not None:
        raise ValueError("Give num_buckets or boundaries, not both.")
    if (num_buckets or (0 if given is None else len(given))) > MAX_BUCKETS:
        raise ValueError(f"There can be at most {MAX_BUCKETS} buckets.")
    if not len(lengths):
        return np.zeros((1, *lengths.shape[1:]))
    longest = np.array([column.max() for column in columns(lengths)], np.float64)
    if given is not None and given.ndim == 2:
        edges = np.unique(np.minimum(given, longest), axis=0)
        return (
            np.vstack([edges, longest]) if buckets_of(lengths, edges).max() == len(edges) else edges
        )
    bands = None if given is None else np.append(given[given < longest[0]], longest[0])
    if lengths.ndim == 2:
        count = num_buckets or default_pair_count(limits.batches(passes))
        return best_pair_edges(lengths, typical_lengths(lengths, passes), count, bands)
    if bands is not None:
        return bands
    typical = lengths if passes is None else np.append(typical_lengths(lengths, passes), longest)
    return best_edges(
        typical, num_buckets or default_bucket_count(limits.batches(passes)), limits.cost_of
    )


def _checked_boundaries(boundaries: Any, lengths: int) -> Array:
    given = np.asarray(boundaries, np.float64)
    if given.shape[1:] == (2,) and lengths == 2:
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
    """A sample that no bucket holds gets the number after the last."""
    bands, firsts = np.unique(edges[:, 0], return_index=True)
    reach = np.append(bands, max(bands[-1], float(lengths[:, 0].max(initial=0))))
    members, bounds = members_of(buckets_of(lengths[:, 0], reach), len(reach))
    buckets, left = np.full(len(lengths), len(edges), np.uint16), members[:0]
    for band, (first, seconds) in enumerate(
        zip(firsts, np.split(edges[:, 1], firsts[1:]), strict=True)
    ):
        # What is too long in its second length for one band goes on to the next.
        left = np.concatenate([left, members[bounds[band] : bounds[band + 1]]])
        places = np.searchsorted(seconds, lengths[left, 1])
        fits = places < len(seconds)
        buckets[left[fits]], left = first + places[fits], left[~fits]
    return buckets


def members_of(buckets: Array, count: int) -> tuple[Array, Array]:
    """Return the sample numbers, bucket after bucket, and where each bucket begins and the last one
    ends.
    """
    pieces = [buckets[start : start + _PIECE] for start in range(0, len(buckets), _PIECE)]
    counts = [np.bincount(piece, minlength=count) for piece in pieces]
    bounds = np.append(0, np.cumsum(sum(counts, np.zeros(count, np.int64))))
    members, free = (
        np.empty(len(buckets), np.int32 if len(buckets) < 2**31 else np.int64),
        bounds[:-1].copy(),
    )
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
