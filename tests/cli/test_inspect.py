"""The line that `inspect` prints for HDF5 files of the layouts that people write by hand."""

import h5py
import numpy as np
import pytest

import torchdata_ext
from tests.cli.inspecting import inspected, keys, left_out
from tests.cli.running import result
from tests.hdf5.files import write
from tests.hdf5.images import encoded, zero_padded
from tests.helpers import SHARED, needs_shared
from torchdata_ext.cli.main import main

JPEG = b"\xff\xd8\xff\xe0\x00\x10JFIF\x00\xff\xd9"
WHOLE = "Column({!r}, whole=True)".format


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def each(pattern, count, **members):
    return {
        f"{pattern.format(k)}/{name}": values
        for k in range(count)
        for name, values in members.items()
    }


LAYOUTS = {
    "rows": ({"x": ones(9, 2), "y": ones(9), "mean": ones(2), "title": "text"}, "['x', 'y']", 9),
    "PDEBench 1D": (
        {
            "tensor": ones(10, 21, 64),
            "x-coordinate": ones(64),
            "y-coordinate": ones(64),
            "t-coordinate": ones(10),
        },
        "['tensor']",
        10,
    ),
    "PDEBench 2D": (
        each(
            "{:04}",
            3,
            data=ones(6, 8, 8, 2),
            **{"grid/x": ones(8), "grid/y": ones(8), "grid/t": ones(6)},
        ),
        "['data'], groups='*'",
        18,
    ),
    "demos": (
        each("data/demo_{}", 6, b=ones(3), **{"obs/a": ones(3, 2)}),
        "['obs/a', 'b'], groups='data/*'",
        18,
    ),
    "demos beside another group": (
        {**each("run{}", 30, x=ones(3, 2)), "run1x_notes/text": "a", "meta/seed": 1},
        "['x'], groups='run*[0-9]'",
        90,
    ),
    "splits": (
        {"x_train": ones(4, 3), "y_train": ones(4), "x_test": ones(4, 2)},
        "['x_train', 'y_train']",
        4,
    ),
    "numbered columns": ({f"f{k}": ones(7) for k in range(5)}, str([f"f{k}" for k in range(5)]), 7),
    "cameras": (
        {**each("cam{}", 2, rgb=ones(7, 4, 4)), "y": ones(7)},
        "['cam0/rgb', 'cam1/rgb', 'y']",
        7,
    ),
    "store": (
        {f"u{k}": ones(k + 1) for k in range(6)},
        "[Column('.', whole=True, ragged=True)], groups='*'",
        6,
    ),
    "store with one odd shape": (
        {f"u{k}": ones(3 + (k == 1), 2) for k in range(40)},
        "[Column('.', whole=True, ragged=True)], groups='*'",
        40,
    ),
    "a group per picture": (
        each("[a]/s{}", 6, image=ones(8, 8, 3, dtype="u1"), label=1),
        f"[{WHOLE('image')}, {WHOLE('label')}], groups='[[]a]/*'",
        6,
    ),
    "jagged": (
        {"hits": ones(9, 3), "offsets": [0, 2, 2, 9], "energy": ones(3)},
        "[Column('hits', offsets='offsets'), 'energy']",
        3,
    ),
    "no offsets": ({"x": ones(4, 3), "split": [0, 0, 1, 2], "mean": ones(2)}, "['x', 'split']", 4),
    "JPEGs": ({"cam": zero_padded([encoded(0), encoded(1)])}, "[Column('cam', decode='image')]", 2),
    "PNGs of several sizes": (
        {"image": np.array([encoded(0, "PNG"), encoded(1, "PNG", size=(8, 9))])},
        "[Column('image', decode='image', ragged=True)]",
        2,
    ),
    "JPEGs that don't decode": (
        {"image": np.array([JPEG] * 3), "y": ones(3)},
        "[Column('image', dtype=bytes), 'y']",
        3,
    ),
    "opaque": ({"blob": np.array([np.void(b"abc")] * 3)}, "[Column('blob', dtype=bytes)]", 3),
    "volume": (
        {"raw": ones(40, 70, 64, dtype="u1"), "labels": ones(40, 70, 64, dtype="?")},
        "['labels', 'raw'], window=(40, 64, 64), stride=(40, 64, 64), cover=True",
        2,
    ),
    "no volume": ({"raw": ones(40, 40, 40), "y": ones(40)}, "['raw', 'y']", 40),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_line_suits_the_layout(tmp_path, capsys, layout):
    columns, expected, length = LAYOUTS[layout]
    found, dataset = inspected(capsys, write(tmp_path / "it's.h5", **columns).parent)
    assert (keys(found), len(dataset)) == (expected, length)


def test_what_is_left_out_is_named(tmp_path, capsys):
    path = write(tmp_path / "a.h5", x=ones(9, 2), mean=ones(2), title="text", none=ones(0))
    with h5py.File(path, "a") as file:
        file["gone"], file["loop"], file["type"] = (
            h5py.SoftLink("/nowhere"),
            file["/"],
            np.dtype("f4"),
        )
        file.create_dataset("references", (9, 99), h5py.ref_dtype)
        file[b"\xff"], file["\x1b[2J'\n"] = ones(3), ones(9)
    found, _ = inspected(capsys, path)
    assert keys(found) == repr(["x", "\x1b[2J'\n"])
    assert set(left_out(found)) == {"mean", "title", "none", "gone", "references"}
    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    assert (
        "That gives 9 samples of {'x': float32[2], " in text and "'mean': not of length 9." in text
    )
    assert "no tensor form" in text and "\x1b" not in text


def test_the_printed_call_gives_dicts_and_fits_the_page(tmp_path, capsys):
    names = [f"observations/{name}" for name in ("position", "velocity", "effort")]
    path = write(tmp_path / "a.h5", **dict.fromkeys(names, ones(9, 2)))
    assert main(["inspect", str(path)]) == 0
    call = capsys.readouterr().out.split("Load it with:\n")[1].split("That gives")[0]
    assert set(eval(call.strip(), vars(torchdata_ext).copy())[0]) == set(names)
    assert all(len(line) <= 100 for line in call.splitlines() if "a.h5" not in line)


def test_repeated_groups_are_listed_once(tmp_path, capsys):
    cameras = {f"cam{k}/rgb": ones(4, 2) for k in range(3)}
    path = write(tmp_path / "a.h5", **each("data/demo_{}", 70, b=ones(4), **cameras), z=ones(2))
    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    assert "data/*/b (first of 70)" in text and "data/*/cam[0-9]*/rgb (first of 210)" in text
    assert "demo_1" not in text and "\n  z " in text
    names = {one["name"] for one in inspected(capsys, path)[0]["datasets"]}
    assert {"data/demo_1/b", "data/demo_1/cam2/rgb", "z"} <= names


@pytest.mark.slow
def test_a_notebook_gets_a_table(tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    path = write(tmp_path / "a.h5", **{"<b>x": ones(9, 2)})
    cell = nbformat.v4.new_code_cell(f"%run -m torchdata_ext inspect {path}")
    notebook = nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell])).execute()
    (output,) = notebook.cells[0].outputs
    html = output.data["text/html"]
    assert "<table" in html and "<pre>ConcatHDF5Dataset(" in html and "<b>" not in html


