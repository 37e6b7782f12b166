"""Ranks, simulated in one process by their numbers."""

import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.hdf5.files import write
from tests.helpers import as_rank, assert_same, draw, seed_everything
from tests.loader.datasets import Numbers, StatefulSampler
from tests.loader.test_resume import saved
from torchdata_ext import BlockShuffleSampler, BucketBatchSampler, ConcatHDF5Dataset, DataLoader

pytestmark = pytest.mark.slow

LENGTHS = np.random.default_rng(0).lognormal(1.5, 0.6, 400)
NOISY = Numbers(400, lambda index: (index, draw()))


@pytest.mark.parametrize("seed", range(24))
def test_an_epoch_goes_on_over_any_world_sizes(seed, tmp_path):
    rng = random.Random(seed)
    rows = ConcatHDF5Dataset(
        write(tmp_path / "a.h5", {"chunks": (9,), "compression": 1}, x=range(400)), cache_bytes=999
    )
    options = {"num_workers": rng.choice([0, 0, 1]), "seeding": rng.choice(["worker", "batch"])}

    def loader(rank, ranks):
        place = {"rank": rank, "num_replicas": ranks}
        bucketed = BucketBatchSampler(LENGTHS, batch_size=10, sortagrad=seed % 3 == 0, **place)
        return DataLoader(
            range(400),
            batch_sampler=bucketed if seed % 2 else BlockShuffleSampler(rows, 10, **place),
            **options,
        )

    seen, state = [], {}
    for steps in (rng.choice([0, 3]), rng.choice([0, 2]), 1, None):
        ranks = rng.choice([1, 2, 3, 5])
        loaders = [loader(rank, ranks) for rank in range(ranks)]
        shares = []
        for one in loaders:
            one.load_state_dict(state)
            batches = iter(one)
            shares.append(list(batches) if steps is None else [next(batches) for _ in range(steps)])
        assert len(set(map(len, shares))) == 1
        seen += [index for share in shares for batch in share for index in batch.tolist()]
        state = saved(rng.choice(loaders))
        for one in loaders:
            one.close()
    assert sorted(seen) == list(range(400))


def test_a_samplers_place_is_the_same_on_every_rank():
    passes = [
        iter(BucketBatchSampler(LENGTHS, batch_size=7, rank=rank, num_replicas=2))
        for rank in range(2)
    ]
    assert next(passes[0]) != next(passes[1])
    assert passes[0].state_dict() == passes[1].state_dict()


def rank_loader(rank, kind, **options):
    seed_everything(rank)
    place = {"rank": rank, "num_replicas": 2}
    if kind == "ours":
        return DataLoader(
            NOISY, batch_sampler=BucketBatchSampler(LENGTHS, batch_size=50, **place), **options
        )
    return DataLoader(NOISY, 50, sampler=data.DistributedSampler(NOISY, **place), **options)


def state_after_one_batch(loader):
    batches = iter(loader)
    next(batches)
    return saved(loader), list(batches)


@pytest.mark.parametrize("kind", ["ours", "torch"])
def test_rank_0s_state_resumes_every_rank_exactly_under_batch_seeding(kind):
    (state, _), (_, expected) = (
        state_after_one_batch(rank_loader(rank, kind, seeding="batch")) for rank in range(2)
    )
    resumed = rank_loader(1, kind, seeding="batch", num_workers=2)
    resumed.load_state_dict(state)
    assert_same(list(resumed), expected)


@pytest.mark.parametrize("kind", ["ours", "torch"])
def test_other_ranks_reseed_under_worker_seeding(kind):
    def make(rank):
        return rank_loader(rank, kind, num_workers=1, generator=torch.Generator().manual_seed(rank))

    state, noise = state_after_one_batch(make(0))[0], []
    for rank in range(2):
        loader = make(rank)
        loader.load_state_dict(state)
        noise.append(
            {
                value
                for _ in range(2)
                for _, draws in loader
                for value in torch.cat(draws[:2]).tolist()
            }
        )
    assert not noise[0] & noise[1]


