"""Decoded values equal xarray's and anndata's, on files that those wrote, and raw ones that mislead get a warning."""

import pickle
import warnings

import h5py
import numpy as np
import pytest
import torch

from tests.hdf5.files import write
from tests.helpers import SHARED, assert_same, needs_shared
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataError, DataLoader
from torchdata_ext.hdf5.read.compressed import CompressedReader

xarray, anndata, pandas, sparse = map(pytest.importorskip, ("xarray", "anndata", "pandas", "scipy.sparse"))
pytest.importorskip("netCDF4")

ENCODINGS = [
    {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767},
    {"dtype": "i2", "scale_factor": np.float32(0.002), "add_offset": np.float32(250), "_FillValue": -1, "zlib": True},
    {"dtype": "i4", "scale_factor": np.float32(0.002), "add_offset": np.float32(250), "missing_value": -9},
    {"dtype": "u2", "scale_factor": np.float32(0.25), "_FillValue": 65535, "fletcher32": True, "zlib": True},
    {"dtype": "i2", "add_offset": np.float32(200), "_FillValue": 0},
    {"dtype": "i2", "_FillValue": -999},
    {"dtype": "i4", "_FillValue": -999},
    {"dtype": "f4", "_FillValue": 9.96921e36, "fletcher32": True, "shuffle": True, "zlib": True},
    {"dtype": "f8", "fletcher32": True, "shuffle": True, "zlib": True},
    {"dtype": "i1", "_Unsigned": "true", "scale_factor": 1.25, "_FillValue": -1},
]


def by_xarray(path, name, **options):
    with xarray.open_dataset(path, **options) as file:
        return file[name].values


def netcdf(path, seed, encoding):
    numbers = np.random.default_rng(seed)
    values = np.where(numbers.random((6, 4, 5)) < 0.2, np.nan, numbers.uniform(270, 300, (6, 4, 5)))
    xarray.Dataset({"t": (("time", "y", "x"), values)}).to_netcdf(path, engine="netcdf4", encoding={"t": encoding})
    return path


def test_packed_values_equal_xarrays(tmp_path):
    paths = [netcdf(tmp_path / f"{k}.nc", k, encoding) for k, encoding in enumerate(ENCODINGS)]
    each = [by_xarray(path, "t") for path in paths]
    for path, expected in zip(paths, each, strict=True):
        assert np.isnan(expected).any()
        assert_same(ConcatHDF5Dataset(path, Column("t", decode=True))[:].numpy(), expected, path.name)
        assert_same(ConcatHDF5Dataset(path, Column("t", decode=True, whole=True))[0].numpy(), expected, path.name)
    whole, order = np.concatenate(each), np.random.default_rng(0).permutation(58)
    column = Column("t", decode=True, select=np.s_[1:, [4, 0]])
    dataset = pickle.loads(pickle.dumps(ConcatHDF5Dataset(paths, column, window=3, continuous=True)))
    assert_same(dataset[order].numpy(), whole[order[:, None] + np.arange(3)][:, :, 1:, [4, 0]])
    single = ConcatHDF5Dataset(paths, Column("t", decode=True, dtype=torch.float32))
    assert_same(next(iter(DataLoader(single + single, 60))).numpy(), whole.astype("f4"))
    with pytest.raises(DataError, match="NaN, which int16 can't hold"):
        ConcatHDF5Dataset(paths, Column("t", decode=True, dtype="i2"))


def test_raw_counts_stay_the_default_and_get_a_warning(tmp_path):
    paths = [netcdf(tmp_path / f"{k}.nc", k, ENCODINGS[k]) for k in range(2)]
    with pytest.warns(UserWarning, match=r"'t' in .*0\.nc is packed.*Column\('t', decode=True\)"):
        raw = ConcatHDF5Dataset(paths, "t")[:]
    assert_same(raw.numpy(), np.concatenate([by_xarray(path, "t", mask_and_scale=False) for path in paths]))
    with warnings.catch_warnings(action="error"):
        assert_same(ConcatHDF5Dataset(paths, Column("t", decode=False))[:], raw)
        ConcatHDF5Dataset(netcdf(tmp_path / "floats.nc", 0, {}), "t")


