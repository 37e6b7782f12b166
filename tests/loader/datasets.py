"""Datasets and samplers for loader tests.

They live in a module so that torch can spawn them too.
"""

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
        return {
            "x": np.array(noise),
            "name": f"n{index}",
            "more": [index / 2, np.int16(index), index > 3],
        }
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


class Counting(Augmented):
    """A map-style dataset with a private generator and a count."""

    def __init__(self, length=23, form="tuple"):
        super().__init__(length, form)
        self.random, self.calls = np.random.RandomState(random.randrange(1000)), 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index), self.calls, self.random.rand()

    def state_dict(self):
        return {"random": self.random.get_state(), "calls": self.calls}

    def load_state_dict(self, state):
        self.random.set_state(state["random"])
        self.calls = state["calls"]


class StatefulStream(IterableDataset):
    """Keeps its place in the dataset, and starts again after the end."""

    def __init__(self, length=23, form="tuple"):
        self.length, self.form, self.place = length, form, 0

    def __iter__(self):
        info = get_worker_info()
        while self.place < self.length // (1 + (info.id if info else 0)):
            self.place += 1
            yield self.sample(self.place)
        self.place = 0

    def sample(self, place):
        return augmented(place, self.form)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class ResumingStream(StatefulStream):
    """Starts from the top unless a state was just loaded, as Hugging Face's datasets do."""

    resume_at = 0

    def __iter__(self):
        self.place, self.resume_at = self.resume_at, 0
        return self.rest()

    def rest(self):
        while self.place < self.length:
            self.place += 1
            yield self.sample(self.place)

    def load_state_dict(self, state):
        self.resume_at = state["place"]


class Cursor:
    """An iterator with state."""

    def __init__(self, length, function):
        self.order, self.function = np.random.permutation(length), function

    def __iter__(self):
        return self

    def __next__(self):
        if not len(self.order):
            raise StopIteration
        index, self.order = int(self.order[0]), self.order[1:]
        return self.function(index)

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


class CursorStream(Stream):
    def __iter__(self):
        return Cursor(self.length, lambda index: augmented(index, self.form))


class CursorSampler(EagerSampler):
    def __iter__(self):
        return Cursor(self.length, int)


class StatefulSampler(EagerSampler):
    def __init__(self, length):
        super().__init__(length)
        self.random, self.left = random.Random(random.random()), None

    def __iter__(self):
        if self.left is None:
            self.left = self.random.sample(range(self.length), self.length)
        while self.left:
            yield self.left.pop()
        self.left = None

    def state_dict(self):
        return {"random": self.random.getstate(), "left": self.left}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])
        self.left = state["left"]


class EpochSampler(EagerSampler):
    """Its state holds the epoch, and no place in it."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from random.Random(self.epoch).sample(range(self.length), self.length)

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]