def test_torchs_sampler_cannot_change_world_size_in_mid_epoch():
    loader = DataLoader(NOISY, 50, sampler=data.DistributedSampler(NOISY, 3, 0))
    loader.load_state_dict(state_after_one_batch(rank_loader(0, "torch"))[0])
    with pytest.raises(ValueError, match="on 2 ranks, and there are now 3"):
        iter(loader)


@pytest.mark.parametrize("kind", ["ours", "torch"])
@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_between_iter_and_next(kind, workers):
    early, late = (rank_loader(0, kind, num_workers=workers, seeding="batch") for _ in range(2))
    early.sampler.set_epoch(2)
    batches = iter(late)
    late.sampler.set_epoch(2)
    state, expected = state_after_one_batch(early)
    assert_same(list(batches)[1:], expected)
    resumed = rank_loader(0, kind, num_workers=workers, seeding="batch")
    resumed.load_state_dict(state)
    batches = iter(resumed)
    resumed.sampler.set_epoch(2)
    assert_same(list(batches), expected)


@pytest.mark.parametrize("steps", [0, 7])
def test_a_block_shuffle_goes_on_with_other_workers_and_another_cache(tmp_path, steps):
    path = write(tmp_path / "a.h5", {"chunks": (9,), "compression": 1}, x=range(400))

    def make(workers, cache):
        rows = ConcatHDF5Dataset(path, "x", cache_bytes=cache)
        batches = BlockShuffleSampler(rows, 10, num_workers=workers)
        return DataLoader(rows, batch_sampler=batches, num_workers=workers, seeding="batch")

    first, second = make(2, 999), make(1, 500)
    batches = iter(first)
    seen = [next(batches) for _ in range(steps)]
    second.load_state_dict(saved(first))
    assert sorted(torch.cat(seen + list(second)).tolist()) == list(range(400))


@pytest.mark.parametrize("loader", [DataLoader, data.DataLoader])
def test_an_unsharded_sampler_is_refused_unless_that_is_meant(loader, tmp_path):
    rows = ConcatHDF5Dataset(write(tmp_path / "a.h5", x=range(400)), "x")
    for make in (
        lambda **o: BucketBatchSampler(LENGTHS, batch_size=8, **o),
        lambda **o: BlockShuffleSampler(rows, 8, **o),
    ):
        with as_rank(1):
            with pytest.raises(
                ValueError, match=r"each of the 2 ranks.*distributed=True.*distributed=False"
            ):
                list(loader(rows, batch_sampler=make()))
            for options, samples in [({"distributed": False}, 400), ({"distributed": True}, 200)]:
                assert sum(map(len, loader(rows, batch_sampler=make(**options)))) == pytest.approx(
                    samples, abs=20
                )


@pytest.mark.filterwarnings("error")
def test_torchs_own_sampler_stays_as_in_torch():
    with as_rank(1):
        assert len(list(DataLoader(range(8), shuffle=True))) == 8


