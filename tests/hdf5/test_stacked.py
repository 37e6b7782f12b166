"""Several datasets in one key are what NumPy joins from separate keys, and keys may be nested."""

import itertools
import pickle
import random

import h5py
import numpy as np
import pytest
import torch
import xarray

from tests import internals
from tests.hdf5.files import STORAGES, write
from tests.helpers import assert_same
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataError, DataLoader


@pytest.mark.filterwarnings("ignore:.*BlockShuffleSampler")
@pytest.mark.parametrize("seed", range(300))
def test_generated_stacks(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    internals.replace(monkeypatch, note_batch=internals.misread_as_cold(random.Random(seed)))
    row = [rng.choice([1, 3, 4, 4, 256]), rng.randint(3, 4)][: rng.randint(0, 2)]
    windows = [None, None, 3, range(-1, 4, 2)] + [(2, 1)] * (len(row) == 2 and row[0] < 9)
    window, is_new = rng.choice(windows), not row or rng.random() < 0.5
    axis = rng.randint(0, len(row) - (not is_new))
    if window == (2, 1) and not is_new:
        axis = 1
    shapes = {name: list(row) for name in "abc"}
    if not is_new:
        shapes["b"][axis] *= 2
        if rng.random() < 0.5:
            del shapes["c"][axis]
    dtypes = rng.choice([("f4",) * 3, ("f4",) * 3, ("f4", "u1", ">f4")])
    storages = rng.choice([STORAGES, STORAGES[:1]])
    for number in range(2):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for (name, shape), dtype in zip(shapes.items(), dtypes, strict=True):
                values = np.random.default_rng(rng.randrange(99)).integers(200, size=(7, *shape))
                file.create_dataset(
                    name, data=values.astype(dtype), **rng.choice(storages)(values.shape)
                )
    pad = window and rng.choice([None, None, "edge", "reflect", 0])
    if pad is not None and window == (2, 1):
        window = (2, range(-1, 2))
    options = {"window": window, "pad": pad, "dtype": rng.choice([None, None, "f8"])}
    more = {"continuous": rng.random() < 0.2, "mmap": rng.random() < 0.8}
    apart = ConcatHDF5Dataset(tmp_path, {name: Column(name, **options) for name in "abc"}, **more)[
        :
    ]
    joined_axis = axis + 1 + (window is not None)
    arrays = [apart[name].numpy() for name in "abc"]
    ndim = arrays[0].ndim + is_new
    arrays = [one if one.ndim == ndim else np.expand_dims(one, joined_axis) for one in arrays]
    expected = np.concatenate(arrays, joined_axis)
    along = {"stack" if is_new else "concat": rng.choice([axis, joined_axis - ndim])}
    dataset = ConcatHDF5Dataset(
        tmp_path, {"x": Column(["a", "b", "c"], **along, **options)}, **more
    )
    order = [rng.randrange(len(expected)) for _ in range(9)]
    for _ in range(2):  # The first read maps the files.
        assert_same(dataset[order]["x"].numpy(), expected[order])
    assert_same(dataset[:]["x"].numpy(), expected)
    assert dataset[[]]["x"].shape == (0, *expected.shape[1:])
    assert_same(pickle.loads(pickle.dumps(dataset))[3]["x"].numpy(), expected[3])
    part = (order, *(rng.choice([slice(None), slice(-2, None), slice(None, None, 2)]) for _ in row))
    assert_same(dataset.column("x")[part], expected[part])
    assert_same(dataset.column("x")[..., -1], expected[..., -1])
    if pad is not None:
        assert_same(dataset[:]["x_mask"], apart["a_mask"])
    both = dataset + ConcatHDF5Dataset(
        tmp_path, {"x": Column(["a", "b", "c"], **along, **options)}, **more
    )
    batch = next(iter(DataLoader(both, batch_sampler=[[1, len(dataset) + 2]])))
    assert_same(batch["x"].numpy(), expected[1:3])
    assert sorted(itertools.chain(*BlockShuffleSampler(dataset, 5))) == list(range(len(expected)))


@pytest.mark.parametrize("encoding", [{}, {"zlib": True}])
def test_level_and_surface_fields_with_one_crop_equal_xarrays(tmp_path, encoding):
    rng, paths = np.random.default_rng(0), [tmp_path / "1.nc", tmp_path / "2.nc"]
    for month, path in enumerate(paths):
        fields = {
            "t": (("time", "level", "lat", "lon"), rng.random((4, 3, 6, 8)), {"units": "K"}),
            "z": (("time", "level", "lat", "lon"), rng.random((4, 3, 6, 8)), {"units": "m"}),
            "t2m": (("time", "lat", "lon"), rng.random((4, 6, 8)), {"units": "K"}),
        }
        times = np.datetime64("2020-01-01", "ns") + np.timedelta64(6, "h") * (
            np.arange(4) + 4 * month
        )
        packed = {"dtype": "i2", "scale_factor": 0.001, "add_offset": month, "_FillValue": -32767}
        filled = {"dtype": "f4", "_FillValue": -9.0}
        fields["z"][1][1, 2, 3] = np.nan
        codings = {"t": packed | encoding, "z": filled | encoding, "t2m": packed | encoding}
        xarray.Dataset(fields, {"time": times}).to_netcdf(path, encoding=codings)
    whole = xarray.concat([xarray.load_dataset(path) for path in paths], "time")
    expected = np.concatenate([whole.t, whole.z[:, [0, 2]], whole.t2m.values[:, None]], 1)
    members = ["t", Column("z", select=[0, 2]), "t2m"]
    column = Column(members, concat=0, axis=(0, -2, -1), dtype="float32")
    dataset = ConcatHDF5Dataset(paths, column, window=(2, 4, 4), stride=(1, 2, 2), continuous=True)
    crops = []
    places = zip(dataset.column(Column.SOURCE)[:], dataset.column(Column.ROW)[:], strict=True)
    for source, (row, y, x) in places:
        crops.append(expected[4 * source + row :][:2, :, y : y + 4, x : x + 4])
    np.testing.assert_array_equal(dataset[:].numpy(), np.array(crops, "f4"))
    twice = ConcatHDF5Dataset(paths, Column(["z", "z"], stack=1), window=2)
    np.testing.assert_array_equal(twice[:2][:, :, :, 1], [whole.z[:2], whole.z[1:3]])
    in_order, swapped = (
        ConcatHDF5Dataset(paths, Column(names, stack=0)) for names in (["t", "z"], ["z", "t"])
    )
    with pytest.raises(DataError, match="units"):
        in_order + swapped


def test_volumes_become_the_channels_of_a_patch(tmp_path):
    values = np.random.default_rng(0).random((4, 5, 6, 7))
    path = write(tmp_path / "a.h5", t1=values[0], t2=values[1], more=values[2:])
    keys = (
        Column(["t1", "t2"], stack=-4),
        Column(["t1", "t2", "more"], concat=0, axis=(-3, -2, -1)),
    )
    two, four = ConcatHDF5Dataset(path, keys, window=(2, 3, 4))[-1]
    assert_same([two.numpy(), four.numpy()], [values[:2, 3:, 3:, 3:], values[:, 3:, 3:, 3:]])


def test_where_sees_a_stack_and_sources_may_have_one(tmp_path):
    path = write(tmp_path / "a.h5", x=[1.0, np.nan, 3], y=[4.0, 5, 6])
    with h5py.File(path, "a") as file:
        file.attrs.update(re=100.0, ma=0.5)
    keys = {
        "xy": Column(["x", "y"], concat=-1, dtype="i8"),
        "all": Column(["x", "y"], stack=0, whole=True),
        "flow": Column([Column(".", attribute="re"), Column(".", attribute="ma")], stack=0),
    }
    dataset = ConcatHDF5Dataset(path, keys, where=lambda rows: np.isfinite(rows["xy"]).all(1))
    assert dataset[:]["xy"].tolist() == [[1, 4], [3, 6]]
    assert dataset[0]["all"].shape == (2, 3) and dataset[1]["flow"].tolist() == [100, 0.5]
    assert "int64[2]" in str(dataset)


@pytest.mark.parametrize(
    ("path", "options", "error", "message"),
    [
        (["a", "b"], {}, ValueError, "either stack="),
        (["a", "b"], {"stack": 0, "concat": 0}, ValueError, "either stack="),
        ("a", {"stack": 0}, ValueError, "list of datasets"),
        ([], {"stack": 0}, ValueError, "at least one"),
        (["a", Column.ROW], {"stack": 0}, TypeError, "take paths"),
        (["a", Column("a", window=2)], {"stack": 0}, ValueError, "share their window"),
        (["a", Column("a", whole=True)], {"stack": 0}, ValueError, "whole dataset"),
        (["a", "b"], {"stack": 0, "ragged": True}, ValueError, "neither ragged"),
        (["a", "b"], {"stack": 0}, DataError, r"'a' in .*a\.h5.*\(3, 2\).*'b' in .*\(3, 5\)"),
        (["a", "b"], {"concat": 0}, DataError, r"concat=0 can't join 'a' in .*a\.h5"),
        (["a", "b"], {"concat": 2}, DataError, r"a\.h5, whose rows have 2 axes"),
        (["a", "a"], {"concat": 0, "window": (2, 2)}, DataError, r"patches of 'a' in .*a\.h5"),
        (["a", "text"], {"stack": 0}, DataError, r"'text' in .*a\.h5 holds text"),
        (["a", "long"], {"stack": 0}, DataError, r"'long' in .*a\.h5 holds int64.*dtype="),
        (["a", "absent"], {"stack": 0}, DataError, r"a\.h5.*'absent'"),
    ],
)
def test_datasets_that_do_not_join_are_refused(tmp_path, path, options, error, message):
    a, b = np.zeros((4, 3, 2), "f4"), np.zeros((4, 3, 5), "f4")
    file = write(tmp_path / "a.h5", a=a, b=b, long=a.astype("i8"), text=[b"t"] * 4)
    with pytest.raises(error, match=message):
        ConcatHDF5Dataset(file, Column(path, **options))


def test_a_transposed_member_is_refused(tmp_path):
    square = np.zeros((2, 3, 3))
    fields = {"u": (("time", "y", "x"), square), "v": (("time", "x", "y"), square)}
    xarray.Dataset(fields).to_netcdf(tmp_path / "a.nc")
    with pytest.raises(DataError, match=r"'x' on axis 2 for 'u' .* axis 1 for 'v'"):
        ConcatHDF5Dataset(tmp_path, Column(["u", "v"], stack=0))
    assert len(ConcatHDF5Dataset(tmp_path, Column(["u", "v"], stack=0, join="position"))) == 2


@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader])
def test_nested_keys_give_nested_samples(tmp_path, loader):
    rows = np.arange(8.0).reshape(4, 2)
    arrays = {"obs/eef": rows, "obs/grip": -rows[:, 0], "actions": rows + 9}
    demos = {f"data/demo_{k}/{name}": one for k in range(2) for name, one in arrays.items()}
    path = write(tmp_path / "a.h5", **demos)
    state = Column(["obs/eef", "obs/grip"], concat=-1, window=range(-1, 1), pad="edge")
    keys = {"obs": {"state": state, "arm": {"eef": "obs/eef"}}, "actions": "actions"}

    def opened(keys):
        return ConcatHDF5Dataset(
            path, keys, groups="data/*", where=lambda rows: rows["obs/arm/eef"][:, 0] < 6
        )

    dataset = opened(keys)
    sample = dataset[0]
    assert list(sample) == ["obs", "actions"] and list(sample["obs"]) == [
        "state",
        "state_mask",
        "arm",
    ]
    assert sample["obs"]["state_mask"].tolist() == [False, True]
    assert dataset.column("obs/state")[1].tolist() == [[0, 1, 0], [2, 3, -2]]
    for whole in (dataset, dataset + opened(keys), dataset.subset([4, 1], transform=dict)):
        expected = torch.utils.data.default_collate([whole[k] for k in range(len(whole))])
        assert_same(next(iter(loader(whole, batch_size=len(whole)))), expected)
    observation, actions = opened([{"obs": keys["obs"]}, "actions"])[0]
    assert_same([observation["obs"], actions], [sample["obs"], sample["actions"]])


