"""Files join only if a place in a sample, and a number there, mean the same in each."""

import pickle

import h5py
import numpy as np
import pytest
from torch.utils import data

from tests import internals
from tests.hdf5.files import write
from tests.helpers import Library
from torchdata_ext import Column, ConcatHDF5Dataset, DataError

xarray = Library("xarray", "netCDF4")
anndata, pandas, sparse = map(Library, ("anndata", "pandas", "scipy.sparse"))


def field(hours=(0, 6), units="m s-1"):
    times = np.datetime64("2022-05-01", "ns") + np.array(hours) * np.timedelta64(1, "h")
    coordinates = {"time": times, "level": [300, 700], "y": [0.1, 0.2, 0.3], "x": [5.0, 6, 7]}
    return xarray.Dataset(
        {"u": (list(coordinates), np.ones((len(hours), 2, 3, 3)), {"units": units})}, coordinates
    )


def saved(folder, *datasets):
    paths = [folder / f"{k}.nc" for k in range(len(datasets))]
    for path, dataset in zip(paths, datasets, strict=True):
        dataset.to_netcdf(path)
    return paths


def joins(paths, key, **options):
    """Return every way to join these files."""

    def parts():
        return [
            pickle.loads(pickle.dumps(ConcatHDF5Dataset(path, key, **options))) for path in paths
        ]

    return (
        lambda: ConcatHDF5Dataset(paths, key, **options),
        lambda: sum(parts()[1:], parts()[0].subset(slice(None))),
        lambda: data.ConcatDataset(parts()),
    )


def assert_joined(paths, key, **options):
    assert len({len(join()) for join in joins(paths, key, **options)}) == 1


def assert_refused(paths, key, message, **options):
    for join in joins(paths, key, **options):
        with pytest.raises(DataError, match=rf'{message}.*join="position"') as refusal:
            join()
        assert paths[-1].name in str(refusal.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda one: one.sortby("y", ascending=False), r"0\.1 at place 0 of 'y', but .* has 0\.3"),
        (
            lambda one: one.assign_coords(level=[300, 850]),
            "700 at place 1 of 'level', but .* has 850",
        ),
        (lambda one: one.assign_coords(x=one.x + 0.001), "of 'x'"),
        (lambda one: one.transpose(..., "x", "y"), r"the dimensions \('time', 'level', 'y', 'x'\)"),
        (lambda one: one.transpose("level", ...), "the dimensions"),
        (lambda one: one.drop_vars(["x", "y"]).transpose(..., "x", "y"), "the dimensions"),
        (lambda one: field(units="km/h"), "the units 'm s-1', but .* has 'km/h'"),
        (lambda one: field(units="m s-2"), "the units"),
    ],
)
def test_other_grids_and_units_are_refused(tmp_path, change, message):
    paths = saved(tmp_path, field(), field(), change(field()))
    for decode in (True, False):
        assert_refused(paths, Column("u", decode=decode), message)
    assert_joined(paths, Column("u", join="position"))


@pytest.mark.parametrize(
    "change",
    [
        lambda one: one.assign_coords(y=one.y.astype("f4"), level=one.level.astype("f8")),
        lambda one: one.rename(time="valid_time", y="latitude"),
        lambda one: one.drop_vars("x"),
        lambda one: field(units="m/s"),
        lambda one: field(units="m s**-1"),
        lambda one: field(units=""),
    ],
)
def test_one_grid_that_is_written_in_another_way_joins(tmp_path, change):
    assert_joined(saved(tmp_path, field(), change(field((12, 18, 24)))), "u")


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        *(
            ("K", "Kelvin", True),
            ("degC", "degrees_Celsius", True),
            ("°C", "deg C", True),
            ("1", "(0 - 1)", True),
        ),
        *(
            ("kg/m2/s", "kg m-2 s-1", True),
            ("W/m^2", "W m**-2", True),
            ("meters", "m", True),
            ("mb", "hPa", True),
        ),
        *(
            ("K", "degC", False),
            ("m", "mm", False),
            ("Pa", "hPa", False),
            ("1", "%", False),
            ("mW", "MW", False),
        ),
        *(
            ("1e-3", "1e-6", False),
            ("0.1 mm", "mm", False),
            ("ms", "s", False),
            ("1/s", "s", False),
        ),
    ],
)
def test_units_are_compared_whatever_their_spelling(tmp_path, first, second, same):
    paths = [write(tmp_path / f"{k}.h5", x=[1.0]) for k in range(2)]
    for path, units in zip(paths, (first, second), strict=True):
        with h5py.File(path, "a") as file:
            file["x"].attrs["units"] = units
    if same:
        assert_joined(paths, "x")
    else:
        assert_refused(paths, "x", "the units")