def test_times_become_seconds_since_1970(tmp_path):
    times = np.array(["1931-05-06T07:30", "NaT", "2024-02-29T12:00:01.5"], "M8[ns]")
    units = ["hours since 1900-01-01 00:00:00.0", "days since 2000-1-1", "seconds since 1990-01-01T00:00:00+02:00"]
    encodings = [{"units": one, "dtype": "f8", "calendar": "gregorian"} for one in units]
    encodings += [{}, {"units": "nanoseconds since 2001-01-01"}, {"_FillValue": -1, "dtype": "i8"}]
    paths = [tmp_path / f"{k}.nc" for k in range(len(encodings))]
    for path, encoding in zip(paths, encodings, strict=True):
        xarray.Dataset({"at": ("n", times), "flag": ("n", [True, False, True])}).to_netcdf(
            path, encoding={"at": encoding}
        )
    expected = np.concatenate([by_xarray(path, "at") - np.datetime64("1970") for path in paths]) / np.timedelta64(
        1, "s"
    )
    at, flag = ConcatHDF5Dataset(paths, [Column(name, decode=True) for name in ("at", "flag")])[:]
    np.testing.assert_allclose(at.numpy(), expected, rtol=0, atol=2e-6)
    assert_same(flag, torch.tensor([True, False, True] * 6))
    with pytest.warns(UserWarning, match="count time in different units.*decode=True"):
        ConcatHDF5Dataset(paths[:2], "at")


@pytest.mark.parametrize("calendar", ["noleap", "360_day", "standard"])
def test_other_calendars_count_from_their_own_1970(tmp_path, calendar):
    times = xarray.date_range("1969-12-25", periods=9, freq="40D", calendar=calendar, use_cftime=True)
    xarray.Dataset(coords={"at": times}).to_netcdf(tmp_path / "a.nc", encoding={"at": {"units": "hours since 1-1-1"}})
    zero = times[0].replace(year=1970, month=1, day=1)
    got = ConcatHDF5Dataset(tmp_path, Column("at", decode=True))[:]
    assert got.tolist() == [(time - zero).total_seconds() for time in times]


def test_durations_become_seconds_and_bounds_take_their_times_units(tmp_path):
    spans, encodings = np.array([1, "NaT", 36], "m8[h]").astype("m8[ns]"), [{}, {"dtype": "f8", "units": "days"}]
    encodings += [{"dtype": "i2", "_FillValue": -1}, {"units": "milliseconds"}]
    times = np.array(["2001-01-01", "2001-02-01", "2001-03-01", "2001-04-01"], "M8[ns]")
    variables = {"span": ("at", spans), "wet": ("at", [1, 2, 3], {"units": "days"})}
    variables["edges"] = ("at", "two"), np.stack([times[:-1], times[1:]], 1)
    paths = [tmp_path / f"{k}.nc" for k in range(len(encodings))]
    for path, encoding in zip(paths, encodings, strict=True):
        data = xarray.Dataset(variables, {"at": ("at", times[:-1], {"bounds": "edges"})})
        data["at"].encoding["units"] = "days since 2000-01-01"
        data.to_netcdf(path, encoding={"span": encoding})
    got = ConcatHDF5Dataset(paths, [Column(name, decode=True) for name in variables])[:]
    span, wet, edges = (np.concatenate([by_xarray(path, name) for path in paths]) for name in variables)
    second = np.timedelta64(1, "s")
    for found, expected in zip(got, (span / second, wet, (edges - np.datetime64("1970")) / second), strict=True):
        assert_same(found.numpy(), expected)
    with pytest.warns(UserWarning, match="count time in different units.*decode=True"):
        ConcatHDF5Dataset(paths[::3], "span")


