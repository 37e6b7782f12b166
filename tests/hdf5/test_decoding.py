"""Decoded values equal xarray's and anndata's, on files that those wrote."""

import pickle

import h5py
import numpy as np
import pytest
import torch

from tests import internals
from tests.hdf5.files import write
from tests.helpers import SHARED, Library, assert_same, needs_shared
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataError, DataLoader

xarray = Library("xarray", "netCDF4")
anndata, pandas, sparse = map(Library, ("anndata", "pandas", "scipy.sparse"))

ENCODINGS = [
    {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767},
    {
        "dtype": "i2",
        "scale_factor": np.float32(0.002),
        "add_offset": np.float32(250),
        "_FillValue": -1,
        "zlib": True,
    },
    {
        "dtype": "i4",
        "scale_factor": np.float32(0.002),
        "add_offset": np.float32(250),
        "missing_value": -9,
    },
    {
        "dtype": "u2",
        "scale_factor": np.float32(0.25),
        "_FillValue": 65535,
        "fletcher32": True,
        "zlib": True,
    },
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
    xarray.Dataset({"t": (("time", "y", "x"), values)}).to_netcdf(
        path, engine="netcdf4", encoding={"t": encoding}
    )
    return path


def test_packed_values_equal_xarrays(tmp_path):
    paths = [netcdf(tmp_path / f"{k}.nc", k, encoding) for k, encoding in enumerate(ENCODINGS)]
    each = [by_xarray(path, "t") for path in paths]
    for path, expected in zip(paths, each, strict=True):
        assert np.isnan(expected).any()
        assert_same(ConcatHDF5Dataset(path, "t")[:].numpy(), expected, path.name)
        assert_same(
            ConcatHDF5Dataset(path, Column("t", whole=True))[0].numpy(), expected, path.name
        )
    whole, order = np.concatenate(each), np.random.default_rng(0).permutation(58)
    column = Column("t", select=np.s_[1:, [4, 0]])
    dataset = pickle.loads(
        pickle.dumps(ConcatHDF5Dataset(paths, column, window=3, continuous=True))
    )
    assert_same(dataset[order].numpy(), whole[order[:, None] + np.arange(3)][:, :, 1:, [4, 0]])
    single = ConcatHDF5Dataset(paths, Column("t", dtype=torch.float32))
    assert_same(next(iter(DataLoader(single + single, 60))).numpy(), whole.astype("f4"))
    with pytest.raises(DataError, match="NaN, which int16 can't hold"):
        ConcatHDF5Dataset(paths, Column("t", dtype="i2"))


def test_decode_false_gives_the_stored_numbers(tmp_path):
    paths = [netcdf(tmp_path / f"{k}.nc", k, ENCODINGS[k]) for k in range(2)]
    raw = ConcatHDF5Dataset(paths, Column("t", decode=False))[:]
    assert_same(
        raw.numpy(), np.concatenate([by_xarray(path, "t", mask_and_scale=False) for path in paths])
    )


def test_times_become_seconds_since_1970(tmp_path):
    times = np.array(["1931-05-06T07:30", "NaT", "2024-02-29T12:00:01.5"], "M8[ns]")
    units = [
        "hours since 1900-01-01 00:00:00.0",
        "days since 2000-1-1",
        "seconds since 1990-01-01T00:00:00+02:00",
    ]
    encodings = [{"units": one, "dtype": "f8", "calendar": "gregorian"} for one in units]
    encodings += [{}, {"units": "nanoseconds since 2001-01-01"}, {"_FillValue": -1, "dtype": "i8"}]
    paths = [tmp_path / f"{k}.nc" for k in range(len(encodings))]
    for path, encoding in zip(paths, encodings, strict=True):
        xarray.Dataset({"at": ("n", times), "flag": ("n", [True, False, True])}).to_netcdf(
            path, encoding={"at": encoding}
        )
    expected = np.concatenate(
        [by_xarray(path, "at") - np.datetime64("1970") for path in paths]
    ) / np.timedelta64(1, "s")
    at, flag = ConcatHDF5Dataset(paths, ["at", "flag"])[:]
    np.testing.assert_allclose(at.numpy(), expected, rtol=0, atol=2e-6)
    assert_same(flag, torch.tensor([True, False, True] * 6))


@pytest.mark.parametrize("calendar", ["noleap", "360_day", "standard"])
def test_other_calendars_count_from_their_own_1970(tmp_path, calendar):
    times = xarray.date_range(
        "1969-12-25", periods=9, freq="40D", calendar=calendar, use_cftime=True
    )
    xarray.Dataset(coords={"at": times}).to_netcdf(
        tmp_path / "a.nc", encoding={"at": {"units": "hours since 1-1-1"}}
    )
    zero = times[0].replace(year=1970, month=1, day=1)
    got = ConcatHDF5Dataset(tmp_path, "at")[:]
    assert got.tolist() == [(time - zero).total_seconds() for time in times]


def test_durations_become_seconds_and_bounds_take_their_times_units(tmp_path):
    spans, encodings = (
        np.array([1, "NaT", 36], "m8[h]").astype("m8[ns]"),
        [{}, {"dtype": "f8", "units": "days"}],
    )
    encodings += [{"dtype": "i2", "_FillValue": -1}, {"units": "milliseconds"}]
    times = np.array(["2001-01-01", "2001-02-01", "2001-03-01", "2001-04-01"], "M8[ns]")
    variables = {"span": ("at", spans), "wet": ("at", [1, 2, 3], {"units": "days"})}
    variables["edges"] = ("at", "two"), np.stack([times[:-1], times[1:]], 1)
    paths = [tmp_path / f"{k}.nc" for k in range(len(encodings))]
    for path, encoding in zip(paths, encodings, strict=True):
        data = xarray.Dataset(variables, {"at": ("at", times[:-1], {"bounds": "edges"})})
        data["at"].encoding["units"] = "days since 2000-01-01"
        data.to_netcdf(path, encoding={"span": encoding})
    got = ConcatHDF5Dataset(paths, list(variables))[:]
    span, wet, edges = (
        np.concatenate([by_xarray(path, name) for path in paths]) for name in variables
    )
    second = np.timedelta64(1, "s")
    for found, expected in zip(
        got, (span / second, wet, (edges - np.datetime64("1970")) / second), strict=True
    ):
        assert_same(found.numpy(), expected)


def test_arrays_of_characters_become_xarrays_strings(tmp_path):
    encodings = [{"dtype": "S1"}, {"dtype": "S1", "_Encoding": "latin-1", "zlib": True}, {}]
    paths = [tmp_path / f"{k}.nc" for k in range(3)]
    for k, (path, encoding) in enumerate(zip(paths, encodings, strict=True)):
        names = np.array([["é" * (k + 1), ""], ["a b ", "c"], ["def", "g"]], object)
        variables = {"names": (("n", "pair"), names), "name": ("n", names[:, 0])}
        xarray.Dataset(variables).to_netcdf(path, encoding=dict.fromkeys(variables, encoding))
    names = np.concatenate([by_xarray(path, "names") for path in paths])
    dataset = ConcatHDF5Dataset(paths, list(variables))
    assert dataset[:] == (names.tolist(), names[:, 0].tolist()) and dataset[3] == (["éé", ""], "éé")
    assert dataset.column(0)[::2, 1].tolist() == names[::2, 1].tolist()
    for options, expected in (({"select": np.s_[..., 0]}, "éé"), ({"window": (1, 1)}, [["c"]])):
        assert ConcatHDF5Dataset(paths, Column("names", **options))[3] == expected
    assert ConcatHDF5Dataset(paths, Column("name", whole=True))[1] == names[3:6, 0].tolist()
    # Here no axis counts characters.
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "flags.nc", "w") as file:
        (
            file.createDimension("n", 1),
            file.createDimension("station", 2),
            file.createVariable("z", "f4", "station"),
        )
        file.createVariable("flag", "S1", ("n", "station"))[:] = [[b"a", b"b"]]
    assert by_xarray(tmp_path / "flags.nc", "flag").shape == (1, 2)
    assert ConcatHDF5Dataset(tmp_path / "flags.nc", "flag")[0] == ["a", "b"]


