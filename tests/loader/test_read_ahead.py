"""The loader reads no further ahead than torch's, unless its seeding has already parted from
torch's.
"""

import itertools
import multiprocessing
import time

import pytest
import torch
from torch.utils import data

from tests import internals
from tests.helpers import assert_same
from tests.loader.datasets import Augmented, Counting, LazySampler, Numbers, Stream
from torchdata_ext import DataLoader


@pytest.fixture
def all_cheap(monkeypatch):
    internals.replace(monkeypatch, batch_is_cheap=lambda *_: True)


def depth_after_20_batches(dataset, **options):
    with DataLoader(dataset, **{"num_workers": 2, "seeding": "batch", **options}) as loader:
        list(itertools.islice(loader, 20))
        return loader.stats.prefetch_factor


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"persistent_workers": True}])
def test_cheap_batches_are_read_further_ahead_under_batch_seeding(options, all_cheap):
    assert depth_after_20_batches(Augmented(200), **options) == 8


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Augmented(200), {"seeding": "worker"}),
        (Augmented(200), {"prefetch_factor": 2}),
        (Augmented(200), {"sampler": LazySampler(200)}),
        (Augmented(200), {"in_order": False}),
        (Counting(200), {}),
        (Stream(200), {}),
    ],
)
def test_read_ahead_stays_torchs_where_more_would_show(dataset, options, all_cheap):
    assert depth_after_20_batches(dataset, **options) == 2


def test_slow_or_large_batches_are_not_read_further_ahead():
    assert depth_after_20_batches(Numbers(200, lambda _: time.sleep(0.003) or 0)) == 2
    assert depth_after_20_batches(Numbers(200, lambda _: torch.zeros(1 << 19))) == 2


@pytest.mark.parametrize("kind", [data.DataLoader, DataLoader])
@pytest.mark.parametrize("depth", [None, 8])
def test_a_change_in_mid_epoch_arrives_within_torchs_read_ahead(kind, depth, all_cheap, forked):
    flag, seen = multiprocessing.Value("b"), []
    for batch in kind(
        Numbers(100, lambda _: flag.value), None, num_workers=2, prefetch_factor=depth
    ):
        seen.append(batch)
        flag.value = len(seen) >= 40
    assert set(seen[:40]) == {0} and set(seen[40 + 2 * (depth or 2) :]) == {1}


@pytest.mark.parametrize("stop", [20, 57])
def test_deeper_read_ahead_changes_no_batch_and_resumes(stop, all_cheap):
    def make(workers):
        return DataLoader(Augmented(60), shuffle=True, num_workers=workers, seeding="batch", seed=1)

    loader, resumed = make(2), make(2)
    seen = list(itertools.islice(loader, stop))
    resumed.load_state_dict(loader.state_dict())
    assert_same(seen + list(resumed), list(make(0)))
