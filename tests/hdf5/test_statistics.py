"""`statistics()` against NumPy on the rows that a plain loop over the samples finds."""

import pickle
import tracemalloc
import warnings

import h5py
import numpy as np
import pytest
import xarray

from tests import internals
from tests.hdf5.files import STORAGES, write
from torchdata_ext import Column, ConcatHDF5Dataset, DataError


def assert_statistics(found, rows, keep=()):
    rows = np.asarray(rows, np.float64)
    kept = {1 + axis % (rows.ndim - 1) for axis in np.atleast_1d(keep).astype(int)}
    axes = tuple(set(range(rows.ndim)) - kept)
    assert np.array_equal(found.count, (~np.isnan(rows)).sum(axes))
    with warnings.catch_warnings(action="ignore"):
        for name in ("mean", "std", "min", "max"):
            expected = getattr(np, f"nan{name}")(rows, axes)
            assert np.shape(getattr(found, name)) == expected.shape
            np.testing.assert_allclose(getattr(found, name), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("case", range(24))
def test_each_row_that_the_samples_use_counts_once(tmp_path, monkeypatch, case):
    random = np.random.default_rng(case)

    def choose(*options):
        return options[random.integers(len(options))]

    internals.replace(monkeypatch, statistics_piece=choose(40, 200, 1 << 20))
    internals.replace(monkeypatch, statistics_reduced=choose(35, 1 << 17))
    axis, parts, start = choose(0, 1), [], 0
    for number, size in enumerate(random.integers(9, 14, 3)):
        both = random.normal(size=(2, size, 3, 4, 5))
        both[random.random(both.shape) < choose(0, 0.2)] = np.nan
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for name, values in zip("ab", np.moveaxis(both, 1, 1 + axis), strict=True):
                file.create_dataset(name, data=values, **choose(*STORAGES)(values.shape))
            file["id"], file["done"] = start + np.arange(size), np.arange(size) == 6
        parts.append(both)
        start += size
    a, b = np.concatenate(parts, axis=1)
    select = choose(np.s_[:], np.s_[[2, 0]], np.s_[1:, ::2], np.s_[::-1, :, 1:])
    a, b = (rows[(slice(None), *np.index_exp[select])] for rows in (a, b))
    joining, rows = choose(
        ({"path": "a"}, a),
        ({"path": ["a", "b"], "stack": -1}, np.stack([a, b], -1)),
        ({"path": ["a", "b"], "concat": 0}, np.concatenate([a, b], 1)),
    )
    window, pad = (
        choose(range(1), range(-1, 2), range(0, 5, 2), range(2, 4)),
        choose(None, "edge", 0),
    )
    column = Column(**joining, axis=axis, select=select, window=window, pad=pad)
    if choose(False, True):
        column = Column(**joining, axis=(axis, 2), select=select, window=(window, 2), pad=pad)
    dataset = ConcatHDF5Dataset(
        tmp_path,
        {"x": column, "id": Column("id", window=window, pad=-1)},
        stride=choose(1, 2, 5),
        continuous=choose(False, True),
        episodes=choose(None, "done"),
        where=choose(None, lambda rows: rows["id"] % 11 != 8),
    )
    some = [random.integers(len(dataset), size=4) for _ in range(2)]
    both = dataset.subset(some[0]) + dataset.subset(some[1])
    for one in (dataset, dataset + both, both, both.subset([0, 5, 7])):
        used = np.setdiff1d(one.column("id")[:], -1)
        keep = choose((), 0, -1, (2, 0), (0, 1, 2))
        if len(used):
            assert_statistics(one.column("x").statistics(keep), rows[used], keep)


def test_packed_months_match_xarray_and_each_chunk_is_decoded_once(tmp_path, monkeypatch):
    random, dims = np.random.default_rng(0), ("time", "level", "y", "x")
    for month in range(2):
        values = random.normal(280, 5, (12, 3, 8, 10))
        values[:, 0, :2] = np.nan
        packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 279.0 + month}
        packing |= {"_FillValue": -32767, "zlib": True, "chunksizes": (12, 1, 4, 5)}
        fields = xarray.Dataset({"t": (dims, values)}, {"time": np.arange(12) + 12 * month})
        fields.to_netcdf(tmp_path / f"{month}.nc", encoding={"t": packing})
    internals.replace(monkeypatch, statistics_piece=500)
    decoded = internals.spy(monkeypatch, "decode_chunk")
    dataset = ConcatHDF5Dataset(tmp_path, "t", window=4, continuous=True, cache_bytes=0)
    found = dataset.column(0).statistics(keep=0)
    assert len(decoded) == 2 * 3 * 4
    expected = [xarray.load_dataset(tmp_path / f"{month}.nc")["t"] for month in range(2)]
    assert_statistics(found, xarray.concat(expected, "time"), 0)
    assert np.array_equal(pickle.loads(pickle.dumps(found)).std, found.std)


def test_a_large_mean_costs_no_precision(tmp_path, monkeypatch):
    internals.replace(monkeypatch, statistics_piece=100)
    values = 1e9 + np.random.default_rng(0).normal(size=3000)
    found = ConcatHDF5Dataset(write(tmp_path / "a.h5", x=values), "x").column(0).statistics()
    assert found.std == pytest.approx(values.std(), rel=1e-7)


