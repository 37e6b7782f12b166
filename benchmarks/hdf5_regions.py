"""Patches, windows, further codecs and sparse rows of HDF5 files, shuffled, each side at its best worker count."""

import itertools
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import torch
from torch.utils import data

from benchmarks.harness import Endless, against, check_equal, compare, installed, parse_arguments
from benchmarks.hdf5 import FRAME, loading, shuffled
from benchmarks.hdf5_peers import Handles, unchanged
from torchdata_ext import BlockShuffleSampler, ConcatHDF5Dataset, DataLoader

PATCH = (32, 64, 64)
CODECS = {
    "blosc": dict(hdf5plugin.Blosc()),
    "lz4": dict(hdf5plugin.LZ4()),
    "fletcher32": {"compression": "gzip", "fletcher32": True},
}


class Regions(Handles):
    """Kept handles with a chunk cache as large as ours, and a batch at a time. Use with `collate_fn=unchanged`.

    `method` is "index", plain slicing, or "direct", low-level reads straight into the batch.
    """

    def __init__(self, paths, window, stride, cache_bytes, method):
        self.paths, self.stride, self.cache_bytes, self.method = paths, stride, cache_bytes, method
        with h5py.File(paths[0]) as file:
            shape, self.dtype = file["x"].shape, file["x"].dtype
        self.count = (*(window or [1]), *shape[len(window or [1]) :])
        self.shape = self.count if window else self.count[1:]
        self.grid = (len(paths), *((size - count) // stride + 1 for size, count in zip(shape, self.count, strict=True)))

    def open(self):
        cache = {"rdcc_nbytes": self.cache_bytes // len(self.paths), "rdcc_nslots": 100_003, "rdcc_w0": 0}
        return [h5py.File(path, **cache)["x"] for path in self.paths]

    def __len__(self):
        return int(np.prod(self.grid))

    def __getitems__(self, indices):
        datasets, (files, *steps) = self.handles(), np.unravel_index(indices, self.grid)
        out, origins = np.empty((len(indices), *self.count), self.dtype), np.stack(steps, 1) * self.stride
        if self.method == "index":
            places = zip(files.tolist(), origins.tolist(), (origins + self.count).tolist(), strict=True)
            for position, (file, starts, stops) in enumerate(places):
                out[position] = datasets[file][tuple(map(slice, starts, stops))]
        else:
            memory, stored = h5py.h5s.create_simple(self.count), datasets[0].id.get_type()
            spaces = [dataset.id.get_space() for dataset in datasets]
            for position, (file, starts) in enumerate(zip(files.tolist(), origins.tolist(), strict=True)):
                spaces[file].select_hyperslab(tuple(starts), self.count)
                datasets[file].id.read(memory, spaces[file], out[position], stored)
        return torch.from_numpy(out.reshape(len(indices), *self.shape))


class BackedCells(Handles):
    """anndata in backed mode, asked for a batch's sorted rows of each file at once, or for one row at a time."""

    def __init__(self, paths, each, method):
        self.paths, self.each, self.method = paths, each, method

    def open(self):
        import anndata

        self.files = [anndata.read_h5ad(path, backed="r") for path in self.paths]
        return [file.X for file in self.files]

    def __len__(self):
        return self.each * len(self.paths)

    def __getitems__(self, indices):
        from scipy import sparse

        matrices, (files, rows) = self.handles(), np.divmod(indices, self.each)
        if self.method == "rows":
            found = sparse.vstack(
                [matrices[file][row] for file, row in zip(files.tolist(), rows.tolist(), strict=True)]
            )
            return torch.from_numpy(found.toarray())
        order = np.argsort(indices)
        found = sparse.vstack([matrices[file][rows[order][files[order] == file]] for file in np.unique(files)])
        return torch.from_numpy(found[np.argsort(order)].toarray())


def copies(path, count):
    paths = [str(path), *(shutil.copy(path, path.with_name(f"{k}-{path.name}")) for k in range(1, count))]
    os.sync()
    return [str(path) for path in paths]


def files(folder, count, shape, dtype, **options):
    """Each value comes four times and is one of few, so that every codec at least halves the data."""
    values = np.random.default_rng(0).integers(16, size=(*shape[:-1], shape[-1] // 4), dtype=np.uint8).repeat(4, -1)
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=values.astype(dtype), **options)
    return copies(folder / "x.h5", count)


def versus(title, paths, arguments, size, window=None, stride=1, cache_bytes=256 << 20, plain=None, block=None):
    """`plain` and `block` are the targets for each kind of shuffling. Without one, that kind isn't run."""
    ours = ConcatHDF5Dataset(paths, "x", window=window, stride=stride, cache_bytes=cache_bytes)
    batches = shuffled(ours, size)

    def tuned(method, batches):
        dataset = Regions(paths, window, stride, cache_bytes, method)
        return loading(f"tuned h5py, {method}", data.DataLoader, dataset, batches, collate_fn=unchanged)

    mine = {"torchdata_ext": (plain, batches)} if plain else {}
    if block:
        mine["torchdata_ext, block shuffle"] = block, Endless(BlockShuffleSampler(ours, size, drop_last=True))
    for name, (_, some) in mine.items():
        first = list(itertools.islice(some, 2))
        check_equal(title, [loading(name, DataLoader, ours, first), tuned("index", first), tuned("direct", first)], 2)
    contenders = [loading(name, DataLoader, ours, some) for name, (_, some) in mine.items()]
    peers = [tuned(method, batches) for method in ("index", "direct")]
    results = compare(f"{title}, batch {size}", contenders + peers, arguments, unit="samples/s", size=len, check=0)
    for name, (least, _) in mine.items():
        print(f"  {name}")
        against({name: results[name]} | results, least, *(peer.name for peer in peers))


def patches(folder, arguments):
    paths = files(folder, 4, (256, 512, 512), "u1")
    versus("32×64×64 patches, contiguous", paths, arguments, 16, PATCH, 16, plain=2)


def gzip_patches(folder, arguments):
    paths = files(folder, 5, (256, 512, 512), "u1", chunks=(64, 64, 64), compression="gzip")
    title = "32×64×64 patches from gzip chunks of 64³, ten times the cache"
    versus(title, paths, arguments, 16, PATCH, 16, cache_bytes=32 << 20, plain=1.5, block=8)


def trajectories(folder, arguments):
    paths = files(folder, 4, (100, 40, 64, 64), "f4")
    versus("[sample, time] windows of 5 float32[64, 64]", paths, arguments, 64, (1, 5), plain=2)


def codec_frames(name):
    def run(folder, arguments):
        paths = files(folder, 8, (200, *FRAME), "u1", chunks=(1, *FRAME), **CODECS[name])
        versus(
            f"{name} frames, one a chunk, ten times the cache", paths, arguments, 64, cache_bytes=24 << 20, plain=1.3
        )

    return run


def codec_rows(name):
    def run(folder, arguments):
        paths = files(folder, 8, (100_000, 64), "f4", chunks=(1024, 64), **CODECS[name])
        title = f"float32[64] rows in {name} chunks of 1,024, ten times the cache"
        versus(title, paths, arguments, 256, cache_bytes=20 << 20, block=20)

    return run


def cells(folder, arguments):
    if not installed(arguments, "anndata"):
        return
    import anndata
    from scipy import sparse

    each, genes, counted, random = 10_000, 20_000, 1000, np.random.default_rng(0)
    indices = (random.integers(20, size=(each, counted)) + np.arange(0, genes, 20)).astype(np.int32).ravel()
    matrix = random.integers(1, 9, len(indices)).astype(np.float32), indices, np.arange(each + 1, dtype="i4") * counted
    anndata.AnnData(sparse.csr_matrix(matrix, (each, genes))).write_h5ad(folder / "cells.h5ad")
    paths = copies(folder / "cells.h5ad", 4)
    ours = ConcatHDF5Dataset(paths, "X")
    batches = shuffled(ours, 128)
    peers = [
        loading(f"backed anndata, {how}", data.DataLoader, BackedCells(paths, each, how), batches, collate_fn=unchanged)
        for how in ("batches", "rows")
    ]
    title = "CSR rows with 1,000 of 20,000 genes, as dense float32, batch 128"
    contenders = [loading("torchdata_ext", DataLoader, ours, batches), *peers]
    against(compare(title, contenders, arguments, unit="cells/s", size=len), 5, *(peer.name for peer in peers))


WORKLOADS = {"patches": patches, "gzip-patches": gzip_patches, "trajectories": trajectories, "cells": cells}
WORKLOADS |= {f"{name}-frames": codec_frames(name) for name in CODECS}
WORKLOADS |= {f"{name}-rows": codec_rows(name) for name in CODECS}

if __name__ == "__main__":
    parsed = parse_arguments(__doc__, WORKLOADS)
    for workload in parsed.workloads:
        with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
            WORKLOADS[workload](Path(name), parsed)
