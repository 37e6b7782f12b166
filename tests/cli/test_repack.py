"""`repack` changes chunks and nothing else, and its output is whole or absent."""

import ctypes
import os
import shutil

import h5py
import hdf5plugin
import numpy as np
import pytest

from tests import internals
from tests.cli.running import result
from tests.cli.same_files import assert_same_files
from tests.hdf5.files import write
from tests.helpers import SHARED, needs_shared, run_python
from torchdata_ext import ConcatHDF5Dataset
from torchdata_ext.cli.main import main

GZIP = {"compression": "gzip", "chunks": True}
FRAMES = (12, 3, 40, 50)


def values(shape, dtype="f4"):
    return np.random.default_rng(0).integers(0, 99, shape).astype(dtype)


def repacked(capsys, source, *flags):
    """Repack a file into another folder, compare the two, and return the copy's path."""
    before = source.read_bytes(), source.stat().st_mtime_ns
    output = source.parent / "out" / source.name
    result(capsys, "repack", source, output, *flags)
    assert before == (source.read_bytes(), source.stat().st_mtime_ns)
    assert_same_files(source, output)
    return output


def chunks_in(path):
    with h5py.File(path) as file:
        return {name: file[name].chunks for name in file if isinstance(file[name], h5py.Dataset)}


@pytest.mark.parametrize(
    ("shapes", "flags", "expected"),
    [
        ({"x": FRAMES, "y": (12,)}, [], {"x": (1, 3, 40, 50), "y": None}),
        ({"x": FRAMES}, ["--window=4"], {"x": (1, 3, 40, 50)}),
        ({"x": (900, 100)}, ["--window=90"], {"x": (41, 100)}),
        ({"x": (80, 80, 9)}, ["--axis=-1"], {"x": (80, 80, 1)}),
        (
            {"raw": (2, 50, 50, 50), "label": (50, 50, 50), "y": (9,)},
            ["--window=16,20,20", "--axis=raw=1,2,3"],
            {"raw": (2, 16, 20, 20), "label": (16, 20, 20), "y": (9,)},
        ),
        ({"x": FRAMES, "z": FRAMES}, ["--only=/x"], {"x": (1, 3, 40, 50), "z": FRAMES}),
    ],
)
def test_chunks_suit_the_samples(tmp_path, capsys, shapes, flags, expected):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(name, data=values(shape), chunks=shape, compression="gzip")
    assert chunks_in(repacked(capsys, tmp_path / "a.h5", *flags)) == expected


CODECS = [
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf"},
    {"compression": "gzip", "fletcher32": True},
    hdf5plugin.Zstd(),
    hdf5plugin.LZ4(),
    hdf5plugin.Blosc(),
    hdf5plugin.Blosc2(),
    hdf5plugin.Bitshuffle(),
    {"shuffle": True},
]