def test_attributes_that_make_no_sense_stop_only_decoding(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", a=[1], b=[2], c=[3]), "a") as file:
        file["a"].attrs["units"], file["b"].attrs["scale_factor"] = (
            "months since 2000-01-01",
            "none",
        )
    assert ConcatHDF5Dataset(tmp_path, [Column("a", decode=False), Column("b", decode=False), "c"])[
        0
    ] == (1, 2, 3)
    for name, message in (
        ("a", "months have no one length.*decode=False"),
        ("b", "scale_factor of 'b' .* is 'none'"),
    ):
        with pytest.raises(DataError, match=message):
            ConcatHDF5Dataset(tmp_path, name)


def netcdf4(path, **sizes):
    file = pytest.importorskip("netCDF4").Dataset(path, "w")
    for name, size in sizes.items():
        file.createDimension(name, size)
    return file


@pytest.mark.parametrize("options", [{}, {"zlib": True}])
def test_floats_that_netcdf_never_wrote_are_missing_as_in_netcdf4(tmp_path, options):
    with netcdf4(tmp_path / "a.nc", n=4, x=2) as file:
        for name, kind in (("single", "f4"), ("double", "f8"), ("count", "i4")):
            file.createVariable(name, kind, ("n", "x"), **options)[:2] = np.ma.masked_equal(
                [[1, 0], [3, 4]], 0
            )
        file.createVariable("scalar", "f4")
        expected = {name: file[name][:].filled(np.nan) for name in ("single", "double")}
    for name, values in expected.items():
        dataset = ConcatHDF5Dataset(tmp_path, name)
        assert np.isnan(values).sum() == 5
        assert_same([dataset[:].numpy(), dataset[[3, 0]].numpy()], [values, values[[3, 0]]])
        assert_same(ConcatHDF5Dataset(tmp_path, name, window=2)[0].numpy(), values[:2])
    assert ConcatHDF5Dataset(tmp_path, Column("scalar", whole=True))[0].isnan()
    assert_same(
        ConcatHDF5Dataset(tmp_path, "count")[:].numpy(), by_xarray(tmp_path / "a.nc", "count")
    )


@pytest.mark.parametrize("options", [{}, {"zlib": True, "chunksizes": (2, 2)}])
@pytest.mark.parametrize("has_times", [False, True])
def test_a_variable_that_was_not_written_to_the_end_of_an_unlimited_dimension(
    tmp_path, options, has_times
):
    with netcdf4(tmp_path / "a.nc", time=None, x=2) as file:
        file.createVariable("time" if has_times else "full", "f8", "time")[:] = np.arange(7)
        file.createVariable("short", "i2", ("time", "x"), fill_value=-1, **options)[:3] = np.ones(
            (3, 2)
        )
        file.createVariable("none", "f4", ("time", "x"), fill_value=np.nan, **options)
        file.createVariable("word", str, "time")[0] = "a"
    for name in ("short", "none"):
        dataset, expected = (
            ConcatHDF5Dataset(tmp_path, [name, "time"]),
            by_xarray(tmp_path / "a.nc", name),
        )
        assert_same(
            [dataset[:][0].numpy(), dataset[[6, 3, 2]][0].numpy()], [expected, expected[[6, 3, 2]]]
        )
    with pytest.raises(DataError, match=r"'word' has the shape \(7,\) in netCDF.*decode=False"):
        ConcatHDF5Dataset(tmp_path, "word")
    assert len(ConcatHDF5Dataset(tmp_path, Column("short", decode=False))) == 3


def test_a_dimension_without_coordinates_counts_from_zero(tmp_path):
    for k, (size, rows) in enumerate(((3, 3), (None, 4))):
        with netcdf4(tmp_path / f"{k}.nc", n=size, x=2, y=5) as file:
            file.createVariable("v", "f4", ("n", "x"))[:] = np.ones((rows, 2))
            # It is named like a dimension.
            file.createVariable("y", "i2", ("n", "y"))[:] = np.full((rows, 5), 7)
    expected = np.concatenate([by_xarray(tmp_path / f"{k}.nc", "n") for k in range(2)])
    dataset = ConcatHDF5Dataset(tmp_path, ["v", "n", "y", Column("x", whole=True)])
    assert_same(dataset[:][1].numpy(), expected)
    assert [one.tolist() for one in dataset[6][1:]] == [3, [7] * 5, [0, 1]]
    assert next(iter(DataLoader(dataset + dataset, 14)))[1].tolist() == expected.tolist() * 2
    assert ConcatHDF5Dataset(tmp_path, "n", window=2)[-1].tolist() == [2, 3]
    assert len(ConcatHDF5Dataset(tmp_path, "v", where=lambda rows: rows["n"] > 0)) == 5
    assert set(ConcatHDF5Dataset(tmp_path)[0]) == {"v", "y"}


@pytest.mark.parametrize(
    "since",
    [
        *(
            "2000-01-01 12",
            "2000-01-01T12Z",
            "2000-1-1  6:30",
            "2000-01-01 00:00:00.25",
            "2000-01-01 3:00:00 UTC",
        ),
        *(
            "2000-01-01 00:00:00 -6:00",
            "2000-01-01T00:00+0530",
            "2000-01-01 12:00:00+02",
            "2000-01-01 00:00:00 +0:00",
        ),
        *(
            "2000",
            "2000-03",
            "20000301",
            "20000301T1230",
            "2000/03/01 06:00",
            "01-MAR-2000 06:00",
            "1-1-1 00:00:0.0",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
def test_reference_times_equal_xarrays(tmp_path, since):
    with netcdf4(tmp_path / "a.nc", n=1) as file:
        file.createVariable("at", "f8", "n")[:] = 17_600_000 if since.startswith("1-") else 3
        file["at"].units = f"hours since {since}"
    expected = (by_xarray(tmp_path / "a.nc", "at") - np.datetime64("1970")) / np.timedelta64(1, "s")
    assert ConcatHDF5Dataset(tmp_path, "at")[:].tolist() == expected.tolist()


def with_attributes(path, values, **attributes):
    with h5py.File(write(path, x=values), "a") as file:
        file["x"].attrs.update(attributes)
    return path


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"units": "days since 2000-01-01 6 pm"}, "no date"),
        ({"units": "days since 2000-02-30"}, "can't be decoded"),
        ({"units": "days since 2000-01-01", "calendar": "lunar"}, "can't be decoded"),
        ({"scale_factor": [0.5, 2.0]}, "not one number"),
    ],
)
def test_attributes_that_can_be_read_only_in_part_are_refused(tmp_path, attributes, message):
    with pytest.raises(DataError, match=rf"a\.h5.*{message}.*decode=False"):
        ConcatHDF5Dataset(with_attributes(tmp_path / "a.h5", [1, 2], **attributes), "x")


