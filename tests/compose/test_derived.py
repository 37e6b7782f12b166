"""`subset()`, `a + b` and lists of transforms."""

import functools
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.hdf5.files import shards, write
from tests.helpers import assert_same
from tests.speech.corpus import corpus
from torchdata_ext import Column, ConcatHDF5Dataset, DataLoader, DeviceDataset, SeqbinAudioDataset


@pytest.mark.parametrize(
    "chosen", [[4, -1, 4], np.arange(30) % 7 == 0, torch.tensor([9, 2]), slice(3, 9), []]
)
def test_a_subset_has_its_parents_members(tmp_path, chosen):
    paths, x, y = shards(tmp_path)
    subset = ConcatHDF5Dataset(paths, ("x", "y")).subset(chosen)
    assert len(subset) == len(y[chosen])
    assert_same(subset[:], (x[chosen], y[chosen]))
    assert_same(subset.column("x")[:, 1], x[chosen][:, 1].numpy())
    assert subset.lengths().tolist() == [4] * len(subset)
    assert_same(subset.subset(slice(None, None, -1)).column(1)[:], y[chosen].flip(0).numpy())
    assert not hasattr(subset, "durations")


def test_a_wrong_subset_is_refused_at_once(tmp_path):
    dataset = ConcatHDF5Dataset(shards(tmp_path)[0], "y")
    for chosen, error in (
        ([30], IndexError),
        ([True], IndexError),
        ([[1]], IndexError),
        ([0.5], TypeError),
    ):
        with pytest.raises(error):
            dataset.subset(chosen)


def test_a_subset_keeps_its_own_indices_and_transform(tmp_path):
    parent, chosen = ConcatHDF5Dataset(shards(tmp_path)[0], "y", transform=torch.neg), np.array([5])
    same, none = parent.subset(chosen), parent.subset(chosen, transform=None)
    own = same.subset([0], transform=[lambda y: y + 1, lambda y: y * 2])
    chosen[0] = 6
    assert [one[0] for one in (same, none, own)] == [-5, 5, 12] and same.transform is torch.neg
    same.transform = torch.square
    assert (same[0], own[0], parent[5]) == (25, 12, -5)
    assert next(iter(DataLoader(same + none + own, 3))).tolist() == [25, 5, 12]


def test_a_transform_assigned_to_a_sum_applies_and_leaves_the_parts_alone(tmp_path):
    a = ConcatHDF5Dataset(shards(tmp_path)[0], "y")
    both = a + a.subset([7])
    both.transform = torch.neg
    assert both.transform is torch.neg and (both[3], both[-1], (both + a)[3], a[3]) == (
        -3,
        -7,
        -3,
        3,
    )
    some = both.subset([1, 30])
    some.batch_transform = lambda batch: batch * 10
    for loader in (DataLoader, data.DataLoader):
        assert next(iter(loader(some, 2))).tolist() == [-10, -70]
    assert both[1] == -1


def test_an_assignment_that_would_have_no_effect_is_refused(tmp_path):
    rows, speech = (
        ConcatHDF5Dataset(shards(tmp_path)[0], "y"),
        SeqbinAudioDataset(corpus(tmp_path, 2)[0]),
    )
    for dataset, names in (
        (speech + speech, ("crop", "sample_rate", "speed", "batch_transform")),
        (speech.subset([0]), ("crop", "sample_rate", "batch_transform")),
        (rows + data.Subset(speech, [0]), ("crop", "window", "transform")),
        (rows + data.TensorDataset(torch.ones(2)), ("transform",)),
        (rows, ("window", "where")),
    ):
        for name in names:
            with pytest.raises(AttributeError, match=name):
                setattr(dataset, name, 2)
        dataset.classes = ["a"]  # A user's own notes stay possible.
    assert rows.transform is None


def test_a_ragged_batch_is_a_list_however_it_is_put_together(tmp_path):
    keys = {"x": Column("x", ragged=True), "y": "y"}
    for k, options in enumerate((None, None, {"compression": "gzip"})):
        write(tmp_path / f"{k}.h5", options, x=np.ones((2, k + 1), "f4"), y=[k, k])
    whole = ConcatHDF5Dataset(tmp_path, keys)
    parts = [ConcatHDF5Dataset(tmp_path / f"{k}.h5", keys, mmap=k > 0) for k in range(3)]
    for loader in (DataLoader, data.DataLoader):
        for dataset in (whole, whole.subset(range(6)), sum(parts[1:], parts[0])):
            mixed, alike = loader(dataset, batch_sampler=[[4, 0, 2], [0, 1]])
            assert_same(
                mixed, {"x": [torch.ones(size) for size in (3, 1, 2)], "y": torch.tensor([2, 0, 1])}
            )
            assert_same(alike["x"], [torch.ones(1)] * 2)
    assert (
        len(next(iter(DataLoader(data.StackDataset(whole, whole), 6, num_workers=1)))[1]["x"][5])
        == 3
    )
    whole.transform = lambda sample: sample["x"][:1]
    assert next(iter(DataLoader(whole, 6))).shape == (6, 1)