def test_codecs_stay_and_lossy_ones_are_not_applied_twice(tmp_path, capsys):
    lossy = {"zfp": hdf5plugin.Zfp(accuracy=0.5), "scaleoffset": {"scaleoffset": 1}}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, codec in {**dict(zip("abcdefghi", CODECS, strict=True)), **lossy}.items():
            file.create_dataset(name, data=values(FRAMES) / 7, chunks=(5, 2, 30, 30), **codec)
    output = repacked(capsys, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as old, h5py.File(output) as new:
        for name in old:
            assert new[name].chunks == (1, *FRAMES[1:])
            expected = (2, 1) if name in lossy else old[name].filter_ids
            assert new[name].filter_ids == expected
            np.testing.assert_array_equal(ConcatHDF5Dataset(output, name)[:], old[name])


@pytest.mark.parametrize("codec", [{"compression": "lzf"}, GZIP, hdf5plugin.Zstd(-3)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_noise_that_does_not_compress(tmp_path, capsys, codec, shuffle):
    noise = np.random.default_rng(0).integers(0, 2**32, (3, 150, 150), "u4")
    write(tmp_path / "a.h5", {**codec, "chunks": noise.shape, "shuffle": shuffle}, x=noise)
    output = repacked(capsys, tmp_path / "a.h5", "--window=1,70,70")
    np.testing.assert_array_equal(ConcatHDF5Dataset(output, "x")[:], noise)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(k, marks=pytest.mark.slow) for k in range(4, 12))]
)
def test_any_chunks_in_little_memory(tmp_path, capsys, monkeypatch, seed):
    random = np.random.default_rng(seed)
    internals.replace(monkeypatch, repack_slab=20_000, repack_max_slab=(1 << 16) << seed % 3)
    with h5py.File(tmp_path / "a.h5", "w", libver=["earliest", "latest"][seed % 2]) as file:
        for name in "abcdefgh":
            shape = tuple(random.integers(30, 70, random.integers(1, 4)).tolist())
            dtype = random.choice(["u1", ">i4", "f8", "c16", "S5", "i2,f8"])
            dataset = file.create_dataset(
                name,
                shape,
                dtype,
                chunks=tuple(int(random.choice([3, 7, 20, length])) for length in shape),
                maxshape=tuple(None if random.random() < 0.2 else length for length in shape),
                fillvalue=7 if dtype == "f8" else None,
                **CODECS[random.integers(4)],
            )
            written = tuple(slice(random.choice([0, 0, 0, 25]), None) for _ in shape)
            dataset[written] = values(shape, dtype)[written]
    flags = [[], ["--axis=-1"], ["--window=20,25,30"], ["--window=9"]][seed % 4]
    repacked(capsys, tmp_path / "a.h5", *flags)


@pytest.mark.parametrize("shape", [(60, 64, 64), (3000, 10, 10)])
def test_time_series_become_time_steps_through_a_scratch_file(tmp_path, capsys, monkeypatch, shape):
    internals.replace(monkeypatch, repack_max_slab=1 << 16)
    write(tmp_path / "a.h5", {**GZIP, "chunks": (shape[0], 3, 3)}, x=values(shape))
    output = repacked(capsys, tmp_path / "a.h5")
    assert os.listdir(output.parent) == ["a.h5"]


