"""Patches with channels, and stacked keys, beside our own rate for the same bytes without them.

The other side reads each channel or dataset as a key of its own, and doesn't join them.
"""

import dataclasses
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch

from benchmarks import harness
from benchmarks.workloads.base import loading
from torchdata_ext import Column, ConcatHDF5Dataset, DataLoader

NAMES = ["a", "b", "c", "d"]
GZIP = {"compression": "gzip"}


def noise(seed, shape):
    return np.random.default_rng(seed).integers(16, size=shape, dtype=np.uint8).astype(np.float32)


def channels(path, chunks=None, **filters):
    volume = noise(0, (len(NAMES), 96, 160, 160))
    with h5py.File(path, "w") as file:
        file.create_dataset("all", data=volume, chunks=chunks and (1, *chunks), **filters)
        for name, channel in zip(NAMES, volume, strict=True):
            file.create_dataset(name, data=channel, chunks=chunks, **filters)
    return Column("all", axis=(1, 2, 3)), lambda keys: torch.stack(keys, 1)


def fields(path, chunks=None, **filters):
    with h5py.File(path, "w") as file:
        for seed, name in enumerate(NAMES):
            file.create_dataset(name, data=noise(seed, (60, 5, 64, 128)), chunks=chunks, **filters)
    return Column(NAMES, concat=0), lambda keys: torch.cat(keys, -3)


def crops(path):
    column, join = fields(path)
    return dataclasses.replace(column, axis=(0, 2, 3)), join


def states(path):
    with h5py.File(path, "w") as file:
        for name, width in zip(NAMES, (3, 4, 2, 14), strict=True):
            file[name] = noise(width, (100_000, width))
    return Column(NAMES, concat=-1), lambda keys: torch.cat(keys, -1)


PATCHES = {"window": (64, 64, 64), "stride": 8}
CUBES, FRAMES = {"chunks": (32, 32, 32)}, {"chunks": (1, 5, 64, 128)}
# What writes the file, how it is stored, the dataset's options, and the batch size.
WORKLOADS = {
    "channels": (channels, {}, PATCHES, 4),
    "chunked-channels": (channels, CUBES, PATCHES, 4),
    "gzip-channels": (channels, CUBES | GZIP, PATCHES, 4),
    "fields": (fields, {}, {"window": 2}, 16),
    "gzip-fields": (fields, FRAMES | GZIP, {"window": 2, "cache_bytes": 0}, 16),
    "cached-fields": (fields, FRAMES | GZIP, {"window": 2}, 16),
    "crops": (crops, {}, {"window": (2, 32, 64)}, 32),
    "states": (states, {}, {"window": 10}, 256),
}


def contenders(name, path):
    write, storage, options, batch_size = WORKLOADS[name]
    column, join = write(path, **storage)
    batches = {"settings": [0], "batch_size": batch_size, "shuffle": True, "drop_last": True}
    together = ConcatHDF5Dataset(path, [column], **options)
    axis = 0 if column.concat is None else column.axis
    apart = ConcatHDF5Dataset(path, [Column(key, axis=axis) for key in NAMES], **options)
    return [
        loading("in one key", DataLoader, together, **batches),
        loading("as separate keys", DataLoader, apart, normalise=join, **batches),
    ]


if __name__ == "__main__":
    arguments = harness.parse_arguments(__doc__, WORKLOADS)
    for workload in arguments.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            harness.compare(
                workload,
                contenders(workload, Path(scratch) / "data.h5"),
                arguments,
                unit="samples/s",
                size=lambda batch: len(batch[0]),
                seconds=0.3,
            )
