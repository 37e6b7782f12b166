"""Shuffled samples per second from 8 HDF5 files."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
from torch.utils import data

from benchmarks.harness import Contender, Endless, against, compare, parse_arguments
from torchdata_ext import ConcatHDF5Dataset, DataLoader
from torchdata_ext.cli.recipes import OneHDF5File

KEYS = ("x", "y")


def frames(folder, arguments):
    random = np.random.default_rng(0)
    paths = [str(folder / f"{number}.h5") for number in range(8)]
    for path in paths:
        with h5py.File(path, "w") as file:
            file["x"] = random.integers(256, size=(1000, 3, 160, 320), dtype=np.uint8)
            file["y"] = random.integers(10, size=1000)
    ours, usual = ConcatHDF5Dataset(paths, KEYS), data.ConcatDataset([OneHDF5File(path, KEYS) for path in paths])
    batches = Endless(data.BatchSampler(data.RandomSampler(ours), 64, False))
    contenders = [
        Contender("torchdata_ext", lambda n: DataLoader(ours, batch_sampler=batches, num_workers=n)),
        Contender("usual", lambda n: data.DataLoader(usual, batch_sampler=batches, num_workers=n)),
    ]
    title = "uint8[3,160,320] frames, batch 64"
    against(compare(title, contenders, arguments, unit="samples/s", size=lambda batch: len(batch[1])), 10, "usual")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        frames(Path(name), parse_arguments(__doc__, ["frames"]))