class OwnPlace(data.IterableDataset):
    """Its state says which rank's share it is in."""

    def __init__(self, rank):
        self.place, self.end = 50 * rank, 50 * rank + 50

    def __iter__(self):
        start = self.end - 50
        while self.place < self.end:
            self.place += 1
            yield self.place - 1
        self.place = start

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Strided(data.IterableDataset):
    """Its state counts within its share, and lacks its shuffle buffer."""

    def __init__(self, rank, draw=None):
        self.rank, self.draw, self.taken = rank, draw, 0

    def __iter__(self):
        info, held = data.get_worker_info(), []
        share = (
            range(self.rank, 120, 2)[info.id :: info.num_workers]
            if info
            else range(self.rank, 120, 2)
        )
        for number in share[self.taken :]:
            held.append(number)
            self.taken += 1
            if len(held) == 8:
                yield held.pop(self.draw(8) if self.draw else number % 7)
        self.taken = 0
        yield from held

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def rank_1_resumed_by(saver, make, steps, exact=True):
    """Return the rest of rank 1's epoch and its next, from an unbroken run and from the state of
    the rank `saver`.
    """
    states = []
    for rank in range(2):
        with as_rank(rank), make(rank) as loader:
            seed_everything(rank)
            batches = iter(loader)
            list(itertools.islice(batches, steps))
            states.append(saved(loader))
            expected = [*batches, *loader] if steps is not None else [*loader, *loader]
    with as_rank(1), make(1) as loader:
        seed_everything(1)
        loader.load_state_dict(
            states[0] | states[1] if saver == "both" else states[saver], exact=exact
        )
        return [*loader, *loader], expected


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("steps", [3, None])
def test_a_stream_is_not_moved_to_another_ranks_place(workers, steps):
    def make(rank):
        return DataLoader(OwnPlace(rank), 10, **workers)

    with pytest.raises(ValueError, match=r"another rank's.*each rank's state.*exact=False"):
        rank_1_resumed_by(0, make, steps)
    for saver in (1, "both"):
        assert_same(*rank_1_resumed_by(saver, make, steps))


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("steps", [1, 3, None])
def test_a_stream_that_begins_alike_on_every_rank_is_read_again_to_the_same_step(workers, steps):
    assert_same(*rank_1_resumed_by(0, lambda rank: DataLoader(Strided(rank), 5, **workers), steps))


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_stream_that_draws_needs_a_seed_that_the_ranks_share(workers):
    def make(**options):
        return lambda rank: DataLoader(Strided(rank, random.randrange), 5, **workers, **options)

    for options in ({}, {"seeding": "batch"}):
        with pytest.raises(ValueError, match="random numbers of its own"):
            rank_1_resumed_by(0, make(**options), 3)
    assert rank_1_resumed_by(0, make(), 3, exact=False)[0]
    assert_same(*rank_1_resumed_by(0, make(seeding="batch", seed=1), 3))


def weighted(seed):
    return data.WeightedRandomSampler([1] * 40, 40, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("order", "steps"),
    [
        (lambda rank: {"shuffle": True}, 3),
        (lambda rank: {"shuffle": True, "seeding": "batch"}, 3),
        (lambda rank: {"sampler": StatefulSampler(40)}, 3),
        (lambda rank: {"sampler": weighted(rank)}, 3),
        (lambda rank: {"sampler": weighted(rank)}, None),
    ],
)
def test_an_order_of_a_ranks_own_is_not_replaced_by_another_ranks(order, steps):
    def make(rank):
        return DataLoader(range(40), 4, **order(rank))

    with pytest.raises(ValueError, match=r"another rank's.*exact=False"):
        rank_1_resumed_by(0, make, steps)
    assert_same(*rank_1_resumed_by(1, make, steps))


@pytest.mark.parametrize(
    "order",
    [
        lambda rank: {"sampler": range(rank, 40, 2)},
        lambda rank: {"sampler": weighted(0)},
        lambda rank: {"shuffle": True, "seeding": "batch", "seed": 1},
        lambda rank: {"sampler": weighted(rank), "seeding": "batch", "seed": 1},
    ],
)
def test_an_order_that_each_rank_can_make_again_resumes_from_any_ranks_state(order):
    assert_same(*rank_1_resumed_by(0, lambda rank: DataLoader(range(40), 4, **order(rank)), 3))


def test_a_place_with_gaps_is_one_ranks_own(forked):
    release = multiprocessing.Event()

    def make(rank):
        dataset = Numbers(18, lambda index: index or int(not release.wait(60)))
        sampler = data.DistributedSampler(dataset, 2, rank, shuffle=False)
        return DataLoader(dataset, None, sampler=sampler, num_workers=2, in_order=False)

    with make(0) as loader, make(1) as other:
        next(batches := iter(loader))
        other.load_state_dict(saved(loader))
        release.set()
        with pytest.raises(ValueError, match="in_order=False"):
            iter(other)
        assert len(list(batches)) == 8