def test_times_do_not_join_numbers_without_units(tmp_path):
    (
        with_attributes(tmp_path / "a.h5", [1], units="days since 2000-01-01"),
        write(tmp_path / "b.h5", x=[2]),
    )
    with pytest.raises(DataError, match=r"a\.h5 has units of time, but .*b\.h5 has none"):
        ConcatHDF5Dataset(tmp_path, "x")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("-999", [5, -9]),
        (b"-999.f", [5, -9]),
        ("-999, -9", [5]),
        ("n/a", [5, -999, -9]),
        ("", [5, -999, -9]),
    ],
)
def test_a_missing_value_that_is_stored_as_text(tmp_path, text, kept):
    found = ConcatHDF5Dataset(
        with_attributes(tmp_path / "a.h5", [5, -999, -9], missing_value=text), "x"
    )[:]
    assert found[~found.isnan()].tolist() == kept


def test_missing_strings_are_none_also_at_the_head_of_a_batch(tmp_path):
    with netcdf4(tmp_path / "a.nc", n=2) as file:
        file.createVariable("name", str, "n", fill_value="?")[:] = np.array(["?", "b"], object)
    assert pandas.isna(by_xarray(tmp_path / "a.nc", "name")).tolist() == [True, False]
    assert next(iter(torch.utils.data.DataLoader(ConcatHDF5Dataset(tmp_path, "name"), 2))) == [
        None,
        "b",
    ]


