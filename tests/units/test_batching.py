"""The arithmetic of buckets and mixes."""

import copy
import hashlib
import itertools
import random
import struct

import h5py
import numpy as np
import pytest

from tests.batching.test_masks import LONG, MASK, PADDED
from tests.helpers import assert_same
from torchdata_ext import (
    BlockShuffleSampler,
    BucketBatchSampler,
    ConcatHDF5Dataset,
    Mix,
    PadCollate,
)
from torchdata_ext.batching import mix, planner, quotas
from torchdata_ext.batching.edges import best_edges
from torchdata_ext.compose.batch_dataset import Pending
from torchdata_ext.compose.blocks import Tiling


@pytest.mark.parametrize("seed", range(10))
def test_edges_pad_least(seed):
    lengths = np.random.default_rng(seed).integers(1, 14, 40)

    def padded(edges):
        return np.asarray(edges)[np.searchsorted(edges, lengths)].sum()

    *inner, longest = np.unique(lengths)
    assert padded(best_edges(lengths, 4)) == min(
        padded([*some, longest]) for some in itertools.combinations(inner, 3)
    )


def test_a_copy_of_a_sampler_has_its_own_planner_with_every_attribute(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(4)
    for sampler in (
        BucketBatchSampler([1, 2, 3], batch_size=2),
        BucketBatchSampler([1, 2, 3], batch_size=2, mix=Mix([0, 1, 1])),
        BlockShuffleSampler(ConcatHDF5Dataset(tmp_path, "x"), 2),
    ):
        sampler.state_dict()
        sampler._users_own = 7
        other = copy.copy(sampler)
        assert other._core is not sampler._core
        assert vars(other._core).keys() == vars(sampler._core).keys()
        assert vars(other) == {"_core": other._core, "_users_own": 7}


def random_line(seed, count, total):
    widths = np.random.default_rng(seed).random(count) ** 4
    widths *= total / widths.sum()
    return quotas.line_of(widths, total), widths


@pytest.mark.parametrize("seed", range(5))
def test_a_late_epoch_goes_on_from_all_the_earlier_ones_without_planning_them(seed):
    (line, widths), shift, drawn = (
        random_line(seed, 30, 77),
        seed * 987_654_321,
        [np.zeros(30, int)],
    )
    for epoch in range(300):
        drawn.append(drawn[-1] + quotas.teeth(line, shift + int(f"{epoch:032b}"[::-1], 2)))
        assert np.all(quotas.drawn_in(line, epoch + 1, shift) == drawn[-1])
        assert np.abs(drawn[-1] - drawn[-2] - widths).max() < 1
    rounds = np.arange(30) * 9
    assert np.all(quotas.drawn_in(line, rounds, shift) == np.array(drawn)[rounds, range(30)])
    assert quotas.drawn_in(line, 2**40 + 5, shift).sum() == 77 * (2**40 + 5)


@pytest.mark.parametrize("seed", range(10))
def test_an_epoch_has_as_many_batches_as_the_worst_one_needs(seed):
    (line, _), buckets, sizes = (
        random_line(seed, 40, 200),
        np.arange(40) % 5,
        np.array([9, 7, 4, 2, 1]),
    )
    needs = [
        np.ceil(np.bincount(buckets, quotas.teeth(line, shift)) / sizes).sum()
        for shift in -line[1] % 2**32
    ]
    assert quotas.most_batches(line, buckets, sizes) == max(needs)


@pytest.mark.parametrize("size", [3, 2**26 - 1, 2 * 10**9])
def test_places_wrap_exactly_in_a_cell_of_any_size(size):
    places = [0, size - 1, size, size * (size - 1) - 1, size * (size - 1), size * size - 1]
    quotas._wrap(found := np.array(places), np.array([size]), np.array([6]))
    assert found.tolist() == [place % size for place in places]


@pytest.mark.parametrize("dtype", ["i8", "U7", "U2", "S5", "f4", "u1"])
def test_labels_that_share_a_slot_stay_apart(monkeypatch, dtype):
    monkeypatch.setattr(mix, "_SLOT_BITS", 4)
    monkeypatch.setattr(mix, "_PIECE", 64)
    array = np.random.default_rng(0).integers(-40, 40, 1000).astype(dtype)
    assert mix.labels_of(array)[1].tolist() == np.unique(array, return_inverse=True)[1].tolist()


def test_an_unread_sample_is_read_once_and_into_the_batch_even_beside_a_tensor():
    targets = []
    unread = Pending((1,), np.dtype("f4"), lambda out: (targets.append(out), out.fill(1)))
    collate = PadCollate(
        mask={"x": "m"}, buckets=BucketBatchSampler([1, 2], batch_size=2, num_buckets=1)
    )
    batch = collate([{"x": unread}, {"x": LONG}])
    assert_same([batch["x"], batch["m"]], [PADDED, MASK])
    assert len(targets) == 1 and np.shares_memory(targets[0], batch["x"].numpy())
    assert_same(PadCollate()([unread, LONG.double()])[0], PADDED.double())


def test_a_fingerprint_is_what_the_docs_say():
    numbers = range(300_000)
    stored = struct.pack(f"<q{len(numbers)}d", len(numbers), *numbers)
    assert planner.fingerprint(np.array(numbers, ">i4")) == hashlib.sha256(stored).hexdigest()[:16]


@pytest.mark.parametrize("seed", range(20))
def test_a_tiling_agrees_with_a_list_of_its_samples(seed):
    rng, grids, expected = random.Random(seed), [], []
    for _ in range(rng.randint(1, 3)):
        widths = [rng.choices([1, 2, 5], k=rng.randint(1, 3)) for _ in range(rng.randint(1, 3))]
        grids.append([np.cumsum([0, *axis]) for axis in widths])
        cells = np.meshgrid(
            *(np.repeat(np.arange(len(axis)), axis) for axis in widths), indexing="ij"
        )
        expected += (
            np.ravel_multi_index(cells, list(map(len, widths))).ravel() + len(set(expected))
        ).tolist()
    tiling, sizes = Tiling(grids), np.bincount(expected)
    tiles, before = np.arange(tiling.count), np.cumsum(sizes) - sizes
    assert tiling.tiles_of(np.arange(tiling.length)).tolist() == expected
    assert (
        tiling.sizes(tiles).tolist() == sizes.tolist()
        and tiling.samples_before(tiles).tolist() == before.tolist()
    )
    found = tiling.samples(tiles.repeat(sizes), np.arange(tiling.length) - before.repeat(sizes))
    assert found.tolist() == np.argsort(expected, kind="stable").tolist()
