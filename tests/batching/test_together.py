"""Batches of P groups with K samples each."""

import collections
import itertools
import random

import numpy as np
import pytest

from tests.batching.test_mix import corpora, flat
from tests.batching.test_plans import after_one_batch, assert_refused, resumed, states
from tests.batching.test_resuming import steps_of
from torchdata_ext import BucketBatchSampler, Mix, PadCollate


def sampler_of(groups, p, k, mix=(), **options):
    mix = Mix(groups, together=k, **dict(mix))
    return BucketBatchSampler(np.ones(len(groups)), batch_size=p * k, mix=mix, **options)


def assert_p_by_k(batches, groups, p, k):
    sizes = np.bincount(groups)
    for batch in batches:
        sets = np.reshape(batch, (p, k))
        assert (groups[sets] == groups[sets[:, :1]]).all() and len(set(groups[batch])) == p
        assert all(len(set(one)) == min(k, sizes[groups[one[0]]]) for one in sets.tolist())


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_every_batch_on_every_rank_has_p_groups_of_k_also_after_resuming(seed, ranks):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 3, 8, 21, 200]) for _ in range(rng.choice([6, 30]))] + [150]
    lengths, groups = corpora(*sizes, seed=seed)
    p, k = rng.choice([(1, 4), (3, 1), (3, 2), (3, 4), (7, 1), (7, 4)])
    mix = Mix(groups, together=k, exponent=rng.choice([0, 0.5, 1]))

    def job(ranks, seed):
        options = {"batch_size": p * k, "mix": mix, "seed": seed, "num_replicas": ranks}
        return [BucketBatchSampler(lengths, rank=rank, **options) for rank in range(ranks)]

    samplers, (alone,) = job(ranks, seed), job(1, seed)

    def check(batches, spare):
        assert_p_by_k(batches, groups, p, k)
        assert collections.Counter(flat(batches)) >= collections.Counter(flat(alone))
        assert 0 <= len(batches) - len(alone) <= spare

    each = list(map(list, samplers))
    assert set(map(len, each)) == set(map(len, samplers)) == {-(-len(alone) // ranks)}
    check(steps_of(map(iter, each)), ranks - 1)
    passes = list(map(iter, samplers))
    seen = steps_of(passes, 1)
    saved = states(samplers[0], passes[0])
    assert [list(resumed(one, saved)) for one in job(ranks, 99)] == list(map(list, passes))
    rests = [list(resumed(one, saved)) for one in job(3, 99)]
    assert len(set(map(len, rests))) == 1
    check(seen + steps_of(map(iter, rests)), ranks + 1)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_ranks_have_different_groups_in_a_step(ranks):
    _, groups = corpora(*range(10, 50))
    job = [sampler_of(groups, 4, 3, num_replicas=ranks, rank=rank) for rank in range(ranks)]
    for step in zip(*job, strict=True):
        assert len(set(groups[flat(step)])) == 4 * ranks


def test_each_sample_comes_once_where_the_numbers_divide_and_mates_change():
    groups = np.arange(1200) % 30
    sampler = sampler_of(groups, 5, 4)
    epochs = [list(sampler) for _ in range(3)]
    assert all(sorted(flat(epoch)) == list(range(1200)) for epoch in epochs)
    sets = [set(map(frozenset, flat(epoch).reshape(-1, 4).tolist())) for epoch in epochs]
    assert len(sets[0] & sets[1]) < 3
    met = {
        pair
        for batch in itertools.chain(*epochs)
        for pair in itertools.combinations(sorted(set(groups[batch])), 2)
    }
    assert len(met) > 0.95 * 30 * 29 / 2
    assert "60 batches of 5 groups × 4 samples" in repr(sampler)


def test_short_epochs_keep_the_weights_and_go_through_every_sample():
    _, groups = corpora(50, 7, 30, 30, 9)
    sampler = sampler_of(groups, 2, 3, {"weights": [4, 2, 1, 1, 0], "epoch_size": 18})
    drawn = flat(itertools.chain(*[sampler] * 64))
    assert len(sampler) == 3 and set(drawn) == set(np.flatnonzero(groups < 4))
    assert np.bincount(groups[drawn]) / len(drawn) == pytest.approx([0.5, 0.25, 0.125, 0.125], 0.03)


def test_a_group_that_is_too_large_by_default_is_in_every_batch():
    _, groups = corpora(900, 60, 20, 20)
    drawn = flat(sampler_of(groups, 2, 2))
    assert np.bincount(groups[drawn]).tolist() == pytest.approx([500, 300, 100, 100], abs=2)


def test_unshuffled_batches_stay_uneven_ranks_repeat_nothing_and_the_shape_can_be_fixed():
    groups = np.arange(84) % 7
    fixed = sampler_of(groups, 3, 4, shuffle=False)
    assert list(fixed) == list(fixed)
    job = [sampler_of(groups, 3, 4, even=False, num_replicas=2, rank=rank) for rank in range(2)]
    assert sorted(flat(steps_of(job))) == list(range(84))
    assert PadCollate(buckets=fixed, scale=5)([{"x": np.ones(4)}] * 12)["x"].shape == (12, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 5}, "multiple of 2"),
        ({"batch_size": None, "max_batch_length": 9}, "multiple of 2"),
        ({"batch_size": 8}, "needs 4 different groups.*only 3"),
        ({"max_batch_length": 9}, "Leave out max_batch_length"),
        ({"num_buckets": 2, "sortagrad": True}, "Leave out num_buckets and sortagrad"),
        ({"mix": Mix(list("abc" * 4), weights=[1, 8, 1], together=2)}, "group 'b' 80.0%"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        BucketBatchSampler(
            [1] * 12, **{"batch_size": 4, "mix": Mix(list("abc" * 4), together=2)} | options
        )


def test_together_is_a_count_and_part_of_the_state():
    with pytest.raises(ValueError, match="together must be a positive integer"):
        Mix([0, 1], together=0)
    groups = np.arange(48) % 6
    saved = after_one_batch(sampler_of(groups, 2, 4))
    assert_refused(sampler_of(groups, 4, 2), saved, "together was 4 and is now 2")
    assert_refused(sampler_of(groups[::-1], 2, 4), saved, "mix's groups differ")
