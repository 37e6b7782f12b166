"""Splitting batches, so that every rank takes as many steps and no sample is repeated
or dropped.
"""

import heapq

import numpy as np

from torchdata_ext.core.arrays import Array


def split_to_multiple(starts: Array, stops: Array, ranks: int) -> tuple[Array, Array]:
    """Halve the fullest batches until every rank can have the same number. The order is kept."""
    return split_fullest(starts, stops, -len(starts) % ranks)


def split_fullest(starts: Array, stops: Array, missing: int) -> tuple[Array, Array]:
    """Halve the fullest batches until there are `missing` more. The order is kept."""
    if not missing:
        return starts, stops
    fullest = np.argsort(starts - stops, kind="stable")[:missing]
    heap = [(int(starts[k] - stops[k]), int(k), int(starts[k])) for k in fullest]
    heapq.heapify(heap)
    cuts = []
    for _ in range(missing):
        negative_size, batch, start = heapq.heappop(heap)
        half = -negative_size // 2
        cuts.append((batch, start + half))
        heapq.heappush(heap, (-half, batch, start))
        heapq.heappush(heap, (negative_size + half, batch, start + half))
    batches, points = np.array(sorted(cuts)).T
    return np.insert(starts, batches + 1, points), np.insert(stops, batches, points)


def steps_per_rank(batches: int, samples: int, ranks: int) -> int:
    """Return how many batches each rank gets after splitting.

    Too few samples for that is a `ValueError`.
    """
    steps = -(-batches // ranks)
    if steps * ranks > samples:
        raise ValueError(
            f"{samples} samples are too few to give each of {ranks} ranks {steps} batches, without "
            "repeating or dropping any. Use larger batches or fewer ranks."
        )
    return steps