def test_arrays_of_characters_become_xarrays_strings(tmp_path):
    encodings = [{"dtype": "S1"}, {"dtype": "S1", "_Encoding": "latin-1", "zlib": True}, {}]
    paths = [tmp_path / f"{k}.nc" for k in range(3)]
    for k, (path, encoding) in enumerate(zip(paths, encodings, strict=True)):
        names = np.array([["é" * (k + 1), ""], ["a b ", "c"], ["def", "g"]], object)
        variables = {"names": (("n", "pair"), names), "name": ("n", names[:, 0])}
        xarray.Dataset(variables).to_netcdf(path, encoding=dict.fromkeys(variables, encoding))
    names = np.concatenate([by_xarray(path, "names") for path in paths])
    dataset = ConcatHDF5Dataset(paths, [Column(name, decode=True) for name in variables])
    assert dataset[:] == (names.tolist(), names[:, 0].tolist()) and dataset[3] == (["éé", ""], "éé")
    assert dataset.column(0)[::2, 1].tolist() == names[::2, 1].tolist()
    for options, expected in (({"select": np.s_[..., 0]}, "éé"), ({"window": (1, 1)}, [["c"]])):
        assert ConcatHDF5Dataset(paths, Column("names", decode=True, **options))[3] == expected
    assert ConcatHDF5Dataset(paths, Column("name", decode=True, whole=True))[1] == names[3:6, 0].tolist()
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "flags.nc", "w") as file:  # Here no axis counts characters.
        file.createDimension("n", 1), file.createDimension("station", 2), file.createVariable("z", "f4", "station")
        file.createVariable("flag", "S1", ("n", "station"))[:] = [[b"a", b"b"]]
    assert by_xarray(tmp_path / "flags.nc", "flag").shape == (1, 2)
    assert ConcatHDF5Dataset(tmp_path / "flags.nc", Column("flag", decode=True))[0] == ["a", "b"]


