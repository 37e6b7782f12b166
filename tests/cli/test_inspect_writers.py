"""The line that `inspect` prints for files of the writers that it knows gives what those writers
read.
"""

import h5py
import numpy as np
import pytest

from tests.cli.inspecting import inspected, keys, left_out
from tests.cli.running import result
from tests.hdf5.files import write
from torchdata_ext.cli.main import main

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("form", ["csr_matrix", "csc_matrix", "dense"])
def test_anndata(tmp_path, capsys, form):
    anndata, pandas, sparse = map(pytest.importorskip, ("anndata", "pandas", "scipy.sparse"))
    x = (RANDOM.random((8, 8)) > 0.7).astype("f4")
    for k, kinds in enumerate(("BT", "AT")):
        obs = pandas.DataFrame(
            {"kind": pandas.Categorical(list(kinds * 4))}, index=list("abcdefgh")
        )
        stored = x if form == "dense" else getattr(sparse, form)(x)
        anndata.AnnData(stored, obs, layers={"counts": x.astype("f8")}).write_h5ad(
            tmp_path / f"{k}.h5ad"
        )
    found, dataset = inspected(capsys, tmp_path)
    assert found["writer"] == "anndata" and {"layers/counts", "var/_index"} <= set(left_out(found))
    kinds = dataset.column("obs/kind")
    assert "".join(kinds.categories[code] for code in kinds[:]) == "BT" * 4 + "AT" * 4
    if form == "csc_matrix":
        assert "tocsr()" in left_out(found)["X"]
    else:
        np.testing.assert_array_equal(dataset[8:]["X"], x)


@pytest.mark.parametrize("genes", ["ba", "abc"])
def test_no_option_hides_other_genes(tmp_path, capsys, genes):
    anndata, pandas = map(pytest.importorskip, ("anndata", "pandas"))
    for k, names in enumerate(("ab", genes)):
        anndata.AnnData(
            np.ones((9, len(names))), var=pandas.DataFrame(index=list(names))
        ).write_h5ad(tmp_path / f"{k}.h5ad")
    found, dataset = inspected(capsys, tmp_path)
    assert (
        len(dataset.sources) == 1
        and "of 'genes'" in found["notes"][-1]
        and "Column" not in found["python"]
    )


def test_the_columns_of_a_sparse_matrix_are_not_taken_for_samples(tmp_path, capsys):
    path = write(
        tmp_path / "a.h5",
        y=np.ones(3),
        **{"x/data": [1.0], "x/indices": [2], "x/indptr": [0, 1, 1]},
    )
    with h5py.File(path, "a") as file:
        file["x"].attrs.update({"shape": (3, 2), "h5sparse_format": "csc"})
    found, _ = inspected(capsys, path)
    assert keys(found) == "['y']" and "tocsr()" in left_out(found)["x"]


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_pandas_columns_that_differ_between_files_stay_out(tmp_path, capsys, form):
    pandas, _ = map(pytest.importorskip, ("pandas", "tables"))
    for k, (names, kinds) in enumerate((("mn", "BT"), ("nm", "AB"))):
        frame = pandas.DataFrame(
            {**dict.fromkeys("abc", np.ones(2)), **dict.fromkeys(names, np.arange(2))}
        )
        if form == "table":
            frame["kind"] = pandas.Categorical(list(kinds))
        frame.to_hdf(tmp_path / f"{k}.h5", key="frame", format=form)
    found, dataset = inspected(capsys, tmp_path)
    assert [one.tolist() for one in dataset[3].values()] == [[1, 1, 1]] and "1.h5" in str(
        found["left_out"]
    )


def test_a_nullable_column_is_one_key(tmp_path, capsys):
    anndata, pandas = map(pytest.importorskip, ("anndata", "pandas"))
    obs = pandas.DataFrame({"age": pandas.array([7, None], "Int8")}, index=["a", "b"])
    anndata.AnnData(np.ones((2, 9), "f4"), obs).write_h5ad(tmp_path / "a.h5ad")
    found, dataset = inspected(capsys, tmp_path)
    np.testing.assert_array_equal(dataset.column("obs/age")[:], [7, np.nan])
    assert "mask" not in keys(found)


@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lat", "lon", "time")])
def test_xarray(tmp_path, capsys, order):
    xarray, _ = map(pytest.importorskip, ("xarray", "netCDF4"))
    for k in range(2):
        time = np.datetime64(f"202{k}-01-01", "ns") + np.arange(4) * np.timedelta64(1, "h")
        variables = {
            "t2m": (order, 280 + RANDOM.random((4, 4, 4))),
            "land": (("lat", "lon"), np.ones((4, 4))),
        }
        packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 270.0 + k, "_FillValue": -1}
        data = xarray.Dataset(variables, {"time": time, "lat": np.arange(4.0)})
        data.to_netcdf(tmp_path / f"{k}.nc", encoding={"t2m": packing})
    found, dataset = inspected(capsys, tmp_path)
    assert found["writer"] == "netCDF" and set(left_out(found)) == {"land", "lat"}
    expected = xarray.load_dataset(tmp_path / "1.nc").isel(time=2)
    t2m, seconds = dataset[6].values()
    np.testing.assert_array_equal(t2m, expected.t2m)
    assert seconds == expected.time.values.astype("datetime64[s]").astype(int)