def test_places_without_values_are_nan_and_infinity_counts(tmp_path, monkeypatch):
    internals.replace(monkeypatch, statistics_piece=1)
    values = np.array([[np.nan, np.inf, 1], [np.nan, np.inf, 3], [np.nan, 0, np.nan]])
    column = ConcatHDF5Dataset(write(tmp_path / "a.h5", x=values), "x").column(0)
    with warnings.catch_warnings(action="error"):
        assert_statistics(column.statistics(0), values, 0)


def test_memory_stays_far_below_the_size_of_a_row(tmp_path, monkeypatch):
    internals.replace(monkeypatch, statistics_piece=1 << 14)
    values = np.ones((2, 64, 256, 256), "f4")
    path = write(tmp_path / "a.h5", {"chunks": (2, 8, 32, 32), "compression": "lzf"}, x=values)
    column = ConcatHDF5Dataset(path, "x", window=(1, 8, 8, 8)).column(0)
    tracemalloc.start()
    try:
        assert column.statistics().count == values.size
        assert tracemalloc.get_traced_memory()[1] < values[0].nbytes / 2
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_ways_in_which_files_are_chunked(tmp_path, monkeypatch):
    internals.replace(monkeypatch, statistics_piece=1 << 10)
    values = np.ones((1, 128, 256), "u1")
    for k in range(24):
        write(tmp_path / f"{k}.h5", {"chunks": (1, 8 + k, 256), "compression": "lzf"}, x=values)
    column = ConcatHDF5Dataset(tmp_path, "x").column(0)
    tracemalloc.start()
    try:
        assert (column.statistics(keep=(0, 1)).count == 24).all()
        result_bytes = 5 * 8 * values.size
        assert tracemalloc.get_traced_memory()[1] < 16 * result_bytes
    finally:
        tracemalloc.stop()


def test_every_kind_of_key(tmp_path):
    random, stored = np.random.default_rng(0), []
    for number in range(2):
        columns = {
            "volume": random.random((4, 2, 5 + number)),
            "flat": random.random((9, 2)),
            "starts": [0, 2, 2, 5, 9],
            "slow": random.random(2),
            "mask": random.random(3),
            "table": np.array([(k, k / 2) for k in range(4)], [("a", "i2"), ("b", "f4")]),
        }
        stored.append(columns)
        with h5py.File(write(tmp_path / f"{number}.h5", **columns), "a") as file:
            file.attrs["gain"] = number
            varying = file.create_dataset("varying", (4,), h5py.vlen_dtype("i4"))
            for row in range(4):
                varying[row] = np.arange(row)
    keys = {
        "volume": Column("volume", ragged=True),
        "hits": Column("flat", offsets="starts"),
        "slow": Column("slow", align="linspace"),
        "mask": Column("mask", whole=True),
        "gain": Column(".", attribute="gain"),
        "table": Column("table", fields=["a", "b"]),
        "varying": "varying",
    }
    dataset = ConcatHDF5Dataset(tmp_path, keys).subset([0, 1, 2, 3, 4, 6, 7, 5, 5])

    def joined(name, axis=0):
        return np.concatenate([columns[name] for columns in stored], axis)

    assert_statistics(dataset.column("volume").statistics(0), joined("volume", 2), 0)
    assert_statistics(dataset.column("hits").statistics(-1), joined("flat"), -1)
    assert_statistics(dataset.column("slow").statistics(), joined("slow"))
    assert_statistics(dataset.column("mask").statistics(0), joined("mask").reshape(2, 3), 0)
    assert_statistics(dataset.column("gain").statistics(), [0, 1])
    assert_statistics(dataset.column("table").statistics(0), joined("table").tolist(), 0)
    assert_statistics(dataset.column("varying").statistics(), [0, 0, 1, 0, 1, 2] * 2)
    assert_statistics(dataset.column(Column.ROW).statistics(), [0, 1, 2, 3] * 2)
    with pytest.raises(ValueError, match=r"'volume' have the sizes \(5,\) and others \(6,\)"):
        dataset.column("volume").statistics(1)


def test_what_has_no_statistics_is_refused(tmp_path):
    path = write(tmp_path / "a.h5", x=np.ones((2, 3)), z=np.ones(2, "c8"), name=["a", "b"])
    keys = {"x": "x", "z": "z", "name": "name", "code": Column("name", categories=["a", "b"])}
    dataset = ConcatHDF5Dataset(path, keys)
    for name in ("z", "name", "code"):
        with pytest.raises(TypeError, match=f"needs real numbers, but '{name}'"):
            dataset.column(name).statistics()
    for keep in (1, (0, -1)):
        with pytest.raises(ValueError, match=r"whose rows have the shape \(3,\)"):
            dataset.column("x").statistics(keep)
    for keep in ("level", True, [False], None):
        with pytest.raises(TypeError, match="keep must be an axis"):
            dataset.column("x").statistics(keep)
    with pytest.raises(ValueError, match="use no row"):
        dataset.subset([]).column("x").statistics()
    dataset.close()
    write(path, x=np.zeros((2, 30)))
    with pytest.raises(DataError, match="after it was opened"):
        dataset.column("x").statistics()
