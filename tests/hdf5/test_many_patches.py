"""Block shuffling of patches that are too many to list."""

import itertools
import pickle
import random
import tracemalloc

import h5py
import numpy as np
import pytest

from tests import internals
from tests.hdf5.files import write
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset

CHUNKED = {"chunks": (4, 4, 4), "compression": 1}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, shapes = tmp_path_factory.mktemp("volumes"), [(13, 14, 17), (9, 22, 8), (7, 9, 8)]
    options = [CHUNKED, CHUNKED, None]
    return [
        write(folder / f"{k}.h5", options[k], x=np.zeros(shape, "u1"))
        for k, shape in enumerate(shapes)
    ]


@pytest.fixture
def computed(monkeypatch):
    internals.replace(monkeypatch, patches_listed_up_to=0, patch_plan_page=700)


@pytest.mark.parametrize("seed", range(25))
def test_every_patch_comes_once_though_the_ranks_change(paths, computed, monkeypatch, seed):
    rng = random.Random(seed)
    internals.replace(monkeypatch, patch_plan_strips=rng.choice([5, 1000]))
    options = {
        "window": (2, 3, 4),
        "stride": rng.choice([1, (2, 1, 3)]),
        "cache_bytes": rng.choice([0, 3000, 1 << 20]),
    }
    a, b = (ConcatHDF5Dataset(some, "x", **options) for some in (paths[:2], paths[2]))
    rows = ConcatHDF5Dataset(paths[0], "x", cache_bytes=0)
    dataset, size, drop_last = (
        rng.choice([a, b, a + b, b + rows + a]),
        rng.choice([9, 16]),
        rng.random() < 0.3,
    )
    workers, state, seen = rng.choice([None, 0, 3]), None, []
    for ranks, steps in (
        (rng.randint(1, 4), 1),
        (rng.randint(1, 4), rng.choice([0, 1])),
        (rng.randint(1, 4), None),
    ):
        given = {"num_workers": workers, "drop_last": drop_last, "num_replicas": ranks}
        passes = [
            iter(BlockShuffleSampler(dataset, size, rank=rank, **given)) for rank in range(ranks)
        ]
        for one in passes if state else ():
            one.load_state_dict(state)
        taken = [list(itertools.islice(one, steps)) for one in passes]
        assert len(set(map(len, taken))) == 1 and all(
            0 < len(batch) <= size for own in taken for batch in own
        )
        seen, state = (
            seen + [index for own in taken for batch in own for index in batch],
            passes[0].state_dict(),
        )
    assert len(set(seen)) == len(seen) == len(dataset) - drop_last * (len(dataset) % size)
    assert set(seen) <= set(range(len(dataset)))


def test_a_batch_keeps_to_a_pool_and_each_epoch_differs(paths, computed):
    dataset = ConcatHDF5Dataset(paths[:2], "x", window=(2, 3, 4), cache_bytes=3000)
    sampler = BlockShuffleSampler(dataset, 32, num_workers=2)
    twin, epochs = pickle.loads(pickle.dumps(sampler)), [list(sampler), list(sampler)]
    assert list(twin) == epochs[0] != epochs[1]
    tiles = [len(set(internals.chunks_of(dataset, np.array(batch)))) for batch in epochs[0]]
    assert np.median(tiles) == 3 and "drawn from 3 of" in repr(sampler)


@pytest.mark.parametrize("options", [{}, {"chunks": (64, 64, 64), "compression": 1}])
def test_ten_million_million_patches_take_little_memory(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", (10_000, 31_630, 31_630), "u1", **options)
    dataset = ConcatHDF5Dataset(tmp_path, ("raw", Column.ROW), window=(32, 64, 64))
    tracemalloc.start()
    samplers = [
        BlockShuffleSampler(one, 4)
        for one in (dataset, dataset + dataset, dataset.subset([5, 10**12, -1]))
    ]
    batches = [next(iter(sampler)) for sampler in samplers]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        peak < 64 << 20
        and len(samplers[0]) == -(-len(dataset) // 4)
        and sorted(batches[2]) == [0, 1, 2]
    )
    patches, origins = dataset[batches[0]]
    assert patches.shape == (4, 32, 64, 64) and np.ptp(origins.numpy(), axis=0).max() > 1000


def test_the_order_of_many_patches_never_changes(tmp_path):
    """A stored state names its plan, so it would resume wrongly with another."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", (400, 400, 400), "u1", chunks=(32, 32, 32), compression=1)
    dataset = ConcatHDF5Dataset(tmp_path, "raw", window=(8, 8, 8), cache_bytes=8 << 20)
    assert list(itertools.islice(BlockShuffleSampler(dataset, 2, seed=1), 2)) == [
        [14383475, 12062438],
        [60586438, 60326130],
    ]
