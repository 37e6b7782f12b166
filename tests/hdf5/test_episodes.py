"""Windows stay within episodes, `starts` judges a sample's own row, and sources can be split."""

import itertools
import pickle
import random

import numpy as np
import pytest

from tests.hdf5.files import STORAGES, padded, refused_unless, write
from tests.helpers import assert_same
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataError, DataLoader

MARGIN = 12


def windows_of(episode, window, stride, pad, cover):
    """Yield each sample's own row, the rows that it holds, and which of those are real."""
    low, high = (max(0, -window[0]), max(0, window[-1])) if pad is None else (0, 0)
    starts = list(range(low, len(episode) - high, stride))
    flush = len(episode) - 1 - max(0, window[-1])
    if cover and starts and flush > starts[-1]:
        starts.append(flush)
    rows, real = padded(episode, [0], MARGIN, pad or -1), np.pad(episode >= 0, MARGIN)
    for start in starts:
        places = np.array(window) + start + MARGIN
        yield episode[start], rows[places], real[places]


@pytest.mark.filterwarnings("ignore:.*BlockShuffleSampler")
@pytest.mark.parametrize("seed", range(400))
def test_generated_episodes(tmp_path, seed):
    rng = random.Random(seed)
    lengths = [rng.randint(6, 20), rng.choice([0, 1, 9]), rng.randint(6, 20)]
    ends, every = np.cumsum(lengths), np.arange(sum(lengths))
    done, good, first = np.random.default_rng(seed).random((3, len(every))) < [[0.15], [0.9], [0.6]]
    for number, rows in enumerate(np.split(every, ends[:-1])):
        storage = rng.choice(STORAGES)(rows.shape) if len(rows) else None
        flags = {"done": done[rows].astype("f4"), "good": good[rows], "first": first[rows]}
        write(tmp_path / f"{number}.h5", storage, x=rows, **flags)
    window = rng.choice([range(3), range(-2, 1), range(-3, 6, 2), range(1, 3), range(1)])
    pad, stride = rng.choice([None, "edge", "reflect", -1]), rng.randint(1, 3)
    options = {
        "continuous": rng.random() < 0.4,
        "cover": pad is not None and rng.random() < 0.3,
        "episodes": rng.choice([None, "done", lambda rows: rows["done"] == 1]),
        "where": rng.choice([None, lambda rows: rows["good"]]),
        "starts": rng.choice([None, lambda rows: rows["first"]]),
    }
    cuts = set() if options["continuous"] else set(ends)
    cuts |= set(every[done] + 1) if options["episodes"] else set()
    samples = []
    for episode in filter(len, np.split(every, sorted(cuts))):
        for own, rows, real in windows_of(episode, window, stride, pad, options["cover"]):
            judged = [own, *(rows if pad in ("edge", "reflect") else rows[real])]
            if (good[judged].all() or not options["where"]) and (
                first[own] or not options["starts"]
            ):
                samples.append((own, rows, real))

    def opened():
        keys = {"x": Column("x", window=window, pad=pad), "own": "x"}
        return ConcatHDF5Dataset(tmp_path, keys, stride=stride, **options)

    with refused_unless(samples):
        dataset = opened()
    if not samples:
        return
    own, rows, real = map(np.array, zip(*samples, strict=True))
    batch = pickle.loads(pickle.dumps(dataset))[:]
    assert_same([batch["own"].numpy(), batch["x"].numpy()], [own, rows])
    assert_same(np.array([sample["x"].numpy() for sample in dataset]), rows)
    if pad is not None:
        assert_same(batch["x_mask"].numpy(), real)
    sources = dataset.column(Column.SOURCE)[:]
    assert_same((ends - lengths)[sources] + dataset.column(Column.ROW)[:], own)
    twice = next(iter(DataLoader(dataset + opened(), batch_size=2 * len(dataset))))
    assert_same(twice["x"].numpy(), np.concatenate([rows, rows]))
    assert sorted(itertools.chain(*BlockShuffleSampler(dataset, 5))) == list(range(len(own)))


def test_parts_of_a_sum_keep_their_own_episodes(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(4), done=[0, 1, 0, 0])
    column = Column("x", window=2, pad=-1)
    both = ConcatHDF5Dataset(path, column) + ConcatHDF5Dataset(path, column, episodes="done")
    values, _ = next(iter(DataLoader(both, batch_sampler=[[1, 5]])))
    assert values.tolist() == [[1, 2], [1, -1]]


def test_patches_stay_within_episodes_and_cover_them(tmp_path):
    values = np.arange(28).reshape(7, 4)
    path = write(tmp_path / "a.h5", x=values, done=np.arange(7)[:, None] == 2)
    dataset = ConcatHDF5Dataset(path, "x", window=(2, 4), stride=2, cover=True, episodes="done")
    assert_same(dataset[:].numpy(), np.array([values[row : row + 2] for row in (0, 1, 3, 5)]))


def test_short_episodes_are_counted_or_refused(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(7), done=np.arange(7) == 4)
    dataset = ConcatHDF5Dataset(path, "x", window=3, episodes="done")
    assert len(
        dataset
    ) == 3 and "Episodes that are shorter than the window give no samples: 1" in str(dataset)
    with pytest.raises(DataError, match=r"1 of 2 episodes .* row 5 of .*a\.h5 has 2 rows"):
        ConcatHDF5Dataset(path, "x", window=3, episodes="done", cover=True)
    with pytest.raises(DataError, match="2 of 2 episodes"):
        ConcatHDF5Dataset(path, "x", window=6, episodes="done")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"episodes": "ends"}, DataError, r"6 rows of .*a\.h5, but 'ends' has the shape \(2,\)"),
        ({"episodes": "x"}, DataError, "'x' has values other than 0 and 1"),
        ({"episodes": "absent"}, DataError, r"a\.h5.*'absent'"),
        ({"episodes": lambda rows: rows["x"]}, ValueError, "episodes must give one bool"),
        ({"episodes": ["a", "b"]}, TypeError, "episodes must be the path"),
        ({"starts": [0, 3]}, TypeError, "starts must be a function"),
        ({"starts": lambda rows: rows["x"] > 9}, DataError, "starts= takes no row"),
    ],
)
def test_wrong_episodes_and_starts_are_refused(tmp_path, options, error, message):
    path = write(tmp_path / "a.h5", x=np.arange(6), ends=[3, 6])
    with pytest.raises(error, match=message):
        ConcatHDF5Dataset(path, "x", window=2, **options)


def test_a_subset_splits_by_source_without_such_a_key(tmp_path):
    path = write(tmp_path / "a.h5", **{f"demo_{k}/x": np.arange(4) + 10 * k for k in range(3)})
    dataset = ConcatHDF5Dataset(path, "x", groups="*", window=3)
    valid = dataset.subset(dataset.column(Column.SOURCE)[:] == 1)
    assert valid[:].tolist() == [[10, 11, 12], [11, 12, 13]]
    assert (valid + dataset).column(Column.SOURCE)[:4].tolist() == [1, 1, 0, 0]
    assert valid.column(Column.ROW)[:].tolist() == [0, 1]
    with pytest.raises(TypeError, match="name or position"):
        dataset.column(Column("x"))
