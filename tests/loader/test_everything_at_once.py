"""Samplers, workers, ranks, kills, skips and repeated resumes together give the batches of an
unbroken run.
"""

import random

import pytest
from torch.utils import data

from tests.helpers import assert_same, draw, seed_everything
from tests.loader import datasets
from tests.loader.faults import Sometimes, sigkill
from tests.loader.test_resume import saved
from torchdata_ext import BucketBatchSampler, DataLoader

LENGTH, EPOCHS = 36, 2
SAMPLERS = [
    datasets.EagerSampler,
    datasets.CursorSampler,
    datasets.StatefulSampler,
    datasets.EpochSampler,
]
STREAMS = [datasets.StatefulStream, datasets.ResumingStream, datasets.CursorStream]


def loader_for(seed, rank, ranks, workers):
    """Everything is built afresh, as in a new process."""
    rng = random.Random(seed)
    seed_everything(seed + rank)
    options = {"num_workers": workers, "on_error": "skip", "max_skipped": 99, "batch_size": 3}
    options["seeding"] = "batch" if ranks > 1 else rng.choice(["worker", "batch"])
    options["persistent_workers"] = rng.random() < 0.4 and workers > 0
    if ranks == 1 and rng.random() < 0.3:
        return DataLoader(rng.choice(STREAMS)(LENGTH), **options)
    dataset = rng.choice(
        [datasets.Augmented, datasets.Counting] if ranks == 1 else [datasets.Augmented]
    )(LENGTH)
    place = {"rank": rank, "num_replicas": ranks}
    order = rng.choice(["buckets", "distributed"] + ["shuffle", *SAMPLERS] * (ranks == 1))
    if order == "buckets":
        options.update(
            batch_size=1, batch_sampler=BucketBatchSampler(range(LENGTH), batch_size=3, **place)
        )
    elif order == "distributed":
        options["sampler"] = data.DistributedSampler(dataset, **place)
    else:
        options.update({"shuffle": True} if order == "shuffle" else {"sampler": order(LENGTH)})
    return DataLoader(dataset, **options)


def train(make, stops):
    """Run the epochs, and at each step in `stops` carry on in a new loader."""
    loader, run, epoch = make(), [], 0
    while epoch < EPOCHS:
        for batch in loader:
            run.append((batch, draw()))
            if len(run) in stops:
                state = saved(loader)
                loader.close()
                loader = make()
                loader.load_state_dict(state)
                break
        else:
            epoch += 1
    loader.close()
    return run


@pytest.mark.filterwarnings(
    "ignore:DataLoader.*loader.failures has the report", "ignore:.*private random"
)
@pytest.mark.parametrize("seed", range(80))
def test_a_troubled_run_equals_an_unbroken_one(seed, monkeypatch, request):
    rng = random.Random(-seed - 1)
    ranks, workers = rng.choice([1, 1, 1, 2, 3]), rng.choice([0, 1, 2, 2])
    if rng.random() < 0.5:
        request.getfixturevalue("costly_states")
    is_stream = isinstance(loader_for(seed, 0, ranks, workers).dataset, data.IterableDataset)
    bad = (
        set()
        if is_stream
        else rng.choice([set(), {5}, set(range(9, 18)), set(rng.sample(range(LENGTH), 16))])
    )
    augmented, kills = datasets.augmented, [lambda: None]

    def sample(index, form):
        result = augmented(index, form)
        kills[0]()
        if index in bad:
            raise ValueError("bad sample")
        return result

    monkeypatch.setattr(datasets, "augmented", sample)
    rank = rng.randrange(ranks)
    expected = train(lambda: loader_for(seed, rank, ranks, workers), ())
    if workers:
        kills[0] = Sometimes({rng.randrange(1, 20), rng.randrange(40, 70)}, sigkill)
    stops = rng.sample(range(1, len(expected) + 1), 3)
    assert_same(train(lambda: loader_for(seed, rank, ranks, workers), stops), expected)