def test_a_subset_of_a_subclass_passes_on_the_parents_indices(tmp_path):
    class Numbered(ConcatHDF5Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index), index

    subset = Numbered(shards(tmp_path)[0], "y").subset([7, 3])
    for loader in (DataLoader, data.DataLoader):
        assert [column.tolist() for column in next(iter(loader(subset, 2)))] == [[7, 3], [7, 3]]


def test_speech(tmp_path):
    manifest, audio = corpus(tmp_path, 6)
    speech = SeqbinAudioDataset(manifest)
    short = speech.durations < 0.3
    train = speech.subset(short, transform=[lambda sample: sample["audio"], len]) + speech
    assert isinstance(train, data.ConcatDataset)
    assert_same(train.durations, np.concatenate([speech.durations[short], speech.durations]))
    assert train[1] == len(audio[np.flatnonzero(short)[1]])
    mixed = train.subset([0, -1])
    assert not hasattr(mixed, "transform") and mixed.column("text")[:].tolist() == ["0", "5"]
    mixed.transform = lambda sample: sample["text"]
    assert list(mixed) == ["0", "5"] and isinstance(train[-1], dict)
    assert "SeqbinAudioDataset: 6 utterances" in repr(train)


def test_a_sum_has_only_what_every_part_has(tmp_path):
    rows = ConcatHDF5Dataset(shards(tmp_path)[0], "x")
    names = ("durations", "column", "lengths", "subset")
    assert [hasattr(rows + rows, name) for name in names] == [False, True, True, True]
    for other in (data.TensorDataset(torch.ones(2)), DeviceDataset(torch.ones(2), "cpu")):
        assert not any(hasattr(rows + other, name) for name in names)
    both = rows + rows
    both.durations = both.lengths = [1]  # Programs did this before a sum had either.
    assert both.durations == both.lengths == [1]


def test_the_column_of_a_sum_keeps_every_value(tmp_path):
    def column(*arrays):
        a, b = (
            ConcatHDF5Dataset(write(tmp_path / f"{k}.h5", x=x), "x") for k, x in enumerate(arrays)
        )
        return (a + b).column("x")

    promoted = column(np.array([1, 2], "u1"), np.array([-3], "i2"))
    assert_same(promoted[[2, 0]], np.array([-3, 1], "i2"))
    assert column([2**60 + 1], [0.5])[:].tolist() == [2**60 + 1, 0.5]
    assert column([b"a"], [7])[:].tolist() == ["a", 7]
    assert [row.tolist() for row in column([[1, 2], [3, 4]], [[5]])[::-1]] == [[5], [3, 4], [1, 2]]


@pytest.mark.parametrize("kind", [ConcatHDF5Dataset, Column, SeqbinAudioDataset, DeviceDataset])
def test_help_explains_every_parameter(kind):
    methods = [
        member for name, member in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"
    ]
    for function in (kind, *methods):
        for name in set(inspect.signature(function).parameters) - {"self"}:
            assert f"\n    {name}: " in inspect.getdoc(function).partition("Args:")[2], (
                function,
                name,
            )


def test_a_sum_of_2000_parts_stays_flat(tmp_path):
    rows = ConcatHDF5Dataset(write(tmp_path / "many.h5", x=range(2000)), "x")
    parts = [rows.subset([row]) for row in range(2000)]
    for whole in (
        sum(parts[1:], parts[0]),
        functools.reduce(lambda later, part: part + later, parts[::-1]),
    ):
        assert (
            next(iter(DataLoader(whole, 2000))).tolist()
            == whole.column("x")[:].tolist()
            == list(range(2000))
        )
        assert pickle.loads(pickle.dumps(whole.subset([1999])))[0] == whole[-1] == 1999


@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_own_sum_may_nest_as_deep_as_torch_allows(workers, forked):
    parts = [data.TensorDataset(torch.tensor([row])) for row in range(700)]
    ((batch,),) = DataLoader(sum(parts[1:], parts[0]), 700, num_workers=workers)
    assert batch.tolist() == list(range(700))
