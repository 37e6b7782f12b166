"""Mixes, two lengths, costs and uneven ranks resume exactly, and what they store opens in later
releases.
"""

import base64
import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch

from tests.batching.test_mix import assert_in_turns, corpora, flat
from tests.batching.test_plans import LENGTHS, after_one_batch, assert_refused, resumed, states
from tests.helpers import ROOT
from torchdata_ext import BucketBatchSampler, DataLoader, Mix, PadCollate


def steps_of(passes, count=None):
    """The batches of so many steps, or of all that are left, in the order of steps and ranks."""
    steps = itertools.zip_longest(*(itertools.islice(batches, count) for batches in passes))
    return [batch for step in steps for batch in step if batch is not None]


@pytest.mark.parametrize("seed", range(32))
def test_an_epoch_resumed_on_other_world_sizes_draws_the_same_samples_in_turn(seed):
    rng = random.Random(seed)
    seconds, groups = corpora(900, 90, 5, seed=seed)
    lengths = rng.choice([seconds, seconds, np.stack([seconds, np.arange(995) % 40], axis=1)])
    options = {name: rng.random() < 0.3 for name in ("sortagrad", "largest_first", "drop_last")}
    options["even"] = rng.random() < 0.7
    options |= {
        "mix": Mix(groups, weights=[5, 4, 1]) if seed % 4 else None,
        "cost": rng.choice([None, np.ceil]),
    }

    def job(ranks, seed):
        shared = {"max_batch_length": 100, "seed": seed, "num_replicas": ranks, **options}
        return [BucketBatchSampler(lengths, rank=rank, **shared) for rank in range(ranks)]

    (unbroken,), samplers = job(1, seed), job(rng.choice([1, 2, 3]), seed)
    expected = [flat(unbroken) for _ in range(3)]
    epochs = [steps_of(samplers) for _ in range(rng.randrange(2))]
    passes, seen = list(map(iter, samplers)), []
    for steps in (rng.randrange(1, 5), rng.randrange(4), rng.randrange(4)):
        seen += steps_of(passes, steps)
        giver = rng.randrange(len(samplers))
        saved, samplers = states(samplers[giver], passes[giver]), job(rng.choice([1, 2, 3]), 99)
        passes = [resumed(sampler, saved) for sampler in samplers]
    rests = list(map(list, passes))
    assert np.ptp(list(map(len, rests))) <= (0 if options["even"] else 1)
    epochs += [seen + steps_of(rests), steps_of(samplers)]
    for epoch, samples in zip(epochs, expected, strict=False):
        assert sorted(flat(epoch)) == sorted(samples)
        assert max(len(batch) * seconds[batch].max() for batch in epoch) <= 100
    if options["mix"]:
        assert_in_turns(flat(itertools.chain(*epochs)), lengths, groups, unbroken.boundaries)


@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize(("ranks", "workers"), [(2, 1), (3, 0), (1, 0)])
def test_a_loader_s_state_resumes_a_mix(tmp_path, ranks, workers, even):
    lengths, groups = corpora(300, 20)

    def job(ranks, workers):
        options = {
            "max_batch_length": 60,
            "mix": Mix(groups, weights=[1, 1]),
            "num_replicas": ranks,
            "even": even,
        }
        samplers = [BucketBatchSampler(lengths, rank=rank, **options) for rank in range(ranks)]
        options = {"collate_fn": list, "num_workers": workers, "seeding": "batch"}
        return [DataLoader(range(320), batch_sampler=sampler, **options) for sampler in samplers]

    unbroken, before, after = job(2, 0), job(2, 2), job(ranks, workers)
    expected = [steps_of(unbroken) for _ in range(3)]
    assert steps_of(before) == expected[0]
    passes = list(map(iter, before))
    seen = steps_of(passes, 5)
    torch.save(before[0].state_dict(), tmp_path / "state.pt")
    for loader in after:
        loader.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    found = [seen + steps_of(after), steps_of(after)]
    assert [sorted(flat(epoch)) for epoch in found] == [
        sorted(flat(epoch)) for epoch in expected[1:]
    ]
    if ranks == 2 or not even:
        assert found == expected[1:]