def test_a_file_without_coordinates_does_not_hide_a_difference_between_others(tmp_path):
    paths = saved(tmp_path, field().drop_vars("y"), field(), field().sortby("y", ascending=False))
    assert_refused(paths, "u", "of 'y'")


def test_only_the_selected_places_have_to_agree(tmp_path):
    paths = saved(tmp_path, field(), field().assign_coords(level=[300, 850]))
    assert_joined(paths, Column("u", select=0))
    assert_refused(paths, Column("u", select=1), "at place 1 of 'level'")
    paths = saved(tmp_path, field(), field().sortby("y", ascending=False))
    assert (
        len(
            ConcatHDF5Dataset(paths[0], "u")
            + ConcatHDF5Dataset(paths[1], Column("u", select=np.s_[:, ::-1]))
        )
        == 4
    )


def test_patches_and_ragged_rows_may_come_from_other_regions_but_not_upside_down(tmp_path):
    elsewhere = field().assign_coords(y=[4.0, 5, 6]).isel(y=slice(2))
    for column, options in (
        (Column("u"), {"window": (1, 2, 1, 2)}),
        (Column("u", ragged=True), {}),
    ):
        assert_joined(saved(tmp_path, field(), elsewhere), column, **options)
        assert_refused(
            saved(tmp_path, field(), elsewhere.isel(y=[1, 0])),
            column,
            "'y' from 0.1 to 0.3",
            **options,
        )
        assert_refused(
            saved(tmp_path, field(), field().assign_coords(level=[1, 2])),
            column,
            "'level'",
            **options,
        )


def test_a_whole_variable_may_have_its_own_times_and_a_coordinate_its_own_values(tmp_path):
    paths = saved(tmp_path, field(), field((12, 18)).assign_coords(y=[7.0, 8, 9]))
    assert_joined(paths, Column("y", whole=True))
    assert_refused(paths, Column("u", whole=True), "of 'y'")
    assert_joined(saved(tmp_path, field(), field((12, 18))), Column("u", whole=True))


@pytest.mark.parametrize("coordinate", ["station", "name"])
@pytest.mark.parametrize("encoding", [{}, {"dtype": "S1"}])
def test_stations_in_another_order(tmp_path, coordinate, encoding):
    stations = xarray.Dataset(
        {"rain": (("time", "station"), np.ones((3, 2)))},
        {coordinate: ("station", ["Oslo", "Bern"])},
    )
    stations[coordinate].encoding = encoding
    paths = saved(tmp_path, stations, stations.isel(station=[1, 0]))
    assert_refused(paths, "rain", "'Oslo' at place 0 of 'station'")
    assert ConcatHDF5Dataset(paths, coordinate)[:] == ["Oslo", "Bern", "Bern", "Oslo"]


def test_times_of_other_calendars(tmp_path):
    calendars = ("standard", "proleptic_gregorian", "noleap")
    times = [
        xarray.date_range("2001", periods=2, calendar=calendar, use_cftime=True)
        for calendar in calendars
    ]
    paths = saved(tmp_path, *(xarray.Dataset(coords={"time": one}) for one in times))
    assert_joined(paths[:2], "time")
    assert_refused(paths, "time", "noleap calendar")


