"""What packed rows promise, checked on the batches that come out."""

import collections
import itertools
import pickle
import random

import numpy as np
import pytest

from tests import internals
from tests.batching.test_mix import corpora, flat, shares
from tests.batching.test_plans import after_one_batch, assert_refused, resumed, states
from tests.batching.test_resuming import steps_of
from torchdata_ext import BucketBatchSampler, Mix, PadCollate


def packed(lengths, budget, **options):
    return BucketBatchSampler(lengths, max_batch_length=budget, pack=True, **options)


def mates(rows):
    return {pair for row in rows for pair in itertools.combinations(sorted(row), 2)}


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("way", ["windows", "template", "copies of the template"])
def test_every_promise_on_every_rank(monkeypatch, seed, mixed, way):
    if way != "windows":
        internals.replace(monkeypatch, packing_attempts=0)
    if way.startswith("copies"):
        internals.replace(monkeypatch, packing_template_samples=70, packing_template_rows=2)
    rng = random.Random(seed)
    lengths, groups = corpora(*rng.choice([(300, 40, 3), (20,) * 17, (1, 700)]), seed=seed)
    lengths = rng.choice([lengths, lengths.round(1), lengths.astype(int)])
    cost = rng.choice([None, lambda d: d + d * d / 90, lambda d: 41 - d / 2])
    costs = lengths if cost is None else cost(lengths)
    options = {"cost": cost, "batch_size": rng.choice([None, 7]), "seed": seed}
    if mixed:
        options["mix"] = Mix(groups, exponent=0.5, epoch_size=rng.choice([None, 700, 4000]))
    ranks, budget = rng.choice([1, 2, 3]), rng.choice([90, 200])
    job = [packed(lengths, budget, num_replicas=ranks, rank=k, **options) for k in range(ranks)]
    alone = packed(lengths, budget, **options)
    for _ in range(3):
        each = list(map(list, job))
        assert set(map(len, each)) == set(map(len, job)) == {-(-len(alone) // ranks)}
        rows = steps_of(map(iter, each))
        assert all(rows) and max(costs[row].sum() for row in rows) <= budget
        assert max(map(len, rows)) <= min(options["batch_size"] or 999, *alone.batch_sizes)
        assert sorted(flat(rows)) == sorted(flat(alone))
        assert mixed or sorted(flat(rows)) == list(range(len(lengths)))


RANDOM = np.random.default_rng(0)
KINDS = {
    "tokens": (RANDOM.lognormal(6, 1, 6000).clip(1, 2048).astype(int), 2048),
    "a narrow range": (RANDOM.integers(200, 400, 6000), 1024),
    "short rows": (RANDOM.uniform(1, 20, 6000), 30),
    "long rows": (RANDOM.uniform(1, 20, 6000), 200),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mix", [None, Mix([0] * 5500 + [1] * 500, weights=[3, 1])])
def test_rows_are_full_and_new_in_each_epoch(kind, mix):
    lengths, budget = KINDS[kind]
    sampler = packed(lengths, budget, mix=mix)
    first, second = list(sampler), list(sampler)
    full = lengths[flat(second)].sum() / (len(second) * budget)
    assert full > 0.97 and sampler.padding == pytest.approx(1 - full, abs=1e-4)
    assert len(mates(first) & mates(second)) < 0.03 * len(mates(first))
    assert f"packed in {len(first):,} rows, {full:.1%} full" in repr(sampler)


@pytest.mark.parametrize("mix", [None, Mix([0] * 5500 + [1] * 500, weights=[3, 1])])
@pytest.mark.parametrize(("budget", "least"), [(40, 0.93), (50, 0.97)])
def test_rows_of_two_or_three_samples_keep_the_short_ones_for_their_gaps(budget, least, mix):
    """No packing of these lengths fills rows of 40 to 98%."""
    rng = np.random.default_rng(0)
    lengths = np.append(rng.normal(14.3, 1.3, 4800).clip(10, 17.2), rng.uniform(1.5, 12, 1200))
    rng.shuffle(lengths)
    sampler = packed(lengths, budget, mix=mix)
    first, second = list(sampler), list(sampler)
    assert 1 - sampler.padding > least and len(first) == len(second) == len(sampler)
    assert max(lengths[row].sum() for row in first + second) <= budget
    assert mix or sorted(flat(first)) == list(range(6000))
    assert len(mates(first) & mates(second)) < 0.1 * len(mates(first))


def test_a_small_mix_has_full_rows():
    lengths = KINDS["tokens"][0][:300]
    assert packed(lengths, 2048, mix=Mix(np.arange(300) % 10 // 7, exponent=0)).padding < 0.03


def test_a_mix_has_its_shares_throughout_the_epoch_and_goes_on_in_the_next():
    lengths, groups = corpora(6000, 600, 60)
    sampler = packed(lengths, 100, mix=Mix(groups, weights=[2, 1, 1]))
    drawn = flat(sampler)
    for part in np.array_split(drawn, 2):
        assert shares(lengths, groups, part) == pytest.approx([0.5, 0.25, 0.25], abs=0.03)
    counts = collections.Counter(drawn[groups[drawn] == 0].tolist())
    assert set(counts.values()) == {1} and len(counts) < 6000
    assert len({*drawn, *flat(sampler), *flat(sampler)}) == len(lengths)


@pytest.mark.parametrize("seed", range(16))
def test_an_epoch_resumes_on_other_world_sizes(seed):
    rng = random.Random(seed)
    lengths, groups = corpora(500, 90, seed=seed)
    options = {"mix": Mix(groups, exponent=0) if seed % 2 else None, "even": seed % 4 < 3}

    def job(ranks, seed):
        shared = {"seed": seed, "num_replicas": ranks, **options}
        return [packed(lengths, 80, rank=rank, **shared) for rank in range(ranks)]

    samplers = job(2, seed)
    passes, seen = list(map(iter, samplers)), []
    for ranks in (rng.choice([1, 2, 3]), rng.choice([1, 3])):
        seen += steps_of(passes, 3)
        saved, samplers = states(samplers[0], passes[0]), job(ranks, 99)
        passes = [resumed(sampler, saved) for sampler in samplers]
    rests = list(map(list, passes))
    assert np.ptp(list(map(len, rests))) <= (0 if options["even"] else 1)
    rows = seen + steps_of(map(iter, rests))
    assert sorted(flat(rows)) == sorted(flat(job(1, seed)[0]))
    assert max(lengths[row].sum() for row in rows) <= 80


@pytest.mark.parametrize(
    ("lengths", "budget", "sizes"),
    [
        ([], 5, []),
        ([0, 0, 0], 5, [3]),
        ([0.1], 0.1, [1]),
        ([4] * 2000, 8, [2] * 1000),
        ([1] * 5000, 1e9, [5000]),
    ],
)
def test_edge_cases(lengths, budget, sizes):
    sampler = packed(lengths, budget)
    assert list(map(len, sampler)) == sizes and "packed" in repr(sampler)


def test_unshuffled_rows_stay_and_the_fullest_may_come_first():
    lengths = KINDS["short rows"][0][:500]
    fixed = packed(lengths, 30, shuffle=False)
    assert list(fixed) == list(fixed) == list(pickle.loads(pickle.dumps(fixed)))
    sums = [lengths[row].sum() for row in packed(lengths, 30, largest_first=True)]
    assert sums[0] == pytest.approx(max(sums))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch_length": None, "batch_size": 2}, "needs max_batch_length"),
        ({"max_batch_length": 2}, r"lengths\[2\] is 3, over"),
        ({"lengths": [[1, 2]]}, "one length for each sample"),
        ({"drop_last": True, "num_buckets": 2}, "Leave out num_buckets and drop_last"),
        ({"boundaries": np.arange(1, 3)}, "Leave out boundaries"),
        ({"sortagrad": True}, "Leave out sortagrad"),
        ({"mix": Mix([0, 1, 1], together=2)}, "Leave out one of the two"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        BucketBatchSampler(**{"lengths": [1, 2, 3], "max_batch_length": 4, "pack": True} | options)


def test_packed_and_padded_batches_dont_mix():
    rows, buckets = packed([1, 2, 3], 4), BucketBatchSampler([1, 2, 3], max_batch_length=4)
    assert_refused(rows, after_one_batch(buckets), "pack was False and is now True")
    assert_refused(buckets, after_one_batch(rows), "pack was True and is now False")
    with pytest.raises(ValueError, match=r"PackCollate\(length"):
        PadCollate(buckets=rows)
