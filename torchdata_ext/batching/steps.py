"""Cutting buckets into batches, and ordering those in steps of one batch for each rank.

The functions at the end shuffle and interleave many runs of items at once. The runs lie end to end,
and are given by their lengths.
"""

from collections.abc import Callable

import numpy as np

from torchdata_ext.batching.limits import columns
from torchdata_ext.batching.planner import Plan
from torchdata_ext.core.arrays import Array


def cut(bounds: Array, sizes: list[int], drop_last: bool = False) -> tuple[Array, Array]:
    """Return the batches' starts and stops, for buckets with these `bounds` and batch sizes."""
    starts, stops = [], []
    for low, high, size in zip(bounds[:-1], bounds[1:], sizes, strict=True):
        least = size if drop_last else 1
        starts.append(np.arange(low, high - least + 1, size))
        stops.append(np.minimum(starts[-1] + size, high))
    return np.concatenate(starts), np.concatenate(stops)


def per_batch(reduction: np.ufunc, lengths: Array, plan: Plan) -> Array:
    """Reduce the lengths in each of the plan's batches to one number, such as their sum."""
    by_start = np.argsort(plan.starts)
    cuts = np.stack([plan.starts[by_start], plan.stops[by_start]], axis=1).ravel()
    found = np.empty(len(by_start))
    found[by_start] = reduction.reduceat(np.append(lengths[plan.order], 0.0), cuts)[::2]
    return found


def padded_sizes(lengths: Array, plan: Plan) -> Array:
    """Return count × longest for each of the plan's batches."""
    return (plan.stops - plan.starts) * per_batch(np.maximum, lengths, plan)


def padding(lengths: Array, plan: Plan) -> float:
    """Return the share of the plan's padded batches that is padding."""
    padded = padded_sizes(lengths, plan).sum()
    if padded:
        return float(1 - per_batch(np.add, lengths, plan).sum() / padded)
    return 0.0


def in_steps(
    rising: Plan, random: np.random.RandomState | None, ranks: int, costs: Array | None
) -> Plan:
    """Order the batches in steps of similar length, so that no rank waits for a longer batch.

    The steps are shuffled if `random` is given. The largest comes first if the samples' `costs`
    are.
    """
    plan = rising.split_for(ranks)
    steps = np.arange(len(plan.starts)).reshape(-1, ranks)
    if random is not None:
        steps = steps[random.permutation(len(steps))]
    if costs is not None and len(steps):
        move_to_front(steps, _loads([padded_sizes(column, plan) for column in columns(costs)]))
    return plan.only(steps.ravel())


def in_turns(
    rising: Plan,
    random: np.random.RandomState | None,
    ranks: int,
    costs: Array | None,
    buckets_of: Callable[[Array], Array],
) -> Plan:
    """Order a mix's batches as `in_steps` does, but keep each bucket's samples in their order.

    Each bucket's steps are also spread evenly through the epoch, and with them any group that has
    few buckets.
    """
    plan = rising.split_for(ranks)
    if not len(plan.starts):
        return plan
    counts = plan.stops - plan.starts
    buckets = buckets_of(plan.order[plan.starts])
    steps = np.arange(len(counts)).reshape(-1, ranks)
    if random is not None:
        steps = steps[_spread(buckets[::ranks], random)]
    if costs is not None:
        # Which samples a batch gets depends on its place, so it is judged by the longest of its
        # bucket.
        _, firsts, numbers = np.unique(buckets, return_index=True, return_inverse=True)
        longest = [
            np.maximum.reduceat(per_batch(np.maximum, column, plan), firsts)
            for column in columns(costs)
        ]
        move_to_front(steps, _loads([counts * column[numbers] for column in longest]))
    # After a resume, the order has gaps between the buckets. These are the gaps before each batch.
    gaps = plan.stops - np.cumsum(counts)
    # The steps have settled each batch's bucket and size. It takes that bucket's next samples.
    counts, buckets = counts[steps.ravel()], buckets[steps.ravel()]
    in_turn = np.argsort(buckets, kind="stable")
    stops = np.empty_like(counts)
    stops[in_turn] = np.cumsum(counts[in_turn]) + gaps
    return Plan(plan.order, stops - counts, stops)


def _spread(buckets: Array, random: np.random.RandomState) -> Array:
    """Return a random order of steps that spaces each bucket's evenly. `buckets` is rising."""
    counts = np.bincount(buckets)
    return shuffled_within(counts, random)[interleaving(counts[counts > 0], random)]


def _loads(sizes: list[Array]) -> Array:
    """Return one number for each batch.

    Two padded sizes are in different units, so each counts by its largest.
    """
    if len(sizes) == 1:
        return sizes[0]
    return np.sum([size / (size.max() or 1) for size in sizes], axis=0)


def move_to_front(steps: Array, loads: Array) -> None:
    """Move the step with the largest batch to the front, in place."""
    largest = int(loads[steps].max(axis=1).argmax())
    steps[: largest + 1] = np.roll(steps[: largest + 1], 1, axis=0)


def ramps(counts: Array) -> Array:
    """Return `arange(count)` for each count, end to end."""
    places = np.arange(counts.sum())
    places -= np.repeat(np.cumsum(counts) - counts, counts)
    return places


def shuffled_within(spans: Array, random: np.random.RandomState) -> Array:
    """Return a random order in which each run of `spans` items keeps its place."""
    # A key has the run's number, then `middle` random bits, and then `low` bits for a position.
    low = int(spans.sum()).bit_length()
    middle = min(32, 63 - low - len(spans).bit_length())
    keys = np.repeat(np.arange(len(spans)) << middle, spans)
    keys |= random.randint(1 << middle, size=len(keys), dtype=np.uint32)
    return _order_of(keys)


def interleaving(counts: Array, random: np.random.RandomState) -> Array | slice:
    """Return an order that spreads each run of `counts` items evenly, and keeps its own order."""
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
    """Return the stable order of the keys, which are overwritten.

    They must leave enough bits free for a position.

    Sorting keys that end in their own position is several times as fast as a stable `argsort`.
    """
    low = len(keys).bit_length()
    keys <<= low
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= (1 << low) - 1
    return keys