GROUPS = [k % 5 // 2 for k in range(40)]
PAIRS = [(length, k * 5 % 11) for k, length in enumerate(LENGTHS)]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"mix": None}, "mix was True and is now False"),
        ({"mix": Mix(GROUPS, weights=[1, 1, 2])}, "mix's weights or epoch_size differ"),
        (
            {"mix": Mix(GROUPS, weights=[1, 1, 1], epoch_size=300)},
            "mix's weights or epoch_size differ",
        ),
        ({"mix": Mix(GROUPS[::-1], weights=[1, 1, 1])}, "mix's groups differ"),
        ({"even": False}, "even was True and is now False"),
        ({"cost": np.ceil}, "cost was False and is now True"),
        ({"lengths": PAIRS}, "two lengths was False and is now True"),
    ],
)
def test_other_options_are_refused_by_name(change, reason):
    options = {"lengths": LENGTHS, "max_batch_length": 90, "mix": Mix(GROUPS, weights=[1, 1, 1])}
    assert_refused(
        BucketBatchSampler(**options | change),
        after_one_batch(BucketBatchSampler(**options)),
        reason,
    )


def test_every_state_has_the_latest_version_and_names_its_mix():
    plain, mixed = (
        BucketBatchSampler(LENGTHS, batch_size=4, mix=mix) for mix in (None, Mix(GROUPS))
    )
    assert (plain.state_dict()["version"], mixed.state_dict()["version"]) == (4, 4)
    assert_refused(mixed, after_one_batch(plain), "mix was False and is now True")


OPTIONS = {
    "mix": {"lengths": LENGTHS, "mix": Mix(GROUPS, weights=[1, 2, 4], epoch_size=600)},
    "mix, drop_last": {
        "lengths": LENGTHS,
        "mix": Mix(GROUPS, weights=[1, 2, 4]),
        "drop_last": True,
    },
    "two lengths": {"lengths": PAIRS, "num_buckets": 4},
    "cost, uneven": {
        "lengths": LENGTHS,
        "cost": lambda d: d + d * d / 32,
        "even": False,
        "largest_first": True,
    },
}


def sampler_of(kind, **options):
    return BucketBatchSampler(**OPTIONS[kind] | options, max_batch_length=90)


def stored(name):
    """Return a fixture, which holds what the release that wrote it gave. Never write one again."""
    return json.loads((ROOT / "tests/fixtures" / name).read_text())


@pytest.mark.parametrize("kind", OPTIONS)
def test_sampler_state_version_3(kind):
    """The fixture is from two ranks, with seed 9, after one step of epoch 5."""
    saved, sampler = stored("sampler-3.json")[kind], sampler_of(kind)
    assert list(itertools.chain(resumed(sampler, saved), sampler)) == saved["rest"]


def unpickled(name):
    entry = stored("pickles-batching.json")[name]
    return pickle.loads(base64.b64decode(entry["pickle"])), entry["behaviour"]


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_stored_sampler_gives_the_batches_that_it_gave(kind):
    sampler, expected = unpickled(kind)
    assert list(sampler) == list(sampler_of(kind)) == expected and repr(sampler) == repr(
        sampler_of(kind)
    )


def test_a_stored_mix_and_collate_function_behave_as_they_did():
    mix, expected = unpickled("Mix")
    assert list(sampler_of("mix", mix=mix)) == expected
    collate, expected = unpickled("PadCollate")
    batch = collate([{"x": np.arange(length), "y": np.arange(2)} for length in (3, 5)])
    assert (
        type(collate) is PadCollate
        and {key: np.asarray(batch[key]).tolist() for key in batch} == expected
    )
