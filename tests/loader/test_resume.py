"""A resumed run equals an unbroken one."""

import io
import multiprocessing
import random

import pytest
import torch
from torch.utils import data

from tests.helpers import assert_same, draw, run_python, seed_everything
from tests.loader import datasets
from tests.loader.datasets import Augmented, Numbers
from torchdata_ext import BucketBatchSampler, DataLoader

MAPS = [datasets.Augmented, datasets.Batched, datasets.Counting]
STREAMS = [datasets.Stream, datasets.StatefulStream, datasets.ResumingStream, datasets.CursorStream]
SAMPLERS = [
    datasets.EagerSampler,
    datasets.LazySampler,
    datasets.CursorSampler,
    datasets.StatefulSampler,
]
SAMPLERS += [datasets.EpochSampler]


def random_loader(seed):
    rng = random.Random(seed)
    length, kind = rng.choice([6, 12, 17]), rng.choice(MAPS * 2 + STREAMS)
    options = {"batch_size": rng.choice([None, 2, 3]), "num_workers": rng.choice([0, 1, 2, 3])}
    options["seeding"] = rng.choice(["worker", "worker", "batch"])
    if options["num_workers"]:
        options.update(persistent_workers=rng.random() < 0.4, prefetch_factor=rng.choice([1, 2]))
        options["worker_init_fn"] = rng.choice([None, datasets.reseed])
    if rng.random() < 0.3:
        options["generator"] = torch.Generator().manual_seed(random.randrange(1000))
    if kind in MAPS:
        order = rng.choice(["plain", "shuffle", "shuffle", "buckets", *SAMPLERS])
        if order == "buckets":
            options.update(
                batch_size=1, batch_sampler=BucketBatchSampler(range(length), batch_size=3)
            )
        elif order in SAMPLERS:
            options["sampler"] = order(length)
        else:
            options["shuffle"] = order == "shuffle"
    return DataLoader(kind(length), **options)


