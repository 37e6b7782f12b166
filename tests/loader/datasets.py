"""Datasets and samplers for loader tests. They live in a module so that torch can spawn them too."""

import collections
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from tests.helpers import draw

Pair = collections.namedtuple("Pair", "image label")


def augmented(index, form):
    noise = draw()
    if form == "tuple":
        return torch.tensor(noise), index
    if form == "dict":
        return {"x": np.array(noise), "name": f"n{index}", "more": [index / 2, np.int16(index), index > 3]}
    if form == "large":
        return Pair(torch.full((3, 80, 80), sum(noise)), index)
    return {"big": np.full(9000, sum(noise)), "nested": (torch.full((5000,), noise[0]), index)}


class Augmented(Dataset):
    def __init__(self, length=23, form="tuple"):
        self.length, self.form = length, form

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return augmented(index, self.form)


class Batched(Augmented):
    def __getitems__(self, indices):
        shift = random.randrange(100)
        return [augmented(index + shift, self.form) for index in indices]


class Stream(IterableDataset):
    """Workers get shares of different lengths."""

    def __init__(self, length=23, form="tuple"):
        self.length, self.form = length, form

    def __iter__(self):
        info = get_worker_info()
        worker = info.id if info else 0
        start = random.randrange(100)
        return (augmented(start + n, self.form) for n in range(self.length // (1 + 2 * worker)))


class EagerSampler:
    """Draws in a non-generator `__iter__`, so it notices how often that is called."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(np.random.permutation(self.length).tolist())


class LazySampler(EagerSampler):
    """Draws at every pull, so it notices how far the loader reads ahead."""

    def __iter__(self):
        for _ in range(self.length):
            yield int(torch.randint(self.length, ()))


class Numbers(Dataset):
    """Sample i is `function(i)`."""

    def __init__(self, length, function=int):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def noisy_collate(samples):
    return torch.utils.data.default_collate(samples), draw()


def reseed(worker):
    np.random.seed(get_worker_info().seed % 1000 + worker)
    random.random()
