"""Guessing the next epoch's first batches from copies of the samplers, so that the real ones notice nothing."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from torchdata_ext.core.plans import PlannedSampler
from torchdata_ext.loader import random_state
from torchdata_ext.loader.order.array_batches import as_array_batches
from torchdata_ext.loader.order.feed import Feed
from torchdata_ext.loader.order.samplers import attribute

_FIXED = (data.BatchSampler, data.SequentialSampler, data.DistributedSampler, list, tuple, range)
_DRAWING = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)


def _is_ours(link: Any) -> bool:
    """A user's subclass may do anything as it is iterated."""
    return isinstance(link, PlannedSampler) and type(link).__module__.startswith("torchdata_ext.")


def is_silent(chain: list[Any]) -> bool:
    """Whether nobody can tell how far into an epoch these samplers have been read, once they have begun it."""
    # With a generator of its own, RandomSampler draws again as it ends, and with replacement all along.
    return all(
        type(link) in _FIXED or _is_ours(link) or (type(link) in _DRAWING and not link.generator) for link in chain
    )


def is_foreseeable(chain: list[Any], *, keyed: bool) -> bool:
    """Whether the next epoch's order is known before it begins. `keyed` means `seeding="batch"`."""
    return all(
        type(link) in _FIXED or _is_ours(link) or (type(link) in _DRAWING and (keyed or link.generator is not None))
        for link in chain
    )


def own_epoch(feed: Feed) -> int | None:
    """Return the epoch by which the feed's sampler shuffles, if it keeps one."""
    last = feed.samplers.chain[-1]
    return int(last.epoch) if isinstance(last, data.DistributedSampler) else feed.planned_epoch


def first_batches(index_sampler: Any, epoch: int | None, key: tuple[int, int] | None, *, arrays: bool) -> Iterator[Any]:
    """Yield the indices that foreseeable samplers would give for that key, if they were told that epoch."""
    twin = _twin(index_sampler, epoch)
    as_arrays = as_array_batches(twin)
    feed = Feed(as_arrays or twin, key=key)
    feed.open(fresh=False, workers=True)
    while True:
        try:
            indices = feed.pull()[1]
        except StopIteration:
            return
        yield indices.tolist() if as_arrays and not arrays else indices


def _twin(sampler: Any, epoch: int | None) -> Any:
    if type(sampler) in (list, tuple, range):
        return sampler
    twin = copy.copy(sampler)
    if type(sampler) is data.BatchSampler:
        twin.sampler = _twin(sampler.sampler, epoch)
    elif epoch is not None:
        twin.set_epoch(epoch)
    if (generator := attribute(sampler, "generator")) is not None:
        twin.generator = torch.Generator(generator.device)
        random_state.set_generator_state(twin.generator, random_state.generator_state(generator))
    return twin