def test_names_that_only_look_like_a_convention_change_nothing(tmp_path):
    columns = {
        "codes": [7, 9],
        "categories": [1, 0],
        "X": np.ones((2, 2)),
        "bases": np.array([[b"A", b"C"]] * 2),
    }
    for k in range(2):
        write(tmp_path / f"{k}.h5", **columns, var=[0.5, k])
    sample = ConcatHDF5Dataset(tmp_path)[3]
    assert (sample["codes"], sample["bases"], sample["var"]) == (9, ["A", "C"], 1)


def test_a_variable_that_was_copied_without_its_dimensions(tmp_path):
    path = netcdf(tmp_path / "a.nc", 0, ENCODINGS[0])
    with h5py.File(path) as source, h5py.File(tmp_path / "copy.h5", "w") as file:
        source.copy("t", file)
    assert_same(
        ConcatHDF5Dataset([tmp_path / "copy.h5", path], "t")[:6].numpy(), by_xarray(path, "t")
    )


def test_where_gets_decoded_values_of_datasets_that_are_no_keys(tmp_path):
    for k in range(2):
        times = np.datetime64("2021-03-01", "ns") + np.arange(4 * k, 4 * k + 4) * np.timedelta64(
            1, "D"
        )
        data = xarray.Dataset(
            {"x": ("at", np.arange(4) + 4 * k), "t": ("at", [280, np.nan, 290, 300])}, {"at": times}
        )
        data.to_netcdf(tmp_path / f"{k}.nc", group="a[1]", encoding={"t": ENCODINGS[k]})
    end = np.datetime64("2021-03-08", "s").astype(int)
    dataset = ConcatHDF5Dataset(
        tmp_path, "x", groups="a*", where=lambda rows: (rows["at"] < end) & (rows["t"] > 285)
    )
    assert dataset[:].tolist() == [2, 3, 6]


