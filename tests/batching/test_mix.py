"""What a mix promises, checked on the batches that come out."""

import collections
import itertools
import pickle
import pickletools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from tests import internals
from tests.speech.corpus import corpus
from torchdata_ext import BucketBatchSampler, Mix, SeqbinAudioDataset


def corpora(*sizes, seed=0):
    """Lengths and labels, in no order, of groups whose lengths differ."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return rng.lognormal(1.2 + 0.3 * (groups % 3), 0.6).clip(0.3, 40), groups


def flat(batches):
    return np.array(list(itertools.chain(*batches)), int)


def shares(lengths, groups, drawn):
    return np.bincount(groups[drawn], lengths[drawn], groups.max() + 1) / lengths[drawn].sum()


def assert_in_turns(drawn, lengths, groups, boundaries):
    """No sample comes again while another of its group and bucket has come less often."""
    pairs = np.reshape(boundaries, (len(boundaries), -1))
    buckets = (np.reshape(lengths, (len(lengths), 1, -1)) <= pairs).all(axis=2).argmax(axis=1)
    cells = np.unique(groups * len(pairs) + buckets, return_inverse=True)[1]
    for cell, size in enumerate(np.bincount(cells)):
        own = drawn[cells[drawn] == cell].tolist()
        for start in range(0, len(own), size):
            assert len(set(own[start : start + size])) == len(own[start : start + size])


@pytest.mark.parametrize("seed", range(80))
def test_every_promise_on_every_rank(seed):
    rng = random.Random(seed)
    lengths, groups = corpora(*rng.choice([(300, 40, 3), (20,) * 17, (1, 400)]), seed=seed)
    weights = [rng.choice([0.02, 1, 1, 7]) for _ in range(groups.max() + 1)]
    mix = Mix(
        groups,
        epoch_size=rng.choice([None, 600, 4000]),
        **rng.choice([{"weights": weights}, {"exponent": 0.4}]),
    )
    options = rng.choice(
        [{"batch_size": 9}, {"max_batch_length": 90.3}, {"batch_size": 9, "max_batch_length": 80}]
    )
    options |= rng.choice(
        [{}, {"num_buckets": 1}, {"num_buckets": 12}, {"boundaries": [0.01, 2, 5.5, 999]}]
    )
    options |= {name: rng.random() < 0.3 for name in ("sortagrad", "largest_first", "drop_last")}
    options["shuffle"] = rng.random() < 0.9
    given = (
        lengths if rng.random() < 0.7 else np.stack([lengths, np.arange(len(lengths)) % 50], axis=1)
    )
    ranks, first = rng.choice([1, 1, 2, 5]), rng.choice([0, 0, 10_000, 2**31 - 3])
    samplers = [
        BucketBatchSampler(given, mix=mix, seed=seed, num_replicas=ranks, rank=rank, **options)
        for rank in range(ranks)
    ]
    batches = []
    for epoch in range(first, first + 7):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        own = [list(sampler) for sampler in samplers]
        assert {len(one) for one in own} == {len(samplers[0])}
        batches += itertools.chain(*zip(*own, strict=True))
    for batch in batches:
        assert 1 <= len(batch) <= options.get("batch_size", np.inf)
        assert len(batch) * lengths[batch].max() <= options.get("max_batch_length", np.inf)
    if first == 0:
        assert_in_turns(flat(batches), given, groups, samplers[0].boundaries)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("buckets", [None, 1, 100])
@pytest.mark.parametrize("seed", range(3))
def test_shares_are_within_a_hundredth_of_the_weights(seed, buckets, drop_last):
    lengths, groups = corpora(30_000, 6000, 500, 12, 3000, seed=seed)
    weights = np.array([50, 30, 19.7, 0.15, 0.15]) / 100
    options = {
        "max_batch_length": 200,
        "num_buckets": buckets,
        "seed": seed,
        "drop_last": drop_last,
    }
    sampler = BucketBatchSampler(lengths, mix=Mix(groups, weights=weights), **options)
    epochs = [flat(sampler) for _ in range(10)]
    for drawn in epochs:
        np.testing.assert_allclose(shares(lengths, groups, drawn)[:3], weights[:3], rtol=0.01)
        assert lengths[drawn].sum() == pytest.approx(lengths.sum(), rel=0.01)
    # With drop_last, each bucket rounds on its own, which shows in the few hundred draws of the
    # last two groups.
    errors = shares(lengths, groups, np.concatenate(epochs)) / weights - 1
    assert np.all(np.abs(errors) < [0.01] * 3 + [0.04 if drop_last else 0.01] * 2)


def test_exponent_and_epoch_size():
    lengths, groups = corpora(20_000, 2000)
    drawn = flat(
        BucketBatchSampler(lengths, batch_size=20, mix=Mix(groups, exponent=0.5, epoch_size=30_000))
    )
    roots = np.sqrt(np.bincount(groups, lengths))
    np.testing.assert_allclose(shares(lengths, groups, drawn), roots / roots.sum(), rtol=0.01)
    assert lengths[drawn].sum() == pytest.approx(30_000, rel=0.01)


def test_groups_that_are_alike_dont_all_round_the_same_way():
    lengths = np.tile(np.linspace(1, 20, 50), 400)
    mix = Mix(np.arange(len(lengths)) // 50, epoch_size=lengths.sum() / 25)
    sampler = BucketBatchSampler(lengths, max_batch_length=100, mix=mix, num_buckets=17)
    np.testing.assert_allclose(
        [lengths[flat(sampler)].sum() for _ in range(8)], lengths.sum() / 25, rtol=0.03
    )


def test_the_natural_mix_gives_each_sample_once():
    lengths, groups = corpora(700, 90, 1)
    sampler = BucketBatchSampler(lengths, max_batch_length=100, mix=Mix(groups))
    epochs = [flat(sampler).tolist() for _ in range(3)]
    assert epochs[0] != epochs[1] and all(sorted(epoch) == list(range(791)) for epoch in epochs)


def test_a_rare_length_in_a_light_group_comes_at_its_rate():
    lengths, groups = np.array([2.0] * 400 + [3.0] * 50 + [30.0]), np.array([0] * 400 + [1] * 51)
    sampler = BucketBatchSampler(lengths, max_batch_length=60, mix=Mix(groups, weights=[971, 9]))
    counts = np.bincount(np.concatenate([flat(sampler) for _ in range(64)]), minlength=451)
    assert set(counts[400:]) <= {3, 4}  # The group has 0.05 passes an epoch.


def test_drop_last_gives_full_batches_and_starves_no_rare_length():
    lengths, groups = (
        np.array([2.0] * 400 + [3.0] * 50 + [10.0] * 2),
        np.array([0] * 400 + [1] * 52),
    )
    mix = Mix(groups, weights=[9, 1])
    sampler = BucketBatchSampler(
        lengths, max_batch_length=60, boundaries=[1, 2, 3], drop_last=True, mix=mix
    )
    epochs = [list(sampler) for _ in range(32)]
    assert set(map(len, epochs)) == {len(sampler)} == {16}
    assert {len(batch) * lengths[batch].max() for epoch in epochs for batch in epoch} == {60}
    counts = np.bincount(flat(itertools.chain(*epochs)))
    assert counts[450:] == pytest.approx([counts[400:450].mean()] * 2, abs=3)


@pytest.mark.parametrize("ranks", [1, 4])
def test_groups_are_spread_through_the_epoch(ranks):
    lengths, groups = corpora(20_000, 2000, 2000)
    lengths[groups == 2] = 0.1  # This group has a bucket to itself.
    mix = Mix(groups, weights=[70, 18, 12])
    batches = list(
        BucketBatchSampler(lengths, max_batch_length=60, mix=mix, num_replicas=ranks, rank=0)
    )
    parts = [flat(batches[len(batches) * k // 4 : len(batches) * (k + 1) // 4]) for k in range(4)]
    for part in parts:
        np.testing.assert_allclose(
            shares(lengths, groups, part), [0.7, 0.18, 0.12], rtol=0.1, atol=0.006
        )


def test_with_equal_lengths_it_balances_classes_in_every_batch():
    classes = np.repeat([0, 1, 2, 3], [900, 80, 15, 8])
    sampler = BucketBatchSampler(
        np.ones(1003), batch_size=32, drop_last=True, mix=Mix(classes, exponent=0)
    )
    batches = list(sampler) + list(sampler)
    assert len(batches) == 62 and {len(batch) for batch in batches} == {32}
    assert all(set(np.bincount(classes[batch], minlength=4)) <= {7, 8, 9} for batch in batches)
    assert_in_turns(flat(batches), np.ones(1003), classes, [1])


def test_seeds_and_cycles_give_other_batches():
    lengths, groups = corpora(4000, 400)

    def make(seed):
        return BucketBatchSampler(lengths, batch_size=8, seed=seed, mix=Mix(groups, weights=[1, 1]))

    assert list(make(0)) == list(make(0))
    first, second = ({index for index in flat(make(seed)) if groups[index] == 0} for seed in (0, 1))
    assert len(first & second) / len(first) == pytest.approx(len(first) / 4000, abs=0.1)
    sampler = make(0)
    first, second = (
        {pair for one in sampler for pair in itertools.combinations(sorted(one), 2)}
        for _ in range(2)
    )
    assert len(first & second) / len(first) < 0.25


def test_threads_make_no_difference(monkeypatch):
    lengths, groups = corpora(9000, 900, 9)
    alone = list(BucketBatchSampler(lengths, batch_size=8, mix=Mix(groups, exponent=0.5)))
    internals.replace(monkeypatch, mix_threads_from=1)
    runs = internals.spy(monkeypatch, "mix_on_threads")
    assert (
        list(BucketBatchSampler(lengths, batch_size=8, mix=Mix(groups, exponent=0.5))) == alone
        and len(runs) == 2
    )


def test_sortagrad_and_largest_first():
    lengths, groups = corpora(900, 60)
    mix = Mix(groups, weights=[1, 1])
    sampler = BucketBatchSampler(lengths, batch_size=8, mix=mix, sortagrad=True)
    first, second = (
        np.diff(np.searchsorted(sampler.boundaries, lengths[flat(sampler)])).min() for _ in range(2)
    )
    assert first == 0 > second
    sampler = BucketBatchSampler(
        lengths, batch_size=8, mix=mix, largest_first=True, boundaries=[3, 6]
    )
    for batch in (next(iter(sampler)) for _ in range(5)):
        assert len(batch) == 8 and lengths[batch].min() > 6


def drawn_from(mix, count):
    return collections.Counter(
        flat(BucketBatchSampler(np.ones(count), batch_size=4, mix=mix)).tolist()
    )


@pytest.mark.parametrize(
    ("groups", "weights"),
    [
        (["fr", "en", "fr", "de"], {"en": 1, "fr": 2, "de": 0}),
        (["fr", "en", "fr", "de"], [0, 1, 2]),
        (np.array(["fr", "en", "fr", "de"]), {"en": 1, "fr": 2, "de": 0}),
        (np.array([b"fra", b"en", b"fra", b"de"]), {"en": 1, "fra": 2, "de": 0}),
        (np.array([b"fr", b"en", b"fr", b"de"], object), {b"en": 1, "fr": 2, "de": 0}),
        (np.array([[7], [-1], [7], [2**40]], ">i8"), {-1: np.float32(1), np.int64(7): 2, 2**40: 0}),
        (np.array([2.0, 9, 1, 9, 2, 9, 0, 9])[::2], np.array([0, 1, 2])),
        (torch.tensor([2, 1, 2, 0]), torch.tensor([0, 0.5, 1])),
        (list(torch.tensor([2, 1, 2, 0])), list(torch.tensor([0, 1, 2]))),
        ([("a", 1), 5, ("a", 1), "b"], {("a", 1): 2e300, 5: 1e300, "b": 0}),
    ],
)
def test_labels_and_weights_as_people_have_them(groups, weights):
    assert drawn_from(Mix(groups, weights=weights, epoch_size=12), 4) == {0: 4, 1: 4, 2: 4}


def test_a_pandas_series_goes_by_label():
    column = pytest.importorskip("pandas").Series(["b", "b", "b", "a"])
    assert drawn_from(Mix(column, weights=column.value_counts()), 4) == dict.fromkeys(range(4), 1)
    with pytest.raises(ValueError, match=r"groups\[3\] is <NA>"):
        Mix(column.astype("string").where(column == "b"))


def test_the_parts_of_a_sum_are_its_groups():
    a, b, c, empty = (TensorDataset(torch.zeros(count)) for count in (1, 2, 1, 0))
    for total in (a + b + c, a + (b + c), ConcatDataset([a, b, c])):
        assert drawn_from(Mix(total, weights=[1, 2, 3], epoch_size=6), 4) == {
            0: 1,
            1: 1,
            2: 1,
            3: 3,
        }
    assert drawn_from(Mix(Subset(a + b + c, [3, 0]), weights=[1, 0, 3], epoch_size=4), 2) == {
        0: 3,
        1: 1,
    }
    assert drawn_from(Mix(a + empty + b, exponent=0, epoch_size=4), 3) == {0: 2, 1: 1, 2: 1}
    with pytest.raises(ValueError, match="Group 1 has the weight 2 but no samples"):
        Mix(a + empty, weights=[1, 2])


def test_printing_shows_hours_shares_and_passes():
    mix = Mix(["en"] * 900 + ["<b>\x1b"] * 100, weights={"en": 3, "<b>\x1b": 1})
    sampler = BucketBatchSampler([36.0] * 1000, batch_size=10, mix=mix)
    rows = [line.split() for line in repr(sampler).splitlines()]
    assert ["en", "900", "9", "75.0%", "0.833"] in rows and [
        "<b>\\x1b",
        "100",
        "1",
        "25.0%",
        "2.5",
    ] in rows
    assert ["36", "1,000", "10", "100"] in rows and "<b>" not in sampler._repr_html_()
    assert ["en", "900", "75.0%"] in [line.split() for line in repr(mix).splitlines()]
    for exponent, share in ((0, "50.0%"), (0.5, "by length ** 0.5"), (1, "by length")):
        assert repr(Mix([0, 0, 1], exponent=exponent)).splitlines()[2].endswith(share)


def test_a_mix_of_speech_prints_its_hours_and_pickles_without_the_datasets(tmp_path):
    speech = SeqbinAudioDataset(corpus(tmp_path)[0])
    both = speech + speech
    mix, hours = Mix(both, weights=[3, 1]), f"{speech.durations.sum() / 3600:.3g}"
    assert ["0", str(len(speech)), hours, "75.0%", "1.5"] in [
        line.split() for line in repr(mix).splitlines()
    ]
    sampler = BucketBatchSampler(
        both.durations, max_batch_length=9, cost=lambda d: d + 1, mix=mix, largest_first=True
    )
    stored = pickle.dumps((mix, sampler), 2)
    named = {argument for code, argument, _ in pickletools.genops(stored) if code.name == "GLOBAL"}
    assert {one for one in named if one.startswith("torchdata_ext")} == {
        "torchdata_ext.core.pickles rebuild"
    }
    assert list(pickle.loads(stored)[1]) == list(sampler)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"en": 1, "fr": -1}}, "group 'fr' is -1"),
        ({"weights": [float("nan"), 1]}, "group 'en' is nan"),
        ({"weights": [1, float("inf")]}, "group 'fr' is inf"),
        ({"weights": [1, "2"]}, "group 'fr' is '2'"),
        (
            {"weights": {"en": 1, "fr": 1, "de": 1}},
            "names 'de', not a group. The groups are 'en', 'fr'",
        ),
        ({"weights": {"en": 1}}, "lacks 'fr'"),
        ({"weights": [1, 2, 3]}, "3 items for 2 groups"),
        ({"weights": [0, 0]}, "All weights are 0"),
        ({"weights": 3}, "weights must be a list"),
        ({"weights": [1, 2], "exponent": 0.5}, "not both"),
        ({"exponent": float("nan")}, "exponent must be"),
        ({"epoch_size": 0}, "epoch_size must be"),
        ({"epoch_size": 0.1}, "would have 0.05 samples"),
        ({"epoch_size": 1e13}, "from 1 to 1,000,000,000"),
        ({"groups": ["en", None, "fr"]}, r"groups\[1\] is None"),
        ({"groups": np.array([1, 2, np.nan])}, r"groups\[2\] is nan"),
        ({"groups": np.eye(3)}, r"shape \(3, 3\)"),
        ({"groups": [[1], [2], [3]]}, "labels such as"),
        ({"groups": np.array([], int)}, "at least one sample"),
        ({"groups": ["en", "fr"]}, "2 samples, but there are 3 lengths"),
        ({"groups": ["en", "fr", "sw"]}, "Every length in group 'sw' is 0"),
        ({"groups": TensorDataset(torch.zeros(3))}, "not one TensorDataset"),
        ({"groups": [TensorDataset(torch.zeros(3))]}, "Pass their sum"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BucketBatchSampler(
            [2, 4, 0], batch_size=2, mix=Mix(**{"groups": ["en", "fr", "fr"]} | options)
        )


def test_the_sampler_refuses_what_would_break_a_promise():
    for boundaries in ([], [1]):
        with pytest.raises(ValueError, match="drop_last leaves nothing"):
            BucketBatchSampler(
                [1, 2, 3], batch_size=4, boundaries=boundaries, drop_last=True, mix=Mix([0, 0, 1])
            )
    with pytest.raises(TypeError, match="must be a Mix"):
        BucketBatchSampler([1, 1], batch_size=4, mix=[3, 1])