def test_json_keeps_the_keys_of_the_first_release(tmp_path, capsys):
    (found,) = result(capsys, "inspect", write(tmp_path / "a.h5", title="text"))
    assert {"kind", "files", "datasets", "python", "advice"} <= set(found)
    assert set(found["datasets"][0]) == {
        "name",
        "shape",
        "dtype",
        "storage",
        "advice",
        "readable",
        "read_path",
    }
    assert found["python"] is None and left_out(found) == {"title": "a single value"}


def test_the_largest_dataset_is_found_after_many_small_ones(tmp_path, capsys):
    small = {f"notes/{'n' * (k + 1)}": "text" for k in range(210)}
    found, _ = inspected(capsys, write(tmp_path / "a.h5", **small, **{"video/x": ones(5, 400)}))
    assert keys(found) == "['video/x']" and found["datasets"][-1]["name"] == "video/x"


def test_robomimic_s_validation_demos_stay_out(tmp_path, capsys):
    masks = {"mask/train": np.array([b"demo_0", b"demo_2"]), "mask/valid": np.array([b"demo_1"])}
    _, dataset = inspected(
        capsys, write(tmp_path / "a.h5", **each("data/demo_{}", 3, actions=ones(4, 7)), **masks)
    )
    assert [source.group for source in dataset.sources] == ["data/demo_0", "data/demo_2"]


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((3, 100, 512, 512), (1, 5)),
        ((2, 9, 512, 512, 512), (1, 9, 64, 64, 64)),
        ((10**4,) * 3, (64, 64, 64)),
    ],
)
def test_large_rows_get_a_window(tmp_path, capsys, shape, window):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("u", shape, "f4", chunks=(1,) * (len(shape) - 2) + (256, 256))
        file["y"] = ones(shape[0]) if len(shape) > 3 else 1
    found, dataset = inspected(capsys, tmp_path)
    assert dataset[0]["u"].shape[: len(window)] == window and "y" in left_out(found)