@needs_shared
def test_a_public_netcdf_file():
    path = SHARED / "public/hdf5/pyfive/issue23_A.nc"
    with xarray.open_dataset(path) as file:
        for name in (*file.variables, *file.dims):
            expected = file[name].values
            if expected.dtype.kind == "M":
                expected = np.asarray((expected - np.datetime64("1970")) / np.timedelta64(1, "s"))
            assert_same(
                ConcatHDF5Dataset(path, Column(name, whole=True))[0].numpy(), expected, name
            )


def h5ad(
    path,
    seed,
    kinds,
    form=lambda values: sparse.csr_matrix(values),
    cells=40,
    dtype="f4",
    **options,
):
    numbers = np.random.default_rng(seed)
    x = (numbers.integers(1, 9, (cells, 30)) * (numbers.random((cells, 30)) < 0.2)).astype(dtype)
    x[::7] = 0
    kind = pandas.Categorical(numbers.choice([*kinds, None], cells), categories=kinds)
    obs = pandas.DataFrame({"kind": kind}, index=[f"{seed}-{k}" for k in range(cells)])
    anndata.AnnData(form(x), obs).write_h5ad(path, **options)
    return path


def test_nullable_columns_equal_anndatas(tmp_path):
    kinds, paths = (
        {"count": "Int32", "flag": "boolean", "name": "string"},
        [tmp_path / f"{k}.h5ad" for k in range(4)],
    )
    for k, path in enumerate(paths):
        numbers = np.random.default_rng(k)
        obs = pandas.DataFrame(
            {"count": np.arange(11, dtype="i4"), "flag": numbers.random(11) < 0.5, "name": "é"}
        )
        obs = obs.astype(kinds).mask(numbers.random(obs.shape) < 0.3 * bool(k)) if k != 2 else obs
        with anndata.settings.override(allow_write_nullable_strings=True):
            cells = anndata.AnnData(np.zeros((11, 2)), obs.set_index(obs.index.astype(str)))
            cells.write_h5ad(path, convert_strings_to_categoricals=False)
    obs = pandas.concat([anndata.read_h5ad(path).obs.astype(kinds) for path in paths])
    keys = [f"obs/{name}" for name in kinds]
    dataset = pickle.loads(pickle.dumps(ConcatHDF5Dataset(paths, keys)))
    (counts, flags, names), expected = dataset[:], obs["count"].to_numpy("f8", na_value=np.nan)
    assert_same(
        [counts.numpy(), flags.numpy()], [expected, obs["flag"].to_numpy("f4", na_value=np.nan)]
    )
    assert (
        names
        == [dataset[k][2] for k in range(44)]
        == obs["name"].to_numpy(object, na_value=None).tolist()
    )
    windows = ConcatHDF5Dataset(paths, keys[0], window=2, continuous=True)
    assert_same(windows[:].numpy(), np.stack([expected[:-1], expected[1:]], 1))
    assert ConcatHDF5Dataset(paths, Column("obs/count", decode=False))[0].dtype == torch.int32
    whole = ConcatHDF5Dataset(paths, Column("obs/count", whole=True))
    assert_same(whole[:].numpy(), expected.reshape(4, 11))
    integers = Column("obs/count", dtype="i8")
    with pytest.raises(
        DataError,
        match=rf"{np.isnan(expected).argmax() // 11}\.h5ad has a missing value or NaN, "
        "which int64 can't hold",
    ):
        ConcatHDF5Dataset(paths, integers)[:]
    known = ConcatHDF5Dataset(paths, integers, where=lambda rows: ~np.isnan(rows["obs/count"]))
    assert_same(known[:].numpy(), expected[~np.isnan(expected)].astype("i8"))