@pytest.mark.parametrize(
    "options", [{}, {"format": "table"}, {"format": "table", "data_columns": True}]
)
def test_pandas(tmp_path, capsys, options):
    pandas, _ = map(pytest.importorskip, ("pandas", "tables"))
    frame = pandas.DataFrame(
        {"a": RANDOM.random(5), "b": RANDOM.random(5), "n": range(5), "word": list("vwxyz")}
    )
    frame.to_hdf(tmp_path / "a.h5", key="frame", **options)
    frame[["a"]].to_hdf(tmp_path / "a.h5", key="other", **options)
    found, dataset = inspected(capsys, tmp_path)
    floats, integers = dataset[:].values()
    np.testing.assert_array_equal(floats, frame[["a", "b"]])
    np.testing.assert_array_equal(integers, frame[["n"]])
    assert "has the columns 'a', 'b'." in found["notes"][1]
    assert any("'word'" in one["reason"] for one in found["left_out"])
    assert not any("_i_table" in one["name"] for one in found["datasets"])


def test_an_empty_frame_s_dummy_values_are_no_samples(tmp_path, capsys):
    pandas, _ = map(pytest.importorskip, ("pandas", "tables"))
    pandas.DataFrame({"a": np.ones(0)}).to_hdf(tmp_path / "a.h5", key="frame")
    assert result(capsys, "inspect", tmp_path)[0]["python"] is None


def test_pickles_in_attributes_are_not_loaded(tmp_path, capsys):
    path = write(tmp_path / "a.h5", **{"frame/table": np.ones(3, [("a", "f4")])})
    with h5py.File(path, "a") as file:
        file["frame"].attrs["pandas_type"] = "frame_table"
        file["frame/table"].attrs["a_kind"] = f"cos\nmkdir\n(V{tmp_path / 'made'}\ntR."
    assert inspected(capsys, path)[0]["writer"] == "pandas" and not (tmp_path / "made").exists()


def test_the_well(tmp_path, capsys):
    fields = {
        "t0_fields/density": np.ones((4, 4, 4, 4)),
        "t1_fields/velocity": np.ones((4, 4, 4, 4, 2)),
    }
    others = {
        name: np.ones(4)
        for name in ("dimensions/time", "dimensions/x", "boundary_conditions/x_wall/mask")
    }
    path = write(tmp_path / "a.hdf5", **fields, **others, **{"t0_fields/depth": np.ones((4, 4))})
    with h5py.File(path, "a") as file:
        file["t0_fields/depth"].attrs["sample_varying"] = False
    found, _ = inspected(capsys, path)
    assert keys(found) == "['t1_fields/velocity', 't0_fields/density']"


def test_loom_and_10x_have_cells_in_columns(tmp_path, capsys):
    x = np.arange(9).reshape(3, 3)
    loom = write(
        tmp_path / "a.loom",
        matrix=x,
        **{"col_attrs/cell": np.ones(3), "row_attrs/gene": np.ones(3)},
    )
    found, dataset = inspected(capsys, loom)
    assert dataset[1]["matrix"].tolist() == [1, 4, 7] and set(left_out(found)) == {"row_attrs/gene"}
    parts = {
        "data": [5, 7],
        "indices": [2, 0],
        "indptr": [0, 1, 2, 2, 2],
        "shape": [3, 4],
        "barcodes": list("abcd"),
    }
    _, dataset = inspected(
        capsys, write(tmp_path / "b.h5", **{f"matrix/{name}": one for name, one in parts.items()})
    )
    assert dataset[0]["matrix"].tolist() == [0, 0, 5] and dataset[0]["matrix/barcodes"] == "a"


def test_matlab_s_rows_are_the_last_axis(tmp_path, capsys):
    path = write(tmp_path / "a.mat", X=np.ones((13, 50)), y=np.ones((1, 50)))
    with h5py.File(path, "a") as file:
        file["X"].attrs["MATLAB_class"] = file["y"].attrs["MATLAB_class"] = "double"
    assert keys(inspected(capsys, path)[0]) == "[Column('X', axis=-1), Column('y', axis=-1)]"


def test_one_row_of_a_table_whose_members_are_unaligned(tmp_path, capsys):
    rows = np.array([(1.5, 7), (2.5, 8)], [("a", "f8"), ("flag", "u1")])
    _, dataset = inspected(capsys, write(tmp_path / "a.h5", table=rows))
    assert dataset[1]["table"] == {"a": 2.5, "flag": 8} and dataset[1:]["table"]["a"].tolist() == [
        2.5
    ]


def test_netcdf_3_is_named(tmp_path, capsys):
    xarray, _ = map(pytest.importorskip, ("xarray", "netCDF4"))
    xarray.Dataset({"t": ("time", [1.0])}).to_netcdf(tmp_path / "a.nc", format="NETCDF3_64BIT")
    assert main(["inspect", str(tmp_path)]) == 1 and "nccopy -k nc4" in capsys.readouterr().err
