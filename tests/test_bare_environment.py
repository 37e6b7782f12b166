"""`make gpu` in a real environment that has only torch, numpy, h5py and pytest, with what those
require.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from tests.helpers import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="it links packages"),
]


def with_requirements(names):
    found, waiting = {}, list(names)
    while waiting:
        distribution = importlib.metadata.distribution(waiting.pop())
        if distribution.name not in found:
            found[distribution.name] = distribution
            required = map(Requirement, distribution.requires or ())
            waiting += [
                one.name for one in required if not one.marker or one.marker.evaluate({"extra": ""})
            ]
    return found.values()


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Return a function that runs a command in a copy of the project, with that environment's
    Python first.
    """
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"}))
    for distribution in with_requirements(["torch", "numpy", "h5py", "pytest"]):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    ignored = shutil.ignore_patterns(".*", "build", "fixtures", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, folder / "project", ignore=ignored)
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTEST", "PYTHON", "TORCHDATA"))
    }
    environment = kept | {"PATH": f"{folder}/env/bin{os.pathsep}{os.environ['PATH']}"}

    def run(*command):
        return subprocess.run(
            command, cwd=folder / "project", env=environment, capture_output=True, text=True
        )

    return run


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.skipif(
    torch.cuda.is_available() or not shutil.which("make"), reason="it would run the benchmarks"
)
def test_make_gpu_runs_until_it_needs_the_device(bare):
    done = bare("make", "gpu", "PYTHON=python")
    assert " passed" in done.stdout and "There is no CUDA device." in done.stderr, (
        done.stdout + done.stderr
    )


def test_plain_and_gzip_files_load_and_their_index_is_stored(bare):
    script = """
import importlib.util, os, h5py
from torchdata_ext import ConcatHDF5Dataset, DataLoader
from tests import internals
assert not any(
    map(importlib.util.find_spec, ["platformdirs", "imagecodecs", "hdf5plugin", "tqdm", "psutil"])
)
internals.replace(None, store_index_after=0)
with h5py.File("a.h5", "w") as file:
    file["x"] = range(4)
    file.create_dataset("y", data=range(4), compression="gzip")
for cache in (True, "cache", "cache"):
    (batch,) = DataLoader(ConcatHDF5Dataset("a.h5", ("x", "y"), index_cache=cache), 4)
    assert [field.tolist() for field in batch] == [[0, 1, 2, 3]] * 2
assert len(os.listdir("cache/indexes")) == 1
"""
    done = bare("python", "-c", script)
    assert done.returncode == 0, done.stderr
