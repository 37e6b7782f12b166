"""The repacking command that `inspect` prints runs, keeps the values, and leaves nothing
to advise.
"""

import shutil
import subprocess

import h5py
import hdf5plugin
import numpy as np
import pytest

from tests.cli.inspecting import inspected
from tests.hdf5.files import dataset_names, write
from torchdata_ext.cli.main import main

GZIP = {"compression": "gzip", "chunks": True}
ROWS, FRAMES, VOLUME = (9000, 40), (60, 3, 90, 90), (70, 200, 200)


def values(shape):
    return (np.arange(np.prod(shape)) % 251).astype("f4").reshape(shape)


def repacked(capsys, folder):
    """Run the advice for a folder, and return the first new file."""
    (advice,) = inspected(capsys, folder)[0]["advice"]
    _, command = advice.split("\n")
    assert command.count("h5repack ") == 1
    if not shutil.which("h5repack"):
        pytest.skip("h5repack is not installed")
    paths = sorted(folder.iterdir())
    subprocess.run(command, shell=True, check=True)
    for path in paths:
        with h5py.File(path) as old, h5py.File(f"{path}.repacked") as new:
            for name in dataset_names(old):
                np.testing.assert_array_equal(old[name], new[name])
    assert inspected(capsys, folder / "*.repacked")[0]["advice"] == []
    return h5py.File(f"{paths[0]}.repacked")


@pytest.mark.parametrize(
    ("options", "shapes", "chunks"),
    [
        (GZIP, {"x": ROWS}, None),
        (GZIP, {"x": FRAMES, "depth": (60, 90, 90)}, (1, 3, 90, 90)),
        ({**GZIP, "maxshape": (None, 40)}, {"x": ROWS}, None),
        (GZIP, {"a,b:c": FRAMES}, None),
        (GZIP, {f"data/demo_{k}/x": (20, 3, 60, 60) for k in range(3)}, None),
        ({"chunks": (30, 3, 45, 45), **hdf5plugin.Blosc()}, {"x": FRAMES}, (1, 3, 90, 90)),
        ({"chunks": (1, 3, 90, 90), "scaleoffset": 0}, {"x": FRAMES}, (1, 3, 90, 90)),
        ({**GZIP, "chunks": (1, 200, 200)}, {"raw": VOLUME}, (64, 64, 64)),
    ],
)
def test_one_command_repacks_all_that_is_slow(tmp_path, capsys, options, shapes, chunks):
    write(tmp_path / "a b's.h5", options, **{name: values(shape) for name, shape in shapes.items()})
    with repacked(capsys, tmp_path) as file:
        assert file[next(iter(shapes))].chunks == chunks


@pytest.mark.parametrize("names", [("a $x.h5", "b.h5"), ("a.h5", "b.hdf5")])
def test_one_command_repacks_every_file(tmp_path, capsys, names):
    (folder := tmp_path / "my data").mkdir()
    for name in names:
        write(folder / name, GZIP, x=values(ROWS))
    with repacked(capsys, folder) as file:
        assert file["x"].chunks is None


def test_a_sparse_matrix_is_repacked(tmp_path, capsys):
    anndata, sparse = map(pytest.importorskip, ("anndata", "scipy.sparse"))
    anndata.AnnData(sparse.csr_matrix(values(ROWS))).write_h5ad(
        tmp_path / "a.h5ad", compression="gzip"
    )
    with repacked(capsys, tmp_path) as file:
        assert file["X/data"].chunks is file["X/indices"].chunks is None
    assert anndata.read_h5ad(tmp_path / "a.h5ad.repacked").shape == ROWS


def test_a_volume_in_cubes_needs_no_repacking(tmp_path, capsys):
    found, dataset = inspected(
        capsys, write(tmp_path / "a.h5", {**GZIP, "chunks": (64,) * 3}, x=values(VOLUME))
    )
    assert found["advice"] == [] and dataset[0][0].shape == (64, 64, 64)


def test_no_command_is_given_that_would_lose_a_dataset(tmp_path, capsys):
    path = write(tmp_path / "a.h5", GZIP, x=values(ROWS))
    with h5py.File(path, "a") as file:
        file.create_dataset("other", data=np.ones(3), compression="lzf")
    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    assert "direct, decoded and cached" in text and "Use BlockShuffleSampler" in text
    assert "h5repack lacks lzf" in text and "h5repack -" not in text
