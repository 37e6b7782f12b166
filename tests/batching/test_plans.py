"""A sampler's state names its plan: the epoch is finished on that plan, or the state is refused
with the reason.
"""

import hashlib
import io
import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from tests.hdf5.files import write
from tests.helpers import ROOT
from torchdata_ext import BlockShuffleSampler, BucketBatchSampler, ConcatHDF5Dataset, DataLoader

LENGTHS = [k * 7 % 23 + 1 for k in range(40)]
ROWS, CHUNK_BYTES = 1003, 8 * 8


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    paths = {
        n: write(folder / f"{n}.h5", {"chunks": (n,), "compression": 1}, x=range(ROWS))
        for n in (8, 10)
    }
    return lambda cached=20, chunk=8: ConcatHDF5Dataset(
        paths[chunk], "x", cache_bytes=cached * CHUNK_BYTES
    )


def states(sampler, batches):
    """Both states, after the ways in which users store them."""
    file = io.BytesIO()
    torch.save({"sampler": sampler.state_dict(), "iterator": batches.state_dict()}, file)
    return json.loads(json.dumps(torch.load(io.BytesIO(file.getvalue()), weights_only=True)))


def after_one_batch(sampler):
    batches = iter(sampler)
    next(batches)
    return states(sampler, batches)


def resumed(sampler, saved):
    sampler.load_state_dict(saved["sampler"])
    batches = iter(sampler)
    batches.load_state_dict(saved["iterator"])
    return batches


@pytest.mark.parametrize("seed", range(40))
def test_an_epoch_resumed_on_other_workers_ranks_and_caches_has_each_sample_once(rows, seed):
    rng = random.Random(seed)
    chosen, drop_last = rng.choice([None, rng.sample(range(ROWS), 901)]), rng.random() < 0.3

    def job(seed):
        dataset, ranks = rows(rng.choice([0, 10, 40, 9999])), rng.choice([1, 2, 3])
        dataset = dataset if chosen is None else Subset(dataset, chosen)
        options = {
            "num_workers": rng.choice([None, 0, 2, 3]),
            "drop_last": drop_last,
            "num_replicas": ranks,
        }
        return [
            [
                BlockShuffleSampler(dataset, 16, rank=rank, seed=one, **options)
                for rank in range(ranks)
            ]
            for one in (seed, 7)
        ]

    samplers, _ = job(7)
    passes, seen = [iter(sampler) for sampler in samplers], []
    unbroken = samplers[0]._core.whole_plan(0, len(samplers))
    for steps in (rng.randrange(1, 5), rng.randrange(5), rng.randrange(5)):
        seen += [index for batches in passes for _ in range(steps) for index in next(batches)]
        saved = states(samplers[0], passes[0])
        samplers, fresh = job(rng.randrange(9))
        passes = [resumed(sampler, saved) for sampler in samplers]
    rests = [list(batches) for batches in passes]
    assert len({len(rest) for rest in rests}) == 1
    seen += [index for rest in rests for batch in rest for index in batch]
    assert sorted(seen) == sorted(unbroken.order[: unbroken.stops.max()].tolist())
    assert len(set(seen)) == len(seen)
    for sampler, new in zip(samplers, fresh, strict=True):
        new.set_epoch(1)
        assert list(sampler) == list(new)


@pytest.mark.parametrize(
    ("ranks", "workers", "cached"), [(1, 3, 20), (2, 0, 20), (2, 2, 50), (2, 2, 9999)]
)
def test_a_loader_finishes_the_epoch_on_the_saved_plan(rows, ranks, workers, cached):
    def make(rank, ranks, workers, cached):
        dataset = rows(cached)
        batches = BlockShuffleSampler(
            dataset, 16, num_workers=workers, num_replicas=ranks, rank=rank
        )
        return DataLoader(dataset, batch_sampler=batches, num_workers=workers, seeding="batch")

    seen = []
    for rank in (1, 0):
        before = make(rank, 2, 2, 20)
        batches = iter(before)
        seen += [next(batches) for _ in range(9)]
    for rank in range(ranks):
        after = make(rank, ranks, workers, cached)
        after.load_state_dict(before.state_dict())
        seen += list(after)
    assert sorted(torch.cat(seen).tolist()) == list(range(ROWS))


def test_an_iterator_s_state_alone_brings_its_seed():
    saved = after_one_batch(BucketBatchSampler(LENGTHS, batch_size=4, seed=3))
    batches = iter(BucketBatchSampler(LENGTHS, batch_size=4))
    batches.load_state_dict(saved["iterator"])
    assert list(batches) == list(BucketBatchSampler(LENGTHS, batch_size=4, seed=3))[1:]


def test_an_epoch_that_had_not_begun_takes_the_new_settings(rows):
    before, after, fresh = (
        BlockShuffleSampler(rows(), 16, num_workers=workers) for workers in (2, 3, 3)
    )
    assert list(resumed(after, states(before, iter(before)))) == list(fresh)