def test_all_the_keys_of_an_anndata_file_are_refused_with_some_that_work(tmp_path):
    path = h5ad(tmp_path / "a.h5ad", 0, ["T"])
    with pytest.raises(DataError, match=r"is an anndata file.*keys=\['X', 'obs/kind'\]"):
        ConcatHDF5Dataset(path)


def test_cells_equal_anndatas(tmp_path):
    h5ad(tmp_path / "0.h5ad", 0, ["T", "B", "é"])
    h5ad(tmp_path / "1.h5ad", 1, ["NK", "T"], compression="gzip")
    h5ad(tmp_path / "2.h5ad", 2, ["B"], dtype="i2", compression="lzf")
    files = [anndata.read_h5ad(tmp_path / f"{k}.h5ad") for k in range(3)]
    x, kinds = (
        np.concatenate([one.X.toarray() for one in files]),
        [k for one in files for k in one.obs["kind"]],
    )
    dataset = ConcatHDF5Dataset(tmp_path, {"x": "X", "kind": "obs/kind", "name": "obs/_index"})
    order, names = (
        np.random.default_rng(0).integers(120, size=200),
        dataset.column("kind").categories,
    )
    assert names == ["B", "NK", "T", "é"] == dataset.subset([3]).column("kind").categories
    (batch,) = DataLoader(dataset, 200, sampler=order.tolist(), num_workers=1)
    assert_same(batch["x"].numpy(), x[order])
    assert [[*names, "nan"][code] for code in batch["kind"]] == [str(kinds[k]) for k in order]
    assert_same(dataset.column("x")[3:50, [7, 2]], x[3:50, [7, 2]])
    assert (
        dataset[:0]["x"].shape == (0, 30)
        and dataset[41]["name"] == "1-1"
        and not dataset[0]["x"].any()
    )
    for select in (np.s_[[29, 3, 3]], np.s_[5:20:2], np.arange(30) % 3 == 0, 4):
        windows = ConcatHDF5Dataset(
            tmp_path, Column("X", select=select, dtype="f8"), window=2, continuous=True
        )
        assert_same(windows[:].numpy(), np.stack([x[:-1, select], x[1:, select]], 1).astype("f8"))