def test_enumerations_and_flags_that_number_their_names_differently(tmp_path):
    paths = [tmp_path / f"{k}.h5" for k in range(3)]
    for path, names in zip(paths, ("land sea", "land sea ice", "sea land"), strict=True):
        numbers = {name: number for number, name in enumerate(names.split())}
        with h5py.File(
            write(path, enum=np.zeros(2, h5py.enum_dtype(numbers)), flag=[0, 1]), "a"
        ) as file:
            file["flag"].attrs.update(flag_values=list(numbers.values()), flag_meanings=names)
    for key in ("enum", "flag"):
        assert_joined(paths[:2], key)
        assert_refused(paths, key, "for 'land'")


def cells(path, genes, names="xy"):
    matrix = np.ones((2, len(genes)))
    frames = (pandas.DataFrame({"n": range(len(index))}, list(index)) for index in (names, genes))
    table = anndata.AnnData(sparse.csr_matrix(matrix), *frames, layers={"counts": matrix})
    table.raw = table
    table.write_h5ad(path)
    return path


@pytest.mark.parametrize("key", ["X", "layers/counts", "raw/X"])
@pytest.mark.parametrize(
    ("genes", "message"),
    [("acb", "'b' at place 1 of 'genes', but .* has 'c'"), ("abcd", "nothing at place 3")],
)
def test_other_genes_are_refused(tmp_path, key, genes, message):
    paths = [
        cells(tmp_path / f"{k}.h5ad", own, names)
        for k, (own, names) in enumerate((("abc", "xy"), ("abc", "vw"), (genes, "xy")))
    ]
    assert_joined(paths[:2], key)
    assert_joined(paths, "obs/n")
    if len(genes) == 3:
        assert_joined(paths, Column(key, select=[0]))
    assert_refused(paths, key, message)
    assert_refused(paths, Column(key, ragged=True), message)


def test_the_genes_of_loom_and_of_groups_and_the_columns_of_pandas(tmp_path):
    pytest.importorskip("tables")
    paths = [
        write(tmp_path / f"{genes}.loom", matrix=np.ones((2, 3)), **{"row_attrs/Gene": list(genes)})
        for genes in ("ab", "ba")
    ]
    assert_refused(paths, Column("matrix", axis=1), "of 'genes'")
    with h5py.File(tmp_path / "donors.h5", "w") as file:
        for genes in ("ab", "ba"):
            anndata.io.write_elem(file, genes, anndata.read_h5ad(cells(tmp_path / "a.h5ad", genes)))
    with pytest.raises(DataError, match="of 'genes'"):
        ConcatHDF5Dataset(tmp_path / "donors.h5", "X", groups="*")
    for path, names in zip(paths, ("ab", "ba"), strict=True):
        pandas.DataFrame(np.ones((2, 2)), columns=list(names)).to_hdf(path, key="frame", mode="w")
    assert_refused(paths, "frame/block0_values", "of 'columns'")


def test_keys_whose_rows_run_along_different_dimensions(tmp_path):
    (path,) = saved(tmp_path, field().assign(v=field().u.transpose("level", ...)))
    for keys in (["u", "v"], ["level", "u"]):
        with pytest.raises(DataError, match="run along"):
            ConcatHDF5Dataset(path, keys)
    assert len(ConcatHDF5Dataset(path, ["u", Column("v", axis=1), "time"])) == 2


def test_unequal_lengths_get_no_advice_that_would_hide_them(tmp_path):
    with pytest.raises(DataError, match="has 4 rows, but 'y' has 3") as refusal:
        ConcatHDF5Dataset(write(tmp_path / "a.h5", x=np.ones(4), y=np.ones(3)), ["x", "y"])
    assert "align" not in str(refusal.value) and "axis" not in str(refusal.value)


def paired(paths, key, **options):
    return ConcatHDF5Dataset(paths[0], [key, Column(key, file=lambda _: paths[1], **options)])