def assert_refused(sampler, saved, reason):
    for target, state in ((sampler, saved["sampler"]), (iter(sampler), saved["iterator"])):
        before = target.state_dict()
        with pytest.raises(ValueError, match=reason):
            target.load_state_dict(state)
        assert target.state_dict() == before


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"lengths": LENGTHS[::-1]}, "sampler: the lengths differ\\."),
        (
            {"lengths": LENGTHS[1:]},
            "the lengths differ; it had 4 batches of 40 samples, and now has 4 of 39",
        ),
        ({"batch_size": 15}, "batch_size was 14 and is now 15"),
        ({"max_batch_length": 300}, "max_batch_length was None and is now 300"),
        ({"boundaries": [11]}, "sampler: the boundaries differ\\."),
        ({"boundaries": None, "num_buckets": 5}, "the boundaries differ"),
        ({"shuffle": False}, "shuffle was True and is now False"),
        ({"drop_last": True}, "drop_last was False and is now True"),
        (
            {"sortagrad": True, "largest_first": True},
            "sortagrad was False and is now True; largest_first was False",
        ),
    ],
)
def test_buckets_refuse_other_data_and_options(change, reason):
    options = {"lengths": LENGTHS, "batch_size": 14, "boundaries": [12]}
    assert_refused(
        BucketBatchSampler(**options | change),
        after_one_batch(BucketBatchSampler(**options)),
        reason,
    )


def test_blocks_refuse_other_data_and_options(rows):
    saved = after_one_batch(BlockShuffleSampler(rows(), 16))
    assert_refused(BlockShuffleSampler(rows(chunk=10), 16), saved, "blocks differ")
    assert_refused(BlockShuffleSampler(rows(), 17), saved, "batch_size was 16 and is now 17")
    assert_refused(BlockShuffleSampler(rows(), 16, drop_last=True), saved, "drop_last was False")
    assert_refused(
        BlockShuffleSampler(Subset(rows(), range(ROWS)[::-1]), 16), saved, "subset's indices differ"
    )
    assert_refused(
        BucketBatchSampler(range(ROWS), batch_size=16), saved, "it is from a BlockShuffleSampler"
    )
    saved = after_one_batch(BlockShuffleSampler(Subset(rows(), range(400)), 16))
    assert_refused(
        BlockShuffleSampler(Subset(rows(), range(400, 800)), 16), saved, "subset's indices differ"
    )


def test_the_same_plan_in_other_types_is_accepted_and_its_state_is_plain(rows):
    plain = BucketBatchSampler(LENGTHS, batch_size=4, max_batch_length=90, num_replicas=2, rank=0)
    options = {
        "batch_size": np.int64(4),
        "max_batch_length": np.float32(90),
        "shuffle": np.True_,
        "rank": 0,
    }
    typed = BucketBatchSampler(np.array(LENGTHS, ">f4"), num_replicas=np.int64(2), **options)
    assert after_one_batch(typed) == after_one_batch(plain)
    typed = BlockShuffleSampler(Subset(rows(), range(ROWS)), np.int64(16), num_workers=np.int32(2))
    assert after_one_batch(typed) == after_one_batch(BlockShuffleSampler(rows(), 16, num_workers=2))


def test_other_formats_and_later_versions_are_refused():
    sampler = BucketBatchSampler(LENGTHS, batch_size=4)
    saved = after_one_batch(sampler)
    assert_refused(
        sampler, {key: state | {"version": 5} for key, state in saved.items()}, "version 5.*Upgrade"
    )
    assert_refused(sampler, {"sampler": {}, "iterator": {}}, "not a sampler state")


def test_the_data_is_hashed_once_and_only_for_a_state(monkeypatch):
    hashes, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda: hashes.append(1) or sha256())
    sampler = BucketBatchSampler(LENGTHS, batch_size=4)
    assert list(sampler) and not hashes
    first, count = sampler.state_dict(), len(hashes)
    first["plan"].clear()  # A caller's copy.
    assert after_one_batch(sampler)["iterator"]["plan"]
    assert len(hashes) == count > 0


def version_2_samplers(dataset, workers):
    return {
        "buckets": BucketBatchSampler(LENGTHS, max_batch_length=90, largest_first=True),
        "blocks": BlockShuffleSampler(Subset(dataset, range(150, 30, -2)), 7, num_workers=workers),
    }


@pytest.mark.parametrize("kind", ["buckets", "blocks"])
def test_sampler_state_version_2(rows, kind):
    """The fixture is from two ranks, with seed 9, two workers and a cache of five chunks.

    Never write it again.
    """
    stored = json.loads((ROOT / "tests/fixtures/sampler-2.json").read_text())[kind]
    sampler = version_2_samplers(rows(8), 3)[kind]
    assert list(itertools.chain(resumed(sampler, stored), sampler)) == stored["rest"]
