"""A code stands for one category in every file, in every part of a sum, and in `where`."""

import pickle

import h5py
import numpy as np
import pytest
import torch
from torch.utils import data

from tests.hdf5.files import write
from tests.helpers import Library
from torchdata_ext import Column, ConcatHDF5Dataset, DataError, DataLoader

anndata, pandas = map(Library, ("anndata", "pandas"))
KEY = "obs/kind"


def cells(path, kinds, categories=None, ordered=False):
    if isinstance(kinds, list):
        kinds = pandas.Categorical(kinds, categories, ordered)
    obs = pandas.DataFrame({"kind": kinds}, [f"c{k}" for k in range(len(kinds))])
    with anndata.settings.override(allow_write_nullable_strings=True):
        table = anndata.AnnData(np.arange(len(obs), dtype="f4")[:, None], obs)
        table.write_h5ad(path, convert_strings_to_categoricals=False)
    return path


@pytest.fixture
def paths(tmp_path):
    return [
        cells(tmp_path / "a.h5ad", ["T", "B", None], ["T", "B"]),
        cells(tmp_path / "b.h5ad", ["NK", "T"]),
    ]


def named(dataset, codes):
    return [[*dataset.column(0).categories, None][code] for code in codes]


def test_all_files_share_one_numbering(paths):
    for key in (KEY, f"{KEY}/codes"):
        dataset = ConcatHDF5Dataset(paths, key)
        assert dataset.column(0).categories == ["B", "NK", "T"] and dataset[:].tolist() == [
            2,
            0,
            -1,
            1,
            2,
        ]
    raw = ConcatHDF5Dataset(paths, Column(KEY, decode=False))
    assert raw[:].tolist() == [0, 1, -1, 0, 1] and not hasattr(raw.column(0), "categories")


def test_a_sum_renumbers_its_parts(paths, tmp_path):
    a, b, c = (ConcatHDF5Dataset(path, KEY) for path in (*paths, cells(tmp_path / "c.h5ad", ["A"])))
    for whole in (a + b + c, a + (b + c), a.subset([0, 1, 2]) + data.Subset(b, [0, 1]) + c):
        whole = pickle.loads(pickle.dumps(whole))
        reads = (
            [whole[k] for k in range(6)],
            *(next(iter(loader(whole, 6))) for loader in (DataLoader, data.DataLoader)),
        )
        for codes in reads:
            assert [int(code) for code in codes] == [3, 1, -1, 2, 3, 0]
    assert named(a + b + c, (a + b + c).column(0)[:]) == ["T", "B", None, "NK", "T", "A"]
    assert a[:].tolist() == [1, 0, -1] and (a + a).datasets[0] is a


def test_parts_that_can_t_be_renumbered_are_refused(paths):
    class Own(ConcatHDF5Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index)

    a, b = (ConcatHDF5Dataset(path, KEY) for path in paths)
    for join in (
        lambda: a.subset([0], transform=torch.neg) + b,
        lambda: Own(paths[0], KEY) + b,
        lambda: data.ConcatDataset([a, b]),
        lambda: data.ConcatDataset([a.subset([0]), b + b]),
        lambda: data.Subset(a, [0]) + b,
        lambda: list(DataLoader(data.ConcatDataset([data.Subset(a, [0]), data.Subset(b, [0])]))),
    ):
        with pytest.raises(DataError, match=r"different categories for 'obs/kind'.*categories=\["):
            join()
    pairs = data.StackDataset(a.subset([0, 1]), b)  # Its members are different keys.
    assert len(list(DataLoader(data.ConcatDataset([pairs, pairs])))) == 4


def test_codes_are_not_added_to_plain_numbers(tmp_path):
    paths = cells(tmp_path / "a.h5ad", [1, 2]), cells(tmp_path / "b.h5ad", np.array([1, 2]))
    with pytest.raises(DataError, match="codes of categories in one part"):
        ConcatHDF5Dataset(paths[0], KEY) + ConcatHDF5Dataset(paths[1], KEY)
    a, b = (ConcatHDF5Dataset(path, Column(KEY, categories=[2, 1])) for path in paths)
    assert (
        (a + b).column(0)[:].tolist()
        == ConcatHDF5Dataset(paths, Column(KEY, categories=[2, 1]))[:].tolist()
        == [1, 0] * 2
    )


def test_given_categories_number_training_and_test_files_alike(paths):
    column = Column(KEY, categories=np.array(["T", "NK", "B", "other"]))
    train, test = (ConcatHDF5Dataset(path, column) for path in paths)
    assert (train[:].tolist(), test[:].tolist()) == ([0, 2, -1], [1, 0])
    assert test.column(0).categories == ["T", "NK", "B", "other"] and hash(column) == hash(
        pickle.loads(pickle.dumps(column))
    )
    assert [int(code) for code in data.ConcatDataset([train, test])] == [0, 2, -1, 1, 0]
    assert (ConcatHDF5Dataset(paths[1], KEY) + train).column(0)[:].tolist() == [1, 0, 0, 2, -1]
    with pytest.raises(DataError, match="were given different categories"):
        train + ConcatHDF5Dataset(paths[1], Column(KEY, categories=["NK", "T"]))


