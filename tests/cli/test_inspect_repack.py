"""The repacking command that `inspect` prints runs, keeps the values, and leaves nothing
to advise.
"""

import shlex
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest

from tests.cli.inspecting import inspected
from tests.cli.same_files import assert_same_files
from tests.hdf5.files import write
from torchdata_ext.cli.main import main

GZIP = {"compression": "gzip", "chunks": True}
ROWS, FRAMES, VOLUME = (9000, 40), (60, 3, 90, 90), (70, 200, 200)


def values(shape):
    return (np.arange(np.prod(shape)) % 251).astype("f4").reshape(shape)


def repacked(capsys, folder):
    """Run the advice for a folder, and return the first new file."""
    (advice,) = inspected(capsys, folder)[0]["advice"]
    program, *arguments = shlex.split(advice.split("\n")[1])
    assert program == "torchdata-ext" and main(arguments) == 0
    assert "now" in capsys.readouterr().out
    output = Path(arguments[-1])
    for path in folder.iterdir():
        assert_same_files(path, output / path.name)
    assert inspected(capsys, output)[0]["advice"] == []
    return h5py.File(min(output.iterdir()))


@pytest.mark.parametrize(
    ("options", "shapes", "chunks"),
    [
        (GZIP, {"x": ROWS}, None),
        (GZIP, {"x": FRAMES, "depth": (60, 90, 90)}, (1, 3, 90, 90)),
        ({**GZIP, "maxshape": (None, 40)}, {"x": ROWS}, (6553, 40)),
        (GZIP, {"-a,[b]=c": FRAMES}, (1, 3, 90, 90)),
        (GZIP, {"a\n\x1b[31m": ROWS}, None),
        ({**GZIP, "fletcher32": True}, {"x": ROWS}, (102, 40)),
        ({**GZIP, "compression": "lzf"}, {"x": ROWS}, None),
        (GZIP, {f"data/demo_{k}/x": (20, 3, 60, 60) for k in range(3)}, (1, 3, 60, 60)),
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


@pytest.mark.slow
def test_a_sparse_matrix_is_repacked(tmp_path, capsys):
    anndata, sparse = map(pytest.importorskip, ("anndata", "scipy.sparse"))
    anndata.AnnData(sparse.csr_matrix(values(ROWS))).write_h5ad(
        tmp_path / "a.h5ad", compression="gzip"
    )
    with repacked(capsys, tmp_path) as file:
        assert file["X/data"].compression is file["X/indices"].compression is None
        assert anndata.read_h5ad(file.filename).shape == ROWS


@pytest.mark.slow
def test_channels_stay_whole_in_the_line_and_in_the_chunks(tmp_path, capsys):
    for name, depth in (("a.h5", 70), ("b.h5", 40)):
        with h5py.File(tmp_path / name, "w") as file:
            for key, shape in (("raw", (2, depth, 200, 200)), ("label", (depth, 200, 200))):
                chunks = (1,) * (len(shape) - 2) + (200, 200)
                file.create_dataset(key, data=np.ones(shape, "u1"), chunks=chunks, compression=1)
    _, dataset = inspected(capsys, tmp_path)
    shapes = {key: value.shape for key, value in dataset[-1].items()}
    assert shapes == {"raw": (2, 40, 64, 64), "label": (40, 64, 64)}
    with repacked(capsys, tmp_path) as file:
        assert {key: file[key].chunks for key in file} == shapes


def test_a_volume_in_cubes_needs_no_repacking(tmp_path, capsys):
    found, dataset = inspected(
        capsys, write(tmp_path / "a.h5", {**GZIP, "chunks": (64,) * 3}, x=values(VOLUME))
    )
    assert found["advice"] == [] and dataset[0]["x"].shape == (64, 64, 64)
