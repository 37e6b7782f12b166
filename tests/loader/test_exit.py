"""A script that ends while it holds a loader, an iterator or a prefetcher prints nothing."""

import subprocess
import sys

import pytest

from tests.helpers import ENVIRONMENT, START_METHODS

SCRIPT = """
import sys
import warnings

import h5py
import torch
from torch.utils import data

import torchdata_ext
from torchdata_ext import DevicePrefetcher, parallel_map


class Waits(data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.zeros(1 << 14)


class Awaits(Waits):
    async def __getitem__(self, index):
        return index


def begun(iterable):
    next(batches := iter(iterable))
    return batches


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    method, kind = (
        sys.argv[1],
        data.DataLoader if sys.argv[2] == "run" else torchdata_ext.DataLoader,
    )
    workers = {"num_workers": 1, "multiprocessing_context": method}
    finished = kind(Waits(), 8, **workers, persistent_workers=True)
    for batch in finished:
        pass
    held = [begun(kind(Waits(), 8)), begun(kind(Waits(), 8, **workers))]
    held.append(
        begun(DevicePrefetcher(kind(Waits(), 8, **workers, persistent_workers=True), "cpu"))
    )
    held.append(begun(DevicePrefetcher([torch.zeros(1)] * 9, "cpu")))
    cycle = kind(Waits(), 8, **workers, persistent_workers=True)
    cycle.dataset.loader, cycle.dataset.batches = cycle, iter(cycle)
    if kind is torchdata_ext.DataLoader:
        held.append(
            begun(
                kind(
                    Waits(), 8, num_workers="auto", multiprocessing_context=method, on_error="retry"
                )
            )
        )
        held += [begun(kind(Waits(), 8, concurrency=4)), begun(kind(Awaits(), 8))]
        held.append(begun(parallel_map(abs, range(99), **workers)))
    with h5py.File(f"{__file__}.h5", "w") as file:
        file["x"] = range(99)
    rows = torchdata_ext.ConcatHDF5Dataset(f"{__file__}.h5", "x")
    held.append([begun(kind(rows, 8)) for _ in range(9)])
    # Python then empties the modules, ours before this one, so the finalizers run without
    # their globals.
    sys.modules_held = list(sys.modules.values())
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("way", ["python", "portable", "run"])
def test_it_ends_quietly(method, way, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    prefix = ["-m", "torchdata_ext", "run"] if way == "run" else []
    environment = ENVIRONMENT | {"TORCHDATA_EXT_PORTABLE": str(int(way == "portable"))}
    command = [sys.executable, *prefix, tmp_path / "train.py", method, way]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    if way == "run":  # Its verdicts are what it is for.
        lines = [line for line in lines if not line.startswith(("torchdata-ext: loader", "  "))]
    assert (done.returncode, done.stdout, lines) == (0, "", [])