def test_what_was_never_written_takes_no_room(tmp_path, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset(
            "x", (10**5,) * 3, "u1", chunks=(99,) * 3, compression=1, fillvalue=3
        )
        x[5000:5010, 7, -5:] = 9
    found = result(capsys, "repack", tmp_path / "a.h5", tmp_path / "b.h5", "--window=32,32,32")
    with h5py.File(tmp_path / "a.h5") as old, h5py.File(tmp_path / "b.h5") as new:
        near = np.s_[4800:5200, :200, -200:]
        assert (old["x"][near] == new["x"][near]).all() and found["bytes"] < 1e6


@pytest.mark.parametrize("track_order", [False, True])
def test_every_kind_of_object_survives(tmp_path, capsys, track_order):
    write(tmp_path / "other.h5", z=values(4))
    values(6).tofile(tmp_path / "raw.bin")
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", userblock_size=512, track_order=track_order, libver="latest") as file:
        x = file.create_dataset("x", data=values(FRAMES), fillvalue=-1, track_order=True, **GZIP)
        group = file.create_group("gé", track_order=True)
        kept = file.create_dataset("kept", data=values(3), track_order=True)
        for name in "zyxwvutsrqpa":
            group[name] = x.attrs[name] = kept.attrs[name] = group.attrs[name] = name
        file["type"] = np.dtype([("a", ">i2"), ("b", "f8", 2)])
        file["type"].attrs["about"] = x.ref
        file["ragged type"] = h5py.vlen_dtype("i4")
        file.create_dataset("a table", (40,), file["type"], **GZIP)[3] = 1, [2, 3]
        file.create_dataset("ragged", (600,), file["ragged type"], **GZIP)[1] = [1, 2, 3]
        x.attrs.create("typed", np.zeros(2, file["type"].dtype), dtype=file["type"])
        file["hard"], group["loop"], file[b"\xff"] = x, file["/"], 1
        file["soft"], file["gone"] = h5py.SoftLink("/x"), h5py.SoftLink("/nowhere")
        file["far"], file["lost"] = (h5py.ExternalLink(name, "z") for name in ("other.h5", "no.h5"))
        file.create_dataset("words", data=["a", "", "ß"], **GZIP)
        file.create_dataset("filled", (3,), h5py.string_dtype(), fillvalue="none")[1] = "a"
        file.create_dataset("raw", (6,), "f4", external=str(tmp_path / "raw.bin"))
        file["null"], file["none"], file["scalar"] = h5py.Empty("f4"), np.ones((0, 3)), x.ref
        file.create_dataset("refs", (3,), h5py.ref_dtype, **GZIP)[:2] = [group.ref, file.ref]
        file.create_dataset("regions", (2,), h5py.regionref_dtype)[1] = x.regionref[1:3, 0, :2]
        file["records"] = np.array([(1, x.ref)], [("n", "i4"), ("to", h5py.ref_dtype)])
        file.attrs.update(large=values(40_000), null=h5py.Empty("i2"), region=x.regionref[0, 0, 0])
        file.attrs.update(fixed=np.bytes_(b"a\0b"), none=np.ones(0), flag=True, words=["a", "b"])
        file.create_dataset("time", data=values(12), **GZIP).make_scale("t")
        x.dims[0].attach_scale(file["time"])
        x.dims[1].label = "colour"
        layout = h5py.VirtualLayout((3, 4), "f4")
        layout[0] = h5py.VirtualSource("other.h5", "z", (4,))
        layout[1] = h5py.VirtualSource(".", "time", (12,))[2:6]
        file.create_virtual_dataset("virtual", layout, fillvalue=5)
        h5py.h5o.set_comment(x.id, b"a comment")
    with open(path, "r+b") as file:
        file.write(b"a header")
    with h5py.File(repacked(capsys, path)) as file:
        assert file["x"].chunks == (1, *FRAMES[1:]) and file["x"].dims[0]["t"] == file["time"]
        assert h5py.h5ds.is_attached(file["x"].id, file["time"].id, 0)
        assert file.id.get_comment(b"x") == b"a comment"
        assert file["raw"].external is None and file["virtual"][0].any()


def test_links_between_sources_lead_to_the_copies(tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    write(folder / "part%.h5", GZIP, x=values(FRAMES))
    with h5py.File(folder / "all.h5", "w") as file:
        file["link"] = h5py.ExternalLink(str(folder / "part%.h5"), "x")
        layout = h5py.VirtualLayout(FRAMES, "f4")
        layout[:] = h5py.VirtualSource("part%%.h5", "x", FRAMES)
        file.create_virtual_dataset("virtual", layout)
    result(capsys, "repack", folder, tmp_path / "out")
    shutil.rmtree(folder)
    with h5py.File((tmp_path / "out").rename(tmp_path / "moved") / "all.h5") as file:
        assert (file["link"][:] == values(FRAMES)).all()
        assert (file["virtual"][:] == values(FRAMES)).all()


@pytest.mark.parametrize("source", ["part0.h5", "part%b.h5"])
def test_a_virtual_dataset_that_grows_keeps_its_values(tmp_path, capsys, source):
    for k in range(2):
        write(tmp_path / f"part{k}.h5", {"maxshape": (None, 4)}, x=values((3, 4)) + k)
    endless = h5py.h5s.UNLIMITED
    here, there = (h5py.h5s.create_simple((3, 4), (endless, 4)) for _ in range(2))
    if "%" in source:
        here.select_hyperslab((0, 0), (endless, 1), (3, 1), (3, 4))
    else:
        for space in (here, there):
            space.select_hyperslab((0, 0), (1, 1), block=(endless, 4))
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_virtual(here, source.encode(), b"x", there)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_FLOAT, here, plist)
    with h5py.File(repacked(capsys, tmp_path / "a.h5")) as file:
        assert (file["x"][:3] == values((3, 4))).all()


def test_files_of_one_name_keep_their_folders(tmp_path, capsys):
    for name in ("train", "test"):
        (tmp_path / name).mkdir()
        write(tmp_path / name / "a.h5", GZIP, x=values(FRAMES) + len(name))
    result(capsys, "repack", tmp_path / "t*/a.h5", tmp_path / "out")
    for name in ("train", "test"):
        assert_same_files(tmp_path / name / "a.h5", tmp_path / "out" / name / "a.h5")


def test_a_reference_to_what_was_deleted_becomes_null(tmp_path, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["to"] = file.create_group("old").ref
        del file["old"]
    assert main(["repack", str(tmp_path / "a.h5"), str(tmp_path / "b.h5")]) == 0
    with h5py.File(tmp_path / "b.h5") as file:
        assert not file.attrs["to"] and "1 reference to" in capsys.readouterr().err


def test_small_samples_keep_their_checksums(tmp_path, capsys):
    write(tmp_path / "a.h5", {**GZIP, "fletcher32": True}, x=values((9000, 10)))
    output = repacked(capsys, tmp_path / "a.h5")
    with h5py.File(output) as file:
        assert file["x"].fletcher32 and not file["x"].compression and file["x"].chunks == (409, 10)
    assert not result(capsys, "repack", output, tmp_path / "again.h5")["changed"]


def test_small_samples_that_compress_very_well_stay_compressed(tmp_path, capsys):
    write(tmp_path / "a.h5", GZIP, x=np.eye(1000, dtype="f4")[values(5000, int)])
    output = repacked(capsys, tmp_path / "a.h5")
    assert chunks_in(output) == {"x": (4, 1000)} and output.stat().st_size < 1e6
    assert not result(capsys, "repack", output, tmp_path / "again.h5")["changed"]


def test_unwritten_chunks_that_cannot_be_listed_take_no_room(tmp_path, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (50, 50), "maxshape": (3000, None), "compression": 1}
        file.create_dataset("x", (3000, 1000), "f4", **options)[7, 99] = 1
    assert repacked(capsys, tmp_path / "a.h5").stat().st_size < 1e5


def test_new_rows_of_a_copy_have_the_fill_value(tmp_path, capsys):
    write(
        tmp_path / "a.h5", {**GZIP, "maxshape": (None, 100), "fillvalue": -9}, x=values((900, 100))
    )
    with h5py.File(repacked(capsys, tmp_path / "a.h5", "--window=90"), "a") as file:
        file["x"].resize(902, 0)
        assert file["x"].chunks == (41, 100) and (file["x"][900:] == -9).all()


@pytest.mark.parametrize("codec", [hdf5plugin.Zfp(accuracy=0.5), hdf5plugin.SZ3(absolute=0.1)])
def test_lossy_values_of_a_shared_type_stay(tmp_path, capsys, codec):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["type"], file["y"] = np.dtype("f4"), [1]
        file.create_dataset("x", data=values((40, 100)) / 7, dtype=file["type"], **codec)
    repacked(capsys, tmp_path / "a.h5", "--only=y")


def terminated_string():
    """Return the type of four bytes of text that C programs use."""
    string = h5py.h5t.C_S1.copy()
    string.set_size(4)
    return string


def test_a_full_string_beside_one_of_variable_length_stays_whole(tmp_path, capsys):
    record = h5py.h5t.create(h5py.h5t.COMPOUND, 16)
    record.insert(b"code", 0, terminated_string())
    record.insert(b"text", 8, h5py.h5t.py_create(h5py.string_dtype(), logical=True))
    text = ctypes.create_string_buffer(b"hi")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        attribute = h5py.h5a.create(file.id, b"a", record, h5py.h5s.create_simple((1,)))
        attribute.write(np.array([(b"abcd", 0, ctypes.addressof(text))], "S4,u4,u8"), record)
        pair = np.dtype((h5py.string_dtype(), 2))
        file.attrs["nested"] = np.array([(1, ["a", "b"])], [("n", "u1"), ("pair", pair)])
    with h5py.File(repacked(capsys, tmp_path / "a.h5")) as file:
        assert file.attrs["a"].tolist() == [(b"abcd", b"hi")]


@pytest.mark.parametrize("item", [h5py.h5t.STD_I32BE, h5py.h5t.UNIX_D32LE, terminated_string()])
def test_a_type_that_h5py_would_change_is_refused(tmp_path, capsys, item):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("g")
        h5py.h5a.create(group.id, b"a", h5py.h5t.vlen_create(item), h5py.h5s.create_simple((1,)))
    assert main(["repack", str(tmp_path / "a.h5"), str(tmp_path / "b.h5")]) == 1
    assert "a.h5: '/g' can't be copied" in (message := capsys.readouterr().err)
    assert "h5repack" in message and os.listdir(tmp_path) == ["a.h5"]


@pytest.mark.parametrize("shape", [FRAMES, (9000, 10)])
def test_too_little_disk_is_refused_before_writing(tmp_path, capsys, monkeypatch, shape):
    source = write(tmp_path / "a.h5", {**GZIP, "chunks": shape}, x=values(shape))
    usage = shutil.disk_usage(tmp_path)._replace(free=20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert main(["repack", str(source), str(tmp_path / "b.h5")]) == 1
    assert "the disk has 20.0 kB free" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["a.h5"]


def test_a_symbolic_link_and_its_file_both_get_copies(tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    os.symlink(write(folder / "a.h5", GZIP, x=values(FRAMES)), folder / "latest.h5")
    found = result(capsys, "repack", folder, folder / "a.h5", tmp_path / "out")
    assert (
        sorted(os.listdir(tmp_path / "out")) == ["a.h5", "latest.h5"] and len(found["files"]) == 2
    )


def test_two_files_that_would_get_one_name_are_refused(tmp_path, capsys):
    (tmp_path / "far/below").mkdir(parents=True)
    os.symlink(tmp_path / "far/below", tmp_path / "link")
    sources = [str(write(tmp_path / name, x=[1])) for name in ("a.h5", "link/../a.h5")]
    assert main(["repack", *sources, str(tmp_path / "out")]) == 1
    assert "would get one name" in capsys.readouterr().err


@pytest.mark.parametrize("is_link", [False, True])
def test_only_an_unfinished_output_is_cleared_away(tmp_path, capsys, is_link):
    hidden = tmp_path / ".out.unfinished"
    folder = tmp_path / "mine" if is_link else hidden
    folder.mkdir()
    if is_link:
        hidden.symlink_to(folder)
    kept = write(folder / ("new.h5" if is_link else "mine.h5"), x=[1])
    assert main(["repack", str(write(tmp_path / "a.h5", x=[1])), str(tmp_path / "out")]) == 1
    assert "something else" in capsys.readouterr().err and os.path.exists(kept)


@pytest.mark.parametrize("mode", [0o600, 0o400])
def test_a_private_file_has_a_private_copy(tmp_path, capsys, mode):
    os.chmod(write(tmp_path / "a.h5", x=[1]), mode)
    assert repacked(capsys, tmp_path / "a.h5").stat().st_mode & 0o777 == 0o600


def test_a_copy_that_needs_an_original_says_so(tmp_path, capsys):
    write(tmp_path / "other.h5", z=[1])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["far"] = h5py.ExternalLink("other.h5", "z")
    assert main(["repack", str(tmp_path / "a.h5"), str(tmp_path / "out")]) == 0
    assert "other.h5', which you must keep" in capsys.readouterr().err


@pytest.mark.slow
def test_xarray_and_netcdf(tmp_path, capsys):
    xarray, netcdf = map(pytest.importorskip, ("xarray", "netCDF4"))
    time = np.datetime64("2020-01-01", "ns") + np.arange(9) * np.timedelta64(1, "h")
    variables = {
        "t2m": (("time", "lat", "lon"), values((9, 90, 100))),
        "last": (("lat", "lon", "time"), values((90, 100, 9))),
        "name": ("time", list("abcdefghi")),
    }
    packed = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    encoding = {
        "t2m": {"zlib": True, "chunksizes": (9, 30, 30), "fletcher32": True, **packed},
        "last": {"zlib": True, "chunksizes": (30, 30, 9)},
        "lat": {"zlib": True},
    }
    data = xarray.Dataset(variables, {"time": time, "lat": np.arange(90.0)}, {"title": "é"})
    data.to_netcdf(tmp_path / "a.nc", encoding=encoding, unlimited_dims=["time"])
    with netcdf.Dataset(tmp_path / "a.nc", "a") as file:
        group = file.createGroup("inner")
        group.createVariable("v", file.createVLType("i4", "list"), "time")[1] = np.arange(
            3, dtype="i4"
        )
        sky = file.createEnumType("u1", "sky", {"clear": 0, "dull": 1})
        group.createVariable("e", sky, "lat", zlib=True, fill_value=0)[2] = 1
    output = repacked(capsys, tmp_path / "a.nc")
    xarray.testing.assert_identical(xarray.load_dataset(output), data)
    with netcdf.Dataset(tmp_path / "a.nc") as old, netcdf.Dataset(output, "a") as new:
        assert str(old) == str(new) and str(old["inner"]) == str(new["inner"])
        assert (new["t2m"].chunking(), new["last"].chunking()) == ([1, 90, 100], [90, 100, 1])
        assert new["inner/v"][1].tolist() == [0, 1, 2] and new["inner/e"].datatype.name == "sky"
        new["t2m"][9] = 1
        assert len(new.dimensions["time"]) == 10


@pytest.mark.slow
def test_anndata(tmp_path, capsys):
    anndata, pandas, sparse = map(pytest.importorskip, ("anndata", "pandas", "scipy.sparse"))
    x = values((50, 30))
    obs = pandas.DataFrame({"kind": pandas.Categorical(list("BT" * 25))}, list(map(str, range(50))))
    data = anndata.AnnData(sparse.csr_matrix(x), obs, layers={"dense": x}, uns={"a": {"b": "c"}})
    data.write_h5ad(tmp_path / "a.h5ad", compression="lzf")
    output = repacked(capsys, tmp_path / "a.h5ad")
    copy = anndata.read_h5ad(output)
    assert (copy.X.toarray() == x).all() and copy.obs.equals(obs) and copy.uns == data.uns
    with h5py.File(output) as file:
        assert file["X/data"].compression is file["layers/dense"].compression is None


@pytest.mark.slow
def test_pytables_and_pandas(tmp_path, capsys):
    pandas, tables = map(pytest.importorskip, ("pandas", "tables"))
    frame = pandas.DataFrame({"a": values(900), "word": ["ab"] * 900})
    path = tmp_path / "a.h5"
    frame.to_hdf(path, key="table", format="table", data_columns=True, complevel=3)
    frame[["a"]].to_hdf(path, key="fixed", complevel=3, complib="blosc")
    with tables.open_file(path, "a", filters=tables.Filters(3, "blosc2")) as file:
        file.create_earray("/", "grows", obj=values(FRAMES), chunkshape=(6, 3, 9, 9))
        file.create_carray("/", "rows", obj=values((99, 4)))
        file.create_vlarray("/", "lists", tables.Int32Atom()).append([1, 2])
    output = repacked(capsys, path)
    assert pandas.read_hdf(output, "table", where="a > 50").equals(frame[frame.a > 50])
    assert pandas.read_hdf(output, "fixed").equals(frame[["a"]])
    with tables.open_file(output, "a") as file:
        file.root.grows.append(values(FRAMES))
        assert (file.root.grows[:12] == values(FRAMES)).all() and len(file.root.grows) == 24
        assert (list(file.root.rows) == values((99, 4))).all()
        assert file.root.lists[0].tolist() == [1, 2]


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted(SHARED.glob("public/hdf5/*")), ids=lambda path: path.name)
def test_other_programs_files(tmp_path, capsys, folder):
    # That one is marked as open for writing.
    refused = "test_byteshuffle_compressed_datasets_latest.hdf5"
    sources = [path for path in folder.iterdir() if path.name != refused]
    result(capsys, "repack", *sources, tmp_path / "out")
    for source in sources:
        assert_same_files(source, tmp_path / "out" / source.name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.h5", "a.h5"], "replaces nothing"),
        (["a.h5", "link.h5"], "replaces nothing"),
        (["a.h5", "."], "replaces nothing"),
        (["a.h5", "bad.h5", "c.h5"], "need a new folder"),
        (["a.h5", "out", "--only=y"], "a.h5 has no dataset 'y'"),
        (["a.h5", "out", "--axis=x=4"], "a.h5: 'x' has the shape"),
        (["a.h5", "out", "--axis=4"], "a.h5 has no dataset with the axes (4,)"),
        (["a.h5", "out", "--axis=1,2"], "--window needs as many"),
        (["a.h5", "bad.h5", "out"], "bad.h5: '/x' can't be copied"),
        (["virtual.h5", "out"], "its source no.h5 is missing"),
    ],
)
def test_a_refusal_leaves_nothing(tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    os.symlink(write("a.h5", GZIP, x=values(FRAMES)), "link.h5")
    with h5py.File(write("bad.h5", GZIP, x=values(FRAMES)), "a") as file:
        file["x"].id.write_direct_chunk((0, 0, 0, 0), b"not gzip")
    with h5py.File("virtual.h5", "w") as file:
        layout = h5py.VirtualLayout((4,), "f4")
        layout[:] = h5py.VirtualSource("no.h5", "x", (4,))
        file.create_virtual_dataset("x", layout)
    before = sorted(os.listdir())
    assert main(["repack", *arguments]) == 1 and message in capsys.readouterr().err
    assert sorted(os.listdir()) == before


@pytest.mark.soak
def test_under_spawn(tmp_path):
    source = write(tmp_path / "a.h5", GZIP, x=values(FRAMES))
    run_python(
        "import multiprocessing; from torchdata_ext.cli.main import main; "
        "multiprocessing.set_start_method('spawn', force=True); "
        f"exit(main(['repack', '{source}', '{tmp_path}/b.h5']))"
    )
    assert_same_files(source, tmp_path / "b.h5")


LIMIT = "resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))".format


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        LIMIT(3000),
        LIMIT(60_000),
        LIMIT(500_000),
        "top = os.getpid(); os.fsync = lambda _: (os.kill(top, signal.SIGKILL), os._exit(1))",
        "top = os.getpid(); os.fsync = lambda _: os.kill(top, signal.SIGTERM)",
    ],
)
def test_a_full_disk_or_a_kill_leaves_no_output(tmp_path, fault):
    source = write(tmp_path / "a.h5", GZIP, x=values(FRAMES), y=values((9000, 20)), z=["a"] * 999)
    arguments = ["repack", str(source), f"{tmp_path}/b.h5"]
    imports = "import os, resource, signal; from torchdata_ext.cli.main import main"
    done = run_python(f"{imports}; {fault}; exit(main({arguments}))", check=False)
    assert done.returncode and "Traceback" not in done.stderr
    assert ("setrlimit" in fault) == (
        f"Make room, or give another folder than: '{tmp_path}" in done.stderr
    )
    assert not (tmp_path / "b.h5").exists()
    assert main(arguments) == 0 and not list(tmp_path.glob(".*"))
    assert_same_files(source, tmp_path / "b.h5")


@pytest.mark.slow
@pytest.mark.parametrize("codec", [GZIP, {**GZIP, "fletcher32": True}])
def test_a_disk_that_was_full_for_a_moment_leaves_no_output(tmp_path, codec):
    source = write(tmp_path / "a.h5", {**codec, "chunks": (1500, 10)}, x=values((1500, 10)))
    with h5py.File(source, "a") as file:
        file["y"] = 1
    # There is room again just before the file is finished.
    done = run_python(
        "import resource, h5py; from torchdata_ext.cli.main import main; "
        "limit = lambda n: resource.setrlimit(resource.RLIMIT_FSIZE, (n, resource.RLIM_INFINITY)); "
        "flush = h5py.h5f.flush; limit(30_000); "
        "h5py.h5f.flush = lambda file: (limit(resource.RLIM_INFINITY), flush(file)); "
        f"exit(main(['repack', '{source}', '{tmp_path}/b.h5']))",
        check=False,
    )
    assert "Make room" in done.stderr and os.listdir(tmp_path) == ["a.h5"]
