"""Datasets with only `__getitem__`. They live in a module of their own so that peers can spawn them."""

import random
import time

import torch

LENGTH = 100_000


class Tiny:
    batch_size = 32

    def __init__(self, length=LENGTH):
        self.length = length
        self.rows = torch.rand(1000, 64, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.rows[index % 1000], index


class Dict(Tiny):
    def __getitem__(self, index):
        return {f"field{k}": self.rows[(index + k) % 1000] for k in range(10)}


class Large(Tiny):
    batch_size = 64

    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(index)), index


class CpuBound(Tiny):
    """About a millisecond of Python."""

    def __getitem__(self, index):
        total = 0
        for step in range(25_000):
            total += step
        return super().__getitem__(index)


class Stragglers(Tiny):
    def __init__(self):
        super().__init__()
        self.slow = set(random.Random(0).sample(range(LENGTH), LENGTH // 100))

    def __getitem__(self, index):
        if index in self.slow:
            time.sleep(0.1)
        return super().__getitem__(index)


class Sleeping(Tiny):
    """Each sample waits as a request to a network would."""

    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


class Load:
    """For peers that map a function over index batches."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __call__(self, indices):
        return torch.utils.data.default_collate([self.dataset[index] for index in indices])
