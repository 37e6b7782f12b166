"""Buckets on two lengths, budgets by cost, and ranks that needn't be even."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch

from tests.helpers import SHARED, needs_shared
from tests.loader.datasets import Numbers
from torchdata_ext import BucketBatchSampler, DataLoader, PadCollate, plot


def with_tokens(seconds, seed=0):
    rates = np.random.default_rng(seed).lognormal(np.log(4), 0.2, len(seconds))
    return np.stack([seconds, np.ceil(seconds * rates)], axis=1)


PAIRS = with_tokens(np.random.default_rng(0).lognormal(1.5, 0.6, 600).clip(0.2, 25))


def paddings(pairs, batches):
    return 1 - pairs.sum(axis=0) / sum(len(batch) * pairs[batch].max(axis=0) for batch in batches)


def attention(lengths):
    return lengths + lengths * lengths / 30


@pytest.mark.parametrize("seed", range(40))
def test_two_lengths_give_each_sample_once_within_both_budgets(seed):
    rng = random.Random(seed)
    pairs = rng.choice(
        [
            PAIRS,
            PAIRS.astype(int),
            PAIRS.astype(np.float32),
            PAIRS * [1, 0],
            PAIRS[:90, ::-1] / [4, 1],
        ]
    )
    budget = rng.choice([(80, 300), (200, 190.5), [None, 400], 90, np.array([80, 300]), None])
    options = {"batch_size": 11} if budget is None or rng.random() < 0.3 else {}
    options |= rng.choice(
        [
            {},
            {},
            {"num_buckets": 1},
            {"num_buckets": 40},
            {"boundaries": [3, 7]},
            {"boundaries": [(9, 9), (4, 20)]},
        ]
    )
    options |= {name: rng.random() < 0.5 for name in ("shuffle", "largest_first")} | {
        "max_batch_length": budget
    }
    ranks = rng.choice([1, 1, 3])
    samplers = [
        BucketBatchSampler(pairs, num_replicas=ranks, rank=rank, **options) for rank in range(ranks)
    ]
    assert len(samplers[0].boundaries) <= options.get("num_buckets", 1000)
    bounds = [one or np.inf for one in (budget if np.ndim(budget) else (budget, None))]
    for _ in range(2):
        shares = [list(sampler) for sampler in samplers]
        assert {len(share) for share in shares} == {len(samplers[0])}
        batches = list(itertools.chain(*shares))
        assert sorted(itertools.chain(*batches)) == list(range(len(pairs)))
        for batch in batches:
            assert len(batch) <= options.get("batch_size", np.inf)
            assert (len(batch) * pairs[batch].max(axis=0).astype(float) <= bounds).all()


def assert_half_the_padding(pairs):
    one, two = (
        BucketBatchSampler(lengths, max_batch_length=200) for lengths in (pairs[:, 0], pairs)
    )
    assert paddings(pairs, two).sum() <= paddings(pairs, one).sum() / 2
    assert len(two) < 1.2 * len(one)  # Little padding would be no feat with small batches.


@pytest.mark.parametrize("count", [5000, 30_000])
def test_two_lengths_pad_half_as_much_as_one(count):
    rng = np.random.default_rng(0)
    assert_half_the_padding(with_tokens(rng.uniform(1, 20, count)))
    assert_half_the_padding(with_tokens(rng.lognormal(2, 0.6, count).clip(0.3, 35)))


@needs_shared
def test_two_lengths_pad_half_as_much_on_librispeech():
    seconds = np.concatenate(
        [np.loadtxt(path) for path in sorted((SHARED / "speech/durations").iterdir())]
    )
    assert_half_the_padding(with_tokens(seconds))


def test_two_lengths_are_reported_and_their_edges_can_be_given_back():
    sampler = BucketBatchSampler(PAIRS, max_batch_length=(80, 300))
    again = BucketBatchSampler(PAIRS, max_batch_length=(80, 300), boundaries=sampler.boundaries)
    assert list(again) == list(sampler)
    assert sampler.padding == pytest.approx(tuple(paddings(PAIRS, sampler)))
    assert "{:.1%} and {:.1%} padding".format(*sampler.padding) in repr(sampler)
    assert "{:g} × {:g}".format(*sampler.boundaries[0]) in repr(sampler)
    assert list(BucketBatchSampler(np.zeros((0, 2)), batch_size=2)) == []


def test_a_plot_shows_the_first_of_two_lengths():
    pytest.importorskip("matplotlib")
    picture = plot(BucketBatchSampler(PAIRS, batch_size=8, boundaries=[5]))
    edges = [segment[0, 0] for segment in picture.figure.axes[0].collections[0].get_segments()]
    assert edges == [5, PAIRS[:, 0].max()]


@pytest.mark.parametrize(
    "scale", [{"audio": 10, "tokens": 1}, {"tokens": (0, 1), "audio": (10, 0)}]
)
def test_fixed_shapes_on_two_lengths(scale):
    dataset = Numbers(
        600,
        lambda k: {"audio": torch.ones(int(PAIRS[k, 0] * 10)), "tokens": np.ones(int(PAIRS[k, 1]))},
    )
    buckets = BucketBatchSampler(PAIRS, max_batch_length=(80, 300), num_buckets=12)
    with warnings.catch_warnings(action="error"):
        batches = list(
            DataLoader(
                dataset, batch_sampler=buckets, collate_fn=PadCollate(buckets=buckets, scale=scale)
            )
        )
    assert sum(batch["tokens"].sum() for batch in batches) == PAIRS[:, 1].sum()
    for batch in batches:
        (seconds, tokens), rows = (
            buckets.boundaries[batch["bucket"]],
            buckets.batch_sizes[batch["bucket"]],
        )
        assert batch["tokens"].shape == (rows, tokens) and len(batch["audio"]) == rows
        assert batch["audio"].shape[1] == pytest.approx(seconds * 10, abs=1)


def test_a_sample_too_long_in_one_of_two_lengths_is_not_cut():
    buckets = BucketBatchSampler([(2, 8), (4, 8)], batch_size=2, boundaries=[2])
    with pytest.warns(UserWarning, match="longer than its bucket"):
        batch = PadCollate(buckets=buckets, scale={"a": 1, "b": 1})(
            [{"a": np.ones(2), "b": np.ones(9)}]
        )
    assert (batch["a"].shape, batch["b"].shape, batch["b"].sum()) == ((2, 2), (2, 10), 9) and batch[
        "bucket"
    ] > 1
    with pytest.raises(ValueError, match="which field follows which"):
        PadCollate(buckets=buckets, scale=16_000)


@pytest.mark.parametrize(
    "cost", [attention, np.ceil, lambda d: 20 - np.abs(d - 5).clip(0, 19), lambda d: d * 0 + 7]
)
@pytest.mark.parametrize(
    "options", [{}, {"num_buckets": 3}, {"boundaries": [0.01, 4, 8]}, {"largest_first": True}]
)
def test_the_budget_bounds_count_times_the_greatest_cost(cost, options):
    seconds = PAIRS[:, 0]
    batches = list(BucketBatchSampler(seconds, max_batch_length=100, cost=cost, **options))
    assert sorted(itertools.chain(*batches)) == list(range(600))
    costs = [len(batch) * cost(seconds[batch]).max() for batch in batches]
    assert 90 < max(costs) <= 100
    assert costs[0] == max(costs) or "largest_first" not in options


def test_a_cost_sets_batch_sizes_and_leaves_edges_in_the_unit_of_the_lengths():
    def in_place(lengths):
        lengths *= lengths
        return lengths

    lengths = np.array([20] * 30 + [200] * 3, np.uint8)  # Neither square fits that type.
    sampler = BucketBatchSampler(lengths, max_batch_length=80_000, cost=in_place, boundaries=[100])
    assert (sampler.boundaries, sampler.batch_sizes, lengths[0]) == ([100, 200], [8, 2], 20)


@pytest.mark.parametrize(
    ("cost", "budget"), [(lambda pair: pair.prod(axis=1), 9000), (attention, (150, 2000))]
)
def test_a_cost_of_two_lengths(cost, budget):
    for batch in BucketBatchSampler(PAIRS, max_batch_length=budget, cost=cost):
        assert np.all(len(batch) * cost(PAIRS[batch].max(axis=0, keepdims=True)) <= budget)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([[1, 2], [3, np.nan]], {"batch_size": 2}, r"lengths\[1\] is .*nan"),
        ([[1, 2, 3], [4, 5, 6]], {"batch_size": 2}, "np.stack"),
        (
            [[1, 2], [3, 40]],
            {"max_batch_length": (10, 30)},
            r"lengths\[1\].*Raise 30 to at least 40",
        ),
        ([1, 2], {"max_batch_length": (10, 30)}, "a pair for lengths of shape"),
        ([[1, 2]], {"max_batch_length": (10, 0)}, "positive number"),
        ([1, 2], {"batch_size": 2, "boundaries": [(1, 2)]}, "list of numbers"),
        (
            [1, 30],
            {"max_batch_length": 50, "cost": attention},
            r"lengths\[1\] is 30, which costs 60",
        ),
        ([1, 2], {"batch_size": 2, "cost": attention}, "give that too"),
        ([1, 2], {"max_batch_length": 9, "cost": 30}, "must be a function"),
        ([1, 2], {"max_batch_length": 9, "cost": np.sum}, "a number for each sample"),
        ([1, 2], {"max_batch_length": 9, "cost": lambda d: d - 2}, "gives -1.0 for the length 1"),
        ([[1, 2]], {"max_batch_length": (9, 9), "cost": lambda d: d[:, 0]}, "one number too"),
    ],
)
def test_refusals(lengths, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BucketBatchSampler(lengths, **options)


@pytest.mark.parametrize(("count", "ranks"), [(600, 1), (600, 4), (600, 7), (2, 5)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_uneven_ranks_take_turns_at_the_batches_of_a_single_rank(count, ranks, shuffle):
    options = {"lengths": PAIRS[:count, 0], "max_batch_length": 90, "shuffle": shuffle}
    alone = list(BucketBatchSampler(**options))
    for rank in range(ranks):
        sampler = BucketBatchSampler(**options, even=False, num_replicas=ranks, rank=rank)
        loader = DataLoader(range(count), batch_sampler=sampler)
        assert [batch.tolist() for batch in loader] == alone[rank::ranks] and len(loader) == len(
            alone[rank::ranks]
        )
