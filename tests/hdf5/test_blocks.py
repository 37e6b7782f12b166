import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

from tests import internals
from tests.hdf5.files import write
from torchdata_ext import BlockShuffleSampler, ConcatHDF5Dataset, DataLoader

BAND = 50 * 8 * 8


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, options = (
        tmp_path_factory.mktemp("blocks"),
        {"compression": "gzip", "chunks": (50, 4), "maxshape": (None, 8)},
    )
    rows = np.arange(20_000).repeat(8).reshape(-1, 8)
    return [
        write(folder / f"{k}.h5", options, x=part)
        for k, part in enumerate(np.split(rows, [7, 9013]))
    ]


@pytest.mark.parametrize("seed", range(40))
def test_every_sample_once_and_the_same_count_on_every_rank(paths, seed):
    rng = random.Random(seed)
    where = rng.choice([None, lambda source: source["x"][:, 0] % 700 > 90])
    options = {"window": rng.choice([None, 3]), "stride": rng.choice([1, 7]), "where": where}
    dataset = ConcatHDF5Dataset(paths, "x", cache_bytes=rng.choice([0, 40, 9999]) * BAND, **options)
    if rng.random() < 0.4:
        dataset = data.Subset(dataset, rng.sample(range(len(dataset)), 900))
    size, ranks, drop_last = rng.choice([5, 64, 300]), rng.choice([1, 3]), rng.random() < 0.3
    options = {
        "num_workers": rng.choice([None, 0, 3]),
        "drop_last": drop_last,
        "num_replicas": ranks,
    }
    samplers = [BlockShuffleSampler(dataset, size, rank=rank, **options) for rank in range(ranks)]
    epochs = [[list(sampler) for sampler in samplers] for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert {len(batches) for batches in epochs[0]} == {len(samplers[0])}
    indices = [index for batches in epochs[0] for batch in batches for index in batch]
    assert len(set(indices)) == len(indices) == len(dataset) - drop_last * (len(dataset) % size)
    assert set(indices) <= set(range(len(dataset)))


@pytest.mark.parametrize(
    ("told", "workers", "seeding"), [(None, 0, "worker"), (None, 2, "batch"), (3, 3, "worker")]
)
def test_each_chunk_is_decoded_about_once_over_all_workers(
    paths, monkeypatch, told, workers, seeding
):
    decode, count = internals.get("decode_bands"), torch.multiprocessing.Value("q")

    def counting(self, sources, *rest):
        with count.get_lock():
            count.value += len(sources)
        decode(self, sources, *rest)

    internals.replace(monkeypatch, decode_bands=counting)
    dataset = ConcatHDF5Dataset(paths, "x", cache_bytes=64 * BAND)
    batches = BlockShuffleSampler(dataset, 32, num_workers=told)
    got = torch.cat(
        list(DataLoader(dataset, batch_sampler=batches, num_workers=workers, seeding=seeding))
    )
    assert got[:, 0].sort().values.tolist() == list(range(20_000))
    assert count.value < 1.1 * 400
    assert f"drawn from {38 if told else 4} of 402 blocks" in repr(batches)


def test_data_that_needs_no_blocks_is_shuffled_fully(paths, tmp_path):
    for dataset in (
        ConcatHDF5Dataset(paths),
        ConcatHDF5Dataset(write(tmp_path / "a.h5", x=np.arange(20_000))),
    ):
        assert len({index // 50 for index in next(iter(BlockShuffleSampler(dataset, 100)))}) > 80


def test_only_plain_shuffling_warns_and_only_once(paths):
    def count(make):
        dataset = ConcatHDF5Dataset(paths, "x", cache_bytes=32 * BAND)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                list(DataLoader(dataset, batch_sampler=make(dataset)))
        return sum("BlockShuffleSampler" in str(warning.message) for warning in caught)

    assert (
        count(
            lambda dataset: data.BatchSampler(
                data.RandomSampler(dataset, num_samples=999), 32, False
            )
        )
        == 1
    )
    assert count(lambda dataset: data.BatchSampler(data.SequentialSampler(dataset), 32, False)) == 0
    assert count(lambda dataset: BlockShuffleSampler(dataset, 32)) == 0