def saved(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(loader, first_epoch=0):
    """The run, and at each moment of it: its length so far, the epoch, and the state."""
    run, states = [], []
    for epoch in range(first_epoch, 3):
        states.append((len(run), epoch, saved(loader)))
        for batch in loader:
            run.append((batch, draw()))
            states.append((len(run), epoch, saved(loader)))
        run.append(draw())
    loader.close()
    return run, states


@pytest.mark.parametrize("seed", range(100))
def test_from_any_moment(seed):
    seed_everything(0)
    run, states = train(random_loader(seed))
    # Its draws don't depend on earlier ones, which the loader can't know.
    exact = type(random_loader(seed).sampler) is not datasets.LazySampler
    boundary = [epoch for _, epoch, _ in states].index(1)
    rng = random.Random(seed)
    for done, epoch, state in (
        states[rng.choice([0, boundary - 1, boundary])],
        rng.choice(states[1:-3]),
    ):
        seed_everything(99)
        loader = random_loader(seed)
        loader.load_state_dict(state, exact=exact)
        draw()
        rest, later = train(loader, epoch)
        assert_same(rest, run[done:])
    more, epoch, state = later[1]  # A resumed run can be resumed again.
    loader = random_loader(seed)
    loader.load_state_dict(state, exact=exact)
    assert_same(train(loader, epoch)[0], run[done + more :])


@pytest.mark.slow
def test_in_a_new_process_with_other_start_method(tmp_path):
    loader = DataLoader(Augmented(), 3, shuffle=True, num_workers=2)
    run, states = train(loader)
    done, epoch, state = states[12]
    torch.save(state, tmp_path / "state.pt")
    run_python(f"""
        import torch
        from tests.loader.test_resume import Augmented, DataLoader, train

        loader = DataLoader(
            Augmented(), 3, shuffle=True, num_workers=2, multiprocessing_context="forkserver"
        )
        loader.load_state_dict(torch.load("{tmp_path}/state.pt", weights_only=True))
        torch.save(train(loader, {epoch})[0], "{tmp_path}/rest.pt")
    """)
    assert_same(torch.load(tmp_path / "rest.pt"), run[done:])


@pytest.mark.parametrize("in_order", [True, False])
def test_state_survives_a_break_and_nothing_is_loaded_twice(in_order):
    loads = torch.zeros(40, dtype=torch.int64).share_memory_()
    dataset = Numbers(40, lambda index: loads[index].add_(1) * 0 + index)
    loader = DataLoader(dataset, 2, shuffle=True, num_workers=2, in_order=in_order)
    seen = [index for _, batch in zip(range(7), loader, strict=False) for index in batch.tolist()]
    loads.zero_()
    loader.load_state_dict(saved(loader))
    rest = torch.cat(list(loader)).tolist()
    assert sorted(seen + rest) == list(range(40))
    assert loads.nonzero().flatten().tolist() == sorted(rest)


def test_out_of_order_state_has_the_gaps():
    release = multiprocessing.Event()
    dataset = Numbers(9, lambda index: index if index else int(not release.wait(60)))
    loader = DataLoader(dataset, None, num_workers=2, in_order=False)
    batches = iter(loader)
    seen = [next(batches) for _ in range(3)]
    state = saved(loader)
    release.set()
    loader.load_state_dict(state)
    assert sorted(seen + list(loader)) == list(range(9))


def test_distributed_samplers_epoch_is_restored():
    def make():
        return DataLoader(
            range(20), 2, sampler=data.DistributedSampler(range(20), num_replicas=2, rank=0)
        )

    loader, resumed = make(), make()
    loader.set_epoch(5)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(saved(loader))
    assert_same(list(resumed), list(batches))


def test_set_epoch_keeps_the_place_only_in_the_same_epoch():
    loader = DataLoader(range(6), 2)
    loader.set_epoch(3)
    next(iter(loader))
    state = saved(loader)
    for epoch, batches in ((3, 2), (4, 3)):
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert len(list(loader)) == batches
    loader.load_state_dict(state)
    loader.load_state_dict({})
    assert len(list(loader)) == 3


def test_a_second_loader_does_not_rewind_the_streams():
    def make():
        return DataLoader(Augmented(6), 2, shuffle=True), DataLoader(Augmented(4), 2)

    training, validation = make()
    batches = iter(training)
    next(batches)
    states = saved(training), saved(validation)
    expected = [list(batches), list(validation), list(training)]
    training, validation = make()
    training.load_state_dict(states[0])
    validation.load_state_dict(states[1])
    assert_same([list(training), list(validation), list(training)], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": range(21)}, "dataset length was 20 and is now 21"),
        ({"batch_size": 5}, "batch_size was 4"),
        ({"num_workers": 2}, 'num_workers was 1.*seeding="batch"'),
        ({"seeding": "batch"}, "seeding was 'worker'"),
        ({"shuffle": False}, "RandomSampler"),
    ],
)
def test_state_that_does_not_fit(change, message):
    options = {"dataset": range(20), "batch_size": 4, "shuffle": True, "num_workers": 1}
    loader = DataLoader(**options)
    next(iter(loader))
    with pytest.raises(ValueError, match=message):
        DataLoader(**options | change).load_state_dict(loader.state_dict())


def test_foreign_later_and_damaged_state():
    loader = DataLoader(range(4))
    state = loader.state_dict()
    for wrong, message in (
        ({"a": 1}, "not the state"),
        (state | {"version": 99}, "Upgrade"),
        (state | {"rank 0": ({"now": 1},)}, "damaged"),
        (state | {"rank 0": 1}, "damaged"),
    ):
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(wrong)


def test_a_sampler_that_gives_another_order_is_refused():
    loader = DataLoader(range(9), sampler=[3, 1, 2])
    next(iter(loader))
    other = DataLoader(range(9), sampler=[1, 3, 2])
    other.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="other indices"):
        iter(other)


def test_a_broken_state_dict_matters_only_when_asked_for():
    class Broken(datasets.Counting):
        def state_dict(self):
            raise NotImplementedError("not yet")

    loader = DataLoader(Broken(), num_workers=1)
    next(iter(loader))
    with pytest.raises(RuntimeError, match="not yet"):
        loader.state_dict()
