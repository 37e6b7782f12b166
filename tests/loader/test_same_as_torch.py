"""With the same seed, our loader and torch's give the same run."""

import random

import pytest
import torch
from torch.utils import data

from tests.helpers import assert_same, draw, seed_everything
from tests.loader import datasets
from torchdata_ext import DataLoader


def random_options(seed):
    """Builds everything afresh, since generators and samplers have state."""
    rng = random.Random(seed)
    length = rng.choice([1, 7, 12, 23])
    kind = rng.choice([datasets.Augmented, datasets.Augmented, datasets.Batched, datasets.Stream])
    dataset = kind(length, rng.choice(["tuple", "dict", "large", "nested"]))
    options = {"batch_size": rng.choice([None, 1, 3, 4]), "num_workers": rng.choice([0, 1, 2, 3])}
    if options["batch_size"]:
        options["drop_last"] = rng.random() < 0.3
        if rng.random() < 0.25:
            options["collate_fn"] = rng.choice([datasets.noisy_collate, list])
    if rng.random() < 0.3:
        options["generator"] = torch.Generator().manual_seed(seed)
    if options["num_workers"]:
        options["persistent_workers"] = rng.random() < 0.4
        options["prefetch_factor"] = rng.choice([None, 1, 3])
        options["worker_init_fn"] = rng.choice([None, datasets.reseed])
    if kind is not datasets.Stream:
        if rng.random() < 0.2:
            dataset = data.Subset(dataset, list(range(length))[::-1])
        order = rng.choice(["plain", "shuffle", "shuffle", "eager", "lazy", "weighted", "batches"])
        if order == "shuffle":
            options["shuffle"] = True
        elif order == "weighted":
            options["sampler"] = data.WeightedRandomSampler(range(1, length + 1), length)
        elif order == "batches":
            options["batch_sampler"] = data.BatchSampler(data.RandomSampler(dataset), 5, False)
            options.update(batch_size=1, drop_last=False)
        elif order != "plain":
            options["sampler"] = (
                datasets.EagerSampler if order == "eager" else datasets.LazySampler
            )(length)
    return {"dataset": dataset, **options}


def train(loader, stops=(None, 2, None)):
    """Every batch, with the draws of a training step between them. One epoch is cut short."""
    seed_everything(5)
    if (
        isinstance(loader.dataset, data.IterableDataset)
        and loader.persistent_workers
        and loader.num_workers > 1
    ):
        # How far torch has read ahead at a break then depends on timing.
        stops = [None] * len(stops)
    run = []
    for stop in stops:
        for step, batch in enumerate(loader):
            run.append((batch, draw()))
            if step == stop:
                break
        run.append(draw())
    if loader.generator is not None:
        run.append(loader.generator.get_state())
    return run


@pytest.mark.parametrize("seed", range(120))
def test_same_run(seed):
    expected = train(data.DataLoader(**random_options(seed)))
    assert_same(train(DataLoader(**random_options(seed))), expected)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_same_run_without_fork(method):
    options = {"batch_size": 4, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    dataset = datasets.Augmented(form="nested")
    expected = train(data.DataLoader(dataset, **options))
    assert_same(train(DataLoader(dataset, multiprocessing_context=method, **options)), expected)