def test_categories_as_old_anndata_wrote_them_and_a_code_without_one(tmp_path):
    with h5py.File(
        write(tmp_path / "a.h5", kind=np.int8([1, -1, 0, 2]), names=["z", "a"]), "a"
    ) as file:
        file["kind"].attrs["categories"] = file["names"].ref
    dataset = ConcatHDF5Dataset(tmp_path, "kind")
    assert dataset[:3].tolist() == [0, -1, 1]
    with pytest.raises(DataError, match="the code 2, for which it lists no category"):
        dataset[3]


def test_matrices_stored_by_columns(tmp_path):
    path = h5ad(tmp_path / "a.h5ad", 0, ["T"], sparse.csc_matrix)
    matrix = anndata.read_h5ad(path).X
    with pytest.raises(DataError, match=r"stored by columns \(CSC\).*tocsr") as refusal:
        ConcatHDF5Dataset(path, "X")
    assert "axis" not in str(refusal.value)  # Its columns are genes.
    members = {
        f"matrix/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")
    }
    for file, key in ((path, "X"), (write(tmp_path / "10x.h5", **members), "matrix")):
        assert_same(ConcatHDF5Dataset(file, Column(key, axis=1))[:].numpy(), matrix.toarray().T)
    with pytest.raises(DataError, match=r"those are the cells.*axis=1"):
        ConcatHDF5Dataset(tmp_path / "10x.h5", "matrix")
    with pytest.raises(DataError, match="sparse matrix in only one of"):
        ConcatHDF5Dataset(
            [h5ad(tmp_path / "b.h5ad", 0, ["T"]), h5ad(tmp_path / "c.h5ad", 0, ["T"], np.array)],
            "X",
        )


def test_duplicate_entries_add_up_and_wrong_ones_are_errors(tmp_path):
    members = {
        "X/data": [1.0, 2, 4, 8, 9],
        "X/indices": [2, 2, 0, 3, -1],
        "X/indptr": [0, 3, 4, 5, 4, 5],
    }
    with h5py.File(write(tmp_path / "a.h5", **members), "a") as file:
        file["X"].attrs["shape"] = 5, 3
    dataset = ConcatHDF5Dataset(tmp_path, "X")
    assert dataset[0].tolist() == [4, 0, 3]
    for row, message in (
        (1, "outside the 3 values of row 1"),
        (2, "of row 2"),
        (3, "row 3 the offsets 5 and 4"),
    ):
        with pytest.raises(DataError, match=message):
            dataset[[0, row]]


def test_block_shuffling_of_compressed_cells(tmp_path, monkeypatch):
    matrix = sparse.random(3000, 50, 0.2, "csr", "f4", random_state=0)
    members = {f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")}
    with h5py.File(
        write(tmp_path / "a.h5", {"chunks": (300,), "compression": 1}, **members), "a"
    ) as file:
        file["X"].attrs["shape"] = matrix.shape
    decoded = internals.spy(monkeypatch, "decode_patch_chunks")
    dataset = ConcatHDF5Dataset(tmp_path, ("X", Column.ROW), cache_bytes=60_000)
    for x, rows in DataLoader(
        dataset, batch_sampler=BlockShuffleSampler(dataset, 20, num_workers=0)
    ):
        assert_same(x.numpy(), matrix[rows.numpy()].toarray())
    assert 200 <= sum(len(call.arguments[1]) for call in decoded) < 1.4 * 211