def test_the_parts_of_a_sum_match_their_nested_categories_beside_a_stack(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(2), kind=["cat", "dog"])

    def opened(categories):
        kind = Column("kind", categories=categories)
        return ConcatHDF5Dataset(path, {"a": {"x": Column(["x", "x"], stack=0), "kind": kind}})

    assert (opened(["dog", "cat"]) + opened(["dog", "cat"]))[2]["a"]["kind"] == 1
    with pytest.raises(DataError, match="different categories for 'a/kind'"):
        opened(["dog", "cat"]) + opened(["cat", "dog"])


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"obs": {}}, ValueError, "'obs' of keys is empty"),
        ({"obs": {"x": "x"}, "obs/x": "x"}, ValueError, "Two keys go by the name 'obs/x'"),
        ({"obs": ["x", "x"]}, TypeError, "stack=0"),
        ({"o": {"x": Column("x", window=2, pad=0), "x_mask": "x"}}, ValueError, "'o/x_mask'"),
    ],
)
def test_wrong_nestings_are_refused(tmp_path, keys, error, message):
    with pytest.raises(error, match=message):
        ConcatHDF5Dataset(write(tmp_path / "a.h5", x=np.arange(4)), keys)


@pytest.mark.parametrize(
    ("name", "outer", "default"), [("axis", 1, 0), ("decode", False, True), ("select", 0, None)]
)
def test_an_entry_that_asks_for_a_default_never_gets_the_outer_option(name, outer, default):
    entry = Column("b", dtype="f4", **{name: default})
    with pytest.raises(ValueError, match=f"'b' has {name}={default}.*Move that"):
        Column(["a", entry], stack=0, **{name: outer})
    assert Column([Column("a", **{name: outer}), entry], stack=0).path[1] == entry
