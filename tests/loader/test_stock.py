"""Batches sliced from one array are the stock samplers' batches."""

import random

import pytest
import torch
from torch.utils import data

from tests.hdf5.files import shards
from tests.helpers import assert_same
from tests.loader.test_same_as_torch import train
from torchdata_ext import ConcatHDF5Dataset, DataLoader


@pytest.mark.parametrize("seed", range(30))
def test_same_run_and_resume(tmp_path, seed):
    dataset = ConcatHDF5Dataset(shards(tmp_path)[0], "y")

    def make(kind):
        rng = random.Random(seed)
        generator = rng.choice([None, torch.Generator().manual_seed(seed)])
        options = {
            "num_workers": rng.choice([0, 0, 2]),
            "drop_last": rng.random() < 0.5,
            "generator": generator,
        }
        return kind(dataset, rng.choice([1, 6, 7, 10]), rng.random() < 0.8, **options)

    loader, resumed = make(DataLoader), make(DataLoader)
    assert_same(train(loader), train(make(data.DataLoader)))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(batches), list(resumed))