def test_a_value_that_the_given_categories_lack(paths):
    column = Column(KEY, categories=["T", "B"])
    with pytest.raises(
        DataError, match=r"b\.h5ad has the value 'NK', which Column\(categories=...\) lacks"
    ):
        ConcatHDF5Dataset(paths, column)[:]
    assert ConcatHDF5Dataset(paths, column, where=lambda rows: rows[KEY] != "NK")[:].tolist() == [
        0,
        1,
        -1,
        0,
    ]


def test_given_categories_number_strings_numbers_and_attributes(tmp_path, paths):
    with h5py.File(
        write(
            tmp_path / "a.h5", word=["dog", "cat"], fixed=np.array([b"dog", b"cat"]), digit=[7, -9]
        ),
        "a",
    ) as file:
        file.attrs["animal"], file["digit"].attrs["_FillValue"] = "dog", -9
    animals = {"categories": ["cat", "dog"]}
    keys = (
        Column("word", **animals),
        Column("fixed", dtype="u1", **animals),
        Column(".", attribute="animal", **animals),
    )
    found = ConcatHDF5Dataset(tmp_path / "a.h5", (*keys, Column("digit", categories=[3, 7])))[:]
    assert [codes.tolist() for codes in found] == [[1, 0], [1, 0], [1, 1], [1, -1]]
    with pytest.raises(DataError, match="the value 'dog'"):
        ConcatHDF5Dataset(tmp_path / "a.h5", Column("word", categories=["cat"]))[0]
    column = Column(KEY, categories=["B", "NK", "T"])
    mixed = [paths[0], cells(tmp_path / "plain.h5ad", np.array(["NK", "B"], object))]
    assert ConcatHDF5Dataset(mixed, column)[:].tolist() == [2, 0, -1, 1, 0]
    with pytest.raises(DataError, match=r"plain\.h5ad has no categories.*categories=\["):
        ConcatHDF5Dataset(mixed, KEY)
    nullable = cells(tmp_path / "nullable.h5ad", pandas.array([None, "T"], "string"))
    assert ConcatHDF5Dataset(nullable, column)[:].tolist() == [-1, 2]
    assert ConcatHDF5Dataset(nullable, Column(KEY, categories=["T"], whole=True))[0].tolist() == [
        -1,
        0,
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"categories": "abc"},
        {"categories": {"a"}},
        {"categories": ["a", "a"]},
        {"categories": [None]},
        {"join": "name"},
        {"categories": ["a"], "decode": False},
        {"decode": None},
    ],
)
def test_wrong_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Column("x", **options)


def test_ordered_categories_keep_their_order(tmp_path):
    lists = ["none", "mild"], ["mild", "grave"], ["none", "fatal"], ["grave", "mild"]
    a, b, open_ended, reversed_ = (
        cells(tmp_path / f"{k}.h5ad", one, one, True) for k, one in enumerate(lists)
    )
    for dataset in (
        ConcatHDF5Dataset([b, a], KEY),
        ConcatHDF5Dataset(b, KEY) + ConcatHDF5Dataset(a, KEY),
    ):
        assert dataset.column(0).categories == ["none", "mild", "grave"] and dataset.column(0)[
            :
        ].tolist() == [
            1,
            2,
            0,
            1,
        ]
    assert ConcatHDF5Dataset([a, b], KEY, where=lambda rows: rows[KEY] >= "mild")[:].tolist() == [
        1,
        1,
        2,
    ]
    for pair in ([a, open_ended], [b, reversed_]):
        with pytest.raises(DataError, match=r"No one order follows.*categories=\["):
            ConcatHDF5Dataset(pair, KEY)


@pytest.mark.parametrize("keys", [["X"], ["X", KEY]])
def test_where_compares_categories_by_name(paths, keys):
    def kept(condition):
        return (
            ConcatHDF5Dataset(paths, keys, where=lambda rows: condition(rows[KEY]))
            .column("X")[:, 0]
            .tolist()
        )

    assert kept(lambda kinds: kinds != "NK") == [0, 1, 2, 1]
    assert (
        kept(lambda kinds: np.isin(kinds, ["B", "NK"]))
        == kept(lambda kinds: np.isin(kinds, {"B", "NK"}))
        == [1, 0]
    )
    assert kept(lambda kinds: [kind == "T" for kind in kinds]) == [0, 1]
    assert kept(lambda kinds: np.equal(kinds, None)) == kept(pandas.isna) == [2]
    for wrong in (
        lambda kinds: kinds != 1,
        lambda kinds: kinds >= 0,
        lambda kinds: ~np.isin(kinds, [0]),
        lambda kinds: kinds != b"T",
    ):
        with pytest.raises(TypeError, match="categories are their names"):
            kept(wrong)
    with pytest.raises(TypeError, match="no order"):
        kept(lambda kinds: kinds < "T")


def test_where_compares_numeric_categories_with_their_numbers(tmp_path):
    path = cells(tmp_path / "a.h5ad", [30, 10, None, 20])
    assert ConcatHDF5Dataset(path, KEY, where=lambda rows: rows[KEY] > 10)[:].tolist() == [2, 1]
