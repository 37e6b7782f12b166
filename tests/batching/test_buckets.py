import itertools
import random
import warnings

import numpy as np
import pytest
from torch.utils import data

from torchdata_ext import BucketBatchSampler, DataLoader, enable

LENGTHS = np.random.default_rng(0).lognormal(1.5, 0.6, 500)


@pytest.mark.parametrize("seed", range(100))
def test_each_sample_once_within_the_limits_on_every_rank(seed):
    rng = random.Random(seed)
    lengths = LENGTHS[: rng.choice([100, 237, 500])]
    lengths = rng.choice(
        [lengths, lengths.astype(int), lengths.astype(np.float32), [3] * len(lengths)]
    )
    options = rng.choice(
        [{"batch_size": 9}, {"max_batch_length": 70.3}, {"batch_size": 9, "max_batch_length": 60}]
    )
    options |= rng.choice([{}, {"num_buckets": 7}, {"boundaries": [2, 5.5, 999]}])
    options |= {"shuffle": rng.random() < 0.8, "sortagrad": rng.random() < 0.3, "seed": seed}
    ranks = rng.choice([1, 1, 2, 7])
    samplers = [
        BucketBatchSampler(lengths, num_replicas=ranks, rank=rank, **options)
        for rank in range(ranks)
    ]
    for _ in range(2):
        shares = [list(sampler) for sampler in samplers]
        assert {len(share) for share in shares} == {len(samplers[0])}
        batches = list(itertools.chain(*shares))
        assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
        for batch in batches:
            assert 1 <= len(batch) <= options.get("batch_size", np.inf)
            assert len(batch) * float(max(lengths[k] for k in batch)) <= options.get(
                "max_batch_length", np.inf
            )


@pytest.mark.parametrize("loader", [data.DataLoader, DataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_loop_gives_the_epochs_of_set_epoch(loader, workers):
    batches = loader(
        range(500), batch_sampler=BucketBatchSampler(LENGTHS, batch_size=50), num_workers=workers
    )
    epochs = [[batch.tolist() for batch in batches] for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    sampler = BucketBatchSampler(LENGTHS, batch_size=50)
    sampler.set_epoch(2)
    assert list(sampler) == list(sampler) == epochs[2]
    assert list(BucketBatchSampler(LENGTHS, batch_size=50, seed=1)) != epochs[0]


def test_sortagrad_sorts_only_the_first_epoch():
    sampler = BucketBatchSampler(LENGTHS, max_batch_length=80, sortagrad=True)
    assert list(itertools.chain(*sampler)) == np.argsort(LENGTHS).tolist()
    assert list(itertools.chain(*sampler)) != np.argsort(LENGTHS).tolist()


def test_drop_last_leaves_only_full_batches():
    assert {len(batch) for batch in BucketBatchSampler(LENGTHS, batch_size=16, drop_last=True)} == {
        16
    }


def test_fewer_lengths_than_samples_are_refused():
    sampler = BucketBatchSampler(LENGTHS, batch_size=8)
    for options in ({"batch_sampler": sampler}, {"sampler": sampler, "batch_size": None}):
        with pytest.raises(
            ValueError,
            match=r"500 samples, but the loader's dataset has 520, so the last 20.*subset",
        ):
            DataLoader(range(520), **options)
        with enable(), pytest.raises(ValueError, match="the last 20"):
            iter(data.DataLoader(range(520), **options))
    with warnings.catch_warnings(action="error"):
        DataLoader(
            range(500), batch_sampler=BucketBatchSampler(LENGTHS, batch_size=16, drop_last=True)
        )
        DataLoader(
            range(500),
            batch_sampler=BucketBatchSampler(LENGTHS, batch_size=8, num_replicas=4, rank=0),
        )
        DataLoader(data.Dataset(), batch_sampler=sampler)  # It has no length.


def test_no_samples():
    assert list(BucketBatchSampler([], batch_size=4)) == []


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1, float("nan")], {"batch_size": 2}, r"lengths\[1\] is nan"),
        ([1, 2, -3], {"batch_size": 2}, r"lengths\[2\] is -3"),
        ([1, 12, 15], {"max_batch_length": 10}, r"lengths\[1\] is 12.*at least 15"),
        ([[1]], {"batch_size": 2}, "one number for each"),
        ([1], {}, "batch_size, max_batch_length or both"),
        ([1], {"batch_size": 0}, "positive integer"),
        ([1], {"batch_size": 1, "boundaries": [3, 2]}, "rising"),
        ([1], {"batch_size": 1, "rank": 0}, "both num_replicas and rank"),
        ([1, 2], {"batch_size": 1, "rank": 0, "num_replicas": 3}, "too few"),
    ],
)
def test_refusals(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        list(BucketBatchSampler(lengths, **options))
