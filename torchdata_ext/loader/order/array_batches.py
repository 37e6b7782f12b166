"""torch's stock batch samplers as slices of one array, for datasets that take arrays.

Their Python loop costs as much as reading small rows does, and their list takes 40 bytes a sample.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from torchdata_ext.core.arrays import Array
from torchdata_ext.loader import random_state


class ArrayBatches:
    """This gives the indices of torch's `BatchSampler` as arrays, and makes the same draws at the same moments."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Array]:
        sampler, size = self._batches.sampler, self._batches.batch_size
        length, generator = len(sampler), getattr(sampler, "generator", None)
        if type(sampler) is data.SequentialSampler:
            order = None
        else:
            drawn = generator or torch.Generator().manual_seed(random_state.draw_seed(None))
            order = torch.randperm(length, generator=drawn, device="cpu").numpy()
        for start in range(0, length + 1, size):
            stop = min(start + size, length)
            if stop - start < size:
                if generator is not None:
                    torch.randperm(length, generator=generator)  # torch makes one more as it runs out.
                if stop == start or self._batches.drop_last:
                    return
            yield np.arange(start, stop) if order is None else order[start:stop]


def as_array_batches(batches: Any) -> ArrayBatches | None:
    if type(batches) is not data.BatchSampler:
        return None
    sampler: Any = batches.sampler
    if type(sampler) is data.RandomSampler:
        plain = not sampler.replacement and len(sampler) == len(sampler.data_source)
        return ArrayBatches(batches) if plain and _torch_still_agrees() else None
    return ArrayBatches(batches) if type(sampler) is data.SequentialSampler else None


@functools.cache
def _torch_still_agrees() -> bool:
    def run(wrap: Any, generator: torch.Generator | None) -> Any:
        source = generator or torch.default_generator
        source.manual_seed(0)
        batches = wrap(data.BatchSampler(data.RandomSampler(range(9), generator=generator), 4, False))
        return [(list(batch), random_state.generator_state(source)) for batch in batches]

    with random_state.preserved():
        return all(run(ArrayBatches, one) == run(iter, one) for one in (None, torch.Generator()))