def test_a_companion_must_be_of_the_same_times_and_cells(tmp_path):
    other_origin = field().isel(y=[0, 2])
    other_origin.time.encoding["units"] = "minutes since 1980-01-01"
    assert len(paired(saved(tmp_path, field(), other_origin), "u")) == 2
    assert len(paired(saved(tmp_path, field(), field((0, 3, 6))), "u", align="linspace")) == 2
    for other, options, message in (
        (
            field((0, 12)),
            {},
            "Row 1 of .* is of 2022-05-01T06:00:00, but in .* of 2022-05-01T12:00:00",
        ),
        (field((24, 27, 30)), {"align": "linspace"}, "runs from 2022-05-01T00:00:00"),
        (field().sortby("y", ascending=False), {}, "'y' in different orders"),
    ):
        paths = saved(tmp_path, field(), other)
        with pytest.raises(DataError, match=rf'{message}.*join="position"'):
            paired(paths, "u", **options)
        assert len(paired(paths, "u", join="position", **options)) == 2
    with pytest.raises(DataError, match=r"Row 0 of .* is of 'x', but in .* of 'y'"):
        paired([cells(tmp_path / f"{names}.h5ad", "ab", names) for names in ("xy", "yx")], "obs/n")


@pytest.mark.parametrize(
    ("hours", "message"),
    [
        ([(0, 6), (12, 18), (24,)], None),
        ([(24, 18), (12, 6)], None),
        ([(0,), (6,), (12,)], None),
        ([(0, 24, 96), (120, 144), (216, 240)], None),  # Some days have no data.
        ([(0, 744, 1416), (2160, 2880)], None),  # Months.
        (
            [(0, 6), (24, 30), (12, 18)],
            r"06:00:00, the last time of 'u' in .*1\.nc, on to .* the order of their times",
        ),
        ([(0, 6), (6, 12)], "without overlaps"),
        (
            [(0, 6), (18, 24)],
            r"0\.nc, on to 2022-05-01T18:00:00, the first of .*1\.nc. Add what is missing",
        ),
        ([(0,), (6,), (18,), (24,)], "Add what is missing"),
        ([(6,), (0,)], "the order of their times"),
        ([(0,), (0,)], "without overlaps"),
    ],
)
def test_a_continuous_series_has_no_jump_in_time(tmp_path, hours, message):
    paths = saved(tmp_path, *map(field, hours))
    if message is None:
        assert (
            len(ConcatHDF5Dataset(paths, "u", window=2, continuous=True))
            == sum(map(len, hours)) - 1
        )
        return
    with pytest.raises(DataError, match=message):
        ConcatHDF5Dataset(paths, "u", window=2, continuous=True)
    assert len(ConcatHDF5Dataset(paths, "u")) == sum(map(len, hours))
    assert len(ConcatHDF5Dataset(paths, Column("u", join="position"), window=2, continuous=True))


def test_times_beside_a_plain_dataset_count_too(tmp_path):
    for k, month in enumerate(("02", "01")):
        with h5py.File(write(tmp_path / f"{k}.h5", x=np.ones(31), time=np.arange(31)), "a") as file:
            file["time"].attrs["units"] = f"days since 2020-{month}-01"
    with pytest.raises(DataError, match="the order of their times"):
        ConcatHDF5Dataset(tmp_path, "x", window=2, continuous=True)
    assert (
        len(
            ConcatHDF5Dataset(
                [tmp_path / "1.h5", tmp_path / "0.h5"], "x", window=2, continuous=True
            )
        )
        == 61
    )


def test_a_stored_index_is_refused_in_the_same_way(tmp_path, monkeypatch):
    internals.replace(monkeypatch, store_index_after=0)
    paths = saved(tmp_path, field(), field((24, 30)), field().sortby("y", ascending=False))
    assert len(ConcatHDF5Dataset(paths, Column("u", join="position"))) == 6
    assert len(ConcatHDF5Dataset(paths[:2], "u", window=2)) == 2
    for _ in range(2):
        with pytest.raises(DataError, match="of 'y'"):
            ConcatHDF5Dataset(paths, "u")
        with pytest.raises(DataError, match="Add what is missing"):
            ConcatHDF5Dataset(paths[:2], "u", window=2, continuous=True)
        internals.replace(monkeypatch, scan_file=None)
