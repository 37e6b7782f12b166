import itertools
import multiprocessing

import pytest
import torch
from torch.utils import data

from tests.helpers import assert_same, draw, seed_everything
from tests.loader.datasets import Augmented, Batched, EagerSampler, LazySampler, Numbers
from torchdata_ext import BucketBatchSampler, DataLoader, enable


def run(loader, global_seed):
    seed_everything(global_seed)
    return [(batch, draw())[0] for _ in range(2) for batch in loader]


@pytest.mark.parametrize("kind", [Augmented, Batched])
@pytest.mark.parametrize(
    "order", [{"shuffle": True}, {"sampler": EagerSampler(23)}, {"sampler": LazySampler(23)}]
)
def test_results_depend_on_the_seed_alone(kind, order):
    def make(seed=7, **options):
        return DataLoader(kind(), 3, seeding="batch", seed=seed, **order, **options)

    expected = run(make(), 0)
    for options in ({"num_workers": 1}, {"num_workers": 3, "persistent_workers": True}):
        assert_same(run(make(**options), 1), expected)
    others = expected + run(make(seed=8), 0)
    assert len({float(batch[0][0, 0]) for batch in others}) == len(others)


def test_the_loops_own_streams_are_left_alone():
    seed_everything(0)
    expected = [draw() for _ in range(23)]
    seed_everything(0)
    assert [
        draw() for _ in DataLoader(Augmented(), shuffle=True, seeding="batch", seed=0)
    ] == expected


def test_without_a_seed_torchs_generator_gives_one():
    first, again, other = (
        run(DataLoader(Augmented(), 23, seeding="batch"), seed) for seed in (0, 0, 1)
    )
    assert_same(again, first)
    assert not torch.equal(other[0][0], first[0][0])


@pytest.mark.parametrize(("before", "after"), [(0, 3), (3, 0), (2, 1)])
def test_resume_on_another_worker_count(before, after):
    loader = DataLoader(Augmented(), 2, shuffle=True, seeding="batch", num_workers=before)
    batches = iter(loader)
    next(batches), next(batches)
    resumed = DataLoader(Augmented(), 2, shuffle=True, seeding="batch", num_workers=after)
    resumed.load_state_dict(loader.state_dict())
    assert_same([*resumed, *resumed], [*batches, *loader])


def test_other_workers_go_on_past_a_slow_sample():
    reached = multiprocessing.Event()

    def load(index):
        if index == 12:
            reached.set()
        return index if index or reached.wait(30) else None

    assert list(DataLoader(Numbers(30, load), None, num_workers=2, seeding="batch")) == list(
        range(30)
    )


def order_of(batches):
    return torch.cat(list(batches)).tolist()


@pytest.mark.parametrize("stop", [2, 6])
@pytest.mark.parametrize("weighted", [False, True])
def test_with_a_generator_the_order_after_a_break_depends_only_on_the_seeds(stop, weighted):
    def orders(num_workers=0, seed=7, generator_seed=0):
        generator = torch.Generator().manual_seed(generator_seed)
        order = {"shuffle": True, "generator": generator}
        if weighted:
            order = {"sampler": data.WeightedRandomSampler([1] * 48, 48, generator=generator)}
        loader = DataLoader(
            range(48), 8, **order, num_workers=num_workers, seeding="batch", seed=seed
        )
        return [order_of(itertools.islice(loader, stop)) for _ in range(2)]

    first, second = orders()
    assert orders(num_workers=2) == [first, second] and first != second
    assert orders(seed=8)[0] != first != orders(generator_seed=1)[0]


def test_a_loader_that_is_built_again_around_one_generator_has_a_new_order():
    options = {"generator": torch.Generator().manual_seed(0), "seeding": "batch", "seed": 0}
    assert order_of(DataLoader(range(48), 8, True, **options)) != order_of(
        DataLoader(range(48), 8, True, **options)
    )


def test_ranks_that_cannot_compare_their_loaders_seeds_do_not_lend_them():
    shares = [
        BucketBatchSampler([1] * 200, batch_size=4, num_replicas=2, rank=rank) for rank in range(2)
    ]
    loaders = [
        DataLoader(range(200), batch_sampler=one, seeding="batch", seed=42 + k)
        for k, one in enumerate(shares)
    ]
    assert sorted(order_of([*loaders[0], *loaders[1]])) == list(range(200))


def test_a_sampler_without_a_seed_takes_the_loaders():
    def make(sampler_seed=None, **options):
        batches = BucketBatchSampler([1] * 200, batch_size=4, seed=sampler_seed)
        return DataLoader(range(200), batch_sampler=batches, seeding="batch", **options)

    assert order_of(make(seed=2)) != order_of(make(seed=1)) == order_of(make(1, seed=2))
    assert order_of(make()) == order_of(make(0))
    first, resumed = make(seed=1), make(seed=2)
    next(batches := iter(first))
    resumed.load_state_dict(first.state_dict())
    assert order_of([*resumed, *resumed]) == order_of([*batches, *first])


def test_enable_gives_each_new_loader_its_own_seed_whatever_else_a_rank_loads():
    def orders(validates):
        with enable(seeding="batch", seed=1):
            for _ in range(3):
                yield order_of(data.DataLoader(range(50), 50, shuffle=True))
                if validates:
                    list(data.DataLoader(range(50), 50))

    first, second, third = orders(False)
    assert first != second != third != first and list(orders(True)) == [first, second, third]
    assert first == order_of(DataLoader(range(50), 50, shuffle=True, seeding="batch", seed=1))