@pytest.mark.parametrize("count", [2, 20])
def test_the_line_is_mended_for_all_the_files(tmp_path, capsys, count):
    for k in range(count):
        odd = k == 1
        columns = {
            "kspace": ones(4, 8 + odd),
            "y": ones(4, dtype="f4" if odd else "i8"),
            "t": ones(4, dtype="i2"),
        }
        write(tmp_path / f"{k}.h5", **columns, **({} if odd else {"z": ones(4)}))
    with h5py.File(tmp_path / "1.h5", "a") as file:
        file["t"].attrs["scale_factor"] = 0.5
    found, dataset = inspected(capsys, tmp_path)
    assert keys(found) == "[Column('kspace', ragged=True), 't', Column('y', dtype='float64')]"
    assert dataset.column("t")[3:5].tolist() == [1, 0.5]
    assert len(dataset) == 4 * count and "1.h5 has no dataset 'z'" in left_out(found)["z"]


@pytest.mark.parametrize("other", ["unlike", "damaged"])
def test_files_that_do_not_join_are_named(tmp_path, capsys, other):
    write(tmp_path / "a.h5", x=ones(4))
    write(tmp_path / "b.h5", y=ones(4)) if other == "unlike" else (tmp_path / "b.h5").write_text(
        "text"
    )
    found, dataset = inspected(capsys, tmp_path)
    assert (
        len(dataset) == 4
        and "only the first file" in found["notes"][-1]
        and "b.h5" in found["notes"][-1]
    )


def test_files_of_other_splits_stay_out(tmp_path, capsys):
    for name in ("data_train0", "data_train1", "data_test0"):
        write(tmp_path / f"{name}.h5", x=ones(4))
    found, dataset = inspected(capsys, tmp_path)
    assert (
        len(dataset) == 8
        and "data_test0.h5" in found["notes"][-1]
        and "test0" not in found["python"]
    )


def test_patches_fit_the_thinnest_volume(tmp_path, capsys):
    for k, depth in enumerate((64, 20)):
        write(tmp_path / f"{k}.h5", raw=ones(depth, 64, 64, dtype="u1"))
    found, dataset = inspected(capsys, tmp_path)
    assert "window=(20, 64, 64)" in keys(found) and len(dataset) == 5


def test_no_type_is_chosen_that_would_round_integers(tmp_path, capsys):
    (
        write(tmp_path / "a.h5", x=ones(2, 9), id=[1, 2**60 + 1]),
        write(tmp_path / "b.h5", x=ones(2, 9), id=ones(2)),
    )
    found, _ = inspected(capsys, tmp_path)
    assert keys(found) == "['x']" and "id" in left_out(found)


def test_data_that_fails_only_when_read_is_left_out(tmp_path, capsys):
    path = write(tmp_path / "a.h5", {"compression": "gzip"}, x=ones(4, 50), y=ones(4))
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((0, 0), b"not gzip")
    found, _ = inspected(capsys, path)
    assert keys(found) == "['y']" and "x" in left_out(found)


@needs_shared
@pytest.mark.parametrize(
    "path", sorted((SHARED / "public/hdf5").glob("*/*")), ids=lambda path: path.name
)
def test_other_programs_files(path, capsys):
    if path.name == "test_byteshuffle_compressed_datasets_latest.hdf5":
        assert main(["inspect", str(path)]) == 1 and "open for writing" in capsys.readouterr().err
    elif path.name in ("cell.mat", "test_scalar_empty_datasets_latest.hdf5", "Tables_lzo1.h5"):
        (found,) = result(capsys, "inspect", path)
        assert found["left_out"]
    else:
        found, _ = inspected(capsys, path)
        unnamed = [
            one["name"] for one in found["datasets"] if repr(one["name"]) not in found["python"]
        ]
        # A group that has two names is looked at under one, and netCDF's bare dimensions hold
        # nothing.
        assert all(
            "link" in name or name == "bounds2" for name in set(unnamed) - set(left_out(found))
        )