def test_attributes_that_make_no_sense_stop_only_decoding(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", a=[1], b=[2], c=[3]), "a") as file:
        file["a"].attrs["units"], file["b"].attrs["scale_factor"] = "months since 2000-01-01", "none"
    assert ConcatHDF5Dataset(tmp_path, ["a", "b", Column("c", decode=True)])[0] == (1, 2, 3)
    for name, message in (("a", "months have no one length.*decode=False"), ("b", "scale_factor of 'b' is 'none'")):
        with pytest.raises(DataError, match=message):
            ConcatHDF5Dataset(tmp_path, Column(name, decode=True))


@needs_shared
def test_a_public_netcdf_file():
    path = SHARED / "public/hdf5/pyfive/issue23_A.nc"
    assert_same(ConcatHDF5Dataset(path, Column("q", decode=True))[:].numpy(), by_xarray(path, "q"))


def h5ad(path, seed, kinds, form=sparse.csr_matrix, cells=40, dtype="f4", **options):
    numbers = np.random.default_rng(seed)
    x = (numbers.integers(1, 9, (cells, 30)) * (numbers.random((cells, 30)) < 0.2)).astype(dtype)
    x[::7] = 0
    kind = pandas.Categorical(numbers.choice([*kinds, None], cells), categories=kinds)
    obs = pandas.DataFrame({"kind": kind}, index=[f"{seed}-{k}" for k in range(cells)])
    anndata.AnnData(form(x), obs).write_h5ad(path, **options)
    return path


def test_nullable_columns_equal_anndatas(tmp_path):
    kinds, paths = {"count": "Int32", "flag": "boolean", "name": "string"}, [tmp_path / f"{k}.h5ad" for k in range(4)]
    for k, path in enumerate(paths):
        numbers = np.random.default_rng(k)
        obs = pandas.DataFrame({"count": np.arange(11, dtype="i4"), "flag": numbers.random(11) < 0.5, "name": "é"})
        obs = obs.astype(kinds).mask(numbers.random(obs.shape) < 0.3 * bool(k)) if k != 2 else obs
        with anndata.settings.override(allow_write_nullable_strings=True):
            cells = anndata.AnnData(np.zeros((11, 2)), obs.set_index(obs.index.astype(str)))
            cells.write_h5ad(path, convert_strings_to_categoricals=False)
    obs = pandas.concat([anndata.read_h5ad(path).obs.astype(kinds) for path in paths])
    keys = [Column(f"obs/{name}", decode=True) for name in kinds]
    dataset = pickle.loads(pickle.dumps(ConcatHDF5Dataset(paths, keys)))
    (counts, flags, names), expected = dataset[:], obs["count"].to_numpy("f8", na_value=np.nan)
    assert_same([counts.numpy(), flags.numpy()], [expected, obs["flag"].to_numpy("f4", na_value=np.nan)])
    assert names == [dataset[k][2] for k in range(44)] == obs["name"].to_numpy(object, na_value=None).tolist()
    windows = ConcatHDF5Dataset(paths, keys[0], window=2, continuous=True)
    assert_same(windows[:].numpy(), np.stack([expected[:-1], expected[1:]], 1))
    with pytest.warns(UserWarning, match=r"\.h5ad has missing values.*Column\('obs/count', decode=True\)"):
        assert ConcatHDF5Dataset(paths, "obs/count")[0].dtype == torch.int32
    with pytest.raises(DataError, match="NaN, which int64 can't hold"):
        ConcatHDF5Dataset(paths, Column("obs/count", decode=True, dtype="i8"))


def test_all_the_keys_of_an_anndata_file_are_refused_with_some_that_work(tmp_path):
    path = h5ad(tmp_path / "a.h5ad", 0, ["T"])
    with pytest.raises(DataError, match=r"is an anndata file.*keys=\['X', Column\('obs/kind', decode=True\)\]"):
        ConcatHDF5Dataset(path)


def test_cells_equal_anndatas(tmp_path):
    h5ad(tmp_path / "0.h5ad", 0, ["T", "B", "é"])
    h5ad(tmp_path / "1.h5ad", 1, ["NK", "T"], compression="gzip")
    h5ad(tmp_path / "2.h5ad", 2, ["B"], dtype="i2", compression="lzf")
    files = [anndata.read_h5ad(tmp_path / f"{k}.h5ad") for k in range(3)]
    x, kinds = np.concatenate([one.X.toarray() for one in files]), [k for one in files for k in one.obs["kind"]]
    dataset = ConcatHDF5Dataset(tmp_path, {"x": "X", "kind": Column("obs/kind", decode=True), "name": "obs/_index"})
    order, names = np.random.default_rng(0).integers(120, size=200), dataset.column("kind").categories
    assert names == ["B", "NK", "T", "é"] == dataset.subset([3]).column("kind").categories
    (batch,) = DataLoader(dataset, 200, sampler=order.tolist(), num_workers=1)
    assert_same(batch["x"].numpy(), x[order])
    assert [[*names, "nan"][code] for code in batch["kind"]] == [str(kinds[k]) for k in order]
    assert_same(dataset.column("x")[3:50, [7, 2]], x[3:50, [7, 2]])
    assert dataset[:0]["x"].shape == (0, 30) and dataset[41]["name"] == "1-1" and not dataset[0]["x"].any()
    for select in (np.s_[[29, 3, 3]], np.s_[5:20:2], np.arange(30) % 3 == 0, 4):
        windows = ConcatHDF5Dataset(tmp_path, Column("X", select=select, dtype="f8"), window=2, continuous=True)
        assert_same(windows[:].numpy(), np.stack([x[:-1, select], x[1:, select]], 1).astype("f8"))


def test_codes_that_disagree_get_a_warning(tmp_path):
    paths = [h5ad(tmp_path / "0.h5ad", 0, ["T", "B"]), h5ad(tmp_path / "1.h5ad", 1, ["NK", "T"])]
    for key in ("obs/kind", "obs/kind/codes"):
        with pytest.warns(UserWarning, match="number their categories differently.*decode=True"):
            raw = ConcatHDF5Dataset(paths, key)
        assert raw[:40].tolist() == anndata.read_h5ad(paths[0]).obs["kind"].cat.codes.tolist()
        assert not hasattr(raw.column(0), "categories")
    with warnings.catch_warnings(action="error"):
        ConcatHDF5Dataset(paths[:1] * 2, "obs/kind")
    a, b = (ConcatHDF5Dataset(path, Column("obs/kind", decode=True)) for path in paths)
    assert (a + a).column(0).categories == ["B", "T"] and not hasattr((a + b).column(0), "categories")
    with pytest.warns(UserWarning, match="parts of this sum have different categories"):
        list(DataLoader(a + b, 80))


@pytest.mark.parametrize("key", ["X", "layers/counts", "raw/X"])
def test_genes_that_disagree_get_a_warning(tmp_path, key):
    import anndata
    from scipy import sparse

    for name, genes in (("1", "ab"), ("2", "ab"), ("3", "ba")):
        cells = anndata.AnnData(sparse.csr_matrix(np.eye(2)), layers={"counts": np.eye(2)})
        cells.var_names, cells.obs["n"] = list(genes), [1, 2]
        cells.raw = cells
        cells.write_h5ad(tmp_path / f"{name}.h5ad")
    with warnings.catch_warnings(action="error"):
        ConcatHDF5Dataset(tmp_path / "[12].h5ad", key), ConcatHDF5Dataset(tmp_path, "obs/n")
    with pytest.warns(UserWarning, match=r"1\.h5ad and .*3\.h5ad name other genes"):
        ConcatHDF5Dataset(tmp_path, key)


def test_categories_as_old_anndata_wrote_them_and_a_code_without_one(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", kind=np.int8([1, -1, 0, 2]), names=["z", "a"]), "a") as file:
        file["kind"].attrs["categories"] = file["names"].ref
    dataset = ConcatHDF5Dataset(tmp_path, Column("kind", decode=True))
    assert dataset[:3].tolist() == [0, -1, 1]
    with pytest.raises(DataError, match="the code 2, for which it lists no category"):
        dataset[3]


def test_matrices_stored_by_columns(tmp_path):
    path = h5ad(tmp_path / "a.h5ad", 0, ["T"], sparse.csc_matrix)
    matrix = anndata.read_h5ad(path).X
    with pytest.raises(DataError, match=r"stored by columns \(CSC\).*axis=1.*tocsr"):
        ConcatHDF5Dataset(path, "X")
    members = {f"matrix/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
    for file, key in ((path, "X"), (write(tmp_path / "10x.h5", **members), "matrix")):
        assert_same(ConcatHDF5Dataset(file, Column(key, axis=1))[:].numpy(), matrix.toarray().T)
    with pytest.raises(DataError, match="sparse matrix in only one of"):
        ConcatHDF5Dataset([h5ad(tmp_path / "b.h5ad", 0, ["T"]), h5ad(tmp_path / "c.h5ad", 0, ["T"], np.array)], "X")


def test_duplicate_entries_add_up_and_wrong_ones_are_errors(tmp_path):
    members = {"X/data": [1.0, 2, 4, 8, 9], "X/indices": [2, 2, 0, 3, -1], "X/indptr": [0, 3, 4, 5, 4, 5]}
    with h5py.File(write(tmp_path / "a.h5", **members), "a") as file:
        file["X"].attrs["shape"] = 5, 3
    dataset = ConcatHDF5Dataset(tmp_path, "X")
    assert dataset[0].tolist() == [4, 0, 3]
    for row, message in ((1, "outside the 3 values of row 1"), (2, "of row 2"), (3, "row 3 the offsets 5 and 4")):
        with pytest.raises(DataError, match=message):
            dataset[[0, row]]


def test_block_shuffling_of_compressed_cells(tmp_path, monkeypatch):
    matrix = sparse.random(3000, 50, 0.2, "csr", "f4", random_state=0)
    members = {f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")}
    with h5py.File(write(tmp_path / "a.h5", {"chunks": (300,), "compression": 1}, **members), "a") as file:
        file["X"].attrs["shape"] = matrix.shape
    decoded, load = [], CompressedReader._load
    monkeypatch.setattr(CompressedReader, "_load", lambda *arguments: decoded.extend(arguments[1]) or load(*arguments))
    dataset = ConcatHDF5Dataset(tmp_path, ("X", Column.ROW), cache_bytes=60_000)
    for x, rows in DataLoader(dataset, batch_sampler=BlockShuffleSampler(dataset, 20, num_workers=0)):
        assert_same(x.numpy(), matrix[rows.numpy()].toarray())
    assert 200 <= len(decoded) < 1.4 * 211
